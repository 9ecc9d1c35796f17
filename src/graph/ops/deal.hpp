#pragma once

// What comes before an all-to-all that trades tokens for columns, and after one that trades them back.

#include <algorithm>
#include <numeric>

#include "graph/rules.hpp"

namespace zt::op {

/// The narrow operand is, for each rank in turn, that rank's share of each section of the wide one's columns.
struct Dealing {
  static constexpr In x{0};
  static constexpr Out y{0};
  RowRanks ranks;
  std::vector<std::int64_t> sections;
  std::int64_t head = 1;  ///< The least share, which several ranks may then get.

  [[nodiscard]] std::int64_t share_of(std::int64_t section) const { return std::max(section / ranks.size(), head); }
  [[nodiscard]] bool relates(const NodeView& node, auto wide, auto narrow) const {
    std::int64_t own = 0;
    for (const std::int64_t section : sections) own += share_of(section);
    return node.columns(wide) == std::reduce(sections.begin(), sections.end()) && node.columns(narrow) == own &&
           node.shares(narrow) == node.shares(wide) * ranks.size();
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(x); }
};

struct Deal : Dealing {
  static constexpr Traits traits{"deal", Reach::place, Selective::follows_input, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const { return relates(node, x, y); }
  void differentiate(const Backward& backward) const;
};

/// It adds up what several ranks give for the same columns.
struct Collect : Dealing {
  static constexpr Traits traits{"collect", Reach::place, Selective::follows_input, no_addend};

  [[nodiscard]] bool fits(const NodeView& node) const { return relates(node, y, x); }
  void differentiate(const Backward& backward) const {
    backward.emit({Deal{*this}, {{x, backward.gradient(y)}, {y, backward[x]}}});
  }
};

inline void Deal::differentiate(const Backward& backward) const {
  backward.emit({Collect{*this}, {{x, backward.gradient(y)}, {y, backward[x]}}});
}

}  // namespace zt::op
