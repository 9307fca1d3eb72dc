"""What `train` chooses for a table where the user chose nothing. Like a search's, it never depends on the clock.

The options were settled together, in three sets: the network, the optimiser and the length of training. Whoever gives a
network's widths, an optimiser's option or the epochs has a recipe in mind, and gets the plain defaults for that set.
"""

from collections.abc import Collection
from dataclasses import replace

from orchestrator.data.rows import Data
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.search.preparation import for_mlp, is_open, most_bins
from orchestrator.jobs.search.space import Options, configured, describe
from orchestrator.models.config import MAX_BINS
from orchestrator.tracking.console import say

_FEWEST_ROWS, _PATIENCE = 100, 30


def completed(config: Config, given: Collection[str]) -> Config:
    """`given` has the keys and groups that the user set. Only the built-in MLPs get such defaults."""
    if config.resume or config.data.name != "table" or {"model", "data"} & set(config.targets):
        return config
    groups = {key.partition(".")[0] for key in given}
    settings: Options = {} if "model" in groups else {"model.name": "ensemble"}
    chosen = configured(config, settings)
    if chosen.model.name == "branches":
        return config
    network, length = is_open("model.hidden", given), is_open("train.epochs", given)
    if network or length:  # only these depend on the data
        data = build.data(replace(chosen, data=replace(chosen.data, folds=1), model=replace(chosen.model, bins=0)))
        sizes = for_mlp(data)
    if network:
        settings |= {key: sizes[key] for key in ("model.hidden", "data.scaling")}
        # No dropout, whose draws would make the result depend on the placement.
        settings["model.bins"] = most_bins(data, MAX_BINS) if len(data.train) >= _FEWEST_ROWS else 0
    if "optimizer" not in groups:
        settings |= {"optimizer.name": "adamw", "optimizer.lr": 3e-3, "optimizer.weight_decay": 0.1}
    if length:
        settings |= {key: sizes[key] for key in ("train.epochs", "train.batch_size")} | {"train.schedule": "cosine"}
        settings |= _with_held_out_rows(chosen, data, given)
    settings = {key: value for key, value in settings.items() if is_open(key, given)}
    if settings:
        say(f"Chosen for this data: {describe(settings)}")
    return configured(config, settings)


def _with_held_out_rows(config: Config, data: Data, given: Collection[str]) -> Options:
    """They stop the members in time, and give a squared error's intervals their width. A rare label can spare none."""
    settings: Options = {}
    if data.validation is None and config.data.folds == 1:
        may_hold_out = is_open("data.validation_fraction", given)
        if not may_hold_out or config.model.name != "ensemble" or len(data.train) < _FEWEST_ROWS:
            return {}
        if config.data.split_by_group or config.data.split_by_time:
            try:
                build.data(configured(config, {"data.validation_fraction": 0.1}))
            except InputError:  # too few groups or times
                return {}
        settings["data.validation_fraction"] = 0.1
    if data.facts.task == "regression" and not any(key.partition(".")[0] == "loss" for key in given):
        settings["loss.name"] = "mse"
    return settings | {"train.patience": _PATIENCE}
