"""The models that `model=` names. `shape` is that of one row, and `outputs` the width of a prediction."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from orchestrator.containers.ensemble import Ensemble, Split
from orchestrator.containers.routed import Routed
from orchestrator.errors import InputError
from orchestrator.models.config import ACTIVATIONS, ModelConfig
from orchestrator.models.embedding import CategoryEmbedding, Knots, PiecewiseLinear

_BRANCH_INPUTS, _BRANCH_OUTPUTS = 16, 8
_FIRST_CHANNELS, _MOST_CHANNELS = 16, 128
_SMALL_ENOUGH = 7  # pixels on the longer side, at which the dense layers take over


def mlp(options: ModelConfig, inputs: int, *outputs: int) -> list[nn.Module]:
    """Linear layers through the hidden widths, and on to `outputs` if that is given."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *options.hidden, *outputs]):
        if layers:
            layers += _between(options)
        layers.append(nn.Linear(before, after))
    return layers


def _between(options: ModelConfig) -> list[nn.Module]:
    """With no dropout there is no Dropout layer, so that the layers keep their names in stored weights."""
    layers = [getattr(nn, ACTIVATIONS[options.activation])()]
    return [*layers, nn.Dropout(options.dropout)] if options.dropout else layers


class Branches(nn.Module):
    """Each member reads its own fixed few features; a shared head reads all the members."""

    def __init__(
        self, options: ModelConfig, shape: Sequence[int], outputs: int, members: int, embedded: Mapping[int, int] | None
    ) -> None:
        super().__init__()
        self.categories = CategoryEmbedding(shape[0], embedded) if embedded else None
        inputs = self.categories.width if self.categories else math.prod(shape)
        width = min(_BRANCH_INPUTS, inputs)
        chosen = [torch.randperm(inputs, device="cpu")[:width] for _ in range(members)]
        self.features = nn.Buffer(torch.stack(chosen))
        branches = [nn.Sequential(*mlp(options, width, _BRANCH_OUTPUTS)) for _ in range(members)]
        self.members = Split(branches, merge="cat", merge_dim=1)
        self.head = nn.Linear(members * _BRANCH_OUTPUTS, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.categories:
            x = self.categories(x)
        # Each member's features stay next to each other in memory, so the kernels read them without a copy.
        chosen = x.flatten(1).index_select(1, self.features.flatten())
        return self.head(self.members(chosen.unflatten(1, self.features.shape).transpose(0, 1)))


class RoutedImages(nn.Module):
    """A small convolutional net for each label, under a shared head."""

    def __init__(self, options: ModelConfig, shape: Sequence[int], outputs: int, members: int) -> None:
        super().__init__()
        channels, height, width = shape

        def member() -> nn.Module:
            first = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
            second = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
            dense = mlp(options, 16 * (height // 2) * (width // 2))
            return nn.Sequential(*first, *second, *dense, *_between(options))

        self.members = Routed([member() for _ in range(members)])
        self.head = nn.Linear(options.hidden[-1], outputs)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.members(x, labels))


def convolutional(options: ModelConfig, shape: Sequence[int], outputs: int) -> nn.Module:
    """From B x C x H x W to B x outputs. Each block halves the sides and doubles the channels."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    while not layers or max(height, width) > _SMALL_ENOUGH:
        wider = min(2 * channels, _MOST_CHANNELS) if layers else _FIRST_CHANNELS
        convolution = nn.Conv2d(channels, wider, 3, padding=1, bias=False)
        # Pooling before the ReLU gives the same values with a quarter of its work.
        layers += [convolution, nn.BatchNorm2d(wider), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, height, width = wider, -(-height // 2), -(-width // 2)
    return nn.Sequential(*layers, nn.Flatten(), *mlp(options, channels * height * width, outputs))


def make(
    options: ModelConfig,
    shape: Sequence[int],
    outputs: int,
    members: int,
    knots: Knots | None = None,
    embedded: Mapping[int, int] | None = None,
) -> nn.Module:
    """The model that `options` names. `knots` are those of a table's training rows, from `embedding.learn_knots`.
    `embedded` are its inputs that hold a category's number, each with its count of categories.

    An ensemble gives M x B x outputs. Neither it nor a routed model of anything but images has a shared layer.
    """
    if options.bins and (knots is None or options.name == "branches"):
        raise InputError(
            "model.bins embeds a table's numeric columns. It needs data=table, and model=ensemble or routed."
        )
    if options.name == "branches":
        return Branches(options, shape, outputs, members, embedded)
    if options.name == "routed" and len(shape) == 3:
        return RoutedImages(options, shape, outputs, members)

    def member() -> nn.Module:
        """An MLP from B x shape to B x outputs."""
        first: list[nn.Module] = [nn.Flatten()] if len(shape) > 1 else []
        width = math.prod(shape)
        if options.bins and knots is not None:
            embedding = PiecewiseLinear(knots, options.bins)
            first, width = [embedding], embedding.width
        if embedded:
            categories = CategoryEmbedding(width, embedded)
            first, width = [*first, categories], categories.width
        return nn.Sequential(*first, *mlp(options, width, outputs))

    container = Routed if options.name == "routed" else Ensemble
    return container([member() for _ in range(members)])
