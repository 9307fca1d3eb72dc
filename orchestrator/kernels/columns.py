"""The weights as one tensor for each parameter name, for kernels that are made of ordinary operators."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from orchestrator.kernels.blocks import pick, sum_by_owner, sum_of_runs
from orchestrator.kernels.mask import GradMask, may_write_in_place
from orchestrator.storage.parameters import FlatParameters
from orchestrator.storage.stack import Stack


class Room:
    """M x P memory for the gradients that the kernels of one call write, each into its own columns.

    It is the stack's own buffer where that is free, so that nothing has to be copied. Only the gradients keep it alive.
    """

    def __init__(self, stack: Stack) -> None:
        self._stack, self._used = stack, set[int]()
        self._memory: Callable[[], Tensor | None] = lambda: None

    def __call__(self, positions: list[int]) -> Tensor:
        memory = self._memory()
        if memory is None or not self._used.isdisjoint(positions):  # a layer may be called twice
            memory = self._stack.grads.blank()
            self._memory, self._used = weakref.ref(memory), set()
        self._used.update(positions)
        return memory

    def holding(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The memory, if these are exactly its columns."""
        if (memory := self._memory()) is None:
            return None
        places = [(column.data_ptr(), column.stride()) for column in self._stack.weights.split(memory)]
        return memory if places == [None if g is None else (g.data_ptr(), g.stride()) for g in grads] else None


def columns(mask: GradMask, index: Tensor | None, room: Room | None = None, flat: Tensor | None = None) -> list[Tensor]:
    """The rows `index` of every column. Their backward reports to `mask`. `flat` is a view of its handle."""
    weights, flat = mask.stack.weights, mask.handle if flat is None else flat
    if weights.ragged or index is not None:
        mask.note_copies()
    if not weights.ragged:
        return [*(_Columns.apply(flat, mask, index, room) if weights.shapes else ()), *_constants(weights, index)]
    grads: list[Tensor | None] = [None] * len(weights.shapes)
    found = plain_columns(weights, _Reported.apply(flat, mask, grads), index)
    for k in range(len(grads)) if found[0].requires_grad else ():
        found[k].register_hook(partial(grads.__setitem__, k))
    return found


def plain_columns(weights: FlatParameters, flat: Tensor, index: Tensor | None) -> list[Tensor]:
    """The same with no autograd.Function, which could not run under vmap. Ragged cells are padded with zeros."""
    if weights.ragged:
        source, real = weights.padding
        flat = torch.where(real, flat.gather(1, source), 0)
    flat = flat if index is None else pick(flat, index)
    parts = flat.split([b - a for a, b in pairwise([*weights.offsets, weights.width])], 1)
    return [*(part.view(len(flat), *shape) for part, shape in zip(parts, weights.shapes)), *_constants(weights, index)]


def _constants(weights: FlatParameters, index: Tensor | None) -> list[Tensor]:
    return weights.constants if index is None else [column.index_select(0, index) for column in weights.constants]


class _Reported(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, mask: GradMask, grads: list[Tensor | None]) -> Tensor:
        ctx.mask, ctx.grads = mask, grads
        ctx.set_materialize_grads(False)
        return handle.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        ctx.mask.record(ctx.grads)
        ctx.grads[:] = [None] * len(ctx.grads)
        return ctx.mask.restricted(grad), None, None


class _Columns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, mask: GradMask, index: Tensor | None, room: Room | None
    ) -> tuple[Tensor, ...]:
        ctx.mask, ctx.index, ctx.room = mask, index, room
        ctx.set_materialize_grads(False)
        weights = mask.stack.weights
        count = len(weights.shapes)
        if index is None:
            found = [column.data for column in weights.columns[:count]]
        else:
            found = [column.index_select(0, index) for column in weights.columns[:count]]
        if mask.trainable is not None:
            ctx.mark_non_differentiable(*(c for c, wanted in zip(found, mask.trainable.T) if not wanted.any()))
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        mask: GradMask = ctx.mask
        weights = mask.stack.weights
        if all(grad is None for grad in grads):
            return None, None, None, None
        mask.record(grads)
        in_place = ctx.room is not None and may_write_in_place([grad for grad in grads if grad is not None])
        if in_place and (total := ctx.room.holding(grads)) is not None:
            return mask.restricted(total), None, None, None
        present = [grad for grad in grads if grad is not None]
        parts = [
            present[0].new_zeros(len(present[0]), end - start) if grad is None else grad.reshape(len(grad), end - start)
            for grad, start, end in zip([*grads, None], weights.offsets, [*weights.offsets[1:], weights.width])
        ]
        plain = may_write_in_place(parts)
        if ctx.index is not None and plain and mask.routed is not None and parts[0].is_cuda:
            return mask.restricted(sum_of_runs(torch.cat(parts, 1), ctx.index, weights.size)), None, None, None
        if ctx.index is not None:
            parts = [sum_by_owner(part, ctx.index, weights.size) for part in parts]
        return mask.restricted(torch.cat(parts, 1, out=mask.stack.grads.blank() if plain else None)), None, None, None
