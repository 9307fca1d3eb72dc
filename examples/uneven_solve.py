"""A CNN followed by linalg.solve, with each worker's share of the rows following its measured speed.

The argument is the size of the systems; 1024 by default.
"""

import sys

import torch
from torch import nn

import orchestrator as orc


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 1, 3, padding=1))

    def forward(self, image, right_side):
        size = image.shape[-1]
        system = self.cnn(image).squeeze(1) / size + torch.eye(size, device=image.device)
        return torch.linalg.solve(system, right_side.unsqueeze(-1)).squeeze(-1)


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
    model = orc.Sharded(Solver())
    image, right_side = torch.randn(8, 1, size, size), torch.randn(8, size)
    with orc.place(model, "per_gpu", workers=torch.cuda.device_count() or 2):
        optimizer = orc.optimizer(model, torch.optim.Adam, lr=1e-2)
        for step in range(5):
            optimizer.zero_grad()
            loss = model(image, right_side).square().mean()
            loss.backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.5f}")
        print(orc.explain(model))
