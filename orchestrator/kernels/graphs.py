"""CUDA graphs for a chain with fixed shapes: its forward and its backward each become one launch.

Only `cuda_recorder` touches CUDA. The bookkeeping around it takes any recorder, so the CPU tests run it too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Runs a function once and returns its result, with a callable that recomputes that result in place.
Recorder = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
_WARM_UP_RUNS = 3


def cuda_recorder(function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_RUNS):
            function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return result, graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return cuda_recorder if device.type == "cuda" else None


class Recorded:
    """A forward and a backward that read and write fixed addresses."""

    def __init__(
        self,
        recorder: Recorder,
        example: Tensor,
        weight_grad: Tensor,
        forward: Callable[[Tensor], tuple[Tensor, list[Tensor]]],
        backward: Callable[[Tensor, Sequence[Tensor]], Tensor | None],
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._input = example.clone(memory_format=torch.contiguous_format)
            (self._output, saved), self._forward = recorder(lambda: forward(self._input))
            self._output_grad = torch.zeros_like(self._output)
            self._input_grad, self._backward = recorder(lambda: backward(self._output_grad, saved))
        self._saved, self._weight_grad = saved, weight_grad
        self._ticket = 0

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        self._input.copy_(x)
        self._forward()
        self._ticket += 1
        return self._output.clone(), self._ticket

    def backward(self, ticket: int, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        if ticket != self._ticket:  # a later forward overwrote the activations
            self.forward(x)
        self._output_grad.copy_(grad)
        self._backward()
        return self._weight_grad.clone(), None if self._input_grad is None else self._input_grad.clone()
