"""The Python state that a function can reach: its closure, its globals, and the objects and modules in those.

Only names that the code mentions are followed, so a counter that it never reads does not disturb its recording. Code
of installed libraries is not read; the modules that it calls are found as they run.
"""

import dis
import functools
import io
import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, distributions, nn, optim

from orchestrator.capture.host_reads import is_users
from orchestrator.compat.modules import HOOKS, children, own_buffers, own_parameters, step_hooks
from orchestrator.compat.tensors import hooks_of, without_interception
from orchestrator.optim.optimizer import Optimizer

# Beyond these, comparing a list, a dict or an array before each replay would cost more than most steps do.
_MOST_ITEMS, _LARGEST_ARRAY = 1 << 14, 1 << 20
_PLAIN = (bool, int, float, complex, str, bytes, type(None), logging.Logger)
_MODULE_STATE = frozenset(vars(nn.Module()))
# The methods that syntax calls without naming them.
_OPERATORS = "call getattr getitem setitem enter exit iter next len contains bool float int index neg"
_OPERATORS += " add radd iadd sub rsub mul rmul imul truediv rtruediv matmul pow"
_BY_NAME = {"getattr", "hasattr", "setattr", "vars"}  # these take an attribute's name as text
_STEPPING = {"step", "param_groups", "optimizer"}  # of optimisers and schedulers; interception.py follows these
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
MISSING: Any = object()


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that the code, and the code nested in it, mentions."""
    instructions = list(dis.get_instructions(code))
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own_globals = {i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {i.argval for i in instructions if i.opname.endswith(("_ATTR", "LOAD_METHOD"))}
    if own_globals & _BY_NAME:
        attributes |= {constant for constant in code.co_consts if isinstance(constant, str)}
    return frozenset(own_globals.union(*(n[0] for n in nested))), frozenset(attributes.union(*(n[1] for n in nested)))


def content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return MISSING


class _Slots:
    """An object's slots, read like the dict of its attributes."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __contains__(self, name: str) -> bool:
        return True

    def get(self, name: str, default: Any = MISSING) -> Any:
        return getattr(self._owner, name, default)

    __getitem__ = get


