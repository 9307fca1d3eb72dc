"""Errors raised on purpose, and the wording they share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any


class OrchestratorError(Exception):
    """Base of every error that this package raises on purpose. Its message names the cause and the remedy.

    Examples:
        >>> try:
        ...     orc.Ensemble(nn.Linear(8, 2))
        ... except orc.OrchestratorError as error:
        ...     print(error)
        Ensemble takes a list of modules, or a dict of them, not one Linear.
    """


class InputError(OrchestratorError, ValueError):
    """An argument, option or file cannot be used as given."""


class FusionError(OrchestratorError):
    """Members cannot run fused, or their fused result is not the loop's."""


class CaptureError(OrchestratorError):
    """A step cannot be recorded, or its replay cannot go on."""


class RecordingFailed(OrchestratorError):
    """A command's step raised under capture, perhaps halfway. Only an eager run can show whose fault that is."""


class PlacementError(OrchestratorError):
    """A placement cannot be had, or cannot do what was asked of it."""


class RemoteError(OrchestratorError):
    """Code raised on an actor. The message holds its traceback."""


class ActorLost(PlacementError):
    """A worker or the coordinator died, or stopped answering. `what` says that, and `aftermath` what is left."""

    def __init__(self, what: str, aftermath: str = "") -> None:
        super().__init__(f"{what} {aftermath}".strip())
        self.what = what


class NodeLost(ActorLost):
    """The Ray node that this process belongs to has died, and this process's connection to Ray with it."""


class StorageError(OrchestratorError):
    """A run folder, checkpoint or output file cannot be read or written."""


class SweepError(OrchestratorError):
    """Runs of `orc.map` have failed. `results` has None for those, and `failures` their tracebacks, by position.

    Examples:
        >>> try:  # doctest: +ELLIPSIS
        ...     orc.map(lambda x: 6 // x, [3, 0], tracking=False)
        ... except orc.SweepError as error:
        ...     print(error.results, list(error.failures))
        Logs: ...
        [2, None] [1]
    """

    def __init__(self, message: str, results: list[Any] | None = None, failures: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.results, self.failures = results, failures


class Interrupted(OrchestratorError):
    """A command has ended for the signal with this number."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


def choices(given: object, valid: Collection[str]) -> str:
    """The remedy for a name that is not among `valid`."""
    close = get_close_matches(str(given), list(valid), n=1)
    shown = list(valid)
    listing = ", ".join(shown[:40]) + (", ..." if len(shown) > 40 else "")
    return (f"Did you mean {close[0]!r}? " if close else "") + f"The choices are: {listing}."


def one_of(what: str, given: object, valid: Collection[str]) -> None:
    if not isinstance(given, str) or given not in valid:
        raise InputError(f"Unknown {what} {given!r}. {choices(given, valid)}")


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as '0-2, 5'."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
