// What the parts of the null device share: work, the streams that it is queued on, and signals between processes.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

namespace nullcuda {

enum Counter { LAUNCHES, WAITS, GRAPHS, GRAPH_LAUNCHES, FORKS, RACES, COUNTERS };
extern long counters[COUNTERS];
extern bool computing;  // see free_launches() in __init__.py

struct Span {
  const char *begin, *end;
  bool written;
};

// What a kernel does. `run` is called on the device's thread, and must never need Python's lock. It may add to
// `spans` the memory that it turns out to touch.
struct Work {
  std::string name;
  std::function<void(std::vector<Span>& spans)> run;
  std::vector<Span> spans;
};

// Queue the work, or add it to the stream's capture.
cudaError_t submit(cudaStream_t stream, Work work);

// A launch by torch or by a library. It computes nothing: values/dispatch.cpp queues the whole operator's result.
cudaError_t launch(cudaStream_t stream, const char* name, void* workspace = nullptr, size_t size = 0);

// Set while this thread is in the host code of an operator that will be given values afterwards.
struct HostCode {
  bool launched = false;
};
extern thread_local HostCode* host_code;

// Thrown through such host code when it reads the device, which has no value for it yet.
struct ReadsDevice {};

// Count `issued` up to announce something, and queue `complete` for that number. Another process can then queue a
// wait for it. A Signal lies in memory that both have mapped.
struct Signal {
  std::atomic<long> issued, wanted, completed;
  std::atomic<int> owner;  // the process that completes it; a wait ends if that has died
  std::atomic<bool> aborted;
};
void queue_completion(cudaStream_t stream, Signal* signal, long number);
void queue_wait(cudaStream_t stream, Signal* signal, long number);

// Memory that another process can map by its path, which fits an IPC handle.
struct SharedFile {
  int descriptor = -1;
  char* data = nullptr;
  size_t size = 0;
  static SharedFile create(size_t size);
  static SharedFile open(const char* path);
  std::string path() const;
};

int physical_device();  // the current one's number in the machine, whatever CUDA_VISIBLE_DEVICES is
bool is_allocated(const void* address);
bool is_pinned(const void* address);
bool is_capturing(cudaStream_t stream);
cudaError_t forbidden_in_capture(const char* call);

}  // namespace nullcuda
