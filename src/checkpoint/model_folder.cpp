#include "checkpoint/model_folder.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "checkpoint/finite.hpp"
#include "checkpoint/hub/hub.hpp"
#include "checkpoint/json_values.hpp"
#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_problems.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr const char* usual_index = "model.safetensors.index.json";

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// "model.layers.3." for a tensor of a block, and nothing for the others.
std::string_view block_of(std::string_view name) {
  const std::size_t digit = name.find_first_of("0123456789");
  return digit == std::string_view::npos ? std::string_view() : name.substr(0, name.find('.', digit) + 1);
}

bool is_pickle(const std::string& name) {
  return ends_with_any(name, {".bin", ".pt", ".pth", ".ckpt", ".pkl"}) && name != "training_args.bin";
}

std::optional<std::string> command_to_complete(const fs::path& folder) {
  const std::optional<std::string> id = hub_id_of(folder);
  return id ? std::optional("hf download " + *id) : std::nullopt;
}

[[noreturn]] void refuse_for_lack_of_weights(const fs::path& folder, const std::vector<std::string>& names) {
  const auto pickle = std::ranges::find_if(names, is_pickle);
  if (pickle != names.end()) {
    const std::string convert =
        "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
        ".save_pretrained(sys.argv[1])";
    throw InputError(
        "{}: pickled weights are refused, because loading a pickle can run any code; if you trust them, convert them "
        "to safetensors with: python -c {} {}",
        (folder / *pickle).string(), shell_word(convert), shell_word(folder.string()));
  }
  if (const auto command = command_to_complete(folder)) {
    throw InputError(
        "{}: the Hugging Face cache lacks this model's safetensors weights (pickled ones are refused); fetch them "
        "with: {}",
        folder.string(), *command);
  }
  throw InputError(
      "{}: it has no model.safetensors and no model.safetensors.index.json; download the weights, or for a random "
      "start leave model.from out and give the sizes under [model]",
      folder.string());
}

/// Transformers' order of preference, and then any safetensors files that are not an adapter's.
std::vector<std::string> weight_files(const fs::path& folder) {
  const std::string entry = weights_entry(folder);
  if (const fs::path index = folder / entry; is_present(index)) {
    if (entry.ends_with(".safetensors")) return {entry};
    std::vector<std::string> files = read_safetensors_index(index);
    for (const std::string& file : files) {
      if (is_present(folder / file)) continue;
      const auto command = command_to_complete(folder);
      throw InputError("{}: it lists {}, which is missing; {}", index.string(), file,
                       command ? "fetch it with: " + *command : "copy or download the model again");
    }
    return files;
  }
  if (entry != usual_index) {
    const auto command = command_to_complete(folder);
    throw InputError("{}: transformers_weights names {}, which is missing; {}", (folder / "config.json").string(),
                     entry, command ? "fetch it with: " + *command : "copy it there, or remove the key");
  }
  const std::vector<std::string> names = names_in(folder);
  std::vector<std::string> files;
  std::ranges::copy_if(names, std::back_inserter(files), [](const std::string& name) {
    return name.ends_with(".safetensors") && !name.starts_with("adapter_") && !name.starts_with('.');
  });
  if (files.empty()) refuse_for_lack_of_weights(folder, names);
  return files;
}

Json config_in(const fs::path& folder) {
  constexpr std::int64_t config_limit_bytes = std::int64_t{4} << 20U;
  return is_present(folder / "config.json") ? read_json(folder / "config.json", config_limit_bytes) : Json();
}

std::array<std::int64_t, 2> fp8_block_in(const fs::path& folder) {
  const Json config = config_in(folder);
  const Json* const table = json_member(config, "quantization_config");
  const auto sizes = table == nullptr ? std::nullopt : json_counts(json_member(*table, "weight_block_size"));
  if (!sizes || sizes->size() != 2 || std::ranges::min(*sizes) < 1 || std::ranges::max(*sizes) > INT32_MAX)
    return {128, 128};
  return {sizes->front(), sizes->back()};
}

void add_sample(const FolderTensor& entry, std::vector<std::byte>& samples) {
  constexpr std::int64_t sample_bytes = 256;
  for (const FolderTensor& part : entry.parts) add_sample(part, samples);
  if (!entry.parts.empty()) return;
  const Range bytes = entry.tensor.bytes;
  const std::int64_t count = std::min(bytes.size(), sample_bytes);
  samples.resize(samples.size() + count);
  File(entry.file.path, File::Mode::read)
      .read_at(bytes.begin + ((bytes.size() - count) / 2), std::span(samples).last(count));
}

}  // namespace

