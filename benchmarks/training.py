"""A whole training step, as a speed-up over the loop."""

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import orchestrator as orc
from benchmarks import peers
from benchmarks.timing import race, ratios, seconds_per_call
from benchmarks.workloads import SCAN_STEPS, WORKLOADS, Ours, Plain, Scans, Step, Workload, fed, scanned, step_function
from orchestrator.tracking.hardware import granted_cpus

_CHECKED_STEPS = 7
_JOB_STEPS = 1_000_000  # what "auto" is told lies ahead: so many that only the step time counts, as here
_SLOW_STEP = 0.5  # seconds; a workload whose loop is slower gets fewer rounds, and all the cores


def ours(
    workload: Workload,
    device: str,
    stack: ExitStack,
    placement: str = "local",
    recorded: bool = False,
    compile: bool = False,
    **options: Any,
) -> Step:
    model = (Plain(workload) if workload.plain else Ours(workload, **options)).to(device)
    batches = workload.batches(device)
    example = batches[0][:-1]
    extra = {"auto": {"example": example, "steps": _JOB_STEPS}, "cpu_workers": {"workers": 2, "example": example}}
    if placement != "local":  # which an unplaced model already is, without the packages that orc.place needs
        plan = stack.enter_context(orc.place(model, placement, **extra[placement]))
        if placement == "auto":
            print("  chose", plan.placement, *(reason for reason in plan.reasons if "auto" in reason), flush=True)
    optimizer = torch.optim.Adam(model.parameters()) if workload.stock else orc.optimizer(model, torch.optim.Adam)
    step = step_function(workload, model, optimizer)
    return fed(orc.capture(step, compile=compile) if recorded else step, batches)


