"""Placed members as the layers below see them: to optimisers, clipping and `orc.for_each`, the workers are a `Site`."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from orchestrator.base import interrupts
from orchestrator.batching.arguments import Arguments
from orchestrator.batching.function import ForEach
from orchestrator.cluster import whole_steps
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.optimizers import RemoteOptimizer
from orchestrator.cluster.protocol import step_request
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.cluster.server import WorkerServer
from orchestrator.tracking import hardware


@contextmanager
def members_on(client: WorkerClient, model: nn.Module) -> Iterator[RemoteMembers]:
    """The members are on the client's workers for the length of the block."""
    members = RemoteMembers(model, client)
    site = WorkerSite(members)
    try:
        members.open()
        for placed in members.placed.values():
            placed.container.remote, placed.container.site = RemoteExecution(members, placed), site
        hardware.WORKERS.add(members)
        yield members
    except BaseException:
        with suppress(Exception):  # the first error is the one to see
            members.close()
        raise
    members.close()


class WorkerSite:
    """See `Site` for what each method does."""

    def __init__(self, members: RemoteMembers) -> None:
        self.client, self.plan, self.turn = members.client, members.plan, members.turn
        self._members, self._mirror, self._steps = members, members.mirror, members.steps
        self._optimizers = members.optimizers
        self._functions = weakref.WeakKeyDictionary[ForEach, whole_steps.RemoteFunction]()

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._mirror.keys

    def start_optimizer(self, key: int, optimizer: Any, recipe: Any, groups: list[dict], states: dict) -> None:
        self._optimizers[key] = RemoteOptimizer(optimizer, recipe, states, self._mirror, self._steps)

    def stop_optimizer(self, key: int) -> dict[Tensor, dict]:
        return self._optimizers.pop(key).stop()

    def copy_state(self, key: int) -> dict[Tensor, dict]:
        return self._optimizers[key].copy_state()

    def step(self, key: int) -> None:
        self._optimizers[key].step()

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        self._optimizers[key].zero_grad(set_to_none)

    def squared_norms(self, container: Any) -> Tensor:
        placed = container.remote.placed
        self._mirror.send_grads()
        answers = self._steps.ask(dict.fromkeys(placed.hosts, step_request(WorkerServer.squared_norms, placed.name)))
        return placed.joined(list(answers.values()))

    def scale_grads(self, container: Any, factors: Tensor) -> None:
        placed = container.remote.placed
        own = {worker: factors[pick] for worker, pick in placed.picks.items()}
        self._steps.queue({w: step_request(WorkerServer.scale_grads, placed.name, part) for w, part in own.items()})

    @interrupts.deferred
    def shares(self, owners: Sequence[Any], uniform: bool = False) -> list[tuple[int, ...]] | None:
        with self.turn:
            placed = self._members.ready_together(owners, uniform)
        return None if placed is None else list(placed.hosts.values())

    @interrupts.deferred
    def on_shares(
        self, owners: Sequence[Any], function: Callable[..., Any], arguments: Callable[[tuple[int, ...]], tuple]
    ) -> list[Any]:
        shares = list(map(whole_steps.Share, owners))

        def ask(given: dict[int, tuple]) -> list[Any]:
            requests = {w: step_request(whole_steps.on_shares, function, shares, own) for w, own in given.items()}
            answers = self.client.ask(requests)
            self._mirror.after_computing()
            return list(answers.values())

        with self.turn:
            placed = self._members.ready_together(owners)
            assert placed is not None
            return self._steps.at_each_replay(ask, {w: arguments(held) for w, held in placed.hosts.items()})

    @interrupts.deferred
    def for_each(self, function: ForEach, arguments: Arguments) -> tuple[Any, str | None]:
        if function not in self._functions:
            self._functions[function] = whole_steps.RemoteFunction(self.client)
        return whole_steps.WholeStep(self._members, self._functions[function], function, arguments).run()