std::string weights_entry(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json config = config_in(folder);
  const Json* named = json_member(config, "transformers_weights");
  if (named == nullptr || named->is_null())
    return is_present(folder / "model.safetensors") ? "model.safetensors" : usual_index;
  const fs::path entry = fs::path(json_text(named).value_or("")).lexically_normal();
  if (!ends_with_any(entry.native(), {".safetensors", ".safetensors.index.json"}) || entry.is_absolute() ||
      *entry.begin() == "..") {
    throw InputError(
        "{}: transformers_weights must name a .safetensors file in the folder, or an index of such; mend or remove the "
        "key",
        path.string());
  }
  return entry;
}

bool head_repeats(const TensorSource& source, const std::string& head, const std::string& embedding) {
  if (source.shape_of(head) != source.shape_of(embedding)) return false;
  // Heads that were trained apart differ all over, so samples from the start to the end tell.
  constexpr std::int64_t samples = 16;
  const std::int64_t elements = count_elements(source.shape_of(head)).value_or(0);
  const std::int64_t count = std::min<std::int64_t>(elements, 16384);
  std::vector<float> ours(count);
  std::vector<float> theirs(count);
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const Range range = Range{0, count}.shifted((elements - count) * sample / (samples - 1));
    source.read(head, weights_kind, range, {ours.data(), DType::f32, count});
    source.read(embedding, weights_kind, range, {theirs.data(), DType::f32, count});
    if (ours != theirs) return false;
  }
  return true;
}

bool awaits_weights(const fs::path& folder) {
  if (hub_id_of(folder)) return !has_weights(folder);
  return std::ranges::none_of(names_in(folder), [](const std::string& name) {
    return !name.starts_with("adapter_") && (is_pickle(name) || name.find(".safetensors") != std::string::npos);
  });
}

ModelFolder::ModelFolder(const fs::path& folder, FileNames names) : folder_(folder), names_(std::move(names)) {
  for (const std::string& file : weight_files(folder)) {
    const FileStamp stamp(folder / file);
    for (const StoredTensor& tensor : read_safetensors_header(folder / file)) {
      const auto [entry, is_new] = entries_.try_emplace(tensor.name, Entry{tensor, stamp});
      if (!is_new) {
        throw InputError("{}: {} is in both {} and {}; keep only one model's files in the folder", folder.string(),
                         tensor.name, entry->second.file.path.filename().string(), file);
      }
    }
  }
  join_scales(entries_, fp8_block_in(folder));
  if (!stack_slices(entries_, names_.slices, [&](const std::string& name) { return is_carried(name); }))
    names_.slices.clear();
  // The embedding tells where the language model is. A head that is not there would lie beside it.
  const auto is_used = [&](const auto& prefix) {
    const auto has_it = [&](const auto& entry) { return entry.first.find(prefix.second) != std::string::npos; };
    if (prefix.first.starts_with('.')) return std::ranges::any_of(entries_, has_it);
    return entries_.contains(name_in_files(names_.embedding, {prefix})) && names_.embedding.starts_with(prefix.first);
  };
  const bool moved = std::ranges::any_of(prefixes(), is_used);
  std::erase_if(names_.other_prefixes, [&](const auto& prefix) {
    return head_name.starts_with(prefix.first) ? !moved || entries_.contains(std::string(head_name)) : !is_used(prefix);
  });
}

