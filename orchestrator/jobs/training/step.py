"""Taking training steps, for `train` and for `search` alike. They differ only in the `Step` that they describe.

`Steps.take` is the one inner loop. It takes as many steps in one scan as it can, and its caller evaluates, reports,
saves or stops between two calls. `InProcess` takes them here, and `Independent` on an Ensemble's workers.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn, optim

from orchestrator.base import trees
from orchestrator.capture.function import Captured
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.modules import note_stepped
from orchestrator.data.augment import Augment
from orchestrator.errors import CaptureError, OrchestratorError, RecordingFailed
from orchestrator.jobs.config import Config, TrainConfig
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.training.batches import Batches, Order
from orchestrator.optim.clip import clip_grad_norm_
from orchestrator.transport.packing import pack, unpack

if TYPE_CHECKING:  # one process never needs it
    from orchestrator.cluster.members import RemoteMembers

_AHEAD_SECONDS = 0.25  # of steps that are under way at one time, so that a stop is not kept waiting

Mark = Callable[[], Any]  # called at the end of each phase of a step


@dataclass(frozen=True)
class Step:
    """What a step does, apart from the model that it does it to. It can be sent to a worker."""

    order: Order
    augment: Augment | None
    objective: Objective
    options: TrainConfig
    separate: bool = True  # do the members share nothing? Then each is clipped by itself.
    draws: Tensor | None = None  # N x M: how often each member's bootstrap sample has each row
    losses: Callable[..., Tensor] = Objective.losses


def _no_mark() -> None:
    pass


def capture_mode(config: Config) -> str:
    """As train.capture. The baseline is the plain loop, whatever that says."""
    return "false" if config.placement.name == "baseline" else config.train.capture


def precision(options: TrainConfig, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if options.precision == "bf16" else nullcontext()


class Steps(ABC):
    recorded = False  # was the latest step, other than a marked one, a replay?
    reason: str | None = None  # if not, why
    waited = 0.0  # seconds so far, for rows to be read

    def __init__(self, order: Order, device: torch.device) -> None:
        self._order, self._device = order, device
        self._pace = self._allowed = 1  # the steps between two waits for the device, and those that are left of them
        self._since = time.perf_counter()
        self.caught_up = True  # has the device finished all steps?

    def take(self, first: int, last: int, mark: Mark | None = None) -> Tensor:
        """The losses of one or more steps from `first` on, with batches of one size, and at most up to `last`.

        With `mark` it may take a single step that is not replayed. Where a call ends has no effect on the numbers.
        """
        losses = self.scan(first, min(last - first, self._allowed, self._order.alike_from(first)[0]), mark)
        self._allowed -= len(losses)
        self.caught_up = not self._allowed
        if self.caught_up:
            self.wait()
            spent, self._since = time.perf_counter() - self._since, time.perf_counter()
            self._pace = self._allowed = max(1, min(4 * self._pace, int(_AHEAD_SECONDS * self._pace / spent)))
        return losses

    @abstractmethod
    def scan(self, first: int, count: int, mark: Mark | None = None) -> Tensor:
        """The losses of up to `count` steps that are alike."""

    def wait(self) -> None:
        """For the device. Raises any error that a replay has put off, such as that of a bad label."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def close(self) -> None:  # noqa: B027
        """End any loader processes."""


