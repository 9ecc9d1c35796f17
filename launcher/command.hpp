#pragma once

// Commands describe their flags as data. One file hands that to CLI11, which is slow to compile, and shell
// completion is written from the same description.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/error.hpp"

namespace zt {

struct Flag {
  enum class Kind : std::uint8_t { toggle, text, path, integer, number };

  std::string name;  ///< "--config", or a bare word such as "folder" for a positional argument.
  Kind kind = Kind::text;
  std::string value_name;  ///< "FILE"
  std::string help;
  bool required = false;
  bool repeats = false;
  std::vector<std::string> choices;
  bool hidden = false;  ///< From the help.
};

inline bool is_positional(const Flag& flag) { return !flag.name.starts_with('-'); }

/// What the user typed, already checked against the flags' kinds and choices.
struct Arguments {
  std::map<std::string, std::vector<std::string>> values;  ///< By Flag::name.
  std::vector<std::string> words;                          ///< The whole command line, with the program.
  Problems unknown;  ///< Words that are no flag, for a command that `reports_unknown`.

  [[nodiscard]] bool has(const std::string& name) const { return values.contains(name); }
  [[nodiscard]] std::vector<std::string> all(const std::string& name) const {
    return has(name) ? values.at(name) : std::vector<std::string>{};
  }
  [[nodiscard]] std::optional<std::string> text(const std::string& name) const {
    return has(name) ? std::optional(values.at(name).back()) : std::nullopt;
  }
  [[nodiscard]] std::optional<std::int64_t> integer(const std::string& name) const {
    return has(name) ? std::optional<std::int64_t>(std::stoll(values.at(name).back())) : std::nullopt;
  }
  /// An integer from 1 to `most`; any other is an InputError.
  [[nodiscard]] std::optional<std::int64_t> count(const std::string& name, std::int64_t most) const {
    const std::optional<std::int64_t> value = integer(name);
    if (!value || (*value >= 1 && *value <= most)) return value;
    throw InputError("{}: {} is out of range; give 1 to {}", name, *value, most);
  }
  [[nodiscard]] std::optional<double> number(const std::string& name) const {
    return has(name) ? std::optional(std::stod(values.at(name).back())) : std::nullopt;
  }
};

struct Command {
  std::string name;  ///< Empty for training, which takes no command word.
  std::string summary;
  std::string examples;
  std::vector<Flag> flags;
  /// Returns the exit status. An InputError exits 2, and any other exception 1.
  std::function<int(const Arguments&)> run;
  bool reports_unknown = false;  ///< It refuses unknown words itself, so that it can tell other nodes first.
};

/// Training first, then the named commands.
std::vector<Command> all_commands();

}  // namespace zt
