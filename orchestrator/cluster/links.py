"""The coordinator's connections to its workers: requests, answers, deadlines and failures."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator import errors
from orchestrator.cluster.plan import Plan
from orchestrator.errors import ActorLost, OrchestratorError, PlacementError, RemoteError
from orchestrator.transport.frames import Channel, Closed

Request = tuple[str, tuple[Any, ...]]
_SHORT_SECONDS = 0.002
SETUP_SECONDS = 300.0  # for loading members and their imports, whatever a step's deadline is


class Links:
    def __init__(self, channels: Sequence[Channel], plan: Plan, timeout: float) -> None:
        self._channels, self.plan, self.timeout = list(channels), plan, timeout
        self._queued: list[list[Request]] = [[] for _ in channels]
        self._tickets = itertools.count()
        self.lost: str | None = None
        self.state_of_model = ""  # what to tell the user if a worker is lost now
        self.busy = [0.0] * len(channels)  # seconds that each worker has worked
        self.spent = [0.0] * len(channels)  # seconds on its latest request
        self.round_trip = [0.0] * len(channels)

    def __len__(self) -> int:
        return len(self._channels)

    def name(self, worker: int) -> str:
        hosted = self.plan.hosted(worker)
        return f"Worker {worker} ({self.plan.workers[worker]}{f'; {hosted}' if hosted else ''})"

    def queue(self, worker: int, name: str, *args: Any) -> None:
        """Send with the next message, to save a wake-up."""
        self._queued[worker].append((name, args))
        if len(self._queued[worker]) > 64:
            self._send(worker, None, [])

    def tell_soon(self, requests: Mapping[int, Request]) -> None:
        """Like `tell`, but a worker whose work is too short to be worth a wake-up hears it with its next message."""
        for worker, request in requests.items():
            if self.spent[worker] < _SHORT_SECONDS:
                self.queue(worker, request[0], *request[1])
            else:
                self._send(worker, None, [request])

    def tell(self, requests: Mapping[int, Request]) -> None:
        """Send without waiting. A failure surfaces at that worker's next answer."""
        for worker, request in requests.items():
            self._send(worker, None, [request])

    def ask(self, requests: Mapping[int, Request], setup: bool = False) -> dict[int, Any]:
        """Send to all, then wait for all."""
        began = time.perf_counter()
        tickets = {worker: self.begin(worker, request) for worker, request in requests.items()}
        results, failures = {}, []
        for worker, ticket in tickets.items():
            try:
                results[worker] = self.finish(worker, ticket, setup)
            except ActorLost:
                raise
            except OrchestratorError as error:
                failures.append(error)
            self.round_trip[worker] = time.perf_counter() - began
        if failures:
            raise failures[0]
        return results

    def ask_all(self, name: str, *args: Any, setup: bool = False) -> list[Any]:
        return list(self.ask(dict.fromkeys(range(len(self)), (name, args)), setup).values())

    def begin(self, worker: int, request: Request) -> int:
        ticket = next(self._tickets)
        self._send(worker, ticket, [request])
        return ticket

    def finish(self, worker: int, ticket: int, setup: bool = False) -> Any:
        answered, timeout = None, max(self.timeout, SETUP_SECONDS) if setup else self.timeout
        while answered != ticket:  # an earlier wait may have been interrupted
            try:
                answered, failure, result, self.spent[worker], self.busy[worker] = self._channels[worker].receive(
                    timeout
                )
            except (Closed, TimeoutError) as error:
                raise self._lose(worker, error) from None
        if failure is None:
            return result
        during, kind, text = failure
        if kind == "memory":
            raise PlacementError(
                f"{self.name(worker)} ran out of memory in {during}: {text}\n"
                "Raise placement.fraction, add workers on other GPUs, or lower the batch size."
            )
        if kind == "exception":
            raise RemoteError(f"{self.name(worker)} raised in {during}:\n\n{text}")
        raise getattr(errors, kind, OrchestratorError)(f"{self.name(worker)}: {text}")

    def _send(self, worker: int, ticket: int | None, requests: list[Request]) -> None:
        if self.lost is not None:
            raise ActorLost(self.lost)
        try:
            self._channels[worker].send((ticket, self._queued[worker] + requests))
        except (Closed, TimeoutError) as error:
            raise self._lose(worker, error) from None
        self._queued[worker] = []

    def _lose(self, worker: int, error: Exception) -> ActorLost:
        how = "died" if isinstance(error, Closed) else f"did not answer within placement.timeout ({self.timeout:g} s)"
        self.lost = f"{self.name(worker)} {how}. {self.state_of_model}".strip()
        return ActorLost(self.lost)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        self.lost = self.lost or "The workers are gone: the orc.place block has ended."
