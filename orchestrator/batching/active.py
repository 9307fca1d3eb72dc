"""`active=`: a batched call for some of the members.

Leaving the others out would change every shape, so that each new mask needed a new recording. So all members run, and
the mask stays on the device. The optimiser skips the idle rows. All else that the call can change is saved before it,
and is put back for those rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.storage import memory
from orchestrator.storage.gradients import Presence
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal


class ActiveRows:
    """Those of one stack, with what the idle ones had when the call began."""

    def __init__(self, active: Tensor, members: Sequence[int], stack: Stack) -> None:
        weights = stack.weights
        self.mask = memory.taken(active.to(weights.flat.device), members)
        self._weights, self._old_weights = weights.flat.data, weights.flat.clone()
        self._constants = [(tensor.data, tensor.clone()) for tensor in weights.constants]
        if (found := stack.grads.collected()) is None:
            raise Refusal("is given `active`, and members whose gradients are sparse or have a graph")
        if stack.grads.presence() is None:
            recording.setting_up()
        self._kept: tuple[Tensor, Presence] | None = None
        flat, presence = found
        if flat is not None:
            presence = _by_rows(presence, self.mask)
            idle = ~self.mask if presence.rows is None else presence.rows > self.mask
            self._kept = flat.clone(), Presence(presence.cells, idle)

    def put_back(self) -> None:
        self._restore(self._weights, self._old_weights)
        for tensor, before in self._constants:
            torch.where(trees.by_row(self.mask, tensor), tensor, before, out=tensor)

    def gradients(self, flat: Tensor, new: Presence | None, shape: tuple[int, int]) -> Presence | None:
        """Give the idle rows of `flat` their old gradients, and return which parameters have one then."""
        new = None if new is None else Presence(new.cells, self.mask)
        if self._kept is None:
            flat.masked_fill_(~self.mask.unsqueeze(1), 0)
            return new
        before, old = self._kept
        self._restore(flat, before)
        return old if new is None else new.union(old, shape)

    def _restore(self, flat: Tensor, before: Tensor) -> None:
        if flat.is_cpu and flat.numel():  # there `where` takes its time for each element, however large that is
            flat, before = flat.view(torch.complex128), before.view(torch.complex128)
        torch.where(self.mask.unsqueeze(1), flat, before, out=flat)


def _by_rows(presence: Presence, like: Tensor) -> Presence:
    """Once gradients have been attached, the host knows which members have one. A replay needs that on the device."""
    if (cells := presence.cells) is None or presence.rows is not None:
        return presence
    rows, columns = cells.any(1), cells.any(0)
    if rows.all() or (cells != np.outer(rows, columns)).any():
        return presence
    recording.setting_up()
    return Presence(None if columns.all() else np.tile(columns, (len(cells), 1)), memory.on_device(rows, like))


def with_active_rows(tensor: Tensor, members: Sequence[int], active: Tensor) -> Tensor:
    """These members' entries. An idle member gets an active one's, as its own may be padding that raises."""
    active, own = active.to(tensor.device), memory.index(tuple(members), tensor.device)
    return tensor.index_select(0, torch.where(active.index_select(0, own), own, active.int().argmax()))


def zeros_like(leaf: Any) -> Any:
    """An idle member's result in the loop."""
    return torch.zeros_like(leaf) if isinstance(leaf, Tensor) else type(leaf)()


def masked(leaf: Any, active: Tensor, has_stepped: bool) -> Tensor | None:
    """A leaf of the stacked result, with zeros for the idle members."""
    if leaf is None:
        return None
    if not isinstance(leaf, Tensor):
        raise Refusal("is given `active`, and returns values that cannot be stacked; return tensors and numbers")
    if leaf.requires_grad and not has_stepped:  # a backward outside would give the idle members zeros, and not None
        raise Refusal("is given `active`, and returns a tensor that needs a gradient; call backward inside, or detach")
    return leaf.detach().masked_fill(~trees.by_row(active.to(leaf.device), leaf), 0)
