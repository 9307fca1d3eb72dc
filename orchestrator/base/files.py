"""Writing a file so that it is either whole or absent."""

import json
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import StorageError

PARTIAL = ".partial-"


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block ends normally."""
    temporary = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        if temporary.stat().st_mode != mode:  # safetensors puts a private file in its place, whatever the umask
            temporary.chmod(mode)
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. Earlier files are intact. "
            "Free some space or choose another folder."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes out of it."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StorageError(
            f"Another run is using {folder}. Wait for it to end, or choose another output_dir."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from error
    try:
        yield
    finally:
        lock.release()


def workplace() -> Path:
    """Where results go by default: the working directory, unless that is a Ray job's, which Ray deletes."""
    return Path.home() / "orchestrator" if "runtime_resources" in Path.cwd().parts else Path()


def new_run_folder(kind: str = "") -> Path:
    return workplace() / "runs" / f"{kind}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "orchestrator"


def write_json(path: Path, value: Any) -> None:
    """Strict JSON: a number that is not finite is written as null."""
    with whole_file(path) as temporary:
        temporary.write_text(json.dumps(_finite(value), indent=1) + "\n", encoding="utf-8")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
