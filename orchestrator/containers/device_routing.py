"""A Routed call with fixed shapes and no read of the labels on the host, so that it can be recorded.

Each row has a fixed number of *slots*, one for each label that it may have. A slot that is not used gets the label M,
which sorts it after every member's rows, where no kernel computes it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.compat import settings
from orchestrator.containers import reference
from orchestrator.containers.labels import Routes
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.ragged import RoutingPlan
from orchestrator.errors import InputError
from orchestrator.kernels.triton_kernel import sorted_labels
from orchestrator.members.signature import Unfusable
from orchestrator.watch import recording

# A slot for every member on every row is cheap up to so many multiply-adds.
_DENSE_WORK = {"cpu": 5e7, "cuda": 4e9}
_SAMPLE_ROWS = 8
_PLACED_WORK = 1e4  # what sending a slot to the workers is taken to cost


def route(engine: Any, members: Sequence[nn.Module], inputs: Sequence[Tensor], routes: Routes, overlap: str) -> Any:
    """The output, or NotImplemented if these members need the labels on the host. The engine is local or placed.

    Inputs with fewer rows than `routes` are repeated.
    """
    size = len(members)
    if routes.labels is None:
        routes = as_slots(routes.first)
    labels = routes.first
    if not labels.numel():
        return NotImplemented
    plans: list[RoutingPlan] = []
    if isinstance(engine, LocalExecution):
        sample = _sample(inputs, routes, size)
        plans = engine.device_plans(members, sample, labels.numel(), _share_used(routes, size))
        if not plans:
            return NotImplemented
    work = max((plan.work for plan in plans), default=_PLACED_WORK)
    if routes.unbounded and labels.numel() * work > _DENSE_WORK.get(labels.device.type, 0):
        recording.refuse(
            "gives a Routed container B x M weights with no known bound on the labels of a row. Give it the top k "
            "indices, with weights=, or pass the weights as an argument of the step"
        )
        return NotImplemented
    if (
        routes.spare
        and routes.used is None  # a worker may well have no row
        and torch.is_grad_enabled()
        and any(x.requires_grad for x in trees.tensors((inputs, routes.weights)))
    ):
        if recording.active() is not None:
            recording.validate(labels, partial(_has_no_label, size), partial(_refuse_no_label, size))
        elif labels.is_cpu and _has_no_label(size, labels):
            return NotImplemented
    if recording.healthy() is not None:  # a replay on a GPU goes on after a bad label, although it changes no weight
        labels = labels.clamp(0, size if routes.spare else size - 1)
    if isinstance(engine, LocalExecution):
        try:
            output = _run(plans, inputs, labels, size, routes.spare)
        except Unfusable:
            return NotImplemented
    else:
        each = labels.shape[1:].numel()
        rows = [x if each == 1 else x.unsqueeze(1).expand(-1, each, *x.shape[1:]).flatten(0, 1) for x in inputs]
        output = engine.routed_slots(rows, labels.flatten())
    return output if routes.weights is None else combined(output, routes, size, overlap)


def _has_no_label(size: int, labels: Tensor) -> Tensor:
    return (labels == size).all()


def _refuse_no_label(size: int, labels: Tensor) -> None:
    if _has_no_label(size, labels):
        raise InputError(
            "No row of this batch has a label. In the loop the layers before the Routed container would get no "
            "gradient, and a recorded step cannot leave them out. Skip such a batch, or give it to `step.eager`."
        )


def _sample(inputs: Sequence[Tensor], routes: Routes, size: int) -> Sequence[Tensor]:
    """Rows to try the members on. One that goes to no member may hold what none can take, such as a token of -100."""
    if not routes.spare or all(x.is_floating_point() for x in inputs):
        return inputs
    with recording.paused():
        used = (routes.first != size).view(len(routes.first), -1).any(1)
        found, rows = used.float().topk(min(len(used), _SAMPLE_ROWS))
        rows = torch.where(found > 0, rows, rows[:1]) % len(inputs[0])
        return [x.index_select(0, rows) for x in inputs]


def _share_used(routes: Routes, size: int) -> float:
    """It only chooses between two exact ways, so a replay need not find it again."""
    labels = routes.first
    if routes.used is not None or not (routes.spare and labels.is_cpu):
        return routes.used or 1.0
    with recording.paused():
        return int((labels != size).sum()) / labels.numel()


def as_slots(gates: Tensor) -> Routes:
    """Gates as labels and weights."""
    (rows, size), bound = gates.shape, _most_labels(gates)
    if bound is None or bound == size:
        chosen = torch.arange(size, device=gates.device).expand(rows, size)
    else:
        chosen = (gates != 0).float().topk(bound, 1).indices.sort(1).values
        gates = gates.gather(1, chosen)
    return Routes(torch.where(gates != 0, chosen, size), gates, True, bound is None)


def _most_labels(weights: Tensor) -> int | None:
    listener = recording.active()
    if listener is not None:
        # A checkpoint's second forward must take the first one's way, and by then the recording may have ended.
        return None if settings.runs_python_around_operators() else listener.nonzeros_per_row(weights)
    return int((weights != 0).sum(1).max()) if len(weights) else 0


def _run(plans: Sequence[RoutingPlan], inputs: Sequence[Tensor], labels: Tensor, size: int, spare: bool) -> Any:
    """A row for each slot. Those with the label `size` get zeros."""
    shape, labels, outputs = labels.shape, labels.flatten(), []
    for plan in plans:
        group, own = plan.group, labels
        members = group.stack.weights.size
        some = len(group.members) != size or group.stack_rows is not None
        if some:
            table = np.full(size + 1, members)
            table[group.members] = np.arange(members) if group.stack_rows is None else group.stack_rows
            own = group.on_device(table).index_select(0, labels)
        order, back, starts = sorted_labels(own, members)
        output = plan.run([_rows_of_slots(x, order, back, shape) for x in inputs], starts, spare or some)
        output = trees.map_tensors(partial(_rows_of_slots, slots=back, back=order, shape=labels.shape), output)
        outputs.append(_only(output, own < members) if spare or some else output)
    return outputs[0] if len(outputs) == 1 else trees.combine(lambda leaves: sum(leaves[1:], leaves[0]), outputs)


def _rows_of_slots(x: Tensor, slots: Tensor, back: Tensor, shape: torch.Size) -> Tensor:
    """`slots` are an order of the flattened labels, whose shape is `shape`, and `back` is its reverse."""
    copies, each = shape[0] // len(x), shape[1:].numel()
    rows = slots if each == 1 else slots // each
    rows = rows if copies == 1 else rows % len(x)
    return x.index_select(0, rows) if x.is_cpu else _Gather.apply(x, rows, back, (copies, len(x), each))


class _Gather(torch.autograd.Function):
    """Torch's derivative adds with atomics, which is slow on a GPU, and sums in another order from run to run."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, back: Tensor, shape: tuple[int, int, int]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(back)
        ctx.shape = shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None:
            grad = grad.index_select(0, *ctx.saved_tensors)
            grad = grad if len(grad) == ctx.shape[1] else grad.unflatten(0, ctx.shape).sum((0, 2), dtype=grad.dtype)
        return grad, None, None, None


