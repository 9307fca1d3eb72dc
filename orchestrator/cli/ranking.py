"""The table that ends a sweep of training runs."""

import math
from typing import Any

from orchestrator.cli.sweeps import Run
from orchestrator.tracking import console

_Finished = tuple[Run, dict[str, Any]]  # with what it wrote to result.json


def show(finished: list[_Finished]) -> None:
    """Runs whose scores measure different things are ranked apart."""
    groups: dict[tuple, list[_Finished]] = {}
    for run, result in finished:
        groups.setdefault((*_criterion(result), run.config.data.name, run.config.data.target), []).append((run, result))
    for (split, name, mode, *_), members in groups.items():
        sign = -1 if mode == "max" else 1
        scores = [sign * _number(_scores(result).get(f"{split} {name}")) for _, result in members]
        order = sorted(range(len(members)), key=lambda n: (math.isnan(scores[n]), scores[n]))
        console.say(f"\nRanked by {split} {name}, {'highest' if mode == 'max' else 'lowest'} first:")
        _table([members[n] for n in order], f"{split} {name}")
    if any(split == "test" for split, *_ in groups):
        console.say("A winner picked on test rows has too good a score. data.validation_fraction=0.1 avoids that.")


def _criterion(result: dict[str, Any]) -> tuple[str, str, str]:
    """The rows, metric and direction to rank by."""
    selected = result.get("selected_by") or {"name": "loss", "mode": "min"}
    # The loss comes last, because two runs may have trained under different ones.
    candidates = [("accuracy", "max"), ("rmse", "min")]
    candidates.insert(2 if selected["name"] == "loss" else 0, (selected["name"], selected["mode"]))
    for split in ("validation", "test"):
        scores = result.get(split) or {}
        for name, mode in candidates:
            if name in scores:
                return split, name, mode
    return "train", "loss", "min"


def _scores(result: dict[str, Any]) -> dict[str, Any]:
    held_out = {f"{split} {k}": v for split in ("validation", "test") for k, v in (result.get(split) or {}).items()}
    return held_out | {"train loss": result["train_loss"][-1]}


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _table(ranked: list[_Finished], criterion: str) -> None:
    tested = [name for name in _scores(ranked[0][1]) if name.startswith("test ") and name != criterion]
    names = [criterion, *tested]
    rows = []
    for rank, (run, result) in enumerate(ranked, 1):
        scores = [_number(_scores(result).get(name)) for name in names]
        shown = ["-" if math.isnan(score) else f"{score:.5g}" for score in scores]
        rows.append([str(rank), *run.swept.values(), *shown, str(run.config.resume or run.config.output_dir)])
    console.table(["rank", *ranked[0][0].swept, *names, "folder"], rows)
