#pragma once

// The ranks as a grid of named axes.

#include <array>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace zt {

/// Outermost first, so that the ranks which exchange the most are neighbours.
enum class Axis : std::uint8_t {
  pipeline,  ///< Ranks that hold different blocks.
  replica,   ///< Data-parallel ranks that hold copies of one state.
  shard,     ///< Data-parallel ranks that share out one state.
  ends,      ///< No axis of its own, but the first and the last rank along the pipeline.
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

/// Ranks along these read different rows, and run the same program.
inline constexpr Axes data_axes{Axis::replica, Axis::shard};
inline constexpr Axes world_axes{Axis::pipeline, Axis::replica, Axis::shard};

struct Mesh {
  std::array<int, 3> sizes{1, 1, 1};  ///< By Axis.

  /// How many ranks a team has.
  [[nodiscard]] int size(Axes axes) const;
  /// A rank's place in its team.
  [[nodiscard]] int index_in(Axes axes, int rank) const;
  /// The rank at a place in the team of `rank`.
  [[nodiscard]] int member(Axes axes, int rank, int index) const;
  /// Ascending; empty for a rank that is in no such team.
  [[nodiscard]] std::vector<int> members(Axes axes, int rank) const;
  /// Those of the axes that have more than one rank.
  [[nodiscard]] Axes spanned(Axes axes) const;

  [[nodiscard]] int world_size() const { return size(world_axes); }
  [[nodiscard]] int stages() const { return sizes.front(); }
  [[nodiscard]] int data_ranks() const { return size(data_axes); }
  [[nodiscard]] int stage_of(int rank) const { return index_in({Axis::pipeline}, rank); }
  [[nodiscard]] int first_rank_of(int stage) const { return member({Axis::pipeline}, 0, stage); }
};

}  // namespace zt
