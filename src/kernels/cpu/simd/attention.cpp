// Blockwise causal attention, in memory that is linear in the sequence.
//
// Scores are held transposed, [keys, queries], with a query to each lane. So the softmax never sums across a vector,
// and the head's size only counts rows and steps, which may be any number. A tile of queries meets only the keys that
// one of them sees. Padding lanes and rows hold garbage, and no sum runs over them.

#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cpu/simd/simd.hpp"
#include "kernels/cpu/simd/tile.hpp"
#include "kernels/ops/attention.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

constexpr Index tile_queries = tile_columns;
constexpr Index block_keys = 96;
/// So many tiles, a band, meet a block of keys while it is in the cache.
constexpr Index band_tiles = 4;
constexpr Index band_queries = band_tiles * tile_queries;
constexpr Index scores_floats = (block_keys + tile_rows) * tile_queries;

/// Floats in scratch, and the distance between their rows.
struct Panel {
  float* data = nullptr;
  Index stride = 0;

  [[nodiscard]] Panel from_row(Index row) const { return {data + (row * stride), stride}; }
  [[nodiscard]] Matrix matrix(Index rows, Index columns) const { return {data, DType::f32, rows, columns, stride}; }
};

template <Index RowStep>
struct SmallProduct {
  template <Index Rows, Index Vectors>
  struct Kernel {
    static HWY_NOINLINE void run(Panel out, Panel left, Panel right, Index depth, bool accumulate) {
      Tile<Rows, Vectors> tile;
      for (Index step = 0; step < depth; ++step, left.data += left.stride, right.data += right.stride) {
        tile.template add_product<RowStep>(left.data, right.data);
      }
      tile.each([&](Index row, Index column, Vec sum) {
        float* const at = out.data + (row * out.stride) + column;
        store(accumulate ? sum + load(at) : sum, at);
      });
    }
  };
};

/// out[r, c] (+)= the sum over s of left.data[r * RowStep + s * left.stride] * right[s, c], rounded up to whole tiles.
template <Index RowStep = 1>
void multiply(Panel out, Panel left, Panel right, Index rows, Index columns, Index depth, bool accumulate) {
  for (Index row = 0; row < rows; row += tile_rows) {
    for (Index column = 0; column < columns; column += tile_columns) {
      run_tile<SmallProduct<RowStep>::template Kernel>(
          rows - row, columns - column, Panel{out.from_row(row).data + column, out.stride},
          Panel{left.data + (row * RowStep), left.stride}, Panel{right.data + column, right.stride}, depth, accumulate);
    }
  }
}

/// How the work is numbered. An item is a share of one head's bands in one sequence; a group's items share keys.
struct Shape {
  Index head_dim = 0;
  Index padded_dim = 0;
  Index length = 0;
  Index kv_heads = 0;
  Index heads_per_group = 0;
  Index groups = 0;
  Index shares = 1;  ///< Of a head. There are several only if there are too few heads for the threads.
  int parts = 1;

  Shape(const Workers& workers, const AttentionArgs& args)
      : head_dim(args.head_dim),
        padded_dim(round_up(head_dim, lanes)),
        length(std::min(args.sequence_length, args.query.rows)),
        kv_heads(args.key.columns / head_dim),
        heads_per_group(args.query.columns / args.key.columns),
        groups(ceil_div(args.query.rows, length) * kv_heads) {
    const Index heads = groups * heads_per_group;
    const Index most_shares = ceil_div(length, 2 * band_queries);
    parts = workers.parts_for(heads * most_shares, length * length * head_dim / (lanes * most_shares));
    shares = heads % parts == 0 ? 1 : std::min(most_shares, ceil_div(Index{4} * parts, heads));
  }

  [[nodiscard]] Index group_items() const { return heads_per_group * shares; }
  [[nodiscard]] Range items_of_part(int part) const { return share_of(groups * group_items(), part, parts); }
  [[nodiscard]] Range items_of_group(Index group) const { return {group * group_items(), (group + 1) * group_items()}; }
  [[nodiscard]] Range columns_of(Index head) const { return {head * head_dim, (head + 1) * head_dim}; }
  /// Later bands see more keys, so they are dealt forwards and backwards in turn.
  [[nodiscard]] Index share_of_band(Index band) const {
    return (band / shares) % 2 == 0 ? band % shares : shares - 1 - (band % shares);
  }
};

