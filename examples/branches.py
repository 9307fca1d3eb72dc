"""32 branches with one optimiser and an MSE loss: the loop, and the same model after a two-line change."""

import time

import torch
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def branch():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.ModuleList(branch() for _ in range(32))

    def forward(self, x):
        return torch.cat([self.model[i](x[i]) for i in range(32)], dim=1)


class After(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = orc.Split([branch() for _ in range(32)], merge="cat", merge_dim=1)

    def forward(self, x):
        return self.model(x)


def train(model, optimizer, x, y):
    began = time.perf_counter()
    for _ in range(50):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"{type(model).__name__}: loss {loss.item():.6f} after {time.perf_counter() - began:.2f} s")
    return loss


if __name__ == "__main__":
    torch.manual_seed(0)
    x, y = torch.randn(32, 64, 16, device=DEVICE), torch.randn(64, 32, device=DEVICE)
    before, after = Before().to(DEVICE), After().to(DEVICE)
    after.load_state_dict(before.state_dict())
    expected = train(before, torch.optim.Adam(before.parameters()), x, y)
    torch.testing.assert_close(train(after, orc.optimizer(after, torch.optim.Adam), x, y), expected, rtol=1e-3, atol=0)
    print(orc.explain(after, x))
