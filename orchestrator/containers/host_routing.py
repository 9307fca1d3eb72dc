"""A Routed call that reads its labels on the host, so that each member is given exactly its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.containers import reference
from orchestrator.containers.execution import Execution
from orchestrator.containers.labels import Routes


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


def route(
    engine: Execution, members: Sequence[nn.Module], inputs: Sequence[Tensor], routes: Routes, overlap: str
) -> Any:
    """Inputs with fewer rows than `routes` are repeated."""
    total, size = len(routes.first), len(members)
    owners, rows, weights = _by_member(routes, size)
    if not len(rows):
        return reference.zeros_for(members[0], [x.new_empty(total, *x.shape[1:]) for x in inputs])
    counts = np.bincount(owners.cpu().numpy(), minlength=size)
    sources = rows if len(inputs[0]) == total else rows % len(inputs[0])
    output = engine.routed(members, [x.index_select(0, sources) for x in inputs], counts)
    if weights is None and len(rows) == total:
        back = torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
        return trees.map_tensors(lambda leaf: leaf.index_select(0, back), output)
    if weights is not None and overlap == "last":
        highest = owners.new_zeros(total).scatter_reduce_(0, rows, owners, "amax")
        kept = (owners == highest[rows]).nonzero().squeeze(1)
        output, rows, weights = trees.map_tensors(lambda leaf: leaf[kept], output), rows[kept], weights[kept]

    def write_back(leaf: Tensor) -> Tensor:
        terms = leaf if weights is None else reference.weighted(leaf, weights)
        y = terms.new_zeros(total, *leaf.shape[1:]).index_add_(0, rows, terms)
        if weights is not None and overlap == "mean":
            return y / reference.per_row(reference.labels_per_row(routes, size).clamp(min=1), y)
        return y

    return trees.map_tensors(write_back, output)


def _by_member(routes: Routes, size: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The member, the row and the weight of each call of a member on a row, sorted by member and then by row."""
    labels, weights = routes.labels, routes.weights
    if labels is None:
        owners, rows = routes.first.t().nonzero(as_tuple=True)
        return owners, rows, routes.first[rows, owners]
    owners, order = labels.flatten().sort(stable=True)
    if routes.spare:
        used = int(torch.searchsorted(owners, size))
        owners, order = owners[:used], order[:used]
    if weights is None:
        return owners, order, None
    return owners, order // labels.shape[1], weights.flatten().index_select(0, order)
