// cuBLAS. A product computes nothing here, but it writes its handle's workspace, which a graph must therefore own.
#include "device.h"

namespace {

struct Handle {
  cudaStream_t stream;
  void* workspace;
  size_t size;
};

constexpr int EXECUTION_FAILED = 13;

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
  *handle = new Handle{};
  return nullcuda::forbidden_in_capture("cublasCreate") ? EXECUTION_FAILED : 0;
}

int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t size) {
  handle->workspace = workspace, handle->size = size;
  return 0;
}

#define PRODUCT(name) \
  int name(Handle* h) { return nullcuda::launch(h->stream, #name, h->workspace, h->size) ? EXECUTION_FAILED : 0; }
#define PRODUCTS(name) PRODUCT(cublasS##name) PRODUCT(cublasD##name)

PRODUCTS(gemm_v2) PRODUCTS(gemmStridedBatched) PRODUCTS(gemv_v2) PRODUCTS(dot_v2) PRODUCTS(trsm_v2)
PRODUCTS(trsmBatched) PRODUCTS(getrfBatched) PRODUCTS(getrsBatched)
PRODUCT(cublasGemmEx) PRODUCT(cublasSgemmEx) PRODUCT(cublasGemmStridedBatchedEx) PRODUCT(cublasDotEx)

}  // extern "C"
