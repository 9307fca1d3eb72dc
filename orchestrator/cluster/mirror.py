"""The coordinator's copies of placed parameters and buffers, and the transfers that keep them true.

Each copy has a class that reports any use of it. ownership.py says what a use makes necessary.
"""

import hashlib
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import interrupts, recording
from orchestrator.analysis.values import bytes_of
from orchestrator.cluster import ownership
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.hosted import Key, PythonState, named_tensors, simple_attributes
from orchestrator.cluster.ownership import Access, GradientOwner, Ownership, WeightOwner
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import set_grads, without_interception
from orchestrator.errors import PlacementError
from orchestrator.intercept import Owner, Use, reporting_class

_GRAD = attrgetter("grad")
_KIND = attrgetter("shape", "dtype", "requires_grad")


class Mirror(Owner):
    def __init__(self, placed: Mapping[str, PlacedContainer], client: WorkerClient) -> None:
        self._placed, self._client = placed, client
        self._types = {plain: reporting_class(plain, self) for plain in (nn.Parameter, Tensor)}
        self._replica_type = reporting_class(nn.Parameter, _Replicas(self))
        self.tensors: dict[Key, Tensor] = {}
        self.keys: dict[Tensor, Key] = {}
        self._of_members: list[Tensor] = []  # the tensors that are no replica's
        self.weights = Ownership(ownership.WEIGHTS, WeightOwner.BOTH, self._fetch_values, self._send_values)
        self.gradients = Ownership(ownership.GRADIENTS, GradientOwner.NEITHER, self._fetch_grads, self._send_grads)
        self.version = 0  # counts the changes after which the members would do other operations
        self._kinds: list[tuple] = []
        self._shared: dict[Tensor, bytes] = {}  # the frozen tensors that members share, with what the workers have
        self.steps = 0  # of optimisers, in this placement
        self._note_state()

    def attach(self) -> None:
        """The workers have just been sent the members."""
        self.tensors = {
            (name, i, own): tensor
            for name, placed in self._placed.items()
            for i, member in enumerate(placed.members)
            for own, tensor in named_tensors(member).items()
        }
        self.keys = {tensor: key for key, tensor in self.tensors.items()}
        self._of_members = [tensor for tensor, key in self.keys.items() if not self._placed[key[0]].replica]
        self.weights.state, self._kinds = WeightOwner.BOTH, list(map(_KIND, self.keys))
        shared = [tensor for placed in self._placed.values() for tensor in placed.shared_by(range(len(placed.members)))]
        self._shared = {tensor: _digest(tensor) for tensor in shared}
        self.version += 1
        self.gradients.state = GradientOwner.COORDINATOR if self.has_grads() else GradientOwner.NEITHER
        for tensor, key in self.keys.items():
            is_replicas = self._placed[key[0]].replica and type(tensor) is nn.Parameter
            tensor.__class__ = self._replica_type if is_replicas else self._types[type(tensor)]

    def fetch_all(self) -> None:
        with without_interception():
            self.gradients.on(Access.USE_GRAD)
            self.weights.on(Access.USE_VALUE)

    def detach(self) -> None:
        """Make the tensors ordinary again."""
        for tensor in self.keys:
            tensor.__class__ = type(tensor).__base__  # type: ignore[assignment]
        self.keys, self.tensors, self._of_members = {}, {}, []

    def hosts(self, key: Key) -> list[int]:
        return [worker for worker, held in self._placed[key[0]].hosts.items() if key[1] in held]

    def follow_replica_grads(self) -> None:
        for placed in self._placed.values() if recording.active() is not None else ():
            recording.follow_gradients(placed.replica_parameters())

    def may_have_grads(self) -> bool:
        return self.gradients.state in (GradientOwner.COORDINATOR, GradientOwner.BOTH)

    def has_grads(self) -> bool:
        """Does any of the coordinator's copies have one? A replica's belongs here, and does not count."""
        with without_interception():
            return any(grad is not None for grad in map(_GRAD, self._of_members))

    @interrupts.deferred
    def before_use(self, use: Use) -> None:
        if use in (Use.GRAPH, Use.HOOK):
            raise PlacementError(
                "Gradient hooks, autograd.grad and backward(inputs=...) cannot reach the parameters of placed members. "
                'Call backward() and read .grad, or use the "local" placement.'
            )
        event = Access.USE_GRAD if use is Use.GRAD else Access.USE_VALUE
        recording.refuse("uses the parameters of placed members in this process, as a stock optimiser does")
        with recording.paused():
            self.weights.on(event)
            self.gradients.on(event)

    def _note_state(self) -> None:
        self._client.state_of_model = (
            f"The placed members in this process have their weights of step {self.steps} of this placement; the rest "
            "of the model has gone on, and the members' optimiser state is lost. Reload your last checkpoint."
        )

    def _fetch_values(self) -> None:
        if self._client.lost is not None:
            return
        # Where the user has changed an attribute, the user's value wins over what a forward made of the old one.
        unchanged = [placed for placed in self._placed.values() if not placed.watch.change()]
        for worker in reversed(range(len(self._client))):  # one at a time for memory; of replicas, worker 0's are kept
            values = self._client.ask({worker: request(WorkerServer.values)})[worker]
            for (name, i), (tensors, attributes) in values.items():
                self._take_tensors(name, i, tensors)
                if self._placed[name] in unchanged:
                    for module, own in zip(self._placed[name].signatures[i].modules, attributes):
                        _take_attributes(module, own)
        for placed in unchanged:
            if placed.watch.change():
                placed.watch_again()
        self._note_state()

    def take_python_states(self, name: str, states: dict[int, PythonState]) -> None:
        """Those that a function has left on the workers."""
        placed = self._placed[name]
        with without_interception():
            for i, (attributes, trainable) in states.items():
                for module, own in zip(placed.signatures[i].modules, attributes):
                    _take_attributes(module, own)
                for own_name, wanted in trainable.items():
                    if (tensor := self.tensors.get((name, i, own_name))) is not None:
                        tensor.requires_grad = wanted
            self._note_kinds()
            if placed.watch.change():
                placed.look()

    def _note_kinds(self) -> None:
        kinds = list(map(_KIND, self.keys))
        self._kinds, self.version = kinds, self.version + (kinds != self._kinds)

    def _take_tensors(self, name: str, i: int, tensors: dict[str, Tensor]) -> None:
        for own, value in tensors.items():
            tensor = self.tensors.get((name, i, own))
            if tensor is not None and tensor.shape == value.shape:
                tensor.data.copy_(value)
            elif tensor is not None:
                tensor.data = value.to(tensor.device)

    def _send_values(self) -> None:
        values: dict[int, dict[Key, Tensor]] = {worker: {} for worker in range(len(self._client))}
        with without_interception():
            self._note_kinds()
            if any(tensor.requires_grad for tensor in self._shared):
                raise PlacementError(
                    "A parameter that placed members share has been unfrozen, and each worker would train its own "
                    'copy. Freeze it again, or use the "local" placement.'
                )
            digests = {tensor: _digest(tensor) for tensor in self._shared}
            sent = {
                (tensor, worker) for tensor in digests for worker in values if digests[tensor] == self._shared[tensor]
            }
            for key, tensor in self.tensors.items():
                for worker in self.hosts(key):
                    if (tensor, worker) not in sent:
                        values[worker][key] = tensor.detach().requires_grad_(tensor.requires_grad)
                        sent.add((tensor, worker))
        self._client.tell({worker: request(WorkerServer.set_values, own) for worker, own in values.items()})
        self._shared = digests

    def _fetch_grads(self) -> None:
        if self._client.lost is not None:
            return
        for grads in self._client.run(WorkerServer.take_grads):
            for key, grad in grads.items():
                parameter = self.tensors[key]
                grad = grad.to(parameter.device)
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    def _send_grads(self) -> None:
        if self.has_grads():
            grads = self.grads_by_worker(replicas=False)
            self._client.tell({worker: request(WorkerServer.add_grads, own) for worker, own in grads.items()})
            with without_interception():
                set_grads(self._of_members)

    def grads_by_worker(self, replicas: bool) -> dict[int, dict[Key, Tensor]]:
        """Those that the coordinator has, of the replicas or of the other members."""
        grads: dict[int, dict[Key, Tensor]] = {}
        with without_interception():
            for key, parameter in self.tensors.items():
                if parameter.grad is not None and self._placed[key[0]].replica == replicas:
                    for worker in self.hosts(key):
                        grads.setdefault(worker, {})[key] = parameter.grad
        return grads


class _Replicas(Owner):
    """A replica's gradient never leaves the coordinator, so a step may use it, as clipping does, and be recorded."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def before_use(self, use: Use) -> None:
        if use is Use.GRAD:
            self._mirror.follow_replica_grads()
        else:
            self._mirror.before_use(use)


def _digest(tensor: Tensor) -> bytes:
    """An edit through `.data` leaves no mark on a tensor, so its values are compared."""
    return hashlib.sha256(bytes_of(tensor)).digest()


def _take_attributes(module: nn.Module, theirs: dict[str, Any]) -> None:
    ours = simple_attributes(module)
    for name, value in theirs.items():
        old = ours.get(name)
        if isinstance(value, Tensor) and isinstance(old, Tensor):
            if not torch.equal(value := value.to(old.device), old):
                vars(module)[name] = value
        elif isinstance(value, Tensor) or isinstance(old, Tensor) or value != old:
            vars(module)[name] = value
