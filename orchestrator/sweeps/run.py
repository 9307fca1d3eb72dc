"""One run of a sweep, in this process or on a worker: its surroundings, its log, and what it has used."""

import logging
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import psutil
import torch

from orchestrator.base.process import users_modules
from orchestrator.base.randomness import RandomState
from orchestrator.cluster import variables
from orchestrator.compat import settings
from orchestrator.compat.scripts import files_run
from orchestrator.errors import Interrupted
from orchestrator.sweeps.fingerprint import of_files
from orchestrator.tracking import hardware, track
from orchestrator.tracking.events import Message, Metrics
from orchestrator.transport.packing import pack_result, unpack

Emit = Callable[[Any], None]  # takes Metrics, a dict of parameters, or a Message for the log
Seeds = tuple[int, int, int]  # for Python, NumPy and torch
_REPORT_SECONDS = 2.0
_SET_BY_RAY = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass
class Outcome:
    result: Any = None
    error: str | None = None  # with its traceback
    out_of_memory: bool = False  # on a GPU
    seconds: float = 0.0
    cores: float = 0.0  # that it kept busy
    memory: int = 0  # bytes
    gpu_memory: int = 0
    sources: dict[str, str] = field(default_factory=dict)  # the digests of the user's files that it has loaded


class Imports:
    """The user's modules that a run imports by itself. The next imports them afresh, as one may seed or set a dtype."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def forget(self) -> None:
        while self._names:
            sys.modules.pop(self._names.pop(), None)

    def call(self, function: Callable[[Any], Any], config: Any, outcome: Outcome) -> Any:
        self.forget()
        before = set(sys.modules)
        with files_run() as files:
            try:
                return function(config)
            finally:
                modules = (
                    [one for one in users_modules() if one.__name__ not in before]
                    if sys.modules.keys() - before
                    else []
                )
                self._names = [module.__name__ for module in modules]
                outcome.sources = of_files([*files, *(str(module.__file__) for module in modules)])


_ON_THIS_WORKER = Imports()


@contextmanager
def _as_if_alone(seeds: Seeds, threads: int) -> Iterator[None]:
    """What the block does to the process's settings is undone. A run that seeds nothing draws by `seeds`."""
    with ExitStack() as undo:
        undo.enter_context(chdir(os.getcwd()))
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(np.errstate())
        undo.callback(RandomState().restore)
        undo.callback(settings.apply, settings.current())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
        undo.callback(torch.set_default_device, settings.modes().default_device)
        undo.callback(torch.set_flush_denormal, hardware.flushes_denormals())
        undo.callback(logging.root.setLevel, logging.root.level)
        undo.callback(_set_environment, dict(os.environ))
        for owner, name in (sys, "argv"), (sys, "path"), (logging.root, "handlers"):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, list(getattr(owner, name)))
        undo.callback(_end_mlflow_runs, _mlflow_run())
        undo.callback(_close_log_files, _log_files())
        undo.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        undo.callback(setattr, torch, "set_num_interop_threads", original := torch.set_num_interop_threads)
        torch.set_num_interop_threads = partial(_once, original)
        torch.set_num_threads(threads)
        _seed(seeds)
        yield


def _once(set_threads: Callable[[int], None], count: int) -> None:
    with suppress(RuntimeError):  # torch takes it only once in a process
        set_threads(count)


def _log_files() -> set[tuple[logging.Logger, logging.Handler]]:
    loggers = [one for one in list(logging.root.manager.loggerDict.values()) if isinstance(one, logging.Logger)]
    return {(one, handler) for one in loggers for handler in one.handlers if isinstance(handler, logging.FileHandler)}


def _close_log_files(kept: set[tuple[logging.Logger, logging.Handler]]) -> None:
    for logger, handler in _log_files() - kept:
        logger.removeHandler(handler)
        handler.close()


def _seed(seeds: Seeds) -> None:
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.manual_seed(seeds[2])


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _mlflow_run() -> Any:
    return getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()


def _end_mlflow_runs(outer: Any) -> None:
    """Those that a script leaves open, for the end of its process to close."""
    while _mlflow_run() not in (outer, None):
        sys.modules["mlflow"].end_run()


