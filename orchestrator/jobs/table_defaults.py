"""What `train` chooses for a table where the user chose nothing. Like a search's, it never depends on the clock."""

from collections.abc import Collection
from dataclasses import replace

from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.search import defaults
from orchestrator.jobs.search.space import Options, configured, describe
from orchestrator.models.config import MAX_BINS
from orchestrator.tracking.console import say

_FEWEST_ROWS, _PATIENCE = 100, 30


def completed(config: Config, given: Collection[str]) -> Config:
    """`given` has the keys and groups that the user set. A model of the user's own keeps the plain defaults."""
    if config.resume or config.data.name != "table" or {"model", "data"} & set(config.targets):
        return config
    settings: Options = {}
    if not any(key.partition(".")[0] == "model" for key in given):
        settings["model.name"] = "ensemble"
    chosen = configured(config, settings)
    if chosen.model.name == "branches":
        return config
    data = build.data(replace(chosen, data=replace(chosen.data, folds=1), model=replace(chosen.model, bins=0)))
    settings |= defaults.for_mlp(data) | {"train.schedule": "cosine", "model.dropout": 0.1}
    settings["model.bins"] = defaults.most_bins(data, MAX_BINS)
    # Held-out rows stop the members in time, and give the intervals their width. A rare label cannot spare any.
    may_hold_out = defaults.is_open("data.validation_fraction", given) and config.data.folds == 1
    if may_hold_out and chosen.model.name == "ensemble" and len(data.train) >= _FEWEST_ROWS:
        settings["data.validation_fraction"] = 0.1
    if "data.validation_fraction" in settings or data.validation is not None or config.data.folds > 1:
        settings["train.patience"] = _PATIENCE
    if not {"optimizer", "optimizer._target_"} & set(given):
        settings |= {"optimizer.name": "adamw", "optimizer.lr": 3e-3, "optimizer.weight_decay": 0.1}
    if data.facts.task == "regression" and "loss" not in given and "loss" not in config.targets:
        settings["loss.name"] = "mse"
    settings = {key: value for key, value in settings.items() if defaults.is_open(key, given)}
    if settings:
        say(f"Chosen for this data: {describe(settings)}")
    return configured(config, settings)
