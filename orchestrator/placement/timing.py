"""Timing a training step of a model whose real loss and optimiser are not known."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from orchestrator.base import trees
from orchestrator.capture.function import capture
from orchestrator.optim.optimizer import optimizer

_WARM_UP, _FEWEST, _MOST = 4, 3, 60  # steps
_WARM_UP_RECORDED = 12  # the coordinator records first, and then its workers
_LONG_SECONDS = 0.5


def step_seconds(model: nn.Module, example: Sequence[Any], budget: float, recorded: bool = False) -> float:
    """The median time of a step with a stand-in loss and Adam, over about `budget` seconds. It trains `model`."""
    trainable = any(parameter.requires_grad for parameter in model.parameters())
    adam = optimizer(model, torch.optim.Adam, lr=1e-6) if trainable else None

    def step(*args: Any) -> None:
        if adam is not None:
            adam.zero_grad()
        outputs = [output for output in trees.tensors(model(*args)) if output.requires_grad]
        if outputs:
            torch.stack([output.square().mean() for output in outputs]).sum().backward()
        if adam is not None:
            adam.step()

    gpus = {tensor.device for tensor in trees.tensors(example) if tensor.is_cuda}
    run, warm_up = (capture(step), _WARM_UP_RECORDED) if recorded else (step, _WARM_UP)
    times: list[float] = []
    while len(times) < warm_up + _FEWEST or (len(times) < warm_up + _MOST and sum(times[warm_up:]) < budget):
        began = time.perf_counter()
        run(*example)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        times.append(time.perf_counter() - began)
        if len(times) == _WARM_UP and min(times) > _LONG_SECONDS:  # recording saves nothing of such a step
            run, warm_up = step, _WARM_UP
    return statistics.median(times[warm_up:])
