#include "checkpoint/adapter.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/finite.hpp"
#include "checkpoint/json_values.hpp"
#include "checkpoint/low_rank.hpp"
#include "checkpoint/manifest.hpp"
#include "checkpoint/model_folder.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::string_view merge_advice = "merge it into its base with PEFT's merge_and_unload(), and give that model";

/// A name without what differs between PEFT and us, or between a language model and the whole that it is part of.
std::string plain_name(std::string_view name) {
  if (name.starts_with(peft_prefix)) name.remove_prefix(peft_prefix.size());
  return replace_all(replace_all(replace_all(name, "language_model.", ""), "model.model.", "model."), ".base_layer",
                     "");
}

std::vector<std::string> texts_at(const Json& config, const char* key) {
  std::vector<std::string> texts;
  for (const Json& item : config.value(key, Json())) texts.push_back(json_text(&item).value_or(""));
  return texts;
}

void refuse_other_methods(const Json& config, const fs::path& path) {
  const auto refuse = [&](const char* key) {
    throw InputError("{}: {} = {:.60} is not supported, only plain LoRA; {}", path.string(), key,
                     format_json(config.value(key, Json())), merge_advice);
  };
  if (config.value("peft_type", Json()) != "LORA") refuse("peft_type");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "layer_replication",
                          "trainable_token_indices", "alora_invocation_tokens", "arrow_config", "use_bdlora"}) {
    if (const Json value = config.value(key, Json()); !value.empty() && value != false) refuse(key);
  }
  // The other ways to start also change the base's weights.
  const Json start = config.value("init_lora_weights", Json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") refuse("init_lora_weights");
}

LoraConfig read_lora(const Json& config, const fs::path& path) {
  const std::int64_t rank = json_count(json_member(config, "r")).value_or(0);
  const Json alpha = config.value("lora_alpha", Json());
  const Json dropout = config.value("lora_dropout", Json(0));
  if (rank < 1 || rank > 65'536 || !alpha.is_number() || !std::isnormal(alpha.get<float>()) || alpha < 0 ||
      !dropout.is_number() || !(dropout >= 0 && dropout < 1)) {
    throw InputError("{}: its r, lora_alpha or lora_dropout is missing or not valid; save the adapter again",
                     path.string());
  }
  // rsLoRA scales by alpha / sqrt(rank).
  const double factor = config.value("use_rslora", Json()) == true ? std::sqrt(static_cast<double>(rank)) : 1;
  LoraConfig lora;
  lora.rank = static_cast<int>(rank);
  lora.alpha = alpha.get<double>() * factor;
  lora.dropout = dropout.get<double>();
  return lora;
}

fs::path weights_in(const fs::path& folder) {
  if (is_present(folder / adapter_weights_name)) return folder / adapter_weights_name;
  throw InputError("{}: it has an {} and no {}; {}", folder.string(), adapter_config_name, adapter_weights_name,
                   is_present(folder / "adapter_model.bin")
                       ? "pickled weights are refused, so save the adapter again with a current PEFT"
                       : "copy that file there too, or remove the other");
}

}  // namespace

Adapter::Adapter(const fs::path& folder, bool experts_transposed) : file_(weights_in(folder)) {
  const fs::path path = folder / adapter_config_name;
  const Json config = read_json(path, std::int64_t{4} << 20U);
  if (!config.is_object()) throw InputError("{}: it holds no JSON object; save the adapter again", path.string());
  refuse_other_methods(config, path);
  base_ = json_text(json_member(config, "base_model_name_or_path")).value_or("");
  lora_ = read_lora(config, path);
  modules_to_save_ = texts_at(config, "modules_to_save");
  keeps_tying_ = config.value("ensure_weight_tying", Json()) == true;
  const std::string version = json_text(json_member(config, "peft_version")).value_or("");
  const bool swapped = !experts_transposed && (version.starts_with("0.17.") || version.starts_with("0.18."));
  const std::vector<std::string> parameters = texts_at(config, "target_parameters");

  for (const StoredTensor& stored : read_safetensors_header(file_.path)) {
    std::string name = plain_name(stored.name);
    Entry entry{stored, stored.shape};
    // PEFT wraps the experts' module once for each of its weights that has factors, the first innermost.
    if (const std::size_t at = name.find(".experts.lora_"); at != std::string::npos && stored.shape.size() == 2) {
      const std::string second_weight = name.substr(0, at) + ".experts.down_proj";
      const bool of_second = stored.name.find(".base_layer.") == std::string::npos &&
                             std::ranges::any_of(parameters, [&](const std::string& target) {
                               return second_weight.ends_with(plain_name(target));
                             });
      entry.is_second_factor = name.ends_with(up_suffix);
      const auto [stacked, width] = entry.is_second_factor ? std::pair(stored.shape[1], stored.shape[0])
                                                           : std::pair(stored.shape[0], stored.shape[1]);
      if (stacked % lora_.rank == 0) entry.shape = {stacked / lora_.rank, lora_.rank, width};
      name = fmt::format("{}{}", of_second ? second_weight : name.substr(0, at) + ".experts.gate_up_proj",
                         entry.is_second_factor != swapped ? up_suffix : down_suffix);
    }
    if (!floating_dtype(stored.dtype) || stored.shape.empty() || !entries_.try_emplace(name, entry).second) {
      throw InputError("{}: tensor {:.200} is not one of floats, or is there twice; {}", file_.path.string(),
                       stored.name, merge_advice);
    }
  }
}

