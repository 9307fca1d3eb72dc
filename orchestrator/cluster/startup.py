"""The settings under which Ray is started or joined.

A plain `ray.init()` listens on every interface, and its dashboard probes cloud-metadata addresses unless HOME holds
`ray_bootstrap_config.yaml`. Every start goes through `private_settings`, which prevents both.
"""

import os
import secrets
import shutil
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.base.process import PACKAGE, environment, users_modules
from orchestrator.compat.ray_jobs import JOB_CONFIG
from orchestrator.errors import PlacementError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def load_ray() -> Any:
    os.environ.update(_QUIET)
    import ray

    return ray


@contextmanager
def keeping_signals() -> Iterator[None]:
    """For `ray.init`. The caller's handlers stay, and Ray's processes start with the signals blocked.

    So a signal to the whole process group leaves the actors time to write a checkpoint.
    """
    from orchestrator.compat import ray_internals

    if threading.current_thread() is not threading.main_thread():
        raise PlacementError("Ray can be started only on the main thread. Enter orc.place there.")
    handler, started = signal.getsignal(signal.SIGTERM), threading.Event()
    # Children inherit this thread's mask. A signal still has to reach Python, through a thread that does not block it.
    threading.Thread(target=started.wait, daemon=True).start()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in _STOP_SIGNALS])
    try:
        with ray_internals.leaving_sigterm_alone(), environment({"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}):
            yield
    finally:
        started.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)  # older Rays' C++ replaces it
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 18 else "/tmp")  # its sockets need short paths
    _sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=f"orc-{os.getpid()}-", dir=parent))
    try:
        (folder / "home").mkdir()
        (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}\n")
        load_ray()
        from orchestrator.compat import ray_internals

        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # by default any other process comes before a step
            "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo"),
            "PYTHONUSERBASE": site.getuserbase(),
            # Inside a submitted job, these would tie the private Ray to that job's cluster and its files.
            "RAY_ADDRESS": None,
            JOB_CONFIG: None,
        }
        # This process's Ray has read the mode already. Its nodes must agree with it.
        if os.environ.get("RAY_AUTH_MODE", "token").lower() == "token" and ray_internals.has_tokens():
            settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(_token(folder))}
        with environment(settings), ray_internals.loopback_only():
            yield folder, folder / "home"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def own_code() -> list[str]:
    """This package, and the user's modules and packages: other nodes have neither."""
    tops = (root / Path(str(module.__file__)).relative_to(root).parts[0] for module, root in users_modules().items())
    return sorted(set(map(str, [PACKAGE, *tops])))
