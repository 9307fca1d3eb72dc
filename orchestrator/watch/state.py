"""The Python state that one watched call has used, as entries for a Watch.

The observer calls `reach` for each value that the step can get hold of, before the step uses it. What a list or a dict
holds is reached with it. An object's attributes are reached one by one, as they are read. So everything that the step
touches either has been reached, or was made by the step itself and cannot matter to the next call.

Classes and SimpleNamespaces cannot report their reads. Of those, every name that the step mentions anywhere is watched.
"""

import io
import logging
import random
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from orchestrator.compat import ddp
from orchestrator.compat.autograd import graph_nodes
from orchestrator.compat.modules import STEP_HOOKS, TABLES, parameters_in
from orchestrator.compat.tensors import without_interception
from orchestrator.watch import bytecode, guards, recording, trust, values
from orchestrator.watch.guards import MISSING, Change, Entry, Table
from orchestrator.watch.intercept import owner_of
from orchestrator.watch.trust import Author

_AROUND_THE_GUARDS = {"__globals__", "f_globals", "f_locals", "cell_contents", "initial_seed"}
_AROUND_THE_GUARDS |= {"_version", "get_num_threads", "geterr", "get_printoptions"}  # state inside torch or NumPy
# Torch's own compiled objects whose state a replay follows, or that have none.
_OF_TORCH = (torch.Generator, torch.Stream, torch.Event, torch.jit.ScriptFunction, torch.UntypedStorage)
_OF_TORCH += ddp.COMPILED_CLASSES  # type: ignore[assignment]
_BY_CHANCE = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_IDENTITY = "{}, and so may tell one member from another; keep what differs between them in a buffer"
_OUTSIDE = "do that outside the step, and pass the result in"


@dataclass
class Watched:
    """An object that reports the reads and writes of its attributes."""

    owner: Any
    what: str
    before: dict[str, Any]  # attributes as they were when the call began
    reads: dict[str, str] = field(default_factory=dict)  # those whose old value it used, with words for each
    stores: dict[str, str] = field(default_factory=dict)  # those that it assigned, likewise
    shown: set[str] = field(default_factory=set)  # stores that a replay makes before a host call, for it to see
    assigned: set[str] = field(default_factory=set)  # stores since the latest such call
    tables: list[Table] = field(default_factory=list)  # of an nn.Module, until it is first used
    is_whole: bool = False

    @property
    def attributes(self) -> dict[str, Any]:
        return guards.attributes_of(self.owner) or {}

    def unshown(self) -> list[str]:
        return sorted(self.assigned & self.attributes.keys() - self.reads.keys())

    def must_store(self, name: str) -> bool:
        """Has the step assigned another value to the attribute, now or when a host call saw it?"""
        return name in self.shown or not guards.same_value(self.attributes.get(name, MISSING), self.before[name])


