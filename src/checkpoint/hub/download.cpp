#include "checkpoint/hub/download.hpp"

#include <sys/file.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <thread>
#include <utility>

#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/progress_line.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr int most_tries = 4;
constexpr int most_redirects = 10;

std::string header_of(const HttpReply& reply, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (reply.headers.contains(name)) return reply.headers.at(name);
  }
  return "";
}

/// A hash from the hub becomes a file's name.
bool is_hash(std::string_view text) {
  return !text.empty() && text.size() <= 128 && std::ranges::all_of(text, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_';
  });
}

bool may_pass(const HttpReply& reply) { return reply.status == 429 || reply.status >= 500; }

void pause_before(int next_try) { std::this_thread::sleep_for(std::chrono::milliseconds(250 << next_try)); }

std::string url_path(std::string_view name) {
  std::string path;
  for (const unsigned char letter : name) {
    const bool plain =
        std::isalnum(letter) != 0 || std::string_view("/._-").find(static_cast<char>(letter)) != std::string_view::npos;
    path += plain ? std::string(1, static_cast<char>(letter)) : fmt::format("%{:02X}", letter);
  }
  return path;
}

}  // namespace

Download::Download(const HubSettings& settings, std::string id, fs::path repository, std::string commit)
    : settings_(settings),
      client_(settings),
      id_(std::move(id)),
      repository_(std::move(repository)),
      commit_(std::move(commit)) {}

void Download::fail_on(const HttpReply& reply) const {
  if (!reply.failure.empty())
    throw InputError("{} cannot be reached, or broke off ({})", settings_.endpoint, reply.failure);
  if (reply.status != 401 && reply.status != 403 && reply.status != 404) {
    throw InputError("{} answers with HTTP status {}", settings_.endpoint, reply.status);
  }
  const char* access =
      settings_.token.empty() ? "set HF_TOKEN" : "see that the token in HF_TOKEN, or the saved one, has access";
  if (header_of(reply, {"x-error-code"}) == "GatedRepo") {
    throw InputError("it is gated (HTTP {}): accept its terms at {}/{}, and {}", reply.status, settings_.endpoint, id_,
                     access);
  }
  throw InputError("{} has no such model, or keeps it from you (HTTP {}); if it is private or gated, {}",
                   settings_.endpoint, reply.status, access);
}

fs::path Download::absence_of(const std::string& name) const { return repository_ / ".no_exist" / commit_ / name; }

/// A redirect within the hub is to a model's new name, and is followed. One to another host is to the file's bytes.
std::optional<Download::Remote> Download::ask_about(const std::string& name) {
  Remote remote{
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit_.empty() ? "main" : commit_, url_path(name))};
  const std::string origin = remote.url.substr(0, remote.url.find('/', remote.url.find("//") + 2));
  HttpReply reply = client_.head(remote.url);
  for (int tries = 1, redirects = 0;; reply = client_.head(remote.url)) {
    std::string location = header_of(reply, {"location"});
    if (location.starts_with(origin + "/")) location.erase(0, origin.size());
    const bool moved = reply.status / 100 == 3 && location.starts_with('/') && !reply.headers.contains("x-linked-etag");
    if (moved && ++redirects <= most_redirects) {
      remote.url = origin + location;
    } else if (may_pass(reply) && tries < most_tries) {
      pause_before(tries++);
    } else {
      break;
    }
  }
  const std::string code = header_of(reply, {"x-error-code"});
  if (reply.status == 404 && !commit_.empty() && (code.empty() || code == "EntryNotFound")) {
    // A mirror's bare 404 may pass, so only the hub's own word is kept.
    if (code.empty()) return std::nullopt;
    make_folders(absence_of(name).parent_path());
    write_durably(absence_of(name), "");
    return std::nullopt;
  }
  if (reply.status == 404 && code == "EntryNotFound") throw InputError("the model on the hub has no {}", name);
  if (!reply.failure.empty() || reply.status >= 400) fail_on(reply);

  remote.etag = header_of(reply, {"x-linked-etag", "etag"});
  if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
  std::erase(remote.etag, '"');
  const std::string commit = commit_.empty() ? header_of(reply, {"x-repo-commit"}) : commit_;
  if (!is_hash(remote.etag) || !is_hash(commit)) {
    throw InputError("{} does not answer as the hub does; check HF_ENDPOINT, and any proxy", settings_.endpoint);
  }
  commit_ = commit;
  const std::string size =
      reply.status == 200 ? header_of(reply, {"x-linked-size", "content-length"}) : header_of(reply, {"x-linked-size"});
  std::from_chars(size.data(), size.data() + size.size(), remote.size_bytes);
  return remote;
}

