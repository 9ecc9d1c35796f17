#pragma once

// A unit is a list of nodes, and each value is written by one node.

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "graph/profile.hpp"
#include "support/dtype.hpp"
#include "support/numbers.hpp"

namespace zt {

using ValueId = Id<struct ValueTag>;

/// A matrix that nodes read or write.
struct ValueInfo {
  enum class Kind : std::uint8_t {
    activation,  ///< [tokens, columns], in the model's dtype.
    statistic,   ///< [tokens, columns], in fp32.
    row,         ///< [1, columns], in fp32: a small gradient on its way to its parameter, or a kernel's room.
    matrix,      ///< [rows, columns], in the model's dtype: a weight, decoded for one use.
    weight,      ///< A parameter.
    gradient,    ///< A contribution to a parameter's gradient.
  };
  Kind kind = Kind::activation;
  std::int64_t columns = 0;
  ParamId parameter;      ///< Of a weight or a gradient.
  std::int64_t rows = 0;  ///< Likewise, and of a matrix.
  int shares = 1;         ///< It has the tokens of so many neighbouring ranks.

  [[nodiscard]] bool is_per_token() const { return kind == Kind::activation || kind == Kind::statistic; }
  /// With so many tokens in each share.
  [[nodiscard]] std::int64_t rows_for(std::int64_t tokens) const {
    return is_per_token() ? tokens * shares : std::max<std::int64_t>(rows, 1);
  }
  /// Unless it is a parameter's.
  [[nodiscard]] DType dtype_in(DType of_model) const {
    return kind == Kind::activation || kind == Kind::matrix ? of_model : DType::f32;
  }
};
using Values = Table<ValueId, ValueInfo>;

/// The size of a dense matrix with `tokens` rows for each share.
std::int64_t bytes_of(const ValueInfo& value, std::int64_t tokens, DType dtype);

/// One of the structs in ops/. The templates are defined in ops/all.hpp, since they need the whole list.
class Op {
 public:
  struct Any;

  template <class Kind>
    requires requires { Kind::traits; }
  Op(const Kind& kind);

  /// Null if it is another op.
  template <class Kind>
  [[nodiscard]] const Kind* as() const;
  /// Calls visitor(kind).
  template <class Visitor>
  auto visit(const Visitor& visitor) const;

 private:
  std::shared_ptr<const Any> any_;
};

/// An op names each of its operands by a constant of one of these types.
enum class In : std::uint16_t {};
enum class Out : std::uint16_t {};

/// Gives a named operand its value.
struct Binding {
  Binding(In name, ValueId bound) : slot(static_cast<std::size_t>(name)), value(bound) {}
  Binding(Out name, ValueId bound) : is_output(true), slot(static_cast<std::size_t>(name)), value(bound) {}

  bool is_output = false;
  std::size_t slot;
  ValueId value;
};

struct Node {
  Node(Op kind, std::initializer_list<Binding> operands);

  /// An operand, or no value where it is left out.
  ValueId operator[](In name) const;
  ValueId operator[](Out name) const;
  void bind(const Binding& operand);
  /// The first output, if there is one.
  [[nodiscard]] ValueId result() const { return (*this)[Out{0}]; }

  Op op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

/// One end of an edge.
struct Port {
  EdgeId edge;
  ValueId value;
  bool outgoing = false;
  bool has_gradient = false;  ///< As the edge; the compiler fills it in.
};

/// One unit's forward pass.
struct Graph {
  Values values;
  std::vector<Node> nodes;
  /// The first two are the hidden state's: the embedding leaves the first unused, and the head the second.
  std::vector<Port> ports{{}, {}};

  [[nodiscard]] bool is_head() const { return !ports[1].edge; }
};

}  // namespace zt
