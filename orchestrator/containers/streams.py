"""Running independent pieces of work on a CUDA stream each. On the CPU a stream is a stand-in that does nothing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from orchestrator import trees


class Streams:
    """The stream operations of one device."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device if device.type == "cuda" else None

    def current(self) -> Any:
        return torch.cuda.current_stream(self._cuda) if self._cuda else None

    def new(self) -> Any:
        return torch.cuda.Stream(self._cuda) if self._cuda else None

    def use(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream) if self._cuda else nullcontext()

    def wait(self, waiting: Any, ahead: Any) -> None:
        if self._cuda:
            waiting.wait_stream(ahead)

    def keep(self, tensor: Tensor, stream: Any) -> None:
        """Keep the allocator from reusing `tensor` while `stream` may still read it."""
        if tensor.is_cuda:
            tensor.record_stream(stream)


class StreamPool:
    """A stream per task, the same one at every call. Autograd runs each backward on its forward's stream."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._lanes: list[Any] = []

    def run(self, tasks: Sequence[Callable[[], Any]], inputs: Any) -> list[Any]:
        streams, main = self._streams, self._streams.current()
        self._lanes += [streams.new() for _ in range(len(tasks) - len(self._lanes))]
        results = []
        for task, lane in zip(tasks, self._lanes):
            streams.wait(lane, main)
            for tensor in trees.tensors(inputs):
                streams.keep(tensor, lane)
            with streams.use(lane):
                results.append(task())
        for result, lane in zip(results, self._lanes):
            streams.wait(main, lane)
            for tensor in trees.tensors(result):
                streams.keep(tensor, main)
        return results
