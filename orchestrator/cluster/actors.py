"""The Ray actors. Ray starts, places and watches them; a step's tensors never go through it."""

import gc
import os
import queue
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.base import collector

with collector.paused():  # in an actor, this is where torch loads
    import torch

from orchestrator.base import devices
from orchestrator.cluster import runtime
from orchestrator.cluster.client import SETUP_SECONDS, WorkerClient
from orchestrator.cluster.inventory import own_node
from orchestrator.cluster.plan import CUDA_CONTEXT, Gpu, Plan, Slot
from orchestrator.cluster.protocol import Failure
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.serving import ServingLoop
from orchestrator.compat import settings as torch_settings
from orchestrator.errors import ActorLost, NodeLost, OrchestratorError, RemoteError
from orchestrator.tracking import events, hardware
from orchestrator.transport import control, negotiation
from orchestrator.transport.base import End
from orchestrator.transport.link import Link
from orchestrator.transport.packing import pack, unpack

_CPU = torch.device("cpu")
_POLL_SECONDS = 0.5
_NODE_SECONDS = 10.0


def require_own_node() -> None:
    if not runtime.is_running():  # a call to Ray would start another, without our settings
        raise NodeLost("Ray has been shut down.")
    if (name := runtime.dead_process()) is not None:
        raise NodeLost(f"Ray's {name} died.")


def answer(reference: Any, timeout: float, who: str) -> Any:
    """The result of an actor's method. `who` begins the message of the ActorLost that is raised instead."""
    deadline = time.monotonic() + timeout
    while True:
        require_own_node()
        try:
            return ray.get(reference, timeout=_POLL_SECONDS)
        except ray.exceptions.GetTimeoutError:
            if time.monotonic() > deadline:
                raise ActorLost(f"{who} did not answer within {timeout:g} s.") from None
        except ray.exceptions.OutOfMemoryError:
            raise ActorLost(f"{who} was killed by Ray's memory monitor, as its node was short of memory.") from None
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            cause = f" {error}" if getattr(error, "actor_init_failed", False) else ""
            raise ActorLost(f"{who} died.{cause}") from None


def unanswered(references: Mapping[str, Any], seconds: float) -> list[str]:
    """The names of the calls that, within this time, fail, return False or do not return."""
    require_own_node()
    ray.wait(list(references.values()), num_returns=len(references), timeout=seconds)
    names = []
    for name, reference in references.items():
        try:
            if ray.get(reference, timeout=0) is False:
                names.append(name)
        except ray.exceptions.RayError:
            names.append(name)
    return names


def silent_nodes(nodes: set[str]) -> list[str]:
    """Ray takes a minute to declare a node dead. A task that does not run there says so sooner."""
    probes = {}
    for node in nodes:
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        probes[node] = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(lambda: True).remote()
    silent = unanswered(probes, _NODE_SECONDS) if probes else []
    for node in silent:
        ray.cancel(probes[node])
    return silent


_INHERITED = ("CUBLAS_WORKSPACE_CONFIG",)  # deterministic algorithms need it


class ActorInfo(NamedTuple):
    """What an actor says of itself."""

    node: str
    gpu_ids: list[Any]  # as Ray has assigned them
    gpu: Gpu | None  # the one that torch really has
    location: negotiation.Location
    memory: int  # of its node


class Fallback(NamedTuple):
    """Some links have got another transport than was planned."""

    plan: Plan  # as it now is
    message: str


