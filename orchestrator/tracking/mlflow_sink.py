"""Logging a run to MLflow, from a thread of its own: a server that is down or slow must not hold up training."""

import hashlib
import logging
import os
import queue
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock

from orchestrator.tracking.events import Metrics

_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
_FLUSH_SECONDS = 5.0
_STORE_SECONDS = 300.0  # for a local store, whose tables may have to be made
_SERVER_SECONDS = 15.0  # at the end, for what is left to reach a server
_BATCH = 900


def safe_key(name: str) -> str:
    """MLflow drops a whole batch for one bad key. A name that had to change gets a suffix, so that none collide."""
    cleaned = "/".join(part.strip(" .") or "_" for part in re.sub(r"[^A-Za-z0-9_./ -]", "_", name).split("/"))[:200]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def resolve(uri: str | None) -> str:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    return f"sqlite:///{Path(uri[10:]).resolve()}" if uri.startswith("sqlite:///") else uri


def without_password(uri: str) -> str:
    return re.sub(r"//[^/@]*@", "//", uri)


def link(uri: str, experiment: str, run: str | None = None, group: str | None = None) -> str:
    served = urlsplit(uri).scheme in ("http", "https")
    url = f"{without_password(uri).rstrip('/') if served else 'http://127.0.0.1:5000'}/#/experiments/{experiment}/runs"
    url += f"/{run}?workflowType=machine_learning" if run else "?workflowType=machine_learning&compareRunsMode=CHART"
    url += "&searchFilter=" + quote(f"tags.comparison='{group}'") if group else ""
    store = "" if uri == f"sqlite:///{Path('mlflow.db').resolve()}" else f" --backend-store-uri {without_password(uri)}"
    return url if served else f"{url}  (serve it with: mlflow ui{store})"


def _client(uri: str) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.ERROR)
    store = Path(uri[10:])
    if uri.startswith("sqlite:///") and not store.exists():
        # Two runs that create the store together crash, and a kill midway leaves it unusable.
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.lock", timeout=_STORE_SECONDS):
            if not store.exists():
                temporary = Path(f"{store}.new")
                temporary.unlink(missing_ok=True)
                MlflowClient(f"sqlite:///{temporary}").search_experiments()
                temporary.replace(store)
    return MlflowClient(uri)


def _experiment(client: Any, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        try:
            return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                raise
    return client.get_experiment_by_name(name).experiment_id


class MlflowSink:
    def __init__(self, uri: str, experiment: str, name: str, run_id: str | None, say: Callable[[str], None]) -> None:
        """Opens a new run, or `run_id` again."""
        self.uri, self.run_id, self.experiment_id = uri, run_id, ""
        self._local, self._say = uri.startswith("sqlite:"), say
        self._waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._opened, self._ended, self._failed = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._work, args=(experiment, name), name="mlflow", daemon=True)
        self._thread.start()

    def wait_until_open(self) -> None:
        """Opening a local store is Python work that would slow the first steps. A server is barely waited for."""
        self._opened.wait(_STORE_SECONDS if self._local else 5)

    def metrics(self, event: Metrics) -> None:
        if not self._failed:
            self._waiting.put(event)

    def describe(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        def log(client: Any) -> None:
            from mlflow.entities import Param, RunTag

            known = client.get_run(self.run_id).data.params  # a resumed run's cannot change
            new = [Param(safe_key(k), str(v)[:6000]) for k, v in params.items() if safe_key(k) not in known]
            client.log_batch(
                self.run_id, params=new, tags=[RunTag(safe_key(k), str(v)[:8000]) for k, v in tags.items()]
            )

        self._waiting.put(log)

    def attach(self, path: Path) -> None:
        self._waiting.put(lambda client: client.log_artifact(self.run_id, str(path)))

    def close(self, status: str) -> None:
        self._waiting.put(lambda client: client.set_terminated(self.run_id, status))
        self._ended.set()
        self._thread.join(_STORE_SECONDS if self._local else _SERVER_SECONDS)
        if self._thread.is_alive():
            self._fail("it is too slow")

    def _fail(self, why: str) -> None:
        if not self._failed:
            self._failed = True
            self._say(
                f"Warning: MLflow at {without_password(self.uri)} cannot be used ({why}). The metrics are kept in "
                "metrics.jsonl in the run folder."
            )

    def _work(self, experiment: str, name: str) -> None:
        try:
            client = _client(self.uri)
            self._open(client, experiment, name)
            self._say(f"MLflow: {link(self.uri, self.experiment_id, self.run_id)}")
            self._opened.set()
            self._flush(client)
            while not self._ended.wait(_FLUSH_SECONDS):
                self._flush(client)
            self._flush(client)
        except Exception as error:
            self._fail(without_password(str(error)).partition("\n")[0][:160])
        finally:
            self._opened.set()

    def _open(self, client: Any, experiment: str, name: str) -> None:
        from mlflow.exceptions import MlflowException

        if self.run_id is not None:
            try:
                self.experiment_id = client.get_run(self.run_id).info.experiment_id
                client.update_run(self.run_id, status="RUNNING")
                return
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # the run folder may have moved to another store
                    raise
        self.experiment_id = _experiment(client, experiment)
        self.run_id = client.create_run(self.experiment_id, run_name=name).info.run_id

    def _flush(self, client: Any) -> None:
        from mlflow.entities import Metric

        items = [self._waiting.get() for _ in range(self._waiting.qsize())]
        metrics = [
            Metric(safe_key(name), value, int(item.time * 1000), item.step)
            for item in items
            if isinstance(item, Metrics)
            for name, value in item.values.items()
        ]
        for start in range(0, len(metrics), _BATCH):
            client.log_batch(self.run_id, metrics=metrics[start : start + _BATCH])
        for item in items:
            if callable(item):
                item(client)
