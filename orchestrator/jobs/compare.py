"""The `compare` command: one job under several placements and executions, ranked."""

import itertools
import json
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.files import write_json
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.signals import Signals
from orchestrator.tracking import console, mlflow_store, plots

_STOP_SECONDS = 120


def _train(config: Config) -> None:
    from orchestrator.jobs.training.command import train

    try:
        train(config)
    except OrchestratorError as error:
        sys.exit(f"Error: {error}")


def _succeeds(config: Config) -> bool:
    """Train in a new process, so that start-up and peak memory are the run's own."""
    process = multiprocessing.get_context("spawn").Process(target=_train, args=(config,))
    process.start()
    try:
        with Signals():
            process.join()  # its own waits have deadlines
    finally:
        process.terminate()
        process.join(_STOP_SECONDS)
    return process.exitcode == 0


def compare(config: Config) -> list[dict[str, Any]]:
    if config.resume or config.data.repeats > 1 or config.data.folds > 1:
        raise InputError("compare starts new runs on one split. Leave out resume, data.repeats and data.folds.")
    new = folder.new_path("compare-")
    path, group = Path(config.output_dir or new).expanduser().resolve(), new.name
    folder.require_unused(path)
    results: list[dict[str, Any]] = []
    failed = []

    def run(name: str, placement: str, execution: str, capture: str) -> bool:
        """Was it recorded?"""
        console.say(f"== {name}")
        fraction = None if placement == "per_gpu" else config.placement.fraction
        own = replace(
            config,
            placement=replace(config.placement, name=placement, execution=execution, fraction=fraction),
            train=replace(config.train, capture=capture, compile=config.train.compile and capture != "false"),
            tracking=replace(config.tracking, comparison=group),
            output_dir=str(path / name),
        )
        if not _succeeds(own):
            failed.append(name)
            return False
        results.append({"name": name} | json.loads((path / name / "result.json").read_text()))
        return results[-1]["recorded"]

    run("baseline", "baseline", "auto", config.train.capture)
    if failed:
        raise InputError("The baseline run failed, for the reason above, so there is nothing to compare with.")
    placements = dict.fromkeys(name for name in config.compare.placements if name != "baseline")
    for placement, execution in itertools.product(placements, dict.fromkeys(config.compare.executions)):
        name = placement + (f"-{execution}" if execution != "auto" else "")
        if run(name, placement, execution, config.train.capture) and config.compare.eager:
            run(f"{name}-eager", placement, execution, "false")
    _report(config, path, group, results)
    if failed:
        raise InputError(f"These runs failed, for the reasons above: {', '.join(failed)}.")
    return results


def _report(config: Config, path: Path, group: str, results: list[dict[str, Any]]) -> None:
    baseline = results[0]["samples_per_second"]
    results.sort(key=lambda result: -result["samples_per_second"])
    rows = [
        [
            result["name"],
            f"{result['samples_per_second']:,.0f}",
            f"{result['samples_per_second'] / baseline:.2f}x",
            "yes" if result["recorded"] else "no",
            f"{result['startup_seconds']:.1f} s",
            f"{result['peak_memory_mb']:,.0f} MB",
            "-" if result["gpu_utilisation"] is None else f"{result['gpu_utilisation']:.0f}%",
            "-" if result["train_loss"][-1] is None else f"{result['train_loss'][-1]:.5f}",
        ]
        for result in results
    ]
    console.table(["run", "rows/s", "speed-up", "recorded", "start-up", "peak memory", "GPU", "final loss"], rows)
    write_json(path / "comparison.json", {"format": folder.FORMAT, "runs": results})
    plots.comparison(path / "comparison.png", results)
    console.say(f"Where the time goes: {path / 'comparison.png'}")
    if not (tracked := [result["mlflow_run_id"] for result in results if result["mlflow_run_id"]]):
        return
    charts = [
        ["samples_per_second"],
        [f"step_ms_{part}" for part in plots.STEP_PARTS],
        ["peak_memory_mb"],
    ]
    if any(result["gpu_utilisation"] is not None for result in results):
        charts += [["gpu_utilisation"], ["peak_gpu_memory_mb"]]
    charts = [[f"result/{name}" for name in chart] for chart in charts]
    uri = mlflow_store.resolve(config.tracking.uri)
    try:
        console.say(f"Comparison: {mlflow_store.show_comparison(uri, tracked, group, charts, path / 'comparison.png')}")
    except Exception as error:  # the comparison itself is whole
        console.say(f"Warning: MLflow did not take the comparison ({mlflow_store.without_password(str(error))[:160]}).")
