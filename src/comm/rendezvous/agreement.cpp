#include "comm/rendezvous/agreement.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "support/machine.hpp"

namespace zt {
namespace {

constexpr std::size_t shown_limit_bytes = 200;

std::string_view line_around(std::string_view text, std::size_t position) {
  const std::size_t begin = text.substr(0, position).rfind('\n') + 1;
  const std::size_t from = position - std::min(position - begin, shown_limit_bytes / 2);
  const std::string_view line = text.substr(from, std::min(text.find('\n', from) - from, shown_limit_bytes));
  return line.empty() ? "(nothing)" : line;
}

/// The "[table]" line above a position, which tells apart keys of one name.
std::string table_above(std::string_view text, std::size_t position) {
  const std::size_t begin = text.substr(0, position).rfind("\n[") + 1;
  const std::size_t end = text.find('\n', begin);
  if (end >= position || !text.substr(begin).starts_with('[')) return "";
  return fmt::format(", under {}", text.substr(begin, end - begin));
}

/// Facts are flattened to name, value, name, value. The result is empty if they agree.
std::string first_difference(const Fields& first, const std::string& first_name, const Fields& own,
                             const std::string& own_name, const std::string& noun) {
  const auto index = static_cast<std::size_t>(std::ranges::mismatch(first, own).in1 - first.begin());
  if (index == first.size() && index == own.size()) return "";
  const std::string_view theirs = index < first.size() ? std::string_view(first[index]) : "";
  const std::string_view ours = index < own.size() ? std::string_view(own[index]) : "";
  const auto position = static_cast<std::size_t>(std::ranges::mismatch(theirs, ours).in1 - theirs.begin());
  const std::string what = index % 2 == 1 ? first[index - 1] + table_above(theirs, position) : "what they compare";
  return fmt::format(
      "the {}s differ in {}: {} has `{}`, but {} has `{}`; start every node with the same version, "
      "flags, config and data",
      noun, what, first_name, line_around(theirs, position), own_name, line_around(ours, position));
}

}  // namespace

void require_agreement(const Facts& facts, const Members& members) {
  Fields own;
  for (const auto& [name, value] : facts) own.insert(own.end(), {name, value});
  const std::string name = fmt::format("{} {} on {}", members.noun, members.index, host_name());
  const Fields first = unpack(members.gather(members.index == 0 ? pack(Fields{name, pack(own)}) : "").at(0));
  for (const std::string& difference :
       members.gather(first_difference(unpack(first.at(1)), first.at(0), own, name, members.noun))) {
    if (!difference.empty()) throw InputError("{}", difference);
  }
}

}  // namespace zt
