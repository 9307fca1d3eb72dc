"""Putting a placement's settings on a model, and taking them off again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from orchestrator.base import interrupts
from orchestrator.base.devices import device_of
from orchestrator.cluster.plan import Plan
from orchestrator.compat.modules import convert_tensors
from orchestrator.containers.base import Container
from orchestrator.containers.rehearsal import with_execution
from orchestrator.placement.options import Placement

if TYPE_CHECKING:
    from orchestrator.cluster.members import RemoteMembers


def applied(model: nn.Module, options: Placement) -> AbstractContextManager[None]:
    """The placement's `execution` on every container, for the length of the block."""
    return with_execution(model, "loop" if options.name == "baseline" else options.execution)


@contextmanager
def on_workers(
    model: nn.Module, workers: Any, plan: Plan, timeout: float, device: torch.device | None = None
) -> Iterator["RemoteMembers"]:
    """The members on running workers, and the rest of the model on `device` if one is given."""
    from orchestrator.cluster.site import members_on

    if device is not None:
        _move_shared(model, device)
    threads = torch.get_num_threads()
    assert plan.coordinator is not None
    torch.set_num_threads(min(threads, plan.coordinator.threads))  # idle threads spin on the workers' cores
    try:
        with (
            interrupts.deferrable(),
            workers.connected(plan, timeout, device or device_of(model)) as client,
            members_on(client, model) as members,
        ):
            yield members
    finally:
        torch.set_num_threads(threads)


def _move_shared(module: nn.Module, device: torch.device) -> None:
    if not isinstance(module, Container):
        for child in module.children():
            _move_shared(child, device)
        convert_tensors(module, lambda tensor: tensor.to(device), recurse=False)
