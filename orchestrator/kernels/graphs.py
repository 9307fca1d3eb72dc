"""The kernel behind `cuda_graphs=True`: a chain's forward and its backward each become one launch.

`orc.capture` records the whole step, and takes its place. Only `cuda_recorder` touches CUDA; the bookkeeping around it
takes any recorder, so the CPU tests run it too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator import recording
from orchestrator.analysis.chain import Chain, Dropout
from orchestrator.call import Call
from orchestrator.kernels.bmm import BmmKernel
from orchestrator.kernels.interface import GroupContext, Layout

# Runs a function once and returns its result, with a callable that recomputes that result in place.
GraphMaker = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
_WARM_UP_RUNS = 3
_MOST_SHAPES = 2


def cuda_recorder(device: torch.device, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                function()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            result = function()
    return result, graph.replay


def recorder_for(device: torch.device) -> GraphMaker | None:
    return partial(cuda_recorder, device) if device.type == "cuda" else None


class GraphPair:
    """A forward and a backward that read and write fixed addresses."""

    def __init__(self, kernel: BmmKernel, record: GraphMaker, example: Tensor, layout: Layout, for_input: bool) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._input = example.clone(memory_format=torch.contiguous_format)
            self.weight_grad = torch.zeros_like(kernel.weights.flat)
            columns = kernel.weights.split(self.weight_grad)
            (self._output, self._saved, _), self._forward = record(
                lambda: BmmKernel.forward(kernel, self._input, layout, for_input)
            )
            self._output_grad = torch.zeros_like(self._output)
            self._input_grad, self._backward = record(
                lambda: kernel.propagate(self._output_grad, self._saved, kernel.operands, columns, for_input)
            )
        self.forwards = 0

    def forward(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        self._forward()
        self.forwards += 1
        return self._output.clone()

    def backward(self, grad: Tensor) -> Tensor | None:
        self._output_grad.copy_(grad)
        self._backward()
        return None if self._input_grad is None else self._input_grad.clone()


class GraphKernel(BmmKernel):
    def __init__(self, members: GroupContext, chain: Chain, record: GraphMaker) -> None:
        super().__init__(members, chain)
        self._record = record
        self._pairs: dict[tuple[torch.Size, bool], GraphPair] = {}

    @classmethod
    def build(cls, members: GroupContext, chain: Chain | None) -> Self | None:
        weights = members.stack.weights
        if not members.cuda_graphs or chain is None or weights.ragged:
            return None
        record = recorder_for(weights.flat.device)
        random = any(isinstance(step, Dropout) for step in chain.steps)
        return None if record is None or random else cls(members, chain, record)

    def suits(self, call: Call, layout: Layout) -> bool:
        x = call.args[0]
        known = (x.shape, x.requires_grad) in self._pairs or len(self._pairs) < _MOST_SHAPES
        return known and layout.index is None and not recording.capturing() and super().suits(call, layout)

    def forward(self, x: Tensor, layout: Layout, for_input: bool) -> tuple[Tensor, list[Tensor], Any]:
        key = x.shape, x.requires_grad
        if key not in self._pairs:
            self._pairs[key] = GraphPair(self, self._record, x, layout, x.requires_grad)
        pair = self._pairs[key]
        return pair.forward(x), [x], (pair, pair.forwards)

    def backward(
        self, grad: Tensor, saved: list[Tensor], extra: Any, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        pair, forwards = extra
        if forwards != pair.forwards:  # a later forward overwrote the activations
            pair.forward(saved[0])
        x_grad = pair.backward(grad)
        if into is not None:
            into.copy_(pair.weight_grad)
        return x_grad
