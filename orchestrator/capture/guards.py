"""Noticing, before a replay, that something which the recording took as fixed has changed."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

from torch import Tensor, optim

from orchestrator.analysis.watch import TableWatch, same_value
from orchestrator.capture.surroundings import MISSING, Reachable, content
from orchestrator.compat.modules import GLOBAL_HOOKS
from orchestrator.compat.tensors import have_hooks, hooks_of, without_interception
from orchestrator.optim.groups import options_of

_DESCRIPTIONS = (Tensor.data_ptr, Tensor.stride, attrgetter("shape", "dtype", "requires_grad"))


class ReachableWatch:
    """Each test is a pass in C over a list made beforehand. Only when one fails is the culprit looked for."""

    def __init__(self, found: Reachable) -> None:
        self._found = found
        self._cells = [cell for _, cell in found.cells]
        entries = {(id(table), name): table for name, table in found.entries if name in table}
        self._names, self._dicts = [name for _, name in entries], list(entries.values())
        self._values = self._values_now()
        self._modules = TableWatch(GLOBAL_HOOKS, found.modules)
        self._tables = [(name, TableWatch([table])) for name, table in found.tables]
        self._all_tables = TableWatch([table for _, table in found.tables])
        self._sized = [value for _, value in (*found.too_large, *found.sized)]
        self._bulk = self._bulk_now()
        self.tensors = [t for t in found.tensors if _has_address(t)]
        with without_interception():
            self._hooked = [tensor for tensor in self.tensors if hooks_of(tensor)]
            self._unhooked = [tensor for tensor in self.tensors if tensor.requires_grad and not hooks_of(tensor)]
            self._descriptions = self._descriptions_now()

    def _values_now(self) -> list[Any]:
        try:
            return [*map(content, self._cells), *map(getitem, self._dicts, self._names)]
        except KeyError:
            return [*map(content, self._cells), *(d.get(name, MISSING) for d, name in zip(self._dicts, self._names))]

    def _bulk_now(self) -> list[Any]:
        return [*(array.tobytes() for _, array in self._found.arrays), *map(len, self._sized)]

    def _descriptions_now(self) -> list[Any]:
        return [*(list(map(read, self.tensors)) for read in _DESCRIPTIONS), list(map(hooks_of, self._hooked))]

    def changed(self) -> str | None:
        """What has changed, as a noun phrase."""
        values = self._values_now()
        if not all(map(is_, values, self._values)):
            names = [*(name for name, _ in self._found.cells), *self._names]
            for name, now, then in zip(names, values, self._values):
                if not same_value(now, then):
                    return f"`{name}`"
        if self._modules.changed():
            which = "".join(f" (`{name}`)" for name in self._modules.changed_keys()[:1])
            return f"a module's mode, attributes, layers or hooks{which}"
        if self._tables and self._all_tables.changed():
            return next(f"the contents of `{name}`" for name, watch in self._tables if watch.changed())
        if self._bulk and (bulk := self._bulk_now()) != self._bulk:
            named = zip([*self._found.arrays, *self._found.too_large, *self._found.sized], bulk, self._bulk)
            return next(f"the contents of `{name}`" for (name, _), now, then in named if now != then)
        if self.tensors:
            with without_interception():
                if self._descriptions_now() != self._descriptions or have_hooks(self._unhooked):
                    return "a tensor's memory, shape, requires_grad or hooks"
        return None


def _has_address(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # sparse or lazy; an operator that uses it is refused
        return False
    return True


class OptionsWatch:
    """The options of some optimisers' groups."""

    def __init__(self, optimizers: Sequence[optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self.reset()

    def _now(self) -> list[Any]:
        groups = chain.from_iterable(optimizer.param_groups for optimizer in self._optimizers)
        return [value for group in groups for value in options_of(group).values()]

    def reset(self) -> None:
        self._then = self._now()

    def changed(self) -> bool:
        now = self._now()
        return len(now) != len(self._then) or not all(map(same_value, now, self._then))
