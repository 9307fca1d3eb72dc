"""Divergence, patience and the best weights, for each part of a model that learns by itself and for each trial."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

_DIVERGED = 1000  # times the loss before training (or 1, if that is more)

Status = Literal["training", "stopped", "diverged"]


@dataclass
class PartState:
    """Checkpoints store these fields under these names."""

    status: Status = "training"
    epoch: int | None = None  # in which it stopped or diverged
    best: float = math.inf
    best_epoch: int | None = None
    first: float | None = None  # its loss before training
    weights: dict[str, Any] | None = None  # its best so far, or its first: what it goes back to when it ends


def has_diverged(loss: float, first_loss: float) -> bool:
    return not loss <= _DIVERGED * max(1.0, abs(first_loss))  # a NaN has too


def is_out_of_patience(epoch: int, best_epoch: int | None, patience: int | None) -> bool:
    return patience is not None and best_epoch is not None and epoch - best_epoch >= patience


def copy_of_weights(module: nn.Module) -> dict[str, Any]:
    """On the CPU. A lazy layer that has not been called yet has none."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in module.state_dict().items()
        if not nn.parameter.is_lazy(value)
    }


class Stopping:
    """`parts` are the members if they share nothing, else the whole model alone. `states` has an entry for each."""

    def __init__(self, parts: Sequence[nn.Module], states: list[PartState], patience: int | None) -> None:
        self._parts, self._states, self._patience = parts, states, patience

    def having(self, status: Status) -> list[int]:
        return [n for n, state in enumerate(self._states) if state.status == status]

    def freeze_ended(self) -> None:
        """Call after `model.train()`. No gradient means no step: no momentum and no weight decay."""
        for part, state in zip(self._parts, self._states):
            if state.status != "training":
                part.eval().requires_grad_(False)

    def start_from(self, losses: Sequence[float | None], may_set_aside: bool) -> None:
        for part, state, loss in zip(self._parts, self._states, losses):
            state.first = loss or 0.0
            state.weights = copy_of_weights(part) if self._patience or may_set_aside else None

    def judge(
        self,
        epoch: int,
        training: Sequence[float | None],
        validation: Sequence[float | None],
        scores: Sequence[float | None],
    ) -> list[int]:
        """Take an epoch's losses and validation scores (None where a part had no row); return the parts that end."""
        ended = []
        for n in self.having("training"):
            state, loss, held_out, score = self._states[n], training[n], validation[n], scores[n]
            if has_diverged(loss or 0.0, state.first or 0.0) or math.isnan(held_out or 0.0):
                state.status = "diverged"
            elif self._patience is None or score is None:
                continue
            elif score < state.best:
                state.best, state.best_epoch, state.weights = score, epoch, copy_of_weights(self._parts[n])
            elif is_out_of_patience(epoch, state.best_epoch, self._patience):
                state.status = "stopped"
            if state.status != "training":
                state.epoch = epoch
                ended.append(n)
                self._restore(n)
        return ended

    def restore_best(self) -> None:
        for n in self.having("training"):
            if self._states[n].best_epoch is not None:
                self._restore(n)

    def _restore(self, n: int) -> None:
        if (weights := self._states[n].weights) is not None:
            self._parts[n].load_state_dict(weights)
