"""Connecting the coordinator to running workers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import ray
import torch

from orchestrator.cluster.actors import Fallback, Workers, answer
from orchestrator.cluster.client import SETUP_SECONDS, WorkerClient
from orchestrator.cluster.inventory import own_node
from orchestrator.cluster.plan import Plan
from orchestrator.errors import ActorLost
from orchestrator.tracking import hardware
from orchestrator.transport import control, negotiation
from orchestrator.transport.base import End
from orchestrator.transport.link import Link


@contextmanager
def connected(workers: Workers, plan: Plan, timeout: float, device: torch.device) -> Iterator[WorkerClient]:
    """A client of `workers`, whose results arrive on `device`. Its plan names the transports that are really used."""
    with ExitStack() as stack:
        links, fallbacks = [], []
        for n, worker in enumerate(workers.handles):
            try:
                link, failures = _link(worker, n, plan, timeout, device, workers.transport, stack)
            except (OSError, control.Closed) as error:
                raise ActorLost(f"Could not connect to worker {n}: {str(error) or 'it is gone'}.") from error
            links.append(link)
            fallbacks += [f"Worker {n} uses {link.transport.name}, since {' and '.join(failures)}."] * bool(failures)
        transports = tuple(link.transport.name for link in links)
        plan = replace(plan, transports=transports, reasons=(*plan.reasons, *fallbacks))
        if fallbacks:
            workers.on_fallback(Fallback(plan, "\n".join(fallbacks)))
        yield WorkerClient(links, plan, timeout)


def _link(
    worker: Any, n: int, plan: Plan, timeout: float, device: torch.device, preferred: str | None, stack: ExitStack
) -> tuple[Link, list[str]]:
    address, location = answer(worker.listen.remote(own_node()), SETUP_SECONDS, f"Worker {n}")
    names = negotiation.candidates(negotiation.Location(own_node(), hardware.gpu_uuid(device)), location)
    names = [preferred] if preferred in names else names
    worker.serve.options(name=f"serve {plan.hosted(n)}").remote(names, SETUP_SECONDS, timeout)
    channel = stack.enter_context(closing(control.connect(address, timeout)))
    end = End(True, device, ray.util.get_node_ip_address(), timeout)
    transport, failures = negotiation.negotiate(channel, names, end)
    return stack.enter_context(closing(Link(channel, transport, device))), failures
