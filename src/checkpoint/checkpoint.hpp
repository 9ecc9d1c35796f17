#pragma once

// Reading checkpoints, and finding the newest whole one.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_source.hpp"
#include "support/files.hpp"

namespace zt {

/// The ranks that do something together. The default is one process on its own.
struct Peers {
  int rank = 0;
  int world_size = 1;
  /// Every rank gives a short text and gets all ranks' texts, in rank order.
  std::function<std::vector<std::string>(const std::string&)> all_gather = [](const std::string& own) {
    return std::vector{own};
  };
};

/// Runs `task` on every rank and returns rank 0's result. If it throws an InputError on any rank, all throw the first.
std::string agree(const Peers& peers, const std::function<std::string()>& task);

/// A step-N folder. It reads any range of any tensor, whatever layout saved it.
class Checkpoint final : public TensorSource {
 public:
  /// Reads the manifest alone; a damaged one is an InputError.
  explicit Checkpoint(const fs::path& folder);

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] fs::path run_dir() const { return fs::canonical(folder_ / "..").parent_path(); }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const RunState& state() const { return manifest_.state; }
  [[nodiscard]] const RunDescription& run() const { return manifest_.run; }
  [[nodiscard]] const SavedTensor* find(const std::string& name) const;
  /// Null if it has none of that name.
  [[nodiscard]] const ShardFile* shard(std::string_view file) const;

  /// Checks share `share` of `shares` of the shards' sizes and checksums. Damage is an InputError.
  void verify(int share, int shares) const;
  /// Reports tensors that are missing, mis-shaped or unexpected for a model with these parameters.
  void check(const Parameters& parameters, Problems& problems) const;

  [[nodiscard]] bool holds(const std::string& name, StateKind kind) const override;
  [[nodiscard]] Shape shape_of(const std::string& name) const override;
  void read(const std::string& name, StateKind kind, Range elements, Elements into) const override;

 private:
  fs::path folder_;
  Manifest manifest_;
  std::map<std::string, std::size_t> tensor_indices_;
};

/// RUN_DIR/checkpoints/step-N.
fs::path checkpoint_folder(const fs::path& run_dir, std::int64_t step);

/// The steps that have a checkpoint's folder, whole or not, ascending.
std::vector<std::int64_t> checkpoint_steps(const fs::path& run_dir);

/// Opens and verifies a run's checkpoint of one step.
Checkpoint whole_checkpoint(const fs::path& run_dir, std::int64_t step, const Peers& peers = {});

/// The newest checkpoint that the peers, sharing out the work, find whole. Rank 0 warns of each damaged one. Nothing
/// if there is none at all; if all are damaged, an InputError that ends with `way_out`.
std::optional<Checkpoint> newest_whole_checkpoint(const fs::path& run_dir, std::string_view way_out,
                                                  const Peers& peers = {});

/// Opens and verifies what a user named: one checkpoint's folder, or a run's folder for its newest whole checkpoint.
Checkpoint open_checkpoint(const fs::path& named, const Peers& peers = {});

}  // namespace zt
