#include "engine/generation/forward_pass.hpp"

#include <algorithm>
#include <numeric>

#include "engine/runners/runners.hpp"

namespace zt {
namespace {

constexpr std::int64_t chunk_elements = std::int64_t{1} << 20U;

/// The most that one unit's evaluation writes to a region.
std::int64_t bytes_for(Region region, std::span<const UnitProfile> units) {
  std::int64_t bytes = alignment_bytes;
  for (const UnitProfile& unit : units) bytes = std::max(bytes, unit.phases[Phase::evaluate].written_bytes[region]);
  return bytes;
}

}  // namespace

ForwardPass::ForwardPass(const Model& model, const TensorSource& weights, DType dtype, Device& device)
    : model_(model), dtype_(dtype), device_(device), for_one_token_(compiled_for(1)) {
  for (const Parameter& parameter : for_one_token_.profile.parameters) load(parameter, weights);
}

CompiledModel ForwardPass::compiled_for(std::int64_t tokens) const {
  return compile(model_, {.sequence_length = tokens, .dtype = dtype_, .logits = true});
}

void ForwardPass::load(const Parameter& parameter, const TensorSource& weights) {
  memory_.push_back(device_.allocate(parameter.elements() * size_of(dtype_)));
  const Elements whole{memory_.back().get(), dtype_, parameter.elements()};
  parameters_.push_back({.weights = whole.data});
  std::vector<std::byte> chunk;
  for (const NamedTensor& part : parameter.parts) {
    for (std::int64_t done = 0; done < part.elements.size(); done += chunk_elements) {
      const Range range{done, std::min(done + chunk_elements, part.elements.size())};
      chunk.resize(range.size() * size_of(dtype_));
      weights.read(part.name, StateKind::weights, range, {chunk.data(), dtype_, range.size()});
      device_.upload(chunk, whole.slice(range.shifted(part.elements.begin)).data);
    }
  }
}

std::vector<float> ForwardPass::next_logits(std::span<const std::int32_t> tokens) {
  // Compiling takes far less time than a pass, so each length gets its own shapes and nothing is padded.
  const std::int64_t length = std::ssize(tokens);
  const CompiledModel body = compiled_for(length);
  const std::span<const UnitProfile> before_head(body.profile.units.data(), body.profile.units.size() - 1);
  const std::span<const UnitProfile> head(&for_one_token_.profile.units.back(), 1);

  // The tokens, and then their positions.
  std::vector<std::int32_t> batch(tokens.begin(), tokens.end());
  batch.resize(2 * length);
  std::iota(batch.begin() + length, batch.end(), 0);
  const auto batch_memory = device_.allocate(std::ssize(batch) * size_of(DType::i32));
  device_.upload(std::as_bytes(std::span(batch)), batch_memory.get());
  const auto* ids = reinterpret_cast<const std::int32_t*>(batch_memory.get());

  auto input = device_.allocate(bytes_for(Region::output, before_head));
  auto output = device_.allocate(bytes_for(Region::output, before_head));
  const auto logits = device_.allocate(bytes_for(Region::output, head));
  const auto scratch =
      device_.allocate(std::max(bytes_for(Region::scratch, before_head), bytes_for(Region::scratch, head)));
  UnitCall call{
      .phase = Phase::evaluate, .batch = {.tokens = ids, .positions = ids + length}, .parameters = parameters_};
  call.regions[Region::scratch] = scratch.get();
  const auto run = [&](UnitRunner& runner, std::int64_t unit, std::byte* from, std::byte* into) {
    call.unit = UnitId(unit);
    call.regions[Region::input] = from;
    call.regions[Region::output] = into;
    runner.run(call);
  };
  const auto body_runner = make_unit_runner(body, device_);
  for (std::int64_t unit = 0; unit < std::ssize(before_head); ++unit) {
    run(*body_runner, unit, input.get(), output.get());
    std::swap(input, output);
  }
  std::byte* const last_token = input.get() + ((length - 1) * model_.hidden_size * size_of(dtype_));
  const auto head_runner = make_unit_runner(for_one_token_, device_);
  run(*head_runner, std::ssize(before_head), last_token, logits.get());

  std::vector<std::byte> stored(model_.vocab_size * size_of(dtype_));
  device_.download(logits.get(), stored);
  std::vector<float> result(model_.vocab_size);
  convert_on_host(stored.data(), dtype_, {result.data(), DType::f32, model_.vocab_size});
  return result;
}

}  // namespace zt
