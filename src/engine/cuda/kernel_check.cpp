#include "engine/cuda/kernel_check.hpp"

#include <ATen/core/grad_mode.h>

#include <array>
#include <cmath>
#include <limits>

#include "engine/cuda/kernel_trial.hpp"
#include "engine/runners/aten_ops.hpp"
#include "engine/segments.hpp"
#include "support/error.hpp"
#include "support/random.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

using at::Tensor;

/// A host copy of what was placed; undefined for an operand left out.
Tensor host(const Operand& operand) {
  if (!operand) return {};
  return aten::view_of(operand.values.data(), at::kDouble, std::ssize(operand.values), {})
      .view({operand.rows, operand.columns})
      .clone();
}
Tensor host_vector(const Operand& operand) { return operand ? host(operand).flatten() : Tensor(); }
Tensor host(const std::vector<std::int32_t>& list) {
  return aten::view_of(list.data(), at::kInt, std::ssize(list), {});
}
Tensor leaf(const Tensor& tensor) { return tensor.requires_grad_(); }

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor dense = tensor.detach().to(at::kDouble).contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

void compare(Trial& trial, std::string_view name, const Operand& operand, const Tensor& expected, double slack = 1) {
  if (operand) trial.compare(name, operand, values_of(expected), slack);
}

/// For an operand from Trial::output, which the kernel adds to unless it was NaN.
void compare_sum(Trial& trial, std::string_view name, const Operand& operand, const Tensor& term) {
  if (operand) compare(trial, name, operand, host(operand).nan_to_num(0).add(term));
}

/// One mask, for a kernel and for its definition.
struct Masks {
  DropoutMask fused;
  aten::Mask plain;
};

Masks masks_for(Trial& trial, float probability, std::int64_t rows) {
  constexpr std::uint32_t site = 5;
  std::vector<std::uint64_t> keys(rows);
  for (std::int64_t row = 0; row < rows; ++row) keys[row] = row_key(1, 2, row);
  return {{probability, site, trial.on_device(keys)},
          {probability, site, aten::view_of(keys.data(), at::kLong, rows, {}).clone()}};
}

// Each check runs once for each Spacing, and `variant` counts those runs. The ragged one has the odd sizes.

template <class T>
T pick(int variant, const T& dense, const T& strided, const T& ragged) {
  return std::array{dense, strided, ragged}[variant];
}

void check_matmul(Trial& trial, int variant) {
  const int m = pick(variant, 48, 40, 37);
  const int n = pick(variant, 72, 24, 29);
  const int k = pick(variant, 136, 64, 45);
  // A linear layer's forward and its two gradients; then sums into 16 bits and into fp32, with a bias.
  for (const auto& [transpose_a, transpose_b, accumulate, widens, biased] :
       {std::array{false, true, false, false, true}, std::array{false, false, false, false, false},
        std::array{true, false, true, true, false}, std::array{true, false, false, true, false},
        std::array{false, true, true, false, false}, std::array{true, true, true, true, true}}) {
    const Operand a = transpose_a ? trial.random(k, m) : trial.random(m, k);
    const Operand b = transpose_b ? trial.random(n, k) : trial.random(k, n);
    const Operand bias = biased ? trial.random(1, n) : Operand{};
    const Operand out = trial.output(m, n, widens ? DType::f32 : trial.dtype(), accumulate);
    const float alpha = 0.25F;
    trial.kernels().matmul({out, a, b, transpose_a, transpose_b, accumulate, alpha, bias});
    const Tensor left = (transpose_a ? host(a).t() : host(a)).mul(alpha);
    compare_sum(trial, "out", out, aten::product(left, transpose_b ? host(b).t() : host(b), host_vector(bias)));
  }
}

void check_combine(Trial& trial, int variant) {
  const int columns = pick(variant, 2120, 72, 45);
  const Operand a = trial.random(5, columns);
  const Operand b = trial.random(5, columns, DType::f32);
  const Operand narrowed = trial.output(5, columns);
  trial.kernels().combine({.out = narrowed, .a = b});
  compare(trial, "a copy", narrowed, host(b));
  trial.kernels().combine({.out = b, .a = a, .b = b, .a_scale = 0.5F, .b_scale = -2});
  compare(trial, "a sum in place", b, host(a).mul(0.5).sub(host(b), 2));
}

void check_column_sum(Trial& trial, int variant) {
  const Operand in = trial.random(pick(variant, 2100, 70, 1031), pick(variant, 40, 72, 13));
  const bool accumulate = variant != 1;
  const Operand out = trial.output(1, in.columns, accumulate ? DType::f32 : trial.dtype(), accumulate);
  trial.kernels().column_sum({out, in, accumulate});
  compare_sum(trial, "out", out, host(in).sum(0));
}

