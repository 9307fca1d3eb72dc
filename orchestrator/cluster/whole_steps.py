"""`orc.for_each` on placed members: each worker runs the whole function on its own members.

The function and its arguments are pickled at every call, with their tensors set aside. A worker is sent only what
differs from the previous call, and keeps the rest as the same objects, so that its checks and recordings stay valid.

The worker's side comes first, and also serves the operations across members.
"""

import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.devices import autocast_on, in_modes
from orchestrator.batching import loop
from orchestrator.batching.active import zeros_like
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.function import ForEach
from orchestrator.batching.streams import States, Streams
from orchestrator.capture.function import Captured
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.hosted import HostedMembers
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.protocol import KEYS, WorkerRequest, request, step_request
from orchestrator.cluster.screening import Answer, Screen, TrialSetting
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.modules import note_stepped
from orchestrator.compat.tensors import version, without_interception
from orchestrator.errors import PlacementError
from orchestrator.fallbacks import first_line
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.trial import Trial, Verdict
from orchestrator.optim.groups import PerMember, per_member
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage import memory
from orchestrator.transport import frames
from orchestrator.watch import recording
from orchestrator.watch.arguments import entries_of, flatten, leaf_by_leaf, with_entries
from orchestrator.watch.call import Refusal
from orchestrator.watch.compare import same_bits


class Share:
    """Stands for a worker's share of a placed container, or of an optimiser."""

    def __init__(self, owner: Any) -> None:
        self.key: str | int = owner.key if isinstance(owner, Optimizer) else owner.remote.placed.name

    def on(self, server: WorkerServer) -> Any:
        return server.hosted[self.key] if isinstance(self.key, str) else server.optimizers[self.key]


class OwnValues:
    """A value for each member, which is no list for whatever walks a tree."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class Changes(NamedTuple):
    bodies: list[bytes | None]  # the function's pickle and the arguments'; None for one that is as before
    in_function: int  # how many of the tensors are the function's
    tensors: list[Tensor | None]  # likewise


class Modes(NamedTuple):
    """Of the coordinator's call."""

    grad: bool
    autocast: torch.dtype | None
    captured: bool


class Outcome(NamedTuple):
    result: Any
    reason: str | None  # why it was not batched
    edited: dict[int, Tensor]  # by position, the tensors that the function has edited
    flags: dict[str, dict[int, list[bool]]]  # by container, the training flags, if it has changed any


class _Function:
    """One function with its latest arguments."""

    def __init__(self) -> None:
        self.streams: Streams | None = None
        self.bodies: list[bytes] = [b"", b""]
        self.tensors: list[Tensor] = []

    def update(self, changes: Changes) -> None:
        new = [body is not None for body in changes.bodies]
        self.bodies = [body or old for old, body in zip(self.bodies, changes.bodies)]
        tensors: list[Any] = []
        for n, (tensor, kept) in enumerate(zip(changes.tensors, chain(self.tensors, repeat(None)))):
            if tensor is None:
                tensors.append(kept)
            elif kept is not None and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype):
                tensors.append(kept.copy_(tensor))
            else:
                tensors.append(tensor)
                new[n >= changes.in_function] = True
        self.tensors = tensors
        if new[0]:
            function, in_dims = frames.decode(self.bodies[0], tensors[: changes.in_function])
            self.each = ForEach(function, in_dims, None)
            self.captured = Captured(self.each, require=False, batches=False)
        if new[1]:
            self.arguments = frames.decode(self.bodies[1], tensors[changes.in_function :])
        self.each.streams = self.streams

    def given(self, server: WorkerServer) -> tuple[Any, Any, dict[str, HostedMembers]]:
        """The arguments, with this worker's share of each, and the containers among them."""
        shares: dict[Any, Any] = {}

        def resolved(leaves: list[Any]) -> Any:
            return shares.setdefault(leaves[0].key, leaves[0].on(server)) if isinstance(leaves[0], Share) else leaves[0]

        def own(leaves: list[Any]) -> Any:
            return per_member([leaves[0].values[i] for i in numbers]) if isinstance(leaves[0], OwnValues) else leaves[0]

        given = leaf_by_leaf([self.arguments], resolved)
        containers = {name: one for name, one in shares.items() if isinstance(one, HostedMembers)}
        numbers = next(iter(containers.values())).numbers
        args, kwargs = leaf_by_leaf([given], own)
        return args, kwargs, containers


def _function(server: WorkerServer, key: int) -> _Function:
    return server.scratch.setdefault(key, _Function())


def set_streams(server: WorkerServer, key: int, seeds: list[int], states: States) -> None:
    function = _function(server, key)
    if function.streams is None or len(function.streams) != len(seeds):
        function.streams = Streams(seeds)
    function.streams.restore(range(len(seeds)), states)