def _only(output: Any, kept: Tensor) -> Any:
    """Zeros in the other rows. A product with the mask would let a NaN through."""
    return trees.map_tensors(lambda leaf: leaf.masked_fill(~trees.by_row(kept, leaf), 0), output)


def combined(output: Any, routes: Routes, size: int, overlap: str) -> Any:
    """The weighted sum of each row's slots."""
    labels, weights = routes.first, routes.weights
    assert weights is not None
    if routes.spare:  # an unused slot's weight may be anything
        weights = weights.masked_fill(labels == size, 0)
    if overlap == "last":
        kept = labels == labels.masked_fill(labels == size, -1).amax(1, keepdim=True)
        output, weights = _only(output, kept.flatten()), weights.masked_fill(~kept, 0)

    def summed(leaf: Tensor) -> Tensor:
        if leaf.is_cpu and leaf.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            # As a product it needs no tensor of all the terms, forward or backward.
            y = weights.to(leaf).unsqueeze(1).bmm(leaf.reshape(*labels.shape, -1)).reshape(-1, *leaf.shape[1:])
        else:
            terms = reference.weighted(leaf, weights.flatten())
            y = terms.unflatten(0, labels.shape).sum(1).to(terms.dtype)
        if overlap == "mean":
            return y / reference.per_row(reference.labels_per_row(routes, size).clamp(min=1), y)
        return y

    return trees.map_tensors(summed, output)
