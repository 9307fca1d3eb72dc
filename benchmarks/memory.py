"""Peak memory beside the loop, drift over 10,000 steps, and growth with members and rows."""

import gc
import itertools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from benchmarks import peers
from benchmarks.timing import race
from benchmarks.training import ours
from benchmarks.workloads import WORKLOADS, Step, Workload


def peak_mb(make: Any, workload: Workload | None) -> float:
    """Of all tensors, from building the model through its first steps."""
    gc.collect()  # or an earlier model would be freed meanwhile, and be taken off this one's total
    with torch.profiler.profile(profile_memory=True) as profile, ExitStack() as stack:
        step = make(workload, "cpu", stack)
        for _ in range(3):
            step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    used = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        used += event.nbytes()
        peak = max(peak, used)
    return peak / 2**20


def drift_mb(step: Step) -> float:
    import psutil

    resident = []
    for count in (2000, 10_000):
        for _ in range(count):
            step()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    return resident[1] - resident[0]


def changing_shapes() -> Step:
    """A captured step of `tiny` that is given a few batches of one size, and then of the next."""
    workload, calls = WORKLOADS["tiny"], itertools.count()
    step = ours(workload, "cpu", ExitStack(), recorded=True).function
    batch = replace(workload, rows=200).batches("cpu")[0]

    def call() -> Any:
        rows = 1 + next(calls) // 20 % 200
        return step(*(tensor[:, :rows].contiguous() for tensor in batch))

    return call


def run() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("tiny", "many", "medium", "large", "conv", "routed", "routed-many"):
        loop, own = peak_mb(peers.loop, WORKLOADS[name]), peak_mb(ours, WORKLOADS[name])
        found[name] = {"loop MB": loop, "ours MB": own, "ratio": own / loop}
    for name in ("tiny", "routed"):
        base = WORKLOADS[name]
        sizes = {
            "base": base,
            "members": replace(base, members=10 * base.members),
            "rows": replace(base, rows=10 * base.rows),
        }
        with ExitStack() as stack:
            steps = {size: ours(workload, "cpu", stack) for size, workload in sizes.items()}
            times = race(steps, [torch.get_num_threads()])
            drifts = {"eager": steps["base"], "recorded": ours(base, "cpu", stack, recorded=True)}
            found[f"{name}, MB over 10,000 steps"] = {how: drift_mb(step) for how, step in drifts.items()}
        for size in ("members", "rows"):
            memory = peak_mb(ours, sizes[size]) / peak_mb(ours, base)
            found[f"{name}, 10x {size}"] = {"time": times[size] / times["base"], "memory": memory}
    found["changing shapes"] = {"MB over 10,000 steps": drift_mb(changing_shapes())}
    for name in ("routed", "routed-normed"):
        even, skewed = (replace(WORKLOADS[name], members=256, rows=16_384, skew=skew) for skew in (0, 3))
        found[f"{name}, most rows on one label"] = {"over even labels": peak_mb(ours, skewed) / peak_mb(ours, even)}
    return found