class Reachable:
    def __init__(self, function: Any, roots: Iterable[Any]) -> None:
        self.cells: list[tuple[str, types.CellType]] = []
        self.entries: list[tuple[str, Any]] = []  # a name in the dict of a module's globals or an object's attributes
        self.tables: list[tuple[str, Any]] = []
        self.too_large: list[tuple[str, Any]] = []  # tables and arrays, of which only the length is watched
        self.sized: list[tuple[str, Any]] = []  # the attributes of objects, to which one may be added
        self.iterators: list[str] = []
        self.generators: list[Any] = []  # of Python's and NumPy's random numbers
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.optimizers: list[optim.Optimizer] = []
        self.schedulers: list[Any] = []
        self.attributes = {f"__{name}__" for name in _OPERATORS.split()}
        self._whole_packages: set[str] = set()  # see `_hides_its_reads`
        self._of_modules: set[str] = set()  # the names of modules' attributes, which are followed even if unmentioned
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, set[str]]] = []  # each with the attributes that have been followed
        self._waiting: list[tuple[str, Any]] = [("an argument", root) for root in roots]
        self._entry_code = getattr(_innermost(function), "__code__", None)
        self._waiting.append(("the function", function))
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for owner, followed in self._objects:
                self._follow_attributes(owner, followed)

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def unwatchable(self) -> str | None:
        """What the code mentions that could change unnoticed, worded to follow 'it'."""
        large = "which is too large to check for edits; make it a tensor, outside the step"
        found = [(name, large) for name, value in self.too_large if not isinstance(value, tuple)]
        found += [(name, "an iterator, which a replay would not advance; pass its item in") for name in self.iterators]
        mentioned = (pair for pair in found if pair[0] in self.attributes or pair[0] not in self._of_modules)
        return next((f"uses `{name}`, {why}" for name, why in mentioned), None)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen or value is MISSING:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, optim.Optimizer):
            self.optimizers.append(value)
            self._waiting += [(name, p) for group in value.param_groups for p in group["params"]]
            self._objects.append((value, set(_STEPPING)))
            if isinstance(value, Optimizer):  # it guards its own state, and its hooks are recorded, not called again
                self._objects[-1][1].add("state")
                self._waiting += [(name, hook) for table in step_hooks(value) for hook in table.values()]
        elif isinstance(value, optim.lr_scheduler.LRScheduler):
            self.schedulers.append(value)
            self._waiting.append((name, value.optimizer))
            self._objects.append((value, set(_STEPPING)))
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        elif isinstance(value, np.ndarray):
            (self.arrays if value.nbytes <= _LARGEST_ARRAY else self.too_large).append((name, value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._waiting += [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, functools.partial):
            self._waiting += [(name, value.func), (name, value.args), (name, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._waiting.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, list | tuple | set | dict | deque):
            self._visit_table(name, value)
        elif isinstance(value, types.BuiltinMethodType):  # such as history.append
            self._waiting.append((name, value.__self__))
        elif not isinstance(value, types.ModuleType) or is_users(getattr(value, "__file__", None) or "<frozen"):
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        self._objects.append((value, set()))
        attributes = getattr(value, "__dict__", {})
        self._waiting.append((name, attributes.get("__wrapped__")))
        if isinstance(attributes, dict) and not isinstance(value, types.ModuleType):
            if self._hides_its_reads(type(value)):
                self._visit_table(name, attributes)
            else:
                self.sized.append((name, attributes))

    def _hides_its_reads(self, kind: type) -> bool:
        """Is it a library's holder of values, such as a config or a distribution? Then all of it is watched."""
        if issubclass(kind, distributions.Distribution | distributions.Transform):
            return True
        packages = {base: base.__module__.partition(".")[0] for base in kind.__mro__}
        for base, package in packages.items():
            lookup = getattr(vars(base).get("__getattr__") or vars(base).get("__getitem__"), "__code__", None)
            if lookup is not None and not is_users(lookup.co_filename) and package not in ("torch", "orchestrator"):
                self._whole_packages.add(package)  # the values may lie in other objects of that package
        return not self._whole_packages.isdisjoint(packages.values())

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        # A placement watches its own tensors, and so does a stack while it is on the fast path.
        fast_path = getattr(type(tensor), "fast_path", None)
        if not hasattr(type(tensor), "report_use") or (fast_path is not None and not fast_path.active):
            self.tensors.append(tensor)
            with without_interception():
                self._waiting += [(name, hook) for hook in hooks_of(tensor)]

    def _visit_table(self, name: str, table: Any) -> None:
        if len(table) > _MOST_ITEMS:
            self.too_large.append((name, table))
            return
        if not isinstance(table, tuple):
            self.tables.append((name, table))
        self._waiting += [(name, item) for item in (table.values() if isinstance(table, dict) else table)]

    def _visit_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        for table in (children(module), own_parameters(module), own_buffers(module)):
            self._waiting += table.items()
        self._waiting += [(name, hook) for name in HOOKS for hook in getattr(module, name).values()]
        attributes = vars(module)
        own = attributes.keys() - _MODULE_STATE - set(getattr(module, "transient", ()))
        self._waiting += [(name, attributes[name]) for name in own]
        self._of_modules |= own
        if id(type(module)) not in self._seen:
            self._seen[id(type(module))] = type(module)
            self._objects.append((type(module), set()))
            self.attributes.add("forward")

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._waiting.append((code.co_name, vars(function).get("__wrapped__")))
        if code is not self._entry_code and not is_users(code.co_filename):
            return
        own_globals, attributes = _names_in(code)
        self.attributes |= attributes
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self.cells.append((name, cell))
            self._waiting.append((name, content(cell)))
        for name in own_globals:
            self._add_entry(name, function.__globals__)
        self._waiting += [(code.co_name, default) for default in function.__defaults__ or ()]
        self._waiting += (function.__kwdefaults__ or {}).items()

    def _add_entry(self, name: str, table: Any) -> None:
        self.entries.append((name, table))
        self._waiting.append((name, table.get(name)))

    def _follow_attributes(self, owner: Any, followed: set[str]) -> None:
        names, kind = self.attributes - followed, owner if isinstance(owner, type) else type(owner)
        followed |= names
        steps = isinstance(owner, optim.Optimizer | optim.lr_scheduler.LRScheduler)  # its code runs at every replay
        tables = [vars(base) for base in kind.__mro__ if not steps and _is_users_class(base, self._entry_code)]
        for name in names if hasattr(kind, "__slots__") and not isinstance(owner, type) else ():
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                self._add_entry(name, _Slots(owner))
        if not isinstance(owner, type) and isinstance(getattr(owner, "__dict__", None), dict):
            tables.append(vars(owner))
        for table in tables:
            for name in names & table.keys():
                self._add_entry(name, table)


def _is_users_class(kind: type, entry_code: Any) -> bool:
    codes = [value.__code__ for value in vars(kind).values() if isinstance(value, types.FunctionType)]
    plain = not codes and kind.__module__.partition(".")[0] not in ("builtins", "torch", "abc", "typing")
    return plain or any(code is entry_code or is_users(code.co_filename) for code in codes)


def _innermost(function: Any) -> Any:
    """The captured function's own code, which is read even if it belongs to a library."""
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            return function if isinstance(function, types.FunctionType) else type(function).__call__
