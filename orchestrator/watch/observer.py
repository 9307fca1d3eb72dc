"""Watching the Python that really runs during a call.

Two things report to PythonState. A trace function sees each line of foreign code before it runs, with the globals,
variables and imports that the line names. And the classes of the objects that the call has reached are given a
`__getattribute__` and a `__setattr__`, which see each attribute, however its name was computed and whoever reads it.
"""

import importlib.util
import logging
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Self

from torch import Tensor, nn

from orchestrator.base import collector
from orchestrator.compat import ddp
from orchestrator.compat.autograd import backward_id
from orchestrator.compat.dispatch import caller, without_compiler
from orchestrator.compat.modules import GLOBAL_HOOKS, GLOBAL_STEP_HOOKS, TABLES
from orchestrator.compat.tensors import without_modes
from orchestrator.watch import bytecode, guards, host_reads, trust
from orchestrator.watch.patches import Patches
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import PythonState, Watched
from orchestrator.watch.trust import Author

_WHOLE_OBJECT = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
_OF_A_WALK = ("__dict__", "__class__", *TABLES)
_AROUND_REPORTS = {"__getattribute__", "__setattr__", "__delattr__"}
_ASKS_FOR_LEVEL = (logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__)


class Observer(ABC):
    def __init__(self, listener: Any, add_leaf: Callable[[Tensor], None]) -> None:
        """`listener` is the mode that sees the operators. `add_leaf` is given each tensor that has no graph."""
        self._listener, self.patches = listener, Patches()
        self.state = PythonState(self.refuse, add_leaf, self._instrument)
        self.codes: dict[CodeType, tuple[dict[str, Any], set[int]]] = {}  # that have run: their globals, and lines
        self.runs_in_backward = False  # has a backward called any of that code?
        self._thread = get_ident()
        self._lines: set[tuple[int, int, int]] = set()  # that have run: by code, globals and number
        self._nested: set[int] = set()  # the code of functions that the call can have defined
        self._made: dict[int, nn.Module] = {}  # by the call

    @abstractmethod
    def refuse(self, reason: str, by_chance: bool = False) -> None:
        """The call is about to do what cannot be followed. `by_chance` if that only gets it a draw or the time."""

    def before_write(self, place: str) -> None:  # noqa: B027
        """The line at `place` may change something."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        """It is in a cycle with what it has made, and must not keep the call's tensors until the collector runs."""
        vars(self.state).clear()
        vars(self).clear()

    @contextmanager
    def watching(self, roots: Mapping[str, Any], phase: Phase = Phase.RECORDED) -> Iterator[None]:
        tracer, on_call, listener = sys.gettrace(), self._on_call, self._listener
        # The collector runs finalisers and callbacks, such as JAX's, which would be taken for the call's own Python.
        with self.patches, collector.paused():
            self._report_attributes(nn.Module)
            for name, root in {**roots, "hook": (*GLOBAL_HOOKS, *GLOBAL_STEP_HOOKS)}.items():
                self.state.reach(name, root)
            with listener, without_compiler(), host_reads.intercepted(self.patches), listener.during(phase):
                sys.settrace(on_call)
                try:
                    yield
                finally:
                    listener.phase = Phase.UNSEEN
                    if (now := sys.gettrace()) is None or now is on_call:  # Python drops a trace function that raises
                        sys.settrace(tracer)
                    if now is not on_call:
                        self.refuse("starts a debugger or another tracer")

    def _report(self, method: Callable[..., Any], *args: Any) -> Any:
        """An exception here would come out of the user's own line, so it is only a refusal."""
        try:
            with without_modes():  # a mode of the call's must not see what is done here
                return self._listener.unseen(method, *args)
        except Exception as error:
            self.refuse(f"uses Python that cannot be followed ({error!r:.100})")
            return None

    # Lines

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._listener.phase is Phase.UNSEEN:
            return None
        code = frame.f_code
        if code.co_name == "_find_and_load" and "importlib" in trust.module_of(frame):
            return self._skip()
        if trust.author_of(frame) is Author.FOREIGN:
            return self._report(self._called, frame)
        if code in self.state.impure or code.co_name == "callHandlers":
            module = trust.module_of(frame)
            action = "logs a message" if module == "logging" else f"calls {code.co_name}"
            if "random" in module:
                action = f"reads or sets the state of a random generator ({code.co_name})"
            self._report(self.refuse, f"{action}, which has to run every time; do that outside the step")
        elif code.co_name in ("isEnabledFor", "getEffectiveLevel") and code in _ASKS_FOR_LEVEL:
            self._report(self.state.reach, "logger", frame.f_locals["self"])
        return None

    def _skip(self) -> Callable[..., Any]:
        """An import is no part of the call. It runs once in a process, and often at a first use."""
        phase, self._listener.phase = self._listener.phase, Phase.UNSEEN

        def until_it_returns(_: FrameType, event: str, __: Any) -> Any:
            if event == "return":  # which an exception causes too
                self._listener.phase = phase
            return until_it_returns

        return until_it_returns

    def _called(self, frame: FrameType) -> Any:
        code, state = frame.f_code, self.state
        if set(code.co_freevars) - {"__class__"} and not state.knows(code) and id(code) not in self._nested:
            self.refuse(f"calls {code.co_qualname}, whose closure cannot be found; call it from the step by name")
        self._nested.update(id(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        self.codes.setdefault(code, (frame.f_globals, set()))
        self.runs_in_backward |= backward_id() != -1
        state.runs(code)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        key = id(frame.f_code), id(frame.f_globals), frame.f_lineno
        if event == "line" and self._listener.phase is Phase.RECORDED:
            line = bytecode.line_at(frame)
            if key not in self._lines or not _AROUND_REPORTS.isdisjoint(line.attributes):
                self._lines.add(key)
                self._report(self._about_to_run, frame, line)
        return self._on_line

    def _about_to_run(self, frame: FrameType, line: bytecode.Line) -> None:
        state, place = self.state, trust.place(frame)
        self.codes[frame.f_code][1].add(frame.f_lineno)
        for name in line.globals:
            state.uses_global(frame.f_globals, frame.f_builtins, name, place)
        for name in line.variables:
            state.uses_variable(frame.f_code, name, place)
        for name in line.attributes:
            state.spell(name, place)
        for name, level in line.imports:
            name = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
            for module in (name, name.partition(".")[0]):
                state.reach(module, sys.modules.get(module), place)
        for name in line.used_whole:
            state.use_whole(name, frame.f_locals.get(name, frame.f_globals.get(name)))
        if not _AROUND_REPORTS.isdisjoint(line.attributes):
            for value in list(frame.f_locals.values()):
                if (watched := state.objects.get(id(value))) is not None:
                    state.read_all(watched, place)
        if line.may_write:
            self.before_write(place)

    # Attributes

    def _instrument(self, owner: Any) -> None:
        kind: Any = type(owner)
        if isinstance(owner, types.ModuleType):  # all modules are of one compiled class, so each gets another
            reporting = _subclass_of(kind)
            object.__setattr__(owner, "__class__", reporting)
            self.patches.callback(object.__setattr__, owner, "__class__", kind)
            kind = reporting
        self._report_attributes(kind)

    def _report_attributes(self, kind: type) -> None:
        # Deleting an attribute depends on its being there, so that counts as a read.
        wrappers = {"__getattribute__": self._getter, "__setattr__": self._setter, "__delattr__": self._getter}
        for name, wrap in wrappers.items():
            method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
            if not self.patches.has_made(method):
                self.patches.replace(kind, name, wrap(method))

    def _getter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        listener, thread = self._listener, self._thread

        def __getattribute__(owner: Any, name: str) -> Any:
            if listener.phase is not Phase.RECORDED or get_ident() != thread:
                return original(owner, name)
            return self._get(original, owner, name, caller(1))

        return __getattribute__

    def _get(self, original: Callable[..., Any], owner: Any, name: str, frame: FrameType) -> Any:
        watched = self.state.objects.get(id(owner))
        if watched is None or name not in watched.reads:
            self._report(self._reading, owner, name, frame)
        return original(owner, name)

    def _setter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        listener, thread = self._listener, self._thread

        def __setattr__(owner: Any, name: str, value: Any) -> None:
            if listener.phase is Phase.RECORDED and get_ident() == thread and not ddp.is_cache(owner, name):
                self._report(self._storing, owner, name, caller(1))
            original(owner, name, value)

        return __setattr__

    def _watched(self, owner: Any) -> Watched | None:
        """None for an object that the call has made."""
        state = self.state
        if isinstance(owner, nn.Module) and not state.has(owner) and id(owner) not in self._made:
            if "_modules" in (guards.attributes_of(owner) or ()):  # it came from the engine, as a stand-in does
                state.reach(type(owner).__name__, owner)
            else:
                self._made[id(owner)] = owner
        return state.objects.get(id(owner))

    def _reading(self, owner: Any, name: str, frame: FrameType) -> None:
        reader = trust.author_of(frame)
        if reader is Author.ENGINE and name in _OF_A_WALK and id(owner) not in self.state.objects:
            return  # the engine is going through the members of a container
        if (watched := self._watched(owner)) is None or name == "__class__" or ddp.is_cache(owner, name):
            return
        if name in watched.stores:
            self.state.read_back(watched, name)
        elif name in _WHOLE_OBJECT:
            # A module looks in its `__dict__` only for its tables, which are watched whole.
            tables = name == "__dict__" and trust.module_of(frame) == nn.Module.__module__
            if not tables and reader is not Author.ENGINE and _counts(owner, reader):
                self.state.read_all(watched, trust.place(frame))
        elif _counts(owner, reader):
            self._read(watched, name, frame)

    def _read(self, watched: Watched, name: str, frame: FrameType) -> None:
        self.state.read(watched, name, trust.place(frame))

    def _storing(self, owner: Any, name: str, frame: FrameType) -> None:
        if (watched := self._watched(owner)) is not None:
            author = trust.author_of(frame)
            if author is not Author.ENGINE and _counts(owner, author):
                self.state.store(watched, name, place := trust.place(frame))
                self.before_write(place)


def _counts(owner: Any, reader: Author) -> bool:
    """Trusted code is trusted with its own imports, such as `os`. The user's objects are the user's state."""
    return reader is Author.FOREIGN or not isinstance(owner, types.ModuleType)


@cache
def _subclass_of(kind: type) -> type:
    """Python makes each new module with `type(sys)`, and one that a call imports must not be of this class for ever."""

    def __new__(_: type, /, *args: Any, **kwargs: Any) -> Any:
        return kind(*args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__, "__new__": __new__})
