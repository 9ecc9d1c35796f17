#include "support/error.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace zt {

void Problems::add(std::string_view where, std::string_view text) { add_line(fmt::format("{}: {}", where, text)); }

void Problems::add(const InputError& error) { add_line(error.what()); }

void Problems::add_line(std::string line) {
  if (std::ranges::find(lines_, line) == lines_.end()) lines_.push_back(std::move(line));
}

void Problems::raise_if_any() const {
  if (!empty()) throw InputError("{}", fmt::join(lines_, "\n"));
}

void broken_invariant(std::string_view promise, const std::source_location& where) {
  throw std::logic_error(fmt::format("internal error at {}:{}: expected that {}; please report it with your config",
                                     where.file_name(), where.line(), promise));
}

}  // namespace zt
