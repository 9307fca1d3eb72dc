"""The plain loops: what each container means, and what everything else is tested against."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.compat.modules import HOOKS, BatchNorm
from orchestrator.containers.labels import Routes
from orchestrator.errors import InputError
from orchestrator.members.call import Call
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.trial import Trial
from orchestrator.watch import recording
from orchestrator.watch.call import watched

MERGES = ("stack", "cat", "mean", "sum", "list")
OVERLAPS = ("sum", "mean", "last")


def call_member(member: nn.Module, i: int, call: Call, number: int) -> Any:
    try:
        return member(*((argument[i] for argument in call.args) if call.split else call.args), **call.kwargs)
    except Exception as error:
        error.add_note(f"Raised by member {number}.")
        raise


def merged(outputs: list[Any], merge: str, dim: int) -> Any:
    if merge == "list":
        return outputs

    def one(leaves: list[Tensor]) -> Tensor:
        if merge == "cat":
            return torch.cat(leaves, dim)
        odd = next((i for i, leaf in enumerate(leaves) if leaf.shape != leaves[0].shape), None)
        if odd is not None:
            raise InputError(
                f"merge={merge!r} needs outputs of one shape, but member 0 gave {tuple(leaves[0].shape)} and member "
                f'{odd} gave {tuple(leaves[odd].shape)}. Use merge="cat" or merge="list".'
            )
        return torch.stack(leaves, dim) if merge == "stack" else getattr(torch.stack(leaves), merge)(0)

    return trees.combine(one, outputs)


def call_on_rows(member: nn.Module, label: int, rows: Sequence[Tensor]) -> Any:
    count = len(rows[0])
    try:
        output = member(*rows)
    except Exception as error:
        normalises = any(isinstance(layer, BatchNorm) and layer.training for layer in member.modules())
        if isinstance(error, ValueError) and count == 1 and normalises:
            raise lone_row_error(label) from error
        error.add_note(f"Raised by the member of label {label}, on {count} rows.")
        raise
    for leaf in trees.tensors(output):
        require_rows(leaf, label, count)
    return output


def lone_row_error(label: int) -> InputError:
    return InputError(
        f"Label {label} has 1 row in this batch, and its member's BatchNorm cannot train on one row. "
        "Use LayerNorm or GroupNorm, or batches in which a label has no row or at least two."
    )


def require_rows(output: Tensor, label: int, count: int) -> None:
    if output.shape[:1] != (count,):
        raise InputError(
            f"The member of label {label} was given {count} rows and returned shape {tuple(output.shape)}. "
            "A routed member must return one row for each row."
        )


def zeros_for(member: nn.Module, inputs: Sequence[Tensor]) -> Any:
    """The output when no member has a row. Its shape is learnt from a copy, so that no member is called."""
    with recording.paused(), torch.no_grad():
        spare = Trial(inputs[0].device).stand_in(ModuleSignature(member)).eval()
        for module in spare.modules():
            for hooks in HOOKS:
                getattr(module, hooks).clear()
        rows = [x.new_zeros(2, *x.shape[1:]) for x in inputs]
        with watched(partial(spare, *rows), {"self": spare}, stops=False) as run:
            output = run.outcome()
    return trees.map_tensors(lambda leaf: leaf.new_zeros(len(inputs[0]), *leaf.shape[1:]), output)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    return trees.by_row(values.to(like), like)


def weighted(output: Tensor, weights: Tensor) -> Tensor:
    """Each row times its weight. Under autocast the product is as precise as the weights, as in a hand-written loop."""
    if weights.is_floating_point() and torch.is_autocast_enabled(output.device.type):
        output = output.to(torch.promote_types(output.dtype, weights.dtype))
    return output * per_row(weights, output)


def routed(members: Sequence[nn.Module], inputs: Sequence[Tensor], routes: Routes, overlap: str) -> Any:
    labels, weights = routes.labels, routes.weights
    calls = []
    for i, member in enumerate(members):
        places = (routes.first[:, i] if labels is None else labels == i).nonzero(as_tuple=True)
        if len(rows := places[0]):
            own = None if weights is None else weights[rows, i] if labels is None else weights[places]
            calls.append((rows, own, call_on_rows(member, i, [x[rows] for x in inputs])))
    if not calls:
        return zeros_for(members[0], inputs)

    def write_back(leaves: list[Tensor]) -> Tensor:
        leaves = [leaf if own is None else weighted(leaf, own) for (_, own, _), leaf in zip(calls, leaves)]
        y = leaves[0].new_zeros(len(inputs[0]), *leaves[0].shape[1:])
        for (rows, _, _), leaf in zip(calls, leaves):
            if weights is None:
                y[rows] = leaf
                continue
            if overlap == "last":
                y[rows] = 0
            y.index_add_(0, rows, leaf.to(y.dtype))  # a row may name a member twice
        if weights is not None and overlap == "mean":
            return y / per_row(labels_per_row(routes, len(members)).clamp(min=1), y)
        return y

    return trees.combine(write_back, [output for _, _, output in calls])


def labels_per_row(routes: Routes, size: int) -> Tensor:
    """Of routes with weights."""
    return (routes.first != (0 if routes.labels is None else size)).sum(1)
