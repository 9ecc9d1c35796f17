#include "engine/divisibility.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "graph/spreading.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

constexpr int most_suggested = 256;

/// "1, 2, 4": the sizes of one axis that work beside the other's.
std::string sizes_that_work(const std::vector<Divisibility>& needs, RowRanks ranks, int RowRanks::* axis) {
  std::vector<int> sizes;
  for (ranks.*axis = 1; ranks.*axis <= most_suggested; ++(ranks.*axis)) {
    if (std::ranges::all_of(needs, [&](const Divisibility& need) { return need.allows(ranks); }))
      sizes.push_back(ranks.*axis);
  }
  return fmt::format("{}", fmt::join(sizes, ", "));
}

std::string way_out(const std::vector<Divisibility>& needs, RowRanks ranks) {
  std::vector<std::string> ways;
  for (const auto& [name, axis] : {std::pair("tensor", &RowRanks::tensor), std::pair("context", &RowRanks::context),
                                   std::pair("expert", &RowRanks::expert)}) {
    const std::string sizes = sizes_that_work(needs, ranks, axis);
    if (ranks.*axis > 1 && !sizes.empty()) ways.push_back(fmt::format("parallel.{} to one of {}", name, sizes));
  }
  if (!ways.empty()) return fmt::format("set {}", fmt::join(ways, ", or "));
  return fmt::format("with parallel.context = 1, parallel.tensor may be one of {}",
                     sizes_that_work(needs, {}, &RowRanks::tensor));
}

}  // namespace

void check_divisibility(const Config& config, const Model& model) {
  const RowRanks ranks = config.parallel;
  if (ranks.expert > 1 && model.routed_layers == 0) {
    throw InputError("{}: parallel.expert = {}, but this {} has no routed experts; remove that key",
                     config.origin("parallel.expert"), ranks.expert, model.type);
  }
  if (ranks.size() * ranks.expert == 1) return;
  const std::string& origin = config.origin(ranks.tensor > 1 ? "parallel.tensor" : "parallel.context");
  const std::string product =
      fmt::format("parallel.tensor {} x parallel.context {} = {}", ranks.tensor, ranks.context, ranks.size());
  std::vector<Divisibility> needs = divisibilities_of(model);
  // Heads come before the widths that follow from them.
  std::ranges::stable_sort(needs, {}, [](const Divisibility& need) {
    return std::pair(need.rule == Divisibility::Rule::multiple_or_divisor_of_all, need.size);
  });
  const auto unmet = std::ranges::find_if_not(needs, [&](const Divisibility& need) { return need.allows(ranks); });
  if (unmet != needs.end() && unmet->rule == Divisibility::Rule::multiple_of_expert) {
    throw InputError("{}: the model's {} experts are not a multiple of parallel.expert = {}; {}",
                     config.origin("parallel.expert"), unmet->size, ranks.expert, way_out(needs, ranks));
  }
  if (unmet != needs.end()) {
    const bool either = unmet->rule == Divisibility::Rule::multiple_or_divisor_of_all;
    const bool by_tensor = unmet->rule == Divisibility::Rule::multiple_of_tensor;
    throw InputError("{}: the model's {} {} are {} of {}; {}", origin, unmet->size, unmet->what,
                     either ? "neither a multiple nor a divisor" : "not a multiple",
                     by_tensor ? fmt::format("parallel.tensor = {}", ranks.tensor) : product, way_out(needs, ranks));
  }
  if (const std::int64_t length = config.data.sequence_length; length % ranks.size() != 0) {
    const std::int64_t above = round_up(length, ranks.size());
    throw InputError("{}: data.sequence_length = {} is not a multiple of {}; {}{} would work",
                     config.origin("data.sequence_length"), length, product,
                     above > ranks.size() ? fmt::format("{} or ", above - ranks.size()) : "", above);
  }
}

}  // namespace zt
