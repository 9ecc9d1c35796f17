#include "plan/partition.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "support/error.hpp"

namespace zt::planner {
namespace {

/// Every unit but the embedding and the head.
int block_count(const ModelProfile& model) { return static_cast<int>(model.units.size()) - 2; }

int chunks_per_stage(const PipelineConfig& pipeline) {
  return pipeline.schedule == Schedule::interleaved && pipeline.stages > 1 ? pipeline.chunks : 1;
}

/// Earlier chunks take the remainder, because the last one has the head as well.
std::vector<int> even_blocks(int blocks, int chunks) {
  std::vector<int> counts(chunks, blocks / chunks);
  for (int chunk = 0; chunk < blocks % chunks; ++chunk) ++counts[chunk];
  return counts;
}

std::vector<int> spread_over_chunks(const std::vector<int>& blocks_per_stage, int chunks) {
  const std::size_t stages = blocks_per_stage.size();
  std::vector<int> counts(stages * chunks);
  for (std::size_t stage = 0; stage < stages; ++stage) {
    std::vector<int> shares = even_blocks(blocks_per_stage[stage], chunks);
    if (stage == 0) std::ranges::reverse(shares);  // Its first chunk has the embedding as well.
    for (int chunk = 0; chunk < chunks; ++chunk) counts[(chunk * stages) + stage] = shares[chunk];
  }
  return counts;
}

void check_enough_blocks(const Config& config, int blocks) {
  const int stages = config.pipeline.stages;
  const int chunks = chunks_per_stage(config.pipeline);
  if (stages == 1 || std::int64_t{stages} * chunks <= blocks) return;
  if (stages > blocks) {
    throw InputError("{}: pipeline.stages = {} is more than the model's {} layers; use at most {} stages",
                     config.origin("pipeline.stages"), stages, blocks, blocks);
  }
  const int most = blocks / stages;
  throw InputError("{}: pipeline.stages {} x pipeline.chunks {} is more than the model's {} layers; use {}",
                   config.origin(config.is_set("pipeline.chunks") ? "pipeline.chunks" : "pipeline.schedule"), stages,
                   chunks, blocks,
                   most > 1 ? fmt::format("pipeline.chunks = {}", most)
                            : std::string("fewer stages, or pipeline.schedule = \"1f1b\""));
}

/// The blocks of each chunk, from a list that has a number for each stage or for each chunk.
std::vector<int> listed_blocks(const Config& config, int blocks) {
  const std::vector<int>& listed = config.pipeline.blocks_per_stage;
  const int stages = config.pipeline.stages;
  const int chunks = chunks_per_stage(config.pipeline);
  const auto refuse = [&](const std::string& cause) {
    check_enough_blocks(config, blocks);
    throw InputError(R"({}: pipeline.partition = [{}] {}; [{}] or "balanced" would work)",
                     config.origin("pipeline.partition"), fmt::join(listed, ", "), cause,
                     fmt::join(even_blocks(blocks, stages), ", "));
  };
  const std::int64_t total = std::accumulate(listed.begin(), listed.end(), std::int64_t{0});
  if (total != blocks) refuse(fmt::format("adds up to {} layers, but the model has {}", total, blocks));
  if (stages == 1) return {blocks};
  const bool by_stage = std::ssize(listed) == stages;
  if (!by_stage && std::ssize(listed) != std::int64_t{stages} * chunks) {
    refuse(fmt::format("has {} entries for {} stages", listed.size(), stages));
  }
  for (std::size_t entry = 0; entry < listed.size(); ++entry) {
    // The embedding or the head may have a chunk to itself.
    const int least = (by_stage ? chunks : 1) - (entry == 0 || entry + 1 == listed.size() ? 1 : 0);
    if (listed[entry] >= least) continue;
    refuse(fmt::format("gives {} {} too few layers, {} of at least {}", by_stage ? "stage" : "chunk", entry,
                       listed[entry], least));
  }
  return by_stage ? spread_over_chunks(listed, chunks) : listed;
}

double cost_of(const UnitProfile& unit, const ModelProfile& model, Partition measure) {
  if (measure == Partition::balanced) {
    return unit.phases[Phase::forward].flops + unit.phases[Phase::backward].flops +
           unit.phases[Phase::backward_weights].flops;
  }
  double elements = 0;
  for (const ParamId id : unit.parameters) elements += static_cast<double>(model.parameters[id].elements());
  return elements;
}

struct Cut {
  double score = 0;
  std::vector<int> units;  ///< Of each chunk.
};

/// The cut with the least score into chunks that are not empty and cost `most` or less, where `score(so_far, cost)`
/// adds a chunk.
/// Of equal cuts, it takes the one with more in late chunks, which hold the activations of fewer micro-batches.
template <class Score>
Cut best_cut(const std::vector<double>& costs, int chunks, double most, Score score) {
  constexpr double never = std::numeric_limits<double>::infinity();
  const int units = static_cast<int>(costs.size());
  std::vector<double> best(units + 1, never);  // By the number of units in the chunks so far.
  best[0] = 0;
  std::vector<std::vector<int>> sizes(chunks, std::vector<int>(units + 1));
  for (int chunk = 0; chunk < chunks; ++chunk) {
    std::vector<double> next(units + 1, never);
    for (int end = 1; end <= units; ++end) {
      double cost = 0;
      for (int begin = end - 1; begin >= 0; --begin) {
        cost += costs[begin];
        if (cost > most * (1 + 1e-6) || score(0.0, cost) > next[end] * (1 + 1e-9)) break;
        const double total = score(best[begin], cost);
        if (total > next[end] * (1 + 1e-9)) continue;
        next[end] = total;
        sizes[chunk][end] = end - begin;
      }
    }
    best = std::move(next);
  }
  Cut cut{.score = best[units], .units = std::vector<int>(chunks)};
  for (int chunk = chunks - 1, end = units; chunk >= 0; --chunk) {
    cut.units[chunk] = sizes[chunk][end];
    end -= cut.units[chunk];
  }
  return cut;
}

/// The slowest chunk sets the pace, so it comes first. The others are then made as even as they can be.
std::vector<int> balanced_blocks(const ModelProfile& model, int chunks, Partition measure) {
  std::vector<double> costs;
  costs.reserve(model.units.size());
  for (const UnitProfile& unit : model.units) costs.push_back(cost_of(unit, model, measure));
  // Closing each chunk once it has its share would do no worse than this.
  const double bound = (std::reduce(costs.begin(), costs.end()) / chunks) + std::ranges::max(costs);
  const auto slowest = [](double so_far, double cost) { return std::max(so_far, cost); };
  const auto squares = [](double so_far, double cost) { return so_far + (cost * cost); };
  const double pace = best_cut(costs, chunks, bound, slowest).score;
  std::vector<int> counts = best_cut(costs, chunks, pace, squares).units;
  --counts.front();
  --counts.back();
  return counts;
}

std::vector<int> blocks_per_chunk(const Config& config, const ModelProfile& model) {
  const PipelineConfig& pipeline = config.pipeline;
  const int blocks = block_count(model);
  if (pipeline.partition == Partition::listed) return listed_blocks(config, blocks);
  check_enough_blocks(config, blocks);
  const int chunks = pipeline.stages * chunks_per_stage(pipeline);
  if (chunks == 1 || pipeline.partition == Partition::uniform) return even_blocks(blocks, chunks);
  return balanced_blocks(model, chunks, pipeline.partition);
}

}  // namespace

std::vector<Chunk> partition_units(const Config& config, const ModelProfile& model) {
  std::vector<int> sizes = blocks_per_chunk(config, model);
  ++sizes.front();
  ++sizes.back();
  std::vector<Chunk> chunks;
  int next = 0;
  for (const int size : sizes) {
    Chunk& chunk = chunks.emplace_back();
    for (int i = 0; i < size; ++i) chunk.emplace_back(next++);
  }
  return chunks;
}

}  // namespace zt::planner
