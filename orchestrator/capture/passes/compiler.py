"""`compile=True`: each segment of a recording becomes one node, which calls what Inductor has made of it.

A segment is compiled when it first runs, and is checked there against its own operators, on the step's real values.
If either fails, it goes on as those operators, and that is reported.

A trace knows a view by its strides. `as_strided` would make the compiler write the whole buffer to memory, so a view of
a buffer that the segment makes is spelt with `reshape`, `narrow`, `permute` and `expand` wherever it can be.
"""

import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from orchestrator import fallbacks
from orchestrator.base.randomness import RandomState
from orchestrator.capture import codegen
from orchestrator.capture.passes import segments
from orchestrator.capture.trace import NodeKind, Trace, TraceNode, View, extent, map_views, views_in
from orchestrator.compat.inductor import compile_graph
from orchestrator.watch.compare import nudge_, on_host, within_noise

_ATEN = torch.ops.aten


def graph_of(nodes: Sequence[TraceNode], inputs: Sequence[View], outputs: Sequence[View]) -> fx.GraphModule:
    graph = fx.Graph()
    given = {view: graph.placeholder(f"input{n}") for n, view in enumerate(inputs)}
    made: dict[int, tuple[View, fx.Node]] = {}  # by buffer

    def name(result: Any, value: fx.Node) -> None:
        if isinstance(result, View):
            made[result.buffer] = result, value
        for n, item in enumerate(result if isinstance(result, list) else ()):
            if any(views_in(item)):
                name(item, graph.call_function(getitem, (value, n)))

    for node in nodes:

        def spelt(view: View, edited: set[int] = node.writes) -> fx.Node:
            return given[view] if view in given else _view(*made[view.buffer], view, view.buffer in edited)

        name(
            node.result, graph.call_function(node.operator, map_views(spelt, node.args), map_views(spelt, node.kwargs))
        )
    graph.output(tuple(made[view.buffer][1] for view in outputs))
    return fx.GraphModule(torch.nn.Module(), graph)


def _axes_in_memory(view: View) -> list[int]:
    return sorted(range(len(view.size)), key=lambda axis: -view.stride[axis])


def _view(base: View, value: fx.Node, view: View, edited: bool) -> fx.Node:
    """`value` has the shape of `base`, which is dense. An edit must reach it, so there `reshape` may not copy."""
    if view == base:
        return value

    def apply(operator: Any, *args: Any) -> None:
        nonlocal value
        value = value.graph.call_function(operator, (value, *args))

    reshape = _ATEN.view.default if edited else _ATEN.reshape.default
    apply(_ATEN.permute.default, _axes_in_memory(base))
    axes = [axis for axis in _axes_in_memory(view) if view.size[axis] > 1 and view.stride[axis]]
    if (starts := _starts(view, axes, extent(base))) is None:
        apply(reshape, [-1])
        apply(_ATEN.as_strided.default, list(view.size), list(view.stride), view.offset)
        return value
    sizes = [view.size[axis] for axis in axes]
    if math.prod(sizes) != extent(base):
        apply(reshape, [-1])
        for n, axis in enumerate(axes):
            apply(_ATEN.narrow.default, -1, starts[n], sizes[n] * view.stride[axis])
            apply(reshape, [*sizes[: n + 1], view.stride[axis]])
        apply(_ATEN.narrow.default, -1, starts[-1], 1)
    order = [*axes, *(axis for axis in range(len(view.size)) if axis not in axes)]
    apply(reshape, [*sizes, *[1] * (len(order) - len(axes))])
    apply(_ATEN.permute.default, [order.index(axis) for axis in range(len(order))])
    apply(_ATEN.expand.default, list(view.size))
    return value


def _starts(view: View, axes: Sequence[int], length: int) -> list[int] | None:
    """Where to cut at each axis, and last of all the element. None if the axes do not lie one inside another."""
    starts, offset = [], view.offset
    for axis in axes:
        starts.append(min(offset, length - view.size[axis] * view.stride[axis]))
        offset, length = offset - starts[-1], view.stride[axis]
        if starts[-1] < 0 or offset >= length:
            return None
    return [*starts, offset]


COMPILED = "compiled code"  # a node's name
_MOST_SEGMENTS = 32  # that one function compiles, each in some seconds
_ALIGNMENT = 16  # bytes; code for a GPU counts on it where its example has it
_WORTH_ADVICE = 20  # operators that would be compiled
_log = logging.getLogger("orchestrator")

Compiled = Callable[..., Sequence[Tensor]]


class _Differs(Exception):
    pass


class _Key(NamedTuple):
    code: str
    tensors: Hashable
    threads: int


