"""Choosing the nodes of a recording that Inductor gets, and gathering them into as few segments as their order allows.

What stays outside runs as in any replay: host calls, our own kernels, and each operator whose compiled form would not
behave as torch's does. Inductor draws other random numbers. It lets some negative indices wrap around, ends the process
at others, and drops some checks of values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from orchestrator.capture.passes.schedule import by_region, dependencies, regions
from orchestrator.capture.trace import (
    Buffer,
    NodeKind,
    Origin,
    Trace,
    TraceNode,
    View,
    allocation,
    dense_strides,
    extent,
    node_like,
)

_ATEN = torch.ops.aten
_FEWEST = 6  # operators that can fuse; with fewer, calling the compiled code costs what it saves
_FEWEST_ON_A_GPU = 2  # where a graph calls it for nothing, and each operator is a launch
_CHECK_VALUES = ("binary_cross_entropy", "linalg_", "_linalg_", "cholesky", "histc", "histogram")
# Compiled, 1 // 0.1 is 10, and the shrinks lose a NaN. The C++ wrapper can reach the last only through Python.
_LEFT_OUT = ("floor_divide", "softshrink", "hardshrink", "foreach_norm")
_NEVER_FUSE = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "empty", "empty_strided", "full")
_SAFE_ON_INTEGERS = "_to_copy add add_ clamp clone copy_ eq ge gt le lt mul ne sub sum where"
_EMPTY, _DRAWS = ("empty_like", "new_empty", "new_empty_strided"), ("rand_like", "randn_like")
_FILLED = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1}


class Run(NamedTuple):
    """Nodes that follow each other, all for the compiler or none."""

    nodes: list[TraceNode]
    compiled: bool


def runs(trace: Trace, nodes: Sequence[TraceNode]) -> list[Run]:
    """The nodes in an order that gives the same results. This may add buffers to `trace`."""
    nodes = list(without_shape_reads(trace.buffers, nodes))
    by_level = defaultdict[int, list[TraceNode]](list)
    for node, level in zip(nodes, _levels(trace.buffers, nodes)):
        by_level[level].append(node)
    found = []
    for level, run in sorted(by_level.items()):
        fusing = sum(node.name not in _NEVER_FUSE for node in run)
        on_gpu = any(view.device.type == "cuda" for node in run for view in node.made)
        found.append(Run(run, level % 2 == 1 and fusing >= (_FEWEST_ON_A_GPU if on_gpu else _FEWEST)))
    return found


def without_shape_reads(buffers: list[Buffer], nodes: Sequence[TraceNode]) -> Iterator[TraceNode]:
    """Dropout's draw needs only the shape of an activation. Given a stand-in, it can come before the whole forward."""
    for node in nodes:
        result = node.result
        if node.name == "native_dropout" and node.drew and node.args[1] < 1 and is_dense(node.args[0]):
            output, mask = result
            unused = _added(buffers, output)
            yield from _on_a_stand_in(
                buffers, replace(node, result=[unused, mask], writes={unused.buffer, mask.buffer})
            )
            scaled = node.args[0], mask, 1 / (1 - node.args[1])
            yield node_like(node, _ATEN.native_dropout_backward.default, scaled, {}, output)
        elif node.foreign or not isinstance(result, View):
            yield node
        elif node.name in _EMPTY:
            yield allocation(node, result)
        elif node.name in _FILLED and result.stride == dense_strides(result.size):
            options = {"dtype": result.dtype, "device": result.device}
            yield node_like(node, _ATEN.full.default, (list(result.size), _FILLED[node.name]), options, result)
        elif node.name in _DRAWS:
            yield from _on_a_stand_in(buffers, node)
        else:
            yield node


def _added(buffers: list[Buffer], like: View) -> View:
    buffers.append(Buffer(Origin.OPERATOR, like._replace(buffer=len(buffers), offset=0)))
    return buffers[-1].base


def _on_a_stand_in(buffers: list[Buffer], node: TraceNode) -> list[TraceNode]:
    stand_in = _added(buffers, node.args[0])
    return [allocation(node, stand_in), replace(node, args=(stand_in, *node.args[1:]), reads={stand_in.buffer})]


