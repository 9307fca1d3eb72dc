"""The M x P gradient of a FlatParameters, and which of its cells count.

A member that got no rows keeps `grad=None`, because with a zero gradient Adam would still move it. So the buffer comes
with a `Presence`. Cells outside it hold zeros, so that a second backward can simply be added.
"""

import weakref
from itertools import compress, repeat
from operator import attrgetter, is_not
from threading import RLock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.base.cache import BoundedCache
from orchestrator.compat.tensors import foreach_copy_, set_grads, storage_users, tensor_users
from orchestrator.storage import memory
from orchestrator.storage.parameters import FlatParameters
from orchestrator.watch import recording

GRAD = attrgetter("grad")
_DATA_PTR = Tensor.data_ptr
_NESTED_BACKWARDS = 256
_BUFFERS = weakref.WeakSet[torch.UntypedStorage]()
_LABELS_ON_THE_HOST = (
    "needs members' gradients one by one, and which exist depends on a Routed container's labels or on `active`; "
    "give all their parameters gradients, step them with one elementwise optimiser, and clip them together"
)


class Presence(NamedTuple):
    """Which parameters have a gradient: those in both `cells` and `rows`. None stands for all."""

    cells: np.ndarray | None = None  # M x K, known on the host
    rows: Tensor | None = None  # M, on the device, where the labels are

    def on_host(self, shape: tuple[int, int]) -> np.ndarray | None:
        if self.rows is None:
            return self.cells
        recording.refuse(_LABELS_ON_THE_HOST)
        rows = np.array(self.rows.tolist())[:, None]
        return np.broadcast_to(rows, shape) if self.cells is None else rows & self.cells

    def same_cells(self, other: "Presence") -> bool:
        if self.cells is None or other.cells is None:
            return self.cells is other.cells
        return np.array_equal(self.cells, other.cells)

    def union(self, other: "Presence", shape: tuple[int, int]) -> "Presence":
        if self is ALL or other is ALL:
            return ALL
        if self.same_cells(other):
            return Presence(self.cells, None if self.rows is None or other.rows is None else self.rows | other.rows)
        ours, theirs = self.on_host(shape), other.on_host(shape)
        return ALL if ours is None or theirs is None else Presence(ours | theirs)


ALL = Presence()


