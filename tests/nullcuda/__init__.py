"""The null device as tests see it. README.md in this folder says what it is."""

import ctypes
import os
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache

ACTIVE = "NULLCUDA_LIBRARIES" in os.environ
# In the order of `Counter` in runtime/device.h.
COUNTERS = ("launches", "waits", "graphs", "graph_launches", "forks", "races")


@cache
def runtime():
    library = ctypes.CDLL("libcudart.so.13")
    library.nullcuda_counters.restype = ctypes.POINTER(ctypes.c_long)
    return library


def attach():
    """Give operators and Triton programs their values. The device's own copy of torch calls this as it is imported."""
    from nullcuda import triton_ir

    ctypes.CDLL(os.path.join(os.environ["NULLCUDA_LIBRARIES"], "values.so")).nullcuda_hook_operators()
    triton_ir.attach()
    warnings.filterwarnings("ignore", "Can't initialize NVML")


@contextmanager
def counting():
    """Yields a Counter, which after the block has the COUNTERS of what happened in it."""
    found, before = Counter(), runtime().nullcuda_counters()[: len(COUNTERS)]
    yield found
    after = runtime().nullcuda_counters()[: len(COUNTERS)]
    found.update({name: now - then for name, now, then in zip(COUNTERS, after, before)})


@contextmanager
def free_launches():
    """In this block a launch costs nothing and computes nothing, so that what is timed is the host's part alone."""
    runtime().cudaDeviceSynchronize()
    runtime().nullcuda_set_computing(False)
    try:
        yield
    finally:
        runtime().nullcuda_set_computing(True)


def forget_races(count):
    """For a test that has caused races on purpose."""
    runtime().nullcuda_counters()[COUNTERS.index("races")] -= count


def corrupt_graphs(operator, count=1):
    """The next `count` graphs that have this operator lose it, as they might to a fault in a driver or in us."""
    runtime().nullcuda_corrupt_graphs(operator.encode(), count)
