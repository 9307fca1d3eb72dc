"""`orc.for_each` on placed members: each worker runs the whole function on its own members.

The function and its arguments are pickled at every call, with their tensors set aside. A worker is sent only what
differs from the previous call, and keeps the rest as the same objects, so that its checks and recordings stay valid.

The worker's side comes first, and also serves the operations across members.
"""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.devices import in_modes
from orchestrator.batching import loop
from orchestrator.batching.active import zeros_like
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.function import ForEach
from orchestrator.batching.streams import States, Streams
from orchestrator.capture.function import Captured
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.hosted import HostedMembers
from orchestrator.cluster.protocol import KEYS, request, step_request
from orchestrator.cluster.screening import Answer, TrialSetting
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import version
from orchestrator.errors import PlacementError
from orchestrator.fallbacks import first_line
from orchestrator.members.trial import Trial
from orchestrator.optim.groups import PerMember, per_member
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage import memory
from orchestrator.transport import frames
from orchestrator.watch import recording
from orchestrator.watch.arguments import entries_of, flatten, leaf_by_leaf, with_entries
from orchestrator.watch.call import Refusal
from orchestrator.watch.compare import same_bits


class Share:
    """Stands for a worker's share of the container with this name, or of the optimiser with this key."""

    def __init__(self, key: str | int) -> None:
        self.key = key

    def on(self, server: WorkerServer) -> Any:
        return server.hosted[self.key] if isinstance(self.key, str) else server.optimizers[self.key]


