"""A recording's CUDA graphs: what divides them, their streams, their memory, and the check before they are trusted."""

import gc
import warnings
from dataclasses import replace
from functools import partial

import nullcuda
import pytest
import torch
from helpers import Headed, Own, ids, mlp, rand, same_state, score
from racing import pair, race, training_step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc
from benchmarks import host
from benchmarks.workloads import WORKLOADS
from orchestrator import fallbacks
from orchestrator.capture.function import Captured
from orchestrator.capture.passes import parts
from orchestrator.capture.replay import cuda
from orchestrator.fallbacks import FallbackWarning
from orchestrator.kernels import triton_kernel
from orchestrator.watch import compare, recording


def trained(execution="auto", stock=False, member=mlp):
    model = Headed(orc.Ensemble([member() for _ in range(6)], merge="mean", execution=execution))
    twin, ours, theirs = pair(model, "cuda", stock=stock)
    step = Captured(training_step(model, ours), require=False, batches=execution != "loop")
    race(step, training_step(twin, theirs), lambda: (rand(5, 4),), "cuda", 10)
    same_state(model, twin)
    assert step.recorded, step.reason
    return step


def one_replay(step, *args):
    """What the null device counts in a call, once the step has been recorded."""
    for _ in range(7):
        step(*args)
    with nullcuda.counting() as counts:
        step(*args)
    assert step.recorded, step.reason
    return counts


@pytest.mark.null_device
@pytest.mark.parametrize(("name", "forks"), [("tiny", False), ("routed", False), ("lstm", True)])
def test_a_graph_forks_only_for_independent_chains(name, forks):
    with nullcuda.counting() as counts:
        host.graphs_and_waits(replace(host.small(WORKLOADS[name]), members=8 if forks else 4))
    assert bool(counts["forks"]) == forks


@pytest.mark.null_device
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_is_one_graph_with_no_wait(name):
    found = host.graphs_and_waits(host.small(WORKLOADS[name]))
    assert (found["graphs"], found["waits"]) == (1, 0)


@pytest.mark.null_device
def test_constants_from_the_cpu_and_attentions_seed_do_not_divide_a_graph():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True) for _ in range(18))).cuda()
    optimizer = orc.optimizer(layers, torch.optim.SGD)

    @orc.capture
    def step(x):
        optimizer.zero_grad()
        (layers(x) * torch.tensor(2.0).sqrt() + torch.arange(16).sin().cuda()).mean().backward()
        optimizer.step()

    counts = one_replay(step, torch.randn(2, 3, 16, device="cuda"))
    assert (counts["graph_launches"], counts["waits"]) == (1, 0)


def test_a_scalar_on_the_cpu_that_changes_is_followed():
    scale, x = torch.tensor(1.0), torch.ones(3, device="cuda")
    step = orc.capture(lambda x: (x + 1) * scale + 1)
    for n in range(10):
        scale.fill_(n)
        assert step(x).tolist() == [2 * n + 1] * 3
    assert step.recorded


WAITING = {
    "inverse": lambda x: torch.linalg.inv(x @ x.T + torch.eye(4, device="cuda")) * 2,
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4, device="cuda")) * 2,
    "sample": lambda x: torch.normal(x + 1, x.abs() * 0) + 1,
    "round trip": lambda x: (x + 1).cpu().sin().cuda() + 1,
}


@pytest.mark.parametrize("name", WAITING)
def test_an_operator_that_waits_runs_between_graphs(name):
    step = orc.capture(WAITING[name])
    race(step, WAITING[name], lambda: (rand(4, 4),), "cuda")
    assert step.recorded and step.reason is None


def test_a_host_call_divides_the_step_and_sees_current_values():
    reused = torch.zeros(3, dtype=torch.float64, device="cuda")
    step = orc.capture(lambda x: recording.host_call(lambda y: reused.copy_(y * 2).clone(), x + 1).square() + x)
    race(step, lambda x: (2 * x + 2).square() + x, lambda: (rand(3),), "cuda")
    assert step.recorded


def test_an_expanded_argument_is_replayed_in_a_graph():
    step = orc.capture(lambda x: x.sin().sum(0))
    batches = [rand(3).cuda().expand(4, 3) for _ in range(8)]
    assert_close([step(x) for x in batches], [x.sin().sum(0) for x in batches])
    assert step.recorded and step.reason is None


def test_a_failed_capture_changes_nothing_and_leaves_the_process_usable(monkeypatch):
    monkeypatch.setattr(parts, "groupby", lambda nodes, fits: [(True, nodes)])
    total = torch.zeros(3, dtype=torch.float64, device="cuda")
    step = orc.capture(lambda x: total.add_(x + torch.randn_like(x) * 0).cpu().cuda())
    with pytest.warns(FallbackWarning, match="without a CUDA graph"):
        assert [step(torch.ones_like(total))[0].item() for _ in range(8)] == list(range(1, 9))
    assert step.recorded and "without a CUDA graph" in step.reason
    spare = torch.randn(1 << 24, device="cuda")
    reserved = torch.cuda.memory_reserved()
    assert spare.isfinite().all()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.null_device
@pytest.mark.parametrize("operator", ["relu", "threshold_backward", "addcmul_"])
@pytest.mark.parametrize(("failures", "way"), [(1, "on one stream"), (2, "one by one")])
def test_a_corrupted_graph_is_caught_and_the_step_falls_back(operator, failures, way):
    nullcuda.corrupt_graphs(operator, failures)
    with pytest.warns(FallbackWarning, match="its result was not that of its operators"):
        step = trained("loop")
    assert way in step.reason and way in fallbacks.taken()[-1] and way in str(orc.explain(orc.Ensemble([mlp()])))


