"""Writing a sheet's rows with added columns. Cells keep their types where the format has them, and text stays text."""

import datetime
import math
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from orchestrator.base.files import whole_file
from orchestrator.data import cells
from orchestrator.data.cells import CellError
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_EXCEL_ROWS = 1_048_575
_EXCEL_DIGITS = 15


def write(source: Sheet, added: dict[str, Any], path: Path) -> None:
    """The source's rows and columns with the `added` columns, in the format of `path`'s suffix."""
    frame = pd.concat([source.frame, pd.DataFrame(added, index=source.frame.index)], axis=1)
    suffix = path.suffix.lower()
    with whole_file(path) as temporary:
        if suffix == ".parquet":
            pd.DataFrame({name: _of_one_type(column) for name, column in frame.items()}).to_parquet(
                temporary, index=False
            )
        elif suffix == ".xlsx":
            untyped = {name for name in frame.columns if source.encoding or name in added}
            _write_workbook(frame, untyped, temporary)
        else:
            _write_text(frame, source, suffix, temporary)


def _of_one_type(column: pd.Series) -> pd.Series:
    """A workbook's column may mix types, which Parquet cannot."""
    if column.dtype != object:
        return column
    column = column.map(lambda cell: None if isinstance(cell, CellError | str) and str(cell) == "" else cell)
    kind = types.infer_dtype(column)
    if kind == "mixed-integer-float":
        return column.astype(float)
    is_nested = column.map(lambda cell: isinstance(cell, np.ndarray | list | dict)).any()
    return cells.as_text(column) if kind.startswith("mixed") and not is_nested else column


def _write_text(frame: pd.DataFrame, source: Sheet, suffix: str, path: Path) -> None:
    decimal = source.decimal or "."
    usual = ";" if decimal == "," and source.delimiter is None else ","
    delimiter = "\t" if suffix == ".tsv" else usual if source.delimiter in ("\t", " ", None) else source.delimiter
    safe = pd.DataFrame({n: _as_safe_text(column, decimal) for n, (_, column) in enumerate(frame.items())})
    safe.columns = list(_as_safe_text(pd.Series(frame.columns).str.strip(), decimal))
    safe.to_csv(path, sep=delimiter, decimal=decimal, index=False)


def _as_safe_text(column: pd.Series, decimal: str) -> pd.Series:
    """With an apostrophe before whatever a spreadsheet would run as a formula."""
    if types.is_numeric_dtype(column):
        return column
    if column.dtype == object and decimal != ".":
        column = column.map(lambda cell: str(cell).replace(".", decimal) if isinstance(cell, float | Decimal) else cell)
    text = cells.as_text(column).fillna("")
    risky = text.str.match(r"(?:\s*[=+\-@]|[\t\r])") & ~text.str.fullmatch(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*")
    return text.mask(risky.astype(bool), "'" + text)


def _write_workbook(frame: pd.DataFrame, untyped: set[str], path: Path) -> None:
    """`untyped` are the columns whose text stands for whatever it spells, as in a CSV file."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(frame) > _EXCEL_ROWS:
        raise InputError(f"An xlsx sheet holds {_EXCEL_ROWS} rows, not {len(frame)}. Write CSV or Parquet.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any, is_untyped: bool) -> Any:
        value = _for_workbook(value, is_untyped)
        if not isinstance(value, str):
            return value
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
        made.data_type = "s"
        return made

    sheet.append([cell(name.strip(), False) for name in frame.columns])
    flags = [name in untyped for name in frame.columns]
    for row in frame.itertuples(index=False, name=None):
        sheet.append(list(map(cell, row, flags)))
    book.save(path)


def _for_workbook(value: Any, is_untyped: bool) -> Any:
    if isinstance(value, str):
        is_exact = is_untyped and cells.is_number(value) and "," not in value
        if is_exact and value in (repr(float(value)), f"{float(value):.0f}"):
            return value if value.lstrip("-").isdigit() and len(value) > _EXCEL_DIGITS else float(value)
        return value or None
    if isinstance(value, np.ndarray | list | dict):
        return str(value)
    if pd.isna(value):
        return None
    value = value.item() if isinstance(value, np.bool_ | np.integer) else value
    if isinstance(value, int):
        return value if abs(value) < 10**_EXCEL_DIGITS else str(value)
    if isinstance(value, float | np.floating | Decimal):
        return value if math.isfinite(value) else str(value)
    is_moment = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return value if is_moment and getattr(value, "tzinfo", None) is None else str(value) or None
