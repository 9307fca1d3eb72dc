// The driver: what torch asks of it, and the launch of a Triton program.
#include <cuda.h>

#include <cstring>
#include <stdexcept>

#include "device.h"

using namespace nullcuda;

namespace {

// A Triton program as triton_ir.py compiles it. It runs the whole grid, and reports the memory that it touches.
using Touch = void (*)(void* spans, const char* begin, const char* end, int written);
using Program = void (*)(const unsigned* grid, const uint64_t* arguments, Touch touch, void* spans);

struct Function {
  std::string name;
  Program program = nullptr;  // none for a kernel that torch has compiled at run time
  std::string kinds;          // for each argument: 'p' for a pointer, or its size as a digit
};

void touch(void* spans, const char* begin, const char* end, int written) {
  if (!is_allocated(begin) || !is_allocated(end - 1)) throw std::runtime_error("it went outside the device's memory");
  static_cast<std::vector<Span>*>(spans)->push_back({begin, end, !!written});
}

template <class T>
CUresult answer(T* place, T value) {
  *place = value;
  return CUDA_SUCCESS;
}

const auto CONTEXT = reinterpret_cast<CUcontext>(1);

}  // namespace

extern "C" {

int nullcuda_is_in_operator() { return host_code != nullptr; }

void nullcuda_set_program(Function* function, Program program, const char* kinds) {
  function->program = program;
  function->kinds = kinds;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void** given, void**) {
  auto* function = reinterpret_cast<Function*>(handle);
  if (y > 65535 || z > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (host_code || !function->program) return CUresult(launch(stream, function->name.c_str()));
  counters[LAUNCHES]++;
  Work work{function->name};
  std::vector<uint64_t> arguments(function->kinds.size());
  for (size_t n = 0; n < arguments.size(); n++) {
    bool is_pointer = function->kinds[n] == 'p';
    memcpy(&arguments[n], given[n], is_pointer ? 8 : function->kinds[n] - '0');
    auto* address = reinterpret_cast<const char*>(arguments[n]);
    if (is_pointer && address) work.spans.push_back({address, address, false});
  }
  work.run = [=](std::vector<Span>& spans) {
    unsigned grid[] = {x, y, z};
    function->program(grid, arguments.data(), touch, &spans);
  };
  return CUresult(submit(stream, work));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** given, void**) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, 0, 0, 0, 0, c->hStream, given, nullptr);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, reinterpret_cast<CUmodule>(1)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return answer(function, reinterpret_cast<CUfunction>(new Function{name}));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  if (!is_allocated(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
  return answer(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, CONTEXT); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, CONTEXT); }
CUresult cuDeviceGet(CUdevice* device, int number) { return answer(device, number); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult error, const char** text) { return answer(text, cudaGetErrorString(cudaError_t(error))); }

}  // extern "C"
