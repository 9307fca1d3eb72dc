"""Optimisers and schedulers other than `orc.optimizer` keep their numbers in Python, so a replay calls their `step`.

That goes for wrappers too, such as Lightning's and Accelerate's, which count steps and skip some. Torch's own steps use
only their parameters. Any other may look at anything, so it must find all as the eager step would have left it by then:
every gradient, and every attribute that the step has assigned. It may also change anything, on any call. If the rest of
the step could depend on that, the Replayer looks afterwards.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, optim

from orchestrator.base import trees
from orchestrator.capture.tracing.recorder import Recorder
from orchestrator.compat import settings
from orchestrator.compat.tensors import set_grads
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage.gradients import in_stack
from orchestrator.watch import recording
from orchestrator.watch.guards import attributes_of
from orchestrator.watch.recording import Phase
from orchestrator.watch.state import PythonState

_GRAD = attrgetter("grad")


def is_stepped_on_host(owner: Any) -> bool:
    kind = type(owner)
    if issubclass(kind, optim.Optimizer):
        return kind is not Optimizer
    # Other libraries' schedulers share no base with torch's. One of noise, for diffusion, has no optimiser.
    return issubclass(kind, optim.lr_scheduler.LRScheduler) or ("Scheduler" in kind.__name__ and bool(_wrapped(owner)))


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


class HostStep(recording.Participant):
    """A replay's call of `owner.step`."""

    def __init__(self, owner: Any, leaves: Sequence[Tensor], places: Sequence[tuple[dict[str, Any], str]]) -> None:
        """It is shown the gradients of `leaves`, and the attributes at `places`."""
        self._owner, self._leaves, self._places = owner, leaves, places
        self._parameters, self._autocast = _parameters(owner), settings.modes().autocast
        grads = enumerate(map(_GRAD, leaves))
        self.stacked = {n: weakref.ref(grad) for n, grad in grads if grad is not None and in_stack(grad)}
        self.spec: Any = None
        self.left: list[tuple[Tensor, Tensor | None]] = []  # the gradients that it set itself, in the latest replay

    def scheduled_groups(self) -> list[dict[str, Any]]:
        """Those whose options it may change."""
        optimizers = [] if isinstance(self._owner, optim.Optimizer) else _wrapped(self._owner)
        return [group for optimizer in optimizers for group in optimizer.param_groups]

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
        places = [(watched.attributes, name) for watched in state.objects.values() for name in watched.unshown()]
        grads, assigned = list(map(_GRAD, leaves)), [attributes[name] for attributes, name in places]
        everything, narrow = HostStep(owner, leaves, places), HostStep(owner, own, [])
        recorder.scheduler_has_stepped |= not isinstance(owner, optim.Optimizer)
        foreign_calls = recorder.foreign_host_calls
    with recorder.during(Phase.HOST), recording.paused(python=False):
        result = step(*args, **keywords)

    with recorder.during(Phase.UNSEEN):
        if result is not None:
            recorder.refuse(f"calls {whose}, which returns a value; call it outside the step")
        if not all(map(is_, map(_GRAD, leaves), grads)):
            recorder.refuse(f"calls {whose}, which sets or clears `.grad`; let it edit gradients in place")
        replayed = everything
        # A scheduler of torch's may come to call foreign code later, as SequentialLR does.
        if recorder.foreign_host_calls == foreign_calls and isinstance(owner, optim.Optimizer):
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
