"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back."""

import hashlib
from typing import Any

import torch
from torch import nn

from orchestrator import interrupts, recording
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.obstacles import obstacle
from orchestrator.cluster.optimizers import RemoteOptimizers
from orchestrator.cluster.outside import report_unsent
from orchestrator.cluster.ownership import Access
from orchestrator.cluster.placed import Change, PlacedContainer
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.protocol import request
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat import settings as torch_settings
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import containers
from orchestrator.errors import ActorLost, PlacementError


class RemoteMembers(RemoteOptimizers):
    """The members of all of a model's containers, from `open` to `close`."""

    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        found = containers(model, outermost=True)
        placed = {name: PlacedContainer(name, found[name], hosts) for name, hosts in client.plan.members.items()}
        super().__init__(placed, client)
        self._model = model
        self._settings_mark: torch_settings.Values = ()

    @property
    def plan(self) -> Plan:
        return self.client.plan

    def open(self) -> None:
        # Drawing the workers' seeds would shift the random numbers that the user's loop sees.
        seed = int.from_bytes(hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()[:7])
        for worker in range(len(self.client)):
            self.client.queue(worker, request(WorkerServer.set_workers, len(self.client)))
        self._send_settings()
        self._load()
        self.client.ask({n: request(WorkerServer.seed, seed + n) for n in range(len(self.client))}, setup=True)
        for placed in self.placed.values():
            placed.container.remote, placed.container.site = RemoteExecution(self, placed), self  # type: ignore[assignment]

    def _load(self) -> None:
        for worker in range(len(self.client)):
            self.client.queue(worker, request(WorkerServer.forget_outside))
        for name, placed in self.placed.items():
            options = placed.container.execution, placed.replica
            requests = {}
            for worker, held in placed.hosts.items():
                try:
                    packed = placed.outside.pack(({i: placed.members[i] for i in held}, placed.shared_by(held)))
                except Exception as error:
                    raise PlacementError(
                        f"The members of {name or 'the model'} cannot be sent to a worker: {error}"
                    ) from error
                requests[worker] = request(WorkerServer.load, name, packed, *options)
            self.client.ask(requests, setup=True)
            self._send_outside(placed)
        self._mirror.attach()
        for placed in self.placed.values():
            placed.must_send = False

    def _send_outside(self, placed: PlacedContainer) -> None:
        if any(outside := placed.outside.packed()):
            asked = request(WorkerServer.set_outside, placed.name, outside)
            failed, *_ = self.client.ask(dict.fromkeys(placed.hosts, asked), setup=True).values()
            for variable, cause in failed.items():
                report_unsent(variable, cause)

    def _take_back(self) -> None:
        """Make the coordinator's tensors ordinary again, with all that the workers know if they can still be asked."""
        try:
            with without_interception():
                self._gather_states()
            self._mirror.fetch_all()
        finally:
            self._mirror.detach()

    @interrupts.deferred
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

    def before_computing(self, name: str) -> None:
        """Tell the workers what the user has changed since they last computed, and in the container `name`."""
        placed = self.placed[name]
        with recording.paused():
            self.bring_up_to_date(placed)
        recording.join((self, name, id(placed.flags), self._mirror.version), lambda: _Computing(self, placed))

    def bring_up_to_date(self, placed: PlacedContainer) -> None:
        self._send_settings()
        self._send_changes(placed)
        self._mirror.weights.on(Access.COMPUTE)

    def state_of(self, placed: PlacedContainer) -> tuple[Any, ...]:
        """What decides which operations the workers will do."""
        return self._mirror.version, placed.flags, self._settings_mark

    def _send_settings(self) -> None:
        if (mark := torch_settings.mark()) != self._settings_mark:
            self._settings_mark, settings = mark, torch_settings.current()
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
            for each in self.placed.values():  # also at the next call, if this fails
                each.must_send = True
            self._take_back()
            if (reason := obstacle(self._model)) is not None:
                raise PlacementError(reason)
            for each in self.placed.values():
                each.look()
            self._load()

    def before_backward(self) -> None:
        self._mirror.gradients.on(Access.BACKWARD)
        recording.join((self, Access.BACKWARD), lambda: _Backward(self))


class _Computing(recording.Participant):
    """A recorded call of a placed container."""

    def __init__(self, members: RemoteMembers, placed: PlacedContainer) -> None:
        self._members, self._placed, self._state = members, placed, members.state_of(placed)

    def refresh(self) -> None:
        if self._members.client.lost is None:
            with self._members.turn:
                self._members.bring_up_to_date(self._placed)

    def check(self) -> str | None:
        if self._members.client.lost is not None:
            return "the members are no longer on their workers"
        same = self._members.state_of(self._placed) == self._state
        return None if same else "a placed member, its mode, a variable that it reads or a setting of torch changed"


class _Backward(recording.Participant):
    def __init__(self, members: RemoteMembers) -> None:
        self._members = members

    def before_replay(self) -> None:
        self._members.before_backward()
