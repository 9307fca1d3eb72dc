"""Noticing cheaply that a member changed.

This runs at every call, so each test is one pass in C over a list made beforehand: no Python runs per member.
"""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.analysis import stamps
from orchestrator.analysis.signature import HOOKS, ModuleSignature

DATA_PTR = Tensor.data_ptr
VERSION = attrgetter("_version")
REQUIRES_GRAD = attrgetter("requires_grad")
_PRE_HOOKS = attrgetter("_backward_hooks")
_POST_HOOKS = attrgetter("_post_accumulate_grad_hooks")


def hooked(parameters: Sequence[Tensor]) -> bool:
    return any(map(_PRE_HOOKS, parameters)) or any(map(_POST_HOOKS, parameters))


class PythonWatch:
    """The attributes, layers and hooks of some members, as they were when this was made."""

    def __init__(self, signatures: Sequence[ModuleSignature]) -> None:
        modules = [module for signature in signatures for module in signature.modules]
        names = ("_parameters", "_buffers", "_modules", *HOOKS)
        tables = [table for module in modules for name in names if isinstance(table := getattr(module, name), dict)]
        tables += [item for signature in signatures for item in signature.mutable]
        self._empty = [table for table in tables if not table]
        filled = [table for table in tables if table] + [vars(module) for module in modules]
        self._originals = [(table, table.copy()) for table in filled]
        # Equal scalars may stand in for each other; a tensor must be the same object, and `==` cannot tell.
        views = [table.values() if isinstance(table, dict) else table for table in filled]
        self._exact = [view for view in views if any(isinstance(item, Tensor) for item in view)]
        self._loose = [view for view in views if not any(isinstance(item, Tensor) for item in view)]
        self._exact_then = list(chain.from_iterable(self._exact))
        self._loose_then = list(chain.from_iterable(self._loose))
        self._tensors = [tensor for signature in signatures for tensor in signature.plain_tensors]
        self._arrays = [array for signature in signatures for array in signature.arrays]
        self._contents_then = self._contents()
        self._stamps = stamps.of([*tables, *map(vars, modules)])
        self._lists = [(table, table.copy()) for table in tables if not isinstance(table, dict)]
        self._stamps_then = self._stamps and self._stamps()
        self._tensor_copies = [tensor.clone() for tensor in self._tensors]

    def _contents(self) -> list[Any]:
        return [*map(VERSION, self._tensors), *map(DATA_PTR, self._tensors), *(a.tobytes() for a in self._arrays)]

    def changed(self) -> bool:
        if self._contents_then and self._contents() != self._contents_then:
            return True
        now = self._stamps and self._stamps()
        if now and now == self._stamps_then and all(len(a) == len(b) and all(map(is_, a, b)) for a, b in self._lists):
            return False
        exact = list(chain.from_iterable(self._exact))
        if len(exact) != len(self._exact_then) or not all(map(is_, exact, self._exact_then)) or any(self._empty):
            return True
        try:
            if list(chain.from_iterable(self._loose)) != self._loose_then:
                return True
        except (RuntimeError, ValueError):  # an attribute became a tensor or an array
            return True
        self._stamps_then = now
        return False

    def restore(self) -> None:
        """Undo what a trial run did to the members' Python state."""
        for table in self._empty:
            table.clear()
        for table, original in self._originals:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(original)
        for tensor, copy in zip(self._tensors, self._tensor_copies):
            tensor.data.copy_(copy)
        for array, raw in zip(self._arrays, self._contents_then[2 * len(self._tensors) :]):
            if array.tobytes() != raw:
                array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)


class TensorWatch:
    """Which parameters are trainable and which have gradient hooks."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._trainable_then = list(map(REQUIRES_GRAD, self._tensors))
        self._hooked = [tensor for tensor in self._tensors if hooked([tensor])]
        self._unhooked = [tensor for tensor in self._tensors if tensor.requires_grad and not hooked([tensor])]

    def changed(self) -> bool:
        return bool(self._tensors) and (
            list(map(REQUIRES_GRAD, self._tensors)) != self._trainable_then
            or hooked(self._unhooked)
            or not all(hooked([tensor]) for tensor in self._hooked)
        )
