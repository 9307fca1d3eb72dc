"""Running the like operators of a trace as one. So any loop that was recorded is batched, whatever its Python does.

A trace needs no prediction. It is what really ran, for every member, with hooks, derivatives and optimisers as plain
operators. alike.py finds the batches, and widening.py the operators for each. This puts their tensors in place.

A batch's result is one buffer with the members on axis 0. Each member's own buffer *moves* into that, with the strides
that it was recorded with, so that every later view of it still holds. The next batch then finds its arguments evenly
spaced, which is a view. Those that are not, such as separate weights, are gathered once, until they are edited.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from orchestrator.base import trees
from orchestrator.capture.passes import alike
from orchestrator.capture.passes.schedule import bytes_in, peak_bytes, regions
from orchestrator.capture.passes.segments import is_dense, without_shape_reads
from orchestrator.capture.passes.widening import TAKE_NUMBERS, holds_for_all_values, widened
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
    map_views,
    node_like,
)
from orchestrator.compat.dispatch import FOREACH_COPY, ON_LISTS

_ATEN = torch.ops.aten
# The bytes of one member's operator, past which a batch is no quicker: a CPU's cache, and what keeps a GPU busy.
_LARGEST = {"cpu": 256 << 10, "cuda": 16 << 20}
_BYTES_PER_CALL = {"cpu": 200 << 10, "cuda": 50 << 20}  # a step must save a call for so many that it reads and writes
_SPARE_BYTES = {"cpu": 512 << 20, "cuda": 2 << 30}  # that a step may take beyond twice its own peak
_MOST_INTERLEAVED = 64  # like parameters in one member
_FEW_NEIGHBOURS = "have fewer than 4 like ones that do not depend on them"
_DIVIDED = "are parted from their like ones by calls of Python, such as an optimiser's step"


class Batched:
    """`trace` is the recorded one itself if nothing is gained."""

    def __init__(self, recorded: Trace) -> None:
        self._buffers, self._nodes = list(recorded.buffers), list[TraceNode]()
        self._homes: dict[int, tuple[int, int]] = {}  # by a buffer that has moved: the batch's, and its offset there
        self._gathered = defaultdict[int, dict[Hashable, View]](dict)  # by the region of each of their sources
        # By the user's line and the reason, which is None for those that are batched: how many operators.
        self.counts = Counter[tuple[str, str | None]]()
        self.reasons: dict[int, str | None] = {}  # likewise, by a weight's address, for the first to read it
        nodes = _with_schedulers_last(list(without_shape_reads(self._buffers, recorded.nodes)))
        host_calls = [node for node in nodes if node.kind is NodeKind.HOST and node.reads]
        self._why_few = _DIVIDED + host_calls[0].where if len(host_calls) >= alike.FEWEST else _FEW_NEIGHBOURS
        self._region = regions(self._buffers)
        self._lasting = recorded.kept() | {n for node in nodes for n in node.reads & node.writes}
        views = [view for node in nodes for view in node.given] + recorded.outputs
        self._reinterpreted = {v.buffer for v in views if v.buffer >= 0 and v[4:] != self._buffers[v.buffer].base[4:]}
        by_size = sorted(range(len(self._buffers)), key=lambda n: self._buffers[n].size)
        self._largest = {self._region[n]: n for n in by_size}
        for batch in alike.in_batches(list(self._without_lists(nodes)), self._buffers, self._kind):
            for part in self._parts(batch):
                self._take(part)
        results, gradients = map_views(self._moved, (recorded.results, recorded.gradients))
        self.trace = replace(recorded, buffers=self._buffers, nodes=self._nodes, results=results, gradients=gradients)
        if (reason := _against(recorded, self.trace)) is not None:
            self.give_up(recorded, reason)

    def give_up(self, recorded: Trace, reason: str) -> None:
        self.trace, before, self.counts = recorded, self.counts, Counter()
        for (where, own), count in before.items():
            self.counts[where, own or reason] += count
        self.reasons = {address: own or reason for address, own in self.reasons.items()}

    def _without_lists(self, nodes: Sequence[TraceNode]) -> Iterator[TraceNode]:
        """An operator on lists of tensors, as clipping has, becomes one for each. On a GPU only if it recurs."""
        counts = Counter(node.operator for node in nodes)
        for node in nodes:
            single, views = ON_LISTS.get(node.operator), node.given
            if (
                single is None
                or any(view.buffer < 0 for view in views)
                or len(set(views)) < len(views)
                or (views[0].device.type == "cuda" and counts[node.operator] < alike.FEWEST)
            ):
                yield node
            else:
                for n, result in enumerate(node.result or [None] * len(node.args[0])):
                    args = tuple(arg[n] if type(arg) in (list, tuple) else arg for arg in node.args)
                    yield node_like(node, single, args, node.kwargs, result)

    def _obstacle(self, node: TraceNode) -> str | None:
        """Worded to follow 'they'."""
        if node.kind is not NodeKind.OPERATOR or node.foreign or node.waits or node.grad_mode is not None:
            return "are not plain operators of torch's"
        if torch.Tag.nondeterministic_seeded in node.operator.tags:
            return "draw random numbers, which stay the loop's own"
        if not holds_for_all_values(node):
            return f"include {node.name}, which cannot be batched safely"
        views, made = node.given + node.made, node.made
        odd = any(view.buffer in self._reinterpreted for view in views) or "out" in node.kwargs or not node.writes
        if odd or len({view.device for view in views}) != 1 or any(view.offset or not is_dense(view) for view in made):
            return "are checks, or use tensors of an unusual layout"
        device = views[0].device.type
        if sum(map(bytes_in, views)) > _LARGEST[device] or (device == "cpu" and "convolution" in node.name):
            return "are large, so that a batch would be no quicker"
        return None

    def _kind(self, node: TraceNode) -> Hashable | None:
        if self._obstacle(node) is not None:
            return None
        given: Any = [*node.args, *node.kwargs.values()]
        dtypes = {view.dtype for view in node.given + node.made}
        takes_numbers = node.name.removesuffix("_") in TAKE_NUMBERS and isinstance(given[0], View)
        if takes_numbers and dtypes in ({torch.float32}, {torch.float64}):
            given = [float if type(value) in (float, int) else value for value in given]
        return node.operator, *node.kwargs, repr(map_views(lambda view: view[2:], (given, node.result)))

    def _moved(self, view: View) -> View:
        buffer, start = self._homes.get(view.buffer, (view.buffer, 0))
        return view if buffer == view.buffer else view._replace(buffer=buffer, offset=start + view.offset)

    def _in_whole(self, view: View) -> View:
        """A weight as a view of its stack, if the step uses that too."""
        if not 0 <= view.buffer < len(self._region):
            return view
        own, whole = self._buffers[view.buffer], self._buffers[n := self._largest[self._region[view.buffer]]]
        start, rest = divmod(own.address - whole.address, view.dtype.itemsize)
        inside = 0 <= own.address - whole.address <= whole.size - own.size and whole.base.dtype == view.dtype
        return view._replace(buffer=n, offset=start + view.offset) if inside and not rest else view

    def _parts(self, batch: list[TraceNode]) -> Iterator[list[TraceNode]]:
        """Apart, those that read other batches or other columns of a stack. Each is in the order of what it reads."""
        if len(batch) < alike.FEWEST:
            yield batch
            return
        places = {id(node): [self._in_whole(self._moved(view))[:2] for view in node.given] for node in batch}
        uses = Counter(place for own in places.values() for place in set(own))
        sources = Counter(buffer for buffer, _ in uses)  # a buffer that has a place for each member is a batch's
        by_source = defaultdict[Hashable, list[TraceNode]](list)
        for node in batch:
            places[id(node)] = [place for place in places[id(node)] if sources[place[0]] >= alike.FEWEST]
            by_source[tuple(buffer for buffer, _ in places[id(node)])].append(node)
        for part in by_source.values():
            part.sort(key=lambda node: places[id(node)])
            columns = list(zip(*([offset for _, offset in places[id(node)]] for node in part)))
            periods = range(1, min(len(part) // alike.FEWEST, _MOST_INTERLEAVED) + 1)
            even = (p for p in periods if all(_spacing(one[k::p]) is not None for one in columns for k in range(p)))
            period = next(even, 1)
            yield from (part[k::period] for k in range(period))

    def _take(self, batch: list[TraceNode]) -> None:
        reason: str | None = self._obstacle(batch[0]) or self._why_few
        if len(batch) >= alike.FEWEST:
            reason = None if self._add_batch(batch) else f"include {batch[0].name}, which vmap cannot batch"
        for node in batch:
            self.counts[node.where, reason] += 1
            for n in node.reads:
                self.reasons.setdefault(self._buffers[n].address, reason)
            if reason is not None:
                self._add_alone(node)

    def _add(self, *nodes: TraceNode) -> None:
        for node in nodes:
            self._nodes.append(node)
            if node.kind is NodeKind.HOST:
                self._gathered.clear()
            for n in node.writes:
                self._gathered.pop(self._region_of(n), None)

    def _region_of(self, buffer: int) -> int:
        return self._region[buffer] if buffer < len(self._region) else buffer

    def _add_alone(self, node: TraceNode) -> None:
        """A `cat` or a `stack` of a batch's members is one copy."""
        args, kwargs = map_views(self._moved, (node.args, node.kwargs))
        joins = node.operator in (_ATEN.cat.default, _ATEN.stack.default) and node.result is not None
        if (
            joins
            and len(args[0]) >= alike.FEWEST
            and (source := self._spaced(args[0]))
            and source.dtype == node.result.dtype
        ):
            joined = node.result
            axis = (args[1] if len(args) > 1 else 0) % len(joined.size)
            if node.name == "stack":
                stride = joined.stride[axis], *joined.stride[:axis], *joined.stride[axis + 1 :]
            else:
                stride = joined.stride[axis] * source.size[1 + axis], *joined.stride
            self._add(allocation(node, joined))
            self._copy(node, joined._replace(size=source.size, stride=stride), source)
            return
        reads, writes = ({self._homes.get(n, (n,))[0] for n in own} for own in (node.reads, node.writes))
        self._add(replace(node, args=args, kwargs=kwargs, reads=reads, writes=writes))

    def _copy(self, like: TraceNode, target: View, source: View) -> None:
        self._add(node_like(like, _ATEN.copy_.default, (target, source), {}, None))

    def _new(self, like: View, count: int) -> View:
        """A buffer for that many members, each laid out `like` this."""
        view = View(len(self._buffers), 0, (count, *like.size), (extent(like), *like.stride), like.dtype, like.device)
        self._buffers.append(Buffer(Origin.OPERATOR, view))
        return view

    def _spaced(self, views: Sequence[View]) -> View | None:
        """All of them as one view, with the members on axis 0."""
        first, *_ = views = list(map(self._in_whole, views))
        spacing = _spacing([view.offset for view in views])
        if spacing is None or first.buffer < 0 or any(view._replace(offset=first.offset) != first for view in views):
            return None
        return first._replace(size=(len(views), *first.size), stride=(spacing, *first.stride))

    def _gather(self, like: TraceNode, views: Sequence[View]) -> View:
        """A weight and its transpose are one gather, of the memory that they fill."""
        first = views[0]
        sources = (
            [view._replace(size=(extent(view),), stride=(1,)) for view in views] if is_dense(first) else list(views)
        )
        homes = [self._gathered[self._region_of(view.buffer)] for view in views]
        key = tuple(sources)
        if not all(key in home for home in homes):
            made = self._new(sources[0]._replace(stride=dense_strides(sources[0].size)), len(views))
            self._add(node_like(like, _ATEN.stack.default, (sources,), {}, made))
            for home in homes:
                home[key] = made
        made = homes[0][key]
        return (
            made._replace(size=(len(views), *first.size), stride=(extent(first), *first.stride))
            if is_dense(first)
            else made
        )

    def _column(
        self, like: TraceNode, values: Sequence[Any], edited: list[tuple[Sequence[View], View]]
    ) -> tuple[Any, Any]:
        """One argument of all the members, and its axis of members if it has one. Gathered edits go to `edited`."""
        first = values[0]
        if isinstance(first, View) and first.buffer >= 0 and len(set(views := list(map(self._moved, values)))) > 1:
            if (wide := self._spaced(views)) is None:
                wide = self._gather(like, views)
                edited += [(views, wide)] if first.buffer in like.writes else []
            return wide, 0
        if type(first) in (list, tuple) and any(isinstance(item, View) for item in first):
            columns, axes = zip(*(self._column(like, own, edited) for own in zip(*values)))
            return list(columns), list(axes)
        if type(first) in (int, float) and len(set(map(repr, values))) > 1:
            wide = self._new(like.args[0]._replace(size=(), stride=()), len(values))
            numbers = torch.tensor(values, dtype=wide.dtype, device=wide.device)
            self._buffers[-1] = Buffer(Origin.LITERAL, wide, value=numbers)
            return wide, 0
        return map_views(self._moved, first), None

    def _add_batch(self, batch: list[TraceNode]) -> bool:
        first, edited = batch[0], list[tuple[Sequence[View], View]]()
        if first.operator is _ATEN.copy_.default:
            targets, sources = ([self._moved(node.args[n]) for node in batch] for n in (0, 1))
            if self._spaced(targets) is None and targets[0].size == sources[0].size:
                self._scatter(first, targets, sources)
                return True
        if first.name in ("empty", "empty_strided"):
            self._add(allocation(first, wide := self._new(first.result, len(batch))))
            self._move(first, [node.result for node in batch], wide, {wide.buffer})
            return True
        given = list(zip(*([*node.args, *node.kwargs.values()] for node in batch)))
        pairs = [self._column(first, values, edited) for values in given]
        columns, axes = [column for column, _ in pairs], [axis for _, axis in pairs]
        if 0 in trees.flatten(axes)[0]:
            numbers_differ = any(axis == 0 and not isinstance(own[0], View) for own, axis in zip(given, axes))
            if (found := widened(first, columns, axes, self._buffers, numbers_differ)) is None:
                return False
            self._add(*found[0])
            results, unused = found[1], {view.buffer for node in found[0] for view in node.made}
        else:  # all the members compute the same
            self._add_alone(first)
            unused = set(first.writes)
            results = [view._replace(size=(len(batch), *view.size), stride=(0, *view.stride)) for view in first.made]
        for views, wide in edited:
            rows = (wide.offset + n * wide.stride[0] for n in range(len(views)))
            self._scatter(
                first, views, [wide._replace(offset=at, size=wide.size[1:], stride=wide.stride[1:]) for at in rows]
            )
        for own, wide in zip(zip(*(node.made for node in batch)), results):
            self._move(first, own, wide, unused)
        return True

    def _scatter(self, like: TraceNode, targets: Sequence[View], sources: Sequence[View]) -> None:
        self._add(node_like(like, FOREACH_COPY, (list(targets), list(sources)), {}, None))

    def _move(self, like: TraceNode, own: Sequence[View], wide: View, unused: set[int]) -> None:
        """Make `wide` the home of the members' `own` results if its buffer is `unused`, or else a copy of it."""
        first = own[0]
        as_recorded = all(size == 1 or a == b for size, a, b in zip(first.size, first.stride, wide.stride[1:]))
        may_share = wide.stride[0] == 0 and self._lasting.isdisjoint(view.buffer for view in own)
        is_new = wide.buffer in unused
        unused.discard(wide.buffer)
        if not (as_recorded and is_new and (wide.stride[0] >= extent(first) or may_share)):
            self._add(allocation(like, copy := self._new(first, len(own))))
            self._copy(like, copy, wide)
            wide = copy
        for n, view in enumerate(own):
            self._homes[view.buffer] = wide.buffer, wide.offset + n * wide.stride[0]


def _with_schedulers_last(nodes: list[TraceNode]) -> list[TraceNode]:
    """Those host calls that can wait, and that no other comes after."""
    waiting: list[TraceNode] = []
    for n in reversed(range(len(nodes))):
        if getattr(nodes[n].function, "can_wait", False):
            waiting.insert(0, nodes.pop(n))
        elif nodes[n].kind is NodeKind.HOST:
            break
    return nodes + waiting


def _spacing(places: Sequence[int]) -> int | None:
    steps = {b - a for a, b in pairwise(places)}
    return steps.pop() if len(steps) == 1 and min(steps) >= 0 else None


def _against(recorded: Trace, batched: Trace) -> str | None:
    """Side by side, all members' activations are alive at once, and none stays in a CPU's cache."""
    views = [view for node in recorded.nodes for view in node.made]
    device = "cuda" if any(view.device.type == "cuda" for view in views) else "cpu"
    if (len(recorded.nodes) - len(batched.nodes)) * _BYTES_PER_CALL[device] <= sum(map(bytes_in, views)):
        return "are a small part of the step's work"
    if peak_bytes(batched.nodes, device) > 2 * peak_bytes(recorded.nodes, device) + _SPARE_BYTES[device]:
        return "would take too much memory side by side"
    return None
