#include "checkpoint/hub/http.hpp"

#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <exception>
#include <new>
#include <vector>

#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

struct Exchange {
  CURL* handle = nullptr;
  std::int64_t offset = 0;
  const std::function<void(std::string_view)>* take = nullptr;
  std::exception_ptr error;
};

long status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::size_t on_body(char* data, std::size_t /*one*/, std::size_t count, void* state) {
  auto& exchange = *static_cast<Exchange*>(state);
  std::string_view bytes(data, count);
  if (status_of(exchange.handle) == 200) {
    const std::int64_t skipped = std::min(exchange.offset, std::ssize(bytes));
    bytes.remove_prefix(skipped);
    exchange.offset -= skipped;
  }
  try {
    (*exchange.take)(bytes);
    return count;
  } catch (...) {
    exchange.error = std::current_exception();
    return 0;
  }
}

/// The library's own default lies in the toolchain, which an installed binary does not have.
void choose_certificates(CURL* handle) {
  const char* built_in = nullptr;
  curl_easy_getinfo(handle, CURLINFO_CAINFO, &built_in);
  std::vector<std::string> files;
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"})
    files.push_back(environment_variable(name).value_or(""));
  files.insert(files.end(), {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                             "/etc/ssl/ca-bundle.pem", built_in == nullptr ? "" : built_in});
  const auto found = std::ranges::find_if(files, [](const std::string& file) { return is_present(file); });
  if (found != files.end()) curl_easy_setopt(handle, CURLOPT_CAINFO, found->c_str());
}

void prepare(CURL* handle, const HubSettings& settings, const std::string& url) {
  curl_easy_reset(handle);
  curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "zerotrain/" ZT_VERSION);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, std::min(settings.answer_seconds, settings.stall_seconds));
  if (!settings.token.empty()) {
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
  choose_certificates(handle);
}

HttpReply perform(CURL* handle) {
  const CURLcode code = curl_easy_perform(handle);
  HttpReply reply{.status = status_of(handle)};
  if (code != CURLE_OK && code != CURLE_HTTP_RETURNED_ERROR) reply.failure = curl_easy_strerror(code);
  for (curl_header* header = nullptr; (header = curl_easy_nextheader(handle, CURLH_HEADER, -1, header)) != nullptr;) {
    reply.headers[lower_case(header->name)] = header->value;
  }
  return reply;
}

}  // namespace

HttpClient::HttpClient(const HubSettings& settings)
    : settings_(settings), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (handle_ == nullptr) throw std::bad_alloc();
}

HttpReply HttpClient::head(const std::string& url) {
  CURL* const handle = handle_.get();
  prepare(handle, settings_, url);
  curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT, settings_.answer_seconds);
  return perform(handle);
}

HttpReply HttpClient::get(const std::string& url, std::int64_t offset,
                          const std::function<void(std::string_view)>& take) {
  constexpr long most_redirects = 10;
  CURL* const handle = handle_.get();
  prepare(handle, settings_, url);
  Exchange exchange{handle, offset, &take};
  if (offset > 0) curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_MAXREDIRS, most_redirects);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, settings_.stall_seconds);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &exchange);
  HttpReply reply = perform(handle);
  if (exchange.error) std::rethrow_exception(exchange.error);
  return reply;
}

std::string sha256_of(const fs::path& file) {
  constexpr std::int64_t block_bytes = 1 << 20;
  const File content(file, File::Mode::read);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  expect(EVP_DigestInit_ex(state.get(), EVP_sha256(), nullptr) == 1, "OpenSSL has SHA-256");
  std::vector<std::byte> block;
  for (std::int64_t done = 0, size = content.size(); done < size; done += block_bytes) {
    block.resize(std::min(block_bytes, size - done));
    content.read_at(done, block);
    EVP_DigestUpdate(state.get(), block.data(), block.size());
  }
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(state.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace zt
