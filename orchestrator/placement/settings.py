"""Putting a placement's settings on a model, and taking them off again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from orchestrator.cluster.plan import Plan
from orchestrator.cluster.site import WorkerSite
from orchestrator.containers.base import Container, containers
from orchestrator.placement.options import Placement


@contextmanager
def applied(model: nn.Module, options: Placement) -> Iterator[None]:
    before = [(container, container.execution, container.cuda_graphs) for container in containers(model).values()]
    for container, execution, cuda_graphs in before:
        container.execution = "loop" if options.name == "baseline" else options.execution or execution
        container.cuda_graphs = options.cuda_graphs or cuda_graphs
    try:
        yield
    finally:
        for container, execution, cuda_graphs in before:
            container.execution, container.cuda_graphs = execution, cuda_graphs


@contextmanager
def on_workers(
    model: nn.Module, workers: Sequence[Any], plan: Plan, timeout: float, device: torch.device | None = None
) -> Iterator[WorkerSite]:
    """The members on running workers, and the rest of the model on `device` if one is given."""
    from orchestrator.cluster.crew import attached

    if device is not None:
        _move_shared(model, device)
    threads = torch.get_num_threads()
    assert plan.coordinator is not None
    torch.set_num_threads(min(threads, plan.coordinator.threads))  # idle threads spin on the workers' cores
    try:
        with attached(model, workers, plan, timeout) as site:
            yield site
    finally:
        torch.set_num_threads(threads)


def _move_shared(module: nn.Module, device: torch.device) -> None:
    if not isinstance(module, Container):
        for child in module.children():
            _move_shared(child, device)
        module._apply(lambda tensor: tensor.to(device), recurse=False)
