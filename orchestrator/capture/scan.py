"""The two ends of `step.scan`: its arguments, taken apart by step, and its results, stacked as they come."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.base import trees
from orchestrator.errors import InputError
from orchestrator.watch import arguments


class Scan:
    def __init__(self, given: Any, length: int | None) -> None:
        """`given` are the positional and the keyword arguments."""
        self._given = given
        leaves = arguments.flatten(given)[0]
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if (length is None) != bool(self.tensors):
            raise InputError(
                "scan takes either tensors, with an entry for each step, or `length`, the number of steps. "
                "If the step itself has an argument called length, pass that by position."
            )
        lengths: set[Any] = {len(tensor) if tensor.dim() else 0 for tensor in self.tensors} or {length}
        if len(lengths) != 1 or not hasattr(steps := lengths.pop(), "__index__") or steps < 1:
            raise InputError(
                f"scan needs one length, of at least 1, and got {[tuple(t.shape) for t in self.tensors] or length}. "
                "Each tensor has an entry for each step on axis 0. Let the step close over any other."
            )
        for leaf in leaves:
            if _looks_split(leaf, steps):
                raise InputError(
                    f"scan would give every step all of a {type(leaf).__name__} that has an entry for each. "
                    "Pass tensors, alone or in a dict. If it is the same for all steps, let the step close over it."
                )
        self.length, self.done = int(steps), 0
        self.columns: list[Any] = []  # for each leaf of the results: a tensor, or a list of other values
        self._kind: Any = None

    def next_arguments(self) -> Any:
        return _sliced(self._given, {id(tensor): tensor[self.done] for tensor in self.tensors})

    def add(self, result: Any) -> None:
        """The next step's. It is copied now, as the step after it may edit what it has returned."""
        leaves, spec = trees.flatten(result)
        kind = spec, [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None for leaf in leaves]
        if not self.done:
            self._kind, self.columns = kind, list(map(self._room_for, leaves))
        elif kind != self._kind:
            raise InputError(
                f"Step {self.done} of the scan returned another structure, shape or dtype than step 0, so the results "
                "cannot be stacked. Call the step in a loop."
            )
        for column, leaf in zip(self.columns, leaves):
            column[self.done] = leaf
        self.done += 1

    def _room_for(self, leaf: Any) -> Any:
        # The list is filled, because replays on a GPU do not hand over the values that cannot change.
        return leaf.new_empty(self.length, *leaf.shape) if isinstance(leaf, Tensor) else [leaf] * self.length

    def results(self, detached: bool) -> Any:
        """`detached` if the steps were replays. The calls that recorded them returned graphs, which are used up."""
        leaves = [
            one if isinstance(one, Tensor) else arguments.leaf_by_leaf(one, trees.stacked) for one in self.columns
        ]
        return trees.unflatten(trees.map_tensors(Tensor.detach, leaves) if detached else leaves, self._kind[0])


def _looks_split(leaf: Any, steps: Any) -> bool:
    """Whole, it could broadcast against one step's tensors without an error."""
    table = vars(leaf) if isinstance(leaf, SimpleNamespace) else leaf
    inside = table.values() if isinstance(table, Mapping) else [leaf] if isinstance(leaf, np.ndarray) else []
    return any(isinstance(one, Tensor | np.ndarray) and one.shape[:1] == (steps,) for one in inside)


def _sliced(node: Any, slices: dict[int, Tensor]) -> Any:
    """A list or dict with none of the tensors in it stays the caller's own, so that the step can edit it."""
    if (entries := arguments.entries_of(node)) is None:
        return slices.get(id(node), node)
    changes = {key: new for key, item in entries.items() if (new := _sliced(item, slices)) is not item}
    return arguments.with_entries(copy.copy(node), changes) if changes else node
