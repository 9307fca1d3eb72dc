"""`orc.clip_grad_norm_`: gradient clipping that reaches stacked and placed members, and reads nothing on the host."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.base import devices, interrupts
from orchestrator.compat.tensors import foreach_mul_, foreach_norm
from orchestrator.containers.base import MemberList
from orchestrator.errors import InputError
from orchestrator.optim.groups import NEEDS_DEFAULT, PerMember, choose_container, divide_model
from orchestrator.storage import memory
from orchestrator.storage.stack import Stack


class _Buffer(NamedTuple):
    """A stack's gradients. None stands for all."""

    grad: Tensor
    lists: tuple[int, ...]  # one for each row
    live: Tensor | None  # the rows that have gradients
    present: Tensor | None  # the elements that do


class Gradients:
    """The gradients of some lists of parameters, measured and scaled list by list."""

    def __init__(self, lists: Sequence[Sequence[Tensor]], stacks: Sequence[Stack]) -> None:
        self._size = len(lists)
        self._stacked: list[_Buffer] = []
        self._single: dict[int, list[Tensor]] = {}
        owner = {id(parameter): n for n, parameters in enumerate(lists) for parameter in parameters}
        for stack in dict.fromkeys(stacks):
            owners, count = [owner.get(id(p), -1) for p in stack.weights.parameters], len(stack.weights.shapes)
            rows = tuple(owners[:: max(count, 1)])
            if -1 not in rows and owners == [n for n in rows for _ in range(count)] and self.add_stack(stack, rows):
                for parameter in stack.weights.parameters:
                    del owner[id(parameter)]
        for n, parameters in enumerate(lists):
            if grads := [p.grad for p in parameters if id(p) in owner and p.grad is not None]:
                self._single[n] = grads

    def add_stack(self, stack: Stack, rows: tuple[int, ...]) -> bool:
        """Take the stack's buffer whole, each row for one list. False if its gradients must be taken one by one."""
        stack.enter_recording()
        presence, flat = stack.grads.presence(), stack.grads.flat
        if presence is None or flat is None:
            return False
        if presence.cells is None or presence.cells.any():
            width = stack.weights.offsets[-1]
            # What the buffer holds for a parameter with no gradient means nothing, or is an old gradient that is kept.
            present = None if presence.cells is None else stack.grads.element_mask(presence.cells)[:, :width]
            if present is None and stack.weights.ragged:  # an earlier step's NaN would stay in the padding
                flat.masked_fill_(stack.weights.unused, 0)
            self._stacked.append(_Buffer(flat[:, :width], rows, presence.rows, present))
        return True

    def squared_norms(self, device: torch.device | None = None) -> Tensor:
        """In the widest float of `device`, on that device or else where the gradients are."""
        some = [buffer.grad for buffer in self._stacked] + [grads[0] for grads in self._single.values()]
        device = device or (some[0].device if some else torch.device("cpu"))
        squares = torch.zeros(self._size, dtype=devices.widest_float(device), device=device)
        for grad, rows, live, present in self._stacked:
            grad = grad if present is None else torch.where(present, grad, 0)
            own = torch.linalg.vector_norm(grad, dim=1).to(devices.widest_float(grad.device)).square()
            squares.index_add_(
                0, memory.index(rows, device), (own if live is None else own.masked_fill(~live, 0)).to(squares)
            )
        if self._single:
            grads = [g.coalesce().values() if g.is_sparse else g for own in self._single.values() for g in own]
            norms = torch.stack([norm.to(device) for norm in foreach_norm(grads)]).to(squares).square()
            totals = [part.sum() for part in norms.split(list(map(len, self._single.values())))]
            squares.index_add_(0, memory.index(tuple(self._single), device), torch.stack(totals))
        return squares

    def scale(self, factors: Tensor) -> None:
        for grad, rows, live, present in self._stacked:
            own = memory.taken(factors, rows).to(grad)
            own = (own if live is None else own.masked_fill(~live, 1)).unsqueeze(1)
            grad.mul_(own if present is None else torch.where(present, own, 1))
        for n, grads in self._single.items():
            for device in dict.fromkeys(grad.device for grad in grads):
                foreach_mul_([grad for grad in grads if grad.device == device], factors[n].to(device))


