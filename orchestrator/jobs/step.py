"""One training step, the same in the coordinator and, for independent members, on a worker."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn, optim

from orchestrator import trees
from orchestrator.cluster.host import Host
from orchestrator.cluster.site import WorkerSite
from orchestrator.containers.ensemble import Ensemble
from orchestrator.data.rows import Rows
from orchestrator.jobs.objective import Objective
from orchestrator.optim.clip import clip_grad_norm_
from orchestrator.optim.stepper import options_of
from orchestrator.transport.frames import pack

Batch = tuple[Tensor, int]  # row numbers, and a seed for the data set's own randomness


@dataclass(frozen=True)
class Step:
    rows: Rows
    objective: Objective
    draws: Tensor | None  # N x M: how often each member's bootstrap sample has each row
    clip: float | None
    separate: bool  # do the members share nothing?
    bf16: bool

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16) if self.bf16 else nullcontext()

    def __call__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        batch: Batch,
        device: torch.device,
        mark: Callable[[], Any] = lambda: None,
    ) -> Tensor:
        """The loss, or each member's. `mark` is called at the end of each phase."""
        *inputs, target = on(device, self.rows.take(*batch))
        weights = None if self.draws is None else self.draws[batch[0]].t().to(device)
        mark()
        optimizer.zero_grad()
        with self.precision(device):
            output = model(*inputs)
        losses = self.objective.losses(output, target, weights)
        mark()
        if losses.requires_grad:  # not if every member that was called has stopped
            (losses.sum() if losses.dim() else losses).backward()
        mark()
        if self.clip is not None:
            clip_grad_norm_(model, self.clip, per_member=self.separate)
        optimizer.step()
        mark()
        return losses.detach()


def on(device: torch.device, batch: list[Any]) -> list[Any]:
    return (
        batch if device.type == "cpu" else trees.map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
    )


class Independent:
    """An Ensemble's workers, each with the data and its own members' losses: one exchange for many steps."""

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
    return torch.stack(
        [host.scratch["step"](model, optimizer, (torch.from_numpy(rows), seed), host.device) for rows, seed in batches]
    )
