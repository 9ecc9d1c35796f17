#pragma once

// The two requests that a download needs.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/hub/settings.hpp"

namespace zt {

struct HttpReply {
  long status = 0;                             ///< 0 if there was no answer.
  std::map<std::string, std::string> headers;  ///< Their names are in lower case.
  std::string failure;                         ///< Why the exchange broke off, if it did.
};

/// Keeps its connections. The token goes to the host that is asked, and to no other that this redirects to.
class HttpClient {
 public:
  /// In a build without libcurl, it is an InputError.
  explicit HttpClient(const HubSettings& settings);

  /// It follows no redirect.
  HttpReply head(const std::string& url);
  /// Hands the bytes from `offset` on to `take`, whether or not the server can skip those before.
  HttpReply get(const std::string& url, std::int64_t offset, const std::function<void(std::string_view)>& take);

 private:
  HubSettings settings_;
  std::shared_ptr<void> handle_;
};

/// In hexadecimal.
std::string sha256_of(const fs::path& file);

}  // namespace zt
