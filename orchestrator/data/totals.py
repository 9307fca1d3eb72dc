"""A sheet's last row often sums the others, under a word such as "Total" or under none. It is no row to learn from."""

from collections.abc import Collection, Iterable

import numpy as np

from orchestrator.data.cells import as_text, plain
from orchestrator.data.sheets import Sheet
from orchestrator.errors import InputError

_SUMS = ("total", "totals", "grand total", "sum")
_MEANS = ("average", "mean")


def refuse(sheet: Sheet, columns: Iterable[np.ndarray], categories: Collection[str]) -> None:
    """`columns` are the numeric ones, and `categories` those that a run has learnt.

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