void Download::receive(const std::string& name, const Remote& remote, const fs::path& blob) {
  constexpr std::int64_t announced_bytes = 10 << 20;
  constexpr std::size_t sha256_letters = 64;
  File partial(blob.string() + ".incomplete", File::Mode::append);
  if (remote.size_bytes < 0 || partial.size() > remote.size_bytes) fs::resize_file(partial.path(), 0);
  std::int64_t done = partial.size();
  const auto room = static_cast<std::int64_t>(fs::space(blob.parent_path()).available);
  if (remote.size_bytes - done > room) {
    throw InputError("{} takes {}, and {} has {} free; make room, or set HF_HUB_CACHE", name,
                     format_bytes(remote.size_bytes), settings_.cache.string(), format_bytes(room));
  }
  if (remote.size_bytes >= announced_bytes) {
    log_info(fmt::format("fetching {} of {} ({}{})", name, id_, format_bytes(remote.size_bytes),
                         done > 0 ? ", of which " + format_bytes(done) + " is there" : ""));
  }
  ProgressLine progress("fetching", name, remote.size_bytes, done);
  for (int tries = 1; done != remote.size_bytes; pause_before(tries++)) {
    const std::int64_t before = done;
    HttpReply reply = client_.get(remote.url, done, [&](std::string_view bytes) {
      if (remote.size_bytes >= 0 && done + std::ssize(bytes) > remote.size_bytes)
        throw InputError("{} is longer than the hub said", name);
      partial.write(bytes);
      done += std::ssize(bytes);
      if (settings_.shows_progress) progress.update(done);
    });
    if (done == remote.size_bytes || (remote.size_bytes < 0 && reply.failure.empty() && reply.status < 300)) break;
    if (reply.failure.empty() && reply.status < 400) reply.failure = "the file was cut short";
    if (done > before) tries = 0;
    if (tries >= most_tries || (reply.failure.empty() && !may_pass(reply))) fail_on(reply);
  }
  // The tag of a large file is its SHA-256.
  if (remote.etag.size() == sha256_letters && sha256_of(partial.path()) != remote.etag) {
    remove_tree(partial.path());
    throw InputError("{} arrived damaged, with another SHA-256 than the hub's, and is removed; try again", name);
  }
  partial.sync();
  move_path(partial.path(), blob);
}

bool Download::fetch(const std::string& name) {
  const bool finds_commit = commit_.empty();
  if (!finds_commit && (fs::exists(snapshot() / name) || is_present(absence_of(name))))
    return fs::exists(snapshot() / name);
  const std::optional<Remote> remote = ask_about(name);
  if (!remote) return false;
  const fs::path blob = repository_ / "blobs" / remote->etag;
  const fs::path link = snapshot() / name;
  const fs::path lock_path = settings_.cache / ".locks" / repository_.filename() / (remote->etag + ".lock");
  for (const fs::path& path : {blob, link, lock_path, repository_ / "refs" / "main"}) make_folders(path.parent_path());
  // The ranks of a job, and huggingface_hub, take turns by this lock.
  const File lock(lock_path, File::Mode::append);
  if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log_detail(fmt::format("waiting for another process that is fetching {}", name));
    while (::flock(lock.descriptor(), LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  if (!fs::exists(link)) {
    if (!is_present(blob)) receive(name, *remote, blob);
    remove_tree(link);
    std::error_code no_links;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, no_links);
    if (no_links) move_path(blob, link);
  }
  if (finds_commit) write_atomically(repository_ / "refs" / "main", commit_);
  return true;
}

}  // namespace zt
