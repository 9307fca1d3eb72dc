"""The variables of modules and classes that a watched call has read, on their way to the workers.

A pickle only names an imported module, and its functions and classes. A worker imports them afresh, so a setting like
`config.SCALE` would have its first value there. Such variables therefore travel by themselves. The main script's code
is pickled whole, with the values that its variables have at that moment.
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from orchestrator.base.process import is_installed, users_modules
from orchestrator.transport import frames
from orchestrator.transport.packing import pack, unpack
from orchestrator.watch import trust
from orchestrator.watch.guards import MISSING
from orchestrator.watch.state import PythonState
from orchestrator.watch.values import is_constant


class Variable(NamedTuple):
    owner: str | type  # a module's name, or a class
    name: str

    @property
    def holder(self) -> Any:
        return importlib.import_module(self.owner) if isinstance(self.owner, str) else self.owner

    def get(self) -> Any:
        return vars(self.holder).get(self.name, MISSING)


Packed = dict[Variable, bytes]
Names = dict[int, Callable[[], Any]]
_as_imported: dict[Variable, Any] = {}  # on a worker: what each variable was before it was assigned


def read_by(state: PythonState) -> Iterator[Variable]:
    """Those that a pickle of the code would leave out. Of an installed package, only plain settings travel."""
    scopes = [(str(scope.get("__name__")), scope, names) for scope, names in state.scopes.values()]
    classes: list[Any] = [
        (table.owner, table.then, state.names.keys()) for table in state.by_name if table.owner is not None
    ]
    for owner, table, names in (*scopes, *classes):
        module = owner if isinstance(owner, str) else owner.__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        if file is None or module == "__main__" or "<" in getattr(owner, "__qualname__", ""):
            continue
        if trust.is_standard(file) or trust.author_of_module(module) is not trust.Author.FOREIGN:
            continue
        for name in sorted(name for name in names & table.keys() if not name.startswith("__")):
            if type(table[name]) in (bool, int, float, str) or not is_installed(file):
                yield Variable(owner, name)


def _is_definition(variable: Variable, value: Any) -> bool:
    """Is it code that importing the module puts there, as far as its name tells?"""
    value = value.__func__ if type(value) is staticmethod else value
    if isinstance(value, type | types.FunctionType):
        return (value.__module__, value.__name__) == (
            getattr(variable.owner, "__module__", variable.owner),
            variable.name,
        )
    return isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")


def of_users_modules() -> Iterator[Variable]:
    """All of theirs and of their classes, for code that no watched call has shown to need fewer."""
    for module in users_modules():
        classes: list[Any] = [
            one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__
        ]
        for owner in (module.__name__, *classes):
            names = list(vars(Variable(owner, "").holder))
            yield from (Variable(owner, name) for name in names if not name.startswith("__"))


def packed(variables: Iterable[Variable]) -> tuple[Packed, Names]:
    """One that cannot be pickled is left out. With the names, another pickle refers to them and makes no copies."""
    values = {variable: variable.get() for variable in variables}
    # A copy of a sentinel would not be that sentinel, so even its own variable only names it.
    names: Names = {id(value): own.get for own, value in values.items() if type(value) is object}
    found: Packed = {}
    for variable, value in values.items():
        with suppress(Exception):
            if value is not MISSING and not _is_definition(variable, value):
                found[variable] = pack(value, names)
                if not (is_constant(value) or callable(value)):
                    names.setdefault(id(value), variable.get)
    return found, names


def assign(variables: Packed, device: torch.device) -> None:
    """On a worker, in place of those that it was sent before. It keeps its own object where that is no different."""
    while _as_imported:
        variable, value = _as_imported.popitem()
        delattr(variable.holder, variable.name) if value is MISSING else setattr(variable.holder, variable.name, value)
    for variable, body in variables.items():
        with suppress(Exception):
            value, own = unpack(body, device), variable.get()
            if value is not own and not _is_same(value, own):
                setattr(variable.holder, variable.name, value)
                _as_imported[variable] = own


def _is_same(one: Any, other: Any) -> bool:
    with suppress(Exception):
        first, second = frames.encode(one), frames.encode(other)
        return first.body == second.body and not first.tensors
    return False
