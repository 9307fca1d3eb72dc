"""The training step. `take_step` is all of it, for `train` and for `search`; they differ in their rows and losses.

`StepRunner` takes steps in this process, and `Independent` has an Ensemble's workers take them with no exchange.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from orchestrator.capture.function import capture
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.modules import note_stepped
from orchestrator.data.augment import Augment
from orchestrator.data.rows import Rows
from orchestrator.errors import CaptureError, OrchestratorError, RecordingFailed
from orchestrator.jobs.config import Config, TrainConfig
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.training.batches import Batch, resident, to_device
from orchestrator.optim.clip import clip_grad_norm_
from orchestrator.transport.packing import pack, unpack


@dataclass(frozen=True)
class Step:
    """What a step does, apart from the model that it does it to. It can be sent to a worker."""

    rows: Rows
    objective: Objective
    draws: Tensor | None  # N x M: how often each member's bootstrap sample has each row
    options: TrainConfig
    separate: bool  # do the members share nothing?
    augment: Augment | None


def _no_mark() -> None:
    pass


def capture_mode(config: Config) -> str:
    """As train.capture. The baseline is the plain loop, whatever that says."""
    return "false" if config.placement.name == "baseline" else config.train.capture


def precision(options: TrainConfig, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if options.precision == "bf16" else nullcontext()


def take_step(
    model: nn.Module,
    optimizers: Sequence[optim.Optimizer],
    inputs: Sequence[Any],
    losses_of: Callable[[Any], Tensor],
    options: TrainConfig,
    device: torch.device,
    separate: bool = True,
    mark: Callable[[], Any] = _no_mark,
) -> Tensor:
    """Returns the losses. `separate` members are clipped each by itself. `mark` is called after each phase."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    with precision(options, device):
        output = model(*inputs)
    losses = losses_of(output)
    mark()
    if losses.requires_grad:  # not if every member that was called has stopped
        (losses.sum() if losses.dim() else losses).backward()
    mark()
    if options.clip is not None:
        clip_grad_norm_(model, options.clip, per_member=separate)
    for optimizer in optimizers:
        optimizer.step()
    mark()
    return losses.detach()


class StepRunner:
    """A Step on one model, optimiser and device. Calling it with a batch gives the loss, or each member's.

    Rows that fit on the device stay there, and the step picks its batch from them, so that only row numbers travel.
    """

    def __init__(self, step: Step, model: nn.Module, optimizer: optim.Optimizer, device: torch.device) -> None:
        self._step, self._model, self._optimizer, self._device = step, model, optimizer, device
        self._resident, self._objective = resident(step.rows, device), step.objective.to(device)
        self._draws = None if step.draws is None else step.draws.to(device)
        self._required = step.options.capture == "true"
        self._captured = None
        if step.options.capture != "false":
            self._captured = capture(self._train, require=self._required, compile=step.options.compile)
        self.recorded = False  # was the latest call, other than a sampled one, a replay?
        self.reason: str | None = None  # if not, why

    @property
    def needs_rows(self) -> bool:
        """Does each batch have to be read on the host?"""
        return self._resident is None

    def __call__(self, batch: Batch, rows: list[Any] | None = None) -> Tensor:
        """`rows` are the batch's `(*inputs, target)`, if a loader has read them already."""
        arguments, captured = self._arguments(batch, rows), self._captured
        if captured is None:
            return self._train(*arguments)
        try:
            losses = captured(*arguments)
        except CaptureError as error:
            if not self._required:
                raise RecordingFailed(str(error)) from error
            raise CaptureError(
                f"train.capture=true, but the step cannot be recorded: {captured.reason or error}. Change that, or "
                "set train.capture=auto."
            ) from error
        except OrchestratorError:
            raise
        except Exception as error:
            if self._required:
                raise
            raise RecordingFailed(f"{type(error).__name__}: {error}") from error
        self.recorded, self.reason = captured.recorded, captured.reason
        return losses

    def sampled(self, batch: Batch, rows: list[Any] | None, mark: Callable[[], Any]) -> Tensor:
        """The same step, never replayed. `mark` is called at the end of each phase."""
        train = self._train if self._captured is None else self._captured.eager
        return train(*self._arguments(batch, rows), mark=mark)

    def flush(self) -> None:
        """Raise any error that a replay on a GPU has put off, such as that of a bad label."""
        if self._captured is not None:
            self._captured.flush()

    def _arguments(self, batch: Batch, rows: list[Any] | None) -> list[Any]:
        """The row numbers, then the rows unless they are resident, then the draws of any augmentation."""
        indices, seed = batch
        arguments = [indices]
        if self._resident is None:
            arguments += self._step.rows.take(indices, seed) if rows is None else rows
        if self._step.augment is not None:
            arguments.append(self._step.augment.draw(len(indices), seed))
        return to_device(arguments, self._device)

    def _train(self, indices: Tensor, *given: Any, mark: Callable[[], Any] = _no_mark) -> Tensor:
        """The part that is recorded. All that differs between steps is in its arguments, and it reads no value."""
        step = self._step
        rows = list(given if step.augment is None else given[:-1])
        if self._resident is not None:
            rows = [tensor.index_select(0, indices) for tensor in self._resident]
        *inputs, target = rows
        if step.augment is not None:
            inputs[0] = step.augment.apply(inputs[0], given[-1])
        weights = None if self._draws is None else self._draws.index_select(0, indices).t()
        mark()
        losses_of = partial(self._objective.losses, target=target, weights=weights)
        optimizers = [self._optimizer]
        return take_step(self._model, optimizers, inputs, losses_of, step.options, self._device, step.separate, mark)


