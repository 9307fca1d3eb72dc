// NCCL for two ranks that send and receive, under torch's real ProcessGroupNCCL.
//
// It keeps the rules that our transport has to respect. Two ranks cannot share a GPU. A transfer is queued on a
// stream, and a send does not finish until its receive has run, so two ranks that both send first are stuck.
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "device.h"

using namespace nullcuda;
using namespace std::chrono_literals;

namespace {

enum Result { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5 };
constexpr size_t LARGEST_MESSAGE = 1 << 30;  // the file is sparse
constexpr size_t ITEM_SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t

struct Channel {
  std::atomic<int> device;  // 1 + the sender's, once it has joined
  Signal sent, received;
  char message[LARGEST_MESSAGE];
};

struct Communicator {
  Channel *outgoing, *incoming;
  int rank;
};

struct UniqueId {
  char path[128];
};

Work copying(const char* name, char* to, const char* from, size_t size, Span on_device) {
  return {name, [=](auto&) { memcpy(to, from, size); }, {on_device}};
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  *version = 22900;
  return SUCCESS;
}

const char* ncclGetErrorString(int result) { return result == INVALID_USAGE ? "invalid usage" : "an error"; }
const char* ncclGetLastError(void*) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  strncpy(id->path, SharedFile::create(2 * sizeof(Channel)).path().c_str(), sizeof id->path);
  return SUCCESS;
}

int ncclCommInitRank(Communicator** made, int ranks, UniqueId id, int rank) {
  auto* channels = reinterpret_cast<Channel*>(SharedFile::open(id.path).data);
  if (!channels || ranks != 2) return channels ? INVALID_USAGE : SYSTEM_ERROR;
  Communicator own{channels + rank, channels + 1 - rank, rank};
  own.outgoing->sent.owner = own.incoming->received.owner = getpid();
  own.outgoing->device = 1 + physical_device();
  for (auto deadline = std::chrono::steady_clock::now() + 120s; !own.incoming->device;) {
    if (std::chrono::steady_clock::now() > deadline) return SYSTEM_ERROR;
    std::this_thread::sleep_for(1ms);
  }
  *made = new Communicator(own);
  return own.incoming->device == own.outgoing->device ? INVALID_USAGE : SUCCESS;
}

int ncclCommInitRankConfig(Communicator** made, int ranks, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, ranks, id, rank);
}

int ncclSend(const char* data, size_t count, int type, int, Communicator* communicator, cudaStream_t stream) {
  Channel* channel = communicator->outgoing;
  size_t size = count * ITEM_SIZES[type];
  if (size > LARGEST_MESSAGE || is_capturing(stream)) return INVALID_USAGE;
  long number = ++channel->sent.issued;
  submit(stream, copying("ncclSend", channel->message, data, size, {data, data + size, false}));
  queue_completion(stream, &channel->sent, number);
  queue_wait(stream, &channel->received, number);
  return SUCCESS;
}

int ncclRecv(char* data, size_t count, int type, int, Communicator* communicator, cudaStream_t stream) {
  Channel* channel = communicator->incoming;
  size_t size = count * ITEM_SIZES[type];
  if (size > LARGEST_MESSAGE || is_capturing(stream)) return INVALID_USAGE;
  long number = ++channel->received.issued;
  queue_wait(stream, &channel->sent, number);
  submit(stream, copying("ncclRecv", data, channel->message, size, {data, data + size, true}));
  queue_completion(stream, &channel->received, number);
  return SUCCESS;
}

int ncclCommGetAsyncError(Communicator*, int* result) { return *result = SUCCESS; }

int ncclCommCount(Communicator*, int* ranks) {
  *ranks = 2;
  return SUCCESS;
}

int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return SUCCESS;
}

// Ends this rank's own waits.
int ncclCommAbort(Communicator* communicator) {
  communicator->outgoing->received.aborted = communicator->incoming->sent.aborted = true;
  return SUCCESS;
}

}  // extern "C"
