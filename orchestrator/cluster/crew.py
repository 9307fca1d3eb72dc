"""A plan's actors: reserving their resources, starting them, replacing lost ones and connecting to them."""

import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from torch import nn

from orchestrator.cluster.actors import Coordinator, Surroundings, Worker
from orchestrator.cluster.links import SETUP_SECONDS, Links
from orchestrator.cluster.plan import GB, Gpu, Node, Plan
from orchestrator.cluster.site import WorkerSite
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.tracking.events import Progress
from orchestrator.transport import distributed, shared
from orchestrator.transport.frames import Channel, pack

BUSY_SECONDS = 120.0  # how long to wait for others to leave the cluster
_PING_SECONDS = 3.0
_POLL_SECONDS = 0.25
_UNSEEN_GPU = Gpu(1024 * GB)  # on another node; planned again once its worker has looked at it
_GONE = (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnschedulableError)


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def nodes(here: Node, without: Sequence[str] = ()) -> list[Node]:
    """The cluster's live nodes, this one first. `here` has what this process can see of its own."""
    found = []
    for node in sorted(ray.nodes(), key=lambda node: (node["NodeID"] != own_node(), node["NodeID"])):
        if node["Alive"] and node["NodeID"] not in without:
            resources, own = node["Resources"], node["NodeID"] == own_node()
            cpus, count = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
            gpus = (*(here.gpus if own else ()), *[_UNSEEN_GPU] * count)[:count]
            memory = here.memory if own else int(resources.get("memory", 0))
            found.append(Node(node["NodeID"], min(cpus, here.cpus) if own else cpus, memory, gpus))
    return found


class ActorGroup:
    """Use as a context manager: on exit the actors are gone."""

    def __init__(self, plan: Plan, coordinator: bool, say: Callable[[str], None] | None = None) -> None:
        self.plan, self._say = plan, say or (lambda text: print(text, file=sys.stderr))
        self._slots = {f"worker-{n}": slot for n, slot in enumerate(plan.workers)}
        if coordinator and plan.coordinator is not None:
            self._slots["coordinator"] = plan.coordinator
        self._actors: dict[str, Any] = {}
        self.found: dict[str, dict[str, Any]] = {}  # by role: what each actor says of itself
        self._group: Any = None
        self._coordinator_lost = False

    @property
    def workers(self) -> list[Any]:
        return [self._actors[f"worker-{n}"] for n in range(len(self.plan.workers))]

    def __enter__(self) -> "ActorGroup":
        try:
            self._reserve()
            self._start(list(self._slots))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        self._actors = {}
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
            self._group = None

    def _reserve(self) -> None:
        """One bundle for each whole GPU, because Ray packs fractions onto as few GPUs as it can."""
        bundles: dict[tuple[str, Any], dict[str, float]] = {}
        self._bundle: dict[str, int] = {}
        for role, slot in self._slots.items():
            if slot.gpu is not None or role != "coordinator":
                key = slot.node, role if slot.gpu is None else slot.gpu
                bundle = bundles.setdefault(key, {} if slot.gpu is None else {"GPU": 1})
                bundle["CPU"] = round(bundle.get("CPU", 0) + slot.cpus, 4)
                self._bundle[role] = list(bundles).index(key)
        selectors = [{"ray.io/node-id": node} for node, _ in bundles]
        self._group = ray.util.placement_group(list(bundles.values()), bundle_label_selector=selectors)
        if self._group.wait(min(5.0, BUSY_SECONDS)):
            return
        wanted = {kind: round(sum(bundle.get(kind, 0) for bundle in bundles.values()), 2) for kind in ("CPU", "GPU")}
        free = {kind: round(ray.available_resources().get(kind, 0), 2) for kind in wanted}
        busy = f"The cluster is busy: the plan needs {wanted} and {free} are free."
        self._say(f"{busy} Waiting up to {BUSY_SECONDS:g} s.")
        if not self._group.wait(BUSY_SECONDS):
            raise PlacementError(f"{busy} Gave up after {BUSY_SECONDS:g} s. Try later, or ask for fewer workers.")

    def _start(self, roles: list[str]) -> None:
        surroundings, suffix = Surroundings(own_node()), secrets.token_hex(2)
        for role in roles:
            slot = self._slots[role]
            if role in self._bundle:
                strategy = PlacementGroupSchedulingStrategy(self._group, self._bundle[role])
            else:
                strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False)
            kind = ray.remote(max_concurrency=2)(Coordinator) if role == "coordinator" else ray.remote(Worker)
            hosted = "shared layers and loss" if role == "coordinator" else self.plan.hosted(int(role.split("-")[1]))
            self._actors[role] = kind.options(
                name=f"{role}-{suffix}", num_cpus=slot.cpus, num_gpus=slot.fraction, scheduling_strategy=strategy
            ).remote(f"{role} on {slot}: {hosted}", slot, surroundings)
        for role in roles:
            self.found[role] = _get(self._actors[role].describe.remote(), SETUP_SECONDS, f"{role}, while starting,")

    def repair(self) -> list[str]:
        """Replace the actors that do not answer. If their nodes are lost too, return those instead."""
        if "coordinator" in self._actors and self._coordinator_lost:
            ray.kill(self._actors.pop("coordinator"))
        pings = {role: actor.describe.remote() for role, actor in self._actors.items()}
        ray.wait(list(pings.values()), num_returns=len(pings), timeout=_PING_SECONDS)
        for role, ping in pings.items():
            try:
                ray.get(ping, timeout=0)
            except _GONE:
                ray.kill(self._actors.pop(role))
        roles = [role for role in self._slots if role not in self._actors]
        lost = [node for node in {self._slots[role].node for role in roles} - {own_node()} if not _answers(node)]
        if not lost:
            self._start(roles)
        return lost

    def run(
        self,
        job: Callable[..., Any],
        name: str,
        emit: Callable[[Any], None],
        stopping: Callable[[], bool],
        timeout: float,
    ) -> Any:
        """Run `job(device, emit, stopping, workers)` in the coordinator, and pass its events on."""
        try:
            packed = pack(job)
        except Exception as error:
            raise PlacementError(
                f'The model or data cannot be sent to the coordinator: {error}. Use "local".'
            ) from error
        coordinator, self._coordinator_lost = self._actors["coordinator"], True
        result = coordinator.train.remote(packed, name, self.workers)
        deadline, percent = time.monotonic() + SETUP_SECONDS, 0
        while True:
            done, _ = ray.wait([result], timeout=_POLL_SECONDS)
            asked = coordinator.progress.options(name=f"progress {percent}%").remote(stopping())  # for the dashboard
            for event in _get(asked, timeout, "The coordinator"):
                percent = 10 * event.step // event.steps * 10 if isinstance(event, Progress) else percent
                deadline = time.monotonic() + max(2 * timeout, SETUP_SECONDS)
                emit(event)
            if done:
                break
            if time.monotonic() > deadline:
                raise ActorLost(
                    "The coordinator is alive but has stopped making steps. Raise placement.timeout if steps are "
                    "that slow."
                )
        value, error_raised = _get(result, timeout, "The coordinator")
        self._coordinator_lost = False
        if error_raised is not None:
            raise error_raised
        return value


