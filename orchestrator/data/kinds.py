"""What a column is, judged by all of its cells and by no other column: numbers, dates or categories."""

from enum import Enum

import pandas as pd

from orchestrator.data import dates, durations
from orchestrator.data.cells import Column, all_match
from orchestrator.data.decimals import ANY_NUMBER

_FEW_VALUES = 20
_WITH_UNIT = r"""[('="]*[-+]?(?:[$€£¥]|[A-Z]{3} )?\s*[-+<>~]?\s*\d[\d.,]*\s*(?:[%$€£¥)"-]|[ \xa0][a-zA-Zµ°/]{1,5})?"""
_NUMBER_THEN_WORD = r"[-+]?\d[\d.,]*\s*([^\d\s.,:/+_-].{0,15})"
_RANGE = "|".join(
    [
        r"[<>≤≥].*\d.*|.*\d ?\+.*",  # < 50, 3+
        ".*[0-9] ?(?:-|\u2013|to) ?[0-9].*",  # 10-20
        r"(?i:.*(?:more|less|over|under|above|below).*)",
    ]
)
_CODE = "|".join(
    [
        r"[A-Z][A-Z\d./_#-]* ?[A-Z\d./_-]*\d[A-Z]*",  # KX 11104, B/7
        r"\d{4,}[A-Z]{1,2}|\d+[A-Z]{2,}\d+",  # 85123A, 12AB34
        r"\d{3,}-\d[\d-]*|\d+(?:\.\d+){2,}",  # 12345-6789, 1.10.2
        r"[\da-fA-F-]{6,}",
    ]
)
_MONEY = r"(?:USD|EUR|GBP|CHF|JPY|INR|CAD|AUD) ?[\d.]+"


class Kind(Enum):
    NUMBERS = "numbers"
    DATES = "dates"
    DURATIONS = "times of day, or durations"
    TEXT = "text"
    CODES = "codes, some of them all digits"
    FEW = "a few values, not all of them plain numbers"


def of(column: Column, with_durations: bool = True) -> Kind:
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
    if with_durations and durations.looks_like(column):
        return Kind.DURATIONS
    if not looks_numeric(column):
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


def looks_numeric(column: Column) -> bool:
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
