"""From a file, as people save it, to a Sheet of named columns.

Parquet names its columns itself. A workbook, or a text file (delimited.py), gives a grid of cells, in which the header
has to be found among titles and empty rows. Cells keep their stored types here; parsing.py gives them meaning.
"""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from orchestrator.data import delimited, limits
from orchestrator.data.cells import MISSING, NO_VALUE, CellError, Column, is_number, loose, plain
from orchestrator.data.config import DELIMITERS, DataConfig
from orchestrator.errors import InputError, choices

_PROBLEMS_SHOWN = 50

IN_MEMORY = Path("the DataFrame")  # what messages call it

_Columns = dict[int, dict[int, Any]]  # by column, then by row: a cell far from the others costs no more than any

_HEAD = 200  # rows, among which the header is looked for
_PADDING = " \t\xa0\x1a\ufeff"


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}  # in order, each once

    def add(self, message: str) -> None:
        self._found[message] = None

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """An InputError ends the block, and is kept for `check`."""
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def check(self) -> None:
        found = list(self._found)
        if len(found) == 1:
            raise InputError(found[0])
        if found:
            more = f"\nand {len(found) - _PROBLEMS_SHOWN} more." * (len(found) > _PROBLEMS_SHOWN)
            raise InputError("\n- ".join([f"{len(found)} problems:", *found[:_PROBLEMS_SHOWN]]) + more)


@dataclass
class Sheet:
    path: Path
    frame: pd.DataFrame  # indexed by the row's number in the file
    form: str  # what the file was taken to be
    problems: Problems  # shared by the sheets that are read together
    encoding: str | None = None
    delimiter: str | None = None
    has_header: bool = True
    decimal: str | None = None  # the mark of its numbers, where that is known
    skipped: int = 0  # rows with no target, which are no longer in `frame`
    notes: list[str] = field(default_factory=list)

    def find(self, name: str, why: str) -> str:
        """The column that `name` means."""
        if name in self.frame.columns:
            return name
        if not self.has_header and numbered(name) in self.frame.columns:
            return numbered(name)
        for same in (plain, loose):
            found = [column for column in self.frame.columns if same(column) == same(name)]
            if len(found) == 1:
                return found[0]
        names = [column for column in self.frame.columns if column.strip()]
        remedy = " data.encoding, data.delimiter and data.header change that." if self.encoding else ""
        raise InputError(
            f"{self.path} has no column {name!r}, {why}. {choices(name, names)} It was read as {self.form}.{remedy}"
        )

    def find_all(self, names: Iterable[str | None], why: str) -> list[str]:
        """Those that are there. Each of the others is added to `problems`."""
        found = []
        for name in filter(None, names):
            with self.problems.gathered():
                found.append(self.find(name, why))
        return found

    def column(self, name: str) -> Column:
        return Column(self.frame[name], self.path)

    def __str__(self) -> str:
        mark = ", decimal commas" if self.decimal == "," else ""
        rows, width = len(self.frame) + self.skipped, len(self.frame.columns)
        return f"Read {self.path} as {self.form}{mark}: {rows:,} rows, {width:,} column{'s' * (width > 1)}."


def read(
    name: str | Path,
    config: DataConfig,
    problems: Problems,
    expected: Sequence[str] = (),
    code_page: str | None = None,
) -> Sheet:
    """Raises what stops the reading, and adds to `problems` what does not.

    `expected` are names that the caller will ask for, which tell a header from a title or a row of data.
    """
    path = Path(name).expanduser()
    if not path.is_file():
        sweep = " To run each of several files, add -m." if "," in str(name) else ""
        raise InputError(f"{path} is not a file. Give the path of a CSV, TSV, Parquet or xlsx table.{sweep}")
    limits.require_bytes(path.stat().st_size, limits.MAX_BYTES, path)
    try:
        sheet = _read(path, config, problems, expected, code_page, is_test=name == config.test_path != config.path)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. {limits.REMEDY}") from error
    except Exception as error:  # the libraries raise many kinds for a damaged file
        raise InputError(
            f"Could not read {path} as a table: {str(error).strip()}. Check that place, or save it again."
        ) from error
    if config.sheet and name == config.path and not sheet.form.startswith("xlsx"):
        sheet.notes.append(f"data.sheet has no effect, because {path} is not a workbook.")
    if sheet.frame.empty:
        raise InputError(f"{path} has no rows below its header.")
    return sheet


