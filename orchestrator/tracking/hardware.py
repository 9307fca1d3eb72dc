"""What this process has been granted, and how much of it is in use."""

import math
import os
import platform
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from orchestrator.base import devices

MB = 1 << 20
_CGROUP = Path("/sys/fs/cgroup")
_EXCLUSIVE_PROCESS = 3  # NVML's number for that mode
_reported: set[str] = set()


def _limits(root: Path, *names: str) -> list[list[str]]:
    """The words of these files, for this process's cgroup and each one above it that has them all."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2].lstrip("/"))
    found = []
    for folder in (own, *own.parents):
        with suppress(OSError):
            found.append([word for name in names for word in (root / folder / name).read_text().split()])
    return found


def granted_cpus(root: Path = _CGROUP) -> int:
    """The least of the cores present, the affinity mask, the cgroup quota and SLURM's allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdigit():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    for quota, period in _limits(root, "cpu.max") + _limits(root / "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def _installed_memory() -> int:
    if hasattr(os, "sysconf"):  # the GPU benchmarks run without psutil
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    import psutil

    return psutil.virtual_memory().total


def granted_memory(root: Path = _CGROUP) -> int:
    found = _limits(root, "memory.max") + _limits(root / "memory", "memory.limit_in_bytes")
    return min([_installed_memory(), *(int(limit) for (limit,) in found if limit.isdigit())])


@cache
def _cuda_problem() -> str | None:
    """Why torch cannot use the GPUs that it can count.

    Torch counts GPUs with NVML, which works with any driver. Only starting CUDA shows a driver that is too old.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own account of it, which comes again in the error
        if not torch.cuda.device_count():
            return None
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            cause = " ".join(str(error).split()).partition(" Please ")[0][:300].rstrip(".")
            return (
                f"A GPU is there, but torch {torch.__version__} cannot use it, so this runs on the CPU: {cause}. "
                "Update the NVIDIA driver, or install a build of torch for the CUDA version that nvidia-smi shows."
            )
    return None


def usable_device(say: Callable[[str], None] | None = None) -> torch.device:
    """The GPU if torch can use one, else the CPU. A GPU that it cannot use is reported, once, to `say` or stderr."""
    if (problem := _cuda_problem()) is None:
        return devices.gpu() if torch.cuda.device_count() else torch.device("cpu")
    if problem not in _reported:
        _reported.add(problem)
        (say or partial(print, file=sys.stderr))(problem)
    return torch.device("cpu")


def gpus() -> list[tuple[int, float, str]]:
    """Memory, relative speed and name of each usable GPU. Speed is from the data sheet, so that a plan repeats."""
    count = 0 if _cuda_problem() else torch.cuda.device_count()
    found = [torch.cuda.get_device_properties(n) for n in range(count)]
    return [(p.total_memory, p.multi_processor_count * getattr(p, "clock_rate", 1e6) / 1e8, p.name) for p in found]


def gpu_uuid(device: torch.device) -> str | None:
    """What names a GPU in every process, as its number does not. None for any other device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _ask_nvml(uuid: str | None, *questions: str) -> list[Any]:
    """The answers of those `nvmlDeviceGet` functions, or None for each that this GPU or its driver does not have.

    NVML numbers devices its own way, so it is asked by UUID.
    """
    import pynvml

    answers: list[Any] = [None] * len(questions)
    with suppress(pynvml.NVMLError), ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        for n, question in enumerate(questions):
            with suppress(pynvml.NVMLError):
                answers[n] = getattr(pynvml, f"nvmlDeviceGet{question}")(handle)
    return answers


def admits_one_process(index: int) -> bool:
    """Is this GPU in exclusive-process mode? Under MPS it admits many even so."""
    has_mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    return not has_mps and _ask_nvml(gpu_uuid(devices.gpu(index)), "ComputeMode") == [_EXCLUSIVE_PROCESS]


def device_in_use() -> torch.device:
    """The GPU on which this process holds the most memory, or else the CPU. It does not start CUDA."""
    held = (
        list(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) if torch.cuda.is_initialized() else []
    )
    return devices.gpu(held.index(max(held))) if any(held) else torch.device("cpu")


def flushes_denormals() -> bool:
    return (torch.tensor(1e-38, dtype=torch.float32, device="cpu") / 100).item() == 0


def description() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform(), "cpus": str(granted_cpus())}
    found["memory_gb"] = f"{granted_memory() / MB / 1024:.0f}"
    found["gpus"] = ", ".join(name for *_, name in gpus()) if torch.cuda.is_initialized() else "none"
    for package in ("orchestrator", "torch", "ray", "mlflow"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def usage(device: torch.device) -> dict[str, Any]:
    """A sample of this process. `gpu` is there only if it uses one."""
    import psutil

    sample: dict[str, Any] = {"memory_mb": psutil.Process().memory_info().rss / MB, "cpu_seconds": time.process_time()}
    if device.type == "cuda":
        sample["gpu_memory_mb"] = torch.cuda.memory_allocated(device) / MB
        sample["gpu"] = gpu_usage(str(gpu_uuid(device)))
    return sample


WORKERS = weakref.WeakSet[Any]()  # the placements of this process, whose `usage()` has a sample for each worker


class Gauge:
    """Turns samples of `usage`, by process, into metrics."""

    def __init__(self) -> None:
        self._cpu: dict[str, tuple[float, float]] = {}
        self._gpus: dict[str, int] = {}

    def metrics(self, samples: dict[str, dict[str, Any]]) -> dict[str, float]:
        values, now = {}, time.monotonic()
        for who, sample in samples.items():
            values[f"memory_mb/{who}"] = sample["memory_mb"]
            then, used = self._cpu.get(who, (now, 0.0))
            if now > then:
                values[f"cpu/{who}"] = 100 * (sample["cpu_seconds"] - used) / (now - then)
            self._cpu[who] = now, sample["cpu_seconds"]
            if "gpu_memory_mb" in sample:
                values[f"gpu_memory_mb/{who}"] = sample["gpu_memory_mb"]
            if gpu := sample.get("gpu"):
                name = f"gpu_{self._gpus.setdefault(gpu['uuid'], len(self._gpus))}"
                for figure in ("memory_mb", "utilisation"):
                    if gpu[figure] is not None:
                        values[f"gpu_{figure}/{name}"] = gpu[figure]
        return values


def gpu_usage(uuid: str) -> dict[str, Any]:
    """The whole device's figures. A MIG slice has no utilisation, and a GB10 no memory of its own."""
    memory, rates = _ask_nvml(uuid, "MemoryInfo", "UtilizationRates")
    return {"uuid": uuid, "memory_mb": memory and memory.used / MB, "utilisation": rates and float(rates.gpu)}
