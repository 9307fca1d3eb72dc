"""Starting, joining and stopping Ray."""

import itertools
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator.base.process import environment
from orchestrator.cluster.startup import keeping_signals, load_ray, own_code, private_settings
from orchestrator.compat.ray_jobs import submitted_job
from orchestrator.compat.signals import before_exit
from orchestrator.errors import PlacementError
from orchestrator.fallbacks import first_line

_OBJECT_STORE_BYTES = 512 << 20  # steps do not use it, and what does not fit goes to disk
_SHUTDOWN_SECONDS = 8.0
_START_ATTEMPTS, _SILENT_SECONDS = 3, 10.0
PRIVATE = "local"  # as an address, in Ray's own convention


@dataclass(frozen=True)
class Session:
    dashboard: str | None = None  # HOST:PORT
    token_hint: str | None = "ray get-auth-token"  # the command that prints the dashboard's token, if it wants one
    raylet: psutil.Process | None = None  # this node's, where it is known
    gcs: psutil.Process | None = None  # of a private Ray

    @property
    def link(self) -> str:
        token = f"  (it asks for the token that this prints: {self.token_hint})" if self.token_hint else ""
        return f"Ray dashboard: http://{self.dashboard}/#/actors{token}"


_current: Session | None = None
_started = ExitStack()  # ends it
_idle: tuple[Any, ...] | None = None  # what a private Ray was started with, while no block uses it
_family: set[psutil.Process] = set()  # of a private Ray


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def current() -> Session:
    """A Ray that the user has started has no details."""
    return _current or Session()


def dead_process() -> str | None:
    """One of Ray's own without which this process's calls to Ray neither work nor fail."""
    vital = {"node process (the raylet)": current().raylet, "control store (the GCS)": current().gcs}
    return next((name for name, process in vital.items() if process is not None and not _alive(process)), None)


def cluster_address(asked: str | None) -> str | None:
    """The cluster to join: the one asked for, else that of RAY_ADDRESS. None means a private Ray."""
    if asked is not None:
        return None if asked == PRIVATE else asked
    # With a scheme, the variable is for the job client or Ray Client, on a machine that is no node of the cluster.
    inherited = os.environ.get("RAY_ADDRESS", "")
    return None if inherited in ("", PRIVATE) or "://" in inherited else inherited


def require_support() -> None:
    if sys.platform == "win32":
        raise PlacementError(
            "Workers cannot run on Windows: their connections need unix sockets, poll and POSIX signals. "
            'Use the "local" placement, or run under WSL 2.'
        )


def within(seconds: float, action: Callable[[], object]) -> bool:
    """Do something with Ray that has no deadline of its own. False if it has not returned in time, or has raised."""
    done: list[object] = []

    def attempt() -> None:
        with suppress(Exception):
            done.append(action())

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return bool(done)


def _own_raylet() -> psutil.Process | None:
    node = f"--node_id={load_ray().get_runtime_context().get_node_id()}"
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == "raylet" and node in process.cmdline():
                return process
    return None


@contextmanager
def _saying_that_it_waits() -> Iterator[None]:
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(_SILENT_SECONDS):
            waited, load = time.monotonic() - began, psutil.getloadavg()[0]
            print(f"Waiting for Ray to start: {waited:.0f} s so far, at a load of {load:.1f}.", file=sys.stderr)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _start(folder: Path, home: Path, **options: Any) -> Any:
    """Start a private Ray, again if it fails. On a busy machine one of its processes is often too late for another."""
    from orchestrator.compat import ray_internals

    for attempt in itertools.count(1):
        others = set(psutil.Process().children())
        try:
            try:
                # Ray opens its folder to every user, so it gets one inside ours.
                with keeping_signals(), environment({"HOME": str(home)}):
                    return ray_internals.start_in(str(folder / str(attempt)), **options)
            finally:
                _family.update(_with_descendants(set(psutil.Process().children()) - others))
        except PlacementError:
            raise
        except Exception as error:  # Ray raises a bare Exception when a node is late
            if attempt == _START_ATTEMPTS:
                raise PlacementError(
                    f"Ray did not start: {first_line(error)}. It was tried {attempt} times. That happens on a machine "
                    f"that is overloaded, or short of memory or of space in {folder.parent}. Try again later, or use "
                    'the "local" placement.'
                ) from error
            print(f"Ray did not start ({first_line(error)}). Trying again.", file=sys.stderr)
            _shut_down()


