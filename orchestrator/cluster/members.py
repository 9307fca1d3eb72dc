"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back.

Their optimisers, their clipping and whole steps under `orc.for_each` go with them. To `orc.optimizer` this is a `Site`.
"""

import copy
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_
from threading import RLock
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from orchestrator import fallbacks
from orchestrator.base import interrupts, trees
from orchestrator.base.devices import autocast_on
from orchestrator.batching import loop
from orchestrator.batching.arguments import Arguments
from orchestrator.batching.function import ForEach
from orchestrator.cluster import variables, whole_steps
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.mirror import Mirror
from orchestrator.cluster.placed import Change, PlacedContainer, obstacle
from orchestrator.cluster.programs import StepClient
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.cluster.screening import Answer, Screen, TrialSetting
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.whole_steps import Hosts, Message, Modes, Outcome, OwnValues, Share, WholeSteps
from orchestrator.compat import settings as torch_settings
from orchestrator.compat.modules import note_stepped
from orchestrator.compat.tensors import without_interception
from orchestrator.containers.base import containers
from orchestrator.containers.execution import StaysHere
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.members import trial as trials
from orchestrator.members.call import Call
from orchestrator.members.chain import is_stock
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.trial import Trial, Verdict
from orchestrator.optim.groups import PerMember, options_of
from orchestrator.optim.optimizer import Optimizer, zero_grads
from orchestrator.tracking import hardware
from orchestrator.transport import frames
from orchestrator.transport.packing import pack
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal

Answers = list[Any]  # one for each worker
_MANY_TIMES = 16


@dataclass
class _RemoteOptimizer:
    """The part of an optimiser that is on the workers."""

    optimizer: weakref.ref[Any]
    workers: list[int]
    parameters: list[Tensor]
    options: list[dict]  # each group's, as the workers have them


class RemoteMembers:
    """The members of all of a model's containers, from `open` to `close`."""

    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        found = containers(model, outermost=True)
        self.placed = {name: PlacedContainer(name, found[name], hosts) for name, hosts in client.plan.members.items()}
        self.client, self.plan, self.steps, self.turn = client, client.plan, StepClient(client), RLock()
        self._has_replicas = any(placed.replica for placed in self.placed.values())
        self._mirror = Mirror(self.placed, client)
        self._optimizers: dict[int, _RemoteOptimizer] = {}
        self._functions = weakref.WeakKeyDictionary[ForEach, WholeSteps]()
        self._model, self._containers = model, list(found.values())
        self._sent_again = 0
        self._variables: set[variables.Variable] = set()  # that any trial has read
        self._settings_mark: torch_settings.Values = ()

    # Moving the members out and back.

    def open(self) -> None:
        # Drawing the workers' seeds would shift the random numbers that the user's loop sees.
        seed = int.from_bytes(hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()[:7])
        self.client.queue(self.client.to_all(request(WorkerServer.set_variables, {})))
        self._send_settings()
        self._load(list(self.placed.values()))
        self.client.ask({n: request(WorkerServer.seed, seed + n) for n in range(len(self.client))}, setup=True)
        for placed in self.placed.values():
            placed.container.remote, placed.container.site = RemoteExecution(self, placed), self
        hardware.WORKERS.add(self)

    def usage(self) -> list[dict[str, Any]]:
        with self.turn:
            return [] if self.client.lost else self.client.usage()

    def _load(self, chosen: Sequence[PlacedContainer]) -> None:
        try:
            for placed in chosen:
                options, requests = (placed.container.execution, placed.replica), {}
                for worker, held in placed.hosts.items():
                    try:
                        packed = pack(({i: placed.members[i] for i in held}, placed.shared_by(held)))
                    except Exception as error:
                        raise PlacementError(
                            f"The members of {placed.name or 'the model'} cannot be sent to a worker: {error}"
                        ) from error
                    requests[worker] = request(WorkerServer.load, placed.name, packed, *options)
                self.client.ask(requests, setup=True)
                placed.must_send = False
        finally:
            self._mirror.attach(sent=len(chosen) == len(self.placed))

    def _send_again(self, chosen: Sequence[PlacedContainer], changed: bool = False) -> None:
        """Also at the next call, if this fails."""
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
            self._mirror.attach()
            raise PlacementError(reason)
        for placed in chosen if changed else ():
            placed.look()
        self._load(chosen)
        self._mirror.before_computing()

    def screen(self, placed: PlacedContainer, call: Call, sample: Callable[[Any], Any] | None) -> None:
        """Raises StaysHere unless the workers may make this call. With `sample`, each gets only some rows."""

        def arguments(i: int) -> tuple[Any, dict[str, Any]]:
            args = tuple(argument[i] for argument in call.args) if call.split else call.args
            return args if sample is None else sample(args), call.kwargs

        def here(i: int) -> tuple[Trial, Verdict]:
            trial = self._trial([signature := placed.signatures[i]], call)
            if is_stock(signature):
                return trial, Verdict()
            verdict = trial.of_member(signature, *arguments(i))
            if getattr(placed.container, "merge", None) == "list":
                verdict.effect = verdict.effect or verdict.linked
            verdict.varies |= sample is not None and verdict.reads_sizes
            return trial, verdict

        def there(i: int, trial: Trial) -> Answer:
            self._send_variables(trial)
            asked = request(WorkerServer.try_member, placed.name, i, TrialSetting.of(trial), *arguments(i))
            return self.client.ask({(worker := placed.host_of(i)): asked}, setup=True)[worker]

        given, more = (*call.args, *call.kwargs.values()), (*call.kwargs, call.split)
        self._require_fit([placed], placed, given, more, here, there)

    def _trial(self, signatures: Sequence[ModuleSignature], arguments: Any) -> Trial:
        others = trials.real_ids(signature for placed in self.placed.values() for signature in placed.signatures)
        return Trial(trials.device_for(signatures, arguments), others, inspect=variables.read_by)

    def _send_variables(self, trial: Trial) -> None:
        self._variables.update(trial.inspected)
        asked = request(WorkerServer.set_variables, variables.packed(self._variables)[0])
        self.client.tell(self.client.to_all(asked))

    def _require_fit(
        self, chosen: Sequence[PlacedContainer], called: Any, given: Any, more: Hashable, *trial: Any
    ) -> None:
        def templates() -> list[int]:
            first: dict[Hashable, int] = {}
            for i, kind in enumerate(zip(*(placed.kinds() for placed in chosen))):
                first.setdefault(kind, i)
            return list(first.values())

        if called not in chosen[0].screens:
            chosen[0].screens[called] = Screen()
        more = more, *(bytes(placed.flags) for placed in chosen), self._mirror.kinds_version
        resend = partial(self._send_again, chosen)
        verdict = chosen[0].screens[called].verdict(given, more, templates, resend, *trial)
        if verdict.effect is None:
            return
        device = trials.device_for([], given)
        if verdict.only_once and device.type == "cpu":  # the coordinator's copies serve for this one call
            recording.setting_up()
            raise StaysHere
        self._withdraw(chosen, verdict.effect, device)

    def _withdraw(self, chosen: Sequence[PlacedContainer], reason: str, device: torch.device) -> NoReturn:
        recording.setting_up()
        with recording.paused():
            self._take_back()
            for placed in chosen:
                del self.placed[placed.name]
                placed.container.remote = placed.container.site = None
                placed.container.stays = reason
                self.client.tell(dict.fromkeys(placed.hosts, request(WorkerServer.unload, placed.name)))
            self._mirror.attach()
            names = " and ".join(placed.name or "the model" for placed in chosen)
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
                for remote in list(self._optimizers.values()):
                    if (optimizer := remote.optimizer()) is not None:
                        optimizer.gather_state()
                for function in list(self._functions.values()):
                    function.recall()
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
            for container in self._containers:
                container.remote = container.site = container.stays = None
            self.client.close()

    # A call of a container.

    def before_computing(self, placed: PlacedContainer) -> None:
        """Tell the workers what the user has changed since they last computed, and in this container."""
        with recording.paused():
            self.bring_up_to_date(placed)
        recording.join((self, placed.name, id(placed.flags), self._mirror.version), lambda: _Computing(self, placed))

    def bring_up_to_date(self, placed: PlacedContainer) -> None:
        self._send_settings()
        self._send_changes(placed)
        self._mirror.before_computing()

    def state_of(self, placed: PlacedContainer) -> tuple[Any, ...]:
        """What decides which operations the workers will do."""
        return self._mirror.version, placed.flags, self._settings_mark

    def _send_settings(self) -> None:
        if (mark := torch_settings.mark()) != self._settings_mark:
            self._settings_mark = mark
            self.client.queue(self.client.to_all(request(WorkerServer.set_torch_settings, torch_settings.current())))

    def _send_changes(self, placed: PlacedContainer) -> None:
        if placed.container.member_list() != placed.members:
            raise PlacementError("Members cannot be added or removed while they are placed. Do it outside orc.place.")
        change = placed.change()
        if change is Change.TRAINING:
            for worker in placed.hosts:
                self.client.queue({worker: request(WorkerServer.set_training, placed.name, placed.flags_of(worker))})
        elif change is Change.OTHER:
            self._send_again([placed], changed=True)

    def after_computing(self) -> None:
        self._mirror.after_computing()

    def before_backward(self) -> None:
        self._mirror.grads_there = True

    # Their optimisers and their clipping.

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
            self.client.queue(
                dict.fromkeys(self._optimizers.pop(key).workers, request(WorkerServer.stop_optimizer, key))
            )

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
            self.client.queue(dict.fromkeys(remote.workers, request(WorkerServer.set_options, key, remote.options)))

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
        if self._has_replicas or self._mirror.has_grads():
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
            self._mirror.send_grads()

    def _guard_optimizer(self, key: int) -> None:
        recording.join((self, key), lambda: _InRecording(self, key))

    def _refuse_moving_options(self, key: int) -> None:
        """Options are sent once before a replay, which is too early if the step itself can change them."""
        if recording.active() is not None:
            values = [value for group in self._optimizers[key].options for value in group.values()]
            if recording.scheduler_has_stepped() or any(isinstance(value, Tensor) for value in values):
                recording.refuse("may change an option of placed members' optimiser before it steps them")

    # Whole functions on the workers: orc.for_each, and the operations across members.

    def _hosts(self, owners: Sequence[Any], uniform: bool = False) -> Hosts | None:
        containers = [owner for owner in owners if not isinstance(owner, Optimizer)]
        if any(container.site is not self for container in containers):
            return None
        placed = list(map(self._find, containers))
        if any(one.hosts != placed[0].hosts or (uniform and not one.uniform) for one in placed):
            return None
        for one in placed:  # first, as this may bring the optimisers' state back
            self.before_computing(one)
        for optimizer in (owner for owner in owners if isinstance(owner, Optimizer)):
            if optimizer.spread() != [self] or self._optimizers[optimizer.key].workers != list(placed[0].hosts):
                return None
        return placed[0].hosts

    @interrupts.deferred
    def shares(self, owners: Sequence[Any], uniform: bool = False) -> list[tuple[int, ...]] | None:
        with self.turn:
            hosts = self._hosts(owners, uniform)
        return None if hosts is None else list(hosts.values())

    def _share_of(self, owner: Any) -> Share:
        return Share(owner.key if isinstance(owner, Optimizer) else self._find(owner).name)

    @interrupts.deferred
    def on_shares(
        self, owners: Sequence[Any], function: Callable[..., Any], arguments: Callable[[tuple[int, ...]], tuple]
    ) -> Answers:
        with self.turn:
            hosts = self._hosts(owners)
            assert hosts is not None
            shares = list(map(self._share_of, owners))
            encoded = [frames.encode(arguments(held)) for held in hosts.values()]
            bodies = [own.body for own in encoded]

            def ask(tensors: list[list[Tensor]]) -> Answers:
                calls = zip(hosts, bodies, tensors)
                requests = {
                    w: step_request(whole_steps.on_shares, function, shares, body, own) for w, body, own in calls
                }
                answers = list(self.client.ask(requests).values())
                self.after_computing()
                return answers

            return self._as_host_call(ask, [[tensor.detach() for tensor in own.tensors] for own in encoded])

    def _as_host_call(self, ask: Callable[[Any], Answers], tensors: Any) -> Answers:
        """`ask(tensors)`, now and at every replay, at which its answers must have the same form."""
        if recording.active() is None:
            return ask(tensors)
        self.steps.outside_programs()
        first: list[Any] = []

        def call(tensors: Any) -> list[Tensor]:
            body, answered = frames.encode(ask(tensors))
            form = body, frames.layout_of(answered)
            if first and first[0] != form:
                raise PlacementError(
                    "The workers' results differ in kind from those that were recorded. Do not capture this step."
                )
            first[:] = [form]
            return [tensor.detach() for tensor in answered]

        answered = recording.host_call(call, tensors)
        return frames.decode(first[0][0], answered)

    @interrupts.deferred
    def for_each(self, function: ForEach, arguments: Arguments) -> tuple[Any, str | None]:
        optimizers = arguments.optimizers
        if (hosts := self._hosts([*arguments.containers, *optimizers])) is None:
            raise Refusal(
                "is given containers that are not all placed on the workers alike; place them together, in one model",
                with_place=False,
            )
        message = self._message(function, arguments)
        if function not in self._functions:
            self._functions[function] = WholeSteps(self.client)
        steps, streams = self._functions[function], function.streams
        modes = Modes(torch.is_grad_enabled(), autocast_on(self.client.links[0].device), recording.capturing())
        self._before_whole_step(arguments)
        self._screen_step(function, arguments, message)
        recording.join((self, steps, id(arguments)), lambda: _SameCall(self, function, arguments, message))
        reasons: list[str] = []
        bare = message._replace(tensors=[])

        def ask(tensors: list[Tensor]) -> Answers:
            outcomes = steps.run(bare._replace(tensors=tensors), hosts, streams, modes)
            reasons[:] = [outcome.reason for outcome in outcomes.values() if outcome.reason]
            self._after_whole_step(list(outcomes.values()), optimizers)
            return [outcome.result for outcome in outcomes.values()]

        parts = self._as_host_call(ask, message.tensors)
        if reasons:
            recording.refuse(f"runs its members one by one on the workers, because {reasons[0]}")
        elif any(isinstance(leaf, OwnValues) for leaf in trees.flatten(parts)[0]):
            recording.refuse("returns values other than tensors from the workers")
        return whole_steps.joined(parts, hosts), reasons[0] if reasons else None

    def _screen_step(self, function: ForEach, arguments: Arguments, message: Message) -> None:
        chosen = list(map(self._find, arguments.containers))
        leaves = arguments.signature()[1]

        def here(i: int) -> tuple[Trial, Verdict]:
            signatures = [placed.signatures[i] for placed in chosen]
            trial = self._trial(signatures, message.tensors)
            if any(map(self.holds, message.tensors)):
                return trial, Verdict("reaches placed members other than as its arguments")
            verdict, sent = loop.try_out(trial, function.function, arguments, i, signatures), set(message.tensors)
            verdict.outside = [tensor for tensor in verdict.outside if tensor.requires_grad or tensor not in sent]
            return trial, verdict

        def there(i: int, trial: Trial) -> Answer:
            self._hosts([*arguments.containers, *arguments.optimizers])  # the members may have been sent again
            self._send_variables(trial)
            where = chosen[0].hosts, chosen[0].host_of(i)
            return self._functions[function].repeat_trial(message, *where, i, trial)

        given = [list(leaf.values) if isinstance(leaf, PerMember) else leaf for leaf in leaves]
        self._require_fit(chosen, function, given, None, here, there)
        self._hosts([*arguments.containers, *arguments.optimizers])

    def _message(self, function: ForEach, arguments: Arguments) -> Message:
        with without_interception(), recording.paused():
            return whole_steps.message_of(function, arguments, self._share_of)

    def _before_whole_step(self, arguments: Arguments) -> None:
        for optimizer in arguments.optimizers:
            if optimizer.has_unplaced_parameters:
                arguments.check_optimizers()
            self._guard_optimizer(optimizer.key)
            self._refuse_moving_options(optimizer.key)
            with recording.paused():
                self.send_options(optimizer.key)
        self._need_grads()

    def _after_whole_step(self, outcomes: list[Outcome], optimizers: list[Optimizer]) -> None:
        self._mirror.grads_there = True
        for outcome in outcomes:
            for name, flags in outcome.flags.items():
                self.placed[name].take_flags(flags)
        for optimizer in optimizers:
            note_stepped(optimizer)
            self._count_step()
        self.after_computing()