def _answers(node: str) -> bool:
    """Ray takes a minute to declare a node dead; a task that does not run there says so sooner."""
    probe = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
    reference = probe(lambda: None).remote()
    try:
        ray.get(reference, timeout=10)
    except ray.exceptions.RayError:
        ray.cancel(reference)
        return False
    return True


def _get(reference: Any, timeout: float, who: str) -> Any:
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise ActorLost(f"{who} did not answer within {timeout:g} s.") from None
    except _GONE as error:
        cause = f" {error}" if getattr(error, "actor_init_failed", False) else ""
        raise ActorLost(f"{who} died.{cause}") from None


@contextmanager
def connected(workers: Sequence[Any], plan: Plan, timeout: float) -> Iterator[Links]:
    channels: list[Channel] = []
    try:
        for n, worker in enumerate(workers):
            address = _get(worker.listen.remote(own_node()), SETUP_SECONDS, f"Worker {n}")
            worker.serve.options(name=f"serve {plan.hosted(n)}").remote(SETUP_SECONDS)
            try:
                if isinstance(address, str):
                    channels.append(shared.connect(address))
                else:
                    channels.append(distributed.connect(address, ray.util.get_node_ip_address(), SETUP_SECONDS))
            except (OSError, RuntimeError) as error:
                raise ActorLost(f"Could not connect to worker {n}: {error}") from error
        yield Links(channels, plan, timeout)
    finally:
        for channel in channels:
            channel.close()


@contextmanager
def attached(model: nn.Module, workers: Sequence[Any], plan: Plan, timeout: float) -> Iterator[WorkerSite]:
    """The model's members on `workers`, for the length of the block."""
    with connected(workers, plan, timeout) as links:
        site = WorkerSite(model, links)
        try:
            site.open()
            yield site
        except BaseException:
            with suppress(Exception):  # the first error is the one to see
                site.close()
            raise
        site.close()
