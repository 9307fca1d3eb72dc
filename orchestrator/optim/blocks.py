"""Cutting a stack into the fewest tensors that an elementwise optimiser can step as if each were one parameter.

Parameters may share a block only if they share options and history. A member that missed a step has another step count,
so from then on it needs its own block: no row is not a zero gradient.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.storage.stack import Stack

ELEMENTWISE = frozenset(
    (
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "momentum_buffer",
        "square_avg",
        "grad_avg",
        "sum",
        "exp_inf",
        "acc_delta",
    )
)


class Block(NamedTuple):
    weights: Tensor
    parameters: list[Tensor]
    cut: Callable[[Tensor], Tensor]  # the same part of another M x P tensor
    cells: Callable[[Tensor], list[Tensor]]  # a tensor shaped like `weights`, as one view for each parameter


class Blocks:
    """A stack as one block ("whole"), one per member ("rows") or one per parameter name ("columns")."""

    def __init__(self, stack: Stack, level: str) -> None:
        self.stack, self.level = stack, level
        self._grad: Tensor | None = None
        self._grads: list[Tensor] = []
        count, parameters = len(stack.shapes), stack.parameters

        def block(cut: Callable[[Tensor], Tensor], own: list[Tensor], cells: Callable[[Tensor], Any]) -> Block:
            return Block(cut(stack.flat).data, own, cut, cells)

        if level == "whole":
            self.blocks = [block(_rows(0, stack.size), parameters, stack.cells)]
        elif level == "rows":
            self.blocks = [
                block(_rows(i, i + 1), parameters[i * count : (i + 1) * count], stack.cells) for i in range(stack.size)
            ]
        else:
            self.blocks = [block(_column(stack, k), parameters[k::count], _unbind) for k in range(count)]

    def gradients(self, attached: np.ndarray | bool) -> list[Tensor | None] | None:
        """Each block's gradient, or None if these blocks cannot express which parameters have one."""
        if attached is False:
            return None
        if self._grad is not self.stack.grad and self.stack.grad is not None:
            self._grad = self.stack.grad
            self._grads = self.stack.lend([block.cut for block in self.blocks])
        if attached is True:
            return list(self._grads)
        axis = {"whole": None, "rows": 1, "columns": 0}[self.level]
        present = np.atleast_1d(attached.any(axis))
        if (present != attached.all(axis)).any():
            return None
        return [self._grads[n] if wanted else None for n, wanted in enumerate(present.tolist())]


def _rows(start: int, stop: int) -> Callable[[Tensor], Tensor]:
    return lambda flat: flat[start:stop]


def _column(stack: Stack, k: int) -> Callable[[Tensor], Tensor]:
    return lambda flat: stack.split(flat)[k]


def _unbind(column: Tensor) -> list[Tensor]:
    return list(column.unbind())


def coarsest(stack: Stack, attached: np.ndarray | bool, group_of: dict[Tensor, int], states: dict) -> Blocks | None:
    """The fewest blocks for this stack, or None if each parameter must be stepped by itself."""
    if attached is False or not all(parameter in group_of for parameter in stack.parameters):
        return None
    numbers: dict[Hashable, int] = {}
    histories = [numbers.setdefault((group_of[p], _history(states.get(p, {}))), len(numbers)) for p in stack.parameters]
    keys = np.array(histories).reshape(stack.size, -1) * 2 + attached
    for level, alike in (("whole", keys[:1, :1]), ("rows", keys[:, :1]), ("columns", keys[:1])):
        if (keys == alike).all():
            return Blocks(stack, level)
    return None


def _history(state: dict[str, Any]) -> Hashable:
    return tuple((name, None if name in ELEMENTWISE or v is None else float(v)) for name, v in sorted(state.items()))


def join(block: Block, states: dict) -> dict[str, Any]:
    """Take the parameters' states out of `states`, as the block's state."""
    own = [states.pop(parameter, {}) for parameter in block.parameters]
    joined = dict(own[0])
    for name in ELEMENTWISE & {name for name, value in joined.items() if value is not None}:
        joined[name] = torch.zeros(block.weights.shape, dtype=block.weights.dtype, device=block.weights.device)
        for cell, state in zip(block.cells(joined[name]), own):
            cell.copy_(state[name])
    return joined


def divide(block: Block, state: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
    """The block's state as one state for each parameter."""
    states: dict[Tensor, dict[str, Any]] = {parameter: {} for parameter in block.parameters} if state else {}
    for name, value in state.items():
        values = block.cells(value) if name in ELEMENTWISE and value is not None else [value] * len(states)
        for own, one in zip(states.values(), values):
            own[name] = one.clone(memory_format=torch.contiguous_format) if isinstance(one, Tensor) else one
    return states
