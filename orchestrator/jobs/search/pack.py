"""Training a pack: some trials, each on one or more folds, as the members of one container.

A pack's state goes in and comes out as plain values, and the container lasts only as long as the call. So the same code
runs here and on a worker, a trial that has ended is simply absent from the next call, and where a call ends has no
effect on the result.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.capture.function import capture
from orchestrator.containers.ensemble import Ensemble, Split
from orchestrator.data.rows import Data
from orchestrator.errors import OrchestratorError
from orchestrator.fallbacks import taken
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.search import members
from orchestrator.jobs.search.batches import TrialBatches
from orchestrator.jobs.search.optimizers import PackOptimizer
from orchestrator.jobs.search.scoring import Scorer
from orchestrator.jobs.search.space import Options
from orchestrator.jobs.search.state import Fit, Status
from orchestrator.jobs.training.evaluation import Evaluation
from orchestrator.jobs.training.step import capture_mode, precision, take_step
from orchestrator.jobs.training.stopping import copy_of_weights, has_diverged, is_out_of_patience
from orchestrator.placement.settings import applied

SLICE_SECONDS = 10.0  # a call returns at the first epoch's end after this, so that its work can be saved
_VALIDATIONS = 40  # in a whole training, at most, beside those at the rungs
_WORTH_RECORDING = 100  # steps; the first few recorded calls cost as much as that many replays save
# A replay costs the host as much as a small step does, so several steps share one.
_AT_ONCE = 4
_SMALL = 1 << 26  # parameters times rows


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
    steps: int  # summed over the members, as are the rows
    rows: int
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
            with applied(training.container, self.config.placement):
                return training.run(stop)
        except (OrchestratorError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # such as a distribution that is given a diverged trial's NaN
            failure = Fit(Status.FAILED, pack.entries[0].fit.epoch, error=f"{type(error).__name__}: {error}")
        if (half := len(pack.entries) // 2) == 0:
            return Outcome([failure], 0, 0, False)
        one = self(device, Pack(pack.entries[:half], pack.until), stop)
        other = one and self(device, Pack(pack.entries[half:], pack.until), stop)
        if one is None or other is None:
            return None
        steps, rows = one.steps + other.steps, one.rows + other.rows
        return Outcome(one.fits + other.fits, steps, rows, one.recorded or other.recorded)


class _Training:
    def __init__(self, config: Config, folds: Sequence[Data], pack: Pack, device: torch.device) -> None:
        self.config, self.pack, self.device = config, pack, device
        self.fits = [replace(entry.fit) for entry in pack.entries]
        self.members: list[nn.Module] = []
        self.scorers: dict[int, Scorer] = {}
        read: dict[int, Data] = {}
        for entry in pack.entries:
            data = folds[entry.fold]
            member = members.member(config, entry.options, data.facts)
            if any(map(nn.parameter.is_lazy, member.body.parameters())):
                with torch.no_grad():  # now, while the generator is in this trial's own state
                    member.body.eval()(*data.train.take(torch.arange(2))[:-1])
            if entry.fit.weights is not None:
                member.body.load_state_dict(entry.fit.weights)
            self.members.append(member.body.to(device))
            members.load_unsaved_state(member.body, entry.fit.unsaved or {}, device)
            if entry.fold not in read:
                assert data.validation is not None
                read[entry.fold] = replace(
                    data, train=member.reads(data.train), validation=member.reads(data.validation)
                )
                self.scorers[entry.fold] = Scorer(build.objective(config, data.facts))
        self.objective = self.scorers[pack.entries[0].fold].objective  # training does not use a fold's units
        sources = [(entry.fold, entry.options.get("seed", config.seed)) for entry in pack.entries]
        self.batches = TrialBatches(read, sources, config, device)
        self.container = (Ensemble if self.batches.shared else Split)(self.members)
        options = [entry.options for entry in pack.entries]
        self.optimizer = PackOptimizer(config, self.container, options, [fit.optimizer for fit in self.fits])

    def run(self, stop: Callable[[], bool]) -> Outcome | None:
        options, began = self.config.train, time.monotonic()
        first = epoch = self.fits[0].epoch
        if not first:
            for fit, loss in zip(self.fits, self._validate()[1]):
                fit.first_loss = loss
        self.container.train()
        steps = (self.pack.until - first) * self.batches.per_epoch
        step = PackStep(
            self.config,
            self.container,
            self.optimizer,
            self.batches,
            self.objective.to(self.device),
            self.device,
            steps,
        )
        while epoch < self.pack.until and all(fit.status == Status.RUNNING for fit in self.fits):
            if epoch > first and time.monotonic() - began > SLICE_SECONDS:
                break
            entropy = [self.config.seed, self.pack.entries[0].trial, self.pack.entries[0].fold, epoch]
            build.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            self.optimizer.scale_rates(options.rate_factor(epoch))
            if not step.epoch(epoch, stop):
                return None
            epoch += 1
            if options.patience or epoch == self.pack.until or epoch % math.ceil(options.epochs / _VALIDATIONS) == 0:
                self._judge(epoch)
                self.container.train()
        for member, fit, state in zip(self.members, self.fits, self.optimizer.states()):
            going_on = fit.status == Status.RUNNING
            fit.epoch = epoch
            fit.weights, fit.optimizer = (copy_of_weights(member), state) if going_on else (None, None)
            fit.unsaved = members.unsaved_state(member) if going_on and "model" in self.config.targets else None
        done = (epoch - first) * len(self.fits)
        return Outcome(self.fits, done * self.batches.per_epoch, done * self.batches.rows, step.recorded)

    @torch.no_grad()
    def _validate(self) -> tuple[Tensor, list[float], list[float]]:
        """The outputs, M x validation rows x width, and each member's loss, plain and as it is ranked."""
        self.container.eval()
        parts, targets = [], []
        for inputs, by_fold in self.batches.validation():
            with precision(self.config.train, self.device):
                part = self.container(*inputs)
            parts.append(part.reshape(*part.shape[:2], -1).cpu())
            targets.append(by_fold)
        outputs = torch.cat(parts, 1)
        outputs = outputs.float() if outputs.dtype == torch.bfloat16 else outputs
        plain: dict[int, float] = {}
        ranked: dict[int, float] = {}
        for fold, scorer in self.scorers.items():
            own = [n for n, entry in enumerate(self.pack.entries) if entry.fold == fold]
            judged = Evaluation(scorer.objective, outputs[own], torch.cat([part[fold] for part in targets]), None)
            plain.update(zip(own, losses := judged.losses()))
            ranked.update(zip(own, losses if scorer.objective.metric is None else judged.scores()))
        return outputs, [plain[n] for n in range(len(outputs))], [ranked[n] for n in range(len(outputs))]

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


