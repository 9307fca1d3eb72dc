"""Keeping glibc from giving a step's memory back to the kernel, only to fault it in again in the next step.

An eager step leaves gradients and graph nodes all over the heap, which pin it. A replay frees all that it took, so the
heap shrinks each time. Page faults were a quarter of some replays.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# What glibc's own thresholds rise to, once a program has freed a block of that size. Setting one stops both moving.
_LARGEST_ON_THE_HEAP = 32 << 20
_MOST = 2**31 - 1
_kept = 0


def keep_free_memory(size: int) -> None:
    """Let the heap keep at least so many free bytes. Settings in the environment are left as they are."""
    global _kept
    size = min(max(size, 2 * _LARGEST_ON_THE_HEAP), _MOST)
    tuned = any(name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ)
    if size <= _kept or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    _kept = size
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_THE_HEAP)
        mallopt(_M_TRIM_THRESHOLD, size)
