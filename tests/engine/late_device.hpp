#pragma once

#include <map>
#include <memory>
#include <vector>

#include "engine/device.hpp"

namespace zt::test {

/// A CPU whose moves are as late as a GPU's may be. One reads its source only when it is awaited, and the host sees
/// what it wrote only after a synchronisation.
class LateDevice : public Device {
 public:
  [[nodiscard]] DeviceAddress address() const override { return {}; }
  [[nodiscard]] std::string name() const override { return "a late CPU"; }
  [[nodiscard]] double peak_flops(DType /*dtype*/) const override { return 0; }
  Kernels& kernels() override { return cpu_->kernels(); }
  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override { return cpu_->allocate(bytes); }
  AllocatorCounts take_counts() override { return cpu_->take_counts(); }
  void upload(std::span<const std::byte> from, void* into) override { cpu_->upload(from, into); }
  void download(const void* from, std::span<std::byte> into) override {
    synchronize();
    cpu_->download(from, into);
  }
  void synchronize() override {
    for (const auto& [into, bytes] : std::exchange(unseen_, {})) cpu_->upload(bytes, into);
  }
  void replay(std::span<const std::uintptr_t> /*key*/, const std::function<void()>& work) override { work(); }

  std::shared_ptr<std::byte> allocate_on_host(std::int64_t bytes) override { return cpu_->allocate_on_host(bytes); }
  Kernels& host_kernels() override { return cpu_->kernels(); }
  MoveId start(const Move& move) override { return moves_.add(move); }
  void wait(MoveId id) override {
    const Move& move = moves_[id];
    synchronize();
    carry_out(move);
    if (!move.to_host) return;
    const std::span written(static_cast<std::byte*>(move.into.data), move.into.bytes());
    unseen_.emplace_back(move.into.data, std::vector(written.begin(), written.end()));
    std::ranges::fill(written, std::byte{0xff});
  }

 protected:
  virtual void carry_out(const Move& move) { cpu_->start(move); }

 private:
  std::unique_ptr<Device> cpu_ = make_cpu_device(1);
  Table<MoveId, Move> moves_;
  std::vector<std::pair<void*, std::vector<std::byte>>> unseen_;
};

}  // namespace zt::test
