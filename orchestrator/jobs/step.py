"""Training an Ensemble's members on their workers, with no exchange in a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from orchestrator.cluster.host import Host
from orchestrator.cluster.site import WorkerSite
from orchestrator.containers.ensemble import Ensemble
from orchestrator.jobs.training.batches import Batch
from orchestrator.jobs.training.step import Step, StepRunner
from orchestrator.optim.stepper import options_of
from orchestrator.transport.frames import pack


class Independent:
    """An Ensemble's workers, each with the data and its own members' losses: one exchange for many steps."""

    recorded = False
    reason: str | None = None

    def __init__(self, site: WorkerSite, step: Step) -> None:
        self._site, self._hosts = site, site.placed[""].hosts
        own = {
            w: replace(step, draws=None if step.draws is None else step.draws[:, list(held)])
            for w, held in self._hosts.items()
        }
        site.links.ask({worker: ("run", (_install, pack(one))) for worker, one in own.items()}, setup=True)

    def __call__(self, optimizer: Any, batches: Sequence[Batch]) -> Tensor:
        """Steps x M losses."""
        optimizer.zero_grad()  # puts its state on the workers
        self._site.before_computing("")
        options = [options_of(group) for group in optimizer.param_groups]
        plain = [(indices.numpy(), seed) for indices, seed in batches]
        answers = self._site.links.ask(dict.fromkeys(self._hosts, ("run", (_steps, optimizer.key, options, plain))))
        optimizer._opt_called = True  # else a scheduler warns that it was stepped first
        order = torch.tensor([i for held in self._hosts.values() for i in held]).argsort()
        return torch.cat(list(answers.values()), 1)[:, order]


def _install(host: Host, packed: bytes) -> None:
    host.scratch["step"] = cloudpickle.loads(packed)


def _steps(host: Host, key: int, options: list[dict], batches: Sequence[tuple[Any, int]]) -> Tensor:
    model, optimizer = Ensemble(host.shares[""].members), host.optimizers[key]
    model.remote = host.shares[""].engine
    for group, new in zip(optimizer.param_groups, options):
        group.update(new)
    runner = StepRunner(host.scratch["step"], model, optimizer, host.device)
    return torch.stack([runner((torch.from_numpy(rows), seed)) for rows, seed in batches])