void check_embedding(Trial& trial, int variant) {
  const Operand table = trial.random(50, pick(variant, 64, 24, 21));
  const auto indices = trial.random_indices(37, table.rows);
  const bool accumulate = variant == 1;
  const Operand rows = trial.output(37, table.columns, trial.dtype(), accumulate);
  trial.kernels().embedding({rows, table, trial.on_device(indices), accumulate});
  compare_sum(trial, "rows", rows, aten::embedding(host(table), host(indices), -1));
}

void check_embedding_backward(Trial& trial, int variant) {
  const Operand rows = trial.random(pick(variant, 300, 64, 131), pick(variant, 64, 24, 21));
  const bool accumulate = variant != 2;
  const Operand gradient = trial.output(90, rows.columns, variant == 1 ? trial.dtype() : DType::f32, accumulate);
  const auto indices = trial.random_indices(rows.rows, gradient.rows);
  const std::int32_t padding_index = variant == 0 ? -1 : indices[3];
  trial.kernels().embedding_backward({rows, gradient, trial.on_device(indices), accumulate, padding_index});
  const Tensor table = leaf(host(gradient).zero_());
  aten::embedding(table, host(indices), padding_index).backward(host(rows));
  compare_sum(trial, "table", gradient, table.grad());
}

constexpr float norm_eps = 1e-2F;

/// Rows, runs in a row, and a run's width.
std::array<std::array<int, 3>, 2> norm_shapes(int variant) {
  using Shapes = std::array<std::array<int, 3>, 2>;
  return pick(variant, Shapes{{{11, 1, 2304}, {70, 3, 64}}}, Shapes{{{37, 1, 328}, {9, 2, 24}}},
              Shapes{{{3, 1, 8203}, {33, 3, 10}}});
}

void check_norm(Trial& trial, int variant) {
  for (const auto& [rows, runs, width] : norm_shapes(variant)) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      const Operand in = trial.random(rows, std::int64_t{runs} * width);
      const Operand weight = trial.random(1, width);
      const Operand bias = kind == NormKind::layer ? trial.random(1, width) : Operand{};
      const Operand residual = runs == 1 ? trial.random(rows, in.columns) : Operand{};
      const Operand sum = residual ? trial.output(rows, in.columns) : Operand{};
      const Operand out = variant == 1 ? in : trial.output(rows, in.columns);
      trial.kernels().norm({kind, norm_eps, out, in, weight, bias, residual, sum});
      const Tensor x =
          residual ? host(in).add(host(residual)).to(aten::scalar_type(trial.dtype())).to(at::kDouble) : host(in);
      compare(trial, "sum", sum, x);
      compare(trial, "out", out, aten::norm(kind, x, host_vector(weight), host_vector(bias), norm_eps));
    }
  }
}

void check_norm_backward(Trial& trial, int variant) {
  for (const auto& [rows, runs, width] : norm_shapes(variant)) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      const Operand in = trial.random(rows, std::int64_t{runs} * width);
      const Operand weight = trial.random(1, width);
      const Operand for_out = trial.random(rows, in.columns);
      const Operand for_residual = runs == 1 ? trial.random(rows, in.columns) : Operand{};
      const Operand for_in = variant == 1 ? for_out : trial.output(rows, in.columns);
      const bool accumulate = variant != 2;
      const bool frozen = variant == 1 && runs == 1;
      const Operand for_weight = frozen ? Operand{} : trial.output(1, width, DType::f32, accumulate);
      const Operand for_bias = kind == NormKind::rms ? Operand{} : trial.output(1, width, trial.dtype(), accumulate);
      trial.kernels().norm_backward(
          {kind, norm_eps, for_out, in, weight, for_in, for_residual, for_weight, for_bias, accumulate});
      const Tensor x = leaf(host(in));
      const Tensor w = leaf(host_vector(weight));
      const Tensor b = for_bias ? leaf(host_vector(weight)) : Tensor();
      aten::norm(kind, x, w, b, norm_eps).backward(host(for_out));
      compare(trial, "in_gradient", for_in, for_residual ? x.grad().add(host(for_residual)) : x.grad());
      compare_sum(trial, "weight_gradient", for_weight, w.grad());
      if (for_bias) compare_sum(trial, "bias_gradient", for_bias, b.grad());
    }
  }
}

