#pragma once

// Collects a model's units. The words in which a model is written stand beside their ops, in ops/.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "graph/model.hpp"

namespace zt {

class Builder;

/// Which dropout mask to draw; see support/random.hpp. Evaluation draws none.
struct Mask {
  float probability = 0;
  std::uint32_t site = 0;
};

/// An activation, [tokens, columns].
struct Value {
  Builder* builder = nullptr;
  ValueId id;
  std::int64_t columns = 0;
};

/// A module's path, such as model.layers.3.mlp. Using one module twice ties its weights.
struct Scope {
  Builder* builder = nullptr;
  std::string path;
};

Scope operator/(const Scope& scope, std::string_view name);
Scope operator/(const Scope& scope, std::int64_t index);

class Builder {
 public:
  /// Weights start normal, with this standard deviation unless their layer has its own.
  explicit Builder(float deviation) : deviation_(deviation) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder() = default;

  Scope scope(std::string path) { return {this, std::move(path)}; }
  /// Opens a unit, and returns its input: the previous unit's output, if there is one.
  Value begin_unit(std::string name);
  void end_unit(Value output);
  /// Passes a value of the open unit to one later unit, beside the hidden state.
  EdgeId send(Value value);
  Value receive(EdgeId edge);
  Model finish() && { return std::move(model_); }

  [[nodiscard]] float deviation() const { return deviation_; }
  /// The parameter of that name, which is made on its first use.
  ValueId weight(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer);
  /// The same for ops that take the tensor as one row.
  ValueId flat_weight(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer);
  /// A tensor that files hold and that nothing trains.
  ValueId buffer(const std::string& name, std::vector<std::int64_t> shape, const Initializer& initializer);
  Value activation(std::int64_t columns);
  /// The same in fp32.
  Value statistic(std::int64_t columns);
  /// Adds a node to the open unit. If it breaks its op's shape rule, that is a fault of the model's file.
  void add(Node node);
  /// The same, with a new activation as the first output.
  Value add(Node node, std::int64_t columns);
  Graph& graph() { return model_.units.back().graph; }
  Model& model() { return model_; }
  /// A mask unlike any other in the model.
  Mask new_mask(float probability) { return {probability, dropout_sites_++}; }

 private:
  Port new_edge(Value value);

  Model model_;
  Table<EdgeId, std::int64_t> edge_columns_;
  std::map<std::string, ParamId> by_name_;
  float deviation_;
  std::uint32_t dropout_sites_ = 0;
};

}  // namespace zt
