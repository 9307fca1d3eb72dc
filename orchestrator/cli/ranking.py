"""The table that ends a sweep of training runs."""

import math
from collections import defaultdict
from typing import Any

from orchestrator.cli.sweeps import Run
from orchestrator.tracking import console

_Scored = tuple[Run, dict[str, float]]  # by a name such as "test rmse"


def show(finished: list[tuple[Run, dict[str, Any]]]) -> None:
    """Each run comes with its result.json. Runs whose scores measure different things are ranked apart."""
    groups: dict[tuple, list[_Scored]] = defaultdict(list)
    for run, result in finished:
        groups[*_criterion(result), run.config.data.name, run.config.data.target].append((run, _scores(result)))
    for (split, name, mode, *_), scored in groups.items():
        console.say(f"\nRanked by {split} {name}, {'highest' if mode == 'max' else 'lowest'} first:")
        _table(scored, f"{split} {name}", -1 if mode == "max" else 1)
    if any(split == "test" for split, *_ in groups):
        console.say("A winner picked on test rows has too good a score. data.validation_fraction=0.1 avoids that.")


def _criterion(result: dict[str, Any]) -> tuple[str, str, str]:
    """The rows, metric and direction to rank by."""
    selected = result["selected_by"]
    # The loss comes last, because two runs may have trained under different ones.
    candidates = [("accuracy", "max"), ("rmse", "min")]
    candidates.insert(2 if selected["name"] == "loss" else 0, (selected["name"], selected["mode"]))
    for split in ("validation", "test"):
        for name, mode in candidates:
            if name in result[split]:
                return split, name, mode
    return "train", "loss", "min"


def _scores(result: dict[str, Any]) -> dict[str, float]:
    """Those that are numbers."""
    found = {f"{split} {k}": v for split in ("validation", "test") for k, v in result[split].items()}
    found["train loss"] = result["train_loss"][-1]
    return {name: score for name, score in found.items() if score is not None and not math.isnan(score)}


def _table(scored: list[_Scored], criterion: str, sign: int) -> None:
    ranked = sorted(scored, key=lambda entry: sign * entry[1].get(criterion, sign * math.inf))
    best_run, best_scores = ranked[0]
    names = [criterion, *(name for name in best_scores if name.startswith("test ") and name != criterion)]
    rows = []
    for rank, (run, scores) in enumerate(ranked, 1):
        shown = [f"{scores[name]:.5g}" if name in scores else "-" for name in names]
        rows.append([str(rank), *run.swept.values(), *shown, str(run.config.resume or run.config.output_dir)])
    console.table(["rank", *best_run.swept, *names, "folder"], rows)