def _can_compile(node: TraceNode, buffers: Sequence[Buffer]) -> bool:
    if node.kind is not NodeKind.OPERATOR or node.foreign or node.waits or node.grad_mode is not None:
        return False
    if torch.Tag.nondeterministic_seeded in node.operator.tags or not node.writes or "out" in node.kwargs:
        return False
    if node.name.startswith(_CHECK_VALUES) and node.name not in (
        "linalg_vector_norm",
        "binary_cross_entropy_with_logits",
    ):
        return False
    if node.name.strip("_") in _LEFT_OUT or node.kwargs.get("rounding_mode"):
        return False
    given, made = node.given, node.made
    if len({view.device for view in (*given, *made)}) > 1 or any(view.offset or not is_dense(view) for view in made):
        return False
    for view in (*given, *made):
        if view.buffer < 0 or view.dtype.is_complex or view.conjugated or view.negated:
            return False
        if view.dtype != buffers[view.buffer].base.dtype:
            return False
    integers = any(not view.dtype.is_floating_point and view.dtype != torch.bool for view in given)
    return not integers or node.name in _SAFE_ON_INTEGERS.split()


def is_dense(view: View) -> bool:
    """Does it fill its memory once, in some order of its axes?"""
    expected = 1
    for stride, size in sorted((stride, size) for stride, size in zip(view.stride, view.size) if size > 1):
        if stride != expected:
            return False
        expected *= size
    return True


def _levels(buffers: Sequence[Buffer], nodes: Sequence[TraceNode]) -> list[int]:
    """For each node the earliest run that it can be in. Those with odd numbers are for the compiler."""
    region = regions(buffers)
    needs, levels = dependencies(by_region(nodes, region)), [0] * len(nodes)
    maker = {view.buffer: n for n, node in enumerate(nodes) for view in node.made}
    waiting: set[int] = set()  # zeros and the like, which go with their first user
    inputs = defaultdict[tuple[int, int], dict[View, bool]](dict)  # by level and region: whether each view is edited
    floor = uncompiled = highest = 0
    for n, node in enumerate(nodes):
        compiled = _can_compile(node, buffers)
        if compiled and not node.reads:
            waiting.add(n)
            continue
        level = max([floor, *(levels[earlier] for earlier in needs[n])])
        if node.kind is NodeKind.HOST:  # it may use anything
            level = highest
        elif not node.pure and (not compiled or not node.writes <= maker.keys()):
            level = max(level, uncompiled)  # draws keep their order, and nothing is edited ahead of a check
        level += level % 2 != compiled
        while compiled:
            own = [v for v in node.given if _is_input(v, level, maker, levels, waiting)]
            uses = [(view, view.buffer in node.writes, inputs[level, region[view.buffer]]) for view in own]
            if not any(_clashes(view, edited, others, buffers) for view, edited, others in uses):
                break
            level += 2
        for view, edited, others in uses if compiled else ():
            compiled &= not _clashes(view, edited, others, buffers)  # with another of the node's own
            others[view] = edited or others.get(view, False)
        level += level % 2 != compiled
        for earlier in (*(needs[n] & waiting), n):
            levels[earlier] = level
        waiting -= needs[n]
        highest, uncompiled = max(highest, level), uncompiled if compiled else max(uncompiled, level)
        floor = level if node.kind is NodeKind.HOST else floor
    return levels


def _is_input(view: View, level: int, maker: dict[int, int], levels: Sequence[int], waiting: set[int]) -> bool:
    made = maker.get(view.buffer)
    return made is None or (made not in waiting and levels[made] != level)


def _clashes(view: View, edited: bool, others: dict[View, bool], buffers: Sequence[Buffer]) -> bool:
    """The compiler is told that a segment's inputs share no memory. That must be true of those that are edited."""
    return any((edited or also) and other != view and _overlap(view, other, buffers) for other, also in others.items())


def _overlap(one: View, other: View, buffers: Sequence[Buffer]) -> bool:
    """False only if they are known not to: they lie apart, or are different columns of the same rows."""
    if one.dtype != other.dtype:
        return True
    first, second = (buffers[view.buffer].address // view.dtype.itemsize + view.offset for view in (one, other))
    if first + extent(one) <= second or second + extent(other) <= first:
        return False
    if not (one.size and other.size and one.stride[0] == other.stride[0] > 0):
        return True
    widths = [extent(view._replace(size=view.size[1:], stride=view.stride[1:])) for view in (one, other)]
    return not widths[0] <= (second - first) % one.stride[0] <= one.stride[0] - widths[1]
