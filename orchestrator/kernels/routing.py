"""Running chains on the CPU, without the compiled kernel, on rows that are spread unevenly over the members.

Padding every member to the largest label costs M x B under skew, and gathering weights for fixed blocks copies them
all. So there are two passes. Each member's first rows go through the stack as it lies, with nothing gathered; what is
left of the large labels goes in blocks, with gathered weights. The sizes of both are chosen from the counts.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.kernels.interface import Layout

# Costs in units of one row through one member.
_IN_PLACE_COST = 8  # reading a member's weights and writing its gradient
_GATHERED_COST = 40  # the same with a gather and a scatter
_PASS_OVERHEAD = 3_000_000  # a pass's fixed cost, in multiply-adds
_LOOP_OVERHEAD = 3_000_000  # the loop's fixed cost for each member that has rows
_MAX_PADDING = 4  # slots per row present
_SIZES = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096])


class Shape(NamedTuple):
    first: int  # rows per member in the pass that gathers nothing; 0 for no such pass
    block: int  # rows per block in the other pass; 0 for no such pass
    cost: float


def choose(counts: np.ndarray, width: int) -> Shape:
    members, total, most = len(counts), int(counts.sum()), int(counts.max())
    firsts = np.concatenate([[0], _SIZES[most > _SIZES], [most]])
    firsts = firsts[firsts * members <= _MAX_PADDING * total]
    blocks = _SIZES[: np.searchsorted(_SIZES, most) + 1]
    values, repeats = np.unique(counts, return_counts=True)
    left = np.maximum(values - firsts[:, None], 0)
    block_counts = -(-left[:, None, :] // blocks[:, None]) @ repeats  # firsts x blocks
    overhead = _PASS_OVERHEAD / max(width, 1)
    cost = block_counts * (blocks + _GATHERED_COST) + (block_counts > 0) * overhead
    cost += np.where(firsts > 0, members * (firsts + _IN_PLACE_COST) + overhead, members * _IN_PLACE_COST / 4)[:, None]
    f, b = np.unravel_index(cost.argmin(), cost.shape)
    return Shape(int(firsts[f]), int(blocks[b]) if block_counts[f, b] else 0, float(cost[f, b]))


def beats_the_loop(shape: Shape, counts: np.ndarray, width: int) -> bool:
    loop = counts.sum() + np.count_nonzero(counts) * (_IN_PLACE_COST + _LOOP_OVERHEAD / max(width, 1))
    return bool(shape.cost < loop)


def run(compute: Callable[[Tensor, Layout], Tensor], x: Tensor, counts: np.ndarray, shape: Shape) -> Tensor:
    """`x` is rows x features, sorted by member; the result is in the same order. `compute` runs one pass."""
    members, total = len(counts), len(x)
    if (counts == shape.first).all():
        return compute(x.unflatten(0, (members, shape.first)), Layout(members)).flatten(0, 1)
    starts = np.cumsum(counts) - counts
    owner = np.repeat(np.arange(members), counts)
    rank = np.arange(total) - starts[owner]

    block_counts = -(-np.maximum(counts - shape.first, 0) // max(shape.block, 1))
    block_owner = np.repeat(np.arange(members), block_counts)
    overflow = members * shape.first + (np.cumsum(block_counts) - block_counts) * shape.block - shape.first
    slot = np.where(rank < shape.first, owner * shape.first, overflow[owner]) + rank

    # An empty slot repeats a row of its own member, so that nothing but that member's rows can make it NaN.
    # A member with no row reads an extra row of zeros, which keeps its weights out of the input's gradient.
    filler = np.where(counts > 0, starts, total)
    source = np.concatenate([np.repeat(filler, shape.first), np.repeat(filler[block_owner], shape.block)])
    source[slot] = np.arange(total)
    if shape.first and not counts.all():
        x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(x.device)

    outputs = []
    for part, index in zip(np.split(source, [members * shape.first]), (None, block_owner)):
        if len(part):
            layout = Layout(members) if index is None else Layout(len(index), on_device(index))
            blocks = x.index_select(0, on_device(part)).view(layout.size, -1, x.shape[-1])
            outputs.append(compute(blocks, layout).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, on_device(slot))
