"""Rows that are sorted by member, as blocks of equal size, with fixed shapes and no read on the host.

    rows     a a a a a | b | d d           (member c has none)
    blocks   [a a a] [a a a'] [b b' b'] [d d d'] [d' d' d']

An empty slot (') repeats a row of the block's own member, so that nothing but that member's rows can make it NaN.
Spare blocks go to the last member that has rows. Whatever the labels, N rows need at most N / R + M blocks of R.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees


class Blocks(NamedTuple):
    owner: Tensor  # blocks: each one's member
    source: Tensor  # blocks x R: the row that each slot reads
    real: Tensor  # blocks x R: False for a slot that only repeats a row
    slot: Tensor  # N: where each row's result is
    counts: Tensor  # M: each member's rows
    first: Tensor  # M: each member's first block, if it has one

    def gather(self, rows: Tensor) -> Tensor:
        """N x ... as blocks x R x ..."""
        return rows.index_select(0, self.source.view(-1)).unflatten(0, self.source.shape)

    def scatter(self, blocks: Tensor) -> Tensor:
        """The reverse of `gather`."""
        return blocks.flatten(0, 1).index_select(0, self.slot)


def most_blocks(rows: int, members: int, size: int) -> int:
    return max(1, (rows + min(members, rows) * (size - 1)) // size)


def cut(starts: Tensor, rows: int, size: int, count: int | None = None) -> Blocks:
    """Member m has the rows from `starts[m]` up to `starts[m + 1]`. `count` is the number of blocks, if it is known."""
    members = len(starts) - 1
    count = most_blocks(rows, members, size) if count is None else count
    numbers = torch.arange(max(count, size, rows), device=starts.device)
    counts = starts.diff()
    per_member = (counts + (size - 1)).div(size, rounding_mode="trunc")
    ends = per_member.cumsum(0)
    first = ends - per_member
    last_busy = torch.searchsorted(ends, ends[-1:])
    owner = torch.minimum(torch.searchsorted(ends, numbers[:count], right=True), last_busy)
    rank = torch.add(numbers[:size], (numbers[:count] - first.index_select(0, owner)).unsqueeze(1), alpha=size)
    real = rank < counts.index_select(0, owner).unsqueeze(1)
    source = starts.index_select(0, owner).unsqueeze(1) + rank * real
    # Rows after the last start belong to nobody. They get the first slot, and the caller ignores their results.
    member = torch.searchsorted(starts[1:-1], numbers[:rows], right=True)
    slot = (first * size - starts[:-1]).index_select(0, member) + numbers[:rows]
    return Blocks(owner, source, real, slot * (numbers[:rows] < starts[-1]), counts, first.clamp(max=count - 1))


def sum_by_owner(values: Tensor, owner: Tensor, members: int) -> Tensor:
    """blocks x ... as M x ..., in a fixed order. On a GPU `index_add` would round differently from run to run."""
    total = values.new_zeros(members, *values.shape[1:])
    return total.index_add_(0, owner, values) if values.is_cpu else total.index_put_((owner,), values, accumulate=True)


def sum_of_runs(values: Tensor, owner: Tensor, members: int) -> Tensor:
    """`sum_by_owner` for owners that are in order, which on a GPU saves sorting them. It has no second derivative."""
    starts = torch.searchsorted(owner, torch.arange(members + 1, device=owner.device))
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return torch.segment_reduce(wide, "sum", offsets=starts, unsafe=True).to(values.dtype)


def pick(values: Tensor, owner: Tensor) -> Tensor:
    """M x ... as blocks x ..., with `sum_by_owner` as its derivative."""
    return values.index_select(0, owner) if values.is_cpu else values[owner]


def without_spare(rows: Tensor, starts: Tensor) -> Tensor:
    """Zeros in the rows after the last member's, and in their gradient. A product with a mask would let NaN through."""
    spare = torch.arange(len(rows), device=rows.device) >= starts[-1]
    return rows.masked_fill(trees.by_row(spare, rows), 0)
