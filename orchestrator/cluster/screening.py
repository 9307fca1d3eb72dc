"""Deciding whether members may run on workers, by one watched call in the driver and the same call on a worker.

A worker has only copies. Whatever its members do to Python's state stays there, unseen, and whatever setting they read
is the worker's own: a fresh import has no cached object, singleton or environment variable that the driver has set.
Neither shows as an error. So one member of each kind is tried here. If it has an effect, it stays here. Otherwise the
variables that it read are sent, a worker repeats the trial with the same weights, and the two answers must agree.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.base.devices import autocast_on
from orchestrator.compat.tensors import version
from orchestrator.members.chain import STOCK
from orchestrator.members.trial import Trial, Verdict, Verdicts
from orchestrator.watch import compare, recording, values
from orchestrator.watch.guards import Entry, Watch, reading

_LOOSER_ON_A_GPU = 100  # two cards may differ in TF32


class TrialSetting(NamedTuple):
    """What a worker needs to repeat a trial."""

    device: torch.device
    grad: bool
    autocast: torch.dtype | None
    lent: list[dict[str, Tensor]]

    @classmethod
    def of(cls, trial: Trial) -> "TrialSetting":
        assert trial.device is not None
        return cls(trial.device, torch.is_grad_enabled(), autocast_on(trial.device), trial.lent)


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

    def agrees_with(self, other: "Answer", device: torch.device | None) -> bool:
        scale = (
            None if device == torch.device("cpu") else _LOOSER_ON_A_GPU * compare.largest(list(self.outcome.values()))
        )
        alike = self[:2] == other[:2] and set(self.settings) <= set(other.settings)
        return alike and compare.difference(other.outcome, self.outcome, scale) is None


class Screen:
    """The verdicts on one placed container's forward, or on one function under `orc.for_each`."""

    def __init__(self) -> None:
        self._verdicts, self.latest = Verdicts(), Verdict()

    def verdict(
        self,
        arguments: Iterable[Any],
        more: Hashable,
        templates: Callable[[], Iterable[int]],
        resend: Callable[[], None],
        here: Callable[[int], tuple[Trial, Verdict]],
        there: Callable[[int, Trial], Answer],
    ) -> Verdict:
        """`here(i)` makes the trial for member i, and `there` has its worker repeat that.

        `resend` pickles the members again, and with them the variables of the main script.
        """

        def find(outdated: Verdict | None) -> Verdict:
            found = []
            for i in templates():
                trial, verdict = here(i)
                if (reason := self._against(i, trial, verdict, there, resend)) is not None:
                    again = outdated is not None and outdated.effect is not None
                    return Verdict(f"member {i} {reason}", only_once=verdict.only_once and not again)
                found.append(verdict)
            return _joined(found)

        verdict = self.latest = self._verdicts.of(arguments, more, find)
        if verdict.effect is None:
            recording.join(id(verdict), lambda: _Guarded(verdict))
        return verdict

    def _against(
        self, i: int, trial: Trial, verdict: Verdict, there: Callable[[int, Trial], Answer], resend: Callable[[], None]
    ) -> str | None:
        if verdict.effect is not None:
            return verdict.effect
        if verdict.unpredictable:
            return f"takes a path that depends on values, and may have an effect{verdict.doubt}"
        if any(tensor.requires_grad for tensor in verdict.outside):
            return "uses a tensor that needs a gradient and is no member's, which on a worker would be a copy"
        ours = Answer.of(trial, verdict)
        if trial.lent and not ours.agrees_with(there(i, trial), trial.device):
            resend()
            if not ours.agrees_with(there(i, trial), trial.device):
                return (
                    f"gives another result on a worker{trial.place}, or reads a setting that has not reached there, "
                    "as one in a cache, a closure, a default argument or the environment; put that in a variable of "
                    "its module"
                )
        return None


def _joined(verdicts: Sequence[Verdict]) -> Verdict:
    entries = [entry for verdict in verdicts for entry in verdict.guards.entries]
    entries += values.torchs_functions([nn.Module, *STOCK])
    return Verdict(
        raised=any(verdict.raised for verdict in verdicts),
        drifts=any(verdict.drifts for verdict in verdicts),
        runs_in_backward=any(verdict.runs_in_backward for verdict in verdicts),
        doubt=next((verdict.doubt for verdict in verdicts if verdict.doubt), None),
        reads_values=next((verdict.reads_values for verdict in verdicts if verdict.reads_values), None),
        guards=Watch([*entries, *(_values_of(tensor) for verdict in verdicts for tensor in verdict.outside)]),
    )


def _values_of(tensor: Tensor) -> Entry:
    """Comparing the values also finds an edit through `.data`, but would wait for a GPU."""
    if tensor.is_cpu and not tensor.is_sparse and tensor.nbytes <= values.LARGEST_ARRAY:
        return values.tensor_values("a tensor that members read", tensor)
    values.COMPARED[id(tensor)] = tensor
    return reading("a tensor that members read", lambda: tensor.is_inference() or version(tensor))


class _Guarded(recording.Participant):
    """The members have run on the workers, where no recording saw what they read."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict

    def check(self) -> str | None:
        change = self._verdict.guards.change()
        return None if change is None else f"{change.what} has changed"
