"""The host's share of a step on a GPU, measured on the null device: `tests/nullcuda/run -m benchmarks.host [NAME ...]`.

Launches cost nothing there, so a replay's time is that of our guards and of torch's calls. It bounds the speed-up on
any card. Exits non-zero if a floor is missed.
"""

import gc
import sys
from contextlib import ExitStack
from dataclasses import replace

import nullcuda
import torch

from benchmarks import peers
from benchmarks.timing import ratios, seconds_per_call
from benchmarks.training import ours
from benchmarks.workloads import GPU_ONLY, SCAN_STEPS, WORKLOADS, Step, Workload, scanned

_WARM_UP, _COUNTED = 8, 32  # steps
_TURN = 0.1  # seconds: long enough that refilling the caches after another contender does not count
_MOST_IN_A_SCAN, _MOST_MEMORY = 1 / 5, 1.5


def small(workload: Workload) -> Workload:
    """The same step with few members and rows, for the tests. The null device computes on the CPU."""
    members = min(workload.members, 2 if workload.shape[1:] else 4)
    return replace(workload, members=members, rows=32 if workload.kind == "routed" else 2, skew=0)


def _warm(step: Step) -> Step:
    for _ in range(_WARM_UP):
        step()
    return step


def _release_memory() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def graphs_and_waits(workload: Workload) -> dict[str, float]:
    """For one replay, and the memory that the process has reserved by then."""
    step = _warm(ours(workload, "cuda", ExitStack(), recorded=True))
    with nullcuda.free_launches(), nullcuda.counting() as counts:
        for _ in range(_COUNTED):
            step()
    found = {"graphs": counts["graph_launches"] / _COUNTED, "waits": counts["waits"] / _COUNTED}
    return found | {"MB": torch.cuda.memory_reserved() / 2**20}


def _eager_mb(workload: Workload) -> float:
    _warm(ours(workload, "cuda", ExitStack()))
    return torch.cuda.memory_reserved() / 2**20


def _times() -> list[str]:
    """Prints them, and returns the floors that are missed."""
    steps = {name: _warm(ours(WORKLOADS[name], "cuda", ExitStack(), recorded=True)) for name in ("tiny", "many")}
    steps["loop"] = _warm(peers.loop(WORKLOADS["tiny"], "cuda", ExitStack()))
    with nullcuda.free_launches():
        times, seconds = ratios(steps, "tiny", 40, _TURN), seconds_per_call(steps["tiny"], 1.0)
    print(f"A replay of tiny takes {seconds * 1e6:.0f} us, which is 1/{times['loop']:.0f} of the loop's step.")
    print(f"A replay of many takes {times['many']:.2f} times as long.")
    workload = WORKLOADS["tiny"]
    step = _warm(ours(workload, "cuda", ExitStack(), recorded=True))
    scan = _warm(scanned(step.function, workload.batches("cuda")))
    with nullcuda.free_launches():
        share = ratios({"call": step, "scan": scan}, "call", 40, _TURN)["scan"] / SCAN_STEPS
    print(f"A step of tiny in a scan of {SCAN_STEPS} takes 1/{1 / share:.1f} of a call's time.")
    return ["the scan's time"] * (share > _MOST_IN_A_SCAN)


def main(names: list[str]) -> int:
    missed = _times() if "times" in names else []
    for name in (name for name in names if name != "times"):
        _release_memory()
        eager = _eager_mb(WORKLOADS[name])
        _release_memory()
        found = graphs_and_waits(WORKLOADS[name])
        memory = found["MB"] / eager
        print(
            f"{name:<16}{found['graphs']:g} graph, {found['waits']:g} waits, {memory:.2f} x {eager:.0f} MB", flush=True
        )
        missed += [name] * ((found["graphs"], found["waits"]) != (1, 0) or memory > _MOST_MEMORY)
    print(f"Under the floor: {', '.join(missed)}." if missed else "Every floor holds.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["times", *(name for name in WORKLOADS if name not in GPU_ONLY)]))
