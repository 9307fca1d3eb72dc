// Exponential smoothing with one rate for each row. Each value depends on the one before, so it cannot be vectorised.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

using at::Tensor;

static Tensor forward(const Tensor& x, const Tensor& rate) {
  Tensor y = at::empty_like(x);
  auto in = x.accessor<float, 2>(), out = y.accessor<float, 2>();
  auto a = rate.accessor<float, 1>();
  for (int64_t row = 0; row < x.size(0); row++) {
    float level = 0;
    for (int64_t t = 0; t < x.size(1); t++) out[row][t] = level += a[row] * (in[row][t] - level);
  }
  return y;
}

static std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& x, const Tensor& rate, const Tensor& y) {
  Tensor for_x = at::empty_like(x), for_rate = at::empty_like(rate);
  auto g = grad.accessor<float, 2>(), in = x.accessor<float, 2>(), out = y.accessor<float, 2>();
  auto gx = for_x.accessor<float, 2>();
  auto a = rate.accessor<float, 1>(), ga = for_rate.accessor<float, 1>();
  for (int64_t row = 0; row < x.size(0); row++) {
    float carried = 0;
    ga[row] = 0;
    for (int64_t t = x.size(1) - 1; t >= 0; t--) {
      carried = g[row][t] + (1 - a[row]) * carried;
      gx[row][t] = a[row] * carried;
      ga[row] += carried * (in[row][t] - (t ? out[row][t - 1] : 0));
    }
  }
  return {for_x, for_rate};
}

TORCH_LIBRARY(smooth, m) {
  m.def("forward", forward);
  m.def("backward", backward);
}
