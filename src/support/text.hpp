#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace zt {

inline constexpr std::string_view utf8_bom = "\xef\xbb\xbf";

/// "512 B", "1.50 GiB".
std::string format_bytes(std::int64_t bytes);

/// "950", "12.3k", "8.03B".
std::string format_count(double count);

/// "0.4s", "12m 05s", "3d 04h".
std::string format_duration(double seconds);

/// "1.25 s", "830 ms".
std::string format_step_time(double seconds);

/// The candidate that `word` most likely is a slip for, if any is close.
std::optional<std::string> closest(std::string_view word, std::span<const std::string> candidates);

/// Lower-cases ASCII letters, whatever the locale.
std::string lower_case(std::string_view text);

/// `from` must not be empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

/// Quotes a word for a shell command that a message suggests, if it needs quoting.
std::string shell_word(std::string_view word);

/// The variable's value, unless it is unset or empty.
std::optional<std::string> environment_variable(const char* name);

}  // namespace zt
