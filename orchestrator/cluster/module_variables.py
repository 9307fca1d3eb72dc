"""The variables outside a function or a member that the user's own code in it may read.

A pickle only names an imported module, and its functions and classes. A worker imports them afresh, so a setting like
`config.SCALE` would have its first value there. Such variables therefore travel by themselves. The main script's code
is pickled whole, with the values that its variables have at that moment, so it is sent again when one has changed.
"""

import functools
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from orchestrator.analysis import values
from orchestrator.analysis.watch import MISSING, Entry, Table, Watch, attributes_of, reading, whole
from orchestrator.capture.bytecode import ANY_NAME, lines_of
from orchestrator.cluster.startup import is_installed
from orchestrator.compat.tensors import version, without_interception
from orchestrator.transport import frames

_WHAT = "a variable that members read"
_NOT_IN_A_CALL = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__del__"}


class Variable(NamedTuple):
    owner: str | type  # a module's name, or a class
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{getattr(self.owner, '__qualname__', self.owner)}.{self.name}"

    def assign(self) -> None:
        if (old := value_of(self.owner, self.name)) is not self.value:  # an enum's member could not be set again
            setattr(_holder(self.owner), self.name, self.value)
            _as_imported.setdefault((self.owner, self.name), old)

    def as_it_is_now(self) -> "Variable":
        return self._replace(value=value_of(self.owner, self.name))

    def or_own(self) -> "Variable":
        """This process's own object if it is no different, since a copy of a sentinel would not be that sentinel."""
        own = self.as_it_is_now()
        try:
            theirs, ours = frames.encode(self), frames.encode(own)
        except Exception:
            return self
        return own if theirs.body == ours.body and not theirs.tensors and own.value is not MISSING else self


_as_imported: dict[tuple[str | type, str], Any] = {}  # on a worker: what each assigned variable was before


def undo_assignments() -> None:
    """The coordinator may since have deleted a variable, or put a definition back."""
    while _as_imported:
        (owner, name), value = _as_imported.popitem()
        if value is MISSING:
            delattr(_holder(owner), name)
        else:
            setattr(_holder(owner), name, value)


def _holder(owner: str | type) -> Any:
    return importlib.import_module(owner) if isinstance(owner, str) else owner


def value_of(owner: str | type, name: str) -> Any:
    return vars(_holder(owner)).get(name, MISSING)


@functools.cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and not _is_ours(module) and not is_installed(file))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "orchestrator"


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and _is_users(str(value.__globals__.get("__name__")))


def _is_pickled_whole(kind: type) -> bool:
    return kind.__module__ == "__main__" or "<" in kind.__qualname__


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, types.CodeType) else ()


class Reach:
    """All that the code of some functions and classes can reach by name, on any of its lines.

    It does not look into installed packages' code, nor into a collection that is too large to watch.
    """

    def __init__(self, roots: Iterable[Any], attributes: Iterable[str] = ()) -> None:
        """`attributes` are further ones that something uses."""
        self._waiting, self._seen = list(roots), dict[int, Any]()
        self.attributes = {"forward", "backward", *attributes}  # and all that the code mentions
        self._holders: list[tuple[str | type, dict[str, Any]]] = []  # modules and classes
        self._found: dict[tuple[int, str], tuple[dict[str, Any], Variable]] = {}  # with the dict that each is in
        while self._waiting:
            while self._waiting:
                if id(value := self._waiting.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for owner, table in self._holders:
                # A name that is computed may be that of any setting, but to follow all code would find too much.
                computed = [name for name in table if ANY_NAME in self.attributes and _is_setting(table[name])]
                self._note(owner, table, self.attributes.union(computed))

    def _note(self, owner: str | type, table: dict[str, Any], names: set[str]) -> None:
        for name in sorted(names.intersection(table)):
            if (id(table), name) not in self._found and not name.startswith("__"):
                self._found[id(table), name] = table, Variable(owner, name, table[name])
                self._waiting.append(value := table[name])
                self._waiting += [value.__init__] if issubclass(type(value), type) else []  # it may be called

    def _visit(self, value: Any) -> None:
        if issubclass(type(value), types.ModuleType):
            self._holders += [(value.__name__, vars(value))] * _is_users(value.__name__)
        elif issubclass(type(value), type):
            self._visit_class(value)
        elif _is_users_function(value):
            self._visit_function(value)
        elif _is_data(value):
            self._waiting.append(type(value))
        self._waiting += _held_by(value)

    def _visit_class(self, kind: type) -> None:
        """Python calls the special methods, and a library's base class those that override its own."""
        libraries = [base for base in kind.__mro__ if not _is_users(base.__module__) and base is not nn.Module]
        for base in (base for base in kind.__mro__ if _is_users(base.__module__)):
            self._holders.append((base, table := values.class_table(base)))
            self._waiting += [
                own
                for name, own in table.items()
                if name not in _NOT_IN_A_CALL
                and type(own) is types.FunctionType
                and (name.startswith("__") or any(name in vars(library) for library in libraries))
            ]

    def _visit_function(self, function: types.FunctionType) -> None:
        names = function.__globals__
        for code in _codes(function.__code__):
            for line in lines_of(code).values():
                self.attributes |= line.attributes
                self._note(names["__name__"], names, line.globals)
                for module, level in line.imports:
                    with suppress(ImportError):  # a relative import outside a package, on a line that may never run
                        name = importlib.util.resolve_name("." * level + module, names.get("__package__"))
                        self._waiting += [sys.modules.get(name.partition(".")[0]), sys.modules.get(name)]
                    self.attributes.update(code.co_names)  # among them are those that it imports

    @property
    def variables(self) -> list[Variable]:
        """Those that a pickle of the code would leave out."""
        return [own for _, own in self._found.values() if not _goes_with_its_code(own) and not _is_definition(own)]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self._seen.values() if issubclass(type(value), Tensor)]

    def watch(self) -> Watch:
        """Of all of it, and of the attributes that a module or a class may yet get."""
        tables = [_table(table, [own.name]) for table, own in self._found.values()]
        tables += [_table(table, self.attributes) for _, table in self._holders]
        return _watch(tables, self._seen.values())

    def watch_what_stays(self) -> Watch:
        """Of what no pickle takes along: an imported function itself, its closure, defaults and attributes."""
        definitions = [own for _, own in self._found.values() if _is_definition(own) and not _goes_with_its_code(own)]
        waiting, held = [own.value for own in definitions], {}
        while waiting:
            if id(value := waiting.pop()) not in held:
                held[id(value)] = value
                waiting += _held_by(value)
        replaced = [reading(f"`{own}`", functools.partial(_definition_now, own)) for own in definitions]
        return _watch(replaced, held.values())


