"""The back end for any device: call the recorded operators again, one after another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from orchestrator.capture import bindings, codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.trace import NodeKind, Origin, Trace, TraceNode, views_in

# glibc trims its heap when this much is free, at the latest, and maps a larger tensor by itself.
_TRIMMED_BYTES, _HEAP_BYTES = 64 << 20, range(1 << 20, 32 << 20)


class ReplayBackend(Protocol):
    fallback: str | None  # why it is slower than it should be here, if it is

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        """From the arguments and the gradients that it reads, the results' leaves and the new gradients."""


def literals(trace: Trace) -> Values:
    return {buffer.base.buffer: buffer.value for buffer in trace.buffers if buffer.value is not None}


def live_nodes(trace: Trace, before_host: Callable[[], None] | None) -> list[TraceNode]:
    """`before_host` is called ahead of each host call, which might change weights."""
    nodes = []
    for node in codegen.live_nodes(trace):
        if node.kind is NodeKind.HOST and before_host is not None:
            nodes.append(TraceNode(NodeKind.HOST, "a check", before_host, (), {}, None, set(), set(), ""))
        nodes.append(node)
    return nodes


def _topmost(trace: Trace, nodes: Sequence[TraceNode]) -> set[int]:
    """The last large CPU buffer made before memory peaks, if the step takes much.

    It is held until the next replay has ended. Otherwise malloc finds the top of its heap free after each step, returns
    it to the system, and the next step pays for a page fault on every page.
    """
    live: dict[int, int] = {}
    total, peak, latest, found = 0, _TRIMMED_BYTES, set[int](), set[int]()
    for node, finished in zip(nodes, codegen.last_uses(nodes)):
        for view in (view for view in views_in(node.result) if view.device.type == "cpu"):
            live[view.buffer] = math.prod(view.size) * view.dtype.itemsize
            total += live[view.buffer]
            latest = {view.buffer} if live[view.buffer] in _HEAP_BYTES else latest
        if total > peak:
            peak, found = total, latest
        total -= sum(live.pop(buffer, 0) for buffer in finished)
    return found


class OperatorReplay:
    fallback: str | None = None

    def __init__(self, trace: Trace, nodes: Sequence[TraceNode]) -> None:
        keep = {view.buffer for view in views_in((trace.results, trace.gradients))}
        self._topmost, self._held = _topmost(trace, nodes), list[Tensor]()
        nodes = [replace(node, function=bindings.quickest(node)) for node in nodes]
        self._run, self._outputs = (
            codegen.in_order(trace, nodes, keep | self._topmost),
            codegen.outputs(trace, lasting=False),
        )
        self._literals = literals(trace)
        written = {buffer for node in nodes for buffer in node.writes}
        # A literal that the step edits starts afresh each time, unless it is a NumPy array's memory.
        self._edited = [n for n in written if trace.buffers[n].origin is Origin.LITERAL and not trace.buffers[n].size]

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        if self._literals:
            given = given | self._literals | {n: self._literals[n].clone() for n in self._edited}
        self._run(given)
        if self._topmost:
            self._held = [given[buffer] for buffer in self._topmost]
        return self._outputs(given)
