"""Runs on several splits, for `data.repeats` and `data.folds`: their folders, and their summary."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.jobs.config import Config


def kind_of(config: Config) -> str:
    return "fold" if config.data.folds > 1 else "repeat"


def folders(config: Config, path: Path) -> list[Path]:
    """The run folder of each split."""
    return [path / f"{kind_of(config)}-{n}" for n in range(max(config.data.folds, config.data.repeats))]


def summary(kind: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    """Means and standard errors over the splits."""
    shared = ("format", "placement", "device", "workers", "mlflow_run_id", "recorded", "fallbacks", "selected_by")
    made: dict[str, Any] = {key: results[-1][key] for key in shared if key in results[-1]}
    made["steps"] = sum(result["steps"] for result in results)
    made["samples_per_second"] = statistics.fmean(result["samples_per_second"] for result in results)
    made["train_loss"] = [statistics.fmean(epoch) for epoch in zip(*(result["train_loss"] for result in results))]
    made |= _scores(results)
    made[f"{kind}s"] = [result["validation" if kind == "fold" else "test"] for result in results]
    made["baselines"] = {
        name: _scores([{"validation": {}, "test": result["baselines"][name]} for result in results])["test"]
        for name in results[0]["baselines"]
        if all(name in result["baselines"] for result in results)
    }
    if "members" in results[0]:
        made["members"] = [
            {"member": n, "options": own[0]["options"]} | _scores(list(own))
            for n, own in enumerate(zip(*(result["members"] for result in results)))
        ]
    return made


def _scores(results: list[dict[str, Any]]) -> dict[str, Any]:
    """A member that diverged on any split has none."""
    made = {}
    for split in ("validation", "test"):
        names = [name for name in results[0][split] if all(name in result[split] for result in results)]
        columns = {name: [result[split][name] for result in results] for name in names}
        made[split] = {name: float(np.mean(values)) for name, values in columns.items()}
        made[f"{split}_standard_error"] = {
            name: float(np.std(values, ddof=1) / len(values) ** 0.5) for name, values in columns.items()
        }
    return made


def describe(kind: str, made: dict[str, Any]) -> str:
    split = "validation" if kind == "fold" else "test"
    errors, prefix = made[f"{split}_standard_error"], "validation " if kind == "fold" else ""
    scores = ", ".join(f"{name} {value:.4f} +- {errors[name]:.4f}" for name, value in made[split].items())
    tested = "".join(f", test {name} {value:.4f}" for name, value in made["test"].items() if kind == "fold")
    return f"Over {len(made[f'{kind}s'])} {kind}s: {prefix}{scores}{tested}"
