"""Fewer operators for the same result, where a step's Python has taken a stack apart member by member.

Two habits do that: joining the outputs of a fused loop again, and an average by hand over all the parameters. Both
leave one operator for each of many tensors that lie evenly spaced in one buffer, where one operator on a view will do.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import torch

from orchestrator.capture.passes.schedule import regions
from orchestrator.capture.trace import (
    Buffer,
    Origin,
    Trace,
    TraceNode,
    View,
    allocation,
    dense_strides,
    map_views,
    node_like,
    views_in,
)

_ATEN = torch.ops.aten
_FEWEST = 4  # tensors that are worth merging
_ARITHMETIC = frozenset(name + end for name in ("add", "sub", "mul", "div", "lerp", "copy") for end in ("", "_"))
_MOST_INTERLEAVED = 64  # parameters of one size in a member


def merged(trace: Trace) -> Trace:
    """The recording's own trace stays as it is, to be compared with later calls."""
    trace = replace(trace, buffers=list(trace.buffers))
    trace.nodes = list(_with_merged_joins(trace))
    trace.nodes = list(_with_merged_arithmetic(trace))
    return trace


def _is_dense(view: View) -> bool:
    strides = zip(view.size, view.stride, dense_strides(view.size))
    return view.buffer >= 0 and not (view.conjugated or view.negated) and all(n == 1 or a == b for n, a, b in strides)


def _spacing(places: Sequence[int]) -> int | None:
    steps = {b - a for a, b in pairwise(places)}
    return steps.pop() if len(steps) == 1 and min(steps) > 0 else None


def _with_merged_joins(trace: Trace) -> Iterator[TraceNode]:
    """A `cat` or `stack` of evenly spaced views, or of their copies, becomes one copy."""
    sources: dict[int, View] = {}  # by buffer: what it is a copy of, while neither has been edited
    copies = defaultdict[int, list[int]](list)
    for node in trace.nodes:
        yield from _as_one_copy(node, sources) or [node]
        for buffer in node.writes:
            for stale in (buffer, *copies.pop(buffer, ())):
                sources.pop(stale, None)
        if node.operator is _ATEN.clone.default and node.result is not None:
            source = node.args[0]
            if trace.buffers[source.buffer].origin is Origin.OPERATOR and _is_dense(source) and _is_dense(node.result):
                sources[node.result.buffer] = source
                copies[source.buffer].append(node.result.buffer)


def _as_one_copy(node: TraceNode, sources: dict[int, View]) -> list[TraceNode] | None:
    if node.operator not in (_ATEN.cat.default, _ATEN.stack.default) or node.result is None:
        return None
    parts, joined = list(node.args[0]), node.result
    for n, part in enumerate(parts):
        if (source := sources.get(part.buffer)) is not None and part.dtype == source.dtype:
            parts[n] = part._replace(buffer=source.buffer, offset=source.offset + part.offset)
    first, spacing = parts[0], _spacing([part.offset for part in parts])
    alike = all(part._replace(offset=first.offset) == first for part in parts) and first.dtype == joined.dtype
    if len(parts) < _FEWEST or spacing is None or not alike or joined.offset:
        return None
    axis = (node.args[1] if len(node.args) > 1 else 0) % len(joined.size)
    if node.operator is _ATEN.stack.default:
        step, strides = joined.stride[axis], joined.stride[:axis] + joined.stride[axis + 1 :]
    else:
        step, strides = joined.stride[axis] * first.size[axis], joined.stride
    source = first._replace(size=(len(parts), *first.size), stride=(spacing, *first.stride))
    target = joined._replace(size=source.size, stride=(step, *strides))
    return [allocation(node, joined), node_like(node, _ATEN.copy_.default, (target, source), {}, None)]


def _is_arithmetic(node: TraceNode) -> bool:
    """On dense tensors of one shape and dtype, and on numbers."""
    views = list(views_in((node.args, node.result)))
    if node.name not in _ARITHMETIC or node.foreign or any(views_in(node.kwargs)) or not all(map(_is_dense, views)):
        return False
    return len({(view.size, view.dtype, view.device) for view in views if view.size}) == 1


def _with_merged_arithmetic(trace: Trace) -> Iterator[TraceNode]:
    last_read = {buffer: n for n, node in enumerate(trace.nodes) for buffer in node.reads}
    last_read |= {view.buffer: len(trace.nodes) for view in trace.outputs}
    region, end = regions(trace.buffers), 0
    largest: dict[int, int] = {}  # of each region's buffers
    for n in sorted(range(len(region)), key=lambda n: trace.buffers[n].size):
        largest[region[n]] = n
    whole = [largest[first] for first in region]
    for arithmetic, found in groupby(trace.nodes, _is_arithmetic):
        run = list(found)
        end += len(run)
        needed = {buffer for node in run for buffer in node.writes if last_read.get(buffer, 0) >= end}
        yield from (_merged_run(run, trace.buffers, whole, needed) if arithmetic and len(run) >= _FEWEST else run)


