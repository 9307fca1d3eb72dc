"""Building and loading layers.c. It is optional: where it cannot be had, chains run as batched matrix products."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from orchestrator.errors import StorageError
from orchestrator.files import whole_file

_SOURCE = Path(__file__).with_name("layers.c")
_FLAGS = ("-O2", "-mavx2", "-mfma", "-shared", "-fPIC")
_BUILD_SECONDS = 60
_BITS = {torch.float32: 32, torch.float64: 64}


class Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "bias")),
        *(
            (name, c_int64)
            for name in ("weight_stride", "bias_stride", "weight_grad", "bias_grad", "in_", "out", "relu")
        ),
    )


class Net(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        *((name, c_int64) for name in ("depth", "members", "grad_stride", "hidden_width", "widest", "most_weights")),
        *((name, c_void_p) for name in ("parallel", "thread", "threads")),
    )


@cache
def thread_pool() -> tuple[int | None, ...]:
    """The OpenMP functions that torch itself calls. A second pool would spin on the cores that torch's needs."""
    try:
        own = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        functions = own.GOMP_parallel, own.omp_get_thread_num, own.omp_get_num_threads
    except (OSError, AttributeError):
        return None, None, None
    return tuple(ctypes.cast(function, c_void_p).value for function in functions)


def supported() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def kernel(dtype: torch.dtype) -> Any:
    """The function `run` for this dtype, or None."""
    if dtype not in _BITS or not supported():
        return None
    try:
        run = _library([*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, f"-DBITS={_BITS[dtype]}"]).run
    except (OSError, ValueError, StorageError, subprocess.SubprocessError):
        return None
    run.argtypes = c_void_p, c_int, c_int, c_void_p, c_int64, c_void_p, c_int64, c_int64, *[c_void_p] * 4
    return run


def _library(command: list[str]) -> ctypes.CDLL:
    name = f"layers-{hashlib.sha256(_SOURCE.read_bytes() + repr(command).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError, StorageError):  # no home, or one that is read-only or not executable
        kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "orchestrator" / name
        with suppress(OSError):
            return ctypes.CDLL(str(kept))
        return _built(command, kept)
    with tempfile.TemporaryDirectory() as folder:
        return _built(command, Path(folder, name))


def _built(command: list[str], path: Path) -> ctypes.CDLL:
    with whole_file(path) as temporary:
        subprocess.run([*command, _SOURCE, "-o", temporary], capture_output=True, check=True, timeout=_BUILD_SECONDS)
    return ctypes.CDLL(str(path))