def streams_of(server: WorkerServer, key: int) -> States:
    streams = _function(server, key).streams
    assert streams is not None
    return streams.saved(range(len(streams)))[1]


def update(server: WorkerServer, key: int, changes: Changes) -> None:
    _function(server, key).update(changes)


def try_out(server: WorkerServer, key: int, i: int, setting: TrialSetting) -> Answer:
    function = _function(server, key)
    arguments = function.each.bind(*function.given(server)[:2])
    hosted: Any = arguments.containers
    with setting.repeated_on(server) as trial:
        signatures, position = [one.signature(i) for one in hosted], hosted[0].numbers.index(i)
        return Answer.of(trial, loop.try_out(trial, function.each.function, arguments, position, signatures))


def run(server: WorkerServer, key: int, changes: Changes, modes: Modes) -> Outcome:
    function = _function(server, key)
    function.update(changes)
    args, kwargs, containers = function.given(server)
    flags = {name: one.flags() for name, one in containers.items()}
    versions = list(map(version, function.tensors))
    try:
        # The coordinator's recording is not this worker's.
        with recording.as_captured(False), in_modes(server.device, modes.grad, modes.autocast):
            result = (function.captured if modes.captured else function.each)(*args, **kwargs)
    finally:
        new_flags = {name: now for name, one in containers.items() if (now := one.flags()) != flags[name]}
        for name in containers if function.each.looped else new_flags:
            containers[name].look_again()
    server.replay_reason = function.captured.reason
    if any(isinstance(leaf, Optimizer) for leaf in flatten((args, kwargs))[0]):  # its step has ended the graph
        result = leaf_by_leaf([result], lambda leaves: trees.map_tensors(Tensor.detach, leaves[0]))
    return Outcome(
        _with_lists_marked(result),
        function.each.looped,
        {n: tensor for n, tensor in enumerate(function.tensors) if version(tensor) != versions[n]},
        new_flags,
    )


def _with_lists_marked(result: Any) -> Any:
    """Values that cannot be stacked, such as text, come as a list with one for each member."""
    if (entries := entries_of(result)) is None:
        return result
    if type(result) is list and any(entries_of(v) is None and not isinstance(v, Tensor | None) for v in result):
        return OwnValues(result)
    return with_entries(result, {key: _with_lists_marked(item) for key, item in entries.items()})


@torch.no_grad()
def on_shares(server: WorkerServer, function: Callable[..., Any], shares: Sequence[Share], arguments: tuple) -> Any:
    with recording.as_captured(False):
        return function(*(share.on(server) for share in shares), *arguments)


Hosts = dict[int, tuple[int, ...]]  # by worker, its members


class Division(NamedTuple):
    """Who gets a tensor: each member its entry on the axis `dim`, or one `member` all of it, or else everyone."""

    dim: int | None = None
    member: int | None = None


class Message(NamedTuple):
    """A call, as two pickles. The function's has the first `in_function` of the tensors."""

    bodies: tuple[bytes, bytes]
    in_function: int
    tensors: list[Tensor]
    divisions: list[Division]

    def undivided(self) -> list[Tensor]:
        return [tensor for tensor, division in zip(self.tensors, self.divisions) if division == Division()]


def _message_of(each: ForEach, arguments: Arguments) -> Message:
    divisions: dict[int, Division] = {}

    def marked(tensor: Tensor, division: Division) -> Tensor:
        own = tensor.detach().requires_grad_(tensor.requires_grad)  # the same tensor may also be given whole
        divisions[id(own)] = division
        return own

    def sendable(part: Part) -> Any:
        if isinstance(part.value, Tensor):
            return marked(part.value, Division(dim=part.dim))
        if isinstance(part.value, PerMember):
            values = enumerate(part.value.values)
            return OwnValues([marked(v, Division(member=i)) if isinstance(v, Tensor) else v for i, v in values])
        return Share(part.value)

    given = arguments.replaced(sendable)
    if arguments.active is not None:
        given[1]["active"] = marked(arguments.active, Division(dim=0))
    try:
        function, rest = frames.encode((_by_value(each.function), each.in_dims)), frames.encode(given)
    except Exception as error:
        raise Refusal(f"cannot be sent to the workers ({first_line(error)})", with_place=False) from error
    tensors = function.tensors + rest.tensors
    found = [divisions.get(id(tensor), Division()) for tensor in tensors]
    return Message((function.body, rest.body), len(function.tensors), tensors, found)


def _by_value(function: Any) -> Any:
    """Pickled by name, a function would find on the worker the globals that its module had when it was imported."""
    if type(function) is not types.FunctionType:
        return function
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy


