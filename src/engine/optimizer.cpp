#include "engine/optimizer.hpp"

#include <algorithm>
#include <cmath>

namespace zt {
namespace {

constexpr std::int64_t disk_piece_elements = std::int64_t{1} << 18U;
constexpr std::int64_t disk_array_bytes = disk_piece_elements * size_of(DType::f32);
constexpr std::int64_t disk_arrays = 1 + std::ssize(moment_kinds);

}  // namespace

Optimizer::Optimizer(const Config& config, const RankState& memory, Device& device)
    : config_(config), memory_(memory), device_(device) {
  if (memory.spill_file() != nullptr) from_disk_ = device.allocate_on_host(2 * disk_arrays * disk_array_bytes);
}

double Optimizer::add_squares(double* on_device) {
  const bool on_host = config_.offload.optimizer != Tier::device;
  if (on_host) device_.synchronize();
  Kernels& kernels = on_host ? device_.host_kernels() : device_.kernels();
  double squares = 0;
  for (const StateSlice& slice : memory_.counted()) {
    if (slice.gradient) kernels.run(AddSquaresArgs{slice.gradient.elements, on_host ? &squares : on_device});
  }
  return squares;
}

RandomRounding Optimizer::rounding_for(const StateSlice& slice, const OptimizerStep& step) const {
  if (config_.optimizer.state_dtype != DType::bf16) return {};
  const Window& window = slice.window;
  expect(std::ssize(window.runs) <= RandomRounding::most_runs, "a window has few runs in its period");
  RandomRounding rounding{mix(mix(mix(config_.run.seed, "rounding"), slice.tensor->name), step.number),
                          slice.places.begin, window.period, window.count_before(window.period)};
  std::ranges::copy(window.runs, rounding.runs.begin());
  return rounding;
}

template <class Work>
void Optimizer::in_reach(const StateSlice& slice, bool with_master, bool with_moments, const Work& work) {
  const Tier tier = slice.master.tier;
  if (tier != Tier::disk) return work(tier == Tier::host ? device_.host_kernels() : device_.kernels(), slice);
  StateSlice part = slice;
  for (std::int64_t begin = 0; begin < slice.places.size(); begin += disk_piece_elements) {
    const Range range{begin, std::min(begin + disk_piece_elements, slice.places.size())};
    part.places = range.shifted(slice.places.begin);
    part.weights = slice.weights.slice(range);
    part.gradient = slice.gradient.slice(range);
    std::array<Located, disk_arrays> stored;
    std::array<Located*, disk_arrays> staged{&part.master, part.moments.data(), &part.moments.back()};
    if (with_master) stored.front() = slice.master.slice(range);
    for (std::size_t i = 0; with_moments && i < moment_kinds.size(); ++i)
      stored.at(i + 1) = slice.moments.at(i).slice(range);
    turn_ = 1 - turn_;
    for (std::int64_t i = 0; i < disk_arrays; ++i) {
      if (!stored.at(i)) continue;
      std::byte* const room = from_disk_.get() + (((turn_ * disk_arrays) + i) * disk_array_bytes);
      *staged.at(i) = {{room, stored.at(i).elements.dtype, range.size()}, Tier::host};
      memory_.read(stored.at(i), room);
    }
    // The piece before this one has had the time of those reads to leave, and the next one takes its room.
    if (!moves_.empty()) {
      await_moves();
      device_.synchronize();
    }
    work(device_.host_kernels(), part);
    for (std::int64_t i = 0; i < disk_arrays; ++i) {
      if (stored.at(i)) memory_.write(staged.at(i)->elements.data, stored.at(i));
    }
  }
}

void Optimizer::apply(const Momentum& momentum, const OptimizerStep& step) {
  for (const StateSlice& slice : memory_.owned(momentum.bucket)) {
    in_reach(slice, false, true, [&](Kernels& kernels, const StateSlice& part) {
      kernels.run(MomentumArgs{direction_in(part.gradient.elements), part.gradient.elements,
                               part.moments.front().elements, static_cast<float>(step.gradient_scale),
                               config_.optimizer.muon_momentum, rounding_for(part, step)});
    });
  }
}

void Optimizer::apply(const Update& update, const OptimizerStep& step) {
  const OptimizerConfig& optimizer = config_.optimizer;
  const bool orthogonalised = memory_.stage().layout.group_of(update.bucket).sharding.orthogonalised;
  const bool sgd = optimizer.type == OptimizerType::sgd;
  const auto update_part = [&](Kernels& kernels, const StateSlice& part) {
    const bool beside = part.weights.tier == part.gradient.tier;
    const Elements master = part.master.elements;
    UpdateArgs args{.master = master,
                    .weights = beside && part.weights.elements.data != master.data ? part.weights.elements : Elements{},
                    .gradient = part.gradient.elements,
                    .lr = step.lr,
                    .weight_decay = part.parameter->decays() ? optimizer.weight_decay : 0};
    if (orthogonalised) {
      // This gives the step the size of AdamW's.
      const std::int64_t columns = part.tensor->shape.back();
      const std::int64_t longer = std::max(columns, part.tensor->whole_elements() / part.tensor->matrices / columns);
      args.gradient_scale = static_cast<float>(0.2 * std::sqrt(static_cast<double>(longer)));
      args.gradient = direction_in(args.gradient);
    } else {
      args.first_moment = part.moments.front() ? part.moments.front().elements : Elements{};
      args.second_moment = part.moments.back() ? part.moments.back().elements : Elements{};
      args.gradient_scale = static_cast<float>(step.gradient_scale);
      args.beta1 = sgd ? optimizer.momentum : optimizer.betas[0];
      args.beta2 = optimizer.betas[1];
      args.eps = optimizer.eps;
      args.step = step.number;
      args.rounding = rounding_for(part, step);
    }
    orthogonalised || sgd ? kernels.run(SgdArgs{args}) : kernels.run(AdamwArgs{args});
    if (!beside) moves_.push_back(device_.start({master, part.weights.elements, part.weights.tier == Tier::host}));
  };
  for (const StateSlice& slice : memory_.owned(update.bucket)) in_reach(slice, true, !orthogonalised, update_part);
  await_moves();
  if (from_disk_) device_.synchronize();
}

void Optimizer::await_moves() {
  for (const MoveId move : moves_) device_.wait(move);
  moves_.clear();
}

void Optimizer::finish() {
  if (memory_.spill_file() != nullptr) memory_.spill_file()->sync();
}

}  // namespace zt
