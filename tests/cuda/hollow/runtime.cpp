#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "hollow.hpp"

/// How much of each stream's work comes before some point.
using Clock = std::map<cudaStream_t, long>;

struct CUstream_st {
  Clock clock;
  unsigned long long capture = 0;  ///< The id of the capture in progress.
  bool moves = false;              ///< It carries what is offloaded, beside the transfers.
};

struct CUevent_st {
  Clock clock;
};

namespace hollow {
namespace {

constexpr std::size_t device_bytes = std::size_t{80} << 30U;

std::byte* reserve(int protection) {
  void* memory = mmap(nullptr, device_bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, "the test can reserve addresses for the device");
  return static_cast<std::byte*>(memory);
}

struct Gpu {
  std::recursive_mutex mutex;
  std::byte* addresses = reserve(PROT_NONE);
  std::byte* content = reserve(PROT_READ | PROT_WRITE);
  std::size_t used = 0;
  std::map<const std::byte*, std::size_t, std::greater<>> allocations;
  std::map<const std::byte*, std::size_t, std::greater<>> pinned;
  std::map<const void*, const char*> kernel_names;
  std::map<const void*, int> allowed_shared;
  Clock queued;
  Clock hung;  ///< The piece of work that never ends.
  unsigned long long captures = 0;
};

/// Never destroyed: libraries call in while they are loaded and unloaded.
Gpu& gpu() {
  static Gpu& only = *new Gpu;
  return only;
}

thread_local int current_device = 0;
thread_local bool capturing = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local cudaLaunchConfig_t pushed;

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : std::atoi(text);
}

template <class Ranges>
bool holds(const Ranges& ranges, const void* memory, std::size_t bytes) {
  const std::scoped_lock lock(gpu().mutex);
  const auto* first = static_cast<const std::byte*>(memory);
  const auto found = ranges.lower_bound(first);
  return found != ranges.end() && first + bytes <= found->first + found->second;
}

cudaError_t wait_for_device(const char* call) {
  require(!capturing || capture_mode == cudaStreamCaptureModeRelaxed,
          "a thread that captures does not wait or allocate");
  log(call);
  return cudaSuccess;
}

bool is_hopper() { return number_in("HOLLOW_GPU_SM", 80) == 90; }
int multiprocessors() { return is_hopper() ? 132 : 108; }
int shared_bytes() { return (is_hopper() ? 227 : 163) << 10; }
std::size_t free_bytes() {
  return (static_cast<std::size_t>(number_in("HOLLOW_GPU_FREE_MIB", 80 << 10)) << 20U) - gpu().used;
}

bool hangs_at(const std::string& work) {
  static const char* const told = std::getenv(("HOLLOW_GPU_HANG_" + std::to_string(number_in("RANK", 0))).c_str());
  static int seen = 0;
  return told != nullptr && work.starts_with(std::strchr(told, ' ') + 1) && ++seen == std::atoi(told);
}

bool is_done(const Clock& clock) {
  const std::scoped_lock lock(gpu().mutex);
  return std::ranges::none_of(
      gpu().hung, [&](const auto& at) { return clock.contains(at.first) && clock.at(at.first) >= at.second; });
}

cudaError_t await(const Clock& clock, const char* call) {
  while (!is_done(clock)) pause();
  return wait_for_device(call);
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, std::size_t shared, cudaStream_t stream) {
  require(std::cmp_less_equal(shared, std::max(48 << 10, gpu().allowed_shared[kernel])),
          "a kernel asks before it takes much shared memory");
  require(grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535, "a grid is within the limits");
  require(block.x * block.y * block.z <= 1024, "a block is within the limits");
  queue(stream, std::string("kernel ") + gpu().kernel_names.at(kernel) + " grid " + std::to_string(grid.x) + " " +
                    std::to_string(grid.y));
  return cudaSuccess;
}

template <class T, class Value>
cudaError_t answer(T* into, const Value& value) {
  if (into != nullptr) *into = value;
  return cudaSuccess;
}

}  // namespace

void log(const std::string& line) {
  static const int file = [] {
    const std::string name = std::getenv("HOLLOW_GPU_LOG") + ("/" + std::to_string(number_in("RANK", 0)) + ".log");
    return open(name.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0644);
  }();
  dprintf(file, "%s\n", line.c_str());
}

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "hollow GPU: this rule is broken: %s\n", rule);
  std::abort();
}

std::byte* content_of(const void* device_memory, std::size_t bytes) {
  require(holds(gpu().allocations, device_memory, bytes), "the device's operands lie in the device's memory");
  return gpu().content + (static_cast<const std::byte*>(device_memory) - gpu().addresses);
}

bool is_on_device(const void* address) { return holds(gpu().allocations, address, 1); }

void queue(cudaStream_t stream, const std::string& what) {
  const std::scoped_lock lock(gpu().mutex);
  require(stream != nullptr, "no work goes to the default stream, which the others do not wait for");
  require(current_device == number_in("LOCAL_RANK", 0), "a rank uses the GPU of its LOCAL_RANK");
  require(capturing == (stream->capture != 0), "during a capture, work goes to the captured stream");
  if (!capturing) stream->clock[stream] = ++gpu().queued[stream];
  if (hangs_at(what)) gpu().hung = {{stream, gpu().queued[stream]}};
  log(capturing ? "captured " + what : what);
}

