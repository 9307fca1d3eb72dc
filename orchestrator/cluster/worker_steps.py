"""A worker's side of `orc.for_each`, and of the operations across members. See whole_steps.py."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator import recording, trees
from orchestrator.batching import results
from orchestrator.batching.function import ForEach
from orchestrator.batching.streams import States, Streams
from orchestrator.capture.arguments import entries_of, with_entries
from orchestrator.capture.function import capture
from orchestrator.cluster.hosted import HostedMembers, PythonState
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import version
from orchestrator.errors import PlacementError
from orchestrator.optim.groups import options_of, per_member
from orchestrator.optim.optimizer import Optimizer
from orchestrator.transport import frames

HAS_EFFECT = (
    "The function under orc.for_each {}, and on workers only their copy changes. Return the values and apply them "
    'outside, or use the "local" placement. The members have taken this step.'
)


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
    options: dict[int, dict[int, dict]]  # by optimiser and group, those that it has set
    flags: dict[str, dict[int, list[bool]]]  # by container, the training flags, if it has changed any
    members: dict[str, dict[int, PythonState]]  # by container. A batched call is known to leave these as they were.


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
            function, in_dims, variables = frames.decode(self.bodies[0], tensors[: changes.in_function])
            self.variables = [variable.or_own() for variable in variables]
            self.each = ForEach(function, in_dims, None)
            self.captured = capture(self.each)
        if new[1]:
            self.arguments = frames.decode(self.bodies[1], tensors[changes.in_function :])
        for variable in self.variables:  # at every call, since another function may have had other values
            variable.assign()
        if any(new):
            self._given = self._state()
        self.each.streams = self.streams

    def _state(self) -> frames.EncodedMessage:
        return frames.encode((self.each.function, self.arguments, [own.as_it_is_now() for own in self.variables]))

    def require_no_effect(self, generators: tuple) -> None:
        """A batched call is known to change no Python state."""
        if any(tensor.is_leaf and tensor.grad is not None for tensor in self._given.tensors):
            raise PlacementError(
                HAS_EFFECT.format("gives a gradient to a tensor that is no member's; detach or freeze it")
            )
        if not self.each.fused:
            if _python_generators() != generators:
                raise PlacementError(HAS_EFFECT.format("draws from the generator of Python or of NumPy"))
            now = self._state()
            if now.body != self._given.body or list(map(id, now.tensors)) != list(map(id, self._given.tensors)):
                raise PlacementError(HAS_EFFECT.format("changes an argument, a global or a variable from outside it"))


def _python_generators() -> tuple:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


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


def run(server: WorkerServer, key: int, changes: Changes, modes: Modes) -> Outcome:
    function = _function(server, key)
    function.update(changes)
    shares: dict[Any, Any] = {}

    def resolved(leaves: list[Any]) -> Any:
        return shares.setdefault(leaves[0].key, leaves[0].on(server)) if isinstance(leaves[0], Share) else leaves[0]

    def own(leaves: list[Any]) -> Any:
        return per_member([leaves[0].values[i] for i in numbers]) if isinstance(leaves[0], OwnValues) else leaves[0]

    given = results.joined([function.arguments], resolved)
    containers = {name: one for name, one in shares.items() if isinstance(one, HostedMembers)}
    optimizers = {name: one for name, one in shares.items() if isinstance(one, Optimizer)}
    numbers = next(iter(containers.values())).numbers
    args, kwargs = results.joined([given], own)
    flags = {name: one.flags() for name, one in containers.items()}
    options = {name: list(map(options_of, one.param_groups)) for name, one in optimizers.items()}
    versions, generators = list(map(version, function.tensors.values())), _python_generators()
    try:
        with (
            recording.as_captured(False),  # the coordinator's recording is not this worker's
            torch.set_grad_enabled(modes.grad),
            torch.autocast(server.device.type, modes.autocast) if modes.autocast else nullcontext(),
        ):
            result = (function.captured if modes.captured else function.each)(*args, **kwargs)
    finally:
        new_flags = {name: now for name, one in containers.items() if (now := one.flags()) != flags[name]}
        for name in new_flags if function.each.fused else containers:
            containers[name].look_again()
    server.replay_reason = function.captured.reason
    function.require_no_effect(generators)
    for one in containers.values():
        one.require_shared_unchanged()
    if optimizers:  # their steps have ended the graph
        result = results.joined([result], lambda leaves: trees.map_tensors(Tensor.detach, leaves[0]))
    return Outcome(
        _with_lists_marked(result),
        function.each.reason,
        {n: tensor for (n, tensor), then in zip(function.tensors.items(), versions) if version(tensor) != then},
        {name: new for name, one in optimizers.items() if (new := _set_options(one, options[name]))},
        new_flags,
        {} if function.each.fused else {name: one.python_states() for name, one in containers.items()},
    )


def _set_options(optimizer: Optimizer, before: list[dict]) -> dict[int, dict]:
    pairs = enumerate(zip(map(options_of, optimizer.param_groups), before))
    changed = {n: {k: v for k, v in now.items() if v is not then.get(k)} for n, (now, then) in pairs}
    return {n: own for n, own in changed.items() if own}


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
