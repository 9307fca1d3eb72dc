"""`orc.verify`: a whole model against the plain loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.containers.rehearsal import copy_of, rehearsal, with_execution
from orchestrator.errors import FusionError, InputError
from orchestrator.members.equivalence import in_float64
from orchestrator.watch import compare, values
from orchestrator.watch.guards import Entry, held_by, renewed
from orchestrator.watch.sampling import without_chance


def verify(model: nn.Module, *example: Any, **kwargs: Any) -> None:
    """Raise unless outputs, gradients, buffers and effects in Python on `example` are the loop's. Changes nothing.

    Args:
        model: any module with containers in it.
        *example: its arguments, for one batch. Dropout is turned off for the comparison.
        **kwargs: its keyword arguments.

    Examples:
        >>> orc.verify(orc.Ensemble([nn.Linear(8, 2) for _ in range(3)]), torch.randn(5, 8))
    """
    if (name := _difference(model, (example, kwargs), Tensor.detach)) is None:
        return
    # In float64 no activation rounds to the other side of a kink. That needs a copy, which must show the fault too.
    with copy_of(model) as spare:
        try:
            shows = _difference(spare, (example, kwargs), Tensor.detach) is not None
            only_rounding = shows and _difference(spare.double(), (example, kwargs), in_float64) is None
        except Exception:
            only_rounding = False
    if not only_rounding:
        raise FusionError(f'The {name} differs from the loop\'s. Use execution="loop" for that container.')


def _difference(model: nn.Module, given: Any, cast: Callable[[Tensor], Tensor]) -> str | None:
    def observed(execution: str | None) -> tuple[compare.Outcome, dict[str, Any]]:
        with torch.enable_grad():
            (args, kwargs), inputs = compare.copies(given, cast)
        with torch.enable_grad(), without_chance(), rehearsal(model, args, kwargs) as (tried, entries):
            with with_execution(tried, execution):
                outputs = trees.tensors(tried(*args, **kwargs))
            effects = {change.what: _left(entry) for entry in entries if (change := entry.change()) is not None}
            kept = [value for left in effects.values() for value in left if isinstance(value, Tensor)]
            leaves = dict(tried.named_parameters()) | {f"input {n}": tensor for n, tensor in enumerate(inputs)}
            found = compare.outcome([*outputs, *kept], leaves)
            found |= {f"buffer {name}": buffer.clone() for name, buffer in tried.named_buffers()}
        return found, {what: list(map(_described, left)) for what, left in effects.items()}

    def between(ours: Any, loops: Any) -> str | None:
        changed = (what for what in ours[1] | loops[1] if ours[1].get(what) != loops[1].get(what))
        return next((f"change to {what}" for what in changed), None) or compare.difference(ours[0], loops[0])

    name = between(observed(None), loops := observed("loop"))
    if name is not None and between(observed("loop"), loops) is not None:
        raise InputError(f"The loop's own {name} differs from call to call, so there is nothing to verify against.")
    return name


def _left(entry: Entry) -> list[Any]:
    """The values that it holds now, and did not before."""
    old = set(map(id, held_by(entry)))
    return [value for value in held_by(renewed(entry)) if id(value) not in old or values.is_constant(value)]


def _described(value: Any) -> Any:
    return value if isinstance(value, int | str) else type(value)
