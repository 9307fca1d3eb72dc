"""Logging a run to MLflow. A server that is down or slow does not hold up training, and gets everything later."""

import getpass
import math
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.tracking import mlflow_store
from orchestrator.tracking.events import Metrics
from orchestrator.tracking.mlflow_store import link, resolve, safe_key, without_password

_IDLE_SECONDS, _RETRY_SECONDS, _URGENT_SECONDS = 5.0, 1.0, 5.0

# How long the end of a run waits while nothing gets through: for a server that has answered before, and otherwise.
_OUTAGE_SECONDS, _SERVER_SECONDS = 180.0, 15.0
_METRICS_IN_A_BATCH, _PARAMS_IN_A_BATCH = 900, 100


@dataclass
class Parcel:
    """`tries` counts only failures while the store works otherwise. An outage uses none up."""

    what: str
    send: Callable[[], Any]
    tries: float = 3


class Outbox:
    """Sends a sink's items from a thread of its own, and keeps them through an outage."""

    def __init__(self, sink: "MlflowSink") -> None:
        self._sink = sink
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._parcels: list[Parcel] = []
        self._last: Parcel | None = None
        self._wake, self._abandoned, self._last_sent = threading.Event(), threading.Event(), threading.Event()
        self.tried = threading.Event()  # set after the first attempt to open
        self.opened = self.failing = self.delivered = self._urgent = False
        self.progress_at = time.monotonic()
        self.thread = threading.Thread(target=self._work, name="outbox", daemon=True)

    def put(self, item: Any) -> None:
        if self.thread.is_alive():
            self._items.put(item)

    def close(self, last: Parcel, patience: Callable[[], float], urgent: bool = False) -> None:
        """Send what is left, then `last`. Give up once nothing has got through for `patience()` seconds.

        If it is `urgent`, or the wait is interrupted, the process may not live to send the rest, and `last` goes first.
        """
        self._last, self.progress_at = last, time.monotonic()
        self._urgent = urgent
        self._wake.set()
        try:
            while self.thread.is_alive() and time.monotonic() - self.progress_at < patience():
                time.sleep(0.02)  # an interrupted `join` takes the thread for dead
        except KeyboardInterrupt:
            self._urgent = True
            self._last_sent.wait(0 if self.failing else _URGENT_SECONDS)
            raise
        finally:
            self._abandoned.set()

    def _work(self) -> None:
        while not self._abandoned.is_set():
            self._wake.clear()
            try:
                if self._round():
                    self.delivered = True
                    return
                self.failing = False
            except Exception as error:
                self.failing = True
                self._sink.say_down(error)
                if _is_refusal(error):
                    return
            finally:
                self.tried.set()
            self._wake.wait(_RETRY_SECONDS if self._last is not None else _IDLE_SECONDS)

    def _round(self) -> bool:
        """Try everything once. True if the outbox is closed and empty."""
        if not self.opened:
            self._sink.open()
            self.opened, self.progress_at = True, time.monotonic()
        last = self._last  # read first, so that all that was put before it is sent before it
        self._parcels += self._sink.pack([self._items.get() for _ in range(self._items.qsize())])
        for parcel in list(self._parcels):
            if self._abandoned.is_set():
                return False
            if self._urgent:
                self._send_last()
            self._send(parcel)
        if last is None:
            return False
        self._send_last()
        return not self._parcels

    def _send_last(self) -> None:
        if self._last is not None and not self._last_sent.is_set():
            self._last.send()
            self._last_sent.set()

    def _send(self, parcel: Parcel) -> None:
        try:
            parcel.send()
        except Exception as error:
            self._sink.check()
            parcel.tries -= 1
            if parcel.tries > 0 and not _is_refusal(error):
                return
            self._sink.say_lost(parcel.what, error)
        self._parcels.remove(parcel)
        self.progress_at = time.monotonic()


def _user() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return "unknown"


def _milliseconds() -> int:
    return int(1000 * time.time())


def _first_line(error: Exception) -> str:
    return without_password(str(error)).partition("\n")[0][:160]


def _is_refusal(error: Exception) -> bool:
    """Would the same request always get this error?"""
    if isinstance(error, ImportError):
        return True
    from mlflow.exceptions import MlflowException

    # A proxy answers 404 while the server behind it restarts, and 408 and 429 ask for another try.
    return isinstance(error, MlflowException) and error.get_http_status_code() in (400, 401, 403)