class PackStep:
    """`steps` is how many there may be in all."""

    def __init__(
        self,
        config: Config,
        container: nn.Module,
        optimizer: PackOptimizer,
        batches: TrialBatches,
        objective: Objective,
        device: torch.device,
        steps: int,
    ) -> None:
        def train_on_each(run: list[list[Any]]) -> None:
            for arguments in run:
                *inputs, target = batches.gather(*arguments)
                loss_of = partial(_summed_loss, objective, target, batches.shared)
                take_step(container, optimizer.optimizers, inputs, loss_of, config.train, device)

        mode = capture_mode(config)
        self._batches, self._captured = batches, capture(train_on_each, require=mode == "true")
        self._call: Any = self._captured if mode == "true" or steps >= _WORTH_RECORDING else self._captured.eager
        if mode == "false":
            self._call = train_on_each
        small = sum(parameter.numel() for parameter in container.parameters()) * config.train.batch_size <= _SMALL
        quick = batches.resident and (small or device.type != "cpu")
        self._at_once = _AT_ONCE if quick and steps >= _WORTH_RECORDING * _AT_ONCE else 1
        self.recorded = False  # whether any call was a replay

    def epoch(self, epoch: int, stop: Callable[[], bool]) -> bool:
        """Train on every batch. False if `stop` gave true before the end."""
        batches = self._batches.of_epoch(epoch)
        while run := list(itertools.islice(batches, self._at_once)):
            self._call(run)
            self.recorded |= self._captured.recorded
            if stop():
                return False
        self._captured.flush()  # raises any error that a replay has put off
        return True


def _summed_loss(objective: Objective, target: Tensor, shared: bool, outputs: Tensor) -> Tensor:
    """The sum of the members' losses, which gives each member the gradient of its own."""
    if objective.own is not None:
        targets = [target] * len(outputs) if shared else target
        return torch.stack([objective.losses(output, one) for output, one in zip(outputs, targets)]).sum()
    outputs = outputs.unsqueeze(-1) if outputs.dim() == 2 else outputs
    if shared:
        return objective.losses(outputs, target).sum()
    return objective.losses(outputs.flatten(0, 1), target.flatten(0, 1)) * len(outputs)
