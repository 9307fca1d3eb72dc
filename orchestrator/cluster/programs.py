"""A step's requests under `orc.capture`.

While the coordinator records a step, each worker's requests are noted as its *program*. In a replay no request is made.
Each exchange is a host call that only posts tensors, and each worker goes through its program by itself, as one
recorded function. Requests without tensors, such as an optimiser's step, cost the coordinator nothing.

A recorded Routed call gives every worker all N rows, with labels that are zero for the other workers' rows. Where those
labels are on the host, the others' rows need not travel. The sender cuts them out. The worker pads what arrives to N
rows with zeros, and trims its answer to as many rows as came. The sender puts those back in their places.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from orchestrator.capture.function import Captured
from orchestrator.cluster import protocol
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.protocol import WorkerRequest, request, step_request
from orchestrator.cluster.server import CallKind, WorkerServer
from orchestrator.cluster.serving import ServingLoop
from orchestrator.errors import PlacementError
from orchestrator.transport import frames
from orchestrator.transport.link import Posted
from orchestrator.watch import recording

R = TypeVar("R")
Requests = Mapping[int, WorkerRequest[Any]]
# By worker. Of its request and its answer, only the rows with a label other than 0 travel.
Labels = Mapping[int, Tensor]


# The worker's side.


@dataclass
class ProgramCall:
    """One request of a captured step, without its tensors."""

    body: bytes
    posted: bool  # in a replay, does it wait for the coordinator to post them?
    rows: int  # if only some rows of its tensors travel: how many there are in all. Otherwise 0.
    __name__: str  # the request's, for errors and timelines
    position: int = 0  # in its worker's program
    answer: frames.TensorLayout | None = None  # of the tensors that it sends back, if it answers

    def __call__(self, server: WorkerServer, arrived: list[Tensor]) -> tuple[bytes, list[Tensor]]:
        """Outside a replay."""
        tensors = _pad(arrived, self.room_for(arrived, server.device)) if self.rows else arrived
        body, answer = self.carry_out(server, tensors)
        return body, self.trimmed(answer, arrived)

    def carry_out(self, server: WorkerServer, tensors: list[Tensor]) -> frames.EncodedMessage:
        return frames.encode(protocol.carry_out(server, frames.decode(self.body, tensors)))

    def room_for(self, arrived: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        shapes = [(self.rows, *tensor.shape[1:]) if self.rows else tensor.shape for tensor in arrived]
        return [tensor.new_empty(shape, device=device) for tensor, shape in zip(arrived, shapes)]

    def trimmed(self, answer: list[Tensor], arrived: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach()[: len(arrived[0])] for tensor in answer] if self.rows else answer


def _pad(tensors: Sequence[Tensor], into: list[Tensor]) -> list[Tensor]:
    for tensor, whole in zip(tensors, into):
        if tensor.shape == whole.shape:
            whole.copy_(tensor)
        else:
            whole[: len(tensor)].copy_(tensor)
            whole[len(tensor) :].zero_()
    return into


class ProgramRunner:
    """Runs a program as one captured function, which talks to the coordinator in host calls."""

    def __init__(self, server: WorkerServer, calls: list[ProgramCall]) -> None:
        self._server, self._calls = server, calls
        self._start = next((call.position for call in calls if call.posted), 0)
        self._given: dict[int, list[Tensor]] = {}  # by position: the call's tensors, at fixed addresses
        self._step = Captured(self._run, require=False, batches=False)

    def __call__(self, coordinator: ServingLoop, position: int, first: Posted) -> None:
        if position != self._start:
            raise PlacementError("A hook or a thread used placed members in the middle of a replayed step.")
        self._coordinator = coordinator
        self._take(position, first)
        self._step()
        self._server.replay_reason = None if self._step.recorded else self._step.reason or "It is warming up."

    def _run(self) -> None:
        before = set(self._server.calls)
        try:
            for position, call in enumerate(self._calls):
                if call.posted and position != self._start:
                    recording.host_call(self._receive, position)
                # Copies, because autograd may keep a gradient that it is given, as a parameter's `.grad`.
                _, answer = call.carry_out(self._server, [tensor.clone() for tensor in self._given.get(position, ())])
                if call.answer is None:
                    continue
                if (layout := frames.layout_of(answer)) != call.answer:
                    raise PlacementError(
                        f"The members gave {layout} where they gave {call.answer} when the step was recorded, from "
                        "inputs of the same shapes. Do not use orc.capture on this step."
                    )
                recording.host_call(self._answer, position, answer)
        finally:
            for made in set(self._server.calls) - before:
                self._server.drop(made)

    def _receive(self, position: int) -> None:
        self._take(position, self._coordinator.wait_for(position))

    def _take(self, position: int, posted: Posted) -> None:
        if position not in self._given:
            self._given[position] = self._calls[position].room_for(posted.tensors, self._server.device)
        self._arrived = posted.tensors
        _pad(posted.tensors, self._given[position])
        posted.buffer.release()

    def _answer(self, position: int, tensors: list[Tensor]) -> None:
        self._coordinator.answer(self._calls[position].trimmed(tensors, self._arrived))


def add_program(server: WorkerServer, key: int, calls: list[ProgramCall]) -> None:
    server.programs[key] = ProgramRunner(server, calls)


# The coordinator's side.


class Program(recording.Participant):
    """What each worker does in one recording. It lives as long as that recording."""

    def __init__(self, client: WorkerClient) -> None:
        self.client, self.key = client, next(protocol.KEYS)
        self.calls: dict[int, list[ProgramCall]] = defaultdict(list)  # by worker
        self.forwards: set[int | None] = set()  # the keys of the graphs that it makes
        self.kinds: list[CallKind] = []  # of its forwards
        self.has_own_requests = self._installed = False

    def add(self, calls: dict[int, ProgramCall]) -> None:
        for worker, call in calls.items():
            call.position = len(self.calls[worker])
            self.calls[worker].append(call)

    def finish(self) -> None:
        if self.has_own_requests and self.calls:
            recording.refuse(
                "both calls placed members and runs orc.for_each or an operation across members on them; "
                "capture the two parts by themselves"
            )
        self._unposted = [worker for worker, calls in self.calls.items() if not any(call.posted for call in calls)]
        recording.repeat(self._start_the_rest)

    def before_replay(self) -> None:
        """Install it at the first replay, since most recordings are only compared with the next and then dropped."""
        if not self._installed:
            self.client.queue({worker: request(add_program, self.key, own) for worker, own in self.calls.items()})
            self._installed = True
            weakref.finalize(self, self.client.forget, list(self.calls), self.key)

    def _start_the_rest(self) -> None:
        """A worker that is sent no tensors still has to hear that a replay is due."""
        for worker in self._unposted:
            self.client.post(worker, (), (self.key, 0), answered=False)


class _Exchange:
    """A host call. The first time it sends a request to each of some workers, and after that it posts the tensors."""

    def __init__(self, calls: dict[int, ProgramCall], send: Callable[[Requests], Any], program: Any) -> None:
        """Outside a recording there is no `program`, and no second time."""
        self._calls, self._send, self._program = calls, send, program
        self.answers: dict[int, tuple[bytes, int]] | None = None  # the first ones' bodies, and their counts of tensors

    @property
    def obeys(self) -> int:
        """How many of a step's deferred checks. After a bad label, a lone Routed container's workers get no rows."""
        return int(self._program.kinds == ["slots"])

    def __call__(self, tensors: list[list[Tensor]], labels: list[Tensor]) -> list[Tensor]:
        """Both have an entry for each worker, unless there are no labels. The result has all the answers' tensors."""
        rows = list(map(_rows_with, labels))
        if rows:
            tensors = list(map(_cut, tensors, rows))
        answers = self._request(tensors) if self.answers is None else self._post(tensors)
        if rows:
            answers = [_spread(answer, own, len(labels[0])) for answer, own in zip(answers, rows)]
        return [tensor for answer in answers for tensor in answer]

    def _request(self, tensors: list[list[Tensor]]) -> list[list[Tensor]]:
        requests = {worker: step_request(call, own) for (worker, call), own in zip(self._calls.items(), tensors)}
        answers = self._send(requests) or {}
        self.answers = {worker: (body, len(own)) for worker, (body, own) in answers.items()}
        return [[tensor.detach() for tensor in own] for _, own in answers.values()]

    def _post(self, tensors: list[list[Tensor]]) -> list[list[Tensor]]:
        client, answered = self._program.client, bool(self.answers)
        tickets = [
            client.post(worker, own, (self._program.key, call.position), answered)
            for (worker, call), own in zip(self._calls.items(), tensors)
        ]
        return list(map(client.finish, tickets)) if answered else []


