"""Checking a kernel's arithmetic against the loop, on a few members that trial.py has shown to have no effects."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.compat.autograd import graph_nodes, is_custom_function
from orchestrator.members.call import Call
from orchestrator.members.signature import ModuleSignature, Unfusable
from orchestrator.members.stand_in import StandIn
from orchestrator.watch import compare
from orchestrator.watch.sampling import without_chance

UNSEEN_FUNCTION = "calls a custom autograd.Function under another name; write `YourFunction.apply(...)`"
_FEW = 4

# The outputs, on axis 0, of so many members. The tensors are a column for each of theirs, and then those they share.
Compute = Callable[[list[Tensor], Call, int], Any]


def check(signatures: Sequence[ModuleSignature], call: Call, fused: Compute) -> None:
    """Raise Unfusable unless `fused` gives the loop's outputs, gradients and buffers."""
    if call.split:
        call = call._replace(args=trees.map_once(lambda tensor: tensor[:_FEW], call.args))
    if (name := _difference(signatures[:_FEW], call, fused, Tensor.detach)) is None:
        return
    # Among a million activations, one rounds to the other side of a ReLU or a maximum. In float64 none does.
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            differs = _difference(signatures[:_FEW], call, fused, in_float64) is not None
    except Exception:
        differs = True
    if differs:
        raise Unfusable(f"gives another {name} than the loop when fused")


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double() if tensor.is_floating_point() else tensor.detach()


def _difference(
    signatures: Sequence[ModuleSignature], call: Call, fused: Compute, cast: Callable[[Tensor], Tensor]
) -> str | None:
    first = signatures[0]
    trainable, own = len(first.trainable), len(first.tensors)

    def loop(tensors: list[Tensor], call: Call, _: int) -> Any:
        rows = [[column[n].clone() for column in tensors[:own]] for n in range(len(signatures))]
        outputs = []
        for n, (signature, row) in enumerate(zip(signatures, rows)):
            args = trees.map_once(lambda tensor, n=n: tensor[n], call.args) if call.split else call.args  # type: ignore[misc]
            outputs.append(StandIn(signature).take([*row, *tensors[own:]])(*args, **call.kwargs))
        tensors[trainable:own] = [torch.stack(column) for column in zip(*rows)][trainable:]
        return trees.combine(torch.stack, outputs)

    def outcome(compute: Compute) -> tuple[compare.Outcome, Any, list[Any]]:
        with torch.no_grad():
            tensors = [cast(torch.stack(column)) for column in zip(*(signature.tensors for signature in signatures))]
        names = [f"`{first.name(tensor)}`" for tensor in first.tensors]
        leaves = {name: column.requires_grad_() for name, column in zip(names, tensors[:trainable])}
        given, inputs = compare.copies(call, cast)
        tensors += map(cast, first.shared)
        outputs = trees.tensors(output := compute(tensors, given, len(signatures)))
        nodes = list(graph_nodes(outputs))
        found = compare.outcome(outputs, leaves | {f"input {n}": tensor for n, tensor in enumerate(inputs)})
        return found | dict(zip(names[trainable:], tensors[trainable:])), trees.flatten(output)[1], nodes

    with without_chance():
        (ours, our_structure, our_nodes), (loops, structure, nodes) = outcome(fused), outcome(loop)
    if our_structure != structure:
        raise Unfusable("gives an output of another structure when fused")
    if sum(map(is_custom_function, nodes)) != len(signatures) * sum(hasattr(one, "stands_for") for one in our_nodes):
        raise Unfusable(UNSEEN_FUNCTION)
    return compare.difference(ours, loops)
