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
from torch.utils.hooks import RemovableHandle

from orchestrator import recording
from orchestrator.analysis.signature import ModuleSignature, bytes_of
from orchestrator.compat.modules import HOOKS, TABLES, dict_version
from orchestrator.compat.tensors import have_hooks

REQUIRES_GRAD = attrgetter("requires_grad")
_MANY_MODULES, _PARTS = 128, 32
_SCALARS = (bool, int, float, str)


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
    """Dicts, lists and sets, and those that hold modules' attributes, layers, tensors and hooks, as they are now."""

    def __init__(self, tables: Sequence[Any], modules: Sequence[nn.Module] = ()) -> None:
        own = [(name, m, table) for m in modules for name in TABLES if isinstance(table := getattr(m, name), dict)]
        # Most tables are empty, and looking at each takes a third of a step for hundreds of small members.
        many = len(modules) > _MANY_MODULES
        self._quiet = [table for name, m, table in own if many and not table and (name in HOOKS or _is_leaf_layer(m))]
        self._hooks_made, self._turn = RemovableHandle.next_id, 0
        quiet = set(map(id, self._quiet))
        tables = [*tables, *(table for _, _, table in own if id(table) not in quiet), *map(vars, modules)]
        self._empty = [table for table in tables if not table]
        self._dicts = [table for table in tables if table and isinstance(table, dict)]
        self._others = [table for table in tables if table and not isinstance(table, dict)]
        self._dict_copies = [dict(table) for table in self._dicts]
        self._other_copies = [list(table) for table in self._others]
        self._versions = list(map(dict_version, self._dicts))
        self._total = sum(self._versions)

    def changed(self) -> bool:
        if any(self._empty) or (self._quiet and self._quiet_changed()):
            return True
        for table, copy in zip(self._others, self._other_copies):
            if len(table) != len(copy) or not (all(map(is_, table, copy)) or all(map(same_value, table, copy))):
                return True
        # A step leaves the dicts out of the cache. Copying their list fetches them all at once, not one after another.
        if sum(map(dict_version, self._dicts.copy())) != self._total:  # a version never falls
            versions = list(map(dict_version, self._dicts))  # a write may have put the old value back
            for table, items, now, then in zip(self._dicts, self._dict_copies, versions, self._versions):
                if now != then and not _same_items(table, items):
                    return True
            self._versions, self._total = versions, sum(versions)
        return False

    def changed_keys(self) -> list[Any]:
        """For a message: those in the first dict that has changed, if one has."""
        for table, then in zip(self._dicts, self._dict_copies):
            if not _same_items(table, then):
                return [key for key in table if key not in then or not same_value(table[key], then[key])]
        return []

    def _quiet_changed(self) -> bool:
        """Torch counts the hooks that are registered anywhere. For a direct write, a part is looked at in each call."""
        if self._hooks_made != RemovableHandle.next_id:
            if any(self._quiet):
                return True
            self._hooks_made = RemovableHandle.next_id
        self._turn = (self._turn + 1) % _PARTS
        return any(self._quiet[self._turn :: _PARTS])

    def restore(self) -> None:
        for table in (*self._empty, *self._quiet):
            table.clear()
        for table, original in chain(zip(self._dicts, self._dict_copies), zip(self._others, self._other_copies)):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(original)


def _is_leaf_layer(module: nn.Module) -> bool:
    """Is it one of torch's own, whose forward would ignore a new layer, parameter or buffer?"""
    return type(module).__module__ in (
        "torch.nn.modules.linear",
        "torch.nn.modules.activation",
        "torch.nn.modules.dropout",
    )


def _same_items(table: dict, copy: dict) -> bool:
    if len(table) != len(copy) or not all(map(is_, table, copy)):
        return False
    return all(map(is_, table.values(), copy.values())) or all(map(same_value, table.values(), copy.values()))


class PythonWatch:
    """The attributes, layers and hooks of some members, as they were when this was made."""

    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        modules = [module for signature in signatures for module in signature.modules]
        self._tables = TableWatch([item for one in signatures for item in one.mutable], modules)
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
