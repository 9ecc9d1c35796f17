// Runs a compiled unit: each node is one call of a kernel, on memory that the compiler has placed.

#include <algorithm>

#include "engine/runners/runners.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

/// Launches nodes on one chunk of one call's tokens.
class Launcher {
 public:
  Launcher(const CompiledModel& model, Kernels& kernels, const Matrix& rotary_table, const UnitCall& call, Range tokens)
      : model_(model),
        unit_(model.units[call.unit]),
        kernels_(kernels),
        rotary_table_(rotary_table),
        call_(call),
        tokens_(tokens) {}

  void run() {
    for (const Node& node : unit_.nodes[call_.phase]) {
      node_ = &node;
      std::visit([this](const auto& op) { this->launch(op); }, node.op);
    }
  }

 private:
  [[nodiscard]] Matrix in(std::size_t slot) const { return matrix_of(node_->input(slot)); }
  [[nodiscard]] Matrix out(std::size_t slot) const { return matrix_of(node_->output(slot)); }

  [[nodiscard]] Matrix matrix_of(ValueId id) const {
    if (!id) return {};
    const ValueInfo& value = unit_.values[id];
    if (value.parameter) {
      const ParameterMemory& memory = call_.parameters[value.parameter.value];
      const bool is_weight = value.kind == ValueInfo::Kind::weight;
      void* const data = is_weight ? memory.weights : memory.gradient.data;
      expect(data != nullptr, "a call brings the weights and gradients that its profile lists");
      return {data, is_weight ? model_.options.dtype : memory.gradient.dtype,
              model_.profile.parameters[value.parameter].elements() / value.columns, value.columns, value.columns};
    }
    const Place& place = unit_.places[id];
    expect(call_.regions[place.region] != nullptr, "a call brings the regions that its profile lists");
    const Matrix whole{static_cast<std::byte*>(call_.regions[place.region]) + place.offset_bytes,
                       value.kind == ValueInfo::Kind::activation ? model_.options.dtype : DType::f32, 1, value.columns,
                       place.stride};
    if (value.kind == ValueInfo::Kind::row) return whole;
    return whole.block(place.region == Region::scratch ? Range{0, tokens_.size()} : tokens_, {0, value.columns});
  }

  /// Whether an output is a parameter's gradient that already holds something.
  [[nodiscard]] bool accumulates(std::size_t slot) const {
    const ValueId id = node_->output(slot);
    if (!id || !unit_.values[id].parameter) return false;
    return !call_.parameters[unit_.values[id].parameter.value].overwrite || unit_.places[id].adds || tokens_.begin > 0;
  }

  [[nodiscard]] DropoutMask mask_of(const op::Mask& mask) const {
    return {mask.probability, mask.site, call_.batch.row_keys};
  }

  [[nodiscard]] const std::int32_t* indices_of(const op::Embedding& lookup) const {
    return lookup.by_position ? call_.batch.positions : call_.batch.tokens;
  }

  /// The query, key and value are the inputs from slot `first` on.
  [[nodiscard]] AttentionArgs attention_args(const op::Attention& attention, std::size_t first, const Matrix& attended,
                                             const Matrix& statistic) const {
    return {.out = attended,
            .query = in(first),
            .key = in(first + 1),
            .value = in(first + 2),
            .log_sum_exp = {statistic.data, DType::f32, statistic.columns, statistic.rows, statistic.rows},
            .head_dim = attention.head_dim,
            .sequence_length = model_.options.sequence_length,
            .window = attention.window < model_.options.sequence_length ? attention.window : 0,
            .scale = attention.scale,
            .positions = call_.batch.positions,
            .segments = call_.batch.segments,
            .mask = mask_of(attention.mask)};
  }

  // An embedding or a product that still has its addend lies where that does.
  void launch(const op::Embedding& lookup) {
    kernels_.embedding({out(0), in(0), indices_of(lookup), static_cast<bool>(node_->input(1))});
  }

