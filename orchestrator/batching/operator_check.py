"""Comparing a batched operator with a member's own, once for each kind of call.

Comparing whole steps would not work: Adam turns a rounding error in a gradient into a whole step. One operator gets
the very same inputs both ways, so its results and its gradients have to agree closely.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.cache import BoundedCache
from orchestrator.base.randomness import RandomState
from orchestrator.compat import settings
from orchestrator.compat.autograd import is_batched, outside_vmap, unwrapped
from orchestrator.kernels.rules import OperatorRules
from orchestrator.members.trial import kind_of
from orchestrator.watch import compare
from orchestrator.watch.call import Refusal
from orchestrator.watch.sampling import DeterministicMode

_CHECKED = BoundedCache[Hashable, bool](4096)


def _kind(leaf: Any) -> Any:
    batched = isinstance(leaf, Tensor) and is_batched(leaf)
    return kind_of(unwrapped(leaf) if batched else leaf), batched


def require_same(rules: OperatorRules, operate: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> None:
    """Raise Refusal unless `operate(func, args, kwargs)` gives the first few members what `func` gives it."""
    name, (leaves, spec) = getattr(func, "__name__", ""), trees.flatten((tuple(args), kwargs))
    if "empty" in name or not any(isinstance(leaf, Tensor) and is_batched(leaf) for leaf in leaves):
        return
    kind = func, tuple(map(_kind, leaves)), tuple(kwargs), settings.modes()
    if kind in _CHECKED:
        return
    random = RandomState()
    with DeterministicMode():
        same = _agrees(rules, operate, func, leaves, spec)
    if not same and not random.torch_moved():  # a draw that the mode does not know cannot be compared
        raise Refusal(f"calls {name}, whose batched result differs from a member's own")
    random.restore()
    _CHECKED[kind] = True


def _agrees(rules: OperatorRules, operate: Callable[..., Any], func: Any, leaves: Sequence[Any], spec: Any) -> bool:
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_batched(leaf)]
    with outside_vmap(), torch.enable_grad():
        originals = [rules.open(leaves[n]) for n in places]

    def results(run: Callable[[Any, Any], Any], own: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the inputs, which it may have edited."""
        given = [
            leaf.detach().clone() if isinstance(leaf, Tensor) and not is_batched(leaf) else leaf for leaf in leaves
        ]
        for n, tensor in zip(places, own):
            given[n] = tensor
        return [*trees.tensors(run(*trees.unflatten(given, spec))), *own]

    with outside_vmap():
        (copies, inputs), (twins, twin_inputs) = compare.copies(originals), compare.copies(originals)
    batched = results(lambda args, kwargs: operate(func, args, kwargs), list(map(rules.close, copies)))
    with outside_vmap():
        few = range(min(4, rules.size))
        ours = [rules.open(tensor)[: len(few)] for tensor in batched]
        rows = [[twin[n].clone(memory_format=torch.contiguous_format) for twin in twins] for n in few]
        each = [results(lambda args, kwargs: func(*args, **kwargs), own) for own in rows]
        theirs = [torch.stack(column) for column in zip(*each)]
        found, expected = (
            compare.outcome(side[: -len(places)] or side, {str(n): leaf for n, leaf in enumerate(own)})
            | {f"input {n}": tensor for n, tensor in enumerate(side[-len(places) :])}
            for side, own in ((ours, inputs), (theirs, twin_inputs))
        )
        # Relative to all that went in, as a mean of centred values is nothing but rounding.
        floats = [tensor for tensor in expected.values() if tensor is not None and tensor.is_floating_point()]
        return compare.difference(found, expected, max(1.0, compare.largest(floats))) is None
