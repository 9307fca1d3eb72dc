"""Times of day such as 22:20 and durations such as 2h 50m, as seconds."""

import numpy as np
import pandas as pd

from orchestrator.data.cells import TEXT, Column, all_match
from orchestrator.errors import InputError

_CLOCK = r"(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?"
_UNITS = r"(?:\d+(?:\.\d+)? ?(?:d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?),? ?)+(?:\d\d?:\d\d:\d\d)?"
_EITHER = f"(?:{_CLOCK}|{_UNITS})"


def _distinct(column: Column) -> tuple[np.ndarray, pd.Series]:
    codes, written = pd.factorize(column.text)
    return codes, pd.Series(written, dtype=TEXT).str.lower().str.replace("[ \xa0\u202f]+", " ", regex=True)


def looks_like(column: Column) -> bool:
    """Not if it is ambiguous: 5m alone may be metres, and 59:30 beside 1:02:10 may be minutes or hours."""
    if column.text.empty or not column.text.iloc[:50].str.match(r"\d").all():
        return False
    _, written = _distinct(column)
    if not all_match(written, _EITHER) or written.str.fullmatch(r"[\d.]+ ?[mds]").all():
        return False
    has_seconds = written.str.contains(r":\d\d:") & ~written.str.contains(r":\d\d:00")
    return not (has_seconds.any() and written.str.fullmatch(r"\d+:\d\d").any())


def read(column: Column) -> np.ndarray:
    """NaN where a cell is missing. Two fields are hours and minutes, and a typed number is seconds already."""
    codes, written = _distinct(column)
    is_clock = written.str.fullmatch(_CLOCK).to_numpy(bool)
    with_units = written.where(written.str.fullmatch(_UNITS)).str.replace(r"(\d ?)d\b", r"\1days", regex=True)
    with_units = with_units.str.replace(r"(hr|min|sec)s", r"\1", regex=True)
    seconds = pd.to_timedelta(with_units, errors="coerce").dt.total_seconds().to_numpy(float, copy=True)
    fields = written[is_clock].str.extract(_CLOCK)
    hour, minute, second = (pd.to_numeric(fields[n]).fillna(0).to_numpy(float) for n in range(3))
    half = fields[3].fillna("").to_numpy(str)
    seconds[is_clock] = 3600 * np.where(half == "", hour, hour % 12 + 12 * (half == "pm")) + 60 * minute + second
    if (unread := np.isnan(seconds[codes])).any():
        raise InputError(
            f"{column.at(column.text.index[unread.argmax()])}, which is no time of day and no duration. Write it as "
            "22:20 or as 2h 50m."
        )
    values, typed = np.full(len(column), np.nan), column.stored_as("number")
    values[column.text.index], values[typed.index] = seconds[codes], typed.to_numpy(np.float64)
    return values
