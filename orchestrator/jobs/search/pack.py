"""Training a pack: some trials, each on one or more folds, as the members of one container.

A pack's state goes in and comes out as plain values, and the container lasts only as long as the call. So the same code
runs here and on a worker, a trial that has ended is simply absent from the next call, and where a call ends has no
effect on the result.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from orchestrator.containers.ensemble import Ensemble, Split
from orchestrator.data.rows import Data
from orchestrator.errors import OrchestratorError, RecordingFailed
from orchestrator.fallbacks import taken
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Evaluation, Objective
from orchestrator.jobs.search.members import (
    build_member,
    copied,
    load_unsaved_state,
    optimizer_arguments,
    unsaved_state,
)
from orchestrator.jobs.search.space import Options
from orchestrator.jobs.search.state import Fit, Status
from orchestrator.jobs.training.batches import Order, to_device
from orchestrator.jobs.training.state import copy_of_weights, has_diverged, is_out_of_patience
from orchestrator.jobs.training.step import InProcess, Step, capture_mode, precision
from orchestrator.optim.optimizer import Optimizer, optimizer
from orchestrator.placement.settings import applied

SLICE_SECONDS = 10.0  # a call returns at the first epoch's end after this, so that its work can be saved
_VALIDATIONS = 40  # in a whole training, at most, beside those at the rungs
_WORTH_RECORDING = 100  # steps; the first few recorded calls cost as much as that many replays save


@dataclass(frozen=True)
class Entry:
    """One member of a pack."""

    trial: int
    fold: int
    options: Options
    fit: Fit


@dataclass(frozen=True)
class Pack:
    entries: list[Entry]  # all at one epoch
    until: int  # the epoch of the next rung


@dataclass(frozen=True)
class Outcome:
    fits: list[Fit]
    recorded: bool
    fallbacks: list[str] = field(default_factory=taken)  # of the process that trained the pack


@dataclass(frozen=True)
class Trainer:
    config: Config
    folds: Sequence[Data]

    def __call__(self, device: torch.device, pack: Pack, stop: Callable[[], bool] = lambda: False) -> Outcome | None:
        """Train until the rung, a member's end or the end of the time slice. None if `stop` gave true meanwhile.

        A pack that raises is trained again in halves, until the members that raise are alone.
        """
        try:
            training = _Training(self.config, self.folds, pack, device)
            with applied(training.container, self.config.placement), closing(training.steps):
                return training.run(stop)
        except Exception as raised:  # such as a distribution that is given a diverged trial's NaN
            error = raised.__cause__ if isinstance(raised, RecordingFailed) else raised
            if isinstance(error, OrchestratorError | MemoryError | torch.OutOfMemoryError):
                raise error from None
            failure = Fit(Status.FAILED, pack.entries[0].fit.epoch, error=f"{type(error).__name__}: {error}")
        if (half := len(pack.entries) // 2) == 0:
            return Outcome([failure], False)
        one = self(device, Pack(pack.entries[:half], pack.until), stop)
        other = one and self(device, Pack(pack.entries[half:], pack.until), stop)
        if one is None or other is None:
            return None
        return Outcome(one.fits + other.fits, one.recorded or other.recorded)


class _Training:
    def __init__(self, config: Config, folds: Sequence[Data], pack: Pack, device: torch.device) -> None:
        self.config, self.pack, self.device = config, pack, device
        self.fits = [replace(entry.fit) for entry in pack.entries]
        self.members: list[nn.Module] = []
        self.objectives: dict[int, Objective] = {}
        read: dict[int, Data] = {}
        for entry in pack.entries:
            data = folds[entry.fold]
            member = build_member(config, entry.options, data.facts)
            if any(map(nn.parameter.is_lazy, member.body.parameters())):
                with torch.no_grad():  # now, while the generator is in this trial's own state
                    member.body.eval()(*data.train.take(torch.arange(2))[:-1])
            if entry.fit.weights is not None:
                member.body.load_state_dict(entry.fit.weights)
            self.members.append(member.body.to(device))
            load_unsaved_state(member.body, entry.fit.unsaved or {}, device)
            if entry.fold not in read:
                assert data.validation is not None
                read[entry.fold] = replace(
                    data, train=member.reads(data.train), validation=member.reads(data.validation)
                )
                self.objectives[entry.fold] = build.objective(config, data.facts)
        sources = [(entry.fold, entry.options.get("seed", config.seed)) for entry in pack.entries]
        self.order = order = Order({fold: data.train for fold, data in read.items()}, sources, config.train.batch_size)
        self.validation = {fold: data.validation for fold, data in read.items() if data.validation is not None}
        self.container = (Ensemble if order.shared else Split)(self.members)
        self.optimizer = PackOptimizer(config, self.container, pack.entries)
        objective = self.objectives[pack.entries[0].fold]  # training does not use a fold's units
        options = config.train.with_capture(capture_mode(config))
        step = Step(order, data.augment, objective, options, losses=partial(_summed_loss, order.shared))
        self.steps = InProcess(step, self.container, self.optimizer.optimizers, device, config.data.workers)
        ahead = (pack.until - self.fits[0].epoch) * order.per_epoch
        self.steps.may_record = options.capture == "true" or ahead >= _WORTH_RECORDING

    def run(self, stop: Callable[[], bool]) -> Outcome | None:
        options, began = self.config.train, time.monotonic()
        first = epoch = self.fits[0].epoch
        if not first:
            for fit, loss in zip(self.fits, self._validate()[1]):
                fit.first_loss = loss
        self.container.train()
        recorded = False  # was any call a replay?
        while epoch < self.pack.until and all(fit.status == Status.RUNNING for fit in self.fits):
            if epoch > first and time.monotonic() - began > SLICE_SECONDS:
                break
            entropy = [self.config.seed, self.pack.entries[0].trial, self.pack.entries[0].fold, epoch]
            build.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            self.optimizer.scale_rates(options.rate_factor(epoch))
            step, end = epoch * self.order.per_epoch, (epoch + 1) * self.order.per_epoch
            while step < end:
                step += len(self.steps.take(step, end))
                recorded |= self.steps.recorded
                if stop():
                    return None
            self.steps.wait()
            epoch += 1
            if options.patience or epoch == self.pack.until or epoch % math.ceil(options.epochs / _VALIDATIONS) == 0:
                self._judge(epoch)
                self.container.train()
        for member, fit, state in zip(self.members, self.fits, self.optimizer.states()):
            going_on = fit.status == Status.RUNNING
            fit.epoch = epoch
            fit.weights, fit.optimizer = (copy_of_weights(member), state) if going_on else (None, None)
            fit.unsaved = unsaved_state(member) if going_on and "model" in self.config.targets else None
        return Outcome(self.fits, recorded)

    @torch.no_grad()
    def _validate(self) -> tuple[Tensor, list[float], list[float]]:
        """The outputs, M x validation rows x width, and each member's loss, plain and as it is ranked."""
        self.container.eval()
        parts, targets = [], []
        for batches in zip(*(rows.batches(4 * self.config.train.batch_size) for rows in self.validation.values())):
            by_fold = dict(zip(self.validation, batches))
            inputs = self.order.for_members([by_fold[fold][:-1] for fold, _ in self.order.sources])
            with precision(self.config.train, self.device):
                part = self.container(*to_device(inputs, self.device))
            parts.append(part.reshape(*part.shape[:2], -1).cpu())
            targets.append({fold: batch[-1] for fold, batch in by_fold.items()})
        outputs = torch.cat(parts, 1)
        outputs = outputs.float() if outputs.dtype == torch.bfloat16 else outputs
        plain, ranked = np.empty((2, len(outputs)))
        for fold, objective in self.objectives.items():
            own = [n for n, entry in enumerate(self.pack.entries) if entry.fold == fold]
            judged = Evaluation(objective, outputs[own], torch.cat([part[fold] for part in targets]))
            plain[own] = judged.losses()
            ranked[own] = plain[own] if objective.metric is None else judged.scores()
        return outputs, plain.tolist(), ranked.tolist()

    def _judge(self, epoch: int) -> None:
        options = self.config.train
        for member, fit, output, plain, loss in zip(self.members, self.fits, *self._validate()):
            if has_diverged(plain, fit.first_loss) or not output.isfinite().all():
                fit.status = Status.DIVERGED
                continue
            if loss < fit.best_loss or fit.best_loss == math.inf:  # until a metric is a number, the latest is kept
                fit.best_loss, fit.best_epoch = math.inf if math.isnan(loss) else loss, epoch
                fit.best_weights, fit.best_output = copy_of_weights(member), output.clone()
            if epoch == options.epochs or is_out_of_patience(epoch, fit.best_epoch, options.patience):
                fit.status = Status.FINISHED


