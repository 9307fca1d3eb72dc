"""Finding an MLflow store and an experiment in it, and linking to its pages."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock

SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
CREATION_SECONDS = 300.0  # for a local store, whose tables may have to be made


def safe_key(name: str) -> str:
    """MLflow drops a whole batch for one bad key. A name that had to change gets a suffix, so that none collide."""
    cleaned = "/".join(part.strip(" .") or "_" for part in re.sub(r"[^A-Za-z0-9_./ -]", "_", name).split("/"))[:200]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def resolve(uri: str | None) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    return f"sqlite:///{Path(uri[10:]).resolve()}" if uri.startswith("sqlite:///") else uri


def without_password(uri: str) -> str:
    return re.sub(r"//[^/@]*@", "//", uri)


def link(uri: str, experiment: str, run: str | None = None, view: str | None = None) -> str:
    """To a run, or to a view that `show_comparison` stored."""
    served = urlsplit(uri).scheme in ("http", "https")
    url = f"{without_password(uri).rstrip('/') if served else 'http://127.0.0.1:5000'}/#/experiments/{experiment}/runs"
    url += f"/{run}?workflowType=machine_learning" if run else "?workflowType=machine_learning&compareRunsMode=CHART"
    url += f"&viewStateShareKey={quote(view)}" if view else ""
    store = "" if uri == f"sqlite:///{Path('mlflow.db').resolve()}" else f" --backend-store-uri {without_password(uri)}"
    return url if served else f"{url}  (serve it with: mlflow ui{store})"


def connect(uri: str) -> Any:
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    store = Path(uri[10:])
    if uri.startswith("sqlite:///") and not store.exists():
        # Two runs that create the store together crash, and a kill midway leaves it unusable.
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.lock", timeout=CREATION_SECONDS):
            if not store.exists():
                _create(store)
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
    name = name or "orchestrator"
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


def show_comparison(
    uri: str, runs: Sequence[str], group: str, charts: Mapping[str, Sequence[str]], picture: Path
) -> str:
    """Attach `picture` to the runs, whose status and times stay as they are, and return a link to a view of them."""
    client = connect(uri)
    for run in runs:
        client.log_artifact(run, str(picture))
    experiment_id = client.get_run(runs[0]).info.experiment_id
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{group}", json.dumps(_view(group, charts)))
    return link(uri, experiment_id, view=group)


def _view(group: str, charts: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The state of MLflow's page, as its Share button stores it. The runs are ranked by the first chart.

    Beside MLflow's panels a laptop's screen has room for one chart. Each has a section, whose name serves as its title.
    """
    card = {"type": "BAR", "deleted": False, "isGenerated": False, "runsCountToCompare": 100}
    section = {"display": True, "isReordered": True, "deleted": False, "columns": 1}
    return {
        "searchFilter": f"tags.comparison='{group}'",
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