void check_rotary(Trial& trial, int variant) {
  const std::int64_t head_dim = pick(variant, 64, 48, 22);
  const Operand table = trial.random(40, head_dim, DType::f32);
  const Operand in = trial.random(29, 3 * head_dim);
  const Operand out = trial.output(in.rows, in.columns);
  const auto positions = trial.random_indices(in.rows, table.rows);
  trial.kernels().rotary({out, in, trial.on_device(positions), table});
  const Tensor x = leaf(host(in));
  const Tensor rotated = aten::rotary(x, host(positions), host(table));
  compare(trial, "out", out, rotated);
  trial.kernels().rotary({in, in, trial.on_device(positions), table, /*inverse=*/true});
  rotated.backward(host(in));
  compare(trial, "the inverse in place", in, x.grad());
}

template <bool backward>
void check_activation(Trial& trial, int variant) {
  for (const Activation activation :
       {Activation::identity, Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu}) {
    const Operand in = trial.random(7, pick(variant, 328, 72, 53), trial.dtype(), 2);
    const Operand factor = variant == 1 ? Operand{} : trial.random(in.rows, in.columns);
    const Operand result = trial.output(in.rows, in.columns);
    const Tensor x = leaf(host(in));
    const Tensor y = factor ? leaf(host(factor)) : Tensor();
    const Tensor out = factor ? aten::activate(activation, x).mul(y) : aten::activate(activation, x);
    if constexpr (backward) {
      const Operand for_out = trial.random(in.rows, in.columns);
      trial.kernels().activation_backward({activation, for_out, in, result, factor, /*factor_gradient=*/factor});
      out.backward(host(for_out));
      compare(trial, "in_gradient", result, x.grad());
      if (factor) compare(trial, "factor_gradient", factor, y.grad());
    } else {
      trial.kernels().activation({activation, result, in, factor});
      compare(trial, "out", result, out);
    }
  }
}

void check_dropout(Trial& trial, int variant) {
  constexpr std::int64_t length = 7;
  const Operand in = trial.random(3 * length, pick(variant, 136, 72, 53));
  const Operand residual = variant == 1 ? Operand{} : trial.random(in.rows, in.columns);
  const Operand out = trial.output(in.rows, in.columns);
  const Masks masks = masks_for(trial, 0.3F, 3);
  trial.kernels().dropout({out, in, residual, masks.fused, length});
  const Tensor dropped = aten::dropout(host(in), masks.plain);
  compare(trial, "out", out, residual ? dropped.add(host(residual)) : dropped);
}

struct AttentionCase {
  std::int64_t rows, length, heads, kv_heads, head_dim;
  std::int64_t window = 0;
  bool packed = false;
  float dropout = 0;
};

/// Between them they take every route that a GPU has.
std::vector<AttentionCase> attention_cases(int variant) {
  return pick<std::vector<AttentionCase>>(
      variant, {{2, 128, 4, 2, 64}, {2, 75, 2, 1, 24, 0, true, 0.2F}},
      {{2, 135, 2, 2, 16}, {2, 50, 2, 1, 32, 20}, {3, 70, 2, 1, 128, 0, true}, {1, 140, 2, 2, 32, 20, true}},
      {{1, 150, 2, 1, 10, 9}, {2, 37, 1, 1, 70, 0, true, 0.1F}});
}

std::vector<std::int32_t> positions_of(const AttentionCase& shape) {
  std::vector<std::int32_t> positions;
  for (std::int64_t token = 0; token < shape.rows * shape.length; ++token) {
    const bool starts = token % shape.length == 0 || (shape.packed && (token % 97 == 5 || token % 97 == 6));
    positions.push_back(starts ? 0 : positions.back() + 1);
  }
  return positions;
}

/// With room for so few that three rows come in two parts, and with empty ones at the end.
Segments segments_of(Trial& trial, const AttentionCase& shape, const std::vector<std::int32_t>& positions) {
  if (!shape.packed) return {};
  std::vector<std::int32_t> bounds;
  Segments segments = find_segments(positions, {shape.length, /*most_per_part=*/7, /*coarse=*/true}, bounds);
  segments.bounds = trial.on_device(bounds);
  return segments;
}

