"""Judging the model after each epoch, and what result.json says of it.

That includes the ranking of members that have different options, and the means over folds or repeats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.rows import Rows
from orchestrator.errors import InputError
from orchestrator.jobs.objective import Evaluation
from orchestrator.jobs.training.batches import to_device
from orchestrator.jobs.training.state import PerPart, Setup, TrainingState
from orchestrator.jobs.training.step import precision
from orchestrator.tracking import console
from orchestrator.tracking.events import Event, Message, Metrics

_SHOWN = 20  # members in the ranking


@dataclass
class Evaluator:
    """Evaluates, ends the parts that stop or diverge, and extends the curves. It leaves the model in eval mode."""

    setup: Setup
    state: TrainingState
    device: torch.device
    emit: Callable[[Event], None]
    alive: Callable[[], Any]  # called after each batch, so that a long evaluation is not taken for a frozen process

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> Evaluation:
        setup, options, model = self.setup, self.setup.config.train, self.setup.model.eval()
        # A data set is read in small batches, so that all loader processes have some.
        size = max(options.batch_size, min(1024, 8 * options.batch_size) if rows.tensors else 16)
        labelled = self.state.parts.per_label or setup.data.facts.labels is not None
        outputs, targets, labels = [], [], []
        for *inputs, target in rows.batches(size, setup.config.data.workers):
            with precision(options, self.device):
                output = setup.objective.checked(model(*to_device(inputs, self.device)), len(target)).cpu()
            outputs.append(output.float() if options.precision == "bf16" else output)
            # Copies, because a loader's tensor keeps a file open for as long as it lives.
            targets.append(target.to("cpu", copy=True))
            if labelled and inputs[1].dim() == 1:
                labels.append(inputs[1].to("cpu", copy=True))
            self.alive()
        all_labels = torch.cat(labels) if labels else None
        return Evaluation(setup.objective, torch.cat(outputs, -2), torch.cat(targets), all_labels)

    def some_training_rows(self) -> Evaluation:
        train = self.setup.data.train
        rows = train.subset(np.arange(min(len(train), max(512, 32 * len(self.state.parts.states)))))
        assert rows is not None
        return self.evaluate(rows)

    def after_epoch(self, epoch: int, losses: Tensor) -> None:
        """`losses` are the epoch's mean training loss, or each member's."""
        setup, state, parts = self.setup, self.state, self.state.parts
        validation: PerPart = [None] * len(parts.states)
        scores, judged = validation, None
        if setup.data.validation is not None:
            judged = self.evaluate(setup.data.validation)
            validation = scores = parts.measured(judged, Evaluation.losses)
            if setup.objective.metric is not None and setup.config.train.patience:
                scores = parts.measured(judged, Evaluation.scores)
        if parts.per_label:  # a step's loss mixes the labels
            training = parts.measured(self.some_training_rows(), Evaluation.losses)
        else:
            training = losses.tolist() if parts.per_member else [losses.sum().item()]
        ended = parts.judge(epoch, training, validation, scores)
        if len(parts.having("diverged")) == len(parts.states):
            raise InputError(
                f"Training diverged in epoch {epoch}: the loss is {losses.sum():g}. Lower optimizer.lr, or set "
                "train.clip."
            )
        for n in ended:
            how = f"stops, with its weights of epoch {parts.states[n].best_epoch}"
            if parts.states[n].status == "diverged":
                how = "diverged and is set aside"
            self.emit(Message(f"Epoch {epoch}: {parts.name(n)} {how}."))

        values, left_out = {"train/loss": parts.total(losses)}, parts.left_out()
        for n, loss in enumerate(validation):
            if loss is not None and parts.states[n].status != "diverged":
                values[f"validation_loss/{parts.name(n)}" if parts.separate else "validation/loss"] = loss
        if judged is not None:
            judged = judged.without(left_out)
            state.noise = judged.noise()
            values |= {f"validation/{name}": value for name, value in judged.metrics(state.noise).items()}
        elif setup.objective.name == "mse" and math.isfinite(values["train/loss"]):
            state.noise = values["train/loss"] / (len(losses) - len(left_out))
        if setup.data.test is not None:
            test = self.evaluate(setup.data.test).without(left_out)
            values |= {f"test/{name}": value for name, value in test.metrics(state.noise).items()}
            values["test/loss"] = sum(test.losses())
        for name, value in values.items():
            if name.endswith("/loss") or name.startswith("validation_loss/"):
                state.curves.setdefault(name.removesuffix("/loss").replace("_loss/", ", ", 1), []).append(value)
        self.emit(Metrics(state.step, values))

    def results(self) -> dict[str, Any]:
        """The part of result.json that does not depend on the machine, and the `curves` and `plots` to draw."""
        state, parts, data, metric = self.state, self.state.parts, self.setup.data, self.setup.objective.metric
        validation = None if data.validation is None else self.evaluate(data.validation)
        test = None if data.test is None else self.evaluate(data.test)
        left_out = parts.left_out()
        if validation is not None:  # the weights may be those of an earlier epoch
            state.noise = validation.without(left_out).noise()

        def scores(select: Callable[[Any, Any], Evaluation | None], which: Any) -> dict[str, dict[str, float]]:
            """Of what `select(evaluation, which)` leaves of the validation and the test rows."""
            found: dict[str, dict[str, float]] = {"validation": {}, "test": {}}
            if validation and (own := select(validation, which)):
                losses = own.losses()  # by their mean, runs with different numbers of members can be ranked
                found["validation"] = own.metrics(state.noise) | {"loss": sum(losses) / len(losses)}
            if test and (own := select(test, which)):
                found["test"] = own.metrics(state.noise)
            return found

        result: dict[str, Any] = {
            "steps": state.step,
            "train_loss": state.curves["train"],
            **scores(Evaluation.without, left_out),
            "selected_by": {"name": metric.name, "mode": metric.mode} if metric else {"name": "loss", "mode": "min"},
            "noise_variance": state.noise,
            "set_aside": parts.having("diverged"),
            "rows_per_label": {name or "model": tally.tolist() for name, tally in state.tallies.items()},
            "curves": state.curves,
            "plots": test and test.without(left_out).for_plots(state.noise),
        }
        if parts.per_member:
            result["members"] = []
            for n in range(len(parts.states)):
                own = {"validation": {}, "test": {}} if n in left_out else scores(Evaluation.of_member, n)
                result["members"].append({"member": n} | self._ending(n) | own)
            result["best_member"] = best_member(result)
        if len(state.tallies) == 1:
            (tally,) = result["rows_per_label"].values()
            names, result["labels"] = data.facts.labels or [], []
            for n, rows in enumerate(tally):
                entry = {"label": names[n] if len(names) == len(tally) else str(n), "rows": rows}
                if parts.per_label:
                    entry |= self._ending(n)
                result["labels"].append(entry | scores(Evaluation.of_label, n))
        return result

    def _ending(self, member: int) -> dict[str, Any]:
        """How it ended, and the options that were given for each member."""
        part, optimizer = self.state.parts.states[member], self.setup.config.optimizer
        given = {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay}
        return {
            "status": part.status.replace("training", "trained"),
            "ended_epoch": part.epoch,
            "best_epoch": part.best_epoch,
            "options": {name: values[member] for name, values in given.items() if len(values) > 1},
        }


def ranked(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The members that have a validation score, best first."""
    name, sign = result["selected_by"]["name"], -1 if result["selected_by"]["mode"] == "max" else 1
    scored = [member for member in result["members"] if math.isfinite(member["validation"].get(name, math.nan))]
    return sorted(scored, key=lambda member: sign * member["validation"][name])


