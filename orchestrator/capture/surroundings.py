"""The Python state that a function can reach: its closure, its globals, and the objects and modules in those.

Only names that the code mentions are followed, so a counter that it never reads does not disturb its recording. Code
of installed libraries is not read; the modules that it calls are found as they run.
"""

import dis
import functools
import logging
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn, optim

from orchestrator.capture.host_reads import is_users
from orchestrator.compat.modules import HOOKS, children, own_buffers, own_parameters
from orchestrator.compat.tensors import hooks_of, without_interception

# Beyond these, comparing a list, a dict or an array before each replay would cost more than most steps do.
_MOST_ITEMS, _LARGEST_ARRAY = 1 << 14, 1 << 20
_MOST_OBJECTS = 200_000
_PLAIN = (bool, int, float, complex, str, bytes, type(None), logging.Logger)
_MODULE_STATE = frozenset(vars(nn.Module()))
MISSING: Any = object()


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that the code, and the code nested in it, mentions."""
    instructions = list(dis.get_instructions(code))
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own_globals = {i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {i.argval for i in instructions if i.opname.endswith(("_ATTR", "LOAD_METHOD"))}
    return frozenset(own_globals.union(*(n[0] for n in nested))), frozenset(attributes.union(*(n[1] for n in nested)))


def content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return MISSING


class Reachable:
    def __init__(self, function: Any, roots: Iterable[Any]) -> None:
        self.cells: list[tuple[str, types.CellType]] = []
        self.entries: list[tuple[str, Any]] = []  # a name in the dict of a module's globals or an object's attributes
        self.tables: list[tuple[str, Any]] = []
        self.too_large: list[tuple[str, Any]] = []  # tables and arrays, of which only the length is watched
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.optimizers: list[optim.Optimizer] = []
        self.schedulers: list[Any] = []
        self.attributes: set[str] = {"__call__"}
        self._of_modules: set[str] = set()  # the names of modules' attributes, which are followed even if unmentioned
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, set[str]]] = []  # each with the attributes that have been followed
        self._waiting: list[tuple[str, Any]] = [("an argument", root) for root in roots]
        self._entry_code = getattr(_innermost(function), "__code__", None)
        self._waiting.append(("the function", function))
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for owner, followed in self._objects:
                self._follow_attributes(owner, followed)

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def unwatchable(self) -> str | None:
        """The name of something that the code mentions, and that could be edited unnoticed."""
        mutable = (name for name, value in self.too_large if not isinstance(value, tuple))
        return next((name for name in mutable if name in self.attributes or name not in self._of_modules), None)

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
        elif isinstance(value, optim.lr_scheduler.LRScheduler):
            self.schedulers.append(value)
            self._waiting.append((name, value.optimizer))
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
        elif isinstance(value, list | tuple | set | dict):
            self._visit_table(name, value)
        elif isinstance(value, types.BuiltinMethodType):  # such as history.append
            self._waiting.append((name, value.__self__))
        elif not isinstance(value, types.ModuleType) or is_users(getattr(value, "__file__", None) or "<frozen"):
            self._objects.append((value, set()))
            self._waiting.append((name, getattr(value, "__dict__", {}).get("__wrapped__")))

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

    def _add_entry(self, name: str, table: Any) -> None:
        self.entries.append((name, table))
        self._waiting.append((name, table.get(name)))

    def _follow_attributes(self, owner: Any, followed: set[str]) -> None:
        names, kind = self.attributes - followed, owner if isinstance(owner, type) else type(owner)
        followed |= names
        tables = [vars(base) for base in kind.__mro__ if _is_users_class(base, self._entry_code)]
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
