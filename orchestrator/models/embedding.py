"""Embeddings of a table's columns: a piecewise-linear one for numbers, and a learnt one for many categories.

A plain MLP finds sharp changes in one column hard to learn, which is where boosted trees beat it. Giving it one ramp
for each interval of the column makes any such change a linear function of its input (Gorishniy, Rubachev and Babenko,
arXiv 2203.05556). That embedding has no parameter: the member's first layer holds a vector for each ramp.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.models.config import MAX_BINS

_CATEGORY_WIDTH = 16
Knots = Sequence[Sequence[float]]


def learn_knots(x: Tensor, categorical: Collection[int] = ()) -> list[list[float]]:
    """For each column of the training rows `x` (B x features), the ends of up to MAX_BINS intervals.

    A column with two values or fewer, such as a category's indicator, has none. Nor have the `categorical` ones.
    """
    knots = []
    for n, column in enumerate(x.t()):
        # A ramp between two values that differ by rounding alone, as sines of whole turns do, would magnify it.
        values, counts = np.unique(column.numpy().round(4), return_counts=True)
        if len(values) > MAX_BINS + 1:
            # With plain quantiles, a value that most rows share would take nearly all the intervals.
            shares = np.sqrt(counts).cumsum()
            places = shares.searchsorted(np.linspace(0, shares[-1], MAX_BINS + 1))
            values = values[np.unique(places)]
        knots.append(values.tolist() if len(values) > 2 and n not in categorical else [])
    return knots


def embedded_width(knots: Knots, bins: int) -> int:
    return sum(1 + min(bins, max(0, len(own) - 1)) for own in knots)


class PiecewiseLinear(nn.Module):
    """From B x features to B x `width`: the features themselves, then up to `bins` ramps for each that has knots."""

    def __init__(self, knots: Knots, bins: int) -> None:
        super().__init__()
        columns: list[int] = []
        starts: list[float] = []
        ends: list[float] = []
        heights: list[float] = []
        for column, own in enumerate(knots):
            count = min(bins, len(own) - 1)
            if count > 0:
                edges = [own[round(n * (len(own) - 1) / count)] for n in range(count + 1)]
                columns += [column] * count
                starts += edges[:-1]
                ends += edges[1:]
                # A column's ramps rise together. Left at full height, they would outweigh the other columns.
                heights += [4 / count**0.5] * count
        self.width = embedded_width(knots, bins)
        # Arithmetic on the meta device, where a model is sized, would import Dynamo.
        low, high = torch.tensor([starts, ends], device="cpu")
        self.columns = nn.Buffer(torch.tensor(columns, dtype=torch.long))
        self.starts = nn.Buffer(low.clone())
        self.lengths = nn.Buffer(high - low)
        self.heights = nn.Buffer(torch.tensor(heights))

    def forward(self, x: Tensor) -> Tensor:
        ramps = ((x.index_select(-1, self.columns) - self.starts) / self.lengths).clamp(0, 1)
        # Each ramp is 0 at the column's centre. One in a tail then gets a gradient only from the few rows that reach
        # it, and not the noise of all the others.
        at_centre = (-self.starts / self.lengths).clamp(0, 1)
        return torch.cat([x, (ramps - at_centre) * self.heights], -1)


class CategoryEmbedding(nn.Module):
    """From B x `inputs` to B x `width`: each input in `counts`, a category's number from 1, becomes a learnt vector.

    The number 0 stands for a missing or unknown category, and gives zeros.
    """

    def __init__(self, inputs: int, counts: Mapping[int, int]) -> None:
        super().__init__()
        *offsets, total = itertools.accumulate((count + 1 for count in counts.values()), initial=0)
        self.width, self.vectors = inputs + (_CATEGORY_WIDTH - 1) * len(counts), nn.Embedding(total, _CATEGORY_WIDTH)
        nn.init.normal_(self.vectors.weight, std=1 / _CATEGORY_WIDTH**0.5)  # as long as a one-hot vector
        self.columns = nn.Buffer(torch.tensor(list(counts)))
        self.others = nn.Buffer(torch.tensor([n for n in range(inputs) if n not in counts], dtype=torch.long))
        self.offsets = nn.Buffer(torch.tensor(offsets))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.index_select(1, self.columns).long()
        vectors = self.vectors(numbers + self.offsets) * (numbers > 0).unsqueeze(2)
        return torch.cat([x.index_select(1, self.others), vectors.flatten(1)], 1)
