"""Every CUDA call that a recording makes. The CPU tests put a stand-in for this class under graphs.py."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator import collector
from orchestrator.capture.schedule import STREAMS


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """The same ones for all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


class CudaDevice:
    """Stream 0 is the one that is captured. The others branch off it and join it again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._streams = device, _streams(device)
        self._pool = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def switch_to(self, stream: int) -> None:
        torch.cuda.set_stream(self._streams[stream])

    def mark(self, stream: int) -> Any:
        return self._streams[stream].record_event()

    def wait(self, stream: int, mark: Any) -> None:
        self._streams[stream].wait_event(mark)

    def keep(self, tensor: Tensor, stream: int) -> None:
        """Keep the allocator from reusing the tensor's memory while another stream may still be at it."""
        tensor.record_stream(self._streams[stream])

    def run(self, function: Callable[[], None]) -> None:
        """On the streams, in order with the caller's own."""
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.stream(self._streams[0]):
                function()
        finally:
            torch.cuda.synchronize(self.device)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """What launches the function's kernels. Nothing is computed until that is called."""
        graph = torch.cuda.CUDAGraph()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                self._capture(graph, self._pool, function)
        except Exception:
            # A failed capture leaves the random generator in capture mode, which only a whole capture ends.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._capture(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), lambda: None)
            raise
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, pool: Any, function: Callable[[], None]) -> None:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._streams[0]), collector.paused():  # a finaliser might wait for the device
            # In the default mode, a data loader's thread that pins memory would end the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                self.switch_to(0)
                graph.capture_end()
