"""Timing a training step of a model whose real loss and optimiser are not known."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from orchestrator import trees
from orchestrator.optim.optimizer import optimizer

_WARM_UP, _FEWEST, _MOST = 4, 3, 60  # steps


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
    times: list[float] = []
    while len(times) < _WARM_UP + _FEWEST or (len(times) < _MOST and sum(times[_WARM_UP:]) < budget):
        began = time.perf_counter()
        step(*example)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        times.append(time.perf_counter() - began)
    return statistics.median(times[_WARM_UP:])
