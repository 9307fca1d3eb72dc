"""One net for each chemical element, trained on energies and forces, before and after. Checkpoints keep their keys."""

import torch
import torch.nn.functional as F
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ELEMENTS, ATOMS = ("H", "C", "N", "O", "F", "P", "S", "Cl"), 12
CENTRES = torch.linspace(0.5, 4, 16, device=DEVICE)


def net():
    return nn.Sequential(nn.Linear(16, 32), nn.CELU(0.1), nn.Linear(32, 32), nn.CELU(0.1), nn.Linear(32, 1))


def surroundings(positions):
    """Molecules x atoms x 3 as one row for each atom: how many neighbours lie at each distance."""
    distances = ((positions[:, :, None] - positions[:, None]).square().sum(-1) + 1e-6).sqrt()
    return (-4 * (distances[..., None] - CENTRES).square()).exp().sum(2).flatten(0, 1)


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleDict({element: net() for element in ELEMENTS})

    def forward(self, positions, species):
        x, energies = surroundings(positions), positions.new_zeros(species.numel(), 1)
        for i, own in enumerate(self.nets.values()):
            rows = (species.flatten() == i).nonzero().squeeze(1)
            if len(rows):
                energies[rows] = own(x[rows])
        return energies.view(species.shape).sum(1)


class After(Before):
    def __init__(self):
        super().__init__()
        self.nets = orc.Routed(self.nets)

    def forward(self, positions, species):
        return self.nets(surroundings(positions), species.flatten()).view(species.shape).sum(1)


def with_forces(energy_of, positions, species):
    positions = positions.detach().requires_grad_()
    energy = energy_of(positions, species)
    return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def made_up_energy(positions, species):
    return (surroundings(positions)[:, 3].view(species.shape) * (species + 1) / 8).sum(1)


def batch():
    positions = 2 * torch.randn(16, ATOMS, 3, device=DEVICE)
    species = torch.randint(len(ELEMENTS), (16, ATOMS), device=DEVICE)
    return positions, species, *(value.detach() for value in with_forces(made_up_energy, positions, species))


if __name__ == "__main__":
    torch.manual_seed(0)
    before, model = Before().to(DEVICE), After().to(DEVICE)
    model.load_state_dict(before.state_dict())
    example = batch()[:2]
    torch.testing.assert_close(with_forces(model, *example), with_forces(before, *example))

    optimizer = orc.optimizer(model, torch.optim.Adam, lr=3e-3)

    @orc.capture(require=True)
    def step(positions, species, true_energy, true_forces):
        optimizer.zero_grad()
        energy, forces = with_forces(model, positions, species)
        loss = F.mse_loss(energy, true_energy) + 10 * F.mse_loss(forces, true_forces)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for n in range(201):
        loss = step(*batch())
        if n % 50 == 0:
            print(f"step {n}: loss {loss.item():.4f}")
    print(orc.explain(model))
