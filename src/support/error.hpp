#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace zt {

/// The process's exit statuses.
enum ExitStatus : std::uint8_t { exit_finished = 0, exit_failed = 1, exit_bad_input = 2, exit_stopped = 75 };

/// A bad command line, config, model or data. The text names the file, the cause and the way out.
class InputError : public std::runtime_error {
 public:
  template <class... Args>
  explicit InputError(fmt::format_string<Args...> text, Args&&... args)
      : std::runtime_error(fmt::format(text, std::forward<Args>(args)...)) {}
};

/// A failure while running: a full disk, a lost peer, a loss that is not finite.
class RunError : public std::runtime_error {
 public:
  template <class... Args>
  explicit RunError(fmt::format_string<Args...> text, Args&&... args)
      : std::runtime_error(fmt::format(text, std::forward<Args>(args)...)) {}
};

/// Collects input errors, so that the user sees all of them at once.
class Problems {
 public:
  /// Records "WHERE: TEXT". `where` is a file, a file and line, or a flag.
  void add(std::string_view where, std::string_view text);
  /// Records an error, whose text already names what it blames.
  void add(const InputError& error);
  [[nodiscard]] bool empty() const { return lines_.empty(); }
  [[nodiscard]] const std::vector<std::string>& lines() const { return lines_; }
  /// Throws one InputError with a line for each problem, if there is any.
  void raise_if_any() const;

 private:
  void add_line(std::string line);

  std::vector<std::string> lines_;
};

[[noreturn]] void broken_invariant(std::string_view promise, const std::source_location& where);

/// An assertion that stays on. It is for our own bugs, never for the user's input.
inline void expect(bool holds, std::string_view promise,
                   const std::source_location& where = std::source_location::current()) {
  if (!holds) broken_invariant(promise, where);
}

}  // namespace zt
