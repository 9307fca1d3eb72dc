"""Stacking the members' results leaf by leaf."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.watch.arguments import entries_of, with_entries


def joined(trees: Sequence[Any], join: Callable[[list[Any]], Any]) -> Any:
    """The trees' common structure, with `join` of each leaf's values."""
    entries: list[Any] = list(map(entries_of, trees))
    if all(own is None for own in entries):
        return join(list(trees))
    if any(own is None or own.keys() != entries[0].keys() for own in entries) or len(set(map(type, trees))) > 1:
        raise InputError("The members' results cannot be stacked. Each must be the same kind of tuple or dict.")
    return with_entries(copy.copy(trees[0]), {key: joined([own[key] for own in entries], join) for key in entries[0]})


def stacked(values: Sequence[Any]) -> Any:
    """One leaf of every member. Tensors and numbers give a tensor, None gives None, and anything else a list."""
    if all(isinstance(value, Tensor) for value in values):
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise InputError(f"The members' results cannot be stacked, as they have the shapes {sorted(shapes)}.")
        return torch.stack(list(values))
    if all(isinstance(value, int | float) for value in values):
        exact = torch.float64 if any(isinstance(value, float) for value in values) else None
        return torch.tensor(values, dtype=exact, device="cpu")
    return None if all(value is None for value in values) else list(values)
