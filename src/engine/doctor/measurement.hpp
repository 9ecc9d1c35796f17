#pragma once

#include <string>

#include "comm/rendezvous/session.hpp"

namespace zt {

struct Measurement {
  std::string report;  ///< Lines for people.
  std::string toml;    ///< A hardware file.
};

/// Times this machine's kernels, with all ranks at work, and the links between them. All ranks call it together.
Measurement measure_hardware(Session& session, bool cuda);

}  // namespace zt
