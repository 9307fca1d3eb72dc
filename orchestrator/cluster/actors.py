"""The two Ray actors. Ray starts, places and watches them; a step's tensors never go through it."""

import gc
import os
import queue
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray.util.metrics import Gauge

from orchestrator import collector

with collector.paused():  # in an actor, this is where torch loads
    import torch

from orchestrator.cluster.host import Host
from orchestrator.cluster.plan import Gpu, Slot
from orchestrator.errors import OrchestratorError, RemoteError
from orchestrator.tracking import events, hardware
from orchestrator.transport import distributed, shared


@dataclass(frozen=True)
class Surroundings:
    """What an actor takes over from the process that starts it."""

    node: str
    path: list[str] = field(default_factory=lambda: [os.path.abspath(entry) for entry in sys.path])
    folder: str = field(default_factory=os.getcwd)
    home: str | None = field(default_factory=lambda: os.environ.get("HOME"))
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    flush_denormal: bool = field(default_factory=hardware.flushes_denormals)
    libraries: dict[str, bytes] = field(default_factory=lambda: _operator_libraries())


def _operator_libraries() -> dict[str, bytes]:
    """Compiled operators that the user loaded. Those of installed packages load with their package."""
    paths = [path for path in torch.ops.loaded_libraries if "site-packages" not in path and os.path.exists(path)]
    return {path: Path(path).read_bytes() for path in paths}


class ActorProcess:
    """An actor's process, set up for its slot."""

    def __init__(self, slot: Slot, surroundings: Surroundings) -> None:
        if slot.gpu is None:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()))
        self.node = ray.get_runtime_context().get_node_id()
        if self.node == surroundings.node:
            sys.path[:0] = [entry for entry in surroundings.path if entry not in sys.path]
            os.chdir(surroundings.folder)
            os.environ.update({"HOME": surroundings.home} if surroundings.home else {})
        for path, content in surroundings.libraries.items():
            with tempfile.NamedTemporaryFile(suffix=Path(path).suffix) as copy:
                Path(copy.name).write_bytes(content)
                torch.ops.load_library(path if os.path.exists(path) else copy.name)
        self._slot, self._surroundings = slot, surroundings
        self.device = (
            torch.device("cuda", 0) if slot.gpu is not None and torch.cuda.is_available() else torch.device("cpu")
        )
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(float(slot.fraction))
        torch.set_default_dtype(surroundings.dtype)
        with collector.paused():  # the first optimiser imports a great deal; not within a step's deadline
            torch.optim.SGD([torch.zeros(1)])
            gc.freeze()

    def enter_thread(self) -> None:
        torch.set_num_threads(self._slot.threads)
        torch.set_flush_denormal(self._surroundings.flush_denormal)

    def keep_to_core(self) -> None:
        """Left alone, the scheduler wakes workers on the coordinator's core, where they take turns and interrupt it."""
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            cores = sorted(os.sched_getaffinity(0))
            if self._slot.core is not None and len(cores) == hardware.granted_cpus() > self._slot.core:
                os.sched_setaffinity(0, {cores[self._slot.core]})

    def describe(self) -> dict[str, Any]:
        gpu = Gpu(*hardware.gpus()[0]) if self.device.type == "cuda" else None
        return {"pid": os.getpid(), "node": self.node, "gpu_ids": ray.get_gpu_ids(), "gpu": gpu}


class Worker:
    def __init__(self, label: str, slot: Slot, surroundings: Surroundings) -> None:
        self._label, self._seat = label, ActorProcess(slot, surroundings)
        self._listener: Any = None

    def __repr__(self) -> str:
        return self._label

    def describe(self) -> dict[str, Any]:
        return self._seat.describe()

    def listen(self, coordinator_node: str) -> Any:
        # By node id: the nodes of a test cluster share an address.
        same_node = coordinator_node == self._seat.node and shared.available()
        self._listener = shared.Listener() if same_node else distributed.Listener(ray.util.get_node_ip_address())
        return self._listener.address

    def serve(self, timeout: float) -> None:
        self._seat.enter_thread()
        self._seat.keep_to_core()
        channel = self._listener.accept(timeout)
        try:
            Host(self._seat.device).serve(channel)
        finally:
            channel.close()
            gc.collect()


class Coordinator:
    """Runs a job on one thread, and hands its events to the driver on another."""

    def __init__(self, label: str, slot: Slot, surroundings: Surroundings) -> None:
        self._label, self._seat = label, ActorProcess(slot, surroundings)
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._gauges: dict[str, Gauge] = {}

    def __repr__(self) -> str:
        return self._label

    def describe(self) -> dict[str, Any]:
        return self._seat.describe()

    def train(self, packed: bytes, run: str, *args: Any) -> tuple[Any, Exception | None]:
        self._seat.enter_thread()
        self._run = run
        try:
            job: Callable[..., Any] = cloudpickle.loads(packed)
            return job(self._seat.device, self._events.put, self._stop.is_set, *args), None
        except OrchestratorError as error:
            return None, error
        except Exception:
            return None, RemoteError(f"The coordinator raised:\n\n{traceback.format_exc()}")

    def progress(self, stop: bool) -> list[Any]:
        if stop:
            self._stop.set()
        found = [self._events.get() for _ in range(self._events.qsize())]
        for event in found:
            for name, part, value in events.series(event):
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"orchestrator_{name}", name, tag_keys=("run", "part"))
                self._gauges[name].set(value, {"run": self._run, "part": part})
        return found
