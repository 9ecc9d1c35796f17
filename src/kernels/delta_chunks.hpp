#pragma once

// The gated delta rule in chunks of tokens, so that its work is matrix products. It is written once, for a `Crew`: one
// thread of a CPU, or one block of a GPU.
//
// Within a chunk, let D[i, j] be the share of token j's write that is left at token i, e[i] that of the state S with
// which the chunk begins, f[j] = D[last, j], and b the strengths. A token that begins an example keeps nothing, so
// those are 0 across examples. With A = b K K' . D below the diagonal, and P = Q K' . D:
//
//     U = (I + A)^-1 b (V - e K S)        out = e Q S + P U        the next S = e[last] S + K' f U
//
// A Crew has these, each of which is complete when it returns:
//     each(rows, columns, body)        calls body(i, j), in any order
//     downwards(rows, columns, body)   the same, but within a column in the order of i
//     row_sums(rows, columns, term, use)   calls use(i, the sum over j of term(i, j))
//     copy(from, into, adds), multiply(MatmulArgs), and invert(A), which leaves (I + A)^-1

#include <cmath>

#include "kernels/ops/delta_rule.hpp"
#include "kernels/ops/product.hpp"

namespace zt::delta {

inline constexpr int chunk_tokens = DeltaSizes::chunk;

/// A matrix of floats.
struct Floats {
  float* data;
  int rows, columns, stride;

  ZT_IN_KERNEL float& operator()(int row, int column = 0) const { return data[(row * stride) + column]; }
  ZT_IN_KERNEL operator Matrix() const { return {data, DType::f32, rows, columns, stride}; }
  [[nodiscard]] ZT_IN_KERNEL Floats only(Range kept) const {
    return {data + kept.begin, rows, static_cast<int>(kept.size()), stride};
  }
};

/// Hands out dense matrices of up to `most_rows`.
struct Shelf {
  float* next;

  ZT_IN_KERNEL Floats take(int rows, std::int64_t columns, std::int64_t most_rows = chunk_tokens) {
    const Floats taken{next, rows, static_cast<int>(columns), static_cast<int>(columns)};
    next += most_rows * columns;
    return taken;
  }
};

/// One value head of one row, and where it keeps what later steps need.
struct Head {
  std::int64_t row;
  std::int64_t index;
  DeltaSizes::Room room;
  float* memory;
};

/// The steps for one chunk of one head. Forward they are `mix` and `advance`; backward, after those for all chunks,
/// `retreat` and `differentiate`. `advance` and `retreat` follow the order of the chunks, for any of the state's
/// columns.
template <class Crew>
class Chunk {
 public:
  ZT_IN_KERNEL Chunk(Crew& crew, const DeltaRuleArgs& args, Head head, std::int64_t index, float* scratch)
      : crew_(crew),
        args_(args),
        head_(head),
        index_(index),
        scratch_(scratch),
        first_((head.row * args.sizes.length) + (index * chunk_tokens)),
        n_(static_cast<int>(is_last() ? args.sizes.length - (index * chunk_tokens) : chunk_tokens)),
        mixes_(head.memory + (index % head.room.mixes * DeltaSizes::mix_floats)) {}

  /// Finds how the chunk's tokens act on each other, which needs no state.
  ZT_IN_KERNEL void mix() const {
    const Floats b = strengths(), kept = shares_kept(), e = from_state(), f = to_state(), t = inverse(), p = scores();
    crew_.copy(of_head(args_.strength), b, false);
    crew_.copy(of_head(args_.log_decay), kept, false);
    const std::int32_t* const positions = args_.positions + first_;
    crew_.each(1, n_, [&](int, int i) { kept(i) = positions[i] == 0 ? 0.0F : expf(kept(i)); });
    const Floats d = decays(Shelf{scratch_}.take(n_, n_));
    crew_.each(1, n_, [&](int, int i) {
      e(i) = d(i, 0) * kept(0);
      f(i) = d(n_ - 1, i);
    });
    product(p, of_keys(args_.query), false, of_keys(args_.key), true);
    product(t, of_keys(args_.key), false, of_keys(args_.key), true);
    crew_.each(n_, n_, [&](int i, int j) {
      p(i, j) *= d(i, j);
      t(i, j) *= j < i ? d(i, j) * b(i) : 0.0F;
    });
    crew_.invert(t);
  }

