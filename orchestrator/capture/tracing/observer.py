"""The observer of a recorded call. Beyond what any call reads, it follows the steps of optimisers and schedulers.

Optimisers and schedulers other than `orc.optimizer` keep their numbers in Python, so a replay calls their `step`.

That goes for wrappers too, such as Lightning's and Accelerate's, which count steps and skip some. Torch's own steps use
only their parameters. Any other may look at anything, so it must find all as the eager step would have left it by then:
every gradient, and every attribute that the step has assigned. It may also change anything, on any call. If the rest of
the step could depend on that, the Replayer looks afterwards.

A scheduler of torch's that uses no tensor only computes numbers. Its call can wait until the end of the replay, so that
it does not part one member's operators from the next one's.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import lru_cache, wraps
from operator import attrgetter, is_
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from orchestrator.base import trees
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat import settings
from orchestrator.compat.autograd import backward_id
from orchestrator.compat.dispatch import caller
from orchestrator.compat.modules import STEPPED
from orchestrator.compat.tensors import set_grads
from orchestrator.optim.adopted import stock_class
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage.gradients import in_stack
from orchestrator.watch import bytecode, guards, recording, trust
from orchestrator.watch.guards import attributes_of
from orchestrator.watch.observer import Observer
from orchestrator.watch.patches import Patches
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import PythonState, Watched
from orchestrator.watch.trust import Author

_GRAD = attrgetter("grad")


def is_stepped_on_host(owner: Any) -> bool:
    kind = type(owner)
    if issubclass(kind, optim.Optimizer):
        return kind is not Optimizer
    # Other libraries' schedulers share no base with torch's. One of noise, for diffusion, has no optimiser.
    return issubclass(kind, optim.lr_scheduler.LRScheduler) or ("Scheduler" in kind.__name__ and bool(_wrapped(owner)))


def is_users_own(owner: Any) -> bool:
    """An optimiser that is not torch's and wraps none. Only a stock one's update follows a scheduler's rates."""
    foreign = trust.author_of_module(type(owner).__module__) is Author.FOREIGN
    if not (foreign and isinstance(owner, optim.Optimizer)) or _wrapped(owner):
        return False
    return "step" not in vars(owner) or stock_class(owner) is not None  # a scheduler replaces `step`


def _wrapped(owner: Any) -> list[optim.Optimizer]:
    attributes = attributes_of(owner) or {}
    held = [attributes.get("optimizer"), *trees.flatten(attributes.get("optimizers"))[0]]
    return [one for one in held if isinstance(one, optim.Optimizer)]


def _parameters(owner: Any) -> list[Tensor]:
    """Those that its step may move. A scheduler of another library may step the optimiser that it wraps."""
    if isinstance(owner, optim.lr_scheduler.LRScheduler):
        return []
    optimizers = [owner] if isinstance(owner, optim.Optimizer) else _wrapped(owner)
    return [parameter for one in optimizers for group in one.param_groups for parameter in group["params"]]


def _is_plain(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Tensor | int | float | str)


