"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import nn

from orchestrator import recording
from orchestrator.analysis.watch import PythonWatch
from orchestrator.capture.recorder import Recorder
from orchestrator.cluster import torch_settings
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.obstacles import obstacle
from orchestrator.cluster.optimizers import RemoteOptimizers
from orchestrator.cluster.ownership import Access
from orchestrator.cluster.placed import Change, PlacedContainer
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.protocol import request
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import without_interception
from orchestrator.compat.torch_placement import settings_mark
from orchestrator.containers.base import containers
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.transport.packing import pack


class RemoteMembers(RemoteOptimizers):
    """The members of all of a model's containers, from `open` to `close`."""

    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        found = containers(model, outermost=True)
        placed = {name: PlacedContainer(name, found[name], hosts) for name, hosts in client.plan.members.items()}
        super().__init__(placed, client)
        self._model = model
        self._settings_mark: list[Any] = []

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
            options = placed.container.execution, placed.replica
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
            with without_interception():
                self._gather_states()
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

    def before_computing(self, name: str) -> None:
        """Tell the workers what the user has changed since they last computed, and in the container `name`."""
        placed = self.placed[name]
        with recording.paused():
            state = self._bring_up_to_date(placed, look=True)
        if (listener := recording.active()) is not None and listener.notes.get((self, name)) != state:
            listener.notes[self, name] = state
            # Capture's own guard sees any change to the modules that were called, though not to a tensor's values.
            watched = isinstance(listener, Recorder) and listener.saw(placed.container)
            unchanged = placed.watch if watched and not placed.watch.has_contents else None
            recording.guard(partial(self._change_since, placed, state, unchanged))

    def _bring_up_to_date(self, placed: PlacedContainer, look: bool) -> tuple[Any, ...]:
        """Returns what decides which operations the workers will do."""
        self._send_settings()
        if look:
            self._send_changes(placed)
        self._mirror.weights.on(Access.COMPUTE)
        return self._mirror.version, placed.flags, self._settings_mark

    def _change_since(self, placed: PlacedContainer, state: tuple, unchanged: PythonWatch | None) -> str | None:
        """The guard of a recording. It also sends the workers what an eager call would.

        The members are known to be as `unchanged` saw them, so if the workers have that, there is no need to look.
        """
        if self.client.lost is not None:
            return "the members are no longer on their workers"
        with self.turn:
            if self._bring_up_to_date(placed, look=placed.watch is not unchanged) != state:
                return "a placed member, its mode or one of torch's settings changed"
        return None

    def _send_settings(self) -> None:
        if (mark := settings_mark()) != self._settings_mark:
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
            self._take_back()
            if (reason := obstacle(self._model)) is not None:
                raise PlacementError(reason)
            for each in self.placed.values():
                each.look()
            self._load()

    def before_backward(self) -> None:
        self._mirror.gradients.on(Access.BACKWARD)
        recording.before_replay(self.before_backward)
