#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/kernels.hpp"
#include "support/dtype.hpp"

namespace zt {

/// Which of LibTorch's devices holds a rank's memory.
struct DeviceAddress {
  bool cuda = false;
  int index = 0;
};

/// What the allocator has seen of this rank's tensors, whether we or LibTorch asked for them.
struct AllocatorCounts {
  std::int64_t peak_bytes = 0;   ///< Since the last call of Device::take_counts.
  std::int64_t allocations = 0;  ///< Likewise.
};

/// A copy between the device's memory and what Device::allocate_on_host gave. It converts, and may add.
struct Move {
  Elements from, into;
  bool to_host = false;
  bool adds = false;  ///< Only to the host.
};
using MoveId = Id<struct MoveTag>;

/// All that differs between a CPU and a GPU, apart from the communicator. Work is queued in order on one stream.
/// The host reaches device memory only through `upload`, `download` and moves.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual DeviceAddress address() const = 0;
  /// "CPU (AVX-512, 2 threads)", "NVIDIA H100 80GB HBM3".
  [[nodiscard]] virtual std::string name() const = 0;
  /// Dense matrix FLOP/s by the maker's figures, or 0 if they are not known.
  [[nodiscard]] virtual double peak_flops(DType dtype) const = 0;
  virtual Kernels& kernels() = 0;

  /// Uninitialised device memory from LibTorch's allocator.
  virtual std::shared_ptr<std::byte> allocate(std::int64_t bytes) = 0;
  virtual AllocatorCounts take_counts() = 0;
  /// What a device with memory of its own can give this rank's tensors, as its driver says now.
  virtual std::optional<std::int64_t> free_bytes() { return std::nullopt; }

  /// Queues a copy to the device, without waiting for earlier work. `from` may be reused on return.
  virtual void upload(std::span<const std::byte> from, void* into) = 0;
  /// Copies to the host once all queued work is done.
  virtual void download(const void* from, std::span<std::byte> into) = 0;
  virtual void synchronize() = 0;

  /// Uninitialised memory for what is offloaded, which is no part of the counts.
  virtual std::shared_ptr<std::byte> allocate_on_host(std::int64_t bytes) = 0;
  /// For that memory. They run at once, so the device must have finished with it.
  virtual Kernels& host_kernels() = 0;
  /// Starts a move behind the work queued so far, and beside what follows. Each is awaited once.
  virtual MoveId start(const Move& move) = 0;
  /// Makes the later work follow a move. On a GPU this does not block the host.
  virtual void wait(MoveId move) = 0;

  /// Does `work`, which must queue the same kernels on the same addresses whenever `key` is the same.
  /// A GPU records it as a graph and replays that.
  virtual void replay(std::span<const std::uintptr_t> key, const std::function<void()>& work) = 0;
};

/// The CPU's kernels, on `threads` threads.
std::unique_ptr<Kernels> make_host_kernels(int threads);

/// The host, computing on `threads` threads.
std::unique_ptr<Device> make_cpu_device(int threads);

}  // namespace zt
