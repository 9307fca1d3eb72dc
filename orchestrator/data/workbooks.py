"""From an xlsx sheet to a grid of cells that keep their types."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.data import limits
from orchestrator.data.cells import NO_VALUE, CellError, loose, plain
from orchestrator.errors import InputError, choices

_Columns = dict[int, dict[int, Any]]  # by column, then by row: a cell far from the others costs no more than any


def read(path: Path, wanted: str | None, expected: Sequence[str], or_only: bool) -> tuple[pd.DataFrame, str]:
    """The grid, numbered from 1, and the sheet's name.

    Of several sheets, the only one with the `expected` columns needs no naming. With `or_only`, a single sheet will do
    under any name.
    """
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
    limits.require_bytes(unpacked, limits.MAX_WORKBOOK_BYTES, f"Unpacked, {path}")
    with _opened(path, values=True) as book:
        name = _chosen(book, wanted, expected, or_only, path)
        columns, valueless = _values(book[name], path)
    text = sum(len(cell) for column in columns.values() for cell in column.values() if isinstance(cell, str))
    limits.require_text(text, unpacked, path)
    if valueless:
        with _opened(path, values=False) as book:
            for cell in _cells(book[name], path):
                if cell.data_type == "f" and (cell.row, cell.column) in valueless:
                    columns.setdefault(cell.column, {})[cell.row] = CellError(NO_VALUE, cell.coordinate)
    rows = pd.Index(sorted(set().union(*columns.values())))
    limits.require_shape(len(rows), len(columns), path)
    grid = np.full((len(rows), len(columns)), "", dtype=object)
    for at, number in enumerate(sorted(columns)):
        grid[rows.get_indexer(list(columns[number])), at] = np.array(list(columns[number].values()), dtype=object)
    return pd.DataFrame(grid, index=rows, columns=sorted(columns), dtype=object), name


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles and extensions that would be lost on saving
        with closing(load_workbook(file, read_only=True, data_only=values, keep_links=False)) as book:
            yield book


def _cells(sheet: Any, path: Path) -> Iterator[Any]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some programs store wrong ones, and right ones would pad every row
    count = 0
    for row in sheet.rows:
        count += len(row)
        if count > limits.MAX_WORKBOOK_CELLS:
            raise InputError(
                f"Sheet {sheet.title!r} of {path} spans more cells than the limit of {limits.MAX_WORKBOOK_CELLS:,}. "
                "Delete the unused columns, or save it as CSV."
            )
        yield from (cell for cell in row if cell is not EMPTY_CELL)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _chosen(book: Any, wanted: str | None, expected: Sequence[str], or_only: bool, path: Path) -> str:
    filled = [sheet.title for sheet in book.worksheets if not all(_is_blank(c.value) for c in _cells(sheet, path))]
    if not filled:
        raise InputError(f"{path} is empty.")
    named = [name for name in filled if wanted is not None and plain(name) == plain(wanted)]
    if named:
        return str(wanted) if wanted in named else named[0]
    if len(filled) == 1 and (wanted is None or or_only):
        return filled[0]
    if wanted is None:
        if len(having := [name for name in filled if _has_columns(book[name], expected)]) == 1:
            return having[0]
        raise InputError(f"{path} has several sheets, so name one with data.sheet. {choices(wanted, filled)}")
    raise InputError(f"{path} has no filled sheet {wanted!r}, named by data.sheet. {choices(wanted, filled)}")


def _has_columns(sheet: Any, names: Sequence[str]) -> bool:
    wanted = set(map(loose, names))
    return any(wanted <= {loose(str(cell)) for cell in row if cell} for row in itertools.islice(sheet.values, 200))


def _values(sheet: Any, path: Path) -> tuple[_Columns, set[tuple[int, int]]]:
    """The cells, and the places of those that are stored without a value: they are only styled, or are formulas."""
    columns: _Columns = {}
    valueless = set()
    for cell in _cells(sheet, path):
        value = cell.value
        if value is None and cell.data_type == "n":
            valueless.add((cell.row, cell.column))
        if _is_blank(value):
            continue
        if cell.data_type == "e" and value != "#N/A":  # which is how a spreadsheet says "missing"
            value = CellError(value, cell.coordinate)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        columns.setdefault(cell.column, {})[cell.row] = value
        if len(columns) > limits.MAX_COLUMNS:
            limits.require_shape(0, len(columns), path)
    return columns, valueless
