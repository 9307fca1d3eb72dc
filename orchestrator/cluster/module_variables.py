"""The variables of the user's own modules that a function may read.

A pickle only names an imported module, and its functions and classes. A worker imports them afresh, so a setting like
`config.SCALE` would have its first value there. These variables therefore travel with the function.
"""

import functools
import importlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from orchestrator.cluster.startup import is_installed


class Variable(NamedTuple):
    owner: str | type  # a module's name, or a class
    name: str
    value: Any

    def assign(self) -> None:
        setattr(self._holder(), self.name, self.value)

    def as_it_is_now(self) -> "Variable":
        return self._replace(value=getattr(self._holder(), self.name, None))

    def _holder(self) -> Any:
        return importlib.import_module(self.owner) if isinstance(self.owner, str) else self.owner


@functools.cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (
        file is not None and module.partition(".")[0] != "orchestrator" and not is_installed(file)
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def reached_from(roots: Iterable[Any]) -> list[Variable]:
    """Follows the names in the code, so it finds too many and not too few, unless a name is computed."""
    waiting, seen, mentioned = list(roots), dict[int, Any](), dict[str, None]()
    holders: list[tuple[str | type, Any]] = []  # modules and classes, whose attributes any mentioned name may be
    found: dict[tuple[str | type, str], Any] = {}

    def note(owner: str | type, name: str, value: Any) -> None:
        if (owner, name) not in found and not name.startswith("__"):
            found[owner, name] = value
            waiting.append(value)

    while waiting:
        while waiting:
            if id(value := waiting.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, types.ModuleType):
                holders += [(value.__name__, vars(value))] * _is_users(value.__name__)
            elif isinstance(value, type):
                for kind in (kind for kind in value.__mro__ if _is_users(kind.__module__)):
                    holders.append((kind, vars(kind)))
                    waiting += [own for name, own in vars(kind).items() if name in ("forward", "__call__", "__init__")]
            elif not isinstance(value, types.FunctionType):
                waiting += [type(value), *_wrapped_by(value)]
            elif _is_users(module := str(value.__globals__.get("__name__"))):
                mentioned |= (names := dict.fromkeys(_names(value.__code__)))
                waiting += [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
                for name in (name for name in names if name in value.__globals__):
                    note(module, name, value.__globals__[name])
            else:
                waiting += _wrapped_by(value)
        for owner, table in holders:
            for name in (name for name in mentioned if name in table):
                note(owner, name, table[name])
    # The main script's functions and classes are pickled whole, with their variables.
    return [
        Variable(owner, name, value)
        for (owner, name), value in found.items()
        if (owner if isinstance(owner, str) else owner.__module__) != "__main__" and not _is_code(value)
    ]


def _wrapped_by(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    is_wrapper = isinstance(value, types.FunctionType | staticmethod | classmethod)
    return [value.__wrapped__] if is_wrapper and hasattr(value, "__wrapped__") else []


def _is_code(value: Any) -> bool:
    return isinstance(value, types.ModuleType | type) or hasattr(type(value), "__get__")
