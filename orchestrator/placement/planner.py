"""The planner: a pure function from a described machine, described members and options to a plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.cluster.plan import CUDA_CONTEXT, GB, Gpu, Node, Plan, Slot
from orchestrator.errors import PlacementError
from orchestrator.placement.options import IN_PROCESS, MAX_WORKERS, Placement
from orchestrator.transport.negotiation import Location, candidates

PROCESS = 300 << 20  # an actor's own memory, with torch loaded
GROUP_COST = 2e6  # one more fused call on a worker, in the multiply-adds that take as long
_DEFAULT_FRACTION = 0.25
_COORDINATOR_FRACTION = 0.1  # when the workers' fraction leaves it no slot of its own
_CPU_WORKERS_PER_NODE = 8


@dataclass(frozen=True)
class MemberCost:
    cost: float  # multiply-adds in a step
    memory: int  # bytes, with gradients and optimiser state
    group: int = 0


@dataclass(frozen=True)
class Load:
    """One container. A replicated one has one member, which every worker holds."""

    members: tuple[MemberCost, ...]
    replicated: bool = False
    shared: int = 0  # bytes of the frozen tensors that the members share, which every worker holds once


@dataclass(frozen=True)
class Workload:
    loads: Mapping[str, Load]  # by the container's name
    shared_memory: int = 0  # what the rest of the model needs
    runs: int = 0  # for workers that take whole tasks: how many there are. They have no loads and no coordinator.


def plan(nodes: Sequence[Node], work: Workload, options: Placement) -> Plan:
    has_gpu = bool(nodes[0].gpus) if options.name in IN_PROCESS else any(node.gpus for node in nodes)
    if options.require_gpu and (not has_gpu or options.name == "cpu_workers"):
        found = "cpu_workers uses none" if has_gpu else "none was found"
        raise PlacementError(
            f"require_gpu is set, but {found}. Check the driver and CUDA_VISIBLE_DEVICES, or unset it."
        )
    if options.name in IN_PROCESS:
        how = "members in the loop" if options.execution == "loop" else "fused where that is possible"
        how = "the plain loop with the stock optimiser" if options.name == "baseline" else f"no Ray, {how}"
        unused = [name for name in ("workers", "fraction", "address", "wait") if getattr(options, name) is not None]
        notes = [f"One process: {how}.", *(f"placement.{name} does not apply to it." for name in unused)]
        return Plan(options.name, "cuda" if has_gpu else "cpu", tuple(notes))
    reasons: list[str] = []
    most = work.runs or max(math.inf if load.replicated else len(load.members) for load in work.loads.values())
    if options.workers is not None and options.workers > most:
        tasks = "runs" if work.runs else "members"
        reasons.append(f"{options.workers} workers were asked for, but there are only {most} {tasks} to give them.")
    fraction = 1.0 if options.name == "per_gpu" else options.fraction or _DEFAULT_FRACTION
    on_gpus = has_gpu and options.name != "cpu_workers"
    if on_gpus:
        coordinator, workers = _gpu_slots(nodes, fraction, options.workers, most, work, reasons)
    else:
        if options.name != "cpu_workers":
            reasons.append(f"No GPU was found, so the actors of {options.name} run on the CPU.")
        each = _CPU_WORKERS_PER_NODE if options.name == "cpu_workers" else _slots_per_gpu(fraction)
        each = MAX_WORKERS if work.runs else each
        coordinator, workers = Slot(nodes[0].id), _cpu_slots(nodes, each, options.workers, most)
    coordinator, workers = _with_cpus(nodes, coordinator, workers, reasons)
    device = "cuda" if on_gpus else "cpu"
    if work.runs:
        return Plan(options.name, device, tuple(reasons), workers=tuple(workers))
    here = Location(coordinator.node, coordinator.gpu)
    transports = tuple(candidates(here, Location(slot.node, slot.gpu))[0] for slot in workers)
    unassigned = Plan(options.name, device, tuple(reasons), coordinator, tuple(workers), transports=transports)
    return assign(unassigned, work.loads)


def _slots_per_gpu(fraction: float) -> int:
    return int(1 / fraction + 1e-6)


def on_gpu(slot: Slot, gpu: Gpu) -> Slot:
    return replace(slot, speed=gpu.speed * slot.fraction, memory=int(gpu.memory * slot.fraction) - CUDA_CONTEXT)


def _gpu_slots(
    nodes: Sequence[Node], fraction: float, asked: int | None, most: float, work: Workload, reasons: list[str]
) -> tuple[Slot, list[Slot]]:
    devices = [(node, n, gpu) for node in nodes for n, gpu in enumerate(node.gpus) if not gpu.taken]
    if not devices:
        raise PlacementError(
            "Every GPU is in exclusive-process mode and used by this process, so no worker can have one. "
            "Keep the model on the CPU until it is placed."
        )
    each = _slots_per_gpu(fraction)
    fractions = {(node.id, n): [1.0] if gpu.exclusive else [fraction] * each for node, n, gpu in devices}
    coordinator = Slot(nodes[0].id)
    if any(gpu.exclusive for _, _, gpu in devices):
        reasons.append("A GPU in exclusive-process mode admits one process, so it gets one worker and no coordinator.")
    if (nodes[0].id, 0) in fractions and not nodes[0].gpus[0].exclusive and not work.runs:
        first, spare = fractions[nodes[0].id, 0], 1 - each * fraction
        if spare >= _COORDINATOR_FRACTION - 1e-6:
            share = math.floor(spare * 1e4 + 1e-6) / 1e4
        elif each > 1:
            share = first.pop()
            reasons.append("The coordinator takes one of GPU 0's shares, for the shared layers and the loss.")
        else:
            share, first[0] = _COORDINATOR_FRACTION, 1 - _COORDINATOR_FRACTION
            reasons.append(f"The coordinator takes {share:g} of GPU 0, so that GPU's worker has {first[0]:g}.")
        coordinator = on_gpu(Slot(nodes[0].id, 0, share), nodes[0].gpus[0])
        if coordinator.memory < work.shared_memory:
            coordinator = Slot(nodes[0].id)
            reasons.append(
                f"The shared layers and a CUDA context do not fit in {share:g} of GPU 0: they run on the CPU."
            )
    # Round by round over the GPUs, so that few workers are spread and not packed.
    slots = [
        on_gpu(Slot(node.id, n, fractions[node.id, n][turn]), gpu)
        for turn in range(min(each, 1024))
        for node, n, gpu in sorted(devices, key=lambda device: -device[2].speed)
        if turn < len(fractions[node.id, n])
    ]
    count = int(min(asked or len(slots), most))
    if count > len(slots):
        raise PlacementError(
            f"{count} workers with {fraction:g} of a GPU each do not fit: {len(devices)} GPU(s) have room for "
            f"{len(slots)}{' beside the coordinator' * (not work.runs)}. Lower placement.workers or placement.fraction."
        )
    cores = sum(node.cpus for node in nodes if node.gpus)
    if asked is None and count > max(cores, len(devices)):
        count = max(cores, len(devices))
        reasons.append(f"Only {cores} CPU cores are granted, and each worker needs one to feed its GPU.")
    for slot in slots[:count]:
        if slot.memory <= 0:
            raise PlacementError(
                f"{slot} is {(slot.memory + CUDA_CONTEXT) / GB:.2f} GB, and a CUDA context alone takes about "
                f"{CUDA_CONTEXT / GB:.2f} GB. Raise placement.fraction."
            )
    return coordinator, sorted(slots[:count], key=lambda slot: (slot.node != nodes[0].id, slot.node, slot.gpu))


def _cpu_slots(nodes: Sequence[Node], each: int, asked: int | None, most: float) -> list[Slot]:
    usable = [node for node in nodes if node.cpus]
    if not usable:
        raise PlacementError("No node of the cluster offers a CPU. Start one with --num-cpus of 1 or more.")
    counts: Counter[Node] = Counter()
    for _ in range(int(min(asked or sum(min(each, node.cpus) for node in usable), most))):
        counts[min(usable, key=lambda node: counts[node] / node.cpus)] += 1
    for node, count in counts.items():
        if (count + 1) * PROCESS > node.memory:
            raise PlacementError(
                f"{count} workers need about {(count + 1) * PROCESS / GB:.1f} GB before they hold any member, and "
                f"their node has {node.memory / GB:.1f} GB. Lower placement.workers."
            )
    return [
        Slot(node.id, speed=node.cpus / count, memory=(node.memory - PROCESS) // count - PROCESS)
        for node, count in counts.items()
        for _ in range(count)
    ]


def _with_cpus(
    nodes: Sequence[Node], coordinator: Slot, workers: list[Slot], reasons: list[str]
) -> tuple[Slot, list[Slot]]:
    cpus, counts = {node.id: node.cpus for node in nodes}, Counter(slot.node for slot in workers)
    if any(count > cpus[node] for node, count in counts.items()):
        reasons.append("There are more workers than granted CPU cores, so some take turns.")
    shared: list[Slot] = []
    for slot in workers:
        cores = cpus[slot.node] / counts[slot.node]
        threads = max(1, int(cores)) if slot.gpu is None else 1
        core = sum(other.node == slot.node for other in shared) if slot.gpu is None and cores == 1 else None
        shared.append(replace(slot, core=core, threads=threads, cpus=math.floor(min(threads, cores) * 1000) / 1000))
    spare = cpus[coordinator.node] - sum(slot.threads for slot in shared if slot.node == coordinator.node)
    return replace(coordinator, threads=max(1, spare)), shared


def assign(plan: Plan, loads: Mapping[str, Load]) -> Plan:
    """Give each member a worker: the largest first, each to where it would finish soonest."""
    slots = plan.workers
    members: dict[str, tuple[tuple[int, ...], ...]] = {}
    used = [0] * len(slots)
    for name, load in sorted(loads.items(), key=lambda item: not item[1].replicated):
        if load.replicated:
            if (needed := load.members[0].memory) > min(slot.memory - taken for slot, taken in zip(slots, used)):
                raise _no_room(name, "a replica", needed, slots, used)
            used = [taken + needed for taken in used]
            members[name] = ((0,),) * len(slots)
            continue
        used = [taken + load.shared for taken in used]
        groups = defaultdict(list)
        for i, member in enumerate(load.members):
            groups[member.group].append(i)
        # Whole groups save calls; single members balance better. Take whichever finishes first.
        ways = [
            [[i] for i in range(len(load.members))],
            *([list(groups.values())] if len(groups) >= len(slots) else []),
        ]
        tried = [found for parts in ways if (found := _spread(parts, load.members, slots, list(used))) is not None]
        if not tried:
            raise _no_room(name, f"{len(load.members)} members", sum(m.memory for m in load.members), slots, used)
        _, held, used = min(tried, key=lambda found: found[0])
        members[name] = _in_runs(held, load.members)
    return replace(plan, members={name: members[name] for name in loads})


def _spread(
    parts: list[list[int]], members: Sequence[MemberCost], slots: Sequence[Slot], used: list[int]
) -> tuple[float, list[list[int]], list[int]] | None:
    held: list[list[int]] = [[] for _ in slots]
    work = [0.0] * len(slots)
    sized = [(sum(members[i].cost for i in part), sum(members[i].memory for i in part), part) for part in parts]
    for n, (cost, memory, part) in enumerate(sorted(sized, key=lambda entry: (-entry[0], -entry[1]))):
        room = [w for w, slot in enumerate(slots) if used[w] + memory <= slot.memory]
        idle = [w for w in room if not held[w]]
        if not room:
            return None
        best = min(
            idle if len(idle) >= len(sized) - n else room,
            key=lambda w: ((work[w] + cost) / slots[w].speed, len(held[w])),
        )
        held[best] += part
        work[best] += cost
        used[best] += memory
    calls = [len({members[i].group for i in own}) for own in held]
    return max((own + GROUP_COST * count) / slot.speed for own, count, slot in zip(work, calls, slots)), held, used


def _in_runs(held: list[list[int]], members: Sequence[MemberCost]) -> tuple[tuple[int, ...], ...]:
    """Swap equal members so that each worker's are neighbours, whose inputs are a slice and need no gather."""
    equal = defaultdict(list)
    for i in reversed(range(len(members))):
        equal[members[i]].append(i)
    return tuple(tuple(sorted(equal[members[i]].pop() for i in own)) for own in held)


def _no_room(name: str, what: str, needed: int, slots: Sequence[Slot], used: list[int]) -> PlacementError:
    free = [slot.memory - taken for slot, taken in zip(slots, used)]
    return PlacementError(
        f"No room for {what} of {name or 'the model'}: with gradients and optimiser state that is "
        f"{needed / GB:.2f} GB, "
        f"and {len(slots)} worker(s) have {sum(free) / GB:.2f} GB free, at most {max(free) / GB:.2f} GB each. "
        "Raise placement.fraction, add devices, or use smaller members."
    )
