"""Trying a model out without changing it, or any random generator."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from orchestrator.randomness import RandomState


@contextmanager
def copy_of(model: nn.Module) -> Iterator[nn.Module]:
    # deepcopy refuses a tensor with a graph, such as an activation that a forward has kept.
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    state = RandomState()
    try:
        yield copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf})
    finally:
        state.restore()
