#pragma once

#include "engine/ops/calls.hpp"

namespace zt {

/// Calls pair(of wide, of narrow, is first) for each rank's share of each section. Several may have the same of `wide`.
void for_each_share(const op::Dealing& op, const Matrix& wide, const Matrix& narrow, const auto& pair) {
  const int ranks = op.ranks.size();
  const Range rows{0, wide.rows};
  std::int64_t wide_start = 0;
  std::int64_t narrow_start = 0;
  for (const std::int64_t section : op.sections) {
    const Range columns{0, op.share_of(section)};
    const std::int64_t copies = ranks * columns.size() / section;
    // In the order of the shares.
    for (int tensor = 0; tensor < op.ranks.tensor; ++tensor) {
      for (int rank = tensor; rank < ranks; rank += op.ranks.tensor) {
        const int share = op.ranks.column_share(rank);
        pair(wide.block(rows, columns.shifted(wide_start + (share / copies * columns.size()))),
             narrow.block(rows.shifted(rank * wide.rows), columns.shifted(narrow_start)), share % copies == 0);
      }
    }
    wide_start += section;
    narrow_start += columns.size();
  }
}

inline void launch(const op::Deal& op, const PlacedNode& node) {
  for_each_share(op, node[op.x], node[op.y], [&](const Matrix& wide, const Matrix& narrow, bool /*first*/) {
    node.kernels.run(CombineArgs{narrow, wide});
  });
}

inline void launch(const op::Collect& op, const PlacedNode& node) {
  for_each_share(op, node[op.y], node[op.x], [&](const Matrix& wide, const Matrix& narrow, bool first) {
    node.kernels.run(CombineArgs{wide, narrow, first ? Matrix{} : wide});
  });
}

}  // namespace zt
