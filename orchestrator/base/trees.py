"""Nested arguments and outputs as lists of leaves, with a short cut for the usual lone tensor."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.compat.dispatch import pytree
from orchestrator.errors import InputError

_PLAIN = frozenset((bool, int, float, str, bytes, range))


def flatten(tree: Any) -> tuple[list[Any], Any]:
    return ([tree], None) if isinstance(tree, Tensor) else pytree.tree_flatten(tree)


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    return leaves[0] if spec is None else pytree.tree_unflatten(leaves, spec)


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if tree is None or type(tree) in _PLAIN:
        return tree
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is tuple:
        return tuple([map_tensors(function, item) for item in tree])
    if type(tree) is list:
        return [map_tensors(function, item) for item in tree]
    if type(tree) is dict:
        return {key: map_tensors(function, item) for key, item in tree.items()}
    return pytree.tree_map_only(Tensor, function, tree)


def map_once(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A tensor that is there twice stays one tensor, as attention asks `query is key`."""
    made: dict[int, Any] = {}
    for tensor in tensors(tree):
        if id(tensor) not in made:
            made[id(tensor)] = function(tensor)
    return map_tensors(lambda tensor: made[id(tensor)], tree)


def by_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each entry on axis 0 of `like`, in a shape that broadcasts to it."""
    return values.view(-1, *[1] * (like.dim() - 1))


def repeats(leaves: Sequence[Any]) -> Hashable:
    """Which of the tensors among them are the same object, if any are."""
    ids = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    return len(set(ids)) < len(ids) and tuple(map(ids.index, ids))


def combine(function: Callable[[list[Tensor]], Any], outputs: Sequence[Any]) -> Any:
    """Apply `function` leaf by leaf across outputs that have one structure."""
    first = outputs[0]
    if all(isinstance(output, Tensor) for output in outputs):
        return function(list(outputs))
    if all(output is None for output in outputs):
        return None
    if type(first) is dict and all(type(output) is dict and output.keys() == first.keys() for output in outputs):
        return {key: combine(function, [output[key] for output in outputs]) for key in first}
    children, specs = zip(*(pytree.tree_flatten(o, is_leaf=lambda node, o=o: node is not o) for o in outputs))  # type: ignore[misc]
    if any(spec != specs[0] for spec in specs) or specs[0].is_leaf():
        kinds = ", ".join(sorted({type(output).__name__ for output in outputs}))
        raise InputError(
            f"The outputs ({kinds}) cannot be merged. Every member must return a tensor, or the same tuple or dict "
            'of tensors; merge="list" takes anything.'
            + (" Give a transformer use_cache=False." if "Cache" in kinds else "")
        )
    return pytree.tree_unflatten([combine(function, column) for column in zip(*children)], specs[0])


def stacked(values: Sequence[Any]) -> Any:
    """One leaf of every member or step. Tensors and numbers give a tensor, None gives None, and the rest a list."""
    if all(isinstance(value, Tensor) for value in values):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise InputError(f"The results cannot be stacked, as they have the shapes {sorted(shapes)}.")
        return torch.stack(list(values))
    if all(isinstance(value, int | float) for value in values):
        exact = torch.float64 if any(isinstance(value, float) for value in values) else None
        return torch.tensor(values, dtype=exact, device="cpu")
    return None if all(value is None for value in values) else list(values)
