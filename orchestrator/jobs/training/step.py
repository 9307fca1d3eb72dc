"""One training step, the same in the coordinator and, for independent members, on a worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from orchestrator.data.augment import Augment
from orchestrator.data.rows import Rows
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.training.batches import Batch, resident, to_device
from orchestrator.optim.clip import clip_grad_norm_


@dataclass(frozen=True)
class Step:
    """What a step does, apart from the model that it does it to. It can be sent to a worker."""

    rows: Rows
    objective: Objective
    draws: Tensor | None  # N x M: how often each member's bootstrap sample has each row
    clip: float | None
    separate: bool  # do the members share nothing?
    bf16: bool
    capture: str = "false"  # as train.capture
    augment: Augment | None = None

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16) if self.bf16 else nullcontext()


def _no_mark() -> None:
    pass


class StepRunner:
    """A Step on one model, optimiser and device. Calling it with a batch gives the loss, or each member's.

    Rows that fit on the device stay there, and the step picks its batch from them, so that only row numbers travel.
    """

    def __init__(self, step: Step, model: nn.Module, optimizer: optim.Optimizer, device: torch.device) -> None:
        self._step, self._model, self._optimizer, self._device = step, model, optimizer, device
        self._resident = resident(step.rows, device)
        self._draws = None if step.draws is None else step.draws.to(device)
        self.recorded = False
        self.reason: str | None = None

    @property
    def needs_rows(self) -> bool:
        """Does each batch have to be read on the host?"""
        return self._resident is None

    def __call__(self, batch: Batch, rows: list[Any] | None = None) -> Tensor:
        """`rows` are the batch's `(*inputs, target)`, if a loader has read them already."""
        return self._train(*self._arguments(batch, rows))

    def sampled(self, batch: Batch, rows: list[Any] | None, mark: Callable[[], Any]) -> Tensor:
        """The same step, never replayed. `mark` is called at the end of each phase."""
        return self._train(*self._arguments(batch, rows), mark=mark)

    def _arguments(self, batch: Batch, rows: list[Any] | None) -> list[Any]:
        indices, seed = batch
        if self._resident is not None:
            rows = []
        elif rows is None:
            rows = self._step.rows.take(indices, seed)
        moves = None if self._step.augment is None else self._step.augment.draw(len(indices), seed)
        return to_device([indices, moves, *rows], self._device)

    def _train(self, indices: Tensor, moves: Tensor | None, *rows: Any, mark: Callable[[], Any] = _no_mark) -> Tensor:
        """The part that is recorded. All that differs between steps is in its arguments, and it reads no value."""
        step, model, optimizer = self._step, self._model, self._optimizer
        if self._resident is not None:
            rows = tuple(tensor.index_select(0, indices) for tensor in self._resident)
        *inputs, target = rows
        if step.augment is not None and moves is not None:
            inputs[0] = step.augment.apply(inputs[0], moves)
        weights = None if self._draws is None else self._draws.index_select(0, indices).t()
        mark()
        optimizer.zero_grad()
        with step.precision(self._device):
            output = model(*inputs)
        losses = step.objective.losses(output, target, weights)
        mark()
        if losses.requires_grad:  # not if every member that was called has stopped
            (losses.sum() if losses.dim() else losses).backward()
        mark()
        if step.clip is not None:
            clip_grad_norm_(model, step.clip, per_member=step.separate)
        optimizer.step()
        mark()
        return losses.detach()
