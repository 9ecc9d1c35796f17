// Gives the gradients a place, and brings their sums to their owners.

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "plan/passes.hpp"
#include "plan/sharding.hpp"
#include "support/error.hpp"

namespace zt::planner {
namespace {

/// A reduction that no later gradient displaces is awaited after this many computes, so that its buffer is gone
/// before the forward pass has piled up its activations.
constexpr std::size_t reduction_patience = 4;

/// A bucket's gradient to which every contribution has been made.
struct Finished {
  BucketId bucket;
  BufferId buffer;   ///< Holds the bucket's group.
  bool last = true;  ///< No later micro-batch adds to the bucket.
};
/// For each gap, what the compute before it finished.
using FinishedByGap = std::vector<std::vector<Finished>>;

/// Gradients that are kept whole add up in their resident buffers, and a bucket is finished once a step.
void accumulate_in_place(const Inputs& inputs, ProgramDraft& draft, FinishedByGap& finished) {
  const Layout& layout = draft.stage.layout;
  const Table<ParamId, GroupId> group_of = groups_by_parameter(inputs, layout);
  Table<ParamId, std::size_t> finished_at(inputs.model.parameters.size());
  for (std::size_t k = 0; k < draft.computes.size(); ++k) {
    Compute& compute = draft.computes[k].compute;
    for (const ParamId parameter : inputs.profile(compute.unit, compute.phase).gradients) {
      const Group& group = layout.groups[group_of[parameter]];
      if (group.sharding.gradients_by_unit()) continue;
      const GroupBuffer into{group_of[parameter], group.residents.gradients};
      compute.gradients.push_back({parameter, into, finished_at[parameter] == 0});
      // Awaited at once in mid-backward, a reduction would hold up the stages before this one.
      finished_at[parameter] = inputs.config.zero.overlap_comm ? k + 1 : draft.computes.size();
    }
  }
  for (const BucketId id : layout.buckets.ids()) {
    const Bucket& bucket = layout.buckets[id];
    const Group& group = layout.groups[bucket.group];
    if (!group.trainable || group.sharding.gradients_by_unit()) continue;
    std::size_t gap = 0;
    for (const Placement& placement : group.placements) {
      if (!overlap(placement.elements, bucket.whole()).empty()) gap = std::max(gap, finished_at[placement.parameter]);
    }
    expect(gap > 0, "some phase yields each trainable parameter's gradient");
    finished[gap].push_back({id, group.residents.gradients});
  }
}

/// How many contributions a micro-batch makes to each group.
Table<GroupId, int> count_contributions(const Inputs& inputs, const ProgramDraft& draft,
                                        const Table<ParamId, GroupId>& group_of) {
  Table<GroupId, int> counts(draft.stage.layout.groups.size());
  for (const TimedCompute& timed : draft.computes) {
    if (timed.compute.micro_batch != 0) continue;
    for (const ParamId id : inputs.profile(timed.compute.unit, timed.compute.phase).gradients) ++counts[group_of[id]];
  }
  return counts;
}

/// Where gradients are cut or offloaded, each micro-batch's has a buffer of its own, until it is reduced.
void write_afresh(const Inputs& inputs, ProgramDraft& draft, FinishedByGap& finished) {
  struct Open {
    BufferId buffer;
    std::vector<ParamId> contributions;
  };
  const Layout& layout = draft.stage.layout;
  const Table<ParamId, GroupId> group_of = groups_by_parameter(inputs, layout);
  const Table<GroupId, int> expected = count_contributions(inputs, draft, group_of);
  std::map<std::pair<GroupId, int>, Open> open;
  Table<GroupId, int> rounds(layout.groups.size());
  for (std::size_t k = 0; k < draft.computes.size(); ++k) {
    Compute& compute = draft.computes[k].compute;
    for (const ParamId parameter : inputs.profile(compute.unit, compute.phase).gradients) {
      const GroupId group = group_of[parameter];
      if (!layout.groups[group].sharding.gradients_by_unit()) continue;
      Open& sum = open[{group, compute.micro_batch}];
      if (!sum.buffer) {
        sum.buffer = draft.new_buffer({.holds = Holds::gradients, .index = group.value}, Purpose::gradients,
                                      inputs.gradient_dtype(), layout.groups[group].elements);
      }
      compute.gradients.push_back(
          {parameter, {group, sum.buffer}, std::ranges::count(sum.contributions, parameter) == 0});
      sum.contributions.push_back(parameter);
      if (std::ssize(sum.contributions) < expected[group]) continue;
      const bool last = ++rounds[group] == inputs.micro_batches();
      for (const BucketId bucket : layout.groups[group].buckets) finished[k + 1].push_back({bucket, sum.buffer, last});
      open.erase({group, compute.micro_batch});
    }
  }
}

/// Room on the device for all of a bucket's gradient, or for a rank's part, while it is summed.
BucketView new_wire(ProgramDraft& draft, Holds holds, BucketId id, DType dtype) {
  const Bucket& bucket = draft.stage.layout.buckets[id];
  const bool whole = holds == Holds::wire;
  return {draft.new_buffer({.holds = holds, .index = id.value}, Purpose::buffers, dtype,
                           whole ? bucket.whole().size() : bucket.largest_part()),
          whole ? Extent::whole : Extent::packed};
}

/// Gives a copy a transfer if it needs one.
Copy make_copy(ProgramDraft& draft, BucketId bucket, BucketView from, BucketView into, bool adds = false) {
  const bool crosses = draft.stage.buffers[from.buffer].tier != draft.stage.buffers[into.buffer].tier;
  return {bucket, from, into, adds, crosses ? draft.new_transfer() : TransferId()};
}

/// A finished bucket is first scattered to its owners, if it has several. Once a step, the owners of the same part
/// then sum theirs. Each reduction starts as soon as it can, and is awaited as late as memory allows.
class Reductions {
 public:
  Reductions(const Inputs& inputs, ProgramDraft& draft)
      : inputs_(inputs),
        draft_(draft),
        layout_(draft.stage.layout),
        narrows_(inputs.config.precision.reduce_dtype != inputs.gradient_dtype()),
        collected_(layout_.buckets.size()),
        leaving_(layout_.buckets.size()) {}

