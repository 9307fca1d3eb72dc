"""Noticing cheaply that a module has changed.

This runs at every call, so each test is one pass in C over a list made beforehand: no Python runs per member.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator import recording
from orchestrator.analysis.signature import ModuleSignature, bytes_of
from orchestrator.compat.modules import TABLES, dict_version
from orchestrator.compat.tensors import have_hooks

REQUIRES_GRAD = attrgetter("requires_grad")
hooked = have_hooks
_SCALARS = (bool, int, float, str)


def tables_of(modules: Sequence[nn.Module]) -> list[Any]:
    """The dicts that hold these modules' attributes, layers, tensors and hooks."""
    tables = [table for module in modules for name in TABLES if isinstance(table := getattr(module, name), dict)]
    return tables + [vars(module) for module in modules]


def same_value(one: Any, other: Any) -> bool:
    """Equal numbers and strings may stand in for each other. Anything else must be the same object."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same_value, one, other))
    return isinstance(one, _SCALARS) and one == other


class TableWatch:
    """Dicts, lists and sets, as they were when this was made."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._empty = [table for table in tables if not table]
        self._dicts = [table for table in tables if table and isinstance(table, dict)]
        self._others = [table for table in tables if table and not isinstance(table, dict)]
        self._dict_copies = [dict(table) for table in self._dicts]
        self._other_copies = [list(table) for table in self._others]
        self._versions = list(map(dict_version, self._dicts))

    def changed(self) -> bool:
        if any(self._empty):
            return True
        for table, copy in zip(self._others, self._other_copies):
            if len(table) != len(copy) or not (all(map(is_, table, copy)) or all(map(same_value, table, copy))):
                return True
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:  # a write may have put the old value back
            for table, copy, now, then in zip(self._dicts, self._dict_copies, versions, self._versions):
                if now != then and not _same_items(table, copy):
                    return True
            self._versions = versions
        return False

    def restore(self) -> None:
        for table in self._empty:
            table.clear()
        for table, original in chain(zip(self._dicts, self._dict_copies), zip(self._others, self._other_copies)):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(original)


def _same_items(table: dict, copy: dict) -> bool:
    if len(table) != len(copy) or not all(map(is_, table, copy)):
        return False
    return all(map(is_, table.values(), copy.values())) or all(map(same_value, table.values(), copy.values()))


class PythonWatch:
    """The attributes, layers and hooks of some members, as they were when this was made."""

    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        modules = [module for signature in signatures for module in signature.modules]
        self._tables = TableWatch(tables_of(modules) + [item for one in signatures for item in one.mutable])
        # An edit through `.data` or NumPy leaves no mark on a tensor, so the values themselves are compared.
        self._tensors = list({id(t): t for signature in signatures for t in signature.plain_tensors}.values())
        self._arrays = [array for signature in signatures for array in signature.arrays]
        self.has_contents = bool(self._tensors or self._arrays)
        with recording.paused():
            self._tensor_copies = [tensor.clone() for tensor in self._tensors]
            self._contents_then = self._contents()

    def _contents(self) -> list[Any]:
        return [*((t.shape, t.dtype, bytes_of(t)) for t in self._tensors), *(a.tobytes() for a in self._arrays)]

    def contents_changed(self) -> bool:
        with recording.paused():
            return self._contents() != self._contents_then

    def changed(self) -> bool:
        return self._tables.changed() or (self.has_contents and self.contents_changed())

    def restore(self) -> None:
        """Undo what a trial run did to the members' Python state."""
        self._tables.restore()
        for tensor, copy in zip(self._tensors, self._tensor_copies):
            with torch.inference_mode(tensor.is_inference()):
                if bytes_of(tensor) != bytes_of(copy):
                    tensor.data.copy_(copy)
        for array, raw in zip(self._arrays, self._contents_then[len(self._tensors) :]):
            if array.tobytes() != raw:
                array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)


class TensorWatch:
    """Which parameters are trainable and which have gradient hooks."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._trainable_then = list(map(REQUIRES_GRAD, self._tensors))
        self._hooked = [tensor for tensor in self._tensors if have_hooks([tensor])]
        self._unhooked = [tensor for tensor in self._tensors if tensor.requires_grad and not have_hooks([tensor])]

    def changed(self) -> bool:
        return bool(self._tensors) and (
            list(map(REQUIRES_GRAD, self._tensors)) != self._trainable_then
            or have_hooks(self._unhooked)
            or not all(have_hooks([tensor]) for tensor in self._hooked)
        )
