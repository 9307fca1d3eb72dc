"""Where a run's events and results go: the console, the run folder and MLflow.

However a run ends, its folder is unlocked and MLflow has its true status.
"""

import gc
import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.base import collector
from orchestrator.base.files import write_json
from orchestrator.cluster.plan import Plan
from orchestrator.data.rows import DatasetInfo, parsed_tables
from orchestrator.errors import StorageError
from orchestrator.jobs.answers import class_names
from orchestrator.jobs.config import Config
from orchestrator.jobs.features import keep_backbone
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.signals import Signals
from orchestrator.tracking import console, hardware, plots
from orchestrator.tracking.console import say
from orchestrator.tracking.events import Event, Metrics, note_in
from orchestrator.tracking.mlflow_sink import MlflowSink
from orchestrator.tracking.mlflow_store import without_password

_FIGURES = ["samples_per_second", "step_seconds", "predicted_step_seconds", "startup_seconds", "peak_memory_mb"]
_FIGURES += ["cpu_utilisation", "gpu_utilisation", "peak_gpu_memory_mb"]
_MEASURED = [*_FIGURES, "placement", "device", "workers", "step_ms", "recorded"]
# The options of a group that still apply when it has a `_target_`.
_BESIDE_A_TARGET = {
    "data": ("task", "test_fraction", "validation_fraction", "split_seed", "repeats", "folds", "workers"),
    "optimizer": ("lr",),
    "metric": ("mode",),
}


class RunLog:
    """`stored` is the content of run.json."""

    def __init__(self, path: Path, config: Config, stored: dict[str, Any]) -> None:
        self._folder, self._config, self._stored = path, config, stored
        self._bar, self._scratch = console.Bar(), ExitStack()
        self._sink: MlflowSink | None = None
        self._known_run, self._sent_earlier = stored.get("mlflow_run_id"), stored.pop("mlflow_complete", False)
        self._store()
        if config.tracking.enabled:
            options = config.tracking
            name = options.name or run_name(config, "search" in stored)
            self._sink = MlflowSink(options.uri, options.experiment, name, self._known_run, console.say, path)

    def _store(self) -> None:
        if self._sink is not None:
            self._stored["mlflow_run_id"] = self._sink.run_id
        write_json(
            self._folder / "run.json", self._stored | {"format": folder.FORMAT, "config": stored_config(self._config)}
        )

    def begin(self, plan: Plan) -> None:
        console.say(str(plan))
        self._where: dict[str, Any] = {"placement": plan.placement, "device": plan.device, "workers": len(plan.workers)}
        write_json(self._folder / "plan.json", asdict(plan))
        if self._sink is None:
            return
        tags = self._where | {
            "plan": str(plan),
            "comparison": self._config.tracking.comparison or "",
            "folder": self._folder,
        }
        tags |= {f"environment.{name}": value for name, value in hardware.description().items()}
        self._sink.describe(parameters(self._config) | self._stored.get("search", {}).get("shown", {}), tags)
        with collector.paused():
            self._sink.wait_until_open()
            gc.freeze()  # with MLflow's objects, a collection would take a third of a second
        self._store()
        if not self._sent_earlier or self._sink.run_id != self._known_run:
            self._sent_earlier, self._known_run = True, self._sink.run_id
            for event in self._earlier_metrics():  # MLflow ignores those that it has
                self._sink.metrics(event)

    def _earlier_metrics(self) -> Iterator[Metrics]:
        with suppress(OSError), (self._folder / "metrics.jsonl").open(encoding="utf-8") as file:
            for line in file:
                with suppress(ValueError):  # a line that a kill cut short
                    entry = json.loads(line)
                    values = {name: value for name, value in entry["values"].items() if value is not None}
                    yield Metrics(entry["step"], values, entry["time"])

    def __call__(self, event: Event) -> None:
        self._bar(event)
        if isinstance(event, Metrics):
            values = {name: value if math.isfinite(value) else None for name, value in event.values.items()}
            note_in(self._folder / "metrics.jsonl", step=event.step, time=event.time, values=values)
            if self._sink is not None:
                self._sink.metrics(event)

    def child(self, name: str, params: dict[str, Any], metrics: list[Metrics], status: str) -> None:
        """A finished MLflow run under this one."""
        if self._sink is not None:
            self._sink.child(name, params, metrics, status)

    @collector.paused()
    def finish(self, result: dict[str, Any], facts: DatasetInfo) -> dict[str, Any]:
        """Write result.json and the plots, and return the former. model.safetensors must be there."""
        self._bar.close()
        result = self._where | result
        with suppress(OSError, ValueError, KeyError):  # a finished run, resumed, has measured nothing new
            earlier = json.loads((self._folder / "result.json").read_text(encoding="utf-8"))
            if result["step_seconds"] is None and earlier["steps"] == result["steps"]:
                result = result | {name: earlier[name] for name in _MEASURED if name in earlier}
        self(Metrics(0, _final_metrics(result)))  # MLflow draws bars for a metric that has only step 0
        curves, drawn = result.pop("curves"), result.pop("plots")
        ids = {f"mlflow_{name}": getattr(self._sink, name, None) or None for name in ("run_id", "experiment_id")}
        result = {"format": folder.FORMAT} | result | ids
        write_json(self._folder / "result.json", result)
        if curves:
            plots.learning_curves(self._folder / "learning_curves.png", curves, result.get("members", ()))
        if drawn is not None:
            self._plot_test_rows(drawn, facts)
        if self._sink is not None:
            for path in (*self._folder.glob("*.png"), *self._folder.glob("*.json"), *self._folder.glob("*.csv")):
                self._sink.attach(path)
            if self._config.tracking.model:
                self._attach_model(self._sink, facts)
        return result

    def _plot_test_rows(self, drawn: dict[str, Any], facts: DatasetInfo) -> None:
        classes = class_names(facts) if facts.task == "classification" else None
        (claimed, observed), (true, predicted) = drawn["calibration"], drawn["pairs"]
        plots.calibration(self._folder / "calibration.png", claimed, observed, classes is not None)
        plots.predicted_against_true(self._folder / "predicted_against_true.png", true, predicted, classes)

    def _attach_model(self, sink: MlflowSink, facts: DatasetInfo) -> None:
        try:
            from orchestrator.jobs.runs import logged_model

            scratch = Path(self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="orchestrator-model-")))
            sink.attach_model(logged_model.export(self._folder, self._config, facts, self._stored, scratch))
        except Exception as error:  # the run itself is whole
            console.say(f"Warning: the model is not logged to MLflow ({error}). orc.load opens the run folder.")

    def close(self, status: str) -> None:
        self._bar.close()
        if self._sink is None:
            return
        with self._scratch:
            self._stored["mlflow_complete"] = self._sink.close(status)
        if not self._stored["mlflow_complete"]:
            console.say(f"MLflow lacks part of this run. Once it works, send the rest with resume={self._folder}")
        with suppress(StorageError):  # if the disk is full, that is what ended the run
            self._store()


