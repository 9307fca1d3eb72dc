"""Moving a weight into a buffer without cutting it off from anything that shares its memory."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from orchestrator.compat import tensors as compat
from orchestrator.watch import recording

_IN_A_BUFFER = weakref.WeakSet[torch.UntypedStorage]()  # memory of ours, which may be left behind in a move


def has_storage(tensor: Tensor) -> bool:
    """Out-of-tree devices may have no storages to look at."""
    return tensor.device.type in ("cpu", "cuda") and tensor.layout == torch.strided and tensor.numel() > 0


def extent(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own.

    A plain view would carry the whole buffer into a pickle, and safetensors refuses views of one storage.
    """
    if not has_storage(tensor):
        return tensor
    start, item = tensor.storage_offset(), tensor.element_size()
    storage = tensor.untyped_storage()[start * item : (start + extent(tensor)) * item]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def is_aliased(tensor: Tensor) -> bool:
    """Does another tensor share its storage, as in a state_dict() that is still held?"""
    return has_storage(tensor) and compat.storage_users(tensor) > 1


def _can_take_aliases_along(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
    # Torch marks a storage as not resizable once NumPy has seen it, and an array cannot be moved.
    return whole and storage.resizable() and compat.CAN_MOVE_STORAGE


def aliased(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those whose storage a tensor shares that is not among them."""
    tensors = [tensor for tensor in tensors if has_storage(tensor)]
    known_users = Counter(t.untyped_storage().data_ptr() for t in (*tensors, *compat.lone_bases(tensors)))
    return {id(t) for t in tensors if compat.storage_users(t) > known_users[t.untyped_storage().data_ptr()]}


def pinned(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those that must stay where they are, because something that cannot follow shares their memory."""
    found, shared = set(), aliased(tensors)
    for tensor in filter(has_storage, tensors):
        if id(tensor) in shared:
            movable = _can_take_aliases_along(tensor)
        else:
            movable = tensor.untyped_storage() in _IN_A_BUFFER or compat.allocated_by_torch(tensor)
        if not movable:
            found.add(id(tensor))
    return found


def move(tensor: Tensor, place: Tensor) -> None:
    """Make `place`, which is part of a buffer, the memory of a tensor that is not pinned."""
    moved = alias(place.copy_(tensor))
    if moved is not place and is_aliased(tensor) and _can_take_aliases_along(tensor):
        compat.swap_memory(tensor.untyped_storage(), moved.untyped_storage())
    else:
        tensor.data = moved
    if moved is not place:
        _IN_A_BUFFER.add(tensor.untyped_storage())


@lru_cache(1024)
def constant(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, so that a step copies nothing from the host."""
    with recording.paused(), torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(device)


def index(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(numbers, torch.int64, device)


def taken(tensor: Tensor, entries: Iterable[int], dim: int = 0) -> Tensor:
    """A copy of these entries."""
    return tensor.index_select(dim, index(tuple(entries), tensor.device))


def on_device(values: object, like: Tensor) -> Tensor:
    return torch.as_tensor(values, device="cpu").to(like.device)


def can_copy(source: Tensor, tensor: Tensor) -> bool:
    """Into the tensor's `.data`. That of a sparse one shares nothing with it."""
    if source.shape != tensor.shape or tensor.is_sparse:
        return False
    return tensor.layout != torch.strided or distinct(tensor).shape == tensor.shape


def distinct(tensor: Tensor) -> Tensor:
    """An expanded tensor without its repeats. Torch refuses to copy into one."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
