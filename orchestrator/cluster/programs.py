"""A step's requests under `orc.capture`, on the coordinator.

While the coordinator records a step, each worker's requests are noted as its *program*. In a replay no request is made.
Each exchange is a host call that only puts tensors into fixed buffers, and each worker goes through its program by
itself, as one recorded function (serving.py).
Requests without tensors, such as an optimiser's step, cost nothing here.

A worker is sent only its own rows of tensors whose shapes a recording has fixed.

A recorded Routed call gives every worker all N rows, with labels that are zero for the other workers' rows. Where those
labels are on the host, the others' rows need not travel. The sender cuts them out. The worker pads what arrives to N
rows with zeros, and trims its answer to as many rows as came. The sender puts those back in their places.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from orchestrator.cluster import protocol
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.protocol import WorkerRequest, request, step_request
from orchestrator.cluster.server import CallKind, ProgramCall, WorkerServer
from orchestrator.transport import frames
from orchestrator.transport.link import Mailbox
from orchestrator.watch import recording


def rows_with(labels: Tensor) -> Tensor:
    """At least one, so that no message is empty."""
    rows = labels.nonzero().squeeze(1)
    return rows if len(rows) else rows.new_zeros(1)


def cut(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [tensor.detach().index_select(0, rows) for tensor in tensors]


def pad(tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
    for tensor, whole in zip(tensors, into):
        whole[: len(tensor)].copy_(tensor)
        whole[len(tensor) :].zero_()


def room_for(tensors: Sequence[Tensor], total: int) -> list[Tensor]:
    return [tensor.new_zeros(total, *tensor.shape[1:]) for tensor in tensors]


def spread(tensors: Sequence[Tensor], rows: Tensor, total: int) -> list[Tensor]:
    return [whole.index_copy_(0, rows, tensor) for whole, tensor in zip(room_for(tensors, total), tensors)]


def carry_out(server: WorkerServer, body: bytes, tensors: list[Tensor], total: int) -> tuple[bytes, list[Tensor]]:
    """A request that has been cut, outside a replay."""
    pad(tensors, padded := room_for(tensors, total))
    answer = frames.encode(protocol.carry_out(server, frames.decode(body, padded)))
    return answer.body, [tensor.detach()[: len(tensors[0])] for tensor in answer.tensors]


R = TypeVar("R")
Requests = Mapping[int, WorkerRequest[Any]]
# By worker. Of its request and its answer, only the rows with a label other than 0 travel.
Labels = Mapping[int, Tensor]
_Ended = list[tuple[int, dict[int, dict[int, Mailbox]]]]  # programs' numbers, with their mailboxes
_numbers = itertools.count()


class Program(recording.Participant):
    """What each worker does in one recording. It lives as long as that recording."""

    def __init__(self, client: WorkerClient, ended: _Ended) -> None:
        self.client, self.number = client, next(_numbers)
        self.calls: dict[int, list[ProgramCall]] = defaultdict(list)  # by worker
        self.sizes: dict[int, dict[int, int]] = defaultdict(dict)  # by worker and position: the bytes that are sent
        self.mailboxes: dict[int, dict[int, Mailbox]] = {}  # likewise, from the first replay on
        self.forwards: set[int | None] = set()  # the ids of the graphs that it makes
        self.kinds: list[CallKind] = []  # of its forwards
        self.has_own_requests = False
        weakref.finalize(self, ended.append, (self.number, self.mailboxes))

    def finish(self) -> None:
        if self.has_own_requests and self.calls:
            recording.refuse(
                "both calls placed members and runs orc.for_each or an operation across members on them; "
                "capture the two parts by themselves"
            )
        recording.repeat(self._start_the_rest)

    def before_replay(self) -> None:
        """Install it at the first replay, since most recordings are only compared with the next and then dropped."""
        if self.mailboxes:
            return
        for worker, calls in self.calls.items():
            link = self.client.links[worker]
            sizes = self.sizes[worker] or {-1: 0}  # one that is sent no tensors still has to be started
            self.mailboxes[worker] = {position: link.reserve(size) for position, size in sizes.items()}
            self.client.queue({worker: request(WorkerServer.add_program, self.number, calls)})

    def _start_the_rest(self) -> None:
        for worker, own in self.mailboxes.items():
            if -1 in own:
                self.client.post(worker, own[-1], (), (self.number, -1), answered=False)


class _Exchange:
    """A host call. The first time it makes the requests, and after that it posts their tensors."""

    def __init__(self, program: Program, positions: dict[int, int], first: Callable[[], Any], answered: bool) -> None:
        self._program, self._positions, self._answered = program, positions, answered
        self._first: Callable[[], Any] | None = first

    @property
    def obeys(self) -> int:
        """How many of a step's deferred checks. After a bad label, a lone Routed container's workers get no rows."""
        return int(self._program.kinds == ["slots"])

    def __call__(self, tensors: list[list[Tensor]], labels: list[Tensor]) -> list[Tensor] | None:
        """Both have an entry for each worker, unless there are no labels. The result has all the answers' tensors."""
        if self._first is not None:
            first, self._first = self._first, None
            return first()
        program, client = self._program, self._program.client
        rows, tickets = list(map(rows_with, labels)), []
        for n, (worker, position) in enumerate(self._positions.items()):
            own = cut(tensors[n], rows[n]) if rows else tensors[n]
            mailbox, place = program.mailboxes[worker][position], (program.number, position)
            tickets.append(client.post(worker, mailbox, own, place, self._answered, varying=bool(rows)))
        if not self._answered:
            return None
        answers = list(map(client.finish, tickets))
        if rows:
            answers = [spread(answer, own, len(labels[0])) for answer, own in zip(answers, rows)]
        return [tensor for answer in answers for tensor in answer]


