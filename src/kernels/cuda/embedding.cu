#include <algorithm>

#include "kernels/cuda/threads.cuh"
#include "kernels/ops/embedding.hpp"

namespace zt::cuda {
namespace {

/// Linking costs the square of the number of tokens, so long batches are taken in parts.
constexpr std::int64_t most_linked_tokens = 32768;
constexpr std::int32_t no_token = -1;

struct LookUp : EmbeddingArgs {
  __device__ void operator()(Place place) const {
    const std::int64_t index = part.row_in(table, indices[place.row]);
    store_or_add(rows, place, index < 0 ? Pack{} : load(table, in_row(index, place)), accumulate);
  }
};

/// The tokens with the same index, as lists in token order. Adding along them needs neither atomics nor a sort.
struct Chains {
  std::int32_t* next;
  std::int32_t* has_previous;  ///< Starts as zeros.
};

/// A warp looks for the next token with its own token's index.
ZT_KERNEL link_tokens(const std::int32_t* indices, int tokens, Chains chains) {
  const auto token = static_cast<int>(thread_in_grid() / warp_threads);
  const int lane = thread_in_block() % warp_threads;
  if (token >= tokens) return;
  const std::int32_t index = indices[token];
  int next = no_token;
  for (int first = token + 1; first < tokens && next == no_token; first += warp_threads) {
    const unsigned matches = __ballot_sync(whole_warp, first + lane < tokens && indices[first + lane] == index);
    if (matches != 0) next = first + __ffs(static_cast<int>(matches)) - 1;
  }
  if (lane != 0) return;
  chains.next[token] = next;
  if (next != no_token) chains.has_previous[next] = 1;
}

/// The first token of each chain adds up all of it.
struct AddChains : EmbeddingBackwardArgs {
  Chains chains;

  __device__ void operator()(Place place) const {
    const std::int64_t index = part.row_in(table, indices[place.row]);
    if (chains.has_previous[place.row] != 0 || index < 0 || indices[place.row] == padding_index) return;
    Pack sum;
    for (std::int64_t token = place.row; token != no_token; token = chains.next[token]) {
      sum += load(rows, in_row(token, place));
    }
    store_or_add(table, in_row(index, place), sum, true);
  }
};

struct Clear {
  Matrix matrix;

  __device__ void operator()(Place place) const { store(matrix, place, Pack{}); }
};

}  // namespace

template <>
void run(const Queue& queue, const EmbeddingArgs& args) {
  for_each_pack(queue, args.rows.rows, args.rows.columns, LookUp{args});
}

template <>
void run(const Queue& queue, const EmbeddingBackwardArgs& args) {
  if (!args.accumulate) for_each_pack(queue, args.table.rows, args.table.columns, Clear{args.table});
  const std::int64_t part_tokens = std::min(most_linked_tokens, queue.workspace.count / 2);
  auto* const links = static_cast<std::int32_t*>(queue.workspace.data);
  const Chains chains{links, links + part_tokens};
  for (std::int64_t first = 0; first < args.rows.rows; first += part_tokens) {
    const std::int64_t tokens = std::min(part_tokens, args.rows.rows - first);
    EmbeddingBackwardArgs part = args;
    part.rows = args.rows.block({first, first + tokens}, {0, args.rows.columns});
    part.indices += first;
    clear(queue, {chains.has_previous, DType::i32, tokens});
    launch(queue, {ceil_div(tokens, block_warps)}, link_tokens, part.indices, static_cast<int>(tokens), chains);
    for_each_pack(queue, tokens, args.rows.columns, AddChains{part, chains});
  }
}

}  // namespace zt::cuda
