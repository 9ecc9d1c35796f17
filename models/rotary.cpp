// Rotary's frequencies, under each way of stretching them to a longer context.

#include "models/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace zt {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

/// Names the keys of one table.
struct Keys {
  std::string table = "rope_parameters";

  std::string operator()(std::string_view key) const { return fmt::format("{}.{}", table, key); }
};

/// Brings Transformers 4's rope_theta and rope_scaling into Transformers 5's one table.
void gather_keys(Settings& settings, const Keys& rope) {
  settings.rename("rope_scaling.type", "rope_scaling.rope_type");
  settings.rename(rope("type"), rope("rope_type"));
  settings.rename(rope("rope_theta"), "rope_theta");
  settings.rename("rope_scaling.rope_theta", "rope_theta");
  // An inline table replaces the folder's scaling, but not its base.
  const auto& inline_keys = settings.config().model.keys;
  if (inline_keys.contains("rope_scaling") || inline_keys.contains("rope_parameters")) {
    settings.disinherit("rope_parameters");
    settings.disinherit("rope_scaling");
  }
  settings.rename("rope_parameters", "rope_parameters");  // This drops a null.
  settings.rename("rope_scaling", "rope_parameters");
  settings.rename("rope_theta", rope("rope_theta"));
  settings.rename("original_max_position_embeddings", rope("original_max_position_embeddings"));
  settings.rename("partial_rotary_factor", rope("partial_rotary_factor"));
}

double required(Settings& settings, const Keys& rope, std::string_view key, double example) {
  if (!settings.has(rope(key))) {
    settings.complain({rope("rope_type")}, fmt::format("{} needs a {}, such as {}, in the same table",
                                                       settings.show(rope("rope_type")), key, example));
  }
  return settings.positive(rope(key), example);
}

/// Slows each pair by `factor`, in the share that `share(pair)` gives.
template <class Share>
void stretch(Rotation& rotation, double factor, const Share& share) {
  for (std::size_t pair = 0; pair < rotation.frequencies.size(); ++pair) {
    const double slowed = std::clamp(share(pair), 0.0, 1.0);
    rotation.frequencies[pair] = static_cast<float>(rotation.frequencies[pair] * (1 - slowed + (slowed / factor)));
  }
}

/// Pairs that turn often within the original context stay, those that turn seldom slow down, and the rest blend.
void scale_as_llama3(Settings& settings, const Keys& rope, Rotation& rotation, std::int64_t max_positions) {
  const double factor = required(settings, rope, "factor", 8);
  const double few = required(settings, rope, "low_freq_factor", 1);
  const double many = required(settings, rope, "high_freq_factor", 4);
  const auto context = static_cast<double>(settings.size(rope("original_max_position_embeddings"), max_positions));
  if (many <= few) {
    settings.complain(
        {rope("high_freq_factor"), rope("low_freq_factor")},
        settings.show(rope("high_freq_factor")) + " must be above " + settings.show(rope("low_freq_factor")));
    return;
  }
  stretch(rotation, factor,
          [&](std::size_t pair) { return (many - (context * rotation.frequencies[pair] / full_turn)) / (many - few); });
}

