"""From parsed columns to a model's inputs. A feature is a plain dict, because runs store it as JSON.

{"name", "categories"}                     one input for each category
{"name", "categories", "embedded"}         one input: the category's place, from 1, for the model to embed
{"name", "center", "scale"}                one input: (value - center) / scale; with "duration", of seconds
{"name", "center", "scale", "squash"}      the same, with its tails drawn in
{"name", "date", "center", "scale"}        one of `dates.parts_of`; "order" is there for dates such as 01/02/2024

"written" lists those spellings of the categories that an exported file could not work out from them. Some stored runs
have "spellings" in its place, with one for each such category.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from orchestrator.data import dates, limits
from orchestrator.data.cells import TEXT, Categories, column_of
from orchestrator.data.config import DataConfig
from orchestrator.data.dates import Dates
from orchestrator.data.rows import width
from orchestrator.errors import InputError

_MOST_ONE_HOT = 100  # categories, for a model that can embed them
_MOST_KEPT = {True: 100_000, False: 1000}  # the commonest values of a text column, by whether the model can
MISSING, UNKNOWN = -2, -1
_SQUASH = 3.0  # in interquartile ranges
_BLOCK = 1 << 14  # rows that are encoded at a time

Feature = dict[str, Any]
Values = np.ndarray | Dates | Categories


def learn(name: str, values: Values, rows: np.ndarray, config: DataConfig, embeds: bool) -> list[Feature]:
    """The column's features, from `rows` alone. There are none if those teach nothing. `embeds` is if the model can."""
    if isinstance(values, Categories):
        codes = values.codes[rows]
        counts = pd.Series(np.bincount(codes[codes >= 0], minlength=len(values.keys)), index=values.keys)
        common = counts[counts > 1].sort_index().sort_values(ascending=False, kind="stable")
        common = common.head(config.max_categories or _MOST_KEPT[embeds])
        if not common.sum() > 0.1 * counts.sum():
            return []
        feature: Feature = {"name": name, "categories": sorted(common.index)}
        if written := unusual_spellings(values, feature["categories"]):
            feature["written"] = written
        if embeds and len(common) > _MOST_ONE_HOT:
            feature["embedded"] = True
        return [feature]
    known = as_array(values)[rows]
    known = known[~np.isnan(known)]
    if not len(known):
        return []
    if not isinstance(values, Dates):
        return [{"name": name} | _scaling(known, config.scaling == "robust")]
    order = {"order": values.order} if values.order else {}
    # A cycle is on a known scale, however little of it the rows show.
    trend, cycle = _scaling(known, robust=False), {"center": 0.0, "scale": 1.0}
    parts = dates.parts_of(known)
    return [{"name": name, "date": part} | order | (trend if part == "time" else cycle) for part in parts]


def _scaling(known: np.ndarray, robust: bool) -> Feature:
    deviation = float(known.std()) if np.ptp(known) else 1.0
    if not robust:
        return {"center": float(known.mean()), "scale": deviation}
    low, median, high = np.quantile(known, [0.25, 0.5, 0.75]).tolist()
    return {"squash": _SQUASH, "center": median, "scale": (high - low) or deviation}


def folded(text: str) -> str:
    """Without outer spaces, and with ASCII letters in lower case: all that ONNX can do without the system's locales."""
    return text.strip(" ").encode().lower().decode()


def usual_spellings(keys: Iterable[str]) -> set[str]:
    return {folded(form) for key in keys for form in (key, key.upper(), key.title(), key.capitalize())}


def unusual_spellings(found: Categories, keys: list[str]) -> list[str]:
    """The other ways in which the column spells these categories."""
    cells = found.written[places(found, keys)[found.written.index] >= 0]
    return sorted(set(map(folded, cells)) - usual_spellings(keys))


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
    column = column_of(keys)
    try:
        return dates.read(column, "auto", None, []).days if dates.looks_like(column) else None
    except InputError:  # days and months cannot be told apart, so only equal spellings match
        return None


def _in_float64(function: str, x: Tensor) -> Tensor:
    """NumPy's sin, cos or arcsinh. A resumed run compares digests of its rows, so their rounding must not change."""
    if not torch.compiler.is_exporting():
        return torch.from_numpy(getattr(np, function)(x.numpy()))
    # Of the three, ONNX Runtime has only the sine in float64.
    if function == "arcsinh":
        return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()
    return (x if function == "sin" else x + x.new_tensor([math.pi / 2])).sin()


def _number(feature: Feature, x: Tensor) -> Tensor:
    # Constants are tensors, since the exporter would round a Python number to float32.
    center, scale, turn = (x.new_tensor([value]) for value in (feature["center"], feature["scale"], 2 * math.pi))
    is_missing = x.isnan()
    cycle, _, wave = feature.get("date", "").partition("_")
    if cycle == "weekend":
        x = ((x.floor() + 3) % 7 >= 5).double()
    elif wave:
        x = _in_float64(wave, turn * x / x.new_tensor([dates.PERIODS[cycle]]))
    x = ((x - center) / scale).masked_fill(is_missing, 0)
    if squash := feature.get("squash"):
        x = squash * _in_float64("arcsinh", x / squash)
    return x


class Encoder:
    """From columns to B x inputs. Training, `predict` and an exported file all run this.

    A column of numbers or dates comes as B values in float64, and one of text as B codes of its entry in `values`.
    A missing number becomes the centre, and a missing or unknown category all zeros.
    """

    def __init__(self, features: list[Feature], values: Mapping[str, Any]) -> None:
        self._features = features
        self._places = {
            n: torch.from_numpy(places(values[feature["name"]], feature["categories"]))
            for n, feature in enumerate(features)
            if "categories" in feature
        }

    def __call__(self, columns: Mapping[str, Tensor]) -> Tensor:
        parts = []  # each is inputs x B
        for n, feature in enumerate(self._features):
            column = columns[feature["name"]].unsqueeze(0)
            if "categories" not in feature:
                part = _number(feature, column)
            elif "embedded" in feature:
                part = (self._places[n][column] + 1).clamp(min=0)
            else:
                part = self._places[n][column] == torch.arange(width(feature)).unsqueeze(1)
            parts.append(part.float())
        return torch.cat(parts).t()


def as_array(values: Values) -> np.ndarray:
    """A parsed column as `Encoder` takes it."""
    if isinstance(values, Categories):
        return values.codes
    return values.days if isinstance(values, Dates) else values


def encode(features: list[Feature], values: dict[str, Any], rows: np.ndarray) -> Tensor:
    """B x inputs, from the `values` of each feature's column."""
    x = torch.empty(len(rows), input_count(features, len(rows)), dtype=torch.float32)
    encoder, names = Encoder(features, values), {feature["name"] for feature in features}
    for start in range(0, len(rows), _BLOCK):
        part = rows[start : start + _BLOCK]
        x[start : start + _BLOCK] = encoder({name: torch.from_numpy(as_array(values[name])[part]) for name in names})
    return x


def input_count(features: list[Feature], rows: int) -> int:
    """Raises if that many inputs for `rows` rows are too many."""
    inputs = sum(map(width, features))
    if rows * inputs > limits.MAX_VALUES:
        raise InputError(
            f"{rows} rows of {inputs} features pass the limit of {limits.MAX_VALUES:,} values. Use data.ignore."
        )
    return inputs
