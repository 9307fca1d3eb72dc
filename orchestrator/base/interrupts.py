"""Putting Ctrl-C off until a piece of work is whole.

Python raises KeyboardInterrupt between any two of its instructions. Half a message to a worker, or a step that only
some of the weights have taken, cannot be repaired. So while members are placed, a signal that arrives inside a
`deferred` block is handled when the outermost one ends. A second signal is handled at once, so that nothing can hang.
"""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from orchestrator.compat.signals import handler_of

F = TypeVar("F", bound=Callable[..., Any])
# Those whose handlers people let raise: the key, a scheduler, and a time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_FINALIZERS = ("__del__", "_remove", "remove")  # Python would print an exception in one of these, and drop it


class _State(threading.local):
    """Only the main thread's counts, since handlers run there."""

    placements = depth = 0
    pending: Callable[[], Any] | None = None


_state = _State()


class _Deferring:
    """Stands in for a signal's handler."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        earlier, _state.pending = _state.pending, None
        unsafe = _state.depth or (_state.placements and frame is not None and frame.f_code.co_name in _FINALIZERS)
        if unsafe and earlier is None:
            _state.pending = functools.partial(self.handler, number, frame)
            return
        depth, _state.depth = _state.depth, 0  # an exception from here may skip the end of a block
        if earlier is not None:
            earlier()
        self.handler(number, frame)
        _state.depth = depth


def _install() -> None:
    """Again at each block, because a notebook sets its own handler for each cell."""
    for number in _SIGNALS:
        if callable(handler := handler_of(number)) and type(handler) is not _Deferring:
            signal.signal(number, _Deferring(handler))


@contextmanager
def deferrable() -> Iterator[None]:
    """Outside this, `deferred` does nothing."""
    on_main = threading.current_thread() is threading.main_thread()
    _state.placements += on_main
    try:
        yield
    finally:
        _state.placements -= on_main
        for number in _SIGNALS if on_main and not _state.placements else ():
            if type(handler := handler_of(number)) is _Deferring:
                signal.signal(number, handler.handler)


def deferred(function: F) -> F:
    """A signal that arrives during a call of the function is handled after it."""

    @functools.wraps(function)
    def whole(*args: Any, **kwargs: Any) -> Any:
        if not _state.placements or _state.depth:
            return function(*args, **kwargs)
        _install()
        try:
            _state.depth = 1
            return function(*args, **kwargs)
        finally:
            _state.depth = 0
            if (pending := _state.pending) is not None:
                _state.pending = None
                pending()

    return whole  # type: ignore[return-value]
