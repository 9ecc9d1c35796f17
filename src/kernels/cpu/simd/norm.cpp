#include <cmath>

#include "kernels/cpu/simd/sums.hpp"
#include "kernels/ops/norm.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

/// A run is normalised as (x - mean) * scale.
struct Statistics {
  Vec mean;
  Vec scale;
};

HWY_INLINE Statistics statistics_of(NormKind kind, float eps, Row run, Index width) {
  const auto count = static_cast<float>(width);
  if (kind == NormKind::rms) {
    const float squares = sum_over({0, width}, [&](Span at, Vec sum) {
      const Vec x = run[at];
      return hn::MulAdd(x, x, sum);
    });
    return {all(0), all(1 / std::sqrt((squares / count) + eps))};
  }
  const Vec mean = all(sum_over({0, width}, [&](Span at, Vec sum) { return sum + run[at]; }) / count);
  const float squares = sum_over({0, width}, [&](Span at, Vec sum) {
    const Vec centred = hn::IfThenElseZero(at.mask(), run[at] - mean);
    return hn::MulAdd(centred, centred, sum);
  });
  return {mean, all(1 / std::sqrt((squares / count) + eps))};
}

/// The weight plus its offset.
struct Gain {
  Row weight;
  Vec offset;

  HWY_INLINE Vec operator[](Span at) const { return weight ? weight[at] + offset : offset; }
};

void norm_run(const NormArgs& args, Index row, Index first) {
  const Index width = args.weight.columns;
  Row in = row_of(args.in, row).from(first);
  if (args.residual) {
    const Row residual = row_of(args.residual, row).from(first);
    const Row sum = row_of(args.sum, row).from(first);
    for_spans({0, width}, [&](Span at) { sum.set(at, in[at] + residual[at]); });
    in = sum;
  }
  const Statistics statistics = statistics_of(args.kind, args.eps, in, width);
  const Gain weight{row_of(args.weight, 0), all(args.offset)};
  const Row bias = row_of(args.bias, 0);
  const Row out = row_of(args.out, row).from(first);
  for_spans({0, width}, [&](Span at) {
    const Vec weighted = (in[at] - statistics.mean) * statistics.scale * weight[at];
    out.set(at, bias ? weighted + bias[at] : weighted);
  });
  raise_maximum(args.maximum, out, {0, width});
}

/// Adds the run's share of the parameters' gradients to the two sums, which are padded to whole vectors.
void norm_backward_run(const NormBackwardArgs& args, Index row, Index first, float* weight_sums, float* bias_sums) {
  const Index width = args.weight.columns;
  const Row in = row_of(args.in, row).from(first);
  const Row out_gradient = row_of(args.out_gradient, row).from(first);
  const Gain weight{row_of(args.weight, 0), all(args.offset)};
  const Statistics statistics = statistics_of(args.kind, args.eps, in, width);
  const bool with_bias = static_cast<bool>(args.bias_gradient);
  Vec total = all(0);
  Vec along_input = all(0);
  for_spans({0, width}, [&](Span at) {
    const Vec gradient = out_gradient[at];
    const Vec product = gradient * ((in[at] - statistics.mean) * statistics.scale);
    const Vec factor = weight[at];
    total = hn::MulAdd(gradient, factor, total);
    along_input = hn::MulAdd(product, factor, along_input);
    store(load(weight_sums + at.first) + product, weight_sums + at.first);
    if (with_bias) store(load(bias_sums + at.first) + gradient, bias_sums + at.first);
  });
  if (!args.in_gradient) return;

  const Vec offset = all(args.kind == NormKind::layer ? sum_of(total) / static_cast<float>(width) : 0);
  const Vec slope = all(sum_of(along_input) / static_cast<float>(width)) * statistics.scale;
  const Row in_gradient = row_of(args.in_gradient, row).from(first);
  const Row residual_gradient = row_of(args.residual_gradient, row).from(first);
  for_spans({0, width}, [&](Span at) {
    const Vec direct = hn::MulSub(out_gradient[at], weight[at], offset);
    const Vec gradient = hn::NegMulAdd(in[at] - statistics.mean, slope, direct) * statistics.scale;
    in_gradient.set(at, residual_gradient ? gradient + residual_gradient[at] : gradient);
  });
  raise_maximum(args.maximum, in_gradient, {0, width});
}

}  // namespace

template <>
void run(Workers& workers, const NormArgs& args) {
  clear_maximum(args.maximum);
  workers.split(args.in.rows, args.in.columns, [&](Range rows, int /*part*/) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index first = 0; first < args.in.columns; first += args.weight.columns) norm_run(args, row, first);
    }
  });
}

template <>
void run(Workers& workers, const NormBackwardArgs& args) {
  clear_maximum(args.maximum);
  const Index padded = round_up(args.weight.columns, lanes);
  const int parts = workers.split(args.in.rows, args.in.columns, [&](Range rows, int part) {
    float* sums = zeroed_scratch(workers, part, 2 * padded);
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index first = 0; first < args.in.columns; first += args.weight.columns) {
        norm_backward_run(args, row, first, sums, sums + padded);
      }
    }
  });
  add_up_parts(workers, parts, 0, args.weight_gradient, args.accumulate);
  add_up_parts(workers, parts, padded, args.bias_gradient, args.accumulate);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
