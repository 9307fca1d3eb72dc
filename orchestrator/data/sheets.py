"""Reading and writing tables as people save them. Cells stay text here; cells.py gives them meaning."""

import codecs
import csv
import io
import itertools
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from orchestrator.data import cells
from orchestrator.errors import InputError, choices
from orchestrator.files import whole_file

MAX_BYTES = 4 << 30
MAX_COLUMNS = 10_000
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_SAMPLE_ROWS = 200
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_EXCEL_ROWS = 1_048_575
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def plain(name: str) -> str:
    """A name without its case, padding or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").casefold().split())


@dataclass
class Sheet:
    path: Path
    frame: pd.DataFrame  # indexed by the row's number in the file
    delimiter: str = ","

    def find(self, name: str, why: str) -> str:
        """The column that `name` means."""
        for same in (str, plain, lambda text: plain(text.replace("_", " "))):
            found = [column for column in self.frame.columns if same(column) == same(name)]
            if len(found) == 1:
                return found[0]
        raise InputError(f"{self.path} has no column {name!r}, {why}. {choices(name, list(self.frame.columns))}")


def read(name: str, sheet: str | None = None) -> Sheet:
    path, delimiter = Path(name).expanduser(), ","
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a CSV, TSV, Parquet or xlsx table.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_BYTES >> 30} GB. Use a part of it, or a data set of your own."
        )
    try:
        with path.open("rb") as file:
            start = file.read(1 << 20)
        if start.startswith(b"PAR1"):
            frame = _parquet(path)
        elif start.startswith(b"PK\x03\x04"):
            frame = _with_header(_workbook(path, sheet), path)
        elif start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise InputError(f"{path} is an old Excel file or is compressed. Save it as xlsx or CSV, or unpack it.")
        else:
            grid, delimiter = _text(path, start)
            frame = _with_header(grid, path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Could not read {path} as a table: {str(error).strip()}. Check that place, or save it again."
        ) from error
    if frame.empty:
        raise InputError(f"{path} has no rows below its header.")
    _require_width(len(frame.columns), path)
    _refuse_totals(frame, path)
    return Sheet(path, frame, delimiter)


def _require_width(columns: int, path: Path) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns} columns, and the limit is {MAX_COLUMNS}. Remove some.")


def _refuse_totals(frame: pd.DataFrame, path: Path) -> None:
    """A sheet's last row often sums the others, under a word such as "Total" or under none."""
    last = [plain(str(cell)).rstrip(":") for cell in frame.iloc[-1]]
    summed = any(cell in _TOTALS and (frame.iloc[:, n] == frame.iat[-1, n]).sum() == 1 for n, cell in enumerate(last))
    if not summed and 5 < len(frame) < _EXCEL_ROWS // 10:
        numeric = [frame.iloc[:, n] for n, cell in enumerate(last) if cells.is_number(cell)][:5]
        columns = [
            pd.to_numeric(c.astype(cells.TEXT).str.replace(",", "."), errors="coerce").astype(float) for c in numeric
        ]
        sums = [c.nunique() > 4 and abs(c.iloc[:-1].sum() - c.iloc[-1]) < 1e-6 * abs(c.iloc[-1]) for c in columns]
        summed = sum(sums) >= 2
    if summed:
        raise InputError(f"Row {frame.index[-1]} of {path} looks like a total of the rows above it. Remove that row.")


def _parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path)
    frame = frame.reset_index() if any(frame.index.names) else frame
    frame.columns, frame.index = [str(column) for column in frame.columns], pd.RangeIndex(1, len(frame) + 1)
    return frame


def _workbook(path: Path, sheet: str | None) -> pd.DataFrame:
    with path.open("rb") as file:
        found = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    filled = {name: grid for name, grid in found.items() if not grid.empty}
    if not filled:
        raise InputError(f"{path} is empty.")
    if len(filled) > 1 and sheet not in filled:
        raise InputError(f"{path} has several sheets, so name one with data.sheet. {choices(sheet, list(filled))}")
    grid = filled[sheet] if len(filled) > 1 else next(iter(filled.values()))
    grid.index += 1
    return grid.astype(cells.TEXT).fillna("")


def _text(path: Path, start: bytes) -> tuple[pd.DataFrame, str]:
    marked = [encoding for mark, encoding in _MARKS.items() if start.startswith(mark)]
    if not marked and start[:200].count(b"\0") > len(start[:200]) // 4:
        marked = ["utf-16-le" if start[1:2] == b"\0" else "utf-16-be"]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            return _parse(path, encoding, start.decode(encoding, errors="ignore"))
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")


