// Attention in tiles of 64 queries by 64 keys, for any shape, alignment and mask, without tensor cores. No score is
// kept beyond its tile: the forward updates a running softmax, and the backward computes the probabilities again from
// the log-sum-exp.
//
// A block writes one tile: 64 tokens (blockIdx.x) of one head (y), and 64 of that head's features (z).

#include <cfloat>

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/attention.hpp"
#include "support/random.hpp"

namespace zt::cuda {
namespace {

constexpr int tile_size = 64;
/// The block's threads form a square. Each holds every 16th row and column of a tile: its patch.
constexpr int side_threads = 16;
constexpr int patch_size = tile_size / side_threads;
static_assert(side_threads * side_threads == block_threads);

/// The extra column spreads a column's elements over the banks of shared memory.
using Tile = float[tile_size][tile_size + 1];

struct Patch {
  float at[patch_size][patch_size] = {};
};

/// What is known of each query of a tile.
struct Queries {
  std::int64_t first_key[tile_size];  ///< Past the query itself if there is no such token.
  std::int64_t row_start[tile_size];
  std::uint64_t mask_line[tile_size];
  float log_sum_exp[tile_size];
  float delta[tile_size];  ///< The dot product of the output and its gradient.
};

struct Shared {
  Tile left, right;
  Queries queries;
};

/// One head's columns of a matrix, from a token on.
struct Slab {
  const Matrix& matrix;
  std::int64_t token;
  std::int64_t head;
  std::int64_t head_dim;
};

__device__ __forceinline__ int patch_row(int i) { return (thread_in_block() / side_threads) + (i * side_threads); }
__device__ __forceinline__ int patch_column(int j) { return (thread_in_block() % side_threads) + (j * side_threads); }
__device__ __forceinline__ std::int64_t own_token() { return static_cast<std::int64_t>(blockIdx.x) * tile_size; }
__device__ __forceinline__ std::int64_t own_feature() { return static_cast<std::int64_t>(blockIdx.z) * tile_size; }

template <class Body>
__device__ __forceinline__ void for_patch(Body body) {
#pragma unroll
  for (int i = 0; i < patch_size; ++i) {
#pragma unroll
    for (int j = 0; j < patch_size; ++j) body(i, j);
  }
}

/// Calls body(row, column, place) for this thread's packs of a tile. The place is empty where the slab ends.
template <class Body>
__device__ __forceinline__ void for_tile_packs(const Slab& slab, std::int64_t feature, Body body) {
  constexpr int packs_in_row = tile_size / pack_size;
  const int column = (thread_in_block() % packs_in_row) * pack_size;
  const std::int64_t head_start = slab.head * slab.head_dim;
#pragma unroll 1
  for (int row = thread_in_block() / packs_in_row; row < tile_size; row += block_threads / packs_in_row) {
    const bool inside = slab.token + row < slab.matrix.rows && feature + column < slab.head_dim;
    body(row, column,
         inside ? place_at(slab.token + row, head_start + feature + column, head_start + slab.head_dim) : Place{});
  }
}

__device__ __forceinline__ void fill(Tile& tile, const Slab& slab, std::int64_t feature) {
  for_tile_packs(slab, feature, [&](int row, int column, Place place) {
    const Pack pack = load(slab.matrix, place);
    for_each_element([&](int i) { tile[row][column + i] = pack[i]; });
  });
}

__device__ __forceinline__ void spread(Tile& tile, const Patch& patch) {
  for_patch([&](int i, int j) { tile[patch_row(i)][patch_column(j)] = patch.at[i][j]; });
}

// Each of the next four functions has a barrier before it writes to shared memory, and one before it reads from it.

/// The dot products of a tile of a's tokens, by row, with a tile of b's, by column.
__device__ __forceinline__ Patch dot_products(Shared& shared, const Slab& a, const Slab& b) {
  Patch products;
  for (std::int64_t feature = 0; feature < a.head_dim; feature += tile_size) {
    __syncthreads();
    fill(shared.left, a, feature);
    fill(shared.right, b, feature);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < tile_size; ++k) {
      for_patch(
          [&](int i, int j) { products.at[i][j] += shared.left[patch_row(i)][k] * shared.right[patch_column(j)][k]; });
    }
  }
  return products;
}

/// sum += weights x this block's features of a tile of the slab's tokens.
__device__ __forceinline__ void add_weighted(Shared& shared, Patch& sum, const Patch& weights, const Slab& slab) {
  __syncthreads();
  spread(shared.left, weights);
  fill(shared.right, slab, own_feature());
  __syncthreads();
#pragma unroll 4
  for (int k = 0; k < tile_size; ++k) {
    for_patch([&](int i, int j) { sum.at[i][j] += shared.left[patch_row(i)][k] * shared.right[k][patch_column(j)]; });
  }
}

/// Stores this block's tile of a matrix.
__device__ __forceinline__ void store_tile(Shared& shared, const Patch& patch, const Matrix& matrix,
                                           std::int64_t head_dim) {
  __syncthreads();
  spread(shared.left, patch);
  __syncthreads();
  for_tile_packs({matrix, own_token(), blockIdx.y, head_dim}, own_feature(), [&](int row, int column, Place place) {
    Pack pack;
    for_each_element([&](int i) { pack[i] = shared.left[row][column + i]; });
    store(matrix, place, pack);
  });
}

/// The arguments, and what follows from them.
struct Problem : AttentionArgs {
  std::int64_t group;  ///< Query heads for each key head.
  std::uint32_t threshold;
  float kept_scale;

