#include "engine/cuda/cuda_device.hpp"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/AutogradState.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <map>
#include <utility>

#include "engine/cuda/driver.hpp"
#include "engine/cuda/gpu_kernels.hpp"
#include "engine/cuda/host_link.hpp"
#include "engine/cuda/staging.hpp"
#include "plan/predict.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;
using cuda::require_success;

constexpr std::int64_t staging_part_bytes = 8 << 20;
constexpr auto all_pools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

Gpu describe_gpu(int index) {
  cudaDeviceProp properties{};
  require_success(cudaGetDeviceProperties(&properties, index), "describe a GPU");
  return {properties.name, static_cast<std::int64_t>(properties.totalGlobalMem),
          (10 * properties.major) + properties.minor, properties.multiProcessorCount,
          static_cast<std::int64_t>(properties.sharedMemPerBlockOptin)};
}

void configure_libtorch(const CudaOptions& options) {
  at::Context& context = at::globalContext();
  // As on a CPU, fp32 means fp32, and 16-bit products are summed in fp32 throughout.
  context.setAllowTF32CuBLAS(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  if (options.deterministic) {
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
    // Attention's backward then does without atomics, and NCCL without sums in the switch.
    context.setDeterministicAlgorithms(true, /*warn_only=*/false);
    context.setDeterministicFillUninitializedMemory(false);
  }
  // Autograd's own thread for the GPU would cost a hand-over for every unit, and a second workspace for cuBLAS.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  context.lazyInitDevice(at::kCUDA);
}

/// Makes the GPU current, with a new stream: the default one cannot be captured in a graph.
c10::cuda::CUDAStream enter_gpu(c10::DeviceIndex index) {
  c10::cuda::set_device(index);
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, index);
  c10::cuda::setCurrentCUDAStream(stream);
  return stream;
}

