"""A pack's training step, recorded where that pays."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.capture.function import capture
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.search.batches import TrialBatches
from orchestrator.jobs.search.optimizers import PackOptimizer
from orchestrator.optim.clip import clip_grad_norm_

_WORTH_RECORDING = 100  # steps; the first few recorded calls cost as much as that many replays save
# Before a replay every member is checked for changes, which takes as long as a small step. So several share one replay.
_AT_ONCE = 4
_SMALL = 1 << 26  # parameters times rows


def precision(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16")


class PackStep:
    """`steps` is how many there may be in all."""

    def __init__(
        self,
        config: Config,
        container: nn.Module,
        optimizer: PackOptimizer,
        batches: TrialBatches,
        objective: Objective,
        device: torch.device,
        steps: int,
    ) -> None:
        clip, optimizers, own_loss = config.train.clip, optimizer.optimizers, objective.own

        # A closure, because a recording watches all that its function names, and this names no more than it needs.
        def train(arguments: list[Any]) -> None:
            *inputs, target = batches.gather(*arguments)
            for one in optimizers:
                one.zero_grad()
            with precision(config, device):
                outputs = container(*inputs)
            _summed_loss(objective, own_loss is not None, outputs, target, batches.shared).backward()
            if clip is not None:
                clip_grad_norm_(container, clip, per_member=True)
            for one in optimizers:
                one.step()

        def train_on_each(run: list[list[Any]]) -> None:
            for arguments in run:
                train(arguments)

        mode = "false" if config.placement.name == "baseline" else config.train.capture
        self._batches, self._captured = batches, capture(train_on_each, require=mode == "true")
        self._call: Any = self._captured if mode == "true" or steps >= _WORTH_RECORDING else self._captured.eager
        if mode == "false":
            self._call = train_on_each
        small = sum(parameter.numel() for parameter in container.parameters()) * config.train.batch_size <= _SMALL
        quick = batches.resident and (small or device.type != "cpu")
        self._at_once = _AT_ONCE if quick and steps >= _WORTH_RECORDING * _AT_ONCE else 1
        self.recorded = False  # whether any call was a replay

    def epoch(self, epoch: int, stop: Callable[[], bool]) -> bool:
        """Train on every batch. False if `stop` gave true before the end."""
        batches = self._batches.of_epoch(epoch)
        while run := list(itertools.islice(batches, self._at_once)):
            self._call(run)
            self.recorded |= self._captured.recorded
            if stop():
                return False
        self._captured.flush()  # raises any error that a replay has put off
        return True


def _summed_loss(objective: Objective, own: bool, outputs: Tensor, target: Tensor, shared: bool) -> Tensor:
    """The sum of the members' losses, which gives each member the gradient of its own."""
    if own:
        targets = [target] * len(outputs) if shared else target
        return torch.stack([objective.losses(output, one) for output, one in zip(outputs, targets)]).sum()
    outputs = outputs.unsqueeze(-1) if outputs.dim() == 2 else outputs
    if shared:
        return objective.losses(outputs, target).sum()
    return objective.losses(outputs.flatten(0, 1), target.flatten(0, 1)) * len(outputs)
