"""The two ends of `step.scan`: its arguments, taken apart by step, and its results, stacked as they come."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from orchestrator.base import trees
from orchestrator.errors import InputError
from orchestrator.watch import arguments


class Scan:
    def __init__(self, given: Any, length: int | None) -> None:
        """`given` are the positional and the keyword arguments."""
        self._given = given
        self.tensors = [leaf for leaf in arguments.flatten(given)[0] if isinstance(leaf, Tensor)]
        lengths = {len(tensor) if tensor.dim() else 0 for tensor in self.tensors}
        lengths |= set() if length is None else {length}
        if len(lengths) != 1 or type(steps := min(lengths)) is not int or steps < 1:
            raise InputError(
                f"scan takes one step for each entry on axis 0 of its tensors, or `length` steps, and here those are "
                f"{list(lengths) or 'missing'}. Give them all one length, of at least 1. Let the step close over a "
                "tensor that is the same for all steps."
            )
        self.length, self.done = steps, 0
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

    def results(self) -> Any:
        leaves: Sequence[Any] = [one if isinstance(one, Tensor) else trees.stacked(one) for one in self.columns]
        return trees.unflatten(leaves, self._kind[0])


def _sliced(node: Any, slices: dict[int, Tensor]) -> Any:
    """A list or dict with none of the tensors in it stays the caller's own, so that the step can edit it."""
    if (entries := arguments.entries_of(node)) is None:
        return slices.get(id(node), node)
    changes = {key: new for key, item in entries.items() if (new := _sliced(item, slices)) is not item}
    return arguments.with_entries(copy.copy(node), changes) if changes else node
