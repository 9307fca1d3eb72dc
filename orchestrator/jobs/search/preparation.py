"""Before any training: refusing what a search cannot do, reading its data, and choosing what the user left open.

Those choices depend on the data's size, and never on the clock.
"""

import math
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.data.rows import Data, DatasetInfo
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.runs import folder
from orchestrator.jobs.search.space import (
    Categorical,
    Interval,
    Options,
    Request,
    SearchConfig,
    Space,
    at_first_values,
    combinations,
    configured,
    describe,
    dump,
    parse,
)
from orchestrator.models.embedding import learn_knots
from orchestrator.tracking.console import say

_TRIALS = 64
_LARGEST_GRID = 1024  # a space with no more combinations is tried whole
_MOST_FOLDED_ROWS = 20_000  # from here on, one validation set is large enough to rank by
_ROWS_SEEN = 250_000  # by an MLP that is trained to the end, which sets the epochs
_EPOCHS = 18, 198  # multiples of 9, so that the rungs are whole ninths
_USUAL_WIDTH = 400  # inputs and outputs of an MLP, above which it gets fewer epochs
_MOST_RAMPS = 512  # in the embedding of all numeric columns together
_SEEDS = 10_000
_WAVES, _SMALLEST_WAVE = 4, 9


def prepared(request: Request) -> tuple[Request, list[Data]]:
    """The request with every default chosen, and its folds. With one validation set there is one fold."""
    request = replace(request, config=build.settled(request.config))
    _refuse_unsupported(request)
    config = request.config
    if not config.resume:
        whole = replace(config, data=replace(config.data, folds=1))
        request, settings = _completed(request, build.data(whole))
        if settings:
            say(f"Chosen for this data: {describe(settings)}")
        config = request.config
    if request.search.sampler == "tpe" and request.search.wave >= (request.search.trials or 0):
        say("Note: all trials are in one wave, so tpe has nothing to learn from. Set search.wave below search.trials.")
    stored = folder.read_record(Path(config.resume).expanduser())["search"]["folds"] if config.resume else []
    folds = build.folds(config, [DatasetInfo(**facts) for facts in stored])
    if folds[0].validation is None:
        raise InputError("A search chooses on validation rows. Set data.folds=5 or data.validation_fraction=0.2.")
    if config.built_in and ("model.bins" in request.space or config.model.bins):
        folds = list(map(build.with_knots, folds))
    for note in folds[0].notes:
        say(note)
    return request, folds


def _refuse_unsupported(request: Request) -> None:
    config = request.config
    if config.data.repeats > 1:
        raise InputError("A search scores its test rows once, so it takes no data.repeats. Use data.folds=5.")
    if config.train.compile:
        raise InputError("A search's steps change shape as trials end, too often for train.compile. Leave it out.")
    if config.train.bootstrap:
        raise InputError(
            "A search takes no train.bootstrap. Its ensemble is varied by data.folds and 'seed=range(0,10)'."
        )
    if config.built_in == "ensemble" and config.model.members not in (None, 1):
        raise InputError("In a search each trial is one member. Leave out model.members, and set search.trials.")


def description(request: Request, folds: list[Data]) -> dict[str, Any]:
    """The "search" entry of run.json."""
    options, facts = asdict(request.search), [asdict(fold.facts) for fold in folds]
    shown = {f"search.{name}": value for name, value in options.items()}  # as parameters, in MLflow
    shown |= {key: str(values) for key, values in request.space.items()}
    return {"options": options, "space": dump(request.space), "shown": shown, "folds": facts}


def require_same_job(path: Path, request: Request) -> None:
    record = folder.read_record(path)
    stored = record["search"]
    then = Request(from_stored(record["config"]), SearchConfig(**stored["options"]), parse(stored["space"]))
    folder.require_same(path, _job_of(then), _job_of(request))


def _job_of(request: Request) -> dict[str, Any]:
    """The epochs set the rungs, so unlike in `train` they may not grow. The ensemble can be picked anew."""
    job = folder.job_of(request.config) | {"train.epochs": request.config.train.epochs}
    job |= {f"search.{name}": value for name, value in asdict(request.search).items() if name != "ensemble"}
    return job | {f"the range of {key}": values for key, values in dump(request.space).items()}


def is_open(key: str, given: Collection[str]) -> bool:
    return key not in given and f"{key.partition('.')[0]}.*" not in given


