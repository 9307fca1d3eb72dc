"""The method: all contenders in one run, in alternating rounds, each at its better thread count."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from orchestrator.placement.backends import synchronise

_CALLS_AHEAD = 16  # of the device, for torch and JAX alike


def _wait_for(result: object) -> None:
    getattr(result, "block_until_ready", synchronise)()


def seconds_per_call(function: Callable[[], object], budget: float) -> float:
    """The mean over at least two calls, after one that wakes the caches and threads."""
    _wait_for(function())
    calls, began = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - began < budget:
        result = function()
        calls += 1
        if calls % _CALLS_AHEAD == 0:
            _wait_for(result)
    _wait_for(result)
    return (time.perf_counter() - began) / calls


def _rounds(names: Sequence[str], rounds: int, timed: Callable[[str], float]) -> list[dict[str, float]]:
    """Shuffled, as a contender's time depends a little on which one ran before it."""
    orders = [random.Random(seed).sample(names, len(names)) for seed in range(rounds)]
    return [{name: timed(name) for name in order} for order in orders]


def ratios(
    contenders: dict[str, Callable[[], object]], to: str, rounds: int = 40, turn: float = 0.01
) -> dict[str, float]:
    """Each contender's time over that of `to`, for differences of a few percent: short turns cancel the drift."""
    times = _rounds(list(contenders), rounds, lambda name: seconds_per_call(contenders[name], turn))
    return {name: statistics.median(one[name] / one[to] for one in times) for name in contenders}


def race(
    contenders: dict[str, Callable[[], object]], threads: Sequence[int], rounds: int = 7, budget: float = 0.2
) -> dict[str, float]:
    """Each contender's median seconds per call."""

    def timed(name: str, count: int) -> float:
        torch.set_num_threads(count)
        return seconds_per_call(contenders[name], budget)

    before = torch.get_num_threads()
    best = {name: min(threads, key=partial(timed, name)) if len(threads) > 1 else threads[0] for name in contenders}
    times = _rounds(list(contenders), rounds, lambda name: timed(name, best[name]))
    torch.set_num_threads(before)
    return {name: statistics.median(one[name] for one in times) for name in contenders}
