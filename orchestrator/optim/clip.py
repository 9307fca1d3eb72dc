"""`orc.clip_grad_norm_`: gradient clipping that reaches stacked and placed members."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from orchestrator.containers.base import MemberList
from orchestrator.errors import InputError
from orchestrator.storage.stack import Stack


class Gradients:
    """The gradients of some lists of parameters, measured and scaled list by list."""

    def __init__(self, lists: Sequence[Sequence[Tensor]], stacks: Sequence[Stack]) -> None:
        self._size = len(lists)
        owner = {id(parameter): n for n, parameters in enumerate(lists) for parameter in parameters}
        self._stacked: list[tuple[Tensor, list[int]]] = []
        for stack in stacks:
            owners, count = [owner.get(id(parameter)) for parameter in stack.parameters], len(stack.shapes)
            rows = [n for n in owners[:: max(count, 1)] if n is not None]
            attached = stack.attached() if count and owners == [n for n in rows for _ in range(count)] else False
            if (attached is True or (attached is not False and stack.parked)) and stack.grad is not None:
                if attached is not True:  # what the buffer holds for a parameter with no gradient means nothing
                    for column, present in zip(stack.grad_columns(stack.grad), attached.T):
                        column[torch.from_numpy(~present)] = 0
                self._stacked.append((stack.grad[:, : stack.offsets[-1]], rows))  # a NaN in the padding would stay
                for parameter in stack.parameters:
                    del owner[id(parameter)]
        self._single = [(p.grad, owner[id(p)]) for one in lists for p in one if id(p) in owner and p.grad is not None]

    def squared_norms(self) -> Tensor:
        squares = torch.zeros(self._size, dtype=torch.float64)
        for grad, rows in self._stacked:
            squares[rows] += grad.norm(dim=1).cpu().double().square()
        if self._single:
            norms = torch._foreach_norm([g.coalesce().values() if g.is_sparse else g for g, _ in self._single])
            gathered = torch.stack([norm.to(norms[0].device) for norm in norms]).cpu().double()
            squares.index_add_(0, torch.tensor([n for _, n in self._single]), gathered.square())
        return squares

    def scale(self, factors: Tensor) -> None:
        for grad, rows in self._stacked:
            grad.mul_(factors[rows].to(grad).unsqueeze(1))
        if self._single:
            values = factors.tolist()
            torch._foreach_mul_([grad for grad, _ in self._single], [values[n] for _, n in self._single])


def _walk(module: nn.Module, holders: dict[int, MemberList]) -> Iterator[Tensor]:
    """The parameters outside containers; the containers go into `holders`."""
    if isinstance(module, MemberList):
        holders[id(module)] = module
    else:
        for child in module.children():
            yield from _walk(child, holders)
    yield from (parameter for parameter in module._parameters.values() if parameter is not None)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, *, per_member: bool = False) -> Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return the norm before.

    With `per_member`, each member is clipped by its own norm and the rest of the model by one more, so that a member
    that diverges cannot harm the others. The result then has the members' norms in order, and the rest's last.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"clip_grad_norm_ takes the model itself, not a {type(model).__name__}.")
    if not max_norm >= 0:
        raise InputError(f"max_norm must be zero or more, not {max_norm}.")
    found: dict[int, MemberList] = {}
    outside = list(_walk(model, found))
    holders = list(found.values())
    lists = [own for c in holders for own in ([[]] * len(c) if c.site else c.member_parameters())]
    uses = Counter(map(id, [*outside, *(parameter for own in lists for parameter in own)]))
    if uses and max(uses.values()) > 1:  # a parameter that is shared counts once, with the rest
        outside = list(
            {id(p): p for own in (outside, *lists) for p in own if own is outside or uses[id(p)] > 1}.values()
        )
        lists = [[parameter for parameter in own if uses[id(parameter)] == 1] for own in lists]
    here = Gradients([*lists, outside], [stack for container in holders for stack in container.stacks()])
    squares, sizes = here.squared_norms(), [*map(len, holders), 1]
    for container, part in zip(holders, squares.split(sizes)):
        if container.site is not None:
            part += container.site.squared_norms(container)
    norms = squares.sqrt() if per_member else squares.sum().sqrt()
    factors = (max_norm / (norms + 1e-6)).clamp(max=1.0).expand(len(squares))
    here.scale(factors)
    for container, part in zip(holders, factors.split(sizes)):
        if container.site is not None:
            container.site.scale_grads(container, part)
    like = next((p for own in (outside, *lists) for p in own), None)
    if like is None:
        like = next(model.parameters(), None)
    return norms if like is None else norms.to(like.device, like.dtype if like.is_floating_point() else None)
