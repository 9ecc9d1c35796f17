#include <map>
#include <span>
#include <utility>

#include "data/jinja/library.hpp"
#include "data/jinja/template.hpp"

namespace zt::data::jinja {
namespace {

using Kind = Node::Kind;

constexpr std::int64_t step_limit = 20'000'000;
constexpr int frame_limit = 1000;             ///< Of statements and expressions within each other, through all calls.
constexpr std::int64_t steps_per_scope = 32;  ///< A round of a loop, or a call, takes as long as so many values.
constexpr std::int64_t weight_per_step = 8;
constexpr std::int64_t shared_weight_per_step = 1024;
constexpr std::int64_t fields_per_step = 4;

struct Scope {
  std::shared_ptr<const Scope> outer;
  std::map<std::string_view, Value> variables;
};

class Renderer {
 public:
  explicit Renderer(const Fields& variables) {
    for (const Field& field : variables) scope_->variables[field.name()] = field.value;
  }

  enum class Flow : std::uint8_t { onward, next_item, out_of_loop };

  Flow execute(const Node& node, Text& output) {
    enter();
    const Flow flow = perform(node, output);
    --frames_;
    return flow;
  }

 private:
  /// A macro sees the variables around its definition, and not its caller's.
  struct Macro {
    const Node* node;
    std::shared_ptr<Scope> scope;
  };

  void spend(std::int64_t steps) {
    steps_ += steps;
    if (steps_ > step_limit) unsupported("more than 20 million steps to run");
  }

  void enter() {
    spend(1);
    if (++frames_ > frame_limit) unsupported("macros that call each other so deeply");
  }

  template <class Body>
  void in_new_scope(std::shared_ptr<Scope> outer, const Body& body) {
    spend(steps_per_scope);
    const std::shared_ptr<Scope> before = std::exchange(scope_, std::make_shared<Scope>(Scope{std::move(outer)}));
    body();
    scope_ = before;
  }

