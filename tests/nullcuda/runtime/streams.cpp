// Streams, events, and the thread that plays the device.
//
// Queued work is put off for as long as CUDA allows: it runs only once something waits for it, in this process or
// another. So a missing wait reads stale values every time, not once in a while.
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <utility>

#include "internal.h"

using namespace std::chrono_literals;

namespace nullcuda {
namespace {

constexpr long LONGEST_QUEUE = 1024;  // a real launch blocks at about this depth too
constexpr auto DEADLINE = 300s;
using Clock = std::chrono::steady_clock;

struct Position {
  Stream* stream = nullptr;
  long count = 0;

  bool reached() const { return !stream || stream->done >= count; }
  bool ask() const {
    if (!reached()) stream->wanted = std::max(stream->wanted, count);
    return reached();
  }
};

struct Event {
  Position position;
  std::shared_ptr<Capture> capture;
  std::vector<int> nodes;
  SharedFile shared;  // of an interprocess event

  Signal* signal() const { return reinterpret_cast<Signal*>(shared.data); }
};

struct Promise {
  Signal* signal;
  long number;
  Position position;
};

// Never destroyed, as the device's thread may outlive main().
struct Device {
  std::vector<Stream*> streams;
  std::map<int, Stream*> default_streams;
  std::vector<Promise> promises;  // completions that another process may ask for
  std::condition_variable_any asked, progressed;
  bool started = false, running = false, exiting = false;
  cudaError_t error = cudaSuccess;
}& device = *new Device;

Stream* new_stream() { return device.streams.emplace_back(new Stream{current_device}); }

// The wanted streams whose next task can run.
std::vector<Stream*> runnable(bool* blocked) {
  std::erase_if(device.promises, [](Promise& promise) { return promise.position.reached(); });
  for (auto& promise : device.promises) {
    if (promise.signal->wanted >= promise.number) promise.position.ask();
  }
  std::vector<Stream*> found;
  for (long before = -1, total = 0; found.empty() && total != before;) {  // a wait may make another stream wanted
    before = total, total = 0, *blocked = false;
    for (Stream* stream : device.streams) {
      if (stream->done >= stream->wanted) continue;
      auto& ready = stream->queue.front().ready;
      if (!ready || ready()) found.push_back(stream);
      else *blocked = true;
    }
    for (Stream* stream : device.streams) total += stream->wanted;
  }
  return found;
}

void play_the_device() {
  std::mt19937 random;
  Lock lock(state_lock());
  while (true) {
    bool blocked = false;
    if (device.exiting) return;
    auto streams = runnable(&blocked);
    if (streams.empty()) {
      // Another process cannot wake this thread, so while it might ask or answer, look now and then.
      if (blocked || !device.promises.empty()) device.asked.wait_for(lock, 500us);
      else device.asked.wait(lock);
      continue;
    }
    Stream* stream = streams[random() % streams.size()];
    auto run = std::move(stream->queue.front().run);
    device.running = true;
    lock.unlock();
    if (run) run();
    run = nullptr;
    lock.lock();
    device.running = false;
    stream->queue.pop_front();
    stream->done++;
    device.progressed.notify_all();
  }
}

// Work that is still queued dies with the process. It must not run while torch's globals are being destroyed.
void stop_the_device() {
  Lock lock(state_lock());
  device.exiting = true;
  device.progressed.wait_for(lock, 10s, [] { return !device.running; });
}

void wake_the_device() {
  if (!std::exchange(device.started, true)) {
    std::thread(play_the_device).detach();
    atexit(stop_the_device);
  }
  device.asked.notify_all();
}

bool has_died(int process) {
  std::string name, state;
  std::ifstream stat("/proc/" + std::to_string(process) + "/stat");
  std::getline(stat, name, ')') >> state;
  return state.empty() || state == "Z";
}

bool ask(Signal* signal, long number) {
  if (signal->wanted < number) signal->wanted = number;
  return signal->completed >= number || signal->aborted || (signal->owner && has_died(signal->owner));
}

}  // namespace

thread_local HostCode* host_code = nullptr;
bool computing = true;

std::recursive_mutex& state_lock() {
  static auto* lock = new std::recursive_mutex;
  return *lock;
}

Stream* stream_of(cudaStream_t handle) {
  if (reinterpret_cast<size_t>(handle) > 2) return reinterpret_cast<Stream*>(handle);
  auto& stream = device.default_streams[current_device];
  return stream ? stream : stream = new_stream();
}

void enqueue(Stream* stream, Task task) {
  Lock lock(state_lock());
  stream->queue.push_back(std::move(task));
  stream->queued++;
}

// The caller must not hold the lock, which is given up while waiting.
cudaError_t drain(Stream* stream, long count) {
  Lock lock(state_lock());
  Position position{stream, count};
  if (!position.ask()) wake_the_device();
  while (!position.reached() && !device.exiting) {
    long done = stream->done;
    if (!device.progressed.wait_for(lock, DEADLINE, [&] { return stream->done != done; })) {
      return fail(cudaErrorLaunchTimeout);
    }
  }
  return device.error ? fail(std::exchange(device.error, cudaSuccess)) : cudaSuccess;
}

cudaError_t drain_device(int number) {
  std::vector<Position> ends;
  {
    Lock lock(state_lock());
    for (Stream* stream : device.streams) {
      if (stream->device == number) ends.emplace_back(Position{stream, stream->queued}).ask();
    }
  }
  cudaError_t first = cudaSuccess;
  for (auto& end : ends) {
    if (auto error = drain(end.stream, end.count); !first) first = error;
  }
  return first;
}

void fail_later(cudaError_t error, const std::string& message) {
  fprintf(stderr, "nullcuda: %s\n", message.c_str());
  Lock lock(state_lock());
  device.error = error;
}

void execute(Work& work, int number) {
  for (auto& span : work.spans) {
    if (!is_reachable(span.begin, number)) {
      return fail_later(cudaErrorIllegalAddress, work.name + " uses memory that is freed, or is another device's");
    }
  }
  try {
    if (work.run) work.run(work.spans);
  } catch (std::exception& error) {
    std::string message = error.what();
    fail_later(cudaErrorAssert, work.name + ": " + message.substr(0, message.find('\n')));
  }
}

cudaError_t submit(cudaStream_t handle, Work work) {
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  if (stream->capture) return add_to_capture(stream, std::move(work));
  if (!computing) return cudaSuccess;
  enqueue(stream, {nullptr, [work = std::move(work), number = stream->device]() mutable { execute(work, number); }});
  if (stream->queued - stream->done < LONGEST_QUEUE) return cudaSuccess;
  long half = stream->queued - LONGEST_QUEUE / 2;
  lock.unlock();
  return drain(stream, half);
}

cudaError_t launch(cudaStream_t handle, const char* name, void* workspace, size_t size) {
  counters[LAUNCHES]++;
  if (!computing) return cudaSuccess;
  if (!host_code) {
    fail_later(cudaErrorNotSupported, std::string(name) + " was launched outside any operator, so it has no values");
    return cudaSuccess;
  }
  host_code->launched = true;
  if (!size) return cudaSuccess;
  auto* begin = static_cast<char*>(workspace);
  return submit(handle, {name, nullptr, {{begin, begin + size, true}}});
}

bool is_capturing(cudaStream_t handle) {
  Lock lock(state_lock());
  return stream_of(handle)->capture != nullptr;
}

void queue_completion(cudaStream_t handle, Signal* signal, long number) {
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  signal->owner = getpid();
  enqueue(stream, {nullptr, [=] { signal->completed = std::max<long>(signal->completed, number); }});
  device.promises.push_back({signal, number, {stream, stream->queued}});
  wake_the_device();
}

void queue_wait(cudaStream_t handle, Signal* signal, long number) {
  Lock lock(state_lock());
  enqueue(stream_of(handle), {[=] { return ask(signal, number); }, nullptr});
}

}  // namespace nullcuda

