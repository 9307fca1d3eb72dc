"""A mixture-of-experts block as in OLMoE, before and after. The step is recorded, whichever experts are chosen."""

import torch
import torch.nn.functional as F
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, TOP, WIDTH, INNER = 64, 8, 64, 32
PADDING = -1


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER, bias=False), nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Before(nn.Module):
    """`x` is batch x time x width, and `real` is False where a sequence is only padded."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def choose(self, x, real):
        weights, chosen = self.router(x).softmax(-1).topk(TOP)
        return weights, chosen.masked_fill(~real[..., None], PADDING)

    def forward(self, x, real):
        (weights, chosen), y = self.choose(x, real), torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            batch, time, rank = (chosen == i).nonzero(as_tuple=True)
            if len(batch):
                y[batch, time] += expert(x[batch, time]) * weights[batch, time, rank, None]
        return y


class After(Before):
    def __init__(self):
        super().__init__()
        self.experts = orc.Routed(self.experts, ignore_label=PADDING)

    def forward(self, x, real):
        weights, chosen = self.choose(x, real)
        return self.experts(x, chosen, weights=weights)


def batch():
    real = torch.arange(32) < torch.randint(16, 33, (8, 1))
    return torch.randn(8, 32, WIDTH, device=DEVICE), real.to(DEVICE)


if __name__ == "__main__":
    torch.manual_seed(0)
    before, model = Before().to(DEVICE), After().to(DEVICE)
    model.load_state_dict(before.state_dict())
    x, real = batch()
    torch.testing.assert_close(model(x, real), before(x, real))

    optimizer = orc.optimizer(model, torch.optim.Adam, lr=1e-2)

    @orc.capture(require=True)
    def step(x, real):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x, real), x.abs() * real[..., None])
        loss.backward()
        optimizer.step()
        return loss.detach()

    for n in range(201):
        loss = step(*batch())
        if n % 50 == 0:
            print(f"step {n}: loss {loss.item():.4f}")
    print(orc.explain(model))
