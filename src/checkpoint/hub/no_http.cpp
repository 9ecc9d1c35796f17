// Stands in for http.cpp in a build without libcurl.

#include "checkpoint/hub/http.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

[[noreturn]] void refuse() { throw InputError("this zerotrain was built without libcurl"); }

}  // namespace

HttpClient::HttpClient(const HubSettings& /*settings*/) { refuse(); }
HttpReply HttpClient::head(const std::string& /*url*/) { refuse(); }
HttpReply HttpClient::get(const std::string& /*url*/, std::int64_t /*offset*/,
                          const std::function<void(std::string_view)>& /*take*/) {
  refuse();
}
std::string sha256_of(const fs::path& /*file*/) { refuse(); }

}  // namespace zt
