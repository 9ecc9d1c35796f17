#include "models/families.hpp"

#include <map>

namespace zt {

Activation read_activation(Settings& settings, const std::string& key, const std::string& fallback) {
  const std::map<std::string, Activation> functions{{"silu", Activation::silu},
                                                    {"swish", Activation::silu},
                                                    {"gelu", Activation::gelu},
                                                    {"gelu_new", Activation::gelu_tanh},
                                                    {"gelu_fast", Activation::gelu_tanh},
                                                    {"gelu_pytorch_tanh", Activation::gelu_tanh},
                                                    {"relu", Activation::relu}};
  std::vector<std::string> names;
  names.reserve(functions.size());
  for (const auto& [name, function] : functions) names.push_back(name);
  return functions.at(settings.choice(key, fallback, names));
}

SpecialIds read_special_tokens(Settings& settings, std::int64_t vocab_size, std::optional<std::int64_t> bos,
                               std::optional<std::int64_t> eos, std::optional<std::int64_t> padding) {
  const auto one_id = [&](const std::string& key, std::optional<std::int64_t> fallback) {
    const std::vector<std::int32_t> ids = settings.token_ids(key, fallback, vocab_size);
    if (ids.size() > 1) settings.complain({key}, settings.show(key) + " must be one token id");
    return ids.empty() ? std::nullopt : std::optional(ids.front());
  };
  // Early Llama files say -1, which PyTorch's embedding counts from the end.
  if (settings.value_of("pad_token_id") == "-1") settings.record("pad_token_id", std::to_string(vocab_size - 1));
  one_id("bos_token_id", bos);  // Only the trained model's config.json needs it.
  return {settings.token_ids("eos_token_id", eos, vocab_size), one_id("pad_token_id", padding)};
}

void require_multiple(Settings& settings, const std::string& key, std::int64_t value, const std::string& divisor_key,
                      std::int64_t divisor) {
  if (value % divisor == 0) return;
  std::int64_t smaller = std::min(value, divisor);
  while (value % smaller != 0) --smaller;
  settings.complain(
      {divisor_key, key},
      fmt::format("{} is not a multiple of {}; model.{} = {} or model.{} = {} would work", settings.show(key),
                  settings.show(divisor_key), key, round_up(value, divisor), divisor_key, smaller));
}

}  // namespace zt
