#include <cmath>
#include <limits>

#include "kernels/cpu/simd/sums.hpp"
#include "kernels/ops/cross_entropy.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

/// Returns the row's loss. `powers` is room for a row of floats, and `next` is the row to fetch meanwhile.
double cross_entropy_row(Row logits, Index columns, Index label, const float* gradient_scale, Row powers, Row next) {
  const Vec lowest = all(-std::numeric_limits<float>::infinity());
  const auto larger = [](Vec a, Vec b) { return hn::Max(a, b); };
  const auto read = [&](Span at) {
    return at.count == lanes ? logits[at] : hn::IfThenElse(at.mask(), logits[at], lowest);
  };
  const Vec largest = hn::MaxOfLanes(
      floats, fold({0, columns}, lowest, [&](Span at, Vec most) { return larger(read(at), most); }, larger));
  const Span at_label{label, 1};
  const Vec label_logit = logits[at_label] - largest;

  // Floats are summed in short runs only, so that the error does not grow with the vocabulary.
  constexpr Index run = 128 * lanes;
  double total = 0;
  for (Index first = 0; first < columns; first += run) {
    total += sum_over({first, std::min(columns, first + run)}, [&](Span at, Vec sum) {
      fetch_ahead(next.from(at.first).data);
      const Vec power = exponential(read(at) - largest);
      if (gradient_scale != nullptr) powers.set(at, power);
      return sum + power;
    });
  }
  if (gradient_scale != nullptr) {
    const double label_probability = hn::GetLane(powers[at_label]) / total;
    const Vec factor = all(static_cast<float>(*gradient_scale / total));
    for_spans({0, columns}, [&](Span at) { logits.set(at, powers[at] * factor); });
    logits.set(at_label, all(static_cast<float>((label_probability - 1) * *gradient_scale)));
  }
  return std::log(total) - hn::GetLane(label_logit);
}

/// The same under a cap. `capped` is room for a row of floats.
double capped_row(const CrossEntropyArgs& args, Row logits, Index label, Row capped, Row next) {
  const Range columns{0, args.logits.columns};
  const Vec cap = all(args.cap);
  const Vec rate = all(-2 / args.cap);
  for_spans(columns, [&](Span at) {
    const Vec small = exponential(hn::Abs(logits[at]) * rate);
    capped.set(at, hn::CopySign(cap * (all(1) - small) / (all(1) + small), logits[at]));
  });
  const double loss = cross_entropy_row(capped, columns.end, label, args.gradient_scale, capped, next);
  if (args.gradient_scale == nullptr) return loss;
  for_spans(columns, [&](Span at) {
    const Vec small = exponential(hn::Abs(logits[at]) * rate);
    logits.set(at, capped[at] * all(4) * small / ((all(1) + small) * (all(1) + small)));
  });
  return loss;
}

}  // namespace

template <>
void run(Workers& workers, const CrossEntropyArgs& args) {
  const Matrix& logits = args.logits;
  *args.loss_sum += sum_of_shares(workers, logits.rows, logits.columns, [&](Range rows, int part) {
    double sum = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Row values = row_of(logits, row);
      if (args.labels[row] >= 0) {
        const Row powers =
            logits.dtype == DType::f32 && args.cap == 0 ? values : Row{workers.scratch(part, logits.columns)};
        const Row next = row_of(logits, std::min(row + 1, rows.end - 1));
        sum += args.cap > 0
                   ? capped_row(args, values, args.labels[row], powers, next)
                   : cross_entropy_row(values, logits.columns, args.labels[row], args.gradient_scale, powers, next);
      } else if (args.gradient_scale != nullptr) {
        std::memset(values.data, 0, static_cast<std::size_t>(logits.columns * size_of(logits.dtype)));
      }
    }
    return sum;
  });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
