#pragma once

// An emulated GPU with a real one's manners. The host cannot touch its memory (that is a segfault), its kernels refuse
// the host's memory, and a replay repeats the recorded calls with their old arguments.

#include <sys/mman.h>

#include <map>
#include <vector>

#include "emulated_gpu.hpp"
#include "support/error.hpp"

namespace zt {

class FencedGpu final : public EmulatedGpu, private Kernels {
 public:
  FencedGpu() { expect(memory_ != MAP_FAILED, "the test can reserve memory"); }
  FencedGpu(const FencedGpu&) = delete;
  FencedGpu& operator=(const FencedGpu&) = delete;
  ~FencedGpu() override { ::munmap(memory_, capacity); }

  Kernels& kernels() override { return *this; }
  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override {
    std::byte* const data = memory_ + std::exchange(used_, used_ + round_up(bytes, alignment_bytes));
    expect(used_ <= capacity, "the test's job is tiny");
    return {data, [](std::byte*) {}};
  }
  void upload(std::span<const std::byte> from, void* into) override {
    expect(recording_ == nullptr, "a graph does not copy from the host");
    require_own(into);
    on_device([&] { EmulatedGpu::upload(from, into); });
  }
  void download(const void* from, std::span<std::byte> into) override {
    require_own(from);
    on_device([&] { EmulatedGpu::download(from, into); });
  }
  void replay(std::span<const std::uintptr_t> key, const std::function<void()>& work) override {
    const auto [graph, is_new] = graphs_.try_emplace({key.begin(), key.end()});
    if (is_new) {
      recording_ = &graph->second;
      work();
      recording_ = nullptr;
    }
    for (const auto& call : graph->second) on_device(call);
  }

 private:
  using Graph = std::vector<std::function<void()>>;
  static constexpr std::int64_t capacity = 16 << 20;

  void require_own(const void* address) const {
    if (address != nullptr && (address < memory_ || address >= memory_ + used_)) {
      throw RunError("the device was handed the host's memory");
    }
  }
  void require_own(const Matrix& matrix) const { require_own(matrix.data); }
  void require_own(const Elements& elements) const { require_own(elements.data); }
  void require_own(const AttentionArgs& a) const {
    require_all_own(a.out, a.query, a.key, a.value, a.log_sum_exp, a.positions, a.segments.bounds, a.mask.row_keys);
  }
  void require_all_own(const auto&... operands) const { (require_own(operands), ...); }

  void on_device(const std::function<void()>& work) {
    ::mprotect(memory_, capacity, PROT_READ | PROT_WRITE);
    work();
    ::mprotect(memory_, capacity, PROT_NONE);
  }
  void queue(const std::function<void()>& work) {
    recording_ != nullptr ? recording_->push_back(work) : on_device(work);
  }

  template <class Args>
  void run(void (Kernels::*kernel)(const Args&), const Args& args, const auto&... operands) {
    require_all_own(operands...);
    queue([=, this] { (EmulatedGpu::kernels().*kernel)(args); });
  }
  void update(void (Kernels::*kernel)(const UpdateArgs&), const UpdateArgs& a) {
    run(kernel, a, a.master, a.weights, a.gradient, a.first_moment, a.second_moment);
  }

  void matmul(const MatmulArgs& a) override { run(&Kernels::matmul, a, a.out, a.a, a.b, a.bias); }
  void combine(const CombineArgs& a) override { run(&Kernels::combine, a, a.out, a.a, a.b); }
  void column_sum(const ColumnSumArgs& a) override { run(&Kernels::column_sum, a, a.out, a.in); }
  void embedding(const EmbeddingArgs& a) override { run(&Kernels::embedding, a, a.rows, a.table, a.indices); }
  void embedding_backward(const EmbeddingArgs& a) override {
    run(&Kernels::embedding_backward, a, a.rows, a.table, a.indices);
  }
  void norm(const NormArgs& a) override { run(&Kernels::norm, a, a.out, a.in, a.weight, a.bias, a.residual, a.sum); }
  void norm_backward(const NormBackwardArgs& a) override {
    run(&Kernels::norm_backward, a, a.out_gradient, a.in, a.weight, a.in_gradient, a.residual_gradient,
        a.weight_gradient, a.bias_gradient);
  }
  void rotary(const RotaryArgs& a) override { run(&Kernels::rotary, a, a.out, a.in, a.positions, a.table); }
  void activation(const ActivationArgs& a) override { run(&Kernels::activation, a, a.out, a.in, a.factor); }
  void activation_backward(const ActivationBackwardArgs& a) override {
    run(&Kernels::activation_backward, a, a.out_gradient, a.in, a.in_gradient, a.factor, a.factor_gradient);
  }
  void dropout(const DropoutArgs& a) override { run(&Kernels::dropout, a, a.out, a.in, a.residual, a.mask.row_keys); }
  void attention(const AttentionArgs& a) override { run(&Kernels::attention, a, a); }
  void attention_backward(const AttentionBackwardArgs& a) override {
    run(&Kernels::attention_backward, a, a.forward, a.out_gradient, a.query_gradient, a.key_gradient, a.value_gradient);
  }
  void cross_entropy(const CrossEntropyArgs& a) override {
    run(&Kernels::cross_entropy, a, a.logits, a.labels, a.loss_sum, a.gradient_scale);
  }
  void adamw(const UpdateArgs& a) override { update(&Kernels::adamw, a); }
  void sgd(const UpdateArgs& a) override { update(&Kernels::sgd, a); }
  void add_squares(Elements values, double* total) override {
    require_all_own(values, total);
    queue([=, this] { EmulatedGpu::kernels().add_squares(values, total); });
  }
  void zero(Elements values) override {
    require_own(values);
    queue([=, this] { EmulatedGpu::kernels().zero(values); });
  }

  std::byte* memory_ =
      static_cast<std::byte*>(::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::int64_t used_ = 0;
  std::map<std::vector<std::uintptr_t>, Graph> graphs_;
  Graph* recording_ = nullptr;
};

}  // namespace zt
