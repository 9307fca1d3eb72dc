"""The coordinator's copies of placed parameters and buffers.

They are out of date as soon as a worker steps, and their gradients are elsewhere. Left like that, a stock optimiser, a
penalty on `model.parameters()`, stock clipping and GradScaler would all miss the members without an error. So while
lent, each tensor has a class that reports any use of it, and the site first brings weights or gradients home.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import PlacementError

quietly = torch._C.DisableTorchFunctionSubclass  # type: ignore[attr-defined]
_DESCRIBES = frozenset(
    ["shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "retains_grad", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_quantized", "grad_fn", "size", "dim", "numel", "nelement", "element_size", "__len__", "is_floating_point", "is_complex", "is_contiguous"]
)


def lent_types(use_values: Callable[[], None], use_grads: Callable[[], None]) -> dict[type, type]:
    """For Parameter and Tensor, a subclass that calls `use_values` or `use_grads` before it is used."""

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        action = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if action in ("__get__", "__set__", "__delete__") else action
        if func in (torch.autograd.grad, torch.autograd.backward) or name.endswith("_hook"):
            raise PlacementError(
                "Gradient hooks, autograd.grad and backward(inputs=...) cannot reach the parameters of placed members. "
                'Call backward() and read .grad, or use the "local" placement.'
            )
        with quietly():
            if name in ("grad", "_grad"):
                use_grads()
            elif name not in _DESCRIBES or action == "__set__":
                use_values()
            return func(*args, **kwargs or {})

    def lend(plain: type) -> type:
        def as_plain(tensor: Tensor) -> Tensor:
            return nn.Parameter(tensor.data, tensor.requires_grad) if plain is nn.Parameter else tensor.data

        members = {
            "__torch_function__": classmethod(torch_function),
            "__deepcopy__": lambda self, memo: copy.deepcopy(as_plain(self), {}),
            "__reduce_ex__": lambda self, protocol: as_plain(self).__reduce_ex__(protocol),
        }
        return type(f"Placed{plain.__name__}", (plain,), members)

    return {plain: lend(plain) for plain in (nn.Parameter, Tensor)}
