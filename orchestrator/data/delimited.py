"""From a text file to a grid of text cells."""

import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from orchestrator.base import collector
from orchestrator.data import limits
from orchestrator.data.cells import TEXT
from orchestrator.data.config import DELIMITERS, DataConfig
from orchestrator.errors import InputError

_ALIGNED = "\x1f"  # stands for the run of spaces between aligned columns
_MARKS = [_ALIGNED, "\t", ";", "|", ","]  # a comma is last: beside another mark, commas are decimal marks or prose
_NO_DELIMITER = "\0"
_QUOTED = re.compile(r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"')
_HEAD = 1 << 20  # bytes, or characters
_MAX_CELL = 1 << 24  # characters
_BATCH = 100_000  # cells that are held as Python strings at a time


def read(path: Path, config: DataConfig, code_page: str | None) -> tuple[pd.DataFrame, str, str | None, list[str]]:
    """The grid, numbered from 1, its encoding, its delimiter or None for a single column, and notes for the user.

    `code_page` is what a file that is not Unicode is taken to be in, if not Windows-1252.
    """
    _require_size(path)
    data = path.read_bytes()
    encoding = config.encoding or _encoding(data, code_page or "cp1252", path)

    def opened() -> io.TextIOWrapper:
        file = io.TextIOWrapper(io.BytesIO(data), encoding)
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file

    try:
        given = config.delimiter
        delimiter = (
            DELIMITERS.get(given, given) if given else _delimiter(opened().read(_HEAD), config.header is not False)
        )
        notes: list[str] = []
        with collector.paused():
            grid = _grid(_rows(opened(), delimiter, path, notes), path)
    except UnicodeError as error:
        raise InputError(f"{path} is not text in {encoding}: {error}. Name another data.encoding.") from error
    return grid, encoding, delimiter, notes


def _require_size(path: Path) -> None:
    """Counts bytes, so that a file past a limit is never held in memory."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
        lines = _QUOTED.sub("", head.decode("latin-1")).replace("\r", "\n").split("\n")[:400]
        widths = [max(map(line.count, _MARKS)) + 1 for line in lines if line] or [1]
        columns = statistics.median_low(widths[:-1] or widths)
        ending = b"\n" if b"\n" in head else b"\r"
        rows = -1  # the header is no row
        for block in itertools.chain([head], iter(lambda: file.read(_HEAD), b"")):
            rows += block.count(ending)
            if rows > limits.MAX_ROWS or rows * columns > limits.MAX_VALUES or columns > limits.MAX_COLUMNS:
                break
    limits.require_shape(rows, columns, path)


def _encoding(data: bytes, code_page: str, path: Path) -> str:
    # Left free, the library takes ordinary Western text for other code pages, or for UTF-16, which always has NULs.
    wide = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"] if b"\0" in data else []
    found = from_bytes(data, cp_isolation=["utf_8", code_page, *wide], threshold=math.inf, preemptive_behaviour=False)
    if not found:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or {code_page}. Name its encoding, as in data.encoding=cp1251, or "
            "save it as CSV in UTF-8."
        )
    ranked = [name for match in found for name in match.could_be_from_charset]
    return "utf-8" if "utf_8" in ranked and not wide else ranked[0].replace("_", "-")  # no text is UTF-8 by chance


def _delimiter(head: str, has_header: bool) -> str | None:
    # The sniffer sees only the marks of each line. Quoted text and a lone number such as 1,5 would mislead it.
    head = _QUOTED.sub("x", head)
    head = re.sub(r"(?m)^ *[-+]?\d+(\.\d{3})*,\d+ *$", "", head) if has_header else head
    lines = [line.strip(" ") for line in head.split("\n", 100)[:100] if line.strip()]
    lines = [line if re.search("[,;|]", line) else re.sub(r"(?<=\S)  +(?=\S)", _ALIGNED, line) for line in lines]
    lines = [re.sub(f"[^{''.join(_MARKS)}]+", "x", line) for line in lines]
    # It wants nine lines in ten to agree, so a typical line is repeated to outweigh titles and short rows.
    typical = statistics.multimode(line.replace("x", "") for line in lines[len(lines) // 2 :])[:1]
    sniffer = csv.Sniffer()
    sniffer.preferred = _MARKS
    try:
        found = sniffer.sniff("\n".join(lines + typical * 20 * len(lines)), "".join(_MARKS)).delimiter
    except csv.Error:
        return None
    return " " if found == _ALIGNED else found


def _rows(file: Iterable[str], delimiter: str | None, path: Path, notes: list[str]) -> Iterator[list[str]]:
    taken: list[str] = []  # the lines of the current row
    number = 0

    def lines() -> Iterator[str]:
        for line in file:
            if "\0" in line:
                raise InputError(
                    f"Row {number + 1} of {path} has a NUL character, so the file is damaged or is not text. Save it "
                    "again, or name its data.encoding."
                )
            taken.append(line)
            yield line.replace("\t", " ").strip() + "\n" if delimiter == " " else line

    csv.field_size_limit(max(_MAX_CELL, csv.field_size_limit()))
    mark = delimiter or _NO_DELIMITER
    try:
        for row in csv.reader(lines(), delimiter=mark, skipinitialspace=True):
            if len(taken) > 1:
                list(csv.reader(taken, delimiter=mark, skipinitialspace=True, strict=True))
                if not notes and all(line.count(mark) >= len(row) - 1 for line in taken):
                    notes.append(
                        f"Row {number + 1} of {path} has a quoted cell over {len(taken)} lines, which look like rows. "
                        "If they are rows, close that quote."
                    )
            taken.clear()
            number += 1
            yield row
    except csv.Error as error:
        raise InputError(
            f"Row {number + 1} of {path} opens a quote that is not closed ({error}), so it would swallow the rows "
            'after it. Close the quote, and write a quote inside a cell as "".'
        ) from error


def _grid(rows: Iterator[list[str]], path: Path) -> pd.DataFrame:
    parts, count, width = [pd.DataFrame()], 0, 0
    while batch := list(itertools.islice(rows, max(200, _BATCH // max(width, 50)))):
        count, width = count + len(batch), max(width, *map(len, batch))
        limits.require_shape(count - 1, width, path)
        parts.append(pd.DataFrame([row + [""] * (width - len(row)) for row in batch], dtype=TEXT))
    grid = pd.concat(parts).fillna("")
    return grid.set_axis(range(1, count + 1)).set_axis(range(1, width + 1), axis=1)
