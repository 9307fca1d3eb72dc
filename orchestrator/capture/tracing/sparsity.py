"""Bounds on how many entries of a matrix's rows are not zero, so that Routed can give each row that many slots.

The rows lie along the last axis. A tensor of batch x time x experts is the same matrix as its flattened view.
"""

from itertools import pairwise
from math import inf, prod
from typing import Any

from torch import Tensor

from orchestrator.capture.trace import NodeKind, TraceNode, View, views_in

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero_": 0}
_FILL_ARGUMENT = {"full": 1, "full_like": 1, "new_full": 2, "fill_": 1}
_KEEPS_ZEROS = ("_to_copy", "clone", "div", "div_", "relu")


def most_nonzeros(matrix: Tensor) -> int:
    return int((matrix != 0).sum(-1).max()) if matrix.numel() else 0


def as_matrix(view: View) -> View:
    """With all axes but the last as one, where its memory allows that."""
    axes = [(size, stride) for size, stride in zip(view.size[:-1], view.stride) if size != 1]
    if len(view.size) < 2 or any(outer != size * stride for (_, outer), (size, stride) in pairwise(axes)):
        return view
    return view._replace(
        size=(prod(view.size[:-1]), view.size[-1]), stride=(axes[-1][1] if axes else 0, view.stride[-1])
    )


class Sparsity:
    """Follows the two ways in which top-k gates are written: a scatter into zeros, or into -inf before a softmax."""

    def __init__(self, seen: dict[View, int]) -> None:
        """`seen` has the largest bound that each argument has needed in any call so far."""
        self._seen = seen
        self._facts: dict[int, tuple[View, Any, int]] = {}  # by buffer: the matrix, its filling, how many others
        self.argument_bounds: dict[int, int] = {}  # by position; a replay has to check these

    def _fact(self, value: Any) -> tuple[Any, int] | None:
        known = self._facts.get(value.buffer) if isinstance(value, View) else None
        return known[1:] if known is not None and known[0] == as_matrix(value) else None

    def of(self, matrix: View) -> int | None:
        fact = self._fact(matrix)
        return fact[1] if fact is not None and fact[0] == 0 else None

    def of_argument(self, view: View, position: int, matrix: Tensor) -> int:
        self._seen[view] = self.argument_bounds[position] = max(self._seen.get(view, 1), most_nonzeros(matrix))
        return self._seen[view]

    def follow(self, node: TraceNode) -> None:
        if node.kind is NodeKind.HOST:  # it only looks at its arguments, or is an optimiser, which no gate goes through
            return
        target = node.result if isinstance(node.result, View) else next(views_in(node.args), None)
        fact = self._after(node, target) if target is not None and len(target.size) >= 2 else None
        for buffer in node.writes:
            self._facts.pop(buffer, None)
        if fact is not None and target is not None and target.buffer in node.writes:
            self._facts[target.buffer] = as_matrix(target), *fact

    def _after(self, node: TraceNode, target: View) -> tuple[Any, int] | None:
        name, args = node.name, node.args
        if name in _FILLS or name in _FILL_ARGUMENT:
            return _FILLS[name] if name in _FILLS else args[_FILL_ARGUMENT[name]], 0
        facts = [self._fact(arg) if isinstance(arg, View) and arg.size == target.size else None for arg in args[:2]]
        if name in ("mul", "mul_"):
            return min((fact for fact in facts if fact is not None and fact[0] == 0), default=None)
        if not facts or facts[0] is None:
            return None
        (filling, others), last = facts[0], (-1, len(target.size) - 1)
        if name.rstrip("_") in ("scatter", "scatter_add") and args[1] in last:
            return filling, min(others + args[2].size[-1], target.size[-1])
        if name == "_softmax" and args[1] in last and filling == -inf:
            return 0, others
        return facts[0] if name in _KEEPS_ZEROS and filling == 0 else None
