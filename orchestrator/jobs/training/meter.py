"""Where a step's time goes, and what the hardware is doing."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from orchestrator.base import trees
from orchestrator.cluster.client import WorkerClient
from orchestrator.containers.base import containers
from orchestrator.tracking import hardware

PHASES = ("data", "forward", "backward", "optimiser")


class Meter:
    """Counts steps, and turns the time since its last report into metrics with the same names under every placement."""

    def __init__(self, model: nn.Module, device: torch.device, client: WorkerClient | None) -> None:
        self._containers, self._device, self._client = list(containers(model, outermost=True).values()), device, client
        self.rows = self.steps = 0
        self.seconds = self.loading_seconds = 0.0
        self.peak_memory_mb = 0.0
        self.peak_gpu_memory_mb: float | None = None
        self.utilisation: list[float] = []
        self.spans: list[tuple[str, float, float]] | None = None
        self._reported = (0, 0, 0.0, 0.0)
        self._step_ms: dict[str, float] = defaultdict(float)  # each part's sum over the reported steps
        self._phases: dict[str, float] = defaultdict(float)
        self._busy = [0.0] * len(client or ())
        self._busy_mark = list(self._busy)
        self._gauge = hardware.Gauge()
        self._cpu: list[tuple[float, float]] = []  # when, and the CPU seconds of all processes: first and latest

    @property
    def samples_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def loading_share(self) -> float:
        return self.loading_seconds / self.seconds if self.seconds else 0.0

    def count(self, rows: int, steps: int, seconds: float, loading: float = 0.0) -> None:
        """`loading` is the part of `seconds` that was spent waiting for rows."""
        if not self._cpu:
            self._samples()
        self.loading_seconds += loading
        self.rows, self.steps, self.seconds = self.rows + rows, self.steps + steps, self.seconds + seconds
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

        hooks = [
            h for c in self._containers for h in (c.register_forward_pre_hook(before), c.register_forward_hook(after))
        ]
        marks = [self.now()]
        try:
            yield lambda: marks.append(self.now())
        finally:
            for hook in hooks:
                hook.remove()
        spent = {name: end - start for name, start, end in zip(PHASES, marks, marks[1:])}
        inside = sum(forward) + min(
            spent["backward"], sum((end or marks[3]) - start for start, end in backward if start)
        )
        head = max(spent["forward"] + spent["backward"] - inside, 0.0)
        for name, seconds in (
            ("data", spent["data"]),
            ("members", inside),
            ("head", head),
            ("optimiser", spent["optimiser"]),
        ):
            self._phases[name] += seconds
        if self.spans is not None:
            offset = time.time() - time.perf_counter()
            self.spans += [(name, offset + start, spent[name]) for name, start in zip(PHASES, marks)]

    def report(self) -> dict[str, float]:
        counted = self.rows, self.steps, self.seconds, self.loading_seconds
        rows, steps, seconds, loading = (now - then for now, then in zip(counted, self._reported))
        values = self._hardware()
        if not steps:
            return values
        values |= {"throughput/samples_per_second": rows / seconds, "step_ms/total": 1000 * seconds / steps}
        # The sampled steps give the proportions; hooks and waits make them slower than the others.
        sampled = sum(self._phases.values())
        parts = dict.fromkeys(("data", "members", "transfer", "head", "optimiser"), 0.0)
        rest = seconds - loading
        parts |= {name: spent / sampled * rest for name, spent in self._phases.items()} or {"members": rest}
        parts["data"] += loading
        if self._client is not None:
            parts["transfer"] = max(parts["members"] - max(self._busy), 0.0)
            parts["members"] -= parts["transfer"]
        values |= {f"step_ms/{name}": 1000 * spent / steps for name, spent in parts.items()}
        values |= {f"busy/worker_{n}": min(busy / seconds, 1.0) for n, busy in enumerate(self._busy)}
        for name, spent in parts.items():
            self._step_ms[name] += 1000 * spent
        self._reported, self._busy = counted, [0.0] * len(self._busy)
        self._phases = defaultdict(float, {name: spent * 1e-3 for name, spent in self._phases.items()})
        return values

    def summary(self) -> dict[str, Any]:
        """For result.json, after the last report."""
        return {
            "step_seconds": self.seconds / self.steps if self.steps else None,
            "step_ms": {name: total / self.steps for name, total in self._step_ms.items()},
            "peak_memory_mb": self.peak_memory_mb,
            "peak_gpu_memory_mb": self.peak_gpu_memory_mb,
            "cpu_utilisation": self._cpu_utilisation(),
            "gpu_utilisation": sum(self.utilisation) / len(self.utilisation) if self.utilisation else None,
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
            self._client.start_trace()

    def end_timeline(self) -> dict[str, Any]:
        """In the Chrome trace format, which Perfetto opens."""
        tracks = {"coordinator": self.spans or []}
        if self._client is not None:
            tracks |= {f"worker {n}": spans for n, spans in enumerate(self._client.end_trace())}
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
