"""The bytes that one step moves between the coordinator and its workers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from benchmarks import steps, training
from benchmarks.workloads import WORKLOADS
from orchestrator.transport.control import ControlChannel
from orchestrator.transport.link import Mailbox


@contextmanager
def counted_bytes() -> Iterator[list[int]]:
    """A list that gets the size of every message, and of its tensors, in either direction."""
    sizes: list[int] = []
    send, receive, views = ControlChannel.send, ControlChannel.receive, Mailbox.views

    def noted(value: Any, size: int) -> Any:
        sizes.append(size)
        return value

    with (
        patch.object(ControlChannel, "send", lambda own, *parts: noted(send(own, *parts), sum(map(len, parts)))),
        patch.object(ControlChannel, "receive", lambda *args: noted(raw := receive(*args), len(raw))),
        patch.object(Mailbox, "views", lambda *args: noted(found := views(*args), found[1])),
    ):
        yield sizes


def _per_step(step: Callable[[], Any], count: int = 10) -> dict[str, float]:
    for _ in range(count):
        step()
    with counted_bytes() as sizes:
        for _ in range(count):
            step()
    return {"kB a step": sum(sizes) / count / 1000}


def run() -> dict[str, dict[str, float]]:
    workloads = {name: workload for name, workload in WORKLOADS.items() if workload.placed}
    workloads["placed, 320 members"] = replace(WORKLOADS["placed"], members=320)
    found = {}
    with training.ray_for(crews=1):
        for name, workload in workloads.items():
            with ExitStack() as stack:
                found[name] = _per_step(training.ours(workload, "cpu", stack, "cpu_workers", recorded=True))
        for name, changing in (("placed-seeds", True), ("placed-seeds, the same batch", False)):
            with ExitStack() as stack:
                found[name] = _per_step(steps.many_seeds(stack, changing))
    return found