@contextmanager
def _private(cpus: int, gpus: int | None, dashboard: bool) -> Iterator[Session]:
    with private_settings() as (folder, home), ExitStack() as stack:
        stack.callback(_shut_down)
        with _saying_that_it_waits():
            context = _start(
                folder,
                home,
                address=PRIVATE,
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=dashboard,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
        token = os.environ.get("RAY_AUTH_TOKEN_PATH") if os.environ.get("RAY_AUTH_MODE") == "token" else None
        _list_metrics_ports(Path(token).parent if token else Path.home() / ".ray", stack)
        named = {process.name(): process for process in _family if _alive(process)}
        hint = token and f"cat {token}"
        yield Session(context.dashboard_url, hint, named.get("raylet"), named.get("gcs_server"))


def _list_metrics_ports(folder: Path, stack: ExitStack) -> None:
    """Where dashboards/prometheus.yml looks."""
    targets = folder / "orchestrator" / f"{os.getpid()}.json"
    with suppress(OSError):
        targets.parent.mkdir(parents=True, exist_ok=True)
        ports = [node["MetricsExportPort"] for node in load_ray().nodes()]
        targets.write_text(json.dumps([{"targets": [f"127.0.0.1:{port}" for port in ports]}]))
        stack.callback(targets.unlink, missing_ok=True)


def note_processes() -> None:
    """Look for a private Ray's new processes. If its raylet dies, they can no longer be found through it."""
    _family.update(_with_descendants(_family))
    _family.difference_update([process for process in _family if not _alive(process)])


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            family |= set(process.children(recursive=True))
    return family


def _shut_down() -> None:
    from orchestrator.compat import ray_internals

    family = _with_descendants(_family)
    _family.clear()
    if is_running() and not any(map(_alive, family)):
        return  # the user has ended ours, and started another
    within(_SHUTDOWN_SECONDS / 2, ray_internals.stop_listening)
    # Ray would ask each process in turn to end, and wait; they block that signal and hold nothing worth saving.
    killer = threading.Timer(0.3, _kill, [family])
    killer.start()
    _leave()
    killer.join()
    psutil.wait_procs([process for process in family if _alive(process)], timeout=1)


def _leave() -> None:
    from orchestrator.compat import ray_internals

    if not within(_SHUTDOWN_SECONDS, load_ray().shutdown):
        ray_internals.forget_session()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill(processes: set[psutil.Process]) -> None:
    for process in _with_descendants(processes):
        with suppress(psutil.Error):
            process.kill()


def _modules_to_ship() -> list[str]:
    """Our own code, after the `py_modules` of a submitted job. What came with the job is on every node already."""
    of_job = (submitted_job().get("runtime_env") or {}).get("py_modules") or []
    return [*of_job, *(path for path in own_code() if "runtime_resources" not in Path(path).parts)]


@contextmanager
def _joined(address: str) -> Iterator[Session]:
    ray = load_ray()
    remedy = "Give the HOST:PORT that `ray start --head` printed, and run this on one of the cluster's nodes"
    if "://" in address:
        raise PlacementError(f"{address} is an address for Ray's clients. {remedy}, as `ray job submit` does.")
    try:
        with keeping_signals(), environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
            modules = _modules_to_ship()
            runtime_env = {"py_modules": modules} if modules else None
            context = ray.init(address=address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except PlacementError:
        raise
    except Exception as error:
        raise PlacementError(
            f"Could not join the Ray cluster at {address}: {first_line(error)}. {remedy}. "
            f"For a private Ray, set placement.address={PRIVATE}."
        ) from error
    try:
        hint = "ray get-auth-token" if os.environ.get("RAY_AUTH_MODE") != "disabled" else None
        yield Session(context.dashboard_url, hint, _own_raylet())
    finally:
        _leave()


@contextmanager
def session(address: str | None, *, cpus: int, gpus: int | None = None, dashboard: bool = True) -> Iterator[Session]:
    """Ray for the length of the block: the one that is running, the cluster that `address` means, or a private one.

    A private one then stays, for the next block that asks for the same, until `release` or the end of the process.
    """
    global _current, _idle
    require_support()
    asked = cluster_address(address), cpus, gpus, dashboard
    if _idle != asked or not is_running() or dead_process():
        release()
        if is_running():
            yield current()
            return
        _current = _started.enter_context(_joined(asked[0]) if asked[0] else _private(cpus, gpus, dashboard))
        before_exit(release)
    _idle, stays = None, False
    try:
        yield current()
        stays = asked[0] is None
    finally:
        _idle = asked
        if not stays:
            release()


def release() -> None:
    """End a Ray that was started here, unless a block is using it."""
    global _current, _idle
    if _idle is not None:
        _current = _idle = None
        _started.close()
