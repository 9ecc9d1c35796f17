// The hollow GPU's cuBLAS and NCCL.

#include <cublasLt.h>
#include <cublas_v2.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>

#include "hollow.hpp"

struct cublasContext {
  cudaStream_t stream = nullptr;
};

struct ncclComm {
  int ranks;
  int rank;
};

namespace {

using namespace hollow;

int open_groups = 0;
bool tf32 = false;

/// A column-major matrix, as cuBLAS takes it.
void require_matrix(const void* data, bool transposed, long rows, long columns, long leading, cudaDataType type) {
  if (transposed) std::swap(rows, columns);
  require(rows > 0 && columns > 0 && leading >= rows, "a leading dimension spans a column");
  content_of(data, (((columns - 1) * leading) + rows) * (type == CUDA_R_32F ? 4 : 2));
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return count * (type == ncclFloat64                           ? 8
                  : type == ncclFloat16 || type == ncclBfloat16 ? 2
                  : type <= ncclUint8                           ? 1
                                                                : 4);
}

/// Logs "nccl KIND MEMBERS BYTES OWN PEER". `from` and `into` are that many times the count long.
ncclResult_t transfer(const char* kind, const void* from, int from_parts, void* into, int into_parts, std::size_t bytes,
                      int peer, ncclComm_t group, cudaStream_t stream) {
  if (from_parts > 0) content_of(from, from_parts * bytes);
  if (into_parts > 0) content_of(into, into_parts * bytes);
  require(peer < group->ranks, "a peer is a member of the group");
  require(follows_everything(stream), "a transfer starts behind all earlier work and transfers");
  std::string line = std::string("nccl ") + kind;
  for (const long number : {long{group->ranks}, static_cast<long>(bytes), long{group->rank}, long{peer}}) {
    line += " " + std::to_string(number);
  }
  queue(stream, line);
  return ncclSuccess;
}

}  // namespace

// clang-format off
extern "C" {

constexpr cublasStatus_t done = CUBLAS_STATUS_SUCCESS;

cublasStatus_t cublasCreate(cublasHandle_t* handle) { *handle = new cublasContext; return done; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { handle->stream = stream; return done; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, size_t bytes) { content_of(workspace, bytes); return done; }
cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) { *mode = CUBLAS_DEFAULT_MATH; return done; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) { tf32 = mode == CUBLAS_TF32_TENSOR_OP_MATH; return done; }
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void*,
                            const void* a, cudaDataType a_type, int lda, const void* b, cudaDataType b_type, int ldb, const void*,
                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  require_matrix(a, op_a != CUBLAS_OP_N, m, k, lda, a_type);
  require_matrix(b, op_b != CUBLAS_OP_N, k, n, ldb, b_type);
  require_matrix(c, false, m, n, ldc, c_type);
  const bool fast = (lda | ldb | ldc | m | (op_a == CUBLAS_OP_N && op_b != CUBLAS_OP_N ? 0 : k) | (op_b == CUBLAS_OP_N ? 0 : n)) % 8 == 0;
  queue(handle->stream, std::string("product ") + (a_type != c_type ? "widening " : tf32 && a_type == CUDA_R_32F ? "tf32 " : "plain ") + (fast ? "aligned " : "ragged ") + std::to_string(long{m} * n * k));
  return done;
}
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const float* alpha,
                           const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F, ldb, beta, c, CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}
cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const float* alpha,
                                         const float* a, int lda, long long, const float* b, int ldb, long long, const float* beta, float* c, int ldc, long long, int) {
  return cublasSgemm(handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t*, int* found) {
  *found = 1;
  return done;
}
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a, cublasLtMatrixLayout_t, const void* b, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  for (const void* operand : {a, b, static_cast<const void*>(d)}) content_of(operand, 1);
  queue(stream, "biased product");
  return done;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { *id = {}; return ncclSuccess; }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int ranks, ncclUniqueId, int rank, ncclConfig_t*) {
  *group = new ncclComm{ranks, rank};
  require(std::getenv("NCCL_RUNTIME_CONNECT") != nullptr, "NCCL is told to connect at once");
  log("connect " + std::to_string(ranks));
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { log("disconnect"); return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { log("abort"); return ncclSuccess; }
ncclResult_t ncclGroupStart() { ++open_groups; return ncclSuccess; }
ncclResult_t ncclGroupEnd() { --open_groups; return ncclSuccess; }
ncclResult_t ncclAllReduce(const void* from, void* into, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t group, cudaStream_t stream) {
  // The only sum whose value matters: a group counts its members with it.
  if (type == ncclInt32) std::memcpy(content_of(into, sizeof(int)), &group->ranks, sizeof(int));
  return transfer("all-reduce", from, 1, into, 1, bytes_of(count, type), -1, group, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* into, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t group, cudaStream_t stream) {
  return transfer("reduce-scatter", from, group->ranks, into, 1, bytes_of(count, type), -1, group, stream);
}
ncclResult_t ncclAllGather(const void* from, void* into, size_t count, ncclDataType_t type, ncclComm_t group, cudaStream_t stream) {
  return transfer("all-gather", from, 1, into, group->ranks, bytes_of(count, type), -1, group, stream);
}
ncclResult_t ncclReduce(const void* from, void* into, size_t count, ncclDataType_t type, ncclRedOp_t, int root, ncclComm_t group, cudaStream_t stream) {
  return transfer("reduce", from, 1, into, root == group->rank, bytes_of(count, type), root, group, stream);
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t group, cudaStream_t stream) {
  return transfer("broadcast", data, 1, data, 1, bytes_of(count, type), root, group, stream);
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t group, cudaStream_t stream) {
  require(open_groups > 0, "a send is grouped");
  return transfer("send", from, 1, nullptr, 0, bytes_of(count, type), peer, group, stream);
}
ncclResult_t ncclRecv(void* into, size_t count, ncclDataType_t type, int peer, ncclComm_t group, cudaStream_t stream) {
  require(open_groups > 0, "a receive is grouped");
  return transfer("receive", nullptr, 0, into, 1, bytes_of(count, type), peer, group, stream);
}

}  // extern "C"
// clang-format on
