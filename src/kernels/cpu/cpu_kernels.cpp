#include "kernels/cpu/cpu_kernels.hpp"

#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "kernels/cpu/routines.hpp"
#include "kernels/cpu/workers.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

struct InstructionSet {
  std::string_view name;
  const Routines* routines = nullptr;
};

/// The best first. The order is fixed, and never found by timing, so that a run gives the same bits every time.
std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const auto add_if = [&](std::int64_t target, std::string_view name, const Routines& routines) {
    if ((hwy::SupportedTargets() & target) != 0) sets.push_back({name, &routines});
  };
  add_if(HWY_AVX3_ZEN4, "AVX-512 BF16", avx512_bf16::routines);
  add_if(HWY_AVX3, "AVX-512", avx512::routines);
  // Intel's processors have the bf16 instruction too, but it is slower there than widening to fp32.
  if (sets.size() == 1) add_if(HWY_AVX3_SPR, "AVX-512 BF16", avx512_bf16::routines);
  add_if(HWY_AVX2, "AVX2", avx2::routines);
#endif
  sets.push_back({"portable", &portable::routines});
  return sets;
}

const Routines& routines_named(std::string_view name) {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  const auto found = std::ranges::find(sets, name.empty() ? chosen_instruction_set() : name, &InstructionSet::name);
  expect(found != sets.end(), "the instruction set is one of cpu_instruction_sets()");
  return *found->routines;
}

/// Whether each operand that is given has this shape.
bool shaped(std::int64_t rows, std::int64_t columns, std::initializer_list<Matrix> operands) {
  return std::ranges::all_of(operands, [&](const Matrix& operand) {
    return !operand || (operand.rows == rows && operand.columns == columns);
  });
}

bool shaped_like(const Matrix& model, std::initializer_list<Matrix> operands) {
  return shaped(model.rows, model.columns, operands);
}

bool within(const std::int32_t* indices, std::int64_t count, Range allowed) {
  return std::all_of(indices, indices + count,
                     [&](std::int32_t index) { return index >= allowed.begin && index < allowed.end; });
}

bool is_multiple(std::int64_t value, std::int64_t of) { return of > 0 && value % of == 0; }

void check(const EmbeddingArgs& args) {
  expect(args.rows.columns == args.table.columns, "embedded rows are as wide as their table");
  expect(within(args.indices, args.rows.rows, {0, args.table.rows}), "every index is in the embedding table");
}

void check(const AttentionArgs& args) {
  expect(is_multiple(args.key.columns, args.head_dim) && is_multiple(args.query.columns, args.key.columns),
         "query heads come in whole groups");
  expect(shaped_like(args.query, {args.out}) && shaped(args.query.rows, args.key.columns, {args.key, args.value}) &&
             shaped(args.query.columns / args.head_dim, args.query.rows, {args.log_sum_exp}),
         "attention's shapes agree");
  expect(args.sequence_length > 0 && args.log_sum_exp && args.log_sum_exp.dtype == DType::f32,
         "attention has a sequence length and room for its sums");
  expect(within(args.positions, args.query.rows, {0, INT32_MAX}), "no position is negative");
}

void check(const UpdateArgs& args) {
  const auto fits = [&](Elements state) { return state.data == nullptr || state.count == args.master.count; };
  expect(fits(args.weights) && fits(args.gradient) && fits(args.first_moment) && fits(args.second_moment),
         "an update's operands have one length");
  expect(args.master.dtype == DType::f32 && args.first_moment.dtype == DType::f32 &&
             args.second_moment.dtype == DType::f32,
         "master weights and moments are f32");
}

/// Checks the arguments, and hands them to one instruction set's routines.
class CpuKernels final : public Kernels {
 public:
  explicit CpuKernels(const CpuServices& services)
      : workers_(services), routines_(routines_named(services.instruction_set)) {}

  void matmul(const MatmulArgs& args) override {
    const std::int64_t rows = args.out.rows;
    const std::int64_t columns = args.out.columns;
    const std::int64_t depth = args.transpose_a ? args.a.rows : args.a.columns;
    expect((args.transpose_a ? shaped(depth, rows, {args.a}) : shaped(rows, depth, {args.a})) &&
               (args.transpose_b ? shaped(columns, depth, {args.b}) : shaped(depth, columns, {args.b})) &&
               shaped(1, columns, {args.bias}),
           "a product's shapes agree");
    routines_.matmul(workers_, args);
  }

  void combine(const CombineArgs& args) override {
    expect(shaped_like(args.out, {args.a, args.b}), "combined matrices have one shape");
    routines_.combine(workers_, args);
  }

  void column_sum(const ColumnSumArgs& args) override {
    expect(shaped(1, args.in.columns, {args.out}), "there is a sum for each column");
    routines_.column_sum(workers_, args);
  }

  void embedding(const EmbeddingArgs& args) override {
    check(args);
    routines_.embedding(workers_, args);
  }

