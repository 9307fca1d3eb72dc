"""What code that runs inside `orc.capture` can tell the recorder.

A replay repeats a step's operators and none of its Python. Code whose Python matters says so through these functions.
Outside a captured function they do nothing, or simply call the function that they are given.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from orchestrator.compat.dispatch import active_modes, mode_count

Callback = Callable[[], Any]
Guard = Callable[[], str | None]


class Listener(ABC):
    """The recorder, as the code that it records sees it."""

    def __init__(self) -> None:
        self.paused = False
        self.notes: dict[Any, Any] = {}  # for each part of the package to remember what it has told this recording
        self.guards: list[Guard] = []
        self.before: list[Callback] = []
        self.after: list[Callback] = []
        self.at_end: list[Callback] = []  # called once, when the recorded call has returned
        self.settled = True  # False if this call did set-up, so that the next will differ from it
        self.refusal: str | None = None
        self.healthy: Tensor | None = None  # see `validate`

    @abstractmethod
    def refuse(self, reason: str) -> None: ...

    @abstractmethod
    def add_call(
        self, function: Callable[..., Any], args: Sequence[Any], result: Any, on_host: bool, writes: Sequence[Tensor]
    ) -> None: ...

    @abstractmethod
    def validate(
        self, values: Tensor, is_bad: Callable[[Tensor], Tensor], report: Callable[[Tensor], None]
    ) -> None: ...

    @abstractmethod
    def nonzeros_per_row(self, matrix: Tensor) -> int | None:
        """A bound that holds at every replay, if there is one."""


class _ThreadState(threading.local):
    capturing = False


thread = _ThreadState()


def capturing() -> bool:
    """Is this a call of a captured function, recorded or not?

    Code that has a way with fixed shapes takes it in all such calls, so that eager calls and replays round alike.
    """
    return thread.capturing


def active() -> Listener | None:
    """The recorder that is watching this thread's operators. Autograd passes it on to its own threads."""
    if mode_count():
        for mode in active_modes():
            if isinstance(mode, Listener) and not mode.paused:
                return mode
    return None


class paused:
    """Keep the block's operators out of the recording. For work that is done once, such as set-up and checks."""

    def __enter__(self) -> None:
        self._listener = active()
        if self._listener is not None:
            self._listener.paused = True

    def __exit__(self, *_: Any) -> None:
        if self._listener is not None:
            self._listener.paused = False


@contextmanager
def as_captured() -> Iterator[None]:
    """On a GPU autograd would run the block's backward on a thread of its own, where `capturing` is not set."""
    before, thread.capturing = thread.capturing, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        thread.capturing = before


def refuse(reason: str) -> None:
    """This call cannot be replayed. It goes on eagerly. `reason` is worded to follow 'it'."""
    if (listener := active()) is not None:
        listener.refuse(reason)


def guard(check: Guard) -> None:
    """Call `check` before each replay. If it names a change, the function runs eagerly and is recorded anew."""
    if (listener := active()) is not None:
        listener.guards.append(check)


def before_replay(callback: Callback) -> None:
    """Call `callback` before each replay, once the guards have passed."""
    if (listener := active()) is not None:
        listener.before.append(callback)


def after_replay(callback: Callback) -> None:
    """Call `callback` after each replay, for bookkeeping such as a count of steps."""
    if (listener := active()) is not None:
        listener.after.append(callback)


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
    return _call(function, args, True, ())


def device_call(function: Callable[..., Any], *args: Any, writes: Sequence[Tensor]) -> None:
    """Like `host_call`, for a kernel of our own. It reads only the tensors in `args`, and edits those in `writes`."""
    _call(function, args, False, writes)


def _call(function: Callable[..., Any], args: Sequence[Any], on_host: bool, writes: Sequence[Tensor]) -> Any:
    listener = active()
    if listener is None:
        return function(*args)
    with paused():
        result = function(*args)
    listener.add_call(function, args, result, on_host, writes)
    return result
