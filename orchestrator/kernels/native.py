"""Building and loading layers.c and adam.c. They are optional: without them, torch's own kernels run."""

import ctypes
import hashlib
import os
import shlex
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from orchestrator import fallbacks
from orchestrator.base.files import cache_folder, whole_file
from orchestrator.errors import StorageError
from orchestrator.watch import recording

_SOURCES = [Path(__file__).with_name(name) for name in ("layers.c", "adam.c")]
_HEADER = Path(__file__).with_name("vectors.h")
_FLAGS = ("-O2", "-mavx2", "-mfma", "-shared", "-fPIC")
_BUILD_SECONDS = 60
_BITS = {torch.float32: 32, torch.float64: 64}


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "bias")),
        *((name, c_int64) for name in ("weight_stride", "bias_stride", "weight_grad", "bias_grad")),
        *((name, c_int64) for name in ("in_", "out", "relu", "room")),
        ("dropout", c_double),
    )


class OpenMpPool(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("parallel", "thread", "threads"))


class Net(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        *((name, c_int64) for name in ("depth", "layers_stride", "members", "grad_stride", "inputs")),
        *((name, c_int64) for name in ("hidden_width", "widest", "most_weights")),
        ("pool", OpenMpPool),
    )


class AdamCall(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "first", "second", "options", "steps")),
        *((name, c_int64) for name in ("rows", "width", "stride", "columns", "steps_stride", "decoupled", "maximize")),
        ("pool", OpenMpPool),
        *((name, c_void_p) for name in ("grads", "active")),
    )


@cache
def thread_pool() -> OpenMpPool:
    """The OpenMP functions that torch itself calls. A second pool would spin on the cores that torch's needs."""
    try:
        own = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        functions = own.GOMP_parallel, own.omp_get_thread_num, own.omp_get_num_threads
    except (OSError, AttributeError):
        return OpenMpPool()
    return OpenMpPool(*(ctypes.cast(function, c_void_p).value for function in functions))


@cache
def use_one_thread_after_fork() -> None:
    """A forked process hangs when it starts OpenMP's threads again. Members that are too small to start them one by
    one do start them together, so a program that could fork with the loop could not with us.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def supported() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
@recording.paused()
def kernel(dtype: torch.dtype) -> Any:
    """The library for this dtype, with its functions `run` and `adam`, or None."""
    if dtype not in _BITS or not supported():
        return None
    wide = ["-mavx512f"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []
    try:
        library = _library([*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *wide, f"-DBITS={_BITS[dtype]}"])
    except (OSError, ValueError, StorageError, subprocess.SubprocessError) as error:
        if os.environ.get("CC") != "false":  # which turns the kernel off on purpose
            cause = fallbacks.first_line(error)
            fallbacks.report(f"Torch's operators run in place of the C kernel, which could not be built: {cause}.")
        return None
    library.adam.argtypes, library.adam.restype = (c_void_p, c_int, c_void_p, c_void_p), None
    rows = c_void_p, c_int64, c_int64
    library.run.argtypes = c_void_p, c_int, c_int, c_void_p, c_int64, *rows, *rows, *[c_void_p] * 5
    return library


def _library(command: list[str]) -> ctypes.CDLL:
    sources = b"".join(path.read_bytes() for path in (*_SOURCES, _HEADER))
    name = f"layers-{hashlib.sha256(sources + repr(command).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError, StorageError):  # no home, or one that is read-only or not executable
        kept = cache_folder() / name
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_ours_alone(kept.parent):
            return ctypes.CDLL(str(kept)) if _is_whole(kept) else _built(command, kept)
    with tempfile.TemporaryDirectory() as folder:
        return _built(command, Path(folder, name))


def _is_ours_alone(path: Path) -> bool:
    """What is loaded from the cache runs as this user, so nobody else may have been able to write it."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH


def _is_whole(path: Path) -> bool:
    """Loading a library that was cut short would crash the process, so each ends with its own digest."""
    content = path.read_bytes() if path.exists() and _is_ours_alone(path) else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _built(command: list[str], path: Path) -> ctypes.CDLL:
    with whole_file(path) as temporary:
        command = [*command, *map(str, _SOURCES), "-o", str(temporary), "-lm"]
        subprocess.run(command, capture_output=True, check=True, timeout=_BUILD_SECONDS)
        content = temporary.read_bytes()
        temporary.write_bytes(content + hashlib.sha256(content).digest())
    return ctypes.CDLL(str(path))
