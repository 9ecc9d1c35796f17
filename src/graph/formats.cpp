// The passes that put the blocks' matrices in narrower formats: products in fp8, and frozen weights in NF4.

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/passes.hpp"
#include "support/nf4.hpp"

namespace zt {
namespace {

using op::Experts, op::Product;

std::int64_t matrices_of_experts(const NamedTensor& tensor, const FileNames& files) {
  const auto sliced = files.slices.find(tensor.name.substr(tensor.name.rfind('.') + 1));
  return tensor.shape.front() * (files.usually_sliced && sliced != files.slices.end() ? std::ssize(sliced->second) : 1);
}

/// The longest blocks that no rank's window, and no end of a stacked tensor, would split.
int nf4_block_of(const Parameter& parameter) {
  std::int64_t block = nf4_scale_values;
  for (const NamedTensor& tensor : parameter.parts) {
    block = std::gcd(block, tensor.elements.size());
    for (int share = 0; share < tensor.cut.shares; ++share) {
      for (const Range& run : tensor.window(share).runs) block = std::gcd(block, std::gcd(run.begin, run.end));
    }
  }
  return static_cast<int>(block);
}

/// Finds each operand's maximum once, for all of training's phases.
class Maxima {
 public:
  explicit Maxima(UnitDraft& draft) : draft_(draft) {}

  /// Has a node that is already in the draft find it, or else appends one to the phase.
  ValueId of(ValueId operand, Phase phase) {
    ValueId& maximum = known_[operand];
    if (maximum) return maximum;
    maximum = draft_.values.add({ValueInfo::Kind::row, 1});
    Node* producer = producer_of(operand);
    std::vector parts{operand};
    if (producer != nullptr && producer->op.as<op::Join>()) {
      parts = producer->inputs;
      producer = producer_of(parts.front());
    }
    if (producer == nullptr || !measure_in(*producer, parts, maximum))
      draft_.nodes[phase].push_back({op::Maximum{}, {{op::Maximum::x, operand}, {op::Maximum::maximum, maximum}}});
    return maximum;
  }

 private:
  Node* producer_of(ValueId value) {
    for (std::vector<Node>& nodes : draft_.nodes) {
      const auto found =
          std::ranges::find_if(nodes, [&](const Node& node) { return std::ranges::count(node.outputs, value) > 0; });
      if (found != nodes.end()) return &*found;
    }
    return nullptr;
  }

  static bool measure_in(Node& node, const std::vector<ValueId>& parts, ValueId maximum) {
    return node.op.visit([&]<class Kind>(const Kind& /*op*/) {
      if constexpr (requires { Kind::measured; }) {
        std::vector<ValueId> measured;
        for (const Out output : Kind::measured) {
          if (node[output]) measured.push_back(node[output]);
        }
        if (node[Kind::maximum] || !std::ranges::is_permutation(measured, parts)) return false;
        node.bind({Kind::maximum, maximum});
      }
      return requires { Kind::measured; };
    });
  }

  UnitDraft& draft_;
  std::map<ValueId, ValueId> known_;
};

}  // namespace

void find_matrices(Model& model, bool fp8_products) {
  for (Unit& unit : std::span(model.units).subspan(1, model.units.size() - 2)) {
    const auto tensor_of = [&](ValueId weight) -> NamedTensor& {
      return model.parameters[unit.graph.values[weight].parameter].parts.front();
    };
    for (Node& node : unit.graph.nodes) {
      for (const In weight : Experts::weights) {
        if (node.op.as<Experts>() && node[weight] && weight != Experts::bias)
          tensor_of(node[weight]).matrices = matrices_of_experts(tensor_of(node[weight]), model.files);
      }
      // The experts' last biases are a product too.
      if (!node.op.as<Product>() || !tensor_of(node[Product::b]).name.ends_with(".weight")) continue;
      NamedTensor& tensor = tensor_of(node[Product::b]);
      tensor.matrices = 1;
      // Routers keep their precision, and LoRA's products are too thin to gain.
      if (!fp8_products || tensor.adapter || unit.graph.values[node.result()].kind != ValueInfo::Kind::activation)
        continue;
      Product rounded = *node.op.as<Product>();
      rounded.fp8 = Fp8::forward;
      node.op = rounded;
    }
  }
}

void choose_encodings(Parameters& parameters, const CompileOptions& options) {
  for (Parameter& parameter : parameters) {
    std::int64_t bytes = size_of(parameter.is_fp32 ? DType::f32 : options.dtype);
    const NamedTensor& tensor = parameter.parts.front();
    if (options.nf4_base && !parameter.trainable && tensor.matrices > 0 && !tensor.adapter) {
      parameter.nf4_block = nf4_block_of(parameter);
      bytes = nf4_bytes(parameter.nf4_block, parameter.nf4_block);
    }
    parameter.slots = static_cast<int>(bytes / size_of(options.dtype));
  }
}

void scale_fp8_products(UnitDraft& draft, const CompileOptions& options) {
  Maxima maxima(draft);
  for (const Phase phase : all_phases) {
    for (Node& node : std::exchange(draft.nodes[phase], {})) {
      const Product* product = node.op.as<Product>();
      if (product != nullptr && product->fp8 != Fp8::off && phase == Phase::evaluate) {
        Product plain = *product;
        plain.fp8 = Fp8::off;
        node.op = plain;
      } else if (product != nullptr && product->fp8 != Fp8::off) {
        std::int64_t bytes = 0;
        for (const auto& [operand, maximum] :
             {std::pair(Product::a, Product::a_maximum), std::pair(Product::b, Product::b_maximum)}) {
          node.bind({maximum, maxima.of(node[operand], phase)});
          const ValueInfo& shape = draft.values[node[operand]];
          bytes += fp8_operand_bytes(shape.rows_for(options.own_tokens()), shape.columns, options.gpu.has_value());
        }
        node.bind({Product::room, draft.values.add({ValueInfo::Kind::row, bytes / size_of(DType::f32)})});
      }
      draft.nodes[phase].push_back(std::move(node));
    }
  }
}

void decode_weights(UnitDraft& draft, const Parameters& parameters) {
  for (std::vector<Node>& nodes : draft.nodes) {
    std::map<ValueId, ValueId> decoded;  // For the node before, which may have found the weight's maximum.
    for (Node& node : std::exchange(nodes, {})) {
      const std::map<ValueId, ValueId> earlier = std::exchange(decoded, {});
      for (ValueId& input : node.inputs) {
        if (!input || !draft.values[input].parameter) continue;
        const ValueInfo weight = draft.values[input];
        const int block = parameters[weight.parameter].nf4_block;
        if (block == 0) continue;
        ValueId& matrix = decoded[input];
        if (earlier.contains(input)) {
          matrix = earlier.at(input);
        } else {
          matrix = draft.values.add({.kind = ValueInfo::Kind::matrix, .columns = weight.columns, .rows = weight.rows});
          nodes.push_back({op::Decode{block}, {{op::Decode::weight, input}, {op::Decode::matrix, matrix}}});
        }
        input = matrix;
      }
      nodes.push_back(std::move(node));
    }
  }
}

}  // namespace zt
