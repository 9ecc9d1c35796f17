#include "engine/ops/expert_passes.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace zt {
namespace {

using Layer = op::ExpertLayers::Layer;
using Back = op::ExpertsBackward;

/// What the forward and the backward node have in common.
class Passes {
 public:
  Passes(const op::ExpertLayers& op, const PlacedNode& node, Out bounds, Out order, Out room)
      : op_(op), node_(node), room_(node[room]) {
    const std::int64_t most = node[op.x].rows * op.most_per_token();
    auto* const numbers = static_cast<std::int32_t*>(node[order].data);
    pass_ = {.bounds = static_cast<std::int32_t*>(node[bounds].data),
             .sources = reinterpret_cast<Assignments::Source*>(numbers + most),
             .numbers = numbers,
             .experts = static_cast<std::int32_t>(op.experts),
             .most_per_token = op.most_per_token(),
             .capacity = room_.rows};
    node.kernels.run(AssignArgs{pass_, node[op.routing], node.call.expert_rank * pass_.experts});
    narrow_ = take(std::max(node[op.first.narrowing].rows, node[op.second.narrowing].rows) / op.experts);
    ones_ = take(1);
  }

  /// Of the room, a matrix with a row for each assignment of a pass.
  Matrix take(std::int64_t columns) {
    const Matrix rows{static_cast<std::byte*>(room_.data) + (taken_ * room_.rows * size_of(room_.dtype)), room_.dtype,
                      room_.rows, columns, round_up(columns, 8)};
    taken_ += rows.stride;
    expect(taken_ <= room_.columns, "the experts' room holds what they take");
    return rows;
  }
  [[nodiscard]] std::int64_t width() const {
    return op_.transposed ? node_[op_.second.weight].rows / op_.experts : node_[op_.second.weight].columns;
  }

  void for_each(const auto& work) {
    for (; pass_.first < node_[op_.x].rows * pass_.most_per_token; pass_.first += pass_.capacity) {
      if (node_[op_.bias]) fill(ones_, {});
      work();
    }
  }

  void fill(const Matrix& rows, const Matrix& tokens) const { node_.kernels.run(MoveRowsArgs{pass_, rows, tokens}); }
  void add_up(const Matrix& rows, const Matrix& tokens) const {
    node_.kernels.run(MoveRowsArgs{pass_, rows, tokens, /*back=*/true, pass_.first > 0});
  }
  void open(const Matrix& out, const Matrix& hidden, const Matrix& for_out = {}, const Matrix& for_hidden = {},
            const Matrix& for_routing = {}) const {
    node_.kernels.run(
        ExpertGateArgs{op_.gate, pass_, out, hidden, node_[op_.routing], for_out, for_hidden, for_routing});
  }

  void apply(const Layer& layer, const Matrix& y, const Matrix& x) const {
    multiply(y, x, layer.weight, !op_.transposed);
    if (layer.weight == op_.first.weight && node_[op_.bias]) multiply(y, ones_, op_.bias, false, /*adds=*/true);
    if (!node_[layer.narrowing]) return;
    multiply(narrow_, x, layer.narrowing, true);
    multiply(y, narrow_, layer.widening, false, /*adds=*/true, op_.lora_scale);
  }

  void find_input_gradient(const Layer& layer, const Matrix& for_x, const Matrix& for_y) const {
    multiply(for_x, for_y, layer.weight, op_.transposed);
    if (!node_[layer.narrowing]) return;
    multiply(narrow_, for_y, layer.widening, true);
    multiply(for_x, narrow_, layer.narrowing, false, /*adds=*/true, op_.lora_scale);
  }

  void find_weight_gradients(const Layer& layer, const Matrix& x, const Matrix& for_y) const {
    op_.transposed ? contribute(layer.weight, x, for_y) : contribute(layer.weight, for_y, x);
    if (layer.weight == op_.first.weight) contribute(op_.bias, ones_, for_y);
    if (!node_[layer.narrowing]) return;
    multiply(narrow_, for_y, layer.widening, true);
    contribute(layer.narrowing, narrow_, x, op_.lora_scale);
    multiply(narrow_, x, layer.narrowing, true);
    contribute(layer.widening, narrow_, for_y, op_.lora_scale);
  }

 private:
  void multiply(const Matrix& out, const Matrix& rows, In weight, bool transposed, bool adds = false,
                float scale = 1) const {
    node_.kernels.run(GroupedProductArgs{pass_, out, rows, node_[weight], false, transposed, adds, scale});
  }

  void contribute(In weight, const Matrix& left, const Matrix& right, float scale = 1) const {
    const Out gradient = Back::gradient_of(weight);
    if (!node_[gradient]) return;
    node_.kernels.run(GroupedProductArgs{pass_, node_[gradient], left, right, true, false,
                                         node_.accumulates(gradient) || pass_.first > 0, scale});
  }

  const op::ExpertLayers& op_;
  const PlacedNode& node_;
  Matrix room_;
  std::int64_t taken_ = 0;
  Assignments pass_;
  Matrix narrow_, ones_;
};

}  // namespace

void run_experts(const op::Experts& op, const PlacedNode& node) {
  Passes passes(op, node, op.bounds, op.order, op.room);
  const Matrix rows = passes.take(node[op.x].columns);
  const Matrix opened = passes.take(passes.width());
  const Matrix hidden = node[op.hidden] ? node[op.hidden] : passes.take(2 * opened.columns);
  passes.for_each([&] {
    passes.fill(rows, node[op.x]);
    passes.apply(op.first, hidden, rows);
    passes.open(opened, hidden);
    passes.apply(op.second, rows, opened);
    passes.add_up(rows, node[op.y]);
  });
}

void run_experts_backward(const Back& op, const PlacedNode& node) {
  Passes passes(op, node, op.bounds, op.order, op.room);
  const Matrix rows = passes.take(node[op.x].columns);
  const Matrix for_rows = passes.take(rows.columns);
  const Matrix opened = passes.take(passes.width());
  const Matrix for_opened = passes.take(opened.columns);
  const Matrix for_hidden = passes.take(2 * opened.columns);
  const Matrix hidden = node[op.hidden] ? node[op.hidden] : passes.take(for_hidden.columns);
  const Matrix for_x = node[op.gradient_of(op.x)];
  const Matrix for_routing = node[op.gradient_of(op.routing)];
  if (for_routing) node.kernels.run(ZeroArgs{{for_routing.data, DType::f32, for_routing.rows * for_routing.columns}});
  passes.for_each([&] {
    passes.fill(rows, node[op.x]);
    if (!node[op.hidden]) passes.apply(op.first, hidden, rows);
    passes.fill(for_rows, node[op.y_gradient]);
    passes.find_input_gradient(op.second, for_opened, for_rows);
    passes.open(opened, hidden, for_opened, for_hidden, for_routing);
    passes.find_weight_gradients(op.second, opened, for_rows);
    passes.find_weight_gradients(op.first, rows, for_hidden);
    if (!for_x) return;
    passes.find_input_gradient(op.first, for_rows, for_hidden);
    passes.add_up(for_rows, for_x);
  });
}

}  // namespace zt
