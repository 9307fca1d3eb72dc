"""Spreading a recording's nodes over streams, so that members which do not fuse run side by side in a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.capture.trace import Buffer, TraceNode

STREAMS = 16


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


def schedule(nodes: Sequence[TraceNode], buffers: Sequence[Buffer]) -> list[Assignment]:
    """A node continues the stream of something that it depends on, or else takes the one that has waited longest."""
    needs = dependencies(nodes, regions(buffers))
    streams: list[int | None] = [None] * len(nodes)
    last = [n - STREAMS for n in range(STREAMS)]  # the latest node on each stream
    for n, node in enumerate(nodes):
        if not node.reads:  # zeros and the like go with their first user, and do not take up a stream
            continue
        continued = [stream for stream, tail in enumerate(last) if tail in needs[n]]
        stream = max(continued, key=last.__getitem__) if continued else min(range(STREAMS), key=last.__getitem__)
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