class PythonState:
    def __init__(
        self,
        refuse: Callable[..., None],
        add_leaf: Callable[[Tensor], None],
        instrument: Callable[[Any], None],
    ) -> None:
        """`add_leaf` is given each tensor that has no graph, and `instrument` makes an object report to us."""
        self._refuse, self._add_leaf, self._instrument = refuse, add_leaf, instrument
        self.objects: dict[int, Watched] = {}
        self.tensors: dict[int, Tensor] = {}
        self.names: dict[str, str] = {}  # of all attributes that the step has mentioned, with words for each
        self.spelled: dict[str, str] = {}  # those of them that foreign code has spelled out, with the first place
        self.globals: set[str] = set()  # the names of those that it has used, and of builtins
        self.arrays: list[np.ndarray] = []
        self.leaves: list[Tensor] = []  # those that may get a gradient
        self.impure: set[types.CodeType] = set()  # trusted functions that torch may call, and the step may not
        self.objects_read_back = 0  # reads of an object that the step has itself assigned, and may have made
        self.others: Collection[int] = ()  # the ids of the objects that it has a stand-in for, and so must not reach
        self.stand_ins: Collection[int] = ()  # the ids of the modules among those stand-ins
        self.code_in_reach: set[types.CodeType] = set()  # of the foreign functions that it could have called
        self.settings: set[tuple[str, str]] = set()  # the numbers and texts in reach of the user's own code, by name
        self.scopes: dict[int, tuple[dict[str, Any], set[str]]] = {}  # modules' dicts, with the names used in each
        self._entries: list[Entry] = []
        self._seen: dict[int, Any] = {}  # the values are kept, so that their ids stay theirs
        self.by_name: list[Table] = []
        self._whole: set[int] = set()  # the ids of those dicts among them of which it may have read everything
        self._reflects = False
        self._functions: dict[int, list[tuple[types.FunctionType, str | None]]] = {}  # by code, with a method's name
        self._variables: dict[int, dict[str, str]] = {}  # by code that has run: the variables that it has used
        self._guarded: set[Any] = set()  # cells, globals and slots that have an entry

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def ignore(self, made: Iterable[Any]) -> None:
        self._seen |= {id(value): value for value in made}

    def change(self) -> Change | None:
        """What the step has changed so far, apart from tensors and the attributes that it has assigned unread."""
        return guards.first_change(self.entries(facts=False))

    def changed_options(self, optimizer: optim.Optimizer) -> bool:
        groups = set(map(id, optimizer.param_groups))
        return any(isinstance(one, Table) and id(one.table) in groups and one.change() for one in self._entries)

    def entries(self, facts: bool = True) -> list[Entry]:
        """For all that the step has used so far. `facts` are those of tensors, which only recorded operators need."""
        found = [entry for entry in self._entries if facts or not isinstance(entry, guards.TensorFacts)]
        for table in self.by_name:
            found.append(table._replace(keys=None) if self._reflects or id(table.table) in self._whole else table)
        for one in self.objects.values():
            if one.reads or one.stores:
                if not isinstance(one.owner, types.ModuleType):  # its class was ours for the time
                    found.append(guards.identity(one.what, one.owner))
                if (attributes := guards.attributes_of(one.owner)) is not None:
                    then = {name: one.before.get(name, MISSING) for name in one.reads}
                    found.append(Table(one.what, attributes, then, one.reads))
        return found

    def as_it_is_now(self) -> list[Entry]:
        """For all that the step has used or assigned so far, to notice what it changes from here on."""
        entries = self.entries()
        entries += [Table(one.what, one.attributes, {}, one.stores) for one in self.objects.values() if one.stores]
        return list(map(guards.renewed, entries))

    def collections(self) -> list[Any]:
        """The lists, tuples, dicts, ModuleLists and ModuleDicts that the step has reached."""
        modules = [one for one in self.objects.values() if isinstance(one.owner, nn.Module)]
        tables = {id(one.attributes.get(name)) for one in modules for name in TABLES}
        kinds = list | tuple | dict | nn.ModuleList | nn.ModuleDict
        return [value for key, value in self._seen.items() if key not in tables and issubclass(type(value), kinds)]

    def reach(self, name: str, value: Any, place: str = "") -> None:
        """The step can get hold of `value`, which is called `name`, or is somewhere inside what is called so."""
        # A cache with several entries is a table of results, which another process need not have filled.
        is_table = hasattr(type(value), "cache_info") and value.cache_info().currsize > 1
        waiting, are_settings = [value], not is_table and not trust.is_library(place)
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if are_settings and kind in (bool, int, float, str, bytes):
                self.settings.add((name, repr(value)))
            self._require_no_other(name, value)
            if issubclass(kind, logging.Logger) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._entries.append(values.logger_level(value))
            # An enum, or a number of the user's own class, has methods and attributes.
            has_more = issubclass(kind, Enum | int | float | str) and values.is_changeable(kind)
            if id(value) not in self._seen and value is not MISSING and (has_more or not values.is_constant(value)):
                self._seen[id(value)] = value
                waiting += [kind, guards.attributes_of(value)] if has_more else self._visit(name, value, place)

    def _require_no_other(self, name: str, value: Any) -> None:
        if (value if type(value) is int else id(value)) in self.others:
            self._refuse(_IDENTITY.format(f"reaches a member, a layer or a parameter through `{name}`"))

    def _visit(self, name: str, value: Any, place: str) -> list[Any]:
        """Returns the values that come with it."""
        kind, what = type(value), (name if " " in name else f"`{name}`") + _read(place)
        if issubclass(kind, Tensor):
            return self._visit_tensor(what, value)
        if issubclass(kind, type):
            return self._visit_class(value)
        if issubclass(kind, types.ModuleType):
            return self._watch_attributes(name, value, place)
        if kind is types.FunctionType:
            return self._visit_function(what, value)
        if _is_ours(kind):
            return [(guards.attributes_of(value) or {}).get("__wrapped__")]
        if values.is_too_large(value):
            self._refuse(f"uses `{name}`, which is too large to check for edits; make it a tensor, outside the step")
            return []
        if (found := values.contents(what, value)) is None:
            return self._visit_compiled(name, value)
        if callable(value) and values.is_compiled(kind) and _is_trusted(value):  # one of torch's cached functions
            return [getattr(value, "__wrapped__", None)] if hasattr(value, "cache_info") else list(found.held)
        self._entries += found.entries
        if issubclass(kind, dict):  # a compiled class that is a key is there to be looked up, not called
            keys = len(found.held) // 2
            found = found._replace(
                held=[one for n, one in enumerate(found.held) if n >= keys or not _is_compiled_class(one)]
            )
        if issubclass(kind, np.ndarray):
            self.arrays.append(value)
        if kind is types.SimpleNamespace:
            return self._watch_by_name(what, vars(value))
        if not values.is_compiled(kind):
            return [*found.held, *self._watch_attributes(name, value, place)]
        return [*found.held, guards.attributes_of(value)]

    def _visit_compiled(self, name: str, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, _OF_TORCH):
            return []
        owner = getattr(value, "__self__", None) if callable(value) else None
        if not (owner is None or isinstance(owner, types.ModuleType) or _is_binding_record(owner)):
            return [owner]  # a method is as good as its object
        if hasattr(kind, "__objclass__"):  # a method of a compiled class
            return [value.__objclass__]
        if callable(value) and not issubclass(kind, torch.ScriptMethod):
            module = getattr(value, "__module__", None) or kind.__module__
            own = getattr(value, "__name__", name)
            if not trust.is_pure(module, own):
                reason = f"calls {module}.{own}, which has to run every time; {_OUTSIDE}".replace("builtins.", "")
                self._refuse(reason, by_chance=module == "time")
        elif issubclass(kind, io.IOBase):
            self._refuse(f"uses the file `{name}`, as print does; {_OUTSIDE}")
        elif issubclass(kind, Iterator):
            self._refuse(f"uses `{name}`, an iterator, which has to advance every time; pass its item in")
        elif "random" in f"{kind.__module__}.{kind.__name__}".lower():
            reason = f"uses `{name}`, which is or holds a random generator of Python or NumPy; {_OUTSIDE}"
            self._refuse(reason, by_chance=value in _BY_CHANCE)
        else:
            self._refuse(
                f"uses `{name}`, which is or holds a {kind.__name__}, whose state cannot be watched; {_OUTSIDE}"
            )
        return []

    def _visit_tensor(self, what: str, tensor: Tensor) -> list[Any]:
        with without_interception():
            found = [vars(tensor), *self._add_tensor(what, tensor)]
            if not tensor.is_leaf:  # a backward can reach the leaves behind it
                found += [node.variable for node in graph_nodes([tensor]) if hasattr(node, "variable")]
        self._seen[id(found[0])] = found[0]
        self._entries.append(table := guards.whole(f"the attributes of {what}", found[0]))
        return [*found[1:], *table.then.values()]

    def _add_tensor(self, what: str, tensor: Tensor) -> list[Any]:
        """Returns its hooks. A placement watches its own tensors, and so does a stack while it is on the fast path."""
        owner = owner_of(tensor)
        if (owner is not None and owner.active) or id(tensor) in self.tensors:
            return []
        self.tensors[id(tensor)] = tensor
        self._entries.append(facts := guards.tensor_facts(what, tensor))
        with without_interception():
            if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()):  # the step may unfreeze it
                self.leaves.append(tensor)
            if tensor.is_leaf:
                self._add_leaf(tensor)
        return facts.hooks

    def _visit_class(self, kind: type) -> list[Any]:
        module = str(kind.__module__)
        if (values.is_compiled(kind) and not trust.is_pure(module, kind.__name__)) or trust.is_impure(module):
            self._refuse(f"uses {module}.{kind.__name__}, whose results may differ from call to call; {_OUTSIDE}")
        if not values.is_changeable(kind):
            return []
        table = values.class_table(kind)
        for name, value in table.items() if trust.author_of_module(module) is not Author.TRUSTED else ():
            self._know_functions_in(value, name)
        members = kind.__members__.values() if issubclass(kind, Enum) else ()
        return [*kind.__bases__, type(kind), *members, *self._watch_by_name(f"the class {kind.__name__}", table, kind)]

    def _visit_function(self, what: str, function: types.FunctionType) -> list[Any]:
        """Its closure and its globals are reached line by line, if it runs."""
        module = str(function.__globals__.get("__name__"))
        if trust.is_impure(module):
            self.impure.add(function.__code__)
        self._know_functions_in(function, None)
        if trust.author_of_module(module) in (Author.TRUSTED, Author.ENGINE):
            return [vars(function).get("__wrapped__")]
        self.code_in_reach.add(function.__code__)
        self._entries.append(table := guards.whole(f"the attributes of {what}", vars(function)))
        return [value for name, value in table.then.items() if not name.startswith("__") or name == "__wrapped__"]

    def _know_functions_in(self, value: Any, method: str | None) -> None:
        """A frame does not say which function it belongs to, so those that might run are listed by their code."""
        kind = type(value)
        inner: list[Any] = []
        if kind is types.FunctionType:
            known = self._functions.setdefault(id(value.__code__), [])
            if (value, method) in known:
                return
            known.append((value, method))
            if (used := self._variables.get(id(value.__code__))) is not None:
                self._has_run(value, method, used)
            inner = [vars(value).get("__wrapped__"), *(entry.then for entry in values.variables(value).values())]
            inner = [one for one in inner if type(one) is types.FunctionType]
        elif issubclass(kind, property):
            inner = [value.fget, value.fset, value.fdel]
        elif kind in (staticmethod, classmethod):
            inner = [value.__func__]
        for one in inner:
            self._know_functions_in(one, method)

    def knows(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def runs(self, code: types.CodeType) -> None:
        if id(code) not in self._variables:
            self._variables[id(code)], self._seen[id(code)] = {}, code
            for function, method in list(self._functions.get(id(code), ())):
                self._has_run(function, method, {})

    def uses_variable(self, code: types.CodeType, name: str, place: str) -> None:
        if name not in (used := self._variables[id(code)]):
            used[name] = place
            for function, _ in list(self._functions.get(id(code), ())):
                self._guard_variable(function, name, place)

    def _has_run(self, function: types.FunctionType, method: str | None, variables: dict[str, str]) -> None:
        if method is not None:  # syntax calls some methods without naming them
            self.mention(method, "")
        if function not in self._guarded:
            self._guarded.add(function)
            self._entries += (definition := values.definition(function))
            self.reach(f"{function.__name__}.__defaults__", tuple(entry.then for entry in definition), trust.place())
        for name, place in list(variables.items()):
            self._guard_variable(function, name, place)

    def _guard_variable(self, function: types.FunctionType, name: str, place: str) -> None:
        cell = values.cells_of(function)[name]
        if id(cell) not in self._guarded:
            self._guarded.add(id(cell))
            self._entries.append(entry := values.variable(f"`{name}`{_read(place)}", cell))
            self.reach(name, entry.then, place)

    def uses_global(self, scope: dict[str, Any], builtins: dict[str, Any], name: str, place: str) -> None:
        if (id(scope), name) not in self._guarded:
            self._guarded.add((id(scope), name))
            self.globals.add(name)
            self.scopes.setdefault(id(scope), (scope, set()))[1].add(name)
            if self.others and name in ("id", "hash") and not trust.is_library(place):
                self._refuse(_IDENTITY.format(f"calls `{name}`"))
            value = guards.original(scope.get(name, MISSING))
            self._entries.append(Table("", scope, {name: value}, {name: f"`{name}`{_read(place)}"}))
            self.reach(name, builtins.get(name) if value is MISSING else value, place)

    def _watch_by_name(self, what: str, table: dict[str, Any], owner: type | None = None) -> list[Any]:
        then = guards.originals(table)
        self.by_name.append(Table(what, table, then, self.names, owner))
        for name in [name for name in then if name in self.names or (self._reflects and not name.startswith("_"))]:
            self._reach_member(name, then[name])
        return []

    def _reach_member(self, name: str, value: Any) -> None:
        if name in self.names or not (callable(value) or isinstance(value, property | classmethod)):
            self.reach(name, value, trust.place())

    def spell(self, name: str, place: str) -> None:
        """Foreign code names an attribute, of whatever object."""
        if name in _AROUND_THE_GUARDS:
            self._refuse(f"reads `{name}`, which cannot be watched; {_OUTSIDE}")
        if name == bytecode.ANY_NAME:
            self._notice_reflection()
        self.spelled.setdefault(name, place)
        self.mention(name, place)

    def mention(self, name: str, place: str) -> None:
        """Some attribute of this name is used."""
        if name in self.names:
            return
        self.names[name] = f"`{name}` of a class or a SimpleNamespace" + (place and f" (that name is used{place})")
        for table in list(self.by_name):
            if name in table.then:
                self.reach(name, table.then[name], place)

    def use_whole(self, name: str, value: Any) -> None:
        """A line may compare, copy or print `value`, or else some attribute that is called `name`."""
        for table in list(self.by_name):
            is_it = table.table is guards.attributes_of(value) or table.what.startswith(f"`{name}`")
            if is_it and table.owner is None and id(table.table) not in self._whole:
                self._whole.add(id(table.table))
                self.reach(name, tuple(table.then.values()))

    def _notice_reflection(self) -> None:
        if not self._reflects:
            self._reflects = True
            for table in list(self.by_name):
                for own, value in table.then.items():
                    if not own.startswith("_"):
                        self._reach_member(own, value)

    def _watch_attributes(self, name: str, owner: Any, place: str) -> list[Any]:
        what = f"`{name}`"
        self.objects[id(owner)] = watched = Watched(owner, what, {})
        kind = type(owner)
        self._instrument(owner)
        if issubclass(kind, nn.Module):
            return [kind, *self._note_module(watched, place)]
        hooks = [watched.attributes.get(name) for name in STEP_HOOKS]
        if issubclass(kind, optim.Optimizer):
            for group in watched.attributes.get("param_groups", ()):
                for parameter in group["params"]:
                    self._require_no_other(name, parameter)
                    self.reach("hook", tuple(self._add_tensor(f"a parameter of {what}", parameter)))
        return [kind, *hooks]

    def _note_module(self, watched: Watched, place: str) -> list[Any]:
        """The engine lends a member other tensors while it runs, so what it has now is noted before any use.

        Members that fuse are never used, and their grouping watches them. They may still get gradients.
        """
        watched.before = attributes = dict(watched.attributes)
        watched.what = what = f"the {type(watched.owner).__name__} {watched.what}"
        if (work := ddp.unseen_work(watched.owner)) is not None:
            self._refuse(f"uses DistributedDataParallel with {work}, which a replay could not repeat; leave that out")
        tables = {name: attributes[name] for name in TABLES if isinstance(attributes.get(name), dict)}
        for name, table in tables.items():
            self._seen[id(table)] = table
            watched.tables.append(guards.whole(f"the {_plain_name(name)} of {what}", table))
        hooks = []
        for name, parameter in tables.get("_parameters", {}).items():
            if parameter is not None:
                hooks += self._add_tensor(f"`{name}` of {what}{_read(place)}", parameter)
        if self._defers_members(watched.owner):
            what = f"a parameter of {what}{_read(place)}"
            with recording.paused():
                return [hook for one in parameters_in(watched.owner) for hook in self._add_tensor(what, one)]
        for name, child in tables.get("_modules", {}).items():
            self.reach(name, child, place)
        return hooks

    def _defers_members(self, owner: Any) -> bool:
        """A container's members are reached at their first use, which a fused one never has, unless they are barred."""
        return hasattr(type(owner), "member_list") and not self.others

    def _first_use(self, watched: Watched, place: str) -> None:
        tables, watched.tables = watched.tables, []
        self._entries += tables
        for table in tables:
            for name, value in table.then.items():
                # Between calls a stand-in has the real member's tensors, and in one it has others.
                lent = id(value) in self.others and id(watched.owner) in self.stand_ins
                if not lent and not (isinstance(value, nn.Module) and self._defers_members(watched.owner)):
                    self.reach(name if isinstance(name, str) else "hook", value, place)

    def _old_value(self, watched: Watched, name: str) -> Any:
        if name not in watched.before:
            value = MISSING if isinstance(watched.owner, nn.Module) else watched.attributes.get(name, MISSING)
            watched.before[name] = guards.original(value)
        return watched.before[name]

    def read(self, watched: Watched, name: str, place: str) -> None:
        """The step is about to read the attribute, for the first time."""
        watched.reads[name] = f"`{name}` of {watched.what}{_read(place)}"
        self._first_use(watched, place)
        self.reach(name, self._old_value(watched, name), place)
        if isinstance(watched.owner, types.ModuleType):
            self.scopes.setdefault(id(watched.attributes), (watched.attributes, set()))[1].add(name)
        else:
            self.mention(name, place)
        if (slot := dict(values.slots_of(type(watched.owner))).get(name)) is not None:
            self._entries.append(entry := values.slot_entry(watched.reads[name], watched.owner, slot))
            self.reach(name, entry.then, place)

    def read_back(self, watched: Watched, name: str) -> None:
        """The step is about to read an attribute that it has assigned."""
        value = watched.attributes.get(name)
        self.objects_read_back += not (self.has(value) or isinstance(value, Tensor) or values.is_constant(value))

    def store(self, watched: Watched, name: str, place: str) -> None:
        """The step is about to assign the attribute."""
        self._first_use(watched, place)
        self._old_value(watched, name)
        self.mention(name, place)
        if name not in watched.reads and name in dict(values.slots_of(type(watched.owner))):
            self.read(watched, name, place)
        watched.assigned.add(name)
        watched.stores[name] = f"`{name}` of {watched.what}{place}"

    def read_all(self, watched: Watched, place: str) -> None:
        """The step has got hold of the object's `__dict__`, or may have gone around its reports."""
        if watched.is_whole:
            return
        watched.is_whole, attributes = True, watched.attributes
        hidden = getattr(type(watched.owner), "transient", ())
        for name in [*attributes, *dict(values.slots_of(type(watched.owner)))]:
            if name not in watched.reads and name not in watched.stores and name not in hidden:
                self.read(watched, name, place)
        watched.reads.setdefault("__dict__", "")
        self._entries.append(guards.reading(f"the set of attributes of {watched.what}", attributes.__len__))

    def read_parameter_lists(self, watched: Watched) -> None:
        """Of an optimiser's groups, `zero_grad` uses only the parameters. A scheduler may change the rest."""
        if (groups := watched.attributes.get("param_groups")) is None or (id(groups), "params") in self._guarded:
            return
        self._guarded.add((id(groups), "params"))
        what = f"the parameters of {watched.what}"
        self._entries += [Table(what, watched.attributes, {"param_groups": groups}, {"param_groups": what})]
        self._entries += [guards.Items(what, groups, tuple(groups))]
        for group in groups:
            self._entries.append(Table(what, group, {"params": group["params"]}, {"params": what}))
            self.reach("params", group["params"])


def _read(place: str) -> str:
    return place and f" (read{place})"


def _is_compiled_class(value: Any) -> bool:
    return issubclass(type(value), type) and values.is_compiled(value)


def _is_ours(kind: type) -> bool:
    """The engine's own objects speak for themselves. Its modules and optimisers have attributes that users set."""
    ours = trust.author_of_module(str(kind.__module__)) is Author.ENGINE or kind.__module__ == "torch._ops"
    return ours and not issubclass(kind, nn.Module | optim.Optimizer | tuple)


def _is_binding_record(owner: Any) -> bool:
    """pybind11 makes each of its functions a method of such an object."""
    return type(owner).__name__ == "PyCapsule" or type(owner).__module__.startswith("pybind11")


def _is_trusted(function: Any) -> bool:
    return trust.author_of_module(str(getattr(function, "__module__", ""))) in (Author.TRUSTED, Author.ENGINE)


def _plain_name(table: str) -> str:
    return "layers" if table == "_modules" else table.strip("_").replace("_", " ")
