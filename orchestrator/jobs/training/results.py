"""What a finished run reports about its model: the scores of the whole, of each member and of each label."""

from typing import Any

from orchestrator.jobs.ranking import best_member
from orchestrator.jobs.training.epochs import Evaluator
from orchestrator.jobs.training.evaluation import Evaluation
from orchestrator.jobs.training.setup import Setup
from orchestrator.jobs.training.state import TrainingState
from orchestrator.jobs.training.strategies import Strategy


def results(setup: Setup, state: TrainingState, strategy: Strategy, evaluator: Evaluator) -> dict[str, Any]:
    """The part of result.json that does not depend on the machine, and the `curves` and `plots` to draw."""
    data, left_out, metric = setup.data, evaluator.left_out(), setup.objective.metric
    validation = None if data.validation is None else evaluator.evaluate(data.validation)
    test = None if data.test is None else evaluator.evaluate(data.test)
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
