// Activations, and their way from stage to stage.
//
// All messages of a step have one order: that of the moments at which the timetable produces them. Every stage
// issues its sends and receives in that order, so the first unfinished message is always next on both of its
// ranks. Hence nothing deadlocks, even if sends block and a rank runs one transfer at a time.

#include <algorithm>
#include <map>

#include "plan/passes.hpp"
#include "support/error.hpp"

namespace zt::planner {
namespace {

/// A region's contents for one micro-batch, named by the unit that writes them.
struct Written {
  UnitId unit;
  Region region = Region::output;
  int micro_batch = 0;

  auto operator<=>(const Written&) const = default;
};

Written value_of(const Compute& compute, Region region) {
  if (region == Region::input) return {UnitId(compute.unit.value - 1), Region::output, compute.micro_batch};
  if (region == Region::output_gradient) {
    return {UnitId(compute.unit.value + 1), Region::input_gradient, compute.micro_batch};
  }
  return {compute.unit, region, compute.micro_batch};
}

BufferId new_region(const Inputs& inputs, ProgramDraft& draft, const Written& value, Phase writer) {
  const std::int64_t bytes = inputs.profile(value.unit, writer).written_bytes[value.region];
  expect(bytes > 0, "a unit reads only regions that some phase writes");
  const bool boundary = value.region == Region::output || value.region == Region::input_gradient;
  const DType dtype = boundary ? inputs.model.dtype : DType::u8;
  const RingKey ring{.holds = Holds::region, .index = value.unit.value, .phase = writer, .region = value.region};
  const Purpose purpose = value.region == Region::scratch ? Purpose::buffers : Purpose::activations;
  return draft.new_buffer(ring, purpose, dtype, ceil_div(bytes, size_of(dtype)));
}

/// The phase in which a neighbour writes what `reader` reads of it.
Phase writer_of(Region read, Phase reader) {
  if (read == Region::output_gradient) return Phase::backward;
  return reader == Phase::evaluate ? Phase::evaluate : Phase::forward;
}

/// Where a value leaves or enters a stage: at the gap after its writer, or before its first reader.
struct Endpoint {
  int stage = -1;
  BufferId buffer;
  std::size_t gap = 0;
};

struct Delivery {
  double time = 0;
  Endpoint from;
  Endpoint to;
};

/// The values that cross between stages, in the order of all messages.
std::vector<Delivery> find_deliveries(const Inputs& inputs, std::span<const ProgramDraft> drafts) {
  Table<UnitId, int> stage_of(inputs.model.units.size());
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) {
    for (const UnitId unit : drafts[stage].stage.units) stage_of[unit] = stage;
  }
  std::map<Written, Delivery> found;
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) {
    for (std::size_t k = 0; k < drafts[stage].computes.size(); ++k) {
      const Compute& compute = drafts[stage].computes[k].compute;
      for (const Region region : {Region::input, Region::output_gradient}) {
        const Written value = value_of(compute, region);
        if (!compute.regions[region] || stage_of[value.unit] == stage) continue;
        found.try_emplace(value, Delivery{.to = {stage, compute.regions[region], k}});
      }
    }
  }
  std::vector<Delivery> deliveries;
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) {
    for (std::size_t k = 0; k < drafts[stage].computes.size(); ++k) {
      const TimedCompute& timed = drafts[stage].computes[k];
      for (const Region region : {Region::output, Region::input_gradient}) {
        if (inputs.profile(timed.compute.unit, timed.compute.phase).written_bytes[region] == 0) continue;
        const auto wanted = found.find(value_of(timed.compute, region));
        if (wanted == found.end()) continue;
        deliveries.push_back({timed.end, {stage, timed.compute.regions[region], k + 1}, wanted->second.to});
      }
    }
  }
  std::ranges::stable_sort(deliveries, {}, &Delivery::time);
  return deliveries;
}

/// The gap in which to receive what is sent at `time`. With overlap, that is before the compute that runs then,
/// so that the data arrives behind it. Without, an early receive would stall that compute.
std::size_t receive_gap(const ProgramDraft& draft, double time, bool overlap) {
  const auto next = std::ranges::lower_bound(draft.computes, time, {}, &TimedCompute::start);
  const auto gap = static_cast<std::size_t>(next - draft.computes.begin());
  if (!overlap || gap == 0) return gap;
  const TimedCompute& running = draft.computes[gap - 1];
  const bool about_to_end = running.end - time <= 0.01 * (running.end - running.start);
  return about_to_end ? gap : gap - 1;
}

