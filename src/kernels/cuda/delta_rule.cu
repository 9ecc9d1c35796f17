// The steps that need no state, or have all of them, take a block for each chunk. The two that follow the order of the
// chunks take a block for each slice of a head's state. Products are in fp32, without tensor cores.

#include <algorithm>

#include "kernels/cuda/threads.cuh"
#include "kernels/delta_chunks.hpp"

namespace zt::cuda {
namespace delta_rule {
namespace {

constexpr int tile_lines = 64;
constexpr int tile_depth = 32;
/// Each thread sums a square of the tile with this side.
constexpr int own_lines = 4;
static_assert(tile_lines * tile_depth == block_threads * pack_size && tile_lines == delta::chunk_tokens);

struct Shared {
  /// [depth, lines] of the left operand and then of the right, or a matrix that is being inverted.
  alignas(16) float values[2 * tile_depth][tile_lines + 4];
  float inverse[tile_lines][tile_lines];
};

/// This thread's pack of one side of a product.
struct Side {
  const Matrix& matrix;
  bool lines_are_rows;

  [[nodiscard]] __device__ __forceinline__ int own_line() const {
    return lines_are_rows ? thread_in_block() % tile_lines : thread_in_block() % (tile_lines / pack_size) * pack_size;
  }
  [[nodiscard]] __device__ __forceinline__ int own_step() const {
    return lines_are_rows ? thread_in_block() / tile_lines * pack_size : thread_in_block() / (tile_lines / pack_size);
  }
  [[nodiscard]] __device__ __forceinline__ Pack fetch(int line, int step) const {
    const int row = lines_are_rows ? line + own_line() : step + own_step();
    const int column = lines_are_rows ? step + own_step() : line + own_line();
    return load(matrix, row < matrix.rows && column < matrix.columns ? place_at(row, column, matrix.columns) : Place{});
  }
  __device__ __forceinline__ void put(const Pack& pack, float (*tile)[tile_lines + 4]) const {
    for_each_element([&](int i) {
      (lines_are_rows ? tile[own_step() + i][own_line()] : tile[own_step()][own_line() + i]) = pack[i];
    });
  }
};

struct OneBlock {
  Shared& shared;