template <bool backward>
void check_attention(Trial& trial, int variant) {
  // Flash attention rounds probabilities, and their gradients, to 16 bits on the way.
  constexpr double slack = 4;
  for (const AttentionCase& shape : attention_cases(variant)) {
    const std::int64_t tokens = shape.rows * shape.length;
    const Operand query = trial.random(tokens, shape.heads * shape.head_dim);
    const Operand key = trial.random(tokens, shape.kv_heads * shape.head_dim);
    const Operand value = trial.random(tokens, key.columns);
    const Operand out = trial.output(tokens, query.columns);
    const Operand log_sum_exp =
        trial.place(std::vector<double>(shape.heads * tokens), shape.heads, tokens, DType::f32, Spacing::dense);
    const std::vector<std::int32_t> positions = positions_of(shape);
    const Masks masks = masks_for(trial, shape.dropout, shape.rows);
    const float scale = 0.9F / std::sqrt(static_cast<float>(shape.head_dim));
    AttentionArgs args{out,
                       query,
                       key,
                       value,
                       log_sum_exp,
                       shape.head_dim,
                       shape.length,
                       shape.window,
                       scale,
                       trial.on_device(positions),
                       segments_of(trial, shape, positions),
                       masks.fused};
    trial.kernels().attention(args);
    const std::array inputs{leaf(host(query)), leaf(host(key)), leaf(host(value))};
    const auto define = [&](const Tensor& queries, const Tensor& keys, const Tensor& values, const aten::Mask& mask) {
      return aten::attention(queries, keys, values, host(positions),
                             {shape.head_dim, shape.length, shape.window, scale}, mask);
    };
    const Tensor attended = define(inputs[0], inputs[1], inputs[2], masks.plain);
    if constexpr (backward) {
      const Operand for_out = trial.random(tokens, query.columns);
      const Operand for_query = trial.output(tokens, query.columns);
      const Operand for_key = trial.output(tokens, key.columns);
      const Operand for_value = trial.output(tokens, key.columns);
      const Operand stored = trial.place(values_of(attended), tokens, query.columns, trial.dtype());
      args.out = stored;
      trial.kernels().attention_backward({args, for_out, for_query, for_key, for_value});
      attended.backward(host(for_out));
      // A fused backward takes out . out_gradient from the stored, rounded output. The excess in that product lowers
      // each score's gradient by its probability times the excess, which would use up most of the tolerance.
      const Tensor by_head = host(stored).sub(attended.detach()).mul(host(for_out)).unflatten(1, {shape.heads, -1});
      const Tensor excess = by_head.sum(2, true).mul(scale).expand_as(by_head).flatten(1);
      const Tensor keys_as_values = leaf(host(key));
      const Tensor mean_keys = define(host(query), host(key), keys_as_values, {});
      mean_keys.backward(excess.mul(host(query)));
      compare(trial, "query_gradient", for_query, inputs[0].grad().sub(excess.mul(mean_keys)), slack);
      compare(trial, "key_gradient", for_key, inputs[1].grad().sub(keys_as_values.grad()), slack);
      compare(trial, "value_gradient", for_value, inputs[2].grad(), slack);
    } else {
      compare(trial, "out", out, attended, slack);
    }
  }
}

