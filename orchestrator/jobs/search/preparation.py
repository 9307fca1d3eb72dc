"""Before any training: refusing what a search cannot do, and reading its data."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.data.rows import Data, DatasetInfo
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.config import from_stored
from orchestrator.jobs.runs import folder
from orchestrator.jobs.search import defaults
from orchestrator.jobs.search import space as spaces
from orchestrator.jobs.search.config import Request, SearchConfig
from orchestrator.tracking.console import say


def prepared(request: Request) -> tuple[Request, list[Data]]:
    """The request with every default chosen, and its folds. With one validation set there is one fold."""
    request = replace(request, config=build.settled(request.config))
    _refuse_unsupported(request)
    config = request.config
    if not config.resume:
        whole = replace(config, data=replace(config.data, folds=1))
        request, settings = defaults.completed(request, build.data(whole))
        if settings:
            say(f"Chosen for this data: {spaces.describe(settings)}")
        config = request.config
    if request.search.sampler == "tpe" and request.search.wave >= (request.search.trials or 0):
        say("Note: all trials are in one wave, so tpe has nothing to learn from. Set search.wave below search.trials.")
    stored = folder.read_record(Path(config.resume).expanduser())["search"]["folds"] if config.resume else []
    folds = build.folds(config, [DatasetInfo(**facts) for facts in stored])
    if folds[0].validation is None:
        raise InputError("A search chooses on validation rows. Set data.folds=5 or data.validation_fraction=0.2.")
    if "model" not in config.targets and ("model.bins" in request.space or config.model.bins):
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
    if config.model.name == "ensemble" and "model" not in config.targets and config.model.members not in (None, 1):
        raise InputError("In a search each trial is one member. Leave out model.members, and set search.trials.")


def description(request: Request, folds: list[Data]) -> dict[str, Any]:
    """The "search" entry of run.json."""
    options, facts = asdict(request.search), [asdict(fold.facts) for fold in folds]
    shown = {f"search.{name}": value for name, value in options.items()}  # as parameters, in MLflow
    shown |= {key: str(values) for key, values in request.space.items()}
    return {"options": options, "space": spaces.dump(request.space), "shown": shown, "folds": facts}


def require_same_job(path: Path, request: Request) -> None:
    record = folder.read_record(path)
    stored = record["search"]
    then = Request(from_stored(record["config"]), SearchConfig(**stored["options"]), spaces.parse(stored["space"]))
    folder.require_same(path, _job_of(then), _job_of(request))


def _job_of(request: Request) -> dict[str, Any]:
    """The epochs set the rungs, so unlike in `train` they may not grow. The ensemble can be picked anew."""
    job = folder.job_of(request.config) | {"train.epochs": request.config.train.epochs}
    job |= {f"search.{name}": value for name, value in asdict(request.search).items() if name != "ensemble"}
    return job | {f"the range of {key}": values for key, values in spaces.dump(request.space).items()}