class _ChildMetrics(NamedTuple):
    name: str
    params: dict[str, Any]
    event: Metrics


class MlflowSink:
    """Opens a new run, or `run_id` again. `uri` is as tracking.uri. Only `wait_until_open` and `close` wait."""

    def __init__(
        self,
        uri: str | None,
        experiment: str | None,
        name: str,
        run_id: str | None,
        say: Callable[[str], None],
        has_folder: bool = True,
    ) -> None:
        self._kept_in = "metrics.jsonl in the run folder" if has_folder else "memory until the run ends"
        self._elsewhere = " The run folder has them." if has_folder else ""
        self.uri, self.run_id, self.experiment_id = resolve(uri), run_id, ""
        self._experiment, self._name, self._say = experiment, name, say
        self._local, self._warned = self.uri.startswith("sqlite:"), False
        self._began, self._token = _milliseconds(), uuid.uuid4().hex
        self._client: Any = None
        self._lost: set[str] = set()
        self._children: dict[str, Any] | None = None if run_id else {}
        self._described: set[str] = set()  # the children whose parameters have been sent
        self._running_children: dict[str, dict[str, Any]] = {}  # with their parameters
        self._outbox = Outbox(self)
        self._outbox.thread.start()

    def wait_until_open(self) -> None:
        """Opening a local store is Python work that would slow the first steps. A server is barely waited for."""
        self._outbox.tried.wait(mlflow_store.CREATION_SECONDS if self._local else 5)

    def metrics(self, event: Metrics) -> None:
        self._outbox.put(event)

    def describe(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        self._outbox.put(Parcel("the options", lambda: self._log_description(self.run_id, params, tags), math.inf))

    def attach(self, path: Path) -> None:
        self._outbox.put(Parcel("the run's files", lambda: self._client.log_artifact(self.run_id, str(path))))

    def attach_model(self, folder: Path) -> None:
        """As `runs:/ID/model`. The folder must stay until `close` returns."""
        self._outbox.put(Parcel("the model", lambda: self._client.log_artifacts(self.run_id, str(folder), "model")))

    def child(self, name: str, params: dict[str, Any], metrics: list[Metrics], status: str = "FINISHED") -> None:
        """A finished run under this one. One of that name that an earlier process finished is left as it is."""
        self._outbox.put(Parcel("a child run", partial(self._log_child, name, params, metrics, status), math.inf))

    def child_metrics(self, name: str, params: dict[str, Any], event: Metrics) -> None:
        """For a run under this one, which starts with its first event and ends with this one."""
        self._running_children[name] = params
        self._outbox.put(_ChildMetrics(name, params, event))

    def close(self, status: str) -> bool:
        """Returns whether the store has got all that it would take."""
        ended, outbox, told = _milliseconds(), self._outbox, False
        for name, params in self._running_children.items():
            self.child(name, params, [], status)

        def patience() -> float:
            nonlocal told
            if self._local:
                return _SERVER_SECONDS if outbox.failing else mlflow_store.CREATION_SECONDS
            if not outbox.opened or status == "KILLED":
                return _SERVER_SECONDS
            if outbox.failing and not told:
                told = True
                self._say(f"Waiting up to {_OUTAGE_SECONDS:.0f} s for MLflow to answer again. Ctrl-C ends the wait.")
            return _OUTAGE_SECONDS

        last = Parcel("the status", lambda: self._client.set_terminated(self.run_id, status, ended))
        outbox.close(last, patience, urgent=status == "KILLED")
        if not outbox.delivered:
            self.say_down(TimeoutError("it is too slow"))
        return outbox.delivered

    def say_down(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._say(
                f"Warning: MLflow at {without_password(self.uri)} cannot be used ({_first_line(error)}). The metrics "
                f"are kept in {self._kept_in}, and are sent if it comes back."
            )

    def say_lost(self, what: str, error: Exception) -> None:
        if what not in self._lost:
            self._lost.add(what)
            self._say(f"Warning: MLflow did not take {what} ({_first_line(error)}).{self._elsewhere}")

    # The outbox calls the rest on its own thread.

    def open(self) -> None:
        """Called until it succeeds."""
        self._client = mlflow_store.connect(self.uri)
        if self.run_id is None or not self._reopen():
            self.experiment_id, note = mlflow_store.experiment(self._client, self._experiment)
            if note:
                self._say(note)
            self.run_id, self._children = self._new_run(), {}
        self._say(f"MLflow: {link(self.uri, self.experiment_id, self.run_id)}")

    def check(self) -> None:
        """Raises if nothing can be written at the moment."""
        self._client.set_tag(self.run_id, "mlflow.user", _user())

    def pack(self, items: list[Any]) -> list[Parcel]:
        """What has been put in the outbox, in as few requests as may be."""
        batches = _batches([item for item in items if isinstance(item, Metrics)])
        logs = [partial(self._client.log_batch, self.run_id, metrics=batch) for batch in batches]
        by_child: dict[str, list[_ChildMetrics]] = {}
        for item in items:
            if isinstance(item, _ChildMetrics):
                by_child.setdefault(item.name, []).append(item)
        for name, own in by_child.items():
            logs.append(partial(self._log_child, name, own[0].params, [item.event for item in own], None))
        return [Parcel("some metrics", log, math.inf) for log in logs] + [i for i in items if isinstance(i, Parcel)]

    def _reopen(self) -> bool:
        """False if the run is gone, as when it was deleted or its folder has moved to another store."""
        from mlflow.exceptions import MlflowException

        try:
            info = self._client.get_run(self.run_id).info
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        if info.lifecycle_stage != "active":
            return False
        self.experiment_id = info.experiment_id
        self._client.update_run(self.run_id, status="RUNNING")
        return True

    def _new_run(self) -> str:
        if self._outbox.failing:  # an earlier request may have got through without its answer
            for run in self._client.search_runs([self.experiment_id], f"tags.start_token = '{self._token}'"):
                return run.info.run_id
        tags = {"mlflow.user": _user(), "mlflow.source.name": Path(sys.argv[0]).name, "start_token": self._token}
        began = self._began if self._outbox.failing else None
        return self._client.create_run(self.experiment_id, began, tags, self._name).info.run_id

    def _log_description(self, run_id: str | None, params: dict[str, Any], tags: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        known = self._client.get_run(run_id).data.params  # a resumed run's cannot change
        new = [param for param in _params(params) if param.key not in known]
        self._client.log_batch(run_id, params=new, tags=[RunTag(safe_key(k), str(v)[:8000]) for k, v in tags.items()])

    def _log_child(self, name: str, params: dict[str, Any], metrics: list[Metrics], status: str | None) -> None:
        """With no `status`, it goes on running."""
        if self._children is None:
            self._children = self._find_children()
        if is_new := name not in self._children:
            tags = {"mlflow.parentRunId": self.run_id, "mlflow.user": _user()}
            self._children[name] = self._client.create_run(self.experiment_id, tags=tags, run_name=name).info
        if (info := self._children[name]).status != "RUNNING":
            return
        batches = _batches(metrics)
        if is_new and len(params) <= _PARAMS_IN_A_BATCH:  # a search has hundreds of children, so each request counts
            self._client.log_batch(info.run_id, batches.pop(0) if batches else [], _params(params))
        elif params and name not in self._described:
            self._log_description(info.run_id, params, {})
        self._described.add(name)
        for batch in batches:
            self._client.log_batch(info.run_id, metrics=batch)
        if status is not None:
            self._client.set_terminated(info.run_id, status)

    def _find_children(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        token = None
        while True:
            query = f"tags.`mlflow.parentRunId` = '{self.run_id}'"
            page = self._client.search_runs([self.experiment_id], query, page_token=token)
            found |= {run.info.run_name: run.info for run in page}
            if not (token := page.token):
                return found


def _params(values: dict[str, Any]) -> list[Any]:
    from mlflow.entities import Param

    return [Param(safe_key(name), str(value)[:6000]) for name, value in values.items()]


def _batches(events: Sequence[Metrics]) -> list[list[Any]]:
    from mlflow.entities import Metric

    metrics = [
        Metric(safe_key(name), value, int(event.time * 1000), event.step)
        for event in events
        for name, value in event.values.items()
    ]
    return [metrics[start : start + _METRICS_IN_A_BATCH] for start in range(0, len(metrics), _METRICS_IN_A_BATCH)]
