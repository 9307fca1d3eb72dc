"""Picking members' rows out of rows that are sorted by member, and putting outputs back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees


def _positions(counts: np.ndarray, members: np.ndarray) -> Tensor:
    """Where the rows of `members`, in that order, lie among rows sorted by member."""
    own, starts = counts[members], np.cumsum(counts) - counts
    return torch.from_numpy(np.repeat(starts[members] - (np.cumsum(own) - own), own) + np.arange(own.sum()))


def rows_of(rows: Sequence[Tensor], counts: np.ndarray, members: np.ndarray) -> Sequence[Tensor]:
    """The rows of `members`, which are in rising order."""
    total = int(counts[members].sum())
    if total == len(rows[0]):
        return rows
    if counts[members[0] : members[-1] + 1].sum() == total:
        return [x.narrow(0, int(counts[: members[0]].sum()), total) for x in rows]
    index = _positions(counts, members)
    return [x.index_select(0, index.to(x.device)) for x in rows]


def in_sorted_order(output: Any, served: np.ndarray, counts: np.ndarray) -> Any:
    """`output` has the rows of the members `served`, in that order; put them in the order of the members."""
    index = _positions(counts, served).argsort()
    return trees.map_tensors(lambda leaf: leaf.index_select(0, index.to(leaf.device)), output)
