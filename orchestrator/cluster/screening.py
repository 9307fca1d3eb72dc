"""Deciding whether members may run on workers, by one watched call in the driver and the same call on a worker.

A worker has only copies. Whatever its members do to Python's state stays there, unseen, and whatever setting they read
is the worker's own: a fresh import has no cached object, singleton or environment variable that the driver has set.
Neither shows as an error. So one member of each kind is tried here. If it has an effect, it stays here. Otherwise the
variables that it read are sent, a worker repeats the trial with the same weights, and the two answers must agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.devices import autocast_on, in_modes
from orchestrator.cluster import variables
from orchestrator.cluster.members import RemoteMembers
from orchestrator.cluster.placed import PlacedContainer
from orchestrator.cluster.protocol import WorkerRequest, request
from orchestrator.cluster.server import WorkerServer
from orchestrator.compat.tensors import version
from orchestrator.containers.execution import StaysHere
from orchestrator.members.call import Call
from orchestrator.members.chain import STOCK, is_stock
from orchestrator.members.signature import ModuleSignature
from orchestrator.members.trial import Trial, Verdict, Verdicts, device_for, real_ids
from orchestrator.watch import compare, recording, values
from orchestrator.watch.guards import Entry, Watch, reading, tensor_facts

_LOOSER_ON_A_GPU = 100  # two cards may differ in TF32
_OUTSIDE = "a tensor that members read"


class TrialSetting(NamedTuple):
    """What a worker needs to repeat a trial."""

    device: torch.device  # the worker uses its own of this kind
    grad: bool
    autocast: torch.dtype | None
    lent: list[dict[str, Tensor]]

    @contextmanager
    def repeated_on(self, server: WorkerServer) -> Iterator[Trial]:
        device = self.device if self.device.type == "cpu" else server.device
        with in_modes(device, self.grad, self.autocast):
            yield Trial(device, lent=self.lent)


class Answer(NamedTuple):
    """All that a trial has shown of its settings."""

    raised: bool
    numbers: list[str]
    outcome: compare.Outcome
    settings: Collection[tuple[str, str]]  # one may only show in later calls, as the length of a warm-up does

    @classmethod
    def of(cls, trial: Trial, verdict: Verdict) -> "Answer":
        outcome = trees.map_tensors(lambda tensor: tensor.detach().cpu(), trial.outcome)
        return cls(verdict.raised, trial.calls.floats, outcome, verdict.settings)

    def agrees_with(self, other: "Answer", device: torch.device) -> bool:
        scale = None if device.type == "cpu" else _LOOSER_ON_A_GPU * compare.largest(list(self.outcome.values()))
        alike = self[:2] == other[:2] and set(self.settings) <= set(other.settings)
        return alike and compare.difference(other.outcome, self.outcome, scale) is None


class Screen(ABC):
    """One call of the members of the `chosen` containers. `inputs` has its tensors."""

    def __init__(self, members: RemoteMembers, chosen: Sequence[PlacedContainer], inputs: Any) -> None:
        self.members, self.chosen, self._inputs = members, chosen, inputs

    @abstractmethod
    def here(self, trial: Trial, i: int, signatures: list[ModuleSignature]) -> Verdict:
        """Make the trial for member i, which has a signature in each container."""

    @abstractmethod
    def there(self, i: int, setting: TrialSetting) -> WorkerRequest[Answer]:
        """What has its worker repeat that."""

    def require_fit(self, called: Any, arguments: Iterable[Any], more: Hashable) -> Verdict:
        """Raises StaysHere unless the workers may make this call. `more` is a part of the call's kind."""
        known = self.chosen[0].verdicts
        if called not in known:
            known[called] = Verdicts()
        more = more, *(bytes(placed.flags) for placed in self.chosen), self.members.mirror.kinds_version
        verdict = known[called].of(arguments, more, self._find)
        if verdict.effect is None:
            recording.join(id(verdict), lambda: _Guarded(verdict))
            return verdict
        recording.setting_up()
        device = device_for([], self._inputs)
        if verdict.only_once and device.type == "cpu":  # the coordinator's copies serve for this one call
            raise StaysHere
        self.members.withdraw(self.chosen, verdict.effect, device)

    def _find(self, outdated: Verdict | None) -> Verdict:
        first_of_kind: dict[Hashable, int] = {}
        for i, kind in enumerate(zip(*(placed.kinds() for placed in self.chosen))):
            first_of_kind.setdefault(kind, i)
        others = real_ids(signature for placed in self.members.placed.values() for signature in placed.signatures)
        found = []
        for i in first_of_kind.values():
            signatures = [placed.signatures[i] for placed in self.chosen]
            device = device_for(signatures, self._inputs)
            trial = Trial(device, others, inspect=variables.read_by)
            verdict = self.here(trial, i, signatures)
            if (reason := self._against(i, trial, verdict, device)) is not None:
                again = outdated is not None and outdated.effect is not None
                return Verdict(f"member {i} {reason}", only_once=verdict.only_once and not again)
            found.append(verdict)
        return _joined(found)

    def _against(self, i: int, trial: Trial, verdict: Verdict, device: torch.device) -> str | None:
        if verdict.effect is not None:
            return verdict.effect
        if verdict.unpredictable:
            return f"takes a path that depends on values, and may have an effect{verdict.doubt}"
        if any(tensor.requires_grad for tensor in verdict.outside):
            return "uses a tensor that needs a gradient and is no member's, which on a worker would be a copy"
        ours, worker = Answer.of(trial, verdict), self.chosen[0].host_of(i)
        setting = TrialSetting(device, torch.is_grad_enabled(), autocast_on(device), trial.lent)

        def agrees() -> bool:
            self.members.send_variables(trial.inspected)
            theirs = self.members.client.ask({worker: self.there(i, setting)}, setup=True)[worker]
            return ours.agrees_with(theirs, device)

        if trial.lent and not agrees():
            self.members.send_again(self.chosen)
            if not agrees():
                return (
                    f"gives another result on a worker{trial.place}, or reads a setting that has not reached there, "
                    "as one in a cache, a closure, a default argument or the environment; put that in a variable of "
                    "its module"
                )
        return None


