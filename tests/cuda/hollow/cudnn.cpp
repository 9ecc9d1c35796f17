// The hollow GPU's cuDNN. It accepts any graph that LibTorch's front end lets through. The toolchain has none of
// cuDNN's headers, so its few constants stand here.

#include <cstdint>
#include <vector>

#include "hollow.hpp"

namespace {

constexpr int heuristic_results = 202;
constexpr int data_pointers = 1001;
constexpr int type_int64 = 3;
constexpr int type_int32 = 23;

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Descriptor {
  std::vector<void*> operands;
};

}  // namespace

// clang-format off
extern "C" {

int cudnnCreate(Handle** handle) { *handle = new Handle; return 0; }
int cudnnSetStream(Handle* handle, cudaStream_t stream) { handle->stream = stream; return 0; }
int cudnnGetStream(Handle* handle, cudaStream_t* stream) { *stream = handle->stream; return 0; }
int cudnnBackendCreateDescriptor(int, Descriptor** made) { *made = new Descriptor; return 0; }
int cudnnBackendDestroyDescriptor(Descriptor* descriptor) { delete descriptor; return 0; }
int cudnnBackendFinalize(Descriptor*) { return 0; }
int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int, std::int64_t count, void** values) {
  if (name == data_pointers) descriptor->operands.assign(values, values + count);
  return 0;
}
int cudnnBackendGetAttribute(Descriptor*, int name, int type, std::int64_t room, std::int64_t* count, void* values) {
  if (count != nullptr) *count = name == heuristic_results ? 1 : 0;
  if (type == type_int64 && room > 0) *static_cast<std::int64_t*>(values) = 0;
  if (type == type_int32 && room > 0) *static_cast<std::int32_t*>(values) = 0;
  return 0;
}
int cudnnBackendExecute(Handle* handle, Descriptor*, Descriptor* pack) {
  // Scalars, such as the scale, are passed by their address on the host.
  int on_device = 0;
  for (const void* operand : pack->operands) on_device += hollow::is_on_device(operand) ? 1 : 0;
  hollow::queue(handle->stream, "cudnn on " + std::to_string(on_device) + " tensors");
  return 0;
}

}  // extern "C"
// clang-format on