def _final_metrics(result: dict[str, Any]) -> dict[str, float]:
    values = {f"result/{name}": result[name] for name in (*_FIGURES, "recorded") if result.get(name) is not None}
    values |= {f"result/step_ms_{part}": spent for part, spent in result.get("step_ms", {}).items()}
    for split in ("validation", "test"):
        values |= {f"result/{split}_{name}": value for name, value in result.get(split, {}).items()}
    for baseline, scores in result.get("baselines", {}).items():
        values |= {f"baseline/{baseline}_{name}": value for name, value in scores.items()}
    for kind in ("member", "label"):
        for entry in result.get(f"{kind}s", ()):
            own = entry["test"] | entry.get("options", {}) | ({"rows": entry["rows"]} if "rows" in entry else {})
            own |= {f"validation_{name}": value for name, value in entry.get("validation", {}).items()}
            values |= {f"{kind}_{name}/{entry[kind]}": value for name, value in own.items()}
    return {name: float(value) for name, value in values.items()}


def _group_name(config: Config, group: str) -> str:
    return str(config.targets.get(group, {}).get("_target_") or getattr(config, group).name)


def run_name(config: Config, search: bool) -> str:
    """Such as "local: ensemble on prices.csv". The placement comes first, as a chart's legend cuts long names."""
    how = ["search" if search else config.placement.name]
    how += [config.placement.execution] if config.placement.execution not in (None, "auto") else []
    how += ["eager"] if config.train.capture == "false" and config.placement.name != "baseline" else []
    data = _group_name(config, "data")
    if data in ("table", "images") and config.data.path:
        data = Path(config.data.path).expanduser().resolve().name
    return f"{' '.join(map(str, how))}: {_group_name(config, 'model')} on {data}"


def parameters(config: Config) -> dict[str, Any]:
    """The options that decided the run. A group with a `_target_` is named after it, and shows its arguments."""
    found = {}
    for key, value in config.flat().items():
        group, _, name = key.partition(".")
        unused = group in config.targets and name not in (*config.targets[group], *_BESIDE_A_TARGET.get(group, ()))
        if not unused and not key.startswith(("predict.", "compare.", "tracking.uri")):
            found[key] = value
    if "optimizer" in config.targets and any(config.optimizer.weight_decay):
        found["optimizer.weight_decay"] = config.optimizer.weight_decay
    return found | {f"{group}.name": _group_name(config, group) for group in config.targets}


def stored_config(config: Config) -> dict[str, Any]:
    tree: dict[str, Any] = asdict(config) | {"resume": None, "output_dir": None}
    tree["tracking"]["uri"] = config.tracking.uri and without_password(config.tracking.uri)
    for name in ("path", "test_path"):
        tree["data"][name] = tree["data"][name] and str(Path(tree["data"][name]).expanduser().resolve())
    return tree


@contextmanager
def logged(path: Path, config: Config, stored: dict[str, Any], signals: Signals) -> Iterator[RunLog]:
    """Claim the folder, and log to it and to MLflow. `stored` is the content of run.json."""
    with folder.claimed(path, bool(config.resume)):
        say(f"Run folder: {path}")
        if "runtime_resources" in path.parts:
            say("Warning: Ray deletes a job's working directory, and this run folder with it. Set output_dir.")
        keep_backbone(config, path)
        parsed_tables.clear()
        log, status = RunLog(path, config, stored), "FAILED"
        try:
            yield log
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            signals.deferring = status == "KILLED"  # otherwise a signal ends a long wait for MLflow
            log.close(status)
            signals.deferring = True
