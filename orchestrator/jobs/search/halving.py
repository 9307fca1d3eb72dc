"""Successive halving: trials start in waves, and at each rung only a wave's best go on.

Up to a rung, the running trials on each of their folds are divided into packs, which are trained in one container each.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from orchestrator.data.rows import Data
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.search import sampling
from orchestrator.jobs.search.members import measure
from orchestrator.jobs.search.pack import Entry, Outcome, Pack
from orchestrator.jobs.search.scoring import Scorer, rescaled, rescaled_output
from orchestrator.jobs.search.space import Request, describe, is_own
from orchestrator.jobs.search.state import Fit, State, Status, Trial, ranked
from orchestrator.jobs.training.batches import steps_per_epoch
from orchestrator.models.embedding import embedded_width
from orchestrator.tracking.console import say

CANDIDATES = 32  # the best trials so far keep their weights, for the ensemble
_KEPT_COPIES = 16  # bytes for each parameter between calls: the weights, the best weights and Adam's moments
_SHOWN_FAILURES = 5
_BROKEN = Status.DIVERGED, Status.FAILED
Remainder = Callable[[], Pack | None]  # what is left of a pack
Place = tuple[Trial, int]  # a trial and one of its folds

# Torch's optimisers read these from each parameter group. Others, such as Adagrad's initial_accumulator_value, are
# read once from the constructor, so trials that differ in them go to different packs.
_PER_MEMBER = frozenset(f"optimizer.{name}" for name in ("lr", "weight_decay", "momentum", "betas", "eps", "alpha"))
_MOST_JOINED = 1 << 26  # input values of all folds together, up to which they may share a pack


class Halving:
    """Decides what to train next, and takes in what was trained. It trains nothing itself."""

    def __init__(self, request: Request, folds: Sequence[Data], state: State) -> None:
        self.request, self.folds, self.state = request, folds, state
        self.fallbacks: set[str] = set()  # of the processes that trained packs
        self._unsaved: set[str] = set()  # that the user has been warned of
        self.rungs = request.search.rungs(request.config.train.epochs)
        self.scorer = Scorer(build.objective(request.config, folds[0].facts))
        self.target = torch.cat(
            [rescaled(fold.validation.targets(), fold.facts, folds[0].facts) for fold in folds if fold.validation]
        )

    def start_wave(self) -> bool:
        """Add as many new trials as fit in memory. False if the search has had all its trials."""
        state, search = self.state, self.request.search
        assert search.trials is not None
        left = search.trials - len(state.trials)
        if not left:
            return False
        count = math.ceil(left / math.ceil(left / search.wave))  # waves of one size, so that no trial has few rivals
        wave: list[Trial] = []
        errors: list[Exception] = []
        taken = 0
        for options in itertools.islice(sampling.proposals(self.request, state.trials), count):
            trial = self._measured(Trial(len(state.trials) + len(wave), options), errors)
            taken += _KEPT_COPIES * trial.parameters * len(self.folds)
            taken += 4 * len(self.target) * self.scorer.objective.width
            if wave and taken > state.wave_bytes:
                break
            wave.append(trial)
        failed = [trial for trial in wave if trial.status == Status.FAILED]
        if not state.trials and len(failed) == len(wave):
            raise _none_can_be_built(failed[0], errors[0], self.request.config)
        for trial in failed[:_SHOWN_FAILURES]:
            say(f"Trial {trial.number} ({describe(trial.options)}) is left out: {trial.error}")
        state.wave_start, state.rung = len(state.trials), 0
        state.trials += wave
        return True

    def _measured(self, trial: Trial, errors: list[Exception]) -> Trial:
        try:
            trial.parameters, trial.training_bytes, unsaved = measure(self.request.config, trial.options, self.folds[0])
        except Exception as error:  # such as a width that the number of heads does not divide
            errors.append(error)
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            trial.status, trial.error = Status.FAILED, f"{kind}{error}"
        else:
            trial.fits = [Fit() for _ in self.folds]
            for name in (name for name in unsaved if name not in self._unsaved):
                self._unsaved.add(name)
                say(
                    f"Warning: the model changes `{name}` as it trains, but its state_dict lacks that, so the saved "
                    "model and its test scores will too. Keep it in a persistent buffer."
                )
        return trial

    def packs(self) -> list[Remainder]:
        """The work up to the next rung. Each gives what is left of its pack when it is called, or None."""
        config, folds, state = self.request.config, self.folds, self.state
        sharing: dict[Hashable, list[Place]] = defaultdict(list)
        kinds: dict[int, list[Hashable]] = {}
        for trial in sorted(state.running(), key=_looks):  # so that a pack has few, large groups of look-alikes
            bins = trial.options.get("model.bins", config.model.bins) if config.built_in else 0
            if bins not in kinds:
                kinds[bins] = _kinds_of_folds(folds, bins)
            apart = [
                value for key, value in trial.options.items() if key.startswith("optimizer.") and key not in _PER_MEMBER
            ]
            for fold, kind in enumerate(kinds[bins]):
                sharing[bins, repr(apart), kind].append((trial, fold))
        fewest = math.ceil(state.fewest_packs / max(1, len(sharing)))
        order_bytes = 16 * len(folds[0].train)  # each member may have its own order of the rows
        found = []
        for places in sharing.values():
            sizes = [trial.training_bytes + order_bytes for trial, _ in places]
            found += _divided(places, sizes, max(fewest, math.ceil(sum(sizes) / state.pack_bytes)))
        return [partial(self._remainder, places) for places in found]

    def _remainder(self, places: list[Place]) -> Pack | None:
        until = self.rungs[self.state.rung]
        entries = [Entry(trial.number, fold, trial.options, trial.fits[fold]) for trial, fold in places]
        left = [entry for entry in entries if entry.fit.status == Status.RUNNING and entry.fit.epoch < until]
        if not left:
            return None
        earliest = min(entry.fit.epoch for entry in left)  # they differ only if resumed with less memory
        return Pack([entry for entry in left if entry.fit.epoch == earliest], until)

    def take(self, pack: Pack, outcome: Outcome) -> None:
        for entry, fit in zip(pack.entries, outcome.fits):
            self.state.trials[entry.trial].fits[entry.fold] = fit
            epochs, rows = fit.epoch - entry.fit.epoch, len(self.folds[entry.fold].train)
            self.state.steps += epochs * steps_per_epoch(rows, self.request.config.train.batch_size)
            self.state.rows += epochs * rows
        self.state.recorded |= outcome.recorded
        self.fallbacks.update(outcome.fallbacks)

    def rung_progress(self) -> float:
        """The share of the training up to the next rung that is done."""
        start, end = [0, *self.rungs][self.state.rung : self.state.rung + 2]
        fits = [fit for trial in self.state.running() for fit in trial.fits]
        done = sum(fit.epoch - start if fit.status == Status.RUNNING else end - start for fit in fits)
        return done / (len(fits) * (end - start)) if fits else 1.0

    def end_rung(self) -> None:
        """Score the running trials, and stop all but the best of them."""
        state, entered = self.state, self.state.running()
        for trial in entered:
            self._score(trial)
        going_on = math.ceil(len(entered) / self.request.search.halving)
        for trial in ranked(state.running())[going_on:]:
            trial.status = Status.STOPPED
        for trial in entered:
            for fit in trial.fits if trial.status != Status.RUNNING else ():
                fit.weights = fit.unsaved = fit.optimizer = None
        holding = ranked(trial for trial in state.trials if trial.fits)
        for place, trial in enumerate(holding):
            broken = trial.status in _BROKEN
            if broken or (place >= CANDIDATES and trial.status != Status.RUNNING):
                trial.fits = []
        state.rung += 1

    def _score(self, trial: Trial) -> None:
        trial.epochs = max(fit.epoch for fit in trial.fits)
        if broken := [fit for fit in trial.fits if fit.status in _BROKEN]:
            first = min(broken, key=lambda fit: fit.epoch)
            trial.status, trial.epochs, trial.error = first.status, first.epoch, first.error
            trial.loss, trial.accuracy, trial.best_epochs = math.inf, None, []
            return
        output = self.output(trial)
        loss = self.scorer.loss(output, self.target)
        trial.loss = math.inf if math.isnan(loss) else loss  # as a precision is, while no row is called positive
        if self.scorer.objective.name == "cross_entropy":
            trial.accuracy = (output.argmax(1) == self.target).double().mean().item()
        trial.best_epochs = [fit.best_epoch for fit in trial.fits]
        if math.isfinite(loss):
            trial.history.append((trial.epochs, loss))
        if all(fit.status == Status.FINISHED for fit in trial.fits):
            trial.status = Status.FINISHED

    def output(self, trial: Trial) -> Tensor:
        """For the validation rows of every fold, each from the fit that did not train on them."""
        loss, common = self.scorer.objective.name, self.folds[0].facts
        outputs = [(fit.best_output, fold.facts) for fit, fold in zip(trial.fits, self.folds)]
        return torch.cat([rescaled_output(own, loss, facts, common) for own, facts in outputs if own is not None])

    def select(self) -> tuple[list[Trial], float]:
        """The greedy ensemble, in which a trial may occur several times and the best comes first; and its loss."""
        candidates = ranked(trial for trial in self.state.trials if trial.fits and trial.loss < math.inf)
        if not candidates:
            raise self._no_winner()
        outputs = [self.output(trial) for trial in candidates]
        picks, loss = self.scorer.greedy(outputs, self.target, self.request.search.ensemble)
        return [candidates[n] for n in picks], loss

    def _no_winner(self) -> InputError:
        trials = self.state.trials
        if any(trial.fits for trial in trials):
            return InputError(
                f"The metric {self.scorer.name} is not a number on the validation rows of any trial. Use one that is "
                "defined for them, or train for longer."
            )
        if failed := next((trial for trial in trials if trial.status == Status.FAILED), None):
            return InputError(f"Every trial failed or diverged. With {describe(failed.options)}: {failed.error}")
        return InputError("Every trial diverged. Lower the range of optimizer.lr, or set train.clip.")


def _none_can_be_built(first: Trial, error: Exception, config: Config) -> InputError:
    message = f"No trial can be built. With {describe(first.options)}: {first.error}"
    for key, value in config.flat().items():
        if is_own(config, key) and isinstance(value, str) and re.fullmatch(r"|[-\d.e]+(\.\.|:|-)[-\d.e]+", value):
            return InputError(f"{message}\n{key}={value} is text, not a range. A valid one is '{key}=range(16,65)'.")
    fractions = [key for key, value in first.options.items() if key.startswith("model.") and isinstance(value, float)]
    if fractions and not isinstance(error, InputError):  # the model itself raised
        message += f"\nIf it needs a whole number, write a range: '{fractions[-1]}=range(16,65)'."
    return InputError(message)


def _looks(trial: Trial) -> tuple[object, ...]:
    """Members that differ only in their dropout rates fuse, if both have one."""
    named = {key: value for key, value in trial.options.items() if key.startswith("model.")}
    return trial.parameters, repr(named | {"model.dropout": bool(named.get("model.dropout"))})


def _kinds_of_folds(folds: Sequence[Data], bins: int) -> list[Hashable]:
    """Folds of one kind give batches of the same shapes."""
    kinds: list[Hashable] = []
    for number, fold in enumerate(folds):
        knots = (fold.facts.table or {}).get("knots")
        width = embedded_width(knots, bins) if knots else math.prod(fold.facts.shape)
        may_share = fold.train.tensors is not None and len(folds) * len(fold.train) * width <= _MOST_JOINED
        kinds.append((len(fold.train), len(fold.validation or ()), width) if may_share else number)
    return kinds


def _divided(places: list[Place], sizes: list[int], count: int) -> list[list[Place]]:
    """In up to `count` runs of about the same size."""
    parts: dict[int, list[Place]] = defaultdict(list)
    total, filled = sum(sizes), 0
    for place, size in zip(places, sizes):
        parts[filled * count // total].append(place)
        filled += size
    return list(parts.values())
