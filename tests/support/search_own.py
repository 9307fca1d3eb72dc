"""A user's own models, data, optimiser and metric, for searches."""

import numpy as np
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


class Stateful(Net):
    """It has state that its state_dict lacks, and an entry there that is no tensor."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean.lerp_(x.abs().mean(0), 0.1)
        return super().forward(x - self.mean) * min(1, self.calls / 20)

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}


class Fragile(Net):
    def forward(self, x):
        if self.gain == 2 and not self.training:
            raise ValueError("not in eval mode")
        return super().forward(x.mul_(2) if self.gain == 9 else x)


def shuffled():
    return TensorDataset(*points()[torch.from_numpy(np.random.default_rng().permutation(130))])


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


class WarmingUp(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * min(1, self.steps / 20) * parameter.grad


def hits_when_sure(output, target):
    """NaN while no prediction is."""
    sure = output.softmax(1).amax(1) > 0.8
    return hits(output[sure], target[sure])


def hits(output, target):
    return (output.argmax(1) == target).float().mean()