@pytest.mark.null_device
def test_a_corrupted_graph_before_a_host_call_is_caught():
    nullcuda.corrupt_graphs("threshold_backward")
    with pytest.warns(FallbackWarning, match="its result was not that of its operators"):
        trained(stock=True)


def test_the_check_allows_for_kernels_that_round_differently_in_each_run():
    exact = torch.randn(1000)
    runs = [exact + 1e-4 * torch.randn(1000) for _ in range(3)]
    assert compare.within_noise(*runs)
    assert not compare.within_noise(runs[0], exact, exact)
    assert not compare.within_noise(runs[0].index_fill(0, torch.tensor(3), 9), *runs[1:])
    assert not compare.within_noise(runs[0].index_fill(0, torch.tensor(3), torch.nan), *runs[1:])


def branching(x):
    """One buffer is read on many streams and then freed, while the stream that made it goes on to allocate."""
    shared = x.sin()
    branches = [(shared * n).cos().exp().tanh() for n in range(8)]
    return torch.stack([(branch + 1).sqrt() for branch in branches])


@pytest.mark.null_device
@pytest.mark.parametrize("left_out", [None, "wait", "keep"])
def test_a_graph_on_streams_needs_its_waits_and_record_stream(left_out, monkeypatch):
    wait = cuda.Streams.wait

    def only_at_the_ends(streams, stream, mark):
        if stream == 0 or not torch.cuda.is_current_stream_capturing() or torch.cuda.current_stream() == streams[0]:
            wait(streams, stream, mark)

    if left_out:
        monkeypatch.setattr(cuda.Streams, left_out, only_at_the_ends if left_out == "wait" else lambda *_: None)
    step = Captured(branching, require=False, batches=False)
    with nullcuda.counting() as counts, warnings.catch_warnings(action="ignore"):
        race(step, branching, lambda: (rand(64),), "cuda", 4)
        torch.cuda.synchronize()
    nullcuda.forget_races(counts["races"])
    assert counts["forks"] and bool(counts["races"]) == bool(left_out)


def test_a_graph_keeps_its_memory_when_another_is_dropped():
    def wide():
        return mlp(4, 640, 640, 3)

    step, other = trained(member=wide), trained(member=wide)
    del other
    gc.collect()
    torch.cuda.empty_cache()
    assert step(rand(5, 4).cuda()).isfinite() and step.recorded


@pytest.mark.parametrize("members", [1, 8])
def test_a_recording_reserves_at_most_half_as_much_again_as_the_eager_step(members):
    model = orc.Ensemble([mlp(64, 64, 64, 64, activation=nn.GELU) for _ in range(members)], execution="loop").cuda()
    step = training_step(model, orc.optimizer(model, torch.optim.Adam))
    x, reserved = rand(32768 // members, 64).cuda(), []
    gc.collect()
    torch.cuda.empty_cache()
    for call in (step, captured := orc.capture(step)):
        for _ in range(6):
            call(x)
        reserved.append(torch.cuda.memory_reserved())
    assert captured.recorded and reserved[1] <= 1.5 * reserved[0]


def test_a_backward_recomputes_members_as_their_forward_ran():
    def pointwise():
        return nn.Sequential(nn.Conv1d(3, 8, 1), nn.Tanh(), nn.Conv1d(8, 2, 1)).double()

    members = orc.Ensemble([pointwise() for _ in range(4)])
    model = Own(lambda self, x: checkpoint(self.members, x, use_reentrant=False), members=members)
    twin, ours, theirs = pair(model, "cuda")
    race(orc.capture(training_step(model, ours)), training_step(twin, theirs), lambda: (rand(5, 3, 7),), "cuda")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_members_keep_their_flat_weights_and_are_replayed(layer):
    model = orc.Ensemble([layer(4, 8) for _ in range(3)]).double()
    twin, ours, theirs = pair(model, "cuda")
    step = orc.capture(training_step(model, ours))
    for member in twin:
        member.flatten_parameters()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        race(step, training_step(twin, theirs), lambda: (rand(5, 2, 4),), "cuda")
    assert step.recorded, step.reason


@pytest.mark.parametrize(
    ("broken", "width"), [("adam", 16), ("_launch", 16), ("_product", 272), ("_weight_gradient", 272)]
)
def test_a_triton_program_that_computes_nothing_is_reported_and_replaced(broken, width, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(triton_kernel, broken, lambda *_: None)
    monkeypatch.setattr(triton_kernel, "_works", triton_kernel._works.__wrapped__)
    monkeypatch.setattr(triton_kernel, "adam_works", partial(triton_kernel._works, *triton_kernel.adam_works.args))
    model = orc.Routed([mlp(16, width, 16) for _ in range(4)]).float()
    twin, ours, theirs = pair(model, "cuda")
    batch = torch.randn(16, 16).cuda(), ids(16, high=4).cuda()
    with pytest.warns(FallbackWarning, match="in place of the Triton"):
        for net, optimizer in ((model, ours), (twin, theirs)) * 3:
            score(net(*batch)).backward()
            optimizer.step()
    same_state(model, twin, rtol=1e-3, atol=1e-4)
