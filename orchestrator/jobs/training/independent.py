"""Training an Ensemble's members on their workers, with no exchange in a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.torch_placement import mark_stepped
from orchestrator.jobs.training.batches import Batch
from orchestrator.jobs.training.step import Step, StepRunner
from orchestrator.transport.packing import pack, unpack


class Independent:
    """An Ensemble's workers, each with the data and its own members' losses: one exchange for many steps."""

    recorded = False  # did every worker replay most of its latest steps?
    reason: str | None = None  # if not, why

    def __init__(self, remote: RemoteMembers, step: Step) -> None:
        self._remote, self._hosts = remote, remote.placed[""].hosts
        self._order = torch.tensor([i for held in self._hosts.values() for i in held]).argsort()
        requests = {}
        for worker, held in self._hosts.items():
            own = replace(step, draws=None if step.draws is None else step.draws[:, list(held)])
            requests[worker] = request(_install, pack(own))
        remote.client.ask(requests, setup=True)

    def __call__(self, optimizer: Any, batches: Sequence[Batch]) -> Tensor:
        """Steps x M losses, on the CPU."""
        self._remote.before_computing("")
        optimizer.zero_grad()  # puts its state on the workers
        self._remote.send_options(optimizer.key)
        plain = [(indices.numpy(), seed) for indices, seed in batches]
        answers = self._remote.client.ask(dict.fromkeys(self._hosts, request(_steps, optimizer.key, plain)))
        mark_stepped(optimizer)
        losses, recorded, reasons = zip(*answers.values())
        self.recorded, self.reason = all(recorded), next(filter(None, reasons), None)
        return torch.cat(losses, 1)[:, self._order]


def _install(server: WorkerServer, packed: bytes) -> None:
    server.scratch["step"] = unpack(packed, torch.device("cpu"))


def _steps(server: WorkerServer, key: int, batches: list[tuple[np.ndarray, int]]) -> tuple[Tensor, bool, str | None]:
    model, optimizer = server.hosted[""], server.optimizers[key]
    if server.scratch.get("runner for") != (model, optimizer):  # either is replaced when the coordinator sends it again
        server.scratch["runner for"] = model, optimizer
        server.scratch["runner"] = StepRunner(server.scratch["step"], model, optimizer, server.device)
    runner = server.scratch["runner"]
    losses, reasons = [], []
    for rows, seed in batches:
        losses.append(runner((torch.from_numpy(rows), seed)))
        reasons += [] if runner.recorded else [runner.reason]
    # The last of these steps is often an epoch's short batch, which says little about the others.
    mostly = 2 * len(reasons) <= len(batches)
    return torch.stack(losses), mostly, None if mostly else reasons[-1]
