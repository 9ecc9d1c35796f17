#pragma once

#include "graph/rules.hpp"

namespace zt {
namespace op {

struct Add {
  static constexpr In a{0}, b{1};
  static constexpr Out sum{0};
  static constexpr Traits traits{"add", Reach::token, Selective::recomputes, no_addend};

  static bool fits(const NodeView& node) { return node.all_have(node.columns(b), a, sum); }
  static Aliases aliases(const NodeView& /*node*/) { return {{a, sum, Alias::allowed}, {b, sum, Alias::allowed}}; }
  static Cost cost(const SizedNode& node) { return node.pass_over(a); }
  static Saved saved(const SizedNode& /*node*/) { return {}; }
  static void spread(Spreading& node) { node.in_runs_of(1); }
  static void differentiate(const Backward& backward) {
    for (const In term : {a, b}) backward.pass_on(backward.gradient(sum), term);
  }

  static Node of(ValueId first, ValueId second, ValueId into = {}) {
    return {Add{}, {{a, first}, {b, second}, {sum, into}}};
  }
};

}  // namespace op

inline Value operator+(Value a, Value b) { return a.builder->add(op::Add::of(a.id, b.id), a.columns); }

}  // namespace zt
