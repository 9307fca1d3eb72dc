"""How this package's own code takes part in a watched call.

A replay repeats a step's operators and none of its Python. The user's Python is read while it runs, and what it
depended on is guarded. This package's own Python is not read, so where it matters it says so through the functions
here. Outside a watched call they do nothing, or simply call the function that they are given.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from sys import gettrace, settrace  # `sys` itself may be reporting its reads
from typing import Any, TypeVar

import torch
from torch import Tensor

from orchestrator.compat.dispatch import active_modes, mode_count, without_dispatch_modes


class Participant:
    """State of ours that a recording depends on, or that a replay has to move. Override what you need."""

    def finish(self) -> None:
        """The recorded call has returned. This may still call `refuse`, `setting_up` or `repeat`."""

    def refresh(self) -> None:
        """Catch up with the user, as an eager call would when it began. A replay may or may not follow."""

    def check(self) -> str | None:
        """Why a replay would not be the call, as a clause. It must change nothing."""
        return None

    def before_replay(self) -> None:
        """All checks have passed."""


P = TypeVar("P", bound=Participant)


class Phase(Enum):
    """What becomes of the Python that is running."""

    RECORDED = auto()  # it is watched, and a replay will skip it
    HOST = auto()  # it is an optimiser's or a scheduler's step, which a replay will call
    UNSEEN = auto()  # it is inside an operator, or is the watcher's own


class Listener:
    """The mode that sees a watched call's operators. Each method serves the function of its name below."""

    phase = Phase.UNSEEN
    healthy: Tensor | None = None
    scheduled: frozenset[int | None] = frozenset()  # the ids of the groups that schedulers have stepped; None for any

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """For the watcher's own work. Even a trace function that does nothing halves Python's speed."""
        phase, self.phase, tracer = self.phase, Phase.UNSEEN, gettrace()
        settrace(None)
        try:
            return function(*args)
        finally:
            self.phase = phase
            settrace(tracer)

    def join(self, key: Hashable, make: Callable[[], P]) -> P | None:
        return None

    def refuse(self, reason: str) -> None: ...

    def setting_up(self) -> None: ...

    def repeat(self, callback: Callable[[], Any]) -> None: ...

    def call(self, function: Callable[..., Any], args: Sequence[Any], writes: Sequence[Tensor] | None) -> Any:
        """A host call if `writes` is None, else a device call."""

    def validate(self, values: Tensor, is_bad: Any, report: Callable[[Tensor], None]) -> None: ...

    def follow_gradients(self, leaves: Sequence[Tensor]) -> None: ...

    def rewinds(self) -> None:
        """A host call has set generators back, as it will in a replay, so their states may recur."""

    def nonzeros_per_row(self, matrix: Tensor) -> int | None:
        """A bound that holds at every replay, if there is one."""
        return None


class _ThreadState(threading.local):
    capturing = False


thread = _ThreadState()


def capturing() -> bool:
    """Is this a call of a captured function, recorded or not?

    Code that has a way with fixed shapes takes it in all such calls, so that eager calls and replays round alike.
    """
    return thread.capturing


def active() -> Listener | None:
    """The listener that is watching this thread's operators."""
    if mode_count():
        for mode in active_modes():
            if isinstance(mode, Listener):
                return mode
    return None


@contextmanager
def paused(python: bool = True) -> Iterator[None]:
    """Keep the block's operators out of the watched call, and its `python` too. For set-up and for checks."""
    if (listener := active()) is None:
        yield
        return
    tracer = gettrace()
    with listener.during(Phase.UNSEEN if python else listener.phase), without_dispatch_modes():
        settrace(None if python else tracer)
        try:
            yield
        finally:
            settrace(tracer)


@contextmanager
def as_captured(capturing: bool = True) -> Iterator[None]:
    """On a GPU autograd would run the block's backward on a thread of its own, where `capturing` is not set."""
    before, thread.capturing = thread.capturing, capturing
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        thread.capturing = before


def join(key: Hashable, make: Callable[[], P]) -> P | None:
    """The participant that this recording has under `key`. The first time, that is `make()`."""
    listener = active()
    return None if listener is None else listener.join(key, make)


def refuse(reason: str) -> None:
    """This call cannot be replayed. It goes on eagerly. `reason` is worded to follow 'it'."""
    if (listener := active()) is not None:
        listener.refuse(reason)


def setting_up() -> None:
    """This call does something that the next will not, so it is no model for a replay."""
    if (listener := active()) is not None:
        listener.setting_up()


def repeat(callback: Callable[[], Any]) -> None:
    """Call `callback` after each replay, for bookkeeping such as a count of steps."""
    if (listener := active()) is not None:
        listener.repeat(callback)


def follow_gradients(leaves: Sequence[Tensor]) -> None:
    """Call before using or setting the `.grad` of tensors that the step's own Python need not have reached."""
    if (listener := active()) is not None:
        listener.follow_gradients(leaves)


def scheduler_has_stepped(groups: Sequence[dict[str, Any]] = ()) -> bool:
    """Earlier in this call, for these groups or else for any? Then a replay cannot know their options beforehand."""
    scheduled = (active() or Listener).scheduled
    return not scheduled.isdisjoint([None, *map(id, groups)]) if groups else bool(scheduled)


def validate(values: Tensor, is_bad: Callable[[Tensor], Tensor], report: Callable[[Tensor], None]) -> None:
    """Call `report(values)`, which raises if they are bad, now and at each replay.

    A CUDA graph cannot raise. There `is_bad(values)` sets a flag on the device, which `healthy` shows to whatever
    changes weights, and `report` is called a few replays later.
    """
    listener = active()
    with paused():
        report(values)
    if listener is not None:
        listener.validate(values, is_bad, report)


def healthy() -> Tensor | None:
    """A bool on the device that is False once a `validate` has failed in a replay; None if none can have."""
    listener = active()
    return None if listener is None else listener.healthy


def host_call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, now and at this point of every replay, as ordinary Python that may wait or read values.

    At a replay the tensors among `args` (also inside lists and tuples) have that step's values and no autograd graph,
    and all else is as it is now. They are valid only during the call. The result is None, a tensor, or a list or tuple
    of tensors and Nones, with the same shapes every time. On a GPU each such call divides the step into one more graph.
    """
    listener = active()
    return function(*args) if listener is None else listener.call(function, args, None)


def device_call(function: Callable[..., Any], *args: Any, writes: Sequence[Tensor]) -> None:
    """Like `host_call`, for a kernel of our own. It reads only the tensors in `args`, and edits those in `writes`."""
    if (listener := active()) is None:
        function(*args)
    else:
        listener.call(function, args, writes)