  template <class Body>
  __device__ __forceinline__ void each(int rows, int columns, const Body& body) const {
    for (int at = thread_in_block(); at < rows * columns; at += block_threads) body(at / columns, at % columns);
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void downwards(int rows, int columns, const Body& body) const {
    each(1, columns, [&](int, int j) {
      for (int i = 0; i < rows; ++i) body(i, j);
    });
  }

  template <class Term, class Use>
  __device__ __forceinline__ void row_sums(int rows, int columns, const Term& term, const Use& use) const {
    constexpr int lanes = 8;
    for (int first = 0; first < rows; first += block_threads / lanes) {
      const int i = first + (thread_in_block() / lanes);
      float sum = 0;
      for (int j = thread_in_block() % lanes; i < rows && j < columns; j += lanes) sum += term(i, j);
      sum = reduce_lanes(sum, lanes, Sum{});
      if (i < rows && thread_in_block() % lanes == 0) use(i, sum);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void copy(const Matrix& from, const Matrix& into, bool adds) const {
    each(static_cast<int>(from.rows), static_cast<int>(ceil_div(from.columns, pack_size)), [&](int i, int pack) {
      const Place place = place_at(i, std::int64_t{pack} * pack_size, from.columns);
      store_or_add(into, place, load(from, place), adds);
    });
  }

  __device__ __forceinline__ void multiply(const MatmulArgs& args) const {
    for (int row = 0; row < args.out.rows; row += tile_lines) {
      for (int column = 0; column < args.out.columns; column += tile_lines) multiply_tile(args, row, column);
    }
    __syncthreads();
  }

  /// The next packs are fetched while the last are multiplied.
  __device__ __forceinline__ void multiply_tile(const MatmulArgs& args, int row, int column) const {
    const Side left{args.a, !args.transpose_a};
    const Side right{args.b, args.transpose_b};
    const int own_row = thread_in_block() / (tile_lines / own_lines) * own_lines;
    const int own_column = thread_in_block() % (tile_lines / own_lines) * own_lines;
    const auto for_own = [](const auto& body) {
#pragma unroll
      for (int at = 0; at < own_lines * own_lines; ++at) body(at / own_lines, at % own_lines);
    };
    float sums[own_lines][own_lines] = {};
    Pack next_left = left.fetch(row, 0);
    Pack next_right = right.fetch(column, 0);
    for (int step = 0; step < (args.transpose_a ? args.a.rows : args.a.columns); step += tile_depth) {
      left.put(next_left, shared.values);
      right.put(next_right, shared.values + tile_depth);
      __syncthreads();
      next_left = left.fetch(row, step + tile_depth);
      next_right = right.fetch(column, step + tile_depth);
#pragma unroll 4
      for (int k = 0; k < tile_depth; ++k) {
        for_own([&](int i, int j) {
          sums[i][j] += shared.values[k][own_row + i] * shared.values[tile_depth + k][own_column + j];
        });
      }
      __syncthreads();
    }
    for_own([&](int i, int j) {
      if (row + own_row + i >= args.out.rows || column + own_column + j >= args.out.columns) return;
      float& out =
          static_cast<float*>(args.out.data)[((row + own_row + i) * args.out.stride) + column + own_column + j];
      out = args.accumulate ? out + sums[i][j] : sums[i][j];
    });
  }

  __device__ __forceinline__ void invert(delta::Floats a) const {
    each(a.rows, a.columns, [&](int i, int j) { shared.values[i][j] = a(i, j); });
    downwards(a.rows, a.columns, [&](int i, int column) {
      float value = i == column ? 1.0F : 0.0F;
#pragma unroll 4
      for (int j = 0; j < i; ++j) value -= shared.values[i][j] * shared.inverse[j][column];
      a(i, column) = shared.inverse[i][column] = value;
    });
  }
};

enum class Step : std::uint8_t { mix, advance, retreat, differentiate };

template <Step Which>
constexpr std::int64_t items_of(const DeltaSizes& sizes) {
  if (Which == Step::differentiate) return sizes.rows * sizes.key_heads * sizes.chunks();
  return sizes.rows * sizes.value_heads * (Which == Step::mix ? sizes.chunks() : sizes.slices());
}

template <Step Which>
ZT_KERNEL take_step(const __grid_constant__ DeltaRuleBackwardArgs back, const __grid_constant__ DeltaSizes::Room room) {
  __shared__ Shared shared;
  OneBlock crew{shared};
  const DeltaRuleArgs& args = back.forward;
  const DeltaSizes& sizes = args.sizes;
  // Heads are counted through all rows.
  const auto chunk = [&](std::int64_t head, std::int64_t index) {
    float* const memory =
        args.gpu_room + (sizes.gpu_blocks() * sizes.scratch_floats()) + (head * sizes.head_floats(room));
    return delta::Chunk<OneBlock>(crew, args, {head / sizes.value_heads, head % sizes.value_heads, room, memory}, index,
                                  args.gpu_room + (blockIdx.x * sizes.scratch_floats()));
  };
  for (std::int64_t item = blockIdx.x; item < items_of<Which>(sizes); item += gridDim.x) {
    if constexpr (Which == Step::mix) {
      chunk(item / sizes.chunks(), item % sizes.chunks()).mix();
    } else if constexpr (Which == Step::differentiate) {
      for (std::int64_t member = 0; member < sizes.group(); ++member) {
        chunk((item / sizes.chunks() * sizes.group()) + member, item % sizes.chunks()).differentiate(back);
      }
    } else {
      const Range columns =
          overlap({0, sizes.value_dim}, Range{0, DeltaSizes::slice}.shifted(item % sizes.slices() * DeltaSizes::slice));
      for (std::int64_t done = 0; done < sizes.chunks(); ++done) {
        if constexpr (Which == Step::advance) {
          chunk(item / sizes.slices(), done).advance(columns);
        } else {
          chunk(item / sizes.slices(), sizes.chunks() - 1 - done).retreat(back, columns);
        }
      }
    }
  }
}

template <Step... Steps>
void take_steps(const Queue& queue, const DeltaRuleBackwardArgs& args) {
  const DeltaSizes& sizes = args.forward.sizes;
  const DeltaSizes::Room room = sizes.gpu_room(static_cast<bool>(args.out_gradient));
  (launch(queue, {std::min(items_of<Steps>(sizes), sizes.gpu_blocks())}, take_step<Steps>, args, room), ...);
}

}  // namespace
}  // namespace delta_rule

template <>
void run(const Queue& queue, const DeltaRuleArgs& args) {
  using enum delta_rule::Step;
  delta_rule::take_steps<mix, advance>(queue, {args});
}

template <>
void run(const Queue& queue, const DeltaRuleBackwardArgs& args) {
  using enum delta_rule::Step;
  delta_rule::take_steps<mix, advance, retreat, differentiate>(queue, args);
}

}  // namespace zt::cuda
