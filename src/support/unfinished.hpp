#pragma once

#include "support/files.hpp"

namespace zt {

/// A file or folder that is being filled. Whatever still has its name is removed when this ends, or when a signal ends
/// the command.
class Unfinished {
 public:
  explicit Unfinished(fs::path path);
  Unfinished(const Unfinished&) = delete;
  Unfinished& operator=(const Unfinished&) = delete;
  ~Unfinished();

  [[nodiscard]] const fs::path& path() const { return path_; }

  /// For the thread that is about to end the process. Other threads then block as theirs end.
  static void abandon_all();

 private:
  fs::path path_;
};

}  // namespace zt