/// Up to tile_queries consecutive queries of one head. Queries and keys are counted from the start of their sequence.
struct QueryTile {
  Range queries;
  Range keys;         ///< Those that any query sees.
  Range common_keys;  ///< Those that every query sees.
  HWY_ALIGN std::uint32_t first_key[tile_queries];
  HWY_ALIGN std::uint32_t dropout_low[tile_queries];
  HWY_ALIGN std::uint32_t dropout_high[tile_queries];
  HWY_ALIGN float shift[tile_queries];  ///< Forward, the largest score so far; backward, the log of the sum.
  HWY_ALIGN float total[tile_queries];  ///< Forward, the sum of the weights; backward, out . out_gradient.
  Panel scaled_query;                   ///< [head_dim, queries]
  Panel result;                         ///< [head_dim, queries]: the output, or the query's gradient.
  Panel out_gradient;                   ///< [head_dim, queries]
  Panel query_rows;                     ///< [queries, head_dim]
  Panel out_gradient_rows;              ///< [queries, head_dim]
};

/// One thread's share of the forward, or with `backward` of the backward.
class Attention {
 public:
  Attention(Workers& workers, int part, const Shape& shape, const AttentionArgs& args,
            const AttentionBackwardArgs* backward)
      : shape_(shape), args_(args), backward_(backward), items_(shape.items_of_part(part)) {
    const Index dim = shape.padded_dim;
    const Index per_key = (round_up(shape.length, block_keys) + lanes) * dim;
    const Index per_tile = tile_queries * dim;
    const Index sums = backward == nullptr ? 0 : (shape.parts == 1 ? 2 : 4) * per_key;
    const Index needed =
        ((backward == nullptr ? 2 : 3) * per_key) + sums + (2 * scores_floats) + ((5 * band_tiles + 1) * per_tile);
    float* next = workers.scratch(part, needed);
    const auto take = [&](Index count, Index stride) { return Panel{std::exchange(next, next + count), stride}; };
    keys_transposed_ = take(per_key, block_keys);
    rows_ = take(per_key, dim);
    if (backward != nullptr) values_transposed_ = take(per_key, block_keys);
    sums_ = take(sums, dim);
    sums_rows_ = per_key / dim;
    scores_ = take(scores_floats, tile_queries);
    score_gradients_ = take(scores_floats, tile_queries);
    staging_ = take(per_tile, dim);
    for (QueryTile& tile : band_) {
      for (Panel* panel : {&tile.scaled_query, &tile.result, &tile.out_gradient}) *panel = take(per_tile, tile_queries);
      for (Panel* panel : {&tile.query_rows, &tile.out_gradient_rows}) *panel = take(per_tile, dim);
    }
  }

  void run() {
    for (Index group = first_group(); group * shape_.group_items() < items_.end; ++group) {
      const Range items = overlap(items_, shape_.items_of_group(group));
      enter(group);
      load_keys();
      for (Index item = items.begin; item < items.end; ++item) {
        head_ = (item / shape_.shares) % (shape_.kv_heads * shape_.heads_per_group);
        for (Index band = 0; band * band_queries < tokens_.size(); ++band) {
          if (shape_.share_of_band(band) == item % shape_.shares) run_band(band * band_queries);
        }
      }
      if (backward_ != nullptr && items == shape_.items_of_group(group)) store_key_gradients();
    }
  }

  /// If this part began a group that later parts finished, adds their sums to its own, and stores the result.
  void finish_last_group(Workers& workers, int part) {
    const Index group = (items_.end - 1) / shape_.group_items();
    const Range items = shape_.items_of_group(group);
    if (items.begin < items_.begin || items.end <= items_.end) return;
    enter(group);
    for (int later = part + 1; later < shape_.parts && shape_.items_of_part(later).begin < items.end; ++later) {
      const float* theirs = Attention(workers, later, shape_, args_, backward_).sums_.data;
      for (Index i = 0; i < 2 * sums_rows_ * sums_.stride; i += lanes) {
        store(load(key_sums_.data + i) + load(theirs + i), key_sums_.data + i);
      }
    }
    store_key_gradients();
  }

 private:
  [[nodiscard]] Index first_group() const { return items_.begin / shape_.group_items(); }

  void enter(Index group) {
    sequence_ = group / shape_.kv_heads;
    tokens_ = overlap({0, args_.query.rows}, {sequence_ * shape_.length, (sequence_ + 1) * shape_.length});
    kv_columns_ = shape_.columns_of(group % shape_.kv_heads);
    if (backward_ == nullptr) return;
    // The first group's sums are kept apart, because an earlier part may need them.
    key_sums_ = sums_.from_row(shape_.parts == 1 || group == first_group() ? 0 : 2 * sums_rows_);
    value_sums_ = key_sums_.from_row(sums_rows_);
  }

