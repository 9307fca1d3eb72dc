"""CartPole for 32 seeds, with the environments and the learning all on the device, in scans.

    python examples/cartpole.py [SEEDS]

One step acts in every environment for a while, and then takes an actor-critic update. It reads no value on the host,
so hundreds of them are one call.
"""

import sys

import torch
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENVIRONMENTS, HORIZON, SCANS, UPDATES = 32, 8, 5, 100
GAMMA, SECONDS = 0.97, 0.02
CART, POLE, HALF_LENGTH, GRAVITY, PUSH = 1.0, 0.1, 0.5, 9.8, 10.0


def moved(states, right):
    """The equations of Barto, Sutton and Anderson (1983). A state is a position, a speed, an angle and a spin."""
    _, speed, angle, spin = states.unbind(-1)
    force = (PUSH * (2 * right - 1) + POLE * HALF_LENGTH * spin.square() * angle.sin()) / (CART + POLE)
    inertia = HALF_LENGTH * (4 / 3 - POLE * angle.cos().square() / (CART + POLE))
    turning = (GRAVITY * angle.sin() - force * angle.cos()) / inertia
    speeding = force - POLE * HALF_LENGTH * turning * angle.cos() / (CART + POLE)
    return states + SECONDS * torch.stack([speed, speeding, spin, turning], -1)


def networks(seeds):
    """Each gives the logit of a push to the right, or the value of a state."""
    return orc.Split([nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(seeds)])


def main(seeds=32):
    torch.manual_seed(0)
    actors, critics = model = nn.ModuleList([networks(seeds), networks(seeds)]).to(DEVICE)
    optimizer = orc.optimizer(model, torch.optim.Adam, lr=1e-2)
    scale = torch.tensor([0.5, 1, 5, 1], device=DEVICE)
    world = torch.zeros(seeds, ENVIRONMENTS, 4, device=DEVICE)

    @torch.no_grad()
    def act():
        seen = world * scale
        right = actors(seen).squeeze(-1).sigmoid().bernoulli()
        states = moved(world, right)
        fell = (states[..., 0].abs() > 2.4) | (states[..., 2].abs() > 0.21)
        world.copy_(torch.where(fell[..., None], 0.1 * torch.rand_like(world) - 0.05, states))
        return seen, right, fell.float()

    @orc.capture(require=True)
    def step():
        seen, right, fell = (torch.stack(part, 1) for part in zip(*(act() for _ in range(HORIZON))))
        with torch.no_grad():  # a fall costs 1
            returns = [critics(world * scale).squeeze(-1)]
            for t in reversed(range(HORIZON)):
                returns.insert(0, GAMMA * returns[0] * (1 - fell[:, t]) - fell[:, t])
        errors = torch.stack(returns[:-1], 1) - critics(seen).squeeze(-1)
        surprise = nn.functional.binary_cross_entropy_with_logits(actors(seen).squeeze(-1), right, reduction="none")
        optimizer.zero_grad()
        (surprise * errors.detach() + errors.square()).mean((1, 2)).sum().backward()
        optimizer.step()
        return fell.mean((1, 2))

    for scan in range(1, SCANS + 1):
        lengths = 1 / step.scan(length=UPDATES).mean(0)  # updates x seeds: the share of the moves that ended in a fall
        print(f"After {scan * UPDATES} updates, the median seed's episodes last {lengths.median():.0f} moves.")
    return lengths


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
