"""A worker's main loop: take messages from the link, have the server carry them out, and answer.

In a replayed step only tensors are posted, and they go to the step's program. See programs.py.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor

from orchestrator.cluster import protocol
from orchestrator.cluster.protocol import Failure, WireCall
from orchestrator.cluster.server import WorkerServer
from orchestrator.transport.control import Closed
from orchestrator.transport.link import Link, Posted
from orchestrator.watch import recording

_REPLAY = "a replayed step"


class _Abandoned(Exception):
    """The coordinator has left a replay half-way, because of an exception or Ctrl-C."""


class ServingLoop:
    def __init__(self, server: WorkerServer, link: Link) -> None:
        self._server, self._link = server, link
        self._failure: Failure | None = None  # until an answer has reported it, nothing more is carried out
        self._ticket: int | None = None  # that is still to be answered
        self._began = self._spent = self._busy = 0.0
        self._program = -1  # that is running
        self._unexpected: Any = None  # the message that showed a replay to be abandoned

    def run(self) -> None:
        """Until the coordinator goes."""
        with suppress(Closed):
            while True:
                message, self._unexpected = self._unexpected or self._link.receive(None), None
                result, bulk = None, False
                if isinstance(message, Posted):
                    self._run_program(message)
                else:
                    self._ticket, bulk, calls = message
                    result = self._carry_out(calls)
                if self._ticket is not None:
                    self._send_result(result, bulk)

    def _carry_out(self, calls: Sequence[WireCall]) -> Any:
        result, server = None, self._server
        for call in calls:
            name = protocol.name_of(call)
            if self._failure is not None and name not in protocol.ALWAYS:
                continue
            self._began = time.perf_counter()
            try:
                with recording.as_captured() if server.capturing else nullcontext():
                    result = protocol.carry_out(server, call)
            except Exception as error:
                self._failure = self._failure or Failure.of(error, name)
            self._count(name)
        return result if self._failure is None else None

    def _count(self, name: str) -> None:
        now = time.perf_counter()
        self._spent, self._began = now - self._began, now
        self._busy += self._spent
        if self._server.spans is not None:
            self._server.spans.append((name, time.time() - self._spent, self._spent))

    def _send_result(self, result: Any, bulk: bool) -> None:
        ticket, failure, self._ticket, self._failure = self._ticket, self._failure, None, None
        try:
            self._link.send((ticket, failure, result, self._spent, self._busy), bulk)
        except (Closed, TimeoutError):
            raise
        except Exception as error:
            self._link.send((ticket, Failure.of(error, "sending its result"), None, self._spent, self._busy))

    def _run_program(self, posted: Posted) -> None:
        self._ticket, self._program, position = posted.note
        if self._failure is not None:
            return
        self._began = time.perf_counter()
        try:
            self._server.programs[self._program](self, position, posted)
        except _Abandoned:
            return
        except Closed:
            raise
        except Exception as error:
            self._failure = Failure.of(error, _REPLAY)
        self._count(_REPLAY)

    def wait_for(self, position: int) -> Posted:
        """The tensors of the program's call at `position`, once they have come."""
        self._count(_REPLAY)
        message = self._link.receive(None)
        if not isinstance(message, Posted) or message.note[1:] != (self._program, position):
            self._unexpected = message
            raise _Abandoned
        self._ticket, self._began = message.note[0], time.perf_counter()
        return message

    def answer(self, tensors: Sequence[Tensor]) -> None:
        self._count(_REPLAY)
        ticket, self._ticket = self._ticket, None
        self._link.post((ticket, self._spent, self._busy), tensors)