  /// Where the transposed copy of a key, or a value, begins. It is kept in blocks of [head_dim, block_keys].
  [[nodiscard]] Panel transposed(Panel blocks, Index key) const {
    return {blocks.from_row(key / block_keys * shape_.head_dim).data + (key % block_keys), block_keys};
  }

  void load_keys() {
    const Matrix keys = args_.key.block(tokens_, kv_columns_);
    const Matrix values = args_.value.block(tokens_, kv_columns_);
    for (Index key = 0; key < keys.rows; key += block_keys) {
      const Range block{key, std::min(keys.rows, key + block_keys)};
      transpose(keys.block(block, {0, keys.columns}), transposed(keys_transposed_, key).data, block_keys);
      if (backward_ == nullptr) continue;
      transpose(values.block(block, {0, keys.columns}), transposed(values_transposed_, key).data, block_keys);
    }
    copy(backward_ == nullptr ? values : keys, rows_.matrix(keys.rows, keys.columns));
    if (backward_ != nullptr) std::fill_n(key_sums_.data, 2 * sums_rows_ * sums_.stride, 0.0F);
  }

  void store_key_gradients() const {
    scale(key_sums_.data, tokens_.size() * key_sums_.stride, args_.scale);
    copy(key_sums_.matrix(tokens_.size(), shape_.head_dim), backward_->key_gradient.block(tokens_, kv_columns_));
    copy(value_sums_.matrix(tokens_.size(), shape_.head_dim), backward_->value_gradient.block(tokens_, kv_columns_));
  }

  static void scale(float* values, Index count, float factor) {
    for (Index i = 0; i < count; i += lanes) store(load(values + i) * all(factor), values + i);
  }

  void run_band(Index first_query) {
    const Index end_query = std::min(tokens_.size(), first_query + band_queries);
    const Index tiles = ceil_div(end_query - first_query, tile_queries);
    Index first_key = first_query;
    for (Index t = 0; t < tiles; ++t) {
      const Index first = first_query + (t * tile_queries);
      begin_tile(band_[t], {first, std::min(end_query, first + tile_queries)});
      first_key = std::min(first_key, band_[t].keys.begin);
    }
    for (Index key = first_key / block_keys * block_keys; key < end_query; key += block_keys) {
      for (Index t = 0; t < tiles; ++t) {
        const Range keys = overlap(band_[t].keys, {key, key + block_keys});
        if (keys.empty()) continue;
        multiply(scores_, transposed(keys_transposed_, keys.begin), band_[t].scaled_query, keys.size(), tile_queries,
                 shape_.head_dim, false);
        backward_ == nullptr ? forward_block(band_[t], keys) : backward_block(band_[t], keys);
      }
    }
    for (Index t = 0; t < tiles; ++t) finish_tile(band_[t]);
  }

  [[nodiscard]] Matrix block_of(const Matrix& matrix, const QueryTile& tile) const {
    return matrix.block(tile.queries.shifted(tokens_.begin), shape_.columns_of(head_));
  }
  [[nodiscard]] float* log_sums_of(const QueryTile& tile) const {
    return static_cast<float*>(row_of(args_.log_sum_exp, head_).data) + tokens_.begin + tile.queries.begin;
  }

  void find_keys(QueryTile& tile) const {
    tile.keys = tile.queries;
    tile.common_keys = {0, tile.queries.begin + 1};
    for (Index lane = 0; lane < tile_queries; ++lane) {
      const Index query = std::min(tile.queries.begin + lane, tile.queries.end - 1);
      const Index position = args_.positions[tokens_.begin + query];
      const Index first =
          std::max<Index>(0, query - (args_.window > 0 ? std::min(position, args_.window - 1) : position));
      tile.first_key[lane] = static_cast<std::uint32_t>(first);
      tile.keys.begin = std::min(tile.keys.begin, first);
      tile.common_keys.begin = std::max(tile.common_keys.begin, first);
      if (args_.mask.probability == 0) continue;
      const std::uint64_t key =
          dropout_line_key(args_.mask.row_keys[sequence_], args_.mask.site,
                           static_cast<std::uint64_t>(((args_.mask.first + head_) * args_.sequence_length) + query));
      tile.dropout_low[lane] = static_cast<std::uint32_t>(key);
      tile.dropout_high[lane] = static_cast<std::uint32_t>(key >> 32U);
    }
  }