bool Adapter::trains(std::string_view name) const {
  const std::string plain = plain_name(name);
  if (!entries_.contains(plain)) return false;
  const std::string module = plain.substr(0, plain.rfind('.'));
  const bool is_listed = std::ranges::any_of(
      modules_to_save_, [&](const std::string& saved) { return module.ends_with(plain_name(saved)); });
  // An embedding may be there only because it has grown.
  return is_listed || !is_by_token(plain);
}

std::int64_t Adapter::vocab_size() const {
  std::int64_t rows = 0;
  for (const auto& [name, entry] : entries_) {
    if (is_embedding_name(name) || name == head_name) rows = std::max(rows, entry.shape.front());
  }
  return rows;
}

bool Adapter::unties() const {
  const std::string head(head_name);
  const auto embedding =
      std::ranges::find_if(entries_, [](const auto& entry) { return is_embedding_name(entry.first); });
  if (keeps_tying_) return false;
  if (embedding == entries_.end()) return trains(head);
  return entries_.contains(head) ? !head_repeats(*this, head, embedding->first) : trains(embedding->first);
}

std::vector<std::string> Adapter::others_than(const std::vector<std::string>& names) const {
  std::map<std::string, Entry> left = entries_;
  for (const std::string& name : names) left.erase(plain_name(name));
  std::vector<std::string> others;
  others.reserve(left.size());
  for (const auto& [name, entry] : left) others.push_back(entry.stored.name);
  return others;
}

std::string Adapter::fingerprint() const {
  constexpr std::int64_t sample_elements = 64;
  std::vector<double> samples{lora_.alpha};
  for (const auto& [name, entry] : entries_) {
    const std::int64_t count = std::min(count_elements(entry.shape).value_or(0), sample_elements);
    samples.resize(samples.size() + count);
    read_stored(entry, 0, {std::span(samples).last(count).data(), DType::f64, count});
  }
  return checksum_of(std::as_bytes(std::span(samples)));
}

bool Adapter::holds(const std::string& name, StateKind kind) const {
  return kind == weights_kind && entries_.contains(plain_name(name));
}

Shape Adapter::shape_of(const std::string& name) const {
  return holds(name, weights_kind) ? entries_.at(plain_name(name)).shape : Shape{};
}

void Adapter::read_stored(const Entry& entry, std::int64_t first, Elements into) const {
  const DType dtype = floating_dtype(entry.stored.dtype).value_or(DType::f32);
  read_elements(File(file_.path, File::Mode::read), entry.stored.bytes.begin + (first * size_of(dtype)), dtype, into);
  file_.require_unchanged();
}

void Adapter::read(const std::string& name, StateKind kind, Range elements, Elements into) const {
  expect(holds(name, kind) && elements.end <= count_elements(shape_of(name)), "only what an adapter holds is read");
  const Entry& entry = entries_.at(plain_name(name));
  if (entry.is_second_factor) {
    auto& [held, stored] = last_second_factor_;
    if (held != &entry) {
      stored.resize(count_elements(entry.shape).value_or(0));
      read_stored(entry, 0, {stored.data(), DType::f32, std::ssize(stored)});
      held = &entry;
    }
    const auto [experts, rank, width] = std::tuple(entry.shape.at(0), entry.shape.at(1), entry.shape.at(2));
    std::vector<float> values;
    for (std::int64_t i = elements.begin; i < elements.end; ++i)
      values.push_back(stored[((((i % width) * rank) + (i / width % rank)) * experts) + (i / width / rank)]);
    convert_on_host(values.data(), DType::f32, into);
  } else {
    read_stored(entry, elements.begin, into);
  }
  if (!all_finite(into))
    throw InputError("{}: tensor {} is not finite; use another adapter", file_.path.string(), entry.stored.name);
}

}  // namespace zt
