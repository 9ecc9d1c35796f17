#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

struct Zip {
  static constexpr In first{0}, second{1};
  static constexpr Out whole{0};
  static constexpr Traits traits{"zip", Reach::token, Selective::recomputes, no_addend};
  std::int64_t width = 0;

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(whole) / 2, first, second) && node.columns(whole) % (2 * width) == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(whole); }
};

/// Deals runs of `width` columns to two values in turn.
struct Unzip {
  static constexpr In whole{0};
  static constexpr Out first{0}, second{1};
  static constexpr Traits traits{"unzip", Reach::token, Selective::recomputes, no_addend};
  std::int64_t width = 0;

  [[nodiscard]] bool fits(const NodeView& node) const {
    return node.all_have(node.columns(whole) / 2, first, second) && node.columns(whole) % (2 * width) == 0;
  }
  static Aliases aliases(const NodeView& /*node*/) { return {}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(whole); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  void spread(Spreading& node) const { node.in_runs_of(2 * width); }
  void differentiate(const Backward& backward) const {
    backward.emit({Zip{width},
                   {{Zip::first, backward.gradient(first)},
                    {Zip::second, backward.gradient(second)},
                    {Zip::whole, backward[whole]}}});
  }
};

}  // namespace op

inline std::pair<Value, Value> unzip(Value x, std::int64_t width) {
  using op::Unzip;
  const Value second = x.builder->activation(x.columns / 2);
  return {x.builder->add({Unzip{width}, {{Unzip::whole, x.id}, {Unzip::second, second.id}}}, x.columns / 2), second};
}

}  // namespace zt
