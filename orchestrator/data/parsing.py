"""What each column of a sheet is, and its values, with every problem gathered and every liberty noted.

A column's `Kind` is judged by all of its cells and by no other column. Numbers may be written under either decimal
mark. Dates and durations are read by dates.py.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.data import dates, features
from orchestrator.data.cells import NO_VALUE, TEXT, Categories, Column, all_match, as_text, column_of, plain
from orchestrator.data.config import DataConfig
from orchestrator.data.sheets import IN_MEMORY, Sheet
from orchestrator.errors import InputError, choices

_FEW_VALUES = 20
_WITH_UNIT = r"""[('="]*[-+]?(?:[$€£¥]|[A-Z]{3} )?\s*[-+<>~]?\s*\d[\d.,]*\s*(?:[%$€£¥)"-]|[ \xa0][a-zA-Zµ°/]{1,5})?"""
_NUMBER_THEN_WORD = r"[-+]?\d[\d.,]*\s*([^\d\s.,:/+_-].{0,15})"
_RANGE = (
    r"[<>≤≥].*\d.*|.*\d ?\+.*|"  # < 50, 3+
    ".*[0-9] ?(?:-|\u2013|to) ?[0-9].*|"  # 10-20
    r"(?i:.*(?:more|less|over|under|above|below).*)"
)
_CODE = (
    r"[A-Z][A-Z\d./_#-]* ?[A-Z\d./_-]*\d[A-Z]*|"  # KX 11104, B/7
    r"\d{4,}[A-Z]{1,2}|\d+[A-Z]{2,}\d+|"  # 85123A, 12AB34
    r"\d{3,}-\d[\d-]*|\d+(?:\.\d+){2,}|"  # 12345-6789, 1.10.2
    r"[\da-fA-F-]{6,}"
)
_MONEY = r"(?:USD|EUR|GBP|CHF|JPY|INR|CAD|AUD) ?[\d.]+"

_SPACES = " \xa0\u202f\u2009'\u2019"
_WORDS = {".": "point", ",": "comma"}

NOT_NUMERIC = "If the column is not numeric, list it in data.categorical or data.ignore."
# In a column of classes, these are as likely to be a class as a gap.
_ALSO_CLASSES = ("none", "nil", "missing")

_SUMS = ("total", "totals", "grand total", "sum")
_MEANS = ("average", "mean")


class Kind(Enum):
    NUMBERS = "numbers"
    DATES = "dates"
    DURATIONS = "times of day, or durations"
    TEXT = "text"
    CODES = "codes, some of them all digits"
    FEW = "a few values, not all of them plain numbers"


def kind_of(column: Column) -> Kind:
    """NUMBERS also for numbers with stray words or with units, so that they are refused and not encoded."""
    if column.bare_numbers is not None:
        return Kind.NUMBERS
    typed = column.stored_as("number")
    if len(column.stored_as("flag")) > len(typed) + len(column.text):
        return Kind.TEXT
    if column.stored_as("date").empty and all_match(column.text, ANY_NUMBER):
        return Kind.NUMBERS
    if dates.looks_like(column):
        return Kind.DATES
    if dates.has_durations(column):
        return Kind.DURATIONS
    if not _looks_numeric(column):
        return Kind.TEXT
    is_number = column.text.str.fullmatch(ANY_NUMBER)
    others = column.text[~is_number].value_counts()
    distinct = len(others) + column.text[is_number].nunique() + typed.nunique()
    if others.empty:
        return Kind.NUMBERS
    words, filled = pd.Series(others.index), len(column.text) + len(typed)
    is_code = words.str.fullmatch(f"(?:{_CODE})") & ~words.str.fullmatch(_MONEY)
    is_range = words.str.fullmatch(f"(?:{_RANGE})")
    has_unit = words.str.fullmatch(f"(?:{_WITH_UNIT}|{_NUMBER_THEN_WORD})")
    is_measured = (has_unit & ~is_range & ~is_code & words.str.contains(r"\d[.,]\d")).any()
    is_stray = others.max() == 1 and not is_range.all()
    if distinct <= min(_FEW_VALUES, filled / 2) and not is_measured and not is_stray:
        return Kind.FEW
    # Beside fractions, a few odd cells are more likely slips of the hand than codes.
    has_fractions = column.text[is_number].str.contains("[.,]").any() or (typed.to_numpy(float) % 1).any()
    is_slip = is_code.sum() < 2 or (has_fractions and others.sum() < 0.05 * filled)
    return Kind.CODES if is_code.mean() >= 0.5 and not is_slip else Kind.NUMBERS


def _looks_numeric(column: Column) -> bool:
    """Are most cells numbers, with or without a unit?"""
    if column.bare_numbers is not None:
        return True
    typed, counts = column.stored_as("number"), column.text.value_counts()
    if counts.empty:
        return len(typed) >= len(column.stored_as("flag")) + len(column.stored_as("date"))
    words = pd.Series(counts.index)
    numeric = words.str.fullmatch(f"(?:{ANY_NUMBER}|{_WITH_UNIT})").to_numpy(bool)
    half = (counts.sum() + len(typed)) / 2
    if counts[numeric].sum() + len(typed) >= half or numeric.sum() + typed.nunique() > 2 * (~numeric).sum():
        return True
    # Any word is a unit if it follows several different numbers, in most cells: "80kg", but not "1st", "2nd", "3rd".
    counts = counts[words.str.fullmatch(_NUMBER_THEN_WORD).to_numpy(bool)]
    units = counts.index.str.replace(f"^{_NUMBER_THEN_WORD}$", r"\1", regex=True)
    by_unit = counts.groupby(units)
    return bool(by_unit.sum()[by_unit.size() > 2].sum() >= half)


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
    return any("." in cell and not re.fullmatch(_NUMBER[","], cell) for cell in column.cells.iloc[:50].dropna())


@dataclass
class _NumberReader:
    """Reads a sheet's numeric columns, each by its own cells.

    Only a column in which every number could be read both ways, like 1,234, needs more. Other columns can then lift
    the refusal, which is noted, if they all agree. They never overrule a reading that would hold without them.
    """

    sheet: Sheet
    given: str | None  # the mark that data.decimal names
    used: list[str]  # the columns that are read as numbers
    trained: str | None = None  # the mark of the training file, if that had the same delimiter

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
        """The sheet's decimal mark, for numbers that are written beside its own. None if it was read with both."""
        if self.given or not self.witness:
            return self.given or self.trained
        mark, shown_by = self.witness
        if mark == "." or not self._points_are_decimal():
            return mark
        texts = {name: self.sheet.column(name).text for name in self.used}
        doubtful = [name for name, text in texts.items() if text.str.contains("[.]").any() and len(_fitting(text)) == 2]
        if not doubtful:
            return mark
        self.sheet.notes.append(
            f"The points in {doubtful} are read as decimal marks, although column {shown_by!r} seems to have decimal "
            "commas. If they separate thousands, add data.decimal=comma."
        )
        return None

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


def parse(
    sheet: Sheet,
    kinds: dict[str, Kind],
    config: DataConfig,
    advice: Mapping[str, str] = {},
    stored: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """By column. `advice` ends a column's refusal. `stored` is a run's `facts.table`, which settles doubts."""
    trained = stored.get("decimal") if stored.get("delimiter") == sheet.delimiter else None
    numeric = [name for name, kind in kinds.items() if kind is Kind.NUMBERS]
    reader = _NumberReader(sheet, {"point": ".", "comma": ","}.get(config.decimal), numeric, trained)
    learnt = stored.get("features", [])
    orders = {feature["name"]: feature.get("order") for feature in learnt}
    values: dict[str, features.Values] = {}
    for name, kind in kinds.items():
        column = sheet.column(name)
        with sheet.problems.gathered():
            _note_errors(sheet, column, "count as missing")
            if kind is Kind.NUMBERS:
                values[name] = reader.numbers(column, advice.get(name, ""))
            elif kind is Kind.DATES:
                values[name] = dates.read(column, config.date_order, orders.get(name), sheet.notes)
            elif kind is Kind.DURATIONS:
                values[name] = dates.read_durations(column)
            else:
                values[name] = column.categories
    if sheet.path != IN_MEMORY:
        categories = {key for feature in learnt for key in feature.get("categories", ())}
        with sheet.problems.gathered():
            _refuse_totals(sheet, [found for found in values.values() if isinstance(found, np.ndarray)], categories)
    sheet.decimal = reader.mark()
    return values


def _note_errors(sheet: Sheet, column: Column, outcome: str) -> None:
    errors = column.stored_as("error")
    if errors.empty:
        return
    first = errors.iloc[0]
    remedy = "Open the file in a spreadsheet and save it" if first.text == NO_VALUE else "Correct the formulas"
    found = f"Cell {first.place}, {column}, is {first.text}"
    if len(errors) == len(column):
        raise InputError(f"{found}, and no cell of that column has a value. {remedy}.")
    sheet.notes.append(f"{found}. Such cells {outcome} ({len(errors)} in this column). {remedy}.")


def drop_rows_without(sheet: Sheet, target: str) -> bool:
    """Returns whether the target looks like numbers."""
    column = sheet.column(target)
    has_numbers = _looks_numeric(column)
    _note_errors(sheet, column, "leave their rows without a target")
    missing = np.ones(len(column), bool)
    for present in (column.text, *map(column.stored_as, ("number", "date", "flag"))):
        missing[present.index] = False
    if missing.all():
        raise InputError(f"The target, {column}, is missing in every row. Name another data.target.")
    if not missing.any():
        return has_numbers
    written = column.stored_as("text").astype(TEXT).str.strip().reindex(np.flatnonzero(missing)).dropna()
    written = written[written != ""]
    if not has_numbers and len(doubtful := written[written.str.lower().isin(_ALSO_CLASSES)]):
        sheet.problems.add(
            f"{column.at(doubtful.index[0])}, in {len(doubtful)} rows. {doubtful.iloc[0]!r} counts as missing, but may "
            "be a class: if it is one, give it another name, and otherwise leave those cells empty."
        )
    spelt = f", or is written {' or '.join(map(repr, written.unique()[:5]))}" if len(written) else ""
    sheet.notes.append(
        f"Skipped {missing.sum()} of {len(column)} rows of {sheet.path}, in which the target {target!r} is "
        f"empty{spelt}. The first is row {column.rows[missing.argmax()]}."
    )
    sheet.frame, sheet.skipped = sheet.frame[~missing], int(missing.sum())
    return has_numbers


def lookup(found: Categories, names: list[str]) -> np.ndarray:
    """For each code its place in `names`, which are classes or labels. It is negative if it is none of them."""
    return features.places(found, list(column_of(names).categories.keys))


def places(found: Categories, names: list[str], what: str, remedy: str = "") -> np.ndarray:
    """Each row's place among the `names` of classes or labels. A row that has none of them is refused."""
    require_all(found)
    column, codes = found.column, lookup(found, names)[found.codes]
    if (codes < 0).any():
        at = codes.argmin()
        raise InputError(
            f"Row {column.rows[at]}, {column}, has the {what} {str(column.cells[at])!r}, which no training row has. "
            f"Remove the row, or train on more rows like it.{remedy} {choices(column.cells[at], names)}"
        )
    return codes


def require_all(found: Categories) -> None:
    column, missing = found.column, np.flatnonzero(found.codes < 0)
    if len(missing):
        cell = column.cells[missing[0]]
        word = cell.strip() if isinstance(cell, str) else ""
        advice = f" {word!r} counts as missing: if it is a value, give it another name." if word else ""
        raise InputError(
            f"Column {column.name!r} of {column.path} is missing in row {column.rows[missing[0]]} ({len(missing)} in "
            f"all). Fill in those rows, or remove them.{advice}"
        )


def _refuse_totals(sheet: Sheet, columns: Iterable[np.ndarray], categories: Collection[str]) -> None:
    """The last row often sums the others, under a word such as "Total" or under none. It is no row to learn from.

    `columns` are the numeric ones, and `categories` those that a run has learnt.

    The word alone proves nothing, since "average" is also an ordinary category. The numbers must bear it out.
    """
    frame = sheet.frame
    if len(frame) < 3:
        return
    last = [plain(str(cell)).rstrip(":") for cell in frame.iloc[-1]]
    words = set()
    for n in (n for n, word in enumerate(last) if word in _SUMS + _MEANS and word not in categories):
        if as_text(frame.iloc[:, n]).str.strip(": ").str.lower().eq(last[n]).sum() == 1:
            words.add(last[n])
    pairs = [(values[:-1][~np.isnan(values[:-1])], values[-1]) for values in columns if not np.isnan(values[-1])]
    pairs = [(above, cell) for above, cell in pairs if len(above) > 1]
    sums = [above for above, cell in pairs if abs(above.sum() - cell) < 1e-6 * abs(cell)]
    is_total = sum(len(np.unique(above)) > 3 for above in sums) >= max(2, 0.4 * len(pairs)) and len(frame) > 5
    if words & set(_SUMS):
        is_total |= bool(sums) or any(abs(cell) > 3 * np.abs(above).max() for above, cell in pairs)
    if words and any(abs(cell - above.mean()) < 0.01 * above.std() for above, cell in pairs):
        is_total |= all(_is_rounded(cell, above.mean()) for above, cell in pairs)
    if is_total:
        raise InputError(
            f"Row {frame.index[-1]} of {sheet.path} looks like a total or an average of the rows above it. Remove that "
            "row."
        )


def _is_rounded(cell: float, exact: float) -> bool:
    return any(abs(round(exact, digits) - cell) <= 1e-9 * abs(cell) for digits in range(10))
