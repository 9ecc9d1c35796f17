#include "checkpoint/hub/hub.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "checkpoint/adapter.hpp"
#include "checkpoint/hub/download.hpp"
#include "checkpoint/model_folder.hpp"
#include "config/field.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"

namespace zt {
namespace {

constexpr std::string_view repository_prefix = "models--";
/// All but the weights that a run reads, or passes on to its export.
constexpr std::array small_files{"config.json",
                                 "generation_config.json",
                                 "tokenizer_config.json",
                                 "tokenizer.json",
                                 "chat_template.jinja",
                                 "additional_chat_templates/tool_use.jinja",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "tokenizer.model",
                                 "vocab.json",
                                 "merges.txt",
                                 "chat_template.json",
                                 "tekken.json",
                                 "preprocessor_config.json",
                                 "processor_config.json",
                                 "video_preprocessor_config.json"};

fs::path repository_of(const HubSettings& settings, std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return settings.cache / (std::string(repository_prefix) + id);
}

bool is_only_adapter(const fs::path& folder) {
  return !fs::exists(folder / "config.json") && fs::exists(folder / adapter_config_name);
}

/// The snapshot of the main branch, or the only one there is, if it has a model's config or an adapter's.
std::optional<fs::path> cached_snapshot(const fs::path& repository) {
  std::string revision;
  if (is_present(repository / "refs" / "main")) {
    constexpr std::int64_t revision_limit_bytes = 1024;
    revision = read_text(repository / "refs" / "main", revision_limit_bytes);
    revision = revision.substr(0, revision.find_first_of(" \r\n/"));
  } else if (const auto all = names_in(repository / "snapshots"); all.size() == 1) {
    revision = all.front();
  }
  fs::path snapshot = repository / "snapshots" / revision;
  if (revision.empty() || (!fs::exists(snapshot / "config.json") && !is_only_adapter(snapshot))) return std::nullopt;
  return snapshot;
}

/// Loading only a model leaves a snapshot without its tokenizer. huggingface_hub notes the files that it found absent.
std::vector<std::string> missing_small_files(const fs::path& snapshot) {
  constexpr std::int64_t settings_limit_bytes = std::int64_t{256} << 20U;
  const fs::path absent = snapshot.parent_path().parent_path() / ".no_exist" / snapshot.filename();
  const fs::path settings = snapshot / "tokenizer_config.json";
  std::vector<std::string> names{"tokenizer.json", "tokenizer_config.json", "generation_config.json"};
  if (!fs::exists(settings) ||
      read_bytes(settings, settings_limit_bytes).find("\"chat_template\"") == std::string::npos) {
    names.emplace_back("chat_template.jinja");
  }
  std::erase_if(names,
                [&](const std::string& name) { return fs::exists(snapshot / name) || is_present(absent / name); });
  return names;
}

/// Repositories often hold the same weights in several other formats, which this leaves out.
void fetch_weights(Download& download) {
  const fs::path snapshot = download.snapshot();
  if (weights_entry(snapshot) == "model.safetensors.index.json") download.fetch("model.safetensors");
  const std::string entry = weights_entry(snapshot);
  if (!download.fetch(entry) || entry.ends_with(".safetensors")) return;
  for (const std::string& name : read_safetensors_index(snapshot / entry)) download.fetch(name);
}

/// Returns why it failed, or nothing.
std::string complete(const HubSettings& settings, const std::string& id, bool with_weights) {
  if (settings.offline) return "HF_HUB_OFFLINE forbids a download";
  const fs::path repository = repository_of(settings, id);
  try {
    Download download(settings, id, repository, cached_snapshot(repository).value_or("").filename());
    for (const char* name : small_files) download.fetch(name);
    // An adapter's tensors say what the model is like, so even a dry-run needs them.
    if (download.fetch(adapter_config_name)) download.fetch(adapter_weights_name);
    if (with_weights && !is_only_adapter(download.snapshot())) fetch_weights(download);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

fs::path check_folder(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored)) {
    throw InputError("{}: there is no such folder; give a Hugging Face model's folder, or a hub id", folder.string());
  }
  if (!is_folder(folder)) {
    throw InputError("{}: it is a file; give the folder that holds config.json and the safetensors files",
                     folder.string());
  }
  if (is_present(folder / "config.json") || is_only_adapter(folder)) return fs::absolute(folder);
  std::string way_out = "give a folder that Transformers' save_pretrained wrote";
  if (is_present(folder / "manifest.json"))
    way_out = "a checkpoint goes in checkpoint.from, or through `zerotrain export`";
  if (is_present(folder / "final" / "config.json"))
    way_out = fmt::format("did you mean {}?", (folder / "final").string());
  throw InputError("{}: it has no config.json; {}", folder.string(), way_out);
}

}  // namespace

bool has_weights(const fs::path& folder) {
  if (is_only_adapter(folder)) return fs::exists(folder / adapter_weights_name);
  const fs::path entry = folder / weights_entry(folder);
  if (!fs::exists(entry) || entry.extension() == ".safetensors") return fs::exists(entry);
  return std::ranges::all_of(read_safetensors_index(entry),
                             [&](const std::string& name) { return fs::exists(folder / name); });
}

std::optional<std::string> hub_id_of(const fs::path& folder) {
  std::string id = folder.parent_path().parent_path().filename().string();
  if (folder.parent_path().filename() != "snapshots" || !id.starts_with(repository_prefix)) return std::nullopt;
  id.erase(0, repository_prefix.size());
  if (const std::size_t dashes = id.find("--"); dashes != std::string::npos) id.replace(dashes, 2, "/");
  return id;
}

std::optional<std::string> notice_if_incomplete(const fs::path& folder) {
  const std::optional<std::string> id = hub_id_of(folder);
  const std::vector<std::string> missing = id ? missing_small_files(folder) : std::vector<std::string>{};
  if (!id || missing.empty()) return std::nullopt;
  return fmt::format(
      "the Hugging Face cache lacks this model's {}; if the model has any, a run with model.from = \"{}\" fetches them "
      "where it can reach the hub",
      fmt::join(missing, ", "), *id);
}

fs::path locate_model(const std::string& from, Fetch fetch) {
  if (!schema::is_hub_id(from) || is_present(fs::path(from) / "config.json") || is_only_adapter(from))
    return check_folder(from);
  const HubSettings settings = read_hub_settings();
  const fs::path repository = repository_of(settings, from);
  std::optional<fs::path> snapshot = cached_snapshot(repository);
  const auto lacks_weights = [&] { return fetch == Fetch::weights && (!snapshot || !has_weights(*snapshot)); };
  if (snapshot && !lacks_weights() && missing_small_files(*snapshot).empty()) return *snapshot;
  const std::string failure = complete(settings, from, lacks_weights());
  snapshot = cached_snapshot(repository);
  if (!snapshot) {
    throw InputError(
        "{0}: it is not a model's folder, it is not in the Hugging Face cache at {1}, and {2}; check the name (a "
        "folder's "
        "may start with ./), or fill the cache where the hub can be reached, as with: hf download {0}",
        from, settings.cache.string(), failure);
  }
  if (failure.empty()) return *snapshot;
  if (lacks_weights()) {
    throw InputError(
        "{0}: the Hugging Face cache at {1} lacks some of its weights, and {2}; the same command goes on from "
        "what has come, as does: hf download {0}",
        from, settings.cache.string(), failure);
  }
  if (!settings.offline) log_warning(fmt::format("{}: its files could not be completed: {}", from, failure));
  return *snapshot;
}

}  // namespace zt
