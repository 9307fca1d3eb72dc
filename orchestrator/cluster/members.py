"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back."""

import copy
import hashlib
import weakref
from dataclasses import dataclass
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.cluster import torch_settings
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.mirror import Mirror
from orchestrator.cluster.obstacles import obstacle
from orchestrator.cluster.ownership import Event
from orchestrator.cluster.placed import Change, PlacedContainer
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.cluster.server import WorkerServer
from orchestrator.containers.base import containers
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.optim.groups import options_of
from orchestrator.optim.optimizer import zero_grads
from orchestrator.storage.intercept import quietly
from orchestrator.transport.packing import pack


@dataclass
class _RemoteOptimizer:
    """The part of an optimiser that is on the workers."""

    optimizer: weakref.ref[Any]
    workers: list[int]
    parameters: list[Tensor]
    options: list[dict]  # each group's, as the workers have them


class RemoteMembers:
    """The members of all of a model's containers, from `open` to `close`. To the optimiser, this is a `Site`."""

    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        self.client, self._model, self.turn = client, model, RLock()
        found = containers(model, outermost=True)
        self.placed = {name: PlacedContainer(name, found[name], hosts) for name, hosts in client.plan.members.items()}
        self._has_replicas = any(placed.replica for placed in self.placed.values())
        self._mirror = Mirror(self.placed, client)
        self._optimizers: dict[int, _RemoteOptimizer] = {}
        self._settings: torch_settings.Settings = ()

    @property
    def plan(self) -> Plan:
        return self.client.plan

    def open(self) -> None:
        # Drawing the workers' seeds would shift the random numbers that the user's loop sees.
        seed = int.from_bytes(hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()[:7])
        self._send_settings()
        self._load()
        self.client.ask({n: request(WorkerServer.seed, seed + n) for n in range(len(self.client))}, setup=True)
        for placed in self.placed.values():
            placed.container.remote, placed.container.site = RemoteExecution(self, placed), self

    def _load(self) -> None:
        for name, placed in self.placed.items():
            options = placed.container.execution, placed.container.cuda_graphs, placed.replica
            requests = {}
            for worker, held in placed.hosts.items():
                try:
                    packed = pack({i: placed.members[i] for i in held})
                except Exception as error:
                    raise PlacementError(
                        f"The members of {name or 'the model'} cannot be sent to a worker: {error}"
                    ) from error
                requests[worker] = request(WorkerServer.load, name, packed, *options)
            self.client.ask(requests, setup=True)
        self._mirror.attach()

    def _take_back(self) -> None:
        """Make the coordinator's tensors ordinary again, with all that the workers know if they can still be asked."""
        try:
            with quietly():
                for remote in list(self._optimizers.values()):
                    if (optimizer := remote.optimizer()) is not None:
                        optimizer.gather_state()
            self._mirror.fetch_all()
        finally:
            self._mirror.detach()

    def close(self) -> None:
        lost = self.client.lost
        try:
            self._take_back()
        except ActorLost:
            if lost is None:
                raise
        finally:
            for placed in self.placed.values():
                placed.container.remote = placed.container.site = None
            self.client.close()

    def before_computing(self, name: str | None = None) -> None:
        """Tell the workers what the user has changed since they last computed, and in the container `name`."""
        if name is not None:
            self._send_settings()
            self._send_changes(self.placed[name])
        self._mirror.weights.on(Event.COMPUTE)

    def _send_settings(self) -> None:
        if (settings := torch_settings.current()) != self._settings:
            self._settings = settings
            for worker in range(len(self.client)):
                self.client.queue(worker, request(WorkerServer.set_torch_settings, settings))

    def _send_changes(self, placed: PlacedContainer) -> None:
        if placed.container.member_list() != placed.members:
            raise PlacementError("Members cannot be added or removed while they are placed. Do it outside orc.place.")
        change = placed.change()
        if change is Change.TRAINING:
            for worker in placed.hosts:
                self.client.queue(worker, request(WorkerServer.set_training, placed.name, placed.flags_of(worker)))
        elif change is Change.OTHER:
            self._take_back()
            if (reason := obstacle(self._model)) is not None:
                raise PlacementError(reason)
            for each in self.placed.values():
                each.look()
            self._load()

    def before_backward(self) -> None:
        self._mirror.gradients.on(Event.BACKWARD)

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._mirror.keys

    def start_optimizer(self, key: int, optimizer: Any, recipe: Any, groups: list[dict], states: dict) -> None:
        mirror, options = self._mirror, copy.deepcopy([options_of(group) for group in groups])
        held = [[mirror.keys[p] for p in group["params"] if p in mirror.keys] for group in groups]
        requests = {}
        for worker in range(len(self.client)):
            own = [[k for k in keys if worker in mirror.hosts(k)] for keys in held]
            saved = {k: states[mirror.tensors[k]] for keys in own for k in keys if mirror.tensors[k] in states}
            if any(own):
                requests[worker] = request(WorkerServer.start_optimizer, key, recipe, own, options, saved)
        self.client.ask(requests, setup=True)
        parameters = [mirror.tensors[k] for keys in held for k in keys]
        self._optimizers[key] = _RemoteOptimizer(weakref.ref(optimizer), list(requests), parameters, options)
        for parameter in parameters:
            states.pop(parameter, None)

    def stop_optimizer(self, key: int) -> dict[Tensor, dict]:
        try:
            return self.copy_state(key)
        finally:
            for worker in self._optimizers.pop(key).workers:
                self.client.queue(worker, request(WorkerServer.stop_optimizer, key))

    def copy_state(self, key: int) -> dict[Tensor, dict]:
        workers, states = self._optimizers[key].workers, {}
        for own in self.client.ask(dict.fromkeys(workers, request(WorkerServer.optimizer_state, key))).values():
            for k, state in own.items():
                parameter = self._mirror.tensors[k]
                states[parameter] = {
                    name: value.to(parameter.device) if isinstance(value, Tensor) and value.dim() else value
                    for name, value in state.items()
                }
        return states

    def send_options(self, key: int) -> None:
        """Pass on what a scheduler, or the user, has set in the optimiser's groups."""
        remote = self._optimizers[key]
        optimizer: Any = remote.optimizer()
        options = [options_of(group) for group in optimizer.param_groups]
        if options != remote.options:
            remote.options = copy.deepcopy(options)
            for worker in remote.workers:
                self.client.queue(worker, request(WorkerServer.set_options, key, remote.options))

    def step(self, key: int, options: list[dict] | None = None) -> None:
        self.before_computing()
        self.send_options(key)
        self._mirror.gradients.on(Event.NEED_GRADS)
        if self._has_replicas:
            self._mirror.lend_replica_grads()
        self.client.tell_soon(dict.fromkeys(self._optimizers[key].workers, step_request(WorkerServer.step, key)))
        self._mirror.steps += 1

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        remote = self._optimizers[key]
        for worker in remote.workers:
            self.client.queue(worker, step_request(WorkerServer.zero_grad, key, set_to_none))
        if self._has_replicas or (self._mirror.may_have_grads() and self._mirror.has_grads()):
            with quietly():
                zero_grads(remote.parameters, set_to_none)

    def _find(self, container: nn.Module) -> PlacedContainer:
        return next(placed for placed in self.placed.values() if placed.container is container)

    def squared_norms(self, container: nn.Module) -> Tensor:
        placed = self._find(container)
        self._mirror.gradients.on(Event.NEED_GRADS)
        answers = self.client.ask(dict.fromkeys(placed.hosts, step_request(WorkerServer.squared_norms, placed.name)))
        squares = torch.zeros(len(placed.members), dtype=torch.float64)
        for worker, own in answers.items():
            squares[list(placed.hosts[worker])] = own.cpu()
        return squares

    def scale_grads(self, container: nn.Module, factors: Tensor) -> None:
        placed = self._find(container)
        for worker, held in placed.hosts.items():
            self.client.queue(worker, step_request(WorkerServer.scale_grads, placed.name, factors[list(held)]))
