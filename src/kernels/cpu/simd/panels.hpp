#pragma once

// A product's operands, packed into panels that a tile reads in order. A panel is [steps, lines] of 32-bit words, each
// a float or, for a processor's bf16 units, two bf16 values that are neighbours in depth.

#include "kernels/cpu/simd/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {

/// One side of a product. Its lines are the output's rows, or its columns; its depth is what is summed over.
struct Operand {
  Matrix matrix;
  bool lines_are_rows = false;
  Index panel_lines = 0;
  bool pairs = false;

  [[nodiscard]] Matrix block(Range lines, Range depth) const {
    return lines_are_rows ? matrix.block(lines, depth) : matrix.block(depth, lines);
  }
  [[nodiscard]] Index steps(Index depth) const { return pairs ? ceil_div(depth, 2) : depth; }
  /// The extra vector takes what packing writes past the end.
  [[nodiscard]] Index panel_words(Index depth) const { return round_up(panel_lines * steps(depth), lanes) + lanes; }
};

/// Lays a block out as panels. What lies past the last line is never part of a result, and a last pair of an odd depth
/// ends in zero.
void pack(const Operand& operand, Range lines, Range depth, float* into);

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
