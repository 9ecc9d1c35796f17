#pragma once

// The kernels around the experts' products. An assignment is a token with one of this rank's experts that it chose.

#include "kernels/ops/activate.hpp"
#include "support/router.hpp"

namespace zt {

/// The assignments, numbered by expert and then by token. Their number is known only on the device, so they are worked
/// on in passes: one pass has a row for each of `capacity` assignments from `first` on, as far as those exist.
struct Assignments {
  struct Source {
    std::int32_t token;
    std::int32_t expert;  ///< Among all of the model's.
  };

  std::int32_t* bounds = nullptr;   ///< [experts + 1]
  Source* sources = nullptr;        ///< [tokens * most_per_token]
  std::int32_t* numbers = nullptr;  ///< [tokens, most_per_token]: 1 + the number of each of a token's, and then zeros.
  std::int32_t experts = 0;
  std::int32_t most_per_token = 0;
  std::int64_t first = 0;
  std::int64_t capacity = 0;

  [[nodiscard]] ZT_PORTABLE std::int64_t row_at(std::int64_t number) const {
    return number < first ? 0 : number - first < capacity ? number - first : capacity;
  }
  [[nodiscard]] ZT_PORTABLE Range rows_of(int expert) const {
    return {row_at(bounds[expert]), row_at(bounds[expert + 1])};
  }
  [[nodiscard]] ZT_PORTABLE std::int64_t rows() const { return row_at(bounds[experts]); }
  [[nodiscard]] ZT_PORTABLE Source source_of(std::int64_t row) const { return sources[first + row]; }
  /// The row of one of a token's assignments, or -1 if this pass has none for it.
  [[nodiscard]] ZT_PORTABLE std::int64_t row_of(std::int64_t token, int slot) const {
    const std::int64_t row = numbers[(token * most_per_token) + slot] - 1 - first;
    return row >= 0 && row < capacity ? row : -1;
  }
};

/// Fills in the assignments to the experts from `first_expert` on.
struct AssignArgs {
  static constexpr const char* name = "assign";
  Assignments assignments;
  Matrix routing;  ///< f32 [tokens, all experts]
  std::int32_t first_expert = 0;

  [[nodiscard]] ZT_PORTABLE bool chose(std::int64_t token, int expert) const {
    return routing.floats(token)[first_expert + expert] != 0;
  }

  [[nodiscard]] auto addresses() const {
    return addresses_of(routing, assignments.bounds, assignments.sources, assignments.numbers);
  }
  void check(auto require) const {
    require(are_f32({routing}) && first_expert + assignments.experts <= routing.columns,
            "a rank's experts are among the model's");
  }
};

/// Copies each assignment's token to its row. With `back`, each token gets the sum of its rows instead.
struct MoveRowsArgs {
  static constexpr const char* name = "move_rows";
  Assignments assignments;
  Matrix rows, tokens;  ///< Without tokens, the rows become ones.
  bool back = false;
  bool accumulate = false;  ///< With `back`.

  [[nodiscard]] auto addresses() const {
    return addresses_of(rows, tokens, assignments.bounds, assignments.sources, assignments.numbers);
  }
  void check(auto require) const {
    require(rows.rows == assignments.capacity && (!tokens || rows.columns == tokens.columns), "a row holds a token");
  }
};

/// out = the gate's result * the assignment's weight. With `out_gradient`, it also writes the gradients of `in` and of
/// that weight.
struct ExpertGateArgs {
  static constexpr const char* name = "expert_gate";
  ExpertGate gate;
  Assignments assignments;
  Matrix out;  ///< [capacity, width]
  Matrix in;   ///< [capacity, 2 * width]
  Matrix routing;
  Matrix out_gradient, in_gradient, routing_gradient;

  /// With its derivatives.
  struct Result {
    float value, by_gate, by_up;
  };
  [[nodiscard]] ZT_PORTABLE Result of(float before, float up) const {
    if (gate.limit == 0) {
      const float opened = activate(gate.activation, before);
      return {opened * up, activation_slope(gate.activation, before) * up, opened};
    }
    const float held = before > gate.limit ? gate.limit : before;
    const float factor = (up > gate.limit ? gate.limit : up < -gate.limit ? -gate.limit : up) + 1;
    const float share = sigmoid(ExpertGate::sharpness * held);
    const float slope = share * (1 + (ExpertGate::sharpness * held * (1 - share)));
    return {held * share * factor, before > gate.limit ? 0.0F : slope * factor,
            fabsf(up) > gate.limit ? 0.0F : held * share};
  }

  [[nodiscard]] auto addresses() const {
    return addresses_of(out, in, routing, out_gradient, in_gradient, routing_gradient, assignments.bounds,
                        assignments.sources);
  }
  void check(auto require) const {
    require(shaped(assignments.capacity, out.columns, {out, out_gradient}) &&
                shaped(out.rows, 2 * out.columns, {in, in_gradient}) && shaped_like(routing, {routing_gradient}) &&
                are_f32({routing, routing_gradient}),
            "a gate halves its rows");
  }
};

}  // namespace zt