def _parse(path: Path, encoding: str, sample: str) -> tuple[pd.DataFrame, str]:
    if not sample.strip():
        raise InputError(f"{path} is empty.")

    if "\0" in sample:
        line = sample.count("\n", 0, sample.index("\0")) + 1
        raise InputError(
            f"Row {line} of {path} has a NUL character, so the file is damaged or is not text. Save it again."
        )

    def widths(delimiter: str) -> list[int]:
        rows = csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter, skipinitialspace=True)
        return [len(row) for row in itertools.islice(rows, _SAMPLE_ROWS) if any(cell.strip() for cell in row)]

    def regularity(delimiter: str) -> float:
        counts = Counter(width for width in found[delimiter] if width > 1)
        return max(counts.values(), default=0) / max(len(found[delimiter]), 1)

    # A comma comes last: where another mark divides the rows as evenly, commas are decimal marks or prose.
    found = {delimiter: widths(delimiter) for delimiter in "\t;|,"}
    delimiter = max(found, key=lambda mark: regularity(mark) * (0.9 if mark == "," else 1))
    header_has_it = regularity(delimiter) > 0.4 and (delimiter != "," or _comma_in_header(sample))
    delimiter = delimiter if header_has_it else ";"  # a single column
    width = max(found[delimiter], default=1)
    _require_width(width, path)
    with path.open(encoding=encoding, newline=None) as file:
        chunks = pd.read_csv(
            file, sep=delimiter, header=None, names=range(width + 1), dtype=cells.TEXT, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True, chunksize=max(1, 2_000_000 // width),
        )  # fmt: skip
        grid = pd.concat(list(chunks)).fillna("")
    grid.index += 1
    return grid, delimiter


def _comma_in_header(sample: str) -> bool:
    """Or are the commas those of one column of decimal numbers?"""
    lines = [line for line in sample.splitlines()[:_SAMPLE_ROWS] if "," in line]
    return not all(line.count(",") == 1 and cells.is_number(line) for line in lines)


def _with_header(grid: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Find the header below any title, and drop empty rows and columns."""
    filled = pd.DataFrame({n: grid[n].str.strip(" \t\xa0\x1a\ufeff") != "" for n in grid.columns}).astype(bool)
    used = filled.any(axis=1) & ~grid[0].str.startswith("```").astype(bool)
    grid, filled = grid[used], filled[used]
    if grid.empty:
        raise InputError(f"{path} is empty.")
    counts = filled.head(_SAMPLE_ROWS).sum(axis=1)
    usual = counts.quantile(0.75, interpolation="higher")
    # A header names every column, except perhaps an index; a title has a cell or two.
    at = counts.index[counts >= (usual - 1 if usual > 3 else usual)][0]
    names = {n: str(grid.at[at, n]).strip() for n in grid.columns}
    if all(cells.is_number(name) for name in names.values() if name) and any(
        "." in name or "," in name for name in names.values()
    ):
        raise InputError(f"Row {at} of {path} holds numbers where the header should be. Add a row of column names.")
    body, filled = grid.loc[at + 1 :], filled.loc[at + 1 :]
    named = [n for n in grid.columns if names[n]]
    for n in grid.columns:
        if n > named[0] and not names[n] and filled[n].any():
            raise InputError(
                f"Row {filled[n].idxmax()} of {path} has a value in column {n + 1}, which has no name in the header "
                f"(row {at}). Name that column, or put quotes around values that hold the delimiter."
            )
    repeated = [name for name, count in Counter(plain(names[n]) for n in named).items() if count > 1]
    if repeated:
        raise InputError(f"{path} has several columns named {repeated[0]!r} in row {at}. Rename all but one.")
    kept = [n for n in grid.columns if names[n] or filled[n].any()][-len(named) - 1 :]
    again = (body[named[0]] == grid.at[at, named[0]]) & (body[named[-1]] == grid.at[at, named[-1]])  # joined files
    return body.loc[~again.astype(bool), kept].set_axis([names[n] for n in kept], axis=1)


def _as_text(column: pd.Series) -> pd.Series:
    """With an apostrophe before whatever a spreadsheet would run as a formula."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    text = column.astype(cells.TEXT).fillna("")
    risky = text.str.match(r"\s*[=+\-@]|[\t\r]") & ~text.str.fullmatch(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*")
    return text.mask(risky.astype(bool), "'" + text)


def write(source: Sheet, added: dict[str, Any], path: Path, decimal: str) -> None:
    """The source's rows and columns with the `added` columns, in the format of `path`'s suffix."""
    frame, suffix = source.frame.assign(**added), path.suffix.lower()
    with whole_file(path) as temporary:
        if suffix == ".parquet":
            frame.to_parquet(temporary, index=False)
        elif suffix == ".xlsx":
            _write_workbook(frame, temporary)
        else:
            safe = frame.apply(_as_text).set_axis(list(_as_text(pd.Series(frame.columns))), axis=1)
            delimiter = "\t" if suffix == ".tsv" else "," if source.delimiter == "\t" else source.delimiter
            safe.to_csv(temporary, sep=delimiter, decimal=decimal, index=False)


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(frame) > _EXCEL_ROWS:
        raise InputError(f"An xlsx sheet holds {_EXCEL_ROWS} rows, not {len(frame)}. Write CSV or Parquet.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        if cells.is_number(value) and "," not in value and value in (repr(float(value)), f"{float(value):.0f}"):
            return float(value)
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
        made.data_type = "s"
        return made

    for row in itertools.chain([frame.columns], frame.itertuples(index=False)):
        sheet.append([cell(value) for value in row])
    book.save(path)
