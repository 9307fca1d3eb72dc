"""Workers that hold no members and run whole tasks, such as the trials of a search."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from orchestrator.cluster.client import Ticket, WorkerClient
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.errors import ActorLost
from orchestrator.placement.launch import Say, launch
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Load, MemberCost, Workload
from orchestrator.transport.packing import pack, unpack

_POLL_SECONDS = 0.01


class Pool:
    """Each worker runs one task at a time. Tensors in arguments and results arrive on the CPU."""

    def __init__(self, client: WorkerClient) -> None:
        self._client, self.plan = client, client.plan
        self._running: dict[int, tuple[Ticket[Any], float]] = {}

    def install(self, task: Callable[..., Any]) -> None:
        """Send every worker the callable that `submit` runs."""
        self._client.ask_all(request(_install, pack(task)), setup=True)

    def submit(self, worker: int, *args: Any) -> None:
        """Start `task(device, *args)` on an idle worker. It has `placement.timeout` seconds."""
        assert worker not in self._running
        self._running[worker] = self._client.begin(worker, request(_run, pack(args))), time.monotonic()

    def collect(self, seconds: float) -> list[tuple[int, Any]]:
        """The worker and result of a task that ends within `seconds`, in a list, or an empty list."""
        until = time.monotonic() + seconds
        while True:
            for worker, (ticket, began) in self._running.items():
                if self._client.is_ready(ticket):
                    del self._running[worker]
                    return [(worker, unpack(self._client.finish(ticket), torch.device("cpu")))]
                if time.monotonic() - began > self._client.timeout:
                    limit = f"placement.timeout ({self._client.timeout:g} s)"
                    raise ActorLost(f"{self._client.name(worker)} did not answer within {limit}.")
            if time.monotonic() >= until:
                return []
            time.sleep(_POLL_SECONDS)


def _install(server: WorkerServer, packed: bytes) -> None:
    server.scratch["task"] = unpack(packed, torch.device("cpu"))


def _run(server: WorkerServer, packed: bytes) -> bytes:
    return pack(server.scratch["task"](server.device, *unpack(packed, torch.device("cpu"))))


@contextmanager
def pool(options: Placement, dashboard: bool = True, say: Say | None = None) -> Iterator[Pool]:
    """The workers of `options` for the length of the block. Leaving it ends their tasks."""
    work = Workload({"": Load((MemberCost(1.0, 0),), replicated=True)})
    with launch(options, work, dashboard=dashboard, say=say) as actors:
        from orchestrator.cluster.connect import connected

        plan = replace(actors.plan, members={})
        with connected(actors.workers, plan, options.timeout, torch.device("cpu")) as client:
            yield Pool(client)
