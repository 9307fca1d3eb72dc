"""Telling the user how training goes: its losses, where a step's time goes, and what the hardware is doing.

The cost per step is one that a replayed step does not notice.
"""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.capture.function import WARMING_UP
from orchestrator.cluster.client import WorkerClient
from orchestrator.cluster.server import WorkerServer
from orchestrator.containers.base import containers
from orchestrator.jobs.training.state import TrainingState
from orchestrator.tracking import hardware
from orchestrator.tracking.events import Event, Message, Metrics, Progress
from orchestrator.tracking.plots import STEP_PARTS

PHASES = ("data", "forward", "backward", "optimiser")
_PROGRESS_SECONDS, _REPORT_SECONDS = 0.25, 2.0
_PATIENCE = 20  # eager calls in a row, which is more than warming up takes
_LOADING_SHARE, _LOADING_SECONDS = 0.5, 1.0  # waiting for data is the limit above this share, once it adds up to this


class Meter:
    """Counts steps, and turns the time since its last report into metrics with the same names under every placement."""

    def __init__(self, model: nn.Module, device: torch.device, client: WorkerClient | None) -> None:
        self._containers, self._device, self._client = list(containers(model, outermost=True).values()), device, client
        self._began, self.rows = time.perf_counter(), 0  # of the whole training phase
        self.steps = 0  # that were timed, which those of the warm-up are not
        self.seconds = self.loading_seconds = 0.0
        self.peak_memory_mb = 0.0
        self.peak_gpu_memory_mb: float | None = None
        self.utilisation: list[float] = []
        self.spans: list[tuple[str, float, float]] | None = None
        self._reported = (self._began, 0, 0, 0.0, 0.0)
        self._step_ms: dict[str, float] = defaultdict(float)  # each part's sum over the reported steps
        self._phases: Any = Counter()  # each part's seconds in the sampled steps
        self._busy = [0.0] * len(client or ())
        self._busy_mark = list(self._busy)
        self._gauge = hardware.Gauge()
        self._cpu: list[tuple[float, float]] = []  # when, and the CPU seconds of all processes: first and latest

    @property
    def samples_per_second(self) -> float:
        return self.rows / (time.perf_counter() - self._began)

    def count(self, steps: int, seconds: float, loading: float) -> None:
        """`loading` is the part of `seconds` that was spent waiting for rows."""
        if not self._cpu:
            self._samples()
        self.loading_seconds += loading
        self.steps, self.seconds = self.steps + steps, self.seconds + seconds
        if self._client is not None:
            self._busy = [own + now - then for own, now, then in zip(self._busy, self._client.busy, self._busy_mark)]
            self.skip()

    def skip(self) -> None:
        """Leave out what the workers did since the last step, such as evaluation."""
        if self._client is not None:
            self._busy_mark = list(self._client.busy)

    def now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    @contextmanager
    def sample(self) -> Iterator[Callable[[], None]]:
        """Time one step in detail. The step calls what this yields at the end of each of PHASES."""
        forward: list[float] = []
        backward: list[list[float]] = []  # for each call: when its output's gradient was ready, and its input's

        def mark(tree: Any, times: list[float], slot: int) -> None:
            for tensor in trees.tensors(tree):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: times.__setitem__(slot, self.now()))

        def before(module: nn.Module, args: Any) -> None:
            backward.append([0.0, 0.0])
            mark(args, backward[-1], 1)
            forward.append(self.now())

        def after(module: nn.Module, args: Any, output: Any) -> None:
            forward[-1] = self.now() - forward[-1]
            mark(output, backward[-1], 0)

        with ExitStack() as hooks:
            for container in self._containers:
                hooks.enter_context(container.register_forward_pre_hook(before))
                hooks.enter_context(container.register_forward_hook(after))
            marks = [self.now()]
            yield lambda: marks.append(self.now())
        spent = {name: end - start for name, start, end in zip(PHASES, marks, marks[1:])}
        inside = sum(forward) + min(
            spent["backward"], sum((end or marks[3]) - start for start, end in backward if start)
        )
        head = max(spent["forward"] + spent["backward"] - inside, 0.0)
        self._phases.update(data=spent["data"], members=inside, head=head, optimiser=spent["optimiser"])
        if self.spans is not None:
            offset = time.time() - time.perf_counter()
            self.spans += [(name, offset + start, spent[name]) for name, start in zip(PHASES, marks)]

    def report(self) -> dict[str, float]:
        counted = time.perf_counter(), self.rows, self.steps, self.seconds, self.loading_seconds
        elapsed, rows, steps, seconds, loading = (now - then for now, then in zip(counted, self._reported))
        values = self._hardware()
        if not steps:
            return values
        values |= {"throughput/samples_per_second": rows / elapsed, "step_ms/total": 1000 * seconds / steps}
        # The sampled steps give the proportions; hooks and waits make them slower than the others.
        sampled = self._phases.total()
        parts = dict.fromkeys(STEP_PARTS, 0.0)
        rest = seconds - loading
        parts |= {name: spent / sampled * rest for name, spent in self._phases.items()} or {"members": rest}
        parts["data"] += loading
        if self._client is not None:
            parts["transfer"] = max(parts["members"] - max(self._busy), 0.0)
            parts["members"] -= parts["transfer"]
        for name, spent in parts.items():
            values[f"step_ms/{name}"] = 1000 * spent / steps
            self._step_ms[name] += 1000 * spent
        values |= {f"busy/worker_{n}": min(busy / seconds, 1.0) for n, busy in enumerate(self._busy)}
        self._reported, self._busy = counted, [0.0] * len(self._busy)
        self._phases = Counter({name: spent * 1e-3 for name, spent in self._phases.items()})
        return values

    def summary(self) -> dict[str, Any]:
        """For result.json, after the last report."""
        return {
            "step_seconds": self.seconds / self.steps if self.steps else None,
            "step_ms": {name: total / self.steps for name, total in self._step_ms.items()},
            "peak_memory_mb": self.peak_memory_mb,
            "peak_gpu_memory_mb": self.peak_gpu_memory_mb,
            "cpu_utilisation": self._cpu_utilisation(),
            "gpu_utilisation": fmean(self.utilisation) if self.utilisation else None,
        }

    def _cpu_utilisation(self) -> float | None:
        """In percent of one core, as `top` gives it."""
        if len(self._cpu) < 2 or not self.steps:
            return None
        (began, before), (ended, after) = self._cpu
        return 100 * (after - before) / (ended - began)

    def _samples(self) -> dict[str, dict[str, Any]]:
        samples = {"coordinator": hardware.usage(self._device)}
        if self._client is not None:
            samples |= {f"worker_{n}": sample for n, sample in enumerate(self._client.usage())}
        self._cpu[1:] = [(time.perf_counter(), sum(sample["cpu_seconds"] for sample in samples.values()))]
        return samples

    def _hardware(self) -> dict[str, float]:
        samples = self._samples()
        values = self._gauge.metrics(samples)
        self.peak_memory_mb = max(self.peak_memory_mb, sum(sample["memory_mb"] for sample in samples.values()))
        if used_on_gpus := [value for name, value in values.items() if name.startswith("gpu_memory_mb/gpu_")]:
            self.peak_gpu_memory_mb = max(self.peak_gpu_memory_mb or 0.0, sum(used_on_gpus))
        self.utilisation += [value for name, value in values.items() if name.startswith("gpu_utilisation/")]
        return values

    def start_timeline(self) -> None:
        self.spans = []
        if self._client is not None:
            self._client.run(WorkerServer.trace, True)

    def end_timeline(self) -> dict[str, Any]:
        """In the Chrome trace format, which Perfetto opens."""
        tracks = {"coordinator": self.spans or []}
        if self._client is not None:
            tracks |= {f"worker {n}": spans for n, spans in enumerate(self._client.run(WorkerServer.trace, False))}
        self.spans = None
        found: list[dict[str, Any]] = []
        for n, (who, spans) in enumerate(tracks.items()):
            where = {"pid": os.getpid(), "tid": n}
            found.append({"ph": "M", "name": "thread_name", "args": {"name": who}} | where)
            found += [
                {"ph": "X", "name": name, "ts": at * 1e6, "dur": took * 1e6} | where
                for name, at, took in spans
                if name != "trace"
            ]
        return {"traceEvents": found}