void check_cross_entropy(Trial& trial, int variant) {
  // The first is wider than any GPU's shared memory.
  const Operand logits = trial.random(pick(variant, 3, 9, 21), pick(variant, 120'000, 520, 101), trial.dtype(), 3);
  auto labels = trial.random_indices(logits.rows, logits.columns);
  labels[0] = static_cast<std::int32_t>(logits.columns - 1);
  labels[2] = -100;
  const Operand sum = trial.output(1, 1, DType::f64, /*accumulate=*/true);
  const float scale = 24;
  const bool with_gradient = variant != 1;
  trial.kernels().cross_entropy({logits, trial.on_device(labels), static_cast<double*>(sum.data),
                                 with_gradient ? trial.on_device(std::vector{scale}) : nullptr});
  const Tensor x = leaf(host(logits));
  const Tensor loss = aten::cross_entropy(x, host(labels));
  compare_sum(trial, "loss_sum", sum, loss);
  loss.mul(scale).backward();
  compare(trial, "logits", logits, with_gradient ? x.grad() : x);
}

void check_add_squares(Trial& trial, int variant) {
  const Operand values = trial.random(1, pick(variant, 9000, 8, 2051), variant == 1 ? DType::f32 : trial.dtype());
  const Operand total = trial.output(1, 1, DType::f64, /*accumulate=*/true);
  trial.kernels().add_squares(values.elements(), static_cast<double*>(total.data));
  compare_sum(trial, "total", total, host(values).square().sum());
}

template <bool adamw>
void check_update(Trial& trial, int variant) {
  const std::int64_t count = pick(variant, 2120, 8, 333);
  const Operand master = trial.random(1, count, DType::f32);
  const Operand weights = trial.dtype() == DType::f32 ? Operand{} : trial.output(1, count);
  const Operand gradient = trial.random(1, count, variant == 2 ? trial.dtype() : DType::f32);
  const Operand first = adamw || variant != 1 ? trial.random(1, count, DType::f32) : Operand{};
  const Operand second = adamw ? trial.place(values_of(host(first).square()), 1, count, DType::f32) : Operand{};
  const UpdateArgs args{master.elements(),
                        weights.elements(),
                        gradient.elements(),
                        first.elements(),
                        second.elements(),
                        /*gradient_scale=*/0.5F,
                        /*lr=*/0.25,
                        /*weight_decay=*/0.125,
                        /*beta1=*/first ? 0.9 : 0,
                        /*beta2=*/0.95,
                        /*eps=*/0.01,
                        /*step=*/3};
  const Tensor scaled = host(gradient).mul(args.gradient_scale);
  Tensor moment;
  Tensor updated;
  if constexpr (adamw) {
    trial.kernels().adamw(args);
    moment = host(first).lerp(scaled, 1 - args.beta1);
    const Tensor squares = host(second).lerp(scaled.square(), 1 - args.beta2);
    compare(trial, "second_moment", second, squares);
    const Tensor root = squares.div(1 - std::pow(args.beta2, args.step)).sqrt().add(args.eps);
    updated = host(master)
                  .mul(1 - (args.lr * args.weight_decay))
                  .addcdiv(moment, root, -args.lr / (1 - std::pow(args.beta1, args.step)));
  } else {
    trial.kernels().sgd(args);
    moment = scaled.add(host(master), args.weight_decay);
    if (first) moment = moment.add(host(first), args.beta1);
    updated = host(master).sub(moment, args.lr);
  }
  compare(trial, "first_moment", first, moment);
  compare(trial, "master", master, updated);
  compare(trial, "weights", weights, updated);
}

void check_zero(Trial& trial, int variant) {
  const Operand values = trial.random(1, pick(variant, 2120, 8, 333));
  trial.kernels().zero(values.elements());
  compare(trial, "values", values, host(values).zero_());
}

struct Check {
  const char* kernel;
  void (*run)(Trial&, int variant);
  bool outside_units = false;  ///< Whether the executor or the optimizer calls it, and so an eager run too.
};

constexpr std::array checks = std::to_array<Check>({
    {"matmul", check_matmul},
    {"combine", check_combine, true},
    {"column_sum", check_column_sum},
    {"embedding", check_embedding},
    {"embedding_backward", check_embedding_backward},
    {"norm", check_norm},
    {"norm_backward", check_norm_backward},
    {"rotary", check_rotary},
    {"activation", check_activation<false>},
    {"activation_backward", check_activation<true>},
    {"dropout", check_dropout},
    {"attention", check_attention<false>},
    {"attention_backward", check_attention<true>},
    {"cross_entropy", check_cross_entropy},
    {"add_squares", check_add_squares, true},
    {"adamw", check_update<true>, true},
    {"sgd", check_update<false>, true},
    {"zero", check_zero, true},
});

}  // namespace

std::vector<KernelResult> check_kernels(Device& device, DType dtype, bool eager) {
  const at::AutoGradMode with_gradients(true);
  std::vector<KernelResult> results;
  for (const Check& check : checks) {
    if (eager && !check.outside_units) continue;
    KernelResult& result = results.emplace_back(KernelResult{check.kernel});
    try {
      for (const Spacing spacing : {Spacing::dense, Spacing::strided, Spacing::ragged}) {
        Trial trial(device, dtype, spacing, result);
        check.run(trial, static_cast<int>(spacing));
      }
    } catch (const std::exception& error) {
      // LibTorch's errors go on with a stack trace.
      const std::string_view text = error.what();
      result.failure = text.substr(0, text.find('\n'));
      result.error = std::numeric_limits<double>::infinity();
    }
  }
  return results;
}

void require_sound_kernels(Device& device, DType dtype, bool eager) {
  if (environment_variable("ZEROTRAIN_SKIP_KERNEL_CHECK") == "1") return;
  std::vector<KernelResult> failed = check_kernels(device, dtype, eager);
  std::erase_if(failed, [](const KernelResult& result) { return result.failure.empty(); });
  if (failed.empty()) return;
  throw RunError(
      "the fused kernel {} does not match its definition on {}: {}{}; {}, and run `zerotrain doctor` for a full report",
      failed.front().kernel, device.name(), failed.front().failure,
      failed.size() == 1 ? "" : fmt::format(" (and {} more kernels fail)", failed.size() - 1),
      eager ? R"(even compile.mode = "off" needs it, so use another device)"
            : R"(set compile.mode = "off" to train with LibTorch's own ops)");
}

}  // namespace zt
