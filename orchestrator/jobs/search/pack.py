"""Training a pack: some trials, each on one or more folds, as the members of one container.

A pack's state goes in and comes out as plain values, and the container lasts only as long as the call. So the same code
runs here and on a worker, a trial that has ended is simply absent from the next call, and where a call ends has no
effect on the result.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.utils.data import TensorDataset

from orchestrator.capture.function import capture
from orchestrator.containers.ensemble import Ensemble, Split
from orchestrator.data.rows import Data, Rows, read_ahead
from orchestrator.errors import OrchestratorError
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
from orchestrator.jobs.training.batches import Order, resident, to_device
from orchestrator.jobs.training.state import copy_of_weights, has_diverged, is_out_of_patience
from orchestrator.jobs.training.step import capture_mode, precision, take_step
from orchestrator.optim.optimizer import Optimizer, optimizer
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
        self.objective = self.objectives[pack.entries[0].fold].to(device)  # training does not use a fold's units
        sources = [(entry.fold, entry.options.get("seed", config.seed)) for entry in pack.entries]
        self.batches = TrialBatches(read, sources, config, device)
        self.container = (Ensemble if self.batches.shared else Split)(self.members)
        self.optimizer = PackOptimizer(config, self.container, pack.entries)

    def run(self, stop: Callable[[], bool]) -> Outcome | None:
        options, began = self.config.train, time.monotonic()
        first = epoch = self.fits[0].epoch
        if not first:
            for fit, loss in zip(self.fits, self._validate()[1]):
                fit.first_loss = loss
        self.container.train()
        captured, train_on, at_once = self._stepper((self.pack.until - first) * self.batches.per_epoch)
        recorded = False  # was any call a replay?
        while epoch < self.pack.until and all(fit.status == Status.RUNNING for fit in self.fits):
            if epoch > first and time.monotonic() - began > SLICE_SECONDS:
                break
            entropy = [self.config.seed, self.pack.entries[0].trial, self.pack.entries[0].fold, epoch]
            build.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            self.optimizer.scale_rates(options.rate_factor(epoch))
            batches = self.batches.of_epoch(epoch)
            while run := list(itertools.islice(batches, at_once)):
                train_on(run)
                recorded |= captured.recorded
                if stop():
                    return None
            captured.flush()  # raises any error that a replay has put off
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

    def _stepper(self, steps: int) -> tuple[Any, Callable[..., None], int]:
        """For up to `steps` steps: the captured function, what to call with a list of batches, and how many to give."""
        options, mode = self.config.train, capture_mode(self.config)
        container, batches, objective, device = self.container, self.batches, self.objective, self.device
        optimizers = self.optimizer.optimizers

        def train_on_each(run: list[list[Any]]) -> None:
            for arguments in run:
                *inputs, target = batches.gather(*arguments)
                loss_of = partial(_summed_loss, objective, target, batches.shared)
                take_step(container, optimizers, inputs, loss_of, options, device)

        captured = capture(train_on_each, require=mode == "true")
        call: Any = captured if mode == "true" or steps >= _WORTH_RECORDING else captured.eager
        small = sum(parameter.numel() for parameter in container.parameters()) * options.batch_size <= _SMALL
        quick = batches.resident and (small or device.type != "cpu")
        at_once = _AT_ONCE if quick and steps >= _WORTH_RECORDING * _AT_ONCE else 1
        return captured, train_on_each if mode == "false" else call, at_once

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
        for fold, objective in self.objectives.items():
            own = [n for n, entry in enumerate(self.pack.entries) if entry.fold == fold]
            judged = Evaluation(objective, outputs[own], torch.cat([part[fold] for part in targets]))
            plain.update(zip(own, losses := judged.losses()))
            ranked.update(zip(own, losses if objective.metric is None else judged.scores()))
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


def _summed_loss(objective: Objective, target: Tensor, shared: bool, outputs: Tensor) -> Tensor:
    """The sum of the members' losses, which gives each member the gradient of its own."""
    if objective.own is not None:
        targets = [target] * len(outputs) if shared else target
        return torch.stack([objective.losses(output, one) for output, one in zip(outputs, targets)]).sum()
    outputs = outputs.unsqueeze(-1) if outputs.dim() == 2 else outputs
    if shared:
        return objective.losses(outputs, target).sum()
    return objective.losses(outputs.flatten(0, 1), target.flatten(0, 1)) * len(outputs)


