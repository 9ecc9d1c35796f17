#include <iterator>
#include <utility>

#include "data/chat/jinja.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Node::Kind;

constexpr std::int64_t step_limit = 20'000'000;
constexpr int call_limit = 8;                 ///< Each call may nest as deeply as a whole template, on the same stack.
constexpr std::int64_t steps_per_scope = 32;  ///< A round of a loop, or a call, takes as long as so many values.
constexpr std::int64_t weight_per_step = 8;
constexpr std::int64_t shared_weight_per_step = 1024;

class Renderer {
 public:
  explicit Renderer(Fields variables) { scopes_.push_back(std::move(variables)); }

  enum class Flow : std::uint8_t { onward, next_item, out_of_loop };

  Flow execute(const Node& node, Text& output) {
    const std::vector<Node>& children = node.children;
    spend(1);
    switch (node.kind) {
      case Kind::print:
        output.append(to_text(evaluate(children[0])));
        break;
      case Kind::branch:
        return execute(children[is_true(evaluate(children[0])) ? 1 : 2], output);
      case Kind::loop:
        run_loop(node, output);
        break;
      case Kind::assign:
        assign(children[0], evaluate(children[1]));
        break;
      case Kind::macro:
        macros_[node.name] = &node;
        break;
      case Kind::jump:
        return node.name == "break" ? Flow::out_of_loop : Flow::next_item;
      default:
        for (const Node& child : children) {
          if (const Flow flow = execute(child, output); flow != Flow::onward) return flow;
        }
    }
    return Flow::onward;
  }

 private:
  void spend(std::int64_t steps) {
    steps_ += steps;
    if (steps_ > step_limit) unsupported("more than 20 million steps to run");
  }

  /// A value that may have been made anew counts for more the larger it is, which bounds time and memory.
  Value evaluate(const Node& node) {
    Value value = compute(node);
    const bool is_shared = node.kind == Kind::variable || node.kind == Kind::item || node.kind == Kind::constant;
    spend(1 + (value.weight / (is_shared ? shared_weight_per_step : weight_per_step)));
    return value;
  }

  Value compute(const Node& node) {
    const auto child = [&](std::size_t index) { return evaluate(node.children[index]); };
    switch (node.kind) {
      case Kind::variable:
        return look_up(node.name);
      case Kind::list:
        return list(arguments_of(node, 0).listed);
      case Kind::dict:
        return make_dict(node);
      case Kind::item:
        return item_at(child(0), child(1));
      case Kind::slice:
        return slice(child(0), child(1), child(2), child(3));
      case Kind::operation:
        return operate(node);
      case Kind::negation:
        return boolean(!is_true(child(0)));
      case Kind::function:
        if (macros_.contains(node.name)) return call_macro(*macros_[node.name], arguments_of(node, 0));
        return call_function(node.name, arguments_of(node, 0));
      case Kind::method:
        return call_method(node.name, child(0), arguments_of(node, 1));
      case Kind::filter:
        return apply_filter(node.name, child(0), arguments_of(node, 1));
      case Kind::test:
        return boolean(passes_test(node.name, child(0), child(1)));
      case Kind::choice:
        return child(is_true(child(0)) ? 1 : 2);
      case Kind::block:
        return captured(node);
      default:
        return node.value;
    }
  }

  [[nodiscard]] Value look_up(const std::string& name) const {
    for (std::size_t level = scopes_.size(); level > 0; --level) {
      if (const auto found = scopes_[level - 1].find(name); found != scopes_[level - 1].end()) return found->second;
    }
    return {.kind = is_function(name) || macros_.contains(name) ? Value::Kind::function : Value::Kind::undefined};
  }

  Arguments arguments_of(const Node& call, std::size_t first) {
    Arguments arguments;
    for (const Node& argument : std::span(call.children).subspan(first)) {
      if (argument.kind == Kind::named) {
        arguments.named[argument.name] = evaluate(argument.children[0]);
      } else {
        arguments.listed.push_back(evaluate(argument));
      }
    }
    return arguments;
  }

  Value make_dict(const Node& node) {
    const std::vector<Value> parts = arguments_of(node, 0).listed;
    Fields fields;
    for (std::size_t i = 0; i < parts.size(); i += 2) fields[to_text(parts[i]).bytes] = parts[i + 1];
    return dict(std::move(fields));
  }

