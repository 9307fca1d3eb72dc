"""Reading a table as people save it. Cells keep their stored types here; the other modules give them meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from orchestrator.data import delimited, header, limits, workbooks
from orchestrator.data.cells import Column, loose, plain
from orchestrator.data.config import DELIMITERS, DataConfig
from orchestrator.data.problems import Problems
from orchestrator.errors import InputError, choices

IN_MEMORY = Path("the DataFrame")  # what messages call it


@dataclass
class Sheet:
    path: Path
    frame: pd.DataFrame  # indexed by the row's number in the file
    form: str  # what the file was taken to be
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
        if not self.has_header and header.numbered(name) in self.frame.columns:
            return header.numbered(name)
        for same in (plain, loose):
            found = [column for column in self.frame.columns if same(column) == same(name)]
            if len(found) == 1:
                return found[0]
        names = [column for column in self.frame.columns if column.strip()]
        remedy = " data.encoding, data.delimiter and data.header change that." if self.encoding else ""
        raise InputError(
            f"{self.path} has no column {name!r}, {why}. {choices(name, names)} It was read as {self.form}.{remedy}"
        )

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
    """Raises what stops the reading, and adds to `problems` what does not. See `header.named` for `expected`."""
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
        return from_frame(_parquet(path), path, "Parquet")
    if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is an old Excel file or is compressed. Save it as xlsx or CSV, or unpack it.")
    if start == b"PK\x03\x04":
        # data.sheet is meant for the training file, so a test file's only sheet may have another name.
        grid, title = workbooks.read(path, config.sheet, expected, or_only=is_test)
        sheet = Sheet(path, grid, f"xlsx, sheet {title!r}")
    else:
        text = delimited.read(path, config, code_page)
        words = {mark: f"{word}s" for word, mark in reversed(DELIMITERS.items())}
        division = f"divided by {words.get(text.delimiter, repr(text.delimiter))}" if text.delimiter else "undivided"
        form = f"{text.encoding} text, {division}"
        sheet = Sheet(path, text.grid, form, text.encoding, text.delimiter, notes=text.notes)
    sheet.frame, row = header.named(sheet.frame, config.header, expected, path, problems)
    sheet.has_header = row is not None
    sheet.form += f", header in row {row}" if row else f", no header, from row {sheet.frame.index[0]}"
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


def from_frame(frame: pd.DataFrame, path: Path = IN_MEMORY, form: str = "a DataFrame") -> Sheet:
    """The frame is not changed. A named index becomes a column."""
    limits.require_shape(len(frame), len(frame.columns), path)
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    frame = frame.set_axis([str(name) for name in frame.columns], axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{path} has several columns named {name!r}. Rename all but one.")
    return Sheet(path, frame, form)
