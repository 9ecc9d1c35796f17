#include "checkpoint/run_folder.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <random>
#include <thread>
#include <utility>

#include "checkpoint/model_files.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"

namespace zt {
namespace {

using namespace std::chrono_literals;

/// What a run writes, in the order in which it is moved aside: whatever a kill leaves behind can still be resumed.
constexpr std::array run_outputs{"final", "adapter",       "best",        "damaged",    "tensorboard",
                                 "logs",  "metrics.jsonl", "config.toml", "checkpoints"};
constexpr std::string_view ways_out = "choose a new run.output_dir, or pass --fresh to move what is there aside";

fs::path private_folder(const fs::path& folder) { return folder / ".zerotrain"; }

/// It exists once a run has begun here, and so tells our config.toml from someone else's.
fs::path marker(const fs::path& folder) { return private_folder(folder) / "version"; }

/// A line for each name of the jobs that have trained this run.
fs::path job_file(const fs::path& folder) { return private_folder(folder) / "jobs"; }

std::string job_lines(const fs::path& folder) {
  constexpr std::int64_t limit_bytes = 64 << 20;
  return is_present(job_file(folder)) ? read_bytes(job_file(folder), limit_bytes) : "";
}

bool holds_something(const fs::path& path) { return is_folder(path) ? !names_in(path).empty() : is_present(path); }

bool lies_within(const fs::path& path, const fs::path& folder) {
  std::error_code ignored;
  const fs::path inner = fs::weakly_canonical(path, ignored);
  const fs::path outer = fs::weakly_canonical(folder, ignored);
  return path.is_absolute() && !outer.empty() && std::ranges::mismatch(outer, inner).in1 == outer.end();
}

void check_fresh_spares_input(const Config& config) {
  std::vector<std::pair<std::string, fs::path>> inputs{{"model.from", config.model.from},
                                                       {"data.tokenizer", config.data.tokenizer},
                                                       {"data.chat_template", config.data.chat_template},
                                                       {"checkpoint.from", config.checkpoint.from}};
  for (const DataSource& source : config.data.train) inputs.emplace_back("data.train", source.path);
  for (const DataSource& source : config.data.validation) inputs.emplace_back("data.validation", source.path);
  const fs::path& folder = config.run.output_dir;
  for (const auto& [key, path] : inputs) {
    const fs::path read = key == "checkpoint.from" ? path / "checkpoints" : path;
    for (const char* name : run_outputs) {
      if (!lies_within(read, folder / name)) continue;
      throw InputError("{}: --fresh would move {} aside, and {} reads from it; choose a new run.output_dir",
                       config.origin(key), (folder / name).string(), key);
    }
  }
}

/// A killed job's ranks, or a network file system's caches, take a moment to catch up.
bool holds_soon(const std::function<bool()>& holds) {
  const auto deadline = std::chrono::steady_clock::now() + 4s;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(20ms);
  }
  return true;
}

File take_lock(const fs::path& folder) {
  make_folders(private_folder(folder));
  File lock(private_folder(folder) / "lock", File::Mode::append);
  int code = 0;
  const auto try_lock = [&] {
    code = ::flock(lock.descriptor(), LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    return code != EWOULDBLOCK && code != EINTR;
  };
  if (!holds_soon(try_lock)) {
    constexpr std::int64_t holder_limit_bytes = 4096;
    throw InputError(
        "{}: it is in use by another job that is still running ({}); stop that job, or choose a new run.output_dir",
        folder.string(), read_text(lock.path(), holder_limit_bytes));
  }
  if (code != 0) {
    log_warning(fmt::format("{}: its file system has no locks ({}), so take care that no other job uses it",
                            folder.string(), describe_errno(code)));
  }
  fs::resize_file(lock.path(), 0);
  lock.write(fmt::format("process {} on {}", ::getpid(), host_name()));
  return lock;
}

fs::path probe_path(const fs::path& folder, const std::string& attempt) {
  return private_folder(folder) / fmt::format(".{}{}", attempt, partial_suffix);
}

void remove_leftovers(const fs::path& folder, std::string_view prefix) {
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with(prefix) && name.ends_with(partial_suffix)) remove_tree(folder / name);
  }
}

void set_aside(const fs::path& folder, std::span<const char* const> names, std::string_view what) {
  if (std::ranges::none_of(names, [&](const char* name) { return holds_something(folder / name); })) return;
  fs::path aside;
  for (int number = 1; aside.empty() || is_present(aside); ++number) aside = folder / fmt::format("earlier-{}", number);
  make_folders(private_folder(aside));
  for (const char* name : names) {
    if (is_present(folder / name)) move_path(folder / name, aside / name);
  }
  // With these it can be resumed and exported from its new place.
  for (const char* name : {"inherited", "version", "jobs", "config.toml"}) {
    if (names.size() == run_outputs.size() && is_present(private_folder(folder) / name))
      move_path(private_folder(folder) / name, private_folder(aside) / name);
  }
  log_notice(fmt::format("moved {} to {}", what, aside.string()));
}

bool has_content(const fs::path& path, std::string_view content) {
  std::error_code ignored;
  return fs::file_size(path, ignored) == content.size() && read_bytes(path, std::ssize(content)) == content;
}

}  // namespace

