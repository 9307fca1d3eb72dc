"""Logging a run to MLflow. A server that is down or slow does not hold up training, and gets everything later.

The caller only puts things in a queue. A thread empties it in rounds, each of which opens the run if that is still to
do, packs what has come into parcels, and tries every parcel once. A parcel that fails stays for the next round.
"""

import getpass
import math
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from orchestrator.compat import mlflow_internals
from orchestrator.tracking import mlflow_store
from orchestrator.tracking.events import OF_HARDWARE, Metrics
from orchestrator.tracking.mlflow_store import cause, link, resolve, safe_key, without_password

_IDLE_SECONDS, _RETRY_SECONDS, _URGENT_SECONDS = 5.0, 1.0, 5.0

# How long the end of a run waits while nothing gets through: for a server that has answered before, and otherwise.
_OUTAGE_SECONDS, _SERVER_SECONDS = 180.0, 15.0
_METRICS_IN_A_BATCH, _PARAMS_IN_A_BATCH = 900, 100
_SILENT_SECONDS = 5.0


@dataclass
class _Parcel:
    """`tries` counts only failures while the store works otherwise. An outage uses none up."""

    what: str
    send: Callable[[], Any]
    tries: float = 3


def _user() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return "unknown"


def _milliseconds() -> int:
    return int(1000 * time.time())


def _is_refusal(error: Exception) -> bool:
    """Would the same request always get this error?"""
    if isinstance(error, ImportError):
        return True
    from mlflow.exceptions import MlflowException

    # A proxy answers 404 while the server behind it restarts, and 401 or 403 while a token is being renewed.
    return isinstance(error, MlflowException) and error.get_http_status_code() == 400


@dataclass
class _Child:
    """What is yet to be sent of a run under the sink's own."""

    name: str
    params: dict[str, Any]
    metrics: list[Metrics]
    status: str
    began: int = field(default_factory=_milliseconds)
    ended: int = field(default_factory=_milliseconds)


