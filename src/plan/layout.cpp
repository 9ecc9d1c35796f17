#include "plan/layout.hpp"

#include "plan/plan.hpp"

namespace zt {

std::int64_t Bucket::largest_part() const {
  std::int64_t largest = 0;
  for (int owner = 0; owner + 1 < std::ssize(bounds); ++owner) largest = std::max(largest, part(owner).size());
  return largest;
}

Range Layout::owned(BucketId bucket, const Mesh& mesh, int rank) const {
  return buckets[bucket].part(mesh.index_in(group_of(bucket).sharding.state, rank));
}

Range Layout::counted(BucketId bucket, const Mesh& mesh, int rank) const {
  const Range own = owned(bucket, mesh, rank);
  if (group_of(bucket).shared && mesh.stage_of(rank) != 0) return {own.begin, own.begin};
  const Axes copies = group_of(bucket).sharding.copies();
  const std::int64_t share = ceil_div(own.size(), mesh.size(copies));
  return overlap(own, Range{0, share}.shifted(own.begin + (share * mesh.index_in(copies, rank))));
}

BucketView StagePlan::own_part(BucketId bucket, BufferId resident) const {
  if (buffers[resident].lifetime == Lifetime::sharded) return {resident, Extent::packed};
  return {resident, Extent::part, layout.buckets[bucket].whole().begin};
}

Range StagePlan::range_of(BucketId id, const BucketView& view, const Mesh& mesh, int rank) const {
  const Bucket& bucket = layout.buckets[id];
  const int owner = mesh.index_in(layout.group_of(id).sharding.state, rank);
  const Range range = view.extent == Extent::whole ? bucket.whole() : bucket.part(owner);
  if (view.extent != Extent::packed) return range.shifted(view.offset - bucket.whole().begin);
  const bool sharded = buffers[view.buffer].lifetime == Lifetime::sharded;
  return range.shifted((sharded ? bucket.shard_offsets.at(owner) : view.offset) - range.begin);
}

}  // namespace zt
