"""Our Triton kernels, each of which is compared with torch's operators before it is first used.

A small float32 chain is one launch for its forward and one for its backward. A wider one goes to cuBLAS if its members
have equal rows, and otherwise takes a launch for each product, on exactly each member's rows.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator import fallbacks
from orchestrator.base import devices, trees
from orchestrator.compat.settings import matmul_allows_tf32
from orchestrator.compat.tensors import is_symbolic_zero
from orchestrator.kernels import products
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.kernels.segments import Layers, Segment, activations, layers_fit, new_output, new_rows
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain, Dropout
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording

# A program that holds a whole member runs out of registers past these, and has to go through all its rows by itself.
_WIDEST, _MOST_LAYERS, _MOST_WEIGHTS = 64, 4, 1 << 13
_MOST_ROWS, _MOST_UNEVEN_ROWS = 256, 1024
# Rows in a tile and warps, for the forward and the backward: by whether a layer is over 32 wide, and the precision.
# Each was the best that was measured on an H100, where a bad one has cost a hundred times as much.
_SETTINGS = {
    (False, "ieee"): ((32, 2), (32, 4)),
    (False, "tf32"): ((32, 2), (32, 2)),
    (True, "ieee"): ((64, 4), (32, 8)),
    (True, "tf32"): ((64, 4), (32, 4)),
}
_MOST_SORTED = 1 << 23  # labels times members: each member's program reads all the labels
# One program sums all of a member's rows for the weights' gradient, which is slow and rounds badly past this.
_MOST_ROUTED_ROWS = 1 << 15
_TILE_ROWS, _VECTOR_TILE = 16, 1024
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
        program = programs(weights.device).adam[-(-width // _VECTOR_TILE), rows]
        program(weights, grad, first, second, table, steps, active, *sizes, *flags, _VECTOR_TILE)


@cache
@recording.paused()
def _works(what: str, agrees: Callable[[torch.device], bool], device: torch.device) -> bool:
    """Triton needs a C compiler and a driver that suits it."""
    if programs(device) is None:
        return False
    try:
        if not agrees(device):
            raise ArithmeticError("its result is not torch's")
    except Exception as error:
        _report(what, device, error)
        return False
    return True


def _adam_agrees(device: torch.device) -> bool:
    rate, beta1, beta2, slope = 0.5, 0.9, 0.999, 2.0
    state = torch.zeros(3, 1, 16, dtype=torch.float32, device=device)  # the weights and the two moments
    table = torch.tensor([[rate, beta1, beta2, 1e-8, 0.0]], dtype=torch.float64, device=device)
    grad, expected = torch.full_like(state[0], slope), [-rate, (1 - beta1) * slope, (1 - beta2) * slope**2]
    adam(state[0], grad, state[1], state[2], table, torch.ones_like(grad[:, :1]), None, (False, False))
    return torch.allclose(state, state.new_tensor(expected).view(3, 1, 1), rtol=1e-4)


adam_works = partial(_works, "Adam", _adam_agrees)


def sorted_labels(labels: Tensor, members: int) -> tuple[Tensor, Tensor, Tensor]:
    """For labels up to `members`: the rows in a stable order, the place of each row, and where each label starts."""
    if len(labels) * members <= _MOST_SORTED and _works("sort", _sort_agrees, labels.device):
        return _counted(labels, members)
    return _sorted(labels, members)


def _sorted(labels: Tensor, members: int) -> tuple[Tensor, Tensor, Tensor]:
    ordered, order = labels.sort(stable=True)
    numbers = torch.arange(max(len(labels), members + 1), device=labels.device)
    back = torch.empty_like(order).scatter_(0, order, numbers[: len(labels)])
    return order, back, torch.searchsorted(ordered, numbers[: members + 1])


def _counted(labels: Tensor, members: int) -> tuple[Tensor, Tensor, Tensor]:
    found = labels.new_empty(len(labels)), labels.new_empty(len(labels)), labels.new_empty(members + 1)
    given = labels.contiguous(), *found, len(labels), _VECTOR_TILE
    recording.device_call(partial(_launch, "sort_labels", (members + 1,), 4), *given, writes=found)
    return found


def _sort_agrees(device: torch.device) -> bool:
    labels = torch.arange(3 * _VECTOR_TILE // 2, device=device).square() % 7
    return all(map(torch.equal, _counted(labels, 6), _sorted(labels, 6)))


def _launch(name: str, grid: tuple[int, ...], warps: int, first: Tensor, *rest: Any) -> None:
    with devices.made_current(first.device):
        getattr(programs(first.device), name)[grid](first, *rest, num_warps=warps, num_stages=1)


def _strides(rows: Tensor | None) -> tuple[int, ...]:
    """Of members, rows and columns. Routed rows have no axis of members."""
    return (0, 0, 0) if rows is None else (0, *rows.stride())[-3:]


class ChainSegment:
    def __init__(self, layers: Layers, weights: FlatParameters) -> None:
        self._weights, self._linears = weights, [layer.linear for layer in layers]
        self._layers = self._by_kind(weights.columns)
        self._strides = tuple(0 if k is None else weights.columns[k].stride(0) for step in self._linears for k in step)
        matrices = self._layers[0]
        self.widths = matrices[0].shape[2], *(matrix.shape[1] for matrix in matrices)
        self.rooms = tuple(map(_room, self.widths))
        self._constants = self.widths, self.rooms, tuple(layer.activation for layer in layers)

    def _by_kind(self, columns: Sequence[Tensor]) -> list[tuple[Any, ...]]:
        """The layers' weights and their biases, with None for those that are not among the columns."""
        return [
            tuple(None if k is None or k >= len(columns) else columns[k] for k in own) for own in zip(*self._linears)
        ]

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        y = new_output(x, self.widths[-1], layout.spare)
        tile, warps = _SETTINGS[max(self.widths) > 32, _precision()][0]
        grid = self._weights.size, max(1, min(-(-x.shape[-2] // tile), _MOST_ROWS // tile))
        given = x, _strides(x), y, _strides(y), *self._layers, self._strides, layout.starts, x.shape[-2]
        launch = partial(_launch, "chain_forward", grid, warps)
        recording.device_call(launch, *given, *self._constants, _precision(), tile, writes=[y])
        return y, x.new_empty(0)

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        x_grad = new_rows(x, self.widths[0], layout.spare) if for_input else None
        grads = self._by_kind([] if into is None else self._weights.split(into))
        tile, warps = _SETTINGS[max(self.widths) > 32, _precision()][1]
        given = x, _strides(x), grad, _strides(grad), *self._layers, self._strides, layout.starts, x.shape[-2]
        made = x_grad, _strides(x_grad), *grads, self._weights.width
        launch = partial(_launch, "chain_backward", (self._weights.size,), warps)
        recording.device_call(launch, *given, *made, *self._constants, _precision(), tile, writes=trees.tensors(made))
        return x_grad


def _room(size: int) -> int:
    """Padded as `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def _tile(size: int) -> int:
    return min(64, _room(size))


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
            *(x, weight, bias, y, gate, starts, weight.stride(0), 0 if bias is None else bias.stride(0)),
            *(k, n, transposed, relu, precision, _TILE_ROWS, _tile(k), _tile(n)),
        )


def _weight_gradient(x: Tensor, grad: Tensor, weight_grad: Any, bias_grad: Any, starts: Any, precision: str) -> None:
    into = bias_grad if weight_grad is None else weight_grad
    k, n = x.shape[-1], grad.shape[-1]
    with devices.made_current(x.device):
        programs(x.device).weight_gradient[len(into), -(-n // _tile(n)), -(-k // _tile(k))](
            *(x, grad, weight_grad, bias_grad, starts, into.stride(0)),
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
        for (step, activation, _), given, made in zip(self._layers, values, values[1:]):
            operands = given, columns[step.weight], None if step.bias is None else columns[step.bias], made
            recording.device_call(
                _product, *operands, None, layout.starts, True, bool(activation), _precision(), writes=[made]
            )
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
            gate = given if depth and self._layers[depth - 1].activation else None
            earlier = new_rows(given, given.shape[-1], layout.spare and not depth)
            operands = grad, weights.columns[step.weight], None, earlier, gate
            recording.device_call(_product, *operands, starts, False, False, _precision(), writes=[earlier])
            grad = earlier
        return grad


def _precision() -> str:
    """Triton's own default is TF32, whatever torch has been told."""
    return "tf32" if matmul_allows_tf32() else "ieee"


class TritonKernel(ChainKernel):
    description = "a Triton kernel for each layer"
    segment: Callable[[Layers, FlatParameters], Segment] = TritonSegment
    activations: tuple[str, ...] = ("relu",)

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        weights = members.stack.weights
        if chain is None or weights.ragged or weights.flat.dtype != torch.float32 or not layers_fit(chain, weights):
            return None
        if programs(weights.flat.device) is None or not (kernel := cls(members, chain))._fits():
            return None
        try:
            without_dropout = chain._replace(steps=tuple(s for s in chain.steps if not isinstance(s, Dropout)))
            cls(members, without_dropout)._check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton needs a C compiler and a driver that suits it
            _report("kernel", weights.flat.device, error)
            return None
        return kernel

    def _fits(self) -> bool:
        return True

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
                layout, flat_grad = (
                    Layout(size, None, 3 * torch.arange(size + 1, device=device)),
                    torch.zeros_like(flat),
                )
                own_y, saved = self.forward(x.flatten(0, 1), layout)
                found: Any = own_y, self.backward(seed.flatten(0, 1), saved, layout, flat_grad, True), flat_grad
        for ours, torchs in zip(found, expected):
            finite = torchs.isfinite()  # a member may have diverged
            error, scale = (
                torch.where(finite, t.detach(), 0).double().norm() for t in (ours.view_as(torchs) - torchs, torchs)
            )
            if not error <= _SLACK * scale:
                raise ArithmeticError("its result is not torch's")

    def suits(self, call: Call, layout: Layout) -> bool:
        return self._wins(call.args[0], layout) and self.can_read(call.args[:1]) and super().suits(call, layout)

    def _wins(self, x: Tensor, layout: Layout) -> bool:
        return layout.starts is not None and layout.most <= _MOST_ROUTED_ROWS

    def can_read(self, tensors: Any) -> bool:
        return all(type(t) is Tensor and not t.is_neg() and not is_symbolic_zero(t) for t in tensors)


class TritonChain(TritonKernel):
    description = "a Triton kernel"
    segment = ChainSegment
    activations = ("relu", "tanh", "sigmoid", "silu")

    def _fits(self) -> bool:
        rooms = [stage.rooms for stage in self._stages if isinstance(stage, ChainSegment)]
        sizes = [[a * b for a, b in pairwise(own)] for own in rooms]
        small = all(len(own) <= _MOST_LAYERS and sum(own) <= _MOST_WEIGHTS for own in sizes)
        return small and max(map(max, rooms)) <= _WIDEST

    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Tensor:
        mask.note_copies()
        return super().__call__(call, layout, mask)

    def _wins(self, x: Tensor, layout: Layout) -> bool:
        return x.shape[1] <= _MOST_ROWS if layout.starts is None else layout.most <= _MOST_UNEVEN_ROWS
