#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "plan/verify/rules.hpp"

namespace zt::verifier {

/// Holds each trainable bucket to one update. Under Muon its momentum comes first, and then each of its matrices is
/// orthogonalised whole, once, by one rank.
class UpdateRules {
 public:
  UpdateRules(const Mesh& mesh, const Site& site) : mesh_(mesh), site_(site) {}

  void advance_momentum(BucketId bucket) {
    require(layout().group_of(bucket).sharding.orthogonalised && advanced_.insert(bucket).second,
            "the bucket has no momentum of Muon's, or that advances twice");
  }

  /// `buckets_of` gives those that hold a parameter.
  void orthogonalise(const Orthogonalise& batch, const auto& buckets_of) {
    require(batch.axes == mesh_.spanned(stage_axes), "not all of the stage's ranks take part");
    std::map<int, std::int64_t> assembled;
    for (const auto& [parameter, part, index, owner] : batch.matrices) {
      const NamedTensor& tensor = site_.model->parameters[parameter].parts.at(part);
      const auto is_ready = [&](BucketId bucket) { return advanced_.contains(bucket) && !updated_.contains(bucket); };
      require(!buckets_of(parameter).empty() && std::ranges::all_of(buckets_of(parameter), is_ready),
              "a part of a matrix is still a gradient, or is already updated");
      require(index >= 0 && index < tensor.matrices && owner >= 0 && owner < mesh_.stage_ranks() &&
                  orthogonalised_[parameter].emplace(part, index).second,
              "a matrix or its owner does not exist, or it is orthogonalised twice");
      site_.require((assembled[owner] += tensor.whole_elements() / tensor.matrices) <=
                        site_.stage->buffers[batch.assembled].elements,
                    Rule::buffers, "an owner's matrices do not fit their buffer");
    }
  }

  void update(BucketId bucket, const std::vector<ParamId>& members) {
    const Group& group = layout().group_of(bucket);
    require(group.trainable && updated_.insert(bucket).second, "the bucket is frozen, or is updated twice");
    if (!group.sharding.orthogonalised) return;
    for (const ParamId parameter : members) {
      std::int64_t matrices = 0;
      for (const NamedTensor& tensor : site_.model->parameters[parameter].parts) matrices += tensor.matrices;
      require(matrices > 0 && std::ssize(orthogonalised_[parameter]) == matrices,
              "a matrix has not been orthogonalised");
    }
  }

  void finish() const {
    for (const BucketId bucket : layout().buckets.ids())
      require(!layout().group_of(bucket).trainable || updated_.contains(bucket), "a trainable bucket is never updated");
  }

 private:
  [[nodiscard]] const Layout& layout() const { return site_.stage->layout; }
  void require(bool holds, std::string_view detail) const { site_.require(holds, Rule::gradients, detail); }

  const Mesh& mesh_;
  const Site& site_;
  std::set<BucketId> advanced_;
  std::set<BucketId> updated_;
  std::map<ParamId, std::set<std::pair<int, std::int64_t>>> orthogonalised_;
};

}  // namespace zt::verifier