def _summed_loss(shared: bool, objective: Objective, outputs: Tensor, target: Tensor, _: None) -> Tensor:
    """The sum of the members' losses, which gives each member the gradient of its own."""
    if objective.own is not None:
        targets = [target] * len(outputs) if shared else target
        return torch.stack([objective.losses(output, one) for output, one in zip(outputs, targets)]).sum()
    outputs = outputs.unsqueeze(-1) if outputs.dim() == 2 else outputs
    if shared:
        return objective.losses(outputs, target).sum()
    return objective.losses(outputs.flatten(0, 1), target.flatten(0, 1)) * len(outputs)


class PackOptimizer:
    """One parameter group for each member. Its state can be taken apart by member, and put together with others'."""

    def __init__(self, config: Config, container: nn.Module, entries: Sequence[Entry]) -> None:
        kinds, arguments = zip(*(optimizer_arguments(config, entry.options) for entry in entries))
        parameters = [list(member.parameters()) for member in container.children()]
        self.optimizers: list[optim.Optimizer] = []
        if config.placement.name != "baseline":
            groups = [own | {"params": params} for own, params in zip(arguments, parameters)]
            fused = optimizer(container, kinds[0], params=groups, **arguments[0])
            self.optimizers = [fused] if isinstance(fused, Optimizer) else []
        if not self.optimizers:  # an optimiser of the user's may couple its parameters, so each trial has its own
            self.optimizers = [kinds[0](params, **own) for own, params in zip(arguments, parameters)]
        self._rates = [group["lr"] for group in self._groups()]
        if entries[0].fit.optimizer is not None:
            self._load([entry.fit.optimizer for entry in entries])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers for group in one.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._groups(), self._rates):
            group["lr"] = rate * factor

    def states(self) -> list[dict[str, Any]]:
        """For each member, its group's options and the state of each of its parameters."""
        found = []
        for one in self.optimizers:
            saved = one.state_dict()
            attributes = {} if isinstance(one, Optimizer) else vars(one)  # a user's may count its steps on itself
            counters = {name: v for name, v in attributes.items() if isinstance(v, int | float)}
            for group in saved["param_groups"]:
                own = [copied(saved["state"].get(n, {})) for n in group["params"]]
                found.append({"group": copied(group) | {"params": []}, "parameters": own, "counters": counters})
        return found

    def _load(self, states: Sequence[Any]) -> None:
        remaining = iter(states)
        for one in self.optimizers:
            groups = []
            saved: list[dict[str, Any]] = []
            for _, state in zip(one.param_groups, remaining):
                vars(one).update(state["counters"])
                first = len(saved)
                saved += state["parameters"]
                groups.append(state["group"] | {"params": list(range(first, len(saved)))})
            numbered = {n: copied(own) for n, own in enumerate(saved) if own}
            one.load_state_dict({"state": numbered, "param_groups": groups})
