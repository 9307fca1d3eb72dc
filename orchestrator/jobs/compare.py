"""The `compare` command: one job under several placements and executions, ranked."""

import itertools
import json
import multiprocessing
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from orchestrator.base.files import new_run_folder, write_json
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.fallbacks import first_line
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.signals import Signals
from orchestrator.tracking import console, mlflow_store, plots
from orchestrator.tracking.mlflow_sink import MlflowSink

_IDLE_SECONDS, _BUSY_SHARE = 0.3, 0.25  # before each run the machine is watched so long, and may be so busy
_STOP_SECONDS, _ERROR_CHARACTERS = 120, 500


def _train(config: Config, errors: Any) -> None:
    from orchestrator.jobs.training.command import train

    try:
        train(config)
    except Exception as error:
        errors.put(first_line(error, _ERROR_CHARACTERS))
        if not isinstance(error, OrchestratorError):
            raise
        sys.exit(f"Error: {error}")


def _failure(config: Config) -> str | None:
    """Train in a new process, so that start-up and peak memory are the run's own. Returns why it failed, if it did."""
    context = multiprocessing.get_context("spawn")
    errors = context.SimpleQueue()
    process = context.Process(target=_train, args=(config, errors))
    process.start()
    try:
        with Signals():
            process.join()  # its own waits have deadlines
    finally:
        process.terminate()
        process.join(_STOP_SECONDS)
    if process.exitcode == 0:
        return None
    return f"Its process ended with status {process.exitcode}." if errors.empty() else errors.get()


def _track_failure(config: Config, name: str, error: str) -> None:
    """Put a failed run on the comparison's page, even one that failed before it had reached MLflow."""
    stored, options = Path(str(config.output_dir), "run.json"), config.tracking
    run_id = json.loads(stored.read_text(encoding="utf-8")).get("mlflow_run_id") if stored.exists() else None
    sink = MlflowSink(options.uri, options.experiment, name, run_id, console.say, stored.parent)
    sink.describe({}, {"comparison": options.comparison, "mlflow.runName": f"FAILED {name}", "error": error})
    sink.close("FAILED")


def compare(config: Config) -> list[dict[str, Any]]:
    if config.resume or config.data.repeats > 1 or config.data.folds > 1:
        raise InputError("compare starts new runs on one split. Leave out resume, data.repeats and data.folds.")
    new = new_run_folder("compare-")
    path, group = Path(config.output_dir or new).expanduser().resolve(), new.name
    folder.require_unused(path)
    results: list[dict[str, Any]] = []
    failed: dict[str, str] = {}

    def run(name: str, placement: str, execution: str, capture: str) -> bool:
        """Was it recorded?"""
        console.say(f"== {name}")
        fraction = None if placement == "per_gpu" else config.placement.fraction
        own = replace(
            config,
            placement=replace(config.placement, name=placement, execution=execution, fraction=fraction),
            train=config.train.with_capture(capture),
            tracking=replace(config.tracking, comparison=group),
            output_dir=str(path / name),
        )
        others, began = psutil.cpu_percent(_IDLE_SECONDS) / 100 * (os.cpu_count() or 1), time.perf_counter()
        if (error := _failure(own)) is not None:
            failed[name] = error
            if config.tracking.enabled and results:
                _track_failure(own, name, error)
            return False
        whole = {"name": name, "total_seconds": time.perf_counter() - began, "busy_cores_before": others}
        results.append(whole | json.loads((path / name / "result.json").read_text()))
        return results[-1]["recorded"]

    run("baseline", "baseline", "auto", config.train.capture)
    if failed:
        raise InputError("The baseline run failed, for the reason above, so there is nothing to compare with.")
    placements = dict.fromkeys(name for name in config.compare.placements if name != "baseline")
    for placement, execution in itertools.product(placements, dict.fromkeys(config.compare.executions)):
        name = placement + (f"-{execution}" if execution != "auto" else "")
        if run(name, placement, execution, config.train.capture) and config.compare.eager:
            run(f"{name}-eager", placement, execution, "false")
    _report(config, path, group, results, failed)
    if failed:
        raise InputError(f"These runs failed, for the reasons above: {', '.join(failed)}.")
    return results


def _report(config: Config, path: Path, group: str, results: list[dict[str, Any]], failed: dict[str, str]) -> None:
    baseline = results[0]["samples_per_second"]
    results.sort(key=lambda result: -result["samples_per_second"])
    rows = [
        [
            result["name"],
            f"{result['samples_per_second']:,.0f}",
            f"{result['samples_per_second'] / baseline:.2f}x",
            "yes" if result["recorded"] else "no",
            *(f"{result[key]:.1f} s" for key in ("startup_seconds", "total_seconds")),
            f"{result['peak_memory_mb']:,.0f} MB",
            *("-" if result[key] is None else f"{result[key]:.0f}%" for key in ("cpu_utilisation", "gpu_utilisation")),
            "-" if result["train_loss"][-1] is None else f"{result['train_loss'][-1]:.5f}",
        ]
        for result in results
    ]
    header = [
        "run",
        "rows/s",
        "speed-up",
        "recorded",
        "start-up",
        "start to end",
        "peak memory",
        "CPU",
        "GPU",
        "final loss",
    ]
    console.table(header, rows + [[name, "failed", *["-"] * (len(header) - 2)] for name in failed])
    if (busy := max(result["busy_cores_before"] for result in results)) > _BUSY_SHARE * (os.cpu_count() or 1):
        console.say(
            f"Warning: the machine is busy. Between the runs, other processes used up to {busy:.1f} cores, so this "
            "ranking is doubtful. Compare again when it is idle."
        )
    write_json(path / "comparison.json", {"format": folder.FORMAT, "runs": results, "failed": failed})
    plots.comparison(path / "comparison.png", results, failed)
    console.say(f"Where the time goes: {path / 'comparison.png'}")
    if not (tracked := [result["mlflow_run_id"] for result in results if result["mlflow_run_id"]]):
        return
    speed, *others = ((title, [f"result/{key}"]) for key, title in plots.compared_figures(results).items())
    charts = dict([speed, (plots.STEP_TITLE, [f"result/step_ms_{part}" for part in plots.STEP_PARTS]), *others])
    uri = mlflow_store.resolve(config.tracking.uri)
    try:
        console.say(f"Comparison: {mlflow_store.show_comparison(uri, tracked, group, charts, path / 'comparison.png')}")
    except Exception as error:  # the comparison itself is whole
        console.say(f"Warning: MLflow did not take the comparison ({mlflow_store.cause(error)}).")