class _Computing(recording.Participant):
    """A recorded call of a placed container."""

    def __init__(self, members: RemoteMembers, placed: PlacedContainer) -> None:
        self._members, self._placed, self._state = members, placed, members.state_of(placed)

    def refresh(self) -> None:
        if self._members.client.lost is None and self._placed.container.site is not None:
            with self._members.turn:
                self._members.bring_up_to_date(self._placed)

    def check(self) -> str | None:
        if self._members.client.lost is not None or self._placed.container.site is None:
            return "the members are no longer on their workers"
        same = self._members.state_of(self._placed) == self._state
        return None if same else "a placed member, its mode or a setting of torch changed"

    def before_replay(self) -> None:
        self._members.before_backward()  # which the step may have


class _InRecording(recording.Participant):
    """The part of one optimiser that is on the workers."""

    def __init__(self, site: RemoteMembers, key: int) -> None:
        self._site, self._key, self._remote, self._mirror = site, key, site._optimizers[key], site._mirror

    def finish(self) -> None:
        self._version = self._mirror.version

    def _obstacle(self) -> str | None:
        if self._site.client.lost is not None or self._site._optimizers.get(self._key) is not self._remote:
            return "the optimiser's state was fetched from the workers"
        if self._mirror.has_grads():
            return "the gradients of placed members were fetched"
        return None

    def refresh(self) -> None:
        if self._obstacle() is None:
            self._mirror.before_computing()
            self._site.send_options(self._key)

    def check(self) -> str | None:
        changed = self._version != self._mirror.version
        return self._obstacle() or ("a placed parameter's shape or requires_grad changed" if changed else None)


class _SameCall(recording.Participant):
    """The function has run on the workers, where no recording saw what it reads. So it is pickled again."""

    def __init__(self, site: RemoteMembers, function: ForEach, arguments: Arguments, message: Message) -> None:
        self._site, self._function, self._arguments, self._message = site, function, arguments, message

    def check(self) -> str | None:
        if self._site.client.lost is None and all(one.site for one in self._arguments.containers):
            then, now = self._message, self._site._message(self._function, self._arguments)
            whole = [
                [t for t, how in zip(m.tensors, m.divisions) if how == whole_steps.Division()] for m in (then, now)
            ]
            if then.bodies == now.bodies and all(map(is_, *whole)):
                return None
        return "something that a function under orc.for_each uses has changed"
