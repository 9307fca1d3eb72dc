"""A group's weights in one buffer, and the way from its gradient to the members' `.grad`.

The members' own Parameters stay the truth: each is re-pointed at its place in an M x P buffer, one row per member.
A kernel differentiates with respect to `port()`, that buffer as a single autograd tensor. The port's node is made once
and has an edge to every Parameter, so `autograd.grad`, DDP and penalties see what they would see in the loop. In a
plain backward it attaches views of one M x P gradient as the `.grad`s instead of sending each gradient down its edge.

That costs a few microseconds for each Parameter at each step (its edge, its `.grad`, and looking whether anyone changed
it), which is most of a step for many small members. So when `orc.optimizer` has made a few plain steps, it parks the
stack: the port has one edge, no `.grad` is attached and nothing is looked at. The Parameters report any use instead
(see reporting.py), and the first one wakes the stack.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, compress, repeat
from operator import attrgetter, is_not
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.analysis.signature import ModuleSignature
from orchestrator.analysis.watch import DATA_PTR, REQUIRES_GRAD, VERSION, hooked
from orchestrator.errors import FusionError
from orchestrator.storage.intercept import quietly, reporting, settle

GRAD = attrgetter("grad")
_SHAPE = attrgetter("shape")
_SET_GRAD = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
_USE_COUNT = Tensor._use_count  # type: ignore[attr-defined]
_ROW_ALIGNMENT = 16  # whole vectors per row, so that a row updates to the same bits alone or in the buffer
_PLAIN_STEPS = 3  # before parking; doubled whenever the stack is woken at once
_MOST_PLAIN_STEPS = 1024
_NESTED_BACKWARDS = 256
_PARKED: "weakref.WeakSet[Stack]" = weakref.WeakSet()
_NO_EDGES = (
    "autograd.grad, backward(inputs=...), create_graph and new gradient hooks need a graph edge to every "
    "parameter, and "
    "this forward left them out because the steps before it were plain. The container keeps them from now on: run the "
    "forward again. To avoid this, make the call in the first step too, or use a stock optimiser."
)


def set_grads(parameters: Iterable[Tensor], grads: Iterable[Tensor | None] = repeat(None)) -> None:
    deque(map(_SET_GRAD, parameters, grads), maxlen=0)


def accumulating() -> bool:
    """Inside a backward: is it a plain one, not `autograd.grad` or `backward(inputs=...)`?"""
    return torch.autograd._is_checkpoint_valid()


def _alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own."""
    return torch.from_dlpack(tensor) if tensor.device.type in ("cpu", "cuda") and tensor.numel() else tensor


def _aliased(tensor: Tensor) -> bool:
    """Does another tensor share its memory, as in a state_dict() that is still held?"""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def _places(tensors: Sequence[Tensor]) -> list[list[Any]]:
    return [list(map(read, tensors)) for read in (DATA_PTR, _SHAPE, Tensor.is_contiguous)]


def _move(tensor: Tensor, place: Tensor) -> None:
    # Not a plain view, which would carry the whole buffer into a pickle and which safetensors refuses.
    moved = _alias(place.copy_(tensor))
    if moved is not place:
        old: Any = tensor.untyped_storage()
        whole = tensor.is_contiguous() and old.nbytes() == moved.nbytes
        if whole and _aliased(tensor) and hasattr(old, "_swap_data_ptr_"):
            for stack in _PARKED.copy():  # the alias may be another stack's Parameter
                stack.wake()
            new = moved.untyped_storage()
            old._swap_data_ptr_(new)  # every alias follows
            old.former = [*getattr(old, "former", ()), new]  # a NumPy array may still point into that memory
            return
    tensor.data = moved


