"""A whole training step, as a speed-up over the loop."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

import orchestrator as orc
from benchmarks import peers
from benchmarks.timing import race, seconds_per_call
from benchmarks.workloads import WORKLOADS, Ours, Workload, training_step
from orchestrator.tracking.hardware import granted_cpus

_CHECKED_STEPS = 5
_JOB_STEPS = 1_000_000  # what "auto" is told lies ahead: so many that only the step time counts, as here


def ours(workload: Workload, device: str, stack: ExitStack, placement: str = "local", **options: Any) -> peers.Step:
    model, batch = Ours(workload, **options).to(device), workload.batch(device)
    extra = {"auto": {"example": batch[0], "steps": _JOB_STEPS}, "cpu_workers": {"workers": 2, "example": batch[0]}}
    if placement != "local":  # which an unplaced model already is, without the packages that orc.place needs
        plan = stack.enter_context(orc.place(model, placement, **extra[placement]))
        if placement == "auto":
            print("  chose", plan.placement, *(reason for reason in plan.reasons if "auto" in reason), flush=True)
    optimizer = torch.optim.Adam(model.parameters()) if workload.stock else orc.optimizer(model, torch.optim.Adam)
    return training_step(model, optimizer, batch)


def measure(workload: Workload, makers: dict[str, Any], device: str, rounds: int = 7) -> dict[str, Any]:
    with ExitStack() as stack:
        steps, warm_up, losses = {}, {}, {}
        for name, make in makers.items():
            began = time.perf_counter()
            torch.set_num_threads(granted_cpus())
            if (step := make(workload, device, stack)) is not None:
                losses[name] = [float(step()) for _ in range(_CHECKED_STEPS)][-1]
                steps[name], warm_up[name] = step, time.perf_counter() - began
        for name, loss in losses.items():
            if not math.isclose(loss, losses["loop"], rel_tol=2e-3):
                raise AssertionError(f"{name} does not compute what the loop does: loss {loss}, not {losses['loop']}")
        seconds = race(steps, sorted({1, granted_cpus()}), rounds)
    speed_up = {name: seconds["loop"] / own for name, own in seconds.items()}
    return {"ms": {name: own * 1000 for name, own in seconds.items()}, "speed_up": speed_up, "warm_up_seconds": warm_up}


def matmul_rate(device: str) -> float:
    """GFLOP/s."""
    a = torch.randn(2048, 2048, device=device)
    torch.set_num_threads(granted_cpus())
    return 2 * 2048**3 / min(seconds_per_call(lambda: a @ a, 0.2) for _ in range(3)) / 1e9


def run(name: str, device: str, chosen_peers: Sequence[str], with_ray: bool) -> dict[str, Any]:
    workload = WORKLOADS[name]
    makers = {"loop": peers.loop, "ours": ours} | {peer: peers.PEERS[peer] for peer in chosen_peers}
    if device == "cuda" and workload.kind == "split" and workload.widths:
        makers["ours, graphs"] = lambda *args: ours(*args, cuda_graphs=True)
    with ExitStack() as stack:
        if workload.kind == "headed" and with_ray:
            stack.enter_context(_ray())
            makers |= {"ours": lambda *args: ours(*args, "cpu_workers"), "ours, local": ours}
        result = measure(workload, makers, device)
    return result | {"floor": workload.floor, "gflops": workload.flops() / result["ms"]["ours"] / 1e6}


def _ray(crews: int = 1) -> Any:
    from orchestrator.cluster import runtime

    return runtime.session(None, cpus=crews * granted_cpus(), dashboard=False)


def automatic(names: Sequence[str]) -> dict[str, Any]:
    """`auto` beside each fixed placement: its step time over the best one's."""
    found = {}
    with _ray(crews=2):  # "auto" may keep workers of its own
        for name in names:
            makers = {p: lambda *args, p=p: ours(*args, p) for p in ("auto", "local", "cpu_workers")}
            times = measure(WORKLOADS[name], makers | {"loop": peers.loop}, "cpu", rounds=21)["ms"]
            found[name] = times | {"auto over best": times["auto"] / min(t for p, t in times.items() if p != "auto")}
    return found
