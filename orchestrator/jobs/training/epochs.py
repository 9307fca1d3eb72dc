"""Judging the model: before training, after each epoch, and for result.json at the end."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.rows import Rows
from orchestrator.errors import InputError
from orchestrator.jobs.training.evaluation import Evaluation, evaluate
from orchestrator.jobs.training.ranking import best_member
from orchestrator.jobs.training.state import Setup, TrainingState
from orchestrator.jobs.training.step import Step
from orchestrator.jobs.training.stopping import Stopping
from orchestrator.jobs.training.strategies import PerPart, Strategy
from orchestrator.tracking.events import Event, Message, Metrics


class Evaluator:
    """Evaluates, ends the parts that stop or diverge, and extends the curves. It leaves the model in eval mode.

    `alive` is called after each batch, so that a long evaluation is not taken for a frozen process.
    """

    def __init__(
        self,
        setup: Setup,
        state: TrainingState,
        strategy: Strategy,
        step: Step,
        emit: Callable[[Event], None],
        alive: Callable[[], Any],
    ) -> None:
        self._setup, self._state, self._strategy, self._step = setup, state, strategy, step
        self._emit, self._alive = emit, alive
        self.stopping = Stopping(strategy.parts, state.parts, setup.config.train.patience)

    def left_out(self) -> list[int]:
        return self._strategy.left_out(self.stopping.having("diverged"))

    def total(self, losses: Tensor) -> float:
        """The sum of the members' losses, but for those that are set aside."""
        left_out = set(self.left_out())
        return sum(loss for n, loss in enumerate(losses.tolist()) if n not in left_out)

    def evaluate(self, rows: Rows) -> Evaluation:
        setup, batch_size = self._setup, self._setup.config.train.batch_size
        # A data set is read in small batches, so that all loader processes have some.
        size = max(batch_size, min(1024, 8 * batch_size) if rows.tensors else 16)
        batches = rows.batches(size, setup.config.data.workers)
        return evaluate(setup.model.eval(), batches, self._step, setup.device, self._strategy.labelled, self._alive)

    def metrics(self, judged: Evaluation) -> dict[str, float]:
        """Of the model as a whole, with its loss."""
        losses = torch.tensor(judged.losses(), dtype=torch.float64)
        return judged.metrics(self._state.noise, self.left_out()) | {"loss": self.total(losses)}

    def some_training_rows(self) -> Evaluation:
        train = self._setup.data.train
        rows = train.subset(np.arange(min(len(train), max(512, 32 * len(self._state.parts)))))
        assert rows is not None
        return self.evaluate(rows)

    def before_training(self) -> None:
        losses = self._strategy.by_part(self.some_training_rows(), Evaluation.losses)
        self.stopping.start_from(losses, self._strategy.separate)

    def after_epoch(self, epoch: int, losses: Tensor) -> None:
        """`losses` are the epoch's mean training loss, or each member's."""
        state, strategy, data = self._state, self._strategy, self._setup.data
        validation: PerPart = [None] * len(state.parts)
        scores, judged = validation, None
        if data.validation is not None:
            judged = self.evaluate(data.validation)
            validation = scores = strategy.by_part(judged, Evaluation.losses)
            if self._setup.objective.metric is not None and self._setup.config.train.patience:
                scores = strategy.by_part(judged, Evaluation.scores)
        training = strategy.training_losses(losses, self.some_training_rows)
        ended = self.stopping.judge(epoch, training, validation, scores)
        if len(self.stopping.having("diverged")) == len(state.parts):
            raise InputError(
                f"Training diverged in epoch {epoch}: the loss is {losses.sum():g}. Lower optimizer.lr, or set "
                "train.clip."
            )
        for n in ended:
            self._say_ended(epoch, n)

        values = {"train/loss": self.total(losses)}
        if judged is not None:
            state.noise = judged.noise(self.left_out())
        elif self._setup.objective.name == "mse" and math.isfinite(values["train/loss"]):
            state.noise = values["train/loss"] / (len(losses) - len(self.left_out()))
        for n, loss in enumerate(validation):
            if loss is not None and state.parts[n].status != "diverged":
                values[strategy.validation_key(n)] = loss
        if judged is not None:
            values |= {f"validation/{k}": v for k, v in judged.metrics(state.noise, self.left_out()).items()}
        if data.test is not None:
            values |= {f"test/{k}": v for k, v in self.metrics(self.evaluate(data.test)).items()}
        for name, value in values.items():
            if name.endswith("/loss") or name.startswith("validation_loss/"):
                state.curves.setdefault(name.removesuffix("/loss").replace("_loss/", ", ", 1), []).append(value)
        self._emit(Metrics(state.step, values))

    def _say_ended(self, epoch: int, part: int) -> None:
        state = self._state.parts[part]
        how = f"stops, with its weights of epoch {state.best_epoch}"
        how = "diverged and is set aside" if state.status == "diverged" else how
        self._emit(Message(f"Epoch {epoch}: {self._strategy.name(part)} {how}."))


