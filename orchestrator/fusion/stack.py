"""A group's weights in one buffer, and the way from its gradient to the members' `.grad`.

The members' own Parameters stay the truth: each is re-pointed at its place in an M x P buffer, one row per member.
A kernel differentiates with respect to `port()`, that buffer as a single autograd tensor. The port's node is made once
and has an edge to every Parameter, so `autograd.grad`, DDP and penalties see what they would see in the loop. In a plain
backward it attaches views of one M x P gradient as the `.grad`s instead of sending each gradient down its edge.

Autograd charges about 2.5 us for each edge, used or not, which is most of a step for many small members. So after
`orc.optimizer` has made a few steps with plain backwards only, the port keeps one edge per member: enough to notice,
and refuse, a request that needs the others.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import FusionError
from orchestrator.fusion.anatomy import Anatomy
from orchestrator.fusion.watch import DATA_PTR, VERSION, hooked

GRAD = attrgetter("grad")
_SET_GRAD = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
_ROW_ALIGNMENT = 16  # whole vectors per row, so that a row updates to the same bits alone or in the buffer
_PLAIN_STEPS = 3
_NESTED_BACKWARDS = 256
_CHEAP_EDGES = 64
_WIDE_MEMBER = 1 << 16


def set_grads(parameters: Iterable[Tensor], grads: Iterable[Tensor | None] = repeat(None)) -> None:
    deque(map(_SET_GRAD, parameters, grads), maxlen=0)


def accumulating() -> bool:
    """Inside a backward: is it a plain one, not `autograd.grad` or `backward(inputs=...)`?"""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[attr-defined]


def _alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own."""
    return torch.from_dlpack(tensor) if tensor.device.type in ("cpu", "cuda") and tensor.numel() else tensor


