"""From a grid of cells to named columns: titles, the header, empty rows and unnamed columns."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.data import cells, limits
from orchestrator.data.cells import loose, plain
from orchestrator.data.problems import Problems
from orchestrator.errors import InputError

_HEAD = 200  # rows, among which the header is looked for
_PADDING = " \t\xa0\x1a\ufeff"


def numbered(position: object) -> str:
    """The name of a column in a file with no header."""
    return f"column_{position}"


def named(
    grid: pd.DataFrame, header: bool | int | None, expected: Sequence[str], path: Path, problems: Problems
) -> tuple[pd.DataFrame, int | None]:
    """The rows under their names, and the header's row.

    `header` is data.header. `expected` are names that the caller will ask for, which tell a header from a title or a
    row of data. An unnamed column before the named ones is an index; it is kept under a name of spaces.
    """
    grid, filled = _without_empty_rows(grid)
    if grid.empty:
        raise InputError(f"{path} is empty.")
    if header is False:
        return _numbered_columns(grid, filled, path), None
    if type(header) is int:
        if header not in grid.index:
            raise InputError(f"Row {header} of {path}, named by data.header, is empty. Rows are numbered from 1.")
        at = grid.index.get_loc(header)
    else:
        at = _header_row(grid, filled, expected, header is True, path)
    return _below(grid, filled, at, path, problems), int(grid.index[at])


def _without_empty_rows(grid: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    filled = np.zeros(grid.shape, bool, order="F")
    for at, (_, column) in enumerate(grid.items()):
        is_text = column.dtype != object  # a workbook's blank cells are "" already
        filled[:, at] = (column.str.strip(_PADDING) if is_text else column) != ""
    used = filled.any(axis=1)
    if used.any() and grid.iloc[:, 0].dtype != object:
        used &= ~grid.iloc[:, 0].str.startswith("```").to_numpy(bool)  # as pasted from Markdown
    return (grid, filled) if used.all() else (grid[used], filled[used])


def _numbered_columns(grid: pd.DataFrame, filled: np.ndarray, path: Path) -> pd.DataFrame:
    """Empty columns keep their places, since places are all that tell the columns apart."""
    is_title = filled[:, 0] & (filled.sum(axis=1) == 1) & (grid.shape[1] > 2)
    places = range(grid.columns[0], grid.columns[-1] + 1)
    limits.require_shape(len(grid), len(places), path)
    body = grid.iloc[np.argmin(is_title) :].reindex(columns=places, fill_value="")
    return body.set_axis([numbered(n) for n in range(1, len(places) + 1)], axis=1)


def _first_full_row(filled: np.ndarray) -> int:
    """A row fills every column, except perhaps an index; a title has a cell or two."""
    counts = filled.sum(axis=1)
    usual = np.quantile(counts, 0.75, method="higher")
    return int(np.argmax(counts >= (usual - 1 if usual > 3 else usual)))


def _header_row(grid: pd.DataFrame, filled: np.ndarray, expected: Sequence[str], certain: bool, path: Path) -> int:
    head = filled[:_HEAD]
    at = _first_full_row(head)
    wanted = {loose(name) for name in expected}
    # Unlike a title, a header has no gap between its first name and the table's right edge.
    usual = head[:, head.mean(axis=0) >= 0.5]
    gapless = (np.maximum.accumulate(usual, axis=1) == usual).all(axis=1) & (usual.sum(axis=1) >= min(2, len(usual[0])))
    for row in sorted({at, *np.flatnonzero(gapless[: at + 20])}) if wanted else ():
        if wanted <= set(map(loose, _names(grid, row))):
            if _confirmed(grid, row, wanted):
                return int(row)
            break
    if at and gapless[at - 1] and _holds_data(grid, at):
        at -= 1  # it names only some columns
    if at and filled[at - 1, :-1].all() and _has_row_names(grid.iloc[at:], filled[at:]):
        return at - 1
    if not certain and _holds_data(grid, at):
        raise InputError(
            f"Row {grid.index[at]} of {path} holds data where the header should be. If there is no header, add "
            f"data.header=false: the columns are then {numbered(1)} to {numbered(head[at:].any(axis=0).sum())}. If "
            "these are the names, add data.header=true. If the columns are divided wrongly, add data.delimiter."
        )
    return at


def _names(grid: pd.DataFrame, at: int) -> list[str]:
    return [str(cell).strip().strip(_PADDING) for cell in grid.iloc[at]]


def _confirmed(grid: pd.DataFrame, at: int, wanted: set[str]) -> bool:
    """A user may have taken a value of the first row for a name. A number, or a repeated word, proves nothing."""
    if len(wanted) > 1:
        return True
    (name,) = wanted
    column = [loose(own) for own in _names(grid, at)].index(name)
    return not cells.is_number(name) and all(loose(row[column]) != name for row in _rows_below(grid, at))


def _rows_below(grid: pd.DataFrame, at: int) -> list[list[str]]:
    """The next few, without the copies of the header that joined files have."""
    own, *rows = ([str(cell).strip() for cell in row] for row in grid.iloc[at : at + _HEAD].to_numpy(object))
    return [row for row in rows if row != own]


def _holds_data(grid: pd.DataFrame, at: int) -> bool:
    """Does the row look like those below it?"""
    names, rows = _names(grid, at), _rows_below(grid, at)
    numeric, repeated, foreign = [], 0, 0
    for name, *below in zip(names, *rows):
        present = [cell for cell in below if cell.lower() not in cells.MISSING]
        if not present or not name:
            continue
        if sum(map(_starts_as_number, present)) * 2 > len(present) and name not in present:
            if not _starts_as_number(name) and name.lower() not in cells.MISSING:
                return False
            numeric.append(name)
        elif name not in present and len(set(present)) * 2 <= len(present):
            foreign += 1
        repeated += name in present
    if repeated > foreign and repeated * 2 >= sum(map(bool, names)):
        return True
    return bool(numeric) and not _counts_up([name for name in names if _starts_as_number(name)])


def _starts_as_number(text: str) -> bool:
    """Numbers, dates and times."""
    return re.fullmatch(r"[-+]?[.,]?\d[-+\d.,:/ eETZ]*", text) is not None


def _counts_up(names: list[str]) -> bool:
    """Columns are often named 0, 1, 2 or by years."""
    if len(names) < 2 or not all(name.isdecimal() and len(name) < 6 for name in names):
        return False
    values = [int(name) for name in names]
    is_years = values[0] >= 1900 and values[-1] <= 2100 and (np.diff(values) > 0).all()
    return bool(is_years or (values[0] <= 1 and (np.diff(values) == 1).all()))


def _has_row_names(body: pd.DataFrame, filled: np.ndarray) -> bool:
    """Is every row one cell longer than the header, and does the first column number the rows from 1?"""
    if body.empty or body.iloc[:, 0].dtype == object or not filled[:, -1].all():
        return False
    return body.iloc[:, 0].tolist() == [str(n + 1) for n in range(len(body))]


def _below(grid: pd.DataFrame, filled: np.ndarray, at: int, path: Path, problems: Problems) -> pd.DataFrame:
    names, body, filled = _names(grid, at), grid.iloc[at + 1 :], filled[at + 1 :]
    # R writes no cell above its row names.
    if len(names) > 2 and all(names[:-1]) and not names[-1] and _has_row_names(body, filled):
        names = ["", *names[:-1]]
    with_name = [n for n, name in enumerate(names) if name] or [len(names)]
    unnamed = [n for n, name in enumerate(names) if not name and filled[:, n].any()]
    dropped = np.zeros(len(body), bool)
    for n in (n for n in unnamed if n > with_name[0]):
        problems.add(
            f"Row {body.index[filled[:, n].argmax()]} of {path} has a value in column {grid.columns[n]}, which has no "
            f"name in the header (row {grid.index[at]}). Name that column, or put quotes around values that hold the "
            "delimiter."
        )
        if filled[:, n].mean() < 0.5:  # these rows are shifted, and their other cells would give false alarms
            dropped |= filled[:, n]
    for name, count in Counter(plain(name) for name in names if name).items():
        if count > 1:
            problems.add(f"{path} has several columns named {name!r} in row {grid.index[at]}. Rename all but one.")
    first_with: dict[str, int] = {}
    for n in (n for n, name in enumerate(names) if name):
        first_with.setdefault(plain(names[n]), n)
    kept = {" " * count: n for count, n in enumerate(unnamed) if n < with_name[0]}
    kept |= {names[n]: n for n in first_with.values()}
    # Files that were joined repeat their header.
    again = np.ones(len(body), bool)
    for n in first_with.values():
        if again.any():
            again &= (body.iloc[:, n] == grid.iat[at, n]).to_numpy(bool)
    body = body.iloc[:, list(kept.values())].set_axis(list(kept), axis=1)
    return body[~(dropped | again)] if (dropped | again).any() else body
