"""When to run a replayed function itself, to find out whether something that no guard sees has changed it."""

import math
import time

PERIOD = 100  # replays between chances to do so
_FIXED_PERIOD = 10_000
_SHARE = 0.02  # of the time of the replays, at most
_processes = 1


def share_among(processes: int) -> None:
    """For processes in lockstep, where one's check keeps all the others waiting."""
    global _processes
    _processes = processes


class ReplayClock:
    """The time for which a step has been replayed, without the pauses in which its program did something else.

    Timing each replay would miss a GPU's work. So runs of replays are timed, and none counts for more than the last.
    """

    def __init__(self) -> None:
        self._last_lap = math.inf
        self.reset()

    def reset(self) -> None:
        self.seconds, self._lap_began = 0.0, time.perf_counter()

    def lap(self) -> None:
        now = time.perf_counter()
        lap, self._lap_began = now - self._lap_began, now
        self.seconds += min(lap, self._last_lap)
        self._last_lap = lap


def is_due(replays: int, clock: ReplayClock, check_seconds: float, rounds_as_replays: bool) -> bool:
    """Ask once in each PERIOD. `replays` and `clock` count from the last check."""
    if not replays:
        return False
    clock.lap()
    if not rounds_as_replays:  # the numbers must not depend on the clock
        return replays >= _FIXED_PERIOD
    return check_seconds * _processes <= _SHARE * clock.seconds