class Stack:
    """The tensors of M look-alike members, each with K trainable parameters of P elements in all."""

    def __init__(self, anatomies: Sequence[Anatomy]) -> None:
        first = anatomies[0]
        self.size = len(anatomies)
        self.shapes = [parameter.shape for parameter in first.trainable]
        self.offsets = [0, *accumulate(shape.numel() for shape in self.shapes)]
        self.width = -(-self.offsets[-1] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.parameters = [parameter for anatomy in anatomies for parameter in anatomy.trainable]  # M x K, by row
        self._tensors = [tensor for anatomy in anatomies for tensor in anatomy.tensors]
        self.trusted = False  # on a worker, where no user code can reach the Parameters between calls
        self.updates = 0
        self.needs_edges = False
        with torch.inference_mode(False), torch.no_grad():
            like = first.trainable[0] if first.trainable else torch.empty(0)
            self.flat = torch.zeros(self.size, self.width, dtype=like.dtype, device=like.device)
            constants = [torch.empty(self.size, *t.shape, dtype=t.dtype, device=t.device) for t in first.constant]
            self.columns = self.split(self.flat) + constants  # M x shape, in the order of Anatomy.tensors
            for row, anatomy in enumerate(anatomies):
                for tensor, column in zip(anatomy.tensors, self.columns):
                    # A plain view would carry the whole buffer into a pickle, and safetensors refuses shared storage.
                    tensor.data = _alias(column[row].copy_(tensor))
        self._addresses = list(map(DATA_PTR, self._tensors))
        self._ports: dict[bool, Tensor] = {}
        self.grad: Tensor | None = None
        self._reached: dict[int, np.ndarray | None] = {}

    def split(self, flat: Tensor) -> list[Tensor]:
        """N x P as K tensors of N x shape."""
        rows = len(flat)
        return [flat[:, a:b].view(rows, *shape) for a, b, shape in zip(self.offsets, self.offsets[1:], self.shapes)]

    def cells(self, flat: Tensor) -> list[Tensor]:
        """M x P as one view for each of `parameters`."""
        return [cell for row in zip(*(column.unbind() for column in self.split(flat))) for cell in row]

    def detached(self) -> bool:
        """Has a tensor been given other storage, as by `.to()` or `p.data = ...`?"""
        return list(map(DATA_PTR, self._tensors)) != self._addresses

    def holds(self, anatomies: Sequence[Anatomy]) -> bool:
        tensors = [tensor for anatomy in anatomies for tensor in anatomy.tensors]
        layout = len(anatomies), [parameter.shape for parameter in anatomies[0].trainable], list(map(id, tensors))
        return layout == (self.size, self.shapes, list(map(id, self._tensors))) and not self.detached()

    def version(self) -> int:
        return self.updates if self.trusted else self.updates + sum(map(VERSION, self.parameters))

    def require_version(self, version: int) -> None:
        if self.version() != version:
            raise FusionError(
                "A member's weights were modified in place between this forward and its backward. "
                "Call backward before the optimiser's step, or run the forward again."
            )

    def port(self) -> Tensor:
        if not self.parameters or not torch.is_grad_enabled():
            return self.flat
        few = (
            self.updates >= _PLAIN_STEPS
            and not self.needs_edges
            and len(self.parameters) > _CHEAP_EDGES
            and self.width < _WIDE_MEMBER
            and not _distributed()
        )
        few = few or self.trusted
        if few not in self._ports:
            edges = self.parameters[:: len(self.parameters) if self.trusted else len(self.shapes)]
            self._ports = {few: _Port.apply(weakref.ref(self), few, *(edges if few else self.parameters))}
        return self._ports[few]

    def reach(self, reached: np.ndarray | None) -> None:
        """Record which parameters (M x K; None for all) this backward gives a gradient. No row is not a zero."""
        task = torch._C._current_graph_task_id()
        if task in self._reached and reached is not None:
            earlier = self._reached[task]
            reached = None if earlier is None else earlier | reached
        self._reached[task] = reached
        if len(self._reached) > _NESTED_BACKWARDS:  # left by backwards that wanted input gradients only
            del self._reached[next(iter(self._reached))]

    def blank_grad(self) -> Tensor:
        """M x P for a kernel's backward to fill: the stack's own buffer when nothing else uses it."""
        if self._grad_is_free():
            assert self.grad is not None
            return self.grad.data
        return torch.zeros_like(self.flat)

    def grad_columns(self, grad: Tensor) -> list[Tensor]:
        """`split(grad)`, made only once for the stack's own buffer."""
        return self._grad_columns if self._is_own(grad) else self.split(grad)

    def lend(self, cuts: Sequence[Callable[[Tensor], Tensor]]) -> list[Tensor]:
        """Lasting views of the stack's own gradient buffer that do not count as keeping a gradient."""
        return [cut(self._grad_alias) for cut in cuts]

    def _is_own(self, grad: Tensor) -> bool:
        return self.grad is not None and grad.data_ptr() == self.grad.data_ptr()

    def _users(self) -> tuple[int, int]:
        assert self.grad is not None
        storage = torch._C._storage_Use_Count(self.grad.untyped_storage()._cdata)  # type: ignore[attr-defined]
        return storage, sum(map(sys.getrefcount, self._grads)) + sum(map(Tensor._use_count, self._grads))

    def _grad_is_free(self) -> bool:
        # A gradient that is still attached, or that the user kept from an earlier step, must not be overwritten.
        return self.grad is not None and self._users() == self._users_when_free

    def _adopt(self, grad: Tensor) -> None:
        """Make `grad` the content of the stack's own gradient buffer."""
        if self._is_own(grad):
            return
        if not self._grad_is_free():
            self.grad = torch.empty_like(self.flat)
            self._grads = [cell.data for cell in self.cells(self.grad)]
            self._grad_alias = _alias(self.grad)
            self._grad_columns = self.split(self._grad_alias)
            self._grad_addresses = list(map(DATA_PTR, self._grads))
            self._users_when_free = self._users()
        assert self.grad is not None
        self.grad.copy_(grad)

    def deposit(self, grad: Tensor, reached: np.ndarray | None) -> None:
        """Add `grad` to the members' `.grad`s."""
        mask = repeat(True) if reached is None else reached.ravel().tolist()
        if not any(map(is_not, map(GRAD, self.parameters), repeat(None))):
            self._adopt(grad)
            set_grads(compress(self.parameters, mask), compress(self._grads, mask))
        elif reached is None and self.attached() is True:
            assert self.grad is not None
            self.grad += grad
        else:
            for parameter, cell in compress(zip(self.parameters, self.cells(grad)), mask):
                if parameter.grad is None:
                    parameter.grad = cell.clone()
                else:
                    parameter.grad.add_(cell)

    def attached(self) -> np.ndarray | bool:
        """Which parameters (M x K) have their gradient in `self.grad`. True for all; False if one has it elsewhere."""
        grads = list(map(GRAD, self.parameters))
        present = list(map(is_not, grads, repeat(None)))
        if any(present):
            try:
                addresses = list(map(DATA_PTR, compress(grads, present)))
            except RuntimeError:  # a sparse gradient
                return False
            if self.grad is None or addresses != list(compress(self._grad_addresses, present)):
                return False
        return all(present) or np.frombuffer(bytes(present), dtype=bool).reshape(self.size, -1)


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _Port(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: "weakref.ref[Stack]", few: bool, *edges: Tensor) -> Tensor:
        ctx.stack, ctx.few, ctx.nothing = stack, few, (None,) * (2 + len(edges))
        ctx.set_materialize_grads(False)
        return ctx.stack().flat.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        stack: Stack = ctx.stack()
        if grad is None:
            return ctx.nothing
        reached = stack._reached.pop(torch._C._current_graph_task_id(), None)
        plain = accumulating() and not torch.is_grad_enabled()
        if plain and (stack.trusted or not (_distributed() or hooked(stack.parameters))):
            stack.deposit(grad, reached)
            return ctx.nothing
        stack.needs_edges = True
        if ctx.few:
            raise FusionError(
                "autograd.grad, backward(inputs=...), create_graph and new gradient hooks need a graph edge to every "
                "parameter, and this forward left them out because the steps before it were plain. The container "
                "keeps them from now on: run the forward again. To avoid this, make the call in the first step too, "
                "or use a stock optimiser."
            )
        cells = stack.cells(grad.clone(memory_format=torch.contiguous_format))
        mask = repeat(True) if reached is None else reached.ravel().tolist()
        return None, None, *(cell if wanted else None for cell, wanted in zip(cells, mask))
