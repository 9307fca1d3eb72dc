"""Describing the real machine and the real model for the planner, and starting a plan's actors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from orchestrator import trees
from orchestrator.analysis.signature import ModuleSignature
from orchestrator.cluster import runtime
from orchestrator.cluster.plan import Gpu, Node, Plan
from orchestrator.cluster.site import obstacle
from orchestrator.containers.base import containers
from orchestrator.containers.routed import Routed
from orchestrator.containers.sharded import Sharded
from orchestrator.errors import PlacementError
from orchestrator.placement import planner
from orchestrator.placement.copies import copy_of
from orchestrator.placement.options import ON_WORKERS, Placement
from orchestrator.placement.planner import Load, Member
from orchestrator.tracking import hardware

if TYPE_CHECKING:
    from orchestrator.cluster.crew import ActorGroup

_ROWS = 64  # assumed of a batch
_UPDATE_ROWS = 8  # a member's optimiser step, in rows' worth of work
_COPIES = 4  # weights, gradients and two moments


def this_node() -> Node:
    return Node("this", hardware.granted_cpus(), hardware.granted_memory(), tuple(Gpu(*gpu) for gpu in hardware.gpus()))


def ray_session(options: Placement, dashboard: bool = True) -> Any:
    return runtime.session(options.address, cpus=hardware.granted_cpus(), dashboard=dashboard)


def machine(without: Sequence[str] = ()) -> list[Node]:
    if not runtime.is_running():
        return [this_node()]
    from orchestrator.cluster import crew

    return crew.nodes(this_node(), without)


def _memory(module: nn.Module) -> int:
    sizes = (
        t.numel() * t.element_size() * (_COPIES if t.requires_grad else 1)
        for t in (*module.parameters(), *module.buffers())
    )
    return sum(sizes)


def _label_shares(model: nn.Module, example: Sequence[Any] | None) -> dict[str, np.ndarray]:
    """For each Routed container, the share of the example's rows that each member gets."""
    if example is None or not any(isinstance(container, Routed) for container in containers(model).values()):
        return {}
    with copy_of(model) as spare, torch.no_grad():
        tallies = {}
        for name, container in containers(spare.eval()).items():
            container.execution = "loop"
            if isinstance(container, Routed):
                container.training = True
                container.tally = tallies[name] = np.zeros(len(container), np.int64)
        spare(*trees.map_tensors(torch.clone, tuple(example)))
    return {name: tally / max(tally.sum(), 1) for name, tally in tallies.items()}


def loads(model: nn.Module, example: Sequence[Any] | None = None) -> dict[str, Load]:
    if (reason := obstacle(model)) is not None:
        raise PlacementError(reason)
    shares, found = _label_shares(model, example), {}
    for name, container in containers(model, outermost=True).items():
        groups: dict[Any, int] = {}
        members = []
        for i, member in enumerate(container.member_list()):
            rows = _ROWS * shares[name][i] if name in shares else _ROWS
            cost = 3 * sum(p.numel() for p in member.parameters()) * (rows + _UPDATE_ROWS * min(rows, 1))
            members.append(
                Member(
                    float(cost),
                    _memory(member),
                    groups.setdefault(tuple(ModuleSignature(member).key.items()), len(groups)),
                )
            )
        if members:
            found[name] = Load(tuple(members), isinstance(container, Sharded))
    if not found:
        raise PlacementError("The model's containers have no members to place.")
    return found


def plan_for(
    model: nn.Module, options: Placement, held: Mapping[str, Load] | None = None, without: Sequence[str] = ()
) -> Plan:
    """The plan on the cluster if Ray is running, else on this machine."""
    if options.name not in ON_WORKERS:
        return planner.plan([this_node()], {}, options)
    held = loads(model) if held is None else held
    shared = _memory(model) - sum(member.memory for load in held.values() for member in load.members)
    return planner.plan(machine(without), held, options, shared)


@contextmanager
def start_actors(
    plan: Plan, held: Mapping[str, Load], coordinator: bool, say: Callable[[str], None] | None = None
) -> Iterator["ActorGroup"]:
    """The plan's actors. Ray chooses which GPU a bundle gets, so members are assigned again by the real ones."""
    from orchestrator.cluster.crew import ActorGroup

    with ActorGroup(plan, coordinator, say) as crew:
        gpus = [crew.found[f"worker-{n}"]["gpu"] for n in range(len(plan.workers))]
        if all(gpus):
            crew.plan = planner.assign(replace(plan, workers=tuple(map(planner.on_gpu, plan.workers, gpus))), held)
        yield crew
