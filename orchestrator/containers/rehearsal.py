"""Trying a model out without changing it, a random generator, or anything else that its members change."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.containers.base import containers
from orchestrator.watch import compare
from orchestrator.watch.call import watched
from orchestrator.watch.guards import Entry, Watch, subject


@contextmanager
def copy_of(model: nn.Module, *, shared: Iterable[Tensor] = (), on_host: Iterable[Tensor] = ()) -> Iterator[nn.Module]:
    """A deep copy. It has the tensors in `shared` themselves, and CPU copies of those in `on_host`."""
    # deepcopy refuses a tensor with a graph, such as an activation that a forward has kept.
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    memo |= {id(tensor): tensor for tensor in shared}
    memo |= {id(buffer): type(buffer)() for buffer in model.buffers() if nn.parameter.is_lazy(buffer)}
    for tensor in on_host:
        if not tensor.is_cpu:
            moved = tensor.detach().cpu()
            memo[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
    state = RandomState()
    try:
        spare = copy.deepcopy(model, memo)
        for parameter, twin in zip(model.parameters(), spare.parameters()):
            vars(twin).update(vars(parameter))
        yield spare
    finally:
        state.restore()


@contextmanager
def with_execution(model: nn.Module, execution: str | None) -> Iterator[None]:
    """For every container. None leaves each its own."""
    before = {container: container.execution for container in containers(model).values()}
    for container in before:
        container.execution = execution or container.execution
    try:
        yield
    finally:
        for container, own in before.items():
            container.execution = own


@contextmanager
def put_back(model: nn.Module, args: Any, kwargs: dict[str, Any], stops: bool = False) -> Iterator[list[Entry] | None]:
    """After the block, all is as it was that a call of the model changes. The block gets the entries for that.

    If the call `stops` at something that could not be put back, the block gets None.
    """
    roots = {"self": model, "an argument": (*args, *kwargs.values())}

    def call() -> None:
        compare.gradients(trees.tensors(model(*args, **kwargs)), list(model.parameters()))

    with with_execution(model, "loop"), watched(call, roots, stops=stops) as run:
        ours = {id(vars(container)) for container in containers(model).values()}
        entries = [entry for entry in run.guards.entries if id(subject(entry)) not in ours]
        ledger, leaves, whole = run.edits.ledger, run.leaves, run.refusal is None or not stops
    try:
        yield entries if whole else None
    finally:
        Watch(entries).restore()
        for leaf in leaves:
            leaf.restore()
        ledger.undo()


@contextmanager
def rehearsal(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[nn.Module, list[Entry]]]:
    """The model to call once, with the entries for its effects. It is a copy only if the model itself will not do.

    A copy's members are other objects, so it hides whatever depends on which member is which.
    """
    lazy = any(map(nn.parameter.is_lazy, model.parameters()))  # a lazy layer's first call cannot be taken back
    if not lazy and not any(container.site for container in containers(model).values()):
        with put_back(model, args, kwargs, stops=True) as entries:
            if entries is not None:
                yield model, entries
                return
    with copy_of(model) as spare, nullcontext() if lazy else put_back(spare, args, kwargs) as entries:
        yield spare, entries or []
