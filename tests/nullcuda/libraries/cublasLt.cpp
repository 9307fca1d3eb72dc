// cuBLASLt, which torch uses for a product with a bias.
#include "device.h"

extern "C" {

int cublasLtCreate(void** handle) {
  *handle = new char;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void* workspace, size_t size, cudaStream_t stream) {
  return nullcuda::launch(stream, "cublasLtMatmul", workspace, size) ? 13 : 0;
}

}  // extern "C"
