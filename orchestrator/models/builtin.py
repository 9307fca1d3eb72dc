"""The models that `model=` names. `shape` is that of one row, and `outputs` the width of a prediction."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orchestrator.containers.ensemble import Ensemble, Split
from orchestrator.containers.routed import Routed

_BRANCH_INPUTS, _BRANCH_OUTPUTS = 16, 8


def mlp(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return layers[:-1]


class Branches(nn.Module):
    """Each member reads its own fixed few features; a shared head reads all the members."""

    features: Tensor

    def __init__(self, shape: Sequence[int], outputs: int, members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        width = min(_BRANCH_INPUTS, math.prod(shape))
        self.register_buffer(
            "features", torch.stack([torch.randperm(math.prod(shape))[:width] for _ in range(members)])
        )
        self.members = Split(
            [nn.Sequential(*mlp(width, *hidden, _BRANCH_OUTPUTS)) for _ in range(members)], merge="cat", merge_dim=1
        )
        self.head = nn.Linear(members * _BRANCH_OUTPUTS, outputs)

    def forward(self, x: Tensor) -> Tensor:
        chosen = x.flatten(1).t().index_select(0, self.features.flatten())
        return self.head(self.members(chosen.unflatten(0, self.features.shape).transpose(1, 2)))


def _plain_member(shape: Sequence[int], outputs: int, hidden: Sequence[int]) -> nn.Module:
    return nn.Sequential(*[nn.Flatten()] * (len(shape) > 1), *mlp(math.prod(shape), *hidden, outputs))


def ensemble(shape: Sequence[int], outputs: int, members: int, hidden: Sequence[int]) -> nn.Module:
    """M x B x outputs, with no shared layer."""
    return Ensemble([_plain_member(shape, outputs, hidden) for _ in range(members)])


class RoutedImages(nn.Module):
    """A small convolutional net for each label, under a shared head."""

    def __init__(self, shape: Sequence[int], outputs: int, members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = shape

        def member() -> nn.Module:
            first = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
            second = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
            return nn.Sequential(*first, *second, *mlp(16 * (height // 2) * (width // 2), *hidden), nn.ReLU())

        self.members = Routed([member() for _ in range(members)])
        self.head = nn.Linear(hidden[-1], outputs)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.members(x, labels))


def routed(shape: Sequence[int], outputs: int, members: int, hidden: Sequence[int]) -> nn.Module:
    """For anything but images, one whole net for each label, with no shared layer."""
    if len(shape) == 3:
        return RoutedImages(shape, outputs, members, hidden)
    return Routed([_plain_member(shape, outputs, hidden) for _ in range(members)])


BUILDERS = {"branches": Branches, "ensemble": ensemble, "routed": routed}