  Value operate(const Node& node) {
    Value left = evaluate(node.children[0]);
    if (node.name != "and" && node.name != "or") return apply_operator(node.name, left, evaluate(node.children[1]));
    if (is_true(left) == (node.name == "or")) return left;
    return evaluate(node.children[1]);
  }

  Value captured(const Node& block) {
    Text text;
    execute(block, text);
    return text_value(std::move(text));
  }

  /// A macro sees its parameters and the template's own variables, but not its caller's.
  Value call_macro(const Node& macro, const Arguments& arguments) {
    if (++calls_ > call_limit) unsupported("macros that call each other more than 8 deep");
    spend(steps_per_scope + std::ssize(macro.children));
    std::vector<Fields> callers(std::make_move_iterator(scopes_.begin() + 1), std::make_move_iterator(scopes_.end()));
    scopes_.resize(1);
    scopes_.emplace_back();
    for (std::size_t i = 0; i + 1 < macro.children.size(); ++i) {
      const Node& parameter = macro.children[i];
      Value value = arguments.named.contains(parameter.name) ? arguments.named.at(parameter.name) : arguments.at(i);
      if (value.kind == Value::Kind::undefined && parameter.kind == Kind::named)
        value = evaluate(parameter.children[0]);
      scopes_.back()[parameter.name] = std::move(value);
    }
    Value result = evaluate(macro.children.back());
    scopes_.pop_back();
    for (Fields& scope : callers) scopes_.push_back(std::move(scope));
    --calls_;
    return result;
  }

  void assign(const Node& target, Value value) {
    if (target.kind == Kind::variable) {
      scopes_.back()[target.name] = std::move(value);
      return;
    }
    const Value owner = evaluate(target.children[0]);
    if (target.kind != Kind::item || owner.kind != Value::Kind::space || value.kind == Value::Kind::space) {
      unsupported("an assignment inside something that is not a namespace");
    }
    (*owner.fields)[to_text(evaluate(target.children[1])).bytes] = std::move(value);
  }

  /// Each round of a loop has variables of its own.
  void enter_round(const Node& variables, const Value& item) {
    spend(steps_per_scope + std::ssize(variables.children));
    scopes_.emplace_back();
    for (std::int64_t i = 0; i < std::ssize(variables.children); ++i) {
      assign(variables.children[i], variables.children.size() == 1 ? item : item_at(item, integer(i)));
    }
  }

  static Value loop_state(const std::vector<Value>& items, std::int64_t index) {
    const std::int64_t count = std::ssize(items);
    Fields state;
    state["index0"] = integer(index);
    state["index"] = integer(index + 1);
    state["revindex0"] = integer(count - index - 1);
    state["revindex"] = integer(count - index);
    state["length"] = integer(count);
    state["first"] = boolean(index == 0);
    state["last"] = boolean(index == count - 1);
    if (index > 0) state["previtem"] = items[index - 1];
    if (index < count - 1) state["nextitem"] = items[index + 1];
    return dict(std::move(state));
  }

  void run_loop(const Node& node, Text& output) {
    std::vector<Value> items;
    for (const Value& item : items_of(evaluate(node.children[1]))) {
      enter_round(node.children[0], item);
      if (is_true(evaluate(node.children[2]))) items.push_back(item);
      scopes_.pop_back();
    }
    if (items.empty()) execute(node.children[4], output);
    Flow flow = Flow::onward;
    for (std::int64_t index = 0; index < std::ssize(items) && flow != Flow::out_of_loop; ++index) {
      enter_round(node.children[0], items[index]);
      scopes_.back()["loop"] = loop_state(items, index);
      flow = execute(node.children[3], output);
      scopes_.pop_back();
    }
  }

  std::vector<Fields> scopes_;
  std::map<std::string, const Node*> macros_;
  int calls_ = 0;
  std::int64_t steps_ = 0;
};

}  // namespace

Text render(const Template& parsed, Fields variables) {
  Text output;
  Renderer(std::move(variables)).execute(parsed.body, output);
  return output;
}

}  // namespace zt::data::jinja
