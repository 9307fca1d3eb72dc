"""Seeing each operator as it runs, and calling it again. Torch documents this, but under private names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.compat.lookup import private

__all__ = ["DispatchMode", "Schema", "pytree"]

active_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
without_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes")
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
    composite &= not (name.endswith("_backward") and _has_kernel(operator.name(), "CPU"))  # as SiLU's has
    return Schema(namespace, name, tuple(a.name for a in schema.arguments), written, composite)


def direct(operator: Any) -> Callable[..., Any]:
    """The operator without the Python method that forwards to it."""
    return operator._op


def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the operators that define this one. Its `decompose` prefers the compiler's versions, which may differ."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def bindings_named(name: str) -> list[Callable[..., Any]]:
    """The compiled functions and tensor methods of that name, without the Python that torch wraps some in."""
    return [getattr(owner, name) for owner in _BINDINGS if hasattr(owner, name)]


# The frame so many calls up. It is bound here because `sys` itself may be reporting its reads to a recorder.
caller: Callable[[int], FrameType] = sys._getframe


def without_compiler() -> AbstractContextManager[Any]:
    """In the block, what `torch.compile` has wrapped runs as it was written. Importing the compiler takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def extra_kernels(kernels: Sequence[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    """Give some of torch's operators a kernel for a dispatch key, if that has none, for the length of the block."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for operator, key, kernel in kernels:
            if not _has_kernel(operator.name(), key):
                library.impl(operator, kernel, key)
        yield
    finally:
        library._destroy()


# Operators on lists of tensors, as clipping and our own optimisers use, each with the one that it applies to an entry.
FOREACH_COPY = torch.ops.aten._foreach_copy_.default
ON_LISTS = {
    FOREACH_COPY: torch.ops.aten.copy_.default,
    torch.ops.aten._foreach_mul_.Tensor: torch.ops.aten.mul_.Tensor,
    torch.ops.aten._foreach_mul_.Scalar: torch.ops.aten.mul_.Scalar,
    torch.ops.aten._foreach_lerp_.Scalar: torch.ops.aten.lerp_.Scalar,
    torch.ops.aten._foreach_clamp_min_.Scalar: torch.ops.aten.clamp_min_.default,
    torch.ops.aten._foreach_clamp_max_.Scalar: torch.ops.aten.clamp_max_.default,
    torch.ops.aten._foreach_norm.Scalar: torch.ops.aten.linalg_vector_norm.default,
}
# An operator written in simpler ones, or None.
decomposition_of = private("torch._decomp:decomposition_table.get")
_set_vmap_fallback = private("torch._C:_functorch._set_vmap_fallback_enabled")


@contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Where vmap has no rule, it raises in the block. Otherwise it would loop, with a warning."""
    _set_vmap_fallback(False)
    try:
        yield
    finally:
        _set_vmap_fallback(True)
