#include "comm/rendezvous/store.hpp"

#include <c10/util/Flags.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "comm/cuda/nccl.hpp"
#include "comm/rendezvous/c10d_store.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

C10_DECLARE_int(caffe2_log_level);

namespace zt {

struct Store::Connection {
  std::string address;
  int port = 0;
  c10::intrusive_ptr<c10d::Store> store;
};

namespace {

using Shared = std::shared_ptr<Store::Connection>;
constexpr std::chrono::milliseconds retry_interval{50};

/// TCPStore blocks for good on a server that is stopped or cut off, so each request runs on a thread that can be left.
std::string ask(const Shared& connection, Patience& patience, std::function<std::string(Store::Connection&)> request) {
  std::packaged_task<std::string()> task([connection, request = std::move(request)] { return request(*connection); });
  std::future<std::string> answer = task.get_future();
  std::thread thread(std::move(task));
  while (answer.wait_for(retry_interval) != std::future_status::ready) {
    if (!patience.exhausted()) continue;
    thread.detach();
    throw RunError("the master at {}:{} did not answer within {}; check that it runs and that the port is its own",
                   connection->address, connection->port, format_duration(patience.limit_seconds()));
  }
  thread.join();
  try {
    return answer.get();
  } catch (const std::exception& error) {
    throw RunError("lost the master at {}:{} ({}); its own output has the cause", connection->address, connection->port,
                   first_line(error));
  }
}

Shared open_store(const std::string& address, int port, std::optional<int> listener, Patience& patience) {
  // c10d prints a stack trace for each closed socket, which would bury the one line that names the cause.
  constexpr int fatal_only = 3;
  static std::once_flag once;
  std::call_once(once, [] {
    if (!environment_variable("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = fatal_only;
  });

  auto connection = std::make_shared<Store::Connection>(Store::Connection{address, port});
  ask(connection, patience, [listener](Store::Connection& opening) {
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(opening.port);
    options.isServer = listener.has_value();
    options.masterListenFd = listener;
    options.waitWorkers = false;
    options.timeout = library_timeout;
    opening.store = c10::make_intrusive<c10d::TCPStore>(opening.address, options);
    return std::string();
  });
  return connection;
}

}  // namespace

Store Store::serve(Descriptor listener, Patience& patience) {
  // TCPStore would keep a descriptor for each client that says nothing. This way the kernel holds those back.
  constexpr int defer_seconds = 24 * 60 * 60;
  setsockopt(listener.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &defer_seconds, sizeof defer_seconds);
  const Endpoint endpoint = local_endpoint(listener);
  const std::string address = is_loopback(endpoint.host) ? endpoint.host : std::string(loopback_address);
  return Store(open_store(address, endpoint.port, listener.release(), patience));
}

Store Store::connect(const std::string& host, int port, Patience& patience) {
  while (true) {
    // TCPStore's own retries back off to many seconds, and cannot be stopped.
    const Attempt attempt = try_connect({host, port});
    if (attempt.socket) return Store(open_store(attempt.address, port, std::nullopt, patience));
    if (patience.exhausted()) {
      throw RunError(
          "the master (rank 0) at {}:{} did not appear within {} ({}); start it, check the address and the "
          "firewall, or raise launch.timeout_seconds",
          host, port, format_duration(patience.limit_seconds()), attempt.failure);
    }
    std::this_thread::sleep_for(retry_interval);
  }
}

const std::string& Store::address() const { return connection_->address; }
int Store::port() const { return connection_->port; }

void Store::set(const std::string& key, const std::string& value, Patience& patience) const {
  ask(connection_, patience, [key, value](Connection& open) {
    open.store->set(key, std::vector<std::uint8_t>(value.begin(), value.end()));
    return std::string();
  });
}

std::optional<std::string> Store::get(const std::string& key, Patience& patience) const {
  std::string value = ask(connection_, patience, [key](Connection& open) {
    if (!open.store->check({key})) return std::string();
    const std::vector<std::uint8_t> bytes = open.store->get(key);
    return std::string(bytes.begin(), bytes.end());
  });
  return value.empty() ? std::nullopt : std::optional(std::move(value));
}

int Store::increment(const std::string& key, Patience& patience) const {
  return std::stoi(
      ask(connection_, patience, [key](Connection& open) { return std::to_string(open.store->add(key, 1)); }));
}

c10::intrusive_ptr<c10d::Store> c10d_store(const Store& store, const std::string& key_prefix) {
  return c10::make_intrusive<c10d::PrefixStore>(key_prefix, store.connection().store);
}

std::string first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

std::unique_ptr<Communicator> connect_nccl(const std::optional<Store>& store, const std::string& key_prefix,
                                           const Teams& teams, int rank, int device, Pulse& pulse) {
  const c10::intrusive_ptr<c10d::Store> keys =
      store ? c10d_store(*store, key_prefix) : c10::intrusive_ptr<c10d::Store>(c10::make_intrusive<c10d::HashStore>());
  return make_nccl_communicator(keys, teams,
                                {.rank = rank, .device = device, .timeout = library_timeout, .pulse = pulse});
}

}  // namespace zt