/// An Exchange, and where it stands.
struct Posting {
  Exchange exchange;
  std::size_t gap = 0;
  double time = 0;
  std::size_t delivery = 0;  ///< Its first, in the order of all messages.
  std::size_t wait_gap = 0;  ///< The latest gap in which it can be awaited.
};
using Postings = std::vector<Posting>;

/// Whether the last thing that two stages did was a message the other way, from these very gaps. The two then
/// travel at once, as one Exchange on each side.
bool crosses(const Postings& sender, std::size_t send_gap, const Postings& receiver, std::size_t receive_gap) {
  if (sender.empty() || receiver.empty() || sender.back().delivery != receiver.back().delivery) return false;
  return sender.back().exchange.sends.empty() && sender.back().gap == send_gap && receiver.back().gap == receive_gap;
}

std::vector<Postings> post_deliveries(const Inputs& inputs, std::span<const ProgramDraft> drafts) {
  std::vector<Postings> postings(drafts.size());
  const std::vector<Delivery> deliveries = find_deliveries(inputs, drafts);
  for (std::size_t index = 0; index < deliveries.size(); ++index) {
    const auto& [time, from, to] = deliveries[index];
    Postings& sender = postings[from.stage];
    Postings& receiver = postings[to.stage];
    const std::size_t gap = receive_gap(drafts[to.stage], time, inputs.config.zero.overlap_comm);
    expect(gap <= to.gap, "a message is received before it is read");
    expect((sender.empty() || sender.back().gap <= from.gap) && (receiver.empty() || receiver.back().gap <= gap),
           "a stage issues its messages in the order of all messages");
    if (!crosses(sender, from.gap, receiver, gap)) {
      sender.push_back({{}, from.gap, time, index, drafts[from.stage].computes.size()});
      receiver.push_back({{}, gap, time, index, to.gap});
    }
    sender.back().exchange.sends.push_back({from.buffer, to.stage});
    receiver.back().exchange.receives.push_back({to.buffer, from.stage});
    receiver.back().wait_gap = to.gap;
  }
  return postings;
}

/// A send is awaited once the next is under way, or sooner if a compute uses its buffer.
void limit_sends_in_flight(const ProgramDraft& draft, Postings& postings) {
  std::size_t next_send_gap = draft.computes.size();
  for (std::size_t i = postings.size(); i-- > 0;) {
    Posting& posting = postings[i];
    if (posting.exchange.sends.empty()) continue;
    const auto uses_buffer = [&](std::size_t k) {
      return std::ranges::count(draft.computes[k].compute.regions, posting.exchange.sends.front().buffer) > 0;
    };
    const std::size_t latest = std::min(posting.wait_gap, next_send_gap);
    posting.wait_gap = posting.gap;
    while (posting.wait_gap < latest && !uses_buffer(posting.wait_gap)) ++posting.wait_gap;
    next_send_gap = posting.gap;
  }
}

}  // namespace

void add_activations(const Inputs& inputs, ProgramDraft& draft) {
  std::map<Written, BufferId> buffers;
  for (TimedCompute& timed : draft.computes) {
    Compute& compute = timed.compute;
    const PhaseProfile& profile = inputs.profile(compute.unit, compute.phase);
    for (std::size_t index = 0; index < region_count; ++index) {
      const auto region = static_cast<Region>(index);
      const bool writes = profile.written_bytes[region] > 0;
      if (!writes && !profile.reads[region]) continue;
      const Written value = value_of(compute, region);
      BufferId& buffer = buffers[value];
      if (writes) {
        buffer = new_region(inputs, draft, value, compute.phase);
      } else if (!buffer && value.unit != compute.unit) {
        buffer = new_region(inputs, draft, value, writer_of(region, compute.phase));
      }
      compute.regions[region] = buffer;
    }
  }
}

void add_pipeline_transfers(const Inputs& inputs, std::span<ProgramDraft> drafts) {
  std::vector<Postings> postings = post_deliveries(inputs, drafts);
  for (std::size_t stage = 0; stage < drafts.size(); ++stage) {
    ProgramDraft& draft = drafts[stage];
    limit_sends_in_flight(draft, postings[stage]);
    for (Posting& posting : postings[stage]) {
      const TransferId transfer = draft.new_transfer();
      const bool ready = posting.gap > 0 && posting.time <= draft.computes[posting.gap - 1].end;
      posting.exchange.transfer = transfer;
      draft.gaps[posting.gap][ready ? Priority::ready_messages : Priority::awaited_messages].emplace_back(
          std::move(posting.exchange));
      draft.gaps[posting.wait_gap][Priority::waits].emplace_back(Wait{transfer});
    }
  }
}

}  // namespace zt::planner
