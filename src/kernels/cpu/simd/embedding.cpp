#include "kernels/ops/embedding.hpp"
#include "kernels/cpu/simd/simd.hpp"
#include "kernels/ops/zero.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

void zero_rows(Workers& workers, const Matrix& matrix) {
  const Index rows_at_once = matrix.stride == matrix.columns ? matrix.rows : 1;
  for (Index row = 0; row < matrix.rows; row += rows_at_once) {
    run(workers, ZeroArgs{{row_of(matrix, row).data, matrix.dtype, rows_at_once * matrix.columns}});
  }
}

}  // namespace

template <>
void run(Workers& workers, const EmbeddingArgs& args) {
  for_rows(workers, args.rows, [&](Index token, Range columns) {
    const Row out = row_of(args.rows, token);
    const Index index = args.part.row_in(args.table, args.indices[token]);
    const Row entry = row_of(args.table, std::max<Index>(index, 0));
    if (index < 0) {
      if (!args.accumulate) for_spans(columns, [&](Span at) { out.set(at, all(0)); });
    } else if (args.accumulate) {
      for_spans(columns, [&](Span at) { out.set(at, out[at] + entry[at]); });
    } else {
      copy_row(entry, out, columns);
    }
  });
}

template <>
void run(Workers& workers, const EmbeddingBackwardArgs& args) {
  if (!args.accumulate) zero_rows(workers, args.table);
  // Tokens are sorted by index, so that a frequent one's gradient is summed in fp32 and rounded once.
  constexpr Index tokens_limit = Index{1} << 32;
  Index* const order = workers.scratch<Index>(0, args.rows.rows);
  Index count = 0;
  for (Index token = 0; token < args.rows.rows; ++token) {
    const Index index = args.part.row_in(args.table, args.indices[token]);
    if (index >= 0 && args.indices[token] != args.padding_index) order[count++] = (index * tokens_limit) + token;
  }
  std::sort(order, order + count);
  const int parts = workers.parts_for(ceil_div(args.rows.columns, cache_line_bytes), count * cache_line_bytes);
  workers.run(parts, [&](int part) {
    const Range columns = share_of(args.rows.columns, part, parts, cache_line_bytes);
    for (Index begin = 0, end = 0; begin < count; begin = end) {
      const Index index = order[begin] / tokens_limit;
      while (end < count && order[end] / tokens_limit == index) ++end;
      const Row entry = row_of(args.table, index);
      for_spans(columns, [&](Span at) {
        Vec sum = all(0);
        for (Index i = begin; i < end; ++i) sum += row_of(args.rows, order[i] % tokens_limit)[at];
        entry.set(at, entry[at] + sum);
      });
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