void check_output_dir(const Config& config, bool fresh) {
  const fs::path& folder = config.run.output_dir;
  fs::path existing = fs::absolute(folder);
  while (!is_present(existing)) existing = existing.parent_path();
  if (!is_folder(existing)) {
    throw InputError("{}: it is not a folder; choose a new run.output_dir", existing.string());
  }
  if (::access(existing.c_str(), W_OK | X_OK) != 0) {
    throw InputError("{}: cannot write there: {}; choose a new run.output_dir", existing.string(),
                     describe_errno(errno));
  }
  if (fresh) {
    check_fresh_spares_input(config);
    return;
  }
  if (!checkpoint_steps(folder).empty()) return;
  // A run that was killed before its first checkpoint leaves the last three, and starts again.
  std::vector<std::string> taken{"final", "adapter"};
  if (!is_present(marker(folder))) taken.insert(taken.end(), {"config.toml", "metrics.jsonl", "checkpoints"});
  std::erase_if(taken, [&](const std::string& name) { return !holds_something(folder / name); });
  if (!taken.empty()) {
    throw InputError("{}: it already holds {}, which a run would overwrite, and no checkpoint to resume from; {}",
                     folder.string(), fmt::join(taken, ", "), ways_out);
  }
}

bool was_begun_by(const fs::path& folder, const std::vector<std::string>& job_names) {
  const std::string lines = '\n' + job_lines(folder);
  return std::ranges::any_of(
      job_names, [&](const std::string& name) { return lines.find('\n' + name + '\n') != std::string::npos; });
}

RunFolder::RunFolder(const Config& config, bool fresh, Peers peers)
    : folder_(config.run.output_dir), fresh_(fresh), peers_(std::move(peers)) {
  attempt_ = agree(peers_, [&] {
    if (peers_.rank != 0) return std::string();
    check_output_dir(config, fresh);
    lock_ = take_lock(folder_);
    remove_leftovers(private_folder(folder_), "");
    std::random_device entropy;
    std::string attempt = fmt::format("{:08x}{:08x}", entropy(), entropy());
    write_durably(probe_path(folder_, attempt), "");
    return attempt;
  });
  agree(peers_, [&] {
    // Listing the folder makes a network file system look again, where asking for one name might not.
    const std::string probe = probe_path(folder_, attempt_).filename().string();
    if (!holds_soon([&] { return std::ranges::count(names_in(private_folder(folder_)), probe) > 0; })) {
      throw InputError(
          "{}: rank {} on {} does not see the folder that rank 0 writes to; run.output_dir must be on a file system "
          "that all nodes share",
          folder_.string(), peers_.rank, host_name());
    }
    return std::string();
  });
  if (peers_.rank == 0) remove_tree(probe_path(folder_, attempt_));
  if (!fresh) start_ = newest_whole_checkpoint(folder_, ways_out, peers_);
  resumes_ = start_.has_value();
  if (!resumes_ && !config.checkpoint.from.empty()) start_ = open_checkpoint(config.checkpoint.from, peers_);
}

void RunFolder::begin(const RunDescription& run, const std::vector<std::string>& job_names) {
  std::string own;
  for (const std::string& name : job_names) own += name + '\n';
  std::vector<std::string> all = peers_.all_gather(own);
  all.erase(std::ranges::unique(all).begin(), all.end());
  agree(peers_, [&] {
    if (peers_.rank != 0) return std::string();
    tidy(run);
    write_atomically(job_file(folder_), fmt::format("{}{}", job_lines(folder_), fmt::join(all, "")));
    return std::string();
  });
}

void RunFolder::tidy(const RunDescription& run) const {
  // Read first, so that a broken one is refused before anything has moved.
  const Files inherited = inherited_files(run);
  remove_leftovers(folder_, ".export");
  remove_leftovers(folder_, "config.toml.");
  remove_leftovers(folder_ / "checkpoints", ".step-");

  const bool same_config = has_content(folder_ / "config.toml", run.config_toml);
  // A copy tells what we wrote from what a user has made of it since.
  const fs::path copy = private_folder(folder_) / "config.toml";
  const auto config_is_ours = [&] {
    constexpr std::int64_t limit_bytes = 64 << 20;
    if (resumes_ && start_ && has_content(folder_ / "config.toml", start_->run().config_toml)) return true;
    return is_present(copy) && has_content(folder_ / "config.toml", read_bytes(copy, limit_bytes));
  };
  std::error_code no_metrics;
  const bool has_metrics = fs::file_size(folder_ / "metrics.jsonl", no_metrics) > 0 && !no_metrics;
  if (fresh_) {
    set_aside(folder_, run_outputs, "the earlier run");
  } else if (!resumes_ && !same_config && has_metrics) {
    set_aside(folder_, run_outputs, "an earlier run, which had another config and no checkpoint,");
  } else if (!same_config && !config_is_ours()) {
    set_aside(folder_, std::array{"config.toml"}, "the config.toml that was there");
  }

  // Later ones were found damaged. Left in place, they would count towards checkpoint.keep and block their steps.
  for (const std::int64_t step : checkpoint_steps(folder_)) {
    if (resumes_ && start_ && step <= start_->state().step) continue;
    const fs::path damaged = checkpoint_folder(folder_, step);
    const fs::path aside = unused_path(folder_ / "damaged" / damaged.filename());
    make_folders(aside.parent_path());
    move_path(damaged, aside);
    log_notice(fmt::format("moved the damaged {} to {}", damaged.filename().string(), aside.string()));
  }

  if (!is_present(marker(folder_))) write_durably(marker(folder_), "1\n");
  for (const fs::path& path : {copy, folder_ / "config.toml"}) {
    if (!has_content(path, run.config_toml)) write_atomically(path, run.config_toml);
  }
  keep_inherited_files(folder_, inherited);
  make_folders(folder_ / "logs");
}

}  // namespace zt
