"""Watching the Python that really runs during a recorded call.

Two things report to PythonState. A trace function sees each line of foreign code before it runs, with the globals,
variables and imports that the line names. And the classes of the objects that the step has reached are given a
`__getattribute__` and a `__setattr__`, which see each attribute, however its name was computed and whoever reads it.
"""

import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Self

from torch import Tensor, nn, optim

from orchestrator import collector, recording
from orchestrator.analysis import watch
from orchestrator.capture import bytecode, steps, trust
from orchestrator.capture.patches import Patches
from orchestrator.capture.recorder import Phase, Recorder
from orchestrator.capture.state import PythonState, Watched
from orchestrator.capture.trust import Author
from orchestrator.compat import ddp
from orchestrator.compat.dispatch import caller
from orchestrator.compat.modules import GLOBAL_HOOKS, GLOBAL_STEP_HOOKS
from orchestrator.compat.tensors import without_modes
from orchestrator.optim.optimizer import Optimizer

_WHOLE_OBJECT = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
_AROUND_REPORTS = {"__getattribute__", "__setattr__", "__delattr__"}
_SETS_OPTIONS = "sets an optimiser's options itself; set them outside the step, or use a scheduler of torch's"
_ASSIGNS_DATA = "computes after an optimiser's step that assigns to `.data`; let that use copy_"
_OUR_STEP = Optimizer.step.__code__


