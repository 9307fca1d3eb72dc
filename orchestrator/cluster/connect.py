"""A placement as the rest of the package sees it, and connecting it to running workers."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from operator import is_
from typing import Any

import ray
import torch
from torch import Tensor, nn

from orchestrator.base import interrupts, trees
from orchestrator.base.devices import autocast_on
from orchestrator.batching import loop
from orchestrator.batching.arguments import Arguments
from orchestrator.batching.function import ForEach
from orchestrator.cluster import whole_steps
from orchestrator.cluster.actors import Workers, answer
from orchestrator.cluster.client import SETUP_SECONDS, WorkerClient
from orchestrator.cluster.inventory import own_node
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.protocol import request, step_request
from orchestrator.cluster.screening import Answer
from orchestrator.cluster.whole_steps import Hosts, Message, Modes, Outcome, OwnValues, Share, WholeSteps
from orchestrator.compat.modules import note_stepped
from orchestrator.compat.tensors import without_interception
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.members.trial import Trial, Verdict
from orchestrator.optim.groups import PerMember
from orchestrator.optim.optimizer import Optimizer
from orchestrator.tracking import hardware
from orchestrator.transport import control, frames, negotiation
from orchestrator.transport.base import End
from orchestrator.transport.link import Link
from orchestrator.watch import recording
from orchestrator.watch.call import Refusal

Answers = list[Any]  # one for each worker


class RemoteSite(RemoteMembers):
    def __init__(self, model: nn.Module, client: WorkerClient) -> None:
        super().__init__(model, client)
        self._functions = weakref.WeakKeyDictionary[ForEach, WholeSteps]()
        self._ended: list[int] = []  # the keys of those that are gone

    def open(self) -> None:
        super().open()
        hardware.WORKERS[self] = RemoteSite._usage

    def _usage(self) -> list[dict[str, Any]]:
        with self.turn:
            return [] if self.client.lost else self.client.usage()

    def _gather_states(self) -> None:
        super()._gather_states()
        for function in list(self._functions.values()):
            function.recall()

    def _hosts(self, owners: Sequence[Any], uniform: bool = False) -> Hosts | None:
        containers = [owner for owner in owners if not isinstance(owner, Optimizer)]
        if any(container.site is not self for container in containers):
            return None
        placed = list(map(self._find, containers))
        if any(one.hosts != placed[0].hosts or (uniform and not one.uniform) for one in placed):
            return None
        for one in placed:  # first, as this may bring the optimisers' state back
            self.before_computing(one.name)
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
            shares, encoded = (
                list(map(self._share_of, owners)),
                [frames.encode(arguments(held)) for held in hosts.values()],
            )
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
            self._functions[function] = WholeSteps(self.client, self._ended)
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
        for key, worker in itertools.product(self._ended, range(len(self.client))):
            self.client.queue(worker, request(whole_steps.forget, key))
        self._ended.clear()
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


class _SameCall(recording.Participant):
    """The function has run on the workers, where no recording saw what it reads. So it is pickled again."""

    def __init__(self, site: RemoteSite, function: ForEach, arguments: Arguments, message: Message) -> None:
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


@contextmanager
def connected(workers: Workers, plan: Plan, timeout: float, device: torch.device) -> Iterator[WorkerClient]:
    """A client of `workers`, whose results arrive on `device`. Its plan names the transports that are really used."""
    with ExitStack() as stack:
        links, fallbacks = [], []
        for n, worker in enumerate(workers.handles):
            try:
                link, failures = _link(worker, n, plan, timeout, device, workers.transport, stack)
            except (OSError, control.Closed) as error:
                raise ActorLost(f"Could not connect to worker {n}: {str(error) or 'it is gone'}.") from error
            links.append(link)
            fallbacks += [f"Worker {n} uses {link.transport.name}, since {' and '.join(failures)}."] * bool(failures)
        transports = tuple(link.transport.name for link in links)
        plan = replace(plan, transports=transports, reasons=(*plan.reasons, *fallbacks))
        if fallbacks:
            workers.on_fallback(plan, "\n".join(fallbacks))
        yield WorkerClient(links, plan, timeout)


def _link(
    worker: Any, n: int, plan: Plan, timeout: float, device: torch.device, preferred: str | None, stack: ExitStack
) -> tuple[Link, list[str]]:
    address, location = answer(worker.listen.remote(own_node()), SETUP_SECONDS, f"Worker {n}")
    names = negotiation.candidates(negotiation.Location(own_node(), hardware.gpu_uuid(device)), location)
    names = [preferred] if preferred in names else names
    worker.serve.options(name=f"serve {plan.hosted(n)}").remote(names, SETUP_SECONDS, timeout)
    channel = stack.enter_context(closing(control.connect(address, timeout)))
    end = End(True, device, ray.util.get_node_ip_address(), timeout)
    transport, failures = negotiation.negotiate(channel, names, end)
    return stack.enter_context(closing(Link(channel, transport, device))), failures


@contextmanager
def attached(
    model: nn.Module, workers: Workers, plan: Plan, timeout: float, device: torch.device
) -> Iterator[RemoteSite]:
    """The model's members on `workers`, for the length of the block."""
    with interrupts.deferrable(), connected(workers, plan, timeout, device) as client:
        remote = RemoteSite(model, client)
        try:
            remote.open()
            yield remote
        except BaseException:
            with suppress(Exception):  # the first error is the one to see
                remote.close()
            raise
        remote.close()
