#include "launcher/process/meeting.hpp"

#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>

#include "comm/rendezvous/agreement.hpp"
#include "launcher/process/signals.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

constexpr std::chrono::milliseconds poll_interval{10};

enum class State : std::uint8_t { checking, refused, ready };

std::string ranks_of(const Launch& launch, int node_rank) {
  const int first = node_rank * launch.ranks_per_node;
  if (launch.ranks_per_node == 1) return fmt::format("rank {}", first);
  return fmt::format("ranks {}-{}", first, first + std::max(launch.ranks_per_node, 1) - 1);
}

/// Opens the store, and learns this node's number.
void find_store(const Launch& launch, Patience& patience, Node& node) {
  const Endpoint master{launch.rank.master_address, launch.rank.master_port};
  Descriptor listener;
  if (launch.node_rank == 0) listener = listen_on(master);
  if (launch.node_rank < 0 && is_this_host(master.host)) listener = try_listen(master);
  const std::string job = "--rdzv-id " + shell_word(launch.job_id);
  if (listener) {
    node.store = Store::serve(std::move(listener), patience);
    node.store->set("zerotrain/job", job, patience);
    return;
  }
  node.store = Store::connect(master.host, master.port, patience);
  std::optional<std::string> theirs;
  while (!(theirs = node.store->get("zerotrain/job", patience))) {
    if (patience.exhausted()) {
      throw RunError("{}:{} is not a zerotrain launcher's port; start node 0 with --nproc-per-node too", master.host,
                     master.port);
    }
    std::this_thread::sleep_for(poll_interval);
  }
  if (theirs != job) {
    throw InputError(
        "{}:{} belongs to a job with {}, but this node has {}; give all nodes one id, or take another port",
        master.host, master.port, *theirs, job);
  }
  node.rank = launch.node_rank < 0 ? node.store->increment("zerotrain/arrivals", patience) : launch.node_rank;
  if (launch.node_rank < 0 && node.rank >= launch.nodes) {
    throw InputError("{}:{} already has its --nnodes {}; this node is one too many", master.host, master.port,
                     launch.nodes);
  }
}

Node arrive(const Launch& launch, const std::function<bool()>& in_a_hurry,
            const std::function<void(const Failure&)>& on_failure) {
  Node node;
  if (launch.world_size() == 1) return node;
  Patience patience(launch.meeting_seconds.value_or(launch.timeout_seconds), in_a_hurry);
  find_store(launch, patience, node);
  if (launch.nodes == 1 || !node.store) return node;
  node.lifeline = std::make_unique<Lifeline>(
      *node.store,
      LifelineOptions{.index = node.rank,
                      .size = launch.nodes,
                      .noun = "node",
                      .name = fmt::format("node {} ({}) on {}", node.rank, ranks_of(launch, node.rank), host_name()),
                      .one_host = is_loopback(launch.rank.master_address),
                      .timeout_seconds = launch.timeout_seconds,
                      .on_failure = on_failure},
      patience);
  return node;
}

void tell_others(std::future<Node>& arrival, int status, std::string_view cause) {
  // The coordinator holds the cause back for a while, if nodes are still missing.
  constexpr double longest_wait_seconds = 15;
  try {
    const Node node = arrival.get();
    node.lifeline->report(
        {status, node.rank, false, fmt::format("node {} on {} cannot start: {}", node.rank, host_name(), cause)});
    node.lifeline->await_failure(longest_wait_seconds);
  } catch (const std::runtime_error& unmet) {
    log_detail(unmet.what());
  }
}

}  // namespace

Node meet_nodes(const Launch& launch, const std::function<void()>& check) {
  if (launch.nodes == 1) {
    check();
    return arrive(launch, stop_signalled, {});
  }
  // The coordinator's thread may outlive this call.
  const auto state = std::make_shared<std::atomic<State>>(State::checking);
  // A check can take hours to tokenize, and nothing has begun that would need unwinding.
  const auto on_failure = [state](const Failure& failure) {
    if (*state != State::checking) return;
    log_error(failure.message);
    _exit(failure.status);
  };
  std::future<Node> arrival = std::async(std::launch::async, [&] {
    return arrive(launch, [state] { return *state == State::refused || stop_signalled(); }, on_failure);
  });
  try {
    check();
    *state = State::ready;
  } catch (const std::exception& error) {
    *state = State::refused;
    const int status = dynamic_cast<const InputError*>(&error) != nullptr ? exit_bad_input : exit_failed;
    log_error(error.what());
    tell_others(arrival, status, error.what());
    throw JobFailed({.status = status});
  }
  log_info(fmt::format("waiting for {} nodes to meet at {}:{}", launch.nodes, launch.rank.master_address,
                       launch.rank.master_port));
  Node node = arrival.get();
  require_agreement({{"zerotrain version", ZT_VERSION},
                     {"their flags", fmt::format("--nproc-per-node {}\n--max-restarts {}", launch.ranks_per_node,
                                                 launch.max_restarts)}},
                    {"node", node.rank, [&](std::string_view text) { return node.lifeline->gather(text); }});
  return node;
}

}  // namespace zt
