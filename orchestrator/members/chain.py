"""Recognising a member that is only a chain of Linear layers, activations and dropout.

The member's forward runs on a stand-in that is not a tensor and allows nothing but those operators, each on the result
of the one before. Whatever else the forward tries (a shape, a branch on a value, a second use) ends the attempt, and
the member goes to the general kernel. Tracing costs microseconds, so a user's own forward is traced at every call.
"""

from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.compat.functions import intercepted
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.stand_in import Rates
from orchestrator.watch.guards import original


class Linear(NamedTuple):
    weight: int  # positions in ModuleSignature.tensors
    bias: int | None


class Dropout(NamedTuple):
    p: float | Rates


class Activation(NamedTuple):
    name: str
    option: Any = None


class Chain(NamedTuple):
    flatten: bool
    steps: tuple[Linear | Dropout | Activation, ...]

    @property
    def positions(self) -> list[int]:
        """Of its weights and biases."""
        return [k for step in self.steps if isinstance(step, Linear) for k in step if k is not None]


ACTIVATIONS = ("relu", "tanh", "sigmoid", "silu", "gelu", "leaky_relu", "elu", "celu")
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "and", "or")}
STOCK = {nn.Sequential, nn.Linear, nn.Identity, nn.Flatten, nn.Dropout}
STOCK |= {nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.LeakyReLU, nn.ELU, nn.CELU}


class _NotAChain(BaseException):
    """Not an Exception, so that a forward with its own try block cannot swallow it."""


class _Value:
    """The stand-in for the tensor that flows through a member."""

    def __init__(self, tracer: "_Tracer") -> None:
        self.tracer = tracer

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Value":
        if not args or not isinstance(args[0], _Value) or func not in _OPERATORS:
            raise _NotAChain
        return args[0].tracer.call(_OPERATORS[func], *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name not in ("relu", "tanh", "sigmoid", "flatten"):
            raise _NotAChain
        return lambda *args, **kwargs: self.tracer.call(name, self, *args, **kwargs)

    def __bool__(self, *_: Any) -> bool:
        raise _NotAChain

    __eq__ = __ne__ = __bool__


_OPERATORS: dict[Any, str] = {getattr(F, name): name for name in (*ACTIVATIONS, "linear", "dropout")}
_OPERATORS |= {getattr(torch, name): name for name in ("relu", "tanh", "sigmoid", "flatten")}


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class _Tracer:
    def __init__(self, position: Mapping[int, int]) -> None:
        self.position = position
        self.modes = _modes()
        self.flattened = False
        self.steps: list[Linear | Dropout | Activation] = []
        self.latest = _Value(self)

    def call(self, name: str, value: _Value, *args: Any, inplace: bool = False, **kwargs: Any) -> _Value:
        if value is not self.latest or _modes() != self.modes:
            raise _NotAChain
        if name in ACTIVATIONS:
            options = [*args, *kwargs.values()]
            if not self.steps or len(options) > 1 or "out" in kwargs:
                raise _NotAChain
            self.steps.append(Activation(name, options[0] if options else "none"))
        else:
            getattr(self, name)(*args, **kwargs)
        self.latest = value if inplace else _Value(self)
        return self.latest

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> None:
        if weight.dim() != 2 or not weight.is_floating_point() or (bias is not None and bias.shape != weight.shape[:1]):
            raise _NotAChain
        self.steps.append(Linear(self.position[id(weight)], None if bias is None else self.position[id(bias)]))

    def dropout(self, p: float | Rates = 0.5, training: bool = True) -> None:
        if not self.steps or not (isinstance(p, Rates) or 0 <= p < 1):
            raise _NotAChain
        if training and p != 0:
            self.steps.append(Dropout(p))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> None:
        if self.steps or (start_dim, end_dim) != (1, -1):
            raise _NotAChain
        self.flattened = True


def is_stock(signature: ModuleSignature) -> bool:
    """Is the member made only of torch's own chain layers, whose forward cannot surprise?"""
    if not all(type(module) in STOCK and "forward" not in vars(module) for module in signature.modules):
        return False
    functions = [getattr(kind, name) for kind in set(map(type, signature.modules)) for name in ("forward", "__call__")]
    functions += [getattr(owner, name, None) for owner in (F, torch, Tensor) for name in set(_OPERATORS.values())]
    return all(map(_is_torchs, functions))


def _is_torchs(function: Any) -> bool:
    """A wrapper takes the name and the module of what it wraps, but has its own globals."""
    function = original(function)
    if isinstance(function, FunctionType):
        return function.__globals__["__name__"].startswith("torch.")
    return function is None or isinstance(function, BuiltinFunctionType | MethodDescriptorType)


def _end_trace(*_: Any, **__: Any) -> None:
    raise _NotAChain


class _NoEdits(TorchFunctionMode):
    """A forward that edits a weight would otherwise do so in the trace, and for the first member alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__set") or name in _AUGMENTED
        if _Value not in types and (in_place or kwargs.get("inplace") or kwargs.get("out") is not None):
            raise _NotAChain
        return func(*args, **kwargs)


def trace(signature: ModuleSignature, stand_in: nn.Module | None = None) -> Chain | None:
    """The member's forward, if that is a chain through all its trainable parameters."""
    with intercepted(_end_trace), _NoEdits():  # a Function's forward does not show its backward
        chain = trace_part(signature.member if stand_in is None else stand_in, signature.position)
    return chain if chain is not None and set(chain.positions) >= set(range(len(signature.trainable))) else None


def trace_part(forward: Callable[[Any], Any], position: Mapping[int, int]) -> Chain | None:
    """`position` has the place of each of the member's tensors, by its id."""
    tracer = _Tracer(position)
    try:
        if forward(tracer.latest) is not tracer.latest:
            return None
    except (_NotAChain, Exception):
        return None
    chain = Chain(tracer.flattened, tuple(tracer.steps))
    return chain if chain.positions and len(set(chain.positions)) == len(chain.positions) else None


def traced_call(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a mode that is active during a trace. An operator on real tensors ends it, before it has any effect."""
    if _Value not in types:
        raise _NotAChain
    return _Value.__torch_function__(func, types, args, kwargs)