@dataclass
class Workers:
    """The workers of a plan, as a job gets them."""

    handles: list[Any]
    on_fallback: Callable[[Fallback], None]
    transport: str | None = None  # to use wherever it suits, in place of the fastest

    @contextmanager
    def connected(self, plan: Plan, timeout: float, device: torch.device) -> Iterator[WorkerClient]:
        """A client whose results arrive on `device`. Its plan names the transports that are really used."""
        here = negotiation.Location(own_node(), hardware.gpu_uuid(device))
        end = End(True, device, ray.util.get_node_ip_address(), timeout)
        with ExitStack() as stack:
            links, fallbacks = [], []
            for n, worker in enumerate(self.handles):
                address, there = answer(worker.listen.remote(here.node), SETUP_SECONDS, f"Worker {n}")
                names = negotiation.candidates(here, there)
                names = [self.transport] if self.transport in names else names
                worker.serve.options(name=f"serve {plan.hosted(n)}").remote(names, timeout)
                try:
                    channel = stack.enter_context(closing(control.connect(address, timeout)))
                    transport, failures = negotiation.negotiate(channel, names, end)
                except (OSError, control.Closed) as error:
                    raise ActorLost(f"Could not connect to worker {n}: {str(error) or 'it is gone'}.") from error
                links.append(stack.enter_context(closing(Link(channel, transport, device))))
                if failures:
                    fallbacks.append(f"Worker {n} uses {transport.name}, since {' and '.join(failures)}.")
            transports = tuple(link.transport.name for link in links)
            plan = replace(plan, transports=transports, reasons=(*plan.reasons, *fallbacks))
            if fallbacks:
                self.on_fallback(Fallback(plan, "\n".join(fallbacks)))
            yield WorkerClient(links, plan, timeout)


@dataclass(frozen=True)
class DriverContext:
    """What an actor takes over from the process that starts it."""

    node: str
    path: list[str] = field(default_factory=lambda: [os.path.abspath(entry) for entry in sys.path])
    folder: str = field(default_factory=os.getcwd)
    home: str | None = field(default_factory=lambda: os.environ.get("HOME"))
    variables: dict[str, str] = field(default_factory=lambda: {n: os.environ[n] for n in _INHERITED if n in os.environ})
    settings: torch_settings.Values = field(default_factory=torch_settings.current)
    flush_denormal: bool = field(default_factory=hardware.flushes_denormals)
    libraries: dict[str, bytes] = field(default_factory=lambda: _operator_libraries())


def _operator_libraries() -> dict[str, bytes]:
    """Compiled operators that the user loaded. Those of installed packages load with their package."""
    paths = [path for path in torch.ops.loaded_libraries if "site-packages" not in path and os.path.exists(path)]
    return {path: Path(path).read_bytes() for path in paths}


def memory_fraction(slot: Slot, gpu: Gpu) -> float:
    """The part of the GPU that torch may allocate. A CUDA context is in the slot's share too, and torch omits it."""
    return max(0.0, min(slot.memory, gpu.memory * slot.fraction - CUDA_CONTEXT) / gpu.memory)


class Actor:
    """A process that is set up for its slot."""

    threads = 2  # the second answers `describe`, which shows that it is not frozen

    def __init__(self, label: str, slot: Slot, driver: DriverContext, borrowed_gpu: str | None) -> None:
        """`borrowed_gpu` is the id of a GPU that the caller holds, which Ray therefore cannot assign."""
        if slot.gpu is None or borrowed_gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = borrowed_gpu or ""  # Ray shows every GPU to an actor that has none
        os.environ.update(driver.variables)
        os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()))
        self.node, self._ip = own_node(), ray.util.get_node_ip_address()
        if self.node == driver.node:
            sys.path[:0] = [entry for entry in driver.path if entry not in sys.path]
            os.chdir(driver.folder)
            os.environ.update({"HOME": driver.home} if driver.home else {})
        for path, content in driver.libraries.items():
            with tempfile.NamedTemporaryFile(suffix=Path(path).suffix) as copy:
                Path(copy.name).write_bytes(content)
                torch.ops.load_library(path if os.path.exists(path) else copy.name)
        self._label, self._slot, self._driver, self._idle = label, slot, driver, threading.Lock()
        self.device, self._gpu = torch.device("cpu"), None
        if slot.gpu is not None and hardware.usable_device().type == "cuda":
            self.device = devices.gpu(0)
            self._gpu = Gpu(*hardware.gpus()[0], exclusive=hardware.admits_one_process(0))
        torch_settings.apply(driver.settings)
        gc.freeze()

    def _enter_thread(self) -> None:
        torch.set_num_threads(self._slot.threads)
        torch.set_flush_denormal(self._driver.flush_denormal)
        if self._gpu is not None:
            torch.cuda.set_per_process_memory_fraction(memory_fraction(self._slot, self._gpu))

    def describe(self) -> ActorInfo:
        location = negotiation.Location(self.node, hardware.gpu_uuid(self.device))
        return ActorInfo(self.node, ray.get_gpu_ids(), self._gpu, location, hardware.granted_memory())

    def __repr__(self) -> str:
        return self._label

    def listen(self, coordinator_node: str) -> tuple[control.Address, negotiation.Location]:
        with self._idle:  # the last coordinator's members are gone
            same_node = coordinator_node == self.node  # by id: the nodes of a test cluster share an address
            self._listener = control.UnixListener() if same_node else control.TcpListener(self._ip)
        return self._listener.address, self.describe().location


