"""A column's cells, sorted by how they are stored: missing, typed numbers, typed dates, and text."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

TEXT = "string[pyarrow]"
NO_VALUE = "a formula with no stored value"
MISSING = {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "(null)", "none", "nil"}
MISSING |= {"missing", "?", "-", "--", "---", "\u2013", "\u2014", ".", "..", "\\n", "(blank)", "#null!"}


@dataclass(frozen=True)
class CellError:
    """A spreadsheet's cell that shows an error such as #DIV/0!, or was never calculated."""

    text: str
    place: str

    def __str__(self) -> str:
        return "" if self.text == NO_VALUE else self.text


def plain(name: str) -> str:
    """A name without its case, padding or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").casefold().split())


def loose(name: str) -> str:
    return plain(name.replace("_", " "))


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*", text) is not None


def as_text(cells: pd.Series) -> pd.Series:
    """Also for cells that hold lists or bytes."""
    return (cells.map(str, na_action="ignore") if cells.dtype == object else cells).astype(TEXT)


def all_match(text: pd.Series, pattern: str) -> bool:
    """The first cells rule most columns out at no cost."""
    return all(part.str.fullmatch(pattern).all() for part in (text.iloc[:50], text.iloc[50:]))


def _present(cells: pd.Series) -> pd.Series:
    text = as_text(cells.dropna()).str.strip().str.replace("\u2212", "-")
    if text.str.contains("[\uff10-\uff19]").any():  # full-width digits, as East Asian keyboards type them
        text = text.mask(text.str.fullmatch("[-+.,0-9\uff0b-\uff0e\uff10-\uff19]+"), text.str.normalize("NFKC")).astype(
            TEXT
        )
    return text[~text.str.lower().isin(MISSING)]


def _storage(kind: type) -> str:
    if issubclass(kind, bool | np.bool_):
        return "flag"
    if issubclass(kind, numbers.Real | Decimal):
        return "number"
    if issubclass(kind, datetime.date | np.datetime64):
        return "date"
    if issubclass(kind, datetime.timedelta):
        return "duration"
    return "error" if kind is CellError else "text"


@dataclass(frozen=True)
class Categories:
    column: "Column"
    codes: np.ndarray  # each row's place in `keys`, or -1 if it is missing
    keys: pd.Index  # the distinct values without case, padding or a trailing ".0"
    spellings: pd.Index  # each as it was first written, without padding
    written: pd.Series  # every distinct cell as it stands, indexed by its code


class Column:
    """Every Series here holds some of the cells, and is indexed by their positions in the column."""

    def __init__(self, cells: pd.Series, path: Path) -> None:
        self.name, self.path, self.rows = str(cells.name), path, cells.index
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = pd.Series(np.asarray(cells))
        self.cells = cells.reset_index(drop=True)

    def __len__(self) -> int:
        return len(self.cells)

    def __str__(self) -> str:
        return f"column {self.name!r} of {self.path}"

    def at(self, position: int) -> str:
        """The start of a message about one cell."""
        return f"Row {self.rows[position]}, {self}, is {str(self.cells[position]).strip()[:80]!r}"

    @cached_property
    def _by_storage(self) -> dict[str, pd.Series]:
        cells = self.cells.dropna() if self.cells.hasnans else self.cells
        if cells.dtype == object:
            kinds = cells.map(type)
            storages = kinds.map({kind: _storage(kind) for kind in kinds.unique()})
            if (storages == "duration").any():
                cells = cells.map(lambda cell: cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell)
                storages = storages.replace("duration", "number")
            return {storage: cells[storages == storage] for storage in storages.unique()}
        if types.is_bool_dtype(cells):
            return {"flag": cells}
        if types.is_datetime64_any_dtype(cells):
            return {"date": cells}
        if cells.dtype.kind == "m":  # NumPy's durations or Arrow's
            return {"number": cells.dt.total_seconds()}
        return {"number" if types.is_numeric_dtype(cells) else "text": cells}

    def stored_as(self, storage: str) -> pd.Series:
        """`storage` is number, date, flag, error or text."""
        found = self._by_storage.get(storage)
        return self.cells[:0] if found is None else found

    @cached_property
    def text(self) -> pd.Series:
        """The text cells that are not missing, stripped."""
        return _present(self.stored_as("text"))

    @cached_property
    def bare_numbers(self) -> np.ndarray | None:
        """The values, if this is text and every cell is empty or a number as programs write it. This is quick."""
        if self.cells.dtype != TEXT:
            return None
        text = pa.array(self.cells)
        try:
            text[:50].filter(pc.not_equal(text[:50], "")).cast(pa.float64())  # a failing cast still visits every cell
            return np.array(pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()))
        except pa.ArrowInvalid:
            return None

    @property
    def categories(self) -> Categories:
        errors = self.stored_as("error").index
        raw, distinct = pd.factorize(as_text(self.cells.drop(errors) if len(errors) else self.cells))
        text = _present(pd.Series(distinct)).str.replace(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", regex=True)
        keys = text if text.str.fullmatch(r"[ -~]*").all() else text.str.normalize("NFKC").astype(TEXT)
        merged, keys = pd.factorize(keys.str.replace(r"\s+", " ", regex=True).str.lower())
        code_of = np.full(len(distinct) + 1, -1)  # the last is for factorize's -1
        code_of[text.index] = merged
        codes = np.full(len(self), -1)
        codes[self.cells.index.drop(errors)] = code_of[raw]
        first = np.unique(merged, return_index=True)[1]
        return Categories(self, codes, keys, pd.Index(text.iloc[first]), pd.Series(distinct, code_of[:-1]))


def column_of(texts: Iterable[str]) -> Column:
    return Column(pd.Series(list(texts), dtype=TEXT), Path())
