#pragma once

// Fetches a model's files into the Hugging Face cache, in the layout that huggingface_hub gives it.

#include <optional>
#include <string>

#include "checkpoint/hub/http.hpp"

namespace zt {

/// Its failures are InputErrors that give the cause alone.
class Download {
 public:
  /// `commit` is that of the snapshot to complete, or empty for the main branch's.
  Download(const HubSettings& settings, std::string id, fs::path repository, std::string commit);

  /// Whether the snapshot now has the file. That the model has none is noted in the cache.
  bool fetch(const std::string& name);
  [[nodiscard]] fs::path snapshot() const { return repository_ / "snapshots" / commit_; }

 private:
  struct Remote {
    std::string url;
    std::string etag;
    std::int64_t size_bytes = -1;  ///< If the hub says.
  };

  [[nodiscard]] fs::path absence_of(const std::string& name) const;
  std::optional<Remote> ask_about(const std::string& name);
  void receive(const std::string& name, const Remote& remote, const fs::path& blob);
  [[noreturn]] void fail_on(const HttpReply& reply) const;

  HubSettings settings_;
  HttpClient client_;
  std::string id_;
  fs::path repository_;
  std::string commit_;
};

}  // namespace zt
