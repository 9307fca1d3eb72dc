"""The kernel for small chains on the CPU: each stretch of Linear layers and ReLUs is one call into layers.c.

The input is M x B x features, or rows x features sorted by member, with `starts` saying where each member's begin.
Nothing is padded or gathered. Other activations and dropout are torch's own, between the stretches.
"""

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.analysis.chain import Activation, Chain, Dropout, Linear, elementwise, elementwise_derivative
from orchestrator.errors import FusionError
from orchestrator.kernels import native, products
from orchestrator.kernels.reach import Reach, weights
from orchestrator.storage.stack import Stack

# Beyond these BLAS is as fast, and can put several threads on one member.
_MOST_WEIGHTS = 1 << 15
_MOST_WORK = 1 << 22  # multiply-adds in one member's forward
_MOST_ROWS = 1 << 15  # of one member: its blocks of rows are summed in turn, and the rounding grows with their number
_WORK_PER_THREAD = 1 << 17
_PLAIN = torch._C._dispatch_keys(torch.empty(0, device="cpu"))


def _readable(tensor: Tensor) -> bool:
    """Is it ordinary memory: not a subclass, a batch under vmap, a negated view or autograd's symbolic zero?"""
    return type(tensor) is Tensor and (torch._C._dispatch_keys(tensor) | _PLAIN) == _PLAIN


class Segment:
    """Linear layers, each but the last with or without a ReLU after it."""

    def __init__(self, steps: Sequence[Any], stack: Stack, run: Any) -> None:
        def place(k: int | None) -> tuple[int | None, int, int]:
            if k is None:
                return None, 0, -1
            column = stack.columns[k]
            return column.data_ptr(), column.stride(0), stack.offsets[k] if k < len(stack.shapes) else -1

        layers = []
        for step, following in zip(steps, [*steps[1:], None]):
            if isinstance(step, Linear):
                out, width = stack.columns[step.weight].shape[1:]
                places = [field for pair in zip(place(step.weight), place(step.bias)) for field in pair]
                layers.append(native.Layer(*places, width, out, isinstance(following, Activation)))
        self.inputs, self.outputs = layers[0].in_, layers[-1].out
        self._hidden_width = sum(layer.out for layer in layers[:-1])
        sizes = [layer.in_ * layer.out for layer in layers]
        self._net = native.Net(
            (native.Layer * len(layers))(*layers),
            *(len(layers), stack.size, stack.width, self._hidden_width),
            *(max(layer.out for layer in layers), max(sizes), *native.thread_pool()),
        )
        self._address, self._run, self._weights = ctypes.addressof(self._net), run, sum(sizes)
        self._stack = stack  # owns the memory that the layers point into

    def forward(self, x: Tensor, starts: int | None) -> tuple[Tensor, Tensor]:
        """The output, and the activations inside the stretch."""
        leading = x.shape[:-1]
        hidden, y = x.new_empty(*leading, self._hidden_width), x.new_empty(*leading, self.outputs)
        self._call(False, starts, x, hidden, y, None, None)
        return y, hidden

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, starts: int | None, into: int | None, for_input: bool
    ) -> Any:
        """Write the weights' gradients to the M x P buffer at `into`; return the input's if asked."""
        x_grad = x.new_empty(x.shape) if for_input else None
        x_address = None if x_grad is None else x_grad.data_ptr()
        self._call(True, starts, x, hidden.contiguous(), grad.contiguous(), into, x_address)
        return x_grad

    def _call(self, backward: bool, starts: int | None, x: Tensor, hidden: Tensor, y: Tensor, *grads: Any) -> None:
        x = x if x.stride(-1) == 1 else x.contiguous()
        strides, threads = x.stride(), x.numel() // self.inputs * self._weights // _WORK_PER_THREAD
        # The pool always runs whole, as in torch: OpenMP ends and restarts threads when the count changes.
        head = self._address, backward, torch.get_num_threads() if threads > 1 else 1, starts, x.shape[-2]
        if self._run(*head, x.data_ptr(), strides[0], strides[-2], hidden.data_ptr(), y.data_ptr(), *grads):
            raise MemoryError("No memory is left for the compiled kernel. Lower the batch size.")


