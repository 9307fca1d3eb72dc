"""Telling in one read whether any of thousands of dicts was written to.

CPython 3.11 and 3.12 stamp a dict at each write (PEP 509) but show the stamp only to C, so it is read from the dict's
memory. That is used only if a trial on this interpreter bears it out; elsewhere the caller compares contents.
"""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_STAMP_OFFSET = 24  # after the reference count, the type and the length


class _Reader:
    def __init__(self, dicts: Sequence[dict]) -> None:
        self._dicts = dicts  # alive for as long as their memory is read
        addresses = np.sort(np.array([id(table) + _STAMP_OFFSET for table in dicts], np.int64))
        self._places = (addresses - addresses[0]) // 8
        start = ctypes.cast(int(addresses[0]), ctypes.POINTER(ctypes.c_uint64))
        first = np.ctypeslib.as_array(start, (1,))
        self._memory = np.lib.stride_tricks.as_strided(first, (int(self._places[-1]) + 1,), (8,), writeable=False)

    def __call__(self) -> bytes:
        return self._memory[self._places].tobytes()


def _works() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or object.__basicsize__ != 16:
        return False
    holder, hooks = type("Holder", (), {"a": 0})(), OrderedDict[int, int]()
    read = _Reader([vars(holder), hooks])
    seen = [read(), read()]
    for n in range(100):  # often enough for the interpreter to specialise the write
        holder.a = n + 0.5
        seen.append(read())
    hooks[1] = 1
    seen.append(read())
    del hooks[1]
    return seen[0] == seen[1] and len({*seen, read()}) == len(seen)


_WORKS = _works()


def of(tables: Sequence[Any]) -> Callable[[], bytes] | None:
    """A function whose result changes when any dict among `tables` does; None if there can be none."""
    dicts = [table for table in tables if isinstance(table, dict)]
    return _Reader(dicts) if _WORKS and dicts else None
