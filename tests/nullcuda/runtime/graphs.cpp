// Stream capture and graphs, by the rules of the CUDA programming guide.
//
// A launch runs the nodes in a random order that the edges allow. The first one also looks for races: two nodes with
// no path between them, of which one writes memory that the other touches.
#include <algorithm>
#include <random>
#include <utility>

#include "internal.h"

namespace nullcuda {
namespace {

using Graph = std::shared_ptr<Capture>;

auto& captures = *new std::set<Graph>;  // that are under way
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

struct {
  std::string name;
  int count = 0;
} corruption;

bool conflict(const Work& one, const Work& other) {
  for (auto& a : one.spans) {
    for (auto& b : other.spans) {
      if ((a.written || b.written) && a.begin < b.end && b.begin < a.end) return true;
    }
  }
  return false;
}

void count_races(const std::vector<GraphNode>& nodes) {
  size_t words = nodes.size() / 64 + 1;
  std::vector<std::vector<uint64_t>> ancestors(nodes.size(), std::vector<uint64_t>(words));  // a bit for each node
  for (size_t n = 0; n < nodes.size(); n++) {
    for (int parent : nodes[n].after) {
      for (size_t w = 0; w < words; w++) ancestors[n][w] |= ancestors[parent][w];
      ancestors[n][parent / 64] |= 1ull << parent % 64;
    }
    for (size_t m = 0; m < n; m++) {
      bool ordered = ancestors[n][m / 64] >> m % 64 & 1;
      if (ordered || !conflict(nodes[n].work, nodes[m].work) || counters[RACES]++ >= 5) continue;
      fprintf(stderr, "nullcuda: a race between %s and %s\n", nodes[m].work.name.c_str(), nodes[n].work.name.c_str());
    }
  }
}

void run_in_random_order(Capture& graph, int device) {
  static std::mt19937 random;
  auto& nodes = graph.nodes;
  std::vector<int> unfinished(nodes.size()), ready;
  std::vector<std::vector<int>> children(nodes.size());
  for (size_t n = 0; n < nodes.size(); n++) {
    for (int parent : nodes[n].after) children[parent].push_back(n);
    if (!(unfinished[n] = nodes[n].after.size())) ready.push_back(n);
  }
  while (!ready.empty()) {
    // Mostly depth first, which lets one branch get far ahead of the others.
    if (random() % 4 == 0) std::swap(ready[random() % ready.size()], ready.back());
    int n = ready.back();
    ready.pop_back();
    size_t known = nodes[n].work.spans.size();
    execute(nodes[n].work, device);
    if (graph.checked) nodes[n].work.spans.resize(known);
    for (int child : children[n]) {
      if (!--unfinished[child]) ready.push_back(child);
    }
  }
  if (!std::exchange(graph.checked, true)) count_races(nodes);
}

bool all_joined(const Capture& capture, const std::vector<int>& tail) {
  std::vector<bool> joined(capture.nodes.size());
  for (int n : tail) joined[n] = true;
  for (int n = joined.size(); n--;) {
    if (!joined[n]) return false;
    for (int parent : capture.nodes[n].after) joined[parent] = true;
  }
  return true;
}

void corrupt_if_asked(Capture& capture) {
  if (!corruption.count) return;
  for (auto& node : capture.nodes) {
    if (node.work.name != corruption.name) continue;
    node.work.run = nullptr;
    corruption.count--;
    return;
  }
}

}  // namespace

cudaError_t invalidate(Capture& capture) {
  capture.invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t invalidate_all_captures() {
  Lock lock(state_lock());
  cudaError_t error = cudaSuccess;
  for (auto& capture : captures) error = invalidate(*capture);
  return error;
}

// For calls that may wait or allocate. Whether they end a capture depends on its mode and on this thread's.
cudaError_t forbidden_in_capture(const char* call) {
  Lock lock(state_lock());
  for (auto& capture : captures) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    bool global = thread_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
    if (global || capture->thread == std::this_thread::get_id()) {
      fprintf(stderr, "nullcuda: %s was called during a capture\n", call);
      return invalidate(*capture);
    }
  }
  return cudaSuccess;
}

cudaError_t add_to_capture(Stream* stream, Work work) {
  auto& capture = *stream->capture;
  if (capture.invalid) return fail(cudaErrorStreamCaptureInvalidated);
  capture.nodes.push_back({std::move(work), stream->tail});
  stream->tail = {int(capture.nodes.size()) - 1};
  return cudaSuccess;
}

// `stream` waits for an event that was recorded after these nodes of `capture`, or outside any capture.
cudaError_t join_capture(Stream* stream, Graph capture, const std::vector<int>& nodes) {
  if (capture && capture->ended) return fail(cudaErrorInvalidValue);
  if (!capture || (stream->capture && stream->capture != capture)) {
    stream->capture->invalid = true;
    return fail(capture ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureIsolation);
  }
  if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (stream == stream_of(nullptr)) {
    capture->invalid = true;
    return fail(cudaErrorStreamCaptureImplicit);
  }
  stream->capture = capture;
  capture->streams.insert(stream);
  for (int n : nodes) {
    if (!std::count(stream->tail.begin(), stream->tail.end(), n)) stream->tail.push_back(n);
  }
  return cudaSuccess;
}

}  // namespace nullcuda

using namespace nullcuda;

extern "C" {

void nullcuda_corrupt_graphs(const char* name, int count) { corruption = {name, count}; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long last_id;
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  if (stream == stream_of(nullptr) || stream->capture) return fail(cudaErrorIllegalState);
  stream->capture = std::make_shared<Capture>(Capture{++last_id, stream, mode, std::this_thread::get_id()});
  stream->capture->streams = {stream};
  captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Lock lock(state_lock());
  Stream* stream = stream_of(handle);
  Graph capture = stream->capture;
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
  bool joined = all_joined(*capture, stream->tail);
  for (Stream* own : capture->streams) own->capture = nullptr, own->tail = {};
  captures.erase(capture);
  capture->ended = true;
  if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!joined) return fail(cudaErrorStreamCaptureUnjoined);
  counters[GRAPHS]++;
  counters[FORKS] += capture->streams.size() - 1;
  corrupt_if_asked(*capture);
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(capture));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  Lock lock(state_lock());
  auto& capture = stream_of(handle)->capture;
  *status = cudaStreamCaptureStatusNone;
  if (capture) *status = capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  Lock lock(state_lock());
  auto& capture = stream_of(handle)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture.get());
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = (*reinterpret_cast<Graph*>(graph))->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return cudaGraphInstantiateWithFlags(executable, graph, 0);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<Graph*>(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Graph graph = *reinterpret_cast<Graph*>(executable);
  counters[GRAPH_LAUNCHES]++;
  if (is_capturing(handle)) return invalidate(*stream_of(handle)->capture);
  return submit(handle, {"a graph", [graph](auto&) { run_in_random_order(*graph, graph->origin->device); }});
}

}  // extern "C"