class Compiler:
    """One captured function's. Its recordings share whatever segments they have in common."""

    def __init__(self) -> None:
        self.fallback: str | None = None
        self._known: dict[_Key, Compiled | None] = {}
        self._said_idle = False

    def applied(self, trace: Trace, nodes: Sequence[TraceNode]) -> tuple[Trace, list[TraceNode]]:
        trace, found = replace(trace, buffers=list(trace.buffers)), list[TraceNode]()
        needed = trace.kept()
        try:
            for run, compiled in reversed(segments.runs(trace, nodes)):
                found[:0] = [_Segment(self, trace, run, needed).node] if compiled else run
                needed.update(*(node.reads for node in run))
        except Exception as error:
            self._fall_back(fallbacks.first_line(error))
            return trace, list(nodes)
        return trace, found

    def say_if_idle(self, nodes: Sequence[TraceNode]) -> None:
        if not (self._said_idle or self.fallback or any(node.name == COMPILED for node in nodes)):
            _log.warning("orc.capture: nothing in this step is worth compiling, so it is replayed as it is.")
            self._said_idle = True

    def compiled(self, key: _Key, make: Callable[[], Compiled]) -> Compiled | None:
        if key in self._known:
            return self._known[key]
        if len(self._known) >= _MOST_SEGMENTS:
            return self._fall_back(
                f"it has compiled {_MOST_SEGMENTS} pieces already; keep its shapes and numbers fixed"
            )
        _log.warning("orc.capture: compiling part %d of the step. The result is kept on disk.", len(self._known) + 1)
        began, state = time.perf_counter(), RandomState()
        try:
            self._known[key] = make()
            _log.warning("orc.capture: that took %.1f s.", time.perf_counter() - began)
        except Exception as error:
            self._known[key] = None
            self._fall_back(fallbacks.first_line(error))
        finally:
            state.restore()
        return self._known[key]

    def _fall_back(self, cause: str) -> Any:
        """Reported later: where warnings are errors, one here would end the step half way."""
        self.fallback = self.fallback or f"some of its operators are not compiled: {cause}"


def advise(trace: Trace, nodes: Sequence[TraceNode], seconds: float) -> None:
    """For a step that has been replayed for a long time without the compiler."""
    runs = segments.runs(replace(trace, buffers=list(trace.buffers)), nodes)
    if (count := sum(len(run.nodes) for run in runs if run.compiled)) >= _WORTH_ADVICE:
        _log.warning(
            "orc.capture: this step has run for %d minutes, and %d of its operators could be compiled. compile=True "
            "(train.compile=true for a job) takes under a minute for most steps, and may repay that.",
            seconds // 60,
            count,
        )


class _Segment:
    def __init__(self, compiler: Compiler, trace: Trace, nodes: Sequence[TraceNode], needed: set[int]) -> None:
        made = {view.buffer: view for node in nodes for view in node.made}
        used = [(view, node) for node in nodes for view in node.given if view.buffer not in made]
        inputs = list(dict.fromkeys(view for view, _ in used))
        edited = {view for view, node in used if view.buffer in node.writes}
        self._compiler, self._inputs, self._outputs = compiler, inputs, [made[n] for n in made if n in needed]
        self._edited = [n for n, view in enumerate(inputs) if view in edited]
        dtypes = {view.dtype for view in (*inputs, *made.values()) if view.dtype.is_floating_point}
        self._eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        self._graph = graph_of(nodes, inputs, self._outputs)
        self._operators = codegen.on_views(trace, nodes, inputs, self._outputs)
        self._threads, self._function = 0, self._operators
        reads, writes = {view.buffer for view in inputs}, {view.buffer for view in (*edited, *self._outputs)}
        self.node = TraceNode(
            NodeKind.KERNEL, COMPILED, self, tuple(inputs), {}, self._outputs, reads, writes, nodes[0].where
        )

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            tensors = tuple(
                (view[2:], tensor.data_ptr() % _ALIGNMENT * tensor.is_cuda)
                for view, tensor in zip(self._inputs, inputs)
            )
            key = _Key(self._graph.code, (tensors, tuple(view[1:] for view in self._outputs)), self._threads)
            self._function = self._compiler.compiled(key, lambda: self._checked(inputs)) or self._operators
        return self._function(*inputs)

    def _checked(self, inputs: Sequence[Tensor]) -> Compiled:
        """This runs on copies, so the step's own tensors stay as they are."""
        with torch.inference_mode(False), torch.no_grad():
            function = compile_graph(self._graph, list(map(_copy, self._inputs, inputs)))
            copies = list(map(_copy, self._inputs, inputs))
            outputs = function(*copies)
            memory = [tensor.untyped_storage().data_ptr() for tensor in (*copies, *outputs)]
            if len(set(memory)) < len(memory) or not all(map(_lies_as, outputs, self._outputs)):
                function = _with_recorded_layout(function, self._outputs)
            del copies, outputs
            found, expected = (self._outcome(one, inputs) for one in (function, self._operators))
            nudged = self._outcome(self._operators, inputs, torch.Generator().manual_seed(0))
        if not all(map(partial(within_noise, eps=self._eps, loose=True), found, expected, nudged)):
            raise _Differs("what Inductor made of them gave another result")
        return function

    def _outcome(
        self, function: Compiled, inputs: Sequence[Tensor], noise: torch.Generator | None = None
    ) -> list[Tensor]:
        copies = [_copy(view, tensor, noise, self._eps) for view, tensor in zip(self._inputs, inputs)]
        return [on_host(tensor) for tensor in (*function(*copies), *(copies[n] for n in self._edited))]


def _copy(view: View, tensor: Tensor, noise: torch.Generator | None = None, eps: float = 0.0) -> Tensor:
    """With the same strides and alignment, in memory of its own."""
    span = tensor.as_strided((extent(view),), (1,))
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize if tensor.is_cuda else 0
    copy = span.new_empty(offset + len(span))[offset:].copy_(span)
    return (copy if noise is None else nudge_(copy, noise, eps)).as_strided(view.size, view.stride).detach()


def _lies_as(tensor: Tensor, view: View) -> bool:
    strides = zip(view.size, view.stride, tensor.stride())
    return not tensor.storage_offset() and all(size == 1 or one == other for size, one, other in strides)


def _with_recorded_layout(function: Compiled, outputs: Sequence[View]) -> Compiled:
    def copying(*inputs: Tensor) -> list[Tensor]:
        return [t.new_empty_strided(view.size, view.stride).copy_(t) for t, view in zip(function(*inputs), outputs)]

    return copying
