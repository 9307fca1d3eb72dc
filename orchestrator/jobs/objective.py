"""Losses, and the predictions and test metrics that go with them.

An output is B x width, or M x B x width for an ensemble. Each member of an ensemble has a loss of its own.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError

_LEAST_VARIANCE = 1e-6
_TRUTH, _LABELS = ("y_true", "labels_true", "y1"), ("y_pred", "labels_pred", "y2")
_BINS = 10
_PROBE_ROWS = 64
_Z_95 = 1.959964  # standard deviations, on either side of the mean
_SCATTERED, _COUNTED = 5000, 1_000_000  # the most rows in a plot of values, and of classes


@dataclass(frozen=True)
class Metric:
    """`function` gets all the rows of a split at once: logits and classes, or values and targets in their own units."""

    name: str
    function: Callable[[Tensor, Tensor], Any]
    mode: str  # "min" or "max": which way is better

    @property
    def sign(self) -> int:
        """The factor that makes lower values the better ones."""
        return -1 if self.mode == "max" else 1

    def __call__(self, output: Tensor, target: Tensor) -> float:
        value = self.function(output, target)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            given = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise InputError(f"The metric {self.name} must return one number, but returned {given}.") from error


def in_our_order(function: Callable[..., Any], name: str) -> Callable[[Tensor, Tensor], Any]:
    """A metric that takes the truth first, as those of scikit-learn do, is known by the names of its arguments."""
    with suppress(ValueError):  # it has no signature
        first, second, *_ = inspect.signature(function).parameters
        if first in _TRUTH:
            # In some releases log_loss calls its probabilities y_pred.
            return partial(_truth_first, function, second in _LABELS and name != "log_loss")
    return function


def _truth_first(function: Callable[..., Any], takes_classes: bool, output: Tensor, target: Tensor) -> Any:
    if target.is_floating_point():
        return function(target.squeeze(1).numpy(), output.squeeze(1).numpy())
    if takes_classes:
        return function(target.numpy(), output.argmax(1).numpy())
    chances = output.double().softmax(1).numpy()
    return function(target.numpy(), chances[:, 1] if chances.shape[1] == 2 else chances)


def direction(metric: Metric, facts: DatasetInfo) -> str:
    """Which way is better, from the metric's values for right answers and for wrong ones."""
    generator = torch.Generator().manual_seed(0)
    if facts.task == "classification":
        target = torch.arange(max(_PROBE_ROWS, min(facts.outputs, 1024))) % facts.outputs
        right = 8.0 * F.one_hot(target, facts.outputs)
        wrong = -right + torch.rand(right.shape, generator=generator)
    else:
        drawn = torch.rand(_PROBE_ROWS, facts.outputs, generator=generator)
        center, scale = facts.units(drawn)
        target = center + scale * drawn
        right, wrong = target.clone(), target.flip(0) + scale
    remedy = f"Could not tell whether a higher {metric.name} is better. Set metric.mode=max or metric.mode=min."
    try:
        good, bad = metric(right, target), metric(wrong, target)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{remedy} On made-up answers it raised {error!r}.") from error
    if not (good > bad or good < bad):
        raise InputError(remedy)
    return "max" if good > bad else "min"


@dataclass(frozen=True)
class Prediction:
    """In the target's own units. Classes have `log_probabilities` and nothing else."""

    log_probabilities: Tensor | None = None
    mean: Tensor | None = None
    noise: Tensor | None = None  # variances
    disagreement: Tensor | None = None


