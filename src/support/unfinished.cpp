#include "support/unfinished.hpp"

#include <mutex>
#include <set>

#include "support/folders.hpp"

namespace zt {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<fs::path> paths;
};

Registry& registry() {
  // Never destroyed, because a signal may come while the process exits.
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Unfinished::Unfinished(fs::path path) : path_(std::move(path)) {
  const std::scoped_lock lock(registry().mutex);
  registry().paths.insert(path_);
}

Unfinished::~Unfinished() {
  const std::scoped_lock lock(registry().mutex);
  remove_tree(path_);
  registry().paths.erase(path_);
}

void Unfinished::abandon_all() {
  registry().mutex.lock();
  for (const fs::path& path : registry().paths) {
    // Its writer still runs, and must not be able to publish a folder that is half removed.
    const fs::path doomed = fs::path(path) += partial_suffix;
    std::error_code error;
    do {
      fs::rename(path, doomed, error);
    } while (!error && remove_tree(doomed));
  }
}

}  // namespace zt