class ForwardScreen(Screen):
    """A call of one container. With `sample`, each member gets only some rows, and that picks a trial's."""

    def __init__(
        self, members: RemoteMembers, placed: PlacedContainer, call: Call, sample: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(members, [placed], call)
        self._placed, self._call, self._sample = placed, call, sample

    def _arguments(self, i: int) -> tuple[Any, dict[str, Any]]:
        args, kwargs, split = self._call
        own = tuple(argument[i] for argument in args) if split else args
        return own if self._sample is None else self._sample(own), kwargs

    def here(self, trial: Trial, i: int, signatures: list[ModuleSignature]) -> Verdict:
        if is_stock(signatures[0]):
            return Verdict()
        verdict = trial.of_member(signatures[0], *self._arguments(i))
        if getattr(self._placed.container, "merge", None) == "list":
            verdict.effect = verdict.effect or verdict.linked
        verdict.varies |= self._sample is not None and verdict.reads_sizes
        return verdict

    def there(self, i: int, setting: TrialSetting) -> WorkerRequest[Answer]:
        return request(try_member, self._placed.name, i, setting, *self._arguments(i))


def try_member(server: WorkerServer, name: str, i: int, setting: TrialSetting, args: Any, kwargs: Any) -> Answer:
    with setting.repeated_on(server) as trial:
        return Answer.of(trial, trial.of_member(server.hosted[name].signature(i), args, kwargs))


def _joined(verdicts: Sequence[Verdict]) -> Verdict:
    entries = [entry for verdict in verdicts for entry in verdict.guards.entries]
    entries += values.torchs_functions([nn.Module, *STOCK])
    for tensor in (tensor for verdict in verdicts for tensor in verdict.outside):
        entries += [_values_of(tensor), tensor_facts(_OUTSIDE, tensor, may_move=True)]  # it may be unfrozen
    return Verdict(
        raised=any(verdict.raised for verdict in verdicts),
        drifts=any(verdict.drifts for verdict in verdicts),
        runs_in_backward=any(verdict.runs_in_backward for verdict in verdicts),
        doubt=next((verdict.doubt for verdict in verdicts if verdict.doubt), None),
        reads_values=next((verdict.reads_values for verdict in verdicts if verdict.reads_values), None),
        guards=Watch(entries),
    )


def _values_of(tensor: Tensor) -> Entry:
    """Comparing the values also finds an edit through `.data`, but would wait for a GPU."""
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes <= values.LARGEST_ARRAY:
        return values.tensor_values(_OUTSIDE, tensor)
    values.COMPARED[id(tensor)] = tensor
    return reading(_OUTSIDE, lambda: tensor.is_inference() or version(tensor))


class _Guarded(recording.Participant):
    """The members have run on the workers, where no recording saw what they read."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict

    def check(self) -> str | None:
        change = self._verdict.guards.change()
        return None if change is None else f"{change.what} has changed"