@dataclass(frozen=True)
class Objective:
    name: str
    facts: DatasetInfo
    own: Callable[[Any, Tensor], Tensor] | None = None  # the user's loss, in place of the named one
    metric: Metric | None = None
    class_weights: Tensor | None = None

    def to(self, device: torch.device) -> "Objective":
        """For a step, which must copy nothing from the host."""
        return self if self.class_weights is None else replace(self, class_weights=self.class_weights.to(device))

    @property
    def width(self) -> int:
        return self.facts.outputs * (2 if self.name == "gaussian_nll" else 1)

    def checked(self, output: Any, rows: int) -> Tensor:
        if isinstance(output, Tensor) and output.shape == (rows,):
            output = output.unsqueeze(1)
        shaped = isinstance(output, Tensor) and output.dim() in (2, 3) and output.shape[-2] == rows
        if shaped and (
            output.shape[-1] == self.width or (self.name == "cross_entropy" and output.shape[-1] > self.width)
        ):
            return output
        given = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"For {rows} rows the model returned {given}. With loss={self.name} and this data it must return "
            f"({rows}, {self.width}), or (members, {rows}, {self.width}) for an ensemble."
        )

    def losses(self, output: Any, target: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean loss: a scalar, or one for each member. `weights` (M x B) count each member's draws of a row."""
        if self.own is not None and isinstance(output, Tensor) and output.shape == (len(target),):
            return self.own(output, target)
        output = self.checked(output, len(target))
        if self.own is not None:
            target = target.view(output.shape[-2:]) if self.name == "mse" else target
            return (
                self.own(output, target)
                if output.dim() == 2
                else torch.stack([self.own(one, target) for one in output])
            )
        if output.dtype in (torch.bfloat16, torch.float16):
            output = output.float()
        if self.name == "cross_entropy":
            if output.dim() == 2 and self.class_weights is None:
                return F.cross_entropy(output, target.long())
            classes = target.long().repeat(output.shape[:-2].numel())
            rows = F.cross_entropy(output.flatten(0, -2), classes, reduction="none").view(output.shape[:-1])
            if self.class_weights is not None:
                rows = rows * self.class_weights.to(rows.device).index_select(0, target.long())
        elif self.name == "mse":
            rows = (output - target.reshape(len(target), -1)).square().mean(-1)
        else:
            rows = _gaussian_nll(target.reshape(len(target), -1), *_mean_and_variance(output)).mean(-1)
        return (rows if weights is None else rows * weights).mean(-1)

    def predict(self, output: Tensor, noise: float, dtype: torch.dtype = torch.float64) -> Prediction:
        """The mixture of the members in `output`. `noise` is the training error, for a loss that predicts none."""
        members = (output if output.dim() == 3 else output.unsqueeze(0)).to(dtype)
        if self.name == "cross_entropy":
            return Prediction(members.log_softmax(-1).logsumexp(0) - math.log(len(members)))
        plain = self.name == "mse"
        means, variances = (
            (members, torch.full_like(members, max(noise, _LEAST_VARIANCE))) if plain else _mean_and_variance(members)
        )
        # In float64, which a target such as a timestamp needs. An exporter would round Python's numbers to float32.
        means, variances = means.double(), variances.double()
        center, scale = (means.new_tensor(own).view(-1) for own in (self.facts.center, self.facts.scale))
        mean = means.mean(0) * scale + center
        return Prediction(None, mean, variances.mean(0) * scale**2, means.var(0, correction=0) * scale**2)

    def gives_intervals(self, output: Tensor) -> bool:
        """One model with a plain squared error knows nothing about the spread of a single row."""
        return self.name != "mse" or output.dim() == 3

    def truth(self, target: Tensor) -> Tensor:
        if self.name == "cross_entropy":
            return target.long()
        center, scale = self.facts.units(values := target.double().reshape(len(target), -1))
        return values * scale + center

    def own_metric(self, output: Tensor, target: Tensor) -> float:
        """The user's metric. An ensemble's logits are the log-probabilities of its mixture. NaN if it has diverged."""
        assert self.metric is not None
        if not output.isfinite().all():
            return math.nan
        prediction, truth = self.predict(output, 1.0), self.truth(target)
        if prediction.mean is not None:
            return self.metric(prediction.mean.to(output.dtype), truth.to(output.dtype))
        assert prediction.log_probabilities is not None
        return self.metric(output if output.dim() == 2 else prediction.log_probabilities.to(output.dtype), truth)

    def metrics(self, output: Tensor, target: Tensor, noise: float) -> dict[str, float]:
        own = {} if self.metric is None else {self.metric.name: self.own_metric(output, target)}
        prediction, truth = self.predict(output, noise), self.truth(target)
        if prediction.log_probabilities is not None:
            claimed, observed, shares = calibration(prediction, truth)
            found = {
                "accuracy": (prediction.log_probabilities.argmax(1) == truth).double().mean().item(),
                "nll": F.nll_loss(prediction.log_probabilities, truth).item(),
                "calibration_error": ((claimed - observed).abs() * shares).sum().item(),
            }
            return found | _scores_by_class(prediction.log_probabilities, truth) | own
        assert prediction.mean is not None
        errors = (prediction.mean - truth).square()
        found = {
            "rmse": errors.mean().sqrt().item(),
            "nll": _gaussian_nll(truth, prediction.mean, variance(prediction)).mean().item(),
        }
        if self.gives_intervals(output):
            found["coverage_95"] = (errors <= _Z_95**2 * variance(prediction)).double().mean().item()
        for name, column in zip(self.facts.target_names, errors.t()):
            found[f"rmse_{name}"] = column.mean().sqrt().item()
        return found | own


def _scores_by_class(log_probabilities: Tensor, truth: Tensor) -> dict[str, float]:
    """Means over the classes that occur: of the recall, and of the AUC against the rest.

    They are scikit-learn's figures. Its functions would take as long as an epoch, after each of which these are logged.
    """
    counts = truth.bincount()
    present = counts.nonzero().squeeze(1)
    if len(present) < 2 or log_probabilities.isnan().any():
        return {}
    right = truth.bincount((log_probabilities.argmax(1) == truth).double())
    found = {"balanced_accuracy": (right[present] / counts[present]).mean().item()}
    scores, own, sizes = log_probabilities.t()[present].contiguous(), truth == present.unsqueeze(1), counts[present]
    ordered = scores.sort().values
    # Twice the rows that each row beats, with a tie as half. Within a class, those sum to its size squared.
    beaten = torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)
    areas = ((beaten * own).sum(1) - sizes**2).double() / (2 * sizes * (len(truth) - sizes))
    return found | {"auc": areas.mean().item()}


