"""The stand-in: a copy of one member that computes with other tensors, such as those of its whole group.

Lending the member itself other tensors would be simpler. But another thread may be using it, and code that also reaches
the real member could not be told from code that only uses `self`. A deep copy would not do either: it would copy the
settings that the member shares with the user, and leave a closure over `self` pointing at the original.
"""

import copy
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from orchestrator.compat.modules import RNN_CACHES, TABLES, recurrent_weights
from orchestrator.compat.tensors import mark_as_parameter
from orchestrator.members.signature import Holder, ModuleSignature, Unfusable
from orchestrator.watch import recording, values
from orchestrator.watch.guards import attributes_of


class Rates:
    """The rates of one dropout layer, for each row of a stack.

    It takes the place of the layer's `p`. It is no number, so a forward that uses `p` for anything but dropout raises,
    and does not quietly get the first member's.
    """

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self.tables: dict[Hashable, Tensor] = {}  # kept by the kernels

    def __bool__(self) -> bool:
        raise TypeError("the members' dropout rates differ")


class StandIn:
    def __init__(self, signature: ModuleSignature, rates: Mapping[int, Rates] | None = None) -> None:
        """`rates` are by position among the member's dropout layers."""
        self.signature, self._twins = signature, dict[int, Any]()
        with recording.paused():
            self.module: nn.Module = self._twin(signature.member)
        self.modules = [self._twins[id(module)] for module in signature.modules]
        self._recurrent = [module for module in self.modules if isinstance(module, nn.RNNBase)]
        self._homes = [(self._twins[id(table)], name, k) for table, name, k in signature.homes]
        for n, own in (rates or {}).items():
            vars(self._twins[id(signature.dropouts[n])])["p"] = own
        self._rest()

    def take(self, tensors: Sequence[Tensor]) -> nn.Module:
        """The module, with these in the places of the signature's `tensors`, and of its `shared` if there are more."""
        for table, name, k in self._homes:
            if k < len(tensors):
                table[name] = tensors[k]
        for tensor, real in zip(tensors, (*self.signature.tensors, *self.signature.shared)):
            if tensor is not real:
                vars(tensor).update(vars(real))
                if isinstance(real, nn.Parameter):
                    mark_as_parameter(tensor)
        for module in self._recurrent:
            weights = recurrent_weights(module)
            vars(module).update(zip(RNN_CACHES, (weights, [None if w is None else weakref.ref(w) for w in weights])))
        return self.module

    @contextmanager
    def holding(self, tensors: Sequence[Tensor]) -> Iterator[nn.Module]:
        for module in self.modules if recording.active() else ():
            _ = module.training  # which shows the module to the observer while it has the tensors that it will keep
        try:
            yield self.take(tensors)
            if any(table.get(name) is not tensors[k] for table, name, k in self._homes if k < len(tensors)):
                raise Unfusable("assigns to one of its parameters or buffers")
        finally:
            self.take(self.signature.tensors)
            self._rest()

    def _rest(self) -> None:
        """Between calls it must look the same each time, for the guards."""
        for module in self._recurrent:
            vars(module).update(dict.fromkeys(RNN_CACHES, ()))

    def own_ids(self) -> set[int]:
        """Of the modules and dicts that are the stand-in's alone."""
        made = [twin for key, twin in self._twins.items() if id(twin) != key]
        return {*map(id, made), *(id(vars(module)) for module in self.modules)}

    def _twin(self, value: Any) -> Any:
        """A copy if the value is a module or leads to one, and else the value itself."""
        if id(value) not in self._twins:
            self._twins[id(value)] = value  # for one that leads back to itself
            self._twins[id(value)] = self._module(value) if isinstance(value, nn.Module) else self._rebuilt(value)
        return self._twins[id(value)]

    def _module(self, module: nn.Module) -> nn.Module:
        twin = self._twins[id(module)] = object.__new__(type(module))
        left_out = ("_compiled_call_impl", *getattr(type(module), "transient", ()))
        for name, value in vars(module).items():
            if name in TABLES:
                table = vars(twin)[name] = self._twins.setdefault(id(value), copy.copy(value))
                table.update({key: self._twin(item) for key, item in value.items()})
            elif name not in left_out:
                vars(twin)[name] = self._twin(value)
        if isinstance(module, Holder):
            vars(twin)["execution"] = "loop"
        for name, slot in values.slots_of(type(module)):
            if hasattr(module, name):
                slot.__set__(twin, self._twin(slot.__get__(module)))
        return twin

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        table: Any = value if isinstance(value, dict) else attributes_of(value)
        if values.is_too_large(value):
            return value
        if kind in (list, tuple):
            parts = list(value)
        elif kind is MethodType:
            parts = [value.__func__, value.__self__]
        elif kind is partial:
            parts = [value.func, value.args, value.keywords]
        elif kind is FunctionType:
            parts = [value.__defaults__, *(entry.then for entry in values.variables(value).values())]
        elif table is not None and (table is value or id(value) in self.signature.held):
            parts = list(dict.values(table))
        else:
            return value
        twins = list(map(self._twin, parts))
        if all(map(is_, twins, parts)):
            return value
        if kind is FunctionType:
            given = zip(value.__closure__ or (), parts[1:], twins[1:])
            cells = tuple(cell if part is twin else CellType(twin) for cell, part, twin in given)
            function = FunctionType(value.__code__, value.__globals__, None, twins[0], cells)
            function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, vars(value)
            return function
        if kind is partial:
            return partial(twins[0], *twins[1], **twins[2])
        if kind in (list, tuple, MethodType):
            return MethodType(*twins) if kind is MethodType else kind(twins)
        twin = copy.copy(value)
        (twin if table is value else vars(twin)).update(zip(dict.keys(table), twins))
        return twin