  /// It never falls as the query rises.
  [[nodiscard]] __device__ std::int64_t first_key(std::int64_t token) const {
    const std::int64_t earlier = positions[token];
    return token - (window != 0 && earlier >= window ? window - 1 : earlier);
  }
  [[nodiscard]] __device__ float& log_sum_exp_at(std::int64_t head, std::int64_t token) const {
    return static_cast<float*>(log_sum_exp.data)[(head * query.rows) + token];
  }
};

/// Describes a tile of queries; with an `out_gradient`, for the backward.
__device__ __forceinline__ void describe(Queries& queries, const Problem& problem, std::int64_t first_token,
                                         std::int64_t head, const Matrix& out_gradient) {
  constexpr int lanes = block_threads / tile_size;
  const int query = thread_in_block() / lanes;
  const std::int64_t token = first_token + query;
  const bool exists = token < problem.query.rows;
  const bool backward = exists && static_cast<bool>(out_gradient);
  const std::int64_t end = (head + 1) * problem.head_dim;
  float delta = 0;
  for (std::int64_t column = (head * problem.head_dim) + ((thread_in_block() % lanes) * pack_size);
       backward && column < end; column += lanes * pack_size) {
    const Pack out = load(problem.out, place_at(token, column, end));
    const Pack gradient = load(out_gradient, place_at(token, column, end));
    for_each_element([&](int i) { delta += out[i] * gradient[i]; });
  }
  delta = reduce_lanes(delta, lanes, Sum{});
  __syncthreads();
  if (thread_in_block() % lanes == 0) {
    const std::int64_t row = token / problem.sequence_length;
    const std::int64_t row_start = row * problem.sequence_length;
    const auto line =
        static_cast<std::uint64_t>(((problem.mask.first + head) * problem.sequence_length) + token - row_start);
    const bool drops = exists && problem.threshold != 0;
    queries.first_key[query] = exists ? problem.first_key(token) : token + 1;
    queries.row_start[query] = row_start;
    queries.mask_line[query] = drops ? dropout_line_key(problem.mask.row_keys[row], problem.mask.site, line) : 0;
    queries.log_sum_exp[query] = backward ? problem.log_sum_exp_at(head, token) : 0.0F;
    queries.delta[query] = delta;
  }
  __syncthreads();
}

/// One query of the described tile, which starts at `first_token`, and one key.
struct Pair {
  const Queries& queries;
  std::int64_t first_token;
  int query;
  std::int64_t key;

  [[nodiscard]] __device__ bool visible() const {
    return key >= queries.first_key[query] && key <= first_token + query;
  }

  /// What dropout multiplies the probability by.
  [[nodiscard]] __device__ float kept(const Problem& problem) const {
    const auto column = static_cast<std::uint32_t>(key - queries.row_start[query]);
    return dropout_bits(queries.mask_line[query], column) >= problem.threshold ? problem.kept_scale : 0.0F;
  }