def _same(one: Tensor, other: Tensor | None) -> bool:
    """By their bytes, since an edit through `.data` or NumPy leaves no other mark."""
    return other is not None and same_bits(one, other)


class RemoteFunction:
    """What the workers of one placement have of one function."""

    def __init__(self, client: WorkerClient) -> None:
        self._client, self.key = client, next(KEYS)
        self._lent: tuple[Streams, Hosts] | None = None
        self._sent: tuple[Any, ...] | None = None  # the layout and the pickles of the latest call
        self._copies: list[Any] = []  # of its tensors
        weakref.finalize(self, client.forget, range(len(client)), self.key)

    def run(self, message: Message, hosts: Hosts, streams: Streams | None, modes: Modes) -> list[Outcome]:
        if streams is not None:
            self._lend(streams, hosts)
        try:
            with self._changes(message, hosts) as changes:
                outcomes = self._client.ask({w: step_request(run, self.key, own, modes) for w, own in changes.items()})
                for worker, outcome in outcomes.items():
                    self._take_edits(message, hosts[worker], outcome.edited)
        finally:
            if streams is not None and streams.has_users_generators:
                streams.recall()
        edited = any(outcome.edited for outcome in outcomes.values())
        if edited and not all(map(_same, message.tensors, self._copies)):
            raise PlacementError(
                "The function under orc.for_each edits an argument that shares memory with another, and on workers "
                'each is a copy. Clone it, or use the "local" placement. The members have taken this step.'
            )
        return list(outcomes.values())

    def update(self, message: Message, hosts: Hosts) -> None:
        with self._changes(message, hosts) as changes:
            self._client.ask({w: step_request(update, self.key, own) for w, own in changes.items()})

    @contextmanager
    def _changes(self, message: Message, hosts: Hosts) -> Iterator[dict[int, Changes]]:
        """What each worker lacks, for the block to send. If that fails, the next call sends everything."""
        tensors, layout = message.tensors, (hosts, message.divisions, message.in_function)
        sent, self._sent = self._sent, None
        if sent is None or sent[0] != layout:
            sent, self._copies = (layout, (None, None)), [None] * len(tensors)
        bodies = [None if body == old else body for body, old in zip(message.bodies, sent[1])]
        changes = {worker: Changes(bodies, message.in_function, [None] * len(tensors)) for worker in hosts}
        for n, tensor in enumerate(tensors):
            if not _same(tensor, self._copies[n]):
                self._copies[n] = tensor.detach().clone(memory_format=torch.contiguous_format)
                for worker, held in hosts.items():
                    changes[worker].tensors[n] = _part(tensor.detach(), message.divisions[n], held)
        yield changes
        self._sent = layout, message.bodies

    @torch.no_grad()
    def _take_edits(self, message: Message, held: tuple[int, ...], edited: dict[int, Tensor]) -> None:
        for n, value in edited.items():
            dim = message.divisions[n].dim
            for tensor in (message.tensors[n], self._copies[n]):
                if dim is None:
                    tensor.copy_(value)
                else:
                    tensor.index_copy_(dim, memory.index(held, tensor.device), value.to(tensor.device))

    def _lend(self, streams: Streams, hosts: Hosts) -> None:
        """The random streams stay on the workers until something here needs them."""
        if self._lent != (streams, hosts):
            streams.recall()
            self._client.ask({w: request(set_streams, self.key, *streams.saved(held)) for w, held in hosts.items()})
            self._lent, streams.away = (streams, hosts), self._recall

    def _recall(self) -> None:
        if self._lent is not None:
            (streams, hosts), self._lent = self._lent, None
            streams.away = None
            if self._client.lost is None:
                for worker, states in self._client.ask(dict.fromkeys(hosts, request(streams_of, self.key))).items():
                    streams.restore(hosts[worker], states)


def _part(tensor: Tensor, division: Division, held: tuple[int, ...]) -> Tensor:
    if division.dim is None:
        return tensor if division.member is None or division.member in held else tensor.new_empty(0)
    if held[-1] - held[0] + 1 == len(held):
        return tensor.narrow(division.dim, held[0], len(held))
    return memory.taken(tensor, held, division.dim)


