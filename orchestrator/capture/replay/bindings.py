"""Calling an operator through its Python binding, such as `torch.mm`, which costs half of what `torch.ops` does.

A binding chooses among overloads by its own rules. So it is tried on stand-ins, and is used only if it reaches the same
operator with the same arguments.
"""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.capture.trace import TraceNode, View
from orchestrator.compat.dispatch import DispatchMode, bindings_named


class _Reached(Exception):
    pass


class _Trial(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, args, kwargs or {})


def quickest(node: TraceNode) -> Callable[..., Any]:
    """The function to replay the node with."""
    if node.operator is None or node.foreign:
        return node.function
    args, kwargs = _stand_ins(node.args), {name: _stand_ins(value) for name, value in node.kwargs.items()}
    for binding in bindings_named(node.name):
        try:
            with _Trial():
                binding(*args, **kwargs)
        except _Reached as reached:
            func, own_args, own_kwargs = reached.args
            if func is node.operator and _same((args, list(kwargs.items())), (own_args, list(own_kwargs.items()))):
                return binding
        except (TypeError, RuntimeError):  # it has another signature
            continue
    return node.function


def _stand_ins(value: Any) -> Any:
    """Each with one element, as nothing is computed."""
    if isinstance(value, View):
        return torch.empty_strided(value.size, [0] * len(value.size), dtype=value.dtype, device=value.device)
    return list(map(_stand_ins, value)) if isinstance(value, list | tuple) else value


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return isinstance(other, list | tuple) and len(one) == len(other) and all(map(_same, one, other))
    return one is other or (not isinstance(one, torch.Tensor) and type(one) is type(other) and one == other)
