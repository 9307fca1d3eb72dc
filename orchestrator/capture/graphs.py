"""The back end for a GPU: the recorded operators, on several streams, inside CUDA graphs.

What is captured is the replay of the operators, not the user's function. So autograd takes no part in a capture, and
one that fails has changed nothing: the same operators are then simply run. A node that needs the host runs between two
graphs. Most steps have none, and are one graph.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Function, Values, Writer
from orchestrator.capture.cuda import CudaDevice
from orchestrator.capture.replay import OperatorReplay, literals
from orchestrator.capture.schedule import schedule
from orchestrator.capture.trace import NodeKind, Origin, Trace, TraceNode, views_in
from orchestrator.compat.tensors import foreach_copy_

_MOST_GRAPHS = 32


def device_for(nodes: Sequence[TraceNode]) -> CudaDevice | None:
    """The GPU that most of the nodes run on."""
    devices = [
        view.device for node in nodes for view in views_in((node.args, node.result)) if view.device.type == "cuda"
    ]
    return CudaDevice(max(set(devices), key=devices.count)) if devices else None


@dataclass
class Part:
    """Nodes for one graph, or nodes to run between two."""

    in_graph: bool
    run: Function
    made: list[int]  # the buffers that it makes for later parts
    launch: Callable[[], None] | None = None


class GraphReplay:
    def __init__(self, trace: Trace, nodes: Sequence[TraceNode], device: CudaDevice) -> None:
        self._device, self._plain = device, OperatorReplay(trace, nodes)
        self._outputs = codegen.outputs(trace, lasting=True)
        runs = [(fits, list(run)) for fits, run in groupby(nodes, partial(_fits_a_graph, device.device))]
        self.failure = "the step needs the host too often" if len(runs) > 2 * _MOST_GRAPHS else None
        self._parts: list[Part] = []
        needed = {view.buffer for view in views_in((trace.results, trace.gradients))}
        for fits, run in reversed(runs if self.failure is None else []):
            made = [view.buffer for node in run for view in views_in(node.result) if view.buffer in needed]
            function = _on_streams(trace, run, made, device) if fits else codegen.in_order(trace, run, made)
            self._parts.insert(0, Part(fits, function, made))
            needed |= {buffer for node in run for buffer in node.reads}
        self._written = {buffer for node in nodes for buffer in node.writes}
        self._literals = literals(trace)
        self._reset = [n for n in self._literals if n in self._written and not trace.buffers[n].size]
        self._origins = [buffer.origin for buffer in trace.buffers]
        self._values: Values = {}  # what the graphs read and write, at fixed addresses
        self._warm = False

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        if self.failure is not None or not all(map(_is_dense, () if self._values else given.values())):
            return self._plain(given)
        values = self._values
        if not values:
            with torch.inference_mode(False):
                values |= {n: t.new_empty_strided(t.shape, t.stride()) for n, t in given.items()}
                values |= self._literals | {n: self._literals[n].clone() for n in self._reset}
        sources = given | {n: self._literals[n] for n in self._reset}
        with self._device.current():
            if sources:
                foreach_copy_([values[n] for n in sources], list(sources.values()))
            # The first run, outside any graph, lets cuBLAS and cuDNN set themselves up for this thread and its streams.
            values = values if self._warm else dict(values)
            for part in self._parts:
                self._run(part, values)
            self._warm = True
            for n in given.keys() & self._written:
                given[n].copy_(values[n])
            return self._outputs(values)

    def _run(self, part: Part, values: Values) -> None:
        if not part.in_graph:
            fixed = {n: values[n] for n in part.made if n in values}
            part.run(values)
            for n in part.made:  # later graphs read these at the address that they had the first time
                values[n] = fixed[n].copy_(values[n]) if n in fixed else _own_copy(values[n], self._origins[n])
            return
        if part.launch is None and self._warm and self.failure is None:
            try:
                part.launch = self._device.capture(partial(part.run, values))
            except Exception as error:
                self.failure = str(error).strip().partition("\n")[0][:200]
        if part.launch is None:
            self._device.run(partial(part.run, values))
        else:
            part.launch()


def _own_copy(tensor: Tensor, origin: Origin) -> Tensor:
    """A host call's result may be memory that its maker reuses."""
    if origin is not Origin.CALL:
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_dense(tensor: Tensor) -> bool:
    """An expanded tensor cannot be copied into a tensor with its strides."""
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride()))


def _fits_a_graph(device: torch.device, node: TraceNode) -> bool:
    views = list(views_in((node.args, node.kwargs, node.result)))
    own_generator = any(isinstance(value, torch.Generator) for value in (*node.args, *node.kwargs.values()))
    there = all(view.device == device for view in views)
    return there and not (node.kind is NodeKind.HOST or node.waits or own_generator)


def _on_streams(trace: Trace, nodes: Sequence[TraceNode], keep: Collection[int], device: CudaDevice) -> Function:
    writer, placed = Writer(trace.buffers, keep), schedule(nodes, trace.buffers)
    switch_to, mark, wait, record = map(writer.constant, (device.switch_to, device.mark, device.wait, device.keep))
    branches = sorted({stream for stream, _ in placed} - {0})
    awaited = {earlier for _, waits in placed for earlier in waits}
    writer.lines += [f"start = {mark}(0)", *(f"{wait}({stream}, start)" for stream in branches)]
    used_on: dict[int, set[int]] = {}  # by buffer that is made here: the streams that the allocator knows to use it
    current = 0
    for n, (node, (stream, waits), finished) in enumerate(zip(nodes, placed, codegen.last_uses(nodes))):
        if stream != current:
            writer.lines.append(f"{switch_to}({stream})")
            current = stream
        writer.lines += [f"{wait}({stream}, mark{earlier})" for earlier in waits]
        for buffer in node.reads:
            if stream not in used_on.get(buffer, {stream}):
                used_on[buffer].add(stream)
                writer.lines.append(f"{record}({writer.held(buffer)}, {stream})")
        writer.call(node)
        used_on |= {view.buffer: {stream} for view in views_in(node.result)}
        if n in awaited:
            writer.lines.append(f"mark{n} = {mark}({stream})")
        for buffer in finished:
            writer.release(buffer)
    body = writer.function()

    def run(values: Values) -> None:
        try:
            body(values)
        finally:  # also after a failure, or the capture could not be ended
            device.switch_to(0)
            for stream in branches:
                device.wait(0, device.mark(stream))

    return run
