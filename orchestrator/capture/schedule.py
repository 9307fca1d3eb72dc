"""Spreading a recording's nodes over streams, so that members which do not fuse run side by side in a CUDA graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.capture.trace import Buffer, TraceNode, views_in

STREAMS = 16
# Forking costs memory and a wait at each join. It pays if the longest chain has at most this share of the work.
_LONGEST_SHARE = 1 / 3
_BYTES_PER_LAUNCH = 4 << 20  # what a large GPU reads in the time of its shortest kernel
_MANY_PRODUCTS = 0.15  # as a share of the nodes that only compute, which leaves out an optimiser's
_PRODUCTS = frozenset(("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"))


class Assignment(NamedTuple):
    stream: int
    waits_for: list[int]  # earlier nodes on other streams


def regions(buffers: Sequence[Buffer]) -> list[int]:
    """For each buffer, the first that shares memory with it. A weight and its stack are two storages of one memory."""
    region = list(range(len(buffers)))
    external = sorted((b.address, b.address + b.size, n) for n, b in enumerate(buffers) if b.storage is not None)
    end = first = 0
    for start, stop, n in external:
        first = first if start < end else n
        region[n], end = first, max(end, stop)
    return region


def dependencies(nodes: Sequence[TraceNode], region: Sequence[int]) -> list[set[int]]:
    """For each node, the earlier ones that must have finished: writers of what it touches, readers of what it edits."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    found = []
    for n, node in enumerate(nodes):
        reads, writes = {region[b] for b in node.reads}, {region[b] for b in node.writes}
        found.append({writer[r] for r in reads | writes if r in writer})
        for r in writes:
            found[-1].update(readers.pop(r, ()))
            writer[r] = n
        for r in reads - writes:
            readers.setdefault(r, []).append(n)
    return found


def on_one_stream(nodes: Sequence[TraceNode]) -> list[Assignment]:
    return [Assignment(0, [])] * len(nodes)


def _cost(node: TraceNode) -> float:
    """In launches. A kernel on large tensors takes longer, and fills the device by itself."""
    size = sum(math.prod(view.size) * view.dtype.itemsize for view in views_in((node.args, node.result)))
    return max(1.0, size / _BYTES_PER_LAUNCH)


def _worth_forking(nodes: Sequence[TraceNode], needs: Sequence[set[int]]) -> bool:
    costs, ends = list(map(_cost, nodes)), list[float]()
    for cost, earlier in zip(costs, needs):
        ends.append(cost + max((ends[n] for n in earlier), default=0))
    return max(ends, default=0) <= _LONGEST_SHARE * sum(cost for cost, node in zip(costs, nodes) if node.reads)


def schedule(nodes: Sequence[TraceNode], buffers: Sequence[Buffer], workspaces: int = STREAMS) -> list[Assignment]:
    """A node continues the stream of something that it depends on, or else takes the one that has waited longest.

    Matrix products keep to as many streams as there may be cuBLAS `workspaces`. If they are many, so does the rest:
    memory that is used on two streams cannot be used again within the graph.
    """
    needs = dependencies(nodes, regions(buffers))
    if not _worth_forking(nodes, needs):
        return on_one_stream(nodes)
    all_limited = sum(node.name in _PRODUCTS for node in nodes) > _MANY_PRODUCTS * sum(node.pure for node in nodes)
    streams: list[int | None] = [None] * len(nodes)
    last = [n - STREAMS for n in range(STREAMS)]  # the latest node on each stream
    for n, node in enumerate(nodes):
        if not node.reads:  # zeros and the like go with their first user, and do not take up a stream
            continue
        allowed = range(min(workspaces, STREAMS) if all_limited or node.name in _PRODUCTS else STREAMS)
        continued = [stream for stream in allowed if last[stream] in needs[n]]
        stream = max(continued, key=last.__getitem__) if continued else min(allowed, key=last.__getitem__)
        streams[n], last[stream] = stream, n
        for earlier in needs[n]:
            if streams[earlier] is None:
                streams[earlier] = stream
    placed: list[Assignment] = []
    seen = [[-1] * STREAMS for _ in range(STREAMS)]  # the latest node of each stream that each has waited for
    for n, chosen in enumerate(streams):
        stream, waits = chosen or 0, []
        for earlier in sorted(needs[n], reverse=True):
            other = placed[earlier].stream
            if other != stream and earlier > seen[stream][other]:
                seen[stream][other] = earlier
                waits.append(earlier)
        placed.append(Assignment(stream, waits))
    return placed