class Observer:
    def __init__(
        self, recorder: Recorder, add_leaf: Callable[[Tensor], None], stand_in: Callable[[Any], Any] | None = None
    ) -> None:
        """`stand_in` gives the optimiser of ours that steps in place of a stock one, if there is any."""
        self._stand_in = stand_in
        self._recorder, self._refuse, self.patches = recorder, recorder.refuse_python, Patches()
        self.state = PythonState(self.patches, self._refuse, add_leaf, self._instrument)
        self._thread = get_ident()
        self._lines: set[tuple[int, int, int]] = set()  # that have run: by code, globals and number
        self._nested: set[int] = set()  # the code of functions that the step can have defined
        self._made: dict[int, nn.Module] = {}  # by the step
        self._host_code: set[CodeType] = set()
        self._has_stepped = False  # has there been a host call of an optimiser's or a scheduler's step?
        self._host_stores: set[str] = set()  # the attributes that host calls so far may assign to

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        """It is in a cycle with what it has made, and must not keep the step's tensors until the collector runs."""
        self.patches.forget()
        vars(self.state).clear()
        self._made.clear()

    @contextmanager
    def watching(self, roots: dict[str, Any]) -> Iterator[None]:
        tracer, on_call = sys.gettrace(), self._on_call
        # The collector runs finalisers and callbacks, such as JAX's, which would be taken for the step's own Python.
        with self.patches, collector.paused():
            self._report_attributes(nn.Module)
            for name, root in (roots | {"hook": (*GLOBAL_HOOKS, *GLOBAL_STEP_HOOKS)}).items():
                self.state.reach(name, root)
            self._recorder.phase = Phase.RECORDED
            sys.settrace(on_call)
            try:
                yield
            finally:
                self._recorder.phase = Phase.UNSEEN
                if (now := sys.gettrace()) is None or now is on_call:  # Python drops a trace function that raises
                    sys.settrace(tracer)
                if now is not on_call:
                    self._refuse("starts a debugger or another tracer")

    def _report(self, method: Callable[..., Any], *args: Any) -> Any:
        """An exception here would come out of the user's own line, so it only ends the recording."""
        phase, self._recorder.phase = self._recorder.phase, Phase.UNSEEN
        try:
            with without_modes():  # a mode of the step's must not see what is done here
                return method(phase, *args)
        except Exception as error:
            self._refuse(f"uses Python that cannot be followed ({error!r:.100})")
            return None
        finally:
            self._recorder.phase = phase

    # Lines

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._recorder.phase is Phase.UNSEEN:
            return None
        imports = frame.f_code.co_name == "_find_and_load" and "importlib" in trust.module_of(frame)
        if imports or frame.f_code in recording.UNWATCHED:
            return self._skip()
        if self._recorder.phase is Phase.HOST or frame.f_code is _OUR_STEP or trust.author_of(frame) is Author.FOREIGN:
            return self._report(self._called, frame)
        if self.state.impure and frame.f_code in self.state.impure:
            module, name = trust.module_of(frame), frame.f_code.co_name
            action = (
                f"reads or sets the state of a random generator ({name})" if "random" in module else f"calls {name}"
            )
            self._report(lambda _: self._refuse(f"{action}, which has to run every time; do that outside the step"))
        return None

    def _skip(self) -> Callable[..., Any]:
        """Set-up is no part of the step. Nor is an import, which runs once in a process, and often at a first use."""
        phase, self._recorder.phase = self._recorder.phase, Phase.UNSEEN

        def until_it_returns(_: FrameType, event: str, __: Any) -> Any:
            if event == "return":  # which an exception causes too
                self._recorder.phase = phase
            return until_it_returns

        return until_it_returns

    def _called(self, phase: Phase, frame: FrameType) -> Any:
        code, state = frame.f_code, self.state
        if phase is Phase.HOST:
            foreign = trust.author_of(frame) is Author.FOREIGN or "scheduler" in trust.module_of(frame)
            self._recorder.foreign_host_calls += trust.author_of(frame) is Author.FOREIGN
            if foreign and code.co_name != "__init__" and code not in self._host_code:
                self._host_code.add(code)
                self._host_stores |= bytecode.stored_by(code)
            return None
        if code is _OUR_STEP:
            return self._require_same_options(frame.f_locals["self"])
        if set(code.co_freevars) - {"__class__"} and not state.knows(code) and id(code) not in self._nested:
            self._refuse(f"calls {code.co_qualname}, whose closure cannot be found; call it from the step by name")
        self._nested.update(id(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        state.runs(code)
        return self._on_line

    def _require_same_options(self, optimizer: optim.Optimizer) -> None:
        if self.state.changed_options(optimizer):  # a replay has those that it has between calls
            self._refuse(_SETS_OPTIONS)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        key = id(frame.f_code), id(frame.f_globals), frame.f_lineno
        if event == "line" and self._recorder.phase is Phase.RECORDED:
            line = bytecode.lines_of(frame.f_code).get(frame.f_lineno)
            if line is not None and self._recorder.foreign_host_calls and line.may_read_state:
                self._recorder.depends_on_host = True
            if line is not None and (key not in self._lines or not _AROUND_REPORTS.isdisjoint(line.attributes)):
                self._lines.add(key)
                self._report(self._about_to_run, frame, line)
        return self._on_line

    def _about_to_run(self, _: Phase, frame: FrameType, line: bytecode.Line) -> None:
        state, place = self.state, trust.place(frame)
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
        if not _AROUND_REPORTS.isdisjoint(line.attributes):
            for value in list(frame.f_locals.values()):
                if (watched := state.objects.get(id(value))) is not None:
                    state.read_all(watched, place)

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
        for name, wrap in (("__getattribute__", self._getter), ("__setattr__", self._setter)):
            method = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
            if not self.patches.is_replacement(method):
                self.patches.replace(kind, name, wrap(method))
        method = next(vars(base)["__delattr__"] for base in kind.__mro__ if "__delattr__" in vars(base))
        if not self.patches.is_replacement(method):
            self.patches.replace(kind, "__delattr__", self._getter(method))  # it depends on the attribute being there

    def _getter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __getattribute__(owner: Any, name: str) -> Any:
            if self._recorder.phase is Phase.UNSEEN or get_ident() != self._thread:
                return original(owner, name)
            watched, recorded = self.state.objects.get(id(owner)), self._recorder.phase is Phase.RECORDED
            if recorded and (watched is None or name not in watched.reads or self._has_stepped):
                self._report(self._reading, owner, name, caller(1))
            value = original(owner, name)
            if name == "step" and recorded and watched is not None and steps.is_stepped_on_host(owner):
                return self._as_host_call(owner, value) if trust.author_of(caller(1)) is Author.FOREIGN else value
            return value

        return __getattribute__

    def _setter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __setattr__(owner: Any, name: str, value: Any) -> None:
            if (
                self._recorder.phase is not Phase.UNSEEN
                and get_ident() == self._thread
                and not ddp.is_cache(owner, name)
            ):
                self._report(self._storing, owner, name, caller(1))
            original(owner, name, value)

        return __setattr__

    def _watched(self, owner: Any) -> Watched | None:
        """None for an object that the step has made."""
        state = self.state
        if isinstance(owner, nn.Module) and not state.has(owner) and id(owner) not in self._made:
            if "_modules" in (watch.attributes_of(owner) or ()):  # it came from the engine, as a worker's members do
                state.reach(type(owner).__name__, owner)
            else:
                self._made[id(owner)] = owner
        return state.objects.get(id(owner))

    def _reading(self, _: Phase, owner: Any, name: str, frame: FrameType) -> None:
        state = self.state
        if (watched := self._watched(owner)) is None or name == "__class__" or ddp.is_cache(owner, name):
            return
        if name in watched.stores:
            state.read_back(watched, name)
            return
        if name in _WHOLE_OBJECT:
            # A module looks in its `__dict__` only for its tables, which are watched whole.
            tables = name == "__dict__" and trust.module_of(frame) == nn.Module.__module__
            if not tables and trust.author_of(frame) is not Author.ENGINE and _counts(owner, trust.author_of(frame)):
                state.read_all(watched, trust.place(frame))
            return
        passed_on = ("__getattr__", "param_groups", "state") if isinstance(owner, optim.Optimizer) else ()
        while frame.f_back is not None and frame.f_code.co_name in passed_on:  # by a wrapper, for its own caller
            frame = frame.f_back
        reader = trust.author_of(frame)
        if not _counts(owner, reader):
            return
        if isinstance(owner, optim.Optimizer) and reader is Author.ENGINE:
            return
        if name == "param_groups" and reader is Author.TRUSTED and frame.f_code.co_name == "zero_grad":
            state.read_parameter_lists(watched)
        elif self._host_may_store(owner, name):
            self._refuse(
                f"reads `{name}` after an optimiser's or scheduler's step, which may change it; read it before"
            )
        elif name not in watched.reads:
            state.read(watched, name, trust.place(frame))

    def _host_may_store(self, owner: Any, name: str) -> bool:
        """A replay looks `step` up anew. A name that is computed would be one of the object's own attributes."""
        computed = bytecode.ANY_NAME in self._host_stores and name in (watch.attributes_of(owner) or ())
        return name != "step" and (name in self._host_stores or (computed and not name.startswith("_")))

    def _storing(self, phase: Phase, owner: Any, name: str, frame: FrameType) -> None:
        if phase is Phase.RECORDED and (watched := self._watched(owner)) is not None:
            author = trust.author_of(frame)
            if author is not Author.ENGINE and _counts(owner, author):
                self.state.store(watched, name, trust.place(frame))

    def _as_host_call(self, owner: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)
        def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._recorder.phase is not Phase.RECORDED or recording.active() is not self._recorder:
                return step(*args, **kwargs)  # it was kept, and is called later
            self._recorder.before_host_step(owner)
            if self._stand_in and not (args or kwargs) and (ours := self._stand_in(owner)) is not None:
                self._report(lambda _: self._require_same_options(owner))
                return ours.step()
            result = steps.record_step(self._recorder, self.state, owner, step, args, kwargs)
            self._has_stepped = True
            frames = [frame for frame in trust.frames_of_step(caller(1)) if trust.author_of(frame) is Author.FOREIGN]
            if self._recorder.foreign_host_calls and any(map(bytecode.looks_inside, frames)):
                self._recorder.depends_on_host = True  # the rest of these lines will not be reported again
            if "data" in self._host_stores or _assigns_data(type(owner)):  # type: ignore[arg-type]
                self._recorder.end_here(_ASSIGNS_DATA)
            return result

        return types.MethodType(method, owner)


def _counts(owner: Any, reader: Author) -> bool:
    """Trusted code is trusted with its own imports, such as `os`. The user's objects are the user's state."""
    return reader is Author.FOREIGN or not isinstance(owner, types.ModuleType)


@cache
def _subclass_of(kind: type) -> type:
    """Python makes each new module with `type(sys)`, and one that a step imports must not be of this class for ever."""

    def __new__(_: type, /, *args: Any, **kwargs: Any) -> Any:
        return kind(*args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__module__": kind.__module__, "__new__": __new__})


@lru_cache(64)
def _assigns_data(kind: type) -> bool:
    """Then the weights may have other addresses after any call, though they kept theirs in this one."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value)]
    return any("data" in bytecode.stored_by(method.__code__) for method in methods)
