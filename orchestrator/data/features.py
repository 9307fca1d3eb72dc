"""From parsed columns to a model's inputs. A feature is a plain dict, because runs store it as JSON.

{"name", "categories"}                     one input for each category
{"name", "categories", "embedded"}         one input: the category's place, from 1, for the model to embed
{"name", "center", "scale"}                one input: (value - center) / scale; with "duration", of seconds
{"name", "center", "scale", "squash"}      the same, with its tails drawn in
{"name", "date", "center", "scale"}        one of `dates.PARTS`; "order" is there for dates such as 01/02/2024

"spellings" has, by category, those that an export could not work out from it.
"""

from dataclasses import dataclass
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
        return [feature | ({"embedded": True} if len(common) > MAX_CATEGORIES else {})]
    known = (values.days if isinstance(values, Dates) else values)[rows]
    known = known[~np.isnan(known)]
    if not len(known):
        return []
    if not isinstance(values, Dates):
        return [rescaled({"name": name} | ({"squash": _SQUASH} if robust else {}), values, rows)]
    order = {"order": values.order} if values.order else {}
    return [rescaled({"name": name, "date": part} | order, values, rows) for part in dates.parts_of(known)]


def usual_spellings(key: str) -> set[str]:
    return {key, key.upper(), key.title(), key.capitalize()}


def rescaled(feature: Feature, values: Values, rows: np.ndarray) -> Feature:
    """The feature with the centre and scale of `rows`."""
    if "categories" in feature:
        return feature
    if feature.get("date", "time") != "time":  # a cycle is on a known scale, however little of it the rows show
        return feature | {"center": 0.0, "scale": 1.0}
    known = _raw(feature, values, rows)
    known = known[~np.isnan(known)]
    if not len(known):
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


@dataclass(frozen=True)
class Encoder:
    features: list[Feature]
    values: dict[str, Any]  # by the features' names

    def __call__(self, rows: np.ndarray) -> Tensor:
        """B x inputs. A missing number becomes the centre, and a missing or unknown category all zeros."""
        total = sum(map(width, self.features))
        require_values(len(rows), total)
        lookups = {n: places(self.values[f["name"]], f["categories"]) for n, f in self._numbered("categories")}
        x = torch.empty(len(rows), total, dtype=torch.float32)
        for start in range(0, len(rows), _BLOCK):
            x[start : start + _BLOCK] = torch.from_numpy(self._block(rows[start : start + _BLOCK], total, lookups)).t()
        return x

    def _numbered(self, key: str) -> list[tuple[int, Feature]]:
        return [(n, feature) for n, feature in enumerate(self.features) if key in feature]

    def _block(self, rows: np.ndarray, total: int, lookups: dict[int, np.ndarray]) -> np.ndarray:
        x, at = np.zeros((total, len(rows)), np.float32), 0
        for n, feature in enumerate(self.features):
            values = self.values[feature["name"]]
            if n in lookups:
                codes = lookups[n][values.codes[rows]]
                if "embedded" in feature:
                    x[at] = (codes + 1).clip(min=0)
                else:
                    x[at + codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
            else:
                scaled = np.nan_to_num((_raw(feature, values, rows) - feature["center"]) / feature["scale"])
                squash = feature.get("squash")
                x[at] = squash * np.arcsinh(scaled / squash) if squash else scaled
            at += width(feature)
        return x


def require_values(rows: int, inputs: int) -> None:
    if rows * inputs > limits.MAX_VALUES:
        raise InputError(
            f"{rows} rows of {inputs} features pass the limit of {limits.MAX_VALUES:,} values. Use data.ignore."
        )