class GradientBuffer:
    """Owns the buffer. Its cells are either *attached* as the parameters' `.grad`s, or *held* with `held` saying which
    of them count.
    """

    def __init__(self, weights: FlatParameters) -> None:
        self._weights = weights
        self.shape = weights.size, len(weights.shapes)
        self.lock = RLock()  # for backwards in several threads
        self.holding = False
        self.held: Presence | None = None
        self.flat: Tensor | None = None  # for kernels and optimisers: its views do not count as keeping a gradient
        self._reached = BoundedCache[int, Presence](_NESTED_BACKWARDS)  # by backward
        self._element_masks = BoundedCache[bytes, Tensor](8)

    def _allocate(self) -> None:
        with recording.paused():
            self._owner = torch.zeros_like(self._weights.flat)
            self._cells = [cell.data for cell in self._weights.cells(self._owner)]
            self._addresses = list(map(_DATA_PTR, self._cells))
            self.flat = memory.alias(self._owner)
            self._columns = self._weights.split(self.flat)
            self._rows = torch.zeros(self.shape[0], dtype=torch.bool, device=self.flat.device)
            if memory.has_storage(self._owner):
                _BUFFERS.add(self._owner.untyped_storage())
            self._users_when_free = self.users()

    def users(self) -> tuple[int, int]:
        """References to the buffer's memory, and to its cells. A gradient that the user keeps adds to one of them."""
        return storage_users(self._owner), tensor_users(self._cells)

    def kept(self) -> bool:
        """Is a cell attached, or has the user kept one? Then the buffer must not be overwritten."""
        if self.holding:  # no cell can have been handed out
            return storage_users(self._owner) != self._users_when_free[0]
        return self.users() != self._users_when_free

    def _is_free(self) -> bool:
        return self.flat is not None and self.held is None and not self.kept()

    def _is_own(self, grad: Tensor) -> bool:
        return self.flat is not None and _DATA_PTR(grad) == _DATA_PTR(self.flat)

    def blank(self) -> Tensor:
        """M x P for a kernel's backward to fill: the buffer itself when nothing else uses it."""
        with self.lock:
            if self._is_free():
                return self._owner.data
        return torch.zeros_like(self._weights.flat)

    def columns_of(self, grad: Tensor) -> list[Tensor]:
        """`split(grad)`, made only once for the buffer itself."""
        return self._columns if self._is_own(grad) else self._weights.split(grad)

    def element_mask(self, cells: np.ndarray) -> Tensor:
        """M x K as a bool tensor that broadcasts against M x P."""
        key = cells.tobytes()
        if key not in self._element_masks:
            sizes = np.diff([*self._weights.offsets[:-1], self._weights.width])
            by_row = (cells == cells[:, :1]).all()
            mask = cells[:, :1] if by_row else np.repeat(cells[:1] if (cells == cells[:1]).all() else cells, sizes, 1)
            with recording.paused():
                self._element_masks[key] = memory.on_device(mask.copy(), self._weights.flat)
        return self._element_masks[key]

    def note_reached(self, backward: int, presence: Presence) -> None:
        """Record which parameters a kernel gives a gradient in this backward."""
        earlier = self._reached.get(backward)
        self._reached[backward] = presence if earlier is None else earlier.union(presence, self.shape)

    def reached(self, backward: int) -> Presence:
        """By all the kernels so far. A backward may arrive at several handles, and each asks."""
        return self._reached.get(backward, ALL)

    def add(self, grad: Tensor, presence: Presence) -> None:
        """Add `grad` to the members' gradients."""
        parameters = self._weights.parameters
        if self.holding:
            if self.held is None:
                self._adopt(grad)
            else:
                self._owner += grad
                presence = self.held.union(presence, self.shape)
            self.held = presence if presence.rows is None else Presence(presence.cells, self._rows.copy_(presence.rows))
            return
        cells = presence.on_host(self.shape)
        if not any(map(is_not, map(GRAD, parameters), repeat(None))):
            self._adopt(grad)
            self._attach(cells)
        elif cells is None and self.presence() is ALL:
            self._owner += grad
        elif self.start_holding():  # so that members that are new in this backward get cells of the buffer too
            self.add(grad if cells is None else torch.where(self.element_mask(cells), grad, 0), Presence(cells))
            self.stop_holding()
        else:
            for parameter, cell in compress(zip(parameters, self._weights.cells(grad)), selectors(cells)):
                if parameter.grad is None:
                    parameter.grad = cell.clone()
                else:
                    parameter.grad.add_(cell)

    def _adopt(self, grad: Tensor) -> None:
        if not self._is_own(grad):
            if not self._is_free():
                self._allocate()
            self._owner.copy_(grad)

    def _attach(self, cells: np.ndarray | None) -> None:
        chosen = selectors(cells)
        set_grads(compress(self._weights.parameters, chosen), compress(self._cells, chosen))

    def presence(self) -> Presence | None:
        """Which parameters have their gradient in the buffer. None if one has a gradient that is elsewhere."""
        if self.holding:
            return Presence(np.zeros(self.shape, bool)) if self.held is None else self.held
        grads = list(map(GRAD, self._weights.parameters))
        present = list(map(is_not, grads, repeat(None)))
        if any(present):
            try:
                addresses = list(map(_DATA_PTR, compress(grads, present)))
            except RuntimeError:  # a sparse gradient
                return None
            if self.flat is None or addresses != list(compress(self._addresses, present)):
                return None
        return ALL if all(present) else Presence(np.frombuffer(bytes(present), dtype=bool).reshape(self.shape))

    def collected(self) -> tuple[Tensor | None, Presence] | None:
        """The gradients as M x P, or None for that if there are none. None if one is sparse or has a graph."""
        flat, presence = self.flat, self.presence()
        if presence is None:  # a call in the loop has left them
            grads = list(map(GRAD, self._weights.parameters))
            if any(grad is not None and (grad.is_sparse or grad.requires_grad) for grad in grads):
                return None
            present = [grad is not None for grad in grads]
            flat, presence = torch.zeros_like(self._weights.flat), Presence(np.reshape(present, self.shape))
            foreach_copy_(list(compress(self._weights.cells(flat), present)), list(compress(grads, present)))
        return flat if presence.cells is None or presence.cells.any() else None, presence

    def clear(self) -> None:
        self.held = None
        if not self.holding:
            set_grads(self._weights.parameters)

    def start_holding(self) -> bool:
        """Take the cells off the parameters. False, with nothing changed, if a gradient is elsewhere or is kept."""
        presence = self.presence()
        if presence is None or self.flat is None:
            return False
        set_grads(self._weights.parameters)
        if self.kept():
            self._attach(presence.cells)
            return False
        self.holding, self.held = True, presence
        if presence.cells is not None and not presence.cells.any():
            self.held = None
        elif presence.cells is not None:  # the user may have dropped single gradients
            self._owner.masked_fill_(~self.element_mask(presence.cells), 0)
        return True

    def stop_holding(self) -> None:
        held, self.holding, self.held = self.held, False, None
        if held is not None:
            self._attach(held.on_host(self.shape))


def in_stack(grad: Tensor) -> bool:
    """Is it a cell of a stack's buffer? That keeps its address, and a recording must not hold on to it."""
    return grad.layout == torch.strided and grad.untyped_storage() in _BUFFERS


def selectors(cells: np.ndarray | None) -> "repeat[bool] | list[bool]":
    """For itertools.compress over the M x K parameters."""
    return repeat(True) if cells is None else cells.ravel().tolist()
