#pragma once

#include "kernels/operands.hpp"

namespace zt {

/// rows[t] = table[indices[t]], added if `accumulate`.
struct EmbeddingArgs {
  static constexpr const char* name = "embedding";
  Matrix rows, table;
  const std::int32_t* indices = nullptr;
  bool accumulate = false;

  [[nodiscard]] auto addresses() const { return addresses_of(rows, table, indices); }
  void check(auto require) const {
    require(rows.columns == table.columns, "embedded rows are as wide as their table");
    require(within(indices, rows.rows, {0, table.rows}), "every index is in the embedding table");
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

  [[nodiscard]] auto addresses() const { return addresses_of(rows, table, indices); }
  void check(auto require) const { EmbeddingArgs{rows, table, indices}.check(require); }
};

}  // namespace zt
