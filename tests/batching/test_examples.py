"""The examples that are written for one model."""

import runpy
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
