#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/rendezvous/network.hpp"
#include "comm/rendezvous/pulse.hpp"
#include "comm/rendezvous/session.hpp"

namespace zt {

using Fields = std::vector<std::string>;

/// Joins any strings into one, and back. Text that `pack` did not write is a RunError.
std::string pack(const Fields& fields);
Fields unpack(std::string_view packed);

std::string pack(const Failure& failure);
Failure unpack_failure(std::string_view packed);

std::string pack(const TransferProgress& progress);
TransferProgress unpack_progress(std::string_view packed);

/// Messages over a socket, without ever blocking.
class Channel {
 public:
  explicit Channel(Descriptor socket);

  /// What to give poll() in order to sleep until `advance` has work.
  [[nodiscard]] pollfd interest() const;
  /// Writes and reads what the socket allows.
  void advance();
  void send(const Fields& message);
  /// The next whole message that `advance` has read.
  std::optional<Fields> receive();

  /// The peer is gone, or speaks another protocol. Messages read before that can still be received.
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool flushed() const { return unsent_.empty(); }
  [[nodiscard]] std::size_t bytes_read() const { return bytes_read_; }

 private:
  void write_some();

  Descriptor socket_;
  std::string unsent_;
  std::size_t sent_ = 0;
  std::string unread_;
  std::size_t bytes_read_ = 0;
  bool closed_ = false;
};

}  // namespace zt
