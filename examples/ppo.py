"""PPO on CartPole, written for one agent and run for 32 seeds. It needs `pip install gymnasium`.

    python examples/ppo.py [SEEDS [ITERATIONS]]

It draws the seeds' curves in ppo.png, and logs one for each to MLflow (`mlflow ui`). It stays on the CPU, where
gymnasium's environments are. cartpole.py has its environments on the GPU.
"""

import sys

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical

import orchestrator as orc

ENVIRONMENTS, STEPS, EPOCHS, MINIBATCHES = 16, 32, 8, 2
RATE, GAMMA, LAMBDA, CLIP = 1e-3, 0.98, 0.8, 0.2

# One agent. Nothing here knows that there are others.


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (2, 1)
        )

    def policy(self, states):
        return Categorical(logits=self.actor(states))

    def value(self, states):
        return self.critic(states).squeeze(-1)


@torch.no_grad()
def act(agent, states):
    policy = agent.policy(states)
    actions = policy.sample()
    return actions, policy.log_prob(actions)


@torch.no_grad()
def advantages_of(agent, states, following, rewards, terminated, ended):
    values = agent.value(states)
    errors = rewards + GAMMA * agent.value(following) * ~terminated - values
    advantages, running = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        advantages[t] = running = errors[t] + GAMMA * LAMBDA * running * ~ended[t]
    return advantages, advantages + values


def update(agent, optimizer, states, actions, log_probs, following, rewards, terminated, ended):
    """Each tensor is STEPS x ENVIRONMENTS x ..."""
    advantages, returns = advantages_of(agent, states, following, rewards, terminated, ended)
    real = rewards > 0  # gymnasium spends one step, with no reward, on each reset
    columns = [tensor.flatten(0, 1) for tensor in (states, actions, log_probs, advantages, returns, real)]
    for _ in range(EPOCHS):
        for rows in torch.randperm(STEPS * ENVIRONMENTS).chunk(MINIBATCHES):
            state, action, old, advantage, target, counts = (column[rows] for column in columns)
            ratio = (agent.policy(state).log_prob(action) - old).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = ((0.5 * (agent.value(state) - target).square() - gain) * counts).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    return loss.detach()


# Many seeds.


class Worlds:
    """Each seed's environments, with the seeds on axis 0. `latest` has each environment's last finished return."""

    def __init__(self, seeds):
        self.vectors = [gymnasium.make_vec("CartPole-v1", ENVIRONMENTS) for _ in seeds]
        self.states = torch.tensor(np.stack([vector.reset(seed=s)[0] for vector, s in zip(self.vectors, seeds)]))
        self.running, self.latest = torch.zeros(2, len(seeds), ENVIRONMENTS)

    def step(self, actions):
        answers = [vector.step(own)[:4] for vector, own in zip(self.vectors, actions.numpy())]
        self.states, rewards, terminated, truncated = (torch.tensor(np.stack(part)) for part in zip(*answers))
        ended, total = terminated | truncated, self.running + rewards
        self.latest, self.running = torch.where(ended, total, self.latest), total * ~ended
        return self.states, rewards, terminated, ended


def train(seeds, iterations, run):
    agents, generators = orc.Split(), []
    for seed in seeds:
        torch.manual_seed(seed)
        agents.append(Agent())
        generators.append(torch.Generator().set_state(torch.get_rng_state()))  # each goes on as its solo run would
    optimizer = orc.optimizer(agents, torch.optim.Adam, lr=RATE, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, iterations)
    act_all, update_all = (orc.capture(orc.for_each(function, seeds=generators)) for function in (act, update))

    worlds, curves = Worlds(seeds), []
    for iteration in range(1, iterations + 1):
        rollout = []
        for _ in range(STEPS):
            states = worlds.states
            actions, log_probs = act_all(agents, states)
            rollout.append((states, actions, log_probs, *worlds.step(actions)))
        losses = update_all(agents, optimizer, *(torch.stack(part, 1) for part in zip(*rollout)))
        scheduler.step()
        curves.append(worlds.latest.mean(1))
        rows = STEPS * ENVIRONMENTS
        run.log(iteration * rows, rows=rows * len(seeds), episode_return=curves[-1], loss=losses)
    print("The update was", "fused and recorded." if update_all.recorded else f"not recorded: {update_all.reason}.")
    return agents, torch.stack(curves)


if __name__ == "__main__":
    count, iterations = [*map(int, sys.argv[1:]), *(32, 200)[len(sys.argv) - 1 :]]
    with orc.track("PPO on CartPole", members=[f"seed {seed}" for seed in range(count)]) as run:
        _, curves = train(range(count), iterations, run)
    print(f"{(curves[-1] >= 450).sum()} of {count} seeds end with a return of 450 or more.")

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="steps of each seed", ylabel="return", title=f"PPO on CartPole, {count} seeds")
    steps = np.arange(1, iterations + 1) * STEPS * ENVIRONMENTS
    axes.plot(steps, curves, color="tab:blue", alpha=0.3, linewidth=1)
    axes.plot(steps, curves.median(1).values, color="black", label="median")
    axes.legend(loc="lower right")
    figure.savefig("ppo.png", dpi=110)
