"""What is replaced while a call is recorded: reads that reach no operator, module calls, and stock `step` methods.

A stock optimiser or scheduler keeps its numbers in Python, so its `step` is not recorded. A replay calls it.
"""

import dis
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator import recording, trees
from orchestrator.capture import host_reads
from orchestrator.capture.gradients import in_stack
from orchestrator.capture.guards import OptionsWatch
from orchestrator.capture.recorder import Recorder
from orchestrator.capture.surroundings import Reachable
from orchestrator.capture.trace import NodeKind
from orchestrator.compat.dispatch import patched
from orchestrator.optim.optimizer import OPTIONS_MAY_HAVE_CHANGED, Optimizer
from orchestrator.optim.singles import lent_gradients

_SETS_OPTIONS = "sets an optimiser's options itself; set them outside the step, or use a scheduler of torch's"


class _Global:
    """The replacements for the whole process, which last while any thread is recording."""

    lock, users, undo = threading.Lock(), 0, ExitStack()


def _note(value: Any) -> Recorder | None:
    recorder = recording.active()
    if isinstance(recorder, Recorder):
        recorder.modules[id(value)] = value
        return recorder
    return None


def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if (recorder := _note(optimizer)) is not None and not isinstance(optimizer, Optimizer):
        recorder.refuse("calls a stock optimiser's step in a way that cannot be intercepted; call optimizer.step()")


@contextmanager
def _global_replacements() -> Iterator[None]:
    with _Global.lock:
        if not _Global.users:
            call = nn.Module.__call__

            def noting_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                _note(module)
                return call(module, *args, **kwargs)

            for owner, replacements in [*host_reads.replacements(), (nn.Module, {"__call__": noting_call})]:
                _Global.undo.enter_context(patched(owner, replacements))
            _Global.undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
        _Global.users += 1
    try:
        yield
    finally:
        with _Global.lock:
            _Global.users -= 1
            if not _Global.users:
                _Global.undo.close()


def _parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _StockStep:
    """A stock optimiser's step as a host call, which first gives the parameters that replay's gradients."""

    def __init__(self, optimizer: optim.Optimizer, step: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._optimizer, self._step, self._kwargs = optimizer, step, kwargs
        self._parameters = _parameters(optimizer)
        self._fixed = {n: weakref.ref(p.grad) for n, p in enumerate(self._parameters) if _is_stacked(p.grad)}
        self.grads = [None if n in self._fixed else p.grad for n, p in enumerate(self._parameters)]

    def changed(self) -> str | None:
        now = _parameters(self._optimizer)
        same = len(now) == len(self._parameters) and all(map(is_, now, self._parameters))
        return None if same else "an optimiser's parameters have changed"

    def __call__(self, grads: list[Tensor | None], *args: Any) -> Any:
        if self._step is None:
            grads = [self._fixed[n]() if n in self._fixed else grad for n, grad in enumerate(grads)]
            with lent_gradients(self._parameters, grads):
                return self._optimizer.step(*args, **self._kwargs)
        step, self._step, self.grads = self._step, None, []  # type: ignore[assignment]
        return step(*args, **self._kwargs)


def _is_stacked(grad: Tensor | None) -> bool:
    return grad is not None and in_stack(grad)


@contextmanager
def intercepted(found: Reachable, recorder: Recorder) -> Iterator[None]:
    options = OptionsWatch(found.optimizers)
    rebinding: list[int] = []  # the places in the trace of steps that may give parameters other memory

    def as_host_call(function: Callable[..., Any], *args: Any) -> Any:
        if options.changed():
            recorder.refuse(_SETS_OPTIONS)
        result = recording.host_call(function, *args)
        options.reset()
        return result

    def scheduler_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if recording.active() is not recorder:
            return step(*args, **kwargs)
        recorder.notes[OPTIONS_MAY_HAVE_CHANGED] = True
        return as_host_call(functools.partial(_call_by_keywords, step, list(kwargs)), args, list(kwargs.values()))

    def stock_step(optimizer: optim.Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unusual = any(map(callable, (*args, *kwargs.values()))) or trees.tensors(kwargs)
        if unusual and recording.active() is recorder:
            recorder.refuse("gives a stock optimiser's step a closure, or a tensor by keyword")
        if recording.active() is not recorder or recorder.refusal:
            return step(*args, **kwargs)
        call = _StockStep(optimizer, step, kwargs)
        _note(optimizer)
        recorder.guards.append(call.changed)
        if _sets_data(type(optimizer)):
            rebinding.append(len(recorder.trace.nodes))
        return as_host_call(call, call.grads, *args)

    with ExitStack() as stack:
        stack.enter_context(_global_replacements())
        for scheduler in found.schedulers:
            stack.enter_context(_step_replaced(scheduler, scheduler_step))
        for optimizer in (optimizer for optimizer in found.optimizers if not isinstance(optimizer, Optimizer)):
            stack.enter_context(_step_replaced(optimizer, functools.partial(stock_step, optimizer)))
        yield
    if options.changed():
        recorder.refuse(_SETS_OPTIONS)
    if rebinding and any(node.kind is not NodeKind.HOST for node in recorder.trace.nodes[rebinding[0] :]):
        recorder.refuse("computes after the step of an optimiser that assigns to `.data`; let that use copy_")


def _sets_data(kind: type) -> bool:
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value)]
    instructions = (instruction for method in methods for instruction in dis.get_instructions(method))
    return any((instruction.opname, instruction.argval) == ("STORE_ATTR", "data") for instruction in instructions)


def _call_by_keywords(function: Callable[..., Any], names: list[str], args: Sequence[Any], values: list[Any]) -> None:
    function(*args, **dict(zip(names, values)))


def _step_replaced(owner: Any, replacement: Callable[..., Any]) -> Any:
    step = owner.step
    return patched(owner, {"step": functools.wraps(step)(lambda *args, **kwargs: replacement(step, *args, **kwargs))})