def _strands(run: Sequence[TraceNode]) -> list[list[TraceNode]]:
    """The nodes in groups, of which none touches a buffer that another writes."""
    written = {buffer for node in run for buffer in node.writes}
    parent = {buffer: buffer for buffer in written}

    def root(buffer: int) -> int:
        while parent[buffer] != buffer:
            buffer = parent[buffer]
        return buffer

    for node in run:
        for one, other in pairwise((node.reads | node.writes) & written):
            parent[root(one)] = root(other)
    strands = defaultdict[int, list[TraceNode]](list)
    for node in run:
        strands[root(min(node.writes))].append(node)
    return list(strands.values())


def _merged_run(run: list[TraceNode], buffers: list[Buffer], whole: list[int], needed: set[int]) -> list[TraceNode]:
    """`whole` has, for each buffer, the largest that shares memory with it: for a weight, its stack."""
    outside = sorted({(buffers[n].address, buffers[n].size, n) for node in run for n in node.reads if buffers[n].size})
    if any(start + size > following for (start, size, _), (following, _, _) in pairwise(outside)):
        return run  # two of the buffers share memory, so the order of the strands may matter
    alike, left = defaultdict[Hashable, list[Any]](list), list[TraceNode]()
    for strand in _strands(run):
        if (found := _pattern(strand, buffers, whole, needed)) is None:
            left += strand
        else:
            alike[found[0]].append((strand, found[1]))
    for strands in alike.values():
        places = [addresses for _, addresses in strands]
        periods = range(1, min(len(strands) // _FEWEST, _MOST_INTERLEAVED) + 1)
        even = (p for p in periods if all(_spacing(own) for k in range(p) for own in zip(*places[k::p])))
        if (period := next(even, None)) is None:
            left += [node for strand, _ in strands for node in strand]
        for k in range(period or 0):
            left += _for_all(strands[k][0], places[k::period], buffers, whole)
    return left if len(left) < len(run) else run


def _pattern(
    strand: list[TraceNode], buffers: list[Buffer], whole: list[int], needed: set[int]
) -> tuple[Hashable, list[int]] | None:
    """What strands must share to merge, and where the tensors from outside lie in their stacks."""
    made = [view.buffer for node in strand for view in node.made]
    places: dict[View, int] = {}
    usable = needed.isdisjoint(made)

    def role(view: View) -> Hashable:
        nonlocal usable
        buffer, stack = buffers[view.buffer], buffers[whole[view.buffer]]
        if view.buffer in made:
            usable &= view == buffer.base
            return made.index(view.buffer), view.size
        if not view.size and not any(view.buffer in node.writes for node in strand):
            return view
        start = buffer.address - stack.address
        usable &= buffer.origin is Origin.EXTERNAL and 0 <= start <= stack.size - buffer.size and bool(view.size)
        places.setdefault(view, start // view.dtype.itemsize + view.offset)
        return whole[view.buffer], list(places).index(view), view.size, view.dtype

    pattern = tuple((node.operator, repr(map_views(role, node.args)), repr(node.kwargs)) for node in strand)
    distinct = len({view.buffer for view in places}) == len(places)
    return (pattern, list(places.values())) if places and distinct and usable else None


def _for_all(
    strand: list[TraceNode], places: list[list[int]], buffers: list[Buffer], whole: list[int]
) -> list[TraceNode]:
    """The first of some like strands, on views of all their tensors."""
    wide: dict[View, View] = {}
    spaced = zip(places[0], places[1])

    def widened(view: View) -> View:
        size = len(places), math.prod(view.size)
        if view.size and view not in wide:
            first, second = next(spaced)
            wide[view] = View(whole[view.buffer], first, size, (second - first, 1), view.dtype, view.device)
        return wide.get(view, view)

    nodes = []
    for node in strand:
        args, result = map_views(widened, node.args), node.result
        if result is not None:
            size = len(places), math.prod(result.size)
            result = wide[node.result] = View(len(buffers), 0, size, dense_strides(size), result.dtype, result.device)
            buffers.append(Buffer(Origin.OPERATOR, result))
        nodes.append(node_like(node, node.operator, args, node.kwargs, result))
    return nodes