  void embedding_backward(const EmbeddingArgs& args) override {
    check(args);
    if (!args.accumulate) zero_rows(args.table);
    routines_.embedding_backward(workers_, args);
  }

  void norm(const NormArgs& args) override {
    expect(is_multiple(args.in.columns, args.weight.columns) && shaped_like(args.weight, {args.bias}) &&
               shaped_like(args.in, {args.out, args.residual, args.sum}),
           "a norm's shapes agree");
    expect(!args.residual || args.sum, "a norm's residual comes with room for the sum");
    routines_.norm(workers_, args);
  }

  void norm_backward(const NormBackwardArgs& args) override {
    expect(is_multiple(args.in.columns, args.weight.columns) &&
               shaped_like(args.weight, {args.weight_gradient, args.bias_gradient}) &&
               shaped_like(args.in, {args.out_gradient, args.in_gradient, args.residual_gradient}),
           "a norm's shapes agree");
    routines_.norm_backward(workers_, args);
  }

  void rotary(const RotaryArgs& args) override {
    expect(shaped_like(args.in, {args.out}) && is_multiple(args.in.columns, args.table.columns) &&
               is_multiple(args.table.columns, 2),
           "rotated rows are whole heads of whole pairs");
    expect(within(args.positions, args.in.rows, {0, args.table.rows}), "every position is in the rotary table");
    routines_.rotary(workers_, args);
  }

  void activation(const ActivationArgs& args) override {
    expect(shaped_like(args.in, {args.out, args.factor}), "an activation's operands have one shape");
    routines_.activation(workers_, args);
  }

  void activation_backward(const ActivationBackwardArgs& args) override {
    expect(shaped_like(args.in, {args.out_gradient, args.in_gradient, args.factor, args.factor_gradient}),
           "an activation's operands have one shape");
    routines_.activation_backward(workers_, args);
  }

  void dropout(const DropoutArgs& args) override {
    expect(shaped_like(args.in, {args.out, args.residual}), "dropout's operands have one shape");
    expect(args.mask.probability == 0 || args.sequence_length > 0, "dropout has a sequence length");
    routines_.dropout(workers_, args);
  }

  void attention(const AttentionArgs& args) override {
    check(args);
    if (args.query.rows > 0) routines_.attention(workers_, args);
  }

  void attention_backward(const AttentionBackwardArgs& args) override {
    check(args.forward);
    expect(shaped_like(args.forward.query, {args.out_gradient, args.query_gradient}) &&
               shaped_like(args.forward.key, {args.key_gradient, args.value_gradient}),
           "attention's gradients have their operands' shapes");
    if (args.forward.query.rows > 0) routines_.attention_backward(workers_, args);
  }

  void cross_entropy(const CrossEntropyArgs& args) override {
    expect(within(args.labels, args.logits.rows, {INT32_MIN, args.logits.columns}), "every label has a logit");
    routines_.cross_entropy(workers_, args);
  }

  void add_squares(Elements values, double* total) override { *total += routines_.sum_of_squares(workers_, values); }

  void adamw(const UpdateArgs& args) override {
    check(args);
    routines_.adamw(workers_, args);
  }

  void sgd(const UpdateArgs& args) override {
    check(args);
    routines_.sgd(workers_, args);
  }

  void zero(Elements values) override {
    workers_.split(values.count, 1, [&](Range range, int /*part*/) {
      const Elements share = values.slice(range);
      if (share.count > 0) std::memset(share.data, 0, static_cast<std::size_t>(share.bytes()));
    });
  }

 private:
  void zero_rows(const Matrix& matrix) {
    const std::int64_t rows_at_once = matrix.stride == matrix.columns ? matrix.rows : 1;
    for (std::int64_t row = 0; row < matrix.rows; row += rows_at_once) {
      zero({matrix.block({row, row + 1}, {0, matrix.columns}).data, matrix.dtype, rows_at_once * matrix.columns});
    }
  }

  Workers workers_;
  const Routines& routines_;
};

}  // namespace

std::vector<std::string_view> cpu_instruction_sets() {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  std::vector<std::string_view> names(sets.size());
  std::ranges::transform(sets, names.begin(), &InstructionSet::name);
  return names;
}

std::string_view chosen_instruction_set() {
  const std::vector<std::string_view> sets = cpu_instruction_sets();
  const std::optional<std::string> asked = environment_variable("ZEROTRAIN_CPU_INSTRUCTIONS");
  for (const std::string_view set : sets) {
    if (!asked || lower_case(set) == lower_case(*asked)) return set;
  }
  throw InputError("ZEROTRAIN_CPU_INSTRUCTIONS: this processor cannot run {}; unset it, or choose one of {}",
                   shell_word(asked.value_or("")), fmt::join(sets, ", "));
}

std::unique_ptr<Kernels> make_cpu_kernels(const CpuServices& services) {
  return std::make_unique<CpuKernels>(services);
}

}  // namespace zt
