"""The user's own metric: a function of `(output, target)` to report, stop and select by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError

_PROBE_ROWS = 64


@dataclass(frozen=True)
class Metric:
    """`function` gets all the rows of a split at once: logits and classes, or values and targets in their own units."""

    name: str
    function: Callable[[Tensor, Tensor], Any]
    mode: str  # "min" or "max": which way is better

    def __call__(self, output: Tensor, target: Tensor) -> float:
        value = self.function(output, target)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            given = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise InputError(f"The metric {self.name} must return one number, but returned {given}.") from error


def direction(metric: Metric, facts: DatasetInfo) -> str:
    """Which way is better, from the metric's values for right answers and for wrong ones."""
    generator = torch.Generator().manual_seed(0)
    if facts.task == "classification":
        target = torch.arange(max(_PROBE_ROWS, min(facts.outputs, 1024))) % facts.outputs
        right = 8.0 * F.one_hot(target, facts.outputs)
        wrong = -right + torch.rand(right.shape, generator=generator)
    else:
        target = facts.center + facts.scale * torch.rand(_PROBE_ROWS, facts.outputs, generator=generator)
        right, wrong = target.clone(), target.flip(0) + facts.scale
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