def _completed(request: Request, data: Data) -> tuple[Request, Options]:
    """The request with its gaps filled, and the settings that were filled in. `data` has no folds yet."""
    config, given = request.config, request.given
    mlp = config.built_in == "ensemble"
    mlp &= config.data.name != "images" or data.facts.backbone is not None
    bins = most_bins(data, 32) if mlp else 0
    settings = _settings(config, data, mlp, bins, is_open("data.folds", given) and not config.data.split_by_time)
    space = request.space
    if not space:
        if "optimizer" not in request.given and "optimizer" not in config.targets:
            settings["optimizer.name"] = "adamw"
        proposed = _space(configured(config, settings), data, mlp, bins)
        space = {key: values for key, values in sorted(proposed.items()) if is_open(key, given) or key == "seed"}
    settings = {key: value for key, value in settings.items() if is_open(key, given) and key not in space}
    size = combinations(space)
    trials = min(request.search.trials or (size if size <= _LARGEST_GRID else _TRIALS), size)
    config = at_first_values(configured(config, settings), space)
    search = replace(request.search, trials=int(trials))
    if search.sampler == "tpe" and is_open("search.wave", given) and trials < size:  # it learns from earlier waves
        search.wave = settings["search.wave"] = min(search.wave, max(_SMALLEST_WAVE, math.ceil(trials / _WAVES)))
    return Request(config, search, space, given), settings


def _settings(config: Config, data: Data, mlp: bool, bins: int, may_fold: bool) -> Options:
    rows = len(data.train) + len(data.validation or ())
    settings: Options = {"train.schedule": "cosine"}
    if config.data.folds == 1 and data.validation is None:
        if mlp and may_fold and rows <= _MOST_FOLDED_ROWS:
            settings["data.folds"] = min(5, rows)
        else:
            settings["data.validation_fraction"] = 0.2 if rows <= _MOST_FOLDED_ROWS else 0.1
    if config.loss.name == "auto" and data.facts.task == "regression":
        settings["loss.name"] = "mse"
    if mlp:
        settings |= for_mlp(data)
    if bins:
        settings["model.bins"] = math.ceil(bins / 2)
    return settings


def for_mlp(data: Data) -> Options:
    rows, width = len(data.train) + len(data.validation or ()), math.prod(data.facts.shape) + data.facts.outputs
    epochs = 9 * round(_ROWS_SEEN * min(1, _USUAL_WIDTH / width) / rows / 9)
    return {
        "train.epochs": min(max(epochs, _EPOCHS[0]), _EPOCHS[1]),
        "train.batch_size": min(max(2 ** round(math.log2(rows / 12)), 32), 256),
        "model.hidden": [128, 128],
    } | ({} if data.facts.table is None else {"data.scaling": "robust"})


def most_bins(data: Data, limit: int) -> int:
    """The most intervals that a numeric column gets."""
    if data.facts.table is None or data.train.tensors is None:
        return 0
    numeric = sum(map(bool, learn_knots(data.train.tensors[0][:_MOST_FOLDED_ROWS], data.facts.embedded)))
    bins = min(limit, _MOST_RAMPS // numeric) if numeric else 0
    return bins if bins > 1 else 0


def _space(config: Config, data: Data, mlp: bool, bins: int) -> Space:
    name = "own" if "optimizer" in config.targets else config.optimizer.name
    rates = {"sgd": (3e-3, 0.3), "own": (1e-4, 0.1)}.get(name, (3e-4, 2e-2))
    space: Space = {"optimizer.lr": Interval(*rates, log=True)}
    if name != "own":
        space["optimizer.weight_decay"] = Interval(*(1e-3, 1.0) if name == "adamw" else (1e-6, 1e-2), log=True)
    if data.train.tensors is not None:  # else every seed would load batches of its own
        space["seed"] = Interval(config.seed, min(config.seed + _SEEDS, 2**32) - 1, whole=True)
    if config.built_in:
        space["model.dropout"] = Categorical([0.0, 0.1, 0.3])
    if mlp:
        space["model.hidden"] = Categorical([[64, 64], [128, 128], [128, 128, 128]])
        space["model.activation"] = Categorical(["relu", "silu"])
    if bins:
        space["model.bins"] = Categorical(sorted({0, max(2, bins // 4), bins}))
    return space
