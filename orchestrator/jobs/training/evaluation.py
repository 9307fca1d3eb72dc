"""Judging a model on rows that it does not train on: as a whole, by member and by label."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.jobs.objective import Objective, calibration
from orchestrator.jobs.training.batches import to_device
from orchestrator.jobs.training.step import Step, precision

_SCATTERED, _COUNTED = 5000, 1_000_000  # the most rows in a plot of values, and of classes


@dataclass(frozen=True)
class Evaluation:
    objective: Objective
    output: Tensor
    target: Tensor
    labels: Tensor | None

    def _kept(self, aside: Sequence[int]) -> Tensor:
        if self.output.dim() == 2 or not aside:
            return self.output
        return self.output[[n for n in range(len(self.output)) if n not in aside]]

    def losses(self) -> list[float]:
        """One for each member of an ensemble, else one."""
        return self.objective.losses(self.output, self.target).view(-1).tolist()

    def scores(self) -> list[float]:
        """Like `losses`, but by the user's metric if there is one. Lower is better."""
        metric = self.objective.metric
        if metric is None:
            return self.losses()
        sign = -1 if metric.mode == "max" else 1
        members = self.output if self.output.dim() == 3 else [self.output]
        return [sign * self.objective.own_metric(output, self.target) for output in members]

    def of_label(self, label: int) -> "Evaluation | None":
        """None if no row has this label."""
        if self.labels is None:
            return None
        rows = self.labels == label
        return Evaluation(self.objective, self.output[..., rows, :], self.target[rows], None) if rows.any() else None

    def of_member(self, member: int) -> "Evaluation":
        return Evaluation(self.objective, self.output[member], self.target, self.labels)

    def noise(self, aside: Sequence[int] = ()) -> float:
        """The variance around a prediction, for a loss that predicts none: its squared error on these rows."""
        if self.objective.name != "mse":
            return 1.0
        mean = self.output if self.output.dim() == 2 else self._kept(aside).mean(0)
        return (mean - self.target.reshape(mean.shape)).square().mean().item()

    def metrics(self, noise: float, aside: Sequence[int] = ()) -> dict[str, float]:
        return self.objective.metrics(self._kept(aside), self.target, noise)

    def for_plots(self, noise: float, aside: Sequence[int]) -> dict[str, Any]:
        prediction, truth = self.objective.predict(self._kept(aside), noise), self.objective.truth(self.target)
        claimed, observed, _ = calibration(prediction, truth)
        guess: Any = prediction.mean if prediction.log_probabilities is None else prediction.log_probabilities.argmax(1)
        # Spread over all the rows, which may be in the order of their classes.
        every = -(-truth.numel() // (_SCATTERED if prediction.log_probabilities is None else _COUNTED))
        pairs = truth.flatten()[::every].tolist(), guess.flatten()[::every].tolist()
        return {"calibration": (claimed.tolist(), observed.tolist()), "pairs": pairs}


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[list[Any]],
    step: Step,
    device: torch.device,
    labelled: bool,
    alive: Callable[[], Any],
) -> Evaluation:
    """The model must be in eval mode."""
    outputs, targets, labels = [], [], []
    for *inputs, target in batches:
        with precision(step.options, device):
            output = step.objective.checked(model(*to_device(inputs, device)), len(target))
        outputs.append(output.cpu().float() if step.options.precision == "bf16" else output.cpu())
        # Copies, because a loader's tensor keeps a file open for as long as it lives.
        targets.append(target.to("cpu", copy=True))
        labels += [inputs[1].to("cpu", copy=True)] if labelled and inputs[1].dim() == 1 else []
        alive()
    return Evaluation(step.objective, torch.cat(outputs, -2), torch.cat(targets), torch.cat(labels) if labels else None)
