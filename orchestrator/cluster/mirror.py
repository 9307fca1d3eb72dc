"""The coordinator's copies of placed parameters and buffers, and the transfers that keep them true.

Each copy has a class that reports any use of it, and nothing is sent until one side needs what the other has. Any use
of a copy may be an edit. A parameter's gradient is the sum of both sides'. If a transfer raises, the state stays.
"""

import hashlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal

import torch
from torch import Tensor, nn

from orchestrator import fallbacks
from orchestrator.base import interrupts
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.hosted import Key, named_tensors
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import set_grads, without_interception
from orchestrator.errors import PlacementError
from orchestrator.members.partition import overlapping_ids
from orchestrator.storage import memory
from orchestrator.watch import recording
from orchestrator.watch.intercept import Owner, Use, reporting_class
from orchestrator.watch.ledger import address
from orchestrator.watch.values import bytes_of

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
        self._truth: Literal["both", "here", "workers"] = "both"  # who has the true values
        # A value that was used may be in a graph, whose backward can leave a gradient here at any later time and
        # without notice. So this side, once it may have gradients, always may.
        self.grads_here = self.grads_there = False
        self.version = 0  # counts the changes after which the members would do other operations
        self.kinds_version = 0  # counts those to a tensor's shape, dtype or requires_grad
        self._kinds: list[tuple] = []
        self._followed = False  # does another tensor share a copy's memory, as one in a kept state_dict does?
        self._shared: dict[Tensor, bytes] = {}  # the frozen tensors that members share, with what the workers have
        self._steps = 0  # of optimisers, in this placement
        self._note_state()

    def attach(self, sent: bool = False) -> None:
        """`sent` if the workers have just been sent all the members."""
        self.tensors = {
            (name, i, own): tensor
            for name, placed in self._placed.items()
            for i, member in enumerate(placed.members)
            for own, tensor in named_tensors(member).items()
        }
        self.keys = {tensor: key for key, tensor in self.tensors.items()}
        self._of_members = [tensor for tensor, key in self.keys.items() if not self._placed[key[0]].replica]
        self._truth = "both" if sent else "here"
        self._note_kinds()
        shared = [tensor for placed in self._placed.values() for tensor in placed.shared_by(range(len(placed.members)))]
        self._shared = {tensor: _digest(tensor) for tensor in shared}
        self.version += 1
        self.grads_here, self.grads_there = self._any_grad(), False
        for tensor, key in self.keys.items():
            is_replicas = self._placed[key[0]].replica and type(tensor) is nn.Parameter
            tensor.__class__ = self._replica_type if is_replicas else self._types[type(tensor)]

    def before_computing(self) -> None:
        if self._truth != "workers":
            with without_interception():
                self._require_own_memory()
                followed = bool(memory.aliased([tensor for tensor in self.keys if tensor not in self._shared]))
            if followed and not self._followed:
                fallbacks.report(
                    "A tensor shares the memory of a placed member's, as those in a state_dict() do. To keep it "
                    "current, the weights are fetched and sent at every step. Clone it, or drop it."
                )
            self._followed, self.version = followed, self.version + followed
            if followed or self._truth == "here":
                self._send_values()
        self._truth = "workers"

    def _require_own_memory(self) -> None:
        trained = [tensor for tensor in self.keys if tensor.requires_grad and not tensor.is_sparse]
        overlapping = overlapping_ids(trained)
        for _, i, name in (self.keys[tensor] for tensor in trained if id(tensor) in overlapping):
            raise PlacementError(
                f"`{name}` of member {i} shares its memory with another weight, and would become a copy on a worker. "
                "Give each member a clone, or use load_state_dict without `assign`."
            )

    def is_viewed_by(self, tensors: Sequence[Tensor]) -> bool:
        """Does any of them share a copy's memory? Call `before_computing` first."""
        if not self._followed:
            return False
        with without_interception():
            own = set(map(address, self.keys.keys() - self._shared.keys())) - {0}
            return not own.isdisjoint(map(address, tensors))

    def after_computing(self) -> None:
        if self._followed:
            with without_interception():
                self.before_use(Use.VALUE)

    def fetch_all(self) -> None:
        with without_interception():
            self._fetch_grads()
            self._fetch_values()

    def detach(self) -> None:
        """Make the tensors ordinary again."""
        for tensor in self.keys:
            tensor.__class__ = type(tensor).__base__  # type: ignore[assignment]
        self.keys, self.tensors, self._of_members = {}, {}, []

    def count_step(self) -> None:
        self._steps += 1

    @property
    def has_replicas(self) -> bool:
        return len(self._of_members) < len(self.keys)

    def hosts(self, key: Key) -> list[int]:
        return [worker for worker, held in self._placed[key[0]].hosts.items() if key[1] in held]

    def follow_replica_grads(self) -> None:
        for placed in self._placed.values() if recording.active() is not None else ():
            recording.follow_gradients(placed.replica_parameters())

    def has_grads(self) -> bool:
        """Does any of the coordinator's copies have one? A replica's belongs here, and does not count."""
        return self.grads_here and self._any_grad()

    def _any_grad(self) -> bool:
        with without_interception():
            return any(grad is not None for grad in map(_GRAD, self._of_members))

    @interrupts.deferred
    def before_use(self, use: Use) -> None:
        if use in (Use.GRAPH, Use.HOOK):
            raise PlacementError(
                "Gradient hooks, autograd.grad and backward(inputs=...) cannot reach the parameters of placed members. "
                'Call backward() and read .grad, or use the "local" placement.'
            )
        recording.refuse("uses the parameters of placed members in this process, as a stock optimiser does")
        with recording.paused():
            (self._fetch_grads if use is Use.GRAD else self._fetch_values)()
        self.grads_here = True

    def _note_state(self) -> None:
        self._client.state_of_model = (
            f"The placed members in this process have their weights of step {self._steps} of this placement; the rest "
            "of the model has gone on, and the members' optimiser state is lost. Reload your last checkpoint."
        )

    def _fetch_values(self) -> None:
        if self._truth != "workers" or self._client.lost is not None:
            self._truth = "here"
            return
        for worker in reversed(range(len(self._client))):  # one at a time for memory; of replicas, worker 0's are kept
            values = self._client.ask({worker: request(WorkerServer.values)})[worker]
            for key, value in values.items():
                tensor = self.tensors.get(key)
                if tensor is not None and memory.can_copy(value, tensor):
                    tensor.data.copy_(value)
                elif tensor is not None:
                    tensor.data = value.to(tensor.device)
        self._truth = "here"
        self._note_state()

    def _note_kinds(self) -> None:
        kinds = list(map(_KIND, self.keys))
        changed = kinds != self._kinds
        self._kinds, self.version, self.kinds_version = kinds, self.version + changed, self.kinds_version + changed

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
        for grads in self._client.run(WorkerServer.take_grads) if self.grads_there and not self._client.lost else ():
            for key, grad in grads.items():
                parameter = self.tensors[key]
                grad = grad.to(parameter.device)
                if parameter.grad is None and grad.shape != parameter.shape:  # it was resized, which leaves a gradient
                    parameter.grad = torch.empty_like(parameter)
                    parameter.grad.data = grad.to_dense()
                else:
                    parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
        self.grads_here, self.grads_there = True, False

    def send_grads(self) -> None:
        if self.has_grads():
            with recording.paused(), without_interception():
                grads = self.grads_by_worker(replicas=False)
                self._client.tell({worker: request(WorkerServer.add_grads, own) for worker, own in grads.items()})
                set_grads(self._of_members)
            self.grads_there = True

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
