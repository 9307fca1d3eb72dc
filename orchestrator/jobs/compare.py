"""The `compare` command: one job under several placements and executions, ranked."""

import json
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.files import write_json
from orchestrator.jobs import folder
from orchestrator.jobs.config import Config
from orchestrator.jobs.signals import Signals
from orchestrator.tracking import console, mlflow_sink, plots

_STOP_SECONDS = 120


def _train(config: Config) -> None:
    from orchestrator.jobs.train import train

    try:
        train(config)
    except OrchestratorError as error:
        sys.exit(f"Error: {error}")


def compare(config: Config) -> list[dict[str, Any]]:
    if config.resume or config.data.repeats > 1:
        raise InputError("compare starts new runs on one split. Leave out resume and data.repeats.")
    new = folder.new_path("compare-")
    path, group = Path(config.output_dir or new).expanduser().resolve(), new.name
    folder.require_unused(path)
    candidates = {"baseline": ("baseline", "auto")}
    for placement in config.compare.placements:
        for execution in config.compare.executions if placement != "baseline" else ():
            candidates[placement + (f"-{execution}" if execution != "auto" else "")] = placement, execution
    results, failed = [], []
    for name, (placement, execution) in candidates.items():
        console.say(f"== {name}")
        fraction = None if placement == "per_gpu" else config.placement.fraction
        options = replace(config.placement, name=placement, execution=execution, fraction=fraction)
        own = replace(
            config, placement=options, output_dir=str(path / name), tracking=replace(config.tracking, comparison=group)
        )
        # A process each, so that start-up and peak memory are each run's own.
        process = multiprocessing.get_context("spawn").Process(target=_train, args=(own,))
        process.start()
        try:
            with Signals():
                process.join()  # its own waits have deadlines
        finally:
            process.terminate()
            process.join(_STOP_SECONDS)
        if process.exitcode == 0:
            results.append({"name": name} | json.loads((path / name / "result.json").read_text()))
        elif name == "baseline":
            raise InputError("The baseline run failed, for the reason above, so there is nothing to compare with.")
        else:
            failed.append(name)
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
            f"{result['startup_seconds']:.1f} s",
            f"{result['peak_memory_mb']:,.0f} MB",
            "-" if result["gpu_utilisation"] is None else f"{result['gpu_utilisation']:.0f}%",
            "-" if result["train_loss"][-1] is None else f"{result['train_loss'][-1]:.5f}",
        ]
        for result in results
    ]
    console.table(["run", "rows/s", "speed-up", "start-up", "peak memory", "GPU", "final loss"], rows)
    write_json(path / "comparison.json", {"format": folder.FORMAT, "runs": results})
    plots.comparison(path / "comparison.png", {result["name"]: result["samples_per_second"] for result in results})
    uri, tracked = mlflow_sink.resolve(config.tracking.uri), [result for result in results if result["mlflow_run_id"]]
    for result in tracked:
        sink = mlflow_sink.MlflowSink(uri, config.tracking.experiment, "", result["mlflow_run_id"], lambda _: None)
        sink.attach(path / "comparison.png")
        sink.close("FINISHED")
    if tracked:
        console.say(f"Comparison: {mlflow_sink.link(uri, tracked[0]['mlflow_experiment_id'], group=group)}")
