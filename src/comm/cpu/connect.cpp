#include "comm/cpu/connect.hpp"

#include <algorithm>

#include "comm/cpu/gloo.hpp"
#include "comm/cpu/shared_memory.hpp"
#include "comm/rendezvous/channel.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// What a rank tells the others about its place in the network.
struct Place {
  std::string host;
  std::string network;  ///< Equal where loopback is shared.
  std::string memory;   ///< Equal where memory can be shared; empty for a rank that wants Gloo.
  std::string address;
};

bool wants_shared_memory() {
  const std::string choice = environment_variable("ZEROTRAIN_TRANSPORT").value_or("auto");
  if (choice != "auto" && choice != "gloo") throw InputError("ZEROTRAIN_TRANSPORT={}: use auto or gloo", choice);
  return choice == "auto";
}

std::optional<std::string> chosen_address() {
  const std::optional<std::string> names = environment_variable("GLOO_SOCKET_IFNAME");
  if (!names) return std::nullopt;
  // PyTorch takes a list, and sends a tag's messages through one of them. There is one tag here.
  std::optional<std::string> address = address_of_interface(names->substr(0, names->find(',')));
  if (!address) {
    throw InputError(
        "GLOO_SOCKET_IFNAME={}: {} has no such interface with an address; name one that `ip address` "
        "lists, or unset the variable",
        *names, host_name());
  }
  return address;
}

std::vector<Place> gather_places(Session& session, const Place& own) {
  std::vector<Place> places;
  for (const std::string& packed : session.gather_all(pack(Fields{own.host, own.network, own.memory, own.address}))) {
    const Fields fields = unpack(packed);
    places.push_back({fields.at(0), fields.at(1), fields.at(2), fields.at(3)});
  }
  return places;
}

void refuse_loopback_across_hosts(const std::vector<Place>& places) {
  const auto hidden = std::ranges::find_if(places, [](const Place& place) { return is_loopback(place.address); });
  if (hidden == places.end()) return;
  const auto far = std::ranges::find_if(places, [&](const Place& place) { return place.network != hidden->network; });
  if (far == places.end()) return;
  throw InputError(
      "rank {} on {} would give Gloo the loopback address {}, which rank {} on {} cannot reach; set "
      "GLOO_SOCKET_IFNAME to the interface that links the nodes, or unset it",
      hidden - places.begin(), hidden->host, hidden->address, far - places.begin(), far->host);
}

std::vector<Place> survey(Session& session, const Store& store) {
  const std::optional<std::string> chosen = chosen_address();
  Place own{.host = host_name(),
            .network = namespace_identity("net"),
            .address = chosen.value_or(address_toward(store.address()).value_or(std::string(loopback_address)))};
  if (wants_shared_memory()) own.memory = own.network + namespace_identity("pid");

  const std::vector<Place> first_guess = gather_places(session, own);
  const auto far = std::ranges::find_if(first_guess, [&](const Place& place) { return place.network != own.network; });
  if (!chosen && far == first_guess.end()) {
    own.address = loopback_address;
  } else if (!chosen && is_loopback(own.address)) {
    // The master's own host reaches it over loopback, so it takes the interface that reaches another host.
    own.address = address_toward(far->address).value_or(own.address);
  }
  std::vector<Place> places = gather_places(session, own);
  refuse_loopback_across_hosts(places);
  return places;
}

/// Fills in the routes to this rank's neighbours, if all of them can map the first one's memory.
void share_memory(Session& session, const std::vector<Place>& places, Routes& routes) {
  const int rank = session.rank();
  std::vector<int> neighbours;
  for (int other = 0; other < session.world_size(); ++other) {
    if (other == rank || (!places[rank].memory.empty() && places[other].memory == places[rank].memory)) {
      neighbours.push_back(other);
    }
  }
  const bool creates = neighbours.size() > 1 && neighbours.front() == rank;
  const Descriptor segment = creates ? create_shared_memory(static_cast<int>(neighbours.size())) : Descriptor();
  const std::string path = session.gather_all(segment ? path_for_neighbours(segment) : "").at(neighbours.front());
  const std::shared_ptr<Transport> transport = path.empty() ? nullptr : open_shared_memory(path, neighbours, rank);
  const Fields mapped = session.gather_all(transport ? "mapped" : "");
  if (std::ranges::any_of(neighbours, [&](int other) { return mapped[other].empty(); })) return;
  for (const int other : neighbours) {
    if (other != rank) routes[other] = transport;
  }
}

}  // namespace

Routes find_routes(Session& session, const Store& store, const std::string& key_prefix) {
  const int rank = session.rank();
  const std::vector<Place> places = survey(session, store);
  Routes routes(places.size());
  share_memory(session, places, routes);

  // Either all ranks share one segment, or each has a peer beyond its own: so all of them join Gloo, or none.
  const auto far_peers = std::ranges::count(routes, nullptr) - 1;
  log_detail(fmt::format("reaching {} ranks through shared memory, and {} through Gloo from {}",
                         session.world_size() - 1 - far_peers, far_peers, places[rank].address));
  if (far_peers == 0) return routes;
  const std::shared_ptr<Transport> gloo =
      make_gloo_transport(store, key_prefix, rank, session.world_size(), places[rank].address);
  for (int other = 0; other < session.world_size(); ++other) {
    if (other != rank && !routes[other]) routes[other] = gloo;
  }
  return routes;
}

void exercise(Communicator& communicator, const Teams& teams) {
  for (std::size_t team = 0; team < teams.size(); ++team) {
    if (teams[team].empty()) continue;
    std::int32_t members = 1;
    communicator.wait(communicator.all_reduce(static_cast<Team>(team), {&members, DType::i32, 1}));
    expect(members == std::ssize(teams[team]), "all members of a team agree on who is in it");
  }
}

}  // namespace zt
