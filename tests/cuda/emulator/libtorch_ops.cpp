// CPU versions of the CUDA-only LibTorch ops that the GPU path calls. They demand what LibTorch 2.10's own demand of
// their arguments, lay out their results alike, and round where those round. Arguments are read by their schema's
// names.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <functional>
#include <limits>
#include <map>

namespace {

using at::Tensor;
constexpr float infinity = std::numeric_limits<float>::infinity();

/// A boxed call: it takes the arguments off the stack, where results then go.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::Stack* stack)
      : schema_(op.schema()), arguments_(torch::jit::pop(*stack, schema_.arguments().size())) {}

  const c10::IValue& operator[](const char* name) const {
    return arguments_.at(schema_.argumentIndexWithName(name).value());
  }

  [[nodiscard]] Tensor aligned(const char* name, int dimensions) const {
    const Tensor& tensor = (*this)[name].toTensor();
    TORCH_CHECK(tensor.dim() == dimensions && tensor.stride(-1) == 1, name, " has the wrong layout");
    bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 16 == 0;
    for (int i = 0; i + 1 < dimensions; ++i) aligned = aligned && tensor.stride(i) * tensor.element_size() % 16 == 0;
    TORCH_CHECK(aligned, name, " is not aligned");
    return tensor;
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::Stack arguments_;
};

/// One sequence, as [tokens, heads, head_dim].
struct Sequence {
  Tensor query, key, value;
  double scale;
  std::int64_t keys_to_the_left;  ///< -1 for all.

  /// [heads, tokens, head_dim], in fp32.
  [[nodiscard]] Tensor by_head(const Tensor& x) const {
    return x.to(at::kFloat).repeat_interleave(query.size(1) / x.size(1), 1).transpose(0, 1);
  }
  [[nodiscard]] Tensor rounded(const Tensor& x) const { return x.to(query.scalar_type()).to(at::kFloat); }

  [[nodiscard]] Tensor scores() const {
    const Tensor all = by_head(query).matmul(by_head(key).mT()).mul(scale);
    const Tensor visible = all.new_ones(all.sizes(), at::kBool).tril();
    return all.masked_fill((keys_to_the_left < 0 ? visible : visible.triu(-keys_to_the_left)).logical_not(), -infinity);
  }

  void forward(const Tensor& out, const Tensor& log_sum_exp) const {
    log_sum_exp.copy_(scores().logsumexp(-1));
    out.copy_(rounded(scores().softmax(-1)).matmul(by_head(value)).transpose(0, 1));
  }

