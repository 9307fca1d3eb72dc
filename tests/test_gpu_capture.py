"""The tests of orc.capture and of routing on the device, on a real GPU. Needs only torch, NumPy and pytest."""

import warnings

import pytest
import test_capture
import test_routed_rows
import torch
import triton_cases
from helpers import Headed, ids, mlp, rand
from test_capture import pair, race, training_step
from torch import nn

import orchestrator as orc
from orchestrator.capture import graphs

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU was found"),
    pytest.mark.filterwarnings("error:orc.capture replays operators one by one"),
]
globals().update(
    {
        name: test
        for module in (test_capture, test_routed_rows)
        for name, test in vars(module).items()
        if name.startswith("test_")
    }
)


@pytest.fixture
def device():
    return "cuda"


@pytest.mark.parametrize("seed", range(24))
def test_triton(seed):
    pytest.importorskip("triton")
    triton_cases.check(seed, "cuda")


@pytest.mark.parametrize("index", [0, -1])
def test_a_routed_replay_on_any_gpu_never_waits_for_it(index):
    device = f"cuda:{index % torch.cuda.device_count()}"
    model = Headed(orc.Routed([mlp() for _ in range(4)]))
    twin, ours, theirs = pair(model, device)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (rand(9, 4), ids(9, high=4)), device)
    args = rand(9, 4).to(device), ids(9, high=4).to(device)
    step.flush()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.recorded


def test_a_failed_capture_leaves_the_process_usable(monkeypatch):
    monkeypatch.setattr(graphs, "_fits_a_graph", lambda device, node: True)
    step = orc.capture(lambda x: (x + torch.randn_like(x) * 0).cpu().cuda())
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        race(step, lambda x: x, lambda: (rand(3),), "cuda")
    assert torch.randn(3, device="cuda").isfinite().all()


def test_lstms_keep_their_flat_weights():
    model = orc.Ensemble([nn.LSTM(4, 8) for _ in range(3)]).double()
    twin, ours, theirs = pair(model, "cuda")
    step = orc.capture(training_step(model, ours))
    for member in twin:
        member.flatten_parameters()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        race(step, training_step(twin, theirs), lambda: (rand(5, 2, 4),), "cuda")
    assert step.recorded, step.reason
