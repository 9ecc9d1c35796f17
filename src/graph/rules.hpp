#pragma once

// The rules that every op must have, and what they are given. No rule has a default.

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/builder.hpp"
#include "graph/options.hpp"
#include "graph/spreading.hpp"

namespace zt {

/// What a token's result depends on.
enum class Reach : std::uint8_t {
  token,     ///< Its own operands and its number alone, so the head may run the op on a chunk of tokens.
  place,     ///< Also how the ranks' tokens lie in the batch.
  batch,     ///< All tokens, which it takes chunk by chunk. The nodes after it begin once it has had the last.
  sequence,  ///< Also other tokens, so a rank needs all of them.
  ranks,     ///< What other ranks hold: the op is a transfer, and its operands are dense.
};

/// What selective recomputation does with the results.
enum class Selective : std::uint8_t {
  recomputes,
  keeps,
  follows_input,  ///< They lie where the input did, so they are kept in its place.
  never_kept,     ///< They are many times the size of the input, so every phase that reads them makes its own.
};

struct Traits {
  /// `addend` is an input that the kernel adds to its first output, so that a sum can be folded into it.
  constexpr Traits(std::string_view its_name, Reach its_reach, Selective its_selective, std::optional<In> its_addend)
      : name(its_name), reach(its_reach), selective(its_selective), addend(its_addend) {}

  std::string_view name;
  Reach reach;
  Selective selective;
  std::optional<In> addend;
};
inline constexpr std::optional<In> no_addend;

Traits traits_of(const Node& node);

/// Says that an output may share an input's memory.
struct Alias {
  enum Kind : std::uint8_t {
    view,       ///< They are the same numbers, so the node does nothing; where they lie apart, copies are added.
    required,   ///< The kernel only works in place.
    preferred,  ///< In place it has nothing to do.
    allowed,    ///< The kernel may write over the input.
  };
  In input;
  Out output;
  Kind kind;
  std::int64_t column = 0;  ///< Where the output starts, counted from the input's first column.
};
using Aliases = std::vector<Alias>;

/// A node, with the shapes of its operands.
struct NodeView {
  const Node& node;
  const Values& values;

  [[nodiscard]] bool has(auto name) const { return static_cast<bool>(node[name]); }
  [[nodiscard]] std::int64_t columns(auto name) const { return has(name) ? values[node[name]].columns : 0; }
  [[nodiscard]] int shares(auto name) const { return values[node[name]].shares; }
  /// Of a parameter.
  [[nodiscard]] std::int64_t rows(auto name) const { return has(name) ? values[node[name]].rows : 0; }
  /// Whether each of these operands that is given has that width.
  [[nodiscard]] bool all_have(std::int64_t width, auto... names) const {
    return width > 0 && ((!has(names) || columns(names) == width) && ...);
  }

  /// The op's shape rule.
  [[nodiscard]] bool fits() const;
  /// The op's aliases that this node's operands allow, the most useful first.
  [[nodiscard]] Aliases aliases() const;
  /// "rotary (64) -> (64)"
  [[nodiscard]] std::string describe() const;
};

struct Cost {
  double flops = 0;
  std::int64_t library_bytes = 0;  ///< What LibTorch allocates for the call.
  Arithmetic arithmetic = Arithmetic::slight;
  std::optional<std::int64_t> bytes;  ///< What it reads and writes, unless that is each operand once.
};

/// What autograd holds from a node's forward to its backward.
struct Saved {
  std::vector<In> inputs;
  std::int64_t other_bytes = 0;
  bool widens_weights = false;  ///< It also makes a passing fp32 copy of them.
};

/// A node at the sizes of a job.
struct SizedNode : NodeView {
  const CompileOptions& options;
  Phase phase = Phase::forward;

  [[nodiscard]] std::int64_t elements(auto name) const {
    return values[node[name]].rows_for(options.own_tokens()) * columns(name);
  }
  /// One operation for each element.
  [[nodiscard]] Cost pass_over(auto name) const { return {static_cast<double>(elements(name))}; }
  /// A pass that finds its rows in a table, and leaves the rest of that alone.
  [[nodiscard]] Cost lookup_for(auto name) const {
    return {.flops = pass_over(name).flops, .bytes = 2 * elements(name) * size_of(options.dtype)};
  }
  [[nodiscard]] bool is_16_bit() const { return size_of(options.dtype) == 2; }
};

/// What a gradient rule works with. Operands are those of the forward node.
class Backward {
 public:
  class Pass;
  Backward(Pass& pass, const Node& forward) : node(forward), pass_(pass) {}

  ValueId operator[](auto name) const { return node[name]; }
  [[nodiscard]] ValueId gradient(Out name) const;
  /// The same, or no value if nothing that reads the output has a gradient to give.
  [[nodiscard]] ValueId gradient_if_any(Out name) const;
  /// The input, or no value if nothing needs its gradient.
  [[nodiscard]] ValueId if_needed(In name) const;
  [[nodiscard]] const ValueInfo& shape(ValueId value) const;
  /// A new value, for one backward node to pass to another.
  [[nodiscard]] ValueId temporary(const ValueInfo& shape) const;
  /// Appends a node. An output that is bound to a forward value becomes a term of that value's gradient.
  void emit(Node backward) const;
  /// Makes a value that exists a term of an input's gradient.
  void pass_on(ValueId term, In name) const;
  /// For a backward node that does the forward's work too.
  void drop_forward() const;

  const Node& node;

 private:
  Pass& pass_;
};

/// An op that the compiler can place, count and verify.
template <class Kind>
concept Compilable = requires(const Kind& op, const NodeView& shapes, const SizedNode& sized) {
  { Kind::traits } -> std::convertible_to<Traits>;
  { op.fits(shapes) } -> std::same_as<bool>;
  { op.aliases(shapes) } -> std::same_as<Aliases>;
  { op.cost(sized) } -> std::same_as<Cost>;
};

template <class Kind>
concept Differentiable =
    Compilable<Kind> && requires(const Kind& op, const Backward& backward) { op.differentiate(backward); };

/// An op that a model can use.
template <class Kind>
concept ForModels = Differentiable<Kind> && requires(const Kind& op, const SizedNode& sized, Spreading& spreading) {
  { op.saved(sized) } -> std::same_as<Saved>;
  op.spread(spreading);
};

/// What a node of Reach::ranks does, but for where its operands lie.
std::optional<Redistribution> redistribution_of(const Node& node);

}  // namespace zt