  void backward(const Tensor& out, const Tensor& log_sum_exp, const Tensor& for_out, const Tensor& for_query,
                const Tensor& for_key, const Tensor& for_value) const {
    const Tensor weights = scores().sub(log_sum_exp.unsqueeze(-1)).exp();
    const Tensor delta = by_head(for_out).mul(by_head(out)).sum(-1, true);
    const Tensor for_scores = rounded(weights.mul(by_head(for_out).matmul(by_head(value).mT()).sub(delta))).mul(scale);
    const auto store = [&](const Tensor& gradient, const Tensor& into) {
      into.copy_(rounded(gradient).transpose(0, 1).unflatten(1, {into.size(1), -1}).sum(2));
    };
    store(for_scores.matmul(by_head(key)), for_query);
    store(for_scores.mT().matmul(by_head(query)), for_key);
    store(rounded(weights).mT().matmul(by_head(for_out)), for_value);
  }
};

/// LibTorch makes these results with empty_like.
Tensor unwritten(const Tensor& like) { return at::empty_like(like).fill_(std::numeric_limits<float>::quiet_NaN()); }
Tensor unwritten_elsewhere(const Tensor& like) {
  return like.new_full(like.sizes(), std::numeric_limits<float>::quiet_NaN());
}

/// Picks one sequence's part of a tensor that is laid out as the query is, or as the log-sum-exp.
struct Part {
  std::function<Tensor(const Tensor&)> of, of_statistic;
};

/// Calls body(sequence, part) for each row, or for each segment that is not empty.
template <class Body>
void for_sequences(const Call& call, bool cudnn, Body body) {
  const c10::IValue& given = call["cum_seq_q"];
  const Tensor bounds = given.isTensor() ? given.toTensor() : Tensor();
  const int dimensions = bounds.defined() ? 3 : 4;
  const Tensor query = call.aligned("query", dimensions);
  TORCH_CHECK(query.element_size() == 2 && query.size(-1) % 8 == 0 && query.size(-1) <= (cudnn ? 128 : 256));
  TORCH_CHECK(call["is_causal"].toBool() && call["dropout_p"].toDouble() == 0 && call["max_q"].toInt() > 1);
  const auto run = [&](const Part& part) {
    const Sequence sequence{part.of(query), part.of(call.aligned("key", dimensions)),
                            part.of(call.aligned("value", dimensions)), call["scale"].toDouble(),
                            cudnn ? -1 : call["window_size_left"].toInt()};
    TORCH_CHECK(sequence.query.size(0) <= call["max_q"].toInt() && sequence.query.size(0) <= call["max_k"].toInt());
    body(sequence, part);
  };
  for (std::int64_t row = 0; !bounds.defined() && row < query.size(0); ++row) {
    run({[&](const Tensor& x) { return cudnn ? x[row].transpose(0, 1) : x[row]; },
         [&](const Tensor& x) { return cudnn ? x[row].select(2, 0) : x[row]; }});
  }
  if (!bounds.defined()) return;
  TORCH_CHECK(!cudnn && bounds.scalar_type() == at::kInt && bounds.equal(call["cum_seq_k"].toTensor()));
  TORCH_CHECK(bounds[0].item<int>() == 0 && bounds[-1].item<int>() == query.size(0));
  for (std::int64_t segment = 0; segment + 1 < bounds.numel(); ++segment) {
    const std::int64_t first = bounds[segment].item<int>();
    const std::int64_t tokens = bounds[segment + 1].item<int>() - first;
    if (tokens == 0) continue;
    run({[&](const Tensor& x) { return x.narrow(0, first, tokens); },
         [&](const Tensor& x) { return x.narrow(1, first, tokens); }});
  }
}

/// LibTorch keeps a plan of cuDNN's for each shape and stride of the operands, with the strides of the first results.
void require_the_planned_strides(const Call& call, const std::vector<Tensor>& results) {
  static std::map<std::string, std::string> plans;
  std::string key = std::to_string(results.size());
  std::string strides;
  for (const char* name : {"query", "key", "value"})
    key += c10::str(call[name].toTensor().sizes(), call[name].toTensor().strides());
  for (const Tensor& result : results) strides += c10::str(result.strides());
  TORCH_CHECK(plans.try_emplace(key, strides).first->second == strides, "the plan is for other strides");
}

template <bool cudnn>
void fused_forward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  const Tensor out = unwritten(call["query"].toTensor());
  std::vector<std::int64_t> sizes{out.size(1), out.size(0)};
  if (out.dim() == 4) sizes = {out.size(0), out.size(2), out.size(1)};
  if (cudnn) sizes = {out.size(0), out.size(1), out.size(2), 1};
  if (cudnn) require_the_planned_strides(call, {out});
  const Tensor log_sum_exp = out.new_empty(sizes, at::kFloat);
  for_sequences(call, cudnn, [&](const Sequence& sequence, const Part& part) {
    sequence.forward(part.of(out), part.of_statistic(log_sum_exp));
  });
  torch::jit::push(*stack, out, log_sum_exp, Tensor(), Tensor());
  if (cudnn) torch::jit::push(*stack, out.size(2), out.size(2), Tensor(), Tensor());
  torch::jit::push(*stack, Tensor());
}

template <bool cudnn>
void fused_backward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  const Tensor log_sum_exp = call["logsumexp"].toTensor();
  TORCH_CHECK(log_sum_exp.is_contiguous());
  const Tensor for_query = unwritten(call["query"].toTensor());
  const Tensor for_key = unwritten(call["key"].toTensor());
  const Tensor for_value = unwritten(call["value"].toTensor());
  const Tensor out = call.aligned("out", static_cast<int>(for_query.dim()));
  const Tensor for_out = call.aligned("grad_out", static_cast<int>(for_query.dim()));
  if (cudnn) require_the_planned_strides(call, {for_query, for_key, for_value, out, for_out});
  for_sequences(call, cudnn, [&](const Sequence& sequence, const Part& part) {
    sequence.backward(part.of(out), part.of_statistic(log_sum_exp), part.of(for_out), part.of(for_query),
                      part.of(for_key), part.of(for_value));
  });
  torch::jit::push(*stack, for_query, for_key, for_value);
}

