"""What `train` chooses for a table where the user chose nothing. Like a search's, it never depends on the clock.

The options were settled together, in three sets: the network, the optimiser and the length of training. Whoever gives a
network's widths, an optimiser's option or the epochs has a recipe in mind, and gets the plain defaults for that set.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from orchestrator.data.rows import Data
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.search.preparation import for_mlp, is_open, most_bins
from orchestrator.jobs.search.space import Options, configured, describe
from orchestrator.models.config import MAX_BINS
from orchestrator.tracking import console

_FEWEST_ROWS, _PATIENCE = 100, 30


def completed(
    config: Config, given: Collection[str], source: Any = None, say: Callable[[str], None] = console.say
) -> Config:
    """`given` has the keys and groups that the user set. Only the built-in MLPs get such defaults.

    `source` is as for `build.data`.
    """
    if config.resume or config.data.name != "table" or {"model", "data"} & set(config.targets):
        return config
    groups = {key.partition(".")[0] for key in given}
    settings: Options = {} if {"model", "model.name"} & set(given) else {"model.name": "ensemble"}
    chosen = configured(config, settings)
    if chosen.model.name == "branches":
        return config
    network, length = is_open("model.hidden", given), is_open("train.epochs", given)
    needs_error = config.loss.name == "mse"  # on held-out rows, for the width of its intervals
    if network or length or needs_error:  # only these depend on the data
        data = build.data(
            replace(chosen, data=replace(chosen.data, folds=1), model=replace(chosen.model, bins=0)), source=source
        )
        sizes = for_mlp(data)
    if network:
        settings |= {key: sizes[key] for key in ("model.hidden", "data.scaling")}
        # No dropout, whose draws would make the result depend on the placement.
        settings["model.bins"] = most_bins(data, MAX_BINS) if len(data.train) >= _FEWEST_ROWS else 0
    if "optimizer" not in groups:
        settings |= {"optimizer.name": "adamw", "optimizer.lr": 3e-3, "optimizer.weight_decay": 0.1}
    if length:
        settings |= {key: sizes[key] for key in ("train.epochs", "train.batch_size")} | {"train.schedule": "cosine"}
    if (length or needs_error) and (held_out := _held_out_rows(chosen, data, given, source)) is not None:
        settings |= held_out
        if length:
            settings["train.patience"] = _PATIENCE
            if data.facts.task == "regression" and "loss" not in groups:
                settings["loss.name"] = "mse"
    settings = {key: value for key, value in settings.items() if is_open(key, given)}
    if settings:
        say(f"Chosen for this data: {describe(settings)}")
    return configured(config, settings)


def _held_out_rows(config: Config, data: Data, given: Collection[str], source: Any) -> Options | None:
    """The settings that give the run validation rows, or None if it cannot have any. A rare label can spare none."""
    if data.validation is not None or config.data.folds > 1:
        return {}
    if not is_open("data.validation_fraction", given) or config.model.name != "ensemble":
        return None
    settings = {"data.validation_fraction": 0.1}
    if config.data.split_by_group or config.data.split_by_time:
        try:
            build.data(configured(config, settings), source=source)
        except InputError:  # too few groups or times
            return None
    return settings if len(data.train) >= _FEWEST_ROWS else None