def results(setup: Setup, state: TrainingState, strategy: Strategy, evaluator: Evaluator) -> dict[str, Any]:
    """The part of result.json that does not depend on the machine, and the `curves` and `plots` to draw."""
    data, left_out, metric = setup.data, evaluator.left_out(), setup.objective.metric
    validation = None if data.validation is None else evaluator.evaluate(data.validation)
    test = None if data.test is None else evaluator.evaluate(data.test)
    if validation is not None:  # the weights may be those of an earlier epoch
        state.noise = validation.noise(left_out)
    result: dict[str, Any] = {
        "steps": state.step,
        "train_loss": state.curves["train"],
        "validation": _scores(validation, state.noise, left_out),
        "test": test.metrics(state.noise, left_out) if test else {},
        "selected_by": {"name": metric.name, "mode": metric.mode} if metric else {"name": "loss", "mode": "min"},
        "noise_variance": state.noise,
        "set_aside": evaluator.stopping.having("diverged"),
        "rows_per_label": {name or "model": tally.tolist() for name, tally in state.tallies.items()},
        "curves": state.curves,
        "plots": test.for_plots(state.noise, left_out) if test else None,
    }
    endings = [
        {"status": part.status.replace("training", "trained"), "ended_epoch": part.epoch, "best_epoch": part.best_epoch}
        for part in state.parts
    ]
    if strategy.has_members:
        result["members"] = [
            {"member": n, **ending, "options": _options(setup, n)}
            | _member_scores(n, *((None, None) if n in left_out else (validation, test)), state.noise)
            for n, ending in enumerate(endings)
        ]
        result["best_member"] = best_member(result)
    if len(state.tallies) == 1:
        result["labels"] = _labels(setup, state, strategy.label_states(endings), validation, test)
    return result


def _scores(judged: Evaluation | None, noise: float, left_out: list[int]) -> dict[str, float]:
    """The metrics, and the members' mean loss, which runs with different numbers of members can be ranked by."""
    if judged is None:
        return {}
    losses = [loss for n, loss in enumerate(judged.losses()) if n not in left_out]
    return judged.metrics(noise, left_out) | {"loss": sum(losses) / len(losses)}


def _options(setup: Setup, member: int) -> dict[str, float]:
    """The options that were given for each member."""
    given = {"lr": setup.config.optimizer.lr, "weight_decay": setup.config.optimizer.weight_decay}
    return {name: values[member] for name, values in given.items() if len(values) > 1}


def _member_scores(n: int, validation: Evaluation | None, test: Evaluation | None, noise: float) -> dict[str, Any]:
    return {
        "validation": _scores(validation and validation.of_member(n), noise, []),
        "test": test.of_member(n).metrics(noise) if test else {},
    }


def _labels(
    setup: Setup,
    state: TrainingState,
    endings: list[dict[str, Any]] | None,
    validation: Evaluation | None,
    test: Evaluation | None,
) -> list[dict[str, Any]]:
    (tally,) = state.tallies.values()
    names = setup.data.facts.labels or []
    entries = []
    for n, rows in enumerate(tally.tolist()):
        own_test = test and test.of_label(n)
        entry = {"label": names[n] if len(names) == len(tally) else str(n), "rows": rows}
        entry |= {**endings[n], "options": _options(setup, n)} if endings else {}
        entry["validation"] = _scores(validation and validation.of_label(n), state.noise, [])
        entry["test"] = own_test.metrics(state.noise) if own_test else {}
        entries.append(entry)
    return entries
