#pragma once

// What the environment says of the hub, read as huggingface_hub reads it.

#include <string>

#include "support/files.hpp"

namespace zt {

struct HubSettings {
  fs::path cache;
  std::string endpoint;
  std::string token;  ///< Empty for none.
  bool offline = false;
  bool shows_progress = true;
  long answer_seconds = 0;  ///< How long the hub may take to say what a file is.
  long stall_seconds = 0;   ///< How long a download may stand still.
};

HubSettings read_hub_settings();

}  // namespace zt
