"""A Routed call with fixed shapes and no read of the labels on the host, so that it can be recorded.

Each row has a fixed number of *slots*, one for each label that it may have. A slot that is not used gets the label M,
which sorts it after every member's rows, where no kernel computes it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator import recording, trees
from orchestrator.analysis.signature import Unfusable
from orchestrator.containers import reference
from orchestrator.containers.local import LocalExecution
from orchestrator.containers.ragged import RoutingPlan

# A slot for every member on every row is cheap up to so many multiply-adds.
_DENSE_WORK = {"cpu": 5e7, "cuda": 4e9}


def route(
    engine: LocalExecution, members: Sequence[nn.Module], inputs: Sequence[Tensor], labels: Tensor, overlap: str
) -> Any:
    """The output, or NotImplemented if these members need the labels on the host."""
    rows, size = len(labels), len(members)
    bound = 1 if labels.dim() == 1 else _most_labels(labels)
    slots = size if bound is None else bound
    if not rows * slots:
        return NotImplemented
    with recording.paused():  # it only chooses between two exact ways
        used = int(labels.count_nonzero()) / (rows * slots) if labels.dim() == 2 and labels.is_cpu else 1.0
    plans = engine.device_plans(members, inputs, rows * slots, used)
    if not plans:
        return NotImplemented
    if bound is None and rows * size * max(plan.work for plan in plans) > _DENSE_WORK.get(labels.device.type, 0):
        recording.refuse(
            "gives a Routed container B x M weights with no known bound on the labels of a row. Pass them as an "
            "argument of the step, or make them with scatter from a topk"
        )
        return NotImplemented
    try:
        if labels.dim() == 1:
            # A replay on a GPU goes on after a bad label, although it changes no weight.
            return _run(
                plans, inputs, labels if recording.healthy() is None else labels.clamp(0, size - 1), size, False
            )
        return _weighted(plans, inputs, labels, slots, overlap)
    except Unfusable:
        return NotImplemented


def _most_labels(weights: Tensor) -> int | None:
    listener = recording.active()
    if listener is not None:
        return listener.nonzeros_per_row(weights)
    return int((weights != 0).sum(1).max()) if len(weights) else 0


def _run(plans: Sequence[RoutingPlan], inputs: Sequence[Tensor], labels: Tensor, size: int, spare: bool) -> Any:
    """Rows with the label `size` get zeros."""
    outputs = []
    for plan in plans:
        group, own = plan.group, labels
        members = group.stack.weights.size
        partial = len(group.members) != size or group.stack_rows is not None
        if partial:
            table = np.full(size + 1, members)
            table[group.members] = np.arange(members) if group.stack_rows is None else group.stack_rows
            own = group.on_device(table).index_select(0, labels)
        ordered, order = own.sort(stable=True)
        numbers = torch.arange(max(len(own), members + 1), device=own.device)
        starts = torch.searchsorted(ordered, numbers[: members + 1])
        back = torch.empty_like(order).scatter_(0, order, numbers[: len(own)])
        output = plan.run([x.index_select(0, order) for x in inputs], starts, spare or partial)
        output = trees.map_tensors(lambda leaf, back=back: leaf.index_select(0, back), output)  # type: ignore[misc]
        outputs.append(_only(output, own < members) if spare or partial else output)
    return outputs[0] if len(outputs) == 1 else trees.combine(lambda leaves: sum(leaves[1:], leaves[0]), outputs)


def _only(output: Any, kept: Tensor) -> Any:
    """Zeros in the other rows. A product with the mask would let a NaN through."""
    return trees.map_tensors(lambda leaf: leaf.masked_fill(~kept.view(-1, *[1] * (leaf.dim() - 1)), 0), output)


def _weighted(plans: Sequence[RoutingPlan], inputs: Sequence[Tensor], weights: Tensor, slots: int, overlap: str) -> Any:
    rows, size = weights.shape
    if slots == size:
        chosen = torch.arange(size, device=weights.device).expand(rows, size)
    else:
        chosen = (weights != 0).float().topk(slots, 1).indices.sort(1).values
        weights = weights.gather(1, chosen)
    called = weights != 0
    repeated = [x.unsqueeze(1).expand(rows, slots, *x.shape[1:]).flatten(0, 1) for x in inputs]
    output = _run(plans, repeated, torch.where(called, chosen, size).flatten(), size, True)
    if overlap == "last":
        output = _only(output, (chosen == torch.where(called, chosen, -1).amax(1, keepdim=True)).flatten())

    def combined(leaf: Tensor) -> Tensor:
        terms = reference.weighted(leaf, weights.flatten())
        y = terms.unflatten(0, (rows, slots)).sum(1).to(terms.dtype)
        return y / reference.per_row(called.sum(1).clamp(min=1), y) if overlap == "mean" else y

    return trees.map_tensors(combined, output)
