// Each gradient rule, compiled in fp32, against the same graph under autograd in float64.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "engine/runners/runners.hpp"
#include "graph/lora.hpp"
#include "graph/ops/all.hpp"
#include "support/random.hpp"

using namespace zt;

namespace {

// No size is a multiple of a vector's width.
constexpr std::int64_t vocabulary = 23;
constexpr std::int64_t width = 21;
constexpr std::int64_t head_dim = 6;
constexpr std::int64_t rows = 2;
constexpr std::int64_t length = 11;
constexpr std::int64_t tokens = rows * length;

using Block = std::function<Value(const Scope&, Value)>;

Value plain_embedding(const Scope& table) { return embedding(table, vocabulary, width); }

Model model_around(const Block& block, const std::function<Value(const Scope&)>& embed = plain_embedding,
                   const std::string& head = "head") {
  Builder builder(1);
  builder.begin_unit("embedding");
  builder.end_unit(embed(builder.scope("table")));
  builder.end_unit(block(builder.scope("block"), builder.begin_unit("block")));
  cross_entropy(linear(builder.scope(head), builder.begin_unit("head"), vocabulary));
  Model model = std::move(builder).finish();
  model.rotations = {{.frequencies = {1, 0.3F, 0.05F}, .scale = 1.1F},
                     {.frequencies = {0.5F, 0.1F}, .context = 4, .short_frequencies = {1, 0.3F}}};
  return model;
}

/// Two rows: three packed examples and one whole, with some tokens unlabelled.
struct Batch {
  std::vector<std::int32_t> ids, labels, positions;
  std::vector<std::int32_t> bounds{0, 4, 5, length, tokens, tokens};
  std::vector<std::uint64_t> row_keys{row_key(1, 1, 0), row_key(1, 1, 1)};
  float gradient_scale = 0.25;

  Batch() {
    for (std::int32_t token = 0; token < tokens; ++token) {
      ids.push_back(token * token % 7);
      labels.push_back(token % 5 == 1 ? -1 : static_cast<std::int32_t>(mix(2, token) % vocabulary));
      positions.push_back(token - *(std::ranges::upper_bound(bounds, token) - 1));
    }
  }
};

/// The two losses, and each trainable tensor's gradient by name.
using Results = std::map<std::string, std::vector<double>>;

/// Drives a runner as the executor would, with just the memory that the profile asks for and NaN in all of it.
class Pass {
 public:
  Pass(const Model& model, CompileOptions options) : model_(compile(model, sized(options))) {
    for (const Parameter& parameter : model_.profile.parameters) {
      const Elements weights{fresh(parameter.elements() * size_of(options.dtype)), options.dtype, parameter.elements()};
      for (const NamedTensor& part : parameter.parts) {
        std::vector<float> values(part.elements.size());
        fill_normal(mix(0, part.name), 0, 0.4F, values);
        convert_on_host(values.data(), DType::f32, weights.slice(part.elements));
      }
      parameters_.push_back({weights.data, {fresh(weights.bytes()), weights.dtype, weights.count}, true});
    }
    regions_.resize(model_.profile.units.size());
  }

  Results results() {
    const std::vector<UnitId> units = model_.profile.units.ids();
    std::vector<double> losses(2);
    for (const UnitId unit : units) run(unit, Phase::evaluate, losses[0]);
    // The first micro-batch overwrites the gradients, and the second adds to them.
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
      for (const UnitId unit : units) run(unit, Phase::forward, losses[1]);
      for (const Phase phase : {Phase::backward, Phase::backward_weights}) {
        std::for_each(units.rbegin(), units.rend(), [&](UnitId unit) { run(unit, phase, losses[1]); });
      }
    }
    Results results{{"losses", losses}};
    for (const ParamId id : model_.profile.parameters.ids()) {
      const Parameter& parameter = model_.profile.parameters[id];
      REQUIRE(parameters_[id.value].overwrite != parameter.trainable);
      if (!parameter.trainable) continue;
      for (const NamedTensor& part : parameter.parts) {
        const Elements gradient = parameters_[id.value].gradient.slice(part.elements);
        results[part.name].resize(gradient.count);
        convert_on_host(gradient.data, gradient.dtype, {results[part.name].data(), DType::f64, gradient.count});
      }
    }
    return results;
  }

 private:
  static CompileOptions sized(CompileOptions options) {
    options.rows = rows;
    options.sequence_length = length;
    options.gradient_dtype = options.dtype;
    return options;
  }

