"""A search under way in its folder: its rungs one after another, with checkpoints and reports."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from orchestrator.errors import ActorLost
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.runs.log import RunLog
from orchestrator.jobs.runs.signals import resume_command
from orchestrator.jobs.search import results
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.leaderboard import Leaderboard
from orchestrator.jobs.search.runners import Runner
from orchestrator.jobs.search.state import State, Status, Trial, ranked
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say
from orchestrator.tracking.events import Metrics

_CHECKPOINT_SECONDS = 5.0  # between checkpoints, at least
_CHECKPOINT_SHARE = 0.03  # of the time, at most, however large the state
_KEPT_CHECKPOINTS = 2
_MLFLOW_STATUS: dict[str, str] = {Status.FINISHED: "FINISHED", Status.STOPPED: "KILLED"}


class SearchProgress:
    def __init__(self, halving: Halving, path: Path, record: RunLog, device: torch.device) -> None:
        self._halving, self._path, self._record, self._device = halving, path, record, device
        self._checkpoints = Checkpoints(path, _KEPT_CHECKPOINTS)
        if (saved := self._checkpoints.latest(say)) is not None:
            halving.state = State.load(saved)
            say(f"Continuing from the checkpoint, with {len(halving.state.trials)} trials begun.")
        self._state = halving.state
        self.leaderboard = Leaderboard(halving, path)
        self._due = time.monotonic() + _CHECKPOINT_SECONDS
        self._peak_memory_mb = 0.0
        self._steps_before = self._state.steps
        for trial in self._state.trials:  # a kill may have come before MLflow had them
            self._log(trial)

    def train(self, runner: Runner, stop: Callable[[], bool]) -> None:
        """Raises KeyboardInterrupt, after a checkpoint, if `stop` gives true."""
        state = self._state
        state.pack_bytes = min(state.pack_bytes or runner.pack_bytes, runner.pack_bytes)
        state.fewest_packs = state.fewest_packs or max(1, len(runner.plan.workers))
        while state.running() or self._start_wave():
            try:
                self._train_to_rung(runner, stop)
            except ActorLost as error:
                self._save()
                raise ActorLost(f"{error} Continue with:\n  {resume_command(self._path, 'search')}") from None
            if stop():
                self._save()
                raise KeyboardInterrupt
            self._end_rung()
        self._save()

    def _start_wave(self) -> bool:
        known = len(self._state.trials)
        started = self._halving.start_wave()
        for trial in self._state.trials[known:]:
            self._log(trial)
        return started

    def _train_to_rung(self, runner: Runner, stop: Callable[[], bool]) -> None:
        def show_and_stop() -> bool:
            self.leaderboard.show()
            return stop()

        last = time.monotonic()
        for pack, outcome in runner.run(self._halving.packs(), show_and_stop):
            self._halving.take(pack, outcome)
            self._state.seconds += time.monotonic() - last
            last = time.monotonic()
            self._peak_memory_mb = max(self._peak_memory_mb, hardware.usage(self._device)["memory_mb"])
            self._save_if_due()

    def _end_rung(self) -> None:
        state, scorer = self._state, self._halving.scorer
        entered = state.running()
        self._halving.end_rung()
        for trial in entered:
            self._log(trial)
        values: dict[str, float] = {"search/trials_ended": len(state.trials) - len(state.running())}
        if math.isfinite(best := ranked(state.trials)[0].loss):
            values[f"search/best_{scorer.name}"] = scorer.score(best)
        self._record(Metrics(state.steps, values))
        self._save_if_due()

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        self._checkpoints.save(self._state.steps, self._state.dump())
        self.leaderboard.write()
        self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, (time.monotonic() - began) / _CHECKPOINT_SHARE)

    def _log(self, trial: Trial) -> None:
        """Give a trial that has ended its child run in MLflow."""
        if trial.status != Status.RUNNING:
            scorer, status = self._halving.scorer, _MLFLOW_STATUS.get(trial.status, "FAILED")
            curve = [Metrics(epoch, {f"validation/{scorer.name}": scorer.score(loss)}) for epoch, loss in trial.history]
            self._record.child(f"trial {trial.number}", trial.options, curve, status)

    def finish(self) -> dict[str, Any]:
        """Pick the winner, write it with the leaderboard, and return most of result.json."""
        self.leaderboard.close()
        state = self._state
        picked, loss = self._halving.select()
        result = results.conclude(self._halving, picked, loss, self._path, self._device)
        self.leaderboard.finish(picked)
        return result | {
            "steps": state.steps,
            "samples_per_second": state.rows / state.seconds,
            "step_seconds": state.seconds / state.steps if state.steps > self._steps_before else None,
            "predicted_step_seconds": None,
            "peak_memory_mb": self._peak_memory_mb,
            "recorded": state.recorded,
            "fallbacks": sorted(self._halving.fallbacks),
        }
