"""Finding the like operators of a trace that do not depend on each other, and an order in which each kind runs at once.

A loop leaves one member's operators after another's, and nothing says which are whose. But members do the same things,
so their like operators lie equally deep in the graph of dependencies, and two at one depth cannot need each other.
Depth alone fails where members start from the links of a chain, as their backwards do after `y[i] = net(x)`. Those are
equally far from the end, so what is left over is matched by that.

Draws keep their order, and so their numbers. No tensor from outside is edited ahead of a check that came before it.
"""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

from orchestrator.capture.passes.schedule import Access, dependencies, regions
from orchestrator.capture.trace import Buffer, NodeKind, Origin, TraceNode, View, extent

FEWEST = 4  # like operators that are worth a batch
_MOST_PIECES = 32  # of a region's memory that its views cover on average; past that it counts as one piece


def in_batches(
    nodes: Sequence[TraceNode], buffers: Sequence[Buffer], kind_of: Callable[[TraceNode], Hashable | None]
) -> Iterator[list[TraceNode]]:
    """All the nodes, in an order that gives the same results. Those of the kind None stay alone."""
    region = regions(buffers)
    for on_host, found in groupby(nodes, lambda node: node.kind is NodeKind.HOST):  # a host call may use anything
        run = list(found)
        if on_host:
            yield from ([node] for node in run)
            continue
        needs = dependencies(_accesses(run, buffers, region))
        labels = _labels(list(map(kind_of, run)), needs)
        _keep_draws_and_checks_in_order(run, buffers, needs)
        yield from ([run[n] for n in batch] for batch in _schedule(labels, needs))


def _accesses(nodes: Sequence[TraceNode], buffers: Sequence[Buffer], region: Sequence[int]) -> list[Access]:
    """Edited memory is cut where its views begin and end, so that edits side by side are independent."""

    def span(view: View) -> tuple[int, int]:
        start = buffers[view.buffer].address + view.offset * view.dtype.itemsize
        return start, start + extent(view) * view.dtype.itemsize

    edited = {region[n] for node in nodes for n in node.reads & node.writes}
    views = [[view for view in (*node.given, *node.made) if view.buffer >= 0] for node in nodes]
    spans = defaultdict[int, list[tuple[int, int]]](list)
    for view in (view for own in views for view in own if region[view.buffer] in edited):
        spans[region[view.buffer]].append(span(view))
    cuts = {n: sorted({end for ends in own for end in ends}) for n, own in spans.items()}

    def covered(n: int, start: int, end: int) -> range:
        return range(bisect_left(cuts[n], start), bisect_left(cuts[n], end))

    fine = {n for n, own in spans.items() if sum(len(covered(n, *ends)) for ends in own) <= _MOST_PIECES * len(own)}
    found = []
    for node, own in zip(nodes, views):
        found.append(access := Access(set(), set()))
        for view in own:
            n = region[view.buffer]
            pieces = access.writes if view.buffer in node.writes else access.reads
            pieces.update([(n, piece) for piece in covered(n, *span(view))] if n in fine else [n])
    return found


def _labels(kinds: Sequence[Hashable | None], needs: Sequence[set[int]]) -> list[Hashable]:
    """Equal for the nodes that are to run together."""
    depth, height = [0] * len(needs), [0] * len(needs)
    for n, earlier in enumerate(needs):
        depth[n] = max((depth[m] + 1 for m in earlier), default=0)
    for n in reversed(range(len(needs))):
        for m in needs[n]:
            height[m] = max(height[m], height[n] + 1)
    labels: list[Hashable] = list(range(len(needs)))
    left = [n for n, kind in enumerate(kinds) if kind is not None]
    for name, level in ("depth", depth), ("height", height):
        counts = Counter((kinds[n], level[n]) for n in left)
        for n in left:
            if counts[kinds[n], level[n]] >= FEWEST:
                labels[n] = kinds[n], name, level[n]
        left = [n for n in left if labels[n] == n]
    return labels


def _keep_draws_and_checks_in_order(
    nodes: Sequence[TraceNode], buffers: Sequence[Buffer], needs: list[set[int]]
) -> None:
    draw, check = set[int](), set[int]()  # the latest of each
    for n, node in enumerate(nodes):
        if node.drew or node.foreign:
            needs[n] |= draw
            draw = {n}
        if not node.writes or any(buffers[buffer].origin is not Origin.OPERATOR for buffer in node.writes):
            needs[n] |= check
        if not node.writes:
            check = {n}


def _schedule(labels: Sequence[Hashable], needs: Sequence[set[int]]) -> Iterator[list[int]]:
    """A batch waits until all its nodes are ready. If batches wait for each other, the earliest goes as it is."""
    users: list[list[int]] = [[] for _ in needs]
    for n, earlier in enumerate(needs):
        for m in earlier:
            users[m].append(n)
    waiting, left = list(map(len, needs)), Counter(labels)
    ready, done = defaultdict[Hashable, list[int]](list), set[int]()
    queue: list[tuple[bool, int]] = []

    def arrive(n: int) -> None:
        ready[labels[n]].append(n)
        heapq.heappush(queue, (len(ready[labels[n]]) < left[labels[n]], n))

    for n in (n for n, count in enumerate(waiting) if not count):
        arrive(n)
    while queue:
        if (n := heapq.heappop(queue)[1]) in done:
            continue
        yield (batch := sorted(ready.pop(labels[n])))
        left[labels[n]] -= len(batch)
        done.update(batch)
        for user in (user for m in batch for user in users[m]):
            waiting[user] -= 1
            if not waiting[user]:
                arrive(user)
