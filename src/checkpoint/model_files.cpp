#include "checkpoint/model_files.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/adapter.hpp"
#include "checkpoint/json_values.hpp"
#include "support/folders.hpp"

namespace zt {
namespace {

constexpr std::int64_t small_file_limit_bytes = std::int64_t{256} << 20U;
constexpr const char* generation_name = "generation_config.json";
constexpr const char* templates_folder = "additional_chat_templates";
constexpr std::array special_id_keys{"bos_token_id", "eos_token_id", "pad_token_id"};
constexpr std::array tokenizer_names{"tokenizer.json",
                                     "tokenizer_config.json",
                                     "special_tokens_map.json",
                                     "added_tokens.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "tokenizer.model",
                                     "vocab.json",
                                     "merges.txt",
                                     "tekken.json"};

/// How a model that also reads images or sound prepares them.
constexpr std::array processor_names{"preprocessor_config.json", "processor_config.json",
                                     "video_preprocessor_config.json"};

/// Without a class of its own, Transformers would rebuild the tokenizer as the model's type usually has it.
constexpr std::string_view plain_tokenizer_config = R"({
  "tokenizer_class": "PreTrainedTokenizerFast",
  "clean_up_tokenization_spaces": false,
  "model_input_names": ["input_ids", "attention_mask"]
}
)";

std::string pretty(const Json& json) { return format_json(json, 2) + "\n"; }

Json parse_object(std::string_view text, std::string_view where) {
  Json json = parse_json(text, where);
  if (!json.is_object()) throw InputError("{}: it is not a JSON object; mend it, or fetch the file again", where);
  return json;
}

Json model_config(const RunDescription& run) { return parse_object(run.model_config, "the checkpoint's model_config"); }

fs::path kept_folder(const fs::path& run_dir) { return run_dir / ".zerotrain" / "inherited"; }

void add_if_present(Files& files, const fs::path& folder, const std::string& name) {
  if (is_present(folder / name)) files[name] = read_bytes(folder / name, small_file_limit_bytes);
}

void add_tokenizer_files(Files& files, const fs::path& folder) {
  for (const char* name : tokenizer_names) add_if_present(files, folder, name);
  for (const std::string& name : names_in(folder / templates_folder)) {
    if (name.ends_with(".jinja")) add_if_present(files, folder, fmt::format("{}/{}", templates_folder, name));
  }
}

void add_model_files(Files& files, const fs::path& folder) {
  add_if_present(files, folder, generation_name);
  for (const char* name : processor_names) add_if_present(files, folder, name);
}

/// Byte-level BPE with no merges. It spells printable bytes as themselves, and the rest from U+0100 on.
std::string bytes_tokenizer() {
  std::string vocabulary;
  int next_stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= '!' && byte <= '~') || (byte >= 0xa1 && byte != 0xad);
    vocabulary += fmt::format(R"({}"\u{:04x}": {})", byte == 0 ? "" : ", ", printable ? byte : next_stand_in++, byte);
  }
  constexpr std::string_view byte_level =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})";
  const std::string text = fmt::format(
      R"({{"version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
          "pre_tokenizer": {0}, "post_processor": null, "decoder": {0},
          "model": {{"type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": null,
                     "end_of_word_suffix": null, "fuse_unk": false, "byte_fallback": false, "vocab": {{{1}}},
                     "merges": []}}}})",
      byte_level, vocabulary);
  return pretty(parse_json(text, "the bytes tokenizer"));
}

std::string generation_config(const Json& config, const Files& inherited, std::span<const std::int64_t> end_tokens) {
  const auto found = inherited.find(generation_name);
  const bool inherits = found != inherited.end();
  const Json original = inherits ? parse_object(found->second, generation_name) : Json::object();
  const std::int64_t vocabulary = json_count(json_member(config, "vocab_size")).value_or(elements_limit);
  const auto is_token = [&](const Json& id) { return json_count(&id).value_or(vocabulary) < vocabulary; };
  Json generation = original;
  for (const char* key : special_id_keys) {
    const Json* ids = json_member(inherits ? original : config, key);
    if (ids == nullptr || ids->is_null()) continue;
    Json usable = Json::array();
    for (const Json& id : *ids) {
      if (is_token(id)) usable.push_back(id);
    }
    generation.erase(key);
    if (!usable.empty()) generation[key] = ids->is_array() ? usable : usable.front();
  }
  for (const std::int64_t id : end_tokens) {
    Json& ids = generation["eos_token_id"];
    if (std::find(ids.begin(), ids.end(), id) != ids.end()) continue;
    if (ids.is_primitive() && !ids.is_null()) ids = Json::array({ids});
    ids.push_back(id);
  }
  return inherits && generation == original ? found->second : pretty(generation);
}

