#include "comm/rendezvous/network.hpp"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "support/error.hpp"
#include "support/files.hpp"

namespace zt {
namespace {

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* data() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] const sockaddr* data() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] Descriptor open(int type) const {
    return Descriptor(socket(storage.ss_family, type | SOCK_CLOEXEC, 0));
  }
};

Address address_from(const sockaddr* raw) {
  Address address;
  address.size = raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&address.storage, raw, address.size);
  return address;
}

Endpoint numeric(const Address& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int status = getnameinfo(address.data(), address.size, host.data(), host.size(), port.data(), port.size(),
                                 NI_NUMERICHOST | NI_NUMERICSERV);
  expect(status == 0, "a socket's address has a numeric form");
  return {host.data(), std::stoi(port.data())};
}

/// IPv4 first, so that all ranks choose one family.
std::vector<Address> resolve(const Endpoint& endpoint, int flags = 0) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  std::vector<Address> addresses;
  if (getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &first) != 0) return addresses;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family == family) addresses.push_back(address_from(entry->ai_addr));
    }
  }
  freeaddrinfo(first);
  return addresses;
}

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// Returns an errno value, or 0.
int connect_within_a_second(const Descriptor& socket, const Address& address) {
  if (connect(socket.get(), address.data(), address.size) != 0 && errno != EINPROGRESS) return errno;
  pollfd watched{socket.get(), POLLOUT, 0};
  if (poll(&watched, 1, 1000) != 1) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return error;
  // With nobody listening, the kernel may give a socket the very port that it dials, and connect it to itself.
  const Endpoint near = local_endpoint(socket);
  const Endpoint far = numeric(address);
  return near.host == far.host && near.port == far.port ? ECONNREFUSED : 0;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool is_loopback(const std::string& host) {
  if (host == "localhost") return true;
  const std::vector<Address> addresses = resolve({host, 0}, AI_NUMERICHOST);
  if (addresses.empty()) return false;
  const std::string plain = numeric(addresses.front()).host;
  return plain.starts_with("127.") || plain.starts_with("::ffff:127.") || plain == "::1";
}

bool is_this_host(const std::string& host) {
  return host == host_name() || std::ranges::any_of(resolve({host, 0}), [](const Address& address) {
           return bind(address.open(SOCK_DGRAM).get(), address.data(), address.size) == 0;
         });
}

Descriptor try_listen(const Endpoint& at) {
  std::vector<std::string> hosts{"::", "0.0.0.0"};
  if (is_loopback(at.host)) hosts = {at.host == "localhost" ? std::string(loopback_address) : at.host};
  int error = 0;
  for (const std::string& host : hosts) {
    const Address address = resolve({host, at.port}, AI_NUMERICHOST).at(0);
    Descriptor socket = address.open(SOCK_STREAM | SOCK_NONBLOCK);
    if (socket) {
      set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
      if (host == "::") set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      if (bind(socket.get(), address.data(), address.size) == 0 && listen(socket.get(), SOMAXCONN) == 0) return socket;
    }
    error = errno;
    if (error == EADDRINUSE) return {};
  }
  throw InputError("cannot listen on {}:{} ({}); choose another --master-addr or --master-port", at.host, at.port,
                   describe_errno(error));
}

Descriptor listen_on(const Endpoint& at) {
  Descriptor socket = try_listen(at);
  if (!socket) {
    throw InputError(
        "port {} on {} is in use, perhaps by another job or another node with rank 0; choose another "
        "with --master-port or MASTER_PORT",
        at.port, host_name());
  }
  return socket;
}

Endpoint local_endpoint(const Descriptor& socket) {
  Address address;
  expect(getsockname(socket.get(), address.data(), &address.size) == 0, "an open socket has an address");
  return numeric(address);
}

Attempt try_connect(const Endpoint& to) {
  Attempt attempt{.failure = "the name is not known"};
  for (const Address& address : resolve(to)) {
    Descriptor socket = address.open(SOCK_STREAM | SOCK_NONBLOCK);
    const int error = socket ? connect_within_a_second(socket, address) : errno;
    if (error == 0) return {std::move(socket), numeric(address).host};
    attempt.failure = describe_errno(error);
  }
  return attempt;
}

std::optional<std::string> address_toward(const std::string& address) {
  for (const Address& target : resolve({address, 1}, AI_NUMERICHOST)) {
    const Descriptor socket = target.open(SOCK_DGRAM);
    if (connect(socket.get(), target.data(), target.size) == 0) return local_endpoint(socket).host;
  }
  return std::nullopt;
}

std::optional<std::string> address_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return std::nullopt;
  std::optional<std::string> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr && !found; entry = entry->ifa_next) {
      if (name != entry->ifa_name || entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const std::string host = numeric(address_from(entry->ifa_addr)).host;
      if (!host.starts_with("fe80:")) found = host;
    }
  }
  freeifaddrs(first);
  return found;
}

std::string machine_identity() {
  const fs::path boot_id = "/proc/sys/kernel/random/boot_id";
  std::error_code ignored;
  return fs::exists(boot_id, ignored) ? read_text(boot_id, 1024) : host_name();
}

std::string namespace_identity(const std::string& kind) {
  std::error_code ignored;
  return machine_identity() + fs::read_symlink("/proc/self/ns/" + kind, ignored).string();
}

}  // namespace zt
