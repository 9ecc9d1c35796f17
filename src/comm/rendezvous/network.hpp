#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include "support/machine.hpp"

namespace zt {

inline constexpr std::string_view loopback_address = "127.0.0.1";

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

/// Lifts the soft limit on open files to the hard one: a rank holds a socket for each peer.
void raise_descriptor_limit();

struct Endpoint {
  std::string host;
  int port = 0;
};

/// True for "localhost" and for numeric loopback addresses. A host's own name is not, wherever it leads on that host.
bool is_loopback(const std::string& host);

/// Whether a name or an address belongs to this host.
bool is_this_host(const std::string& host);

/// Listens on loopback alone if `at.host` is loopback, and otherwise on all interfaces. Port 0 takes a free one.
/// The result is empty if the port is taken.
Descriptor try_listen(const Endpoint& at);

/// The same, but a port that is taken is an InputError.
Descriptor listen_on(const Endpoint& at);

Endpoint local_endpoint(const Descriptor& socket);

struct Attempt {
  Descriptor socket;    ///< Non-blocking; empty on failure.
  std::string address;  ///< The numeric address that answered.
  std::string failure;
};

/// Gives each of the host's addresses a second to answer.
Attempt try_connect(const Endpoint& to);

/// The address of the interface that this host would use to reach a numeric address. Nothing is sent.
std::optional<std::string> address_toward(const std::string& address);

/// An interface's IPv4 address, or else its global IPv6 address.
std::optional<std::string> address_of_interface(const std::string& name);

/// Equal for processes on one running kernel.
std::string machine_identity();

/// Equal for processes that also share a namespace of that kind, such as "net".
std::string namespace_identity(const std::string& kind);

}  // namespace zt
