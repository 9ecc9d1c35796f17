#include "checkpoint/hub.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <pwd.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <regex>

#include "checkpoint/manifest.hpp"
#include "checkpoint/model_folder.hpp"
#include "config/field.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::string_view repository_prefix = "models--";

/// As Python's expanduser and then expandvars: a user or a variable that does not exist stays as it is spelled.
fs::path expanded(std::string text) {
  if (text.starts_with('~')) {
    const std::string user = text.substr(1, text.find('/') - 1);
    const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
    std::optional<std::string> home = user.empty() ? environment_variable("HOME") : std::nullopt;
    if (!home && account != nullptr) home = account->pw_dir;
    if (home) text.replace(0, user.size() + 1, *home);
  }
  const std::regex variable(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string path;
  for (std::smatch found; std::regex_search(text, found, variable); text = found.suffix()) {
    const char* value = std::getenv((found.str(1) + found.str(2)).c_str());
    path += found.prefix().str() + (value == nullptr ? found.str() : value);
  }
  return path + text;
}

/// The same choice as huggingface_hub makes.
fs::path hub_cache() {
  const auto variable = [](const char* name) -> std::optional<fs::path> {
    const auto value = environment_variable(name);
    return value ? std::optional(expanded(*value)) : std::nullopt;
  };
  if (const auto folder = variable("HF_HUB_CACHE")) return *folder;
  if (const auto folder = variable("HUGGINGFACE_HUB_CACHE")) return *folder;
  if (const auto folder = variable("HF_HOME")) return *folder / "hub";
  return variable("XDG_CACHE_HOME").value_or(expanded("~/.cache")) / "huggingface" / "hub";
}

bool is_offline() {
  const std::string value = lower_case(
      environment_variable("HF_HUB_OFFLINE").value_or(environment_variable("TRANSFORMERS_OFFLINE").value_or("")));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// The snapshot of the main branch, or the only one there is, if it has a config.json.
std::optional<fs::path> cached_snapshot(std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  const fs::path repository = fs::absolute(hub_cache()) / (std::string(repository_prefix) + id);
  std::string revision;
  if (is_present(repository / "refs" / "main")) {
    constexpr std::int64_t revision_limit_bytes = 1024;
    revision = read_text(repository / "refs" / "main", revision_limit_bytes);
    revision = revision.substr(0, revision.find_first_of(" \r\n/"));
  } else if (const auto all = names_in(repository / "snapshots"); all.size() == 1) {
    revision = all.front();
  }
  fs::path snapshot = repository / "snapshots" / revision;
  if (revision.empty() || !is_present(snapshot / "config.json")) return std::nullopt;
  return snapshot;
}

/// Loading only a tokenizer, or an interrupted download, leaves a snapshot without all of its weights.
bool has_weights(const fs::path& snapshot) {
  const fs::path entry = snapshot / weights_entry(snapshot);
  if (!is_present(entry) || entry.extension() == ".safetensors") return is_present(entry);
  return std::ranges::all_of(read_safetensors_index(entry),
                             [&](const std::string& name) { return is_present(snapshot / name); });
}

/// Loading only a model leaves a snapshot without its tokenizer. huggingface_hub notes the files that it found absent.
std::string missing_small_files(const fs::path& snapshot) {
  constexpr std::int64_t settings_limit_bytes = std::int64_t{256} << 20U;
  const fs::path absent = snapshot.parent_path().parent_path() / ".no_exist" / snapshot.filename();
  const fs::path settings = snapshot / "tokenizer_config.json";
  std::vector<std::string> names{"tokenizer.json", "tokenizer_config.json"};
  if (!is_present(settings) ||
      read_bytes(settings, settings_limit_bytes).find("\"chat_template\"") == std::string::npos) {
    names.emplace_back("chat_template.jinja");
  }
  std::erase_if(names,
                [&](const std::string& name) { return is_present(snapshot / name) || is_present(absent / name); });
  return fmt::format("{}", fmt::join(names, ", "));
}

/// It exists if a download has left the snapshot as it is now, so that another would bring nothing.
fs::path download_note(const fs::path& snapshot) {
  const std::string state = snapshot.string() + missing_small_files(snapshot);
  return cache_folder() / "downloads" / checksum_of(std::as_bytes(std::span(state)));
}

bool has_small_files(const fs::path& snapshot) {
  // `hf` also succeeds where it cannot reach the hub, so the note lapses.
  constexpr std::chrono::hours lifetime{24};
  std::error_code absent;
  const fs::file_time_type noted = fs::last_write_time(download_note(snapshot), absent);
  return missing_small_files(snapshot).empty() || (!absent && fs::file_time_type::clock::now() - noted < lifetime);
}

std::string download_command(const std::string& id) { return "hf download " + id; }

/// Repositories often hold the same weights in several other formats, which this leaves out.
std::vector<std::string> download_words(const std::string& id, bool one_flag) {
  std::vector<std::string> patterns{"model*.safetensors", "*.json", "*.txt", "tokenizer.model", "*.jinja"};
  const std::optional<fs::path> snapshot = cached_snapshot(id);
  if (const std::string entry = snapshot ? weights_entry(*snapshot) : "model"; !entry.starts_with("model")) {
    patterns.front() = entry.substr(0, entry.rfind(".safetensors")) + "*.safetensors";
  }
  std::vector<std::string> words{"hf", "download", id};
  for (const std::string& pattern : patterns) {
    if (!one_flag || pattern == patterns.front()) words.emplace_back("--include");
    words.push_back(pattern);
  }
  // Completing a model must not bring newer weights.
  if (snapshot && has_weights(*snapshot)) words.insert(words.end(), {"--revision", snapshot->filename()});
  return words;
}

/// Runs a program with its output on stderr. Returns its wait status, or nothing if it is not installed.
std::optional<int> run_program(std::vector<std::string> words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int code = ::posix_spawnp(&child, arguments.front(), &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (code != 0) return std::nullopt;
  std::string command;
  for (const std::string& word : words) command += " " + shell_word(word);
  log_info("running" + command);
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

void note_download(const fs::path& snapshot) {
  try {
    make_folders(download_note(snapshot).parent_path());
    write_durably(download_note(snapshot), "");
  } catch (const RunError& error) {
    log_detail(error.what());  // The note only saves time.
  }
}

/// Says what came of it, for the case that the model is still absent.
std::string download(const std::string& id) {
  if (is_offline()) return "HF_HUB_OFFLINE forbids a download";
  // From version 1.0 on, `hf` takes one pattern for each --include. Before, it took all from the last one.
  for (const bool one_flag : {false, true}) {
    const std::vector<std::string> words = download_words(id, one_flag);
    std::optional<int> status = run_program(words);
    // config.json may name other weights than the usual ones.
    if (const auto more = download_words(id, one_flag); status == 0 && more.at(4) != words.at(4))
      status = run_program(more);
    if (!status) return "`hf` is not installed (pip install huggingface_hub)";
    if (*status != 0) return "the download failed";
    if (const auto snapshot = cached_snapshot(id); snapshot && has_weights(*snapshot)) {
      note_download(*snapshot);
      break;
    }
  }
  return "the download brought no config.json";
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
  if (is_present(folder / "config.json")) return fs::absolute(folder);
  std::string way_out = "give a folder that Transformers' save_pretrained wrote";
  if (is_present(folder / "adapter_config.json")) way_out = "it holds only an adapter, so give the merged model";
  if (is_present(folder / "manifest.json"))
    way_out = "a checkpoint goes in checkpoint.from, or through `zerotrain export`";
  if (is_present(folder / "final" / "config.json"))
    way_out = fmt::format("did you mean {}?", (folder / "final").string());
  throw InputError("{}: it has no config.json; {}", folder.string(), way_out);
}

}  // namespace

std::optional<std::string> command_to_complete(const fs::path& folder) {
  std::string id = folder.parent_path().parent_path().filename().string();
  if (folder.parent_path().filename() != "snapshots" || !id.starts_with(repository_prefix)) return std::nullopt;
  id.erase(0, repository_prefix.size());
  if (const std::size_t dashes = id.find("--"); dashes != std::string::npos) id.replace(dashes, 2, "/");
  return download_command(id);
}

std::optional<std::string> notice_if_incomplete(const fs::path& folder) {
  const std::optional<std::string> command = command_to_complete(folder);
  if (!command || has_small_files(folder)) return std::nullopt;
  return fmt::format("the Hugging Face cache lacks this model's {}; if the model has any, fetch them with: {}",
                     missing_small_files(folder), *command);
}

fs::path locate_model(const std::string& from) {
  if (!schema::is_hub_id(from) || is_present(fs::path(from) / "config.json")) return check_folder(from);
  if (const auto snapshot = cached_snapshot(from); snapshot && has_weights(*snapshot) && has_small_files(*snapshot)) {
    return *snapshot;
  }
  const std::string outcome = download(from);
  // Even without weights it serves for its tokenizer, and ModelFolder says what is missing.
  if (const auto snapshot = cached_snapshot(from)) return *snapshot;
  throw InputError(
      "{}: it is not a model's folder, it is not in the Hugging Face cache at {}, and {}; check the name (a folder's "
      "may start with ./), or fetch it with: {}",
      from, hub_cache().string(), outcome, download_command(from));
}

}  // namespace zt
