"""A run as one module of plain tensor operations: the preprocessing, the models and their mixture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from orchestrator.data import dates, parsing
from orchestrator.data.cells import TEXT, Column
from orchestrator.data.features import Feature
from orchestrator.data.rows import DatasetInfo, width
from orchestrator.data.sheets import IN_MEMORY
from orchestrator.jobs import answers
from orchestrator.jobs.serving.load import Fitted

Vocabulary = dict[str, str]  # a text column's categories, each with a spelling


def table_columns(splits: Sequence[Fitted]) -> dict[str, Vocabulary | None]:
    """The columns that the models need. Those of numbers have no vocabulary."""
    found: dict[str, Any] = {}
    for facts in (own.facts for own in splits):
        assert facts.table is not None
        for feature in facts.table["features"]:
            known = found.setdefault(feature["name"], {} if "categories" in feature else None)
            if known is not None:
                known.update({key: feature.get("spellings", {}).get(key, key) for key in feature["categories"]})
        if facts.labels is not None:
            labels = Column(pd.Series(facts.labels, dtype=TEXT), IN_MEMORY).categories
            found.setdefault(facts.table["route_by"], {}).update(zip(labels.keys, labels.spellings))
    return found


def _places(vocabulary: Vocabulary, names: list[str]) -> Tensor:
    """For each category its place in `names`, or a negative number. Two more of those are for missing and unknown."""
    found = Column(pd.Series([*vocabulary, None, None], dtype=TEXT), IN_MEMORY).categories
    return torch.from_numpy(parsing.places(found, names))


def _number(feature: Feature, raw: Tensor) -> Tensor:
    """As `features.Encoder` has it. ONNX Runtime has most functions only in float32, so differences are taken first."""
    part = feature.get("date", "time")
    if part == "weekend":
        raw = torch.where(raw.isnan(), raw, (_within(raw + 3, 7) >= 5).double())
    elif part != "time":
        cycle, _, wave = part.partition("_")
        angle = _within(raw, dates.PERIODS[cycle]) * raw.new_tensor(2 * math.pi / dates.PERIODS[cycle])
        raw = getattr(angle.float(), wave)().double()
    # As tensors, since the exporter would round a Python number to float32.
    scaled = ((raw - raw.new_tensor([feature["center"]])) / raw.new_tensor([feature["scale"]])).float()
    scaled = torch.where(scaled.isnan(), 0, scaled)
    return squash * (scaled / squash).asinh() if (squash := feature.get("squash")) else scaled


def _within(days: Tensor, period: float) -> Tensor:
    length = days.new_tensor([period])
    return days - length * (days / length).floor()


class TableInputs(nn.Module):
    """From columns to one model's inputs. A column of text comes as places in its vocabulary."""

    def __init__(self, facts: DatasetInfo, columns: dict[str, Vocabulary | None]) -> None:
        super().__init__()
        assert facts.table is not None
        self._features, self._names, self._route = facts.table["features"], list(columns), facts.table["route_by"]
        for n, feature in enumerate(self._features):
            if (vocabulary := columns[feature["name"]]) is not None:
                self.register_buffer(f"places_{n}", _places(vocabulary, feature["categories"]))
        if facts.labels is not None:
            self.labels = nn.Buffer(_places(columns[self._route] or {}, facts.labels))

    def forward(self, *given: Tensor) -> list[Tensor]:
        columns, parts = dict(zip(self._names, given)), []
        for n, feature in enumerate(self._features):
            column = columns[feature["name"]]
            if "categories" not in feature:
                parts.append(_number(feature, column).unsqueeze(1))
                continue
            places = self.get_buffer(f"places_{n}").index_select(0, column).unsqueeze(1)
            own = (places + 1).clamp(min=0) if "embedded" in feature else places == torch.arange(width(feature))
            parts.append(own.float())
        labels = [self.labels.index_select(0, columns[self._route])] if hasattr(self, "labels") else []
        return [torch.cat(parts, 1), *labels]


class Pixels(nn.Module):
    """From B x height x width x channels in uint8, as image libraries give them."""

    def forward(self, pixels: Tensor, *labels: Tensor) -> list[Tensor]:
        return [pixels.permute(0, 3, 1, 2).float() / 255, *labels]


class Unchanged(nn.Module):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(inputs)


class Portable(nn.Module):
    """Gives the tensors of `answers.tensors`. A row whose label has no member, or a diverged one, gets NaN."""

    def __init__(self, splits: Sequence[Fitted], preprocessing: Sequence[nn.Module]) -> None:
        super().__init__()
        self._splits = splits
        self.models, self.preprocessing = nn.ModuleList(own.model for own in splits), nn.ModuleList(preprocessing)
        self.eval()

    def forward(self, *given: Tensor) -> dict[str, Tensor]:
        parts, unanswered = [], []
        for own, model, preprocess in zip(self._splits, self.models, self.preprocessing):
            x, *others = preprocess(*given)
            if own.facts.labels is not None and others[0].dim() == 1:
                last = len(own.facts.labels) - 1
                unanswered += [others[0] < 0, others[0] > last, *(others[0] == n for n in own.set_aside)]
                others[0] = others[0].clamp(0, last)
            parts.append(own.prediction(model(x, *others), torch.float32))
        found = answers.tensors(answers.mixed(parts), self._splits[0].facts)
        for rows in unanswered:
            found = {
                name: own.masked_fill(rows.view(-1, *[1] * (own.dim() - 1)), np.nan) for name, own in found.items()
            }
        return found
