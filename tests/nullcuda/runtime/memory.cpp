// Device memory, which is host memory in files that other processes can map, and copies.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "internal.h"

namespace nullcuda {
namespace {

constexpr int PINNED = -1;

struct Block {
  SharedFile file;
  int device;  // or PINNED
  bool imported = false;
};

auto& blocks = *new std::map<const char*, Block>;
auto& used = *new std::map<int, size_t>;  // by device

Block* block_at(const void* address) {
  auto* at = static_cast<const char*>(address);
  auto next = blocks.upper_bound(at);
  if (next == blocks.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  return at < block.file.data + block.file.size ? &block : nullptr;
}

size_t capacity() {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, current_device);
  return properties.totalGlobalMem;
}

SharedFile mapped(int descriptor) {
  size_t size = lseek(descriptor, 0, SEEK_END);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  return data == MAP_FAILED ? SharedFile{} : SharedFile{descriptor, static_cast<char*>(data), size};
}

cudaError_t allocate(void** address, size_t size, int device) {
  Lock lock(state_lock());
  if (auto error = forbidden_in_capture("an allocation")) return error;
  if (device != PINNED && used[device] + size > capacity()) return fail(cudaErrorMemoryAllocation);
  auto file = SharedFile::create(std::max<size_t>(size, 1));
  if (!file.data) return fail(cudaErrorMemoryAllocation);
  blocks[file.data] = {file, device};
  used[device] += file.size;
  *address = file.data;
  return cudaSuccess;
}

Span span_of(const void* address, size_t size, bool written) {
  auto* begin = static_cast<const char*>(address);
  return {begin, begin + size, written};
}

}  // namespace

SharedFile SharedFile::create(size_t size) {
  int descriptor = memfd_create("nullcuda", MFD_CLOEXEC);
  return ftruncate(descriptor, size) ? SharedFile{} : mapped(descriptor);
}

SharedFile SharedFile::open(const char* path) { return mapped(::open(path, O_RDWR | O_CLOEXEC)); }

std::string SharedFile::path() const { return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor); }

bool is_allocated(const void* address) {
  Lock lock(state_lock());
  return block_at(address);
}

bool is_pinned(const void* address) { return is_reachable(address, PINNED); }

bool is_reachable(const void* address, int device) {
  Lock lock(state_lock());
  Block* block = block_at(address);
  return block && (block->device == device || block->device == PINNED);
}

}  // namespace nullcuda

using namespace nullcuda;

// What an IPC handle holds.
struct Exported {
  char path[40];
  int process, device;
  void* address;  // so that a handle differs from that of an earlier block with the same descriptor
};

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current_device); }

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, PINNED); }

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (auto error = forbidden_in_capture("cudaFree")) return error;
  Lock lock(state_lock());
  Block block = *block_at(address);
  lock.unlock();
  cudaError_t error = drain_device(block.device == PINNED ? current_device : block.device);
  lock.lock();
  if (!block.imported) used[block.device] -= block.file.size;
  blocks.erase(block.file.data);
  close(block.file.descriptor);
  // The addresses are never used again, so that a stale one is always caught.
  mmap(address, block.file.size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return error;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock(state_lock());
  *total = capacity();
  *free = *total - used[current_device];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Lock lock(state_lock());
  *attributes = {};
  if (Block* block = block_at(address)) {
    attributes->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0);
    attributes->devicePointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  Lock lock(state_lock());
  Exported exported{{}, getpid(), physical_device(), address};
  strcpy(exported.path, block_at(address)->file.path().c_str());
  *handle = {};
  memcpy(handle->reserved, &exported, sizeof exported);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  Lock lock(state_lock());
  Exported exported;
  memcpy(&exported, handle.reserved, sizeof exported);
  if (exported.process == getpid()) return fail(cudaErrorDeviceUninitialized);
  if (exported.device != physical_device()) return fail(cudaErrorPeerAccessUnsupported);
  auto file = SharedFile::open(exported.path);
  if (!file.data) return fail(cudaErrorInvalidResourceHandle);
  blocks[file.data] = {file, current_device, true};
  *address = file.data;
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* address) { return cudaFree(address); }

// As in CUDA, ordinary host memory is read or written before the call returns, and pinned memory at any later time.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (host_code && kind == cudaMemcpyDeviceToHost) throw ReadsDevice{};
  if (host_code) return launch(stream, "a copy");
  counters[LAUNCHES]++;
  if (!size) return cudaSuccess;
  if (!computing && kind == cudaMemcpyDeviceToHost) memmove(to, from, size);  // or the host would read garbage
  if (!is_allocated(from) && !is_capturing(stream)) {
    std::string staged(static_cast<const char*>(from), computing ? size : 0);
    auto copy = [to, staged = std::move(staged)](auto&) { memcpy(to, staged.data(), staged.size()); };
    return submit(stream, {"a copy from the host", std::move(copy), {span_of(to, size, true)}});
  }
  Work work{"a copy", [=](auto&) { memmove(to, from, size); }, {span_of(from, size, false)}};
  if (is_allocated(to)) {
    work.spans.push_back(span_of(to, size, true));
    return submit(stream, work);
  }
  auto error = submit(stream, work);
  counters[WAITS]--;  // the caller's own wait follows, and the two are one
  return error ? error : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  counters[LAUNCHES]++;
  return submit(stream, {"a copy between devices", [=](auto&) { memmove(to, from, size); }});
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  auto error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  if (host_code) return launch(stream, "a fill");
  counters[LAUNCHES]++;
  return submit(stream, {"a fill", [=](auto&) { memset(to, byte, size); }, {span_of(to, size, true)}});
}

}  // extern "C"
