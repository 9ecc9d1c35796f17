#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/silu.h>

#include "tensors.hpp"

namespace zt {
namespace {

// Primes, and just enough for three threads.
constexpr std::int64_t rows = 199;
constexpr std::int64_t columns = 251;

std::vector<std::int32_t> random_indices(std::int64_t count, std::uint64_t bound) {
  std::vector<std::int32_t> indices;
  for (std::uint64_t i = 0; std::cmp_less(i, count); ++i)
    indices.push_back(static_cast<std::int32_t>(mix(7, i) % bound));
  return indices;
}

TEST_CASE("combine scales, adds and converts between any dtypes") {
  for (const DType from : every_dtype) {
    // One long row, which threads must share by columns.
    const at::Tensor first = random_values(1, from, 1, rows * columns);
    const at::Tensor second = random_values(2, DType::bf16, 1, rows * columns);
    const Operand b(second, DType::bf16);
    on_every_machine(from, [&](Kernels& kernels) {
      const Operand a(first, from);
      for (const DType into : every_dtype) {
        const Operand out(into, 1, rows * columns);
        kernels.run(CombineArgs{.out = out, .a = a});
        CHECK(out.error_against(first.to(scalar_type(into)).to(at::kDouble), 0) == 0);
      }
      kernels.run(CombineArgs{a, a, b, 0.5F, -3});
      CHECK(a.error_against(first.mul(0.5).sub(second, 3)) <= 1);
    });
  }
}

TEST_CASE("a column sum overwrites or accumulates") {
  for (const DType dtype : every_dtype) {
    const at::Tensor values = random_values(1, dtype, rows, columns);
    const at::Tensor before = random_values(2, DType::f32, 1, columns);
    const Operand in(values, dtype);
    on_every_machine(dtype, [&](Kernels& kernels) {
      const Operand fresh(dtype, 1, columns);
      const Operand running(before, DType::f32);
      kernels.run(ColumnSumArgs{fresh, in});
      kernels.run(ColumnSumArgs{running, in, true});
      CHECK(fresh.error_against(values.sum(0)) <= 1);
      CHECK(running.error_against(before.add(values.sum(0))) <= 1);
    });
  }
}

TEST_CASE("an embedding and its gradient match autograd, with repeated and padding indices") {
  constexpr std::int64_t entries = 13;
  constexpr std::int32_t padding = 4;
  const std::vector<std::int32_t> indices = random_indices(2 * rows, entries - 1);
  for (const DType dtype : every_dtype) {
    const at::Tensor weights = leaf(random_values(1, dtype, entries, columns));
    const at::Tensor gradient = random_values(2, dtype, 2 * rows, columns);
    const at::Tensor expected = at::embedding(weights, indices_of(indices), padding);
    expected.backward(gradient);
    const Operand table(weights, dtype);
    on_every_machine(dtype, [&](Kernels& kernels) {
      const Operand out(dtype, 2 * rows, columns);
      kernels.run(EmbeddingArgs{out, table, indices.data()});
      CHECK(out.error_against(expected, 0) == 0);

      const Operand other(gradient, dtype);
      const Operand fresh(dtype, entries, columns);
      const Operand running(weights, DType::f32);
      kernels.run(EmbeddingBackwardArgs{other, fresh, indices.data(), false, padding});
      kernels.run(EmbeddingBackwardArgs{other, running, indices.data(), true, padding});
      CHECK(fresh.error_against(weights.grad()) <= 1);
      CHECK(running.error_against(weights.grad().add(weights)) <= 1);

      kernels.run(EmbeddingArgs{other, table, indices.data(), true});
      CHECK(other.error_against(expected.add(gradient)) <= 1);
    });
  }
}

/// `fused` adds a residual, works in place and accumulates into f32.
void check_norm(NormKind kind, DType dtype, std::int64_t width, std::int64_t runs, bool fused) {
  INFO("layer norm " << (kind == NormKind::layer) << ", width " << width << ", fused " << fused);
  constexpr float eps = 0.01F;
  const bool with_bias = kind == NormKind::layer;
  const at::Tensor input = random_values(1, dtype, rows, width * runs).add(2).to(scalar_type(dtype)).to(at::kDouble);
  const at::Tensor other = random_values(2, dtype, rows, width * runs);
  const at::Tensor gradient = random_values(3, dtype, rows, width * runs);
  const at::Tensor factors = leaf(random_values(4, dtype, 1, width));
  const at::Tensor offsets = leaf(random_values(5, dtype, 1, width));
  const at::Tensor sum = leaf(fused ? input.add(other).to(scalar_type(dtype)).to(at::kDouble) : input);
  const at::Tensor x = sum.view({-1, width});
  const at::Tensor expected = with_bias ? at::layer_norm(x, {width}, factors[0], offsets[0], eps)
                                        : x.mul(x.square().mean(1, true).add(eps).rsqrt()).mul(factors);
  expected.backward(gradient.view_as(expected));

  const Operand weight(factors, dtype);
  const Operand bias(offsets, dtype);
  const Operand residual(other, dtype);
  const Matrix optional_residual = fused ? residual : Matrix();
  on_every_machine(dtype, [&](Kernels& kernels) {
    const Operand in(input, dtype);
    const Operand out(dtype, rows, width * runs);
    kernels.run(
        NormArgs{kind, eps, out, in, weight, with_bias ? bias : Matrix(), optional_residual, fused ? in : Matrix()});
    CHECK(out.error_against(expected) <= 1);
    CHECK(in.error_against(sum, 0) == 0);

    const Operand out_gradient(gradient, dtype);
    const Operand in_gradient = fused ? out_gradient : Operand(dtype, rows, width * runs);
    const Operand weight_gradient = fused ? Operand(factors, DType::f32) : Operand(dtype, 1, width);
    const Operand bias_gradient = fused ? Operand(factors, DType::f32) : Operand(dtype, 1, width);
    kernels.run(NormBackwardArgs{kind, eps, out_gradient, in, weight, in_gradient, optional_residual, weight_gradient,
                                 with_bias ? bias_gradient : Matrix(), fused});
    CHECK(in_gradient.error_against(sum.grad().add(other, fused ? 1 : 0)) <= 1);
    CHECK(weight_gradient.error_against(factors.grad().add(factors, fused ? 1 : 0), 2e-6) <= 1);
    if (with_bias) CHECK(bias_gradient.error_against(offsets.grad().add(factors, fused ? 1 : 0), 2e-6) <= 1);
  });
}

TEST_CASE("the norms and their gradients match autograd") {
  for (const DType dtype : every_dtype) {
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      check_norm(kind, dtype, columns, 1, true);
      check_norm(kind, dtype, 37, 7, false);
    }
  }
}

TEST_CASE("rotary and its inverse match autograd") {
  constexpr std::int64_t half = 19;
  constexpr std::int64_t heads = 7;
  const std::vector<std::int32_t> positions = random_indices(rows, 50);
  const at::Tensor angles = random_values(1, DType::f32, 50, half, 3);
  const Operand table(at::cat({angles.cos(), angles.sin()}, 1), DType::f32);
  const at::Tensor chosen = angles.index_select(0, indices_of(positions)).repeat({1, 2}).unsqueeze(1);
  for (const DType dtype : every_dtype) {
    const at::Tensor input = leaf(random_values(2, dtype, rows, heads * 2 * half));
    const at::Tensor gradient = random_values(3, dtype, rows, heads * 2 * half);
    const at::Tensor x = input.view({rows, heads, 2 * half});
    const at::Tensor turned = at::cat({x.narrow(2, half, half).neg(), x.narrow(2, 0, half)}, 2);
    const at::Tensor expected = x.mul(chosen.cos()).add(turned.mul(chosen.sin()));
    expected.backward(gradient.view_as(expected));
    const Operand in(input, dtype);
    on_every_machine(dtype, [&](Kernels& kernels) {
      const Operand out(dtype, rows, heads * 2 * half);
      const Operand in_place(gradient, dtype);
      kernels.run(RotaryArgs{out, in, positions.data(), table, Matrix(table).columns});
      kernels.run(RotaryArgs{in_place, in_place, positions.data(), table, Matrix(table).columns, true});
      CHECK(out.error_against(expected) <= 1);
      CHECK(in_place.error_against(input.grad()) <= 1);
    });
  }
}

constexpr std::array every_activation{Activation::identity, Activation::silu, Activation::gelu, Activation::gelu_tanh,
                                      Activation::relu};

at::Tensor plain_activation(Activation activation, const at::Tensor& x) {
  if (activation == Activation::identity) return x;
  if (activation == Activation::silu) return at::silu(x);
  if (activation == Activation::relu) return x.relu();
  return at::gelu(x, activation == Activation::gelu ? "none" : "tanh");
}

TEST_CASE("gated activations and their gradients match autograd, in place") {
  for (const DType dtype : every_dtype) {
    const at::Tensor gradient = random_values(3, dtype, rows, columns);
    const Operand out_gradient(gradient, dtype);
    for (const Activation activation : every_activation) {
      INFO("activation " << static_cast<int>(activation));
      const at::Tensor input = leaf(random_values(1, dtype, rows, columns, 2));
      const at::Tensor gate = leaf(random_values(2, dtype, rows, columns));
      const at::Tensor expected = plain_activation(activation, input).mul(gate);
      expected.backward(gradient);
      on_every_machine(dtype, [&](Kernels& kernels) {
        const Operand in(input, dtype);
        const Operand factor(gate, dtype);
        const Operand out(dtype, rows, columns);
        kernels.run(ActivationArgs{activation, out, in, factor});
        kernels.run(ActivationBackwardArgs{activation, out_gradient, in, in, factor, factor});
        CHECK(out.error_against(expected) <= 1);
        CHECK(in.error_against(input.grad()) <= 1);
        CHECK(factor.error_against(gate.grad()) <= 1);
      });
    }
  }
}

TEST_CASE("plain activations, vector and scalar, match autograd from zero to far past the range of exp") {
  std::array<float, 13> points{0, 1e-4F, -1e-4F, 0.7F, -0.7F, 5, -5, 30, -30, 100, -100, 1e4F, -1e4F};
  for (const Activation activation : every_activation) {
    for (float& point : points) {
      INFO("activation " << static_cast<int>(activation) << " at " << point);
      const at::Tensor x = leaf(at::from_blob(&point, {1}).to(at::kDouble));
      const at::Tensor y = plain_activation(activation, x);
      y.backward();
      const auto check = [&](double value, double slope) {
        CHECK(std::abs(value - y.item<double>()) <= 3e-7 * std::abs(point));
        CHECK(std::abs(slope - x.grad().item<double>()) <= 5e-7);
      };
      check(activate(activation, point), activation_slope(activation, point));
      on_every_machine(DType::f32, [&](Kernels& kernels) {
        float value = 0;
        float slope = 1;
        const auto matrix = [](float& element) { return as_row({&element, DType::f32, 1}); };
        kernels.run(ActivationArgs{activation, matrix(value), matrix(point)});
        kernels.run(ActivationBackwardArgs{activation, matrix(slope), matrix(point), matrix(slope)});
        check(value, slope);
      });
    }
  }
}

TEST_CASE("dropout draws the mask that its scalar definition gives") {
  constexpr std::int64_t length = 101;
  const std::array row_keys{row_key(1, 2, 3), row_key(1, 2, 9)};
  const DropoutMask mask{0.3F, 11, row_keys.data()};
  const at::Tensor factors =
      at::cat({dropout_factors(mask, 0, length, columns), dropout_factors(mask, 1, length, columns)});
  for (const DType dtype : every_dtype) {
    const at::Tensor input = random_values(1, dtype, 2 * length, columns);
    const at::Tensor other = random_values(2, dtype, 2 * length, columns);
    const Operand residual(other, dtype);
    on_every_machine(dtype, [&](Kernels& kernels) {
      const Operand in(input, dtype);
      const Operand out(dtype, 2 * length, columns);
      kernels.run(DropoutArgs{out, in, residual, {}, length});
      CHECK(out.error_against(input.add(other)) <= 1);
      kernels.run(DropoutArgs{out, in, residual, mask, length});
      CHECK(out.error_against(input.mul(factors).add(other)) <= 1);
      kernels.run(DropoutArgs{in, in, {}, mask, length});
      CHECK(in.error_against(input.mul(factors)) <= 1);
    });
  }
}

TEST_CASE("cross-entropy and its gradient match autograd, and skip rows without a label") {
  for (const DType dtype : every_dtype) {
    for (const auto& [count, vocabulary, deviation] : {std::tuple{23, 4099, 2.0F}, {23, 3, 1.0F}, {23, 37, 90.0F}}) {
      INFO("vocabulary " << vocabulary);
      std::vector<std::int32_t> labels = random_indices(count, static_cast<std::uint64_t>(vocabulary));
      labels[0] = vocabulary - 1;
      labels[1] = 0;
      labels[5] = labels[22] = -100;
      const float scale = 24;
      const at::Tensor values = leaf(random_values(1, dtype, count, vocabulary, deviation));
      const at::Tensor loss = at::cross_entropy_loss(values, indices_of(labels), {}, at::Reduction::Sum);
      loss.mul(scale).backward();
      on_every_machine(dtype, [&](Kernels& kernels) {
        const Operand logits(values, dtype);
        double sum = 0;
        kernels.run(CrossEntropyArgs{logits, labels.data(), &sum});
        CHECK(logits.error_against(values, 0) == 0);
        kernels.run(CrossEntropyArgs{logits, labels.data(), &sum, &scale});
        CHECK(std::abs((sum / (2 * loss.item<double>())) - 1) < 2e-7);
        CHECK(logits.error_against(values.grad()) <= 1);
      });
    }
  }
}

TEST_CASE("add_squares adds to its total") {
  for (const DType dtype : every_dtype) {
    const at::Tensor values = random_values(1, dtype, 1, rows * columns);
    const Operand in(values, dtype);
    on_every_machine(dtype, [&](Kernels& kernels) {
      double total = 1000;
      kernels.run(AddSquaresArgs{in.elements(), &total});
      CHECK(std::abs(((total - 1000) / values.square().sum().item<double>()) - 1) < 5e-7);
    });
  }
}

struct Optimised {
  at::Tensor weights;
  at::Tensor first;
  at::Tensor second;
};

/// The formulas of torch.optim.AdamW and torch.optim.SGD.
Optimised plain_update(bool adam, const UpdateArgs& args, const Optimised& old, const at::Tensor& scaled_gradient) {
  const at::Tensor gradient = scaled_gradient.mul(args.gradient_scale);
  if (!adam) {
    const at::Tensor buffer = old.first.mul(args.beta1).add(gradient.add(old.weights, args.weight_decay));
    return {old.weights.sub(buffer, args.lr), buffer, old.second};
  }
  const auto step = static_cast<double>(args.step);
  const at::Tensor first = old.first.lerp(gradient, 1 - args.beta1);
  const at::Tensor second = old.second.lerp(gradient.square(), 1 - args.beta2);
  const at::Tensor denominator = second.div(1 - std::pow(args.beta2, step)).sqrt().add(args.eps);
  const at::Tensor direction = first.div(1 - std::pow(args.beta1, step)).div(denominator);
  return {old.weights.mul(1 - (args.lr * args.weight_decay)).sub(direction, args.lr), first, second};
}

void check_updates(bool adam, double beta1, DType dtype) {
  INFO("AdamW " << adam << ", beta1 " << beta1);
  constexpr std::int64_t count = rows * columns;
  UpdateArgs args{.gradient_scale = 0.25F, .lr = 0.1, .weight_decay = 0.2, .beta1 = beta1, .beta2 = 0.999, .eps = 1e-3};
  const at::Tensor start = random_values(1, DType::f32, 1, count);
  const at::Tensor zeros = start.mul(0);
  Optimised expected{start, zeros, zeros};
  std::vector<Operand> gradients;
  std::array<float, 3> scalar{start[0][0].item<float>(), 0, 0};
  for (args.step = 1; args.step <= 3; ++args.step) {
    const at::Tensor gradient =
        gradients.emplace_back(random_values(mix(2, args.step), dtype, 1, count), dtype).values();
    expected = plain_update(adam, args, expected, gradient);
    const auto one = gradient[0][0].item<float>();
    scalar[0] = adam ? adamw_update(adamw_coefficients(args), scalar[0], one, scalar[1], scalar[2])
                     : sgd_update(sgd_coefficients(args), scalar[0], one, scalar[1]);
  }
  CHECK(std::abs(scalar[0] - expected.weights[0][0].item<double>()) < 5e-7);

  on_every_machine(dtype, [&](Kernels& kernels) {
    const Operand master(start, DType::f32);
    const Operand weights(dtype, 1, count);
    const Operand first(zeros, DType::f32);
    const Operand second(zeros, DType::f32);
    args.master = master.elements();
    if (dtype != DType::f32) args.weights = weights.elements();
    if (beta1 > 0) args.first_moment = first.elements();
    if (adam) args.second_moment = second.elements();
    args.step = 0;
    for (const Operand& gradient : gradients) {
      ++args.step;
      args.gradient = gradient.elements();
      adam ? kernels.run(AdamwArgs{args}) : kernels.run(SgdArgs{args});
    }
    CHECK(master.error_against(expected.weights, 3e-7) <= 1);
    CHECK(second.error_against(expected.second) <= 1);
    if (beta1 > 0) CHECK(first.error_against(expected.first) <= 1);
    if (dtype != DType::f32) CHECK(weights.values().equal(master.values().to(scalar_type(dtype)).to(at::kDouble)));
  });
}

TEST_CASE("AdamW and SGD, vector and scalar, take PyTorch's steps") {
  for (const DType dtype : every_dtype) {
    check_updates(true, 0.9, dtype);
    check_updates(false, 0.8, dtype);
    check_updates(false, 0, dtype);
  }
}

}  // namespace
}  // namespace zt
