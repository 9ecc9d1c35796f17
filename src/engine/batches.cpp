#include "engine/batches.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "graph/gpu_attention.hpp"
#include "support/error.hpp"
#include "support/random.hpp"

namespace zt {
namespace {

/// The memory starts with the two gradient scales, and the micro-batches' blocks follow.
constexpr std::int64_t header_bytes = alignment_bytes;

template <class T>
T* at(std::byte* block, std::int64_t offset) {
  return reinterpret_cast<T*>(block + offset);
}

}  // namespace

Batches::Batches(const Config& config, int examples_per_row, int replica, Device& device)
    : config_(config),
      replica_(replica),
      device_(device),
      // The count decides the order of a deterministic sum, which must be the same with graphs and without.
      limits_{config.data.sequence_length,
              most_segments_per_call(config.batch.micro_size, config.data.sequence_length, examples_per_row),
              config.compile == CompileMode::reduce_overhead || config.run.deterministic} {
  const auto place = [&](std::int64_t count, std::int64_t element_bytes) {
    return std::exchange(offsets_.end, round_up(offsets_.end + (count * element_bytes), alignment_bytes));
  };
  const std::int64_t tokens = config.batch.micro_size * config.data.sequence_length;
  offsets_.tokens = place(tokens, sizeof(std::int32_t));
  offsets_.labels = place(tokens, sizeof(std::int32_t));
  offsets_.positions = place(tokens, sizeof(std::int32_t));
  offsets_.segment_bounds = place(most_segment_bounds(config.batch.micro_size, examples_per_row), sizeof(std::int32_t));
  offsets_.row_keys = place(config.batch.micro_size, sizeof(std::uint64_t));
  offsets_.real_tokens = place(config.batch.micro_size, sizeof(std::int32_t));
  offsets_.pairs = place(config.batch.micro_size * config.data.pairs_per_row(), sizeof(Pair));
  memory_ = device.allocate(block_offset(config.batch.accumulation_steps));
  if (config.data.pairs) pair_results_ = device.allocate(margins().bytes() + (tokens * size_of(DType::f32)));
}

Elements Batches::margins() const {
  return {pair_results_.get(), DType::f32, config_.batch.global_size * config_.data.pairs_per_row()};
}

void Batches::list_pairs(const std::vector<PairPlace>& places, std::int64_t row, std::int64_t global_row,
                         std::span<const float> references, std::byte* block) const {
  const std::int64_t slots = config_.data.pairs_per_row();
  expect(std::ssize(places) <= slots, "there is room for a row's pairs");
  const auto first = static_cast<std::int32_t>(row * config_.data.sequence_length);
  const std::int32_t end = places.empty() ? 0 : places.back().end;
  for (std::int64_t slot = 0; slot < slots; ++slot) {
    const bool is_real = slot < std::ssize(places);
    const PairPlace place = is_real ? places[slot] : PairPlace{end, end, end};
    at<Pair>(block, offsets_.pairs)[(row * slots) + slot] = {
        first + place.begin, first + place.middle, first + place.end,
        static_cast<std::int32_t>((global_row * slots) + slot),
        is_real && !references.empty() ? references[place.number] : 0};
  }
}

std::int64_t Batches::block_offset(std::int64_t micro_batch) const {
  return header_bytes + (micro_batch * offsets_.end);
}

HostBatch Batches::read(const Dataset& dataset, std::int64_t first_sample, std::int64_t step,
                        std::span<const float> references) const {
  const BatchConfig& sizes = config_.batch;
  const auto length = static_cast<std::size_t>(config_.data.sequence_length);
  const std::int64_t rows_of_all_replicas = sizes.global_size / sizes.accumulation_steps;
  HostBatch batch{std::vector<std::byte>(block_offset(sizes.accumulation_steps))};
  for (std::int64_t micro_batch = 0; micro_batch < sizes.accumulation_steps; ++micro_batch) {
    std::byte* const block = batch.bytes.data() + block_offset(micro_batch);
    const std::int64_t first_row = (micro_batch * rows_of_all_replicas) + (replica_ * sizes.micro_size);
    for (std::int64_t row = 0; row < sizes.micro_size; ++row) {
      const auto of_row = [&](std::int64_t offset) {
        return std::span(at<std::int32_t>(block, offset) + (row * length), length);
      };
      std::int32_t& real_tokens = at<std::int32_t>(block, offsets_.real_tokens)[row] =
          static_cast<std::int32_t>(length);
      dataset.read(first_sample + first_row + row,
                   {of_row(offsets_.tokens), of_row(offsets_.labels), of_row(offsets_.positions), &real_tokens});
      at<std::uint64_t>(block, offsets_.row_keys)[row] = row_key(config_.run.seed, step, first_row + row);
      list_pairs(dataset.pairs(first_sample + first_row + row), row, first_row + row, references, block);
    }
    const std::span positions(at<std::int32_t>(block, offsets_.positions), sizes.micro_size * length);
    std::vector<std::int32_t> bounds;
    batch.segments.push_back(limits_.most_per_part > 0 ? find_segments(positions, limits_, bounds) : Segments{});
    expect(std::ssize(std::as_bytes(std::span(bounds))) <= offsets_.row_keys - offsets_.segment_bounds,
           "there is room for the segments' bounds");
    std::ranges::copy(bounds, at<std::int32_t>(block, offsets_.segment_bounds));
  }
  for (std::int64_t sample = first_sample; sample < first_sample + sizes.global_size; ++sample) {
    batch.terms += config_.data.pairs ? std::ssize(dataset.pairs(sample)) : dataset.label_count(sample);
    if (replica_ == 0) batch.real_tokens += config_.data.sequence_length - dataset.padding(sample);
  }
  return batch;
}

void Batches::upload(HostBatch batch, double loss_scale) {
  const std::array scales{static_cast<float>(loss_scale / static_cast<double>(std::max<std::int64_t>(batch.terms, 1))),
                          static_cast<float>(loss_scale / static_cast<double>(config_.batch.global_size))};
  std::memcpy(batch.bytes.data(), scales.data(), sizeof scales);
  device_.upload(batch.bytes, memory_.get());
  uploaded_ = std::move(batch);
  in_first_place_ = 0;
}

MicroBatch Batches::in_first_place(int index) {
  if (std::exchange(in_first_place_, index) != index) {
    device_.upload(std::span(uploaded_.bytes).subspan(block_offset(index), offsets_.end),
                   memory_.get() + block_offset(0));
  }
  return in_place(index, 0);
}

MicroBatch Batches::in_place(int index, int place) const {
  std::byte* const block = memory_.get() + block_offset(place);
  Segments segments = uploaded_.segments.at(index);
  if (segments.count > 0) segments.bounds = at<std::int32_t>(block, offsets_.segment_bounds);
  return {.tokens = at<std::int32_t>(block, offsets_.tokens),
          .labels = at<std::int32_t>(block, offsets_.labels),
          .positions = at<std::int32_t>(block, offsets_.positions),
          .segments = segments,
          .row_keys = at<std::uint64_t>(block, offsets_.row_keys),
          .gradient_scale = at<float>(memory_.get(), 0),
          .real_tokens = at<std::int32_t>(block, offsets_.real_tokens),
          .row_gradient_scale = at<float>(memory_.get(), sizeof(float)),
          .preference = !pair_results_
                            ? PreferenceArgs{}
                            : PreferenceArgs{.pairs = at<Pair>(block, offsets_.pairs),
                                             .count = config_.batch.micro_size * config_.data.pairs_per_row(),
                                             .per_token = at<float>(pair_results_.get(), margins().bytes()),
                                             .margins = at<float>(pair_results_.get(), 0)},
          .pair_slots = margins().count};
}

}  // namespace zt