class Stack:
    """The tensors of M look-alike members, each with K trainable parameters of P elements in all."""

    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        first = signatures[0]
        self.size = len(signatures)
        self.shapes = [parameter.shape for parameter in first.trainable]
        self.offsets = [0, *accumulate(shape.numel() for shape in self.shapes)]
        self.width = -(-self.offsets[-1] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.parameters = [parameter for signature in signatures for parameter in signature.trainable]  # M x K, by row
        self._tensors = [tensor for signature in signatures for tensor in signature.tensors]
        self.updates = 0
        self.needs_edges = False
        self.parked = False
        self._reporting: type | None = None  # the Parameters' class, while it is not their own
        self._unattached: np.ndarray | bool | None = None  # while parked: which have a gradient, as `attached` gives it
        self._edgeless_forward = False  # has a forward since the last step left the edges out?
        self._calm, self._patience, self._parked_at = 0, _PLAIN_STEPS, 0
        self._settled = False  # parked, and nothing else shares a Parameter's memory: no edit can go unreported
        self._edits = 0  # the Parameters' in-place edits if settled; otherwise, what to subtract to get them
        self._lock = Lock()  # of the gradient buffer, for backwards in several threads
        with torch.inference_mode(False), torch.no_grad():
            like = first.trainable[0] if first.trainable else torch.empty(0)
            self.flat = torch.zeros(self.size, self.width, dtype=like.dtype, device=like.device)
            constants = [torch.empty(self.size, *t.shape, dtype=t.dtype, device=t.device) for t in first.constant]
            self.columns = self.split(self.flat) + constants  # M x shape, in the order of ModuleSignature.tensors
            for row, signature in enumerate(signatures):
                for tensor, column in zip(signature.tensors, self.columns):
                    _move(tensor, column[row])
        self._constants = [tensor for signature in signatures for tensor in signature.constant]
        self._frozen = [t for t in self._constants if isinstance(t, nn.Parameter) and not t.is_inference()]
        self._places = _places(self.parameters), _places(self._constants)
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
        """Has a tensor been given other storage or another view of it, as by `.to()` or `p.data = ...`?"""
        moved = not self.parked and _places(self.parameters) != self._places[0]
        return moved or (bool(self._constants) and _places(self._constants) != self._places[1])

    def holds(self, signatures: Sequence[ModuleSignature]) -> bool:
        tensors = [tensor for signature in signatures for tensor in signature.tensors]
        layout = len(signatures), [parameter.shape for parameter in signatures[0].trainable], list(map(id, tensors))
        return layout == (self.size, self.shapes, list(map(id, self._tensors))) and not self.detached()

    def version(self) -> int:
        edits = self._edits if self._settled else self._counted_edits()
        return self.updates + edits + sum(map(VERSION, self._frozen))

    def _counted_edits(self) -> int:
        with quietly():
            return sum(map(VERSION, self.parameters)) - self._edits

    def require_version(self, version: int | None) -> None:
        if self.version() != version:
            raise FusionError(
                "A member's weights were modified in place between this forward and its backward. "
                "Call backward before the optimiser's step, or run the forward again."
            )

    def port(self) -> Tensor:
        if not self.parameters or not torch.is_grad_enabled():
            return self.flat
        self._edgeless_forward |= self.parked
        if self.parked not in self._ports:
            with quietly():
                edges = self.parameters[:1] if self.parked else self.parameters
                self._ports[self.parked] = _Port.apply(weakref.ref(self), self.parked, *edges)
        return self._ports[self.parked]

    def stepped(self) -> None:
        """The optimiser has stepped the whole stack in blocks. Park it, if it has been left alone for long enough."""
        self._edgeless_forward = False
        if self.parked:
            return
        for parameter in self.parameters:
            settle(parameter)
        self._calm += 1
        if self._calm < self._patience or self.needs_edges or _distributed() or self.grad is None:
            return
        attached = self.attached()
        ordinary = all(type(p) is nn.Parameter and p.requires_grad for p in self.parameters)
        if attached is False or not ordinary or hooked(self.parameters) or self.detached():
            self._calm = 0
            return
        set_grads(self.parameters)
        self._unattached = attached
        if not self._grad_is_free():  # the user keeps a gradient, which must not change under them
            self._calm = 0
            self._attach(attached)
            return
        if not any(map(_aliased, self.parameters)):
            self._settled, self._edits = True, self._counted_edits()
        # TorchScript, or a view taken earlier, can give a Parameter a gradient without using it from Python.
        with torch.enable_grad():
            accumulators = self.port().grad_fn.next_functions  # type: ignore[union-attr]
        alarm = partial(_wake_for_gradient, weakref.ref(self))
        self._alarms = [node.register_prehook(alarm) for node, _ in accumulators if node is not None]
        self.parked, self._parked_at = True, self.updates
        _PARKED.add(self)
        self._reporting = reporting(nn.Parameter, self.wake, unpark=staticmethod(self.unpark))
        for parameter in self.parameters:
            parameter.__class__ = self._reporting

    def wake(self, use: str = "value") -> None:
        """Something is about to use a Parameter."""
        if self.parked:
            self.parked, self._calm = False, 0
            _PARKED.discard(self)
            for alarm in self._alarms:
                alarm.remove()
            soon = self.updates - self._parked_at < self._patience
            self._patience = min(2 * self._patience, _MOST_PLAIN_STEPS) if soon else _PLAIN_STEPS
            if self._settled:
                self._settled, self._edits = False, self._counted_edits()
            with quietly():
                self._attach(self._unattached)
        if use == "graph":
            self.needs_edges = True
        if use == "graph" and self._edgeless_forward:
            self.unpark()
            raise FusionError(_NO_EDGES)
        if not self._edgeless_forward:  # else they go on reporting, in case of a request that needs the edges
            self.unpark()

    def unpark(self) -> None:
        self._edgeless_forward = False
        if self.parked:
            self.wake()
        for parameter in self.parameters if self._reporting else ():
            parameter.__class__ = nn.Parameter
        self._reporting = None

    def _attach(self, present: np.ndarray | bool | None) -> None:
        if present is not None:
            mask = repeat(True) if isinstance(present, bool) else present.ravel().tolist()
            set_grads(compress(self.parameters, mask), compress(self._grads, mask))

    def clear_grads(self) -> None:
        self._unattached = None
        if not self.parked:
            set_grads(self.parameters)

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
        with self._lock:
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

    def _storage_users(self) -> int:
        assert self.grad is not None
        return torch._C._storage_Use_Count(self.grad.untyped_storage()._cdata)

    def _users(self) -> tuple[int, int]:
        return self._storage_users(), sum(map(sys.getrefcount, self._grads)) + sum(map(_USE_COUNT, self._grads))

    def _grad_is_free(self) -> bool:
        # A gradient that is still attached, or that the user kept from an earlier step, must not be overwritten.
        if self.parked:
            return self._unattached is None and self._storage_users() == self._users_when_free[0]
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
        trainable = [] if self.parked else list(map(REQUIRES_GRAD, self.parameters))
        if not all(trainable):  # frozen since the forward
            reached = np.array(trainable).reshape(self.size, -1) & (True if reached is None else reached)
        present = True if reached is None else reached
        if self.parked and self._unattached is None:
            self._adopt(grad)
            self._unattached = present
        elif not self.parked and not any(map(is_not, map(GRAD, self.parameters), repeat(None))):
            self._adopt(grad)
            self._attach(present)
        elif reached is None and self.attached() is True:
            assert self.grad is not None
            self.grad += grad
        else:
            mask = repeat(True) if reached is None else reached.ravel().tolist()
            for parameter, cell in compress(zip(self.parameters, self.cells(grad)), mask):
                if parameter.grad is None:
                    parameter.grad = cell.clone()
                else:
                    parameter.grad.add_(cell)

    def attached(self) -> np.ndarray | bool:
        """Which parameters (M x K) have their gradient in `self.grad`. True for all; False if one has it elsewhere."""
        if self.parked:
            return np.zeros((self.size, len(self.shapes)), bool) if self._unattached is None else self._unattached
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


def _wake_for_gradient(stack: "weakref.ref[Stack]", grads: tuple[Tensor | None]) -> None:
    if grads[0] is not None and (alive := stack()) is not None:
        alive.wake()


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
        if plain and (stack.parked or not (_distributed() or hooked(stack.parameters))):
            with stack._lock:
                stack.deposit(grad, reached)
            return ctx.nothing
        stack.needs_edges = True
        if ctx.few:
            stack.unpark()
            raise FusionError(_NO_EDGES)
        cells = stack.cells(grad.clone(memory_format=torch.contiguous_format))
        mask = repeat(True) if reached is None else reached.ravel().tolist()
        return None, None, *(cell if wanted else None for cell, wanted in zip(cells, mask))
