"""Who shares a tensor's memory, and the tensor state that torch does not expose."""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from orchestrator.compat.lookup import private

# Inside this context a tensor subclass is not told about its uses.
without_interception = private("torch._C:DisableTorchFunctionSubclass")
# Inside this one, neither is a TorchFunctionMode.
without_modes = private("torch._C:DisableTorchFunction")
# The count of in-place edits, by which autograd refuses a backward through changed values.
version = attrgetter("_version")
# The tensor that a view was first taken from, or None.
base_of = attrgetter("_base")
_use_count = private("torch:Tensor._use_count")
# These take lists of tensors in one call. Torch's own optimisers and clipping are built on them.
foreach_copy_ = private("torch:_foreach_copy_")
foreach_lerp_ = private("torch:_foreach_lerp_")
foreach_mul_ = private("torch:_foreach_mul_")
foreach_norm = private("torch:_foreach_norm")
# What weight_norm computes a weight with. vmap has no rule for it, and warns.
weight_norm = private("torch:_weight_norm")
# What torch.distributions checks its arguments with, and draws from a Gamma with.
is_all_true = private("torch:_is_all_true")
standard_gamma = private("torch:_standard_gamma")
# `module.to` asks this before it assigns to `.data`. Under vmap the question itself raises.
can_assign_data = private("torch:_has_compatible_shallow_copy_type")
# Stock clipping makes a float of its norm in this function, and divides that by a tensor.
CLIPPING_CODE = getattr(inspect.unwrap(private("torch.nn.utils.clip_grad:_clip_grads_with_norm_")), "__code__", None)
# Users import stock clipping by name, so it can be replaced only in the cell through which its wrapper calls it.
CLIPPING_CELL = private("torch.nn.utils:clip_grad_norm_.__closure__")[0]
# Adam's kernels without the Python around them, which costs more than the update of a small model.
fused_adam_ = private("torch:_fused_adam_")
fused_adamw_ = private("torch:_fused_adamw_")

_storage_users = private("torch._C:_storage_Use_Count")
_storage_at = private("torch._C:_construct_storage_from_data_pointer")
_lazy_clone = private("torch:_lazy_clone")
_dispatch_keys = private("torch._C:_dispatch_keys")
_set_grad = private("torch._C:TensorBase.grad.__set__")
_set_requires_grad = private("torch._C:TensorBase.requires_grad.__set__")
_PRE_HOOKS, _POST_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_OTHER_KEYS = ~_dispatch_keys(torch.empty(0, device="cpu")).raw_repr()

# Before torch 2.12 a storage cannot be moved, so weights that something else points at cannot be stacked.
CAN_MOVE_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    return _storage_users(tensor.untyped_storage()._cdata) - 1  # the storage's Python object counts too


def tensor_users(tensors: Sequence[Tensor]) -> int:
    """How many references these have: in Python, and in C++ as from a parameter whose `.grad` one is.

    Only a count can tell that the user has kept a gradient, as `kept = p.grad` runs no code of ours.
    """
    return sum(map(sys.getrefcount, tensors)) + sum(map(_use_count, tensors))


def _base_users(view: Tensor) -> int:
    return 0 if base_of(view) is None else tensor_users([base_of(view)])


_OF_A_LONE_BASE = _base_users(torch.empty(1, device="cpu").view(1))


def lone_bases(tensors: Iterable[Tensor]) -> list[Tensor]:
    """What these are views of, where nothing else holds that, as after `torch.ones(9).view(3, 3)`."""
    return [base_of(tensor) for tensor in tensors if 0 < _base_users(tensor) == _OF_A_LONE_BASE]


def swap_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, so that every view of each follows."""
    one._swap_data_ptr_(other)  # type: ignore[attr-defined, unused-ignore]


def allocated_by_torch(tensor: Tensor) -> bool:
    """False for memory that belongs to a NumPy array, a buffer or a file. Only torch's own can be cloned lazily."""
    if tensor.untyped_storage().resizable():
        return True
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    tensor.data_ptr()  # ends the copy-on-write state, without a copy now that the clone is gone
    return True


def borrowed_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, without keeping it alive or counting as one of its users."""
    return _storage_at(storage.data_ptr(), storage.device, storage.nbytes())


def is_plain_memory(tensor: Tensor) -> bool:
    """On the CPU, and not a subclass, a batch under vmap, a negated view or autograd's symbolic zero."""
    return type(tensor) is Tensor and not _dispatch_keys(tensor).raw_repr() & _OTHER_KEYS


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Autograd has zeros with no memory behind them."""
    return tensor._is_zerotensor()


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true, as torch does for tensor subclasses."""
    vars(tensor)["_is_param"] = True


def set_grads(parameters: Iterable[Tensor], grads: Iterable[Tensor | None] = repeat(None)) -> None:
    """Assign each `.grad` in one pass in C."""
    deque(map(_set_grad, parameters, grads), maxlen=0)


def set_requires_grad(parameters: Iterable[Tensor], flag: bool) -> None:
    deque(map(_set_requires_grad, parameters, repeat(flag)), maxlen=0)


def have_hooks(tensors: Sequence[Tensor]) -> bool:
    return any(map(_PRE_HOOKS, tensors)) or any(map(_POST_HOOKS, tensors))


class _UnlessNone:
    def __init__(self, hook: Any) -> None:
        self.__wrapped__ = hook

    def __call__(self, grad: Tensor | None) -> Any:
        return None if grad is None else self.__wrapped__(grad)


def spare_hooks_from_none(tensor: Tensor) -> None:
    """Autograd calls a hook with None along an edge that carries no gradient. In the loop there is no such edge."""
    table = _PRE_HOOKS(tensor) or {}
    for key, hook in table.items():
        if not isinstance(hook, _UnlessNone):
            table[key] = _UnlessNone(hook)


def hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    return [table for table in (_PRE_HOOKS(tensor), _POST_HOOKS(tensor)) if table]


def hooks_of(tensor: Tensor) -> list[Any]:
    return [hook for table in hook_tables(tensor) for hook in table.values()]