class Compiled:
    def __init__(self, chain: Chain, stack: Stack, run: Any) -> None:
        self.chain, self.stack = chain, stack
        self.stages: list[Segment | Activation | Dropout] = []
        steps = list(chain.steps)
        while steps:
            length = _stretch_length(steps)
            self.stages.append(Segment(steps[:length], stack, run) if length else steps[0])  # type: ignore[arg-type]
            del steps[: length or 1]
        self._weights, self._dtype = _weights(chain, stack), stack.flat.dtype
        self._inputs = self.stages[0].inputs  # type: ignore[union-attr]

    def suits(self, x: Tensor, rows: int, most: int) -> bool:
        """A typical member has `rows`, none over `most`. An input of the wrong kind is left for torch to refuse."""
        return (
            rows * self._weights <= _MOST_WORK
            and most <= _MOST_ROWS
            and (x.shape[-1], x.dtype) == (self._inputs, self._dtype)
            and _readable(x)
            and not torch.is_autocast_enabled("cpu")
            and not torch._C._len_torch_dispatch_stack()
        )

    def __call__(self, reach: Reach, x: Tensor, starts: np.ndarray | None = None) -> Tensor:
        return _Node.apply(self.stack.port(), x, (self, reach, starts))


def compiled(chain: Chain, stack: Stack) -> Compiled | None:
    """The kernel, if this chain is small, on the CPU and of one dtype, its layers fit, and layers.c can be built."""
    shapes = [stack.columns[step.weight].shape[1:] for step in chain.steps if isinstance(step, Linear)]
    if any(a[0] != b[1] for a, b in pairwise(shapes)) or not all(shape.numel() for shape in shapes):
        return None
    if not all(_readable(column) and column.dtype == stack.flat.dtype for column in stack.columns):
        return None
    run = native.kernel(stack.flat.dtype) if _weights(chain, stack) <= _MOST_WEIGHTS else None
    return run and Compiled(chain, stack, run)


def _weights(chain: Chain, stack: Stack) -> int:
    return sum(stack.columns[step.weight][0].numel() for step in chain.steps if isinstance(step, Linear))


def _stretch_length(steps: Sequence[Any]) -> int:
    length = 0
    for n, step in enumerate(steps):
        if isinstance(step, Linear):
            length = n + 1
        elif not (0 < n == length and isinstance(step, Activation) and step.name == "relu"):
            break
    return length


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, port: Tensor, x: Tensor, call: tuple[Compiled, Reach, np.ndarray | None]) -> Tensor:
        kernel, _, starts = ctx.call = call
        ctx.port, ctx.starts = port, None if starts is None else starts.ctypes.data
        saved: list[Tensor] = []
        for stage in kernel.stages:
            if isinstance(stage, Segment):
                y, hidden = stage.forward(x, ctx.starts)
                saved += x, hidden
                x = y
            else:
                x = elementwise(stage, x, saved)
        ctx.save_for_backward(*saved)
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in saved]
        return x.clone() if x is saved[-1] else x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kernel, reach, _ = ctx.call
        saved = list(ctx.saved_tensors)
        if ctx.kinds != [(tensor.shape, tensor.dtype) for tensor in saved]:
            raise FusionError("The members' input was given another shape or dtype between forward and backward.")
        if torch.is_grad_enabled() or not (_readable(grad) and all(map(_readable, saved))):
            return _differentiable_backward(ctx, grad, saved)
        reach.record()
        for_weights, for_input, _ = ctx.needs_input_grad
        total = kernel.stack.blank_grad() if for_weights else None
        into = None if total is None else total.data_ptr()
        for stage in reversed(kernel.stages):
            last = saved.pop()
            if isinstance(stage, Segment):
                x = saved.pop()
                grad = stage.backward(grad, x, last, ctx.starts, into, for_input or bool(saved))
            else:
                grad = elementwise_derivative(stage, grad, last)
        return reach.without_unused(total), grad, None


def _differentiable_backward(ctx: Any, grad: Tensor, saved: list[Tensor]) -> Any:
    """The forward again in ordinary operators, for second derivatives and for gradients that are not plain memory."""
    kernel, reach, starts = ctx.call
    owners = [stage for stage in kernel.stages for _ in range(1 + isinstance(stage, Segment))]
    masks = [tensor for tensor, stage in zip(saved, owners) if isinstance(stage, Dropout)]

    def forward(port: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        columns = weights(port, reach, None)
        if starts is None:
            return [products.differentiable(kernel.chain, columns, inputs[0], masks)]
        counts = np.diff(starts).tolist()
        members = zip(
            zip(*(column.split(1) for column in columns)), *(t[None].split(counts, 1) for t in (*inputs, *masks))
        )
        outputs = [products.differentiable(kernel.chain, own, x, mine) for own, x, *mine in members if x.numel()]
        return [torch.cat(outputs, 1)[0]]

    return *products.backward_through(forward, ctx.port, reach, saved[:1], [grad]), None
