#include "plan/matrices.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace zt {

MatrixPlaces::MatrixPlaces(const WholeMatrix& matrix, const Parameters& parameters, const Layout& layout,
                           const Mesh& mesh)
    : parameter_(parameters[matrix.parameter]),
      tensor_(parameter_.parts.at(matrix.part)),
      layout_(layout),
      mesh_(mesh) {
  const std::int64_t size = tensor_.whole_elements() / tensor_.matrices;
  indices_ = Range{0, size}.shifted(matrix.index * size);
  for (const Group& group : layout.groups) {
    const auto found = std::ranges::find(group.placements, matrix.parameter, &Placement::parameter);
    if (found == group.placements.end()) continue;
    group_ = &group;
    first_in_group_ = found->elements.begin + tensor_.elements.begin;
    return;
  }
  expect(false, "a stage orthogonalises its own matrices");
}

std::vector<MatrixPlaces::Piece> MatrixPlaces::window_on(int rank) const {
  const auto places_in = [&](int share) {
    const Window window = tensor_.window(share);
    return Range{window.count_before(indices_.begin), window.count_before(indices_.end)};
  };
  const int share = mesh_.window_of(parameter_.cut_by, rank);
  const Range slab{0, tensor_.elements.size()};
  const Range own =
      overlap(slab, places_in(share).shifted(-slab.size() * mesh_.index_in(parameter_.cut_by - row_axes, rank)))
          .shifted(first_in_group_);
  std::vector<Piece> pieces;
  if (own.empty()) return pieces;
  std::int64_t before = 0;
  for (int earlier = 0; earlier < share; ++earlier) before += places_in(earlier).size();
  const auto end_of = [&](BucketId id) { return layout_.buckets[id].whole().end; };
  for (auto id = std::ranges::upper_bound(group_->buckets, own.begin, {}, end_of); id != group_->buckets.end(); ++id) {
    const Range part = overlap(own, layout_.buckets[*id].whole());
    if (part.empty()) break;
    pieces.push_back({*id, part, before + part.begin - own.begin});
  }
  return pieces;
}

std::vector<MatrixPlaces::Piece> MatrixPlaces::counted_by(int rank) const {
  std::vector<Piece> pieces;
  for (const auto& [bucket, of_group, assembled_at] : window_on(rank)) {
    const Range part = overlap(of_group, layout_.counted(bucket, mesh_, rank));
    if (!part.empty()) pieces.push_back({bucket, part, assembled_at + part.begin - of_group.begin});
  }
  return pieces;
}

int MatrixPlaces::holder_near(int rank) const {
  const auto slab = static_cast<int>(indices_.begin / (tensor_.whole_elements() / tensor_.slabs));
  return mesh_.member(parameter_.cut_by - row_axes, rank, slab);
}

std::int64_t MatrixPlaces::work_bytes(DType dtype) const {
  const auto room = [](std::int64_t elements, DType of) { return round_up(elements * size_of(of), alignment_bytes); };
  return room(indices_.size(), dtype) + room(indices_.size(), DType::f32) +
         (2 * room(shorter_side() * shorter_side(), dtype)) + room(1, DType::f64);
}

}  // namespace zt
