"""The inputs of a plain loop's members: how they follow from the first member's, which are all that is known when the
members run together."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.autograd import is_plain_view
from orchestrator.compat.tensors import base_of, version
from orchestrator.members.call import Call
from orchestrator.watch import values
from orchestrator.watch.guards import same_value


class Route(NamedTuple):
    """How one argument varies from member to member. With neither field set, all get the same."""

    spacing: int | None = None  # they get views of one tensor, so many elements apart
    listed: bool = False  # they get the entries of a list or a dict


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_same(one: Any, other: Any) -> bool:
    """The same tensors and constants, in the same structure. Any other object might change between two members."""
    (leaves, spec), (others, other_spec) = trees.flatten(one), trees.flatten(other)
    plain = all(
        type(leaf) is Tensor or isinstance(leaf, torch.nn.Parameter) or values.is_constant(leaf) for leaf in leaves
    )
    return plain and spec == other_spec and all(map(same_value, leaves, others))


def frozen(tree: Any) -> Any:
    """With lists and dicts of its own, as the loop may edit those that it passes."""
    return trees.unflatten(*trees.flatten(tree))


def distance(first: Any, other: Any) -> int | None:
    """In elements, if they are like views of one tensor, to which their gradients go unchanged."""
    if not all(type(one) is Tensor and one.layout == torch.strided and not one.is_nested for one in (first, other)):
        return None
    facts = [(t.shape, t.stride(), t.dtype, t.is_conj(), t.is_neg(), needs_gradient(t)) for t in (first, other)]
    if facts[0] != facts[1] or first.untyped_storage() is not other.untyped_storage():
        return None
    if needs_gradient(first) and not (base_of(first) is base_of(other) and all(map(is_plain_view, (first, other)))):
        return None
    return int(other.storage_offset() - first.storage_offset())


def _spaced(first: Tensor, spacing: int, count: int) -> Tensor | None:
    """All the views as one, with the members on axis 0."""
    source = base_of(first) if needs_gradient(first) else first.detach()
    last = (
        first.storage_offset() + (count - 1) * spacing + sum((n - 1) * s for n, s in zip(first.shape, first.stride()))
    )
    if last * first.element_size() >= first.untyped_storage().nbytes():
        return None
    return source.as_strided((count, *first.shape), (spacing, *first.stride()), first.storage_offset())


def _list_beginning_with(first: Tensor, names: Sequence[Any]) -> list[Tensor] | None:
    """It may have no name, as in `zip(members, make_inputs(x))`, so the collector is asked. A bad guess is noticed."""
    for holder in gc.get_referrers(first):
        if type(holder) in (list, tuple):
            entries = list(holder)
        elif type(holder) is dict:
            entries = [holder[name] for name in names] if all(name in holder for name in names) else [*holder.values()]
        else:
            continue
        if len(entries) == len(names) and entries[0] is first and all(type(entry) is Tensor for entry in entries):
            return entries
    return None


class Inputs:
    """Those that the members are expected to get."""

    def __init__(
        self, routes: Sequence[Route], names: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._routes, (self._args, self._kwargs) = routes, frozen((tuple(args), kwargs))
        split = any(route.spacing or route.listed for route in routes)
        self._given = [self._for_all(route, first, names) if split else first for route, first in zip(routes, args)]
        complete = len(args) == len(routes) and not (split and any(one is None for one in self._given))
        self.call = Call(tuple(self._given), kwargs, split) if complete else None
        self._tensors = [t for t in trees.tensors((self._given, kwargs)) if not t.is_inference()]
        self._facts = self._facts_now()

    @staticmethod
    def _for_all(route: Route, first: Any, names: Sequence[Any]) -> Any:
        if not isinstance(first, Tensor):
            return None
        if route.listed:
            return _list_beginning_with(first, names)
        if not route.spacing:
            return first.expand(len(names), *first.shape)
        return None if distance(first, first) is None else _spaced(first, route.spacing, len(names))

    def _facts_now(self) -> list[Any]:
        return [(version(tensor), tensor.requires_grad, tensor.shape, tensor.stride()) for tensor in self._tensors]

    def match(self, i: int, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if len(args) != len(self._args) or not is_same(kwargs, self._kwargs) or self._facts_now() != self._facts:
            return False
        for route, first, given, argument in zip(self._routes, self._args, self._given, args):
            if route.spacing is not None:
                expected = distance(first, argument) == i * route.spacing
            else:
                expected = is_same(argument, given[i] if route.listed else first)
            if not expected:
                return False
        return True
