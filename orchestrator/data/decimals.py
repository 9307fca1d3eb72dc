"""Numbers written under either decimal mark."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from orchestrator.data.cells import TEXT, Column, all_match
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError

_SPACES = " \xa0\u202f\u2009'\u2019"
_WORDS = {".": "point", ",": "comma"}


def _pattern(mark: str, other: str) -> str:
    whole = rf"[1-9]\d{{0,2}}(?:(?:[{other}]\d\d)*[{other}{_SPACES}]\d{{3}})+|\d+"
    number = rf"[-+]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"
    return number.replace(r"\d", "[0-9]")  # some engines take the digits of every script for \d


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
ANY_NUMBER = f"(?:{_NUMBER['.']}|{_NUMBER[',']})"


def _fitting(text: pd.Series) -> list[str]:
    """The marks under which every cell is a number."""
    return [mark for mark, pattern in _NUMBER.items() if all_match(text, pattern)]


def _shown_by(column: Column) -> str | None:
    """The mark, if the column's numbers can be read under only one."""
    if column.cells.dtype == TEXT and not column.cells.str.contains("[.,]").any():
        return None
    if column.bare_numbers is not None and _has_plain_point(column):
        return "."
    marks = _fitting(column.text) if len(column.stored_as("text")) else []
    return marks[0] if len(marks) == 1 else None


def _has_plain_point(column: Column) -> bool:
    """Does an early cell have a point that cannot separate thousands? If not, every cell has to be looked at."""
    head = column.cells.iloc[:50]
    return any("." in cell and not re.fullmatch(_NUMBER[","], cell) for cell in head.dropna())


@dataclass
class Reader:
    """Reads a sheet's numeric columns, each by its own cells.

    Only a column in which every number could be read both ways, like 1,234, needs more. Other columns can then lift
    the refusal, which is noted, if they all agree. They never overrule a reading that would hold without them.
    """

    sheet: Sheet
    option: str  # data.decimal
    used: list[str]  # the columns that are read as numbers
    trained: str | None = None  # the mark of the training file, if that had the same delimiter

    @property
    def given(self) -> str | None:
        return {"point": ".", "comma": ","}.get(self.option)

    @cached_property
    def witness(self) -> tuple[str, str] | None:
        """The mark that the unambiguous columns agree on, and one of them."""
        shown = self._marks_shown(self.used)
        if not shown:
            # An unused column may hold anything, such as the list 1,2. It counts only for the file's customary mark.
            shown = self._marks_shown(list(self.sheet.frame.columns.difference(self.used)))
            if "," in shown and self.sheet.delimiter != ";":
                return None
        return next(iter(shown.items())) if len(shown) == 1 else None

    def _marks_shown(self, names: list[str]) -> dict[str, str]:
        shown: dict[str, str] = {}
        for name in names:
            if mark := _shown_by(self.sheet.column(name)):
                shown.setdefault(mark, name)
        return shown

    def mark(self) -> str | None:
        """The sheet's decimal mark, for numbers that are written beside its own."""
        if self.given or self._is_mixed:
            return self.given
        return self.witness[0] if self.witness else self.trained

    @cached_property
    def _is_mixed(self) -> bool:
        """Was 1.234 read as a little over one, although another column seems to have decimal commas? It is noted."""
        if not self.witness or self.witness[0] == "." or not self._points_are_decimal():
            return False
        pointed = [name for name in self.used if self.sheet.column(name).text.str.contains(".", regex=False).any()]
        doubtful = [name for name in pointed if len(_fitting(self.sheet.column(name).text)) == 2]
        if doubtful:
            self.sheet.notes.append(
                f"The points in {doubtful} are read as decimal marks, although column {self.witness[1]!r} seems to "
                "have decimal commas. If they separate thousands, add data.decimal=comma."
            )
        return bool(doubtful)

    def numbers(self, column: Column, otherwise: str = "") -> np.ndarray:
        """Float64, with NaN for missing. `otherwise` is advice for a column that is not meant to be numbers."""
        values = np.full(len(column), np.nan)
        for storage in ("number", "flag"):
            if len(typed := column.stored_as(storage)):
                values[typed.index] = typed.to_numpy(np.float64)
        if len(dates := column.stored_as("date")):
            raise InputError(f"{column.at(dates.index[0])}, a date among numbers. Correct it. {otherwise}".strip())
        if column.bare_numbers is not None and (self._points_are_decimal() or _has_plain_point(column)):
            values = column.bare_numbers
        elif len(column.stored_as("text")):
            values[column.text.index] = self._parsed(column, otherwise)
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(f"{column.at(int(huge.argmax()))}: infinity, or too large. Correct it, or leave it empty.")
        return values

    def _points_are_decimal(self) -> bool:
        """Where commas do not divide the cells, the file may come from where 1.234 is over a thousand."""
        return self.given == "." if self.given else self.sheet.delimiter in (",", " ", None)

    def _parsed(self, column: Column, otherwise: str) -> np.ndarray:
        text = column.text
        marks = _fitting(text)
        if not marks:
            bad = text[~max((text.str.fullmatch(pattern) for pattern in _NUMBER.values()), key=pd.Series.sum)]
            total = len(text) + len(column.stored_as("number"))
            more = "".join(f"; row {column.rows[at]} is {cell[:40]!r}" for at, cell in bad.iloc[1:5].items())
            raise InputError(
                f"{column.at(bad.index[0])}, which is not a plain number ({len(bad)} of {total} cells are not"
                f"{more}). Write numbers without units or words, and with one decimal mark. {otherwise}".strip()
            )
        mark = marks[0] if len(marks) == 1 else self._settled(column)
        grouping = f"[{',' if mark == '.' else '.'}{_SPACES}]"
        digits = text.str.replace(grouping, "", regex=True).str.replace(",", ".").str.removeprefix("+")
        return digits.astype("float64[pyarrow]").to_numpy(np.float64)

    def _settled(self, column: Column) -> str:
        marked = column.text[column.text.str.contains("[.,]")]
        if self.given or marked.empty:
            return self.given or "."
        at, cell = marked.index[0], marked.iloc[0]
        sign = "," if marked.str.contains(",", regex=False).any() else "."
        if sign == "." and self._points_are_decimal():
            return "."
        mark = self.witness[0] if self.witness else self.trained
        is_by_unused_column = self.witness is not None and self.witness[1] not in self.used
        if mark is None or (is_by_unused_column and (sign, mark) == (".", ",")):
            raise InputError(
                f"{column.at(at)}, where the {_WORDS[sign]} may be a decimal mark or may separate thousands. Name the "
                "decimal mark with data.decimal=comma or data.decimal=point."
            )
        source = f"column {self.witness[1]!r}" if self.witness else "the training file"
        role = "a decimal mark" if mark == sign else "separating thousands"
        self.sheet.notes.append(
            f"Column {column.name!r}: the {_WORDS[sign]} in {cell!r} (row {column.rows[at]}) is read as {role}, since "
            f"{source} has decimal {_WORDS[mark]}s. data.decimal changes that."
        )
        return mark
