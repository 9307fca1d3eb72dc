"""The training workloads, each as unmodified members and as the plain loop over them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import orchestrator as orc
from benchmarks import members as nets

Step = Callable[[], Any]
_BATCHES = 4


class Floors(NamedTuple):
    """The least speed-ups that we accept."""

    eager: float = 0.95
    recorded: float = 0.95
    gpu: float = 0.95  # recorded, on an H200
    compiled: float | None = None  # with None, it is not compiled
    over_recorded: float | None = None  # of the compiled step


@dataclass(frozen=True)
class Workload:
    members: int
    rows: int
    floors: Floors
    widths: tuple[int, ...] | None = None  # of a plain MLP
    make: Callable[[int], nn.Module] | None = None  # any other member, from its number
    shape: tuple[int, ...] = ()  # of one row, for such a member
    outputs: int = 10
    kind: str = "split"  # or "ensemble", "headed" (a Split under a shared head), "routed"
    placed: bool = False  # is ours on two workers?
    stock: bool = False  # is the optimiser torch's own?
    plain: bool = False  # is the model the loop itself, with no container?
    clips: bool = False  # with torch's own clipping, and `model.zero_grad()`
    forces: bool = False  # is there a loss on the gradient in the input?
    scans: bool = False  # is it also timed in scans?
    autocast: bool = False  # to bfloat16, on a GPU
    alike: bool = True
    random: bool = False  # with dropout, so that losses only roughly agree
    skew: float = 1.0  # label i has weight 1 / i ** skew

    def member(self, i: int) -> nn.Module:
        return nets.mlp(*self.widths) if self.make is None else self.make(i)

    @property
    def width(self) -> int:
        return self.outputs if self.widths is None else self.widths[-1]

    def batches(self, device: str) -> list[tuple[Tensor, ...]]:
        """Each is (*inputs, target)."""
        torch.manual_seed(1)
        return [tuple(tensor.to(device) for tensor in self._batch()) for _ in range(_BATCHES)]

    def _batch(self) -> list[Tensor]:
        shape = self.shape or self.widths[:1]
        own_rows = (self.members,) * (self.kind in ("split", "headed"))
        inputs = [torch.randn(*own_rows, self.rows, *shape)]
        if self.kind == "routed":
            inputs.append(torch.multinomial(torch.arange(1.0, self.members + 1) ** -self.skew, self.rows, True))
        shared_head = self.kind in ("headed", "routed")
        return [*inputs, torch.randn((self.rows, 10) if shared_head else (self.members, self.rows, self.width))]

    def flops(self) -> float:
        """Of the products in one step: a forward and two backwards, less the input's gradient."""
        sizes = [a * b for a, b in itertools.pairwise(self.widths or ())]
        return 2.0 * self.rows * (1 if self.kind == "routed" else self.members) * (3 * sum(sizes) - sum(sizes[:1]))


