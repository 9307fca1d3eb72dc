"""Comparing a batched operator with a member's own, once for each kind of call.

Comparing whole steps would not work: Adam turns a rounding error in a gradient into a whole step. One operator gets
the very same inputs both ways, so its results and its gradients have to agree closely.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator import trees
from orchestrator.analysis import equivalence
from orchestrator.analysis.sampling import DeterministicMode
from orchestrator.batching.refusal import Refusal
from orchestrator.cache import BoundedCache
from orchestrator.compat import settings
from orchestrator.compat.autograd import is_batched, outside_vmap, unwrapped
from orchestrator.kernels.rules import OperatorRules
from orchestrator.randomness import RandomState

_CHECKED = BoundedCache[Hashable, bool](4096)


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        inner = unwrapped(leaf) if is_batched(leaf) else leaf
        return leaf.dim(), leaf.dtype, leaf.device.type, inner is leaf, inner.requires_grad
    return leaf if leaf is None or isinstance(leaf, bool | str | torch.dtype) else type(leaf)


def require_same(rules: OperatorRules, operate: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> None:
    """Raise Refusal unless `operate(func, args, kwargs)` gives the first and the last member what `func` gives it."""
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
        copies, inputs = equivalence.copies(originals)
    batched = results(lambda args, kwargs: operate(func, args, kwargs), list(map(rules.close, copies)))
    with outside_vmap():
        ours = list(map(rules.open, batched))
        seeds = equivalence.cotangents(ours)
        our_grads = equivalence.gradients(ours[: -len(places)] or ours, seeds, inputs)
        dtype = equivalence.coarsest([*inputs, *ours])
        for n in {0, rules.size - 1}:
            copies, own_inputs = equivalence.copies(
                [tensor.detach()[n].contiguous().requires_grad_(tensor.requires_grad) for tensor in originals]
            )
            expected = results(lambda args, kwargs: func(*args, **kwargs), copies)
            own_seeds = [seed[n] for seed in seeds]
            grads = equivalence.gradients(expected[: -len(places)] or expected, own_seeds, own_inputs)
            mine = [None if tensor is None else tensor[n] for tensor in (*ours, *our_grads)]
            if len(ours) != len(expected) or not _close(mine, [*expected, *grads], own_seeds, dtype):
                return False
    return True


def _close(ours: Sequence[Any], theirs: Sequence[Any], seeds: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Relative to all that went in, as a mean of centred values is nothing but rounding."""
    floats = [tensor for tensor in (*theirs, *seeds) if tensor is not None and tensor.is_floating_point()]
    scale = equivalence.largest(floats)
    return all(equivalence.agree(one, other, dtype, scale) for one, other in zip(ours, theirs))