  void add(const FinishedByGap& finished) {
    for (gap_ = 0; gap_ < finished.size(); ++gap_) {
      while (!in_flight_.empty() && is_due(in_flight_.front(), !finished[gap_].empty())) finish_oldest();
      for (const Finished& gradient : finished[gap_]) {
        start(gradient);
        while (!inputs_.config.zero.overlap_comm && !in_flight_.empty()) finish_oldest();
      }
    }
    --gap_;
    while (!in_flight_.empty()) finish_oldest();
    for (const TransferId transfer : until_the_end_) emit(Wait{transfer});
  }

 private:
  /// A reduction, or a copy to the host.
  struct InFlight {
    BucketId bucket;
    TransferId transfer;
    BucketView sum;  ///< Where a reduction leaves it.
    std::size_t gap = 0;
    bool goes_on = false;  ///< The sum between the owners follows.
  };

  [[nodiscard]] Axes copies_of(BucketId bucket) const {
    return inputs_.mesh.spanned(layout_.group_of(bucket).sharding.copies());
  }
  [[nodiscard]] BucketView own_gradient(BucketId bucket) const {
    return draft_.stage.own_part(bucket, layout_.group_of(bucket).residents.gradients);
  }
  void emit(Instruction instruction) { draft_.gaps[gap_][Priority::reductions].push_back(std::move(instruction)); }

  /// Where gradients are cut, one unit's travel while the next unit's are computed, and no third is begun.
  [[nodiscard]] bool is_due(const InFlight& one, bool others_start) const {
    if (one.gap == gap_) return false;
    if (!layout_.group_of(one.bucket).sharding.gradients_by_unit()) return others_start;
    if (gap_ == draft_.computes.size()) return false;
    return !draft_.computes[gap_].compute.gradients.empty() || gap_ - one.gap >= reduction_patience;
  }

  void start(const Finished& gradient) {
    const BucketId bucket = gradient.bucket;
    const BucketView data{gradient.buffer, Extent::whole, layout_.buckets[bucket].whole().begin};
    const bool goes_on = gradient.last && copies_of(bucket);
    if (const Axes owners = layout_.group_of(bucket).sharding.state) {
      reduce({Collective::Kind::reduce_scatter, owners, bucket, data}, goes_on);
    } else {
      collect(bucket, data, goes_on);
    }
  }

