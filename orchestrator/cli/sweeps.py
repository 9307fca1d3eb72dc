"""`-m`: every combination of the values listed, each with a folder of its own, and the table that ranks them.

Hydra's parser expands each key's values, and the launcher's `Sweep` runs them. Hydra's own sweeper would add only the
product between the two. It has no limit, and it respells values, so that the column 007 would become 7.
"""

import glob
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob

from orchestrator.cli import compose, grammar
from orchestrator.errors import InputError
from orchestrator.jobs.config import Config
from orchestrator.tracking import console

MAX_RUNS = 1000
_HELD_OUT = ("validation", "test")
_TOO_MANY = f"This sweep has more than {MAX_RUNS} runs. List fewer values."


@dataclass(frozen=True)
class Run:
    arguments: list[str]
    swept: dict[str, str]  # its values of the keys that vary
    config: Config


def runs(arguments: Sequence[str], own: Path | None) -> list[Run]:
    """Every run is composed, and so checked, before any starts."""
    pairs = grammar.pairs_of(arguments)
    axes = {key: _values(key, value, own) for key, value in pairs.items()}
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(_TOO_MANY)
    found, started = [], datetime.now()
    for number, values in enumerate(itertools.product(*axes.values())):
        own_arguments = [f"{key}={value}" for key, value in zip(axes, values)]
        swept = {key: value for key, value in zip(axes, values) if len(axes[key]) > 1}
        found.append(Run(own_arguments, swept, compose.load(own_arguments, own, number, started)))
    _require_own_outputs(found)
    _number_folders(found, pairs)
    return found


def _values(key: str, value: str, own: Path | None) -> list[str]:
    if key in grammar.LITERAL and not re.fullmatch(r"(choice|glob)\(.*\)", value):
        # "Price, USD" is one name, and so is a file that exists.
        is_one = (
            key in (*grammar.OUTPUTS, "data.delimiter") or ", " in value or os.path.exists(os.path.expanduser(value))
        )
        return [value] if is_one else grammar.items(value)
    parsed = grammar.parsed(key, value)
    if not parsed.is_sweep_override():
        return [value]
    sweep: Any = parsed.value()
    if parsed.is_interval_sweep():
        raise InputError(f"{key}={value} has no list of values for -m to run. List some, or use the `search` command.")
    if parsed.is_range_sweep() and not (sweep.step and (sweep.stop - sweep.start) / sweep.step <= MAX_RUNS + 1):
        raise InputError(_TOO_MANY)
    if isinstance(sweep, Glob):
        found = _matches(key, sweep, own)
    elif key in grammar.NAME_LISTS and value.startswith("["):
        found = grammar.items(value)
    else:
        found = list(itertools.islice(parsed.sweep_string_iterator(), MAX_RUNS + 1))
    if not found:
        raise InputError(f"{key}={value} has no values, so there is nothing to run.")
    return found


def _matches(key: str, pattern: Glob, own: Path | None) -> list[str]:
    if key in compose.GROUPS:
        return pattern.filter(compose.options_in(key, compose.CONF, own))
    if key not in grammar.INTERPOLATED:
        raise InputError(f"glob() matches files, or the choices of {', '.join(compose.GROUPS)}. List {key}'s values.")
    return pattern.filter(sorted({path for one in pattern.include for path in glob.glob(one)}))


def _require_own_outputs(found: list[Run]) -> None:
    inputs: dict[str, tuple] = {}
    for config in (run.config for run in found if run.config.output):
        own = config.data.path, config.data.sheet, config.run, config.predict.pretrained
        if inputs.setdefault(str(config.output), own) != own:
            raise InputError(
                f"Every run would write {config.output}. Give each its own, as in 'output=p-${{hydra.job.num}}.csv'."
            )


def _number_folders(found: list[Run], pairs: dict[str, str]) -> None:
    """A folder that is interpolated, and so differs from run to run, is taken as it is. Others get a number."""
    is_given = "output_dir" in pairs and "${" not in pairs["output_dir"] and "hydra.sweep.subdir" not in pairs
    if is_given or len({run.config.output_dir for run in found}) < len(found):
        for number, run in enumerate(found):
            if run.config.output_dir:
                run.config.output_dir = str(Path(run.config.output_dir, str(number)))


def rank(finished: list[tuple[Run, dict[str, Any]]]) -> None:
    """Each run comes with its result.json. Runs whose scores measure different things are ranked apart."""
    groups = defaultdict(list)
    for run, result in finished:
        scores = {f"{split} {name}": score for split in _HELD_OUT for name, score in result[split].items()}
        scores["train loss"] = result["train_loss"][-1]
        criterion = _criterion(scores, result["selected_by"])
        numbers = {name: score for name, score in scores.items() if score is not None and not math.isnan(score)}
        groups[*criterion, run.config.data.name, run.config.data.target].append((run, numbers))
    for (name, mode, *_), scored in groups.items():
        console.say(f"\nRanked by {name}, {'highest' if mode == 'max' else 'lowest'} first:")
        _table(scored, name, -1 if mode == "max" else 1)
    if any(name.startswith("test ") for name, *_ in groups):
        console.say("A winner picked on test rows has too good a score. data.validation_fraction=0.1 avoids that.")


def _criterion(scores: dict[str, Any], selected: dict[str, str]) -> tuple[str, str]:
    """The score and the direction to rank by."""
    # The loss comes last, because two runs may have trained under different ones.
    candidates = [("accuracy", "max"), ("rmse", "min")]
    candidates.insert(2 if selected["name"] == "loss" else 0, (selected["name"], selected["mode"]))
    for split, (name, mode) in itertools.product(_HELD_OUT, candidates):
        if f"{split} {name}" in scores:
            return f"{split} {name}", mode
    return "train loss", "min"


def _table(scored: list[tuple[Run, dict[str, float]]], criterion: str, sign: int) -> None:
    ranked = sorted(scored, key=lambda entry: sign * entry[1].get(criterion, sign * math.inf))
    best_run, best_scores = ranked[0]
    names = [criterion, *(name for name in best_scores if name.startswith("test ") and name != criterion)]
    rows = []
    for place, (run, scores) in enumerate(ranked, 1):
        shown = [f"{scores[name]:.5g}" if name in scores else "-" for name in names]
        rows.append([str(place), *run.swept.values(), *shown, str(run.config.resume or run.config.output_dir)])
    console.table(["rank", *best_run.swept, *names, "folder"], rows)