class _TensorUse(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = True
        return func(*args, **kwargs or {})


class HostStep(recording.Participant):
    """A replay's call of `owner.step`."""

    def __init__(self, owner: Any, leaves: Sequence[Tensor], places: Sequence[tuple[dict[str, Any], str]]) -> None:
        """It is shown the gradients of `leaves`, and the attributes at `places`."""
        self._owner, self._leaves, self._places = owner, leaves, places
        self._parameters, self._autocast = _parameters(owner), settings.modes().autocast
        grads = enumerate(map(_GRAD, leaves))
        self.stacked = {n: weakref.ref(grad) for n, grad in grads if grad is not None and in_stack(grad)}
        self.spec: Any = None
        self.can_wait, self.tensor_use = False, _TensorUse()
        self.left: list[tuple[Tensor, Tensor | None]] = []  # the gradients that it set itself, in the latest replay

    def scheduled_groups(self) -> list[dict[str, Any]]:
        """Those whose options it may change."""
        optimizers = [] if isinstance(self._owner, optim.Optimizer) else _wrapped(self._owner)
        return [group for optimizer in optimizers for group in optimizer.param_groups]

    def noting_tensors(self) -> Any:
        return self.tensor_use if self.can_wait else nullcontext()

    def check(self) -> str | None:
        now = _parameters(self._owner)
        same = len(now) == len(self._parameters) and all(map(is_, now, self._parameters))
        return None if same else f"the parameters of its {type(self._owner).__name__} have changed"

    def __call__(self, grads: list[Tensor | None], leaves: list[Any]) -> None:
        """`leaves` are those of the values to assign, the arguments and the keyword arguments."""
        assigned, args, keywords = trees.unflatten(trees.map_tensors(Tensor.clone, leaves), self.spec)
        for (attributes, name), value in zip(self._places, assigned):
            attributes[name] = value
        # A gradient in a stack stays where it is, so it is not among the arguments.
        grads = [self.stacked[n]() if n in self.stacked else grad for n, grad in enumerate(grads)]
        before = list(map(_GRAD, self._leaves))
        set_grads(self._leaves, grads)
        try:
            with ExitStack() as stack:
                stack.enter_context(recording.as_captured())  # a wrapper may hold an orc.optimizer
                for device, dtype in self._autocast:
                    stack.enter_context(torch.autocast(device, dtype))
                with self.noting_tensors():
                    self._owner.step(*args, **keywords)
            now = list(map(_GRAD, self._leaves))
            self.left = [(leaf, new) for leaf, lent, new in zip(self._leaves, grads, now) if new is not lent]
        finally:
            set_grads(self._leaves, before)


def record_step(
    recorder: Recorder, state: PythonState, owner: Any, step: Callable[..., Any], args: Any, keywords: dict[str, Any]
) -> Any:
    """Call `step`, which is `owner`'s, and make that a host call of the recording."""
    whose = f"the step of its {type(owner).__name__}"
    with recorder.during(Phase.UNSEEN):
        given = trees.flatten([args, keywords])[0]
        if any(map(callable, given)):
            recorder.refuse("gives an optimiser's step a closure; call the closure yourself, and then step()")
        elif not all(map(_is_plain, given)):
            recorder.refuse(f"gives {whose} an object; pass numbers and tensors")
        elif (change := state.change()) is not None:
            recorder.refuse(f"changes {change.what} before {whose}; do that outside the step")
    if recorder.refusal:
        return step(*args, **keywords)

    with recorder.during(Phase.UNSEEN):
        own = _parameters(owner)
        set_grads(own, list(map(_GRAD, own)))  # this use ends the fast path, on which their gradients are not attached
        leaves = list({id(leaf): leaf for leaf in (*own, *state.leaves)}.values())
        places = [(one.attributes, name) for one in state.objects.values() for name in one.unshown() if name != STEPPED]
        grads, assigned = list(map(_GRAD, leaves)), [attributes[name] for attributes, name in places]
        everything, narrow = HostStep(owner, leaves, places), HostStep(owner, own, [])
        if not isinstance(owner, optim.Optimizer):
            is_torchs = trust.author_of_module(type(owner).__module__) is Author.TRUSTED
            narrow.can_wait = recorder.will_batch and is_torchs and not (args or keywords or places)
            recorder.scheduled |= set(map(id, narrow.scheduled_groups())) if is_torchs else {None}
        foreign_calls = recorder.foreign_host_calls
    with recorder.during(Phase.HOST), recording.paused(python=False), narrow.noting_tensors():
        result = step(*args, **keywords)

    with recorder.during(Phase.UNSEEN):
        if result is not None:
            recorder.refuse(f"calls {whose}, which returns a value; call it outside the step")
        if not all(map(is_, map(_GRAD, leaves), grads)):
            recorder.refuse(f"calls {whose}, which sets or clears `.grad`; let it edit gradients in place")
        replayed = everything
        torchs_optimizer = recorder.foreign_host_calls == foreign_calls and isinstance(owner, optim.Optimizer)
        if torchs_optimizer or (narrow.can_wait and not narrow.tensor_use.seen):
            grads, assigned, replayed = list(map(_GRAD, own)), [], narrow
        elif not all(map(_is_plain, trees.flatten(assigned)[0])):
            recorder.refuse(f"keeps an object in an attribute before {whose}; use tensors, or tuples and dicts of them")
        else:
            for watched in state.objects.values():
                watched.shown, watched.assigned = watched.shown | watched.assigned, set()
        grads = [None if n in replayed.stacked else grad for n, grad in enumerate(grads)]
        recorder.join(replayed, lambda: replayed)
        given, replayed.spec = trees.flatten((assigned, args, keywords))
        recorder.add_call(replayed, (grads, given), None, None)
    return result


_SETS_OPTIONS = "sets an optimiser's options itself; set them outside the step, or use a scheduler of torch's"
_ASSIGNS_DATA = "computes after an optimiser's step that assigns to `.data`; let that use copy_"
_AFTER_A_STEP = "reads `{}` after an optimiser's or scheduler's step, which may change it; read it before"
_OUR_STEP = Optimizer.step.__code__


class StepObserver(Observer):
    def __init__(
        self,
        recorder: Recorder,
        add_leaf: Callable[[Tensor], None],
        adopt: Callable[..., Any],
        inline: Callable[[Any], bool],
    ) -> None:
        """`adopt` gives the optimiser of ours that steps in place of a stock one, if there is any.

        `inline` says whether an optimiser's step is to be recorded like any other Python.
        """
        super().__init__(recorder, add_leaf)
        self._recorder, self._adopt, self._inline = recorder, adopt, inline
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
        steps_on_host = name == "step" and id(owner) in self.state.objects and is_stepped_on_host(owner)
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
            if recorder.unseen(self._inline, owner):
                with self._adopting_inner_step(owner):
                    return step(*args, **kwargs)
            if not (args or kwargs) and (ours := self._adopt(owner)) is not None:
                return self._step_adopted(owner, ours)
            result = record_step(recorder, self.state, owner, step, args, kwargs)
            for frame in trust.frames_of_step(caller(1)) if recorder.foreign_host_calls else ():
                if trust.author_of(frame) is Author.FOREIGN and bytecode.line_at(frame).looks_inside:
                    self._after_host_call(bytecode.line_at(frame))  # the rest of the line will not be reported again
            if "data" in self._host_stores or _assigns_data(type(owner)):  # type: ignore[arg-type]
                recorder.end_here(_ASSIGNS_DATA)
            return result

        return types.MethodType(method, owner)

    def _step_adopted(self, owner: optim.Optimizer, ours: Optimizer) -> None:
        self._report(self._require_same_options, owner)
        ours.step()

    def _adopting_inner_step(self, owner: optim.Optimizer) -> Patches:
        """For as long as the step of a stock optimiser's subclass runs, its `super().step()` is ours."""
        patches = Patches()
        if (ours := self._adopt(owner, inner=True)) is not None:
            original = (kind := stock_class(owner)).step

            def step(optimizer: optim.Optimizer, closure: Any = None) -> Any:
                is_plain = optimizer is owner and closure is None
                return self._step_adopted(owner, ours) if is_plain else original(optimizer, closure)

            patches.replace(kind, "step", step)
        return patches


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
