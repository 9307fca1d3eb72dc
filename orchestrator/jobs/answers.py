"""Predictions as users get them: mixed over models, as an array or as named columns."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs.objective import Prediction, variance


def mixed(parts: Sequence[Prediction]) -> Prediction:
    """Several models' predictions of the same rows, as their mixture."""
    if len(parts) == 1:
        return parts[0]

    def stacked(name: str) -> Tensor:
        return torch.stack([getattr(part, name) for part in parts])

    if parts[0].log_probabilities is not None:
        return Prediction(stacked("log_probabilities").logsumexp(0) - math.log(len(parts)))
    means = stacked("mean")
    if parts[0].noise is None:
        return Prediction(mean=means.mean(0))
    disagreement = stacked("disagreement").mean(0) + means.var(0, correction=0)
    return Prediction(None, means.mean(0), stacked("noise").mean(0), disagreement)


def values(prediction: Prediction) -> Tensor:
    """B x outputs: class probabilities, or values in the target's units."""
    if prediction.log_probabilities is not None:
        return prediction.log_probabilities.exp().float()
    assert prediction.mean is not None
    return prediction.mean.float()


def columns(predictions: Sequence[Prediction], facts: DatasetInfo) -> dict[str, np.ndarray]:
    """What the command adds to a table, from the predictions of its batches."""
    parts = [tensors(prediction, facts) for prediction in predictions]
    found = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
    if "probabilities" not in found:
        return found
    named = {f"probability_{name}": own for name, own in zip(class_names(facts), found["probabilities"].T)}
    return {"prediction": class_values(facts)[found["probabilities"].argmax(1)]} | named


def class_values(facts: DatasetInfo) -> np.ndarray:
    """The classes in the target's own type, so that a prediction can be compared with it."""
    if facts.classes is None:
        return np.arange(facts.outputs)
    typed = (facts.table or {}).get("class_values")
    return np.array(typed) if typed else np.array(facts.classes, object)


def class_names(facts: DatasetInfo) -> list[str]:
    return facts.classes or [str(n) for n in range(facts.outputs)]


def tensors(prediction: Prediction, facts: DatasetInfo) -> dict[str, Tensor]:
    """The "probabilities", as B x classes, or a regression's columns."""
    if prediction.mean is None:
        return {"probabilities": values(prediction)[:, : len(class_names(facts))]}
    found = {"prediction": prediction.mean}
    if prediction.noise is not None and prediction.disagreement is not None:
        spreads = variance(prediction), prediction.noise, prediction.disagreement
        found |= {name: own.sqrt() for name, own in zip(("std", "std_noise", "std_disagreement"), spreads)}
    suffixes = [""] if facts.outputs == 1 else [f"_{name}" for name in facts.target_names or range(facts.outputs)]
    return {name + suffix: own[:, n] for name, own in found.items() for n, suffix in enumerate(suffixes)}
