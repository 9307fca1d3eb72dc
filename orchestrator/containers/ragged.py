"""Running a group on rows that are sorted by member and spread unevenly, and choosing how.

There are two ways, both exact. A kernel takes each member's own rows: a chain's C or Triton kernel, or grouped
products (kernels/grouped.py). Anything else that treats rows independently goes in padded blocks (kernels/blocks.py).
Both need only the shapes, so they also serve when the labels stay on the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.containers import reference
from orchestrator.containers.group import Group, compute
from orchestrator.kernels import blocks
from orchestrator.kernels.interface import Compute, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain, Linear
from orchestrator.members.rows import RowFacts
from orchestrator.members.signature import Slower, Unfusable
from orchestrator.watch import recording

MOST_DEVICE_GROUPS = 4  # each one makes room for all the rows
_TOO_WIDE = "is so wide that padding its rows would cost more than batching saves"
_TOO_FEW = "has too few look-alikes with rows for batching to repay its padding"
_BLOCK_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096])
# A training step's costs on a CPU, in multiply-adds of the forward.
_GATHER_COST = 30  # of one weight, for one block
_LOOP_OPERATOR, _VMAP_OPERATOR = 250_000, 700_000  # of calling one operator
_ROUTING_COST = 3_000_000  # of cutting the blocks
_BATCHED, _BATCHED_CONVOLUTION = 1.3, 1.4  # how much slower the arithmetic is than in the loop
_PADDED, _REPLAY_SAVES = 1.3, 0.5  # blocks over their own rows; the share of the calls' cost that a replay saves
_FEWEST_EVEN, _MOST_EVEN = 8, 1.15  # members, and padded rows over real ones, for one block each to beat the loop
_CONVOLUTION_CALLS = 3  # how much more the operators of a convolutional member cost to call


class RowLoad(NamedTuple):
    rows: int
    counts: np.ndarray | None  # for each member of the group; None if they stay on the device
    used: float = 1.0  # the share of the rows that belong to a member; the others are unused slots


@dataclass
class RoutingPlan:
    group: Group
    chain: Chain | None
    description: str
    work: float  # the cost of a row that belongs to nobody
    kernel: Compute | None = None  # one that takes each member's own rows
    block: int = 0
    fewest_rows: int = 1
    layout: Layout | None = None  # for which grouped products were chosen

    def run_counted(self, rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        """`counts` are the group's members' rows."""
        if self.group.stack_rows is not None:
            own, counts = counts, np.zeros(self.group.stack.weights.size, counts.dtype)
            counts[self.group.stack_rows] = own
        starts = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, out=starts[1:])
        return self.run(rows, torch.from_numpy(starts).to(rows[0].device), False, counts)

    def run(self, rows: Sequence[Tensor], starts: Tensor, spare: bool, counts: np.ndarray | None = None) -> Any:
        """`starts` are by row of the stack. If `spare`, rows may follow the last member's, with any result."""
        if self.chain is not None:
            x = rows[0].flatten(1) if self.chain.flatten else rows[0]
            if x.dim() > 2:  # a chain takes the further axes as more rows
                inner = x.shape[1:-1].numel()
                y = self.run([x.flatten(0, -2)], starts * inner, spare, None if counts is None else counts * inner)
                return y.view(*x.shape[:-1], y.shape[-1])
            rows = [x]
        mask = GradMask(self.group.stack, routed=starts[1:] > starts[:-1])
        if self.kernel is not None:
            size, most = (len(starts) - 1, 0) if self.layout is None else (self.layout.size, self.layout.most)
            return compute(self.kernel, Call(tuple(rows), {}, True), Layout(size, None, starts, most, spare), mask)
        if self.fewest_rows > 1 and counts is None:
            recording.validate(starts.diff(), _has_lone_row, partial(_refuse_lone_row, self.group))
        count = None if counts is None else int((-(-counts // self.block)).sum())
        cut = blocks.cut(starts, len(rows[0]), self.block, count)
        call, layout = Call(tuple(map(cut.gather, rows)), {}, True), Layout(len(cut.owner), cut.owner, blocks=cut)
        if self.chain is not None and counts is not None and counts.min() > 0 and count == len(counts):
            layout = Layout(count)  # a block for each member, so that no weights are gathered
        kernel = self.group.kernels.choose(self.chain, call, layout)
        assert kernel is not None
        return trees.map_tensors(cut.scatter, compute(kernel, call, layout, mask))


def _has_lone_row(sizes: Tensor) -> Tensor:
    return (sizes == 1).any()


def _refuse_lone_row(group: Group, sizes: Tensor) -> None:
    for row in (sizes == 1).nonzero()[:1, 0].tolist():
        position = row if group.stack_rows is None else group.stack_rows.tolist().index(row)
        raise reference.lone_row_error(group.members[position])


def plan(
    group: Group, chain: Chain | None, rows: Sequence[Tensor], load: RowLoad, forced: bool
) -> RoutingPlan | Unfusable:
    """How to run the group, or why it cannot take padding, or why that would not pay."""
    weights = group.stack.weights
    if group.stack_rows is not None and (np.diff(group.stack_rows) < 0).any():
        return Unfusable("is in another container's stack, in another order")
    if chain is not None:
        return _plan_chain(group, chain, rows[0], load, forced)
    facts = "differs in width from the others" if weights.ragged else group.row_facts(rows)
    if isinstance(facts, str):
        return Unfusable(facts)
    if facts.linears is not None and not group.rates:
        layout = _own_rows(group, load, rows[0])
        if (how := group.grouped_products.description(facts.linears, layout, load.rows)) is not None:
            how += ", on each member's own rows"
            return RoutingPlan(group, None, how, facts.work, group.grouped_products, layout=layout)
    if load.counts is not None and facts.fewest_rows > 1 and (load.counts == 1).any():
        return Unfusable("has a BatchNorm, which cannot train on one row")
    block = _block_size(facts, weights.width, len(group.members), load, must_pay=rows[0].is_cpu and not forced)
    if block is None:
        return Slower(_TOO_FEW)
    description = "vmap of its own forward, on blocks of rows"
    return RoutingPlan(group, None, description, facts.work, block=block, fewest_rows=facts.fewest_rows)


def _own_rows(group: Group, load: RowLoad, stand_in: Tensor) -> Layout:
    """To ask the kernels about, before the rows have been sorted."""
    busy = min(len(group.members), load.rows) if load.counts is None else int(np.count_nonzero(load.counts))
    return Layout(busy, None, stand_in, load.rows if load.counts is None else int(load.counts.max()))


def _plan_chain(group: Group, chain: Chain, x: Tensor, load: RowLoad, forced: bool) -> RoutingPlan | Unfusable:
    weights, counts = group.stack.weights, load.counts
    first = weights.columns[next(step.weight for step in chain.steps if isinstance(step, Linear))]
    x = x.flatten(1) if chain.flatten else x
    typed = x.dtype == first.dtype or torch.is_autocast_enabled(x.device.type)
    if x.dim() < 2 or x.shape[-1] != first.shape[2] or not typed or x.device != first.device:
        return Unfusable("is given an input that does not fit its first layer")  # the loop will say what is wrong
    inner = x.shape[1:-1].numel()
    load = RowLoad(load.rows * inner, None if counts is None else counts * inner, load.used)
    sample = x.reshape(-1, x.shape[-1])[:1] if x.dim() > 2 else x[:1]
    own_rows = _own_rows(group, load, sample)
    kernel = group.kernels.choose(chain, Call((sample.expand(load.rows, -1),), {}, True), own_rows)
    if kernel is not None:
        return RoutingPlan(group, chain, f"{kernel.description}, on each member's own rows", 16 * x.shape[-1], kernel)
    kernel = group.kernels.choose(chain, Call((sample[None],), {}, True), Layout(1, sample))
    assert kernel is not None
    facts = RowFacts(weights.width, len(chain.steps), False, 1)
    must_pay = x.is_cpu and not forced
    if block := _even_block(group, load) or _block_size(facts, weights.width, len(group.members), load, must_pay):
        return RoutingPlan(group, chain, f"{kernel.description} on blocks of rows", weights.width, block=block)
    return Slower(_TOO_WIDE)


def _even_block(group: Group, load: RowLoad) -> int | None:
    """The rows of the busiest member, if all the others have nearly as many."""
    counts = load.counts
    if counts is None or group.stack_rows is not None or len(counts) < _FEWEST_EVEN or counts.min() == 0:
        return None
    return int(counts.max()) if counts.max() * len(counts) <= _MOST_EVEN * counts.sum() else None


def _block_size(facts: RowFacts, width: int, members: int, load: RowLoad, must_pay: bool) -> int | None:
    """The cheapest number of rows for a block, or None if that `must_pay` and would not beat the loop on a CPU."""
    busy = min(members, load.rows) if load.counts is None else np.count_nonzero(load.counts)
    operators = facts.operators * (_CONVOLUTION_CALLS if facts.convolves else 1)
    loop = load.used * load.rows * facts.work + busy * (operators * _LOOP_OPERATOR + _GATHER_COST / 4 * width)
    calls, row = (
        _ROUTING_COST + operators * _VMAP_OPERATOR,
        facts.work * (_BATCHED_CONVOLUTION if facts.convolves else _BATCHED),
    )
    budget = loop - calls if must_pay else math.inf
    if load.counts is None:  # the loop would keep the whole step from being replayed
        budget += _ROUTING_COST + _REPLAY_SAVES * calls
    if must_pay and load.used < 1:  # an eager step would read the labels, and leave the unused slots out
        budget = min(
            budget, _PADDED * (load.used * load.rows * row + busy * _GATHER_COST * width) + _REPLAY_SAVES * calls
        )
    if load.rows * row + busy * _GATHER_COST * width >= budget:  # even with no padding; the search would be felt too
        return None
    if load.counts is None:
        counts = np.array([blocks.most_blocks(load.rows, members, size) for size in _BLOCK_SIZES.tolist()])
    else:
        values, repeats = np.unique(load.counts[load.counts > 0], return_counts=True)
        counts = -(-values // _BLOCK_SIZES[:, None]) @ repeats
    costs = counts * (_BLOCK_SIZES * row + _GATHER_COST * width)
    return int(_BLOCK_SIZES[costs.argmin()]) if costs.min() < budget else None