@contextmanager
def _reporting(emit: Emit, outcome: Outcome) -> Iterator[None]:
    """Sample the hardware, with the run's seconds as the step. On a worker that also shows that it is alive."""
    began, used, gauge, ended = time.monotonic(), sum(os.times()[:4]), hardware.Gauge(), threading.Event()

    def sample() -> Metrics:
        return Metrics(
            round(time.monotonic() - began), gauge.metrics({"run": hardware.usage(hardware.device_in_use())})
        )

    def report() -> None:
        while not ended.wait(_REPORT_SECONDS):
            emit(sample())

    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    sample()
    (thread := threading.Thread(target=report, daemon=True)).start()
    track.enclosing.append(track.Enclosing(emit, emit))
    try:
        yield
    finally:
        track.enclosing.pop()
        ended.set()
        thread.join()
        emit(sample())
        outcome.seconds = time.monotonic() - began
        outcome.cores = (sum(os.times()[:4]) - used) / outcome.seconds
        outcome.memory = psutil.Process().memory_info().rss
        outcome.gpu_memory = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0


def run(call: Callable[[Outcome], Any], seeds: Seeds, threads: int, emit: Emit) -> Outcome:
    outcome = Outcome()
    try:
        with _as_if_alone(seeds, threads), _reporting(emit, outcome):
            outcome.result = call(outcome)
    except (Exception, SystemExit) as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning answers Ctrl-C with an exit
            raise KeyboardInterrupt from None
        if isinstance(error, Interrupted):
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, str):
            outcome.error = f"{error}\n"
        elif not isinstance(error, SystemExit) or error.code:
            outcome.error = "".join(traceback.format_exception(error))
            outcome.out_of_memory = isinstance(error, torch.OutOfMemoryError)
    return outcome


class _Tee:
    """A stream that also writes to a log. It is no terminal, as only the sweep's own bar may be redrawn."""

    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        if not self._log.closed:  # a logging handler may keep this stream
            self._log.write(text)
        return self._stream.write(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def logging_here(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
        output, errors = _Tee(sys.stdout, log), _Tee(sys.stderr, log)
        with redirect_stdout(output), redirect_stderr(errors):
            yield


class Surroundings(NamedTuple):
    """The driver's, beyond those that every actor takes over."""

    host: str
    environment: dict[str, str]
    set_by_program: set[str]  # only these variables go to another machine, whose paths may differ
    argv: list[str]
    module_variables: variables.Packed

    @classmethod
    def now(cls, packed: variables.Packed) -> "Surroundings":
        own = {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_RAY)}
        changed = {name for name, _ in own.items() - psutil.Process().environ().items()}
        return cls(socket.gethostname(), own, changed, sys.argv, packed)

    def enter(self, device: torch.device) -> None:
        names = self.environment if self.host == socket.gethostname() else self.set_by_program
        os.environ.update({name: self.environment[name] for name in names})
        sys.argv = list(self.argv)
        variables.assign(self.module_variables, device)


def on_worker(
    function: bytes,
    driver: Surroundings,
    device: torch.device,
    emit: Emit,
    config: bytes,
    seeds: Seeds,
    threads: int,
    log: Path,
) -> Outcome:
    """The function is unpickled for each run, so that the script's variables are as the driver has them."""

    def call(outcome: Outcome) -> bytes:
        driver.enter(device)
        own_function, own_config = unpack(function, device), unpack(config, device)
        _seed(seeds)  # again, as those may have imported a module that draws
        return pack_result(_ON_THIS_WORKER.call(own_function, own_config, outcome))

    def emit_with_output(event: Any) -> None:
        emit(event)
        if not shared:
            emit(Message(unsent.read()))

    shared = log.exists()  # the driver has made it
    with (
        tempfile.NamedTemporaryFile("r", errors="replace") as unsent,
        open(log if shared else unsent.name, "ab") as file,
    ):
        for descriptor in (1, 2):  # so that the log also has what C and other processes write, and a crash's last words
            os.dup2(file.fileno(), descriptor)
        try:
            return run(call, seeds, min(threads, torch.get_num_threads()), emit_with_output)
        finally:
            sys.stdout.flush()
            emit_with_output({})
