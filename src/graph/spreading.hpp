#pragma once

// How the ranks that work on the same rows share out a unit's values, and what an op's spreading rule is given.

#include <cstdint>
#include <string>
#include <vector>

#include "graph/model.hpp"
#include "graph/options.hpp"

namespace zt {

/// What a rank holds of a value.
struct Spread {
  enum Kind : std::uint8_t {
    tokens,    ///< Its own tokens.
    columns,   ///< The tokens of its tensor group, and its share of the columns in that group.
    heads,     ///< All tokens, and its share of the columns among all the ranks.
    gathered,  ///< The tokens of a group, whole.
    partial,   ///< Likewise, but only one term of a sum over that group.
  };
  Kind kind = tokens;
  std::vector<std::int64_t> sections;  ///< Widths that are each shared out, as q, k and v are. None is one for all.
  std::int64_t head = 1;     ///< The least share. Where there are fewer heads than ranks, neighbours hold copies.
  Axes group{Axis::tensor};  ///< Of a value that is gathered or partial.
};

/// A size of the model, and what the numbers of ranks must be to it.
struct Divisibility {
  enum class Rule : std::uint8_t {
    multiple_of_tensor,
    multiple_of_all,
    multiple_or_divisor_of_all,
    multiple_of_expert
  };
  std::string what;  ///< "query heads"
  std::int64_t size = 0;
  Rule rule = Rule::multiple_of_all;

  bool operator==(const Divisibility&) const = default;
  [[nodiscard]] bool allows(RowRanks ranks) const;
};

/// A rule says how its node takes each input and gives each output. The pass adds the transfers that bring that about.
/// A weight stays whole on every rank unless the rule cuts it. All widths are those of the whole model.
class Spreading {
 public:
  class Pass;
  Spreading(Pass& pass, Node original) : node(std::move(original)), pass_(pass) {}

  [[nodiscard]] const CompileOptions& options() const;
  [[nodiscard]] RowRanks ranks() const { return options().ranks; }
  [[nodiscard]] std::int64_t columns(auto name) const { return whole_columns(node[name]); }
  /// A value as a rank has it.
  [[nodiscard]] ValueInfo own(ValueId value) const;
  [[nodiscard]] Spread of(In name) const;
  void require(Divisibility divisibility) const;

  void take(In name, const Spread& spread);
  void give(Out name, const Spread& spread) const;
  /// Gives each rank the window of a weight, if there is one, that goes with a value's columns.
  void cut(In weight, std::size_t dimension, const Spread& like) const;
  /// Then gives each expert rank its own experts of it.
  void cut_by_expert(In weight) const;
  /// The rule of an op that treats each token's runs of `width` columns apart. It takes its inputs as they are, if that
  /// keeps those runs whole, and returns that spread.
  Spread in_runs_of(std::int64_t width);
  /// The rule of an op that needs all columns.
  void by_token();

  [[nodiscard]] ValueId temporary(ValueInfo::Kind kind, std::int64_t width, int shares) const;
  /// Ends the node, and goes on with one that follows it.
  void then(Node next);

  Node node;

 private:
  [[nodiscard]] std::int64_t whole_columns(ValueId value) const;
  void apply_to_all(const Spread& spread);

  Pass& pass_;
};

/// What a model asks of the numbers of ranks.
std::vector<Divisibility> divisibilities_of(Model model);

/// Rewrites a model as one rank's part of it, with the transfers to and from the others. The ranks must suit it.
void spread_values(const CompileOptions& options, Model& model);

}  // namespace zt