  void launch(const op::Product& product) {
    kernels_.matmul({.out = out(0),
                     .a = in(0),
                     .b = in(1),
                     .transpose_a = product.transpose_a,
                     .transpose_b = product.transpose_b,
                     .accumulate = node_->input(3) || accumulates(0),
                     .alpha = product.scale,
                     .bias = in(2)});
  }

  void launch(const op::Norm& norm) {
    kernels_.norm({kind_of(norm), norm.eps, out(0), in(0), in(1), in(2), in(3), out(1)});
  }

  void launch(const op::Rotary& rotary) {
    kernels_.rotary({out(0), in(0), call_.batch.positions, rotary_table_, rotary.inverse});
  }

  void launch(const op::Attention& attention) { kernels_.attention(attention_args(attention, 0, out(0), out(1))); }

  void launch(const op::Activate& activate) { kernels_.activation({activation_of(activate), out(0), in(0), in(1)}); }

  void launch(const op::Dropout& dropout) {
    kernels_.dropout({out(0), in(0), in(1), mask_of(dropout.mask), model_.options.sequence_length});
  }

  void launch(const op::Add& /*unused*/) { kernels_.combine({out(0), in(0), accumulates(0) ? out(0) : in(1)}); }

  void launch(const op::CrossEntropy& /*unused*/) {
    const MicroBatch& batch = call_.batch;
    kernels_.cross_entropy(
        {in(0), batch.labels + tokens_.begin, batch.loss_sum, node_->output(0) ? batch.gradient_scale : nullptr});
  }

  void launch(const op::ColumnSum& /*unused*/) { kernels_.column_sum({out(0), in(0), accumulates(0)}); }

  void launch(const op::EmbeddingBackward& backward) {
    kernels_.embedding_backward(
        {in(0), out(0), indices_of(backward.forward), accumulates(0), backward.forward.padding_index});
  }

  void launch(const op::NormBackward& backward) {
    expect(!node_->output(1) || !node_->output(2) || accumulates(1) == accumulates(2),
           "a norm's weight and bias get their first gradients together");
    kernels_.norm_backward({.kind = kind_of(backward.forward),
                            .eps = backward.forward.eps,
                            .out_gradient = in(0),
                            .in = in(1),
                            .weight = in(2),
                            .in_gradient = out(0),
                            .residual_gradient = in(3),
                            .weight_gradient = out(1),
                            .bias_gradient = out(2),
                            .accumulate = accumulates(1) || accumulates(2)});
  }

  void launch(const op::AttentionBackward& backward) {
    kernels_.attention_backward({attention_args(backward.forward, 1, in(4), in(5)), in(0), out(0), out(1), out(2)});
  }

  void launch(const op::ActivateBackward& backward) {
    kernels_.activation_backward({activation_of(backward.forward), in(0), in(1), out(0), in(2), out(1)});
  }

  static void launch(const op::Split& /*unused*/) { expect(false, "placing leaves no split"); }
  static void launch(const op::Join& /*unused*/) { expect(false, "placing leaves no join"); }

  const CompiledModel& model_;
  const CompiledUnit& unit_;
  Kernels& kernels_;
  const Matrix& rotary_table_;
  const UnitCall& call_;
  Range tokens_;
  const Node* node_ = nullptr;
};

class CompiledRunner final : public UnitRunner {
 public:
  CompiledRunner(const CompiledModel& model, Device& device)
      : model_(model), kernels_(device.kernels()), rotary_table_(model, device) {}

  void run(const UnitCall& call) override {
    const std::int64_t tokens = model_.options.tokens();
    const std::int64_t chunk = model_.units[call.unit].chunk_tokens;
    for (std::int64_t first = 0; first < tokens; first += chunk) {
      Launcher(model_, kernels_, rotary_table_.matrix, call, {first, std::min(first + chunk, tokens)}).run();
    }
  }

 private:
  const CompiledModel& model_;
  Kernels& kernels_;
  RotaryTable rotary_table_;
};

}  // namespace

std::unique_ptr<UnitRunner> make_compiled_runner(const CompiledModel& model, Device& device) {
  return std::make_unique<CompiledRunner>(model, device);
}

}  // namespace zt
