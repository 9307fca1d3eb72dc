"""Peak memory beside the loop, drift over 10,000 steps, and growth with members and rows."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from benchmarks import peers
from benchmarks.timing import race
from benchmarks.training import ours
from benchmarks.workloads import WORKLOADS, Workload


def peak_mb(make: Any, workload: Workload) -> float:
    """Of all tensors, from building the model through its first steps."""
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


def run() -> dict[str, Any]:
    import psutil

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
            times, resident = race(steps, [torch.get_num_threads()]), []
            for count in (1000, 10_000):
                for _ in range(count):
                    steps["base"]()
                resident.append(psutil.Process().memory_info().rss / 2**20)
        found[f"{name}, drift"] = {"MB over 10,000 steps": resident[1] - resident[0]}
        for size in ("members", "rows"):
            memory = peak_mb(ours, sizes[size]) / peak_mb(ours, base)
            found[f"{name}, 10x {size}"] = {"time": times[size] / times["base"], "memory": memory}
    return found
