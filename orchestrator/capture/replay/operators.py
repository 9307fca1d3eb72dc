"""The back end for any device: call the recorded operators again, one after another.

Calling an operator through its Python binding, such as `torch.mm`, costs half of what `torch.ops` does.
A binding chooses among overloads by its own rules. So it is tried on stand-ins, and is used only if it reaches the same
operator with the same arguments.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from orchestrator.capture import codegen
from orchestrator.capture.codegen import Values
from orchestrator.capture.passes.schedule import peak_bytes
from orchestrator.capture.trace import NodeKind, Trace, TraceNode, View, extent, map_views
from orchestrator.compat.allocator import keep_free_memory
from orchestrator.compat.dispatch import DispatchMode, bindings_named


class _Reached(Exception):
    pass


class _Trial(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(func, args, kwargs or {})


def quickest(node: TraceNode) -> Callable[..., Any]:
    """The function to replay the node with."""
    if node.operator is None or node.foreign:
        return node.function
    args, kwargs = map_views(_stand_in, (node.args, node.kwargs))
    for binding in bindings_named(node.name):
        try:
            with _Trial():
                binding(*args, **kwargs)
        except _Reached as reached:
            func, own_args, own_kwargs = reached.args
            if func is node.operator and _same((args, list(kwargs.items())), (own_args, list(own_kwargs.items()))):
                return binding
        except (TypeError, RuntimeError):  # it has another signature
            continue
    return node.function


def _stand_in(view: View) -> Tensor:
    """With one element, as nothing is computed."""
    return torch.empty_strided(view.size, [0] * len(view.size), dtype=view.dtype, device=view.device)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return isinstance(other, list | tuple) and len(one) == len(other) and all(map(_same, one, other))
    return one is other or (not isinstance(one, torch.Tensor) and type(one) is type(other) and one == other)


_HEAP_OVER_PEAK = 2  # for the gaps between tensors, and what operators take for themselves


class ReplayBackend(Protocol):
    fallback: str | None  # why it is slower than it should be here, if it is

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        """From the arguments and the gradients that it reads, the results' leaves and the new gradients."""


def literals(trace: Trace) -> Values:
    return {buffer.base.buffer: buffer.value for buffer in trace.buffers if buffer.value is not None}


def fresh_literals(trace: Trace, edited: Collection[int]) -> Values:
    """A literal that the step edits starts afresh each time, unless it is a NumPy array's memory."""
    return {n: literal for n, literal in literals(trace).items() if n in edited and not trace.buffers[n].size}


def live_nodes(trace: Trace, before_host: Callable[[], None] | None, checks: int = 0) -> list[TraceNode]:
    """`before_host` raises what the step's deferred `checks` have found, and so waits for the device.

    It is called ahead of each host call, which might change weights, unless that says that it obeys them all itself.
    """
    nodes = []
    for node in codegen.live_nodes(trace):
        if node.kind is NodeKind.HOST and before_host is not None and getattr(node.function, "obeys", 0) != checks:
            nodes.append(TraceNode(NodeKind.HOST, "a check", before_host, (), {}, None, set(), set(), ""))
        nodes.append(node)
    return nodes


def reserve_memory(nodes: Sequence[TraceNode]) -> None:
    if peak := peak_bytes(nodes, "cpu"):
        keep_free_memory(_HEAP_OVER_PEAK * peak)


def edited_spans(nodes: Sequence[TraceNode]) -> list[View]:
    """For each buffer that was there before the nodes and that they edit, one flat view of all that they touch."""
    made = {view.buffer for node in nodes for view in node.made}
    spans: dict[tuple[int, torch.dtype], View] = {}
    for node in nodes:
        for view in node.given:
            if view.buffer in node.writes and view.buffer not in made:
                start, end = view.offset, view.offset + extent(view)
                if known := spans.get((view.buffer, view.dtype)):
                    start, end = min(start, known.offset), max(end, known.offset + known.size[0])
                spans[view.buffer, view.dtype] = View(view.buffer, start, (end - start,), (1,), view.dtype, view.device)
    return list(spans.values())


class OperatorReplay:
    fallback: str | None = None

    def __init__(self, trace: Trace, nodes: Sequence[TraceNode]) -> None:
        nodes = [replace(node, function=quickest(node)) for node in nodes]
        self._run, self._outputs = codegen.in_order(trace, nodes, trace.kept()), codegen.outputs(trace, lasting=False)
        self._literals = literals(trace)
        self._edited = fresh_literals(trace, trace.written())

    def __call__(self, given: Values) -> tuple[list[Any], list[Tensor]]:
        if self._literals:
            given = given | self._literals | {n: self._literals[n].clone() for n in self._edited}
        self._run(given)
        return self._outputs(given)