class StepClient:
    """WorkerClient's ways of making requests, for those that are part of a step and so belong in a recording."""

    def __init__(self, client: WorkerClient) -> None:
        self._client = client
        self._ended: _Ended = []
        self._capturing = False

    def program(self) -> Program | None:
        """Of the recording that is being made."""
        return recording.join(self, lambda: Program(self._client, self._ended))

    def outside_programs(self) -> None:
        """The step makes requests of its own at each replay, which a worker cannot take in the middle of a program."""
        if (program := self.program()) is not None:
            program.has_own_requests = True

    def ask(self, requests: Mapping[int, WorkerRequest[R]], labels: Labels | None = None) -> dict[int, R]:
        self._prepare()
        if (program := self.program()) is None:
            return self._ask_now(requests, labels)
        answers: dict[int, frames.EncodedMessage] = {}

        def first() -> list[Tensor]:
            answers.update({worker: frames.encode(own) for worker, own in self._ask_now(requests, labels).items()})
            return [tensor.detach() for answer in answers.values() for tensor in answer.tensors]

        tensors = iter(self._record(program, requests, labels, first, answered=True))
        results = {}
        for worker, answer in answers.items():
            calls = program.calls[worker]
            calls[-1] = calls[-1]._replace(answer=frames.layout_of(answer.tensors))
            results[worker] = frames.decode(answer.body, list(itertools.islice(tensors, len(answer.tensors))))
        return results

    def _ask_now(self, requests: Requests, labels: Labels | None) -> dict[int, Any]:
        answers = self._client.ask(_cut(requests, labels))
        if labels:
            for worker, (body, tensors) in answers.items():
                answers[worker] = frames.decode(body, spread(tensors, rows_with(labels[worker]), len(labels[worker])))
        return answers

    def tell_soon(self, requests: Requests, labels: Labels | None = None) -> None:
        self._without_answer(requests, labels, self._client.tell_soon)

    def queue(self, requests: Requests) -> None:
        self._without_answer(requests, None, self._client.queue)

    def _without_answer(self, requests: Requests, labels: Labels | None, send: Callable[[Requests], None]) -> None:
        self._prepare()
        if (program := self.program()) is None:
            send(_cut(requests, labels))
        else:
            self._record(program, requests, labels, lambda: send(_cut(requests, labels)), answered=False)

    def _record(
        self, program: Program, requests: Requests, labels: Labels | None, first: Callable[[], Any], answered: bool
    ) -> Any:
        encoded = {worker: frames.encode(asked.call) for worker, asked in requests.items()}
        posted = answered or any(own.tensors for own in encoded.values())
        positions = {}
        for worker, own in encoded.items():
            positions[worker] = len(program.calls[worker])
            program.calls[worker].append(ProgramCall(own.body, posted, rows=len(labels[worker]) if labels else 0))
            if posted:
                program.sizes[worker][positions[worker]] = frames.size_of(frames.layout_of(own.tensors))
        if not posted:
            with recording.paused():
                return first()
        exchange = _Exchange(program, positions, first, answered)
        selecting = [labels[w] for w in requests] if labels else []
        return recording.host_call(exchange, [own.tensors for own in encoded.values()], selecting)

    def _prepare(self) -> None:
        client = self._client
        if recording.capturing() != self._capturing:
            self._capturing = not self._capturing
            client.queue(client.to_all(request(WorkerServer.set_capturing, self._capturing)))
        while self._ended:
            number, mailboxes = self._ended.pop()
            for worker, own in mailboxes.items():
                client.queue({worker: request(WorkerServer.drop_program, number)})
                for mailbox in own.values():
                    client.links[worker].discard(mailbox)


def _cut(requests: Requests, labels: Labels | None) -> Requests:
    if not labels:
        return requests
    made = {}
    for worker, asked in requests.items():
        body, tensors = frames.encode(asked.call)
        rows = cut(tensors, rows_with(labels[worker]))
        made[worker] = step_request(carry_out, body, rows, len(labels[worker]))
    return made
