"""Dividing a table's rows by time or by group. Each function gives the training, validation and test rows."""

from dataclasses import replace

import numpy as np

from orchestrator.data import parsing
from orchestrator.data.config import DataConfig
from orchestrator.data.features import as_array
from orchestrator.data.parsing import Kind
from orchestrator.data.rows import split
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError


def keys(sheet: Sheet, name: str, config: DataConfig) -> np.ndarray:
    """Each row's time, or the number of its group."""
    column = sheet.column(name)
    if config.split_by_group:
        groups = column.categories
        parsing.require_all(groups)
        return groups.codes
    if (kind := parsing.kind_of(column)) not in (Kind.DATES, Kind.NUMBERS, Kind.DURATIONS):
        raise InputError(f"data.split_by_time names {column}, which holds text. It needs dates, times or numbers.")
    times = as_array(parsing.parse(replace(sheet, notes=[]), {name: kind}, config).get(name, np.zeros(0)))
    if (missing := np.isnan(times)).any():
        raise InputError(
            f"{column.at(int(missing.argmax()))}, and data.split_by_time needs each row's time. Fill it in."
        )
    return times


def by_group(groups: np.ndarray, config: DataConfig, repeat: int, with_test: bool) -> list[np.ndarray]:
    """The groups are divided as rows otherwise are."""
    count = int(groups.max()) + 1
    try:
        parts = split(count, config, repeat, with_test)
    except InputError:
        parts = []
    if not parts or (with_test and config.test_fraction and not len(parts[2])):
        raise InputError(
            f"Column {config.split_by_group!r} has {count} groups, too few to divide. Name a column with more, or "
            "change data.folds, data.validation_fraction or data.test_fraction."
        )
    order = np.random.RandomState(config.split_seed).permutation(len(groups))  # the first rows serve as a sample
    return [order[np.isin(groups[order], part)] for part in parts]


def by_time(times: np.ndarray, config: DataConfig, fold: int, with_test: bool) -> list[np.ndarray]:
    """Rows of one moment stay together. Each fold validates on a later period, and trains on all before it."""
    _, moments, counts = np.unique(times, return_inverse=True, return_counts=True)
    before = np.concatenate([[0], counts.cumsum()])  # the rows before each moment

    def start_of_last(share: float, end: int) -> int:
        return min(int(np.abs(before[:end] - (1 - share) * before[end]).argmin()), end - 1) if share and end else end

    test = start_of_last(config.test_fraction if with_test else 0, len(counts))
    start, end = start_of_last(config.validation_fraction, test), test
    if config.folds > 1:
        start, end = (test * (fold + n) // (config.folds + 1) for n in (1, 2))
    if before[start] < 2 or (config.folds > 1 and start == end):
        raise InputError(
            f"Column {config.split_by_time!r} has {len(counts)} different times, too few to divide. Add rows, or lower "
            "data.folds, data.validation_fraction or data.test_fraction."
        )
    order = np.random.RandomState(config.split_seed).permutation(len(times))
    spans = (0, start), (start, end), (test, len(counts))
    return [order[(low <= moments[order]) & (moments[order] < high)] for low, high in spans]


def require_apart(known: Sheet, test: Sheet, name: str, config: DataConfig) -> None:
    """A test file must keep to the same rule."""
    theirs = test.find(name, "by which the rows are split")
    if config.split_by_group:
        shared = known.column(name).categories.keys.intersection(test.column(theirs).categories.keys)
        fault = f"shares the group {shared[0]!r} with" if len(shared) else None
    else:
        ours, tested = keys(known, name, config), keys(test, theirs, config)
        fault = "begins before the end of" if len(ours) and len(tested) and tested.min() < ours.max() else None
    if fault:
        raise InputError(f"In column {name!r}, {test.path} {fault} {known.path}. Move those rows to one of the files.")
