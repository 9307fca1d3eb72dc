"""What surrounds the CUDA calls of a recording: the parts, the streams, and a capture that fails."""

import random

import pytest
import simulated_graphs
import torch
from helpers import Headed, mlp, rand, same_state
from test_capture import pair, race, training_step

import orchestrator as orc
from orchestrator.capture import graphs, schedule
from orchestrator.capture.trace import Buffer, NodeKind, Origin, TraceNode


def captured_ensemble(stock=False, execution="auto"):
    model = Headed(orc.Ensemble([mlp() for _ in range(6)], merge="mean", execution=execution))
    twin, ours, theirs = pair(model, "cpu", stock=stock)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (rand(5, 4),), "cpu", 10)
    same_state(model, twin)
    assert step.recorded
    return step


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_a_whole_step_is_one_graph(execution, monkeypatch):
    device = simulated_graphs.install(monkeypatch)
    captured_ensemble(execution=execution)
    assert device.captures == 1 and device.launches >= 5


@pytest.mark.parametrize("stock", [False, True])
def test_a_failed_capture_changes_nothing_and_the_step_goes_on(stock, monkeypatch):
    simulated_graphs.install(monkeypatch).fails_at = 1
    with pytest.warns(UserWarning, match="without a CUDA graph.*not permitted"):
        captured_ensemble(stock)


def test_looped_members_get_a_stream_each_forward_and_backward(monkeypatch):
    simulated_graphs.install(monkeypatch)
    seen = []

    def spy(nodes, buffers):
        seen.append((nodes, schedule.schedule(nodes, buffers)))
        return seen[-1][1]

    monkeypatch.setattr(graphs, "schedule", spy)
    captured_ensemble(execution="loop")
    ((nodes, placed),) = seen
    for name in ("relu", "threshold_backward"):
        assert len({stream for node, (stream, _) in zip(nodes, placed) if node.name == name}) == 6


@pytest.mark.parametrize("seed", range(20))
def test_nodes_that_touch_the_same_memory_are_ordered(seed):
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


def test_a_host_call_divides_the_step_and_sees_current_values(monkeypatch):
    from orchestrator import recording

    device, reused = simulated_graphs.install(monkeypatch), torch.zeros(3)

    def double(y):
        return reused.copy_(y * 2).clone()

    step = orc.capture(lambda x: recording.host_call(double, x + 1).square() + x)
    race(step, lambda x: (2 * x + 2).square() + x, lambda: (torch.randn(3),), "cpu")
    assert step.recorded and device.captures == 2
