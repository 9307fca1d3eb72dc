"""What a training run consists of: what stays the same (`Setup`), and what it must remember to go on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from orchestrator.cluster.members import RemoteMembers
from orchestrator.containers.base import containers
from orchestrator.containers.routed import Routed, count_rows
from orchestrator.data.rows import Data
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.training.stopping import PartState


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Data
    model: nn.Module
    objective: Objective
    optimizer: optim.Optimizer
    placement: str
    folder: Path
    seed: int
    device: torch.device
    site: RemoteMembers | None  # the workers that hold the members, if there are any
    capture: str  # as train.capture


@dataclass
class TrainingState:
    """How far training has come. The weights, the optimiser, the scheduler and the generators keep their own."""

    parts: list[PartState]
    tallies: dict[str, Tensor]  # rows per label so far, by the name of each Routed
    step: int = 0
    totals: Tensor | None = None  # this epoch's losses, each times its rows
    curves: dict[str, list[float]] = field(default_factory=lambda: {"train": []})
    noise: float = 1.0  # the last epoch's squared error, for a loss that predicts no variance
    samples_per_second: float = 0.0  # for a resumed run that has no step left to measure

    def dump(self, placement: str) -> dict[str, Any]:
        return {
            "step": self.step,
            "stopping": [vars(part) for part in self.parts],
            "tallies": {name: tally.tolist() for name, tally in self.tallies.items()},
            "throughput": [placement, self.samples_per_second],
            "totals": self.totals,
            "curves": self.curves,
            "noise": self.noise,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """In place, since the containers and the early stopping hold `tallies` and `parts`."""
        self.step, self.totals, self.curves = saved["step"], saved["totals"], saved["curves"]
        self.noise, self.samples_per_second = saved["noise"], saved["throughput"][1]
        self.parts[:] = [PartState(**part) for part in saved["stopping"]]
        for name, tally in saved["tallies"].items():
            self.tallies[name].copy_(torch.tensor(tally))


def _parameter_names(model: nn.Module, optimizer: optim.Optimizer) -> list[str]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]


def dump_optimizer(model: nn.Module, optimizer: optim.Optimizer) -> dict[str, Any]:
    """By the parameters' names, so that it does not depend on fusion or placement."""
    numbered, names = optimizer.state_dict(), _parameter_names(model, optimizer)
    return {
        "optimizer": {names[n]: own for n, own in sorted(numbered["state"].items())},
        "groups": [group | {"params": [names[n] for n in group["params"]]} for group in numbered["param_groups"]],
    }


def load_optimizer(model: nn.Module, optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    numbers = {name: n for n, name in enumerate(_parameter_names(model, optimizer))}
    groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in saved["groups"]]
    states = {numbers[name]: own for name, own in saved["optimizer"].items()}
    optimizer.load_state_dict({"state": states, "param_groups": groups})


def empty_tallies(model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """A count of training rows for each member of each Routed. It is on the device, so that a replay counts too."""
    routed = {name: one for name, one in containers(model, outermost=True).items() if isinstance(one, Routed)}
    return {name: torch.zeros(len(one), dtype=torch.long, device=device) for name, one in routed.items()}


@contextmanager
def counting(model: nn.Module, tallies: dict[str, Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, tally in tallies.items():
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(count_rows, tally), with_kwargs=True)
            )
        yield
