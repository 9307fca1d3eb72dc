"""Describing the real machine and the real model for the planner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from orchestrator.base import trees
from orchestrator.cluster.placed import obstacle
from orchestrator.cluster.plan import Gpu, Node
from orchestrator.containers.base import containers
from orchestrator.containers.rehearsal import copy_of, put_back
from orchestrator.containers.routed import Routed, count_rows
from orchestrator.containers.sharded import Sharded
from orchestrator.errors import PlacementError
from orchestrator.members.partition import shared_constants
from orchestrator.members.signature import ModuleSignature
from orchestrator.placement.planner import Load, MemberCost, Workload
from orchestrator.tracking import hardware
from orchestrator.watch.values import size_of

_ROWS = 64  # assumed of a batch
_UPDATE_ROWS = 8  # a member's optimiser step, in rows' worth of work
_COPIES = 4  # weights, gradients and two moments


def this_node() -> Node:
    gpus = []
    for n, described in enumerate(hardware.gpus()):
        exclusive = hardware.admits_one_process(n)
        gpus.append(Gpu(*described, exclusive=exclusive, taken=exclusive and torch.cuda.max_memory_reserved(n) > 0))
    return Node("this", hardware.granted_cpus(), hardware.granted_memory(), tuple(gpus))


def training_memory(module: nn.Module) -> int:
    """In bytes, with gradients and optimiser state, and without activations."""
    return sum(size_of(t) * (_COPIES if t.requires_grad else 1) for t in (*module.parameters(), *module.buffers()))


def _label_shares(model: nn.Module, example: Sequence[Any] | None) -> dict[str, np.ndarray]:
    """For each Routed container, the share of the example's rows that each member gets."""
    if example is None or not any(isinstance(container, Routed) for container in containers(model).values()):
        return {}
    with copy_of(model, shared=model.parameters()) as spare, torch.no_grad():
        tallies = {}
        for name, container in containers(spare.eval()).items():
            container.execution = "loop"
            if isinstance(container, Routed):
                container.training = True
                tallies[name] = torch.zeros(len(container), dtype=torch.long, device="cpu")
                container.register_forward_hook(partial(count_rows, tallies[name]), with_kwargs=True)
        args = trees.map_tensors(torch.clone, tuple(example))
        with put_back(spare, args, {}):
            spare(*args)
            return {name: tally.numpy() / max(int(tally.sum()), 1) for name, tally in tallies.items()}


def workload(model: nn.Module, example: Sequence[Any] | None = None) -> Workload:
    """What there is to place. Raises PlacementError if the members cannot move to workers."""
    if (reason := obstacle(model)) is not None:
        raise PlacementError(reason)
    shares, found = _label_shares(model, example), {}
    for name, container in containers(model, outermost=True).items():
        groups: dict[Any, int] = {}
        members, shared = [], shared_constants(container.member_list())
        for i, member in enumerate(container.member_list()):
            rows = _ROWS * shares[name][i] if name in shares else _ROWS
            cost = 3 * sum(p.numel() for p in member.parameters()) * (rows + _UPDATE_ROWS * min(rows, 1))
            signature = ModuleSignature(member, shared=shared)
            own = training_memory(member) - sum(map(size_of, signature.shared))
            members.append(MemberCost(float(cost), own, groups.setdefault(tuple(signature.key.items()), len(groups))))
        if members:
            once = sum(size_of(t) for t in (*container.parameters(), *container.buffers()) if id(t) in shared)
            found[name] = Load(tuple(members), isinstance(container, Sharded), once)
    if not found:
        raise PlacementError("The model's containers have no members to place.")
    of_members = sum(load.shared + sum(member.memory for member in load.members) for load in found.values())
    return Workload(found, training_memory(model) - of_members)