  void begin_tile(QueryTile& tile, Range queries) const {
    const Index dim = shape_.head_dim;
    tile.queries = queries;
    find_keys(tile);
    transpose(block_of(args_.query, tile), tile.scaled_query.data, tile_queries);
    scale(tile.scaled_query.data, dim * tile_queries, args_.scale);
    std::fill_n(tile.result.data, dim * tile_queries, 0.0F);
    // Not minus infinity, or a query that sees nothing of its tile's first block would subtract that from itself.
    std::fill_n(tile.shift, tile_queries, std::numeric_limits<float>::lowest());
    std::fill_n(tile.total, tile_queries, 0.0F);
    if (backward_ == nullptr) return;

    std::copy_n(log_sums_of(tile), queries.size(), tile.shift);
    const Matrix gradient_rows = tile.out_gradient_rows.matrix(queries.size(), dim);
    copy(block_of(args_.query, tile), tile.query_rows.matrix(queries.size(), dim));
    copy(block_of(backward_->out_gradient, tile), gradient_rows);
    transpose(gradient_rows, tile.out_gradient.data, tile_queries);
    const Matrix out = block_of(args_.out, tile);
    for (Index query = 0; query < queries.size(); ++query) {
      const Row value = row_of(out, query);
      const Row gradient = row_of(gradient_rows, query);
      Vec sum = all(0);
      for_spans({0, dim}, [&](Span at) { sum = hn::MulAdd(value[at], gradient[at], sum); });
      tile.total[query] = sum_of(sum);
    }
  }

  /// Sets the scores of the keys that a query does not see to minus infinity.
  void hide_unseen(const QueryTile& tile, Range keys) const {
    for (Index key = keys.begin; key < keys.end; ++key) {
      if (key >= tile.common_keys.begin && key < tile.common_keys.end) continue;
      const Words index = all_words(static_cast<std::uint32_t>(key));
      for (Index lane = 0; lane < tile_queries; lane += lanes) {
        const Words query = hn::Iota(words, static_cast<std::uint32_t>(tile.queries.begin + lane));
        const Mask unseen =
            hn::RebindMask(floats, hn::Or(query < index, index < hn::Load(words, tile.first_key + lane)));
        float* const at = scores_.from_row(key - keys.begin).data + lane;
        store(hn::IfThenElse(unseen, all(-std::numeric_limits<float>::infinity()), load(at)), at);
      }
    }
  }

  /// Drops and rescales a block of weights, or of their gradients.
  void apply_dropout(const QueryTile& tile, Range keys, Panel block) const {
    if (args_.mask.probability == 0) return;
    const std::uint32_t threshold = dropout_threshold(args_.mask.probability);
    const Vec boost = all(1 / (1 - args_.mask.probability));
    for (Index lane = 0; lane < tile_queries; lane += lanes) {
      const Words low = hn::Load(words, tile.dropout_low + lane);
      const Words high = hn::Load(words, tile.dropout_high + lane);
      for (Index key = keys.begin; key < keys.end; ++key) {
        float* const at = block.from_row(key - keys.begin).data + lane;
        const Mask gone = dropped(low, high, all_words(static_cast<std::uint32_t>(key)), threshold);
        store(hn::IfThenZeroElse(gone, load(at) * boost), at);
      }
    }
  }

  void forward_block(QueryTile& tile, Range keys) const {
    hide_unseen(tile, keys);
    const Index count = keys.size() * tile_queries;
    const Index result_count = shape_.head_dim * tile_queries;
    for (Index lane = 0; lane < tile_queries; lane += lanes) {
      float* const scores = scores_.data + lane;
      float* const result = tile.result.data + lane;
      const Vec old_largest = load(tile.shift + lane);
      Vec largest = old_largest;
      Vec other = old_largest;
      for (Index i = 0; i < count; i += tile_queries) {
        const Vec next = hn::Max(other, load(scores + i));
        other = largest;
        largest = next;
      }
      largest = hn::Max(largest, other);
      Vec total = all(0);
      for (Index i = 0; i < count; i += tile_queries) {
        const Vec weight = exponential(load(scores + i) - largest);
        store(weight, scores + i);
        total += weight;
      }
      const Vec correction = exponential(old_largest - largest);
      store(largest, tile.shift + lane);
      store(hn::MulAdd(load(tile.total + lane), correction, total), tile.total + lane);
      for (Index i = 0; i < result_count; i += tile_queries) store(load(result + i) * correction, result + i);
    }
    apply_dropout(tile, keys, scores_);
    multiply(tile.result, rows_.from_row(keys.begin), scores_, shape_.head_dim, tile_queries, keys.size(), true);
  }

