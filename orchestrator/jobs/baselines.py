"""What a run has to beat: a constant and, for a table, boosted trees, on the run's own split."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.rows import Data, Rows
from orchestrator.jobs.objective import Objective

_MOST_VALUES = 20_000_000  # rows x inputs x trees in a round. A larger table is sampled, so as to take seconds.
_FEWEST_ROWS = 1000  # of such a sample
_MOST_READ = 2000  # rows of a data set that is not in memory
_LEAST_PROBABILITY = 1e-12
_HIGHER_IS_BETTER = {"rmse": False, "accuracy": True, "balanced_accuracy": True, "auc": True}
_NAMES = {"constant": "a constant", "boosted_trees": "boosted trees"}
_LOW_COVERAGE, _WIDE_GAP = 0.85, 0.15

Scores = dict[str, float]


def scores(data: Data, objective: Objective, workers: int) -> tuple[dict[str, Scores], list[str]]:
    """The test scores by baseline, and notes. They are fitted to the training and validation rows."""
    if data.test is None:
        return {}, []
    objective = objective if objective.name == "cross_entropy" else replace(objective, name="mse")
    known = [rows for rows in (data.train, data.validation) if rows is not None]
    y, truth = torch.cat([_sample(rows).targets(workers) for rows in known]).cpu(), data.test.targets(workers).cpu()
    if objective.name == "cross_entropy":
        counts = y.long().flatten().bincount(minlength=max(data.facts.outputs, int(truth.max()) + 1))
        constant = (counts / counts.sum()).clamp(min=_LEAST_PROBABILITY).log()
    else:
        constant = y.double().reshape(len(y), -1).mean(0).float()
    outputs, notes = {"constant": constant.repeat(len(truth), 1)}, []
    if data.facts.table is not None:
        trees = 1 if (data.facts.classes and data.facts.outputs == 2) else data.facts.outputs
        rows = _MOST_VALUES // (data.facts.shape[0] * trees)
        if rows >= min(len(y), _FEWEST_ROWS):
            outputs["boosted_trees"] = _trees(data, torch.cat(list(map(_inputs, known)))[:rows], y[:rows])
            notes += [f"The trees were fitted to {rows:,} of the {len(y):,} rows."] * (rows < len(y))
        else:
            notes.append("Boosted trees were not fitted: with so many inputs and classes they would take minutes.")
    found = {name: objective.metrics(output, truth, 1.0) for name, output in outputs.items()}
    if objective.name == "mse":  # a baseline gives no interval, so only its errors count
        for own in found.values():
            del own["nll"]
    return found, notes


def _sample(rows: Rows) -> Rows:
    if rows.tensors is not None or len(rows) <= _MOST_READ:
        return rows
    return rows.subset(np.random.default_rng(0).permutation(len(rows))[:_MOST_READ]) or rows


def _inputs(rows: Rows) -> Tensor:
    """With the label, if there is one, as a last column."""
    assert rows.tensors is not None
    return torch.column_stack(list(rows.tensors[:-1]))


def _trees(data: Data, x: Tensor, y: Tensor) -> Tensor:
    """Scikit-learn's HistGradientBoosting at its defaults. Its outputs are in the form of a model's."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    assert data.test is not None
    facts, tested = data.facts, _inputs(data.test).numpy()
    coded = facts.embedded | ({facts.shape[0]: len(facts.labels)} if facts.labels else {})
    categorical = [column for column, count in coded.items() if count < 255]  # more are taken in their order
    options = {"categorical_features": categorical or None, "random_state": 0}
    if facts.classes is None:
        fitted = (
            HistGradientBoostingRegressor(**options).fit(x.numpy(), one) for one in y.view(len(y), -1).t().numpy()
        )
        return torch.from_numpy(np.column_stack([model.predict(tested) for model in fitted])).float()
    # Its early stopping holds out a share of each class, which a class of one row does not have.
    options |= {"early_stopping": False} if (y.bincount() == 1).any() else {}
    model = HistGradientBoostingClassifier(**options, class_weight="balanced" if facts.class_weights else None)
    probabilities = np.zeros((len(tested), facts.outputs))
    model.fit(x.numpy(), y.numpy())
    probabilities[:, model.classes_] = model.predict_proba(tested)[:, : len(model.classes_)]
    return torch.from_numpy(probabilities).clamp(min=_LEAST_PROBABILITY).log().float()


def verdict(result: dict[str, Any], objective: Objective) -> list[str]:
    """The lines that put a run's test scores beside the baselines', and say where it falls short."""
    ours, lines = result["test"], []
    own = {objective.metric.name: objective.metric.mode == "max"} if objective.metric else {}
    own |= {f"rmse_{name}": False for name in objective.facts.target_names}
    compared = {name: higher for name, higher in (_HIGHER_IS_BETTER | own).items() if name in ours}
    for baseline, theirs in result.get("baselines", {}).items():
        shared = [name for name in compared if name in theirs]
        listed = ", ".join(f"{name} {theirs[name]:.4f}" for name in shared)
        lines.append(f"Baseline, {_NAMES[baseline]}: test {listed}.")
        margins = {name: (ours[name] - theirs[name]) * (1 if compared[name] else -1) for name in shared}
        if baseline == "constant" and (lost := [name for name in shared if not margins[name] > 0]):
            lines.append(f"  Warning: this model is no better than a constant on {', '.join(lost)}.")
        elif lost := [name for name in shared if margins[name] < 0]:
            lines.append(f"  This model loses to them on {', '.join(lost)}.")
    if ours.get("accuracy", 0) - ours.get("balanced_accuracy", 1) > _WIDE_GAP and not objective.facts.class_weights:
        lines.append("Warning: the accuracy hides that rare classes are missed. Try train.class_weights=balanced.")
    if objective.name == "mse" and "coverage_95" in ours and not result.get("validation"):
        lines.append(
            "Warning: with no validation rows, the intervals rest on the training error and are too narrow. Set "
            "data.validation_fraction=0.1."
        )
    if ours.get("coverage_95", 1) < _LOW_COVERAGE:
        lines.append(f"Warning: the 95% intervals hold only {ours['coverage_95']:.0%} of the test targets.")
    return lines
