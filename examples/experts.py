"""A top-2 mixture of gated experts, before and after. The step is recorded, whichever experts the gate chooses."""

import torch
import torch.nn.functional as F
from torch import nn

import orchestrator as orc

EXPERTS, WIDTH = 32, 16


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), nn.ModuleList(Expert() for _ in range(EXPERTS))

    def choose(self, x):
        logits, chosen = self.router(x).topk(2, 1)
        return logits.softmax(1), chosen

    def forward(self, x):
        (weights, chosen), y = self.choose(x), torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            rows, rank = (chosen == i).nonzero(as_tuple=True)
            if len(rows):
                y[rows] += expert(x[rows]) * weights[rows, rank, None]
        return y


class After(Before):
    def __init__(self):
        super().__init__()
        self.experts = orc.Routed(self.experts)

    def forward(self, x):
        weights, chosen = self.choose(x)
        return self.experts(x, x.new_zeros(len(x), EXPERTS).scatter(1, chosen, weights))


if __name__ == "__main__":
    torch.manual_seed(0)
    before, model = Before(), After()
    model.load_state_dict(before.state_dict())
    x = torch.randn(256, WIDTH)
    torch.testing.assert_close(model(x), before(x))

    optimizer = orc.optimizer(model, torch.optim.Adam, lr=1e-2)

    @orc.capture(require=True)
    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x.abs())
        loss.backward()
        optimizer.step()
        return loss.detach()

    for n in range(201):
        loss = step(torch.randn(256, WIDTH))
        if n % 50 == 0:
            print(f"step {n}: loss {loss.item():.4f}")
    print(orc.explain(model))
