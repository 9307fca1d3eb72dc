"""What to ask of a cluster that is too small for a placement, as pure functions."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.cluster.plan import GB, UNSEEN_GPU, Node, Plan
from orchestrator.errors import PlacementError
from orchestrator.placement import planner
from orchestrator.placement.options import MAX_WORKERS, Placement
from orchestrator.placement.planner import Workload

_UNSEEN_MEMORY = 1024 * GB


def attempt(nodes: Sequence[Node], work: Workload, options: Placement) -> Plan | None:
    try:
        return planner.plan(nodes, work.loads, options, work.shared_memory)
    except PlacementError:
        return None


def in_full(nodes: Sequence[Node], work: Workload, options: Placement, gpus: bool) -> Plan | None:
    """The plan, if it is all that was asked for: on GPUs if `gpus`, and otherwise with a core for each worker."""
    plan = attempt(nodes, work, options)
    if plan is None or (gpus and plan.device != "cuda"):
        return None
    return plan if plan.device == "cuda" or len(plan.workers) <= sum(node.cpus for node in nodes) else None


def needed(nodes: Sequence[Node], work: Workload, options: Placement, gpus: bool) -> list[dict[str, float]] | None:
    """Ray bundles for the smallest cluster that has the plan in full, or None if more nodes would not help.

    New GPUs are taken to be like the largest one known, and new cores to come with as much memory as today's.
    """
    if gpus:
        known = [gpu for node in nodes for gpu in node.gpus]
        largest = max(known, key=lambda gpu: gpu.memory, default=UNSEEN_GPU)
        unit = Node("", 1, _UNSEEN_MEMORY, (replace(largest, taken=False),))
    else:
        per_core = max((node.memory // node.cpus for node in nodes if node.cpus), default=_UNSEEN_MEMORY)
        unit = Node("", 1, per_core + planner.PROCESS)

    def grown(count: int) -> Plan | None:
        return in_full([*nodes, *(replace(unit, id=f"new-{n}") for n in range(count))], work, options, gpus)

    count = bisect_left(range(MAX_WORKERS + 1), True, key=lambda count: grown(count) is not None)
    if count > MAX_WORKERS or (plan := grown(count)) is None:
        return None
    if gpus:
        return [{"GPU": 1.0} for _ in {(slot.node, slot.gpu) for slot in plan.workers}]
    return [{"CPU": 1.0} for _ in range(sum(node.cpus for node in nodes) + count)]
