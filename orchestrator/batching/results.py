"""Stacking the members' results leaf by leaf."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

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
