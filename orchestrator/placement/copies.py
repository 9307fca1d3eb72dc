"""Trying a model out without changing it, or any random generator."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from orchestrator.randomness import RandomState


@contextmanager
def copy_of(model: nn.Module, *, shared: Iterable[Tensor] = (), on_host: Iterable[Tensor] = ()) -> Iterator[nn.Module]:
    """A deep copy. It has the tensors in `shared` themselves, and CPU copies of those in `on_host`."""
    # deepcopy refuses a tensor with a graph, such as an activation that a forward has kept.
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    memo |= {id(tensor): tensor for tensor in shared}
    for tensor in on_host:
        if not tensor.is_cpu:
            moved = tensor.detach().cpu()
            memo[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
    state = RandomState()
    try:
        yield copy.deepcopy(model, memo)
    finally:
        state.restore()