  /// Turns query . key into the weight of the value, and out_gradient . value into the gradient of query . key.
  __device__ void differentiate(const Problem& problem, float& score, float& gradient) const {
    const float probability = visible() ? expf((score * problem.scale) - queries.log_sum_exp[query]) : 0.0F;
    const float factor = kept(problem);
    score = probability * factor;
    gradient = probability * ((gradient * factor) - queries.delta[query]) * problem.scale;
  }
};

/// The end of the keys that this block's queries see.
__device__ __forceinline__ std::int64_t end_of_keys(const Problem& problem) {
  return own_token() + tile_size < problem.query.rows ? own_token() + tile_size : problem.query.rows;
}

ZT_KERNEL attend(const __grid_constant__ Problem problem) {
  __shared__ Shared shared;
  const std::int64_t head = blockIdx.y;
  const std::int64_t kv_head = head / problem.group;
  const std::int64_t head_dim = problem.head_dim;
  describe(shared.queries, problem, own_token(), head, Matrix{});
  Patch out;
  float peak[patch_size] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  float sum[patch_size] = {};
  for (std::int64_t key = problem.first_key(own_token()); key < end_of_keys(problem); key += tile_size) {
    const auto pair = [&](int i, int j) {
      return Pair{shared.queries, own_token(), patch_row(i), key + patch_column(j)};
    };
    Patch scores =
        dot_products(shared, {problem.query, own_token(), head, head_dim}, {problem.key, key, kv_head, head_dim});
    for_patch(
        [&](int i, int j) { scores.at[i][j] = pair(i, j).visible() ? scores.at[i][j] * problem.scale : -INFINITY; });
#pragma unroll
    for (int i = 0; i < patch_size; ++i) {
      float new_peak = peak[i];
#pragma unroll
      for (int j = 0; j < patch_size; ++j) new_peak = fmaxf(new_peak, scores.at[i][j]);
      new_peak = reduce_lanes(new_peak, side_threads, Max{});
      const float shrink = expf(peak[i] - new_peak);
      peak[i] = new_peak;
      sum[i] *= shrink;
#pragma unroll
      for (int j = 0; j < patch_size; ++j) {
        const float weight = expf(scores.at[i][j] - new_peak);
        sum[i] += weight;
        scores.at[i][j] = weight * pair(i, j).kept(problem);
        out.at[i][j] *= shrink;
      }
    }
    add_weighted(shared, out, scores, {problem.value, key, kv_head, head_dim});
  }
#pragma unroll
  for (int i = 0; i < patch_size; ++i) {
    sum[i] = reduce_lanes(sum[i], side_threads, Sum{});
    const std::int64_t token = own_token() + patch_row(i);
    if (blockIdx.z == 0 && patch_column(0) == 0 && token < problem.query.rows) {
      problem.log_sum_exp_at(head, token) = peak[i] + logf(sum[i]);
    }
  }
  for_patch([&](int i, int j) { out.at[i][j] /= sum[i]; });
  store_tile(shared, out, problem.out, head_dim);
}

ZT_KERNEL query_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Matrix out_gradient,
                          const __grid_constant__ Matrix query_gradient) {
  __shared__ Shared shared;
  const std::int64_t head = blockIdx.y;
  const std::int64_t kv_head = head / problem.group;
  const std::int64_t head_dim = problem.head_dim;
  describe(shared.queries, problem, own_token(), head, out_gradient);
  Patch for_queries;
  for (std::int64_t key = problem.first_key(own_token()); key < end_of_keys(problem); key += tile_size) {
    const Slab keys{problem.key, key, kv_head, head_dim};
    Patch scores = dot_products(shared, {problem.query, own_token(), head, head_dim}, keys);
    Patch gradients =
        dot_products(shared, {out_gradient, own_token(), head, head_dim}, {problem.value, key, kv_head, head_dim});
    for_patch([&](int i, int j) {
      const Pair pair{shared.queries, own_token(), patch_row(i), key + patch_column(j)};
      pair.differentiate(problem, scores.at[i][j], gradients.at[i][j]);
    });
    add_weighted(shared, for_queries, gradients, keys);
  }
  store_tile(shared, for_queries, query_gradient, head_dim);
}

/// Here a tile's rows are keys and its columns queries, and the block's head is a key head.
ZT_KERNEL key_and_value_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Matrix out_gradient,
                                  const __grid_constant__ Matrix key_gradient,
                                  const __grid_constant__ Matrix value_gradient) {
  __shared__ Shared shared;
  const std::int64_t kv_head = blockIdx.y;
  const std::int64_t head_dim = problem.head_dim;
  Patch for_keys;
  Patch for_values;
  for (std::int64_t head = kv_head * problem.group; head < (kv_head + 1) * problem.group; ++head) {
    for (std::int64_t token = own_token();
         token < problem.query.rows && problem.first_key(token) < end_of_keys(problem); token += tile_size) {
      describe(shared.queries, problem, token, head, out_gradient);
      const Slab queries{problem.query, token, head, head_dim};
      const Slab out_gradients{out_gradient, token, head, head_dim};
      Patch scores = dot_products(shared, {problem.key, own_token(), kv_head, head_dim}, queries);
      Patch gradients = dot_products(shared, {problem.value, own_token(), kv_head, head_dim}, out_gradients);
      for_patch([&](int i, int j) {
        const Pair pair{shared.queries, token, patch_column(j), own_token() + patch_row(i)};
        pair.differentiate(problem, scores.at[i][j], gradients.at[i][j]);
      });
      add_weighted(shared, for_values, scores, out_gradients);
      add_weighted(shared, for_keys, gradients, queries);
    }
  }
  store_tile(shared, for_keys, key_gradient, head_dim);
  store_tile(shared, for_values, value_gradient, head_dim);
}

Problem problem_of(const AttentionArgs& args) {
  const float probability = args.mask.probability;
  return {args, args.query.columns / args.key.columns, dropout_threshold(probability), 1 / (1 - probability)};
}

Grid tiles_of(const Matrix& matrix, std::int64_t head_dim) {
  return {ceil_div(matrix.rows, tile_size), matrix.columns / head_dim, ceil_div(head_dim, tile_size)};
}

}  // namespace

template <>
void run(const Queue& queue, const AttentionArgs& args) {
  launch(queue, tiles_of(args.query, args.head_dim), attend, problem_of(args));
}

template <>
void run(const Queue& queue, const AttentionBackwardArgs& args) {
  const Problem problem = problem_of(args.forward);
  launch(queue, tiles_of(problem.query, problem.head_dim), query_gradients, problem, args.out_gradient,
         args.query_gradient);
  launch(queue, tiles_of(problem.key, problem.head_dim), key_and_value_gradients, problem, args.out_gradient,
         args.key_gradient, args.value_gradient);
}

}  // namespace zt::cuda
