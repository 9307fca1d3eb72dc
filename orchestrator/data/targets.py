"""What the target asks for, and the names of classes and labels."""

import re

import numpy as np

from orchestrator.data import cells, limits
from orchestrator.data.cells import Categories, Column
from orchestrator.errors import InputError

_FEW_WHOLE_NUMBERS = 10  # a numeric target with no more values than this holds classes
_TASK_OF_LOSS = {"mse": "regression", "gaussian_nll": "regression", "cross_entropy": "classification"}


def listed(target: str) -> list[str]:
    """The columns that data.target names: one, or several as [a,b]. A name with a comma goes in quotes."""
    if not (target.startswith("[") and target.endswith("]")):
        return [target]
    names = [name.strip() for name in re.findall(r"""\s*(?:'[^']*'|"[^"]*"|[^,]+)""", target[1:-1])]
    return [name[1:-1] if name[0] == name[-1] in "'\"" else name for name in names if name] or [target]


def task_asked(task: str, loss: str) -> str:
    """data.task, or what the loss implies, or "auto"."""
    return _TASK_OF_LOSS.get(loss, task) if task == "auto" else task


def are_classes(values: np.ndarray) -> bool:
    distinct = np.unique(values)
    return len(distinct) <= min(_FEW_WHOLE_NUMBERS, len(values) / 2) and not (distinct % 1).any()


def names(column: Column, found: Categories, rows: np.ndarray | slice = slice(None)) -> list[str]:
    """The distinct values of these rows, in order, each as it was first written."""
    codes = np.unique(found.codes[rows])
    codes = codes[codes >= 0]
    if len(codes) > limits.MAX_NAMES:
        raise InputError(
            f"Column {column.name!r} of {column.path} has {len(codes)} different values; the limit is "
            f"{limits.MAX_NAMES}. Is it an id?"
        )
    written = list(found.spellings[codes])
    if all(map(cells.is_number, written)):
        return sorted(written, key=lambda value: float(value.replace(",", ".")))
    return sorted(written, key=cells.plain)


def classes(column: Column, asked: bool) -> list[str]:
    """`asked` is whether the user said that these are classes."""
    found = names(column, column.categories)
    if not asked and len(found) > max(_FEW_WHOLE_NUMBERS, len(column) / 2):
        raise InputError(
            f"The target, {column}, is text such as {found[0]!r} that hardly repeats: {len(found)} values in "
            f"{len(column)} rows. Write it as plain numbers, or set data.task=classification."
        )
    if len(found) < 2:
        raise InputError(f"The target, {column}, has fewer than two values, so there is nothing to learn.")
    return found