def _read(
    path: Path, config: DataConfig, problems: Problems, expected: Sequence[str], code_page: str | None, is_test: bool
) -> Sheet:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1":
        return from_frame(_parquet(path), problems, path, "Parquet")
    if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is an old Excel file or is compressed. Save it as xlsx or CSV, or unpack it.")
    if start == b"PK\x03\x04":
        # data.sheet is meant for the training file, so a test file's only sheet may have another name.
        grid, title = _workbook(path, config.sheet, expected, or_only=is_test)
        sheet = Sheet(path, grid, f"xlsx, sheet {title!r}", problems)
    else:
        grid, encoding, delimiter, notes = delimited.read(path, config, code_page)
        words = {mark: f"{word}s" for word, mark in reversed(DELIMITERS.items())}
        division = f"divided by {words.get(delimiter, repr(delimiter))}" if delimiter else "undivided"
        sheet = Sheet(path, grid, f"{encoding} text, {division}", problems, encoding, delimiter, notes=notes)
    _name_columns(sheet, config.header, expected)
    return sheet


def _parquet(path: Path) -> pd.DataFrame:
    with parquet.ParquetFile(path) as file:
        stored = file.metadata
        limits.require_shape(stored.num_rows, len(file.schema_arrow), path)
        unpacked = sum(stored.row_group(n).total_byte_size for n in range(stored.num_row_groups))
        limits.require_bytes(unpacked, 2 * limits.MAX_BYTES, f"Unpacked, {path}")
        limits.require_text(_text_length(path, file.schema_arrow), unpacked, path)
        # As floats, the long ids of a column with gaps would lose digits.
        return file.read().to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}.get)


def _text_length(path: Path, schema: pa.Schema) -> int:
    """Read as dictionaries, texts are not repeated."""
    kinds = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    names = [field.name for field in schema if field.type in kinds or pa.types.is_dictionary(field.type)]
    with parquet.ParquetFile(path, read_dictionary=names) as file:
        columns = (column for batch in file.iter_batches(columns=names) for column in batch.columns)
        texts = (one for one in columns if pa.types.is_dictionary(one.type) and one.type.value_type in kinds)
        return sum(pc.sum(pc.binary_length(one.dictionary).take(one.indices)).as_py() or 0 for one in texts)


def from_frame(frame: pd.DataFrame, problems: Problems, path: Path = IN_MEMORY, form: str = "a DataFrame") -> Sheet:
    """The frame is not changed. A named index becomes a column."""
    limits.require_shape(len(frame), len(frame.columns), path)
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{path} has several columns named {name!r}. Rename all but one.")
    return Sheet(path, frame, form, problems)


def _workbook(path: Path, wanted: str | None, expected: Sequence[str], or_only: bool) -> tuple[pd.DataFrame, str]:
    """The grid, numbered from 1, and the sheet's name.

    Of several sheets, the only one with the `expected` columns needs no naming. With `or_only`, a single sheet will do
    under any name.
    """
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
    limits.require_bytes(unpacked, limits.MAX_WORKBOOK_BYTES, f"Unpacked, {path}")
    with _opened_book(path, values=True) as book:
        name = _chosen_sheet(book, wanted, expected, or_only, path)
        columns, valueless = _book_values(book[name], path)
    text = sum(len(cell) for column in columns.values() for cell in column.values() if isinstance(cell, str))
    limits.require_text(text, unpacked, path)
    if valueless:
        with _opened_book(path, values=False) as book:
            for cell in _book_cells(book[name], path):
                if cell.data_type == "f" and (cell.row, cell.column) in valueless:
                    columns.setdefault(cell.column, {})[cell.row] = CellError(NO_VALUE, cell.coordinate)
    rows = sorted(set().union(*columns.values()))
    limits.require_shape(len(rows), len(columns), path)
    return pd.DataFrame(columns, rows, sorted(columns), dtype=object).fillna(""), name


