"""Described machines and workloads, for the planner."""

from orchestrator.cluster.plan import GB, Gpu, Node
from orchestrator.placement import planner
from orchestrator.placement.planner import Load, MemberCost


def machine(*gpus, cpus=64):
    return [Node("a", cpus, 256 * GB, tuple(gpu if isinstance(gpu, Gpu) else Gpu(gpu * GB) for gpu in gpus))]


def equal(count, memory=1 << 20):
    return {"c": Load((MemberCost(1e8, memory),) * count)}


def plan(nodes, loads, options):
    return planner.plan(nodes, planner.Workload(loads), options)
