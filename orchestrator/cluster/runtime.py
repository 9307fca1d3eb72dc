"""Starting, joining and stopping Ray.

A plain `ray.init()` listens on every interface, and its dashboard probes cloud-metadata addresses unless HOME holds
`ray_bootstrap_config.yaml`. Every start goes through `private_settings`, which prevents both.
"""

import json
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import PlacementError

_OBJECT_STORE_BYTES = 512 << 20  # steps do not use it, and what does not fit goes to disk
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


@dataclass(frozen=True)
class Session:
    dashboard: str | None = None
    token_hint: str = "ray get-auth-token"


_current: Session | None = None


def load_ray() -> Any:
    os.environ.update(_QUIET)
    import ray

    return ray


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray's processes inherit blocked signals, so a signal to the whole group leaves us time to checkpoint."""
    if threading.current_thread() is not threading.main_thread():
        raise PlacementError("Ray can be started only on the main thread. Enter orc.place there.")
    handler, block = signal.getsignal(signal.SIGTERM), getattr(signal, "pthread_sigmask", lambda *_: ())
    before = block(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
        block(signal.SIG_SETMASK, before)


def _token(folder: Path) -> Path:
    """The user's Ray token, made if there is none; in `folder` if HOME cannot be written."""
    usual = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    for path in (usual, folder / "auth_token"):
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (
                suppress(FileExistsError),
                open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
            ):
                file.write(secrets.token_hex(32))
            return path
    raise PlacementError(f"Could not write a Ray token to {usual} or {folder}. Make one of them writable.")


def _sweep(parent: Path) -> None:
    """Remove the folders of runs that were killed before they could."""
    for folder in parent.glob("orc-*-*"):
        pid = folder.name.split("-")[1]
        if (
            pid.isdigit()
            and not psutil.pid_exists(int(pid))
            and (folder / "home" / "ray_bootstrap_config.yaml").exists()
        ):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def private_settings() -> Iterator[tuple[Path, Path]]:
    """Settings under which Ray stays on this machine. Yields its private folder, and the HOME to start it with."""
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp")  # its sockets need short paths
    _sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=f"orc-{os.getpid()}-", dir=parent))
    (folder / "home").mkdir()
    (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}\n")
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # by default any other process comes before a step
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(_token(folder)),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    try:
        with _environment(settings):
            constants = load_ray()._private.ray_constants  # read at import, which may have been before this
            constants.ENABLE_RAY_CLUSTER, before = False, constants.ENABLE_RAY_CLUSTER
            try:
                yield folder, folder / "home"
            finally:
                constants.ENABLE_RAY_CLUSTER = before
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _local(cpus: int, gpus: int | None, dashboard: bool) -> Iterator[Session]:
    load_ray()
    with private_settings() as (folder, home):
        ray, others = load_ray(), set(psutil.Process().children())
        started: set[psutil.Process] = set()
        targets = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).with_name("orchestrator") / f"{os.getpid()}.json"
        try:
            with _keeping_signals(), _environment({"HOME": str(home)}):
                try:
                    context = ray.init(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=gpus,
                        include_dashboard=dashboard,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        logging_level=logging.ERROR,
                        _temp_dir=str(folder),
                    )
                finally:
                    started = set(psutil.Process().children()) - others
            with suppress(OSError):  # where dashboards/prometheus.yml looks
                targets.parent.mkdir(exist_ok=True)
                ports = [node["MetricsExportPort"] for node in ray.nodes()]
                targets.write_text(json.dumps([{"targets": [f"127.0.0.1:{port}" for port in ports]}]))
            url = context.dashboard_url
            yield Session(f"http://{url}" if url else None, f"cat {os.environ['RAY_AUTH_TOKEN_PATH']}")
        finally:
            with suppress(OSError):
                targets.unlink()
            _shut_down(started)


def _shut_down(started: set[psutil.Process]) -> None:
    family = set(started)
    for process in started:
        with suppress(psutil.Error):
            family |= set(process.children(recursive=True))
    ray = load_ray()
    ray._private.worker.disconnect()
    # Ray would ask each process in turn to end, and wait; they block that signal and hold nothing worth saving.
    killer = threading.Timer(0.3, _kill, [family])
    killer.start()
    ray.shutdown()
    killer.join()
    psutil.wait_procs([process for process in family if _alive(process)], timeout=1)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _own_code() -> list[str]:
    """This package, and the loaded modules that are not installed: other nodes have neither."""
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    found = {str(Path(__file__).parents[1])}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith("__") or not isinstance(file, str) or file.startswith(installed) or not os.path.isabs(file):
            continue
        parts = name.split(".") + (["__init__"] if Path(file).stem == "__init__" else [])
        if Path(file).suffix == ".py" and list(Path(file).with_suffix("").parts[-len(parts) :]) == parts:
            found.add(file if len(parts) == 1 else str(Path(file).parents[len(parts) - 2]))
    return sorted(found)


@contextmanager
def _joined(address: str) -> Iterator[Session]:
    ray = load_ray()
    try:
        with _keeping_signals():
            context = ray.init(address=address, runtime_env={"py_modules": _own_code()}, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise PlacementError(
            f"Could not join the Ray cluster at {address}: {error} Give the HOST:PORT that `ray start --head` printed, "
            "and run this on one of the cluster's nodes."
        ) from error
    try:
        yield Session(f"http://{context.dashboard_url}" if context.dashboard_url else None)
    finally:
        ray.shutdown()


@contextmanager
def session(address: str | None, *, cpus: int, gpus: int | None = None, dashboard: bool = True) -> Iterator[Session]:
    """Ray for the length of the block: the one that is running, the cluster at `address`, or a private one."""
    global _current
    if is_running():
        yield _current or Session()
        return
    with ExitStack() as stack:
        _current = stack.enter_context(_joined(address) if address else _local(cpus, gpus, dashboard))
        try:
            yield _current
        finally:
            _current = None
