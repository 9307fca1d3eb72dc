"""What a training run consists of: what stays the same (`Setup`), and what it must remember to go on.

That includes how each part of the model fares. A search judges its trials by the same divergence and patience.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn, optim

from orchestrator.cluster.plan import Plan
from orchestrator.containers.ensemble import Ensemble
from orchestrator.containers.routed import Routed
from orchestrator.data.rows import Data
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Evaluation, Objective
from orchestrator.models.embedding import PiecewiseLinear

if TYPE_CHECKING:  # one process never needs it
    from orchestrator.cluster.members import RemoteMembers

_DIVERGED = 1000  # times the loss before training (or 1, if that is more)
# A member of only these layers ends without `eval()`, which would part it from its look-alikes and slow every step.
_SAME_IN_EVAL = {nn.Sequential, nn.Linear, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, PiecewiseLinear}

Status = Literal["training", "stopped", "diverged"]
PerPart = Sequence[float | None]  # None for a part that had no row


@dataclass
class Setup:
    """All that training needs. It is used in the command's own process, or sent to the coordinator."""

    config: Config
    data: Data
    model: nn.Module
    objective: Objective
    make_optimizer: Callable[[nn.Module, bool], optim.Optimizer]
    plan: Plan
    folder: Path | None  # None to write nothing
    seed: int
    site: "RemoteMembers | None" = None  # the workers that hold the members, once they are placed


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


def own_losses(model: nn.Module) -> bool:
    """Is the model an ensemble with no shared layer?"""
    return isinstance(model, Ensemble) and (model.merge, model.merge_dim) == ("stack", 0)


class Parts:
    """The parts of a model that learn by themselves, and so stop early, diverge and are clipped each by itself.

    | model | its parts | each is judged on |
    |---|---|---|
    | a bare Ensemble (`per_member`) | the members | its own entry of the output's axis 0 |
    | a bare Routed (`per_label`) | the members | the rows with its label |
    | any other, which has shared layers | the whole model | the whole output |
    """

    def __init__(self, model: nn.Module, labels: list[str] | None, patience: int | None) -> None:
        self._labels, self._patience = labels, patience
        self.per_member, self.per_label = own_losses(model), isinstance(model, Routed)
        self.separate = self.per_member or self.per_label
        self._modules = list(model.children()) if self.separate else [model]
        self.states = [PartState() for _ in self._modules]

    def name(self, part: int) -> str:
        if self.per_label and self._labels:
            return f"label {self._labels[part]}"
        return f"member {part}" if self.separate else "the model"

    def having(self, status: Status) -> list[int]:
        return [n for n, state in enumerate(self.states) if state.status == status]

    def left_out(self) -> list[int]:
        """The entries of the output's member axis that losses and predictions leave out."""
        return self.having("diverged") if self.per_member else []

    def total(self, losses: Tensor) -> float:
        """The sum of the members' losses, but for those that are left out."""
        left_out = set(self.left_out())
        return sum(loss for n, loss in enumerate(losses.tolist()) if n not in left_out)

    def measured(self, judged: Evaluation, measure: Callable[[Evaluation], list[float]]) -> PerPart:
        """`measure` is Evaluation.losses or Evaluation.scores."""
        if self.per_member:
            return measure(judged)
        if not self.per_label or judged.labels is None:  # rows with several labels cannot be told apart
            return [sum(measure(judged))] * len(self.states)
        return [measure(own)[0] if (own := judged.of_label(n)) else None for n in range(len(self.states))]

    def freeze_ended(self) -> None:
        """Call after `model.train()`. No gradient means no step: no momentum and no weight decay."""
        for module, state in zip(self._modules, self.states):
            if state.status != "training":
                has_modes = not _SAME_IN_EVAL.issuperset(map(type, module.modules()))
                module.train(not has_modes).requires_grad_(False)

    def start_from(self, untrained: Evaluation) -> None:
        for module, state, loss in zip(self._modules, self.states, self.measured(untrained, Evaluation.losses)):
            state.first = loss or 0.0
            state.weights = copy_of_weights(module) if self._patience or self.separate else None

    def judge(self, epoch: int, training: PerPart, validation: PerPart, scores: PerPart) -> list[int]:
        """Take an epoch's losses and validation scores, and return the parts that end."""
        ended = []
        for n in self.having("training"):
            state, score = self.states[n], scores[n]
            if has_diverged(training[n] or 0.0, state.first or 0.0) or math.isnan(validation[n] or 0.0):
                state.status = "diverged"
            elif self._patience is None or score is None:
                continue
            elif score < state.best:
                state.best, state.best_epoch, state.weights = score, epoch, copy_of_weights(self._modules[n])
            elif is_out_of_patience(epoch, state.best_epoch, self._patience):
                state.status = "stopped"
            if state.status != "training":
                state.epoch = epoch
                ended.append(n)
                self._restore(n)
        return ended

    def restore_best(self) -> None:
        for n in self.having("training"):
            if self.states[n].best_epoch is not None:
                self._restore(n)

    def _restore(self, n: int) -> None:
        if (weights := self.states[n].weights) is not None:
            self._modules[n].load_state_dict(weights)


@dataclass
class TrainingState:
    """How far training has come. The weights, the optimiser, the scheduler and the generators keep their own."""

    parts: Parts
    tallies: dict[str, Tensor]  # rows per label so far, by the name of each Routed
    step: int = 0
    totals: Tensor | None = None  # this epoch's losses, each times its rows
    curves: dict[str, list[float]] = field(default_factory=lambda: {"train": []})
    noise: float = 1.0  # the last epoch's squared error, for a loss that predicts no variance
    samples_per_second: float = 0.0  # for a resumed run that has no step left to measure

    def dump(self, placement: str) -> dict[str, Any]:
        return {
            "step": self.step,
            "stopping": [vars(part) for part in self.parts.states],
            "tallies": {name: tally.tolist() for name, tally in self.tallies.items()},
            "throughput": [placement, self.samples_per_second],
            "totals": self.totals,
            "curves": self.curves,
            "noise": self.noise,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """In place, since the containers' hooks hold `tallies`."""
        self.step, self.totals, self.curves = saved["step"], saved["totals"], saved["curves"]
        self.noise, self.samples_per_second = saved["noise"], saved["throughput"][1]
        self.parts.states = [PartState(**part) for part in saved["stopping"]]
        for name, tally in saved["tallies"].items():
            self.tallies[name].copy_(torch.tensor(tally))