def _rows_with(labels: Tensor) -> Tensor:
    """At least one, so that no message is empty."""
    rows = labels.nonzero().squeeze(1)
    return rows if len(rows) else rows.new_zeros(1)


def _cut(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [tensor.detach().index_select(0, rows) for tensor in tensors]


def _spread(tensors: Sequence[Tensor], rows: Tensor, total: int) -> list[Tensor]:
    return [tensor.new_zeros(total, *tensor.shape[1:]).index_copy_(0, rows, tensor) for tensor in tensors]


class StepClient:
    """WorkerClient's ways of making requests, for those that are part of a step and so belong in a recording."""

    def __init__(self, client: WorkerClient) -> None:
        self.client, self._capturing = client, False

    def program(self) -> Program | None:
        """Of the recording that is being made."""
        return recording.join(self, lambda: Program(self.client))

    def at_each_replay(self, ask: Callable[[Any], R], given: Any) -> R:
        """`ask(given)`, which makes requests of its own: now, and in every replay with that step's tensors.

        A worker cannot take those in the middle of a program. Their answers must always have the same form.
        """
        if (program := self.program()) is None:
            return ask(given)
        program.has_own_requests = True
        body, tensors = frames.encode(given)
        first: list[Any] = []

        def call(tensors: list[Tensor]) -> list[Tensor]:
            answer = frames.encode(ask(frames.decode(body, tensors)))
            form = [answer.body, frames.layout_of(answer.tensors)]
            if first and first != form:
                raise PlacementError(
                    "The workers' results differ in kind from those that were recorded. Do not capture this step."
                )
            first[:] = form
            return [tensor.detach() for tensor in answer.tensors]

        answered = recording.host_call(call, tensors)
        return frames.decode(first[0], answered)

    def ask(self, requests: Mapping[int, WorkerRequest[R]], labels: Labels | None = None) -> dict[int, R]:
        return self._exchange(requests, labels, self.client.ask, answered=True)

    def tell_soon(self, requests: Requests, labels: Labels | None = None) -> None:
        self._exchange(requests, labels, self.client.tell_soon, answered=False)

    def queue(self, requests: Requests) -> None:
        self._exchange(requests, None, self.client.queue, answered=False)

    def _exchange(
        self, requests: Requests, labels: Labels | None, send: Callable[[Requests], Any], answered: bool
    ) -> Any:
        if recording.capturing() != self._capturing:
            self._capturing = not self._capturing
            self.client.queue(self.client.to_all(request(WorkerServer.set_capturing, self._capturing)))
        program = self.program()
        if program is None and not labels:
            return send(requests)
        encoded = [frames.encode(asked.call) for asked in requests.values()]
        posted = answered or any(own.tensors for own in encoded)
        calls = {
            worker: ProgramCall(own.body, posted, len(labels[worker]) if labels else 0, protocol.name_of(asked.call))
            for (worker, asked), own in zip(requests.items(), encoded)
        }
        if program is not None:
            program.add(calls)
        if not posted:
            with recording.paused():
                return send(requests)
        exchange = _Exchange(calls, send, program)
        selecting = [labels[worker] for worker in requests] if labels else []
        arrived = iter(recording.host_call(exchange, [own.tensors for own in encoded], selecting))
        results = {}
        for worker, (body, count) in (exchange.answers or {}).items():
            tensors = list(itertools.islice(arrived, count))
            calls[worker].answer, results[worker] = frames.layout_of(tensors), frames.decode(body, tensors)
        return results
