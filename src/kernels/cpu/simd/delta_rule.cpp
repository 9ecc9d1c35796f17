// A thread takes a head through all of its chunks, so that the state stays in its cache.

#include "kernels/cpu/simd/product.hpp"
#include "kernels/delta_chunks.hpp"

HWY_BEFORE_NAMESPACE();
namespace zt::ZT_SIMD {
namespace {

struct OneThread {
  float* product_scratch;

  template <class Body>
  [[gnu::flatten]] static void each(int rows, int columns, const Body& body) {
    for (int i = 0; i < rows; ++i) {
#pragma omp simd
      for (int j = 0; j < columns; ++j) body(i, j);
    }
  }
  template <class Body>
  static void downwards(int rows, int columns, const Body& body) {
    each(rows, columns, body);
  }

  template <class Term, class Use>
  [[gnu::flatten]] static void row_sums(int rows, int columns, const Term& term, const Use& use) {
    for (int i = 0; i < rows; ++i) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int j = 0; j < columns; ++j) sum += term(i, j);
      use(i, sum);
    }
  }

  static void copy(const Matrix& from, const Matrix& into, bool adds) {
    if (!adds) return ZT_SIMD::copy(from, into);
    for (Index i = 0; i < from.rows; ++i) {
      const Row term = row_of(from, i);
      const Row sum = row_of(into, i);
      for_spans({0, from.columns}, [&](Span at) { sum.set(at, sum[at] + term[at]); });
    }
  }

  void multiply(const MatmulArgs& args) const { multiply_in_place(args, product_scratch); }

  /// Row i of the inverse is the unit row less A's row times the rows above. Rows have room for whole vectors.
  static void invert(delta::Floats a) {
    float factors[delta::chunk_tokens];
    for (int i = 0; i < a.rows; ++i) {
      std::copy_n(&a(i, 0), i, factors);
      std::fill_n(&a(i, 0), delta::chunk_tokens, 0.0F);
      for (int column = 0; column < i; column += lanes) {
        Vec even = all(0);
        Vec odd = all(0);
        for (int j = column; j < i; ++j) {
          const Vec next = hn::NegMulAdd(all(factors[j]), load(&a(j, column)), even);
          even = odd;
          odd = next;
        }
        store(even + odd, &a(i, column));
      }
      a(i, i) = 1;
    }
  }
};

/// Threads share out runs of `together` heads.
void run_heads(Workers& workers, const DeltaRuleArgs& args, Index together, const DeltaRuleBackwardArgs* backward) {
  const DeltaSizes& sizes = args.sizes;
  const DeltaSizes::Room room =
      backward == nullptr ? DeltaSizes::Room{1, 1, 0} : DeltaSizes::Room{sizes.chunks(), sizes.chunks(), 2};
  const Range columns{0, sizes.value_dim};
  workers.split(sizes.rows * sizes.value_heads / together, together * sizes.length * sizes.state_floats() / lanes,
                [&](Range runs, int part) {
                  OneThread crew{workers.scratch(
                      part, product_scratch_floats() + sizes.scratch_floats() + sizes.head_floats(room))};
                  float* const scratch = crew.product_scratch + product_scratch_floats();
                  for (Index item = runs.begin * together; item < runs.end * together; ++item) {
                    const delta::Head head{item / sizes.value_heads, item % sizes.value_heads, room,
                                           scratch + sizes.scratch_floats()};
                    for (Index index = 0; index < sizes.chunks(); ++index) {
                      const delta::Chunk chunk(crew, args, head, index, scratch);
                      chunk.mix();
                      chunk.advance(columns);
                    }
                    for (Index index = sizes.chunks() - 1; backward != nullptr && index >= 0; --index) {
                      const delta::Chunk chunk(crew, args, head, index, scratch);
                      chunk.retreat(*backward, columns);
                      chunk.differentiate(*backward);
                    }
                  }
                });
}

}  // namespace

template <>
void run(Workers& workers, const DeltaRuleArgs& args) {
  run_heads(workers, args, 1, nullptr);
}

template <>
void run(Workers& workers, const DeltaRuleBackwardArgs& args) {
  run_heads(workers, args.forward, args.forward.sizes.group(), &args);
}

}  // namespace zt::ZT_SIMD
HWY_AFTER_NAMESPACE();
