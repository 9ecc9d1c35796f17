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
      if (group.sharding.gradients) continue;
      const GroupBuffer into{group_of[parameter], group.residents.gradients};
      compute.gradients.push_back({parameter, into, finished_at[parameter] == 0});
      // Awaited at once in mid-backward, a reduction would hold up the stages before this one.
      finished_at[parameter] = inputs.config.zero.overlap_comm ? k + 1 : draft.computes.size();
    }
  }
  for (const BucketId id : layout.buckets.ids()) {
    const Bucket& bucket = layout.buckets[id];
    const Group& group = layout.groups[bucket.group];
    if (!group.trainable || group.sharding.gradients) continue;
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

/// Where gradients are cut, each micro-batch's has a buffer of its own, until it is reduced.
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
      if (!layout.groups[group].sharding.gradients) continue;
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

/// A finished bucket is first scattered to its owners, if it has several. Once a step, the owners of the same part
/// then sum theirs. Each reduction starts as soon as it can, and is awaited as late as memory allows.
class Reductions {
 public:
  Reductions(const Inputs& inputs, ProgramDraft& draft)
      : inputs_(inputs),
        draft_(draft),
        layout_(draft.stage.layout),
        narrows_(inputs.config.precision.reduce_dtype != inputs.gradient_dtype()),
        collected_(layout_.buckets.size()) {}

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
  struct InFlight {
    Collective reduction;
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
    if (!layout_.group_of(one.reduction.bucket).sharding.gradients) return others_start;
    if (gap_ == draft_.computes.size()) return false;
    return !draft_.computes[gap_].compute.gradients.empty() || gap_ - one.gap >= reduction_patience;
  }

  void start(const Finished& gradient) {
    const BucketId bucket = gradient.bucket;
    if (const Axes owners = layout_.group_of(bucket).sharding.state) {
      const BucketView data{gradient.buffer, Extent::whole, layout_.buckets[bucket].whole().begin};
      reduce({Collective::Kind::reduce_scatter, owners, bucket, data}, gradient.last && copies_of(bucket));
    } else {
      sum_copies(bucket);
    }
  }

  void sum_copies(BucketId bucket) {
    if (copies_of(bucket))
      reduce({Collective::Kind::all_reduce, copies_of(bucket), bucket, own_gradient(bucket)}, false);
  }

  void reduce(Collective reduction, bool goes_on) {
    if (narrows_) {
      const BucketView wire = new_wire(reduction.bucket, reduction.data.extent == Extent::whole);
      emit(Copy{reduction.bucket, std::exchange(reduction.data, wire), wire});
    }
    reduction.transfer = draft_.new_transfer();
    emit(reduction);
    if (goes_on || reduction.data.buffer != own_gradient(reduction.bucket).buffer) {
      in_flight_.push_back({reduction, gap_, goes_on});
    } else {
      until_the_end_.push_back(reduction.transfer);
    }
  }

  BucketView new_wire(BucketId id, bool whole) {
    const Bucket& bucket = layout_.buckets[id];
    std::int64_t elements = whole ? bucket.whole().size() : 0;
    for (int owner = 0; owner + 1 < std::ssize(bucket.bounds); ++owner)
      elements = std::max(elements, bucket.part(owner).size());
    const RingKey ring{.holds = whole ? Holds::wire : Holds::wire_part, .index = id.value};
    return {draft_.new_buffer(ring, Purpose::buffers, inputs_.config.precision.reduce_dtype, elements),
            whole ? Extent::whole : Extent::packed};
  }

  void finish_oldest() {
    const auto [reduction, gap, goes_on] = in_flight_.front();
    in_flight_.pop_front();
    emit(Wait{reduction.transfer});
    const BucketId bucket = reduction.bucket;
    if (BucketView sum = reduction.data; sum.buffer != own_gradient(bucket).buffer) {
      const bool scattered = sum.extent == Extent::whole;
      if (scattered) sum.extent = Extent::part;
      emit(Copy{bucket, sum, own_gradient(bucket), scattered && collected_[bucket.value]});
      collected_[bucket.value] = true;
    }
    if (goes_on) sum_copies(bucket);
  }

  const Inputs& inputs_;
  ProgramDraft& draft_;
  const Layout& layout_;
  bool narrows_;
  std::vector<bool> collected_;
  std::size_t gap_ = 0;
  std::deque<InFlight> in_flight_;  ///< Those that take memory, or that something follows.
  std::vector<TransferId> until_the_end_;
};

void sum_shared_gradients(ProgramDraft& draft) {
  const int first = draft.transfers;
  for (const Group& group : draft.stage.layout.groups) {
    if (!group.shared || !group.trainable) continue;
    for (const BucketId bucket : group.buckets) {
      draft.ending.emplace_back(Collective{.kind = Collective::Kind::all_reduce,
                                           .axes = {Axis::ends},
                                           .bucket = bucket,
                                           .data = draft.stage.own_part(bucket, group.residents.gradients),
                                           .transfer = draft.new_transfer()});
    }
  }
  draft.await_since(first);
}

}  // namespace

void add_gradients(const Inputs& inputs, ProgramDraft& draft) {
  FinishedByGap finished(draft.gaps.size());
  accumulate_in_place(inputs, draft, finished);
  write_afresh(inputs, draft, finished);
  Reductions(inputs, draft).add(finished);
  sum_shared_gradients(draft);
}

}  // namespace zt::planner
