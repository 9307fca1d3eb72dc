"""All that a search knows so far. A checkpoint is this state, and nothing else is needed to go on from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from torch import Tensor

from orchestrator.jobs.search.space import Options


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"  # reached train.epochs, or ran out of patience
    STOPPED = "stopped"  # at a rung
    DIVERGED = "diverged"
    FAILED = "failed"  # the model or optimiser raised an exception for its options


@dataclass
class Fit:
    """One trial's training on one fold."""

    status: str = Status.RUNNING
    epoch: int = 0
    weights: dict[str, Tensor] | None = None  # these three are dropped once it will train no further
    unsaved: dict[str, Any] | None = None  # the model's state outside its state_dict
    optimizer: dict[str, Any] | None = None
    first_loss: float = math.inf  # on the validation rows, before any training
    best_loss: float = math.inf
    best_epoch: int = 0
    best_weights: dict[str, Tensor] | None = None
    best_output: Tensor | None = None  # validation rows x width
    error: str = ""  # if it has failed


@dataclass
class Trial:
    number: int
    options: Options
    status: str = Status.RUNNING
    parameters: int = 0
    training_bytes: int = 0  # as one member of a container
    fits: list[Fit] = field(default_factory=list)  # one for each fold, kept while it could still be picked
    epochs: int = 0
    best_epochs: list[int] = field(default_factory=list)
    loss: float = math.inf  # over the validation rows of all folds. Lower is better, whatever the score is.
    accuracy: float | None = None
    history: list[tuple[int, float]] = field(default_factory=list)  # the epoch and the loss at each rung
    error: str = ""


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: (trial.loss, trial.number))


@dataclass
class State:
    """How trials are grouped changes their rounding and dropout draws, so what decides it is part of the state."""

    wave_bytes: int
    pack_bytes: int = 0
    fewest_packs: int = 0  # so that every worker has one
    trials: list[Trial] = field(default_factory=list)
    wave_start: int = 0  # the number of the current wave's first trial
    rung: int = 0  # the place, among the rungs, of the one that the wave is training towards
    steps: int = 0  # of a member, as are the rows
    rows: int = 0
    seconds: float = 0.0
    recorded: bool = False  # whether any pack has replayed a recording

    def running(self) -> list[Trial]:
        return [trial for trial in self.trials[self.wave_start :] if trial.status == Status.RUNNING]

    def dump(self) -> dict[str, Any]:
        trials = [vars(trial) | {"fits": list(map(vars, trial.fits))} for trial in self.trials]
        return vars(self) | {"trials": trials}

    @staticmethod
    def load(dumped: dict[str, Any]) -> "State":
        trials = [Trial(**trial | {"fits": [Fit(**fit) for fit in trial["fits"]]}) for trial in dumped["trials"]]
        return replace(State(**dumped), trials=trials)
