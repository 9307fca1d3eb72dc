"""The learning-rate schedules of `train` and `search`. A new one needs only a function and an entry in SCHEDULES.

A schedule gives the factor on `optimizer.lr` during an epoch. `epoch` counts from 0, and is also asked for at `epochs`,
after the last one. This file imports nothing heavy, because the options are checked against it.
"""

import math
from collections.abc import Callable


def constant(epoch: int, epochs: int) -> float:
    return 1.0


def cosine(epoch: int, epochs: int) -> float:
    return (1 + math.cos(math.pi * epoch / epochs)) / 2


SCHEDULES: dict[str, Callable[[int, int], float]] = {"constant": constant, "cosine": cosine}
