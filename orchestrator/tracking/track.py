"""`orc.track`: an MLflow run for a loop of the user's own."""

import operator
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from orchestrator.base import trees
from orchestrator.base.files import cache_folder
from orchestrator.errors import InputError, one_of
from orchestrator.tracking import console, hardware
from orchestrator.tracking.events import Metrics, note_in
from orchestrator.tracking.mlflow_sink import MlflowSink

_REPORT_SECONDS = 2.0
_MOST_MEMBERS = 10_000
Member = tuple[str, dict[str, Any]]  # a child run's name and parameters


Tracking = Mapping[str, Any]  # `enabled`, `uri` and `experiment`


class Enclosing(NamedTuple):
    """A run of `orc.map`, which takes what `orc.track` logs inside it. Its own thread samples the hardware."""

    metrics: Callable[[Metrics], None]
    describe: Callable[[dict[str, Any]], None]
    run_id: None = None

    def child(self, name: str, params: dict[str, Any], metrics: list[Metrics], status: str) -> None:
        for event in metrics:
            self.metrics(Metrics(event.step, {f"{key}/{name}": value for key, value in event.values.items()}))


enclosing: list[Enclosing] = []


class Run:
    """What `orc.track` gives."""

    def __init__(
        self, sink: MlflowSink | Enclosing | None, members: list[Member] | None, journal: Path | None = None
    ) -> None:
        self._sink, self._members, self._journal = sink, members, journal
        self._gauge = hardware.Gauge()
        self._step = self._rows = 0
        self._reported = self._logged = time.monotonic()
        self._has_logged, self._described = False, False
        self._sample_hardware()  # the use of the processor is a difference between two samples

    @property
    def run_id(self) -> str | None:
        """MLflow's. None if tracking is off, or the store has not been reached yet."""
        return None if self._sink is None else self._sink.run_id

    def log(self, step: int, rows: int | None = None, **metrics: Any) -> None:
        """Log numbers, tensors or arrays. One with M values goes to the members' runs, and its mean to this one.

        Args:
            step: where they go on the x axis.
            rows: how many were processed since the previous call, for the throughput.
            **metrics: by name. A NaN is logged as it is, and makes the mean NaN.
        """
        if not hasattr(step, "__index__") or not (rows is None or hasattr(rows, "__index__")):
            raise InputError(f"step and rows must be whole numbers, not {step!r:.40} and {rows!r:.40}.")
        arrays = {name: self._checked(name, value) for name, value in metrics.items()}
        self._step, self._logged, self._has_logged = operator.index(step), time.monotonic(), True
        self._rows += operator.index(rows or 0)
        if self._sink is None:
            return
        values = {name: array.tolist() for name, array in arrays.items()}
        if self._journal is not None:
            note_in(self._journal, step=self._step, time=time.time(), values=values)
        columns = {name: values.pop(name) for name, array in arrays.items() if array.ndim}
        means = {f"{name}_mean": sum(column) / len(column) for name, column in columns.items()}
        self._sink.metrics(Metrics(self._step, means | values))
        for (name, params), row in zip(self._members or (), zip(*columns.values())):
            event = Metrics(self._step, dict(zip(columns, row)))
            self._sink.child(name, {} if self._described else params, [event], "RUNNING")
        self._described |= bool(columns)
        if self._logged - self._reported >= _REPORT_SECONDS:
            self.report()

    def _checked(self, name: str, value: Any) -> np.ndarray:
        try:
            array = np.array(trees.map_tensors(torch.Tensor.tolist, value))
        except (ValueError, RuntimeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf" or array.ndim > 1:
            given = f"has shape {array.shape}" if array.ndim > 1 else f"is {value!r:.40}"
            raise InputError(f"The metric `{name}` must be a number, or one for each member, but it {given}.")
        if array.shape == (1,) and len(self._members or ()) != 1:
            array = array.reshape(())
        if array.ndim and self._members is None:
            self._members = _members(len(array))
        if array.ndim and len(array) != len(self._members or ()):
            raise InputError(f"The metric `{name}` has {len(array)} values, for {len(self._members or ())} members.")
        return array.astype(float)

    def _sample_hardware(self) -> dict[str, float]:
        if not isinstance(self._sink, MlflowSink):
            return {}
        workers = [sample for site in list(hardware.WORKERS) for sample in site.usage()]
        samples = {f"worker_{n}": sample for n, sample in enumerate(workers)}
        return self._gauge.metrics({"coordinator": hardware.usage(hardware.device_in_use())} | samples)

    def report(self) -> None:
        """Log the throughput and the use of the hardware since the previous report. `log` does that every 2 s."""
        if self._sink is None or not self._has_logged:
            return
        values, seconds = self._sample_hardware(), self._logged - self._reported
        if self._rows and seconds > 0:
            values["throughput/samples_per_second"] = self._rows / seconds
        self._sink.metrics(Metrics(self._step, values))
        self._reported, self._rows, self._has_logged = self._logged, 0, False


def _plain(params: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): trees.map_tensors(torch.Tensor.tolist, value) for name, value in params.items()}


