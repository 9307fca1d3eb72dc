"""Capturing some of a recording's nodes as one CUDA graph, on one stream or several.

A graph owns every address in it but those of tensors from outside, which the guards check before each launch. All
that it allocates, cuBLAS's workspaces included, lies in a pool that no other recording shares.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import collector
from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values, Writer
from orchestrator.capture.passes.schedule import STREAMS, Assignment
from orchestrator.capture.trace import Trace, TraceNode, generators_of
from orchestrator.compat.cuda import abandon_pool, clear_cublas_workspaces


class Streams:
    """Stream 0 is the one that is captured. The others branch off it and join it again."""

    def __init__(self, device: torch.device) -> None:
        self._streams = [torch.cuda.Stream(device) for _ in range(STREAMS)]

    def __getitem__(self, stream: int) -> torch.cuda.Stream:
        return self._streams[stream]

    def switch_to(self, stream: int) -> None:
        torch.cuda.set_stream(self[stream])

    def mark(self, stream: int) -> Any:
        return self[stream].record_event()

    def wait(self, stream: int, mark: Any) -> None:
        self[stream].wait_event(mark)

    def keep(self, tensor: Tensor, stream: int) -> None:
        """Keep the allocator from reusing the tensor's memory while another stream may still be at it."""
        if tensor.is_cuda:
            tensor.record_stream(self[stream])


_streams_of = cache(Streams)


class GraphMaker:
    """Makes the graphs of one recording. They share a pool, so they must be launched in the order of their making."""

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self._trace, self._device, self._streams = trace, device, _streams_of(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(
        self, nodes: Sequence[TraceNode], placed: Sequence[Assignment], keep: Collection[int], values: Values
    ) -> Callable[[], None]:
        """What launches the nodes. Nothing is computed until then, but `values` gets the buffers in `keep` now."""
        body, graph = self._write(nodes, placed, keep), torch.cuda.CUDAGraph()
        for generator in generators_of(nodes):
            graph.register_generator_state(generator)
        branches = sorted({assignment.stream for assignment in placed} - {0})
        try:
            self._capture(graph, self._pool, branches, lambda: body(values))
        except Exception:
            # A failed capture leaves the random generator in capture mode, which only a whole capture ends.
            with suppress(Exception):
                self._capture(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), [], lambda: None)
            raise
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, pool: Any, branches: list[int], body: Callable[[], Any]) -> None:
        streams = self._streams
        torch.cuda.synchronize(self._device)
        clear_cublas_workspaces()
        torch.cuda.empty_cache()  # the graph cannot use what the eager steps have cached, and would need it again
        # The collector is paused because a finaliser might wait for the device.
        with torch.cuda.stream(streams[0]), collector.paused(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            # In the default mode, a data loader's thread that pins memory would end the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                start = streams.mark(0)
                for stream in branches:
                    streams.wait(stream, start)
                body()
                for stream in branches:
                    streams.wait(0, streams.mark(stream))
            finally:
                streams.switch_to(0)
                clear_cublas_workspaces()
                self._end_capture(graph, pool)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except Exception:
            abandon_pool(self._device, pool)
            raise

    def _write(
        self, nodes: Sequence[TraceNode], placed: Sequence[Assignment], keep: Collection[int]
    ) -> codegen.Function:
        writer, streams = Writer(self._trace.buffers, keep), self._streams
        switch_to, mark, wait, record = map(
            writer.constant, (streams.switch_to, streams.mark, streams.wait, streams.keep)
        )
        awaited = {earlier for _, waits in placed for earlier in waits}
        used_on: dict[int, set[int]] = {}  # by buffer that is made here: the streams that the allocator knows to use it
        current = 0
        for n, (node, (stream, waits), finished) in enumerate(zip(nodes, placed, codegen.last_uses(nodes))):
            if stream != current:
                writer.lines.append(f"{switch_to}({stream})")
                current = stream
            writer.lines += [f"{wait}({stream}, mark{earlier})" for earlier in waits]
            for buffer in node.reads & used_on.keys():
                if stream not in used_on[buffer]:
                    used_on[buffer].add(stream)
                    writer.lines.append(f"{record}({writer.held(buffer)}, {stream})")
            writer.call(node)
            used_on |= {view.buffer: {stream} for view in node.made}
            if n in awaited:
                writer.lines.append(f"mark{n} = {mark}({stream})")
            for buffer in finished:
                writer.release(buffer)
        return writer.function()
