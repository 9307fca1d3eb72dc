"""A worker's side of `orc.for_each`, and of the operations across members. See whole_steps.py."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.base.devices import in_modes
from orchestrator.batching import loop, results
from orchestrator.batching.function import ForEach
from orchestrator.batching.streams import States, Streams
from orchestrator.capture.function import capture
from orchestrator.cluster.hosted import HostedMembers
from orchestrator.cluster.screening import Answer, TrialSetting
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import version
from orchestrator.optim.groups import per_member
from orchestrator.optim.optimizer import Optimizer
from orchestrator.transport import frames
from orchestrator.watch import recording
from orchestrator.watch.arguments import entries_of, flatten, with_entries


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
            self.captured = capture(self.each)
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

        given = results.joined([self.arguments], resolved)
        containers = {name: one for name, one in shares.items() if isinstance(one, HostedMembers)}
        numbers = next(iter(containers.values())).numbers
        args, kwargs = results.joined([given], own)
        return args, kwargs, containers


def _function(server: WorkerServer, key: int) -> _Function:
    return server.scratch.setdefault("for_each", {}).setdefault(key, _Function())


def forget(server: WorkerServer, key: int) -> None:
    server.scratch.get("for_each", {}).pop(key, None)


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
        for name in new_flags if function.each.fused else containers:
            containers[name].look_again()
    server.replay_reason = function.captured.reason
    if any(isinstance(leaf, Optimizer) for leaf in flatten((args, kwargs))[0]):  # its step has ended the graph
        result = results.joined([result], lambda leaves: trees.map_tensors(Tensor.detach, leaves[0]))
    return Outcome(
        _with_lists_marked(result),
        function.each.reason,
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
