"""From a placement to running actors. `orc.place`, `orc.predict`, `auto`'s probe and the commands all come here.

A cluster that is too small for the placement is asked to grow.
"""

import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator.cluster import runtime
from orchestrator.cluster.plan import GB, UNSEEN_GPU, Node, Plan, Slot
from orchestrator.compat.ray_jobs import submitted_job
from orchestrator.errors import PlacementError
from orchestrator.placement import planner, survey
from orchestrator.placement.options import IN_PROCESS, MAX_WORKERS, Placement
from orchestrator.placement.planner import Workload
from orchestrator.tracking import hardware
from orchestrator.transport.negotiation import candidates

if TYPE_CHECKING:  # these import Ray, which one process never needs
    from orchestrator.cluster.actor_group import ActorGroup
    from orchestrator.cluster.actors import ActorInfo
    from orchestrator.cluster.pool import Pool

Say = Callable[[str], None]
BUSY_SECONDS = 120.0  # for others to leave a cluster, or for someone to add a node
AUTOSCALER_SECONDS = 600.0
_AT_ONCE_SECONDS = 5.0
_POLL_SECONDS = 0.5
_CPU_SPEED = 0.02  # of a worker that was promised a GPU, beside those that have one
_UNSEEN_MEMORY = 1024 * GB


def attempt(nodes: Sequence[Node], work: Workload, options: Placement) -> Plan | None:
    try:
        return planner.plan(nodes, work, options)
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


def ray_session(options: Placement, dashboard: bool = True) -> AbstractContextManager[runtime.Session]:
    """Ray for the length of the block. `launch` does this by itself; an outer block keeps Ray up between launches."""
    return runtime.session(
        options.address, cpus=hardware.granted_cpus(), gpus=len(hardware.gpus()), dashboard=dashboard
    )


def has_cluster(options: Placement) -> bool:
    """Is Ray running, or is there a cluster to join?"""
    return runtime.is_running() or runtime.cluster_address(options.address) is not None


def is_on_cluster(options: Placement) -> bool:
    """Like `has_cluster`, but RAY_ADDRESS alone does not count. It may be stale, and short work should not need it."""
    return runtime.is_running() or (has_cluster(options) and (options.address is not None or bool(submitted_job())))


def nodes(part: str = "all", without: Sequence[str] = ()) -> list[Node]:
    """The machine as the planner sees it: the cluster if Ray is running, else this node. See `inventory.nodes`."""
    if not runtime.is_running():
        return [survey.this_node()]
    from orchestrator.cluster import inventory

    held = inventory.grant()
    part = "held" if held.caller is inventory.Caller.TRIAL else part
    return inventory.nodes(survey.this_node(), held, part, without)


def check(options: Placement, work: Workload | None) -> None:
    """Refuse a placement that cannot fit, if that can be told before Ray starts."""
    if options.name in IN_PROCESS or not has_cluster(options):
        preview(options, work)


def preview(options: Placement, work: Workload | None = None) -> Plan:
    """The plan on the nodes that are there now, with no actor started. One process needs no `work`."""
    if options.name in IN_PROCESS:
        hardware.usable_device()  # says so, if there is a GPU that torch cannot use
        return planner.plan([survey.this_node()], Workload({}), options)
    assert work is not None
    runtime.require_support()
    with ray_session(options) if has_cluster(options) else nullcontext():
        return planner.plan(nodes(), work, options)


@contextmanager
def launch(
    options: Placement,
    work: Workload,
    *,
    coordinator: bool = False,
    say: Say | None = None,
    without: Sequence[str] = (),
) -> Iterator["ActorGroup"]:
    """Start or join Ray, make the plan, and run its actors for the length of the block.

    With `coordinator`, the rest of the model gets an actor too. `without` are the ids of nodes to leave out.
    The group's `plan` has the nodes and devices that the actors really got.
    """
    say = say or (lambda text: print(text, file=sys.stderr))
    check(options, work)
    with ray_session(options), ExitStack() as stack:
        plan = _plan_on_cluster(options, work, say, without)
        actors = _reserved(plan, options, work, coordinator, say, without, stack)
        actors.start()
        actors.plan = _as_started(actors, options, work)
        yield actors


@contextmanager
def pool(options: Placement, task: Callable[..., Any], runs: int, say: Say) -> Iterator["Pool"]:
    """Workers for that many `runs` of `task`, for the length of the block. Leaving it ends their tasks."""
    with launch(options, Workload({}, runs=runs), say=say) as actors:
        from orchestrator.cluster.pool import Pool

        with closing(Pool(actors, task, options.timeout, say)) as made:
            yield made


