"""Tensors that report any use of them.

Two things let a Parameter fall behind the truth: a placement, where the weights are on a worker, and the fast path,
where the gradients are not attached. For that time the Parameter has a class that calls back before it is used, so
that a stock optimiser, a penalty, stock clipping or GradScaler finds what it would find in the loop.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.compat.modules import called_by_parameter_constructor
from orchestrator.compat.tensors import without_interception

quietly = without_interception
_DESCRIBES = {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "retains_grad", "grad_fn"}
_DESCRIBES |= {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_quantized", "is_floating_point", "is_complex"}
_DESCRIBES |= {"size", "dim", "numel", "nelement", "element_size", "__len__", "is_contiguous"}


def reporting(plain: type, report: Callable[[str], None], **attributes: Any) -> type:
    """A subclass of Parameter or Tensor that calls `report` with "graph", "hook", "grad" or "value" before such a use.

    With the attribute `differentiate`, that function serves `autograd.grad` and `backward(inputs=...)`.
    """

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        action = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if action in ("__get__", "__set__", "__delete__") else action
        if func is torch.autograd.grad or func is torch.autograd.backward:
            use = "graph"
        else:
            use = "hook" if name.endswith("_hook") else "grad" if name in ("grad", "_grad") else "value"
        with quietly():
            if name not in _DESCRIBES or action == "__set__":
                for kind in types:  # one call may take tensors that answer to several owners
                    if hasattr(kind, "report_use"):
                        kind.report_use(use)
            if use == "graph" and hasattr(cls, "differentiate"):
                return cls.differentiate(func, args, kwargs or {})
            return func(*args, **kwargs or {})

    def as_plain(tensor: Tensor) -> Tensor:
        twin = nn.Parameter(tensor.data, tensor.requires_grad) if plain is nn.Parameter else tensor.data
        vars(twin).update(vars(tensor))
        return twin

    def detach(self: Tensor) -> Tensor:
        detached = Tensor.detach(self)
        if called_by_parameter_constructor():
            detached = nn.Parameter(detached, False)
            detached.__class__ = type(self)  # type: ignore[assignment]
        return detached

    members = {
        "__torch_function__": classmethod(torch_function),
        "report_use": staticmethod(report),
        "detach": detach,
        "__deepcopy__": lambda self, memo: copy.deepcopy(as_plain(self), {}),
        "__reduce_ex__": lambda self, protocol: as_plain(self).__reduce_ex__(protocol),
    }
    return type(plain.__name__, (plain,), members | attributes)


def settle(tensor: Tensor) -> None:
    """Make a Parameter that is on the fast path ordinary again."""
    if hasattr(type(tensor), "fast_path"):
        type(tensor).fast_path.release()  # type: ignore[attr-defined]
        tensor.__class__ = nn.Parameter  # it may be a Parameter that was made from one of the stack's
