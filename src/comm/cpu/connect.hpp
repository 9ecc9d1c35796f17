#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/cpu/transport.hpp"
#include "comm/rendezvous/pulse.hpp"
#include "comm/rendezvous/session.hpp"
#include "comm/rendezvous/store.hpp"

namespace zt {

/// For each rank of the world, the transport that reaches it; null for this rank.
using Routes = std::vector<std::shared_ptr<Transport>>;

/// Shared memory to the ranks of this host and network namespace, and Gloo to the others. ZEROTRAIN_TRANSPORT=gloo
/// chooses Gloo for all. It refuses addresses at which the ranks could not reach each other. All ranks call it
/// together.
Routes find_routes(Session& session, const Store& store, const std::string& key_prefix);

/// Runs transfers on a thread of its own, one at a time. Sums do not depend on the routes.
std::unique_ptr<Communicator> make_cpu_communicator(int rank, const Teams& teams, const Routes& routes, Pulse& pulse);

/// Takes a sum in each team, in order, and checks it.
void exercise(Communicator& communicator, const Teams& teams);

}  // namespace zt
