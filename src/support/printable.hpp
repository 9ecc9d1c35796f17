#pragma once

// Text from outside must not steer a terminal. Every message and report passes through here on its way out.

#include <string>
#include <string_view>

namespace zt {

/// `text` with "\x1b" and the like for control characters, other than newlines and tabs, and for bytes that are not
/// UTF-8.
std::string printable(std::string_view text);

/// Writes printable(text) to stdout at once.
void print_report(std::string_view text);

}  // namespace zt
