#pragma once

// Tensors that are no part of the trained model, such as a vision tower's, and go from its files to its exports as
// they are.

#include <memory>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/model_folder.hpp"
#include "support/unfinished.hpp"

namespace zt {

/// A job's own copy of them, which lasts as long as the job, so that no save needs the files that they came from.
class Carried {
 public:
  /// Each gives null if its source has no such tensors.
  static std::unique_ptr<Carried> from(const ModelFolder& model, const fs::path& run_dir);
  static std::unique_ptr<Carried> from(const Checkpoint& checkpoint, const fs::path& run_dir);

  explicit Carried(const fs::path& run_dir);

  [[nodiscard]] const ShardFile& entry() const { return entry_; }
  void put_into(const fs::path& checkpoint_folder) const;

 private:
  Unfinished copy_;
  ShardFile entry_;
};

}  // namespace zt
