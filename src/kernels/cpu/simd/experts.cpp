#include "kernels/ops/experts.hpp"
#include "kernels/cpu/simd/activate.hpp"
#include "kernels/cpu/simd/sums.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

/// These return the gradient of the weight.
float gate_halves(const ExpertGateArgs& args, Index row, float weight) {
  const Index width = args.out.columns;
  const Row gate = row_of(args.in, row);
  const Row up = gate.from(width);
  const Row out = row_of(args.out, row);
  const Row for_out = row_of(args.out_gradient, row);
  const Row for_gate = row_of(args.in_gradient, row);
  return sum_over({0, width}, [&](Span at, Vec sum) {
    const Activated opened = activated(args.gate.activation, gate[at]);
    const Vec value = opened.value * up[at];
    out.set(at, value * all(weight));
    if (!for_out) return sum;
    const Vec gradient = for_out[at];
    for_gate.set(at, gradient * all(weight) * up[at] * opened.slope);
    for_gate.from(width).set(at, gradient * all(weight) * opened.value);
    return hn::MulAdd(gradient, value, sum);
  });
}

float gate_pairs(const ExpertGateArgs& args, Index row, float weight, float* scratch) {
  const Index width = args.out.columns;
  float* const pairs = scratch;
  float* const out = pairs + (2 * width);
  copy_row(row_of(args.in, row), {pairs}, {0, 2 * width});
  float sum = 0;
  for (Index i = 0; i < width; ++i) {
    const ExpertGateArgs::Result result = args.of(pairs[2 * i], pairs[(2 * i) + 1]);
    const float gradient = args.out_gradient ? args.out_gradient.at(row, i) : 0.0F;
    out[i] = result.value * weight;
    pairs[2 * i] = gradient * weight * result.by_gate;
    pairs[(2 * i) + 1] = gradient * weight * result.by_up;
    sum += gradient * result.value;
  }
  copy_row({out}, row_of(args.out, row), {0, width});
  if (args.out_gradient) copy_row({pairs}, row_of(args.in_gradient, row), {0, 2 * width});
  return sum;
}

void sum_rows_of(const MoveRowsArgs& args, Index token, Range columns, Row sum) {
  const Row out = row_of(args.tokens, token);
  for_spans(columns, [&](Span at) { sum.set(at, args.accumulate ? out[at] : all(0)); });
  for (int slot = 0; slot < args.assignments.most_per_token; ++slot) {
    const Index row = args.assignments.row_of(token, slot);
    if (row < 0) continue;
    const Row term = row_of(args.rows, row);
    for_spans(columns, [&](Span at) { sum.set(at, sum[at] + term[at]); });
  }
  copy_row(sum, out, columns);
}

}  // namespace

template <>
void run(Workers& workers, const AssignArgs& args) {
  const Assignments& all = args.assignments;
  std::int32_t* const next = workers.scratch<std::int32_t>(0, all.experts);
  std::fill_n(next, all.experts, 0);
  for (Index token = 0; token < args.routing.rows; ++token) {
    for (int expert = 0; expert < all.experts; ++expert) next[expert] += args.chose(token, expert) ? 1 : 0;
  }
  all.bounds[0] = 0;
  for (int expert = 0; expert < all.experts; ++expert) all.bounds[expert + 1] = all.bounds[expert] + next[expert];
  std::copy_n(all.bounds, all.experts, next);
  std::fill_n(all.numbers, args.routing.rows * all.most_per_token, 0);
  for (Index token = 0; token < args.routing.rows; ++token) {
    std::int32_t* number = all.numbers + (token * all.most_per_token);
    for (int expert = 0; expert < all.experts; ++expert) {
      if (!args.chose(token, expert)) continue;
      all.sources[next[expert]] = {static_cast<std::int32_t>(token), args.first_expert + expert};
      *number++ = ++next[expert];
    }
  }
}

template <>
void run(Workers& workers, const MoveRowsArgs& args) {
  const Range columns{0, args.rows.columns};
  if (args.accumulate && args.assignments.rows() == 0) return;
  workers.split(args.back ? args.tokens.rows : args.assignments.rows(), columns.end, [&](Range share, int part) {
    for (Index i = share.begin; i < share.end; ++i) {
      if (args.back) {
        sum_rows_of(args, i, columns, {workers.scratch(part, columns.end)});
      } else if (args.tokens) {
        copy_row(row_of(args.tokens, args.assignments.source_of(i).token), row_of(args.rows, i), columns);
      } else {
        for_spans(columns, [&](Span at) { row_of(args.rows, i).set(at, all(1)); });
      }
    }
  });
}

template <>
void run(Workers& workers, const ExpertGateArgs& args) {
  workers.split(args.assignments.rows(), args.in.columns, [&](Range rows, int part) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const auto [token, expert] = args.assignments.source_of(row);
      const float weight = args.routing.floats(token)[expert];
      const float gradient = args.gate.limit == 0
                                 ? gate_halves(args, row, weight)
                                 : gate_pairs(args, row, weight, workers.scratch(part, 3 * args.out.columns));
      if (args.routing_gradient) args.routing_gradient.floats(token)[expert] = gradient;
    }
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
