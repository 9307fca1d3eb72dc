// What only the files of the runtime share.
#pragma once
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "device.h"

namespace nullcuda {

// One lock for all the runtime's state. Work runs without it.
std::recursive_mutex& state_lock();
using Lock = std::unique_lock<std::recursive_mutex>;

struct Stream;

struct GraphNode {
  Work work;
  std::vector<int> after;  // the nodes that must have finished
};

struct Capture {
  unsigned long long id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalid = false, ended = false, checked = false;
  std::vector<GraphNode> nodes;
  std::set<Stream*> streams;
};

// An entry of a stream's queue. While `ready` is false the stream stands still. It also asks for what it waits for.
struct Task {
  std::function<bool()> ready;
  std::function<void()> run;
};

struct Stream {
  int device;
  std::deque<Task> queue;
  long queued = 0, wanted = 0, done = 0;  // counts of tasks. None runs until it is wanted.
  std::shared_ptr<Capture> capture;
  std::vector<int> tail;  // in a capture: the nodes that the next one comes after
};

extern thread_local int current_device;
Stream* stream_of(cudaStream_t handle);
void enqueue(Stream* stream, Task task);
cudaError_t drain(Stream* stream, long count);
cudaError_t drain_device(int device);
void execute(Work& work, int device);

cudaError_t add_to_capture(Stream* stream, Work work);
cudaError_t join_capture(Stream* stream, std::shared_ptr<Capture> capture, const std::vector<int>& nodes);
cudaError_t invalidate(Capture& capture);
cudaError_t invalidate_all_captures();

bool is_reachable(const void* address, int device);
cudaError_t fail(cudaError_t error);
// An error on the device's thread. The next wait returns it, once, so that a test can go on.
void fail_later(cudaError_t error, const std::string& message);

}  // namespace nullcuda
