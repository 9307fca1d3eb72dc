"""Spreading a recording's nodes over streams, so that members which do not fuse run side by side in a CUDA graph."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from orchestrator.capture.codegen import last_uses
from orchestrator.capture.trace import Buffer, TraceNode, View, extent, views_in

STREAMS = 16
# Forking costs memory and a wait at each join. It pays if the longest chain has at most this share of the work.
_LONGEST_SHARE = 1 / 3
_BYTES_PER_LAUNCH = 4 << 20  # what a large GPU reads in the time of its shortest kernel
_RECURRENT_LAUNCHES = 16.0  # cuDNN launches kernels for each time step
_MANY_PRODUCTS = 0.15  # their results' share of all the bytes that the nodes make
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


class Access(NamedTuple):
    """The pieces of memory that a node uses."""

    reads: set[Hashable]
    writes: set[Hashable]


def by_region(nodes: Sequence[TraceNode], region: Sequence[int]) -> list[Access]:
    return [Access({region[n] for n in node.reads}, {region[n] for n in node.writes}) for node in nodes]


def dependencies(accesses: Sequence[Access]) -> list[set[int]]:
    """For each node, the earlier ones that must have finished: writers of what it touches, readers of what it edits."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    found = []
    for n, (reads, writes) in enumerate(accesses):
        found.append({writer[r] for r in reads | writes if r in writer})
        for r in writes:
            found[-1].update(readers.pop(r, ()))
            writer[r] = n
        for r in reads - writes:
            readers.setdefault(r, []).append(n)
    return found


def peak_bytes(nodes: Sequence[TraceNode], device: str) -> int:
    """Of the results that are alive at one time on that kind of device."""
    alive: dict[int, int] = {}
    now = peak = 0
    for node, finished in zip(nodes, last_uses(nodes)):
        made = {view.buffer: extent(view) * view.dtype.itemsize for view in node.made if view.device.type == device}
        alive |= made
        now += sum(made.values())
        peak = max(peak, now)
        now -= sum(alive.pop(buffer, 0) for buffer in finished)
    return peak


def on_one_stream(nodes: Sequence[TraceNode]) -> list[Assignment]:
    return [Assignment(0, [])] * len(nodes)


def bytes_in(view: View) -> int:
    return math.prod(view.size) * view.dtype.itemsize


def _cost(node: TraceNode) -> float:
    """In launches. A kernel on large tensors takes longer, and fills the device by itself."""
    size = sum(map(bytes_in, views_in((node.args, node.result))))
    return max(_RECURRENT_LAUNCHES if "cudnn_rnn" in node.name else 1.0, size / _BYTES_PER_LAUNCH)


def _worth_forking(nodes: Sequence[TraceNode], needs: Sequence[set[int]]) -> bool:
    costs, ends = list(map(_cost, nodes)), list[float]()
    for cost, earlier in zip(costs, needs):
        ends.append(cost + max((ends[n] for n in earlier), default=0))
    return max(ends, default=0) <= _LONGEST_SHARE * sum(cost for cost, node in zip(costs, nodes) if node.reads)


def _chains(nodes: Sequence[TraceNode], needs: Sequence[set[int]]) -> list[list[int]]:
    """A node continues the latest chain whose last node it depends on, or else begins one."""
    chains: list[list[int]] = []
    ending_at: dict[int, list[int]] = {}
    for n, node in enumerate(nodes):
        if node.reads:  # zeros and the like go with their first user, and do not take up a stream
            ends = needs[n] & ending_at.keys()
            if not ends:
                chains.append([])
            ending_at[n] = ending_at.pop(max(ends)) if ends else chains[-1]
            ending_at[n].append(n)
    return chains


def _streams(nodes: Sequence[TraceNode], needs: Sequence[set[int]], count: int) -> list[int | None]:
    """Memory that is used on two streams cannot be used again within the graph. So a chain goes to the stream that made
    most of what it is the last to use, as a member's backward goes to its forward. Failing that, streams take turns.
    """
    made = {view.buffer: (n, bytes_in(view)) for n, node in enumerate(nodes) for view in node.made}
    finished, turns = last_uses(nodes), itertools.cycle(range(count))
    streams: list[int | None] = [None] * len(nodes)
    for chain in _chains(nodes, needs):
        owners = Counter[int]()
        for maker, size in (made[buffer] for n in chain for buffer in finished[n] if buffer in made):
            if (owner := streams[maker]) is not None:
                owners[owner] += size
        stream = owners.most_common(1)[0][0] if owners else next(turns)
        for n in chain:
            streams[n] = stream
    return streams


def schedule(nodes: Sequence[TraceNode], buffers: Sequence[Buffer], workspaces: int = STREAMS) -> list[Assignment]:
    """Matrix products keep to as many streams as there may be cuBLAS `workspaces`. If they are many, all nodes do."""
    needs = dependencies(by_region(nodes, regions(buffers)))
    if not _worth_forking(nodes, needs):
        return on_one_stream(nodes)
    made = [sum(map(bytes_in, node.made)) for node in nodes]
    all_limited = sum(size for size, node in zip(made, nodes) if node.name in _PRODUCTS) > _MANY_PRODUCTS * sum(made)
    streams = _streams(nodes, needs, min(workspaces, STREAMS) if all_limited else STREAMS)
    for n, node in enumerate(nodes):
        if (stream := streams[n]) is not None:
            streams[n] = stream = stream % workspaces if node.name in _PRODUCTS else stream
            for earlier in needs[n]:
                streams[earlier] = stream if streams[earlier] is None else streams[earlier]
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
