#pragma once

// Real sessions on loopback, with a thread for each rank.

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "comm/rendezvous/session.hpp"
#include "comm/rendezvous/store.hpp"

namespace zt {

struct LocalJob {
  int world_size = 2;
  double timeout_seconds = 60;
  Patience patience{60, {}};
  Store store = Store::serve(listen_on({std::string(loopback_address), 0}), patience);

  /// What each rank threw, or an empty string. A rank's exception does not end the others by itself.
  std::vector<std::string> run(const std::function<void(Session&)>& body) const {
    std::vector<std::string> errors(world_size);
    std::vector<std::jthread> threads;
    threads.reserve(errors.size());
    for (int rank = 0; rank < world_size; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          Session session({.rank = rank, .world_size = world_size, .master_port = store.port(), .store_exists = true},
                          {.timeout_seconds = timeout_seconds});
          body(session);
        } catch (const std::exception& error) {
          errors[rank] = error.what();
        }
      });
    }
    threads.clear();
    return errors;
  }
};

}  // namespace zt