def _members(members: Any) -> list[Member]:
    members = members.tolist() if hasattr(members, "tolist") else members
    count = members if isinstance(members, int) else len(members) if hasattr(members, "__len__") else 0
    if isinstance(members, str) or not 0 < count <= _MOST_MEMBERS:
        raise InputError(
            f"members must be a count from 1 to {_MOST_MEMBERS:,}, a container, or a list with a name or a dict of "
            f"parameters for each member, not {members!r:.60}."
        )
    given = range(count) if isinstance(members, int) else members.keys() if hasattr(members, "keys") else members
    found: list[Member] = []
    for i, one in enumerate(given):
        label = i if isinstance(one, Mapping | torch.nn.Module) else f"{one:g}" if isinstance(one, float) else one
        name = one if isinstance(one, str) and not one.isdigit() else f"member {label}"
        found.append((name, _plain(one) if isinstance(one, Mapping) else {}))
    if len({name for name, _ in found}) < count:
        raise InputError("Two of the members have the same name. Give each its own.")
    return found


@contextmanager
def track(name: str, members: Any = None, **tracking: Any) -> Iterator[Run]:
    """An MLflow run for your own loop, with its throughput and use of the hardware, and a child run for each member.

    A store that is slow or down does not hold the loop up. The run is FAILED if the block raises, and KILLED on Ctrl-C.
    It goes under a run that you have open in MLflow. Inside `orc.map`, it logs to that config's run.

    Args:
        name: of the run.
        members: their number, their container, or for each a name or a dict of parameters. With none, they are
            numbered when a metric first has several values.
        **tracking: `uri`, `experiment` and `enabled`, as for the commands, and `params`, a dict for the run itself.

    Examples:
        >>> with orc.track("seeds", members=3, enabled=False) as run:
        ...     for step in range(10):
        ...         run.log(step, rows=96, loss=torch.rand(3))
    """
    params = _plain(tracking.pop("params", None) or {})
    children = None if members is None else _members(members)
    with ExitStack() as stack:
        if not is_enabled(name, tracking):
            run = Run(None, children)
        elif enclosing:
            enclosing[-1].describe(params)
            run = Run(enclosing[-1], children)
        else:
            cache_folder().mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="track-", dir=cache_folder()))
            sink = stack.enter_context(tracked(name, tracking, folder, delivered=lambda: shutil.rmtree(folder)))
            sink.describe(params, {})
            sink.wait_until_open()
            run = Run(sink, children, folder / "metrics.jsonl")
        stack.callback(run.report)
        yield run


def is_enabled(name: str, tracking: Tracking) -> bool:
    """Raises if the name or an option cannot be used."""
    for option in tracking:
        one_of("tracking option", option, ("enabled", "uri", "experiment"))
    if not isinstance(name, str) or not name:
        raise InputError(f"The run needs a name, not {name!r:.40}.")
    return tracking.get("enabled", True)


@contextmanager
def tracked(
    name: str, tracking: Tracking, folder: Path, run_id: str | None = None, delivered: Callable[[], None] = lambda: None
) -> Iterator[MlflowSink]:
    """An MLflow run whose status says how the block has ended. `delivered` is called if MLflow has got everything."""
    uri, status = tracking.get("uri"), "FAILED"
    sink = MlflowSink(uri and os.fspath(uri), tracking.get("experiment"), name, run_id, console.say, folder)
    try:
        yield sink
        status = "FINISHED"
    except SystemExit as stop:
        status = "FAILED" if stop.code else "FINISHED"
        raise
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        sink.describe({}, {f"environment.{key}": value for key, value in hardware.description().items()})
        if sink.close(status) and not sink.lost:
            delivered()
