#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// Says that a table is only the rows from `first` on of a larger one, and that the others count as zero.
struct TablePart {
  bool is_part = false;
  std::int64_t first = 0;

  /// An index's row in the table, or -1.
  [[nodiscard]] ZT_PORTABLE std::int64_t row_in(const Matrix& table, std::int32_t index) const {
    return index >= first && index - first < table.rows ? index - first : -1;
  }
};

/// rows[t] = table[indices[t]], added if `accumulate`.
struct EmbeddingArgs {
  static constexpr const char* name = "embedding";
  Matrix rows, table;
  const std::int32_t* indices = nullptr;
  bool accumulate = false;
  TablePart part;

  [[nodiscard]] auto addresses() const { return addresses_of(rows, table, indices); }
  void check(auto require) const {
    require(rows.columns == table.columns, "embedded rows are as wide as their table");
    require(within(indices, rows.rows, {0, part.is_part ? INT32_MAX : table.rows}),
            "every index is in the embedding table");
  }
};

/// table[indices[t]] += rows[t] for each t whose index is not `padding_index`, after zeroing the table unless
/// `accumulate`.
struct EmbeddingBackwardArgs {
  static constexpr const char* name = "embedding_backward";
  Matrix rows, table;
  const std::int32_t* indices = nullptr;
  bool accumulate = false;
  std::int32_t padding_index = -1;
  TablePart part;

  [[nodiscard]] auto addresses() const { return addresses_of(rows, table, indices); }
  void check(auto require) const { EmbeddingArgs{rows, table, indices, accumulate, part}.check(require); }
};

}  // namespace zt
