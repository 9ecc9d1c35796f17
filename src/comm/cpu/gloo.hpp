#pragma once

#include <memory>
#include <string>

#include "comm/cpu/transport.hpp"
#include "comm/rendezvous/store.hpp"

namespace zt {

/// Connects all ranks over TCP, through Gloo's send and recv. This rank listens on the numeric `address` alone.
std::unique_ptr<Transport> make_gloo_transport(const Store& store, const std::string& key_prefix, int rank,
                                               int world_size, const std::string& address);

}  // namespace zt