  void backward_block(const QueryTile& tile, Range keys) const {
    const Index dim = shape_.head_dim;
    hide_unseen(tile, keys);
    multiply(score_gradients_, transposed(values_transposed_, keys.begin), tile.out_gradient, keys.size(), tile_queries,
             dim, false);
    apply_dropout(tile, keys, score_gradients_);
    for (Index lane = 0; lane < tile_queries; lane += lanes) {
      float* const scores = scores_.data + lane;
      float* const gradients = score_gradients_.data + lane;
      const Vec log_sum = load(tile.shift + lane);
      const Vec mean_gradient = load(tile.total + lane);
      for (Index i = 0; i < keys.size() * tile_queries; i += tile_queries) {
        const Vec weight = exponential(load(scores + i) - log_sum);
        store(weight, scores + i);
        store(weight * (load(gradients + i) - mean_gradient), gradients + i);
      }
    }
    apply_dropout(tile, keys, scores_);
    // A tile's extra rows are added to the next keys' sums, so they must be zero.
    for (const Panel block : {scores_, score_gradients_}) {
      std::fill(block.from_row(keys.size()).data, block.from_row(round_up(keys.size(), tile_row_unit)).data, 0.0F);
    }
    const Index queries = tile.queries.size();
    multiply<tile_queries>(value_sums_.from_row(keys.begin), {scores_.data, 1}, tile.out_gradient_rows, keys.size(),
                           dim, queries, true);
    multiply<tile_queries>(key_sums_.from_row(keys.begin), {score_gradients_.data, 1}, tile.query_rows, keys.size(),
                           dim, queries, true);
    multiply(tile.result, rows_.from_row(keys.begin), score_gradients_, dim, tile_queries, keys.size(), true);
  }

  void finish_tile(const QueryTile& tile) const {
    const Index queries = tile.queries.size();
    transpose(tile.result.matrix(shape_.head_dim, queries), staging_.data, staging_.stride);
    const Matrix into = block_of(backward_ == nullptr ? args_.out : backward_->query_gradient, tile);
    for (Index query = 0; query < queries; ++query) {
      const Vec factor = all(backward_ == nullptr ? 1 / tile.total[query] : args_.scale);
      const float* const values = staging_.from_row(query).data;
      const Row row = row_of(into, query);
      for_spans({0, into.columns}, [&](Span at) { row.set(at, load(values + at.first) * factor); });
    }
    if (backward_ != nullptr) return;
    float* const log_sums = log_sums_of(tile);
    for (Index query = 0; query < queries; ++query) log_sums[query] = tile.shift[query] + std::log(tile.total[query]);
  }

  QueryTile band_[band_tiles];
  const Shape& shape_;
  const AttentionArgs& args_;
  const AttentionBackwardArgs* backward_;
  Range items_;

  Index sequence_ = 0;
  Index head_ = 0;
  Range tokens_;
  Range kv_columns_;

  Panel keys_transposed_;
  Panel values_transposed_;
  Panel rows_;  ///< [keys, head_dim]: forward the values, and backward the keys.
  Panel sums_;  ///< The gradients of keys and values: those of the first group, then those of a later one.
  Index sums_rows_ = 0;
  Panel key_sums_;
  Panel value_sums_;
  Panel scores_;
  Panel score_gradients_;
  Panel staging_;
};

}  // namespace

template <>
void run(Workers& workers, const AttentionArgs& args) {
  if (args.query.rows == 0) return;
  const Shape shape(workers, args);
  workers.run(shape.parts, [&](int part) { Attention(workers, part, shape, args, nullptr).run(); });
}

template <>
void run(Workers& workers, const AttentionBackwardArgs& args) {
  if (args.forward.query.rows == 0) return;
  const Shape shape(workers, args.forward);
  workers.run(shape.parts, [&](int part) { Attention(workers, part, shape, args.forward, &args).run(); });
  workers.run(shape.parts,
              [&](int part) { Attention(workers, part, shape, args.forward, &args).finish_last_group(workers, part); });
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
