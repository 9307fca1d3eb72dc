"""Spreading a recording over streams. test_gpu_graphs.py runs the graphs themselves."""

import random

import pytest

from orchestrator.capture.passes import schedule
from orchestrator.capture.trace import Buffer, NodeKind, Origin, TraceNode


@pytest.mark.parametrize("seed", range(20))
def test_nodes_that_touch_the_same_memory_are_ordered(seed, monkeypatch):
    monkeypatch.setattr(schedule, "_LONGEST_SHARE", 1)
    rng = random.Random(seed)
    spans = [(start, rng.randint(1, 30)) for start in rng.choices(range(200), k=12)]
    buffers = [Buffer(Origin.EXTERNAL, None, 0, lambda: None, *span) for span in spans]
    buffers += [Buffer(Origin.OPERATOR, None) for _ in range(40)]
    nodes = [
        TraceNode(
            NodeKind.OPERATOR,
            "",
            None,
            (),
            {},
            None,
            *({*rng.sample(range(52), rng.randint(0, n))} for n in (3, 2)),
            "",
        )
        for _ in range(80)
    ]

    def overlap(a, b):
        return a == b or (max(a, b) < 12 and spans[a][0] < sum(spans[b]) and spans[b][0] < sum(spans[a]))

    before, latest = [], {}
    for n, (stream, waits) in enumerate(schedule.schedule(nodes, buffers)):
        direct = {*waits, *([latest[stream]] if stream in latest else [])}
        before.append(direct.union(*(before[m] for m in direct)))
        latest[stream] = n
        for m in range(n):
            pairs = [
                (a, b) for x, y in ((m, n), (n, m)) for a in nodes[x].writes for b in nodes[y].reads | nodes[y].writes
            ]
            assert m in before[n] or not any(overlap(*pair) for pair in pairs)
    assert len(latest) > 1


def chains(count, name):
    """Independent chains of four nodes each."""
    steps = [({4 * chain + n}, {4 * chain + n + 1} if n < 3 else set()) for chain in range(count) for n in range(4)]
    nodes = [TraceNode(NodeKind.OPERATOR, name, None, (), {}, None, *step, "") for step in steps]
    return nodes, [Buffer(Origin.OPERATOR, None) for _ in range(4 * count)]


@pytest.mark.parametrize(("count", "name", "streams"), [(1, "relu", 1), (6, "relu", 6), (40, "relu", 16), (6, "mm", 3)])
def test_each_chain_gets_a_stream_and_products_only_those_with_a_workspace(count, name, streams):
    assert len({stream for stream, _ in schedule.schedule(*chains(count, name), workspaces=3)}) == streams
