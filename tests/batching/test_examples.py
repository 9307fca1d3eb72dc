"""The examples that are written for one model."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import orchestrator as orc

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["fedavg.py", "population.py"])
def test_it_is_recorded_and_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    output = capsys.readouterr().out
    assert "fused and recorded" in output and float(output.split()[-1].rstrip(".")) > 0.9


def test_cartpole_learns_in_scans():
    lengths = runpy.run_path(str(EXAMPLES / "cartpole.py"))["main"](4)
    assert lengths.median() > 150


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["branches", "cartpole", "experts", "fedavg", "forces", "per_label", "population"])
def test_it_uses_a_gpu(name, monkeypatch):
    """With few steps, as the null device is slow."""
    source = (EXAMPLES / f"{name}.py").read_text()
    for many, few in [("range(201)", "range(7)"), ("range(301)", "range(7)"), ("range(50)", "range(3)")]:
        source = source.replace(many, few)
    source = source.replace("if __name__", "ROUNDS = UPDATES = STEPS = 7\nGENERATIONS = SCANS = 1\nif __name__")
    monkeypatch.setattr(sys, "argv", [name])
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    exec(compile(source, name, "exec"), {"__name__": "__main__"})
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before + 100


def test_a_seed_of_ppo_repeats_a_run_of_the_single_agent_code(capsys):
    ppo, iterations = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "ppo.py"))), 6
    with orc.track("PPO", enabled=False) as run:
        agents, curves = ppo.train([3, 11], iterations, run)
    assert "fused and recorded" in capsys.readouterr().out

    torch.manual_seed(11)
    agent, world = ppo.Agent(), ppo.Worlds([11])
    optimizer = torch.optim.Adam(agent.parameters(), lr=ppo.RATE, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, iterations)
    for _ in range(iterations):
        rollout = []
        for _ in range(ppo.STEPS):
            actions, log_probs = ppo.act(agent, states := world.states[0])
            rollout.append((states, actions, log_probs, *(part[0] for part in world.step(actions[None]))))
        ppo.update(agent, optimizer, *map(torch.stack, zip(*rollout)))
        scheduler.step()
    assert curves[-1, 1] == world.latest.mean() > curves[0, 1]
    assert_close(agents[1].state_dict(), agent.state_dict(), rtol=0, atol=1e-3)