  Flow perform(const Node& node, Text& output) {
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::print: {
        const Value value = evaluate(children[0]);
        output.append(value.text ? *value.text : to_text(value));
        break;
      }
      case Kind::generation: {
        Text text = *evaluate(children[0]).text;
        text.generated = {{0, text.bytes.size()}};
        output.append(text);
        break;
      }
      case Kind::branch:
        return execute(children[is_true(evaluate(children[0])) ? 1 : 2], output);
      case Kind::loop:
        return run_loop(node, output);
      case Kind::assign:
        assign(children[0], evaluate(children[1]));
        break;
      case Kind::macro:
        spend(steps_per_scope);
        scope_->variables[node.name] = {.kind = Value::Kind::function, .number = std::ssize(macros_)};
        macros_.push_back({&node, scope_});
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

  /// A value that may have been made anew counts for more the larger it is, which bounds time and memory.
  Value evaluate(const Node& node) {
    enter();
    Value value = compute(node);
    const bool is_shared = node.kind == Kind::variable || node.kind == Kind::item || node.kind == Kind::attribute ||
                           node.kind == Kind::constant;
    spend(value.weight / (is_shared ? shared_weight_per_step : weight_per_step));
    if (value.fields) spend(std::ssize(*value.fields) / fields_per_step);
    --frames_;
    return value;
  }

  Value compute(const Node& node) {
    const auto child = [&](std::size_t index) { return evaluate(node.children[index]); };
    switch (node.kind) {
      case Kind::variable:
        return look_up(node.name);
      case Kind::list:
      case Kind::tuple:
        return list(arguments_of(node, 0).listed,
                    node.kind == Kind::list ? Value::Flavour::plain : Value::Flavour::tuple);
      case Kind::dict:
        return make_dict(node);
      case Kind::item:
        return item_at(child(0), child(1));
      case Kind::attribute:
        return attribute_at(child(0), node.children[1].value);
      case Kind::slice:
        return slice(child(0), child(1), child(2), child(3));
      case Kind::operation:
        return operate(node);
      case Kind::negation:
        return boolean(!is_true(child(0)));
      case Kind::function:
        return call(node.name, arguments_of(node, 0));
      case Kind::method:
        return call_method(node.name, child(0), arguments_of(node, 1));
      case Kind::filter:
        return apply_filter(node.name, child(0), arguments_of(node, 1));
      case Kind::test:
        return boolean(passes_test(node.name, child(0), child(1)));
      case Kind::choice:
        return child(is_true(child(0)) ? 1 : 2);
      case Kind::block: {
        Text text;
        in_new_scope(scope_, [&] { execute(node, text); });
        return text_value(std::move(text));
      }
      default:
        return node.value;
    }
  }

  [[nodiscard]] Value look_up(std::string_view name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    return {.kind = is_function(name) ? Value::Kind::function : Value::Kind::undefined, .number = -1};
  }

  Arguments arguments_of(const Node& call, std::size_t first) {
    Arguments arguments;
    for (const Node& argument : std::span(call.children).subspan(first)) {
      if (argument.kind == Kind::named) {
        spend(std::ssize(arguments.named) / fields_per_step);
        put(arguments.named, argument.name, evaluate(argument.children[0]));
      } else {
        arguments.listed.push_back(evaluate(argument));
      }
    }
    return arguments;
  }

  Value make_dict(const Node& node) {
    const std::vector<Value> parts = arguments_of(node, 0).listed;
    Fields fields;
    for (std::size_t i = 0; i < parts.size(); i += 2) fields.push_back({parts[i], parts[i + 1]});
    return dict(std::move(fields));
  }

  Value operate(const Node& node) {
    Value left = evaluate(node.children[0]);
    if (node.name != "and" && node.name != "or") return apply_operator(node.name, left, evaluate(node.children[1]));
    if (is_true(left) == (node.name == "or")) return left;
    return evaluate(node.children[1]);
  }

  Value call(std::string_view name, const Arguments& arguments) {
    const Value callee = look_up(name);
    if (!callee.is(Value::Kind::function) || callee.number < 0) return call_function(name, arguments);
    const Macro macro = macros_[callee.number];
    const std::vector<Node>& children = macro.node->children;
    Text text;
    in_new_scope(macro.scope, [&] {
      spend(std::ssize(children) * (1 + (std::ssize(arguments.named) / fields_per_step)));
      for (std::size_t i = 0; i + 1 < children.size(); ++i) {
        Value value = arguments.at(i, children[i].name);
        const bool takes_default = i >= arguments.listed.size() && children[i].kind == Kind::named;
        if (takes_default && value.is(Value::Kind::undefined)) value = evaluate(children[i].children[0]);
        scope_->variables[children[i].name] = std::move(value);
      }
      execute(children.back(), text);
    });
    return text_value(std::move(text));
  }

  void assign(const Node& target, Value value) {
    if (target.kind == Kind::variable) {
      scope_->variables[target.name] = std::move(value);
    } else if (target.kind == Kind::tuple) {
      const std::vector<Value> items = items_of(value);
      spend(std::ssize(items));
      if (items.size() != target.children.size()) fail_on("a list of another length than the names that it goes to");
      for (std::size_t i = 0; i < items.size(); ++i) assign(target.children[i], items[i]);
    } else {
      const Value owner = target.kind == Kind::attribute ? evaluate(target.children[0]) : Value{};
      if (!owner.is(Value::Kind::space)) fail_on("an assignment inside something that is not a namespace");
      if (value.is(Value::Kind::space)) unsupported("a namespace in a namespace");
      put(*owner.fields, target.children[1].value.text->bytes, std::move(value));
    }
  }

  /// Each round of a loop has variables of its own.
  Flow run_loop(const Node& node, Text& output) {
    const Node& target = node.children[0];
    std::vector<Value> kept = items_of(evaluate(node.children[1]));
    spend(std::ssize(kept));
    std::erase_if(kept, [&](const Value& item) {
      if (node.children[2].kind == Kind::constant) return !is_true(node.children[2].value);
      bool wanted = false;
      in_new_scope(scope_, [&] {
        assign(target, item);
        wanted = is_true(evaluate(node.children[2]));
      });
      return !wanted;
    });
    if (kept.empty()) return execute(node.children[4], output);
    Value loop = list(std::move(kept));
    loop.kind = Value::Kind::loop;
    loop.weight = 0;
    for (Flow flow = Flow::onward; loop.number < std::ssize(*loop.items) && flow != Flow::out_of_loop; ++loop.number) {
      in_new_scope(scope_, [&] {
        assign(target, (*loop.items)[loop.number]);
        scope_->variables["loop"] = loop;
        flow = execute(node.children[3], output);
      });
    }
    return Flow::onward;
  }

  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  std::vector<Macro> macros_;
  int frames_ = 0;
  std::int64_t steps_ = 0;
};

}  // namespace

Text render(const Template& parsed, const Fields& variables) {
  Text output;
  Renderer(variables).execute(parsed.body, output);
  return output;
}

}  // namespace zt::data::jinja
