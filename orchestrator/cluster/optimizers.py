"""The part of an optimiser that is on the workers, beside the members that it steps."""

import copy
import weakref
from typing import Any

from torch import Tensor

from orchestrator.base import trees
from orchestrator.cluster.mirror import Mirror
from orchestrator.cluster.programs import StepClient
from orchestrator.cluster.protocol import WorkerRequest, request, step_request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import without_interception
from orchestrator.optim.groups import options_of
from orchestrator.optim.optimizer import zero_grads
from orchestrator.watch import recording


class RemoteOptimizer:
    """Making one moves the placed parameters' entries out of `states`, and `stop` returns them."""

    def __init__(
        self, optimizer: Any, recipe: Any, states: dict[Tensor, dict], mirror: Mirror, steps: StepClient
    ) -> None:
        self.optimizer, self.key, self.stopped = weakref.ref(optimizer), optimizer.key, False
        self.mirror, self._steps, self._client = mirror, steps, steps.client
        self._options = copy.deepcopy(list(map(options_of, optimizer.param_groups)))  # as the workers have them
        held = [[p for p in group["params"] if p in mirror.keys] for group in optimizer.param_groups]
        self._parameters, requests = [parameter for group in held for parameter in group], {}
        for worker in range(len(self._client)):
            own = [[mirror.keys[p] for p in group if worker in mirror.hosts(mirror.keys[p])] for group in held]
            saved = {k: states[mirror.tensors[k]] for keys in own for k in keys if mirror.tensors[k] in states}
            if any(own):
                requests[worker] = request(WorkerServer.start_optimizer, self.key, recipe, own, self._options, saved)
        self.workers = list(self._client.ask(requests, setup=True))
        for parameter in self._parameters:
            states.pop(parameter, None)

    def _to_each(self, asked: WorkerRequest[Any]) -> dict[int, WorkerRequest[Any]]:
        return dict.fromkeys(self.workers, asked)

    def stop(self) -> dict[Tensor, dict]:
        self.stopped = True
        try:
            return self.copy_state()
        finally:
            self._client.queue(self._to_each(request(WorkerServer.stop_optimizer, self.key)))

    def copy_state(self) -> dict[Tensor, dict]:
        recording.refuse("reads the state of an optimiser whose members are placed")
        states = {}
        for own in self._client.ask(self._to_each(request(WorkerServer.optimizer_state, self.key))).values():
            for k, state in own.items():
                parameter = self.mirror.tensors[k]
                states[parameter] = {
                    name: value.to(parameter.device) if isinstance(value, Tensor) and value.dim() else value
                    for name, value in state.items()
                }
        return states

    def send_options(self) -> None:
        """Pass on what a scheduler, or the user, has set in the optimiser's groups."""
        options = list(map(options_of, self.optimizer().param_groups))  # type: ignore[union-attr]
        if options != self._options:
            self._options = copy.deepcopy(options)
            self._client.queue(self._to_each(request(WorkerServer.set_options, self.key, self._options)))

    def bring_up_to_date(self) -> None:
        self.mirror.before_computing()
        self.send_options()

    def before_step(self) -> None:
        """Also before a function that may step it on the workers."""
        if recording.join(self, lambda: _InRecording(self)) is not None:
            # Options are sent once before a replay, which is too early if the step itself can change them.
            values = [value for group in self._options for value in group.values()]
            if recording.scheduler_has_stepped() or any(isinstance(value, Tensor) for value in values):
                recording.refuse("may change an option of placed members' optimiser before it steps them")
        with recording.paused():
            self.bring_up_to_date()

    def step(self) -> None:
        mirror = self.mirror
        self.before_step()
        mirror.send_grads()
        if mirror.has_replicas:  # their gradients are the coordinator's, and each worker gets a copy for one step
            mirror.follow_replica_grads()
            grads = trees.map_tensors(Tensor.clone, mirror.grads_by_worker(replicas=True))  # they are sent later
            self._steps.queue({worker: step_request(WorkerServer.add_grads, own) for worker, own in grads.items()})
        self._steps.tell_soon(self._to_each(step_request(WorkerServer.step, self.key)))
        mirror.count_step()
        recording.repeat(mirror.count_step)
        mirror.after_computing()

    def zero_grad(self, set_to_none: bool) -> None:
        recording.join(self, lambda: _InRecording(self))
        self._steps.queue(self._to_each(step_request(WorkerServer.zero_grad, self.key, set_to_none)))
        if self.mirror.has_replicas or self.mirror.has_grads():
            self.mirror.follow_replica_grads()
            with without_interception():
                zero_grads(self._parameters, set_to_none)

    def obstacle(self) -> str | None:
        """To a replay."""
        if self.stopped or self._client.lost is not None:
            return "the optimiser's state was fetched from the workers"
        return "the gradients of placed members were fetched" if self.mirror.has_grads() else None


class _InRecording(recording.Participant):
    def __init__(self, remote: RemoteOptimizer) -> None:
        self._remote = remote

    def finish(self) -> None:
        self._version = self._remote.mirror.version

    def refresh(self) -> None:
        if (optimizer := self._remote.optimizer()) is not None:
            optimizer.gather_if_edited()
        if self._remote.obstacle() is None:
            self._remote.bring_up_to_date()

    def check(self) -> str | None:
        changed = self._version != self._remote.mirror.version
        return self._remote.obstacle() or ("a placed parameter's shape or requires_grad changed" if changed else None)
