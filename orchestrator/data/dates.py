"""Dates as days since 1970, and their features; times of day (22:20) and durations (2h 50m) as seconds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.data.cells import TEXT, Column, all_match
from orchestrator.errors import InputError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? "
_EITHER_ORDER = r"\d\d?/\d\d?/(?:\d{4}|\d\d)|\d\d?-\d\d?-\d{4}"
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_ORDERS = {"day_first": _DAY_FIRST, "month_first": ("%m %d %Y", "%m %d %y")}
# How a date looks, and its formats once every separator is a space and a month's name has three letters.
_FORMS = {
    r"\d{4}[-/.]\d\d?[-/.]\d\d?": ("%Y %m %d",),
    r"\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d": _DAY_FIRST,
    rf"{_DAY}[- /]?{_MONTH}[- /,]*(?:\d{{4}}|\d\d)": ("%d %b %Y", "%d %b %y"),
    rf"{_MONTH}[- ]{_DAY}[-, ]+\d{{4}}": ("%b %d %Y",),
    rf"{_MONTH}[- ]\d{{4}}": ("%b %Y",),
    r"(?:19|20)\d\d-(?:0[1-9]|1[0-2])": ("%Y %m",),
}
_TIME = r"(?:t|,? +)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(?:z|utc|gmt|([-+])(\d\d):?(\d\d)?)?"
_DATE = rf"(?:{_WEEKDAY})?(?:{'|'.join([*_FORMS, _EITHER_ORDER])})(?:{_TIME})?"
_YEAR = 365.2425
PERIODS = {"year": _YEAR, "week": 7, "day": 1}  # in days

_CLOCK = r"(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?"
_UNITS = r"(?:\d+(?:\.\d+)? ?(?:d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?),? ?)+(?:\d\d?:\d\d:\d\d)?"
_DURATION = f"(?:{_CLOCK}|{_UNITS})"


def parts_of(days: np.ndarray) -> list[str]:
    """The trend, and each cycle that these dates cover once and are dense enough to show. Stored runs name these."""
    distinct = np.unique(days)
    parts = ["time"]
    if len(distinct) > 2:
        span, gap = np.ptp(distinct), np.median(np.diff(distinct))
        parts += ["year_sin", "year_cos"] if span >= 360 and gap < 150 else []
        parts += ["week_sin", "week_cos", "weekend"] if span >= 7 and gap < 6 else []
        parts += ["day_sin", "day_cos"] if span >= 1 and len(np.unique((distinct % 1).round(6))) > 2 else []
    return parts


@dataclass(frozen=True)
class Dates:
    days: np.ndarray  # NaN where the cell is missing or is no date
    order: str | None  # of day and month in 01/02/2024, if the column has such dates


def looks_like(column: Column) -> bool:
    """Are most of the cells written as dates?"""
    keys = pd.Series(column.text.unique(), dtype=TEXT).str.lower()
    written, typed = keys.str.fullmatch(_DATE), len(column.stored_as("date"))
    if not written.any() and not typed:
        return False
    if keys.str.fullmatch(r"\d{4}-\d\d").any() and not written.all():  # seasons, such as 2012-13
        return False
    count = typed + column.text.str.lower().isin(keys[written]).sum()
    return bool(2 * count > len(column.text) + typed + len(column.stored_as("number")))


def read(column: Column, order: str, usual: str | None, notes: list[str]) -> Dates:
    """`order` is data.date_order. `usual` is the order to take where the cells allow both.

    Cells that are no date, and years of two digits, are told of in `notes`.
    """
    days = np.full(len(column), np.nan)
    if len(typed := column.stored_as("date")):
        days[typed.index] = _days(pd.to_datetime(typed, utc=True, errors="coerce"))
    text = _lowered(column.text)
    text = text[text.str.fullmatch(_DATE)]
    # Days and times of day each repeat far more than whole moments do, and each distinct one is parsed once.
    day_codes, written = pd.factorize(text.str.replace(f"{_TIME}$|^{_WEEKDAY}", "", regex=True))
    time_codes, times = pd.factorize(text.str.replace(r"^.*?((?:t|,? +)\d\d?:.*)?$", r"\1", regex=True))
    written = pd.Series(written, dtype=TEXT)
    found = np.full(len(written), np.nan)
    for form, formats in _FORMS.items():
        if (chosen := written.str.fullmatch(f"(?:{form})").to_numpy(bool)).any():
            found[chosen] = _parsed(written[chosen], formats)
    taken = None
    if (chosen := written.str.fullmatch(f"(?:{_EITHER_ORDER})").to_numpy(bool)).any():
        readings = {name: _parsed(written[chosen], formats) for name, formats in _ORDERS.items()}
        places = text.index[np.unique(day_codes, return_index=True)[1]][chosen]
        taken = _order(readings, order, usual, column, places)
        found[chosen] = readings[taken]
    days[text.index] = found[day_codes] + _times_of_day(pd.Series(times, dtype=TEXT))[time_codes]
    days[np.abs(days) > 1000 * _YEAR] = np.nan  # 0001-01-01 and 9999-12-31 stand for "never"
    present = np.concatenate([column.text.index, typed.index, column.stored_as("number").index]).astype(int)
    if len(unread := present[np.isnan(days[present])]):
        fault = f"{column.at(unread.min())}, which is not a date."
        if np.isnan(days).all():
            raise InputError(
                f"{fault} Write dates as 2024-01-31, or train with the column in data.categorical or data.ignore."
            )
        notes.append(f"{fault} Such cells count as missing ({len(unread)} in this column).")
    if len(short := text.index[~written.str.contains(r"\d{4}").to_numpy(bool)[day_codes]]):
        notes.append(
            f"{column.at(short[0])}. Such two-digit years are read as 1969 to 2068. If that is the wrong century, as "
            "it may be for births, write the years with four digits."
        )
    return Dates(days, taken)


def _days(moments: pd.Series) -> np.ndarray:
    """Whole days and the rest apart, so that a moment has the same value however it was stored."""
    stamps = moments.dt.tz_localize(None).to_numpy("datetime64[us]")
    midnights = stamps.astype("datetime64[D]")
    whole = (midnights - np.datetime64(0, "D")) / np.timedelta64(1, "D")
    return whole + (stamps - midnights) / np.timedelta64(1, "s") / 86400


def _parsed(written: pd.Series, formats: tuple[str, ...]) -> np.ndarray:
    words = written.str.replace(r"(\d)(?:st|nd|rd|th)", r"\1", regex=True)
    words = words.str.replace(r"([a-z]{3})[a-z]*", r" \1 ", regex=True)
    words = words.str.replace(r"[-/., ]+", " ", regex=True).str.strip()
    readings = [_days(pd.to_datetime(words, format=one, errors="coerce", utc=True)) for one in formats]
    return np.where(words.str.contains(r"\d{4}").to_numpy(bool), readings[0], readings[-1])


def _order(readings: dict[str, np.ndarray], order: str, usual: str | None, column: Column, places: pd.Index) -> str:
    day_first, month_first = (~np.isnan(days) for days in readings.values())
    only = {"day_first": day_first & ~month_first, "month_first": month_first & ~day_first}
    shown = [name for name, cells in only.items() if cells.any()]
    if len(shown) == 2:
        raise InputError(
            f"{column.at(places[only['day_first'].argmax()])}, with the day first, but row "
            f"{column.rows[places[only['month_first'].argmax()]]} has the month first. Write them as 2024-01-31."
        )
    differing = day_first & (readings["day_first"] != readings["month_first"])
    found = shown[0] if shown else order if order != "auto" else usual
    if found is None and differing.any():
        raise InputError(
            f"{column.at(places[differing.argmax()])}, and no date in the column tells the day from the month. Add "
            "data.date_order=day_first or data.date_order=month_first."
        )
    return found or "day_first"


def _times_of_day(times: pd.Series) -> np.ndarray:
    """In days, and in UTC where there is an offset."""
    fields = times.str.extract(_TIME)
    hour, minute, second = _on_the_clock(fields)
    valid = (_field(fields, 0) <= 24) & (minute < 60) & (second < 61)
    offset = np.where(fields[4].fillna("") == "-", -1, 1) * (60 * _field(fields, 5) + _field(fields, 6))
    return np.where(valid, ((60 * hour + minute - offset) * 60 + second) / 86400, np.nan)


def _on_the_clock(fields: pd.DataFrame) -> tuple[np.ndarray, ...]:
    """Hours of a 24-hour day, minutes and seconds, from the first four groups of _TIME or _CLOCK."""
    hour, half = _field(fields, 0), fields[3].fillna("").to_numpy(str)
    return np.where(half == "", hour, hour % 12 + 12 * (half == "pm")), _field(fields, 1), _field(fields, 2)


def _field(fields: pd.DataFrame, group: int) -> np.ndarray:
    return pd.to_numeric(fields[group].str.replace(",", ".")).fillna(0).to_numpy(float)


def _lowered(text: pd.Series) -> pd.Series:
    return text.str.lower().str.replace("[ \xa0\u202f]+", " ", regex=True)


def has_durations(column: Column) -> bool:
    """Not if it is ambiguous: 5m alone may be metres, and 59:30 beside 1:02:10 may be minutes or hours."""
    if column.text.empty or not column.text.iloc[:50].str.match(r"\d").all():
        return False
    written = _lowered(pd.Series(column.text.unique(), dtype=TEXT))
    if not all_match(written, _DURATION) or written.str.fullmatch(r"[\d.]+ ?[mds]").all():
        return False
    has_seconds = written.str.contains(r":\d\d:") & ~written.str.contains(r":\d\d:00")
    return not (has_seconds.any() and written.str.fullmatch(r"\d+:\d\d").any())


def read_durations(column: Column) -> np.ndarray:
    """NaN where a cell is missing. Two fields are hours and minutes, and a typed number is seconds already."""
    codes, distinct = pd.factorize(column.text)
    written = _lowered(pd.Series(distinct, dtype=TEXT))
    is_clock = written.str.fullmatch(_CLOCK).to_numpy(bool)
    with_units = written.where(written.str.fullmatch(_UNITS)).str.replace(r"(\d ?)d\b", r"\1days", regex=True)
    with_units = with_units.str.replace(r"(hr|min|sec)s", r"\1", regex=True)
    seconds = pd.to_timedelta(with_units, errors="coerce").dt.total_seconds().to_numpy(float, copy=True)
    hour, minute, second = _on_the_clock(written[is_clock].str.extract(_CLOCK))
    seconds[is_clock] = 3600 * hour + 60 * minute + second
    if (unread := np.isnan(seconds[codes])).any():
        raise InputError(
            f"{column.at(column.text.index[unread.argmax()])}, which is no time of day and no duration. Write it as "
            "22:20 or as 2h 50m."
        )
    values, typed = np.full(len(column), np.nan), column.stored_as("number")
    values[column.text.index], values[typed.index] = seconds[codes], typed.to_numpy(np.float64)
    return values