  void reduce(Collective reduction, bool goes_on) {
    const BucketId bucket = reduction.bucket;
    if (narrows_ || draft_.stage.buffers[reduction.data.buffer].tier != Tier::device) {
      const BucketView wire = new_wire(draft_, reduction.data.extent == Extent::whole ? Holds::wire : Holds::wire_part,
                                       bucket, inputs_.config.precision.reduce_dtype);
      const Copy copy = make_copy(draft_, bucket, std::exchange(reduction.data, wire), wire);
      emit(copy);
      if (copy.transfer) emit(Wait{copy.transfer});
    }
    reduction.transfer = draft_.new_transfer();
    emit(reduction);
    if (goes_on || reduction.data.buffer != own_gradient(bucket).buffer) {
      in_flight_.push_back({bucket, reduction.transfer, reduction.data, gap_, goes_on});
    } else {
      until_the_end_.push_back(reduction.transfer);
    }
  }

  /// Brings the rank's part of a sum to where it keeps its gradient.
  void collect(BucketId bucket, BucketView sum, bool goes_on) {
    if (sum.buffer != own_gradient(bucket).buffer) {
      const bool scattered = sum.extent == Extent::whole;
      if (scattered) sum.extent = Extent::part;
      await_departure(bucket);
      const Copy copy = make_copy(draft_, bucket, sum, own_gradient(bucket), scattered && collected_[bucket.value]);
      emit(copy);
      collected_[bucket.value] = true;
      leaving_[bucket] = copy.transfer;
      if (copy.transfer) return in_flight_.push_back({bucket, copy.transfer, own_gradient(bucket), gap_, goes_on});
    }
    if (goes_on) reduce({Collective::Kind::all_reduce, copies_of(bucket), bucket, own_gradient(bucket)}, false);
  }

  void await_departure(BucketId bucket) {
    if (const TransferId transfer = std::exchange(leaving_[bucket], {})) emit(Wait{transfer});
  }

  void finish_oldest() {
    const auto [bucket, transfer, sum, gap, goes_on] = in_flight_.front();
    in_flight_.pop_front();
    if (draft_.stage.buffers[sum.buffer].tier == Tier::device) {
      emit(Wait{transfer});
    } else if (leaving_[bucket] == transfer) {
      await_departure(bucket);
    }
    collect(bucket, sum, goes_on);
  }

  const Inputs& inputs_;
  ProgramDraft& draft_;
  const Layout& layout_;
  bool narrows_;
  std::vector<bool> collected_;
  Table<BucketId, TransferId> leaving_;  ///< The copy to the host that has not been awaited.
  std::size_t gap_ = 0;
  std::deque<InFlight> in_flight_;  ///< Those that take memory, or that something follows.
  std::vector<TransferId> until_the_end_;
};

void sum_shared_gradients(const Inputs& inputs, ProgramDraft& draft) {
  std::vector<Instruction> waits;
  const auto finish = [&](const auto& instruction) {
    draft.ending.insert(draft.ending.end(), {instruction, Wait{instruction.transfer}});
  };
  for (const Group& group : draft.stage.layout.groups) {
    if (!group.shared || !group.trainable) continue;
    for (const BucketId bucket : group.buckets) {
      const BucketView own = draft.stage.own_part(bucket, group.residents.gradients);
      Collective sum{Collective::Kind::all_reduce, {Axis::ends}, bucket, own, {}, draft.new_transfer()};
      if (group.sharding.gradients_in() == Tier::device) {
        draft.ending.emplace_back(sum);
        waits.emplace_back(Wait{sum.transfer});
        continue;
      }
      sum.data = new_wire(draft, Holds::wire_shared, bucket, inputs.gradient_dtype());
      finish(make_copy(draft, bucket, own, sum.data));
      finish(sum);
      finish(make_copy(draft, bucket, sum.data, own));
    }
  }
  draft.ending.insert(draft.ending.end(), waits.begin(), waits.end());
}

}  // namespace

void add_gradients(const Inputs& inputs, ProgramDraft& draft) {
  FinishedByGap finished(draft.gaps.size());
  accumulate_in_place(inputs, draft, finished);
  write_afresh(inputs, draft, finished);
  Reductions(inputs, draft).add(finished);
  sum_shared_gradients(inputs, draft);
}

}  // namespace zt::planner
