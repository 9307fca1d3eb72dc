"""Seeing each operator as it runs, and calling it again. Torch documents this, but under private names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.compat.lookup import private

__all__ = ["DispatchMode", "Schema", "pytree"]

active_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
mode_count = private("torch._C:_len_torch_dispatch_stack")
negated_view = private("torch:_neg_view")
_BINDINGS = [private(f"torch._C:{name}") for name in ("_VariableFunctions", "_nn", "TensorBase")]
_has_kernel = private("torch._C:_dispatch_has_kernel_for_dispatch_key")


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # or the first operator would import torch.compile, which takes seconds
        return False


class Schema(NamedTuple):
    """What an operator's signature says."""

    namespace: str
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]  # the arguments that it edits in place
    composite: bool  # is it defined by other operators?


@cache
def schema_of(operator: Any) -> Schema:
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    written = frozenset(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    composite = namespace == "aten" and _has_kernel(operator.name(), "CompositeImplicitAutograd")
    return Schema(namespace, name, tuple(a.name for a in schema.arguments), written, composite)


def direct(operator: Any) -> Callable[..., Any]:
    """The operator without the Python method that forwards to it."""
    return operator._op


def bindings_named(name: str) -> list[Callable[..., Any]]:
    """The compiled functions and tensor methods of that name, without the Python that torch wraps some in."""
    return [getattr(owner, name) for owner in _BINDINGS if hasattr(owner, name)]


def caller(depth: int) -> FrameType:
    return sys._getframe(depth + 1)


@contextmanager
def patched(owner: Any, replacements: dict[str, Any]) -> Iterator[None]:
    """Set attributes for a while. Some ways of reading a CPU tensor reach no operator, and can only be seen so."""
    before = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for name in replacements:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


_FLAGS = [
    private(f"torch._C:{name}")
    for name in ("_get_cudnn_enabled", "_get_cudnn_benchmark", "_get_cudnn_deterministic", "_get_mkldnn_enabled")
]
_precision = private("torch._C:_get_fp32_precision_getter")


def backend_flags() -> tuple[Any, ...]:
    """The global settings that choose kernels. The public properties take ten times as long to read."""
    return (
        *[flag() for flag in _FLAGS],
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        torch.are_deterministic_algorithms_enabled(),
    )


def matmul_allows_tf32() -> bool:
    """Right under both of torch's ways to set it, of which the older raises once the newer has been used."""
    return _precision("cuda", "matmul") == "tf32"
