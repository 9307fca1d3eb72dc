"""Optimisers and schedulers other than `orc.optimizer` keep their numbers in Python, so a replay calls their `step`.

That goes for wrappers too, such as Lightning's and Accelerate's, which count steps and skip some.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from operator import is_
from typing import Any

from torch import Tensor, optim

from orchestrator import recording, trees
from orchestrator.analysis.watch import attributes_of
from orchestrator.capture import bytecode
from orchestrator.capture.recorder import Phase, Recorder
from orchestrator.optim.optimizer import Optimizer
from orchestrator.optim.stepper import lent_gradients
from orchestrator.storage.gradients import in_stack


def is_stepped_on_host(owner: Any) -> bool:
    kind = type(owner)
    if issubclass(kind, optim.Optimizer):
        return kind is not Optimizer
    # Other libraries' schedulers share no base with torch's. One of noise, for diffusion, has no optimiser.
    drives_optimizer = not {"optimizer", "optimizers"}.isdisjoint(attributes_of(owner) or ())
    return issubclass(kind, optim.lr_scheduler.LRScheduler) or ("Scheduler" in kind.__name__ and drives_optimizer)


def _parameters(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class HostStep(recording.Participant):
    """A replay's call of `owner.step`. An optimiser's parameters are first lent that replay's gradients."""

    def __init__(self, owner: Any, keywords: list[str]) -> None:
        self._owner, self._keywords = owner, keywords
        self._parameters = _parameters(owner) if isinstance(owner, optim.Optimizer) else []
        grads = {n: parameter.grad for n, parameter in enumerate(self._parameters) if parameter.grad is not None}
        self._stacked = {n: weakref.ref(grad) for n, grad in grads.items() if in_stack(grad)}

    def gradients(self) -> list[Tensor | None]:
        """Those that a replay computes anew. One in a stack stays where it is."""
        return [None if n in self._stacked else parameter.grad for n, parameter in enumerate(self._parameters)]

    def check(self) -> str | None:
        now = _parameters(self._owner) if self._parameters else []
        same = len(now) == len(self._parameters) and all(map(is_, now, self._parameters))
        return None if same else f"the parameters of its {type(self._owner).__name__} have changed"

    def __call__(self, grads: list[Tensor | None], args: tuple[Any, ...], values: list[Any]) -> None:
        grads = [self._stacked[n]() if n in self._stacked else grad for n, grad in enumerate(grads)]
        before, recording.thread.capturing = recording.thread.capturing, True  # a wrapper may hold an orc.optimizer
        try:
            with lent_gradients(self._parameters, grads):
                self._owner.step(*args, **dict(zip(self._keywords, values)))
        finally:
            recording.thread.capturing = before


def record_step(recorder: Recorder, owner: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `step`, which is `owner`'s, and make that a host call of the recording."""
    given = [*args, *kwargs.values()]
    if any(map(callable, given)):
        recorder.refuse("gives an optimiser's step a closure; call the closure yourself, and then step()")
    elif not all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in trees.flatten(given)[0]):
        recorder.refuse(f"gives the step of its {type(owner).__name__} an object; pass numbers and tensors")
    if recorder.refusal:
        return step(*args, **kwargs)
    with recorder.during(Phase.UNSEEN):
        replayed = recorder.join(object(), lambda: HostStep(owner, list(kwargs)))
        recorder.scheduler_has_stepped |= not isinstance(owner, optim.Optimizer)
        inputs = replayed.gradients(), args, list(kwargs.values())
    with recorder.during(Phase.HOST), recording.paused():
        result = step(*args, **kwargs)
    with recorder.during(Phase.UNSEEN):
        if result is not None:
            recorder.refuse(
                f"calls the step of a {type(owner).__name__} that returns a value; call it outside the step"
            )
        recorder.add_call(replayed, inputs, None, None)
        kind: Any = type(owner)
        if _assigns_data(kind):
            recorder.end_here("computes after the step of an optimiser that assigns to `.data`; let that use copy_")
    return result


@functools.lru_cache(64)
def _assigns_data(kind: type) -> bool:
    """Then the weights may have other addresses after any call, though they kept theirs in this one."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value)]
    return any("data" in bytecode.stored_by(method.__code__) for method in methods)
