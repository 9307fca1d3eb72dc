"""Copies of a frozen model on workers, for `orc.predict`."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from orchestrator.base import trees
from orchestrator.cluster.client import Ticket, WorkerClient
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.shares import Shares
from orchestrator.placement.backends import Backend, synchronise
from orchestrator.placement.launch import launch
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Load, MemberCost, Workload
from orchestrator.transport.packing import unpack

Arguments = tuple[Any, ...]
Answer = tuple[Any, str]  # an output, and the backend that made it


class Replicas:
    def __init__(self, client: WorkerClient) -> None:
        self._client = client

    def __len__(self) -> int:
        return len(self._client)

    def load(self, packed_model: bytes, backend: str, batches: int | None) -> None:
        """`batches` is how many each replica will get, if that is known."""
        self._client.ask_all(request(_load, packed_model, backend, batches), setup=True)

    def whole(self, stream: Iterator[Arguments]) -> Iterator[Answer]:
        """Whole batches, one at a time on each replica."""
        client = self._client
        waiting: deque[Ticket[Answer]] = deque()
        for worker, args in zip(itertools.cycle(range(len(client))), stream):
            ready = [client.finish(waiting.popleft())] if len(waiting) == len(client) else []
            waiting.append(client.begin(worker, step_request(_infer, args, False)))
            yield from ready
        while waiting:
            yield client.finish(waiting.popleft())

    def cut(self, stream: Iterator[Arguments]) -> Iterator[Answer]:
        """Each batch over all replicas, for when there are too few batches to keep them all busy."""
        client = self._client
        shares = Shares({worker: slot.speed for worker, slot in enumerate(client.plan.workers)})
        for args in stream:
            sizes = shares.divide(len(args[0]))
            pieces = zip(*(x.split(list(sizes.values())) for x in args))
            answers = client.ask({worker: step_request(_infer, piece, True) for worker, piece in zip(sizes, pieces)})
            shares.measured({worker: (client.spent[worker], client.round_trip[worker]) for worker in sizes})
            outputs, names = zip(*answers.values())
            yield trees.combine(torch.cat, outputs), names[0]


def _load(server: WorkerServer, packed: bytes, backend: str, batches: int | None) -> None:
    model = unpack(packed, server.device).to(server.device).eval()
    server.scratch["backend"] = Backend(model, backend, batches)


def _infer(server: WorkerServer, args: Arguments, timed: bool) -> Answer:
    backend = server.scratch["backend"]
    output = backend(*args)
    if timed:
        synchronise()
    return output, backend.name


@contextmanager
def replicas(options: Placement, size: int, device: torch.device) -> Iterator[Replicas]:
    """Workers with room for a model of `size` bytes, whose outputs arrive on `device`."""
    with launch(options, Workload({"": Load((MemberCost(1.0, size),), replicated=True)})) as actors:
        from orchestrator.cluster.connect import connected

        with connected(actors.workers, actors.plan, options.timeout, device) as client:
            yield Replicas(client)
