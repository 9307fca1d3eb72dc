"""From a table to tensors. Everything is learnt from the training rows, and stored so that prediction repeats it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from orchestrator.data import cells, sheets
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import Data, DatasetInfo, Rows, split
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError, choices

MAX_CATEGORIES = 100  # the commonest of a text column; the others share the all-zero code
MAX_NAMES = 10_000  # classes, or labels
MAX_VALUES = 1_000_000_000  # rows x encoded features
_FEW_WHOLE_NUMBERS = 10  # a numeric target with no more values than this holds classes


def mark_of(sheet: Sheet, config: DataConfig) -> str | None:
    mark = {"point": ".", "comma": ","}.get(config.decimal) or cells.decimal_mark(sheet.frame)
    if mark is None and sheet.delimiter != ",":
        cells.refuse_doubtful_points(sheet.frame, sheet.path)
    return mark


def load(config: DataConfig, repeat: int, labelled: bool | None) -> Data:
    if not config.path or not config.target:
        raise InputError("data=table needs data.path=FILE and data.target=COLUMN.")
    if labelled and not config.route_by:
        raise InputError("model=routed needs data.route_by=COLUMN: the column whose value chooses each row's member.")
    sheet = sheets.read(config.path, config.sheet)
    mark, notes = mark_of(sheet, config), []
    target = sheet.find(config.target, "the target")
    route = sheet.find(config.route_by, "named by data.route_by") if config.route_by else None
    if route == target:
        raise InputError(
            f"data.route_by and data.target are both column {target!r}: the label would give the answer away."
        )
    categorical = {sheet.find(name, "named by data.categorical") for name in config.categorical}
    if route and labelled is False:
        notes.append(f"This model takes no label, so {route!r} is an ordinary text column. model=routed routes by it.")
        categorical, route = categorical | {route}, None
    ignored = {target, route, "", *(sheet.find(name, "named by data.ignore") for name in config.ignore)}
    parts = split(len(sheet.frame), config, repeat, with_test=not config.test_path)

    features, parsed = [], {}
    for name in (name for name in sheet.frame.columns if name not in ignored):
        column = sheet.frame[name]
        if name not in categorical and cells.looks_numeric(column):
            otherwise = "If the column is not numeric, list it in data.categorical or data.ignore."
            parsed[name] = cells.numbers(column, mark, sheet.path, otherwise)
            feature = _numeric_feature(name, parsed[name][parts[0]])
        else:
            feature = _text_feature(name, column.iloc[parts[0]])
        features += [feature] if feature else []
        notes += [] if feature else [f"Column {name!r} is left out: it is empty, or its values hardly ever repeat."]
    if not features:
        raise InputError(f"{sheet.path} has no usable column beside the target {target!r}.")
    width = sum(len(feature.get("categories", [0])) for feature in features)
    facts = _target_facts(sheet, target, config.task if target not in categorical else "classification", mark, parts[0])
    labels = _names(sheet, route, parts[0]) if route else None
    facts = replace(
        facts, shape=[width], labels=labels, table={"features": features, "target": target, "route_by": route}
    )

    everything = [*inputs(sheet, facts, mark, parsed), targets(sheet, facts, mark)]
    train, validation, test = (Rows(TensorDataset(*(t[p] for t in everything))) if len(p) else None for p in parts)
    if config.test_path:
        other = sheets.read(config.test_path, config.sheet)
        own = mark_of(other, config)
        test = Rows(TensorDataset(*inputs(other, facts, own), targets(other, facts, own)))
    text = [feature["name"] for feature in features if "categories" in feature]
    kind = f"classification into {facts.outputs} classes" if facts.classes else "regression"
    notes.insert(
        0,
        f"Target {target!r}: {kind} (data.task changes that). {len(features) - len(text)} numeric columns; text "
        f"columns: {text or 'none'}.",
    )
    assert train is not None
    return Data(train, validation, test, facts, notes)


def _numeric_feature(name: str, values: np.ndarray) -> dict[str, Any] | None:
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    return {"name": name, "center": float(known.mean()), "scale": float(known.std()) if np.ptp(known) else 1.0}


def _text_feature(name: str, column: pd.Series) -> dict[str, Any] | None:
    counts = cells.categories(column)[0].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    common = counts[counts > 1].head(MAX_CATEGORIES)
    return {"name": name, "categories": sorted(common.index)} if common.sum() > 0.1 * counts.sum() else None


def _names(sheet: Sheet, name: str, rows: np.ndarray | slice) -> list[str]:
    """The column's distinct values, each as it was first written."""
    keys, text = cells.categories(sheet.frame[name].iloc[rows].sort_index())
    names = list(text[~keys.duplicated()])
    if len(names) > MAX_NAMES:
        raise InputError(
            f"Column {name!r} of {sheet.path} has {len(names)} different values; the limit is {MAX_NAMES}. Is it an id?"
        )
    numeric = all(map(cells.is_number, names))
    return sorted(names, key=lambda value: float(value.replace(",", ".")) if numeric else sheets.plain(value))


