"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back.

What is done with them there is in site.py.
"""

import hashlib
import weakref
from collections.abc import Iterable, Sequence
from threading import RLock
from typing import Any, NoReturn

import torch
from torch import nn

from orchestrator import fallbacks
from orchestrator.base import interrupts
from orchestrator.batching.streams import Streams
from orchestrator.cluster import variables
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.mirror import Mirror
from orchestrator.cluster.optimizers import RemoteOptimizer
from orchestrator.cluster.placed import Change, PlacedContainer, obstacle
from orchestrator.cluster.programs import StepClient
from orchestrator.cluster.protocol import request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat import settings as torch_settings
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import containers
from orchestrator.containers.execution import StaysHere
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.optim.optimizer import Optimizer
from orchestrator.transport.packing import pack
from orchestrator.watch import recording

_MANY_TIMES = 16


class RemoteMembers:
    """The members of all of a model's containers, from `open` to `close`."""

    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        found = containers(model, outermost=True)
        self.placed = {name: PlacedContainer(name, found[name], hosts) for name, hosts in client.plan.members.items()}
        self.client, self.plan, self.steps = client, client.plan, StepClient(client)
        self.turn = RLock()  # held by the thread that is talking to the workers
        self.mirror = Mirror(self.placed, client)
        # The workers have these too, until the members come back.
        self.optimizers: dict[int, RemoteOptimizer] = {}
        self.streams = weakref.WeakSet[Streams]()
        self._model, self._containers = model, list(found.values())
        self._sent_again = 0
        self._variables: set[variables.Variable] = set()  # that any trial has read
        self._settings_mark: torch_settings.Values = ()

    def usage(self) -> list[dict[str, Any]]:
        with self.turn:
            return [] if self.client.lost else self.client.usage()

    # Moving them out and back.

    def open(self) -> None:
        # Drawing the workers' seeds would shift the random numbers that the user's loop sees.
        seed = int.from_bytes(hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()[:7])
        self.send_variables(())  # which undoes those of an earlier placement
        self._send_settings()
        self._load(list(self.placed.values()))
        self.client.ask({n: request(WorkerServer.seed, seed + n) for n in range(len(self.client))}, setup=True)

    def _load(self, chosen: Sequence[PlacedContainer]) -> None:
        try:
            for placed in chosen:
                options, requests = (placed.container.execution, placed.replica), {}
                for worker, held in placed.hosts.items():
                    try:
                        packed = pack(({i: placed.members[i] for i in held}, placed.shared_by(held)))
                    except Exception as error:
                        raise PlacementError(f"The members of {placed} cannot be sent to a worker: {error}") from error
                    requests[worker] = request(WorkerServer.load, placed.name, packed, *options)
                self.client.ask(requests, setup=True)
                placed.must_send = False
        finally:
            self.mirror.attach(sent=len(chosen) == len(self.placed))

    def send_again(self, chosen: Sequence[PlacedContainer], changed: bool = False) -> None:
        """Also at the next call, if this fails. The variables of the main script are pickled with them."""
        self._sent_again += 1
        if self._sent_again == _MANY_TIMES:
            fallbacks.report(
                f"Placed members have been sent {_MANY_TIMES} times, as an attribute or a variable that they read "
                "keeps changing. Pass that as an argument, or keep it in a buffer."
            )
        for placed in chosen:
            placed.must_send = True
        self._take_back()
        if (reason := obstacle(self._model)) is not None:
            self.mirror.attach()
            raise PlacementError(reason)
        for placed in chosen if changed else ():
            placed.look()
        self._load(chosen)
        self.mirror.before_computing()

    def withdraw(self, chosen: Sequence[PlacedContainer], reason: str, device: torch.device) -> NoReturn:
        """These containers run in the driver, on `device`, from this call on."""
        with recording.paused():
            self._take_back()
            for placed in chosen:
                del self.placed[placed.name]
                placed.container.remote = placed.container.site = None
                placed.container.stays = reason
                self.client.tell(dict.fromkeys(placed.hosts, request(WorkerServer.unload, placed.name)))
            self.mirror.attach()
            names = " and ".join(map(str, chosen))
            try:
                for placed in chosen if device.type != "cpu" else ():
                    placed.container.to(device)
            except torch.OutOfMemoryError:
                raise PlacementError(f"The members of {names} do not fit on {device}, and {reason}.") from None
        fallbacks.report(f"The members of {names} stay in the driver, because {reason}.")
        raise StaysHere

    def _take_back(self) -> None:
        """Make the coordinator's tensors ordinary again, with all that the workers know if they can still be asked."""
        try:
            with without_interception():
                for remote in list(self.optimizers.values()):
                    if (optimizer := remote.optimizer()) is not None:
                        optimizer.gather_state()
                for streams in list(self.streams):
                    streams.recall()
            self.mirror.fetch_all()
        finally:
            self.mirror.detach()

    @interrupts.deferred
    def close(self) -> None:
        lost = self.client.lost
        try:
            self._take_back()
        except ActorLost:
            if lost is None:
                raise
        finally:
            for container in self._containers:
                container.remote = container.site = container.stays = None
            self.client.close()

    # Keeping both sides in step.

    def before_computing(self, placed: PlacedContainer) -> None:
        """Tell the workers what the user has changed since they last computed, and in this container."""
        with recording.paused():
            self.bring_up_to_date(placed)
        recording.join((self, placed.name, id(placed.flags), self.mirror.version), lambda: _Computing(self, placed))

    def bring_up_to_date(self, placed: PlacedContainer) -> None:
        self._send_settings()
        if placed.container.member_list() != placed.members:
            raise PlacementError("Members cannot be added or removed while they are placed. Do it outside orc.place.")
        change = placed.change()
        if change is Change.TRAINING:
            for worker in placed.hosts:
                self.client.queue({worker: request(WorkerServer.set_training, placed.name, placed.flags_of(worker))})
        elif change is Change.OTHER:
            self.send_again([placed], changed=True)
        self.mirror.before_computing()

    def ready_together(self, owners: Sequence[Any], uniform: bool = False) -> PlacedContainer | None:
        """Bring containers and optimisers up to date for one call. Returns the first container's record.

        None unless all are here and are divided alike. `uniform` is as for `Site.shares`.
        """
        optimizers = [owner for owner in owners if isinstance(owner, Optimizer)]
        engines = [owner.remote for owner in owners if not isinstance(owner, Optimizer)]
        if any(engine is None or engine.members is not self for engine in engines):
            return None
        chosen: list[PlacedContainer] = [engine.placed for engine in engines]
        if any(placed.hosts != chosen[0].hosts or (uniform and not placed.uniform) for placed in chosen):
            return None
        for placed in chosen:  # first, as this may bring the optimisers' state back
            self.before_computing(placed)
        site, workers = chosen[0].container.site, list(chosen[0].hosts)
        if any(one.spread() != [site] or self.optimizers[one.key].workers != workers for one in optimizers):
            return None
        return chosen[0]

    def state_of(self, placed: PlacedContainer) -> tuple[Any, ...]:
        """What decides which operations the workers will do."""
        return self.mirror.version, placed.flags, self._settings_mark

    def _send_settings(self) -> None:
        if (mark := torch_settings.mark()) != self._settings_mark:
            self._settings_mark = mark
            self.client.queue(self.client.to_all(request(WorkerServer.set_torch_settings, torch_settings.current())))

    def send_variables(self, more: Iterable[variables.Variable]) -> None:
        """With their values of this moment, and those that were sent before."""
        self._variables.update(more)
        self.client.tell(self.client.to_all(request(WorkerServer.set_variables, variables.packed(self._variables)[0])))

    def send_options(self, key: int) -> None:
        self.optimizers[key].send_options()


class _Computing(recording.Participant):
    """A recorded call of a placed container."""

    def __init__(self, members: RemoteMembers, placed: PlacedContainer) -> None:
        self._members, self._placed, self._state = members, placed, members.state_of(placed)

    def _is_there(self) -> bool:
        return self._members.client.lost is None and self._placed.container.site is not None

    def refresh(self) -> None:
        if self._is_there():
            with self._members.turn:
                self._members.bring_up_to_date(self._placed)

    def check(self) -> str | None:
        if not self._is_there():
            return "the members are no longer on their workers"
        same = self._members.state_of(self._placed) == self._state
        return None if same else "a placed member, its mode or a setting of torch changed"

    def before_replay(self) -> None:
        self._members.mirror.grads_there = True  # the step may have a backward
