// Gives CUDA operators their values.
//
// Each operator first runs torch's real CUDA host code, with its checks, allocations and launches. The launches
// compute nothing. Then the CPU's kernel for the whole operator is queued on the same stream, on the same addresses.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"
#include "values.h"

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

namespace nullcuda {
namespace {

// Their host code is right as it stands: it only moves memory, or calls other operators, which get values themselves.
const std::set<std::string> LEFT_ALONE = {
    "aten::_local_scalar_dense", "aten::resize_",   "aten::set_",
    "aten::record_stream",       "aten::is_set_to", "aten::_cudnn_rnn_flatten_weight",
};
// They have no CUDA kernel in the dispatcher, but launch kernels all the same.
const std::set<std::string> ALSO_HOOKED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};

// Keeps autograd, autocast and Python's modes away from what this file does with tensors.
struct Unobserved {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : Tensor();
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (IValue item : value.toList()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

// With an undefined tensor for each that is missing, so that two lists of results line up.
std::vector<Tensor> tensors_in(const IValue& value) {
  if (value.isTensorList()) return value.toTensorVector();
  return {value.isTensor() ? value.toTensor() : Tensor()};
}

// A CPU tensor on the same memory. It holds no reference, as a kernel holds none. A CPU tensor among the arguments
// is copied, as a launch takes its value along.
Tensor on_host(const Tensor& tensor, std::vector<Span>& spans, bool written) {
  if (!tensor.is_cuda()) {
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }
  if (!tensor.numel()) return at::empty(tensor.sizes(), tensor.scalar_type());
  auto* begin = static_cast<const char*>(tensor.const_data_ptr());
  int64_t extent = 1;
  for (int axis = 0; axis < tensor.dim(); axis++) extent += (tensor.size(axis) - 1) * tensor.stride(axis);
  spans.push_back({begin, begin + extent * tensor.element_size(), written});
  Tensor alias = at::from_blob(const_cast<char*>(begin), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : op_(op), special_(special_for(op.schema().name())), arguments_(stack.end() - count(), stack.end()) {
    for (auto& argument : arguments_) {
      map_tensors(argument, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && device_ < 0) device_ = tensor.get_device();
        return tensor;
      });
    }
  }

  // A copy between the host and a device, or between two devices, is made of cudaMemcpy and of simpler copies.
  bool is_transfer() const {
    return name() == "aten::copy_" && arguments_[0].toTensor().device() != arguments_[1].toTensor().device();
  }

  void run(c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    c10::cuda::CUDAGuard guard(device_);
    size_t below = stack.size() - count();
    bool draws = op_.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) take_philox_state(0);
    Values results;
    try {
      results = run_host_code(keys);
      queue_values(results);
    } catch (ReadsDevice&) {
      if (draws) take_philox_state(4);  // the host code has stopped before it could advance the generator
      results = compute_now();
    }
    stack.resize(below);
    stack.insert(stack.end(), results.begin(), results.end());
  }

 private:
  const std::string& name() const { return op_.schema().name(); }
  size_t count() const { return op_.schema().arguments().size(); }
  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(device_).stream(); }

  bool writes(size_t n) const {
    auto& arguments = op_.schema().arguments();
    if (arguments[n].alias_info()) return arguments[n].alias_info()->isWrite();
    // BatchNorm updates its running statistics without saying so in its signature.
    auto training = op_.schema().argumentIndexWithName("training");
    return arguments[n].name().starts_with("running_") && training && arguments_[*training].toBool();
  }

  void take_philox_state(uint64_t increment) {
    at::Generator generator = at::globalContext().defaultGenerator(at::Device(at::kCUDA, device_));
    for (auto& argument : arguments_) {
      if (argument.isGenerator()) generator = argument.toGenerator();
    }
    std::scoped_lock lock(generator.mutex());
    philox_ = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(increment);
  }

  Values run_host_code(c10::DispatchKeySet keys) {
    struct Inside : HostCode {
      Inside() { host_code = this; }
      ~Inside() { host_code = nullptr; }
    } inside;
    if (special_ && special_->allocate) {
      Unobserved unobserved;
      launch(stream(), name().c_str());
      return special_->allocate(arguments_);
    }
    Values stack = arguments_;
    op_.redispatchBoxed(keys, &stack);
    return stack;
  }

  Values host_arguments(std::vector<Span>& spans) const {
    Values found;
    for (size_t n = 0; n < count(); n++) {
      auto& argument = arguments_[n];
      if (argument.isGenerator()) found.emplace_back();
      else if (argument.isDevice()) found.emplace_back(at::Device(at::kCPU));
      else found.push_back(map_tensors(argument, [&](auto& tensor) { return on_host(tensor, spans, writes(n)); }));
    }
    return found;
  }