def _plan_on_cluster(options: Placement, work: Workload, say: Say, without: Sequence[str]) -> Plan:
    """If the cluster is too small and can grow, ask for more and wait."""
    from orchestrator.cluster import actor_group, inventory
    from orchestrator.compat import ray_internals

    caller, machine = inventory.grant().caller, nodes("all", without)
    may_use_gpus = options.name != "cpu_workers"
    has_gpus = may_use_gpus and any(node.gpus for node in machine)
    if caller is inventory.Caller.TASK and (plan := in_full(nodes("held"), work, options, has_gpus)):
        return plan
    if caller is inventory.Caller.TRIAL or ray_internals.started_here():
        return planner.plan(machine, work, options)
    autoscaler = ray_internals.has_autoscaler()
    expects_growth = autoscaler or options.wait is not None
    gpus = has_gpus or (may_use_gpus and (autoscaler or options.require_gpu))
    # On a cluster that nobody will grow, a lesser plan now is better than a wait.
    if plan := in_full(machine, work, options, gpus) if expects_growth else attempt(machine, work, options):
        return plan
    seconds = _patience(options, autoscaler)
    if seconds and (bundles := needed(machine, work, options, gpus)):
        kind = "GPU" if gpus else "CPU"
        live = sum(len(node.gpus) if gpus else node.cpus for node in machine)
        say(
            f"The plan needs {len(bundles)} {kind}(s) and the cluster has {live}. Asked for more nodes. "
            f"Waiting up to {seconds:g} s (placement.wait)."
        )
        deadline = time.monotonic() + seconds
        with actor_group.demand(bundles):
            while time.monotonic() < deadline and not in_full(machine, work, options, gpus):
                time.sleep(_POLL_SECONDS)
                machine = nodes("all", without)
    return planner.plan(machine, work, options)


def _patience(options: Placement, autoscaler: bool) -> float:
    return options.wait if options.wait is not None else AUTOSCALER_SECONDS if autoscaler else BUSY_SECONDS


def _reserved(
    plan: Plan,
    options: Placement,
    work: Workload,
    coordinator: bool,
    say: Say,
    without: Sequence[str],
    stack: ExitStack,
) -> "ActorGroup":
    """A group whose resources Ray has granted. If others hold some, it takes what is free, or else waits."""
    from orchestrator.cluster import inventory
    from orchestrator.cluster.actor_group import ActorGroup
    from orchestrator.compat import ray_internals

    def reserve(plan: Plan) -> "ActorGroup":
        return stack.enter_context(closing(ActorGroup(plan, coordinator, inventory.grant(), say)))

    if (actors := reserve(plan)).reservation.wait(_AT_ONCE_SECONDS):
        return actors
    actors.close()
    time.sleep(2 * _POLL_SECONDS)  # until Ray counts as free what that group had got
    free = nodes("free", without)
    if smaller := in_full(free, work, options, plan.device == "cuda"):
        plan = replace(smaller, reasons=(*smaller.reasons, "Others are using the cluster, so this takes what is free."))
    if (actors := reserve(plan)).reservation.wait(_AT_ONCE_SECONDS if smaller else 0):
        return actors
    counts = {"CPU": sum(node.cpus for node in free), "GPU": sum(len(node.gpus) for node in free)}
    busy = f"The cluster is busy: the plan needs {actors.reservation.wanted} and {counts} are free."
    seconds = _patience(options, ray_internals.has_autoscaler())
    say(f"{busy} Waiting up to {seconds:g} s.")
    if not actors.reservation.wait(seconds):
        raise PlacementError(f"{busy} Gave up after {seconds:g} s. Raise placement.wait, or ask for fewer workers.")
    return actors


def _as_started(actors: "ActorGroup", options: Placement, work: Workload) -> Plan:
    """Ray chooses the node and the GPU of a bundle, and may declare a GPU that torch cannot use."""
    plan, reasons = actors.plan, list(actors.plan.reasons)
    found = [actors.found[f"worker-{n}"] for n in range(len(plan.workers))]
    on_node = Counter(info.node for info in found)
    workers = tuple(_real_slot(slot, info, on_node[info.node]) for slot, info in zip(plan.workers, found))
    if lacking := [n for n, slot in enumerate(workers) if slot.gpu is None and plan.workers[n].gpu is not None]:
        cause = (
            f"Ray declares a GPU for {len(lacking)} of {len(workers)} worker(s) that torch cannot use there (a CPU "
            "build of torch, Apple silicon, or a driver that is too old)"
        )
        if options.require_gpu:
            raise PlacementError(f"require_gpu is set, but {cause}. Install a CUDA build on every node, or unset it.")
        reasons.append(f"{cause}, so they run on the CPU.")
    sharing = Counter(info.location for info in actors.found.values() if info.gpu is not None and info.gpu.exclusive)
    if any(count > 1 for count in sharing.values()):
        raise PlacementError(
            "A GPU in exclusive-process mode admits one worker. Use per_gpu, or start MPS on its node."
        )
    coordinator, transports = plan.coordinator, plan.transports
    if coordinator is not None and (own := actors.found.get("coordinator")):
        coordinator = _real_slot(coordinator, own, 1)
        transports = tuple(candidates(own.location, info.location)[0] for info in found)
    device = "cuda" if any(slot.gpu is not None for slot in workers) else "cpu"
    real = replace(
        plan, device=device, reasons=tuple(reasons), coordinator=coordinator, workers=workers, transports=transports
    )
    return real if workers == plan.workers else planner.assign(real, work.loads)


def _real_slot(slot: Slot, info: "ActorInfo", neighbours: int) -> Slot:
    if slot.gpu is None:
        return replace(slot, node=info.node)
    if info.gpu is None:
        return Slot(info.node, cpus=slot.cpus, speed=_CPU_SPEED, memory=info.memory // neighbours - planner.PROCESS)
    real = planner.on_gpu(slot, info.gpu)
    return replace(real, node=info.node, memory=min(real.memory, slot.memory))