using namespace nullcuda;

extern "C" {

void nullcuda_set_computing(int on) { computing = on; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  Lock lock(state_lock());
  *handle = reinterpret_cast<cudaStream_t>(new_stream());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned) {
  return cudaStreamCreateWithPriority(handle, 0, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  counters[WAITS]++;
  if (stream->capture) return invalidate(*stream->capture);
  if (auto error = forbidden_in_capture("cudaStreamSynchronize")) return error;
  long count = stream->queued;
  lock.unlock();
  return drain(stream, count);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  if (stream->capture) return invalidate(*stream->capture);
  if (Position{stream, stream->queued}.ask()) return cudaSuccess;
  wake_the_device();
  return fail(cudaErrorNotReady);
}

cudaError_t cudaDeviceSynchronize() {
  counters[WAITS]++;
  if (auto error = invalidate_all_captures()) return error;
  return drain_device(current_device);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  auto* event = new Event;
  if (flags & cudaEventInterprocess) event->shared = SharedFile::create(sizeof(Signal));
  *handle = reinterpret_cast<cudaEvent_t>(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  auto* event = reinterpret_cast<Event*>(handle);
  if (event->signal()) close(event->shared.descriptor);  // it stays mapped, as queued tasks may name it
  delete event;
  return cudaSuccess;
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* exported, cudaEvent_t handle) {
  auto* event = reinterpret_cast<Event*>(handle);
  if (!event->signal()) return fail(cudaErrorInvalidValue);
  strncpy(exported->reserved, event->shared.path().c_str(), sizeof exported->reserved);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* handle, cudaIpcEventHandle_t exported) {
  auto shared = SharedFile::open(exported.reserved);
  if (!shared.data) return fail(cudaErrorInvalidResourceHandle);
  *handle = reinterpret_cast<cudaEvent_t>(new Event{.shared = shared});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  Lock lock(state_lock());
  auto* event = reinterpret_cast<Event*>(handle);
  Stream* stream = stream_of(stream_handle);
  if (stream->capture && event->signal()) return invalidate(*stream->capture);
  if (stream->capture && stream->capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (event->signal()) queue_completion(stream_handle, event->signal(), ++event->signal()->issued);
  event->position = {stream, stream->queued};
  event->capture = stream->capture;
  event->nodes = stream->tail;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
  return cudaEventRecord(handle, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned) {
  Lock lock(state_lock());
  auto* event = reinterpret_cast<Event*>(handle);
  Stream* stream = stream_of(stream_handle);
  if (event->capture || stream->capture) return join_capture(stream, event->capture, event->nodes);
  if (event->signal()) queue_wait(stream_handle, event->signal(), event->signal()->issued);
  else enqueue(stream, {[position = event->position] { return position.ask(); }, nullptr});
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Lock lock(state_lock());
  auto* event = reinterpret_cast<Event*>(handle);
  if (event->capture) {
    event->capture->invalid |= !event->capture->ended;
    return fail(cudaErrorCapturedEvent);
  }
  if (auto error = forbidden_in_capture("cudaEventQuery")) return error;
  if (event->signal() ? ask(event->signal(), event->signal()->issued) : event->position.ask()) return cudaSuccess;
  wake_the_device();
  return fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  counters[WAITS]++;
  for (auto deadline = Clock::now() + DEADLINE; Clock::now() < deadline; std::this_thread::sleep_for(100us)) {
    if (auto error = cudaEventQuery(handle); error != cudaErrorNotReady) return error;
    cudaGetLastError();
  }
  return fail(cudaErrorLaunchTimeout);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 0;  // time is not modelled
  return cudaSuccess;
}

}  // extern "C"
