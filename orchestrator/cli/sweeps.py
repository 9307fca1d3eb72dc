"""Hydra's multirun: every combination of the values listed, each with a folder of its own."""

import glob
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob

from orchestrator.cli import compose, grammar
from orchestrator.errors import InputError
from orchestrator.jobs.config import Config

MAX_RUNS = 1000
_NEVER_SWEPT = ("output_dir", "output", "tracking.uri", "tracking.experiment", "data.delimiter", *grammar.FOLDERS)


@dataclass(frozen=True)
class Run:
    arguments: list[str]
    swept: dict[str, str]  # its values of the keys that vary
    config: Config


def runs(arguments: Sequence[str], own: Path | None) -> list[Run]:
    """Every run is composed, and so checked, before any starts."""
    pairs = grammar.pairs_of(arguments)
    axes = {key: _values(key, value, own) for key, value in pairs.items()}
    combinations = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise _too_many()
    found, started = [], datetime.now()
    for number, values in enumerate(combinations):
        own_arguments = [f"{key}={value}" for key, value in zip(axes, values)]
        swept = {key: value for key, value in zip(axes, values) if len(axes[key]) > 1}
        found.append(Run(own_arguments, swept, compose.load(own_arguments, own, number, started)))
    _require_own_outputs(found)
    _number_folders(found, pairs)
    return found


def _too_many() -> InputError:
    return InputError(f"This sweep has more than {MAX_RUNS} runs. List fewer values.")


def _values(key: str, value: str, own: Path | None) -> list[str]:
    if key in grammar.LITERAL and not re.fullmatch(r"(choice|glob)\(.*\)", value):
        # "Price, USD" is one name, and so is a file that exists.
        is_one = key in _NEVER_SWEPT or ", " in value or os.path.exists(os.path.expanduser(value))
        return [value] if is_one else grammar.items(value)
    parsed = grammar.parsed(key, value)
    if not parsed.is_sweep_override():
        return [value]
    sweep: Any = parsed.value()
    if parsed.is_interval_sweep():
        raise InputError(f"{key}={value} has no list of values for -m to run. List some, or use the `search` command.")
    if parsed.is_range_sweep() and not (sweep.step and (sweep.stop - sweep.start) / sweep.step <= MAX_RUNS + 1):
        raise _too_many()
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
