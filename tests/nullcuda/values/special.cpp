// Values for the operators that have no CPU kernel to borrow them from, or not one with the same results.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_embedding_bag.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rnn_relu.h>
#include <ATen/ops/rnn_tanh.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

#include "values.h"

using at::Tensor;
using c10::IValue;

namespace nullcuda {
namespace {

using Tensors = std::vector<Tensor>;

Tensor tensor(const IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

Tensor or_zero(const IValue& value, const Tensor& like) {
  return tensor(value).defined() ? value.toTensor() : at::zeros_like(like);
}

Tensor plus(const Tensor& values, const IValue& bias) { return tensor(bias).defined() ? values + bias.toTensor() : values; }

// The gradients of `inputs`, by running `forward` again under autograd. Undefined tensors are passed over.
Tensors differentiate(Tensors inputs, const std::function<Tensors(const Tensors&)>& forward, const Tensors& grads) {
  c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set, c10::default_excluded_set);
  Tensors leaves, roots, seeds;
  for (auto& input : inputs) {
    if (input.defined()) leaves.push_back(input = input.detach().clone().requires_grad_());
  }
  Tensors outputs = forward(inputs);
  for (size_t n = 0; n < grads.size(); n++) {
    if (grads[n].defined()) roots.push_back(outputs[n]), seeds.push_back(grads[n]);
  }
  Tensors found = torch::autograd::grad(roots, leaves, seeds, false, false, true);
  auto next = found.begin();
  for (auto& input : inputs) {
    if (input.defined()) input = next->defined() ? *next : at::zeros_like(input), next++;
  }
  return inputs;
}

Tensor kept_by_dropout(const Tensor& like, double rate, Philox philox) {
  return at::empty(like.sizes(), at::kBool).bernoulli_(1 - rate, philox.generator());
}

// The CPU's kernel would draw from the generator that the host is using.
Values dropout(const Values& a, Philox philox) {
  double rate = a[2].isNone() || a[2].toBool() ? a[1].toDouble() : 0;
  Tensor kept = kept_by_dropout(tensor(a[0]), rate, philox);
  return {tensor(a[0]) * kept * (rate < 1 ? 1 / (1 - rate) : 0), kept};
}

// --- Attention. Its backward repeats the forward's dropout from the generator state that the forward returned.

Tensor attend(const Tensors& in, double rate, bool causal, const IValue& scale, Philox philox) {
  auto &query = in[0], &bias = in[3];
  auto wide = c10::promoteTypes(query.scalar_type(), at::kFloat);
  auto for_each_head = [&](const Tensor& t) { return t.to(wide).repeat_interleave(query.size(1) / t.size(1), 1); };
  Tensor scores = query.to(wide).matmul(for_each_head(in[1]).mT());
  scores = scores * (scale.isNone() ? 1 / std::sqrt(query.size(-1)) : scale.toDouble());
  if (bias.defined()) scores = scores + bias;
  if (causal) scores = scores.masked_fill(at::ones(scores.sizes(), at::kBool).triu(1), -INFINITY);
  Tensor weights = scores.softmax(-1).nan_to_num(0);
  if (rate > 0) weights = weights * kept_by_dropout(weights, rate, philox) / (1 - rate);
  return weights.matmul(for_each_head(in[2])).to(query.scalar_type());
}

Tensors attention_inputs(const Values& a, int first, int bias) {
  return {tensor(a[first]), tensor(a[first + 1]), tensor(a[first + 2]), bias < 0 ? Tensor() : tensor(a[bias])};
}

Values attention_backward(const Values& a, int bias, double rate, bool causal, const Tensor& seed, const Tensor& offset) {
  Philox philox;
  if (rate > 0) philox = {seed.item().toUInt64(), offset.item().toUInt64()};
  auto forward = [&](const Tensors& in) { return Tensors{attend(in, rate, causal, a.back(), philox)}; };
  Tensors grads = differentiate(attention_inputs(a, 1, bias), forward, {tensor(a[0])});
  return {grads.begin(), grads.end()};
}

Tensor number(uint64_t value) { return at::tensor(int64_t(value)); }

Values efficient_attention(const Values& a, Philox philox) {
  Tensor output = attend(attention_inputs(a, 0, 3), a[5].toDouble(), a[6].toBool(), a.back(), philox);
  return {output, {}, number(philox.seed), number(philox.offset)};
}

Values efficient_attention_backward(const Values& a, Philox) {
  return attention_backward(a, 4, a[9].toDouble(), a[11].toBool(), tensor(a[7]), tensor(a[8]));
}

Values flash_attention(const Values& a, Philox philox) {
  Tensor output = attend(attention_inputs(a, 0, -1), a[3].toDouble(), a[4].toBool(), a.back(), philox);
  return {output, {}, {}, {}, {}, {}, at::cat({number(philox.seed), number(philox.offset)})};
}

Values flash_attention_backward(const Values& a, Philox) {
  Tensor state = tensor(a[12]);
  return attention_backward(a, -1, a[10].toDouble(), a[11].toBool(), state[0], state[1]);
}

// --- Recurrent cells. The workspace holds what the backward needs.

Values lstm_cell(const Values& a, Philox) {
  auto gates = plus(plus(tensor(a[0]) + tensor(a[1]), a[3]), a[4]).chunk(4, 1);
  Tensor input = gates[0].sigmoid(), forget = gates[1].sigmoid(), fresh = gates[2].tanh(), output = gates[3].sigmoid();
  Tensor cell = forget * tensor(a[2]) + input * fresh;
  return {output * cell.tanh(), cell, at::cat({input, forget, fresh, output}, 1)};
}

Values lstm_cell_backward(const Values& a, Philox) {
  Tensor before = tensor(a[2]), squashed = tensor(a[3]).tanh(), hidden_grad = or_zero(a[0], before);
  auto gates = tensor(a[4]).chunk(4, 1);
  auto &input = gates[0], &forget = gates[1], &fresh = gates[2], &output = gates[3];
  Tensor cell_grad = or_zero(a[1], before) + hidden_grad * output * (1 - squashed * squashed);
  Tensor grad = at::cat({cell_grad * fresh * input * (1 - input), cell_grad * before * forget * (1 - forget),
                         cell_grad * input * (1 - fresh * fresh), hidden_grad * squashed * output * (1 - output)}, 1);
  return {grad, cell_grad * forget, grad.sum(0)};
}

Values gru_cell(const Values& a, Philox) {
  auto x = plus(tensor(a[0]), a[3]).chunk(3, 1), h = plus(tensor(a[1]), a[4]).chunk(3, 1);
  Tensor reset = (x[0] + h[0]).sigmoid(), keep = (x[1] + h[1]).sigmoid(), fresh = (x[2] + reset * h[2]).tanh();
  return {fresh + keep * (tensor(a[2]) - fresh), at::cat({reset, keep, fresh, tensor(a[2]), h[2]}, 1)};
}

Values gru_cell_backward(const Values& a, Philox) {
  auto saved = tensor(a[1]).chunk(5, 1);
  auto &reset = saved[0], &keep = saved[1], &fresh = saved[2], &before = saved[3], &from_hidden = saved[4];
  Tensor grad = tensor(a[0]), fresh_grad = grad * (1 - keep) * (1 - fresh * fresh);
  Tensor reset_grad = fresh_grad * from_hidden * reset * (1 - reset);
  Tensor keep_grad = grad * (before - fresh) * keep * (1 - keep);
  Tensor x = at::cat({reset_grad, keep_grad, fresh_grad}, 1), h = at::cat({reset_grad, keep_grad, fresh_grad * reset}, 1);
  return {x, h, grad * keep, x.sum(0), h.sum(0)};
}

// --- cuDNN's whole recurrent layers. `in` is the input, the two states and the weights. The options begin at `first`.

Tensors recurrent_inputs(const Values& a) {
  Tensors in{tensor(a[0]), tensor(a[4]), tensor(a[5])};
  for (auto& weight : a[1].toTensorVector()) in.push_back(weight);
  return in;
}

Tensors recur(const Tensors& in, const Values& a, int first) {
  int64_t mode = a[first].toInt(), layers = a[first + 3].toInt();
  bool batch_first = a[first + 4].toBool(), both_ways = a[first + 7].toBool(), has_bias = a[2].toInt() >= 4;
  bool drops = a[first + 5].toDouble() > 0 && a[first + 6].toBool();
  TORCH_CHECK(!drops && a[first + 8].toList().empty(), "the null device has no dropout or packed rows in cuDNN");
  Tensors weights(in.begin() + 3, in.end());
  if (mode == 2) {
    auto [y, h, c] = at::lstm(in[0], {in[1], in[2]}, weights, has_bias, layers, 0., true, both_ways, batch_first);
    return {y, h, c};
  }
  using Layer = std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, at::TensorList, bool, int64_t, double, bool, bool, bool);
  Layer* layers_by_mode[] = {at::rnn_relu, at::rnn_tanh, nullptr, at::gru};
  auto [y, h] = layers_by_mode[mode](in[0], in[1], weights, has_bias, layers, 0., true, both_ways, batch_first);
  return {y, h};
}

Values recurrent(const Values& a, Philox) {
  Tensors outputs = recur(recurrent_inputs(a), a, 6);
  return {outputs.begin(), outputs.end()};
}

Values recurrent_backward(const Values& a, Philox) {
  Tensors seeds{tensor(a[7]), tensor(a[8]), tensor(a[5]).defined() ? tensor(a[9]) : Tensor()};
  Tensors grads = differentiate(recurrent_inputs(a), [&](const Tensors& in) { return recur(in, a, 10); }, seeds);
  return {grads[0], grads[1], grads[2], Tensors(grads.begin() + 3, grads.end())};
}

// --- Normalisation.

Values batch_norm(const Values& a, Philox) {
  auto [y, mean, scale] = at::native_batch_norm(tensor(a[0]), tensor(a[1]), tensor(a[2]), tensor(a[3]), tensor(a[4]),
                                                a[5].toBool(), a[6].toDouble(), a[7].toDouble());
  return {y, mean, scale};
}

Values batch_norm_backward(const Values& a, Philox) {
  auto [x, weight, bias] = at::native_batch_norm_backward(tensor(a[1]), tensor(a[0]), tensor(a[2]), {}, {}, tensor(a[5]),
                                                          tensor(a[6]), true, a[7].toDouble(), {true, true, true});
  return {x, weight, bias};
}

Values rms_norm_backward(const Values& a, Philox) {
  Tensor scale = tensor(a[3]), weight = tensor(a[4]), x = tensor(a[1]).reshape({scale.numel(), -1});
  Tensor grad = tensor(a[0]).reshape(x.sizes()), normed = x * (scale = scale.reshape({-1, 1}));
  Tensor inner = weight.defined() ? grad * weight.flatten() : grad;
  return {scale * (inner - normed * (inner * normed).mean(1, true)), (grad * normed).sum(0)};
}

// CUDA's backward needs each index's bag and each bag's size, which the CPU's forward may leave out.
Values embedding_bag(const Values& a, Philox) {
  Tensor indices = tensor(a[1]), offsets = tensor(a[2]);
  auto [y, _, sizes, largest] = at::_embedding_bag(tensor(a[0]), indices, offsets, a[3].toBool(), a[4].toInt(), false,
                                                   a[6].toOptional<Tensor>(), a[7].toBool(), a[8].toInt());
  return {y, at::searchsorted(offsets, at::arange(indices.numel(), offsets.options()), false, true) - 1, sizes, largest};
}

// --- Convolutions. Torch's host code plans them through cuDNN's graph interface, which is too large to stand in for.

at::MemoryFormat format_for(const Tensor& input, const Tensor& weight) {
  auto format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

Values convolution_output(const Values& a) {
  Tensor input = tensor(a[0]), weight = tensor(a[1]);
  bool transposed = a[6].toBool();
  int64_t groups = a[8].toInt(), channels = transposed ? weight.size(0) : weight.size(1) * groups;
  TORCH_CHECK(input.dim() == weight.dim() && input.size(1) == channels && input.dtype() == weight.dtype(),
              "A convolution with weights ", weight.sizes(), " cannot take the input ", input.sizes());
  std::vector<int64_t> sizes{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (int axis = 2; axis < input.dim(); axis++) {
    auto option = [&](int n) {
      auto values = a[n].toIntVector();
      return values[values.size() > 1 ? axis - 2 : 0];
    };
    int64_t stride = option(3), padding = option(4), reach = option(5) * (weight.size(axis) - 1) + 1;
    if (transposed) sizes.push_back((input.size(axis) - 1) * stride - 2 * padding + reach + option(7));
    else sizes.push_back((input.size(axis) + 2 * padding - reach) / stride + 1);
  }
  return {at::empty(sizes, input.options(), format_for(input, weight))};
}

Values convolution_gradients(const Values& a) {
  Tensor input = tensor(a[1]), weight = tensor(a[2]);
  auto wanted = a.back().toBoolList();
  auto format = format_for(input, weight);
  return {wanted[0] ? at::empty_like(input, format) : Tensor(), wanted[1] ? at::empty_like(weight, format) : Tensor(),
          wanted[2] ? at::empty({tensor(a[0]).size(1)}, weight.options()) : Tensor()};
}

}  // namespace

const Special* special_for(const std::string& name) {
  static const auto& table = *new std::map<std::string, Special>{
      {"aten::native_dropout", {dropout}},
      {"aten::_scaled_dot_product_efficient_attention", {efficient_attention}},
      {"aten::_scaled_dot_product_efficient_attention_backward", {efficient_attention_backward}},
      {"aten::_scaled_dot_product_flash_attention", {flash_attention}},
      {"aten::_scaled_dot_product_flash_attention_backward", {flash_attention_backward}},
      {"aten::_thnn_fused_lstm_cell", {lstm_cell}},
      {"aten::_thnn_fused_lstm_cell_backward_impl", {lstm_cell_backward}},
      {"aten::_thnn_fused_gru_cell", {gru_cell}},
      {"aten::_thnn_fused_gru_cell_backward", {gru_cell_backward}},
      {"aten::_cudnn_rnn", {recurrent}},
      {"aten::_cudnn_rnn_backward", {recurrent_backward}},
      {"aten::cudnn_batch_norm", {batch_norm}},
      {"aten::cudnn_batch_norm_backward", {batch_norm_backward}},
      {"aten::_fused_rms_norm_backward", {rms_norm_backward}},
      {"aten::_embedding_bag", {embedding_bag}},
      {"aten::convolution", {nullptr, convolution_output}},
      {"aten::convolution_backward", {nullptr, convolution_gradients}},
  };
  auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace nullcuda
