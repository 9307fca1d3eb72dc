"""Keeping `.grad` None, as the loop does, for members and parameters that a loss does not reach."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator import trees
from orchestrator.storage.stack import Stack


class Reach:
    """One fused call: which rows of the stack ran, and whose outputs were then used."""

    def __init__(self, stack: Stack, rows: np.ndarray | None) -> None:
        self.stack, self.rows = stack, rows
        self.version = stack.version() if torch.is_grad_enabled() else None
        self.used: np.ndarray | None = None  # members x output leaves, when the outputs were handed out separately
        self.differentiated = False  # an earlier backward built a graph, through which its members are still reached

    def record(self, columns: Sequence[Tensor | None] | None = None) -> None:
        """Tell the stack, from a kernel's backward. `columns` are the K gradients, if some may be missing."""
        stack = self.stack
        stack.require_version(self.version)
        complete = columns is None or all(column is not None for column in columns)
        if self.rows is None and self.used is None and complete:
            stack.reach(None)
            return
        rows = np.arange(stack.size) if self.rows is None else self.rows
        reached = np.zeros((stack.size, len(stack.shapes)), dtype=bool)
        reached[rows] = True if columns is None else [column is not None for column in columns]
        if self.used is not None:
            reached[rows[~self.used.any(1)]] = False
            # A member that gave only some of the leaves that others gave has exact zeros where it was not reached.
            for n in np.flatnonzero((self.used != self.used.any(0)).any(1)) if columns else ():
                reached[rows[n]] &= [column is not None and bool(column[n].any()) for column in columns or ()]
        stack.reach(reached)

    def guarded(self, output: Any) -> Any:
        """For a kernel of ordinary operators, whose backward may read the weights and never come to `record`."""
        for leaf in trees.tensors(output):
            if leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(lambda _: self.stack.require_version(self.version))
        return output

    def without_unused(self, total: Tensor | None) -> Tensor | None:
        """An M x P gradient with zeros for unused members. Autograd may add it to that of a call that did use them."""
        if total is None or self.used is None or (used := self.used.any(1)).all():
            return total
        unused = np.flatnonzero(~used) if self.rows is None else self.rows[~used]
        return total.index_fill(0, torch.from_numpy(unused).to(total.device), 0)

    def gate(self, per_member: Tensor) -> Tensor:
        """An input with the members on axis 0, to which unused members give no gradient: not even zero times NaN."""
        return _Gate.apply(per_member, self) if per_member.requires_grad else per_member

    def separate(self, output: Any, count: int) -> list[Any]:
        """One output per member, from a tree whose tensors have the members on axis 0."""
        leaves, spec = trees.flatten(output)
        parts = iter(_Separate.apply(self, count, *trees.tensors(output)))
        return [
            trees.unflatten([next(parts) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)
            for _ in range(count)
        ]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, per_member: Tensor, reach: Reach) -> Tensor:
        ctx.reach = reach
        return per_member.view_as(per_member)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unused = torch.from_numpy(~ctx.reach.used.any(1)).to(grad.device)
        return grad.masked_fill(unused.view(-1, *[1] * (grad.dim() - 1)), 0), None


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reach: Reach, count: int, *stacked: Tensor) -> tuple[Tensor, ...]:
        ctx.reach, ctx.count = reach, count
        ctx.set_materialize_grads(False)
        parts = [leaf[n].clone() for n in range(count) for leaf in stacked]
        ctx.mark_non_differentiable(*(part for part, leaf in zip(parts, stacked * count) if not leaf.requires_grad))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        reach: Reach = ctx.reach
        used = np.array([grad is not None for grad in grads]).reshape(ctx.count, -1)
        reach.used = used | reach.used if reach.differentiated and reach.used is not None else used
        reach.differentiated |= torch.is_grad_enabled()
        stacked = []
        for leaf in range(used.shape[1]):
            column = grads[leaf :: used.shape[1]]
            zero = next((torch.zeros_like(grad) for grad in column if grad is not None), None)
            stacked.append(None if zero is None else torch.stack([zero if g is None else g for g in column]))
        return None, None, *stacked


def may_write_in_place(grads: Sequence[Tensor]) -> bool:
    """Inside a backward: not if it builds a graph, or takes many gradients at once (`is_grads_batched`)."""
    functorch = torch._C._functorch
    return not torch.is_grad_enabled() and not any(
        functorch.is_legacy_batchedtensor(grad) or functorch.is_functorch_wrapped_tensor(grad) for grad in grads
    )


def weights(port: Tensor, reach: Reach, index: Tensor | None) -> list[Tensor]:
    """The stack's columns (rows `index` of them) for a kernel made of ordinary differentiable operators."""
    stack = reach.stack
    constants = stack.columns[len(stack.shapes) :]
    trainable = _Columns.apply(port, reach, index) if stack.shapes else ()
    return [*trainable, *(constants if index is None else [column[index] for column in constants])]


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, port: Tensor, reach: Reach, index: Tensor | None) -> tuple[Tensor, ...]:
        ctx.reach, ctx.index = reach, index
        ctx.set_materialize_grads(False)
        stack = reach.stack
        columns = stack.columns[: len(stack.shapes)] if index is None else stack.split(stack.flat[index])
        return tuple(column.data for column in columns)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        stack: Stack = ctx.reach.stack
        ctx.reach.record(grads)
        rows = stack.size if ctx.index is None else len(ctx.index)
        blanks = [stack.flat.new_zeros(()).expand(rows, shape.numel()) for shape in stack.shapes]
        parts = [blank if grad is None else grad.reshape(blank.shape) for grad, blank in zip(grads, blanks)]
        parts.append(stack.flat.new_zeros(rows, stack.width - stack.offsets[-1]))
        if ctx.index is None:
            total = torch.cat(parts, 1, out=stack.blank_grad() if may_write_in_place(parts) else None)
        else:
            total = torch.zeros_like(stack.flat).index_add(0, ctx.index, torch.cat(parts, 1))
        return ctx.reach.without_unused(total), None, None
