"""A piecewise-linear embedding of a table's numeric columns.

A plain MLP finds sharp changes in one column hard to learn, which is where boosted trees beat it. Giving it one ramp
for each interval of the column makes any such change a linear function of its input (Gorishniy, Rubachev and Babenko,
arXiv 2203.05556). The embedding has no parameter: the member's first layer holds a vector for each ramp.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.models.config import MAX_BINS


def learn_knots(x: Tensor) -> list[list[float]]:
    """For each column of the training rows `x` (B x features), the ends of up to MAX_BINS intervals.

    A column with two values or fewer, such as a category's indicator, has none.
    """
    knots = []
    for column in x.t():
        values, counts = np.unique(column.numpy(), return_counts=True)
        if len(values) > MAX_BINS + 1:
            # With plain quantiles, a value that most rows share would take nearly all the intervals.
            shares = np.sqrt(counts).cumsum()
            places = shares.searchsorted(np.linspace(0, shares[-1], MAX_BINS + 1))
            values = values[np.unique(places)]
        knots.append(values.tolist() if len(values) > 2 else [])
    return knots


def embedded_width(knots: Sequence[Sequence[float]], bins: int) -> int:
    return sum(1 + min(bins, max(0, len(own) - 1)) for own in knots)


class PiecewiseLinear(nn.Module):
    """From B x features to B x `width`: the features themselves, then up to `bins` ramps for each that has knots."""

    columns: Tensor
    starts: Tensor
    lengths: Tensor
    heights: Tensor

    def __init__(self, knots: Sequence[Sequence[float]], bins: int) -> None:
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
        low, high = torch.tensor(starts), torch.tensor(ends)
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.long))
        self.register_buffer("starts", low)
        self.register_buffer("lengths", high - low)
        self.register_buffer("heights", torch.tensor(heights))

    def forward(self, x: Tensor) -> Tensor:
        ramps = ((x.index_select(-1, self.columns) - self.starts) / self.lengths).clamp(0, 1)
        # Each ramp is 0 at the column's centre. One in a tail then gets a gradient only from the few rows that reach
        # it, and not the noise of all the others.
        at_centre = (-self.starts / self.lengths).clamp(0, 1)
        return torch.cat([x, (ramps - at_centre) * self.heights], -1)