/// Takes the stream and the allocator out of a capture that an error has cut short.
void abandon_capture(at::cuda::CUDAGraph& graph) {
  try {
    graph.capture_end();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report.
  }
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const CudaOptions& options)
      : index_(static_cast<c10::DeviceIndex>(index)),
        records_graphs_(options.graphs),
        gpu_(describe_gpu(index)),
        stream_(enter_gpu(index_)),
        staging_(stream_, staging_part_bytes),
        workspace_(allocate(cuda::workspace_bytes)),
        kernels_(make_gpu_kernels({address(),
                                   {stream_,
                                    {workspace_.get(), DType::f32, cuda::workspace_bytes / size_of(DType::f32)},
                                    gpu_.multiprocessors,
                                    gpu_.shared_bytes},
                                   {gpu_.compute_capability, gpu_.multiprocessors, options.deterministic}})),
        host_kernels_(make_host_kernels(options.host_threads)),
        host_link_(stream_, conversion_room_bytes, [this] { return allocate(conversion_room_bytes); }) {}

  ~CudaDevice() override { cudaStreamSynchronize(stream_); }

  [[nodiscard]] DeviceAddress address() const override { return {.cuda = true, .index = index_}; }
  [[nodiscard]] std::string name() const override { return gpu_.name; }
  [[nodiscard]] double peak_flops(DType dtype) const override {
    return peak_flops_of(gpu_.name, dtype, at::globalContext().allowTF32CuBLAS());
  }
  Kernels& kernels() override { return *kernels_; }

  std::shared_ptr<std::byte> allocate(std::int64_t bytes) override {
    try {
      const auto owner = std::make_shared<c10::DataPtr>(allocator::get()->allocate(bytes));
      return {owner, static_cast<std::byte*>(owner->get())};
    } catch (const c10::OutOfMemoryError&) {
      throw RunError(
          "GPU {} ({}, {}) is out of memory while allocating {}; see in nvidia-smi whether another process "
          "uses it, or run with --dry-run --device-memory SIZE for settings that fit",
          address().index, gpu_.name, format_bytes(gpu_.memory_bytes), format_bytes(bytes));
    }
  }

  std::optional<std::int64_t> free_bytes() override {
    allocator::emptyCache();
    std::size_t free = 0;
    std::size_t total = 0;
    require_success(cudaMemGetInfo(&free, &total), "say how much memory is free");
    return static_cast<std::int64_t>(free) + reserved_bytes();
  }

  AllocatorCounts take_counts() override {
    const auto stats = allocator::getDeviceStats(index_);
    allocator::resetPeakStats(index_);
    const std::int64_t allocations = stats.allocation[all_pools].allocated;
    return {stats.allocated_bytes[all_pools].peak + graph_pool_bytes_,
            allocations - std::exchange(counted_allocations_, allocations)};
  }

  void upload(std::span<const std::byte> from, void* into) override { staging_.upload(from, into); }

  void download(const void* from, std::span<std::byte> into) override {
    if (!into.empty()) {
      require_success(cudaMemcpyAsync(into.data(), from, into.size(), cudaMemcpyDeviceToHost, stream_),
                      "copy from the GPU");
    }
    synchronize();
  }

  void synchronize() override { require_success(cudaStreamSynchronize(stream_), "finish its queued work"); }

  /// Pinned, so that copies run beside kernels. LibTorch's allocator would round the size up to a power of two.
  std::shared_ptr<std::byte> allocate_on_host(std::int64_t bytes) override {
    void* memory = nullptr;
    if (const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocDefault); status != cudaSuccess) {
      throw RunError(
          R"(cannot pin {} of the host's memory ({}); --dry-run says what the host needs, and offload.optimizer = "disk" needs less)",
          format_bytes(bytes), cudaGetErrorString(status));
    }
    return {static_cast<std::byte*>(memory), cudaFreeHost};
  }
  Kernels& host_kernels() override { return *host_kernels_; }
  MoveId start(const Move& move) override { return host_link_.start(move); }
  void wait(MoveId move) override { host_link_.wait(move); }

  void replay(std::span<const std::uintptr_t> key, const std::function<void()>& work) override {
    if (!records_graphs_) return work();
    sought_key_.assign(key.begin(), key.end());
    const auto [entry, first_time] = graphs_.try_emplace(sought_key_);
    // The first time is a warm-up: cuBLAS makes its handle and workspace then, which it must not do in a capture.
    if (first_time) return work();
    if (!entry->second) entry->second = capture(work);
    entry->second->replay();
  }

 private:
  [[nodiscard]] std::int64_t reserved_bytes() const {
    return allocator::getDeviceStats(index_).reserved_bytes[all_pools].current;
  }

  /// Records the work without doing it. All graphs can share one pool, in any order of replay, because they run on one
  /// stream and no tensor outlives the work that allocates it.
  std::unique_ptr<at::cuda::CUDAGraph> capture(const std::function<void()>& work) {
    // The allocator cannot give memory back during a capture, so let go now of what the warm-up left cached.
    if (!captured_any_) allocator::emptyCache();
    captured_any_ = true;
    auto graph = std::make_unique<at::cuda::CUDAGraph>();
    const std::int64_t reserved_before = reserved_bytes();
    // In the global mode, a CUDA call by one of NCCL's threads would invalidate the capture.
    graph->capture_begin(graph_pool_, cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (const std::exception&) {
      abandon_capture(*graph);
      throw;
    }
    graph->capture_end();
    graph_pool_bytes_ += reserved_bytes() - reserved_before;
    return graph;
  }

  c10::DeviceIndex index_;
  bool records_graphs_;
  Gpu gpu_;
  c10::cuda::CUDAStream stream_;
  Staging staging_;
  std::shared_ptr<std::byte> workspace_;
  std::unique_ptr<Kernels> kernels_;
  std::unique_ptr<Kernels> host_kernels_;
  HostLink host_link_;
  std::int64_t counted_allocations_ = 0;

  c10::MempoolId_t graph_pool_ = at::cuda::graph_pool_handle();
  /// The allocator does not see a replay use its temporaries, so the pool counts as always in use.
  std::int64_t graph_pool_bytes_ = 0;
  bool captured_any_ = false;
  std::vector<std::uintptr_t> sought_key_;
  std::map<std::vector<std::uintptr_t>, std::unique_ptr<at::cuda::CUDAGraph>> graphs_;
};

}  // namespace

CudaSurvey ask_cuda_driver() {
  CudaSurvey survey{.built_with_cuda = true, .runtime_version = version_text(CUDART_VERSION)};
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) survey.driver_version = version_text(driver);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();  // Or LibTorch would find it later, and take it for its own.
    survey.failure = driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status);
    return survey;
  }
  for (int index = 0; index < count; ++index) survey.gpus.push_back(describe_gpu(index));
  return survey;
}

std::unique_ptr<Device> make_cuda_device(int index, const CudaOptions& options) {
  configure_libtorch(options);
  return std::make_unique<CudaDevice>(index, options);
}

void allow_tf32() { at::globalContext().setAllowTF32CuBLAS(true); }

}  // namespace zt