class Independent:
    """An Ensemble's workers, each with the data and its own members' losses: one exchange for many steps."""

    recorded = False  # did every worker replay most of its latest steps?
    reason: str | None = None  # if not, why

    def __init__(self, remote: RemoteMembers, step: Step) -> None:
        self._remote, self._hosts = remote, remote.placed[""].hosts
        self._order = torch.tensor([i for held in self._hosts.values() for i in held]).argsort()
        requests = {}
        for worker, held in self._hosts.items():
            own = replace(step, draws=None if step.draws is None else step.draws[:, list(held)])
            requests[worker] = request(_install, pack(own))
        remote.client.ask(requests, setup=True)

    def __call__(self, optimizer: Any, batches: Sequence[Batch]) -> Tensor:
        """Steps x M losses, on the CPU."""
        self._remote.before_computing("")
        optimizer.zero_grad()  # puts its state on the workers
        self._remote.send_options(optimizer.key)
        plain = [(indices.numpy(), seed) for indices, seed in batches]
        answers = self._remote.client.ask(dict.fromkeys(self._hosts, request(_steps, optimizer.key, plain)))
        note_stepped(optimizer)
        losses, recorded, reasons = zip(*answers.values())
        self.recorded, self.reason = all(recorded), next(filter(None, reasons), None)
        return torch.cat(losses, 1)[:, self._order]


def _install(server: WorkerServer, packed: bytes) -> None:
    server.scratch["step"] = unpack(packed, torch.device("cpu"))


def _steps(server: WorkerServer, key: int, batches: list[tuple[np.ndarray, int]]) -> tuple[Tensor, bool, str | None]:
    model, optimizer = server.hosted[""], server.optimizers[key]
    if server.scratch.get("runner for") != (model, optimizer):  # either is replaced when the coordinator sends it again
        server.scratch["runner for"] = model, optimizer
        server.scratch["runner"] = StepRunner(server.scratch["step"], model, optimizer, server.device)
    runner = server.scratch["runner"]
    losses, reasons = [], []
    for rows, seed in batches:
        losses.append(runner((torch.from_numpy(rows), seed)))
        reasons += [] if runner.recorded else [runner.reason]
    # The last of these steps is often an epoch's short batch, which says little about the others.
    mostly = 2 * len(reasons) <= len(batches)
    return torch.stack(losses), mostly, None if mostly else reasons[-1]