class MlflowSink:
    """Opens a new run, or `run_id` again. `uri` is as tracking.uri. Only `wait_until_open` and `close` wait.

    The caller keeps the metrics in `folder` too. A new run goes under the one that the user has open in MLflow.
    """

    def __init__(
        self,
        uri: str | None,
        experiment: str | None,
        name: str,
        run_id: str | None,
        say: Callable[[str], None],
        folder: Path,
    ) -> None:
        self.uri, self.run_id, self.experiment_id = resolve(uri), run_id, ""
        self._experiment, self._name, self._say, self._folder = experiment, name, say, folder
        self._file, self._parent = mlflow_store.file_of(self.uri), mlflow_store.active_run()
        self._began, self._token, self._warned = _milliseconds(), uuid.uuid4().hex, False
        self._client: Any = None
        self.lost: set[str] = set()  # what MLflow has refused
        self._children: dict[str, str] = {}  # their ids, by name
        self._earlier: dict[str, str] = {}  # the status of those that an earlier process made
        self._statuses: dict[str, str] = {}  # the latest that this process has given to each

        self._items: queue.SimpleQueue[Metrics | _Child | _Parcel] = queue.SimpleQueue()
        self._parcels: list[_Parcel] = []
        self._end: tuple[str, int] | None = None  # the run's status and time, from `close`
        self._wake, self._tried, self._end_sent = threading.Event(), threading.Event(), threading.Event()
        self._opened = self._failing = self._urgent = self._abandoned = self._delivered = False
        self._progress_at = 0.0  # when something last got through
        self._thread = threading.Thread(target=self._work, name="outbox", daemon=True)
        self._thread.start()

    def _put(self, item: Metrics | _Child | _Parcel) -> None:
        if self._thread.is_alive():
            self._items.put(item)

    def wait_until_open(self) -> None:
        """Opening a local store is Python work that would slow the first steps. A server is barely waited for."""
        self._tried.wait(mlflow_store.CREATION_SECONDS if self._file else 5)

    def metrics(self, event: Metrics) -> None:
        self._put(event)

    def describe(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        self._put(_Parcel("the options", partial(self._log_description, params, tags), math.inf))

    def attach(self, path: Path) -> None:
        self._put(_Parcel("the run's files", lambda: self._client.log_artifact(self.run_id, str(path))))

    def attach_model(self, folder: Path) -> None:
        """As `runs:/ID/model`. The folder must stay until `close` returns."""
        self._put(_Parcel("the model", lambda: self._client.log_artifacts(self.run_id, str(folder), "model")))

    def show_children(self, charts: Mapping[str, Sequence[str]]) -> str:
        """Store a page that has a bar for each child in each of these charts, and return its link."""

        def store() -> None:
            children = f"tags.`mlflow.parentRunId` = '{self.run_id}'"
            mlflow_store.store_view(self._client, self.experiment_id, self._token, children, charts)

        self._put(_Parcel("the page of results", store))
        self.wait_until_open()
        return link(self.uri, self.experiment_id, view=self._token)

    def child(self, name: str, params: dict[str, Any], metrics: list[Metrics], status: str = "FINISHED") -> None:
        """Log to a run under this one. One that is left RUNNING ends with this one.

        If an earlier process has left it with this status, nothing is sent again.
        """
        self._statuses[name] = status
        self._put(_Child(name, params, list(metrics), status))

    def close(self, status: str) -> bool:
        """Returns whether the store has got all that it would take. Gives up once nothing gets through for a while.

        After a kill, or if the wait is interrupted, the process may not live to send the rest. The status goes first.
        """
        for name, latest in list(self._statuses.items()):
            if latest == "RUNNING":
                self.child(name, {}, [], status)
        began = self._progress_at = time.monotonic()
        self._end, self._urgent, told = (status, _milliseconds()), status == "KILLED", False
        self._wake.set()
        try:
            while self._thread.is_alive() and time.monotonic() - self._progress_at < self._patience():
                time.sleep(0.02)  # an interrupted `join` takes the thread for dead
                if not told and time.monotonic() - began > _SILENT_SECONDS:
                    told, awaited = True, "answer" if self._failing else "take the rest"
                    self._say(f"Waiting for MLflow to {awaited}. Ctrl-C ends that.")
        except KeyboardInterrupt:
            self._urgent = True
            self._end_sent.wait(0 if self._failing else _URGENT_SECONDS)
            raise
        finally:
            self._abandoned = True
        if not self._delivered:
            self._say_down(TimeoutError("it is too slow"))
        return self._delivered

    def _patience(self) -> float:
        if self._file:
            return _SERVER_SECONDS if self._failing else mlflow_store.CREATION_SECONDS
        return _OUTAGE_SECONDS if self._opened and not self._urgent else _SERVER_SECONDS

    def _say_down(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._say(
                f"Warning: MLflow at {without_password(self.uri)} cannot be used ({cause(error)}). The metrics "
                f"are kept in {self._folder}, and are sent if it comes back."
            )

    # The rest runs on the thread.

    def _work(self) -> None:
        while not self._abandoned:
            self._wake.clear()
            try:
                self._round()
                self._failing = False
                if self._delivered:
                    return
            except Exception as error:
                self._failing = True
                self._say_down(error)
                if _is_refusal(error):
                    return
            finally:
                self._tried.set()
            self._wake.wait(_RETRY_SECONDS if self._end else _IDLE_SECONDS)

    @mlflow_store.own_settings()
    def _round(self) -> None:
        if not self._opened:
            self._open()
            self._opened, self._progress_at = True, time.monotonic()
        is_last = self._end is not None  # read first, so that all that was put before the end is sent before it
        self._parcels += self._packed([self._items.get() for _ in range(self._items.qsize())])
        for parcel in list(self._parcels):
            if self._abandoned:
                return
            if self._urgent:
                self._send_end()
            self._send(parcel)
        if is_last:
            self._send_end()
            self._delivered = not self._parcels

    def _send_end(self) -> None:
        if self._end and not self._end_sent.is_set():
            self._client.set_terminated(self.run_id, *self._end)
            self._end_sent.set()

    def _send(self, parcel: _Parcel) -> None:
        try:
            parcel.send()
        except Exception as error:
            self._client.set_tag(self.run_id, "mlflow.user", _user(), synchronous=True)  # in an outage, this raises too
            parcel.tries -= 1
            if parcel.tries > 0 and not _is_refusal(error):
                return
            if parcel.what not in self.lost:
                self.lost.add(parcel.what)
                self._say(f"Warning: MLflow did not take {parcel.what} ({cause(error)}). See {self._folder}.")
        self._parcels.remove(parcel)
        self._progress_at = time.monotonic()

    def _open(self) -> None:
        self._client = mlflow_store.connect(self.uri)
        if (info := self._existing(self.run_id)) is None:
            self.run_id = self._new_run()
        else:
            self.experiment_id = info.experiment_id
            self._client.update_run(self.run_id, status="RUNNING")
            self._find_children()
        self._say(f"MLflow: {link(self.uri, self.experiment_id, self.run_id)}")

    def _packed(self, items: list[Any]) -> list[_Parcel]:
        """In as few requests as may be."""
        children: dict[str, _Child] = {}
        for item in items:
            if isinstance(item, _Child) and (first := children.setdefault(item.name, item)) is not item:
                first.metrics += item.metrics
                first.params = item.params | first.params
                first.status, first.ended = item.status, item.ended
        logs = [partial(self._log_child, child) for child in children.values()]
        if own := [item for item in items if isinstance(item, Metrics)]:
            logs.insert(0, partial(self._log, self.run_id, own, {}))
        return [_Parcel("some metrics", log, math.inf) for log in logs] + [i for i in items if isinstance(i, _Parcel)]

    def _existing(self, run_id: str | None) -> Any:
        """None if the run is gone, as when it was deleted or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            info = run_id and self._client.get_run(run_id).info
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return info if info and info.lifecycle_stage == "active" else None

    def _new_run(self) -> str:
        tags = {"mlflow.user": _user(), "mlflow.source.name": Path(sys.argv[0]).name, "start_token": self._token}
        if (parent := self._existing(self._parent)) is not None:
            tags["mlflow.parentRunId"], self.experiment_id = parent.run_id, parent.experiment_id
        if parent is None or self._experiment:
            self.experiment_id, note = mlflow_store.experiment(self._client, self._experiment)
            if note:
                self._say(note)
        if self._failing:  # an earlier request may have got through without its answer
            for run in self._client.search_runs([self.experiment_id], f"tags.start_token = '{self._token}'"):
                return run.info.run_id
        began = self._began if self._failing else None
        return self._client.create_run(self.experiment_id, began, tags, self._name).info.run_id

    def _log_description(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        known = self._client.get_run(self.run_id).data.params  # a resumed run's cannot change
        self._log(self.run_id, [], {name: value for name, value in params.items() if safe_key(name) not in known})
        own = [RunTag(safe_key(name), str(value)[:8000]) for name, value in tags.items()]
        self._client.log_batch(self.run_id, tags=own, synchronous=True)

    def _log(self, run_id: Any, events: Sequence[Metrics], params: dict[str, Any]) -> None:
        """MLflow ignores a point that it has, so this may be repeated."""
        from mlflow.entities import Metric, Param

        points = list(_points(events))
        if self._file and len(events) > 1:  # MLflow itself takes each curve's last point, by which it sorts runs
            last = {point[0]: point for point in sorted(points, key=lambda point: point[3])}
            mlflow_internals.insert_points(self._file, run_id, (p for p in points if p is not last[p[0]]))
            points = list(last.values())
        metrics = [Metric(*point) for point in points]
        left = [Param(safe_key(name), str(value)[:6000]) for name, value in params.items()]
        while metrics or left:
            self._client.log_batch(run_id, metrics[:_METRICS_IN_A_BATCH], left[:_PARAMS_IN_A_BATCH], synchronous=True)
            del metrics[:_METRICS_IN_A_BATCH], left[:_PARAMS_IN_A_BATCH]

    def _log_child(self, child: _Child) -> None:
        if self._earlier.get(child.name) == child.status != "RUNNING":
            return
        if child.name not in self._children:
            tags = {"mlflow.parentRunId": self.run_id, "mlflow.user": _user()}
            self._children[child.name] = self._client.create_run(
                self.experiment_id, child.began, tags, child.name
            ).info.run_id
        self._earlier.pop(child.name, None)
        self._log(self._children[child.name], child.metrics, child.params)
        if child.status != "RUNNING":
            self._client.set_terminated(self._children[child.name], child.status, child.ended)

    def _find_children(self) -> None:
        query, token = f"tags.`mlflow.parentRunId` = '{self.run_id}'", None
        while True:
            page = self._client.search_runs([self.experiment_id], query, page_token=token)
            for run in page:
                self._children[run.info.run_name], self._earlier[run.info.run_name] = run.info.run_id, run.info.status
            if not (token := page.token):
                return


def _points(events: Sequence[Metrics]) -> Iterator[tuple[str, float, int, int]]:
    key_of = cache(safe_key)
    for event in events:
        for name, value in event.values.items():
            yield key_of(name), value, int(event.time * 1000), event.step
            if name.startswith(OF_HARDWARE):  # for the System metrics tab
                yield key_of(f"system/{name.replace('/', '_')}"), value, int(event.time * 1000), event.step
