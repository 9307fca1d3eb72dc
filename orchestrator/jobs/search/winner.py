"""The model that a search leaves in its run folder: the picked trials, each as it was trained on every fold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.containers.ensemble import Ensemble
from orchestrator.data.rows import DatasetInfo
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.search import members
from orchestrator.jobs.search.scoring import rescaled_output


def joined(folds: Sequence[DatasetInfo]) -> DatasetInfo:
    """What the winner takes and gives. Each fold encodes a table its own way, so the encodings are put side by side."""
    first = folds[0]
    if first.table is None:
        return first
    features = [feature for fold in folds if fold.table for feature in fold.table["features"]]
    table = {name: value for name, value in first.table.items() if name != "knots"} | {"features": features}
    return replace(first, shape=[sum(fold.shape[0] for fold in folds)], table=table)


class Winner(nn.Module):
    """From B x ... to (folds * picks) x B x width, whose plain mixture is the prediction.

    `selected` has each picked trial's "options" and its number of "picks". `self.folds[k][n]` is the n-th of them, as
    it was trained on fold k. It is computed once, and its output is repeated for each pick.
    """

    picks: Tensor

    def __init__(self, config: Config, folds: Sequence[DatasetInfo], selected: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self.facts, self.loss = list(folds), build.objective(config, folds[0]).name
        self.side_by_side = folds[0].table is not None
        self._members = [[members.member(config, trial["options"], facts) for trial in selected] for facts in folds]
        self.folds = nn.ModuleList(Ensemble([member.whole() for member in own]) for own in self._members)
        picks = [n for n, trial in enumerate(selected) for _ in range(trial["picks"])]
        self.register_buffer("picks", torch.tensor(picks))

    def load_trials(self, weights: Sequence[Sequence[dict[str, Tensor]]]) -> None:
        """`weights[n][k]` are those of the n-th trial's body on fold k."""
        for fold, own in enumerate(self._members):
            for member, trial in zip(own, weights):
                member.body.load_state_dict(trial[fold])

    def forward(self, x: Any, *others: Any) -> Tensor:
        inputs = x.split([facts.shape[0] for facts in self.facts], 1) if self.side_by_side else [x] * len(self.facts)
        outputs = []
        for ensemble, own, facts in zip(self.folds, inputs, self.facts):
            output = ensemble(own, *others)
            output = output.unsqueeze(-1) if output.dim() == 2 else output
            outputs.append(rescaled_output(output, self.loss, facts, self.facts[0]).index_select(0, self.picks))
        return torch.cat(outputs)


def rebuild(config: Config, record: dict[str, Any], result: dict[str, Any]) -> Winner:
    """From a search's run.json and result.json. Its weights are still to be loaded."""
    return Winner(config, [DatasetInfo(**facts) for facts in record["search"]["folds"]], result["selected"])
