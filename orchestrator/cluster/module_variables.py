"""The variables outside a function or a member that the user's own code in it may read.

A pickle only names an imported module, and its functions and classes. A worker imports them afresh, so a setting like
`config.SCALE` would have its first value there. Such variables therefore travel by themselves. The main script's code
is pickled whole, with the values that its variables have at that moment, so it is sent again when one has changed.
"""

import functools
import importlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from orchestrator.analysis import values
from orchestrator.analysis.watch import MISSING, Entry, Table, Watch, attributes_of, reading, whole
from orchestrator.capture.bytecode import ANY_NAME, Line, lines_of
from orchestrator.cluster.startup import is_installed
from orchestrator.compat.tensors import version, without_interception
from orchestrator.transport import frames

_WHAT = "a variable that members read"


class Variable(NamedTuple):
    owner: str | type  # a module's name, or a class
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{getattr(self.owner, '__qualname__', self.owner)}.{self.name}"

    def assign(self) -> None:
        setattr(self._holder(), self.name, self.value)

    def as_it_is_now(self) -> "Variable":
        return self._replace(value=getattr(self._holder(), self.name, None))

    def or_own(self) -> "Variable":
        """This process's own object if it is no different, since a copy of a sentinel would not be that sentinel."""
        own = self.as_it_is_now()
        try:
            theirs, ours = frames.encode(self), frames.encode(own)
        except Exception:
            return self
        return own if theirs.body == ours.body and not theirs.tensors else self

    def _holder(self) -> Any:
        return importlib.import_module(self.owner) if isinstance(self.owner, str) else self.owner


@functools.cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and not _is_ours(module) and not is_installed(file))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "orchestrator"


def _lines(code: types.CodeType) -> Iterator[Line]:
    yield from lines_of(code).values()
    for inner in code.co_consts:
        yield from _lines(inner) if isinstance(inner, types.CodeType) else ()


class Reach:
    """All that the code of some functions and classes can reach by name, on any of its lines.

    It does not look into installed packages' code, nor into a collection that is too large to watch.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._waiting, self._seen = list(roots), dict[int, Any]()
        self._attributes: set[str] = set()  # that the code mentions
        self._holders: list[tuple[str | type, dict[str, Any]]] = []  # modules and classes
        self._found: dict[tuple[int, str], tuple[dict[str, Any], Variable]] = {}  # with the dict that each is in
        while self._waiting:
            while self._waiting:
                if id(value := self._waiting.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for owner, table in self._holders:
                # A name that is computed may be that of any setting, but to follow all code would find too much.
                computed = [name for name in table if ANY_NAME in self._attributes and _is_setting(table[name])]
                self._note(owner, table, self._attributes.union(computed))

    def _note(self, owner: str | type, table: dict[str, Any], names: set[str]) -> None:
        for name in sorted(names.intersection(table)):
            if (id(table), name) not in self._found and not name.startswith("__"):
                self._found[id(table), name] = table, Variable(owner, name, table[name])
                self._waiting.append(value := table[name])
                self._waiting += [value.__init__] if issubclass(type(value), type) else []  # it may be called

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self._holders += [(value.__name__, vars(value))] * _is_users(value.__name__)
        elif issubclass(kind, type):
            for base in (base for base in value.__mro__ if _is_users(base.__module__)):
                self._holders.append((base, table := values.class_table(base)))
                self._note(base, table, {"forward", "backward"})
                self._waiting += [table[name] for name in ("__call__", "__getattr__", "__getitem__") if name in table]
        elif kind is types.FunctionType and _is_users(module := str(value.__globals__.get("__name__"))):
            lines = list(_lines(value.__code__))
            self._attributes.update(*(line.attributes for line in lines))
            self._note(module, value.__globals__, set().union(*(line.globals for line in lines)))
            self._waiting += (values.contents(_WHAT, value) or values.NOTHING).held
        elif kind is types.FunctionType:
            self._waiting += [value.__wrapped__] if hasattr(value, "__wrapped__") else []
        elif _is_data(value):
            self._waiting += [kind, *(values.contents(_WHAT, value) or values.NOTHING).held]
            self._waiting += (attributes_of(value) or {}).values()

    @property
    def variables(self) -> list[Variable]:
        """Those that a pickle of the code would leave out."""
        return [variable for _, variable in self._found.values() if _travels(variable)]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self._seen.values() if issubclass(type(value), Tensor)]

    def watch(self) -> Watch:
        entries: list[Entry] = [
            Table(_WHAT, table, {own.name: own.value}, {own.name: _WHAT}) for table, own in self._found.values()
        ]
        for value in self._seen.values():
            is_function = type(value) is types.FunctionType
            if _is_users(str(value.__globals__.get("__name__"))) if is_function else _is_data(value):
                entries += (values.contents(_WHAT, value) or values.NOTHING).entries
                entries += values.slot_entries(_WHAT, value)
                entries += [] if (attributes := attributes_of(value)) is None else [whole(_WHAT, attributes)]
        with without_interception():
            return Watch([*entries, *map(_tensor_entry, self.tensors)])


def methods_of(kind: type) -> list[Any]:
    """The user's own, but for the one that has run already."""
    tables = [vars(base) for base in kind.__mro__ if _is_users(base.__module__)]
    return [own for table in tables for name, own in table.items() if name != "__init__" and hasattr(own, "__get__")]


def _is_data(value: Any) -> bool:
    kind = type(value)
    other = issubclass(kind, Tensor | type | types.ModuleType) or _is_ours(kind.__module__)
    return not (other or value is MISSING or values.is_constant(value) or values.is_too_large(value))


def _is_setting(value: Any) -> bool:
    return values.is_constant(value) or type(value) in (tuple, list, dict)


def _tensor_entry(tensor: Tensor) -> Entry:
    """Comparing the values also finds an edit through `.data`, but would wait for a GPU."""
    if tensor.is_cpu and not tensor.is_sparse and tensor.nbytes <= values.LARGEST_ARRAY:
        return values.tensor_values(_WHAT, tensor)
    return reading(_WHAT, lambda: tensor.is_inference() or version(tensor))


def _travels(variable: Variable) -> bool:
    """Not if it is pickled with the main script's code, or if importing its module defines it."""
    owner, name, value = variable
    module = owner if isinstance(owner, str) else owner.__module__
    if module == "__main__" or isinstance(value, types.ModuleType):
        return False
    if isinstance(value, type) or hasattr(type(value), "__get__"):
        is_assigned = isinstance(value, type | types.FunctionType)
        return is_assigned and (value.__module__, value.__name__) != (module, name)
    return True
