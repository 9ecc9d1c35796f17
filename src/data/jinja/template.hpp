#pragma once

// As much of Jinja as chat templates use, set up as Transformers sets it up.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/value.hpp"

namespace zt::data::jinja {

/// An expression or a statement. The comments list its children.
struct Node {
  enum class Kind : std::uint8_t {
    constant,
    variable,
    list,
    tuple,
    dict,       ///< key, value, key, value, ...
    item,       ///< subject, key
    attribute,  ///< subject, key
    slice,      ///< subject, start, stop, step
    operation,  ///< left, right
    negation,
    named,  ///< The value of an argument `name=...`.
    function,
    method,  ///< subject, arguments...
    filter,  ///< subject, arguments...
    test,    ///< subject, argument
    choice,  ///< condition, then, otherwise
    block,
    generation,  ///< block
    print,
    branch,  ///< condition, block, otherwise
    loop,    ///< target, items, condition, block, block for no items
    assign,  ///< target (a variable, a tuple of targets or an attribute), value or block
    macro,   ///< parameters (variables, or named with a default)..., block
    jump,    ///< break or continue
  };

  Kind kind = Kind::constant;
  std::string name;
  std::vector<Node> children;
  Value value;
  int depth = 0;
};

struct Template {
  Node body;
};

/// Both throw InputError. A filter or function that is not known is an error only once it is reached.
Template parse_template(std::string_view source);
Text render(const Template& parsed, const Fields& variables);

}  // namespace zt::data::jinja
