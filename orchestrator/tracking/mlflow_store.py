"""Finding an MLflow store and an experiment in it, and linking to its pages."""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock

from orchestrator.base.files import workplace
from orchestrator.base.process import environment
from orchestrator.compat import mlflow_internals

# For our own calls. A request fails soon, because the outbox repeats it without holding anything up.
SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": True,
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 1,
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 20,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
}
CREATION_SECONDS = 300.0  # for a local store, whose tables may have to be made
_SQLITE = "sqlite:///"
_in_our_call, _loading = ContextVar("in_our_call", default=False), threading.Lock()


@cache
def _load() -> None:
    with environment({"MLFLOW_DISABLE_TELEMETRY": "true"}):  # or the import itself calls out
        import mlflow  # noqa: F401

    for name, value in SETTINGS.items():
        mlflow_internals.override(name, value, _in_our_call.get)
    for handler in logging.getLogger("mlflow").handlers:
        handler.addFilter(lambda record: record.levelno >= logging.ERROR or not _in_our_call.get())


@contextmanager
def own_settings() -> Iterator[None]:
    """MLflow as we need it, in this thread alone. The user's own calls keep their retries and their warnings."""
    with _loading:
        _load()
    token = _in_our_call.set(True)
    try:
        yield
    finally:
        _in_our_call.reset(token)


def safe_key(name: str) -> str:
    """MLflow drops a whole batch for one bad key. A name that had to change gets a suffix, so that none collide."""
    cleaned = "/".join(part.strip(" .") or "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/"))[:200]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def file_of(uri: str) -> Path | None:
    """That of a local store."""
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def resolve(uri: str | None) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{workplace() / 'mlflow.db'}"
    _, mark, options = uri.partition("?")
    return f"{_SQLITE}{file.resolve()}{mark}{options}" if (file := file_of(uri)) else uri


def active_run() -> str | None:
    """The id of the run that the user has open, by `mlflow.start_run` or `mlflow run`."""
    run = getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()
    return os.environ.get("MLFLOW_RUN_ID") if run is None else run.info.run_id


def without_password(uri: str) -> str:
    return re.sub(r"//[^/@]*@", "//", uri)


def cause(error: Exception) -> str:
    """For a warning."""
    return without_password(str(error)).partition("\n")[0][:160]


def link(uri: str, experiment: str, run: str | None = None, view: str | None = None) -> str:
    """To a run, or to a view that `show_comparison` stored."""
    served = urlsplit(uri).scheme in ("http", "https")
    url = f"{without_password(uri).rstrip('/') if served else 'http://127.0.0.1:5000'}/#/experiments/{experiment}/runs"
    url += f"/{run}?workflowType=machine_learning" if run else "?workflowType=machine_learning&compareRunsMode=CHART"
    url += f"&viewStateShareKey={quote(view)}" if view else ""
    store = "" if uri == f"sqlite:///{Path('mlflow.db').resolve()}" else f" --backend-store-uri {without_password(uri)}"
    return url if served else f"{url}  (serve it with: mlflow ui{store})"


@own_settings()
def connect(uri: str) -> Any:
    from mlflow import MlflowClient

    if (store := file_of(uri)) is None:
        return MlflowClient(uri)
    # Two runs that create the store together crash, and a kill midway leaves it unusable.
    store.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{store}.lock", timeout=CREATION_SECONDS):
        if not store.exists():
            _create(store)
        elif mlflow_internals.would_migrate(uri):
            kept = shutil.copy(store, f"{store}.before-{metadata.version('mlflow')}")
            warnings.warn(f"This MLflow migrates {store}. An older one can still open {kept}.", stacklevel=2)
        return MlflowClient(uri)


def _create(store: Path) -> None:
    from mlflow import MlflowClient

    def remove_unfinished() -> None:
        for path in store.parent.iterdir():
            if path.name.startswith(f"{store.name}.new"):
                path.unlink()

    # MLflow keeps its connection to each address, so a second attempt needs a new name.
    temporary = Path(f"{store}.new-{os.urandom(4).hex()}")
    remove_unfinished()
    try:
        MlflowClient(f"sqlite:///{temporary}").search_experiments()
        temporary.replace(store)
    finally:
        remove_unfinished()


def experiment(client: Any, name: str | None) -> tuple[str, str | None]:
    """The id of the experiment to log to, and a note if it is not the one that was asked for."""
    from mlflow.exceptions import MlflowException

    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name and os.environ.get("MLFLOW_EXPERIMENT_ID"):
        name = client.get_experiment(os.environ["MLFLOW_EXPERIMENT_ID"]).name
    name = name or ("/Shared/orchestrator" if client.tracking_uri.startswith("databricks") else "orchestrator")
    # A deleted experiment keeps its name, and restoring it would bring back the runs that its owner deleted.
    for n in itertools.count(1):
        own = name if n == 1 else f"{name}-{n}"
        if client.get_experiment_by_name(own) is None:
            try:
                client.create_experiment(own, tags={"mlflow.experimentKind": "custom_model_development"})
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                    raise
        found = client.get_experiment_by_name(own)
        if found.lifecycle_stage == "active":
            break
    return (
        found.experiment_id,
        None if own == name else f"The experiment {name!r} is deleted, so this run is in {own!r}.",
    )


@own_settings()
def show_comparison(
    uri: str, runs: Sequence[str], group: str, charts: Mapping[str, Sequence[str]], picture: Path
) -> str:
    """Attach `picture` to the runs, whose status and times stay as they are, and return a link to a view of them."""
    client = connect(uri)
    for run in runs:
        client.log_artifact(run, str(picture))
    experiment_id = client.get_run(runs[0]).info.experiment_id
    store_view(client, experiment_id, group, f"tags.comparison='{group}'", charts)
    return link(uri, experiment_id, view=group)


def store_view(client: Any, experiment_id: str, name: str, runs: str, charts: Mapping[str, Sequence[str]]) -> None:
    """Store a page of bars as MLflow's Share button does. It has the runs that match `runs`, ranked by the first chart.

    Beside MLflow's panels a laptop's screen has room for one chart. Each has a section, whose name serves as its title.
    """
    card = {"type": "BAR", "deleted": False, "isGenerated": False, "runsCountToCompare": 100}
    section = {"display": True, "isReordered": True, "deleted": False, "columns": 1}
    view = {
        "searchFilter": runs,
        "orderByKey": f"metrics.`{next(iter(charts.values()))[0]}`",
        "orderByAsc": False,
        "compareRunCharts": [
            card
            | {"uuid": names[0], "metricKey": names[0], "selectedMetricKeys": list(names), "metricSectionId": title}
            for title, names in charts.items()
        ],
        "compareRunSections": [
            section | {"uuid": title, "name": title, "cardHeight": 340 if len(names) == 1 else 500}
            for title, names in charts.items()
        ],
        "isAccordionReordered": True,
    }
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{name}", json.dumps(view))
