"""Parsing a sheet's columns once, with every problem gathered and every liberty noted."""

from typing import Any

import numpy as np
import pandas as pd

from orchestrator.data import dates, durations, features, totals
from orchestrator.data.cells import NO_VALUE, TEXT, Categories, Column
from orchestrator.data.config import DataConfig
from orchestrator.data.decimals import Reader
from orchestrator.data.features import Values
from orchestrator.data.kinds import Kind
from orchestrator.data.problems import Problems
from orchestrator.data.sheets import IN_MEMORY, Sheet
from orchestrator.errors import InputError, choices

NOT_NUMERIC = "If the column is not numeric, list it in data.categorical or data.ignore."
# In a column of classes, these are as likely to be a class as a gap.
_ALSO_CLASSES = ("none", "nil", "missing")


def parse(
    sheet: Sheet,
    kinds: dict[str, Kind],
    config: DataConfig,
    problems: Problems,
    advice: dict[str, str] | None = None,
    stored: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """By column. `advice` ends a column's refusal. `stored` is a run's `facts.table`, which settles doubts."""
    stored = stored or {}
    same_dialect = stored.get("delimiter") == sheet.delimiter
    numeric = [name for name, kind in kinds.items() if kind is Kind.NUMBERS]
    reader = Reader(sheet, config.decimal, numeric, stored.get("decimal") if same_dialect else None)
    orders = {feature["name"]: feature.get("order") for feature in stored.get("features", [])}
    values: dict[str, Values] = {}
    for name, kind in kinds.items():
        column = sheet.column(name)
        with problems.gathered():
            note_errors(sheet, column, "count as missing")
            if kind is Kind.NUMBERS:
                values[name] = reader.numbers(column, (advice or {}).get(name, ""))
            elif kind is Kind.DATES:
                values[name] = _dates(sheet, column, config.date_order, orders.get(name))
            elif kind is Kind.DURATIONS:
                values[name] = durations.read(column)
            else:
                values[name] = column.categories
    if sheet.path != IN_MEMORY:
        learnt = {key for feature in stored.get("features", []) for key in feature.get("categories", ())}
        with problems.gathered():
            totals.refuse(sheet, [found for found in values.values() if isinstance(found, np.ndarray)], learnt)
    sheet.decimal = reader.mark()
    return values


def note_errors(sheet: Sheet, column: Column, outcome: str) -> None:
    errors = column.stored_as("error")
    if errors.empty:
        return
    first = errors.iloc[0]
    remedy = "Open the file in a spreadsheet and save it" if first.text == NO_VALUE else "Correct the formulas"
    found = f"Cell {first.place}, {column}, is {first.text}"
    if len(errors) == len(column):
        raise InputError(f"{found}, and no cell of that column has a value. {remedy}.")
    sheet.notes.append(f"{found}. Such cells {outcome} ({len(errors)} in this column). {remedy}.")


def _dates(sheet: Sheet, column: Column, order: str, usual: str | None) -> dates.Dates:
    found = dates.read(column, order, usual)
    if len(found.unread) and np.isnan(found.days).all():
        raise InputError(
            f"{column.at(found.unread[0])}, which is not a date. Write dates as 2024-01-31, or train with the column "
            "in data.categorical or data.ignore."
        )
    if len(found.unread):
        sheet.notes.append(
            f"{column.at(found.unread[0])}, which is not a date. Such cells count as missing ({len(found.unread)} in "
            "this column)."
        )
    return found


def drop_rows_without(sheet: Sheet, target: str, holds_classes: bool, problems: Problems) -> None:
    column = sheet.column(target)
    note_errors(sheet, column, "leave their rows without a target")
    missing = np.ones(len(column), bool)
    for present in (column.text, *map(column.stored_as, ("number", "date", "flag"))):
        missing[present.index] = False
    if missing.all():
        raise InputError(f"The target, {column}, is missing in every row. Name another data.target.")
    if not missing.any():
        return
    written = column.stored_as("text").astype(TEXT).str.strip().reindex(np.flatnonzero(missing)).dropna()
    written = written[written != ""]
    if holds_classes and len(doubtful := written[written.str.lower().isin(_ALSO_CLASSES)]):
        problems.add(
            f"{column.at(doubtful.index[0])}, in {len(doubtful)} rows. {doubtful.iloc[0]!r} counts as missing, but may "
            "be a class: if it is one, give it another name, and otherwise leave those cells empty."
        )
    spelt = f", or is written {' or '.join(map(repr, written.unique()[:5]))}" if len(written) else ""
    sheet.notes.append(
        f"Skipped {missing.sum()} of {len(column)} rows of {sheet.path}, in which the target {target!r} is "
        f"empty{spelt}. The first is row {column.rows[missing.argmax()]}."
    )
    sheet.frame, sheet.skipped = sheet.frame[~missing], int(missing.sum())


def places(found: Categories, names: list[str]) -> np.ndarray:
    """Each row's place in `names`, which are classes or labels. It is negative for a row that has none of them."""
    keys = Column(pd.Series(names, dtype=TEXT), IN_MEMORY).categories.keys
    return features.places(found, list(keys))[found.codes]


def known(sheet: Sheet, name: str, found: Categories, names: list[str], what: str, remedy: str = "") -> np.ndarray:
    """As `places`, but such a row is refused."""
    codes = places(found, names)
    require_all(sheet, name, found)
    if (codes < 0).any():
        row = sheet.frame.index[codes.argmin()]
        cell = sheet.frame[name][row]
        raise InputError(
            f"Row {row}, column {name!r} of {sheet.path}, has the {what} {str(cell)!r}, which no training row has. "
            f"Remove the row, or train on more rows like it.{remedy} {choices(cell, names)}"
        )
    return codes


def require_all(sheet: Sheet, name: str, found: Categories) -> None:
    if (missing := found.codes < 0).any():
        row = sheet.frame.index[missing.argmax()]
        cell = sheet.frame[name][row]
        word = cell.strip() if isinstance(cell, str) else ""
        raise InputError(
            f"Column {name!r} of {sheet.path} is missing in row {row} ({missing.sum()} in all). Fill in those rows, or "
            "remove them." + (f" {word!r} counts as missing: if it is a value, give it another name." if word else "")
        )
