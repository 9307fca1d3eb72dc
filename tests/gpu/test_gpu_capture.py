"""Triton's programs and routed replays, on a GPU. Needs only torch, NumPy and pytest."""

import pytest
import torch
import triton_cases
from helpers import Headed, ids, mlp, rand
from racing import pair, race, training_step

import orchestrator as orc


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
