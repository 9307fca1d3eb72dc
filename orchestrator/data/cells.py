"""What a column's text means: missing values, numbers under either decimal mark, and categories."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.errors import InputError

TEXT = "string[pyarrow]"
_MISSING = [
    "",
    "na",
    "n/a",
    "n.a.",
    "n.a",
    "#n/a",
    "#na",
    "<na>",
    "nan",
    "-nan",
    "null",
    "(null)",
    "none",
    "nil",
    "missing",
]
_MISSING += ["?", "-", "--", "---", "\u2013", "\u2014", ".", "..", "\\n", "(blank)", "#null!"]
_SPACES = " \xa0\u202f\u2009'\u2019"


def _pattern(mark: str, other: str) -> str:
    whole = rf"[1-9]\d{{0,2}}(?:(?:[{other}]\d\d)*[{other}{_SPACES}]\d{{3}})+|\d+"
    return rf"[-+]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_WITH_UNIT = r"""[('="]*[-+]?(?:[$€£¥]|[A-Z]{3} )?\s*[-+<>~]?\s*\d[\d.,]*\s*(?:[%$€£¥)"-]|[ \xa0][a-zA-Zµ°/]{1,5})?"""
_NUMBER_THEN_WORD = r"^[-+]?(\d[\d.,]*)\s*([^\d\s.,:/+_-].{0,15})$"
_SAMPLE = 2000


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*", text) is not None


def present(column: pd.Series) -> pd.Series:
    """The cells that are not missing, as stripped text."""
    text = column.dropna().astype(TEXT).str.strip().str.replace("\u2212", "-")
    return text[~text.str.lower().isin(_MISSING)]


def _is_stored_as_numbers(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def decimal_mark(frame: pd.DataFrame) -> str | None:
    """The mark that the table's unambiguous numbers use, if they agree."""
    marks = set()
    for name in frame.columns:
        if not _is_stored_as_numbers(frame[name]):
            text = present(frame[name].head(_SAMPLE))
            fitting = [mark for mark, pattern in _NUMBER.items() if text.str.fullmatch(pattern).all()]
            marks |= set(fitting) if len(fitting) == 1 else set()
    return marks.pop() if len(marks) == 1 else None


def looks_numeric(column: pd.Series) -> bool:
    """True also for numbers with a few stray words or with units, so that they are refused and not encoded."""
    if _is_stored_as_numbers(column):
        return True
    text = present(column.iloc[:: max(1, len(column) // _SAMPLE)])
    text = present(column) if text.empty else text
    numeric = text.str.fullmatch(f"{_NUMBER['.']}|{_NUMBER[',']}|{_WITH_UNIT}")
    if text.empty or numeric.mean() >= 0.5 or text[numeric].nunique() > 2 * text[~numeric].nunique():
        return True
    # Any word is a unit if it follows several different numbers, in most cells: "80kg", but not "1st", "2nd", "3rd".
    by_word = text.head(_SAMPLE).str.extract(_NUMBER_THEN_WORD).groupby(1)[0]
    return bool(by_word.size()[by_word.nunique() > 2].sum() >= min(len(text), _SAMPLE) / 2)


def refuse_doubtful_points(frame: pd.DataFrame, path: Path) -> None:
    """For a table that may come from where 1.234 is over a thousand, and has no number that settles it."""
    for name in frame.columns:
        text = present(frame[name].head(_SAMPLE))
        points = text.str.contains(".", regex=False).astype(bool)
        if points.any() and all(text.str.fullmatch(pattern).all() for pattern in _NUMBER.values()):
            raise _doubt(text, points, "point", f"column {name!r} of {path}")


def _doubt(text: pd.Series, marked: pd.Series, mark: str, where: str) -> InputError:
    return InputError(
        f"Row {marked.idxmax()}, {where}, is {text[marked.idxmax()]!r}, where the {mark} may be a decimal mark or may "
        "separate thousands. Name the decimal mark with data.decimal=comma or data.decimal=point."
    )


def numbers(column: pd.Series, mark: str | None, path: Path, otherwise: str = "") -> np.ndarray:
    """Float64, with NaN for missing. `otherwise` is advice for a column that is not meant to be numbers."""
    where = f"column {column.name!r} of {path}"
    if _is_stored_as_numbers(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        values = _parsed(column, mark, where, otherwise)
    if (huge := np.abs(values) > np.finfo(np.float32).max).any():
        row = column.index[huge.argmax()]
        raise InputError(
            f"Row {row}, {where}, is {column[row]}: infinity, or too large. Correct it, or leave it empty."
        )
    return values


def _cast(text: pd.Series) -> np.ndarray:
    return text.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)


def _parsed(column: pd.Series, mark: str | None, where: str, otherwise: str) -> np.ndarray:
    if mark != ",":
        try:
            return _cast(column)
        except (ValueError, TypeError, NotImplementedError):  # Arrow cannot cast it; the patterns below decide
            pass
    text = present(column)
    fits = {own: text.str.fullmatch(pattern).astype(bool) for own, pattern in _NUMBER.items()}
    possible = [own for own in fits if fits[own].all()]
    if not possible:
        bad = ~max(fits.values(), key=lambda fit: fit.sum())
        raise InputError(
            f"Row {bad.idxmax()}, {where}, is {text[bad.idxmax()]!r}, which is not a plain number ({bad.sum()} of "
            f"{len(text)} cells are not). Write numbers without units or words. {otherwise}".strip()
        )
    if len(possible) == 2 and mark is None and (commas := text.str.contains(",").astype(bool)).any():
        raise _doubt(text, commas, "comma", where)
    own = (mark or ".") if len(possible) == 2 else possible[0]
    digits = text.str.replace(f"[{',' if own == '.' else '.'}{_SPACES}]", "", regex=True).str.replace(",", ".")
    values = np.full(len(column), np.nan)
    values[column.index.get_indexer(text.index)] = _cast(digits)
    return values


def categories(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """For the cells that are not missing: a key that ignores case, padding and a trailing ".0", and the text."""
    text = present(column).str.replace(r"^([-+]?\d+)[.,]0{1,2}$", r"\1", regex=True)
    keys = text if text.str.fullmatch(r"[ -~]*").all() else text.str.normalize("NFKC").astype(TEXT)
    return keys.str.replace(r"\s+", " ", regex=True).str.lower(), text