  // What computes the results on the CPU. It may be called many times, by a graph.
  std::function<Values(Values)> kernel() const {
    return [op = op_, special = special_, state = philox_](Values values) {
      Unobserved unobserved;
      Philox philox;
      if (state && state->captured_) {
        philox = {uint64_t(*state->seed_.ptr), uint64_t(*state->offset_.ptr) + state->offset_intragraph_};
      } else if (state) {
        philox = {state->seed_.val, state->offset_.val};
      }
      if (special && special->compute) return special->compute(values, philox);
      if (auto n = op.schema().argumentIndexWithName("generator")) values[*n] = philox.generator();
      op.callBoxed(&values);
      return values;
    };
  }

  void queue_values(const Values& results) {
    Unobserved unobserved;
    Work work{name().substr(strlen("aten::"))};
    Values arguments = host_arguments(work.spans);
    std::vector<std::vector<Tensor>> targets(results.size());
    for (size_t n = 0; n < results.size(); n++) {
      if (op_.schema().returns()[n].alias_info()) continue;
      targets[n] = tensors_in(map_tensors(results[n], [&](auto& tensor) { return on_host(tensor, work.spans, true); }));
    }
    if (std::ranges::none_of(work.spans, &Span::written) && !results.empty()) return;  // it only looked at shapes
    work.run = [compute = kernel(), arguments, targets](auto&) {
      Values computed = compute(arguments);
      Unobserved unobserved;
      for (size_t n = 0; n < std::min(targets.size(), computed.size()); n++) {
        auto sources = tensors_in(computed[n]);
        for (size_t k = 0; k < std::min(targets[n].size(), sources.size()); k++) {
          // What is saved for the backward may have another size on the CPU, and is then not needed there.
          const Tensor &target = targets[n][k], &source = sources[k];
          if (target.defined() && source.defined() && target.numel() == source.numel()) {
            target.copy_(source.reshape(target.sizes()));
          }
        }
      }
    };
    C10_CUDA_CHECK(submit(stream(), std::move(work)));
  }

  // The host code needs a value from the device, as that of nonzero does. So wait, as it would, and compute at once.
  Values compute_now() {
    C10_CUDA_CHECK(cudaStreamSynchronize(stream()));
    Unobserved unobserved;
    std::vector<Span> unused;
    Values arguments = host_arguments(unused);
    for (size_t n = 0; n < count(); n++) {
      if (writes(n)) arguments[n] = map_tensors(arguments[n], [](auto& tensor) { return tensor.clone(); });
    }
    Values results = kernel()(arguments);
    Values edited;
    for (size_t n = 0; n < count(); n++) {
      if (!writes(n)) continue;
      const Tensor &target = arguments_[n].toTensor(), &source = arguments[n].toTensor();
      on_host(target.resize_(source.sizes()), unused, true).copy_(source);
      edited.push_back(target);
    }
    if (!edited.empty()) return results.empty() ? results : edited;
    for (auto& result : results) {
      result = map_tensors(result, [&](auto& source) {
        Tensor target = at::empty(source.sizes(), source.options().device(at::kCUDA, device_));
        on_host(target, unused, true).copy_(source);
        return target;
      });
    }
    return results;
  }

  c10::OperatorHandle op_;
  const Special* special_;
  Values arguments_;
  c10::DeviceIndex device_ = -1;
  std::optional<at::PhiloxCudaState> philox_;
};

void hook(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  // The compiler's fake tensors have CUDA among their keys too, below Meta.
  bool is_cuda = keys.highestBackendKey() == c10::BackendComponent::CUDABit && keys.has(DispatchKey::Dense);
  if (host_code || !is_cuda) return op.redispatchBoxed(below, stack);
  if (!computing && !special_for(op.schema().name())) return op.redispatchBoxed(below, stack);
  Call call(op, *stack);
  if (call.is_transfer()) return op.redispatchBoxed(below, stack);
  call.run(below, *stack);
}

bool needs_values(const c10::OperatorHandle& op) {
  auto& schema = op.schema();
  auto is_view = [](auto& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  if (!schema.name().starts_with("aten::") || LEFT_ALONE.count(schema.name())) return false;
  // An operator that picks its own back end, such as arange, fills its result through another.
  if (std::ranges::any_of(schema.returns(), is_view) || op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) return false;
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) || (ALSO_HOOKED.count(schema.name()) && schema.overload_name().empty());
}

}  // namespace

at::Generator Philox::generator() const { return at::detail::createCPUGenerator(seed * 1000003 + offset); }

}  // namespace nullcuda

// BackendSelect is the last stop of every operator before its CUDA kernel.
extern "C" void nullcuda_hook_operators() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::BackendSelect, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && nullcuda::needs_values(*op)) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&nullcuda::hook>());
    }
  }
}
