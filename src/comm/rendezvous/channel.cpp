#include "comm/rendezvous/channel.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <charconv>

#include "support/error.hpp"

namespace zt {
namespace {

// A field is its length in decimal, a colon, and its bytes. A message is a field that holds fields.
void append_field(std::string& packed, std::string_view field) {
  packed.append(std::to_string(field.size())).append(":").append(field);
}

/// Removes the first field from `packed`, if all of it is there.
std::optional<std::string_view> take_field(std::string_view& packed) {
  if (packed.empty()) return std::nullopt;
  std::size_t size = 0;
  const char* const begin = packed.data();
  const char* const end = begin + packed.size();
  const auto [colon, error] = std::from_chars(begin, end, size);
  if (error != std::errc() || (colon != end && *colon != ':')) throw RunError("a peer sent a damaged message");
  if (size >= static_cast<std::size_t>(end - colon)) return std::nullopt;
  packed = {colon + 1 + size, end};
  return std::string_view(colon + 1, size);
}

}  // namespace

std::string pack(const Fields& fields) {
  std::string packed;
  for (const std::string& field : fields) append_field(packed, field);
  return packed;
}

Fields unpack(std::string_view packed) {
  Fields fields;
  while (const auto field = take_field(packed)) fields.emplace_back(*field);
  if (!packed.empty()) throw RunError("a peer sent a message that ends too soon");
  return fields;
}

std::string pack(const Failure& failure) {
  return pack(Fields{std::to_string(failure.status), std::to_string(failure.rank), failure.silent ? "silent" : "",
                     failure.message});
}

Failure unpack_failure(std::string_view packed) {
  const Fields fields = unpack(packed);
  return {std::stoi(fields.at(0)), std::stoi(fields.at(1)), !fields.at(2).empty(), fields.at(3)};
}

std::string pack(const TransferProgress& progress) {
  Fields fields{progress.state, pack(progress.lanes)};
  for (const auto& [lane, count] : progress.begun) fields.insert(fields.end(), {lane, std::to_string(count)});
  return pack(fields);
}

TransferProgress unpack_progress(std::string_view packed) {
  const Fields fields = unpack(packed);
  TransferProgress progress{fields.at(0), unpack(fields.at(1))};
  for (std::size_t at = 2; at < fields.size(); at += 2) progress.begun[fields[at]] = std::stoll(fields.at(at + 1));
  return progress;
}

Channel::Channel(Descriptor socket) : socket_(std::move(socket)) {
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

pollfd Channel::interest() const {
  return {closed_ ? -1 : socket_.get(), static_cast<short>(flushed() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Channel::write_some() {
  while (sent_ < unsent_.size()) {
    const ssize_t count = ::send(socket_.get(), &unsent_[sent_], unsent_.size() - sent_, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // Only reading declares the peer gone, so that its last words are not lost.
    if (count < 0) break;
    sent_ += static_cast<std::size_t>(count);
  }
  unsent_.clear();
  sent_ = 0;
}

void Channel::advance() {
  write_some();
  std::array<char, 16384> buffer;
  // Bounded, so that one large message does not hold up the heartbeat.
  for (int reads = 0; reads < 64 && !closed_; ++reads) {
    const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    closed_ = count <= 0;
    if (closed_) return;
    unread_.append(buffer.data(), static_cast<std::size_t>(count));
    bytes_read_ += static_cast<std::size_t>(count);
  }
}

void Channel::send(const Fields& message) {
  append_field(unsent_, pack(message));
  write_some();
}

std::optional<Fields> Channel::receive() {
  try {
    std::string_view rest = unread_;
    const auto packed = take_field(rest);
    if (!packed) return std::nullopt;
    Fields message = unpack(*packed);
    unread_.erase(0, unread_.size() - rest.size());
    return message;
  } catch (const RunError&) {
    closed_ = true;
    return std::nullopt;
  }
}

}  // namespace zt