void add_new_tokens(Files& files, std::span<const NewToken> tokens) {
  Json tokenizer = parse_object(files["tokenizer.json"], "tokenizer.json");
  const bool has_settings = files.contains("tokenizer_config.json");
  Json settings = has_settings ? parse_object(files["tokenizer_config.json"], "tokenizer_config.json") : Json::object();
  Json& listed = tokenizer["added_tokens"];
  for (const NewToken& token : tokens) {
    if (std::any_of(listed.begin(), listed.end(),
                    [&](const Json& old) { return old.value("content", Json()) == token.content; }))
      continue;
    Json entry{{"content", token.content}, {"single_word", false}, {"lstrip", false},
               {"rstrip", false},          {"normalized", false},  {"special", token.special}};
    if (settings.contains("added_tokens_decoder")) settings["added_tokens_decoder"][std::to_string(token.id)] = entry;
    entry["id"] = token.id;
    listed.push_back(entry);
  }
  files["tokenizer.json"] = pretty(tokenizer);
  if (has_settings) files["tokenizer_config.json"] = pretty(settings);
}

std::string_view torch_name_of(DType dtype) {
  if (dtype == DType::bf16) return "bfloat16";
  if (dtype == DType::f16) return "float16";
  return dtype == DType::f64 ? "float64" : "float32";
}

}  // namespace

void write_files(const fs::path& folder, const Files& files) {
  for (const auto& [name, content] : files) {
    make_folders((folder / name).parent_path());
    write_durably(folder / name, content);
  }
}

Files inherited_files(const RunDescription& run) {
  Files files;
  fs::path folder = run.tokenizer;
  if (run.tokenizer == "bytes") {
    files["tokenizer.json"] = bytes_tokenizer();
    files["tokenizer_config.json"] = plain_tokenizer_config;
  } else if (is_folder(folder)) {
    add_tokenizer_files(files, folder);
  } else if (!run.tokenizer.empty()) {
    folder = folder.parent_path();
    add_tokenizer_files(files, folder);
    files["tokenizer.json"] = read_bytes(run.tokenizer, small_file_limit_bytes);
  }
  std::error_code ignored;
  if (files.contains("tokenizer.json") && !fs::equivalent(folder, run.model_folder, ignored)) {
    files.try_emplace("tokenizer_config.json", plain_tokenizer_config);
  }
  if (!run.model_folder.empty()) add_model_files(files, run.model_folder);
  if (is_present(folder / adapter_config_name)) add_if_present(files, folder, generation_name);
  if (!run.new_tokens.empty()) add_new_tokens(files, run.new_tokens);
  if (const auto found = files.find(generation_name); found != files.end()) {
    // Better to refuse a broken one before training than at the export.
    parse_object(found->second, (fs::path(run.model_folder) / generation_name).string());
  }
  return files;
}

void keep_inherited_files(const fs::path& run_dir, const Files& inherited) {
  const fs::path folder = kept_folder(run_dir);
  const fs::path partial = folder.string() + std::string(partial_suffix);
  remove_tree(partial);
  make_folders(partial);
  write_files(partial, inherited);
  // The old copy leaves in one step, so that a kill cannot leave half of it under the name that exports trust.
  const fs::path old = folder.string() + ".old";
  remove_tree(old);
  if (is_present(folder)) move_path(folder, old);
  move_path(partial, folder);
  remove_tree(old);
}

