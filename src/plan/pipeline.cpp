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

/// A stage has one buffer for an edge's value, or its gradient, whether it makes it, reads it or only passes it on.
BufferId edge_buffer(const Inputs& inputs, ProgramDraft& draft, EdgeId edge, bool gradient, int micro_batch) {
  BufferId& buffer = draft.edges[{edge, gradient, micro_batch}];
  if (buffer) return buffer;
  const RingKey ring{.holds = Holds::edge, .index = edge.value, .phase = gradient ? Phase::backward : Phase::forward};
  const DType dtype = inputs.model.dtype;
  return buffer = draft.new_buffer(ring, Purpose::activations, dtype, inputs.model.edges[edge].bytes / size_of(dtype));
}

/// What travels from one chunk to the next, or back.
struct Hop {
  UnitId to;  ///< The unit that runs first on the other side.
  std::vector<EdgeId> edges;
};

/// By the unit that runs last before them, and whether they carry gradients. An edge goes from chunk to chunk with the
/// hidden state, until it has reached its reader's stage.
std::map<std::pair<UnitId, bool>, Hop> find_hops(const Inputs& inputs, const Table<UnitId, int>& chunk_of) {
  std::map<std::pair<UnitId, bool>, Hop> hops;
  const auto add = [&](UnitId from, UnitId to, EdgeId edge) {
    hops.try_emplace({from, to < from}, Hop{to}).first->second.edges.push_back(edge);
  };
  for (const EdgeId id : inputs.model.edges.ids()) {
    const Edge& edge = inputs.model.edges[id];
    const int first = chunk_of[edge.producer];
    const int last = chunk_of[edge.consumer];
    for (int hop = 0; hop < (last - first) % inputs.mesh.stages(); ++hop) {
      add(inputs.chunks[first + hop].back(), inputs.chunks[first + hop + 1].front(), id);
      if (edge.has_gradient) add(inputs.chunks[last - hop].front(), inputs.chunks[last - hop - 1].back(), id);
    }
  }
  return hops;
}

/// Where values leave or enter a stage: at the gap after a chunk, or before one.
struct Endpoint {
  int stage = -1;
  std::size_t gap = 0;
  std::vector<BufferId> buffers;
};

struct Delivery {
  double time = 0;
  Endpoint from;
  Endpoint to;
};

/// What crosses between stages, in the order of all messages.
std::vector<Delivery> find_deliveries(const Inputs& inputs, std::span<ProgramDraft> drafts) {
  Table<UnitId, int> chunk_of;
  for (int chunk = 0; chunk < std::ssize(inputs.chunks); ++chunk)
    chunk_of.insert(chunk_of.end(), inputs.chunks[chunk].size(), chunk);
  const auto hops = find_hops(inputs, chunk_of);
  std::map<std::tuple<UnitId, bool, int>, std::size_t> first_need;  // Of values, or of gradients, for a micro-batch.
  for (const ProgramDraft& draft : drafts) {
    for (std::size_t k = 0; k < draft.computes.size() && !hops.empty(); ++k) {
      const Compute& compute = draft.computes[k].compute;
      first_need.try_emplace({compute.unit, false, compute.micro_batch}, k);
      if (compute.phase == Phase::backward) first_need.try_emplace({compute.unit, true, compute.micro_batch}, k);
    }
  }
  std::vector<Delivery> deliveries;
  for (int stage = 0; stage < inputs.mesh.stages(); ++stage) {
    for (std::size_t k = 0; k < drafts[stage].computes.size(); ++k) {
      const auto& [compute, start, end] = drafts[stage].computes[k];
      const bool gradients = compute.phase == Phase::backward;
      const auto found = hops.find({compute.unit, gradients});
      if (found == hops.end() || compute.phase == Phase::backward_weights) continue;
      const Hop& hop = found->second;
      Delivery& delivery = deliveries.emplace_back(
          Delivery{end,
                   {stage, k + 1},
                   {chunk_of[hop.to] % inputs.mesh.stages(), first_need.at({hop.to, gradients, compute.micro_batch})}});
      for (Endpoint* side : {&delivery.from, &delivery.to}) {
        for (const EdgeId edge : hop.edges)
          side->buffers.push_back(edge_buffer(inputs, drafts[side->stage], edge, gradients, compute.micro_batch));
      }
    }
  }
  std::ranges::stable_sort(deliveries, {}, &Delivery::time);
  return deliveries;
}

