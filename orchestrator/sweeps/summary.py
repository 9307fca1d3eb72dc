"""Telling a sweep's runs apart by their configs, and putting their results side by side."""

import dataclasses
import numbers
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from orchestrator.tracking.events import Metrics

Params = dict[str, str]
_SEED = re.compile(r"(?i)(^|[._])(seed|random_state)$")
_MOST_NAME, _MOST_POINTS, _MOST_FIELDS = 120, 10_000, 500


def leaves(value: Any, name: str, path: str = "") -> dict[str, Any]:
    """By dotted key. A value that has no fields is called `name`."""
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if not isinstance(value, Mapping) or len(value) > _MOST_FIELDS:
        return {path or name: value}
    found: dict[str, Any] = {}
    for key, item in value.items():
        found |= leaves(item, name, f"{path}.{key}" if path else str(key))
    return found


def parameters(config: Any) -> Params:
    """A bare whole number is taken for a seed."""
    found = leaves(config, "seed" if isinstance(config, numbers.Integral) else "config")
    return {key: str(getattr(value, "__name__", value)) for key, value in found.items()}


def _differing(params: Sequence[Params]) -> list[str]:
    keys = dict.fromkeys(key for own in params for key in own)
    return [key for key in keys if len({own.get(key) for own in params}) > 1]


def _label(params: Params, keys: Sequence[str]) -> str:
    return " ".join(" ".join(f"{key}={params[key]}" for key in keys if key in params).split())[:_MOST_NAME]


def names(params: Sequence[Params], first: int) -> list[str]:
    """By what differs. Where that is not enough, or earlier runs have names already, a run's number is added."""
    keys = _differing(params)
    labels = [_label(own, keys) for own in params]
    uses = Counter(labels)
    return [
        one if one and uses[one] == 1 and not first else f"{one or 'run'} #{n}" for n, one in enumerate(labels, first)
    ]


def figures(result: Any) -> dict[str, list[float]]:
    """The numbers in a result, and its curves."""
    is_record = type(result) is tuple and len(result) <= _MOST_FIELDS
    found = {}
    for key, value in leaves(
        {f"result_{n}": one for n, one in enumerate(result)} if is_record else result, "result"
    ).items():
        if isinstance(value, Tensor | np.ndarray) and value.ndim <= 1 and sum(value.shape) <= _MOST_POINTS:
            value = value.tolist()
        curve = value if isinstance(value, list) else [value]
        if 0 < len(curve) <= _MOST_POINTS and all(isinstance(point, numbers.Real) for point in curve):
            found[key] = list(map(float, curve))
    return found


def as_events(curves: Mapping[str, list[float]]) -> list[Metrics]:
    return [Metrics(step, {key: value}) for key, curve in curves.items() for step, value in enumerate(curve)]


class Group(NamedTuple):
    """The runs that differ only in their seeds."""

    label: str
    runs: int
    failed: int
    mean: dict[str, float]
    std: dict[str, float]


def groups(params: Sequence[Params], finals: Sequence[Mapping[str, float] | None]) -> list[Group]:
    """By their first figure's mean, lowest first, but with failures last. `finals` has each run's last values."""
    counts = {key: len({own.get(key) for own in params}) for key in _differing(params)}
    keys = [key for key in counts if not _SEED.search(key)]
    if any(_SEED.search(key) and count < len(params) for key, count in counts.items()):
        keys = [key for key in keys if counts[key] < len(params)] or keys  # not a folder that each run has its own of
    alike = defaultdict(list)
    for own, final in zip(params, finals):
        alike[_label(own, keys)].append(final)
    found = []
    for label, all_runs in alike.items():
        runs = [run for run in all_runs if run is not None]
        columns = {key: [run[key] for run in runs if key in run] for key in {key: 0 for run in runs for key in run}}
        with np.errstate(all="ignore"):
            mean = {key: float(np.mean(values)) for key, values in columns.items()}
            std = {key: float(np.std(values, ddof=1)) for key, values in columns.items() if len(values) > 1}
        found.append(Group(label, len(runs), len(all_runs) - len(runs), mean, std))
    found.sort(key=lambda group: np.nan_to_num(next(iter(group.mean.values()), np.inf), nan=np.inf))
    return sorted(found, key=lambda group: group.failed > 0)


def table(found: Sequence[Group], keys: Sequence[str]) -> list[list[str]]:
    """With its header. It has the first and the last groups of a long list."""

    def cell(group: Group, key: str) -> str:
        spread = f" ± {group.std[key]:.2g}" if key in group.std else ""
        return f"{group.mean[key]:.5g}{spread}" if key in group.mean else "-"

    counts = [f"{group.runs}, {group.failed} failed" if group.failed else str(group.runs) for group in found]
    rows = [[group.label or "all", count, *(cell(group, key) for key in keys)] for group, count in zip(found, counts)]
    if len(rows) > 21:
        rows[10:-10] = [[f"... {len(rows) - 20} more", *[""] * (1 + len(keys))]]
    return [["config", "runs", *keys], *rows]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """As a block of code, in which nothing is markup. MLflow would run a table's cells together."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "".join(f"    {' '.join(cell.split()):{n}}" for cell, n in zip(row, widths)).rstrip() for row in rows
    )