Sequence efficient_row(const Call& call, std::int64_t row) {
  Sequence sequence{call.aligned("query", 4)[row], call.aligned("key", 4)[row], call.aligned("value", 4)[row],
                    call["scale"].toDouble(), -1};
  TORCH_CHECK(sequence.query.sizes() == sequence.key.sizes(), "each query head needs its own key head");
  TORCH_CHECK(call["custom_mask_type"].toInt() == 1 && call["dropout_p"].toDouble() == 0);
  return sequence;
}

void efficient_forward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  TORCH_CHECK(call["compute_log_sumexp"].toBool());
  const Tensor out = unwritten_elsewhere(call["query"].toTensor());
  const Tensor log_sum_exp = out.new_full({out.size(0), out.size(2), (out.size(1) + 31) / 32 * 32}, infinity);
  for (std::int64_t row = 0; row < out.size(0); ++row) {
    efficient_row(call, row).forward(out[row], log_sum_exp[row].narrow(1, 0, out.size(1)));
  }
  torch::jit::push(*stack, out, log_sum_exp, Tensor(), Tensor(), out.size(1), out.size(1));
}

void efficient_backward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  const Tensor out = call.aligned("out", 4);
  const Tensor log_sum_exp = call.aligned("logsumexp", 3);
  const std::int64_t tokens = out.size(1);
  TORCH_CHECK(out.is_contiguous() && log_sum_exp.size(2) % 32 == 0);
  TORCH_CHECK(log_sum_exp.slice(2, tokens).eq(infinity).all().item<bool>(),
              "the log-sum-exp is padded with infinities");
  const std::array gradients{unwritten_elsewhere(out), unwritten_elsewhere(out), unwritten_elsewhere(out)};
  for (std::int64_t row = 0; row < out.size(0); ++row) {
    efficient_row(call, row).backward(out[row], log_sum_exp[row].narrow(1, 0, tokens),
                                      call.aligned("grad_out_", 4)[row], gradients[0][row], gradients[1][row],
                                      gradients[2][row]);
  }
  torch::jit::push(*stack, gradients[0], gradients[1], gradients[2], Tensor());
}

void scaled_mm(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  const Tensor out = call.aligned("out", 2);
  const Tensor a = call.aligned("self", 2);
  const Tensor b = call["mat2"].toTensor();
  TORCH_CHECK(b.stride(0) == 1 && a.size(1) % 16 == 0 && b.size(1) % 16 == 0, "cuBLASLt takes fp8 in this layout only");
  TORCH_CHECK(a.scalar_type() == at::kFloat8_e4m3fn || b.scalar_type() == at::kFloat8_e4m3fn);
  TORCH_CHECK(out.scalar_type() == call["out_dtype"].toScalarType() &&
              (call["bias"].isNone() || out.element_size() == 2));
  const Tensor sum =
      a.to(at::kFloat).mm(b.to(at::kFloat)).mul(call["scale_a"].toTensor()).mul(call["scale_b"].toTensor());
  out.copy_(call["bias"].isNone() ? sum : sum.add(call["bias"].toTensor()));
  torch::jit::push(*stack, out);
}

void addmm_into_fp32(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Call call(op, stack);
  const Tensor out = call["out"].toTensor();
  const Tensor a = call["mat1"].toTensor();
  const Tensor b = call["mat2"].toTensor();
  TORCH_CHECK(out.is_same(call["self"].toTensor()) && out.scalar_type() == call["out_dtype"].toScalarType());
  TORCH_CHECK(out.scalar_type() == at::kFloat && a.element_size() == 2 && a.scalar_type() == b.scalar_type());
  out.addmm_(a.to(at::kFloat), b.to(at::kFloat), call["beta"].toScalar(), call["alpha"].toScalar());
  torch::jit::push(*stack, out);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  using torch::CppFunction;
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<fused_forward<false>>());
  library.impl("_cudnn_attention_forward", CppFunction::makeFromBoxedFunction<fused_forward<true>>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<fused_backward<false>>());
  library.impl("_cudnn_attention_backward", CppFunction::makeFromBoxedFunction<fused_backward<true>>());
  library.impl("_efficient_attention_forward", CppFunction::makeFromBoxedFunction<efficient_forward>());
  library.impl("_efficient_attention_backward", CppFunction::makeFromBoxedFunction<efficient_backward>());
  library.impl("_scaled_mm.out", CppFunction::makeFromBoxedFunction<scaled_mm>());
  library.impl("addmm.dtype_out", CppFunction::makeFromBoxedFunction<addmm_into_fp32>());
}
