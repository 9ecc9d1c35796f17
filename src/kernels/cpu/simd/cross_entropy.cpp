#include <cmath>
#include <limits>

#include "kernels/cpu/simd/sums.hpp"
#include "kernels/ops/cross_entropy.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

/// The lanes beyond a row's end are as low as can be.
Vec logits_at(Row logits, Span at) {
  return at.count == lanes ? logits[at]
                           : hn::IfThenElse(at.mask(), logits[at], all(-std::numeric_limits<float>::infinity()));
}

Vec largest_of(Row logits, Index columns) {
  const auto larger = [](Vec a, Vec b) { return hn::Max(a, b); };
  const auto step = [&](Span at, Vec most) { return larger(logits_at(logits, at), most); };
  return hn::MaxOfLanes(floats, fold({0, columns}, all(std::numeric_limits<float>::lowest()), step, larger));
}

/// Sums exp(logit - largest), and keeps the terms in `powers` if that is given. `next` is the row to fetch meanwhile.
double sum_powers(Row logits, Index columns, Vec largest, Row powers, Row next) {
  // Floats are summed in short runs only, so that the error does not grow with the vocabulary.
  constexpr Index run = 128 * lanes;
  double total = 0;
  for (Index first = 0; first < columns; first += run) {
    total += sum_over({first, std::min(columns, first + run)}, [&](Span at, Vec sum) {
      fetch_ahead(next.from(at.first).data);
      const Vec power = exponential(logits_at(logits, at) - largest);
      if (powers) powers.set(at, power);
      return sum + power;
    });
  }
  return total;
}

/// cap * tanh(x / cap), and its slope.
struct Cap {
  float cap;

  [[nodiscard]] Vec small(Vec x) const { return exponential(hn::Abs(x) * all(-2 / cap)); }
  [[nodiscard]] Vec of(Vec x) const { return hn::CopySign(all(cap) * (all(1) - small(x)) / (all(1) + small(x)), x); }
  [[nodiscard]] Vec slope_at(Vec x) const { return all(4) * small(x) / ((all(1) + small(x)) * (all(1) + small(x))); }
};

void zero_row(const Matrix& logits, Index row) {
  std::memset(row_of(logits, row).data, 0, static_cast<std::size_t>(logits.columns * size_of(logits.dtype)));
}

/// Returns the row's loss. `powers` is room for a row of floats.
double cross_entropy_row(Row logits, Index columns, Index label, const float* gradient_scale, Row powers, Row next) {
  const Vec largest = largest_of(logits, columns);
  const Span at_label{label, 1};
  const Vec label_logit = logits[at_label] - largest;
  const double total = sum_powers(logits, columns, largest, gradient_scale != nullptr ? powers : Row{}, next);
  if (gradient_scale != nullptr) {
    const double label_probability = hn::GetLane(powers[at_label]) / total;
    const Vec factor = all(static_cast<float>(*gradient_scale / total));
    for_spans({0, columns}, [&](Span at) { logits.set(at, powers[at] * factor); });
    logits.set(at_label, all(static_cast<float>((label_probability - 1) * *gradient_scale)));
  }
  return std::log(total) - hn::GetLane(label_logit);
}

/// The same under a cap. `capped` is room for a row of floats.
double capped_row(const CrossEntropyArgs& args, Row logits, Index label, const float* gradient_scale, Row capped,
                  Row next) {
  const Range columns{0, args.logits.columns};
  const Cap cap{args.cap};
  for_spans(columns, [&](Span at) { capped.set(at, cap.of(logits[at])); });
  const double loss = cross_entropy_row(capped, columns.end, label, gradient_scale, capped, next);
  if (gradient_scale == nullptr) return loss;
  for_spans(columns, [&](Span at) { logits.set(at, capped[at] * cap.slope_at(logits[at])); });
  return loss;
}

double partial_row(const PartialCrossEntropyArgs& args, Index row) {
  const Row logits = row_of(args.logits, row);
  const Cap cap{args.cap};
  const PartialCrossEntropyArgs::Softmax softmax = args.softmax_at(row);
  const auto below_peak = [&](Vec x) { return (args.cap > 0 ? cap.of(x) : x) - all(softmax.peak); };
  const Span at_label{args.labels[row] - args.first_label, 1};
  const bool has_label = at_label.first >= 0 && at_label.first < args.logits.columns;
  const Vec label_logit = has_label ? logits[at_label] : all(0);
  if (args.gradient_scale != nullptr) {
    const auto gradient = [&](Vec x, float target) {
      const Vec plain = ((exponential(below_peak(x)) * all(1 / softmax.sum)) - all(target)) * all(args.scale_at(row));
      return args.cap > 0 ? plain * cap.slope_at(x) : plain;
    };
    for_spans({0, args.logits.columns}, [&](Span at) { logits.set(at, gradient(logits[at], 0)); });
    if (has_label) logits.set(at_label, gradient(label_logit, 1));
  }
  return has_label ? std::log(double{softmax.sum}) - hn::GetLane(below_peak(label_logit)) : 0;
}

/// Calls loss_of(row, the row to fetch meanwhile, part) for each labelled row.
void sum_losses(Workers& workers, const CrossEntropyArgs& args, const auto& loss_of) {
  const double total = sum_of_shares(workers, args.logits.rows, args.logits.columns + 1, [&](Range rows, int part) {
    double sum = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const double loss = args.labels[row] >= 0 ? loss_of(row, std::min(row + 1, rows.end - 1), part) : 0;
      if (args.labels[row] < 0 && args.gradient_scale != nullptr) zero_row(args.logits, row);
      if (args.losses != nullptr) args.losses[row] = static_cast<float>(loss);
      sum += loss;
    }
    return sum;
  });
  if (args.loss_sum != nullptr) *args.loss_sum += total;
}

}  // namespace

template <>
void run(Workers& workers, const CrossEntropyArgs& args) {
  const Matrix& logits = args.logits;
  sum_losses(workers, args, [&](Index row, Index next, int part) {
    const Row values = row_of(logits, row);
    const Row powers =
        logits.dtype == DType::f32 && args.cap == 0 ? values : Row{workers.scratch(part, logits.columns)};
    const float factor = args.gradient_scale == nullptr ? 0 : args.scale_at(row);
    const float* const scale = args.gradient_scale == nullptr ? nullptr : &factor;
    return args.cap > 0
               ? capped_row(args, values, args.labels[row], scale, powers, row_of(logits, next))
               : cross_entropy_row(values, logits.columns, args.labels[row], scale, powers, row_of(logits, next));
  });
}

template <>
void run(Workers& workers, const PartialSoftmaxArgs& args) {
  const Index columns = args.logits.columns;
  workers.split(args.logits.rows, columns + 1, [&](Range rows, int part) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* const pair = static_cast<float*>(args.part.data) + (2 * row);
      pair[0] = pair[1] = 0;
      if (args.labels[row] < 0) continue;
      Row logits = row_of(args.logits, row);
      if (args.cap > 0) {
        const Row capped{workers.scratch(part, columns)};
        for_spans({0, columns}, [&](Span at) { capped.set(at, Cap{args.cap}.of(logits[at])); });
        logits = capped;
      }
      const Vec largest = largest_of(logits, columns);
      pair[0] = hn::GetLane(largest);
      pair[1] = static_cast<float>(
          sum_powers(logits, columns, largest, {}, row_of(args.logits, std::min(row + 1, rows.end - 1))));
    }
  });
}

template <>
void run(Workers& workers, const PartialCrossEntropyArgs& args) {
  sum_losses(workers, args, [&](Index row, Index /*next*/, int /*part*/) { return partial_row(args, row); });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
