#pragma once

// The named axes along which ranks are laid out.

#include <compare>
#include <cstdint>
#include <initializer_list>

namespace zt {

/// Outermost first, so that the ranks which exchange the most are neighbours.
enum class Axis : std::uint8_t {
  pipeline,  ///< Ranks that hold different blocks.
  replica,   ///< Data-parallel ranks that hold copies of one state.
  shard,     ///< Data-parallel ranks that share out one state.
  context,   ///< Ranks that share out the tokens of the same rows.
  tensor,    ///< Likewise, and also the linear layers.
  ends,      ///< No axis of its own, but the first and the last rank along the pipeline.
  // The shard and context ranks, grouped another way.
  expert,        ///< Neighbours that hold different experts.
  expert_shard,  ///< Ranks that share out the state of the same experts.
};

/// A set of axes. For each rank it names a team: those that differ from it only along them.
class Axes {
 public:
  constexpr Axes() = default;
  constexpr Axes(std::initializer_list<Axis> axes) {
    for (const Axis axis : axes) bits_ |= 1U << static_cast<unsigned>(axis);
  }

  constexpr explicit operator bool() const { return bits_ != 0; }
  [[nodiscard]] constexpr bool has(Axis axis) const { return static_cast<bool>(*this & Axes{axis}); }
  constexpr Axes operator|(Axes other) const { return from_bits(bits_ | other.bits_); }
  constexpr Axes operator&(Axes other) const { return from_bits(bits_ & other.bits_); }
  constexpr Axes operator-(Axes other) const { return from_bits(bits_ & ~other.bits_); }
  constexpr auto operator<=>(const Axes&) const = default;

 private:
  static constexpr Axes from_bits(unsigned bits) {
    Axes axes;
    axes.bits_ = bits;
    return axes;
  }

  unsigned bits_ = 0;
};

/// Ranks along these read different rows.
inline constexpr Axes data_axes{Axis::replica, Axis::shard};
/// Ranks along these work on the same rows.
inline constexpr Axes row_axes{Axis::context, Axis::tensor};
/// Ranks along these run the same program.
inline constexpr Axes stage_axes = data_axes | row_axes;
/// The same ranks, in the axes that suit a tensor which `cut` cuts.
constexpr Axes stage_axes_for(Axes cut) {
  return cut.has(Axis::expert) ? Axes{Axis::replica, Axis::expert_shard, Axis::expert, Axis::tensor} : stage_axes;
}
inline constexpr Axes world_axes = stage_axes | Axes{Axis::pipeline};

/// How many ranks work on the same rows. Each has one share of the tokens, in the order of the ranks.
struct RowRanks {
  int context = 1;
  int tensor = 1;
  int expert = 1;  ///< No further factor: these are some of the context and data-parallel ranks.

  [[nodiscard]] int size() const { return context * tensor; }
  [[nodiscard]] int size(Axes axes) const { return along(axes).size() * (axes.has(Axis::expert) ? expert : 1); }
  [[nodiscard]] RowRanks along(Axes axes) const {
    return {axes.has(Axis::context) ? context : 1, axes.has(Axis::tensor) ? tensor : 1};
  }
  /// Those of the axes that have more than one rank.
  [[nodiscard]] Axes spanned(Axes axes) const {
    for (const Axis axis : {Axis::context, Axis::tensor, Axis::expert}) {
      if (size({axis}) == 1) axes = axes - Axes{axis};
    }
    return axes;
  }
  /// Which share of the columns a rank has. The tensor ranks cut them first, and the context ranks cut those parts.
  [[nodiscard]] int column_share(int rank) const { return (rank % tensor * context) + (rank / tensor); }
};

}  // namespace zt