bool ModelFolder::is_carried(const std::string& name) const {
  return std::ranges::any_of(names_.carried,
                             [&](const std::string& glob) { return ::fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

std::vector<StoredTensor> ModelFolder::carried() const {
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : entries_) {
    if (is_carried(name)) tensors.push_back(entry.tensor);
  }
  return tensors;
}

bool ModelFolder::write_carried(const fs::path& path) const {
  std::vector<StoredTensor> tensors = carried();
  if (tensors.empty()) return false;
  File file(path, File::Mode::create);
  file.write(lay_out_safetensors(tensors));
  for (const StoredTensor& tensor : tensors) {
    const Entry& entry = entries_.at(tensor.name);
    if (entry.is_quantised()) {
      std::vector<std::byte> wide(entry.tensor.bytes.size());
      const std::int64_t count = std::ssize(wide) / size_of(DType::bf16);
      reader_.read(entry, {0, count}, {wide.data(), DType::bf16, count});
      file.write(wide);
    } else {
      append_bytes(File(entry.file.path, File::Mode::read), entry.tensor.bytes, file);
    }
    entry.file.require_unchanged();
  }
  file.sync();
  return true;
}

const ModelFolder::Entry* ModelFolder::find(const std::string& name) const {
  std::vector<std::string> spellings{name_in_files(name, prefixes())};
  if (name.starts_with(names_.base)) spellings.push_back(name.substr(names_.base.size()));
  // Of two tied tensors, a file may keep either.
  if (name == names_.embedding) spellings.push_back(name_in_files(head_name, prefixes()));
  for (const std::string& spelling : spellings) {
    if (const auto found = entries_.find(spelling); found != entries_.end()) return &found->second;
  }
  return nullptr;
}

std::vector<std::string> ModelFolder::check(const Parameters& parameters, const ModelConfig& model,
                                            Problems& problems) const {
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::vector<std::string> quantised;
  std::set<const Entry*> used;
  std::set<std::string_view> used_blocks;
  const Entry* embedding = nullptr;
  for (const Parameter& parameter : parameters) {
    for (const NamedTensor& wanted : parameter.parts) {
      if (wanted.adapter) continue;
      const Entry* entry = find(wanted.name);
      if (entry == nullptr || !used.insert(entry).second) {
        missing.push_back(fmt::format("tensor {} is missing from the weights", wanted.name));
        continue;
      }
      used_blocks.insert(block_of(entry->tensor.name));
      if (wanted.name == names_.embedding) embedding = entry;
      if (!floating_dtype(entry->tensor.dtype)) {
        quantised.push_back(fmt::format("tensor {} is stored as {:.20}", wanted.name, entry->tensor.dtype));
      } else if (entry->tensor.shape != wanted.shape) {
        misshapen.push_back(fmt::format("tensor {} has shape {}, and the model needs {}", wanted.name,
                                        entry->tensor.shape, wanted.shape));
      }
    }
  }

  const std::string where = folder_.string();
  const bool depth_is_inline =
      std::ranges::any_of(names_.depth_keys, [&](const std::string& key) { return model.keys.contains(key); });
  std::vector<std::string> unexpected;
  std::vector<std::string> notices;
  std::set<std::string_view> dropped_blocks;
  for (const auto& [name, entry] : entries_) {
    const auto ends_name = [&](const std::string& ending) { return name.ends_with(ending); };
    if (used.contains(&entry) || is_carried(name) || std::ranges::any_of(names_.stale, ends_name)) continue;
    if (name == name_in_files(head_name, prefixes()) && embedding != nullptr) {
      const bool are_floats = floating_dtype(entry.tensor.dtype) && floating_dtype(embedding->tensor.dtype);
      if (are_floats && head_repeats(*this, name, embedding->tensor.name)) continue;
      if (model.keys.contains("tie_word_embeddings")) {
        notices.emplace_back("model.tie_word_embeddings leaves the folder's own lm_head.weight unused");
      } else {
        problems.add(where,
                     "config.json ties lm_head.weight to the embedding, but the files hold different values; set "
                     "model.tie_word_embeddings to false to keep both, or to true to drop the head");
      }
    } else if (depth_is_inline && !block_of(name).empty() && !used_blocks.contains(block_of(name))) {
      dropped_blocks.insert(block_of(name));
    } else {
      unexpected.push_back(fmt::format("tensor {:.200} has no place in the model", name));
    }
  }
  if (!dropped_blocks.empty()) {
    notices.push_back(fmt::format("the last {} blocks in {} are left out of the model", dropped_blocks.size(), where));
  }
  if (std::ranges::any_of(entries_, [](const auto& entry) { return entry.second.is_quantised(); })) {
    notices.emplace_back("the quantised weights are widened as they load, and final/ will not be quantised");
  }
  constexpr std::string_view way_out = "check that config.json and the keys under [model] describe these weights";
  add_tensor_problems(problems, where, missing, way_out);
  add_tensor_problems(problems, where, misshapen, way_out);
  add_tensor_problems(problems, where, unexpected, way_out);
  add_tensor_problems(problems, where, quantised, "use a copy of the model in fp32, bf16 or fp16");
  return notices;
}

std::string ModelFolder::fingerprint() const {
  std::vector<std::byte> samples;
  for (const auto& [name, entry] : entries_) add_sample(entry, samples);
  return checksum_of(samples);
}

bool ModelFolder::holds(const std::string& name, StateKind kind) const {
  return kind == weights_kind && find(name) != nullptr;
}

Shape ModelFolder::shape_of(const std::string& name) const {
  return find(name) == nullptr ? Shape{} : find(name)->tensor.shape;
}

void ModelFolder::read(const std::string& name, StateKind kind, Range elements, Elements into) const {
  expect(kind == weights_kind && into.count == elements.size(), "weights are read into room of their size");
  const Entry* entry = find(name);
  const auto dtype = entry == nullptr ? std::nullopt : floating_dtype(entry->tensor.dtype);
  if (!dtype || elements.begin < 0 || elements.end * size_of(*dtype) > entry->tensor.bytes.size()) {
    throw InputError("{}: it lacks elements {} to {} of {} as floats; check that config.json describes these weights",
                     folder_.string(), elements.begin, elements.end, name);
  }
  reader_.read(*entry, elements, into);
  if (!all_finite(into)) {
    throw InputError(
        "{}: in {}, tensor {} is not finite; {}", entry->file.path.string(), name_of(into.dtype), name,
        into.dtype == DType::f16 ? "use bf16, or other weights" : "use other weights, or download these again");
  }
}

}  // namespace zt