@contextmanager
def _opened_book(path: Path, values: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles and extensions that would be lost on saving
        with closing(load_workbook(file, read_only=True, data_only=values, keep_links=False)) as book:
            yield book


def _book_cells(sheet: Any, path: Path) -> Iterator[Any]:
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


def _chosen_sheet(book: Any, wanted: str | None, expected: Sequence[str], or_only: bool, path: Path) -> str:
    filled = [sheet.title for sheet in book.worksheets if not all(_is_blank(c.value) for c in _book_cells(sheet, path))]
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


def _book_values(sheet: Any, path: Path) -> tuple[_Columns, set[tuple[int, int]]]:
    """The cells, and the places of those that are stored without a value: they are only styled, or are formulas."""
    columns: _Columns = {}
    valueless = set()
    for cell in _book_cells(sheet, path):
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


def numbered(position: object) -> str:
    """The name of a column in a file with no header."""
    return f"column_{position}"


def _name_columns(sheet: Sheet, header: bool | int | None, expected: Sequence[str]) -> None:
    """Replace the sheet's grid by the rows under their names.

    An unnamed column before the named ones is an index; it is kept under a name of spaces.
    """
    grid, filled = _without_empty_rows(sheet.frame)
    path = sheet.path
    if grid.empty:
        raise InputError(f"{path} is empty.")
    if header is False:
        sheet.frame, sheet.has_header = _numbered_columns(grid, filled, path), False
        sheet.form += f", no header, from row {sheet.frame.index[0]}"
        return
    if type(header) is int:
        if header not in grid.index:
            raise InputError(f"Row {header} of {path}, named by data.header, is empty. Rows are numbered from 1.")
        at = grid.index.get_loc(header)
    else:
        at = _header_row(grid, filled, expected, header is True, path)
    sheet.frame = _below(sheet, grid, filled, at)
    sheet.form += f", header in row {grid.index[at]}"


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
    if at and _is_above_row_names(grid, filled, at - 1):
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
    return not is_number(name) and all(loose(row[column]) != name for row in _rows_below(grid, at))


def _rows_below(grid: pd.DataFrame, at: int) -> list[list[str]]:
    """The next few, without the copies of the header that joined files have."""
    own, *rows = ([str(cell).strip() for cell in row] for row in grid.iloc[at : at + _HEAD].to_numpy(object))
    return [row for row in rows if row != own]


def _holds_data(grid: pd.DataFrame, at: int) -> bool:
    """Does the row look like those below it?"""
    names, rows = _names(grid, at), _rows_below(grid, at)
    numeric, repeated, foreign = [], 0, 0
    for name, *below in zip(names, *rows):
        present = [cell for cell in below if cell.lower() not in MISSING]
        if not present or not name:
            continue
        if sum(map(_starts_as_number, present)) * 2 > len(present) and name not in present:
            if not _starts_as_number(name) and name.lower() not in MISSING:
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


def _is_above_row_names(grid: pd.DataFrame, filled: np.ndarray, at: int) -> bool:
    """R gives each row a name of its own, and none to that column, so its header is one cell short of every row."""
    names = grid.iloc[at + 1 :, 0]
    is_short = filled[at, :-1].all() and not filled[at, -1] and filled[at + 1 :, -1].all()
    return bool(is_short and grid.shape[1] > 2 and names.dtype != object and names.is_unique)


def _below(sheet: Sheet, grid: pd.DataFrame, filled: np.ndarray, at: int) -> pd.DataFrame:
    names, path, problems = _names(grid, at), sheet.path, sheet.problems
    if _is_above_row_names(grid, filled, at):
        names = ["", *names[:-1]]
        sheet.notes.append(
            f"The header of {path} is one cell short, so the first column is skipped as R's row names. If it holds "
            "data, give every column a name."
        )
    body, filled = grid.iloc[at + 1 :], filled[at + 1 :]
    named = pd.Series({n: plain(name) for n, name in enumerate(names) if name}, dtype=object)
    first_named = min(named.index, default=len(names))
    unnamed = [n for n, name in enumerate(names) if not name and filled[:, n].any()]
    dropped = np.zeros(len(body), bool)
    for n in (n for n in unnamed if n > first_named):
        problems.add(
            f"Row {body.index[filled[:, n].argmax()]} of {path} has a value in column {grid.columns[n]}, which has no "
            f"name in the header (row {grid.index[at]}). Name that column, or put quotes around values that hold the "
            "delimiter."
        )
        if filled[:, n].mean() < 0.5:  # these rows are shifted, and their other cells would give false alarms
            dropped |= filled[:, n]
    distinct = named.drop_duplicates().index
    for name in named[named.duplicated(keep=False)]:
        problems.add(f"{path} has several columns named {name!r} in row {grid.index[at]}. Rename all but one.")
    kept = {" " * count: n for count, n in enumerate(unnamed) if n < first_named}
    kept |= {names[n]: n for n in distinct}
    # Files that were joined repeat their header.
    again = np.ones(len(body), bool)
    for n in distinct:
        if again.any():
            again &= (body.iloc[:, n] == grid.iat[at, n]).to_numpy(bool)
    body = body.iloc[:, list(kept.values())].set_axis(list(kept), axis=1)
    return body[~(dropped | again)] if (dropped | again).any() else body
