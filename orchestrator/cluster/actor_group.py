"""A plan's actors: starting them, replacing lost ones, and running a job in the coordinator.

First the plan's CPUs and GPUs are reserved from Ray, which says where each actor runs.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from orchestrator.cluster import runtime
from orchestrator.cluster.actors import (
    Actor,
    ActorInfo,
    Coordinator,
    DriverContext,
    Fallback,
    Runner,
    Worker,
    Workers,
    answer,
    require_own_node,
    silent_nodes,
    unanswered,
)
from orchestrator.cluster.client import SETUP_SECONDS
from orchestrator.cluster.inventory import Caller, Grant, HeldGpu, own_node
from orchestrator.cluster.plan import Plan, Slot
from orchestrator.compat import ray_internals
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.tracking.events import Progress
from orchestrator.transport.packing import pack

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


STOP_SECONDS = 12.0  # after a stop is asked for, an actor that shows no sign of life for this long is given up
_PING_SECONDS = 3.0
_POLL_SECONDS = 0.25
_END_SECONDS = 5.0


class ActorGroup:
    """Reserves a plan's resources when it is made. `start` needs them to have been granted, and `close` frees them."""

    def __init__(self, plan: Plan, coordinator: bool, held: Grant, say: Callable[[str], None]) -> None:
        self.plan, self._say = plan, say
        self._slots = {f"worker-{n}": slot for n, slot in enumerate(plan.workers)}
        self._worker_roles = list(self._slots)
        if coordinator and plan.coordinator is not None:
            self._slots[COORDINATOR] = plan.coordinator
        self.reservation = Reservation(self._slots, held)
        self.handles: dict[str, Any] = {}
        self.found: dict[str, ActorInfo] = {}  # by role
        self._coordinator_lost, self._driver = False, DriverContext(own_node())

    @property
    def workers(self) -> Workers:
        return Workers([self.handles[role] for role in self._worker_roles], self._note_fallback)

    def _note_fallback(self, fallback: Fallback) -> None:
        self.plan = fallback.plan
        self._say(fallback.message)

    def start(self) -> None:
        """Start the actors that are missing, and wait until they are ready."""
        self._start([role for role in self._slots if role not in self.handles])

    def replace(self, role: str) -> None:
        require_own_node()
        ray.kill(self.handles.pop(role))
        self._start([role])

    def _start(self, roles: list[str]) -> None:
        suffix = secrets.token_hex(2)
        for role in roles:
            slot = self._slots[role]
            kind: type[Actor]
            if role == COORDINATOR:
                kind, hosted = Coordinator, "shared layers and loss"
            elif self.plan.members:
                kind, hosted = Worker, self.plan.hosted(self._worker_roles.index(role))
            else:
                kind, hosted = Runner, "whole tasks"
            options = self.reservation.actor_options(role) | {"max_concurrency": kind.threads}
            configured = ray.remote(kind).options(name=f"{role}-{suffix}", **options)
            label = f"{role} on {slot}: {hosted}"
            self.handles[role] = configured.remote(label, slot, self._driver, self.reservation.borrowed_gpu(role))
        for role in roles:
            described = self.handles[role].describe.options(enable_task_events=False).remote()
            self.found[role] = answer(described, SETUP_SECONDS, f"{role}, while starting,")
        runtime.note_processes()

    def close(self) -> None:
        def end() -> None:
            while self.handles:
                ray.kill(self.handles.popitem()[1])
            self.reservation.release()

        if runtime.is_running() and runtime.dead_process() is None:
            runtime.within(_END_SECONDS, end)

    def repair(self) -> list[str]:
        """Replace the actors that are dead, frozen or stuck. If their nodes are lost too, return those instead."""
        require_own_node()
        if COORDINATOR in self.handles and self._coordinator_lost:
            ray.kill(self.handles.pop(COORDINATOR))
        pings = {
            role: actor.describe.remote() if role == COORDINATOR else actor.is_idle.remote(_PING_SECONDS)
            for role, actor in self.handles.items()
        }
        for role in unanswered(pings, _PING_SECONDS + 1) if pings else ():
            ray.kill(self.handles.pop(role))
        nodes = {info.node for role, info in self.found.items() if role not in self.handles}
        if not (lost := silent_nodes(nodes - {own_node()})):
            self.start()
        return lost

    def run(
        self, job: Callable[..., Any], name: str, emit: Callable[[Any], None], stop: Callable[[], bool], timeout: float
    ) -> Any:
        """Run `job(device, emit, stop, workers)` in the coordinator, and pass its events on."""
        try:
            packed = pack(job)
        except Exception as error:
            raise PlacementError(
                f'The model or data cannot be sent to the coordinator: {error}. Use "local".'
            ) from error
        self._coordinator_lost = True
        result = self.handles[COORDINATOR].train.remote(packed, name, self.workers.handles)
        self._follow(result, emit, stop, timeout)
        value, error_raised = answer(result, timeout, "The coordinator")
        self._coordinator_lost = False
        if error_raised is not None:
            raise error_raised
        return value

    def _follow(self, result: Any, emit: Callable[[Any], None], stop: Callable[[], bool], timeout: float) -> None:
        heard, patience, percent, shown = time.monotonic(), SETUP_SECONDS, 0, 0
        stop_asked: float | None = None
        while True:
            done, _ = ray.wait([result], timeout=_POLL_SECONDS)
            if stop_asked is None and stop():
                stop_asked = time.monotonic()
            # The dashboard counts the tasks that are done, so it is shown only one for each tenth of the job.
            progress = self.handles[COORDINATOR].progress.options(
                name=f"progress {percent}%", enable_task_events=percent != shown
            )
            shown = percent
            events, saving = self._progress(progress.remote(stop_asked is not None), stop, timeout)
            for event in events:
                percent = 10 * event.step // event.steps * 10 if isinstance(event, Progress) else percent
                heard, patience = time.monotonic(), max(2 * timeout, SETUP_SECONDS)
                if isinstance(event, Fallback):
                    self._note_fallback(event)
                emit(event)
            if done:
                return
            if saving:  # a checkpoint may take long, but not with a worker that is frozen
                self._require_living_workers()
            elif stop_asked is not None and time.monotonic() > max(stop_asked, heard) + STOP_SECONDS:
                raise ActorLost(f"The step did not end within {STOP_SECONDS:g} s of the request to stop.")
            if time.monotonic() > heard + patience:
                raise ActorLost(
                    "The coordinator is alive but has stopped making steps. Raise placement.timeout if steps are "
                    "that slow."
                )

    def _progress(self, asked: Any, stop: Callable[[], bool], timeout: float) -> tuple[list[Any], bool]:
        """A frozen coordinator gets `timeout` seconds, or fewer once a stop is asked for."""
        began = time.monotonic()
        while not ray.wait([asked], timeout=_POLL_SECONDS)[0]:
            require_own_node()
            if time.monotonic() - began > (allowed := min(timeout, STOP_SECONDS) if stop() else timeout):
                raise ActorLost(f"The coordinator did not answer within {allowed:g} s.")
        return answer(asked, timeout, "The coordinator")

    def _require_living_workers(self) -> None:
        pings = {role: self.handles[role].describe.remote() for role in self._worker_roles}
        if silent := unanswered(pings, STOP_SECONDS):
            raise ActorLost(f"{silent[0]} did not answer within {STOP_SECONDS:g} s of the request to stop.")
