"""Judging outputs on validation rows, and picking an ensemble from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs.objective import Evaluation, Objective


def rescaled(values: Tensor, source: DatasetInfo, to: DatasetInfo) -> Tensor:
    """Targets or means that were standardised as in `source`, as if they had been standardised as in `to`."""
    if (source.center, source.scale) == (to.center, to.scale):
        return values
    (center, scale), (new_center, new_scale) = source.units(values), to.units(values)
    return values * (scale / new_scale) + (center - new_center) / new_scale


def rescaled_output(output: Tensor, loss: str, source: DatasetInfo, to: DatasetInfo) -> Tensor:
    """A fold's output (... x width) in the units of `to`. Each fold standardises the target by its own rows."""
    if loss != "gaussian_nll" or (source.center, source.scale) == (to.center, to.scale):
        return rescaled(output, source, to)
    mean, spread = output.chunk(2, -1)
    variance = F.softplus(spread) * (source.units(spread)[1] / to.units(spread)[1]) ** 2
    return torch.cat([rescaled(mean, source, to), _spread(variance)], -1)


def _spread(variance: Tensor) -> Tensor:
    """The inverse of softplus."""
    variance = variance.clamp(min=1e-12)
    return variance + (-(-variance).expm1()).log()


@dataclass(frozen=True)
class Scorer:
    """A *loss* is what is minimised, and a *score* is the same thing as the user reads it."""

    objective: Objective

    @property
    def name(self) -> str:
        if self.objective.metric is not None:
            return self.objective.metric.name
        if self.objective.own is not None:
            return "loss"
        name = "rmse" if self.objective.name == "mse" else "nll"
        return f"standardised_{name}" if self.objective.facts.target_names else name

    def loss(self, output: Tensor, target: Tensor) -> float:
        """Of an output that is B x width. The user's metric, if any, stands in for the loss."""
        return Evaluation(self.objective, output.unsqueeze(0), target).scores()[0]

    def score(self, loss: float) -> float:
        objective = self.objective
        if objective.metric is not None:
            return objective.metric.sign * loss
        if objective.own is not None:
            return loss
        scale = 1.0 if objective.facts.target_names else objective.facts.scale  # several targets share no unit
        return math.sqrt(loss) * scale if objective.name == "mse" else loss + math.log(scale)

    def greedy(self, outputs: Sequence[Tensor], target: Tensor, most: int) -> tuple[list[int], float]:
        """The places in `outputs` of an ensemble, and its loss. The first output must be the best.

        Each round adds the output that helps most, even one that is in already, which raises its weight. The result is
        the best ensemble of any round (Caruana and others, "Ensemble selection from libraries of models", 2004).
        """
        parts = [self._additive(output) for output in outputs]
        picks, total = [0], parts[0]
        best_size, best_loss = 1, self.loss(outputs[0], target)
        for size in range(2, most + 1):
            losses = [self.loss(self._output((total + part) / size), target) for part in parts]
            picks.append(int(torch.tensor(losses).nan_to_num(math.inf).argmin()))
            total = total + parts[picks[-1]]
            if losses[picks[-1]] < best_loss - 1e-6 * abs(best_loss):  # a gain from rounding alone is none
                best_size, best_loss = size, losses[picks[-1]]
        return picks[:best_size], best_loss

    def _additive(self, output: Tensor) -> Tensor:
        """The form in which the mean of several outputs is their mixture: probabilities, or moments."""
        if self.objective.name == "cross_entropy":
            return output.double().softmax(-1)
        if self.objective.name == "mse":
            return output.double()
        mean, spread = output.double().chunk(2, -1)
        return torch.cat([mean, F.softplus(spread) + mean.square()], -1)

    def _output(self, mixed: Tensor) -> Tensor:
        if self.objective.name == "cross_entropy":
            mixed = mixed.log()
        elif self.objective.name == "gaussian_nll":
            mean, second_moment = mixed.chunk(2, -1)
            mixed = torch.cat([mean, _spread(second_moment - mean.square())], -1)
        return mixed.float()