class TrialBatches:
    """A pack's batches. Each member gets the rows that `train` would give it with its fold and its seed.

    If the members share a fold and a seed, a batch's tensors are B x ...; if not, they are M x B x ...

    `folds` are those in the pack, which all have the same sizes, and `sources` has each member's fold and seed.
    Rows that are tensors stay on the device, and a step is given only their numbers.
    """

    def __init__(
        self, folds: dict[int, Data], sources: Sequence[tuple[int, int]], config: Config, device: torch.device
    ) -> None:
        self.shared = len(set(sources)) == 1
        self._sources = sources[:1] if self.shared else sources
        self._train = {fold: data.train for fold, data in folds.items()}
        self._validation = {fold: data.validation for fold, data in folds.items() if data.validation is not None}
        self._size, self._loaders, self._device = config.train.batch_size, config.data.workers, device
        first = folds[sources[0][0]]
        self._rows, self._augment = len(first.train), first.augment
        self._orders = {seed: Order(self._rows, self._size, seed) for _, seed in sources}
        order = self._orders[sources[0][1]]
        self.per_epoch, self._starts = order.per_epoch, order.starts
        self._tensors = resident(_end_to_end(list(self._train.values())), device)
        self.resident = self._tensors is not None

    def of_epoch(self, epoch: int) -> Iterator[list[Any]]:
        """The arguments of each step, for `gather`."""
        steps = range(epoch * self.per_epoch, (epoch + 1) * self.per_epoch)
        for step, rows in zip(steps, self._read(steps) if self._tensors is None else self._numbers(epoch)):
            yield [self._moves(step), *rows]

    def _read(self, steps: range) -> Iterator[list[Any]]:
        for by_source in read_ahead(
            partial(_take, self._train, self._orders, set(self._sources)), steps, self._loaders
        ):
            yield self._for_members([by_source[source] for source in self._sources])

    def _numbers(self, epoch: int) -> Iterator[list[Any]]:
        shuffled = {seed: order.shuffled(epoch) for seed, order in self._orders.items()}
        starts = {fold: n * self._rows for n, fold in enumerate(self._train)}
        numbers = torch.stack([shuffled[seed] + starts[fold] for fold, seed in self._sources]).to(self._device)
        for part in numbers.tensor_split(self._starts, 1):
            yield [part[0] if self.shared else part.contiguous()]

    def _moves(self, step: int) -> Tensor | None:
        if self._augment is None:
            return None
        batches = [self._orders[seed][step] for _, seed in self._sources]
        return to_device(torch.cat([self._augment.draw(len(rows), seed) for rows, seed in batches]), self._device)

    def gather(self, moves: Tensor | None, *rows: Any) -> list[Any]:
        """A step's inputs, and then its target. `rows` are those themselves, or their numbers."""
        batch = list(rows)
        if self._tensors is not None:
            (numbers,) = rows
            batch = [tensor.index_select(0, numbers.flatten()).unflatten(0, numbers.shape) for tensor in self._tensors]
        if self._augment is not None and moves is not None:
            batch[0] = self._augment.apply(batch[0].flatten(0, -4), moves).view(batch[0].shape)
        return batch

    def validation(self) -> Iterator[tuple[list[Any], dict[int, Tensor]]]:
        """For each batch, the container's inputs and each fold's target."""
        for batches in zip(*(rows.batches(4 * self._size) for rows in self._validation.values())):
            by_fold = dict(zip(self._validation, batches))
            inputs = self._for_members([by_fold[fold][:-1] for fold, _ in self._sources])
            yield inputs, {fold: batch[-1] for fold, batch in by_fold.items()}

    def _for_members(self, batches: list[list[Any]]) -> list[Any]:
        if self.shared:
            return to_device(batches[0], self._device)
        stacked = [torch.stack(parts) if isinstance(parts[0], Tensor) else list(parts) for parts in zip(*batches)]
        return to_device(stacked, self._device)


def _take(
    train: dict[int, Rows], orders: dict[int, Order], sources: set[tuple[int, int]], step: int
) -> dict[tuple[int, int], list[Any]]:
    return {(fold, seed): train[fold].take(*orders[seed][step]) for fold, seed in sources}


def _end_to_end(folds: Sequence[Rows]) -> Rows:
    if len(folds) == 1:
        return folds[0]
    return Rows(TensorDataset(*map(torch.cat, zip(*(rows.tensors or () for rows in folds)))))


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
