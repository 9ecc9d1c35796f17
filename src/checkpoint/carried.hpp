#pragma once

// Files that go into each checkpoint as they are: the tensors that are no part of the trained model, such as a vision
// tower's, and DPO's scores.

#include <functional>
#include <memory>

#include "checkpoint/checkpoint.hpp"
#include "support/unfinished.hpp"

namespace zt {

/// A job's own copy of one, which lasts as long as the job, so that no save needs the files that it came from.
class Carried {
 public:
  /// Null if `write` says that it had nothing to write.
  static std::unique_ptr<Carried> written(std::string_view name, const fs::path& run_dir,
                                          const std::function<bool(const fs::path&)>& write);
  /// Null if the checkpoint has no such file.
  static std::unique_ptr<Carried> from(std::string_view name, const fs::path& run_dir, const Checkpoint& checkpoint);

  Carried(std::string_view name, const fs::path& run_dir);

  [[nodiscard]] const ShardFile& entry() const { return entry_; }
  void put_into(const fs::path& checkpoint_folder) const;

 private:
  Unfinished copy_;
  ShardFile entry_;
};

}  // namespace zt
