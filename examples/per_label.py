"""One sub-network per label under a shared head, before and after; and a shared trunk with one head per task."""

import torch
from torch import nn

import orchestrator as orc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LABELS = 4


def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList(net() for _ in range(LABELS))
        self.shared = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))

    def forward(self, images, labels):  # N x C x H x W, and N x L of 0 or 1
        features = images.new_zeros(len(images), 8, *images.shape[2:])
        for i in range(LABELS):
            rows = labels[:, i].nonzero().squeeze(1)
            if len(rows):
                features[rows] = self.nets[i](images[rows])
        return self.shared(features)


class After(Before):
    def __init__(self):
        super().__init__()
        self.nets = orc.Routed(self.nets, overlap="last")  # the loop overwrites, so a row's last label wins

    def forward(self, images, labels):
        return self.shared(self.nets(images, labels))


class MultiTask(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 64), nn.ReLU())
        self.heads = orc.Routed([nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(tasks)])

    def forward(self, x, task):
        return self.heads(self.trunk(x), task)


if __name__ == "__main__":
    torch.manual_seed(0)
    before, after = Before().to(DEVICE), After().to(DEVICE)
    after.load_state_dict(before.state_dict())
    images, labels = torch.randn(32, 3, 12, 12, device=DEVICE), (torch.rand(32, LABELS, device=DEVICE) < 0.4).long()
    torch.testing.assert_close(after(images, labels), before(images, labels), rtol=0, atol=5e-3)  # a GPU uses TF32

    model = MultiTask(20).to(DEVICE)
    optimizer = orc.optimizer(model, torch.optim.Adam, lr=3e-3)
    for step in range(301):
        x, task = torch.randn(128, 20, device=DEVICE), torch.randint(20, (128,), device=DEVICE)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x, task), x.gather(1, task[:, None]))  # task i is to repeat feature i
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(orc.explain(model, x, task))