def _gradients(holders: Sequence[MemberList], outside: list[Tensor]) -> Gradients:
    """One list for each member of each container, and a last one for the rest of the model."""
    groupings = [None if holder.site else holder.latest_grouping() for holder in holders]
    whole = [group for grouping in groupings if grouping for group in grouping.groups if group.stack_rows is None]
    stacks = [group.stack for group in whole]
    # The usual case needs no look at single parameters: every member has a row, and nothing is tied to one.
    if (
        len(holders) == 1
        and groupings[0] is not None
        and len(whole) == len(groupings[0].groups)
        and not any(id(parameter) in stack.trainable_ids for stack in stacks for parameter in outside)
        and all(not stack.weights.frozen and stack.fast_path.active for stack in stacks)
    ):
        found = Gradients([*[()] * len(holders[0]), list({id(p): p for p in outside}.values())], [])
        if all(found.add_stack(group.stack, tuple(group.members)) for group in whole):
            return found
    lists: list[list[Tensor]] = []
    for holder, grouping in zip(holders, groupings):
        if grouping is not None:
            lists += [s.trainable + [t for t in s.constant if isinstance(t, nn.Parameter)] for s in grouping.signatures]
        else:
            lists += [[] if holder.site else list(member.parameters()) for member in holder]
    uses = Counter(map(id, [*outside, *(parameter for own in lists for parameter in own)]))
    if uses and max(uses.values()) > 1:  # a parameter that is shared counts once, with the rest
        shared = [parameter for own in lists for parameter in own if uses[id(parameter)] > 1]
        outside = list({id(parameter): parameter for parameter in (*outside, *shared)}.values())
        lists = [[parameter for parameter in own if uses[id(parameter)] == 1] for own in lists]
    return Gradients([*lists, outside], [stack for holder in holders for stack in holder.stacks()])


@interrupts.deferred
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float | PerMember, *, per_member: bool = False) -> Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return the norm before.

    Args:
        model: the whole model, not its parameters.
        max_norm: zero or more. An `orc.per_member` value implies `per_member=True`; its default is for the rest.
        per_member: clip each member by its own norm and the rest of the model by one more, so that a member that
            diverges cannot harm the others. The result then has M + 1 norms: the members' in order, and the rest's.

    Examples:
        >>> ensemble = orc.Ensemble([nn.Linear(8, 2) for _ in range(3)])
        >>> ensemble(torch.randn(5, 8)).square().mean().backward()
        >>> orc.clip_grad_norm_(ensemble, 1.0, per_member=True).shape
        torch.Size([4])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"clip_grad_norm_ takes the model itself, not a {type(model).__name__}.")
    outside, holders = divide_model(model)
    like = _any_parameter(model, outside, holders)
    limits = _limits(max_norm, holders, bool(outside)) if isinstance(max_norm, PerMember) else (max_norm,)
    if wrong := [limit for limit in limits if not limit >= 0]:
        raise InputError(f"max_norm must be zero or more, not {wrong[0]}.")
    here = _gradients(holders, outside)
    squares, sizes = here.squared_norms(like.device), [*map(len, holders), 1]
    for container, part in zip(holders, squares.split(sizes)):
        if container.site is not None:
            part += container.site.squared_norms(container).to(part)
    limit: Any = max_norm
    if isinstance(max_norm, PerMember):
        per_member, limit = True, memory.constant(limits, squares.dtype, squares.device)
    norms = squares.sqrt() if per_member else squares.sum().sqrt()
    factors = (limit / (norms + 1e-6)).clamp(max=1.0).expand(len(squares))
    here.scale(factors)
    for container, part in zip(holders, factors.split(sizes)):
        if container.site is not None:
            container.site.scale_grads(container, part)
    return norms.to(like.dtype) if like.is_floating_point() else norms


def clip_together(parameters: Sequence[Tensor], stacks: Sequence[Stack], max_norm: float) -> Tensor:
    """Stock clipping by the 2-norm, for distinct parameters of one dtype and device."""
    gradients = Gradients([parameters], stacks)
    norm = gradients.squared_norms(parameters[0].device).sqrt()
    gradients.scale((max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm[0].to(parameters[0].dtype)


def _limits(max_norm: PerMember, holders: Sequence[MemberList], has_rest: bool) -> tuple[float, ...]:
    """One for each member of each container, and one for the rest."""
    own = choose_container(holders, "max_norm", max_norm)
    if max_norm.default is None and (has_rest or len(holders) > 1):
        raise InputError(NEEDS_DEFAULT.format("max_norm"))
    default = math.inf if max_norm.default is None else max_norm.default
    return *(v for holder in holders for v in (max_norm.values if holder is own else [default] * len(holder))), default


def _any_parameter(model: nn.Module, outside: Sequence[Tensor], holders: Sequence[MemberList]) -> Tensor:
    """For the result's dtype and device. `model.parameters()` comes last, as it ends the fast path."""
    stacked = [stack.weights.flat for holder in holders for stack in holder.stacks() if stack.weights.shapes]
    found = [*outside[:1], *stacked]
    return found[0] if found else next(model.parameters(), torch.empty(0, dtype=torch.float64, device="cpu"))
