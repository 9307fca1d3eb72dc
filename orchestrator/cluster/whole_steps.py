"""`orc.for_each` on placed members: each worker runs the whole function on its own members.

The function and its arguments are pickled at every call, with their tensors set aside. A worker is sent only what
differs from the previous call, and keeps the rest as the same objects, so that its checks and recordings stay valid.
"""

import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.batching import results
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.function import ForEach
from orchestrator.batching.streams import Streams
from orchestrator.cluster import worker_steps
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.screening import Answer, TrialSetting
from orchestrator.cluster.worker_steps import Changes, Modes, Outcome, OwnValues, Share
from orchestrator.errors import PlacementError
from orchestrator.fallbacks import first_line
from orchestrator.members.trial import Trial
from orchestrator.optim.groups import PerMember
from orchestrator.storage import memory
from orchestrator.transport import frames
from orchestrator.watch.call import Refusal
from orchestrator.watch.compare import same_bits

Hosts = dict[int, tuple[int, ...]]  # by worker, its members
_keys = itertools.count()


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

    def __init__(self, client: WorkerClient, ended: list[int]) -> None:
        self._client, self.key = client, next(_keys)
        self._lent: tuple[Streams, Hosts] | None = None
        self._forget()
        weakref.finalize(self, ended.append, self.key)

    def _forget(self) -> None:
        self._sent: tuple[Any, ...] | None = None  # the hosts, the pickles and the divisions of the latest call
        self._copies: list[Tensor | None] = []  # of its tensors

    def run(self, message: Message, hosts: Hosts, streams: Streams | None, modes: Modes) -> dict[int, Outcome]:
        if streams is not None:
            self._lend(streams, hosts)
        changes = self._changes(message, hosts)
        try:
            outcomes = self._client.ask(
                {w: step_request(worker_steps.run, self.key, own, modes) for w, own in changes.items()}
            )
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
            self._client.ask({w: step_request(worker_steps.update, self.key, own) for w, own in changes.items()})
            asked = request(worker_steps.try_out, self.key, i, TrialSetting.of(trial))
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
            self._client.ask(
                {w: request(worker_steps.set_streams, self.key, *streams.saved(held)) for w, held in hosts.items()}
            )
            self._lent, streams.away = (streams, hosts), self.recall

    def recall(self) -> None:
        if self._lent is not None:
            (streams, hosts), self._lent = self._lent, None
            streams.away = None
            if self._client.lost is None:
                for worker, states in self._client.ask(
                    dict.fromkeys(hosts, request(worker_steps.streams_of, self.key))
                ).items():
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
    order = tuple(sorted(range(len(listed)), key=listed.__getitem__))

    def join(leaves: list[Any]) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            whole = torch.cat(leaves)
            return whole if listed == sorted(listed) else whole.index_select(0, _index(order, whole))
        values = [v for leaf, held in zip(leaves, hosts.values()) for v in getattr(leaf, "values", [leaf] * len(held))]
        return results.stacked([values[n] for n in order])

    for tensor in trees.tensors(list(parts)):
        if tensor.requires_grad:
            tensor.register_hook(_refuse_backward)
    return results.joined(parts, join)


def _refuse_backward(_: Tensor) -> None:
    raise PlacementError(
        "The graph of a result of orc.for_each stays on the workers. Call backward inside the function."
    )