def variance(prediction: Prediction) -> Tensor:
    assert prediction.noise is not None and prediction.disagreement is not None
    return prediction.noise + prediction.disagreement


def _mean_and_variance(output: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = output.chunk(2, -1)
    return mean, F.softplus(spread) + _LEAST_VARIANCE


def _gaussian_nll(target: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (math.log(2 * math.pi) + variance.log() + (target - mean).square() / variance)


def calibration(prediction: Prediction, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities claimed, frequencies observed, and the share of the rows behind each pair."""
    if prediction.log_probabilities is None:
        assert prediction.mean is not None
        levels = torch.linspace(0.05, 0.95, _BINS, dtype=torch.float64)
        covered_from = ((truth - prediction.mean).abs() / (2 * variance(prediction)).sqrt()).erf().view(-1, 1)
        return levels, (covered_from <= levels).double().mean(0), torch.ones(_BINS)
    best, chosen = prediction.log_probabilities.nan_to_num(-math.inf).max(1)
    bins = (best.exp() * _BINS).long().clamp(0, _BINS - 1)
    counts, claimed, observed = (bins.bincount(w, _BINS) for w in (None, best.exp(), (chosen == truth).double()))
    used = counts > 0
    return claimed[used] / counts[used], observed[used] / counts[used], counts[used] / len(truth)


@dataclass(frozen=True)
class Evaluation:
    """A model's output on rows that it does not train on, judged as a whole, by member or by label."""

    objective: Objective
    output: Tensor
    target: Tensor
    labels: Tensor | None = None

    def without(self, members: Sequence[int]) -> "Evaluation":
        if not members:
            return self
        return replace(self, output=self.output[[n for n in range(len(self.output)) if n not in members]])

    def losses(self) -> list[float]:
        """One for each member of an ensemble, else one."""
        return self.objective.losses(self.output, self.target).view(-1).tolist()

    def scores(self) -> list[float]:
        """Like `losses`, but by the user's metric if there is one. Lower is better."""
        metric = self.objective.metric
        if metric is None:
            return self.losses()
        members = self.output if self.output.dim() == 3 else [self.output]
        return [metric.sign * self.objective.own_metric(output, self.target) for output in members]

    def of_label(self, label: int) -> "Evaluation | None":
        """None if no row has this label."""
        if self.labels is None:
            return None
        rows = self.labels == label
        return Evaluation(self.objective, self.output[..., rows, :], self.target[rows]) if rows.any() else None

    def of_member(self, member: int) -> "Evaluation":
        return replace(self, output=self.output[member])

    def noise(self) -> float:
        """The variance around a prediction, for a loss that predicts none: its squared error on these rows."""
        if self.objective.name != "mse":
            return 1.0
        mean = self.output if self.output.dim() == 2 else self.output.mean(0)
        return (mean - self.target.reshape(mean.shape)).square().mean().item()

    def metrics(self, noise: float) -> dict[str, float]:
        return self.objective.metrics(self.output, self.target, noise)

    def for_plots(self, noise: float) -> dict[str, Any]:
        prediction, truth = self.objective.predict(self.output, noise), self.objective.truth(self.target)
        claimed, observed, _ = calibration(prediction, truth)
        guess: Any = prediction.mean if prediction.log_probabilities is None else prediction.log_probabilities.argmax(1)
        # Spread over all the rows, which may be in the order of their classes.
        every = -(-truth.numel() // (_SCATTERED if prediction.log_probabilities is None else _COUNTED))
        pairs = truth.flatten()[::every].tolist(), guess.flatten()[::every].tolist()
        return {"calibration": (claimed.tolist(), observed.tolist()), "pairs": pairs}
