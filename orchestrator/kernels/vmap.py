"""The general kernel: one member's own forward, run under vmap on all the members' weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.compat.autograd import StopRecomputation, outside_vmap
from orchestrator.compat.functions import checkpoint_steps, intercepted
from orchestrator.compat.tensors import without_modes
from orchestrator.kernels import custom_function
from orchestrator.kernels.columns import columns
from orchestrator.kernels.interface import Kernel, KernelContext, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.kernels.rules import OperatorRules, vmapped
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.members.signature import Unfusable
from orchestrator.members.stand_in import StandIn
from orchestrator.watch import recording
from orchestrator.watch.ledger import Ledger


class VmapKernel(Kernel):
    description = "vmap of its own forward"

    def __init__(self, members: KernelContext) -> None:
        self._members, template = members, members.template
        constants = enumerate(template.constant, len(template.trainable))
        self._buffers = [k for k, tensor in constants if not isinstance(tensor, nn.Parameter)]

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        return cls(members) if chain is None and not members.stack.weights.ragged else None

    def suits(self, call: Call, layout: Layout) -> bool:
        return layout.starts is None

    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Any:
        members, tensors = self._members, columns(mask, layout.index)
        buffers = {members.stack.weights.columns[k]: tensors[k] for k in self._buffers}
        gathered = {} if layout.index is None else buffers
        before = Ledger(() if gathered else buffers, random=False)
        try:
            output = run(members.stand_in, tensors, call, layout, members.own_memory, mask.gate if mask.gated else None)
        except StopRecomputation:  # a checkpoint has all that it needs, and in the loop the buffers have moved again
            _write_back(gathered, layout)
            raise
        except BaseException:  # the loop will start afresh
            before.undo()
            raise
        _write_back(gathered, layout)
        if layout.joined:
            mask.note_copies()
        return mask.guarded(
            output, partial(_gather_again, {} if members.template.member.training else gathered, layout)
        )


def _write_back(gathered: dict[Tensor, Tensor], layout: Layout) -> None:
    """`gathered` has, by their columns, the copies of buffers that the members have been given."""
    for column, moved in gathered.items():
        if layout.blocks is None:
            column.data[layout.index] = moved.detach()
            continue
        called = layout.blocks.counts > 0  # all of a member's blocks have computed the same
        if (healthy := recording.healthy()) is not None:
            called &= healthy
        own = moved.detach().index_select(0, layout.blocks.first)
        torch.where(trees.by_row(called, column), own, column, out=column.data)


def _gather_again(gathered: dict[Tensor, Tensor], layout: Any) -> None:
    """In eval mode, a BatchNorm's backward reads its statistics as they are then."""
    for column, copy in gathered.items():
        copy.data.copy_(column.index_select(0, layout.index))


@dataclass
class _Member:
    """The member that runs for its whole group."""

    stand_in: StandIn
    tensors: list[Tensor]
    own_memory: bool
    options: custom_function.Options
    has_function: bool = False

    @contextmanager
    def running(self, batch: OperatorRules) -> Iterator[None]:
        batch.own_memory = self.own_memory
        handlers = intercepted(partial(self._apply, batch), partial(self._checkpoint, batch))
        with self.stand_in.holding(self.tensors), handlers, batch:
            yield

    def _apply(self, batch: OperatorRules, function: Any, *args: Any, **kwargs: Any) -> Any:
        self.has_function = True
        return custom_function.apply(batch, self.options, function, *args, **kwargs)

    def _checkpoint(
        self, batch: OperatorRules, function: Any, args: Any, kwargs: Any, keep_draws: bool, has_contexts: bool
    ) -> Iterator[None]:
        """`checkpoint` calls `function` between two steps of this. The backward calls it again, in a new vmap."""
        if has_contexts:
            raise Unfusable("uses activation checkpointing with a context_fn")
        with recording.paused():
            layout, start, drew = batch.layout, RandomState(), False

        def again(*_: Tensor) -> None:
            now = RandomState() if drew else None
            try:
                if drew:  # only then, because a step that sets the state cannot be recorded
                    start.restore()
                with outside_vmap(), vmapped(layout) as batch, self.running(batch):
                    function(*args, **kwargs)
            finally:
                if now is not None:
                    now.restore()

        inputs = [batch.open(tensor) for tensor in trees.tensors(args)]
        with outside_vmap(), intercepted(), without_modes():
            next(steps := checkpoint_steps(again, inputs))
        with closing(steps):
            yield
            with recording.paused():
                drew = keep_draws and start.torch_moved()
            next(steps, None)


def run(
    stand_in: StandIn,
    tensors: Sequence[Tensor],
    call: Call,
    layout: Layout,
    own_memory: bool = False,
    gate: Callable[[Tensor], Tensor] | None = None,
    checking: bool = False,
) -> Any:
    """The outputs of `layout.size` members, whose parameters and buffers are `tensors`, with the members on axis 0."""
    gated: set[int] = set()

    def through_gate(tensor: Tensor, split: bool) -> Tensor:
        if gate is not None and tensor.requires_grad:
            tensor = gate(tensor if split else tensor.expand(layout.size, *tensor.shape))
            gated.add(id(tensor))
        return tensor

    per_member, shared = (call.args, call.kwargs) if call.split else ((), (call.args, call.kwargs))
    per_member = trees.map_once(partial(through_gate, split=True), per_member)
    shared = trees.map_once(partial(through_gate, split=False), shared)
    with vmapped(layout) as batch:
        shared = trees.map_once(lambda tensor: batch.close(tensor) if id(tensor) in gated else tensor, shared)
        args, kwargs = (trees.map_once(batch.close, per_member), shared) if call.split else shared
        member = _Member(stand_in, list(map(batch.close, tensors)), own_memory, custom_function.Options(gate, checking))
        with member.running(batch):
            output = stand_in.module(*args, **kwargs)
        leaves, spec = trees.flatten(output)
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
            raise Unfusable("returns something other than tensors, or tuples and dicts of them")
        leaves = [None if leaf is None else batch.open(leaf) for leaf in leaves]
    if member.has_function and gate is not None and len(leaves) > 1:
        raise Unfusable("uses a custom autograd.Function, and has several outputs that the loss may use for only some")
    # A copy, as torch.stack makes: the result may be edited in place, and may so far be a weight or an input.
    return trees.unflatten([None if leaf is None else _fresh(leaf) for leaf in leaves], spec)


def _fresh(tensor: Tensor) -> Tensor:
    contiguous = tensor.contiguous()
    return tensor.clone() if contiguous is tensor else contiguous
