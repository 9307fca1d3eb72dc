"""How large a table may be. Each reader checks what it can know of the size before it reads the cells."""

from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.tracking import hardware

MAX_BYTES = 4 << 30
MAX_WORKBOOK_BYTES = 1 << 30  # unpacked
MAX_WORKBOOK_CELLS = 50_000_000  # with the empty ones to the left of a filled one
MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_NAMES = 10_000  # classes, or labels
MAX_VALUES = 1_000_000_000  # rows x columns, and rows x encoded features
MAX_REPEATED_TEXT, _TEXT_PER_BYTE = 256 << 20, 100  # characters: in any file, and for each unpacked byte
_BYTES_PER_CELL = 16  # at the least: the cell, its parsed value and its encoded one

REMEDY = "Use a part of it, or a data set of your own."


def require_bytes(size: int, limit: int, what: object) -> None:
    if size > limit:
        raise InputError(f"{what} is larger than the limit of {limit >> 30} GB. {REMEDY}")


def require_text(characters: int, unpacked: int, path: Path) -> None:
    """Parquet and xlsx store a repeated text once, and reading makes a copy for each cell."""
    if characters > max(MAX_REPEATED_TEXT, _TEXT_PER_BYTE * unpacked):
        raise InputError(
            f"{path} repeats long texts, which would take {characters / 2**30:.1f} GB once read. Remove that column."
        )


def require_shape(rows: int, columns: int, path: Path) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}. Remove some.")
    if rows > MAX_ROWS:
        raise InputError(f"{path} has more rows than the limit of {MAX_ROWS:,}. {REMEDY}")
    if rows * columns > MAX_VALUES:
        raise InputError(f"{path} has more cells than the limit of {MAX_VALUES:,}. {REMEDY}")
    if rows * columns * _BYTES_PER_CELL > hardware.granted_memory():
        raise InputError(f"The {rows:,} rows and {columns:,} columns of {path} do not fit in memory. {REMEDY}")
