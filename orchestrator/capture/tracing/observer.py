"""The observer of a recorded call. Beyond what any call reads, it follows the steps of optimisers and schedulers."""

import inspect
import types
from collections.abc import Callable
from functools import lru_cache, wraps
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, optim

from orchestrator.capture.tracing import steps
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat.autograd import backward_id
from orchestrator.compat.dispatch import caller
from orchestrator.optim.optimizer import Optimizer
from orchestrator.watch import bytecode, guards, recording, trust
from orchestrator.watch.observer import Observer
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import Watched
from orchestrator.watch.trust import Author

_SETS_OPTIONS = "sets an optimiser's options itself; set them outside the step, or use a scheduler of torch's"
_ASSIGNS_DATA = "computes after an optimiser's step that assigns to `.data`; let that use copy_"
_AFTER_A_STEP = "reads `{}` after an optimiser's or scheduler's step, which may change it; read it before"
_OUR_STEP = Optimizer.step.__code__


class StepObserver(Observer):
    def __init__(self, recorder: Recorder, add_leaf: Callable[[Tensor], None], adopt: Callable[[Any], Any]) -> None:
        """`adopt` gives the optimiser of ours that steps in place of a stock one, if there is any."""
        super().__init__(recorder, add_leaf)
        self._recorder, self._adopt = recorder, adopt
        self._host_code: set[CodeType] = set()
        self._host_writes: set[str] = set()  # the names of variables and collections that they may change
        self._host_stores: set[str] = set()  # the attributes that host calls so far may assign to

    def refuse(self, reason: str, by_chance: bool = False) -> None:
        self._recorder.refuse(reason)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        phase = self._recorder.phase
        if phase is Phase.RECORDED and frame.f_code is _OUR_STEP:
            return self._report(self._require_same_options, frame.f_locals["self"])
        return self._report(self._called_on_host, frame) if phase is Phase.HOST else super()._on_call(frame)

    def _called_on_host(self, frame: FrameType) -> None:
        code, foreign = frame.f_code, trust.author_of(frame) is Author.FOREIGN
        self._recorder.foreign_host_calls += foreign
        counts = (foreign or "scheduler" in trust.module_of(frame)) and code.co_name != "__init__"
        if counts and code not in self._host_code:
            self._host_code.add(code)
            self._host_stores |= bytecode.stored_by(code)
            if foreign and not trust.is_library(code.co_filename):
                self._host_writes |= _written_by(frame)

    def _called(self, frame: FrameType) -> Any:
        by_autograd = backward_id() != -1 and trust.module_of(frame.f_back or frame) == "torch.autograd.graph"
        if by_autograd and not self.state.knows(frame.f_code) and id(frame.f_code) not in self._nested:
            self.refuse(f"has a hook on a node of its graph, {frame.f_code.co_qualname}; put that on the tensor")
        return super()._called(frame)

    def _require_same_options(self, optimizer: optim.Optimizer) -> None:
        if self.state.changed_options(optimizer):  # a replay has those that it has between calls
            self.refuse(_SETS_OPTIONS)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._recorder.foreign_host_calls and event == "line" and self._recorder.phase is Phase.RECORDED:
            self._after_host_call(bytecode.line_at(frame))
        return super()._on_line(frame, event, _)

    def _after_host_call(self, line: bytecode.Line) -> None:
        self._recorder.depends_on_host |= line.may_read_state
        for name in line.names & self._host_writes:
            self.refuse(_AFTER_A_STEP.format(name))

    def _get(self, original: Callable[..., Any], owner: Any, name: str, frame: FrameType) -> Any:
        if self._host_stores:
            self._report(self._reading, owner, name, frame)
        value = super()._get(original, owner, name, frame)
        steps_on_host = name == "step" and id(owner) in self.state.objects and steps.is_stepped_on_host(owner)
        return self._as_host_call(owner, value) if steps_on_host and trust.author_of(frame) is Author.FOREIGN else value

    def _read(self, watched: Watched, name: str, frame: FrameType) -> None:
        owner = watched.owner
        passed_on = ("__getattr__", "param_groups", "state") if isinstance(owner, optim.Optimizer) else ()
        while frame.f_back is not None and frame.f_code.co_name in passed_on:  # by a wrapper, for its own caller
            frame = frame.f_back
        reader = trust.author_of(frame)
        if passed_on and reader is Author.ENGINE:
            return
        if name == "param_groups" and reader is Author.TRUSTED and frame.f_code.co_name == "zero_grad":
            self.state.read_parameter_lists(watched)
        elif self._host_may_store(owner, name):
            self.refuse(_AFTER_A_STEP.format(name))
        elif name not in watched.reads:
            super()._read(watched, name, frame)

    def _host_may_store(self, owner: Any, name: str) -> bool:
        """A replay looks `step` up anew. A name that is computed would be one of the object's own attributes."""
        computed = bytecode.ANY_NAME in self._host_stores and name in (guards.attributes_of(owner) or ())
        return name != "step" and (name in self._host_stores or (computed and not name.startswith("_")))

    def _as_host_call(self, owner: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        recorder = self._recorder

        @wraps(step)
        def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            if recorder.phase is not Phase.RECORDED or recording.active() is not recorder:
                return step(*args, **kwargs)  # it was kept, and is called later
            if not (args or kwargs) and (ours := self._adopt(owner)) is not None:
                self._report(self._require_same_options, owner)
                return ours.step()
            result = steps.record_step(recorder, self.state, owner, step, args, kwargs)
            for frame in trust.frames_of_step(caller(1)) if recorder.foreign_host_calls else ():
                if trust.author_of(frame) is Author.FOREIGN and bytecode.line_at(frame).looks_inside:
                    self._after_host_call(bytecode.line_at(frame))  # the rest of the line will not be reported again
            if "data" in self._host_stores or _assigns_data(type(owner)):  # type: ignore[arg-type]
                recorder.end_here(_ASSIGNS_DATA)
            return result

        return types.MethodType(method, owner)


def _written_by(frame: FrameType) -> set[str]:
    """The names of the variables and collections that any line of its function may change."""
    known = frame.f_globals | (guards.attributes_of(frame.f_locals.get("self")) or {}) | dict(frame.f_locals)
    lines = [line for line in bytecode.lines_of(frame.f_code).values() if line.may_write]
    collections = {name for line in lines for name in line.names if isinstance(known.get(name), dict | list | set)}
    return collections.union(*(line.rebound for line in lines))


@lru_cache(64)
def _assigns_data(kind: type) -> bool:
    """Then the weights may have other addresses after any call, though they kept theirs in this one."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value)]
    return any("data" in bytecode.stored_by(method.__code__) for method in methods)
