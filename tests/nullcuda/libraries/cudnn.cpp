// cuDNN: recurrent layers and BatchNorm, for which torch reads back sizes and the layout of the flat weights.
// Convolutions never get here; see values/special.cpp.
#include <algorithm>

#include "device.h"

namespace {

struct Handle {
  cudaStream_t stream;
};

struct Shape {
  int sizes[3];
};

// The flat weights have every matrix, layer by layer and direction by direction, and then every bias.
struct Recurrent {
  size_t gates, item_size, inputs, hidden, outputs, layers, directions;

  bool projects() const { return outputs != hidden; }
  size_t inputs_of(size_t cell) const { return cell < directions ? inputs : outputs * directions; }
  size_t cells() const { return layers * directions; }

  // How many elements the matrices of the first `count` cells have.
  size_t matrices(size_t count) const {
    size_t total = 0;
    for (size_t cell = 0; cell < count; cell++) {
      total += gates * hidden * (inputs_of(cell) + outputs) + (projects() ? outputs * hidden : 0);
    }
    return total;
  }
};

constexpr int LSTM = 2, GRU = 3, FLOAT = 0, DOUBLE = 1, VERSION = 99900;

int set_size(size_t* place, size_t size) {
  if (place) *place = size;
  return 0;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
const char* cudnnGetErrorString(int) { return "an error of the null cuDNN"; }

int cudnnGetProperty(int which, int* value) {
  int parts[] = {VERSION / 10000, VERSION / 100 % 100, VERSION % 100};
  *value = parts[which];
  return 0;
}

int cudnnCreate(Handle** handle) {
  *handle = new Handle{};
  return nullcuda::forbidden_in_capture("cudnnCreate");
}

int cudnnSetStream(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cudnnCreateTensorDescriptor(Shape** shape) { return !(*shape = new Shape{}); }
int cudnnCreateRNNDescriptor(Recurrent** layer) { return !(*layer = new Recurrent{}); }

int cudnnDestroyTensorDescriptor(Shape* shape) {
  delete shape;
  return 0;
}

int cudnnGetTensorNdDescriptor(Shape* shape, int, int*, int* axes, int* sizes, int*) {
  *axes = 3;
  std::copy_n(shape->sizes, 3, sizes);
  return 0;
}

int cudnnSetRNNDescriptor_v8(Recurrent* layer, int, int cell, int, int bidirectional, int, int type, int, int,
                             int inputs, int hidden, int outputs, int layers) {
  layer->gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
  layer->item_size = type == DOUBLE ? 8 : type == FLOAT ? 4 : 2;
  layer->inputs = inputs, layer->hidden = hidden, layer->outputs = outputs ? outputs : hidden;
  layer->layers = layers, layer->directions = 1 + bidirectional;
  return 0;
}

int cudnnGetRNNWeightSpaceSize(Handle*, Recurrent* r, size_t* size) {
  return set_size(size, r->item_size * (r->matrices(r->cells()) + r->cells() * 2 * r->gates * r->hidden));
}

// `part` counts the input's gates, then the hidden state's, then the projection.
int cudnnGetRNNWeightParams(Handle*, Recurrent* r, int cell, size_t, char* flat, int part, Shape* matrix_shape,
                            char** matrix, Shape* bias_shape, char** bias) {
  int gates = r->gates, hidden = r->hidden, inputs = r->inputs_of(cell), outputs = r->outputs;
  size_t before = size_t(hidden) * (std::min(part, gates) * inputs + std::max(part - gates, 0) * outputs);
  if (matrix_shape) {
    *matrix_shape = part == 2 * gates ? Shape{1, outputs, hidden} : Shape{1, hidden, part < gates ? inputs : outputs};
    *matrix = flat + r->item_size * (r->matrices(cell) + before);
  }
  if (bias_shape) {
    *bias_shape = {1, hidden, 1};
    *bias = flat + r->item_size * (r->matrices(r->cells()) + (cell * 2 * gates + part) * hidden);
  }
  return 0;
}

int cudnnGetRNNTempSpaceSizes(Handle*, void*, int, void*, size_t* workspace, size_t* reserve) {
  return set_size(workspace, 256) + set_size(reserve, 256);
}

int cudnnDropoutGetStatesSize(Handle*, size_t* size) { return set_size(size, 1024); }

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle*, int, int, void*, void*, void*, void*, void*,
                                                             size_t* size) {
  return set_size(size, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle*, int, int, void*, void*, size_t* size) {
  return set_size(size, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle*, int, int, void*, void*, void*, void*, void*, void*,
                                                      void*, size_t* size) {
  return set_size(size, 0);
}

#define KERNEL(name) \
  int name(Handle* handle) { return nullcuda::launch(handle->stream, #name); }

KERNEL(cudnnRNNForward) KERNEL(cudnnRNNBackwardData_v8) KERNEL(cudnnRNNBackwardWeights_v8)
KERNEL(cudnnBatchNormalizationForwardTrainingEx) KERNEL(cudnnBatchNormalizationForwardInference)
KERNEL(cudnnBatchNormalizationBackwardEx)

}  // extern "C"
