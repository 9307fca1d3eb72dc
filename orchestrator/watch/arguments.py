"""The tensors among a call's arguments, also inside lists, tuples, dicts and dataclasses.

The function always gets the caller's own containers, so that an edit of one reaches the caller.
"""

import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.watch import recording

VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_DICTS, _SEQUENCES = (dict, OrderedDict, defaultdict), (list, tuple, deque)


def entries_of(node: Any) -> dict[Any, Any] | None:
    """None for a leaf. A subclass may have state beside its items, so it is one."""
    kind = type(node)
    if kind in _DICTS:
        return dict(node)
    if kind in _SEQUENCES or (isinstance(node, tuple) and hasattr(kind, "__match_args__")):
        return dict(enumerate(node))
    if not dataclasses.is_dataclass(kind) or isinstance(node, nn.Module | dict):
        return None
    if hasattr(kind, "kind_as_argument"):  # an orc.per_member
        return {"values": node.values} if any(isinstance(value, Tensor) for value in node.values) else None
    fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    fields |= getattr(node, "__dict__", {})
    tensors = [value for value in fields.values() if isinstance(value, Tensor)]
    rest_is_data = all(isinstance(value, (Tensor, *VALUES, *_DICTS, *_SEQUENCES)) for value in fields.values())
    # Only a batch is taken apart. Settings and trainers stay the same object, and are watched as a closure's are.
    return fields if tensors and rest_is_data and not any(t.requires_grad and t.is_leaf for t in tensors) else None


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves, and how they are arranged. A dataclass's type is a leaf too, as its methods may be called."""
    leaves: list[Any] = []
    seen: dict[int, int] = {}

    def arrangement(node: Any) -> Any:
        if isinstance(node, Tensor) or (entries := entries_of(node)) is None:
            leaves.append(node)
            return None
        if not isinstance(node, tuple):
            if id(node) in seen:
                return seen[id(node)]
            seen[id(node)] = len(seen)
        if dataclasses.is_dataclass(node):
            leaves.append(type(node))
        return type(node), tuple(entries), tuple(map(arrangement, entries.values()))

    return leaves, arrangement(tree)


def collection_ids(node: Any) -> set[int]:
    """Of the lists, dicts and dataclasses in the tree, and of their attributes' dicts."""
    if isinstance(node, Tensor) or (entries := entries_of(node)) is None:
        return set()
    return {id(node), id(getattr(node, "__dict__", node))}.union(*map(collection_ids, entries.values()))


def kind_of(leaf: Any) -> Hashable:
    """What must be the same in two calls for their Python to do the same."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    kind: Any = type(leaf)
    if hasattr(kind, "kind_as_argument"):
        return kind, leaf.kind_as_argument()
    return (kind, leaf) if isinstance(leaf, VALUES) else id(leaf)


def _swapped(node: Any, swap: Callable[[Tensor], Tensor], seen: set[int]) -> Any:
    """In place, but for tuples."""
    if isinstance(node, Tensor):
        return swap(node)
    if id(node) in seen or (entries := entries_of(node)) is None:
        return node
    if not isinstance(node, tuple):
        seen.add(id(node))
    changes = {key: new for key, item in entries.items() if (new := _swapped(item, swap, seen)) is not item}
    return with_entries(node, changes) if changes else node


def with_entries(node: Any, changes: dict[Any, Any]) -> Any:
    """`node` with these entries changed: itself, unless it is a tuple."""
    if isinstance(node, tuple):
        items = [changes.get(n, item) for n, item in enumerate(node)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    for key, item in changes.items():
        if dataclasses.is_dataclass(node):
            object.__setattr__(node, key, item)  # it may be frozen
        else:
            node[key] = item
    return node


def call_with(function: Callable[..., Any], args: Any, kwargs: Any, stand_ins: Sequence[Tensor]) -> Any:
    """`function(*args, **kwargs)`, with `stand_ins`, which share their memory, in place of the tensors."""
    (leaves, arrangement), remaining = flatten((args, kwargs)), iter(stand_ins)
    originals = dict(zip(map(id, stand_ins), (leaf for leaf in leaves if isinstance(leaf, Tensor))))
    places = [stand_in.untyped_storage() for stand_in in stand_ins]
    own = _swapped((args, kwargs), lambda _: next(remaining), set())
    try:
        return function(*own[0], **own[1])
    finally:
        after, arranged = flatten(_swapped(own, lambda tensor: originals.get(id(tensor), tensor), set()))
        if arranged != arrangement or not all(map(is_, after, leaves)):
            recording.refuse("edits a list, dict or dataclass among its arguments; return the new values instead")
        for stand_in, storage in zip(stand_ins, places):
            original = originals[id(stand_in)]
            if stand_in.untyped_storage() is not storage or vars(stand_in):
                recording.refuse("assigns to `.data` or another attribute of an argument; edit it in place, with copy_")
                vars(original).update(vars(stand_in))
            if stand_in.untyped_storage() is not storage:
                original.data = stand_in.data
            if (stand_in.shape, stand_in.stride()) != (original.shape, original.stride()) and stand_in.numel():
                recording.refuse("changes the shape of an argument in place")
                original.as_strided_(stand_in.shape, stand_in.stride())


def leaf_by_leaf(trees: Sequence[Any], join: Callable[[list[Any]], Any]) -> Any:
    """The trees' common structure, with `join` of each leaf's values."""
    entries: list[Any] = list(map(entries_of, trees))
    if all(own is None for own in entries):
        return join(list(trees))
    if any(own is None or own.keys() != entries[0].keys() for own in entries) or len(set(map(type, trees))) > 1:
        raise InputError("The results cannot be stacked. Each must be the same kind of tuple or dict.")
    return with_entries(
        copy.copy(trees[0]), {key: leaf_by_leaf([own[key] for own in entries], join) for key in entries[0]}
    )