def methods_pickled_whole(kinds: Iterable[type]) -> set[str]:
    bases = {base for kind in kinds for base in kind.__mro__ if _is_users(base.__module__) and _is_pickled_whole(base)}
    return {name for base in bases for name in vars(base)} - {"forward"}


def _held_by(value: Any) -> list[Any]:
    attributes = attributes_of(value) or {}
    if _can_change(value):
        return [*(values.contents(_WHAT, value) or values.NOTHING).held, *attributes.values()]
    return [attributes["__wrapped__"]] if "__wrapped__" in attributes else []


def _can_change(value: Any) -> bool:
    return _is_users_function(value) or _is_data(value)


def _is_data(value: Any) -> bool:
    """What a cache holds is no setting."""
    kind = type(value)
    other = issubclass(kind, Tensor | type | types.ModuleType | types.FunctionType) or _is_ours(kind.__module__)
    ignored = value is MISSING or hasattr(kind, "cache_info")
    return not (other or ignored or values.is_constant(value) or values.is_too_large(value))


def _is_setting(value: Any) -> bool:
    return values.is_constant(value) or type(value) in (tuple, list, dict)


def _table(table: dict[str, Any], names: Iterable[str]) -> Table:
    keys = {name: f"`{name}`" for name in names if not name.startswith("__")}
    return Table(_WHAT, table, {name: table[name] for name in keys if name in table}, keys)


def _watch(tables: Iterable[Entry], held: Iterable[Any]) -> Watch:
    entries = list(tables)
    with without_interception():
        for value in held:
            if issubclass(type(value), Tensor):
                entries.append(_tensor_entry(value))
            elif _can_change(value):
                entries += (values.contents(_WHAT, value) or values.NOTHING).entries
                entries += values.slot_entries(_WHAT, value)
                entries += [] if (attributes := attributes_of(value)) is None else [whole(_WHAT, attributes)]
        return Watch(entries)


def _tensor_entry(tensor: Tensor) -> Entry:
    """Comparing the values also finds an edit through `.data`, but would wait for a GPU."""
    if tensor.is_cpu and not tensor.is_sparse and tensor.nbytes <= values.LARGEST_ARRAY:
        return values.tensor_values(_WHAT, tensor)
    return reading(_WHAT, lambda: tensor.is_inference() or version(tensor))


def _goes_with_its_code(variable: Variable) -> bool:
    owner = variable.owner
    return owner == "__main__" if isinstance(owner, str) else _is_pickled_whole(owner)


def _is_definition(variable: Variable) -> bool:
    """Is it code that importing the module puts there, as far as its name tells?"""
    owner, name, value = variable
    value = value.__func__ if type(value) is staticmethod else value
    if isinstance(value, type | types.FunctionType):
        module = owner if isinstance(owner, str) else owner.__module__
        return (value.__module__, value.__name__) == (module, name)
    return isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")


def _definition_now(definition: Variable) -> Any:
    """As it was, if what has taken its place can travel."""
    now = definition.as_it_is_now()
    return now.value if _is_definition(now) else definition.value