class OwnValues:
    """A value for each member, which is no list for whatever walks a tree."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class Changes(NamedTuple):
    bodies: list[bytes | None]  # the function's pickle and the arguments'; None for one that is as before
    in_function: int  # how many of the tensors are the function's
    count: int  # type: ignore[assignment]
    tensors: dict[int, Tensor]  # by position, those that have changed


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
        self.tensors: dict[int, Tensor] = {}

    def update(self, changes: Changes) -> None:
        new = [body is not None for body in changes.bodies]
        self.bodies = [old if body is None else body for old, body in zip(self.bodies, changes.bodies)]
        for n, tensor in changes.tensors.items():
            old = self.tensors.get(n)
            if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
                old.copy_(tensor)
            else:
                self.tensors[n], new[n >= changes.in_function] = tensor, True
        self.tensors = {n: self.tensors[n] for n in range(changes.count)}
        tensors = list(self.tensors.values())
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
    with server.trial(setting) as trial:
        signatures, position = [one.signature(i) for one in hosted], hosted[0].numbers.index(i)
        return Answer.of(trial, loop.try_out(trial, function.each.function, arguments, position, signatures))


def run(server: WorkerServer, key: int, changes: Changes, modes: Modes) -> Outcome:
    function = _function(server, key)
    function.update(changes)
    args, kwargs, containers = function.given(server)
    flags = {name: one.flags() for name, one in containers.items()}
    versions = list(map(version, function.tensors.values()))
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
        {n: tensor for (n, tensor), then in zip(function.tensors.items(), versions) if version(tensor) != then},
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
def on_shares(
    server: WorkerServer, function: Callable[..., Any], shares: Sequence[Share], body: bytes, tensors: list[Tensor]
) -> Any:
    with recording.as_captured(False):
        return function(*(share.on(server) for share in shares), *frames.decode(body, tensors))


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


def message_of(each: ForEach, arguments: Arguments, share_of: Callable[[Any], Share]) -> Message:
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
        return share_of(part.value)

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


def _index(held: tuple[int, ...], like: Tensor) -> Tensor:
    return memory.index(held, like.device)


class WholeSteps:
    """What the workers of one placement have of one function."""

    def __init__(self, client: WorkerClient) -> None:
        self._client, self.key = client, next(KEYS)
        self._lent: tuple[Streams, Hosts] | None = None
        self._forget()
        weakref.finalize(self, client.forget, range(len(client)), self.key)

    def _forget(self) -> None:
        self._sent: tuple[Any, ...] | None = None  # the hosts, the pickles and the divisions of the latest call
        self._copies: list[Tensor | None] = []  # of its tensors

    def run(self, message: Message, hosts: Hosts, streams: Streams | None, modes: Modes) -> dict[int, Outcome]:
        if streams is not None:
            self._lend(streams, hosts)
        changes = self._changes(message, hosts)
        try:
            outcomes = self._client.ask({w: step_request(run, self.key, own, modes) for w, own in changes.items()})
            for worker, outcome in outcomes.items():
                self._take_edits(message, hosts[worker], outcome.edited)
            if any(outcome.edited for outcome in outcomes.values()) and not all(
                map(_same, message.tensors, self._copies)
            ):
                raise PlacementError(
                    "The function under orc.for_each edits an argument that shares memory with another, and on workers "
                    'each is a copy. Clone it, or use the "local" placement. The members have taken this step.'
                )
        except BaseException:
            self._forget()
            raise
        finally:
            if streams is not None and streams.has_users_generators:
                self.recall()
        return outcomes

    def repeat_trial(self, message: Message, hosts: Hosts, worker: int, i: int, trial: Trial) -> Answer:
        changes = self._changes(message, hosts)
        try:
            self._client.ask({w: step_request(update, self.key, own) for w, own in changes.items()})
            asked = request(try_out, self.key, i, TrialSetting.of(trial))
            return self._client.ask({worker: asked}, setup=True)[worker]
        except BaseException:
            self._forget()
            raise

    def _changes(self, message: Message, hosts: Hosts) -> dict[int, Changes]:
        tensors, layout = message.tensors, (hosts, message.divisions, message.in_function)
        if self._sent is None or self._sent[0] != layout:
            self._sent, self._copies = (layout, (None, None)), [None] * len(tensors)
        bodies = [None if body == old else body for body, old in zip(message.bodies, self._sent[1])]
        changed = [n for n, tensor in enumerate(tensors) if not _same(tensor, self._copies[n])]
        self._sent = layout, message.bodies
        for n in changed:
            self._copies[n] = tensors[n].detach().clone(memory_format=torch.contiguous_format)
        return {
            worker: Changes(
                bodies,
                message.in_function,
                len(tensors),
                {n: _part(tensors[n], message.divisions[n], held) for n in changed},
            )
            for worker, held in hosts.items()
        }

    @torch.no_grad()
    def _take_edits(self, message: Message, held: tuple[int, ...], edited: dict[int, Tensor]) -> None:
        for n, value in edited.items():
            dim = message.divisions[n].dim
            for tensor in (message.tensors[n], self._copies[n]):
                assert tensor is not None
                if dim is None:
                    tensor.copy_(value)
                else:
                    tensor.index_copy_(dim, _index(held, tensor), value.to(tensor.device))

    def _lend(self, streams: Streams, hosts: Hosts) -> None:
        """The random streams stay on the workers until something here needs them."""
        if self._lent != (streams, hosts):
            streams.recall()
            self._client.ask({w: request(set_streams, self.key, *streams.saved(held)) for w, held in hosts.items()})
            self._lent, streams.away = (streams, hosts), self.recall

    def recall(self) -> None:
        if self._lent is not None:
            (streams, hosts), self._lent = self._lent, None
            streams.away = None
            if self._client.lost is None:
                for worker, states in self._client.ask(dict.fromkeys(hosts, request(streams_of, self.key))).items():
                    streams.restore(hosts[worker], states)


def _part(tensor: Tensor, division: Division, held: tuple[int, ...]) -> Tensor:
    tensor = tensor.detach()
    if division.dim is None:
        return tensor if division.member is None or division.member in held else tensor.new_empty(0)
    if held[-1] - held[0] + 1 == len(held):
        return tensor.narrow(division.dim, held[0], len(held))
    return tensor.index_select(division.dim, _index(held, tensor))


def joined(parts: Sequence[Any], hosts: Hosts) -> Any:
    """The workers' results, each stacked over its own members, as those of all the members."""
    listed = [i for held in hosts.values() for i in held]
    if (known := next((part for part in parts if part is not None), None)) is not None:  # a loop with none active
        parts = [_idle(known, len(held)) if part is None else part for part, held in zip(parts, hosts.values())]
    order = tuple(sorted(range(len(listed)), key=listed.__getitem__))

    def join(leaves: list[Any]) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            whole = torch.cat(leaves)
            return whole if listed == sorted(listed) else whole.index_select(0, _index(order, whole))
        values = [v for leaf, held in zip(leaves, hosts.values()) for v in getattr(leaf, "values", [leaf] * len(held))]
        return trees.stacked([values[n] for n in order])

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
