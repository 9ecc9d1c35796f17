#include <ATen/ops/cat.h>

#include "tensors.hpp"

namespace zt {
namespace {

struct ProductCase {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  bool bias = false;
  bool into_floats = false;
};

void check_product(const ProductCase& shape, DType dtype) {
  INFO(shape.rows << " x " << shape.columns << " x " << shape.depth << ", transposes " << shape.transpose_a
                  << shape.transpose_b << ", accumulate " << shape.accumulate << ", bias " << shape.bias);
  const DType out_dtype = shape.into_floats ? DType::f32 : dtype;
  const float alpha = shape.accumulate ? 0.75F : 1;
  const at::Tensor left = random_values(1, dtype, shape.rows, shape.depth);
  const at::Tensor right = random_values(2, dtype, shape.depth, shape.columns);
  const at::Tensor offsets = random_values(3, dtype, 1, shape.columns);
  const at::Tensor before = random_values(4, out_dtype, shape.rows, shape.columns);
  at::Tensor expected = left.mm(right).mul(alpha);
  if (shape.bias) expected = expected.add(offsets);
  if (shape.accumulate) expected = expected.add(before);

  const Operand a(shape.transpose_a ? left.t() : left, dtype);
  const Operand b(shape.transpose_b ? right.t() : right, dtype);
  const Operand bias(offsets, dtype);
  on_every_machine(dtype, [&](Kernels& kernels) {
    const Operand out = shape.accumulate ? Operand(before, out_dtype) : Operand(out_dtype, shape.rows, shape.columns);
    kernels.run(MatmulArgs{out, a, b, shape.transpose_a, shape.transpose_b, shape.accumulate, alpha,
                           shape.bias ? bias : Matrix()});
    CHECK(out.error_against(expected, 2e-6) <= 1);
  });
}

TEST_CASE("a product is right for every transposition, and rounded once") {
  for (const DType dtype : every_dtype) {
    for (const auto [rows, columns, depth] : {std::array{1, 1, 1}, {67, 131, 75}, {101, 35, 419}, {56, 48, 6}}) {
      check_product({rows, columns, depth, false, true, false, true}, dtype);
      check_product({rows, columns, depth, false, false, true, true}, dtype);
      check_product({rows, columns, depth, true, false, true, false, true}, dtype);
      check_product({rows, columns, depth, true, true}, dtype);
    }
  }
}

TEST_CASE("a product is right when it is larger than every block") {
  check_product({683, 701, 397, false, true, false, true}, DType::bf16);
  check_product({531, 1301, 9, false, false, true}, DType::f16);
  check_product({701, 683, 397, true, false, true}, DType::f32);
}

TEST_CASE("a product over nothing is its bias") {
  const at::Tensor offsets = random_values(1, DType::f32, 1, 5);
  const Operand bias(offsets, DType::f32);
  on_every_machine(DType::f32, [&](Kernels& kernels) {
    const Operand out(DType::f32, 3, 5);
    kernels.run(MatmulArgs{.out = out, .a = {.rows = 3}, .b = {.columns = 5}, .bias = bias});
    CHECK(out.error_against(offsets.expand({3, 5}), 0) == 0);
  });
}

struct AttentionCase {
  std::vector<std::int32_t> segments;  ///< Their lengths, over all sequences.
  std::int64_t length = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t window = 0;
  float dropout = 0;
  float deviation = 1;
};

struct Attended {
  at::Tensor out;
  at::Tensor log_sum_exp;
};

Attended plain_attention(const AttentionArgs& args, const at::Tensor& query, const at::Tensor& key,
                         const at::Tensor& value) {
  const std::int64_t length = args.sequence_length;
  const std::int64_t heads = query.size(1) / args.head_dim;
  std::vector<at::Tensor> outs;
  std::vector<at::Tensor> log_sums;
  for (std::int64_t first = 0; first < query.size(0); first += length) {
    const auto by_head = [&](const at::Tensor& all) {
      const at::Tensor split = all.narrow(0, first, length).view({length, -1, args.head_dim}).transpose(0, 1);
      return split.repeat_interleave(heads / split.size(0), 0);
    };
    const at::Tensor positions = indices_of({args.positions + first, args.positions + first + length}).unsqueeze(1);
    const at::Tensor index = positions.new_ones({length}).cumsum(0);
    const at::Tensor distance = index.unsqueeze(1).sub(index);
    const at::Tensor unseen = distance.lt(0)
                                  .logical_or(distance.gt(positions))
                                  .logical_or(distance.ge(args.window > 0 ? args.window : length));
    const at::Tensor scores =
        by_head(query).bmm(by_head(key).transpose(1, 2)).mul(args.scale).masked_fill(unseen, -INFINITY);
    at::Tensor weights = scores.softmax(2);
    if (args.mask.probability > 0) {
      weights = weights.mul(dropout_factors(args.mask, first / length, heads * length, length).view_as(weights));
    }
    outs.push_back(weights.bmm(by_head(value)).transpose(0, 1).reshape({length, -1}));
    log_sums.push_back(scores.detach().logsumexp(2));
  }
  return {at::cat(outs), at::cat(log_sums, 1)};
}

void check_attention(const AttentionCase& shape, DType dtype) {
  std::vector<std::int32_t> positions;
  for (const std::int32_t size : shape.segments) {
    for (std::int32_t position = 0; position < size; ++position) positions.push_back(position);
  }
  const std::int64_t tokens = std::ssize(positions);
  const std::int64_t width = shape.heads * shape.head_dim;
  const std::int64_t kv_width = shape.kv_heads * shape.head_dim;
  const std::array row_keys{row_key(1, 2, 3), row_key(1, 2, 4)};
  AttentionArgs args{.head_dim = shape.head_dim,
                     .sequence_length = shape.length,
                     .window = shape.window,
                     .scale = 1 / std::sqrt(static_cast<float>(shape.head_dim)),
                     .positions = positions.data(),
                     .mask = {shape.dropout, 5, row_keys.data()}};
  const at::Tensor query = leaf(random_values(1, dtype, tokens, width, shape.deviation));
  const at::Tensor key = leaf(random_values(2, dtype, tokens, kv_width, shape.deviation));
  const at::Tensor value = leaf(random_values(3, dtype, tokens, kv_width));
  const at::Tensor gradient = random_values(4, dtype, tokens, width);
  const Attended expected = plain_attention(args, query, key, value);
  expected.out.backward(gradient);

  // An error in a score is an error in an exponent, and the backward also reads the rounded output.
  const double noise = 2e-6 * shape.deviation * shape.deviation;
  const double backward_noise = noise + rounding_of(dtype);
  const std::array<Operand, 4> inputs{{{query, dtype}, {key, dtype}, {value, dtype}, {gradient, dtype}}};
  args.query = inputs[0];
  args.key = inputs[1];
  args.value = inputs[2];
  on_every_machine(dtype, [&](Kernels& kernels) {
    const Operand out(dtype, tokens, width);
    const Operand log_sums(DType::f32, 1, shape.heads * tokens);
    args.out = out;
    args.log_sum_exp = {log_sums.elements().data, DType::f32, shape.heads, tokens, tokens};
    kernels.run(args);
    CHECK(out.error_against(expected.out, noise) <= 1);
    CHECK(log_sums.error_against(expected.log_sum_exp) <= 1);

    const Operand query_gradient(dtype, tokens, width);
    const Operand key_gradient(dtype, tokens, kv_width);
    const Operand value_gradient(dtype, tokens, kv_width);
    kernels.run(AttentionBackwardArgs{args, inputs[3], query_gradient, key_gradient, value_gradient});
    CHECK(query_gradient.error_against(query.grad(), backward_noise) <= 1);
    CHECK(key_gradient.error_against(key.grad(), backward_noise) <= 1);
    CHECK(value_gradient.error_against(value.grad(), noise) <= 1);
  });
}

TEST_CASE("attention and its gradients match autograd") {
  for (const DType dtype : every_dtype) {
    SECTION(std::string("with grouped queries, in ") + std::string(name_of(dtype))) {
      check_attention({.segments = {139, 139}, .length = 139, .heads = 4, .kv_heads = 2, .head_dim = 22}, dtype);
    }
    SECTION(std::string("with segments, a window and dropout, in ") + std::string(name_of(dtype))) {
      check_attention({{1, 110, 2, 86, 199}, 199, 2, 2, 7, 41, 0.25F}, dtype);
    }
  }
  SECTION("on packed segments that begin inside a block") {
    check_attention({{97, 5, 131}, 233, 3, 1, 64}, DType::f32);
  }
  SECTION("on one long head, which threads share") { check_attention({{611}, 611, 1, 1, 83, 0, 0.1F}, DType::f32); }
  SECTION("on a few tokens") { check_attention({{2, 2}, 2, 2, 1, 1}, DType::f32); }
  SECTION("on scores whose exponentials overflow") { check_attention({{131}, 131, 2, 1, 18, 0, 0, 9}, DType::f32); }
}

}  // namespace
}  // namespace zt