class Plain(nn.Module):
    """The loop, as people write it."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.width = workload.kind, workload.width
        self.members = nn.ModuleList(map(workload.member, range(workload.members)))
        heads = {"headed": workload.members * self.width, "routed": self.width}
        self.head = nn.Linear(heads[self.kind], 10) if self.kind in heads else nn.Identity()

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            outputs = [member(x if self.kind == "ensemble" else x[i]) for i, member in enumerate(self.members)]
            return self.head(torch.cat(outputs, 1) if self.kind == "headed" else torch.stack(outputs))
        y = x.new_zeros(len(x), self.width)
        for i, member in enumerate(self.members):
            rows = (labels == i).nonzero().squeeze(1)
            if len(rows):
                y[rows] = member(x[rows])
        return self.head(y)


class Ours(Plain):
    def __init__(self, workload: Workload, **options: Any) -> None:
        super().__init__(workload)
        container = {"routed": orc.Routed, "ensemble": orc.Ensemble}.get(self.kind, orc.Split)
        merge = {"merge": "cat", "merge_dim": 1} if self.kind == "headed" else {}
        self.members = container(self.members, **merge, **options)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(self.members(*inputs))


def step_function(workload: Workload, model: Any, optimizer: Any) -> Callable[..., Tensor]:
    def step(x: Tensor, *rest: Tensor) -> Tensor:
        (model if workload.clips else optimizer).zero_grad()
        x = x.detach().requires_grad_() if workload.forces else x
        with torch.autocast("cuda", torch.bfloat16) if workload.autocast and x.is_cuda else nullcontext():
            output = model(x, *rest[:-1])
            loss = nn.functional.mse_loss(output, rest[-1])
        if workload.forces:
            loss = loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
        loss.backward()
        if workload.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def fed(function: Callable[..., Any], batches: Sequence[Sequence[Any]]) -> Step:
    """Each call gets the next batch."""
    upcoming = itertools.cycle(batches)

    def step() -> Any:
        return function(*next(upcoming))

    step.function = function
    return step


SCAN_STEPS = 100


@dataclass
class Scans:
    """A contender that takes SCAN_STEPS steps in a call, and returns their losses."""

    run: Step

    def __call__(self) -> Any:
        return self.run()


def stacked(batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """SCAN_STEPS batches, in the order of `fed`."""
    return [torch.stack(column) for column in zip(*itertools.islice(itertools.cycle(batches), SCAN_STEPS))]


def scanned(captured: Any, batches: Sequence[Sequence[Tensor]]) -> Step:
    return Scans(partial(captured.scan, *stacked(batches)))


def _unlike(i: int) -> nn.Module:
    return nets.mlp(16, 24 + 4 * i, 32, 10)


def _with_dropout(i: int) -> nn.Module:
    return nets.mlp(16, 24 + 4 * i, 32, 10, between=lambda width: [nn.ReLU(), nn.Dropout(0.05 + 0.01 * i)])


def _policy(_: int) -> nn.Module:
    return nets.mlp(8, 64, 64, 2, between=lambda width: [nn.Tanh()])


def _tabular(_: int) -> nn.Module:
    return nets.mlp(128, 384, 384, 384, 1, between=lambda width: [nn.ReLU(), nn.Dropout(0.1)])


def _critic(_: int) -> nn.Module:
    return nets.mlp(23, 256, 256, 10, between=lambda width: [nn.LayerNorm(width), nn.ReLU()])


def _normed(_: int) -> nn.Module:
    return nets.mlp(*_ROUTED, between=lambda width: [nn.LayerNorm(width), nn.CELU()])


def _smooth(_: int) -> nn.Module:
    return nets.mlp(*_ROUTED, between=lambda width: [nn.SiLU()])


def _tiny_with(floors: Floors, between: Callable[[int], list[nn.Module]]) -> Workload:
    return Workload(32, 32, floors, make=lambda _: nets.mlp(*_TINY, between=between), shape=_TINY[:1], outputs=1)


def _ensemble(members: int, rows: int, floors: Floors, make: Any, *shape: int, **more: Any) -> Workload:
    return Workload(members, rows, floors, make=make, shape=shape, kind="ensemble", **more)


_TINY, _ROUTED, _IMAGE = (16, 32, 32, 1), (32, 64, 64, 16), (1, 28, 28)
WORKLOADS = {
    "tiny": Workload(32, 32, Floors(10, 45, 150), _TINY, scans=True),
    "many": Workload(320, 32, Floors(30, 85, 900), _TINY, scans=True),
    "policies": Workload(128, 64, Floors(), make=_policy, shape=(8,), outputs=2, scans=True),
    "thousands": Workload(2048, 128, Floors(), make=_policy, shape=(8,), outputs=2),
    "tabular": _ensemble(64, 256, Floors(gpu=50), _tabular, 128, outputs=1, random=True, autocast=True),
    "tabular-plain": _ensemble(
        64, 256, Floors(0.9, gpu=50), _tabular, 128, outputs=1, random=True, autocast=True, plain=True, stock=True
    ),
    "medium-autocast": Workload(32, 128, Floors(gpu=75), (784, 128, 128, 10), autocast=True),
    "medium": Workload(32, 128, Floors(1.7, 1.7, 75), (784, 128, 128, 10)),
    "large": Workload(8, 256, Floors(gpu=17), (512, 512, 512, 10)),
    "conv": Workload(16, 32, Floors(1.4, 1.4, 30), make=lambda _: nets.convnet(), shape=_IMAGE),
    "plain": Workload(32, 32, Floors(0.9, 20, 20), _TINY, stock=True, plain=True),
    "stock": Workload(32, 32, Floors(1, 25, 25), _TINY, stock=True, clips=True),
    "normed": _tiny_with(Floors(compiled=1, over_recorded=1.5), lambda width: [nn.LayerNorm(width), nn.Mish()]),
    "siren": _tiny_with(Floors(compiled=1, over_recorded=1.3), lambda width: [nets.Sine()]),
    "custom": _tiny_with(Floors(recorded=10, compiled=10), lambda width: [nets.Swish()]),
    "unlike": _ensemble(32, 32, Floors(recorded=6, gpu=50), _unlike, 16, alike=False),
    "unlike-dropout": _ensemble(32, 32, Floors(6, 6), _with_dropout, 16, alike=False, random=True),
    "critics": _ensemble(10, 256, Floors(gpu=35), _critic, 23),
    "encoder": _ensemble(16, 32, Floors(gpu=35), lambda _: nets.Encoder(), 32, 64, random=True),
    "points": _ensemble(16, 32, Floors(gpu=9), lambda _: nets.Points(), 3, 256),
    "lstm": _ensemble(16, 32, Floors(gpu=11), lambda _: nets.Recurrent(), 50, 16),
    "resnet20": _ensemble(8, 64, Floors(gpu=10), lambda _: nets.resnet((16, 32, 64), 3), 3, 32, 32),
    "resnet18": _ensemble(4, 64, Floors(gpu=3), lambda _: nets.resnet((64, 128, 256, 512), 2), 3, 32, 32),
    "routed": Workload(32, 256, Floors(5, 13, 120), _ROUTED, kind="routed", scans=True),
    "routed-many": Workload(256, 1024, Floors(5, 22, 500), _ROUTED, kind="routed"),
    "routed-wide": Workload(8, 1024, Floors(0.95, 1, 12), (512, 512, 512, 16), kind="routed"),
    "routed-conv": Workload(8, 128, Floors(0.95, 1, 9), make=lambda _: nets.convnet(), shape=_IMAGE, kind="routed"),
    "routed-normed": Workload(32, 256, Floors(4, 4, 50, 5), make=_normed, shape=(32,), outputs=16, kind="routed"),
    "forces": Workload(32, 256, Floors(3, 3, 25, 9), make=_smooth, shape=(32,), outputs=16, kind="routed", forces=True),
    "placed": Workload(32, 64, Floors(4.5, 6), (16, 32, 32, 8), kind="headed", placed=True),
    "placed-large": Workload(8, 256, Floors(0.85, 0.85), (512, 512, 512, 16), kind="headed", placed=True),
    "placed-routed": Workload(32, 256, Floors(0.95, 6), _ROUTED, kind="routed", placed=True),
}
GPU_ONLY = ("thousands", "tabular", "tabular-plain", "medium-autocast")  # unless they are asked for by name
