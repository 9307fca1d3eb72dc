"""Getting a plan's CPUs and GPUs from Ray, and telling each actor where to run."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from orchestrator.cluster.inventory import Caller, Grant, HeldGpu, own_node
from orchestrator.cluster.plan import Slot
from orchestrator.compat import ray_internals

COORDINATOR = "coordinator"


@contextmanager
def demand(bundles: list[dict[str, float]]) -> Iterator[None]:
    """Show an autoscaler that these resources are wanted, on any nodes."""
    group = ray.util.placement_group(bundles)
    try:
        yield
    finally:
        ray.util.remove_placement_group(group)


class Reservation:
    """A placement group for each node of the plan. If that node is busy, Ray takes another or has one started.

    There is a bundle for each whole GPU, because Ray packs fractions onto as few GPUs as it can.
    """

    def __init__(self, slots: Mapping[str, Slot], held: Grant) -> None:
        self._slots, self._held = slots, held
        self._cpus: dict[str, float] = {}  # by role: what Ray is asked for
        self._bundle: dict[str, int] = {}  # by role, in its node's group
        bundles: dict[str, dict[Any, dict[str, float]]] = defaultdict(dict)
        spare = dict(held.cpus)
        for role, slot in slots.items():
            borrows_cpus = held.caller is Caller.TRIAL or spare.get(slot.node, 0) >= slot.cpus
            spare[slot.node] = spare.get(slot.node, 0) - slot.cpus * borrows_cpus
            self._cpus[role] = 0 if borrows_cpus or self._held_gpu(slot) else slot.cpus
            needs_gpu = slot.gpu is not None and not self._held_gpu(slot)
            if needs_gpu or self._cpus[role]:
                key = slot.gpu if needs_gpu else role
                bundle = bundles[slot.node].setdefault(key, {"GPU": 1} if needs_gpu else {})
                bundle["CPU"] = round(bundle.get("CPU", 0) + self._cpus[role], 4)
                self._bundle[role] = list(bundles[slot.node]).index(key)
                if role == COORDINATOR:  # it writes the run folder, so it stays on this node
                    bundle[f"node:{ray.util.get_node_ip_address()}"] = 0.001
        every = [bundle for own in bundles.values() for bundle in own.values()]
        self.wanted = {kind: round(sum(bundle.get(kind, 0) for bundle in every), 2) for kind in ("CPU", "GPU")}
        self._groups = {node: ray_internals.group_on_one_node([*own.values()], node) for node, own in bundles.items()}

    def _held_gpu(self, slot: Slot) -> HeldGpu | None:
        held = self._held.gpus.get(slot.node, [])
        return held[slot.gpu] if slot.gpu is not None and slot.gpu < len(held) else None

    def wait(self, seconds: float) -> bool:
        """Has all of it been granted within this time? The waits are short, so that a signal is answered."""
        deadline = time.monotonic() + seconds
        while not all(group.wait(1) for group in self._groups.values()):
            if time.monotonic() >= deadline:
                return False
        return True

    def borrowed_gpu(self, role: str) -> str | None:
        held = self._held_gpu(self._slots[role])
        return None if held is None else held.visible_id

    def actor_options(self, role: str) -> dict[str, Any]:
        slot = self._slots[role]
        held, gpus = self._held_gpu(slot), 0.0
        if role in self._bundle:
            strategy = PlacementGroupSchedulingStrategy(self._groups[slot.node], self._bundle[role])
            gpus = slot.fraction
        elif held is not None and held.bundle is not None:
            strategy = PlacementGroupSchedulingStrategy(self._held.group, held.bundle)
            gpus = slot.fraction * held.share
        else:
            strategy = NodeAffinitySchedulingStrategy(own_node() if role == COORDINATOR else slot.node, soft=False)
        return {"num_cpus": self._cpus[role], "num_gpus": gpus, "scheduling_strategy": strategy}

    def release(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.popitem()[1])