class Worker(Actor):
    """Hosts members."""

    def is_idle(self, seconds: float) -> bool:
        """Has it stopped serving within this time? If not after its coordinator has gone, a member is stuck."""
        if idle := self._idle.acquire(timeout=seconds):
            self._idle.release()
        return idle

    def serve(self, transports: list[str], timeout: float) -> None:
        with self._idle, ExitStack() as stack:
            stack.callback(gc.collect)
            channel = stack.enter_context(closing(self._listener.accept(SETUP_SECONDS)))
            device = self.device
            self._enter_thread()
            channel.stay_awake = self._keep_to_core()
            transport, _ = negotiation.negotiate(channel, transports, End(False, device, self._ip, timeout))
            ServingLoop(WorkerServer(device), stack.enter_context(closing(Link(channel, transport, device)))).run()

    def _keep_to_core(self) -> bool:
        """Returns whether it has one of its own.

        Left alone, the scheduler wakes workers on the coordinator's core, where they take turns and interrupt it.
        """
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            cores = sorted(os.sched_getaffinity(0))
            core = self._slot.core if self.node == self._slot.node else None
            if core is not None and len(cores) == hardware.granted_cpus() > core:
                os.sched_setaffinity(0, {cores[core]})
                return True
        return False


class Done(NamedTuple):
    """A task's last message."""

    result: Any


class Runner(Actor):
    """Takes whole tasks, for a Pool."""

    threads = 1

    def attend(self, packed_task: bytes) -> None:
        self._channel, self._sending = self._listener.accept(SETUP_SECONDS), threading.Lock()
        self._enter_thread()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # or a task could not end the processes that it starts
        self._packed_task = packed_task
        self._task: Any = None

    def run(self, packed_arguments: bytes) -> None:
        try:
            self._task = self._task or unpack(self._packed_task, _CPU)
            self._send(Done(self._task(self.device, self._send, *unpack(packed_arguments, _CPU))))
        except Exception as error:
            self._send(Failure.of(error, "its task"))

    def _send(self, message: Any) -> None:
        with self._sending:
            self._channel.send(pack(message))


class Coordinator(Actor):
    """Runs a job on one thread, and hands its events to the driver on another."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop, self._saving = threading.Event(), False
        self._gauges: dict[str, Gauge] = {}

    def train(self, packed: bytes, run: str, handles: list[Any]) -> tuple[Any, Exception | None]:
        self._enter_thread()
        self._run = run
        try:
            job: Callable[..., Any] = unpack(packed, _CPU)
            workers = Workers(handles, self._events.put)
            return job(self.device, self._events.put, self._should_stop, workers), None
        except OrchestratorError as error:
            return None, error
        except Exception:
            return None, RemoteError(f"The coordinator raised:\n\n{traceback.format_exc()}")

    def _should_stop(self) -> bool:
        self._saving = self._stop.is_set()
        return self._saving

    def progress(self, stop: bool) -> tuple[list[Any], bool]:
        """The job's new events, and whether it has heard that it should stop."""
        if stop:
            self._stop.set()
        found = [self._events.get() for _ in range(self._events.qsize())]
        for event in found:
            for name, part, value in events.series(event):
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"orchestrator_{name}", name, tag_keys=("run", "part"))
                self._gauges[name].set(value, {"run": self._run, "part": part})
        return found, self._saving
