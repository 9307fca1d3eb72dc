"""Keeping `.grad` None, as the loop does, for members and parameters that a loss does not reach.

Autograd would give a Function zeros for a gradient that is None, and Adam would then move the weights before it. So
every Function of ours turns that off, and passes None on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.autograd import any_transformed, backward_id
from orchestrator.errors import FusionError
from orchestrator.storage import memory
from orchestrator.storage.gradients import ALL, Presence
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording


class GradMask:
    """One fused call: which members ran, which of their parameters were trainable, and whose outputs were used."""

    def __init__(self, stack: Stack, rows: np.ndarray | None = None, routed: Tensor | None = None) -> None:
        """`rows` of the stack are called (None for all). Of those, only the `routed` ones (M bools) have any input."""
        self.stack, self.rows, self.routed = stack, rows, routed
        self.used: np.ndarray | None = None  # members x output leaves, when the outputs were handed out separately
        self.gated = False  # will the outputs be handed out separately?
        self.differentiated = False  # an earlier backward built a graph, through which its members are still reached
        self.trainable: np.ndarray | None = None
        self.handle = stack.weights.flat
        self._copied = False
        self._sums: Tensor | None = None  # of the bits of each member's weights
        if torch.is_grad_enabled():
            stack.enter_recording()
            self.version, self.trainable = stack.version(), stack.fast_path.trainable()
            self.handle = stack.autograd_handle(self.trainable)
            if stack.fast_path.active:
                stack.fast_path.open_forwards.add(self)

    def renew(self) -> None:
        """The weights have been stepped within the call, whose own tensors know which of its graphs that has ended."""
        self.version, self._sums = self.stack.version(), None
        if self.stack.fast_path.active:
            self.stack.fast_path.open_forwards.add(self)

    def _used_rows(self) -> np.ndarray | None:
        if self.used is None:
            return self.rows
        return np.flatnonzero(self.used.any(1)) if self.rows is None else self.rows[self.used.any(1)]

    def note_copies(self) -> None:
        """The backward will not use the weights as the loop's does: it has copies, or computes the forward again.

        That shows if they are edited through `.data` before it, which raises no version. So their sums are compared.
        """
        self._copied = torch.is_grad_enabled()
        if not self.stack.fast_path.sees_all_uses:
            self.before_use()

    def before_use(self) -> None:
        if self._copied and self._sums is None:
            self._sums = self.stack.weights.sums()

    def require_unchanged(self) -> None:
        rows = self._used_rows()
        self.stack.require_version(self.version, rows)
        if self._sums is not None:
            with recording.paused():  # a replay does what this call does
                edited = (self._sums != self.stack.weights.sums()).cpu().numpy()
            if edited[... if rows is None else rows].any():
                raise FusionError(
                    "A member's weights were edited through `.data` between this forward and its backward, which a "
                    'fused backward cannot follow. Edit them after the backward, or use execution="loop".'
                )

    def record(self, columns: Sequence[Tensor | None] | None = None) -> None:
        """Tell the stack, from a kernel's backward. `columns` are the K gradients, if some may be missing."""
        self.require_unchanged()
        if not self.handle.requires_grad:
            return
        cells, rows = self.trainable, self._used_rows()
        if rows is not None or (columns is not None and any(column is None for column in columns)):
            cells = np.zeros(self.stack.grads.shape, dtype=bool)
            cells[... if rows is None else rows] = True if columns is None else [c is not None for c in columns]
            if self.used is not None and columns:
                self._drop_unreached(cells, columns)
            cells &= True if self.trainable is None else self.trainable
        presence = ALL if cells is None and self.routed is None else Presence(cells, self.routed)
        self.stack.grads.note_reached(backward_id(), presence)

    def _drop_unreached(self, cells: np.ndarray, columns: Sequence[Tensor | None]) -> None:
        """A member that gave only some of the leaves that others gave has exact zeros where it was not reached."""
        assert self.used is not None
        for n in np.flatnonzero((self.used != self.used.any(0)).any(1) & self.used.any(1)):
            row = n if self.rows is None else self.rows[n]
            cells[row] &= [column is not None and bool(column[n].any()) for column in columns]

    def restricted(self, total: Tensor | None) -> Tensor | None:
        """An M x P gradient with zeros for unused members and frozen parameters.

        Autograd may add it to the gradient of another call, in which they do count.
        """
        cells = self.trainable
        if self.used is not None and not self.used.any(1).all():
            used = np.zeros((self.stack.weights.size, 1), dtype=bool)
            used[self._used_rows()] = True
            cells = np.broadcast_to(used, self.stack.grads.shape) if cells is None else cells & used
        if total is None or cells is None:
            return total
        if may_write_in_place([total]) and (cells == cells[:, :1]).all():  # many times quicker on a CPU
            return total.index_fill_(0, memory.index(tuple(np.flatnonzero(~cells[:, 0]).tolist()), total.device), 0)
        return torch.where(self.stack.grads.element_mask(cells), total, 0)

    def guarded(self, output: Any, before_backward: Callable[[], None] = lambda: None) -> Any:
        """For a kernel of ordinary operators, whose backward may read the weights and never come to `record`."""

        def hook(_: Any) -> None:
            self.require_unchanged()
            before_backward()

        for leaf in trees.tensors(output):
            if leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(hook)
        return output

    def gate(self, per_member: Tensor) -> Tensor:
        """An input with the members on axis 0, to which unused members give no gradient: not even zero times NaN."""
        return _Gate.apply(per_member, self) if per_member.requires_grad else per_member

    def separate(self, output: Any, count: int, input_needs_grad: bool) -> list[Any]:
        """One output per member, from a tree whose tensors have the members on axis 0."""
        leaves, spec = trees.flatten(output)
        frozen = [False] * count
        if self.trainable is not None and not input_needs_grad:
            frozen = [not row.any() for row in self.trainable[... if self.rows is None else self.rows]]
        parts = iter(_Separate.apply(self, frozen, *trees.tensors(output)))
        return [
            trees.unflatten([next(parts) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)
            for _ in range(count)
        ]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, per_member: Tensor, mask: GradMask) -> Tensor:
        ctx.mask = mask
        ctx.set_materialize_grads(False)
        return per_member.view_as(per_member)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        unused = ~ctx.mask.used.any(1)
        if not unused.any():
            return grad, None
        return grad.masked_fill(trees.by_row(torch.tensor(unused, device=grad.device), grad), 0), None


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mask: GradMask, frozen: list[bool], *stacked: Tensor) -> tuple[Tensor, ...]:
        ctx.mask, ctx.count = mask, len(frozen)
        ctx.set_materialize_grads(False)
        parts = [leaf[n].clone() for n in range(ctx.count) for leaf in stacked]
        fixed = [still or not leaf.requires_grad for still in frozen for leaf in stacked]
        ctx.mark_non_differentiable(*(part for part, still in zip(parts, fixed) if still))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        mask: GradMask = ctx.mask
        used = np.array([grad is not None for grad in grads]).reshape(ctx.count, -1)
        mask.used = used | mask.used if mask.differentiated and mask.used is not None else used
        mask.differentiated |= torch.is_grad_enabled()
        stacked = []
        for leaf in range(used.shape[1]):
            column = grads[leaf :: used.shape[1]]
            zero = next((torch.zeros_like(grad) for grad in column if grad is not None), None)
            stacked.append(None if zero is None else torch.stack([zero if g is None else g for g in column]))
        return None, None, *stacked


def may_write_in_place(grads: Sequence[Tensor]) -> bool:
    """Inside a backward: not if it builds a graph, or takes many gradients at once (`is_grads_batched`)."""
    return not torch.is_grad_enabled() and not any_transformed(grads)
