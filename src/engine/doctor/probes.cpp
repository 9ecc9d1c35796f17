#include "engine/doctor/probes.hpp"

#include <cstring>

#include "support/random.hpp"

namespace zt {
namespace {

double bytes_in(std::initializer_list<Matrix> operands) {
  std::int64_t bytes = 0;
  for (const Matrix& operand : operands) bytes += operand.rows * operand.columns * size_of(operand.dtype);
  return static_cast<double>(bytes);
}

/// y = x w, and its two gradients.
std::array<MatmulArgs, 3> products_of(const Matrix& x, const Matrix& y, const Matrix& x_gradient, const Matrix& weight,
                                      const Matrix& gradient) {
  return {{{.out = y, .a = x, .b = weight, .transpose_b = true},
           {.out = gradient, .a = y, .b = x, .transpose_a = true, .accumulate = true},
           {.out = x_gradient, .a = y, .b = weight}}};
}

Work work_of_products(const Matrix& x, const Matrix& y, const Matrix& weight, const Matrix& gradient) {
  return {.flops = 6.0 * static_cast<double>(x.rows * x.columns * y.columns),
          .bytes = (3 * bytes_in({x, y})) + (2 * bytes_in({weight, gradient})),
          .kernels = 3};
}

}  // namespace

Probes::Probes(Device& device, Kernels& kernels)
    : device_(device),
      kernels_(kernels),
      sizes_(device.address().cuda ? Sizes{4096, 8192, 8192, 256, 4096, 128, 2, 1 << 25, 1 << 26}
                                   : Sizes{512, 1536, 384, 32, 192, 64, 8, 1 << 23, 1 << 23}) {
  std::vector<float> values(1 << 18);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = (static_cast<float>(mix(0, i) % 2001) / 1000) - 1;
  pattern_ = {upload(values), DType::f32, std::ssize(values)};
}

std::byte* Probes::allocate(std::int64_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }

template <class T>
T* Probes::upload(const std::vector<T>& values) {
  void* const memory = allocate(std::ssize(std::as_bytes(std::span(values))));
  device_.upload(std::as_bytes(std::span(values)), memory);
  return static_cast<T*>(memory);
}

Matrix Probes::random(std::int64_t rows, std::int64_t columns, DType dtype, float bound) {
  const Elements all{allocate(rows * columns * size_of(dtype)), dtype, rows * columns};
  for (std::int64_t first = 0; first < all.count; first += pattern_.count) {
    const std::int64_t count = std::min(pattern_.count, all.count - first);
    kernels_.run(CombineArgs{
        .out = as_row(all.slice({first, first + count})), .a = as_row(pattern_.slice({0, count})), .a_scale = bound});
  }
  return {all.data, dtype, rows, columns, columns};
}

Probe Probes::launch() {
  const CombineArgs copy{random(1, 64, DType::f32), random(1, 64, DType::f32)};
  return {[this, copy] { kernels_.run(copy); }};
}

Probe Probes::update(bool on_host) {
  const std::int64_t count = sizes_.streamed_elements;
  const auto array = [&](float bound) {
    if (!on_host) return Elements{random(1, count, DType::f32, bound).data, DType::f32, count};
    const Elements zeros{memory_.emplace_back(device_.allocate_on_host(count * size_of(DType::f32))).get(), DType::f32,
                         count};
    std::memset(zeros.data, 0, zeros.bytes());
    return zeros;
  };
  const AdamwArgs step{{.master = array(1),
                        .gradient = array(1),
                        .first_moment = array(0),
                        .second_moment = array(0),
                        .lr = 1e-6,
                        .beta1 = 0.9,
                        .beta2 = 0.95,
                        .eps = 1e-8}};
  Kernels& kernels = on_host ? device_.host_kernels() : kernels_;
  return {[&kernels, step] { kernels.run(step); }, {.bytes = 7 * static_cast<double>(step.master.bytes())}};
}

Probe Probes::block_kernels(DType dtype) {
  const auto narrow = [&] { return random(sizes_.tokens, sizes_.width, dtype); };
  const auto wide = [&] { return random(sizes_.tokens, sizes_.inner, dtype); };
  const NormArgs norm{.eps = 1e-5F,
                      .out = narrow(),
                      .in = narrow(),
                      .weight = random(1, sizes_.width, dtype),
                      .residual = narrow(),
                      .sum = narrow()};
  const NormBackwardArgs norm_back{.eps = norm.eps,
                                   .out_gradient = norm.out,
                                   .in = norm.sum,
                                   .weight = norm.weight,
                                   .in_gradient = narrow(),
                                   .residual_gradient = norm.residual,
                                   .weight_gradient = random(1, sizes_.width, DType::f32)};
  const ActivationArgs gate{.out = wide(), .in = wide(), .factor = wide()};
  const ActivationBackwardArgs gate_back{
      .out_gradient = gate.out, .in = gate.in, .in_gradient = wide(), .factor = gate.factor, .factor_gradient = wide()};
  const std::vector<KernelCall> calls{norm, gate, gate_back, norm, norm_back, norm_back};
  const double bytes = (16 * bytes_in({norm.in})) + (8 * bytes_in({gate.in}));
  return {[this, calls] {
            for (const KernelCall& call : calls) kernels_.run(call);
          },
          {.bytes = bytes, .kernels = static_cast<int>(calls.size())}};
}

Probe Probes::linear_layers(DType dtype, Rows rows, bool fp8) {
  const std::int64_t tokens = rows == Rows::few ? sizes_.few_tokens : sizes_.tokens;
  const Matrix x = random(tokens, sizes_.width, dtype);
  const Matrix y = random(tokens, sizes_.inner, dtype);
  const Matrix x_gradient = random(tokens, sizes_.width, dtype);
  const std::int64_t room_bytes = fp8_operand_bytes(std::max(tokens, sizes_.width), sizes_.inner, true);
  std::byte* const room = fp8 ? allocate(2 * room_bytes) : nullptr;
  const float* const maximum = upload(std::vector{1.0F});
  std::vector<std::array<MatmulArgs, 3>> layers(sizes_.layers);
  for (auto& layer : layers)
    layer = products_of(x, y, x_gradient, random(sizes_.inner, sizes_.width, dtype),
                        random(sizes_.inner, sizes_.width, DType::f32));
  return {[=, this, turn = std::size_t{0}]() mutable {
            for (const MatmulArgs& product : layers[turn++ % layers.size()]) {
              const Fp8 kind = product.transpose_b ? Fp8::forward : Fp8::a_is_gradient;
              fp8 ? kernels_.run(Fp8ProductArgs{product, kind, maximum, maximum, room}) : kernels_.run(product);
            }
          },
          work_of_products(x, y, layers[0][0].b, layers[0][1].out)};
}

Probe Probes::experts(DType dtype) {
  constexpr int experts = 8;
  const std::int64_t inner = sizes_.inner / 4;
  const std::int64_t rows = 2 * sizes_.tokens;
  std::vector<std::int32_t> bounds(experts + 1);
  for (int expert = 0; expert <= experts; ++expert) bounds[expert] = static_cast<std::int32_t>(expert * rows / experts);
  const Assignments assignments{.bounds = upload(bounds), .experts = experts, .capacity = rows};
  const Matrix x = random(rows, sizes_.width, dtype);
  const Matrix y = random(rows, inner, dtype);
  const auto products =
      products_of(x, y, random(rows, sizes_.width, dtype), random(experts * inner, sizes_.width, dtype),
                  random(experts * inner, sizes_.width, DType::f32));
  return {[=, this] {
            for (const MatmulArgs& one : products)
              kernels_.run(GroupedProductArgs{assignments, one.out, one.a, one.b, one.transpose_a, one.transpose_b,
                                              one.accumulate});
          },
          work_of_products(x, y, products[0].b, products[1].out)};
}

Probe Probes::attention(DType dtype) {
  const std::int64_t length = sizes_.sequence_length;
  std::vector<std::int32_t> positions(sizes_.tokens);
  for (std::int64_t token = 0; token < sizes_.tokens; ++token)
    positions[token] = static_cast<std::int32_t>(token % length);
  const auto queries = [&] { return random(sizes_.tokens, sizes_.width, dtype); };
  const auto keys = [&] { return random(sizes_.tokens, sizes_.width / 2, dtype); };
  const AttentionArgs forward{.out = queries(),
                              .query = queries(),
                              .key = keys(),
                              .value = keys(),
                              .log_sum_exp = random(sizes_.width / sizes_.head_dim, sizes_.tokens, DType::f32),
                              .head_dim = sizes_.head_dim,
                              .sequence_length = length,
                              .positions = upload(positions)};
  const AttentionBackwardArgs backward{forward, queries(), queries(), keys(), keys()};
  return {[=, this] {
            kernels_.run(forward);
            kernels_.run(backward);
          },
          {.flops = 7.0 * static_cast<double>(sizes_.tokens * sizes_.width * (length + 1)),
           .bytes = 6 * bytes_in({forward.query, forward.key}),
           .kernels = 2}};
}

Probe Probes::block() {
  const std::array parts{linear_layers(DType::f32), block_kernels(DType::f32), attention(DType::f32)};
  return {[parts] {
    for (const Probe& part : parts) part.run();
  }};
}

Probe Probes::move() {
  const std::int64_t count = sizes_.streamed_elements;
  const Elements from{random(1, count, DType::f32).data, DType::f32, count};
  const Elements into{memory_.emplace_back(device_.allocate_on_host(from.bytes())).get(), DType::f32, count};
  return {[=, this] { device_.wait(device_.start({from, into, true})); }, {.bytes = static_cast<double>(from.bytes())}};
}

Probe Probes::ring(Communicator& communicator, Team team, int member, int ranks, bool large) {
  const std::int64_t part = large ? round_up(sizes_.sent_elements / ranks, 64) : 64;
  const Elements whole{random(ranks, part, DType::f32, 0).data, DType::f32, ranks * part};
  const Elements own = whole.slice({member * part, (member + 1) * part});
  std::vector<std::int64_t> bounds(ranks + 1);
  for (int index = 0; index <= ranks; ++index) bounds[index] = index * part;
  return {[=, &communicator] {
            communicator.wait(communicator.reduce_scatter(team, whole, own, bounds));
            communicator.wait(communicator.all_gather(team, own, whole, bounds));
          },
          {.bytes = 2 * static_cast<double>(whole.bytes() - own.bytes()), .kernels = 2}};
}

}  // namespace zt
