"""Telling the user what each column of a table became, and which look like something else."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from orchestrator.data import features
from orchestrator.data.features import Feature
from orchestrator.data.parsing import Kind

_MOST_NAMED = 40  # columns of one kind
_CODE_NAME = re.compile(r"(?i:(?:^|[ _.-])(?:id|code|zip|zipcode|postcode|key))$|[a-z](?:Id|ID|Code)$")
_FEWEST_CODES = 12


def columns(learnt: list[Feature]) -> list[str]:
    """A line for each kind."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for feature in learnt:
        name = feature["name"]
        if "categories" in feature:
            kind = "embedded categories" if "embedded" in feature else "categories"
            found[kind][name] = [str(len(feature["categories"]))]
        elif "date" in feature:
            part = feature["date"].partition("_")[0].replace("time", "trend")
            found["dates"][name] += [part] * (part not in found["dates"][name])
        else:
            found["seconds, with 5:50 as 5 h 50 min" if "duration" in feature else "numbers"][name] = []
    lines = []
    for kind, own in found.items():
        named = [repr(name) + (f" ({', '.join(details)})" if details else "") for name, details in own.items()]
        more = f" and {len(named) - _MOST_NAMED} more, which run.json lists" * (len(named) > _MOST_NAMED)
        lines.append(f"  {kind}: {', '.join(named[:_MOST_NAMED])}{more}")
    return lines


def remarks(
    kinds: dict[str, Kind], values: dict[str, Any], learnt: list[Feature], target: np.ndarray, train: np.ndarray
) -> list[str]:
    """`target` has a number for each row. Only the rows `train` are looked at."""
    used, notes = {feature["name"] for feature in learnt}, []
    for name, kind in kinds.items():
        if name not in used:
            why = "it holds codes that" if kind is Kind.CODES else "it is empty, or its values"
            notes.append(f"Column {name!r} is left out: {why} hardly ever repeat.")
            continue
        if kind in (Kind.CODES, Kind.FEW):
            notes.append(f"Column {name!r} is read as categories: it holds {kind.value}.")
        elif kind is Kind.DATES and (order := values[name].order):
            notes.append(f"Column {name!r} is read as dates with the {order.replace('_', ' ')}.")
        elif kind is Kind.NUMBERS and (doubt := _no_quantity(name, values[name][train], target[train])):
            notes.append(f"Column {name!r} is read as numbers, but {doubt}.")
    return notes


def _no_quantity(name: str, values: np.ndarray, target: np.ndarray) -> str | None:
    known = ~np.isnan(values)
    values, target = values[known], target[known]
    if (values % 1).any():
        return None
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_named = _CODE_NAME.search(name) is not None
    if len(distinct) == len(values) >= _FEWEST_CODES and (is_named or np.ptp(distinct) < 2 * len(values)):
        return "looks like a row id. If it is one, list it in data.ignore"
    if len(distinct) > 2 and (is_named or _has_no_order(codes, counts, target)):
        return "looks like codes. If they are, list it in data.categorical"
    return None


def _has_no_order(codes: np.ndarray, counts: np.ndarray, target: np.ndarray) -> bool:
    """Does the target depend much on the value, while neighbouring values are no more alike than any others?"""
    if not _FEWEST_CODES <= len(counts) <= len(codes) / 5:
        return False
    means = np.bincount(codes, target) / counts
    by_chance = ((target - means[codes]).var() / counts).mean()
    # Von Neumann's ratio is 2 for values in a random order, and near 0 for a smooth curve.
    return bool(means.var() > 5 * by_chance and np.square(np.diff(means)).mean() > 1.2 * means.var())


def unlearnt(values: dict[str, Any], learnt: list[Feature], rows: np.ndarray) -> list[str]:
    """A note for each text column in which some of these rows have a value that the model does not know."""
    categories: dict[str, set[str]] = defaultdict(set)
    for feature in learnt:
        if "categories" in feature:
            categories[feature["name"]].update(feature["categories"])
    notes = []
    for name, keys in categories.items():
        found, column = values[name], values[name].column
        new = rows[features.places(found, sorted(keys))[found.codes[rows]] == features.UNKNOWN]
        if len(new):
            notes.append(
                f"Column {column.name!r}: {len(new):,} of {len(rows):,} rows have a value that was rare or absent in "
                f"training, such as {str(column.cells[new[0]])!r} in row {column.rows[new[0]]}. They count as missing: "
                f"the model knows the {len(keys):,} commonest values that repeat, up to data.max_categories."
            )
    return notes
