"""Where a run's events and results go: the console, the run folder and MLflow."""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.cluster.plan import Plan
from orchestrator.data.rows import DatasetInfo
from orchestrator.files import write_json
from orchestrator.jobs.config import Config
from orchestrator.jobs.folder import FORMAT
from orchestrator.tracking import console, hardware, mlflow_sink, plots
from orchestrator.tracking.events import Event, Metrics

_MEASURED = ["placement", "device", "workers", "samples_per_second", "step_seconds", "predicted_step_seconds"]
_MEASURED += ["startup_seconds", "peak_memory_mb", "gpu_utilisation", "peak_gpu_memory_mb", "step_ms", "recorded"]


class Record:
    """`stored` is the content of run.json."""

    def __init__(self, folder: Path, config: Config, stored: dict[str, Any]) -> None:
        self._folder, self._config, self._stored = folder, config, stored
        self._bar, self._sink = console.Bar(), None
        self._store()
        if config.tracking.enabled:
            execution = config.placement.execution
            name = config.placement.name + (f" {execution}" if execution not in (None, "auto") else "")
            uri = mlflow_sink.resolve(config.tracking.uri)
            self._sink = mlflow_sink.MlflowSink(
                uri, config.tracking.experiment, name, stored.get("mlflow_run_id"), console.say
            )

    def _store(self) -> None:
        if self._sink is not None:
            self._stored["mlflow_run_id"] = self._sink.run_id
        write_json(self._folder / "run.json", self._stored | {"format": FORMAT, "config": stored_config(self._config)})

    def begin(self, plan: Plan) -> None:
        console.say(str(plan))
        write_json(self._folder / "plan.json", asdict(plan))
        if self._sink is not None:
            params = {
                key: value
                for key, value in self._config.flat().items()
                if not key.startswith(("predict.", "compare.", "tracking.uri"))
            }
            tags = {"placement": plan.placement, "device": plan.device, "workers": len(plan.workers), "plan": str(plan)}
            tags |= {"comparison": self._config.tracking.comparison or "", "folder": self._folder}
            self._sink.describe(
                params, tags | {f"environment.{name}": value for name, value in hardware.description().items()}
            )
            self._sink.wait_until_open()
            self._store()

    def __call__(self, event: Event) -> None:
        self._bar(event)
        if isinstance(event, Metrics):
            values = {name: value if math.isfinite(value) else None for name, value in event.values.items()}
            # A full disk is the checkpoint's to report.
            with suppress(OSError), (self._folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": event.step, "time": event.time, "values": values}) + "\n")
            if self._sink is not None:
                self._sink.metrics(event)

    def finish(self, result: dict[str, Any], facts: DatasetInfo) -> dict[str, Any]:
        self._bar.close()
        with suppress(OSError, ValueError, KeyError):  # a finished run, resumed, has measured nothing new
            earlier = json.loads((self._folder / "result.json").read_text(encoding="utf-8"))
            if result["step_seconds"] is None and earlier["steps"] == result["steps"]:
                result = result | {name: earlier[name] for name in _MEASURED if name in earlier}
        values = {
            f"result/{name}": result[name] for name in ("samples_per_second", "startup_seconds", "peak_memory_mb")
        }
        values |= {
            f"result/{name}": result[name] for name in ("step_seconds", "predicted_step_seconds") if result[name]
        }
        values |= {f"result/test_{name}": value for name, value in result["test"].items()}
        for kind in ("member", "label"):
            for entry in result.get(f"{kind}s", ()):
                own = entry["test"] | ({"rows": entry["rows"]} if "rows" in entry else {})
                values |= {f"{kind}_{name}/{entry[kind]}": value for name, value in own.items()}
        self(Metrics(0, values))  # MLflow draws bars for a metric that has only step 0
        curves, drawn = result.pop("curves"), result.pop("plots")
        ids = {f"mlflow_{name}": getattr(self._sink, name, None) or None for name in ("run_id", "experiment_id")}
        result = {"format": FORMAT} | result | ids
        write_json(self._folder / "result.json", result)
        if curves:
            plots.learning_curves(self._folder / "learning_curves.png", curves)
        if drawn is not None:
            classes = (
                (facts.classes or [str(n) for n in range(facts.outputs)]) if facts.task == "classification" else None
            )
            plots.calibration(self._folder / "calibration.png", *drawn["calibration"], classes is not None)  # type: ignore[call-arg]
            plots.predicted_against_true(self._folder / "predicted_against_true.png", *drawn["pairs"], classes)  # type: ignore[call-arg]
        for path in (*self._folder.glob("*.png"), *self._folder.glob("*.json")) if self._sink else ():
            self._sink.attach(path)  # type: ignore[union-attr]
        return result

    def close(self, status: str) -> None:
        self._bar.close()
        if self._sink is not None:
            known = self._stored.get("mlflow_run_id")
            self._sink.close(status)
            if self._sink.run_id != known:
                self._store()


def stored_config(config: Config) -> dict[str, Any]:
    tree: dict[str, Any] = asdict(config) | {"resume": None, "output_dir": None}
    tree["tracking"]["uri"] = config.tracking.uri and mlflow_sink.without_password(config.tracking.uri)
    for name in ("path", "test_path"):
        tree["data"][name] = tree["data"][name] and str(Path(tree["data"][name]).expanduser().resolve())
    return tree
