"""Standing in for `autograd.Function.apply` and for activation checkpointing, neither of which a mode can see.

People keep `Swish.apply` and `checkpoint` under names of their own, so replacing those attributes would miss most
calls. `apply` is given other code for a while, and `checkpoint` another generator to drive. From torch 2.14 `apply` is
compiled, so there only the attribute can be replaced.
"""

import threading
import types
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.utils import checkpoint as checkpointing

from orchestrator.compat.lookup import private

Handler = Callable[..., Any]

_STEPS = "_checkpoint_without_reentrant_generator"
_positional_steps = private(f"torch.utils.checkpoint:{_STEPS}")
_BY_KEYWORD = hasattr(checkpointing, f"{_STEPS}_impl")  # from torch 2.14
_DRIVEN = f"{_STEPS}_impl" if _BY_KEYWORD else _STEPS
_torchs_steps = private(f"torch.utils.checkpoint:{_DRIVEN}")
_has_setup_context = private("torch.autograd.function:_is_setup_context_defined")
TORCHS_APPLY = vars(Function)["apply"]
_PYTHON: Any = getattr(TORCHS_APPLY, "__func__", None)
_torchs_apply = (
    TORCHS_APPLY
    if _PYTHON is None
    else types.FunctionType(_PYTHON.__code__, _PYTHON.__globals__, "apply", None, _PYTHON.__closure__)
)


class _Handlers(threading.local):
    apply: Handler = staticmethod(_torchs_apply)
    checkpoint: Handler | None = None


class _Trampoline:
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        """This may run with torch's globals. Like torch's own code, it has the one free variable `__class__`."""
        return __class__._orchestrator_handlers.apply(cls, *args, **kwargs)  # type: ignore[name-defined]


STAND_IN: Any = classmethod(vars(_Trampoline)["apply"])
_handlers, _lock, _users = _Handlers(), threading.Lock(), 0
Function._orchestrator_handlers = _Trampoline._orchestrator_handlers = _handlers  # type: ignore[attr-defined]


def _steps(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _handlers.checkpoint is None:
        return _torchs_steps(function, *args, **kwargs)
    if _BY_KEYWORD:
        keep_draws, contexts, (args, kwargs) = kwargs["preserve_rng_state"], kwargs["context_fn"], args
    else:
        keep_draws, contexts, args = args[0], args[1], args[5:]
    return _handlers.checkpoint(function, args, kwargs, keep_draws, contexts is not checkpointing.noop_context_fn)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        if _PYTHON is None:
            Function.apply = STAND_IN if _users else TORCHS_APPLY  # type: ignore
        else:
            _PYTHON.__code__ = (_Trampoline.apply if _users else _torchs_apply).__code__
        setattr(checkpointing, _DRIVEN, _steps if _users else _torchs_steps)


@contextmanager
def intercepted(apply: Handler = _torchs_apply, checkpoint: Handler | None = None) -> Iterator[None]:
    """In this thread. `apply` gets the class and its arguments.

    `checkpoint` gets the function, its args and kwargs, whether it is to draw alike again, and whether there is a
    `context_fn`. It returns a generator, between whose first two steps the function is called.
    """
    before = _handlers.apply, _handlers.checkpoint
    _count_user(1)
    _handlers.apply, _handlers.checkpoint = apply, checkpoint
    try:
        yield
    finally:
        _handlers.apply, _handlers.checkpoint = before
        _count_user(-1)


def checkpoint_steps(again: Handler, inputs: Sequence[Tensor]) -> Generator[None, None, None]:
    """Torch's own generator, which leaves the random state alone. A backward will call `again(*inputs)`."""
    return _positional_steps(again, False, checkpointing.noop_context_fn, "default", False, True, *inputs)


def has_setup_context(function: Any) -> bool:
    return _has_setup_context(function.setup_context)
