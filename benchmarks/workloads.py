"""The training workloads, each as unmodified members and as the plain loop over them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import orchestrator as orc


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convnet() -> nn.Module:
    def block(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


@dataclass(frozen=True)
class Workload:
    members: int
    rows: int
    widths: tuple[int, ...] | None  # of an MLP; None for the convolutional net
    floor: float
    kind: str = "split"  # "split", "headed" (a Split under a shared head) or "routed"
    stock: bool = False

    def member(self) -> nn.Module:
        return convnet() if self.widths is None else mlp(*self.widths)

    @property
    def outputs(self) -> int:
        return 10 if self.widths is None else self.widths[-1]

    def batch(self, device: str) -> tuple[tuple[Tensor, ...], Tensor]:
        torch.manual_seed(1)
        shape = (1, 28, 28) if self.widths is None else self.widths[:1]
        if self.kind == "routed":
            labels = torch.multinomial(1 / torch.arange(1.0, self.members + 1), self.rows, True)
            inputs = torch.randn(self.rows, *shape), labels
        else:
            inputs = (torch.randn(self.members, self.rows, *shape),)
        target = torch.randn((self.members, self.rows, self.outputs) if self.kind == "split" else (self.rows, 10))
        return tuple(tensor.to(device) for tensor in inputs), target.to(device)

    def flops(self) -> float:
        """Of the products in one step: a forward and two backwards, less the input's gradient."""
        sizes = [a * b for a, b in itertools.pairwise(self.widths or ())]
        return 2.0 * self.rows * (1 if self.kind == "routed" else self.members) * (3 * sum(sizes) - sum(sizes[:1]))


class Plain(nn.Module):
    """The loop, as people write it."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.width = workload.kind, workload.outputs
        self.members = nn.ModuleList(workload.member() for _ in range(workload.members))
        heads = {"headed": workload.members * self.width, "routed": self.width}
        self.head = nn.Linear(heads[self.kind], 10) if self.kind in heads else nn.Identity()

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            outputs = [member(x[i]) for i, member in enumerate(self.members)]
            return self.head(torch.stack(outputs) if self.kind == "split" else torch.cat(outputs, 1))
        y = x.new_zeros(len(x), self.width)
        for i, member in enumerate(self.members):
            rows = (labels == i).nonzero().squeeze(1)
            if len(rows):
                y[rows] = member(x[rows])
        return self.head(y)


class Ours(Plain):
    def __init__(self, workload: Workload, **options: object) -> None:
        super().__init__(workload)
        if self.kind == "routed":
            self.members = orc.Routed(self.members)
        else:
            merge = {"merge": "cat", "merge_dim": 1} if self.kind == "headed" else {}
            self.members = orc.Split(self.members, **merge, **options)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(self.members(*inputs))


def training_step(model: Callable[..., Tensor], optimizer: torch.optim.Optimizer, batch: tuple) -> Callable[[], Tensor]:
    inputs, target = batch

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(*inputs), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


WORKLOADS = {
    "tiny": Workload(32, 32, (16, 32, 32, 1), 10),
    "many": Workload(320, 32, (16, 32, 32, 1), 30),
    "medium": Workload(32, 128, (784, 128, 128, 10), 1.7),
    "large": Workload(8, 256, (512, 512, 512, 10), 0.95),
    "conv": Workload(16, 32, None, 1.4),
    "stock": Workload(32, 32, (16, 32, 32, 1), 1.0, stock=True),
    "routed": Workload(32, 256, (32, 64, 64, 16), 5, "routed"),
    "routed-many": Workload(256, 1024, (32, 64, 64, 16), 5, "routed"),
    "routed-wide": Workload(8, 1024, (512, 512, 512, 16), 0.95, "routed"),
    "routed-conv": Workload(8, 128, None, 0.95, "routed"),
    "placed": Workload(32, 64, (16, 32, 32, 8), 6, "headed"),
    "placed-large": Workload(8, 256, (512, 512, 512, 16), 0.85, "headed"),
}
