"""The trained models in a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base.randomness import RandomState
from orchestrator.data.rows import DatasetInfo
from orchestrator.errors import InputError, StorageError
from orchestrator.jobs import build, features
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.objective import Objective, Prediction
from orchestrator.jobs.runs import folder, repeats, tensor_files
from orchestrator.jobs.search import winner
from orchestrator.models.pretrained import Backbone, OnBackbone


@dataclass(frozen=True)
class Fitted:
    """A model that was trained on one split."""

    config: Config
    model: nn.Module
    objective: Objective
    set_aside: list[int]
    noise: float
    inputs: list[dict[str, Any]] | None  # from rows.input_summary

    @property
    def facts(self) -> DatasetInfo:
        return self.objective.facts

    def prediction(self, output: Tensor, dtype: torch.dtype = torch.float64) -> Prediction:
        output = output.cpu().unsqueeze(1) if output.dim() == 1 else output.cpu()
        if output.dim() == 3:
            output = output[[n for n in range(len(output)) if n not in self.set_aside]]
        made = self.objective.predict(output, self.noise, dtype)
        return made if self.objective.gives_intervals(output) else Prediction(mean=made.mean)


def read(path: Path) -> list[Fitted]:
    """The run's model, or that of each of its folds or repeats."""
    record = folder.read_record(path)
    config = from_stored(record["config"])
    if "facts" not in record:
        return [fitted for own in repeats.folders(config, path) for fitted in read(own)]
    try:
        result = json.loads((path / "result.json").read_text(encoding="utf-8"))
        weights = tensor_files.load(path / "model.safetensors")
    except (OSError, ValueError) as error:
        raise StorageError(
            f"The run in {path} has not finished, or its model is damaged ({error}). Finish it with resume={path}"
        ) from error
    facts, generators = DatasetInfo(**record["facts"]), RandomState()
    try:
        if "search" in record:
            model: nn.Module = winner.rebuild(config, record, result)
        else:
            model = build.model(config, facts, record["repeat"], training=False)
    finally:
        generators.restore()  # building seeds them, and they are the caller's
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The model's code has changed since {path} was trained: {error}") from error
    if facts.backbone is not None:
        model = OnBackbone(
            Backbone(str(path.resolve() / features.FOLDER), config.data.image_size), model, **facts.backbone
        )
        generators.restore()
    objective = Objective(build.loss_name(config, facts), facts)
    noise = result["noise_variance"]
    return [Fitted(config, model.eval(), objective, result["set_aside"], noise, record.get("inputs"))]