  void* fresh(std::int64_t bytes) { return memory_.emplace_back(bytes, std::byte{0xff}).data(); }

  void run(UnitId unit, Phase phase, double& loss_sum) {
    const PhaseProfile& profile = model_.profile.units[unit].phases[phase];
    if (!profile.runs) return;
    UnitCall call{.unit = unit,
                  .phase = phase,
                  .batch = {batch_.ids.data(),
                            batch_.labels.data(),
                            batch_.positions.data(),
                            {},
                            batch_.row_keys.data(),
                            &batch_.gradient_scale,
                            &loss_sum},
                  .parameters = parameters_};
    for (const Region region : profile.regions()) {
      void*& memory = is_port(region)
                          ? edges_[{model_.profile.units[unit].edges[port_of(region)], holds_gradient(region)}]
                          : regions_[unit.value][region];
      if (profile.written_bytes[region] > 0) memory = fresh(profile.written_bytes[region]);
      call.regions[region] = memory;
    }
    runner_->run(call);
    for (const ParamId id : profile.gradients) parameters_[id.value].overwrite = false;
  }

  static Device& device() {
    static const std::unique_ptr<Device> cpu = make_cpu_device(1);
    return *cpu;
  }

  CompiledModel model_;
  Batch batch_;
  std::vector<std::vector<std::byte>> memory_;
  std::vector<ParameterMemory> parameters_;
  std::vector<PerRegion<void*>> regions_;
  std::map<std::pair<EdgeId, bool>, void*> edges_;
  std::unique_ptr<UnitRunner> runner_ = make_unit_runner(model_, device());
};

double relative_error(const std::vector<double>& ours, const std::vector<double>& theirs) {
  const double error = std::inner_product(ours.begin(), ours.end(), theirs.begin(), 0.0, std::plus(),
                                          [](double a, double b) { return (a - b) * (a - b); });
  return std::sqrt(error / std::inner_product(theirs.begin(), theirs.end(), theirs.begin(), 0.0));
}

void check_as_it_is(const Model& model) {
  const Results expected = Pass(model, {.dtype = DType::f64, .eager = true}).results();
  for (const Recomputation mode : {Recomputation::none, Recomputation::selective, Recomputation::full}) {
    for (const bool splits : {false, true}) {
      const Results ours =
          Pass(model, {.recomputation = mode, .split_backward = splits, .loss_chunk_tokens = splits ? 5 : 0}).results();
      REQUIRE(ours.size() == expected.size());
      for (const auto& [name, values] : expected) {
        INFO(name << ", recomputation " << static_cast<int>(mode) << ", split " << splits);
        CHECK(relative_error(ours.at(name), values) < 1e-5);
      }
    }
  }
}

/// Checks the model, and then with each tensor as the only frozen one and as the only trainable one.
void check_gradients(const Model& model) {
  check_as_it_is(model);
  for (const ParamId chosen : model.parameters.ids()) {
    for (const bool trains : {false, true}) {
      INFO(model.parameters[chosen].parts.front().name << (trains ? " alone trains" : " is frozen"));
      Model changed = model;
      for (const ParamId id : model.parameters.ids()) changed.parameters[id].trainable = (id == chosen) == trains;
      check_as_it_is(changed);
    }
  }
}

Value projected(const Scope& block, Value x) { return linear(block / "out", x, width); }

}  // namespace

TEST_CASE("an embedding's gradient sums repeated tokens, skips the padding row, and joins a tied head's") {
  const auto embed = [](const Scope& table) {
    const Value words = embedding(table, vocabulary, width, {.padding_index = 2});
    return dropout(words + embedding(table / "places", length, width, {.by_position = true}), 0.2F);
  };
  check_gradients(model_around(projected, embed));
  check_gradients(model_around(projected, embed, "table"));
}

TEST_CASE("a product's gradients are autograd's, in both orientations and with a bias") {
  check_gradients(model_around([](const Scope& block, Value x) {
    return linear(block / "b", linear(block / "a", x, 37, {.bias = true}), width, {.bias = true, .transposed = true});
  }));
}

TEST_CASE("a weight that one unit uses twice gets both of its gradients") {
  check_gradients(model_around([](const Scope& block, Value x) {
    for (int use = 0; use < 2; ++use) x = linear(block / "a", layer_norm(block / "n", x, 1e-3F), width, {.bias = true});
    return x;
  }));
}

