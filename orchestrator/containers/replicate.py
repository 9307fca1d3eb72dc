"""`orc.replicate`: members on one frozen base."""

import copy
from typing import TypeVar

from torch import Tensor, nn

from orchestrator.errors import InputError

MAX_COPIES = 100_000
M = TypeVar("M", bound=nn.Module)


def replicate(module: M, count: int) -> list[M]:
    """Copies of `module` that share its frozen parameters, with it and with each other.

    Each has its own trainable parameters, which begin equal, and its own buffers. Only integer and bool tables
    that are no part of the `state_dict()`, such as a transformer's positions, are shared too.

    Args:
        module: such as a peft model, or a head on a frozen backbone.
        count: how many copies.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2))
        >>> first, second = orc.replicate(model, 2)
        >>> first[0].weight is second[0].weight, first[1].weight is second[1].weight
        (True, False)
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"replicate takes an nn.Module, not a {type(module).__name__}.")
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MAX_COPIES:
        raise InputError(f"count must be a whole number from 1 to {MAX_COPIES}, not {count!r}.")
    stored = {id(value) for value in module.state_dict(keep_vars=True).values()}
    shared: dict[int, Tensor] = {id(own): own for own in module.parameters() if not own.requires_grad}
    tables = [own for own in module.buffers() if own.numel() > 1 and not (own.is_floating_point() or own.is_complex())]
    shared |= {id(table): table for table in tables if id(table) not in stored}
    return [copy.deepcopy(module, dict(shared)) for _ in range(count)]
