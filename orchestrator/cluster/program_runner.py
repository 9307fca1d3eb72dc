"""A worker's side of a replayed step: its program of requests, as one captured function. See programs.py."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from orchestrator.capture.function import capture
from orchestrator.cluster import partial_rows, protocol
from orchestrator.cluster.server import ProgramCall, WorkerServer
from orchestrator.errors import PlacementError
from orchestrator.transport import frames
from orchestrator.transport.link import Link, Mailbox
from orchestrator.watch import recording


class ProgramPeer(Protocol):
    """The coordinator, as a running program meets it."""

    def wait_for(self, position: int) -> Mailbox:
        """The mailbox with the tensors of the program's call at `position`, once they have come."""

    def answer(self, mailbox: Mailbox, tensors: Sequence[Tensor], varying: bool) -> None: ...


class ProgramRunner:
    def __init__(self, calls: list[ProgramCall], server: WorkerServer, link: Link, coordinator: ProgramPeer) -> None:
        self._calls, self._server, self._link, self._coordinator = calls, server, link, coordinator
        self.start = next((position for position, call in enumerate(calls) if call.posted), -1)
        self._inboxes: dict[int, Mailbox] = {}
        self._given: dict[int, list[Tensor]] = {}  # by position: the call's tensors, at fixed addresses
        self._outboxes = {
            position: link.reserve(frames.size_of(call.answer))
            for position, call in enumerate(calls)
            if call.answer is not None
        }
        self._step = capture(self._run)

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
            self._given[position] = partial_rows.room_for(inbox.tensors, self._calls[position].rows)
        partial_rows.pad(inbox.tensors, self._given[position])

    def _answer(self, position: int, tensors: list[Tensor]) -> None:
        for inbox in self._inboxes.values():  # the coordinator fills one again only after an answer
            inbox.buffer.release()
        if varying := bool(self._calls[position].rows):
            tensors = [tensor[: len(self._inboxes[position].tensors[0])] for tensor in tensors]
        self._coordinator.answer(self._outboxes[position], tensors, varying)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            self._link.discard(outbox)
