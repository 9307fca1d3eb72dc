"""A user's own models, data, optimiser and metric, for searches."""

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


class Net(nn.Module):
    """Not a plain chain of layers, and it has buffers."""

    def __init__(self, width=8, gain=1.0, groups=1, bins=None):
        super().__init__()
        if width % groups:
            raise ValueError("groups must divide width")
        self.first, self.norm = nn.Linear(4, width, bias=False), nn.BatchNorm1d(width)
        self.last = nn.Linear(width, 3)
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh() * self.gain)


def points(rows=130):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(rows, 4, generator=generator)
    return TensorDataset(x, (x[:, :3] + 0.5 * torch.randn(rows, 3, generator=generator)).argmax(1))


def pictures():
    """Each class is a brightness."""
    classes = points().tensors[1]
    return TensorDataset(torch.randn(len(classes), 1, 4, 4) + classes.view(-1, 1, 1, 1), classes)


class Jittered(Dataset):
    """Rows that are made when they are asked for, with random noise."""

    def __init__(self):
        self.rows = points()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, n):
        x, y = self.rows[n]
        return x + 0.01 * torch.randn(4), y


class Normalised(torch.optim.Optimizer):
    """Divides by the norm of all its gradients, so one that held several trials would mix them."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        norm = torch.cat([p.grad.flatten() for group in self.param_groups for p in group["params"]]).norm()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / norm


def hits(output, target):
    return (output.argmax(1) == target).float().mean()
