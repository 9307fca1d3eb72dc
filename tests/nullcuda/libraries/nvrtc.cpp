// NVRTC, with which torch compiles some elementwise kernels at their first use. Every program compiles to 8 bytes.
#include <cstddef>

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13, *minor = 0;
  return 0;
}

int nvrtcGetCUBINSize(void*, size_t* size) {
  *size = 8;
  return 0;
}

int nvrtcGetPTXSize(void* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }

}  // extern "C"
