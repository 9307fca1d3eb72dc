"""From parsed columns to a model's inputs. A feature is a plain dict, because runs store it as JSON.

{"name", "categories"}                     one input for each category
{"name", "categories", "embedded"}         one input: the category's place, from 1, for the model to embed
{"name", "center", "scale"}                one input: (value - center) / scale; with "duration", of seconds
{"name", "center", "scale", "squash"}      the same, with its tails drawn in
{"name", "date", "center", "scale"}        one of `dates.PARTS`; "order" is there for dates such as 01/02/2024

"spellings" has, by category, those that an export could not work out from it.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from orchestrator.data import dates, limits
from orchestrator.data.cells import TEXT, Categories, Column
from orchestrator.data.dates import Dates
from orchestrator.data.rows import width
from orchestrator.errors import InputError

MAX_CATEGORIES, MAX_EMBEDDED = 100, 100_000  # the commonest of a text column; the others count as missing
MISSING, UNKNOWN = -2, -1
_SQUASH = 3.0  # in interquartile ranges
_BLOCK = 1 << 16  # rows that are encoded at a time

Feature = dict[str, Any]
Values = np.ndarray | Dates | Categories


def learn(name: str, values: Values, rows: np.ndarray, robust: bool, embeds: bool = False) -> list[Feature]:
    """The column's features, from `rows` alone. There are none if those teach nothing. `embeds` is if the model can."""
    if isinstance(values, Categories):
        codes = values.codes[rows]
        counts = pd.Series(np.bincount(codes[codes >= 0], minlength=len(values.keys)), index=values.keys)
        common = counts[counts > 1].sort_index().sort_values(ascending=False, kind="stable")
        common = common.head(MAX_EMBEDDED if embeds else MAX_CATEGORIES)
        if not common.sum() > 0.1 * counts.sum():
            return []
        feature: Feature = {"name": name, "categories": sorted(common.index)}
        written = pd.Series(values.spellings, index=values.keys)[common.index]
        usual = written.str.fullmatch(r"[!-~]+(?: [!-~]+)*")
        if unusual := {key: own for key, own in written[~usual].items() if own not in usual_spellings(key)}:
            feature["spellings"] = unusual
        if len(common) > MAX_CATEGORIES:
            feature["embedded"] = True
        return [feature]
    known = (values.days if isinstance(values, Dates) else values)[rows]
    known = known[~np.isnan(known)]
    if not len(known):
        return []
    if not isinstance(values, Dates):
        return [_scaled({"name": name} | ({"squash": _SQUASH} if robust else {}), values, rows)]
    order = {"order": values.order} if values.order else {}
    return [_scaled({"name": name, "date": part} | order, values, rows) for part in dates.parts_of(known)]


def usual_spellings(key: str) -> set[str]:
    return {key, key.upper(), key.title(), key.capitalize()}


def _scaled(feature: Feature, values: Values, rows: np.ndarray) -> Feature:
    """The feature with the centre and scale of `rows`."""
    known = _raw(feature, values, rows)
    known = known[~np.isnan(known)]
    # A cycle is on a known scale, however little of it the rows show.
    if not len(known) or feature.get("date", "time") != "time":
        return feature | {"center": 0.0, "scale": 1.0}
    center, scale = float(known.mean()), float(known.std()) if np.ptp(known) else 1.0
    if "squash" in feature:
        low, center, high = np.quantile(known, [0.25, 0.5, 0.75]).tolist()
        scale = (high - low) or scale
    return feature | {"center": center, "scale": scale}


def _raw(feature: Feature, values: Any, rows: np.ndarray) -> np.ndarray:
    return dates.PARTS[feature["date"]](values.days[rows]) if "date" in feature else values[rows]


def places(found: Categories, keys: list[str]) -> np.ndarray:
    """For each of `found.keys` its place in `keys`, or UNKNOWN; then MISSING, for the code -1."""
    at = pd.Index(keys, dtype=TEXT).get_indexer(found.keys)
    if (at < 0).any() and (ours := _as_days(keys)) is not None and (theirs := _as_days(found.keys)) is not None:
        # The same date is spelt in many ways.
        place_of = {day: n for n, day in enumerate(ours.tolist())}
        at = np.where(at < 0, [place_of.get(day, UNKNOWN) for day in theirs.tolist()], at)
    if (at < 0).any():  # a program that takes the code 007 for a number passes on 7
        padded = {key.lstrip("0") or "0": n for n, key in enumerate(keys) if key.startswith("0") and key.isdecimal()}
        at = np.where(at < 0, [padded.get(key, UNKNOWN) for key in found.keys], at) if padded else at
    return np.append(at, MISSING)


def _as_days(keys: Any) -> np.ndarray | None:
    column = Column(pd.Series(keys, dtype=TEXT), Path())
    try:
        return dates.read(column, "auto").days if dates.looks_like(column) else None
    except InputError:  # days and months cannot be told apart, so only equal spellings match
        return None


def encode(features: list[Feature], values: dict[str, Any], rows: np.ndarray) -> Tensor:
    """B x inputs, from the `values` of each feature's column.

    A missing number becomes the centre, and a missing or unknown category all zeros.
    """
    x = torch.empty(len(rows), input_count(features, len(rows)), dtype=torch.float32)
    lookups = {n: places(values[f["name"]], f["categories"]) for n, f in enumerate(features) if "categories" in f}
    for start in range(0, len(rows), _BLOCK):
        part = rows[start : start + _BLOCK]
        block, at = np.zeros((x.shape[1], len(part)), np.float32), 0
        for n, feature in enumerate(features):
            column = values[feature["name"]]
            if n in lookups:
                codes = lookups[n][column.codes[part]]
                if "embedded" in feature:
                    block[at] = (codes + 1).clip(min=0)
                else:
                    block[at + codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
            else:
                scaled = np.nan_to_num((_raw(feature, column, part) - feature["center"]) / feature["scale"])
                squash = feature.get("squash")
                block[at] = squash * np.arcsinh(scaled / squash) if squash else scaled
            at += width(feature)
        x[start : start + _BLOCK] = torch.from_numpy(block).t()
    return x


def input_count(features: list[Feature], rows: int) -> int:
    """Raises if that many inputs for `rows` rows are too many."""
    inputs = sum(map(width, features))
    if rows * inputs > limits.MAX_VALUES:
        raise InputError(
            f"{rows} rows of {inputs} features pass the limit of {limits.MAX_VALUES:,} values. Use data.ignore."
        )
    return inputs