class WholeStep(Screen, recording.Participant):
    """One call of a function under `orc.for_each`."""

    def __init__(self, members: RemoteMembers, remote: RemoteFunction, each: ForEach, arguments: Arguments) -> None:
        self._remote, self._each, self._arguments = remote, each, arguments
        self._owners = [*arguments.containers, *arguments.optimizers]
        if (placed := members.ready_together(self._owners)) is None:
            raise Refusal(
                "is given containers that are not all placed on the workers alike; place them together, in one model",
                with_place=False,
            )
        self._placed, self._message = placed, self._pickled()
        self._modes = Modes(torch.is_grad_enabled(), autocast_on(members.client.links[0].device), recording.capturing())
        super().__init__(members, [one.remote.placed for one in arguments.containers], self._message.tensors)

    def _pickled(self) -> Message:
        with without_interception(), recording.paused():
            return _message_of(self._each, self._arguments)

    def run(self) -> tuple[Any, str | None]:
        """The result, and why it was not batched."""
        members, arguments = self.members, self._arguments
        for optimizer in arguments.optimizers:
            optimizer.spread()  # pickling a function that reaches it has brought its state back
            if optimizer.has_unplaced_parameters:
                arguments.check_optimizers()
            members.optimizers[optimizer.key].before_step()
        members.mirror.send_grads()
        leaves = [list(leaf.values) if isinstance(leaf, PerMember) else leaf for leaf in arguments.signature()[1]]
        sent = self._message.tensors
        self.require_fit(self._each, leaves, (members.mirror.is_viewed_by(sent), *(one.requires_grad for one in sent)))
        members.ready_together(self._owners)  # a trial may have sent the members again
        recording.join(self, lambda: self)
        if self._each.streams is not None:
            members.streams.add(self._each.streams)
        parts = members.steps.at_each_replay(self._ask, self._message.tensors)
        if self._reason is not None:
            recording.refuse(f"runs its members one by one on the workers, because {self._reason}")
        elif any(isinstance(leaf, OwnValues) for leaf in trees.flatten(parts)[0]):
            recording.refuse("returns values other than tensors from the workers")
        return _joined(parts, self._placed), self._reason

    def _ask(self, tensors: list[Tensor]) -> list[Any]:
        message, mirror = self._message._replace(tensors=tensors), self.members.mirror
        outcomes = self._remote.run(message, self._placed.hosts, self._each.streams, self._modes)
        self._reason = next((outcome.reason for outcome in outcomes if outcome.reason), None)
        mirror.grads_there = True
        for outcome in outcomes:
            for name, flags in outcome.flags.items():
                self.members.placed[name].take_flags(flags)
        for optimizer in self._arguments.optimizers:
            note_stepped(optimizer)
            mirror.count_step()
        mirror.after_computing()
        return [outcome.result for outcome in outcomes]

    def here(self, trial: Trial, i: int, signatures: list[ModuleSignature]) -> Verdict:
        sent, mirror = set(self._message.tensors), self.members.mirror
        if not sent.isdisjoint(mirror.keys) or mirror.is_viewed_by(self._message.tensors):
            return Verdict("reaches placed members other than as its arguments")
        verdict = loop.try_out(trial, self._each.function, self._arguments, i, signatures)
        verdict.outside = [tensor for tensor in verdict.outside if tensor.requires_grad or tensor not in sent]
        return verdict

    def there(self, i: int, setting: TrialSetting) -> WorkerRequest[Answer]:
        self.members.ready_together(self._owners)  # the members may have been sent again
        self._remote.update(self._message, self._placed.hosts)
        return request(try_out, self._remote.key, i, setting)

    def check(self) -> str | None:
        """The function has run on the workers, where no recording saw what it reads. So it is pickled again."""
        if self.members.client.lost is None and all(one.site for one in self._arguments.containers):
            then, now = self._message, self._pickled()
            if then.bodies == now.bodies and all(map(is_, then.undivided(), now.undivided())):
                return None
        return "something that a function under orc.for_each uses has changed"


def _joined(parts: Sequence[Any], placed: PlacedContainer) -> Any:
    """The workers' results, each stacked over its own members, as those of all the members."""
    counts = list(map(len, placed.hosts.values()))
    if (known := next((part for part in parts if part is not None), None)) is not None:  # a loop with none active
        parts = [_idle(known, count) if part is None else part for part, count in zip(parts, counts)]

    def join(leaves: list[Any]) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            return placed.joined(leaves)
        values = [value for leaf, count in zip(leaves, counts) for value in getattr(leaf, "values", [leaf] * count)]
        return trees.stacked([values[n] for n in placed.positions])

    for tensor in trees.tensors(list(parts)):
        if tensor.requires_grad:
            tensor.register_hook(_refuse_backward)
    return leaf_by_leaf(parts, join)


def _idle(like: Any, count: int) -> Any:
    def zeros(leaves: list[Any]) -> Any:
        if isinstance(leaf := leaves[0], OwnValues):
            return OwnValues([zeros_like(leaf.values[0])] * count)
        return None if leaf is None else leaf.new_zeros(count, *leaf.shape[1:])

    return leaf_by_leaf([like], zeros)


def _refuse_backward(_: Tensor) -> None:
    raise PlacementError(
        "The graph of a result of orc.for_each stays on the workers. Call backward inside the function."
    )
