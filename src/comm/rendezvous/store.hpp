#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "comm/rendezvous/network.hpp"
#include "comm/rendezvous/patience.hpp"
#include "comm/rendezvous/pulse.hpp"

namespace zt {

/// c10d's TCPStore, where processes meet. A store that stops answering is a RunError once patience runs out.
class Store {
 public:
  struct Connection;

  /// Serves the store on a listening socket, until the last copy of the result is gone.
  static Store serve(Descriptor listener, Patience& patience);
  /// Waits for the server to appear.
  static Store connect(const std::string& host, int port, Patience& patience);

  /// The numeric address at which this process reaches the server.
  [[nodiscard]] const std::string& address() const;
  [[nodiscard]] int port() const;
  [[nodiscard]] const Connection& connection() const { return *connection_; }

  void set(const std::string& key, const std::string& value, Patience& patience) const;
  /// An empty value counts as none.
  [[nodiscard]] std::optional<std::string> get(const std::string& key, Patience& patience) const;
  /// Counts one up, and returns the count.
  [[nodiscard]] int increment(const std::string& key, Patience& patience) const;

 private:
  explicit Store(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

/// Connects NCCL through the store, which a world of one lacks.
std::unique_ptr<Communicator> connect_nccl(const std::optional<Store>& store, const std::string& key_prefix,
                                           const Teams& teams, int rank, int device, Pulse& pulse);

}  // namespace zt
