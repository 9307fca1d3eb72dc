"""Saying that a fast way could not be taken here, and that a slower one gives the same results.

Each fallback is a warning at the time. `orc.explain`, result.json and `orchestrator doctor` list them afterwards.
"""

import warnings
from collections import deque

_taken: deque[str] = deque(maxlen=32)


class FallbackWarning(UserWarning):
    """A fast way could not be taken, and a slower one gives the same results.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", orc.FallbackWarning)  # to insist on the fast ways
    """


def report(message: str) -> None:
    if message not in _taken:
        _taken.append(message)
    warnings.warn(message, FallbackWarning, stacklevel=3)


def taken() -> list[str]:
    """Those of this process, oldest first."""
    return list(_taken)


def first_line(error: BaseException, most: int = 200) -> str:
    """An exception as the cause in a message. Those of CUDA and of compilers run to pages."""
    return str(error).strip().partition("\n")[0][:most] or type(error).__name__
