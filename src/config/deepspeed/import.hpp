#pragma once

// From DeepSpeed's JSON config to ours. Its defaults are those of DeepSpeed 0.20.

#include <string>
#include <string_view>
#include <vector>

namespace zt {

/// Lines of "FILE:LINE: KEY = VALUE: REASON", each list in the order of the file.
struct NotCarried {
  std::vector<std::string> of_the_result;  ///< They change what is trained, or may.
  std::vector<std::string> harmless;       ///< They change only speed, memory or logging.
};

struct DeepSpeedImport {
  std::string toml;  ///< It lacks [run], [model] and [data], of which the JSON says nothing.
  NotCarried not_carried;
  std::vector<std::string> notices;  ///< Defaults that depend on DeepSpeed's release.
};

/// Only bad syntax is an InputError. `where` is the file's name.
DeepSpeedImport import_deepspeed(std::string_view json, std::string_view where);

/// Why a key of DeepSpeed's, given by its dotted name, has no counterpart here. Empty if it is not known.
std::string_view why_not_carried(std::string_view name);

/// Whether such a key is known to leave the result alone.
bool is_harmless(std::string_view name);

}  // namespace zt
