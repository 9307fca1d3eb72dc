"""What a running Ray cluster has, and what the caller itself holds of it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import ray

from orchestrator.cluster.plan import UNSEEN_GPU, Node
from orchestrator.compat import ray_internals


class Caller(Enum):
    DRIVER = auto()  # it may use the whole cluster
    TASK = auto()  # a task or actor, which keeps to what it holds unless more is asked for
    TRIAL = auto()  # one in a placement group, as a Tune trial is. That group is its budget.


class HeldGpu(NamedTuple):
    """Either one that the caller sees as `visible_id`, or one in another `bundle` of the caller's group."""

    share: float
    visible_id: str | None = None
    bundle: int | None = None


@dataclass(frozen=True)
class Grant:
    """What Ray has given the caller, by node. Actors borrow this: to ask Ray for it would be to wait for oneself."""

    caller: Caller = Caller.DRIVER
    cpus: dict[str, float] = field(default_factory=dict)
    gpus: dict[str, list[HeldGpu]] = field(default_factory=dict)
    group: Any = None


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def grant() -> Grant:
    in_task = ray_internals.runs_in_task()
    held = ray.get_runtime_context().get_assigned_resources() if in_task else ray_internals.entrypoint_resources()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[: math.ceil(held.get("GPU", 0))]
    gpus = {own_node(): [HeldGpu(min(held["GPU"], 1.0), visible_id=name) for name in visible if name]}
    group = ray.util.get_current_placement_group() if in_task else None
    if group is None:
        return Grant(Caller.TASK if in_task else Caller.DRIVER, {own_node(): held.get("CPU", 0)}, gpus)
    table, cpus = ray.util.placement_group_table(group), {own_node(): 0.0}
    listed = len(gpus[own_node()])  # the caller's own are in the group's first bundles on its node
    for index, bundle in sorted(table["bundles"].items()):
        node = table["bundles_to_node_id"][index]
        cpus[node] = cpus.get(node, 0) + bundle.get("CPU", 0)
        for _ in range(math.ceil(bundle.get("GPU", 0))):
            if node == own_node() and listed:
                listed -= 1
            else:
                gpus.setdefault(node, []).append(HeldGpu(min(bundle["GPU"], 1.0), bundle=index))
    return Grant(Caller.TRIAL, cpus, gpus, group)


def nodes(here: Node, held: Grant, part: str = "all", without: Sequence[str] = ()) -> list[Node]:
    """The live nodes, this one first. `here` is what this process can see of its own.

    `part` is "all" that they have, what is "held" by the caller, or that and what is "free".
    """
    free = ray_internals.free_resources() if part == "free" else {}
    found = []
    for entry in sorted(ray.nodes(), key=lambda entry: (entry["NodeID"] != own_node(), entry["NodeID"])):
        node, total = entry["NodeID"], entry["Resources"]
        if not entry["Alive"] or node in without:
            continue
        held_gpus = held.gpus.get(node, [])
        more = total if part == "all" else free.get(node, {})
        cpus = min(int(total.get("CPU", 0)), math.ceil(held.cpus.get(node, 0)) + int(more.get("CPU", 0)))
        count = min(int(total.get("GPU", 0)), len(held_gpus) + int(more.get("GPU", 0)))
        own = node == own_node()
        gpus = [*(here.gpus if own else ()), *[UNSEEN_GPU] * count][:count]
        for n, (gpu, own_gpu) in enumerate(zip(gpus, held_gpus)):
            gpus[n] = replace(gpu, memory=int(gpu.memory * own_gpu.share))
        if part == "held" and (own or gpus):
            cpus = max(cpus, 1)  # a task that asked for a GPU alone still runs
        memory = here.memory if own else int(total.get("memory", 0))
        found.append(Node(node, min(cpus, here.cpus) if own else cpus, memory, tuple(gpus)))
    return found
