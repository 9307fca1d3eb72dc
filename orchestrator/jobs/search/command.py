"""The `search` command: prepare a search, see it through its rungs with checkpoints, and record its winner."""

import math
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from orchestrator.jobs import folder
from orchestrator.jobs.checkpoints import Checkpoints
from orchestrator.jobs.record import Record
from orchestrator.jobs.search import preparation, results, runners, winner
from orchestrator.jobs.search.config import Request
from orchestrator.jobs.search.halving import Halving
from orchestrator.jobs.search.leaderboard import Leaderboard
from orchestrator.jobs.search.pack import Trainer
from orchestrator.jobs.search.space import describe
from orchestrator.jobs.search.state import State, Status, Trial, ranked
from orchestrator.jobs.signals import Interrupted, Signals
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say
from orchestrator.tracking.events import Metrics

CHECKPOINT_SECONDS = 5.0  # between checkpoints, at least
_CHECKPOINT_SHARE = 0.03  # of the time, at most, however large the state
_WAVE_SHARE = 8  # one part in this many of the memory holds a wave's state; a checkpoint copies it
_CPU_PACK_BYTES = 32 << 20  # about a processor's cache: a larger pack is slower for each member
_MLFLOW_STATUS = {Status.FINISHED: "FINISHED", Status.STOPPED: "KILLED"}


def search(request: Request) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    config = request.config
    path = Path(config.resume or config.output_dir or folder.new_path("search-")).expanduser().resolve()
    if config.resume:
        preparation.require_same_job(path, request)
    else:
        folder.require_unused(path)
    with Signals() as signals:
        try:
            return _search(request, path, signals)
        except KeyboardInterrupt:
            program = f"python {sys.argv[0]}" if sys.argv[0].endswith("search.py") else "orchestrator search"
            command = f"{program} {shlex.quote(f'resume={path}')}"
            remedy = f" Continue with:\n  {command}" if (path / "run.json").exists() else ""
            raise Interrupted(f"Interrupted.{remedy}", signals.number or 2) from None


def _search(request: Request, path: Path, signals: Signals) -> dict[str, Any]:
    began = time.monotonic()
    request, folds = preparation.prepared(request)
    config, facts = request.config, winner.joined([fold.facts for fold in folds])
    stored = {"identity": preparation.identity(folds), "facts": asdict(facts), "repeat": 0}
    if config.resume:
        earlier = folder.read_record(path)
        folder.require_same(path, earlier["identity"], stored["identity"])  # type: ignore[arg-type]
        stored = earlier
    stored["search"] = preparation.description(request, folds)
    ranges = " ".join(shlex.quote(f"{key}={values}") for key, values in request.space.items())
    say(f"{request.search.trials} trials of: {ranges}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    halving = Halving(request, folds, _new_state(device))
    if not config.resume:
        halving.start_wave()  # a model that cannot be built must not leave a folder behind
    with ExitStack() as stack:
        stack.enter_context(folder.claimed(path, bool(config.resume)))
        say(f"Run folder: {path}")
        record, status = Record(path, config, stored), "FAILED"
        try:
            runner = runners.InProcess(Trainer(config, folds), device)
            record.begin(runner.plan)
            run = _Run(halving, path, record, device)
            stack.callback(run.leaderboard.close)
            startup, signals.deferring = time.monotonic() - began, True
            run.train(runner, signals)
            signals.deferring = False
            where = {
                "placement": runner.plan.placement,
                "device": runner.plan.device,
                "workers": len(runner.plan.workers),
            }
            result = record.finish(where | run.finish() | {"startup_seconds": startup}, facts)
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            record.close(status)
    _summarise(result, path)
    return result


def _new_state(device: torch.device) -> State:
    pack_bytes = torch.cuda.mem_get_info(device)[1] // 8 if device.type == "cuda" else _CPU_PACK_BYTES
    return State(hardware.granted_memory() // _WAVE_SHARE, pack_bytes, 1)


class _Run:
    """A search under way in its folder."""

    def __init__(self, halving: Halving, path: Path, record: Record, device: torch.device) -> None:
        self._halving, self._path, self._record, self._device = halving, path, record, device
        self._checkpoints = Checkpoints(path, 2)
        if (saved := self._checkpoints.latest(say)) is not None:
            halving.state = State.load(saved)
            say(f"Continuing from the checkpoint, with {len(halving.state.trials)} trials begun.")
        self._state = halving.state
        self.leaderboard = Leaderboard(halving, path)
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self._peak_memory_mb = 0.0
        self._steps_before = self._state.steps
        for trial in self._state.trials:  # a kill may have come before MLflow had them
            self._log(trial)

    def train(self, runner: runners.Runner, stop: Callable[[], bool]) -> None:
        halving, state = self._halving, self._state
        while state.running() or self._start_wave():
            last = time.monotonic()
            for pack, outcome in runner.run(halving.packs(), stop):
                halving.take(pack, outcome)
                state.seconds += time.monotonic() - last
                self._report()
                last = time.monotonic()
            if stop():
                self._save()
                raise KeyboardInterrupt
            entered = state.running()
            halving.end_rung()
            for trial in entered:
                self._log(trial)
            if math.isfinite(best := ranked(state.trials)[0].loss):
                values = {f"search/best_{halving.scorer.name}": halving.scorer.score(best)}
                self._record(Metrics(state.steps, values | {"search/trials": len(state.trials) - len(state.running())}))
            self._report()
        self._save()

    def _start_wave(self) -> bool:
        known = len(self._state.trials)
        started = self._halving.start_wave()
        for trial in self._state.trials[known:]:
            self._log(trial)
        return started

    def _report(self) -> None:
        self._peak_memory_mb = max(self._peak_memory_mb, hardware.usage(self._device)["memory_mb"])
        self.leaderboard.show()
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        self._checkpoints.save(self._state.steps, self._state.dump())
        self.leaderboard.write()
        self._due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / _CHECKPOINT_SHARE)

    def _log(self, trial: Trial) -> None:
        """Give a trial that has ended its child run in MLflow."""
        if trial.status != Status.RUNNING and hasattr(self._record, "child"):
            scorer = self._halving.scorer
            curve = [Metrics(epoch, {f"validation/{scorer.name}": scorer.score(loss)}) for epoch, loss in trial.history]
            self._record.child(
                f"trial {trial.number}", trial.options, curve, _MLFLOW_STATUS.get(trial.status, "FAILED")
            )

    def finish(self) -> dict[str, Any]:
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
        }


def _summarise(result: dict[str, Any], path: Path) -> None:
    def scores(entry: dict[str, Any]) -> str:
        test = "".join(f", test {name} {value:.4f}" for name, value in entry["test"].items())
        return f"validation {result['score_name']} {entry['score']:.4f}{test}"

    best, count = result["best"], len(result["selected"])
    say(f"Best trial, {best['trial']} ({describe(best['options'])}): {scores(best)}.")
    what = f"an ensemble of {count} trials" if count > 1 else "that trial"
    say(f"The run's model is {what}: {scores(result)}.")
    ends = ", ".join(f"{count} {status}" for status, count in result["trials"].items())
    say(f"Done: {ends}. Results: {path / 'leaderboard.csv'}")
