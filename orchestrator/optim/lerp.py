"""`orc.lerp_`: moving averages and target networks, a stack at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.base import interrupts
from orchestrator.compat.modules import children, own_parameters
from orchestrator.compat.tensors import foreach_lerp_
from orchestrator.containers.base import MemberList
from orchestrator.containers.group import Group
from orchestrator.errors import InputError
from orchestrator.optim.groups import NEEDS_DEFAULT, PerMember, choose_container, per_member
from orchestrator.storage import memory
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

_REMEDY = "lerp_ needs two models with the same parameters, such as a model and its copy.deepcopy."


class _Whole(NamedTuple):
    stacks: list[Stack]
    placed: list[tuple[Any, MemberList, Any]]  # a target, its source and the weight, for the workers to move


@interrupts.deferred
@torch.no_grad()
def lerp_(target: nn.Module, source: nn.Module, weight: float | Tensor | PerMember) -> None:
    """`p.lerp_(q, weight)` for each parameter `p` of `target` and its counterpart `q` in `source`. Buffers stay.

    Args:
        target: the model to move, such as a target network or a moving average.
        source: a model with parameters of the same names and shapes.
        weight: how far to move, from 0 (not at all) to 1 (a copy): a number, a tensor with no axes, or
            an `orc.per_member` value for a container of `target`.

    Examples:
        >>> critics = orc.Ensemble([nn.Linear(8, 1) for _ in range(3)])
        >>> targets = copy.deepcopy(critics).requires_grad_(False)
        >>> orc.lerp_(targets, critics, 0.005)
    """
    for name, model in (("target", target), ("source", source)):
        if not isinstance(model, nn.Module):
            raise InputError(f"lerp_ takes the {name} model itself, not a {type(model).__name__}.")
    if isinstance(weight, Tensor) and weight.dim():
        raise InputError(f"weight must be one number, not a tensor of shape {tuple(weight.shape)}.")
    whole = _Whole([], [])
    varying = None
    if isinstance(weight, PerMember):
        varying = choose_container(list(_containers_in(target)), "weight", weight), weight.values
        weight = weight.default
    # Everything is checked before anything is moved, and a tied parameter moves once.
    moves = list({id(move[0]): move for move in _moves(target, source, "", whole, weight, varying)}.values())
    if any(own is None for _, _, own in (*moves, *whole.placed)):
        raise InputError(NEEDS_DEFAULT.format("weight"))
    healthy = recording.healthy()
    if varying or healthy is not None or isinstance(weight, Tensor):
        for ours, theirs, own in moves:
            own = own if healthy is None else healthy * own
            ours.lerp_(theirs, own.to(ours) if isinstance(own, Tensor) else own)
    elif moves:
        foreach_lerp_(*list(zip(*moves))[:2], weight)
    for stack in whole.stacks:
        stack.edited()
        recording.repeat(stack.edited)
    for container, other, own in whole.placed:
        container.site.on_shares([container, other], lerp_, partial(_weight_of_share, own))


def _weight_of_share(weight: Any, held: Sequence[int]) -> tuple[Any]:
    return (per_member([weight[i] for i in held]) if isinstance(weight, list) else weight,)


def _containers_in(module: nn.Module) -> Iterator[MemberList]:
    """The outermost ones. `modules()` would end the fast path."""
    if isinstance(module, MemberList):
        yield module
    else:
        yield from (
            inner for child in children(module).values() if child is not None for inner in _containers_in(child)
        )


def _moves(
    target: nn.Module,
    source: nn.Module,
    path: str,
    whole: _Whole,
    weight: Any,
    varying: tuple[MemberList, Sequence[float]] | None,
) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Each tensor, its counterpart and its weight. What is edited as a whole is noted in `whole`."""
    by_member = dict(zip(children(target), varying[1])) if varying is not None and target is varying[0] else {}
    tables = [
        {n: v for n, v in read(m).items() if v is not None}
        for read in (own_parameters, children)
        for m in (target, source)
    ]
    for ours, theirs in (tables[:2], tables[2:]):
        for name in ours.keys() ^ theirs.keys():
            only = (ours | theirs)[name]
            if isinstance(only, Tensor) or next(only.parameters(), None) is not None:
                raise InputError(f"Only the {'target' if name in ours else 'source'} has `{path}{name}`. {_REMEDY}")
    for name, ours in tables[0].items():
        theirs = tables[1][name]
        if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
            kinds = [f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (ours, theirs)]
            raise InputError(f"`{path}{name}` is {kinds[0]} in the target and {kinds[1]} in the source. {_REMEDY}")
        yield ours, theirs, weight
    done: set[str] = set()
    if isinstance(target, MemberList) and isinstance(source, MemberList) and target.keys() == source.keys():
        if target.site is not None and target.site.shares([target, source], uniform=True):
            whole.placed.append((target, source, list(by_member.values()) or weight))
            return
        names, others = target.keys(), {tuple(group.members): group for group in source.whole_groups()}
        for group in target.whole_groups():
            if (other := others.get(tuple(group.members))) is not None and (columns := _columns(group, other)):
                own = tuple(by_member[names[i]] for i in group.members if by_member)
                for column, goal in columns:
                    yield column, goal, _by_row(own, column) if own else weight
                whole.stacks.append(group.stack)
                done.update(names[i] for i in group.members)
    for name, child in tables[2].items():
        if name not in done and name in tables[3]:
            yield from _moves(child, tables[3][name], f"{path}{name}.", whole, by_member.get(name, weight), varying)


def _by_row(weights: tuple[float, ...], like: Tensor) -> Tensor:
    return memory.constant(weights, like.dtype, like.device).view(-1, *[1] * (like.dim() - 1))


def _columns(ours: Group, theirs: Group) -> list[tuple[Tensor, Tensor]]:
    """The two stacks' parameters in pairs, if they match. One may be frozen, and so lie in another order."""
    found = ours.parameter_columns, theirs.parameter_columns
    kinds = [{name: (c.shape, c.dtype, c.device) for name, c in columns.items()} for columns in found]
    one, other = ours.stack.weights, theirs.stack.weights
    if kinds[0] != kinds[1] or ours.template.shared or theirs.template.shared:
        return []
    if list(found[0]) == list(found[1]) and one.cell_shapes == other.cell_shapes and not (one.frozen or other.frozen):
        return [(one.flat, other.flat)]
    return [] if one.ragged or other.ragged else [(column, found[1][name]) for name, column in found[0].items()]
