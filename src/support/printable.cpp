#include "support/printable.hpp"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace zt {

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    if (size < 0) code = static_cast<unsigned char>(text.front());
    if (size < 0 || (utf8proc_category(code) == UTF8PROC_CATEGORY_CC && code != '\n' && code != '\t')) {
      shown += fmt::format("\\x{:02x}", code);
    } else {
      shown += text.substr(0, size);
    }
    text.remove_prefix(std::max<utf8proc_ssize_t>(size, 1));
  }
  return shown;
}

void print_report(std::string_view text) {
  fmt::print("{}", printable(text));
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

}  // namespace zt