  /// Finds U, the output if it is wanted, and the next chunk's state.
  ZT_IN_KERNEL void advance(Range columns) const {
    const Floats b = strengths(), e = from_state(), f = to_state();
    const Floats s = state(index_).only(columns), u = writes().only(columns);
    Shelf shelf{scratch_};
    const Floats x = shelf.take(n_, columns.size()), v = shelf.take(n_, columns.size());
    if (index_ == 0) crew_.each(s.rows, s.columns, [&](int i, int j) { s(i, j) = 0; });
    crew_.copy(of_values(args_.value, columns), v, false);
    product(x, of_keys(args_.key), false, s, false);
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) = b(i) * (v(i, j) - (e(i) * x(i, j))); });
    product(u, inverse(), false, x, false);
    if (args_.out) {
      product(x, of_keys(args_.query), false, s, false);
      crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) *= e(i); });
      product(x, scores(), false, u, false, true);
      crew_.copy(x, of_values(args_.out, columns), false);
    }
    if (is_last()) return;
    const Floats next = state(index_ + 1).only(columns);
    const float left = e(n_ - 1);
    crew_.each(s.rows, s.columns, [&](int i, int j) { next(i, j) = left * s(i, j); });
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) = f(i) * u(i, j); });
    product(next, of_keys(args_.key), true, x, false, true);
  }

  /// Finds the gradients of R = b (V - e K S), and of the state with which the chunk before ends.
  ZT_IN_KERNEL void retreat(const DeltaRuleBackwardArgs& back, Range columns) const {
    const Floats b = strengths(), e = from_state(), f = to_state();
    const Floats ds = state_gradient(index_).only(columns), dr = right_gradient().only(columns);
    const Floats x = Shelf{scratch_}.take(n_, columns.size());
    const Matrix for_out = of_values(back.out_gradient, columns);
    if (is_last()) crew_.each(ds.rows, ds.columns, [&](int i, int j) { ds(i, j) = 0; });
    product(x, of_keys(args_.key), false, ds, false);
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) *= f(i); });
    product(x, scores(), true, for_out, false, true);
    product(dr, inverse(), true, x, false);
    if (index_ == 0) return;
    const Floats earlier = state_gradient(index_ - 1).only(columns);
    const float left = e(n_ - 1);
    crew_.each(ds.rows, ds.columns, [&](int i, int j) { earlier(i, j) = left * ds(i, j); });
    crew_.copy(for_out, x, false);
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) *= e(i); });
    product(earlier, of_keys(args_.query), true, x, false, true);
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) = -b(i) * e(i) * dr(i, j); });
    product(earlier, of_keys(args_.key), true, x, false, true);
  }

  /// Writes the operands' gradients. Heads that share a key head must come in their order, since they add up.
  ZT_IN_KERNEL void differentiate(const DeltaRuleBackwardArgs& back) const {
    Shelf shelf{scratch_};
    const Terms terms{shelf.take(n_, n_), shelf.take(n_, n_), shelf.take(n_, n_),
                      shelf.take(n_, 1),  shelf.take(n_, 1),  shelf.take(n_, 1)};
    within_chunk(back, terms, shelf);
    for_values(back, terms, shelf);
    for_queries_and_keys(back, terms, shelf);
    for_decays(back, terms, shelf);
    crew_.copy(terms.strengths, of_head(back.strength_gradient), false);
  }

 private:
  /// Gradients, on their way from one part of `differentiate` to the next.
  struct Terms {
    Floats query_keys;  ///< Of Q K'.
    Floats key_keys;    ///< Of K K', for both of its factors.
    Floats log_d;       ///< Of the logarithms of D, e and f.
    Floats log_e;
    Floats log_f;
    Floats strengths;
  };

  ZT_IN_KERNEL void within_chunk(const DeltaRuleBackwardArgs& back, const Terms& terms, Shelf shelf) const {
    const Floats b = strengths(), p = scores(), dp = terms.query_keys, kk = terms.log_d;
    const Floats d = decays(terms.key_keys), minus_da = shelf.take(n_, n_);
    product(dp, of_values(back.out_gradient, all_columns()), false, writes(), true);
    product(minus_da, right_gradient(), false, writes(), true);
    product(kk, of_keys(args_.key), false, of_keys(args_.key), true);
    crew_.each(n_, n_, [&](int i, int j) { minus_da(i, j) *= j < i ? d(i, j) : 0.0F; });
    crew_.row_sums(
        n_, n_, [&](int i, int j) { return minus_da(i, j) * kk(i, j); },
        [&](int i, float sum) { terms.strengths(i) = -sum; });
    crew_.each(n_, n_, [&](int i, int j) {
      minus_da(i, j) *= b(i);
      terms.log_d(i, j) = (dp(i, j) * p(i, j)) - (minus_da(i, j) * kk(i, j));
      dp(i, j) *= d(i, j);
    });
    crew_.each(n_, n_, [&](int i, int j) { terms.key_keys(i, j) = -minus_da(i, j) - minus_da(j, i); });
  }

  ZT_IN_KERNEL void for_values(const DeltaRuleBackwardArgs& back, const Terms& terms, Shelf shelf) const {
    const Floats b = strengths(), dr = right_gradient(), v = shelf.take(n_, args_.sizes.value_dim);
    crew_.copy(of_values(args_.value, all_columns()), v, false);
    crew_.row_sums(
        n_, v.columns, [&](int i, int j) { return dr(i, j) * v(i, j); },
        [&](int i, float sum) { terms.strengths(i) += sum; });
    crew_.each(n_, v.columns, [&](int i, int j) { v(i, j) = b(i) * dr(i, j); });
    crew_.copy(v, of_values(back.value_gradient, all_columns()), false);
  }

  ZT_IN_KERNEL void for_queries_and_keys(const DeltaRuleBackwardArgs& back, const Terms& terms, Shelf shelf) const {
    const Floats b = strengths(), e = from_state(), f = to_state();
    const std::int64_t dim = args_.sizes.key_dim;
    const Floats own = shelf.take(n_, dim), x = shelf.take(n_, dim), y = shelf.take(n_, dim);
    const bool adds = head_.index % args_.sizes.group() > 0;
    const auto dots = [&](const Floats& other, const auto& use) {
      crew_.row_sums(n_, own.columns, [&](int i, int j) { return own(i, j) * other(i, j); }, use);
    };
    crew_.copy(of_keys(args_.query), own, false);
    product(x, of_values(back.out_gradient, all_columns()), false, state(index_), true);
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) *= e(i); });
    dots(x, [&](int i, float sum) { terms.log_e(i) = sum; });
    product(x, terms.query_keys, false, of_keys(args_.key), false, true);
    crew_.copy(x, of_keys(back.query_gradient), adds);

    crew_.copy(of_keys(args_.key), own, false);
    product(x, right_gradient(), false, state(index_), true);
    product(y, writes(), false, state_gradient(index_), true);
    dots(x, [&](int i, float sum) {
      terms.strengths(i) -= e(i) * sum;
      terms.log_e(i) -= b(i) * e(i) * sum;
    });
    dots(y, [&](int i, float sum) { terms.log_f(i) = f(i) * sum; });
    crew_.each(n_, x.columns, [&](int i, int j) { x(i, j) = (f(i) * y(i, j)) - (b(i) * e(i) * x(i, j)); });
    product(x, terms.query_keys, true, of_keys(args_.query), false, true);
    product(x, terms.key_keys, false, own, false, true);
    crew_.copy(x, of_keys(back.key_gradient), adds);
  }

  /// Token i's decay is a factor of all that passes from before i to i or later. No term is added to be taken away
  /// again.
  ZT_IN_KERNEL void for_decays(const DeltaRuleBackwardArgs& back, const Terms& terms, Shelf shelf) const {
    const Floats s = state(index_), ds = state_gradient(index_), g = terms.log_d;
    const Floats result = shelf.take(n_, 1), by_row = shelf.take(s.rows, 1, s.rows);
    const int last = n_ - 1;
    const float left = from_state()(last);
    crew_.row_sums(
        s.rows, s.columns, [&](int i, int j) { return s(i, j) * ds(i, j); },
        [&](int i, float sum) { by_row(i) = sum; });
    crew_.row_sums(
        1, s.rows, [&](int, int j) { return by_row(j); }, [&](int, float sum) { terms.log_e(last) += left * sum; });
    crew_.each(1, n_, [&](int, int j) { g(last, j) += terms.log_f(j); });
    crew_.downwards(last, n_, [&](int i, int j) { g(last - 1 - i, j) += g(last - i, j); });
    crew_.row_sums(
        n_, n_,
        [&](int i, int j) {
          const float between_tokens = g(i, j);
          const float from_before = terms.log_e(j);
          return j < i ? between_tokens : from_before;
        },
        [&](int i, float sum) { result(i) = sum; });
    crew_.copy(result, of_head(back.log_decay_gradient), false);
  }

  /// Fills in D, by products, which keeps the precision that differences of summed logarithms would lose.
  [[nodiscard]] ZT_IN_KERNEL Floats decays(Floats d) const {
    const Floats kept = shares_kept();
    crew_.each(1, n_, [&](int, int j) { d(0, j) = j == 0 ? 1.0F : 0.0F; });
    crew_.downwards(n_ - 1, n_,
                    [&](int i, int j) { d(i + 1, j) = (d(i, j) * kept(i + 1)) + (j == i + 1 ? 1.0F : 0.0F); });
    return d;
  }

  ZT_IN_KERNEL void product(const Matrix& out, const Matrix& a, bool transpose_a, const Matrix& b, bool transpose_b,
                            bool adds = false) const {
    crew_.multiply({out, a, b, transpose_a, transpose_b, adds});
  }

  [[nodiscard]] ZT_IN_KERNEL bool is_last() const { return index_ + 1 == args_.sizes.chunks(); }
  [[nodiscard]] ZT_IN_KERNEL Range all_columns() const { return {0, args_.sizes.value_dim}; }
  [[nodiscard]] ZT_IN_KERNEL Matrix of_head(const Matrix& matrix) const {
    return matrix.block({first_, first_ + n_}, {head_.index, head_.index + 1});
  }
  [[nodiscard]] ZT_IN_KERNEL Matrix of_values(const Matrix& matrix, Range columns) const {
    return matrix.block({first_, first_ + n_}, columns.shifted(head_.index * args_.sizes.value_dim));
  }
  [[nodiscard]] ZT_IN_KERNEL Matrix of_keys(const Matrix& matrix) const {
    const std::int64_t dim = args_.sizes.key_dim;
    return matrix.block({first_, first_ + n_}, Range{0, dim}.shifted(head_.index / args_.sizes.group() * dim));
  }

  [[nodiscard]] ZT_IN_KERNEL Floats vector(std::int64_t which) const {
    return {mixes_ + (which * chunk_tokens), n_, 1, 1};
  }
  [[nodiscard]] ZT_IN_KERNEL Floats strengths() const { return vector(0); }
  [[nodiscard]] ZT_IN_KERNEL Floats shares_kept() const { return vector(1); }
  [[nodiscard]] ZT_IN_KERNEL Floats from_state() const { return vector(2); }
  [[nodiscard]] ZT_IN_KERNEL Floats to_state() const { return vector(3); }
  [[nodiscard]] ZT_IN_KERNEL Floats inverse() const { return {vector(4).data, n_, n_, chunk_tokens}; }
  [[nodiscard]] ZT_IN_KERNEL Floats scores() const { return {vector(4 + chunk_tokens).data, n_, n_, chunk_tokens}; }

  /// A slot holds a state, or a state's gradient, and after it a row for each token.
  [[nodiscard]] ZT_IN_KERNEL Floats slot(std::int64_t which) const {
    const DeltaSizes& sizes = args_.sizes;
    float* const data = head_.memory + (head_.room.mixes * DeltaSizes::mix_floats) + (which * sizes.state_floats());
    return Shelf{data}.take(static_cast<int>(sizes.key_dim), sizes.value_dim);
  }
  [[nodiscard]] ZT_IN_KERNEL Floats after(Floats in_slot) const {
    return {&in_slot(in_slot.rows), n_, in_slot.columns, in_slot.stride};
  }
  /// As the chunk begins.
  [[nodiscard]] ZT_IN_KERNEL Floats state(std::int64_t chunk) const { return slot(chunk % head_.room.states); }
  /// As the chunk ends.
  [[nodiscard]] ZT_IN_KERNEL Floats state_gradient(std::int64_t chunk) const {
    return slot(head_.room.states + (chunk % head_.room.gradients));
  }
  [[nodiscard]] ZT_IN_KERNEL Floats writes() const { return after(state(index_)); }
  [[nodiscard]] ZT_IN_KERNEL Floats right_gradient() const { return after(state_gradient(index_)); }

  Crew& crew_;
  const DeltaRuleArgs& args_;
  Head head_;
  std::int64_t index_;
  float* scratch_;
  std::int64_t first_;  ///< Its first token.
  int n_;               ///< How many it has.
  float* mixes_;
};

}  // namespace zt::delta
