"""A worker's main loop: take messages from the link, have the server carry them out, and answer."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.cluster import protocol
from orchestrator.cluster.protocol import Failure, WireCall
from orchestrator.cluster.server import WorkerServer
from orchestrator.transport.control import Closed
from orchestrator.transport.link import Link


class ServingLoop:
    def __init__(self, server: WorkerServer, link: Link) -> None:
        self._server, self._link = server, link
        self._failure: Failure | None = None  # until an answer has reported it, nothing more is carried out
        self._spent = self._busy = 0.0

    def run(self) -> None:
        """Until the coordinator goes."""
        with suppress(Closed):
            while True:
                ticket, bulk, calls = self._link.receive(None)
                result = self._carry_out(calls)
                if ticket is not None:
                    self._answer(ticket, result, bulk)

    def _carry_out(self, calls: Sequence[WireCall]) -> Any:
        result = None
        for call in calls:
            if self._failure is not None:
                return None
            began = time.perf_counter()
            try:
                result = protocol.carry_out(self._server, call)
            except Exception as error:
                result, self._failure = None, Failure.of(error, protocol.name_of(call))
            self._count(protocol.name_of(call), began)
        return result

    def _count(self, name: str, began: float) -> None:
        self._spent = time.perf_counter() - began
        self._busy += self._spent
        if self._server.spans is not None:
            self._server.spans.append((name, time.time() - self._spent, self._spent))

    def _answer(self, ticket: int, result: Any, bulk: bool) -> None:
        failure, self._failure = self._failure, None
        try:
            self._link.send((ticket, failure, result, self._spent, self._busy), bulk)
        except (Closed, TimeoutError):
            raise
        except Exception as error:
            self._link.send((ticket, Failure.of(error, "sending its result"), None, self._spent, self._busy))
