"""Telling the user how training goes, at a cost per step that a replayed step does not notice."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from orchestrator.jobs.training.meter import Meter
from orchestrator.jobs.training.state import TrainingState
from orchestrator.tracking.events import Event, Message, Metrics, Progress

_PROGRESS_SECONDS, _REPORT_SECONDS = 0.25, 2.0
_PATIENCE = 20  # eager calls in a row, which is more than warming up takes
_LOADING_SHARE, _LOADING_SECONDS = 0.5, 1.0  # waiting for data is the limit above this share, once it adds up to this


class Replays:
    """Counts the steps that were replays, and tells the user whether the step is recorded."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._replayed = self._eager = self._eager_in_a_row = 0
        self._reason: str | None = None
        self._said_why_not = False

    @property
    def most(self) -> bool:
        return self._replayed > self._eager

    def count(self, steps: int, recorded: bool, reason: str | None) -> None:
        """`reason` is None if recording is turned off."""
        if recorded:
            if not self._replayed:
                self._emit(Message("The step is recorded, and is replayed from here on."))
            self._replayed, self._eager_in_a_row = self._replayed + steps, 0
            return
        self._eager, self._eager_in_a_row, self._reason = self._eager + steps, self._eager_in_a_row + 1, reason
        if self._eager_in_a_row == _PATIENCE:
            self.say_why_not()

    def say_why_not(self) -> None:
        if self._reason is not None and not self._said_why_not:
            self._said_why_not = True
            self._emit(Message(f"The step is {'no longer' if self._replayed else 'not'} recorded: {self._reason}."))


class Reporter:
    """Collects the steps' losses, and sends progress and hardware figures at intervals.

    `total` sums a step's losses over the members that count.
    """

    def __init__(
        self,
        state: TrainingState,
        steps: int,
        meter: Meter,
        emit: Callable[[Event], None],
        total: Callable[[Tensor], float],
    ) -> None:
        self._state, self._steps, self._meter, self._emit, self._total = state, steps, meter, emit, total
        self._losses: list[Tensor] = []
        self._rows: list[int] = []
        self._loss = math.nan
        self._shown = self._reported = time.monotonic()
        self._said_loading = False

    def add(self, losses: Tensor, rows: int) -> None:
        self._losses.append(losses)
        self._rows.append(rows)

    def add_up(self) -> None:
        """Move the losses into the state. They are read in bulk, since reading each would make a GPU wait."""
        if not self._losses:
            return
        losses = torch.stack(self._losses).cpu().double().view(len(self._losses), -1)
        weighted = losses * torch.tensor(self._rows).unsqueeze(1)
        start = torch.zeros_like(weighted[0]) if self._state.totals is None else self._state.totals
        # A running sum gives the same bits however the steps fall into these calls.
        self._state.totals = torch.cat([start.unsqueeze(0), weighted]).cumsum(0)[-1]
        self._loss, self._losses, self._rows = self._total(losses.mean(0)), [], []

    def show(self) -> None:
        """Update the progress bar, if that is due."""
        now = time.monotonic()
        if now - self._shown >= _PROGRESS_SECONDS:
            self.add_up()
            self._shown = now
            if self._state.step:
                self._emit(Progress(self._state.step, self._steps, self._loss, self._meter.samples_per_second))

    def report_if_due(self) -> bool:
        due = time.monotonic() - self._reported >= _REPORT_SECONDS
        if due:
            self.report()
        return due

    def report(self) -> None:
        self._reported = time.monotonic()
        loss = {} if math.isnan(self._loss) else {"train/step_loss": self._loss}
        self._emit(Metrics(self._state.step, self._meter.report() | loss))

    def say_if_loading_limits(self, workers: int) -> None:
        share = self._meter.loading_share
        if not self._said_loading and share > _LOADING_SHARE and self._meter.loading_seconds > _LOADING_SECONDS:
            self._said_loading = True
            self._emit(
                Message(
                    f"Loading the data is the limit: the steps wait for it {share:.0%} of the time. "
                    f"Try data.workers={max(4, 2 * workers)}, or give a TensorDataset if the rows fit in memory."
                )
            )