def _target_facts(sheet: Sheet, name: str, task: str, mark: str | None, train: np.ndarray) -> DatasetInfo:
    column = sheet.frame[name]
    if task == "regression" or (task == "auto" and cells.looks_numeric(column)):
        values = cells.numbers(column, mark, sheet.path, "If they are classes, set data.task=classification.")
        _require_all(sheet, name, np.isnan(values))
        distinct = np.unique(values)
        if task == "regression" or len(distinct) > min(_FEW_WHOLE_NUMBERS, len(values) / 2) or (distinct % 1).any():
            return DatasetInfo(
                "regression", 1, [], center=float(values[train].mean()), scale=float(values[train].std()) or 1.0
            )
    _require_all(sheet, name, ~column.index.isin(cells.present(column).index))
    classes = _names(sheet, name, slice(None))
    if task == "auto" and len(classes) > max(_FEW_WHOLE_NUMBERS, len(column) / 2):
        raise InputError(
            f"The target, column {name!r} of {sheet.path}, is text such as {classes[0]!r} that hardly repeats: "
            f"{len(classes)} values in {len(column)} rows. Write it as plain numbers, or set data.task=classification."
        )
    if len(classes) < 2:
        raise InputError(
            f"The target, column {name!r} of {sheet.path}, has fewer than two values, so there is nothing to learn."
        )
    return DatasetInfo("classification", len(classes), [], classes=classes)


def _require_all(sheet: Sheet, name: str, missing: np.ndarray) -> None:
    if missing.any():
        row = sheet.frame.index[missing.argmax()]
        cell = sheet.frame[name][row]
        word = cell.strip() if isinstance(cell, str) else ""
        raise InputError(
            f"Column {name!r} of {sheet.path} is missing in row {row} ({missing.sum()} in all). Fill in those rows, or "
            "remove them." + (f" {word!r} counts as missing: if it is a value, give it another name." if word else "")
        )


def _codes(column: pd.Series, keys: list[str]) -> np.ndarray:
    """Each cell's place in `keys`; -1 if it is not there, -2 if it is missing."""
    own, _ = cells.categories(column)
    codes = np.full(len(column), -2)
    codes[column.index.get_indexer(own.index)] = pd.Index(keys, dtype=cells.TEXT).get_indexer(own)
    return codes


def _known(sheet: Sheet, name: str, names: list[str], what: str) -> Tensor:
    column = sheet.frame[name]
    codes = _codes(column, list(cells.categories(pd.Series(names))[0]))
    _require_all(sheet, name, codes == -2)
    if (codes < 0).any():
        row = column.index[codes.argmin()]
        raise InputError(
            f"Row {row}, column {name!r} of {sheet.path}, has the {what} {column[row]!r}, which no training row has. "
            f"Remove the row, or train on more rows like it. {choices(column[row], names)}"
        )
    return torch.from_numpy(codes)


def inputs(
    sheet: Sheet, facts: DatasetInfo, mark: str | None, parsed: dict[str, np.ndarray] | None = None
) -> list[Tensor]:
    assert facts.table is not None
    rows, at = len(sheet.frame), 0
    if rows * facts.shape[0] > MAX_VALUES:
        raise InputError(
            f"{rows} rows of {facts.shape[0]} features pass the limit of {MAX_VALUES:,} values. Use data.ignore."
        )
    x = np.zeros((facts.shape[0], rows), np.float32)
    for feature in facts.table["features"]:
        name = sheet.find(feature["name"], "which the model was trained on")
        if "categories" in feature:
            codes = _codes(sheet.frame[name], feature["categories"])
            x[at + codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
            at += len(feature["categories"])
        else:
            values = parsed.pop(name) if parsed else cells.numbers(sheet.frame[name], mark, sheet.path)
            x[at] = np.nan_to_num((values - feature["center"]) / feature["scale"])  # missing becomes the mean
            at += 1
    found = [torch.from_numpy(x).t().contiguous()]
    if facts.labels is not None:
        found.append(
            _known(sheet, sheet.find(facts.table["route_by"], "which chooses the member"), facts.labels, "label")
        )
    return found


def unlearnt(sheet: Sheet, facts: DatasetInfo) -> list[str]:
    """A note for each text column with values that have no code."""
    assert facts.table is not None
    notes = []
    for feature in (feature for feature in facts.table["features"] if "categories" in feature):
        column = sheet.frame[sheet.find(feature["name"], "which the model was trained on")]
        if len(new := column[_codes(column, feature["categories"]) == -1]):
            notes.append(
                f"Column {column.name!r}: {len(new)} of {len(column)} rows have a value that was rare or absent in "
                f"training, such as {new.iloc[0]!r} in row {new.index[0]}. They are treated as missing."
            )
    return notes


def targets(sheet: Sheet, facts: DatasetInfo, mark: str | None) -> Tensor:
    assert facts.table is not None
    name = sheet.find(facts.table["target"], "the target")
    if facts.classes is not None:
        return _known(sheet, name, facts.classes, "class")
    values = cells.numbers(sheet.frame[name], mark, sheet.path)
    _require_all(sheet, name, np.isnan(values))
    return torch.from_numpy((values - facts.center) / facts.scale).float()
