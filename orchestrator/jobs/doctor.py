"""`orchestrator doctor`: what works on this machine. Each check trains a small model and compares it with the loop."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import fallbacks
from orchestrator.base import devices
from orchestrator.capture.function import Captured
from orchestrator.containers.ensemble import Ensemble
from orchestrator.containers.routed import Routed
from orchestrator.errors import OrchestratorError
from orchestrator.kernels.c_kernel import CKernel
from orchestrator.kernels.triton_kernel import TritonChain
from orchestrator.optim.optimizer import optimizer
from orchestrator.placement import launch, survey
from orchestrator.placement.explain import explain
from orchestrator.placement.options import Placement
from orchestrator.placement.settings import on_workers
from orchestrator.tracking import hardware
from orchestrator.transport import negotiation

_MEMBERS, _ROWS, _WIDTH = 4, 16, 16
_STEPS = 12  # enough for the coordinator to record a step, and then the workers
_TOLERANCE = 1e-3
_RATE, _EPS = 1e-2, 1e-3  # Adam's default eps would turn the rounding of a zero gradient into a whole step
_TIMEOUT = 20.0  # seconds for a worker's answer
_CPU = torch.device("cpu")


class _Unavailable(Exception):
    """A fast way is missing, but results are right without it."""


class _Checklist:
    """Prints a line for each check as soon as it has ended, so that the lines before a crash are not lost."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def run(self, name: str, check: Callable[..., str], *arguments: Any) -> bool:
        """`check` returns what it has seen. False if it failed."""
        began = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fallbacks.FallbackWarning)
            try:
                status, details = "ok", [check(*arguments)]
            except _Unavailable as error:
                status, details = "slower", [str(error)]
            except Exception as error:
                status, details = "FAILED", [f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"]
        if taken := [str(warning.message) for warning in caught if warning.category is fallbacks.FallbackWarning]:
            status, details = status.replace("ok", "slower"), [*details, *taken]
        print(f"{name:<32}{status:<7}{time.perf_counter() - began:5.1f} s  {'; '.join(details)}", flush=True)
        self.failed += [name] if status == "FAILED" else []
        return status != "FAILED"


def doctor() -> None:
    """Print the checks. Raises if one failed, but not if a fast way is merely missing."""
    for name, value in _machine().items():
        print(f"{name:<32}{value}")
    print()
    checks, gpus = _Checklist(), [devices.gpu(n) for n in range(len(hardware.gpus()))]
    checks.run("cpu: C kernel", _own_kernel, _CPU, CKernel.description)
    checks.run("cpu: recorded step", _recorded, _CPU, Ensemble)
    for gpu in gpus:
        checks.run(f"{gpu}: Triton kernels", _own_kernel, gpu, TritonChain.description)
        checks.run(f"{gpu}: graph", _recorded, gpu, Ensemble)
        checks.run(f"{gpu}: graph on streams", _recorded, gpu, partial(Ensemble, execution="loop"))
        checks.run(f"{gpu}: routed graph", _recorded, gpu, Routed)
    _check_workers(checks, gpus)
    if checks.failed:
        raise OrchestratorError(
            f"These checks failed: {', '.join(checks.failed)}. Put all the lines above in a report."
        )


def _machine() -> dict[str, str]:
    found = hardware.description()
    found["torch"] = (
        f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}, {torch.backends.cpu.get_cpu_capability()}"
    )
    found["triton"] = next((package.version for package in metadata.distributions(name="triton")), "none")
    hardware.usable_device(partial(found.__setitem__, "problem"))
    return found


def _model(kind: Callable[..., Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    members = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH)) for _ in range(_MEMBERS)]
    return kind(members).to(device)


def _train(model: Any, own_optimizer: torch.optim.Optimizer, x: Tensor, *labels: Tensor) -> Tensor:
    own_optimizer.zero_grad()
    loss = (model(x, *labels) - x).square().mean()
    loss.backward()
    own_optimizer.step()
    return loss.detach()


def _compare(model: Any, device: torch.device, recorded: bool) -> str:
    """Train `model` on `device`, and one like it in the plain loop on the CPU."""
    loop = _model(type(model), _CPU)
    loop.execution = "loop"
    ours: Any = partial(_train, model, optimizer(model, torch.optim.Adam, lr=_RATE, eps=_EPS))
    ours = Captured(ours, require=False, batches=False) if recorded else ours  # a batched loop would need no streams
    theirs = partial(_train, loop, torch.optim.Adam(loop.parameters(), lr=_RATE, eps=_EPS))
    for step in range(_STEPS):
        batch = [
            torch.randn(_ROWS, _WIDTH),
            *([torch.randint(_MEMBERS, (_ROWS,))] if isinstance(model, Routed) else []),
        ]
        began = time.perf_counter()
        found = ours(*(tensor.to(device) for tensor in batch)).item()
        seconds, expected = time.perf_counter() - began, theirs(*batch).item()
        if not abs(found - expected) <= _TOLERANCE * expected:
            raise ArithmeticError(f"the loss of step {step} is {found:.6g}, and the loop's is {expected:.6g}")
    if recorded and not ours.recorded:
        raise _Unavailable(f"the step is not replayed: {ours.reason}")
    return f"the loop's losses, {seconds * 1000:.2f} ms a step"


def _own_kernel(device: torch.device, description: str) -> str:
    model = _model(Ensemble, device)
    seen = _compare(model, device, recorded=False)
    if (used := explain(model).containers[0].groups[0].reason) != description:
        raise _Unavailable(f"{seen}, but with {used}")
    return seen


def _recorded(device: torch.device, kind: Callable[..., Any]) -> str:
    return _compare(_model(kind, device), device, recorded=True)


def _check_workers(checks: _Checklist, gpus: list[torch.device]) -> None:
    """One worker, or with several GPUs two, of which the second has a GPU to itself."""
    device, count = (gpus[0], min(len(gpus), 2)) if gpus else (_CPU, 1)
    options = Placement("per_gpu" if gpus else "cpu_workers", workers=count)
    with ExitStack() as stack:
        started = []

        def start() -> str:
            started.append(stack.enter_context(launch.launch(options, survey.workload(_model(Ensemble, _CPU)))))
            return f"started {count} worker{'s' * (count > 1)} on {started[0].plan.device}"

        if checks.run("Ray", start):
            unsuitable = {"cuda_ipc": not gpus, "nccl": count < 2}
            for name in (name for name in negotiation.TRANSPORTS if not unsuitable.get(name)):
                checks.run(f"transport: {name}", _on_workers, started[0], device, name)


def _on_workers(actors: Any, device: torch.device, transport: str) -> str:
    model, workers = _model(Ensemble, device), replace(actors.workers, transport=transport)
    with on_workers(model, workers, actors.plan, _TIMEOUT) as site:
        if transport not in site.plan.transports:
            raise _Unavailable("this system does not have it")
        seen = _compare(model, device, recorded=True)
        if reasons := [reason for reason in site.client.replay_reasons() if reason] + site.client.fallbacks():
            raise _Unavailable(f"{seen}, but on a worker {reasons[0]}")
    return seen