def in_scans(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if not workload.scans:
        return None
    return scanned(ours(workload, device, stack, recorded=True).function, workload.batches(device))


def _warm_up(step: Step) -> float:
    """Returns the loss of the step that is checked."""
    if isinstance(step, Scans):
        return float(step()[_CHECKED_STEPS - 1])
    return [float(step()) for _ in range(_CHECKED_STEPS)][-1]


def _require_the_loops(losses: dict[str, float], workload: Workload) -> None:
    deep = workload.make is not None and len(workload.shape) > 1  # rounding grows, and a GPU uses TF32
    for name, loss in losses.items():
        if not math.isclose(
            loss, losses["loop"], rel_tol=5e-2 if workload.random or workload.autocast or deep else 2e-3
        ):
            raise AssertionError(f"{name} does not compute what the loop does: loss {loss}, not {losses['loop']}")


def measure(workload: Workload, makers: dict[str, Any], device: str, rounds: int = 7) -> dict[str, Any]:
    with ExitStack() as stack:
        steps, warm_up, losses = {}, {}, {}
        for name, make in makers.items():
            began = time.perf_counter()
            torch.set_num_threads(granted_cpus())
            if (step := make(workload, device, stack)) is not None:
                losses[name] = _warm_up(step)
                steps[name], warm_up[name] = step, time.perf_counter() - began
        _require_the_loops(losses, workload)
        slow = warm_up["loop"] > _CHECKED_STEPS * _SLOW_STEP
        threads = [granted_cpus()] if slow or device == "cuda" else sorted({1, granted_cpus()})
        seconds = race(steps, threads, 3 if slow else rounds)
        seconds |= {name: seconds[name] / SCAN_STEPS for name, step in steps.items() if isinstance(step, Scans)}
        captured = getattr(steps.get("recorded"), "function", None)
    return {
        "ms": {name: own * 1000 for name, own in seconds.items()},
        "speed_up": {name: seconds["loop"] / own for name, own in seconds.items()},
        "warm_up_seconds": warm_up,
        "recording": captured and (captured.reason or _size_of(captured)),
    }


def _size_of(step: Any) -> str:
    """A step that is replayed reads no value on the host, except in its host calls."""
    (replayer, *_), *_ = [signature.replayers for signature in step._signatures.values() if signature.replayers]
    host_calls = sum(node.kind.name == "HOST" for node in replayer.recording.trace.nodes)
    return f"{len(replayer.nodes)} operators, {host_calls} host calls"


def matmul_rate(device: str) -> float:
    """GFLOP/s."""
    a = torch.randn(2048, 2048, device=device)
    torch.set_num_threads(granted_cpus())
    return 2 * 2048**3 / min(seconds_per_call(lambda: a @ a, 0.2) for _ in range(3)) / 1e9


def run(name: str, device: str, chosen_peers: Sequence[str], with_ray: bool) -> dict[str, Any]:
    workload = WORKLOADS[name]
    makers = {"loop": peers.loop, "eager": ours, "recorded": partial(ours, recorded=True), "scan": in_scans}
    if workload.floors.compiled:
        makers["compiled"] = partial(ours, recorded=True, compile=True)
    makers |= {peer: peers.PEERS[peer] for peer in chosen_peers}
    with ExitStack() as stack:
        if workload.placed and with_ray:
            stack.enter_context(ray_for(crews=2))
            makers["recorded, local"] = makers["recorded"]
            makers |= {who: partial(makers[who], placement="cpu_workers") for who in ("eager", "recorded")}
        result = measure(workload, makers, device)
    floors = workload.floors
    floors = {"recorded": floors.gpu} if device == "cuda" else {"eager": floors.eager, "recorded": floors.recorded}
    if workload.floors.compiled and device == "cpu":
        over_recorded = (workload.floors.over_recorded or 0) * result["speed_up"]["recorded"]
        floors["compiled"] = max(workload.floors.compiled, round(over_recorded, 1))
    return result | {"floors": floors, "gflops": workload.flops() / result["ms"]["recorded"] / 1e6}


def routed_choice() -> dict[str, Any]:
    """`execution="auto"` over the better of "fused" and "loop", from 4 to 1,000 labels."""
    found = {}
    torch.set_num_threads(granted_cpus())
    names = ("routed", "routed-normed", "routed-wide", "routed-conv")
    for name, labels, skew in itertools.product(names, (4, 16, 100, 1000), (0, 1.5)):
        workload = replace(WORKLOADS[name], members=labels, skew=skew)
        if (name, labels) == ("routed-wide", 1000):  # three times 8 GB of weights and state
            continue
        steps = {how: ours(workload, "cpu", ExitStack(), execution=how) for how in ("loop", "fused", "auto")}
        _require_the_loops({how: _warm_up(step) for how, step in steps.items()}, workload)
        times = ratios(steps, "auto", 30 if name in names[:2] else 6)
        over = 1 / min(times["loop"], times["fused"])
        found[f"{name}, {labels} {'skewed' if skew else 'even'}"] = times | {"auto over best": over}
    return found


def routed_scaling() -> dict[str, Any]:
    """What ten times the rows, or the labels, costs in time. "memory" has the same for memory."""
    found = {}
    torch.set_num_threads(granted_cpus())
    cases = [("rows", 10_000), ("rows", 100_000), ("members", 10), ("members", 100)]
    for name, (field, size) in itertools.product(("routed", "routed-normed"), cases):
        workloads = {n: replace(WORKLOADS[name], **{field: n}) for n in (size, 10 * size)}
        steps = {str(n): ours(workload, "cpu", ExitStack()) for n, workload in workloads.items()}
        for step in steps.values():
            _warm_up(step)
        found[f"{name}, {size:,} {field}"] = {"ten times as many": ratios(steps, str(size), 3)[str(10 * size)]}
    return found


def ray_for(crews: int = 1) -> Any:
    from orchestrator.cluster import runtime

    return runtime.session(None, cpus=crews * granted_cpus(), dashboard=False)


def automatic(names: Sequence[str]) -> dict[str, Any]:
    """`auto` beside each fixed placement: its step time over the best one's."""
    found = {}
    with ray_for(crews=2):  # "auto" may keep workers of its own
        for name in names:
            makers = {p: lambda *args, p=p: ours(*args, p) for p in ("auto", "local", "cpu_workers")}
            times = measure(WORKLOADS[name], makers | {"loop": peers.loop}, "cpu", rounds=21)["ms"]
            found[name] = times | {"auto over best": times["auto"] / min(t for p, t in times.items() if p != "auto")}
    return found
