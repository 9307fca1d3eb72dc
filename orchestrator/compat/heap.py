"""Asking CPython which of thousands of dicts and objects have been written to, in one pass over memory.

Guards run before every step, and a model of 256 small members has 12,000 dicts. A Python call for each would take
longer than the step. But CPython keeps a number in each dict that changes at every write, and a class pointer in each
object, so NumPy can gather those words directly. Only objects that we keep alive are read, and nothing is written.
The same is done for the words of a tensor that say where its memory is.

The layout is private. It is tried out at import, and where a write goes unnoticed the alarm is slower, never deaf.
"""

import ctypes
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from orchestrator.compat.lookup import private

_WORD, _HALF = 8, 4  # bytes. The low half of a word is enough to tell a change, and is quicker to compare.
# Where things lie, in bytes from an object's address.
_CLASS, _SIZE, _VERSION, _MANAGED_DICT = 8, 16, 24, -24
_ITEMS_AT, _FEW_LISTS = 24, 8
_TENSOR_BYTES = 160  # no TensorImpl is smaller
_ITEMS: Any = ctypes.POINTER(ctypes.c_char)
_HAS_MANAGED_DICT = 1 << 4  # among a class's flags
# From Python 3.14 dicts have no version. torch.compile keeps one for the dicts that it is asked about.
_torch_version = private("torch._C._dynamo.guards:dict_version")


class _AddressSpace:
    def __init__(self) -> None:
        self.__array_interface__ = {"data": (_HALF, True), "shape": (1 << 58,), "typestr": "u4", "version": 3}


# Only the method is kept. A debugger that printed the array itself would crash.
_gather = np.asarray(_AddressSpace()).take


def _places(objects: Sequence[Any], offset: Any) -> np.ndarray:
    return (np.fromiter(map(id, objects), np.intp, len(objects)) + offset) // _HALF - 1


def _dict_offset(value: Any) -> int:
    """Where the pointer to its attributes is. For an object that has none, any word that does not change."""
    kind = type(value)
    if kind.__flags__ & _HAS_MANAGED_DICT:
        return _MANAGED_DICT
    return kind.__dictoffset__ if kind.__dictoffset__ > 0 else _CLASS


def _word(value: Any, offset: int) -> int:
    return int(_gather(_places([value], offset))[0])


class _Sample:
    count = 0


def _layout_is_known() -> bool:
    sample, table = _Sample(), dict.fromkeys(range(5))
    attributes = vars(sample)
    found = _word(sample, _CLASS), _word(table, _SIZE), _word(sample, _dict_offset(sample))
    return (
        found == (id(_Sample) % 2**32, len(table), id(attributes) % 2**32)
        and list.__basicsize__ == _ITEMS_AT + 2 * _WORD
    )


def _notices_every_write(version: Callable[[dict], int]) -> bool:
    """On CPython 3.13.0, setting an attribute leaves the version of the object's dict as it was."""
    sample, ordered, versions = _Sample(), OrderedDict[int, int](), set()
    attributes = vars(sample)
    for n in range(100):  # often enough for the interpreter to specialise each write
        sample.count = n
        versions.add(("attribute", version(attributes)))
        attributes["count"] = -n - 1
        versions.add(("attribute", version(attributes)))
        ordered[0] = n
        versions.add(("item", version(ordered)))
    return len(versions) == 300


_READABLE = _layout_is_known()
_HAS_VERSIONS = _READABLE and _notices_every_write(lambda table: _word(table, _VERSION))
_TORCH_HAS_VERSIONS = _READABLE and not _HAS_VERSIONS and _notices_every_write(_torch_version)


def alarm(dicts: Sequence[dict], objects: Sequence[Any]) -> Callable[[], np.ndarray]:
    """A function that gives one number for each dict, and then two for each object.

    A dict's number changes when it is written to. An object's first changes with its class, and its second when its
    `__dict__` is replaced. They may also change for no reason. The caller must keep the dicts and objects alive.
    """
    if not (_HAS_VERSIONS or _TORCH_HAS_VERSIONS):
        calls = itertools.count()
        return lambda: np.full(len(dicts) + 2 * len(objects), next(calls))
    offsets = np.fromiter(map(_dict_offset, objects), np.intp, len(objects))
    of_dicts = _places(dicts, _VERSION if _HAS_VERSIONS else _SIZE)
    of_objects = np.stack([_places(objects, _CLASS), _places(objects, offsets)], 1)
    places = np.concatenate([of_dicts, of_objects.ravel()])
    if _HAS_VERSIONS:
        return lambda: _gather(places)
    # Most dicts are empty, and for those the size is enough.
    positions = np.flatnonzero([dict.__len__(table) for table in dicts])
    filled = [dicts[n] for n in positions.tolist()]

    def read() -> np.ndarray:
        numbers = _gather(places).astype(np.int64)
        numbers[positions] += np.fromiter(map(_torch_version, filled), np.int64, len(filled)) << 32
        return numbers

    return read


def addresses(lists: Sequence[Collection[Any]]) -> tuple[list[int], bytes]:
    """Equal for the very same objects in the same places, as long as the caller keeps the earlier ones alive."""
    sizes = list(map(len, lists))
    if _READABLE and len(lists) <= _FEW_LISTS and all(type(one) is list for one in lists):
        # Copying a list would touch each item, to count the reference.
        return sizes, b"".join([_ITEMS.from_address(id(one) + _ITEMS_AT)[: len(one) * _WORD] for one in lists if one])
    whole = tuple(itertools.chain.from_iterable(lists))
    return sizes, ctypes.string_at(id(whole) + tuple.__basicsize__, len(whole) * _WORD)


def _view_words() -> np.ndarray:
    """Where the C++ side of a tensor has its storage and its offset in that, if each is found once."""
    probe = torch.empty(1, 1, 1, 1, 1 << 17, device="cpu")[..., 0x1ABCD:]  # five axes leave no word unwritten
    places = np.arange(0, _TENSOR_BYTES, _WORD)
    words = _gather((probe._cdata + places) // _HALF - 1)
    found = [places[words == value % 2**32] for value in (probe.untyped_storage()._cdata, probe.storage_offset())]
    return np.concatenate(found) if all(len(one) == 1 for one in found) else places[:0]


_VIEW_WORDS = _view_words() if _READABLE else ()


def views(tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    """A function whose result changes when one of them gets other memory. The caller must keep them alive."""
    if not len(_VIEW_WORDS):
        return lambda: list(map(torch.Tensor.data_ptr, tensors))
    places = np.add.outer(np.array([tensor._cdata for tensor in tensors], np.intp), _VIEW_WORDS).ravel() // _HALF - 1
    pins = list(map(weakref.ref, tensors))  # torch.utils.swap_tensors refuses these, and would free what is read
    return lambda: pins and _gather(places).tobytes()
