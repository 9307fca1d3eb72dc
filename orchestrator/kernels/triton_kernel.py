"""The kernel for float32 chains on a GPU: one Triton launch for each product, on exactly each member's rows."""

import os
from functools import cache
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator import fallbacks
from orchestrator.base import devices
from orchestrator.compat.settings import matmul_allows_tf32
from orchestrator.compat.tensors import is_symbolic_zero
from orchestrator.kernels import products
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.segments import Layers, SegmentKernel, activations, layers_fit, new_rows
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain, Dropout
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording

# With equal rows, cuBLAS is at its best, and only saving launches on small members can beat it.
_MOST_WEIGHTS, _MOST_ROWS = 1 << 15, 256
# One program sums all of a member's rows for the weights' gradient, which is slow and rounds badly past this.
_MOST_ROUTED_ROWS = 1 << 15
_TILE_ROWS, _ADAM_TILE = 16, 1024
_SLACK = 0.05
_PROGRAMS = 4096  # enough to fill any GPU


@cache
def programs(device: torch.device) -> Any:
    """The module of Triton programs, if they can run on this device. On the CPU that takes Triton's interpreter."""
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None
    try:
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
            raise ImportError("they need an NVIDIA GPU of sm_80 or later")
        return import_module("orchestrator.kernels.triton_programs")
    except ImportError as error:
        _report("kernels", device, error)
        return None


def _report(what: str, device: torch.device, error: Exception) -> None:
    fallbacks.report(f"Torch's operators run in place of the Triton {what} on {device}: {fallbacks.first_line(error)}.")


