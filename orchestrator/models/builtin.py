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
from orchestrator.models.embedding import CategoryEmbedding, PiecewiseLinear

_BRANCH_INPUTS, _BRANCH_OUTPUTS = 16, 8
Knots = Sequence[Sequence[float]]


def mlp(*widths: int, activation: str = "relu", dropout: float = 0.0) -> list[nn.Module]:
    """With no dropout there is no Dropout layer, so that the layers keep their names in stored weights."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        if layers:
            layers += _between(activation, dropout)
        layers.append(nn.Linear(inputs, outputs))
    return layers


def _between(activation: str, dropout: float) -> list[nn.Module]:
    layers = [getattr(nn, ACTIVATIONS[activation])()]
    return [*layers, nn.Dropout(dropout)] if dropout else layers


class Branches(nn.Module):
    """Each member reads its own fixed few features; a shared head reads all the members."""

    features: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        members: int,
        hidden: Sequence[int],
        activation: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        width = min(_BRANCH_INPUTS, math.prod(shape))
        self.register_buffer(
            "features", torch.stack([torch.randperm(math.prod(shape))[:width] for _ in range(members)])
        )
        widths = width, *hidden, _BRANCH_OUTPUTS
        branches = [nn.Sequential(*mlp(*widths, activation=activation, dropout=dropout)) for _ in range(members)]
        self.members = Split(branches, merge="cat", merge_dim=1)
        self.head = nn.Linear(members * _BRANCH_OUTPUTS, outputs)

    def forward(self, x: Tensor) -> Tensor:
        # Each member's features stay next to each other in memory, so the kernels read them without a copy.
        chosen = x.flatten(1).index_select(1, self.features.flatten())
        return self.head(self.members(chosen.unflatten(1, self.features.shape).transpose(0, 1)))


class RoutedImages(nn.Module):
    """A small convolutional net for each label, under a shared head."""

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        members: int,
        hidden: Sequence[int],
        activation: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        channels, height, width = shape

        def member() -> nn.Module:
            first = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
            second = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
            dense = mlp(16 * (height // 2) * (width // 2), *hidden, activation=activation, dropout=dropout)
            return nn.Sequential(*first, *second, *dense, *_between(activation, dropout))

        self.members = Routed([member() for _ in range(members)])
        self.head = nn.Linear(hidden[-1], outputs)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.members(x, labels))


def plain_member(
    options: ModelConfig, shape: Sequence[int], outputs: int, knots: Knots | None, embedded: Mapping[int, int] | None
) -> nn.Module:
    """An MLP from B x shape to B x outputs."""
    first: list[nn.Module] = [nn.Flatten()] if len(shape) > 1 else []
    width = math.prod(shape)
    if options.bins and knots is not None:
        embedding = PiecewiseLinear(knots, options.bins)
        first, width = [embedding], embedding.width
    if embedded:
        categories = CategoryEmbedding(width, embedded)
        first, width = [*first, categories], categories.width
    dense = mlp(width, *options.hidden, outputs, activation=options.activation, dropout=options.dropout)
    return nn.Sequential(*first, *dense)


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
        return Branches(shape, outputs, members, options.hidden, options.activation, options.dropout)
    if options.name == "routed" and len(shape) == 3:
        return RoutedImages(shape, outputs, members, options.hidden, options.activation, options.dropout)
    container = Routed if options.name == "routed" else Ensemble
    return container([plain_member(options, shape, outputs, knots, embedded) for _ in range(members)])
