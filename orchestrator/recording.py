"""What code that runs inside `orc.capture` can tell the recorder.

A replay repeats a step's operators and none of its Python. Code whose Python matters says so through these functions.
Outside a captured function they do nothing, or simply call the function that they are given.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

Callback = Callable[[], Any]


class Listener(Protocol):
    """The recorder, as the code that it records sees it."""

    paused: bool
    notes: dict[Any, Any]  # for each part of the package to remember what it has told this recording
    guards: list[Callable[[], str | None]]
    before: list[Callback]
    after: list[Callback]

    def refuse(self, reason: str) -> None: ...

    def add_call(self, function: Callable[..., Any], args: Sequence[Any], result: Any, on_host: bool) -> None: ...


_listeners: dict[int, Listener] = {}  # by the thread that is making the recorded call
_find_in_backward: Callable[[], Listener | None] = lambda: None  # noqa: E731


def active() -> Listener | None:
    """The recorder that is watching this thread's operators, if there is one."""
    if not _listeners:
        return None
    listener = _listeners.get(threading.get_ident()) or _find_in_backward()
    return None if listener is None or listener.paused else listener


@contextmanager
def paused() -> Iterator[None]:
    """Keep the block's operators out of the recording. For work that is done once, such as set-up and checks."""
    listener = active()
    if listener is None:
        yield
        return
    listener.paused = True
    try:
        yield
    finally:
        listener.paused = False


def refuse(reason: str) -> None:
    """This call cannot be replayed. It goes on eagerly. `reason` is worded to follow 'it'."""
    if (listener := active()) is not None:
        listener.refuse(reason)


def guard(check: Callable[[], str | None]) -> None:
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


def host_call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, now and at this point of every replay, as ordinary Python that may wait or read values.

    At a replay the tensors among `args` (also inside lists and tuples) have that step's values and no autograd graph,
    and all else is as it is now. The result is None, a tensor, or a list or tuple of tensors and Nones, with the same
    shapes every time. On a GPU each such call divides the step into one more CUDA graph.
    """
    return _call(function, args, on_host=True)


def device_call(function: Callable[..., Any], *args: Any) -> Any:
    """Like `host_call`, for a function that only launches kernels, which a CUDA graph can hold."""
    return _call(function, args, on_host=False)


def _call(function: Callable[..., Any], args: Sequence[Any], on_host: bool) -> Tensor | Any:
    listener = active()
    if listener is None:
        return function(*args)
    with paused():
        result = function(*args)
    listener.add_call(function, args, result, on_host)
    return result