def adam(
    weights: Tensor, grad: Tensor, first: Tensor, second: Tensor, table: Tensor, steps: Tensor, active: Any, flags: Any
) -> None:
    """One step of Adam on N x P weights. See the program for the arguments."""
    rows, width = weights.shape
    sizes = width, weights.stride(0), steps.stride(0)
    with devices.made_current(weights.device):
        program = programs(weights.device).adam[-(-width // _ADAM_TILE), rows]
        program(weights, grad, first, second, table, steps, active, *sizes, *flags, _ADAM_TILE)


@cache
@recording.paused()
def adam_works(device: torch.device) -> bool:
    """Triton needs a C compiler and a driver that suits it. So a first step is tried, and compared with its formula."""
    if programs(device) is None:
        return False
    rate, beta1, beta2, slope = 0.5, 0.9, 0.999, 2.0
    state = torch.zeros(3, 1, 16, dtype=torch.float32, device=device)  # the weights and the two moments
    table = torch.tensor([[rate, beta1, beta2, 1e-8, 0.0]], dtype=torch.float64, device=device)
    grad, expected = torch.full_like(state[0], slope), [-rate, (1 - beta1) * slope, (1 - beta2) * slope**2]
    try:
        adam(state[0], grad, state[1], state[2], table, torch.ones_like(grad[:, :1]), None, (False, False))
        if not torch.allclose(state, state.new_tensor(expected).view(3, 1, 1), rtol=1e-4):
            raise ArithmeticError("its result is not torch's")
    except Exception as error:
        _report("Adam", device, error)
        return False
    return True


def _tile(size: int) -> int:
    return min(64, max(16, 1 << (size - 1).bit_length()))


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    y: Tensor,
    gate: Any,
    starts: Any,
    transposed: bool,
    relu: bool,
    precision: str,
) -> None:
    members, k, n = len(weight), x.shape[-1], y.shape[-1]
    rows, n_tiles = x.shape[-2], -(-n // _tile(n))
    row_programs = max(1, min(-(-rows // _TILE_ROWS), max(4, _PROGRAMS // (members * n_tiles))))
    with devices.made_current(x.device):
        programs(x.device).product[members, n_tiles, row_programs](
            *(x, weight, bias, y, gate, starts, rows, weight.stride(0), 0 if bias is None else bias.stride(0)),
            *(k, n, transposed, relu, precision, _TILE_ROWS, _tile(k), _tile(n)),
        )


def _weight_gradient(x: Tensor, grad: Tensor, weight_grad: Any, bias_grad: Any, starts: Any, precision: str) -> None:
    into = bias_grad if weight_grad is None else weight_grad
    k, n = x.shape[-1], grad.shape[-1]
    with devices.made_current(x.device):
        programs(x.device).weight_gradient[len(into), -(-n // _tile(n)), -(-k // _tile(k))](
            *(x, grad, weight_grad, bias_grad, starts, x.shape[-2], into.stride(0)),
            *(k, n, precision, 2 * _TILE_ROWS, _tile(k), _tile(n)),
        )


class TritonSegment:
    def __init__(self, layers: Layers, weights: FlatParameters) -> None:
        self._layers, self._weights = layers, weights
        self._widths = [weights.columns[step.weight].shape[1] for step, *_ in layers]

    def _activations(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [x.contiguous(), *activations(hidden, self._layers, self._weights)]

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        hidden, y = new_rows(x, sum(self._widths[:-1]), False), new_rows(x, self._widths[-1], layout.spare)
        values, columns = [*self._activations(x, hidden), y], self._weights.columns
        for (step, relu, _), given, made in zip(self._layers, values, values[1:]):
            operands = given, columns[step.weight], None if step.bias is None else columns[step.bias], made
            recording.device_call(_product, *operands, None, layout.starts, True, relu, _precision(), writes=[made])
        return y, hidden

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        values, weights, starts = self._activations(x, hidden), self._weights, layout.starts
        grad, columns = grad.contiguous(), dict(enumerate([] if into is None else weights.split(into)))
        for depth, (step, *_) in reversed(list(enumerate(self._layers))):
            given, targets = (
                values[depth],
                [columns.get(step.weight), columns.get(-1 if step.bias is None else step.bias)],
            )
            if written := [target for target in targets if target is not None]:
                recording.device_call(_weight_gradient, given, grad, *targets, starts, _precision(), writes=written)
            if not depth and not for_input:
                return None
            gate = given if depth and self._layers[depth - 1].relu else None
            earlier = new_rows(given, given.shape[-1], layout.spare and not depth)
            operands = grad, weights.columns[step.weight], None, earlier, gate
            recording.device_call(_product, *operands, starts, False, False, _precision(), writes=[earlier])
            grad = earlier
        return grad


def _precision() -> str:
    """Triton's own default is TF32, whatever torch has been told."""
    return "tf32" if matmul_allows_tf32() else "ieee"


class TritonKernel(SegmentKernel):
    description = "a Triton kernel"

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        weights = members.stack.weights
        if chain is None or weights.ragged or weights.flat.dtype != torch.float32 or not layers_fit(chain, weights):
            return None
        if programs(weights.flat.device) is None:
            return None
        try:
            without_dropout = chain._replace(steps=tuple(s for s in chain.steps if not isinstance(s, Dropout)))
            cls(members, without_dropout)._check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton needs a C compiler and a driver that suits it
            _report("kernel", weights.flat.device, error)
            return None
        return cls(members, chain)

    def _check(self) -> None:
        """The output and both gradients, against torch's. A ReLU may round to its other side, hence the slack."""
        size, (features, _, device) = self.weights.size, self._input_kind
        x = torch.linspace(-1, 1, size * 3 * features, dtype=torch.float32, device=device).view(size, 3, features)
        flat, own_x = self.weights.flat.data.requires_grad_(), x.clone().requires_grad_()
        # Saved tensors are kept out of the sight of an enclosing checkpoint.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        # Autograd's own thread has no CUDA context yet, and cuBLAS would warn of that.
        here = torch.autograd.set_multithreading_enabled(False)
        with torch.autocast(device.type, enabled=False), torch.enable_grad(), unhooked, here:
            y = products.evaluate(self.chain, self.weights.split(flat) + self.weights.constants, own_x)
            seed = torch.ones_like(y)
            expected = y, *torch.autograd.grad(y, (own_x, flat), seed, materialize_grads=True)
            with torch.no_grad():
                own_y, saved, _ = self.forward(x, Layout(size), True)
                flat_grad = torch.zeros_like(flat)
                found: Any = own_y, self.backward(seed, saved, None, Layout(size), flat_grad, True), flat_grad
        for ours, torchs in zip(found, expected):
            finite = torchs.isfinite()  # a member may have diverged
            error, scale = (torch.where(finite, t.detach(), 0).double().norm() for t in (ours - torchs, torchs))
            if not error <= _SLACK * scale:
                raise ArithmeticError("its result is not torch's")

    def segment(self, layers: Layers) -> TritonSegment:
        return TritonSegment(layers, self.weights)

    def suits(self, call: Call, layout: Layout) -> bool:
        x = call.args[0]
        if layout.starts is None:
            wins = self.weight_count <= _MOST_WEIGHTS and x.shape[1] <= _MOST_ROWS
        else:
            wins = layout.most <= _MOST_ROUTED_ROWS
        return wins and self.can_read([x]) and super().suits(call, layout)

    def can_read(self, tensors: Any) -> bool:
        return all(type(t) is Tensor and not t.is_neg() and not is_symbolic_zero(t) for t in tensors)