class Replays:
    """Counts the steps that were replays, and tells the user whether the step is recorded."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._replayed = self._eager = self._eager_in_a_row = 0
        self._reason: str | None = None
        self._said_why_not = False

    @property
    def most(self) -> bool:
        return self._replayed > self._eager

    def count(self, steps: int, recorded: bool, reason: str | None) -> None:
        """`reason` is None if recording is turned off."""
        if recorded:
            if not self._replayed:
                self._emit(Message("The step is recorded, and is replayed from here on."))
            self._replayed, self._eager_in_a_row = self._replayed + steps, 0
            return
        self._eager, self._eager_in_a_row, self._reason = self._eager + steps, self._eager_in_a_row + steps, reason
        if self._eager_in_a_row >= _PATIENCE:
            self.say_why_not()

    def say_why_not(self) -> None:
        warms_up_again = self._replayed and self._reason == WARMING_UP  # for an epoch's last batch
        if self._reason is not None and not self._said_why_not and not warms_up_again:
            self._said_why_not = True
            self._emit(Message(f"The step is {'no longer' if self._replayed else 'not'} recorded: {self._reason}."))


class Reporter:
    """Collects the steps' losses, and sends progress and hardware figures at intervals."""

    def __init__(self, state: TrainingState, steps: int, meter: Meter, emit: Callable[[Event], None]) -> None:
        self._state, self._steps, self._meter, self._emit = state, steps, meter, emit
        self._losses: list[Tensor] = []
        self._rows: list[int] = []
        self._loss = math.nan
        self._shown = self._reported = time.monotonic()
        self._said_loading = False

    def add(self, losses: Tensor, rows: int) -> None:
        self._losses.append(losses)
        self._rows += [rows] * len(losses)

    def add_up(self) -> None:
        """Move the losses into the state. They are read in bulk, since reading each would make a GPU wait."""
        if not self._losses:
            return
        losses = torch.cat(self._losses).cpu().double().view(len(self._rows), -1)
        weighted = losses * torch.tensor(self._rows).unsqueeze(1)
        start = torch.zeros_like(weighted[0]) if self._state.totals is None else self._state.totals
        # A running sum gives the same bits however the steps fall into these calls.
        self._state.totals = torch.cat([start.unsqueeze(0), weighted]).cumsum(0)[-1]
        self._loss, self._losses, self._rows = self._state.parts.total(losses.mean(0)), [], []

    def show(self) -> None:
        """Update the progress bar, if that is due."""
        now = time.monotonic()
        if now - self._shown >= _PROGRESS_SECONDS:
            self.add_up()
            self._shown = now
            if self._state.step:
                self._emit(Progress(self._state.step, self._steps, self._loss, self._meter.samples_per_second))

    def report_if_due(self) -> bool:
        due = time.monotonic() - self._reported >= _REPORT_SECONDS
        if due:
            self.report()
        return due

    def report(self) -> None:
        self._reported = time.monotonic()
        loss = {} if math.isnan(self._loss) else {"train/step_loss": self._loss}
        self._emit(Metrics(self._state.step, self._meter.report() | loss))

    def say_if_loading_limits(self, workers: int) -> None:
        waited = self._meter.loading_seconds
        share = waited / self._meter.seconds
        if not self._said_loading and share > _LOADING_SHARE and waited > _LOADING_SECONDS:
            self._said_loading = True
            self._emit(
                Message(
                    f"Loading the data is the limit: the steps wait for it {share:.0%} of the time. "
                    f"Try data.workers={max(4, 2 * workers)}, or give a TensorDataset if the rows fit in memory."
                )
            )
