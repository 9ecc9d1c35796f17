#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <optional>
#include <utility>

#include "data/jinja/template.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt::data::jinja {
namespace {

constexpr std::size_t longest_template_bytes = 1 << 20;
constexpr std::string_view blanks = " \t\n\v\f";
constexpr std::string_view word_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

using Kind = Node::Kind;

bool is_one_of(char letter, std::string_view letters) { return letters.find(letter) != std::string_view::npos; }

Node constant(Value value) { return {.value = std::move(value)}; }

void adopt(Node& parent, Node child) {
  // A chain such as a + b + c nests to the left, so this limit is wider than that on brackets.
  parent.depth = std::max(parent.depth, child.depth + 1);
  if (parent.depth > 4 * nesting_limit) unsupported("so long an expression");
  parent.children.push_back(std::move(child));
}

template <class... Children>
Node make_node(Kind kind, std::string_view name, Children... children) {
  Node node{.kind = kind, .name = std::string(name)};
  (adopt(node, std::move(children)), ...);
  return node;
}

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source) {}

  /// Reads up to a tag that starts with one of `ends`, and stops before that word.
  Node block(std::initializer_list<std::string_view> ends) {
    descend();
    Node body = make_node(Kind::block, "");
    for (;;) {
      const char tag = text_up_to_tag(body);
      if (tag == '\0' && ends.size() > 0) fail(*(ends.end() - 1));
      if (tag == '\0' || (tag == '%' && std::ranges::find(ends, peek_word()) != ends.end())) break;
      if (tag == '#') {
        at_ = source_.find("#}", at_);
        if (at_ == std::string_view::npos) unsupported("a comment that does not end");
        if (source_[at_ - 1] == '-' || source_[at_ - 1] == '+') --at_;
        close_tag("#}");
      } else if (tag == '{') {
        adopt(body, make_node(Kind::print, "", tuple_of(&Parser::expression)));
        close_tag("}}");
      } else {
        adopt(body, statement());
      }
    }
    --depth_;
    return body;
  }

 private:
  [[nodiscard]] std::string_view rest() const { return source_.substr(at_); }
  void skip_blanks() { at_ = std::min(source_.find_first_not_of(blanks, at_), source_.size()); }

  [[noreturn]] void fail(std::string_view expected) const {
    unsupported(fmt::format("{} on its line {}, in place of {}", excerpt(rest().substr(0, 20)),
                            1 + std::ranges::count(source_.substr(0, at_), '\n'), expected));
  }

  void descend() {
    if (++depth_ > nesting_limit) unsupported("more than 64 levels of nesting");
  }

  /// Adds the text before the next tag, and returns that tag's second character, or 0 at the end.
  char text_up_to_tag(Node& body) {
    std::size_t open = source_.find('{', at_);
    while (open < source_.size() - 1 && !is_one_of(source_[open + 1], "{%#")) open = source_.find('{', open + 1);
    return text_up_to(open < source_.size() - 1 ? open : source_.size(), body);
  }

  char text_up_to(std::size_t open, Node& body) {
    const char tag = open < source_.size() ? source_[open + 1] : '\0';
    const char sign = open + 2 < source_.size() ? source_[open + 2] : '\0';
    const std::string_view before = source_.substr(0, open);
    const std::size_t indent = before.find_last_not_of(" \t") + 1;
    std::size_t end = open;
    if (sign == '-') {
      end = before.find_last_not_of(blanks) + 1;
    } else if ((tag == '%' || tag == '#') && sign != '+' && (indent == 0 || before[indent - 1] == '\n')) {
      end = indent;
    }
    if (end > at_)
      adopt(body, make_node(Kind::print, "", constant(text_value(std::string(source_.substr(at_, end - at_))))));
    at_ = std::min(open + (sign == '-' || sign == '+' ? 3 : 2), source_.size());
    return tag;
  }

  void close_tag(std::string_view closer) {
    skip_blanks();
    const char sign = rest().starts_with('-') || rest().starts_with('+') ? source_[at_++] : '\0';
    if (!rest().starts_with(closer)) fail(closer);
    at_ += closer.size();
    if (sign == '-') skip_blanks();
    if (sign == '\0' && closer != "}}" && rest().starts_with('\n')) ++at_;
  }

  std::string_view peek_word() {
    skip_blanks();
    return rest().substr(0, rest().find_first_not_of(word_letters));
  }

  std::string_view word() {
    const std::string_view found = peek_word();
    if (found.empty()) fail("a name");
    at_ += found.size();
    return found;
  }

  /// Takes a word or a symbol if it comes next, and is not the start of the tag's end.
  bool accept(std::string_view token) {
    const std::string_view next_word = peek_word();
    if (!(next_word.empty() ? rest().starts_with(token) : next_word == token)) return false;
    for (const std::string_view closer : {"%}", "-%}", "+%}", "-}}"}) {
      if (rest().starts_with(closer)) return false;
    }
    at_ += token.size();
    return true;
  }

  void require(std::string_view token) {
    if (!accept(token)) fail(token);
  }

  /// The rest of this tag, and the block after it.
  Node body_until(std::initializer_list<std::string_view> ends) {
    close_tag("%}");
    return block(ends);
  }

  Node ended(Node node, std::string_view end) {
    require(end);
    close_tag("%}");
    return node;
  }

  Node statement() {
    if (accept("if")) return ended(branch(), "endif");
    if (accept("for")) return ended(loop(), "endfor");
    if (accept("macro")) return ended(macro(), "endmacro");
    if (accept("generation")) {
      return ended(make_node(Kind::generation, "", body_until({"endgeneration"})), "endgeneration");
    }
    if (accept("filter")) return make_node(Kind::print, "", filtered_body(filter_of({}), "endfilter"));
    if (accept("raw")) return raw();
    if (accept("set")) {
      Node names = tuple_of(&Parser::target);
      if (!accept("=")) return make_node(Kind::assign, "", std::move(names), filtered_body({}, "endset"));
      Node assignment = make_node(Kind::assign, "", std::move(names), tuple_of(&Parser::expression));
      close_tag("%}");
      return assignment;
    }
    if (peek_word() != "break" && peek_word() != "continue") fail("if, for, set, macro, filter or raw");
    Node jump = make_node(Kind::jump, word());
    close_tag("%}");
    return jump;
  }

  /// The block up to `end`, as the innermost subject of `filters` and of any that follow in this tag.
  Node filtered_body(Node filters, std::string_view end) {
    while (accept("|")) filters = filter_of(std::move(filters));
    const int depth = filters.depth;
    Node* subject = &filters;
    while (subject->kind == Kind::filter) subject = subject->children.data();
    *subject = body_until({end});
    filters.depth = depth + subject->depth;
    return ended(std::move(filters), end);
  }

  Node raw() {
    close_tag("%}");
    const std::size_t begin = at_;
    const std::string_view all = source_;
    for (std::size_t open = all.find("{%", at_); open != std::string_view::npos; open = all.find("{%", open + 2)) {
      at_ = std::min(all.find_first_not_of("-+", open + 2), all.size());
      if (peek_word() != "endraw") continue;
      Node body = make_node(Kind::block, "");
      at_ = begin;
      text_up_to(open, body);
      return ended(std::move(body), "endraw");
    }
    fail("endraw");
  }

  Node target() {
    if (!accept("(")) return postfix(make_node(Kind::variable, word()));
    descend();
    Node names = tuple_of(&Parser::target);
    require(")");
    --depth_;
    return names;
  }

  /// One element, or several with commas between them.
  Node tuple_of(Node (Parser::*element)()) {
    Node node = (this->*element)();
    if (!accept(",")) return node;
    node = make_node(Kind::tuple, "", std::move(node), (this->*element)());
    while (accept(",")) adopt(node, (this->*element)());
    return node;
  }

  Node branch() {
    descend();
    Node node = make_node(Kind::branch, "", expression());
    adopt(node, body_until({"elif", "else", "endif"}));
    if (accept("elif")) {
      adopt(node, branch());
    } else {
      adopt(node, accept("else") ? body_until({"endif"}) : make_node(Kind::block, ""));
    }
    --depth_;
    return node;
  }

  Node loop() {
    Node variables = tuple_of(&Parser::target);
    require("in");
    Node node = make_node(Kind::loop, "", std::move(variables), tuple_of(&Parser::disjunction));
    adopt(node, accept("if") ? expression() : constant(boolean(true)));
    adopt(node, body_until({"else", "endfor"}));
    adopt(node, accept("else") ? body_until({"endfor"}) : make_node(Kind::block, ""));
    return node;
  }

  Node macro() {
    Node node = make_node(Kind::macro, word());
    require("(");
    add_arguments(node);
    adopt(node, body_until({"endmacro"}));
    return node;
  }

  Node expression() {
    descend();
    Node node = disjunction();
    if (accept("if")) {
      Node condition = disjunction();
      node = make_node(Kind::choice, "", std::move(condition), std::move(node), accept("else") ? expression() : Node{});
    }
    --depth_;
    return node;
  }

  Node chain(std::initializer_list<std::string_view> operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    for (;;) {
      const auto* found = std::ranges::find_if(operators, [&](std::string_view name) { return accept(name); });
      if (found == operators.end()) return node;
      node = make_node(Kind::operation, *found, std::move(node), (this->*operand)());
    }
  }

  Node disjunction() { return chain({"or"}, &Parser::conjunction); }
  Node conjunction() { return chain({"and"}, &Parser::negation); }
  Node sum() { return chain({"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain({"~"}, &Parser::product); }
  Node product() { return chain({"*", "//", "/", "%"}, &Parser::power); }
  Node power() { return chain({"**"}, &Parser::filtered); }

  Node negation() {
    int count = 0;
    while (accept("not")) ++count;
    Node node = comparison();
    for (; count > 0; --count) node = make_node(Kind::negation, "", std::move(node));
    return node;
  }

  /// As in Python, a < b < c is a < b and b < c.
  Node comparison() {
    constexpr std::array<std::string_view, 8> names{"==", "!=", "<=", ">=", "<", ">", "in", "not"};
    Node left = sum();
    for (std::optional<Node> earlier;;) {
      const auto* name = std::ranges::find_if(names, [&](std::string_view sign) { return accept(sign); });
      if (name == names.end()) return earlier ? *std::move(earlier) : std::move(left);
      if (*name == "not") require("in");
      Node right = sum();
      skip_blanks();
      const bool goes_on = !rest().empty() && is_one_of(rest().front(), "<>=!");
      // The middle operand is copied, so chains within chains could fill the memory.
      if (goes_on && right.depth > 4) unsupported("so long a chain of comparisons");
      Node first = std::exchange(left, goes_on ? right : Node{});
      Node link = make_node(Kind::operation, *name == "not" ? "in" : *name, std::move(first), std::move(right));
      if (*name == "not") link = make_node(Kind::negation, "", std::move(link));
      earlier = earlier ? make_node(Kind::operation, "and", *std::move(earlier), std::move(link)) : std::move(link);
    }
  }

  Node filter_of(Node subject) {
    Node node = make_node(Kind::filter, word(), std::move(subject));
    if (accept("(")) add_arguments(node);
    return node;
  }

  Node filtered() {
    const bool negative = accept("-");
    Node node = postfix(primary());
    if (negative) node = make_node(Kind::operation, "-", constant(integer(0)), std::move(node));
    for (;;) {
      if (accept("|")) {
        node = filter_of(std::move(node));
      } else if (accept("is")) {
        node = test(std::move(node));
      } else {
        return node;
      }
    }
  }

  Node test(Node subject) {
    const bool negated = accept("not");
    Node node = make_node(Kind::test, word(), std::move(subject));
    const std::string_view next = peek_word();
    const bool takes_argument = next.empty() ? !rest().empty() && is_one_of(rest().front(), "([{'\"")
                                             : next != "and" && next != "or" && next != "else" && next != "if";
    adopt(node, takes_argument ? postfix(primary()) : Node{});
    return negated ? make_node(Kind::negation, "", std::move(node)) : node;
  }

  /// Whether another element comes before `closer`, which it takes if not.
  bool more_before(std::string_view closer, bool first) {
    if (accept(closer)) return false;
    if (first) return true;
    require(",");
    return !accept(closer);
  }

  void add_arguments(Node& call) {
    for (bool first = true; more_before(")", first); first = false) {
      Node argument = expression();
      const bool named = argument.kind == Kind::variable && accept("=");
      adopt(call, named ? make_node(Kind::named, argument.name, expression()) : std::move(argument));
    }
  }

  Node slice_bound() {
    skip_blanks();
    return rest().starts_with(':') || rest().starts_with(']') ? Node{} : expression();
  }

  Node postfix(Node node) {
    for (;;) {
      if (accept(".")) {
        const std::string_view name = word();
        if (std::int32_t index = 0; std::from_chars(name.data(), name.data() + name.size(), index).ec == std::errc()) {
          node = make_node(Kind::item, "", std::move(node), constant(integer(index)));
          continue;
        }
        const bool called = accept("(");
        node = called ? make_node(Kind::method, name, std::move(node))
                      : make_node(Kind::attribute, "", std::move(node), constant(text_value(std::string(name))));
        if (called) add_arguments(node);
      } else if (accept("[")) {
        node = make_node(Kind::item, "", std::move(node), slice_bound());
        if (accept(":")) {
          node.kind = Kind::slice;
          adopt(node, slice_bound());
          adopt(node, accept(":") ? slice_bound() : Node{});
        }
        require("]");
      } else {
        return node;
      }
    }
  }

  void append_escape(std::string& text) {
    constexpr std::string_view letters = "ntrabfv\\'\"";
    constexpr std::string_view meanings = "\n\t\r\a\b\f\v\\'\"";
    const char letter = at_ < source_.size() ? source_[at_++] : '\n';
    if (const std::size_t known = letters.find(letter); known != std::string_view::npos) {
      text += meanings[known];
    } else if (const std::size_t size = std::string_view("xuU").find(letter); size != std::string_view::npos) {
      const std::string digits(rest().substr(0, std::size_t{2} << size));
      std::uint32_t code = 0;
      const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
      if (*parsed.ptr != '\0' || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) fail("a character's code");
      append_utf8(code, text);
      at_ += digits.size();
    } else if (letter != '\n') {
      text += {'\\', letter};
    }
  }

  Node strings() {
    std::string text;
    for (; rest().starts_with('\'') || rest().starts_with('"'); skip_blanks()) {
      for (const char quote = source_[at_++];;) {
        if (at_ == source_.size()) fail("a closing quote");
        const char letter = source_[at_++];
        if (letter == quote) break;
        if (letter == '\\') {
          append_escape(text);
        } else {
          text += letter;
        }
      }
    }
    return constant(text_value(std::move(text)));
  }

  Node collection(Kind kind, std::string_view closer) {
    Node node = make_node(kind, "");
    for (bool first = true; more_before(closer, first); first = false) {
      adopt(node, expression());
      if (kind != Kind::dict) continue;
      require(":");
      adopt(node, expression());
    }
    return node;
  }

  Node number() {
    const char* const begin = rest().data();
    const char* const end = begin + rest().size();
    std::int64_t whole = 0;
    double fraction = 0;
    const auto as_whole = std::from_chars(begin, end, whole);
    const auto as_fraction = std::from_chars(begin, end, fraction);
    if (as_whole.ec != std::errc() || as_fraction.ec != std::errc()) unsupported("so large a number");
    const bool is_whole = as_fraction.ptr <= as_whole.ptr + 1;
    at_ += (is_whole ? as_whole.ptr : as_fraction.ptr) - begin;
    return constant(is_whole ? integer(whole) : real(fraction));
  }

  Node primary() {
    if (accept("[")) return collection(Kind::list, "]");
    if (accept("{")) return collection(Kind::dict, "}");
    if (accept("(")) {
      Node tuple = collection(Kind::tuple, ")");
      const bool ends_in_comma = source_[source_.find_last_not_of(blanks, at_ - 2)] == ',';
      return tuple.children.size() == 1 && !ends_in_comma ? std::move(tuple.children.front()) : std::move(tuple);
    }
    if (rest().starts_with('\'') || rest().starts_with('"')) return strings();
    if (!rest().empty() && is_one_of(rest().front(), "0123456789")) return number();
    const std::string_view name = word();
    if (name == "true" || name == "True") return constant(boolean(true));
    if (name == "false" || name == "False") return constant(boolean(false));
    if (name == "none" || name == "None") return constant(none());
    Node node = make_node(accept("(") ? Kind::function : Kind::variable, name);
    if (node.kind == Kind::function) add_arguments(node);
    return node;
  }

  std::string_view source_;
  std::size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

Template parse_template(std::string_view source) {
  if (source.size() > longest_template_bytes) unsupported("more than 1 MiB of text");
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return {Parser(text).block({})};
}

}  // namespace zt::data::jinja