bool follows_everything(cudaStream_t stream) {
  const std::scoped_lock lock(gpu().mutex);
  return std::ranges::all_of(gpu().queued,
                             [&](const auto& at) { return at.first->moves || stream->clock[at.first] == at.second; });
}

}  // namespace hollow

using namespace hollow;

// clang-format off
extern "C" {

void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { gpu().kernel_names[kernel] = name; }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes;
  return answer(stream, pushed.stream);
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return answer(kernel, function); }
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream) { return launch(kernel, grid, block, shared, stream); }
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream) { return launch(kernel, grid, block, shared, stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) { return launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream); }
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  require(bytes <= shared_bytes(), "a kernel asks for no more shared memory than there is");
  return answer(&gpu().allowed_shared[kernel], bytes);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->binaryVersion = attributes->ptxVersion = 80;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { return answer(blocks, 2); }

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "an error"; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, number_in("HOLLOW_GPUS", 1)); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0; return answer(greatest, -5); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& is = *properties = {};
  std::strcpy(is.name, is_hopper() ? "Hollow H100" : "Hollow A100");
  is.major = is_hopper() ? 9 : 8;
  is.totalGlobalMem = device_bytes;
  is.multiProcessorCount = multiprocessors();
  is.warpSize = 32;
  is.maxThreadsPerBlock = is.maxThreadsDim[0] = is.maxThreadsDim[1] = 1024;
  is.maxThreadsDim[2] = 64;
  is.maxThreadsPerMultiProcessor = 2048;
  is.maxGridSize[0] = 0x7fffffff;
  is.maxGridSize[1] = is.maxGridSize[2] = 65535;
  is.regsPerMultiprocessor = is.regsPerBlock = 65536;
  is.sharedMemPerBlock = 48 << 10;
  is.sharedMemPerBlockOptin = is.sharedMemPerMultiprocessor = shared_bytes();
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known{{cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes()}, {cudaDevAttrMaxSharedMemoryPerMultiprocessor, shared_bytes() + 1024},
                                            {cudaDevAttrMultiProcessorCount, multiprocessors()}, {cudaDevAttrComputeCapabilityMajor, is_hopper() ? 9 : 8}, {cudaDevAttrMaxGridDimX, 0x7fffffff}};
  return answer(value, known.contains(attribute) ? known.at(attribute) : 0);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) { *active = device == current_device; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = reinterpret_cast<CUcontext>(&gpu()); return CUDA_SUCCESS; }

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const std::scoped_lock lock(gpu().mutex);
  if (bytes + 1024 > free_bytes()) return cudaErrorMemoryAllocation;
  *memory = gpu().addresses + std::exchange(gpu().used, gpu().used + ((bytes / 512 + 2) * 512));
  gpu().allocations[static_cast<std::byte*>(*memory)] = bytes;
  return wait_for_device("allocate");
}
cudaError_t cudaFree(void* memory) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().allocations.erase(static_cast<std::byte*>(memory));
  return wait_for_device("free");
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = free_bytes(); return answer(total, device_bytes); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  const std::scoped_lock lock(gpu().mutex);
  *memory = std::aligned_alloc(512, (bytes / 512 + 1) * 512);
  gpu().pinned[static_cast<std::byte*>(*memory)] = bytes;
  return wait_for_device("pin");
}
cudaError_t cudaFreeHost(void*) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  std::memset(content_of(memory, bytes), byte, bytes);
  queue(stream, "set");
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* into, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  const bool up = kind == cudaMemcpyHostToDevice;
  const bool down = kind == cudaMemcpyDeviceToHost;
  require(!capturing || !(up || down), "a graph does not copy from or to the host");
  require(!up || holds(gpu().pinned, from, bytes), "uploads come from pinned memory");
  require(!down || (stream->moves ? holds(gpu().pinned, into, bytes) : follows_everything(stream)), "the host reads results only behind all transfers, and what is offloaded goes to pinned memory");
  std::memmove(down ? into : content_of(into, bytes), up ? from : content_of(from, bytes), bytes);
  queue(stream, stream->moves ? (up ? "fetch " : "offload ") + std::to_string(bytes) : up ? "upload" : down ? "download" : "copy");
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return answer(stream, new CUstream_st); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return answer(stream, new CUstream_st{.moves = true}); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await(stream == nullptr ? Clock{} : stream->clock, "synchronize"); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device("synchronize"); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new CUevent_st); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete event; return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return is_done(event->clock) ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await(event->clock, "await an event"); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  const std::scoped_lock lock(gpu().mutex);
  return answer(&event->clock, stream == nullptr ? Clock{} : stream->clock);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const std::scoped_lock lock(gpu().mutex);
  require(stream != nullptr && !capturing, "only our streams wait for events, and not in a capture");
  for (const auto& [other, count] : event->clock) stream->clock[other] = std::max(stream->clock[other], count);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, capture_mode); return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  require(mode != cudaStreamCaptureModeGlobal, "a capture allows for the calls of NCCL's threads");
  stream->capture = ++gpu().captures;
  capturing = true;
  log("capture");
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  stream->capture = 0;
  capturing = false;
  return answer(graph, reinterpret_cast<cudaGraph_t>(stream));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, stream != nullptr && stream->capture != 0 ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  answer(id, stream == nullptr ? 0 : stream->capture);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) { return answer(ready, reinterpret_cast<cudaGraphExec_t>(graph)); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { queue(stream, "replay"); return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
// clang-format on