Files model_files(const fs::path& run_dir, const RunDescription& run, DType dtype) {
  Files files;
  if (const fs::path kept = kept_folder(run_dir); is_present(kept)) {
    add_tokenizer_files(files, kept);
    add_model_files(files, kept);
  } else if (run.tokenizer.empty() || run.tokenizer == "bytes" || is_present(run.tokenizer)) {
    files = inherited_files(run);
  } else {
    throw InputError("{}: the run's tokenizer is no longer there, and {} has no copy of it; put either back",
                     run.tokenizer, kept.string());
  }
  Json config = model_config(run);
  // Transformers 5 reads the first key, and Transformers 4 the second.
  const bool nested = config.contains("text_config") && config["text_config"].is_object();
  for (const char* key : {"dtype", "torch_dtype"}) {
    config[key] = torch_name_of(dtype);
    if (nested) config["text_config"][key] = torch_name_of(dtype);
  }
  // Without a version, Transformers takes any large tokenizer for a faulty one of Mistral's, and advises other ids.
  config["transformers_version"] = "5.0.0";
  config.erase("transformers_weights");
  files["config.json"] = pretty(config);
  if (nested) {
    const Json inner = config["text_config"];
    for (const auto& [key, value] : inner.items()) config.emplace(key, value);
  }
  files[generation_name] = generation_config(config, files, run.end_tokens);
  if (!run.chat_template.empty()) {
    files["chat_template.jinja"] = run.chat_template;
    std::erase_if(files, [](const auto& file) {
      return file.first == "chat_template.json" || file.first.starts_with(templates_folder);
    });
  }
  return files;
}

GenerationConfig read_generation_config(const fs::path& folder) {
  const fs::path file = folder / generation_name;
  if (!is_present(file)) return {};
  const Json json = parse_object(read_text(file, small_file_limit_bytes), file.string());
  const auto value_of = [&](const char* key) { return json.value(key, Json()); };
  GenerationConfig config;
  std::vector<std::int32_t>& eos_ids = config.eos_ids.emplace();
  // One value iterates as a list of one, and null as an empty list.
  for (const Json& item : value_of("eos_token_id")) {
    const std::optional<std::int64_t> id = json_count(&item);
    if (id && *id <= std::numeric_limits<std::int32_t>::max()) eos_ids.push_back(static_cast<std::int32_t>(*id));
  }
  if (const Json penalty = value_of("repetition_penalty"); !penalty.is_null()) {
    config.repetition_penalty = penalty.is_number() ? penalty.get<float>() : 0;
    if (!std::isnormal(config.repetition_penalty) || config.repetition_penalty < 0) {
      throw InputError("{}: repetition_penalty must be a number above 0; mend it, or remove it", file.string());
    }
  }
  for (const char* key : {"no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids", "suppress_tokens",
                          "begin_suppress_tokens", "forced_eos_token_id", "sequence_bias", "stop_strings"}) {
    if (!value_of(key).empty() && value_of(key) != 0) config.unapplied.emplace_back(key);
  }
  if (value_of("num_beams") > 1) config.unapplied.emplace_back("num_beams");
  return config;
}

Files adapter_files(const fs::path& run_dir, const RunDescription& run) {
  if (run.new_tokens.empty() && run.chat_template.empty() && !fs::exists(fs::path(run.tokenizer) / adapter_config_name))
    return {};
  Files files = model_files(run_dir, run, run.dtype);
  files.erase("config.json");
  if (!files.contains("tokenizer_config.json")) files["tokenizer_config.json"] = plain_tokenizer_config;
  // Without a config.json, nothing else tells Transformers the tokenizer's class.
  Json settings = parse_object(files["tokenizer_config.json"], "tokenizer_config.json");
  if (settings.emplace("tokenizer_class", "PreTrainedTokenizerFast").second)
    files["tokenizer_config.json"] = pretty(settings);
  return files;
}

std::string safetensors_index(const std::map<std::string, std::vector<StoredTensor>>& files) {
  Json index = Json::object();
  std::int64_t total_bytes = 0;
  for (const auto& [file, tensors] : files) {
    for (const StoredTensor& tensor : tensors) {
      index["weight_map"][tensor.name] = file;
      total_bytes += tensor.bytes.size();
    }
  }
  index["metadata"]["total_size"] = total_bytes;
  return pretty(index);
}

}  // namespace zt
