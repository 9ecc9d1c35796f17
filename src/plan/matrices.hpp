#pragma once

// Where the elements of one of Muon's matrices lie.

#include <cstdint>
#include <vector>

#include "plan/plan.hpp"

namespace zt {

inline constexpr int newton_schulz_steps = 5;

/// A matrix as its owner assembles it: the elements of one window after those of another.
class MatrixPlaces {
 public:
  MatrixPlaces(const WholeMatrix& matrix, const Parameters& parameters, const Layout& layout, const Mesh& mesh);

  /// Some of its elements, which follow each other in the group and in the assembled matrix.
  struct Piece {
    BucketId bucket;
    Range of_group;
    std::int64_t assembled_at = 0;
  };
  /// Those that a rank answers for in the norm. Over all of the stage's ranks, that is each element once.
  [[nodiscard]] std::vector<Piece> counted_by(int rank) const;
  /// The buckets that hold a rank's window of it, each with what it holds of that.
  [[nodiscard]] std::vector<Piece> window_on(int rank) const;

  [[nodiscard]] const Group& group() const { return *group_; }
  [[nodiscard]] const NamedTensor& tensor() const { return tensor_; }
  /// Within the flattened tensor.
  [[nodiscard]] Range indices() const { return indices_; }
  [[nodiscard]] std::int64_t columns() const { return tensor_.shape.back(); }
  [[nodiscard]] std::int64_t rows() const { return indices_.size() / columns(); }
  [[nodiscard]] std::int64_t shorter_side() const { return std::min(rows(), columns()); }
  /// The first rank along the axes that cut it into slabs, among those like `rank`, that has any of it.
  [[nodiscard]] int holder_near(int rank) const;
  [[nodiscard]] double flops() const {
    const auto side = static_cast<double>(shorter_side());
    return newton_schulz_steps * 2 * side * ((2 * static_cast<double>(indices_.size())) + (side * side));
  }
  /// Of Orthogonalise::work: the matrix, the same in fp32, two squares of its shorter side, and its norm.
  [[nodiscard]] std::int64_t work_bytes(DType dtype) const;

 private:
  const Parameter& parameter_;
  const NamedTensor& tensor_;
  const Layout& layout_;
  const Mesh& mesh_;
  Range indices_;
  const Group* group_ = nullptr;
  std::int64_t first_in_group_ = 0;
};

}  // namespace zt
