"""Encoding rows as a trained run did: a test file, a file to predict for, or a DataFrame."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from orchestrator.data import features, kinds, parsing, sheets
from orchestrator.data.config import DataConfig
from orchestrator.data.features import Encoder, Feature
from orchestrator.data.kinds import Kind
from orchestrator.data.problems import Problems
from orchestrator.data.rows import DatasetInfo
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError

_UNSEEN = " predict.unseen_labels=missing leaves such rows without a prediction."


@dataclass(frozen=True)
class Encoded:
    sheet: Sheet
    inputs: list[Tensor]  # B x features, and the labels if the model is routed
    notes: list[str]


def encode(
    source: str | Path | pd.DataFrame, facts: DatasetInfo, config: DataConfig | None = None, any_label: bool = False
) -> Encoded:
    """A run's inputs for every row of `source`, whose columns are matched by name. The target is not needed.

    With `any_label`, a row whose label the run does not know gets a negative one, and is not refused.
    """
    assert facts.table is not None
    config, problems = config or DataConfig(), Problems()
    with problems.gathered():
        sheet = opened(source, facts.table, config, problems)
        values = parsed(sheet, facts.table, config, problems)
    problems.check()
    made = inputs(sheet, values, facts, np.arange(len(sheet.frame)), any_label, _UNSEEN)
    told = [] if isinstance(source, pd.DataFrame) else [str(sheet)]
    return Encoded(sheet, made, told + sheet.notes + unlearnt(sheet, values, facts.table["features"]))


def opened(source: str | Path | pd.DataFrame, table: dict[str, Any], config: DataConfig, problems: Problems) -> Sheet:
    names = list(dict.fromkeys(feature["name"] for feature in table["features"]))
    if isinstance(source, pd.DataFrame):
        sheet = sheets.from_frame(source)
        sheet.has_header = set(names) <= set(sheet.frame.columns) or not isinstance(source.columns, pd.RangeIndex)
    else:
        encoding = table.get("encoding") or "utf-8"
        code_page = None if encoding.lower().startswith("utf") else encoding
        # A run that was trained with no header expects none, unless the file begins with the names that we gave.
        expects_none = config.header is None and table.get("header") is False
        sheet = sheets.read(
            source, replace(config, header=False) if expects_none else config, problems, names, code_page
        )
        if expects_none and set(names) <= set(map(str, sheet.frame.iloc[0])):
            sheet = sheets.read(source, config, problems, names, code_page)
    if not sheet.has_header and "columns" in table:
        _name_by_position(sheet, table)
    return sheet


def _name_by_position(sheet: Sheet, table: dict[str, Any]) -> None:
    names, count = table["columns"], sheet.frame.shape[1]
    if count == len(names) - len(wanted := target_columns(table)):
        names = [name for name in names if name not in wanted]
        fewer = "one column" if len(wanted) == 1 else f"{len(wanted)} columns"
        sheet.notes.append(f"{sheet.path} has {fewer} fewer than the training file, so it is taken to lack the target.")
    if count != len(names):
        raise InputError(
            f"{sheet.path} has no header and {count} columns, but the training file had {len(names)}. Give the same "
            "columns in the same order, with or without the target."
        )
    sheet.frame = sheet.frame.set_axis(names, axis=1)


def target_columns(table: dict[str, Any]) -> list[str]:
    return table.get("targets") or [table["target"]]


def kind_of(feature: Feature) -> Kind:
    if "duration" in feature:
        return Kind.DURATIONS
    return Kind.TEXT if "categories" in feature else Kind.DATES if "date" in feature else Kind.NUMBERS


def parsed(
    sheet: Sheet, table: dict[str, Any], config: DataConfig, problems: Problems, target: Kind | None = None
) -> dict[str, Any]:
    """The columns that the run needs, by the run's names for them. With `target`, that column too."""
    wanted = {feature["name"]: (kind_of(feature), "which the model was trained on") for feature in table["features"]}
    if table["route_by"]:
        wanted[table["route_by"]] = Kind.TEXT, "which chooses the member"
    targets = target_columns(table) if target else []
    wanted |= {name: (target, "the target") for name in targets if target}
    found = {}
    for name, (_, why) in wanted.items():
        with problems.gathered():
            found[name] = sheet.find(name, why)
    for column in (sheet.column(found[name]) for name in targets if name in found):
        parsing.drop_rows_without(sheet, column.name, not kinds.looks_numeric(column), problems)
    renamed = [feature | {"name": found.get(feature["name"])} for feature in table["features"]]
    own_kinds = {own: wanted[name][0] for name, own in found.items()}
    values = parsing.parse(sheet, own_kinds, config, problems, stored=table | {"features": renamed})
    return {name: values[own] for name, own in found.items() if own in values}


def inputs(
    sheet: Sheet,
    values: dict[str, Any],
    facts: DatasetInfo,
    rows: np.ndarray,
    any_label: bool = False,
    remedy: str = "",
) -> list[Tensor]:
    assert facts.table is not None
    found = [Encoder(facts.table["features"], values)(rows)]
    if facts.labels is not None:
        route = facts.table["route_by"]
        if any_label:
            labels = parsing.places(values[route], facts.labels)
        else:
            labels = parsing.known(sheet, sheet.find(route, "the label"), values[route], facts.labels, "label", remedy)
        found.append(torch.from_numpy(labels[rows]))
    return found


def target_values(values: dict[str, Any], table: dict[str, Any]) -> np.ndarray:
    """Of a regression: one for each row, or rows x targets."""
    return (
        np.column_stack([values[name] for name in table["targets"]]) if "targets" in table else values[table["target"]]
    )


def targets(sheet: Sheet, values: dict[str, Any], facts: DatasetInfo, rows: np.ndarray) -> Tensor:
    assert facts.table is not None
    name = facts.table["target"]
    if facts.classes is None:
        return torch.from_numpy((target_values(values, facts.table)[rows] - facts.center) / facts.scale).float()
    classes = parsing.known(sheet, sheet.find(name, "the target"), values[name], facts.classes, "class")
    return torch.from_numpy(classes[rows])


def unlearnt(sheet: Sheet, values: dict[str, Any], learnt: list[Feature]) -> list[str]:
    """A note for each text column with values that have no code."""
    categories: dict[str, set[str]] = {}
    for feature in (feature for feature in learnt if "categories" in feature):
        categories.setdefault(feature["name"], set()).update(feature["categories"])
    notes = []
    for name, keys in categories.items():
        is_new = features.places(values[name], sorted(keys))[values[name].codes] == features.UNKNOWN
        if is_new.any():
            column = sheet.frame[sheet.find(name, "which the model was trained on")]
            notes.append(
                f"Column {column.name!r}: {is_new.sum()} of {len(column)} rows have a value that was rare or absent in "
                f"training, such as {str(column.iloc[is_new.argmax()])!r} in row {column.index[is_new.argmax()]}. They "
                "are treated as missing."
            )
    return notes
