#pragma once

// Messages between the ranks of one host, through a ring for each ordered pair. The memory has no name, so nothing
// outlives the last rank, however it ends.

#include <memory>
#include <string>
#include <vector>

#include "comm/cpu/transport.hpp"
#include "comm/rendezvous/network.hpp"

namespace zt {

/// Memory for the rings of so many ranks; empty if the system refuses.
Descriptor create_shared_memory(int members);

/// Where processes of this user and pid namespace can open the segment, for as long as the descriptor lives.
std::string path_for_neighbours(const Descriptor& segment);

/// The transport of `rank` to the other `members`; null if the segment cannot be mapped.
std::unique_ptr<Transport> open_shared_memory(const std::string& path, const std::vector<int>& members, int rank);

}  // namespace zt
