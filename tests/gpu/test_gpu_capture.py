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


def test_after_a_bad_label_the_users_own_edits_stop_too():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3)).double().cuda()
    routed, total = orc.Routed([mlp() for _ in range(4)]).cuda(), torch.zeros((), device="cuda")
    optimizer = orc.optimizer(routed, torch.optim.SGD, lr=0.01)

    @orc.capture
    def step(x, labels):
        optimizer.zero_grad()
        model(routed(x, labels)).sin().sum().backward()
        optimizer.step()
        total.add_(1)

    for _ in range(10):
        step(rand(9, 4).cuda(), ids(9, high=4).cuda())
    assert step.recorded, step.reason
    with pytest.raises(orc.OrchestratorError, match="7"):
        step(rand(9, 4).cuda(), torch.full((9,), 7).cuda())
    assert total == 10 == model[0].num_batches_tracked


def test_a_step_count_that_is_edited_through_data():
    found = []
    for capture in (orc.capture, lambda step: step):
        torch.manual_seed(0)
        nets, x = torch.nn.ModuleList(mlp() for _ in range(4)).cuda(), rand(5, 4).cuda()
        optimizer = torch.optim.Adam(nets.parameters(), lr=0.1, eps=1e-3)

        def step(x, nets=nets, optimizer=optimizer):
            optimizer.zero_grad()
            torch.stack([net(x) for net in nets]).sin().sum().backward()
            optimizer.step()

        captured = capture(step)
        for n in range(14):
            captured(x)
            if n == 9:
                optimizer.state[nets[1][2].bias]["step"].data.fill_(1)
        found.append(nets.state_dict())
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)