/// The same idea with a blend that is linear in the pair's index, and with sharper attention.
void scale_as_yarn(Settings& settings, const Keys& rope, Rotation& rotation, double base, std::int64_t max_positions) {
  const auto context = static_cast<double>(settings.size(rope("original_max_position_embeddings"), max_positions));
  const double factor =
      settings.optional_positive(rope("factor")).value_or(static_cast<double>(max_positions) / context);
  const auto pairs = static_cast<double>(rotation.frequencies.size());
  const auto pair_that_turns = [&](std::string_view key, double turns) {
    return pairs * std::log(context / (settings.optional_positive(rope(key)).value_or(turns) * full_turn)) /
           std::log(base);
  };
  const bool whole_pairs = !settings.has(rope("truncate")) || settings.flag(rope("truncate"), true);
  const double fast = pair_that_turns("beta_fast", 32);
  const double slow = pair_that_turns("beta_slow", 1);
  const double first = std::max(whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(whole_pairs ? std::ceil(slow) : slow, (2 * pairs) - 1);
  const double width = last == first ? 1e-3 : last - first;
  stretch(rotation, factor, [&](std::size_t pair) { return (static_cast<double>(pair) - first) / width; });

  const auto sharpening = [&](double weight) { return 1 + (0.1 * weight * std::log(std::max(factor, 1.0))); };
  const std::optional<double> own = settings.optional_positive(rope("mscale"));
  const std::optional<double> all = settings.optional_positive(rope("mscale_all_dim"));
  const double usual = own && all ? sharpening(*own) / sharpening(*all) : sharpening(1);
  rotation.scale = static_cast<float>(settings.optional_positive(rope("attention_factor")).value_or(usual));
}

/// A factor for each pair: one list for examples within the original context, and one for longer ones.
void scale_as_longrope(Settings& settings, const Keys& rope, Rotation& rotation, std::int64_t max_positions) {
  rotation.context = settings.size(rope("original_max_position_embeddings"), max_positions, 2);
  rotation.short_frequencies = rotation.frequencies;
  for (const auto& [key, frequencies] :
       {std::pair("short_factor", &rotation.short_frequencies), std::pair("long_factor", &rotation.frequencies)}) {
    const std::vector<double> factors = settings.numbers(rope(key));
    if (factors.size() != frequencies->size() || std::ranges::count(factors, 0) > 0) {
      settings.complain({rope(key), rope("rope_type")},
                        fmt::format("{} needs a {} of {} numbers above 0, one for each pair that is turned",
                                    settings.show(rope("rope_type")), key, frequencies->size()));
      continue;
    }
    for (std::size_t pair = 0; pair < factors.size(); ++pair)
      frequencies->at(pair) /= static_cast<float>(factors[pair]);
  }
  const auto context = static_cast<double>(rotation.context);
  const double factor =
      settings.optional_positive(rope("factor")).value_or(static_cast<double>(max_positions) / context);
  const double usual = std::sqrt(1 + (std::log(std::max(factor, 1.0)) / std::log(context)));
  rotation.scale = static_cast<float>(settings.optional_positive(rope("attention_factor")).value_or(usual));
}

/// How many of a head's features are turned.
std::int64_t read_turned(Settings& settings, const std::string& key, std::int64_t head_dim, double usual_share) {
  if (usual_share == 0) {
    settings.refuse(key, "1", "this family's rotary always turns the whole head");
    return head_dim;
  }
  const double share = settings.positive(key, usual_share);
  if (share <= 1 && share * static_cast<double>(head_dim) >= 2)
    return static_cast<std::int64_t>(share * static_cast<double>(head_dim));
  settings.complain({key, "head_dim"}, fmt::format("{} must be at most 1, and turn at least 2 of a head's {} features",
                                                   settings.show(key), head_dim));
  return head_dim;
}

}  // namespace

RotarySettings read_rotary_table(Settings& settings, const std::string& table, std::int64_t head_dim,
                                 std::int64_t max_positions, const RotaryDefaults& defaults) {
  const Keys rope{table};
  settings.rename(rope("type"), rope("rope_type"));
  const double base = settings.positive(rope("rope_theta"), defaults.base);
  const std::string type = settings.choice(
      rope("rope_type"), "default", {"default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"});
  // Proportional rotary spreads its pairs over the whole head, and leaves the slow ones still.
  const bool proportional = type == "proportional";
  const std::int64_t turned =
      read_turned(settings, rope("partial_rotary_factor"), head_dim, proportional ? 1 : defaults.share);
  const std::int64_t width = proportional ? head_dim : turned;

  Rotation rotation;
  for (std::int64_t pair = 0; 2 * pair < width; ++pair) {
    // In fp32 throughout, as Transformers has it.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
    rotation.frequencies.push_back(
        proportional && pair >= turned / 2 ? 0 : 1 / std::pow(static_cast<float>(base), exponent));
  }
  RotarySettings result{.unscaled = rotation};
  const auto all = [](std::size_t) { return 1.0; };
  if (proportional) stretch(rotation, settings.optional_positive(rope("factor")).value_or(1), all);
  if (type == "linear") stretch(rotation, required(settings, rope, "factor", 2), all);
  if (type == "llama3") scale_as_llama3(settings, rope, rotation, max_positions);
  if (type == "yarn") scale_as_yarn(settings, rope, rotation, base, max_positions);
  if (type == "longrope") scale_as_longrope(settings, rope, rotation, max_positions);
  if (type == "dynamic") {
    // It changes nothing within the original context, and beyond that depends on the lengths seen so far.
    required(settings, rope, "factor", 2);
    result.longest_sequence = max_positions;
  }
  if (defaults.grows) {
    rotation.context = settings.size(rope("original_max_position_embeddings"), max_positions);
    rotation.growth = settings.probability(rope("llama_4_scaling_beta"), 0.1);
  }
  result.rotation = std::move(rotation);
  return result;
}

RotarySettings read_rotary(Settings& settings, std::int64_t head_dim, std::int64_t max_positions,
                           const RotaryDefaults& defaults) {
  const Keys rope;
  gather_keys(settings, rope);
  RotarySettings result = read_rotary_table(settings, rope.table, head_dim, max_positions, defaults);
  settings.record("rope_theta", settings.value_of(rope("rope_theta")));
  if (defaults.share > 0) settings.record("partial_rotary_factor", settings.value_of(rope("partial_rotary_factor")));
  // Transformers 4 warns of a base within its table.
  const bool scales = settings.value_of(rope("rope_type")) != "\"default\"";
  settings.record("rope_scaling", scales ? settings.value_of(rope.table, "rope_theta") : "null");
  return result;
}

}  // namespace zt
