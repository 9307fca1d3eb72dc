"""The private parts of torch that placing needs."""

from collections.abc import Callable
from itertools import product
from operator import call
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.modules.batchnorm import _NormBase

from orchestrator.compat.lookup import private

_GETTERS = [
    private(f"torch._C:_get_{name}")
    for name in (
        *("deterministic_algorithms", "deterministic_algorithms_warn_only", "mkldnn_enabled", "mkldnn_deterministic"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation"),
        *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
        *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled", "cudnn_sdp_enabled"),
    )
]
_precision = private("torch._C:_get_fp32_precision_getter")
_BACKENDS, _OPERATORS = zip(*product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")))
NormBase = _NormBase  # of BatchNorm and InstanceNorm, which have no public base
# A module that shares these with another has that one's tensors under the same names, with no prefix.
NAME_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def settings_mark() -> list[Any]:
    """Changes whenever one of torch's global settings does. Their public properties take a tenth of a small step."""
    return [torch.get_default_dtype(), *map(call, _GETTERS), *map(_precision, _BACKENDS, _OPERATORS)]


def convert_tensors(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """What `module.to` does. That cannot leave out the children, or take a function."""
    module._apply(function, recurse)


def load_own_state(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """One module's part of `load_state_dict`, which a user's class may override."""
    module._load_from_state_dict(*args, **kwargs)


def mark_stepped(optimizer: optim.Optimizer) -> None:
    """Workers have stepped it. Without this mark, a scheduler warns that it was stepped before its optimiser."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
