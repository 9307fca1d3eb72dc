"""The coordinator's side of its workers: requests, answers, deadlines and failures."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from orchestrator.base import interrupts
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.protocol import Reply, WireCall, WorkerRequest, request
from orchestrator.cluster.server import WorkerServer
from orchestrator.errors import ActorLost, OrchestratorError
from orchestrator.fallbacks import taken
from orchestrator.transport.control import Closed
from orchestrator.transport.link import Link, Posted

P = ParamSpec("P")
R = TypeVar("R")
SETUP_SECONDS = 300.0  # for loading members and their imports, whatever a step's deadline is
_SHORT_SECONDS = 0.002
_MOST_QUEUED = 64


class Ticket(NamedTuple, Generic[R]):
    """A request that is under way."""

    worker: int
    number: int


class WorkerClient:
    """All the workers of a plan. A worker carries out its requests in the order in which they were made."""

    def __init__(self, links: Sequence[Link], plan: Plan, timeout: float) -> None:
        self.links, self.plan, self.timeout = list(links), plan, timeout
        self._queued: list[list[WireCall]] = [[] for _ in links]
        self._forgotten: list[list[int]] = [[] for _ in links]  # keys that each worker has yet to drop
        self._tickets = itertools.count()
        self._owed: dict[int, int] = {}  # by worker: the ticket that it has yet to answer
        self.lost: tuple[str, str] | None = None
        self.state_of_model = ""  # what to tell the user if a worker is lost now
        self.busy = [0.0] * len(links)  # seconds that each worker has worked
        self.spent = [0.0] * len(links)  # seconds on its latest request
        self.timings: dict[int, tuple[float, float]] = {}  # of the latest `ask`: a worker's seconds, and the wait

    def __len__(self) -> int:
        return len(self.links)

    def name(self, worker: int) -> str:
        hosted = self.plan.hosted(worker)
        return f"Worker {worker} ({self.plan.workers[worker]}{f'; {hosted}' if hosted else ''})"

    def run(self, function: Callable[Concatenate[WorkerServer, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """`function(server, *args)` on every worker."""
        return self.ask_all(request(function, *args, **kwargs))

    def usage(self) -> list[dict[str, Any]]:
        """Each worker's `hardware.usage`."""
        return self.run(WorkerServer.usage)

    def fallbacks(self) -> list[str]:
        """Those that the workers have taken."""
        return [f"Worker {n}: {text}" for n, own in enumerate(self.run(lambda _: taken())) for text in own]

    def replay_reasons(self) -> list[str | None]:
        """For each worker, why it ran its part of the latest replayed step eagerly, or None if it replayed it."""
        return self.run(lambda server: server.replay_reason)

    @interrupts.deferred
    def queue(self, requests: Mapping[int, WorkerRequest[Any]]) -> None:
        """Send with the next message, to save a wake-up."""
        for worker, asked in requests.items():
            self._queued[worker].append(asked.call)
            if len(self._queued[worker]) > _MOST_QUEUED:
                self._send(worker, None, None)

    @interrupts.deferred
    def tell(self, requests: Mapping[int, WorkerRequest[Any]]) -> None:
        """Send without waiting. A failure surfaces at that worker's next answer."""
        for worker, asked in requests.items():
            self._send(worker, None, asked)

    def forget(self, workers: Iterable[int], key: int) -> None:
        """Have them drop what they keep under `key`, with their next request. A finalizer may call this at any time."""
        for worker in workers:
            self._forgotten[worker].append(key)

    def tell_soon(self, requests: Mapping[int, WorkerRequest[Any]]) -> None:
        """Like `tell`, but a worker whose work is too short to be worth a wake-up hears it with its next message."""
        for worker, asked in requests.items():
            if self.spent[worker] < _SHORT_SECONDS:
                self.queue({worker: asked})
            else:
                self._send(worker, None, asked)

    @interrupts.deferred
    def ask(self, requests: Mapping[int, WorkerRequest[R]], setup: bool = False) -> dict[int, R]:
        """Send to all, then wait for all. `setup` allows the time that loading takes."""
        began = time.perf_counter()
        tickets = [self.begin(worker, asked) for worker, asked in requests.items()]
        results, failures, self.timings = {}, [], {}
        for ticket in tickets:
            try:
                results[ticket.worker] = self.finish(ticket, setup)
            except ActorLost:
                raise
            except OrchestratorError as error:
                failures.append(error)
            self.timings[ticket.worker] = self.spent[ticket.worker], time.perf_counter() - began
        if failures:
            raise failures[0]
        return results

    def ask_all(self, asked: WorkerRequest[R], setup: bool = False) -> list[R]:
        return list(self.ask(self.to_all(asked), setup).values())

    def to_all(self, asked: WorkerRequest[R]) -> dict[int, WorkerRequest[R]]:
        return dict.fromkeys(range(len(self)), asked)

    @interrupts.deferred
    def begin(self, worker: int, asked: WorkerRequest[R]) -> Ticket[R]:
        """A worker can have one request under way."""
        number = next(self._tickets)
        self._send(worker, number, asked)
        self._owed[worker] = number
        return Ticket(worker, number)

    def post(self, worker: int, tensors: Sequence[Tensor], place: tuple[int, int], answered: bool) -> Ticket[Any]:
        """Give a worker's program the tensors for its call at `place`, which is the program and the position."""
        if worker in self._owed:  # the answer to an interrupted replay comes first
            self._reply(worker, self._owed[worker], self.timeout)
        if self._queued[worker] or self.lost is not None:
            self._send(worker, None, None)
        number = next(self._tickets)
        try:
            self.links[worker].post((number if answered else None, *place), tensors)
        except (Closed, TimeoutError) as error:
            raise self._lose(worker, error) from None
        if answered:
            self._owed[worker] = number
        return Ticket(worker, number)

    @interrupts.deferred
    def finish(self, ticket: Ticket[R], setup: bool = False) -> R:
        reply = self._reply(*ticket, max(self.timeout, SETUP_SECONDS) if setup else self.timeout)
        if reply.failure is not None:
            raise reply.failure.as_error(self.name(ticket.worker))
        return reply.result

    def _reply(self, worker: int, number: int, timeout: float) -> Reply:
        link = self.links[worker]
        while True:  # an earlier wait may have been interrupted, and its answer comes first
            try:
                message = link.receive(timeout)
            except (Closed, TimeoutError) as error:
                raise self._lose(worker, error) from None
            if isinstance(message, Posted):
                ticket, spent, busy = message.note
                message = ticket, None, link.copies(message), spent, busy
            reply = Reply(*message)
            if reply.ticket == number:
                self._owed.pop(worker, None)
                self.spent[worker], self.busy[worker] = reply.spent, reply.busy
                return reply

    def _send(self, worker: int, ticket: int | None, asked: WorkerRequest[Any] | None) -> None:
        if self.lost is not None:
            raise ActorLost(*self.lost)
        link, calls = self.links[worker], self._queued[worker]
        if worker in self._owed and link.transport.half_duplex:
            self._reply(worker, self._owed[worker], self.timeout)
        while self._forgotten[worker]:
            calls.append(request(WorkerServer.drop, self._forgotten[worker].pop()).call)
        bulk = asked is not None and asked.bulk
        try:
            if bulk and calls:  # what is queued belongs to a step, and its tensors to the device
                link.send((None, False, calls))
                self._queued[worker] = calls = []
            link.send((ticket, bulk, calls if asked is None else [*calls, asked.call]), bulk)
        except (Closed, TimeoutError) as error:
            raise self._lose(worker, error) from None
        self._queued[worker] = []

    def _lose(self, worker: int, error: Exception) -> ActorLost:
        how = "died" if isinstance(error, Closed) else f"did not answer within placement.timeout ({self.timeout:g} s)"
        self.lost = f"{self.name(worker)} {how}.", self.state_of_model
        return ActorLost(*self.lost)

    def close(self) -> None:
        for link in self.links:
            link.close()
        self.lost = self.lost or ("The workers are gone: the orc.place block has ended.", "")
