"""Where a sweep's progress goes: the terminal, its folder and MLflow.

sweep.json       the format, and the MLflow run of the latest list of configs
logs/N-NAME.log  what each run has printed
metrics.jsonl    all that MLflow is sent
results/KEY.pkl  each result, by the fingerprint of its function and its config, with the files that it loaded
"""

import json
import re
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from orchestrator.base.files import locked, whole_file, write_json
from orchestrator.cluster.plan import Plan
from orchestrator.errors import StorageError
from orchestrator.sweeps import summary
from orchestrator.sweeps.fingerprint import of_files
from orchestrator.sweeps.run import Outcome
from orchestrator.tracking import console, track
from orchestrator.tracking.events import OF_HARDWARE, Message, Metrics, note_in
from orchestrator.tracking.mlflow_sink import MlflowSink
from orchestrator.tracking.mlflow_store import safe_key
from orchestrator.transport.packing import pack_result, unpack

FORMAT = 1
_MOST_SHOWN, _MOST_GROUPS = 4, 200  # figures in the table; groups whose means the parent run gets


@dataclass
class Run:
    number: int
    config: Any
    name: str
    params: summary.Params
    key: str | None = None  # under which its result is stored, if it is
    outcome: Outcome | None = None
    finals: dict[str, float] = field(default_factory=dict)  # the last value of each figure that it returned or tracked


class Record:
    def __init__(self, folder: Path, name: str, tracking: track.Tracking, job: str | None, stack: ExitStack) -> None:
        """A sweep goes on in the MLflow run of an earlier one with the same `job`. All is closed with `stack`."""
        self._folder, self._job, self.runs = folder, job, list[Run]()
        self._began, self._ended = time.monotonic(), 0
        self.sink: MlflowSink | None = None
        stack.enter_context(locked(folder))
        earlier = self._read_index()
        if track.is_enabled(name, tracking):
            run_id = earlier.get("mlflow_run_id") if job and earlier.get("job") == job else None
            self.sink = stack.enter_context(track.tracked(name, tracking, folder, run_id))
        console.say(f"Logs: {folder / 'logs'}")
        self._bar = stack.enter_context(closing(console.Bar("run")))

    def _read_index(self) -> dict[str, Any]:
        index: dict[str, Any] = {}
        with suppress(OSError, ValueError):  # it is only a way to the MLflow run
            index = json.loads((self._folder / "sweep.json").read_text(encoding="utf-8"))
        if index.get("format", FORMAT) > FORMAT:
            raise StorageError(f"{self._folder} has format {index['format']}, a later one. Upgrade orchestrator.")
        return index

    def begin(self, plan: Plan) -> None:
        """Before any run starts under this plan."""
        console.say(str(plan))
        if self.sink is not None:
            self.sink.describe({}, {"placement": plan.placement, "workers": len(plan.workers), "plan": str(plan)})
            self.sink.wait_until_open()
        index = {"format": FORMAT, "job": self._job, "mlflow_run_id": self.sink and self.sink.run_id}
        write_json(self._folder / "sweep.json", index)

    def log_of(self, run: Run) -> Path:
        """The file is there afterwards."""
        path = self._folder / "logs" / f"{run.number}-{re.sub(r'[^A-Za-z0-9=.+-]+', '_', run.name)}.log"
        path.parent.mkdir(exist_ok=True)
        path.touch()
        return path

    def recall(self, run: Run, device: torch.device) -> None:
        """Give it its stored outcome, if it has one."""
        if run.key is not None and (path := self._folder / "results" / f"{run.key}.pkl").exists():
            try:
                result, finals, *more = unpack(path.read_bytes(), device)
            except Exception as error:
                console.say(f"{path} cannot be read ({error!r}), so {run.name} runs again.")
            else:
                if any(of_files(sources).items() - sources.items() for sources in more):
                    return
                run.outcome, run.finals = Outcome(result), finals
                self._child(run, run.params, [Metrics(0, run.finals)], "FINISHED")

    def take(self, run: Run, event: Metrics | Message | dict[str, Any]) -> None:
        """What a run has emitted."""
        if isinstance(event, Message):
            with self.log_of(run).open("a", encoding="utf-8") as log:
                log.write(event.text)
        elif isinstance(event, Metrics):
            run.finals |= {key: value for key, value in event.values.items() if not key.startswith(OF_HARDWARE)}
            self._child(run, run.params, [event], "RUNNING")
        elif event:
            self._child(run, {key: value for key, value in event.items() if key not in run.params}, [], "RUNNING")

    def end(self, run: Run, outcome: Outcome, score: Any) -> None:
        """`score` is what MLflow shows of the result."""
        run.outcome, curves = outcome, summary.figures(score)
        returned = {key: curve[-1] for key, curve in curves.items()}
        run.finals = returned | run.finals | returned
        if outcome.error is None and run.key is not None:
            self._store(run, outcome)
        if outcome.error is not None:
            self.take(run, Message(outcome.error))
            console.say(f"{run.name} failed: {outcome.error.strip().splitlines()[-1]}")
        used = {"run/seconds": outcome.seconds, "run/cores": outcome.cores}
        used |= {"run/peak_gpu_memory_mb": outcome.gpu_memory / 2**20} if outcome.gpu_memory else {}
        events = [*summary.as_events(curves), Metrics(0, used)]
        self._child(run, run.params, events, "FINISHED" if outcome.error is None else "FAILED")
        self._ended += 1

    def _store(self, run: Run, outcome: Outcome) -> None:
        try:
            packed = pack_result((outcome.result, run.finals, outcome.sources))
        except Exception as error:
            outcome.error = f"Its result cannot be stored: {error}. Return numbers, tensors or a model."
            return
        with whole_file(self._folder / "results" / f"{run.key}.pkl") as path:
            path.write_bytes(packed)

    def _child(self, run: Run, params: dict[str, Any], events: list[Metrics], status: str) -> None:
        for event in events:
            note_in(self._folder / "metrics.jsonl", run=run.name, step=event.step, time=event.time, values=event.values)
        if self.sink is not None:
            self.sink.child(run.name, params, events, status)

    def show(self, left: int) -> None:
        self._bar.show(self._ended, self._ended + left, "")

    def conclude(self) -> None:
        """Put the results side by side, with their mean and spread over seeds."""
        self._bar.close()
        finals = [run.finals if run.outcome is not None and run.outcome.error is None else None for run in self.runs]
        groups = summary.groups([run.params for run in self.runs], finals)
        keys = list(dict.fromkeys(key for group in groups for key in group.mean))
        table = summary.table(groups, keys[:_MOST_SHOWN])
        if keys:
            console.table(table[0], table[1:])
        if self.sink is None:
            return
        values = {"throughput/runs_per_minute": 60 * self._ended / (time.monotonic() - self._began)}
        for group in groups if len(groups) <= _MOST_GROUPS else ():
            part = f"/{group.label.replace('=', ' ')}" if group.label else ""
            values |= {f"{key}_mean{part}": value for key, value in group.mean.items()}
            values |= {f"{key}_std{part}": value for key, value in group.std.items()}
        self.sink.metrics(Metrics(0, values))
        if keys:
            self.sink.describe({}, {"mlflow.note.content": summary.markdown(table)})
            console.say(f"Results: {self.sink.show_children({key: [safe_key(key)] for key in keys[:_MOST_SHOWN]})}")
