"""A segment's nodes as an FX graph.

A trace knows a view by its strides. `as_strided` would make the compiler write the whole buffer to memory, so a view of
a buffer that the segment makes is spelt with `reshape`, `narrow`, `permute` and `expand` wherever it can be.
"""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from orchestrator.capture.trace import TraceNode, View, extent, map_views, views_in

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
