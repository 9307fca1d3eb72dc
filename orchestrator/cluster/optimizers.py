"""The parts of optimisers, and of clipping, that run on workers. To `orc.optimizer` this is a `Site`."""

import copy
import weakref
from dataclasses import dataclass
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.mirror import Mirror
from orchestrator.cluster.ownership import Access
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.programs import StepClient
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import without_interception
from orchestrator.optim.groups import options_of
from orchestrator.optim.optimizer import zero_grads
from orchestrator.watch import recording


@dataclass
class _RemoteOptimizer:
    """The part of an optimiser that is on the workers."""

    optimizer: weakref.ref[Any]
    workers: list[int]
    parameters: list[Tensor]
    options: list[dict]  # each group's, as the workers have them


class RemoteOptimizers:
    def __init__(self, placed: dict[str, PlacedContainer], client: WorkerClient) -> None:
        self.placed, self.client, self.steps, self.turn = placed, client, StepClient(client), RLock()
        self._has_replicas = any(own.replica for own in placed.values())
        self._mirror = Mirror(placed, client)
        self._optimizers: dict[int, _RemoteOptimizer] = {}

    def _gather_states(self) -> None:
        for remote in list(self._optimizers.values()):
            if (optimizer := remote.optimizer()) is not None:
                optimizer.gather_state()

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
        with recording.paused():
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
        recording.refuse("reads the state of an optimiser whose members are placed")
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

    def step(self, key: int) -> None:
        self._guard_optimizer(key)
        self._refuse_moving_options(key)
        with recording.paused():
            self._mirror.before_computing()
            self.send_options(key)
        self._need_grads()
        if self._has_replicas:
            self._lend_replica_grads()
        self.steps.tell_soon(dict.fromkeys(self._optimizers[key].workers, step_request(WorkerServer.step, key)))
        self._count_step()
        recording.repeat(self._count_step)
        self._mirror.after_computing()

    def _lend_replica_grads(self) -> None:
        """A replica's gradient is the coordinator's. Each worker gets a copy, for one step."""
        self._mirror.follow_replica_grads()
        grads = trees.map_tensors(Tensor.clone, self._mirror.grads_by_worker(replicas=True))  # they are sent later
        self.steps.queue({worker: step_request(WorkerServer.add_grads, own) for worker, own in grads.items()})

    def _count_step(self) -> None:
        self._mirror.steps += 1

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        remote = self._optimizers[key]
        self._guard_optimizer(key)
        self.steps.queue(dict.fromkeys(remote.workers, step_request(WorkerServer.zero_grad, key, set_to_none)))
        if self._has_replicas or (self._mirror.may_have_grads() and self._mirror.has_grads()):
            self._mirror.follow_replica_grads()
            with without_interception():
                zero_grads(remote.parameters, set_to_none)

    def _find(self, container: nn.Module) -> PlacedContainer:
        return next(placed for placed in self.placed.values() if placed.container is container)

    def squared_norms(self, container: nn.Module) -> Tensor:
        placed = self._find(container)
        self._need_grads()
        answers = self.steps.ask(dict.fromkeys(placed.hosts, step_request(WorkerServer.squared_norms, placed.name)))
        squares = torch.cat(list(answers.values()))
        return squares if placed.in_order else squares[placed.positions]

    def scale_grads(self, container: nn.Module, factors: Tensor) -> None:
        placed = self._find(container)
        own = {worker: factors[pick] for worker, pick in placed.picks.items()}
        self.steps.queue({w: step_request(WorkerServer.scale_grads, placed.name, part) for w, part in own.items()})

    def _need_grads(self) -> None:
        with recording.paused():
            self._mirror.gradients.on(Access.NEED_GRADS)

    def _guard_optimizer(self, key: int) -> None:
        recording.join((self, key), lambda: _InRecording(self, key))

    def _refuse_moving_options(self, key: int) -> None:
        """Options are sent once before a replay, which is too early if the step itself can change them."""
        if recording.active() is not None:
            values = [value for group in self._optimizers[key].options for value in group.values()]
            if recording.scheduler_has_stepped() or any(isinstance(value, Tensor) for value in values):
                recording.refuse("may change an option of placed members' optimiser before it steps them")


class _InRecording(recording.Participant):
    """The part of one optimiser that is on the workers."""

    def __init__(self, site: RemoteOptimizers, key: int) -> None:
        self._site, self._key, self._remote, self._mirror = site, key, site._optimizers[key], site._mirror

    def finish(self) -> None:
        self._version = self._mirror.version

    def _obstacle(self) -> str | None:
        if self._site.client.lost is not None or self._site._optimizers.get(self._key) is not self._remote:
            return "the optimiser's state was fetched from the workers"
        if self._mirror.may_have_grads() and self._mirror.has_grads():
            return "the gradients of placed members were fetched"
        return None

    def refresh(self) -> None:
        if self._obstacle() is None:
            self._mirror.before_computing()
            self._site.send_options(self._key)

    def check(self) -> str | None:
        changed = self._version != self._mirror.version
        return self._obstacle() or ("a placed parameter's shape or requires_grad changed" if changed else None)