class InProcess(Steps):
    def __init__(
        self, step: Step, model: nn.Module, optimizers: Sequence[optim.Optimizer], device: torch.device, loaders: int
    ) -> None:
        super().__init__(step.order, device)
        self._step, self._model, self._optimizers, options = step, model, optimizers, step.options
        self._batches = Batches(step.order, step.augment, device, loaders, options.epochs * step.order.per_epoch)
        self._objective = step.objective.to(device)
        self._draws = None if step.draws is None else step.draws.to(device)
        self._captured = Captured(self._train, options.capture == "true", options.compile, batches=False)
        self.may_record = True  # if not, it takes the replay's kernels one step at a time

    def scan(self, first: int, count: int, mark: Mark | None = None) -> Tensor:
        mode, captured = self._step.options.capture, self._captured
        replayed = mode != "false" and self.may_record and mark is None
        arguments = self._batches.arguments(first, count if replayed else 1)
        self.waited = self._batches.waited
        of_one = trees.map_tensors(lambda tensor: tensor[0], arguments)
        if not replayed:
            return (self._train if mode == "false" else captured.eager)(*of_one, mark=mark or _no_mark)[None]
        try:
            # At its end a scan waits for a GPU's check of the labels, which a batch from a loader should not.
            losses = captured.scan(*arguments) if len(arguments[0]) > 1 else captured(*of_one)[None]
        except CaptureError as error:
            if mode == "auto":
                raise RecordingFailed(str(error)) from error
            raise CaptureError(
                f"train.capture=true, but the step cannot be recorded: {captured.reason or error}. Change that, or "
                "set train.capture=auto."
            ) from error
        except Exception as error:
            if mode == "auto" and not isinstance(error, OrchestratorError):
                raise RecordingFailed(f"{type(error).__name__}: {error}") from error
            raise
        self.recorded, self.reason = captured.recorded, captured.reason
        return losses

    def wait(self) -> None:
        super().wait()
        self._captured.flush()

    def close(self) -> None:
        self._batches.close()

    def _train(self, numbers: Tensor, *given: Any, mark: Mark = _no_mark) -> Tensor:
        """The part that is recorded. All that differs between steps is in its arguments, and it reads no value."""
        step, options = self._step, self._step.options
        *inputs, target = self._batches.gather(numbers, *given)
        weights = None if self._draws is None else self._draws.index_select(0, numbers).t()
        mark()
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        with precision(options, self._device):
            output = self._model(*inputs)
        losses = step.losses(self._objective, output, target, weights)
        mark()
        if losses.requires_grad:  # not if every member that was called has stopped
            (losses.sum() if losses.dim() else losses).backward()
        mark()
        if options.clip is not None:
            clip_grad_norm_(self._model, options.clip, per_member=step.separate)
        for optimizer in self._optimizers:
            optimizer.step()
        mark()
        return losses.detach()


class Independent(Steps):
    """An Ensemble's workers, each with the data and its own members' losses: one exchange for many steps."""

    def __init__(self, step: Step, remote: "RemoteMembers", optimizer: Any, device: torch.device) -> None:
        super().__init__(step.order, device)
        self._remote, self._placed, self._optimizer = remote, remote.placed[""], optimizer
        requests = {}
        for worker, held in self._placed.hosts.items():
            own = replace(step, draws=None if step.draws is None else step.draws[:, list(held)])
            requests[worker] = request(_install, pack(own))
        remote.client.ask(requests, setup=True)

    def scan(self, first: int, count: int, mark: Mark | None = None) -> Tensor:
        remote, optimizer = self._remote, self._optimizer
        remote.before_computing(self._placed)
        optimizer.zero_grad()  # puts its state on the workers
        remote.send_options(optimizer.key)
        answers = remote.client.ask(dict.fromkeys(self._placed.hosts, request(_steps, optimizer.key, first, count)))
        note_stepped(optimizer)
        losses, recorded, reasons = zip(*answers.values())
        self.recorded, self.reason = all(recorded), next(filter(None, reasons), None)
        return torch.cat(losses, 1)[:, self._placed.positions]


def _install(server: WorkerServer, packed: bytes) -> None:
    server.scratch["step"] = unpack(packed, torch.device("cpu"))


def _steps(server: WorkerServer, key: int, first: int, count: int) -> tuple[Tensor, bool, str | None]:
    model, optimizer = server.hosted[""], server.optimizers[key]
    if server.scratch.get("steps for") != (model, optimizer):  # either is replaced when the coordinator sends it again
        server.scratch["steps for"] = model, optimizer
        server.scratch["steps"] = InProcess(server.scratch["step"], model, [optimizer], server.device, loaders=0)
    steps, losses = server.scratch["steps"], []
    while count:
        losses.append(steps.scan(first, count))
        first, count = first + len(losses[-1]), count - len(losses[-1])
    return torch.cat(losses), steps.recorded, steps.reason