TEST_CASE("the norms' gradients are autograd's, over rows, over heads and after a residual sum") {
  check_gradients(model_around([](const Scope& block, Value x) {
    x = x + rms_norm(block / "heads", x, 1e-2F, 7);
    x = x + layer_norm(block / "layer", x, 1e-2F);
    return x + rms_norm(block / "rms", x, 1e-2F);
  }));
}

TEST_CASE("each activation's gradient is autograd's, alone and as a gate") {
  for (const Activation function :
       {Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu, Activation::sigmoid}) {
    INFO("activation " << static_cast<int>(function));
    check_gradients(model_around([&](const Scope& block, Value x) {
      const Value gate = linear(block / "gate", x, 19);
      return activate(function, x) + projected(block, activate(function, gate) * linear(block / "up", x, 19));
    }));
  }
}

TEST_CASE("sums, plain products and splits pass gradients to every operand, also to one used twice") {
  check_gradients(model_around([](const Scope& block, Value x) {
    const std::vector<Value> parts = split(linear(block / "a", x + x, 3 * width), {width, width, width});
    return (parts[0] * parts[0]) + (parts[1] * x) + parts[2] + parts[1];
  }));
}

TEST_CASE("dropout's gradient uses the forward pass's mask") {
  check_gradients(
      model_around([](const Scope& block, Value x) { return x + dropout(projected(block, dropout(x, 0.3F)), 0.1F); }));
}

TEST_CASE("the gradients of rotary and of attention are autograd's, with shared keys, a window and dropout") {
  for (const AttentionOptions& options : {AttentionOptions{head_dim, 0, 0.4F}, {head_dim, 3, 0.3F, 0.2F}}) {
    check_gradients(model_around([&](const Scope& block, Value x) {
      const Value query = rotary(linear(block / "q", x, 3 * head_dim, {.bias = true}), RotationId(0), head_dim);
      const Value key = rotary(linear(block / "k", x, head_dim, {.bias = true}), RotationId(1), head_dim);
      return x + projected(block, attention(query, key, linear(block / "v", x, head_dim, {.bias = true}), options));
    }));
  }
}

TEST_CASE("the gradients of scaling, unzipping, and norms with an offset or without a weight are autograd's") {
  check_gradients(model_around([](const Scope& block, Value x) {
    const auto [first, second] = unzip(linear(block / "a", x, 2 * width), 7);
    return x + (norm(block / "n", first, {.eps = 1e-2F, .width = 7, .offset = 1}) * 0.3F) +
           plain_rms_norm(second, 1e-2F, 3, 0.5F);
  }));
}

TEST_CASE("the gradients of the convolution, the decay and the delta rule are autograd's, with shared key heads") {
  check_gradients(model_around([](const Scope& block, Value x) {
    const std::vector<Value> qkv = split(causal_convolution(block / "c", linear(block / "qkv", x, 22), 3), {5, 5, 12});
    const Value decay = log_decay(block, linear(block / "a", x, 3));
    const Value strength = activate(Activation::sigmoid, linear(block / "b", x, 3));
    return x + projected(block, delta_rule(qkv[0], plain_rms_norm(qkv[1], 1e-2F, 5, 0.4F), qkv[2], decay, strength, 5));
  }));
}

TEST_CASE("an edge's gradient goes back past other units, and adds up from reader to reader; so does a capped loss's") {
  Builder builder(1);
  builder.begin_unit("embedding");
  EdgeId edge = builder.send(plain_embedding(builder.scope("side")));
  builder.end_unit(plain_embedding(builder.scope("table")));
  for (int index = 0; index < 3; ++index) {
    Value x = projected(builder.scope("block") / index, builder.begin_unit("block"));
    if (index > 0) {
      const Value side = builder.receive(edge);
      if (index == 1) edge = builder.send(side);
      x = x * side;
    }
    builder.end_unit(x);
  }
  cross_entropy(linear(builder.scope("head"), builder.begin_unit("head"), vocabulary), 2);
  check_gradients(std::move(builder).finish());
}

TEST_CASE("LoRA's factors get autograd's gradients, in a block and in the chunked head") {
  Model model = model_around([](const Scope& block, Value x) {
    const Value gated = linear(block / "a", x, 19) * linear(block / "b", x, 19) * linear(block / "c", x, 19);
    return x + linear(block / "out", gated, width, {.transposed = true});
  });
  add_adapters(model, {"block.a", "block.c", "block.out", "head"}, 3, 0.7F);
  check_as_it_is(model);
}