/// The gap in which to receive what is sent at `time`. With overlap, that is before the compute that runs then,
/// so that the data arrives behind it. Without, an early receive would stall that compute. So it does where the
/// compute has transfers of its own, which queue behind it; the nearer gap then keeps either end waiting the least.
std::size_t receive_gap(const Inputs& inputs, const ProgramDraft& draft, double time) {
  const auto next = std::ranges::lower_bound(draft.computes, time, {}, &TimedCompute::start);
  const auto gap = static_cast<std::size_t>(next - draft.computes.begin());
  if (!inputs.config.zero.overlap_comm || gap == 0) return gap;
  const TimedCompute& running = draft.computes[gap - 1];
  const bool has_transfers = !inputs.profile(running.compute.unit, running.compute.phase).redistributions.empty();
  const bool about_to_end = running.end - time <= (has_transfers ? 0.5 : 0.01) * (running.end - running.start);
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

std::vector<Postings> post_deliveries(const Inputs& inputs, std::span<ProgramDraft> drafts) {
  std::vector<Postings> postings(drafts.size());
  const std::vector<Delivery> deliveries = find_deliveries(inputs, drafts);
  for (std::size_t index = 0; index < deliveries.size(); ++index) {
    const auto& [time, from, to] = deliveries[index];
    Postings& sender = postings[from.stage];
    Postings& receiver = postings[to.stage];
    const std::size_t gap = receive_gap(inputs, drafts[to.stage], time);
    expect(gap <= to.gap, "a message is received before it is read");
    expect((sender.empty() || sender.back().gap <= from.gap) && (receiver.empty() || receiver.back().gap <= gap),
           "a stage issues its messages in the order of all messages");
    if (!crosses(sender, from.gap, receiver, gap)) {
      sender.push_back({{}, from.gap, time, index, drafts[from.stage].computes.size()});
      receiver.push_back({{}, gap, time, index, to.gap});
    }
    for (const BufferId buffer : from.buffers) sender.back().exchange.sends.push_back({buffer, to.stage});
    for (const BufferId buffer : to.buffers) receiver.back().exchange.receives.push_back({buffer, from.stage});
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
      return std::ranges::any_of(posting.exchange.sends, [&](const Message& sent) {
        return std::ranges::count(draft.computes[k].compute.regions, sent.buffer) > 0;
      });
    };
    const std::size_t latest = std::min(posting.wait_gap, next_send_gap);
    posting.wait_gap = posting.gap;
    while (posting.wait_gap < latest && !uses_buffer(posting.wait_gap)) ++posting.wait_gap;
    next_send_gap = posting.gap;
  }
}

}  // namespace

void add_activations(const Inputs& inputs, ProgramDraft& draft) {
  std::map<std::tuple<UnitId, Region, int>, BufferId> own;
  for (TimedCompute& timed : draft.computes) {
    Compute& compute = timed.compute;
    const PhaseProfile& profile = inputs.profile(compute.unit, compute.phase);
    for (const Region region : profile.regions()) {
      if (is_port(region)) {
        const EdgeId edge = inputs.model.units[compute.unit].edges.at(port_of(region));
        compute.regions[region] = edge_buffer(inputs, draft, edge, holds_gradient(region), compute.micro_batch);
        continue;
      }
      BufferId& buffer = own[{compute.unit, region, compute.micro_batch}];
      if (const std::int64_t bytes = profile.written_bytes[region]; bytes > 0) {
        const Purpose purpose = region == Region::scratch ? Purpose::buffers : Purpose::activations;
        buffer =
            draft.new_buffer({Holds::region, compute.unit.value, compute.phase, region}, purpose, DType::u8, bytes);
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
