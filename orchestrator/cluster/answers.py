"""Waiting for Ray, with a deadline and with our own errors."""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster import runtime
from orchestrator.errors import ActorLost, NodeLost

_POLL_SECONDS = 0.5
_NODE_SECONDS = 10.0


def require_own_node() -> None:
    if (name := runtime.dead_process()) is not None:
        raise NodeLost(f"Ray's {name} died.")


def answer(reference: Any, timeout: float, who: str) -> Any:
    """The result of an actor's method. `who` begins the message of the ActorLost that is raised instead."""
    deadline = time.monotonic() + timeout
    while True:
        require_own_node()
        try:
            return ray.get(reference, timeout=_POLL_SECONDS)
        except ray.exceptions.GetTimeoutError:
            if time.monotonic() > deadline:
                raise ActorLost(f"{who} did not answer within {timeout:g} s.") from None
        except ray.exceptions.OutOfMemoryError:
            raise ActorLost(f"{who} was killed by Ray's memory monitor, as its node was short of memory.") from None
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            cause = f" {error}" if getattr(error, "actor_init_failed", False) else ""
            raise ActorLost(f"{who} died.{cause}") from None


def unanswered(references: Mapping[str, Any], seconds: float) -> list[str]:
    """The names of the calls that, within this time, fail, return False or do not return."""
    require_own_node()
    ray.wait(list(references.values()), num_returns=len(references), timeout=seconds)
    names = []
    for name, reference in references.items():
        try:
            if ray.get(reference, timeout=0) is False:
                names.append(name)
        except ray.exceptions.RayError:
            names.append(name)
    return names


def silent_nodes(nodes: set[str]) -> list[str]:
    """Ray takes a minute to declare a node dead. A task that does not run there says so sooner."""
    probes = {}
    for node in nodes:
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        probes[node] = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(lambda: True).remote()
    silent = unanswered(probes, _NODE_SECONDS) if probes else []
    for node in silent:
        ray.cancel(probes[node])
    return silent
