"""A worker's main loop: take messages from the link, have the server carry them out, and answer.

In a replayed step it runs its program of requests as one captured function. See programs.py.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor

from orchestrator.capture.function import Captured
from orchestrator.cluster import programs, protocol
from orchestrator.cluster.protocol import Failure, WireCall
from orchestrator.cluster.server import ProgramCall, WorkerServer
from orchestrator.errors import PlacementError
from orchestrator.transport import frames
from orchestrator.transport.control import Closed
from orchestrator.transport.link import Link, Mailbox, Posted
from orchestrator.watch import recording


class ProgramRunner:
    def __init__(self, calls: list[ProgramCall], server: WorkerServer, link: Link, coordinator: "ServingLoop") -> None:
        self._calls, self._server, self._link, self._coordinator = calls, server, link, coordinator
        self.start = next((position for position, call in enumerate(calls) if call.posted), -1)
        self._inboxes: dict[int, Mailbox] = {}
        self._given: dict[int, list[Tensor]] = {}  # by position: the call's tensors, at fixed addresses
        self._outboxes = {
            position: link.reserve(frames.size_of(call.answer))
            for position, call in enumerate(calls)
            if call.answer is not None
        }
        self._step = Captured(self._run, require=False, batches=False)

    def __call__(self, first: Mailbox) -> None:
        self._take(self.start, first)
        self._step()
        self._server.replay_reason = None if self._step.recorded else self._step.reason or "It is warming up."

    def _run(self) -> None:
        before = set(self._server.calls)
        try:
            for position, call in enumerate(self._calls):
                if call.posted and position != self.start:
                    recording.host_call(self._receive, position)
                # A mailbox's tensors never move, so the recording reads them where they arrive. It keeps copies,
                # because the next step's may arrive while this step's backward is still running.
                tensors = [tensor.clone() for tensor in self._given[position]] if call.posted else []
                result = protocol.carry_out(self._server, frames.decode(call.body, tensors))
                if call.answer is not None:
                    recording.host_call(self._answer, position, self._checked(frames.encode(result).tensors, call))
        finally:
            for made in set(self._server.calls) - before:
                self._server.drop(made)

    @staticmethod
    def _checked(tensors: list[Tensor], call: ProgramCall) -> list[Tensor]:
        if (layout := frames.layout_of(tensors)) != call.answer:
            raise PlacementError(
                f"The members gave {layout} where they gave {call.answer} when the step was recorded, from inputs of "
                "the same shapes. Do not use orc.capture on this step."
            )
        return tensors

    def _receive(self, position: int) -> None:
        self._take(position, self._coordinator.wait_for(position))

    def _take(self, position: int, inbox: Mailbox) -> None:
        self._inboxes[position] = inbox
        if position < 0 or not self._calls[position].rows:
            self._given[position] = inbox.tensors
            return
        if position not in self._given:
            self._given[position] = programs.room_for(inbox.tensors, self._calls[position].rows)
        programs.pad(inbox.tensors, self._given[position])

    def _answer(self, position: int, tensors: list[Tensor]) -> None:
        for inbox in self._inboxes.values():  # the coordinator fills one again only after an answer
            inbox.buffer.release()
        if varying := bool(self._calls[position].rows):
            tensors = [tensor[: len(self._inboxes[position].tensors[0])] for tensor in tensors]
        self._coordinator.answer(self._outboxes[position], tensors, varying)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            self._link.discard(outbox)


_REPLAY = "a replayed step"


class _Abandoned(Exception):
    """The coordinator has left a replay half-way, because of an exception or Ctrl-C."""


class ServingLoop:
    def __init__(self, server: WorkerServer, link: Link) -> None:
        self._server, self._link = server, link
        self._failure: Failure | None = None  # until an answer has reported it, nothing more is carried out
        self._ticket: int | None = None  # that is still to be answered
        self._began = self._spent = self._busy = 0.0
        self._runners: dict[int, ProgramRunner] = {}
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
        if self._runners:
            for number in self._runners.keys() - server.programs.keys():
                self._runners.pop(number).close()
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
            if self._program not in self._runners:
                calls = self._server.programs[self._program]
                self._runners[self._program] = ProgramRunner(calls, self._server, self._link, self)
            if position != self._runners[self._program].start:
                raise PlacementError("A hook or a thread used placed members in the middle of a replayed step.")
            self._runners[self._program](posted.mailbox)
        except _Abandoned:
            return
        except Closed:
            raise
        except Exception as error:
            self._failure = Failure.of(error, _REPLAY)
        self._count(_REPLAY)

    def wait_for(self, position: int) -> Mailbox:
        """The mailbox with the tensors of the program's call at `position`, once they have come."""
        self._count(_REPLAY)
        message = self._link.receive(None)
        if not isinstance(message, Posted) or message.note[1:] != (self._program, position):
            self._unexpected = message
            raise _Abandoned
        self._ticket, self._began = message.note[0], time.perf_counter()
        return message.mailbox

    def answer(self, mailbox: Mailbox, tensors: Sequence[Tensor], varying: bool) -> None:
        self._count(_REPLAY)
        ticket, self._ticket = self._ticket, None
        self._link.post(mailbox, tensors, (ticket, self._spent, self._busy), varying)
