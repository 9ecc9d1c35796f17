// The fortified longjmp refuses to switch stacks, and swapcontext makes a system call each time.
#undef _FORTIFY_SOURCE

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {
namespace {

constexpr unsigned warp_threads = 32;
constexpr std::size_t stack_bytes = 64 << 10;
constexpr std::ptrdiff_t guard_bytes = 64;
constexpr std::byte unwritten{0xff};

enum class State : std::uint8_t { ready, at_shuffle, at_barrier, finished };

struct Fiber {
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(stack_bytes);
  std::jmp_buf resume{};
  State state = State::finished;
  std::uint64_t given = 0;
  std::vector<std::pair<void*, const void*>> copies;
};

struct Machine {
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::jmp_buf scheduler{};
  const std::function<void()>* thread = nullptr;
  std::array<std::uint64_t, warp_threads> lanes{};
  const char* fault = nullptr;
  std::vector<std::byte> shared;  ///< The launch's dynamic shared memory, and then a guard.
} machine;

[[gnu::noinline]] void pause(State state) {
  Fiber& fiber = *machine.fibers[threadIdx.x];
  fiber.state = state;
  if (_setjmp(fiber.resume) == 0) _longjmp(machine.scheduler, 1);
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(machine.scheduler) == 0) _longjmp(machine.fibers[thread]->resume, 1);
}

void serve_kernels() {
  for (;;) {
    pause(State::finished);
    (*machine.thread)();
  }
}

[[gnu::noinline]] void add_fiber() {
  threadIdx.x = machine.fibers.size();
  machine.fibers.push_back(std::make_unique<Fiber>());
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {machine.fibers.back()->stack.get(), 0, stack_bytes};
  makecontext(&context, serve_kernels, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

unsigned in_turn(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

unsigned count_in(State state, unsigned first, unsigned threads) {
  return std::count_if(&machine.fibers[first], &machine.fibers[first] + threads,
                       [&](const auto& fiber) { return fiber->state == state; });
}

/// Runs a warp until it reaches a barrier or its end.
void run_warp(unsigned first) {
  for (;;) {
    for (unsigned turn = 0; turn < warp_threads; ++turn) resume(first + in_turn(turn, warp_threads));
    const unsigned shuffling = count_in(State::at_shuffle, first, warp_threads);
    if (shuffling == 0) return;
    if (shuffling != warp_threads) {
      machine.fault = "only a part of a warp reached a shuffle";
      return;
    }
    for (unsigned lane = 0; lane < warp_threads; ++lane) machine.lanes[lane] = machine.fibers[first + lane]->given;
  }
}

void run_block(unsigned threads) {
  const unsigned warps = threads / warp_threads;
  while (machine.fault == nullptr) {
    for (unsigned turn = 0; turn < warps; ++turn) run_warp(in_turn(turn, warps) * warp_threads);
    if (count_in(State::finished, 0, threads) == threads) return;
    if (machine.fault == nullptr && count_in(State::at_barrier, 0, threads) != threads) {
      machine.fault = "only a part of a block reached a barrier";
    }
  }
}

bool is_allowed(const cudaLaunchConfig_t& config) {
  const auto within = [](unsigned count, unsigned most) { return count >= 1 && count <= most; };
  const auto [x, y, z] = config.gridDim;
  return within(x, 0x7fffffff) && within(y, 65535) && within(z, 65535) && within(config.blockDim.x, 1024) &&
         config.blockDim.x % warp_threads == 0;
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  machine.fault = is_allowed(config) ? nullptr : "invalid configuration argument";
  while (machine.fault == nullptr && machine.fibers.size() < config.blockDim.x) add_fiber();
  machine.thread = &thread;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned turn = 0; turn < blocks && machine.fault == nullptr; ++turn) {
    const unsigned block = in_turn(turn, blocks);
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    machine.shared.assign(config.dynamicSmemBytes + guard_bytes, unwritten);
    run_block(config.blockDim.x);
    if (std::count(machine.shared.end() - guard_bytes, machine.shared.end(), unwritten) != guard_bytes) {
      machine.fault = "shared memory was written out of bounds";
    }
  }
  if (machine.fault == nullptr) return cudaSuccess;
  machine.fibers.clear();  // Some are stuck inside the kernel.
  return cudaErrorLaunchFailure;
}

void meet_block() { pause(State::at_barrier); }

const std::uint64_t* meet_warp(unsigned mask, std::uint64_t value) {
  if (mask != 0xffffffffU) machine.fault = "only whole warps are emulated";
  machine.fibers[threadIdx.x]->given = value;
  pause(State::at_shuffle);
  return machine.lanes.data();
}

void note_wide_access(const void* address) {
  const void* const shared_end = machine.shared.data() + machine.shared.size();
  if (address < machine.shared.data() || address >= shared_end) ++wide_accesses;
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(uint4) != 0) machine.fault = "misaligned address";
}

void queue_copy(void* into, const void* from) {
  note_wide_access(into);
  note_wide_access(from);
  machine.fibers[threadIdx.x]->copies.emplace_back(into, from);
}

void finish_copies() {
  for (const auto& [into, from] : std::exchange(machine.fibers[threadIdx.x]->copies, {}))
    std::memcpy(into, from, sizeof(uint4));
}

}  // namespace emulator

void* dynamic_shared_memory() { return emulator::machine.shared.data(); }

struct CUstream_st::Queued {
  std::vector<std::function<void()>> copies;
  std::size_t done = 0;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::size_t copies_before = 0;
};

CUstream_st::CUstream_st() : queued(new Queued) {}
CUstream_st::~CUstream_st() { delete queued; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return emulator::machine.fault; }

cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t bytes, cudaStream_t /*stream*/) {
  std::memset(data, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* into, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  stream->queued->copies.emplace_back([=] { std::memcpy(into, from, bytes); });
  return stream->at_once ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st;
  (*stream)->at_once = true;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t event, unsigned /*flags*/) {
  return cudaEventSynchronize(event);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CUevent_st end{stream, stream->queued->copies.size()};
  return cudaEventSynchronize(&end);
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  *data = std::malloc(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, stream->queued->copies.size()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->stream == nullptr) return cudaSuccess;
  CUstream_st::Queued& queued = *event->stream->queued;
  if (queued.done < event->copies_before) ++event->stream->host_waits;
  while (queued.done < event->copies_before) queued.copies[queued.done++]();
  return cudaSuccess;
}
