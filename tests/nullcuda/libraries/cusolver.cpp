// cuSOLVER: the sizes of workspaces that torch allocates for LU and Cholesky factorisations.
#include <cstddef>

extern "C" {

int cusolverDnSgetrf_bufferSize(void*, int, int, void*, int, int* size) { return *size = 0; }
int cusolverDnDgetrf_bufferSize(void*, int, int, void*, int, int* size) { return *size = 0; }

int cusolverDnXpotrf_bufferSize(void*, void*, int, long, int, void*, long, int, size_t* device, size_t* host) {
  return *device = *host = 0;
}

}  // extern "C"