def best_member(result: dict[str, Any]) -> int | None:
    return next((member["member"] for member in ranked(result)), None)


def say_ranking(result: dict[str, Any]) -> None:
    """A table of the members, if they have options of their own. Test scores play no part in it."""
    members = result.get("members", [])
    if not members or not members[0]["options"]:
        return
    best_first = ranked(result)
    if not best_first:
        console.say(
            "The members have different options. To rank them, add data.validation_fraction=0.2 or data.folds=5."
        )
        return
    options, scores = list(members[0]["options"]), list(best_first[0]["validation"])
    scored = {member["member"] for member in best_first}
    listed = best_first + [member for member in members if member["member"] not in scored]
    rows = [
        [str(member["member"])]
        + [f"{member['options'][name]:g}" for name in options]
        + [f"{member['validation'][name]:.4f}" if member["validation"] else "diverged" for name in scores]
        for member in listed[:_SHOWN]
    ]
    more = f" (the first {_SHOWN}; result.json has all)" if len(listed) > _SHOWN else ""
    console.say(f"Members by validation {result['selected_by']['name']}{more}:")
    console.table(["member", *options, *scores], rows)
    console.say("The run's own scores and predictions are those of all members together. `search` keeps the best.")


def splits_summary(kind: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    """Means and standard errors over the splits."""
    shared = ("format", "placement", "device", "workers", "mlflow_run_id", "recorded", "fallbacks", "selected_by")
    made: dict[str, Any] = {key: results[-1][key] for key in shared if key in results[-1]}
    made["steps"] = sum(result["steps"] for result in results)
    made["samples_per_second"] = fmean(result["samples_per_second"] for result in results)
    made["train_loss"] = [fmean(epoch) for epoch in zip(*(result["train_loss"] for result in results))]
    made |= _scores(results)
    made[f"{kind}s"] = [result["validation" if kind == "fold" else "test"] for result in results]
    made["baselines"] = {
        name: _means([result["baselines"][name] for result in results])[0]
        for name in results[0]["baselines"]
        if all(name in result["baselines"] for result in results)
    }
    if "members" in results[0]:
        made["members"] = [
            {"member": n, "options": own[0]["options"]} | _scores(own)
            for n, own in enumerate(zip(*(result["members"] for result in results)))
        ]
        made["best_member"] = best_member(made)
    return made


def _scores(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    made = {}
    for split in ("validation", "test"):
        made[split], made[f"{split}_standard_error"] = _means([result[split] for result in results])
    return made


def _means(scores: list[dict[str, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """And their standard errors. A member that diverged on any split has none."""
    means, errors = {}, {}
    for name in scores[0]:
        if all(name in own for own in scores):
            values = [own[name] for own in scores]
            means[name], errors[name] = float(np.mean(values)), float(np.std(values, ddof=1) / len(values) ** 0.5)
    return means, errors


def describe_splits(kind: str, made: dict[str, Any]) -> str:
    split = "validation" if kind == "fold" else "test"
    errors, prefix = made[f"{split}_standard_error"], "validation " if kind == "fold" else ""
    scores = ", ".join(f"{name} {value:.4f} +- {errors[name]:.4f}" for name, value in made[split].items())
    tested = "".join(f", test {name} {value:.4f}" for name, value in made["test"].items() if kind == "fold")
    return f"Over {len(made[f'{kind}s'])} {kind}s: {prefix}{scores}{tested}"
