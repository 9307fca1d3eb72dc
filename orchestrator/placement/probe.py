"""`auto`: time the candidates on copies of the model, and take the one that would finish first.

The real loss and optimiser are not known, so the timed step has stand-ins.
"""

import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from orchestrator.base import trees
from orchestrator.base.devices import device_of
from orchestrator.capture.function import capture
from orchestrator.cluster import runtime
from orchestrator.cluster.placed import obstacle
from orchestrator.cluster.plan import CUDA_CONTEXT, GB, Plan
from orchestrator.containers.base import containers
from orchestrator.containers.rehearsal import copy_of, put_back
from orchestrator.errors import PlacementError
from orchestrator.optim.optimizer import optimizer
from orchestrator.placement import launch, survey
from orchestrator.placement.options import Placement
from orchestrator.placement.settings import applied, on_workers

_WARM_UP, _FEWEST, _MOST = 4, 3, 60  # steps
_WARM_UP_RECORDED = 12  # the coordinator records first, and then its workers
_LONG_SECONDS = 0.5


def step_seconds(model: nn.Module, example: Sequence[Any], budget: float, recorded: bool = False) -> float:
    """The median time of a step with a stand-in loss and Adam, over about `budget` seconds. It trains `model`."""
    trainable = any(parameter.requires_grad for parameter in model.parameters())
    adam = optimizer(model, torch.optim.Adam, lr=1e-6) if trainable else None

    def step(*args: Any) -> None:
        if adam is not None:
            adam.zero_grad()
        outputs = [output for output in trees.tensors(model(*args)) if output.requires_grad]
        if outputs:
            torch.stack([output.square().mean() for output in outputs]).sum().backward()
        if adam is not None:
            adam.step()

    gpus = {tensor.device for tensor in trees.tensors(example) if tensor.is_cuda}
    run, warm_up = (capture(step), _WARM_UP_RECORDED) if recorded else (step, _WARM_UP)
    times: list[float] = []
    while len(times) < warm_up + _FEWEST or (len(times) < warm_up + _MOST and sum(times[warm_up:]) < budget):
        began = time.perf_counter()
        run(*example)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        times.append(time.perf_counter() - began)
        if len(times) == _WARM_UP and min(times) > _LONG_SECONDS:  # recording saves nothing of such a step
            run, warm_up = step, _WARM_UP
    return statistics.median(times[warm_up:])


START_SECONDS = 20.0  # Ray and its actors
_WORTH_PROBING = 3  # a job must last this many start-ups before one is spent on a probe
_MARGIN = 0.95  # a candidate must beat a simpler one by more than the noise
_QUICK_SECONDS, _CAREFUL_SECONDS = 0.25, 2.0  # for each candidate: careful once the job is long enough for workers


@dataclass(frozen=True)
class Choice:
    options: Placement
    reasons: tuple[str, ...]
    step_seconds: float | None = None

    def noted_in(self, plan: Plan) -> Plan:
        return replace(plan, reasons=self.reasons + plan.reasons, predicted_step_seconds=self.step_seconds)


class Timing(NamedTuple):
    options: Placement
    step_seconds: float
    start_seconds: float = 0.0

    def __str__(self) -> str:
        unfused = " unfused" if self.options.execution == "loop" else ""
        start = f" after {self.start_seconds:.0f} s of start-up" if self.start_seconds else ""
        return f"{self.options.name}{unfused} {self.step_seconds * 1000:.2f} ms{start}"


def choose(
    model: nn.Module,
    options: Placement,
    example: Sequence[Any] | None,
    steps: int | None,
    keep: ExitStack,
    device: torch.device | None = None,
    say: Callable[[str], None] | None = None,
    capture: bool = True,
) -> Choice:
    """Resolve `auto`. If workers win, Ray stays up in `keep`.

    `device` is where one process would move the model, and `capture` is whether the real step will be recorded.
    """
    if options.name != "auto":
        return Choice(options, ())
    if example is None:
        reason = "auto had no example to measure with, so it stays in this process."
        return Choice(replace(options, name="local"), (reason,))
    probe = _Probe(model, options, example, device, say, capture)
    had_ray = runtime.is_running()
    with ExitStack() as ray:
        if launch.is_on_cluster(options) and obstacle(model) is None:
            ray.enter_context(launch.ray_session(options))
        probe.time_here()
        if probe.workers_may_pay(steps):
            ray.enter_context(launch.ray_session(options))
            probe.time_workers()
        if not probe.timed:
            raise PlacementError(f"auto found no placement that works. {' '.join(probe.reasons)}")
        best = fastest(probe.timed, steps)
        if best.options.name != "local":
            keep.enter_context(ray.pop_all())
    if not had_ray:
        runtime.release()  # one that was started for workers which have lost
    if best.options.execution != options.execution:
        probe.reasons.insert(0, 'The loop was faster than fusing, so auto asks for execution="loop".')
    listing = ", ".join(map(str, probe.timed))
    return Choice(best.options, (f"auto measured a step: {listing}.", *probe.reasons), best.step_seconds)


@dataclass
class _Probe:
    model: nn.Module
    options: Placement
    example: Sequence[Any]
    device: torch.device | None
    say: Callable[[str], None] | None
    capture: bool
    timed: list[Timing] = field(default_factory=list)  # simplest first
    reasons: list[str] = field(default_factory=list)

    def time_here(self) -> None:
        if (reason := self._against_one_process()) is not None:
            self.reasons.append(f"local was ruled out: {reason}")
            return
        local = replace(self.options, name="local")
        # Fusing is a rule of thumb, and auto may overrule it.
        for candidate in [local, replace(local, execution="loop")] if local.execution is None else [local]:
            if (seconds := self._measure(candidate, _QUICK_SECONDS)) is not None:
                self.timed.append(Timing(candidate, seconds))

    def _against_one_process(self) -> str | None:
        device, here = self.device or device_of(self.model), survey.this_node()
        if device.type == "cuda":
            needed, room = survey.training_memory(self.model), here.gpus[device.index].memory - CUDA_CONTEXT
            if needed > room:
                return f"the model needs {needed / GB:.1f} GB to train, and its GPU has {room / GB:.1f} GB."
        if self.options.require_gpu and not here.gpus:
            return "require_gpu is set, but none was found here."
        if obstacle(self.model) is None and not launch.nodes()[0].cpus:
            return "this node offers the cluster no CPU."
        return None

    def workers_may_pay(self, steps: int | None) -> bool:
        alone = min((timing.step_seconds for timing in self.timed), default=math.inf) * (steps or 1)
        if steps is not None and alone < _WORTH_PROBING * START_SECONDS:
            self.reasons.append(
                f"{steps} steps take about {alone:.1f} s here, too short to repay starting Ray ({START_SECONDS:g} s)."
            )
            return False
        reason = "They cannot run on Windows." if sys.platform == "win32" else obstacle(self.model)
        if reason is not None:
            self.reasons.append(f"Workers were not tried. {reason}")
        return reason is None

    def time_workers(self) -> None:
        quickest = min((timing.step_seconds for timing in self.timed), default=0.0)
        for n, (candidate, seconds, _) in enumerate(self.timed):
            if seconds < 2 * quickest:
                self.timed[n] = Timing(candidate, self._measure(candidate, _CAREFUL_SECONDS) or seconds)
        gpus = sum(len(node.gpus) for node in launch.nodes())
        if not gpus:
            self._time_launch("per_gpu" if self.options.require_gpu else "cpu_workers")
            return
        if gpus > 1 or not self.timed or not survey.this_node().gpus:
            self._time_launch("per_gpu")
        self._time_launch("fractional")
        if not self.timed and not self.options.require_gpu:
            self._time_launch("cpu_workers")

    def _time_launch(self, name: str) -> None:
        candidate = replace(self.options, name=name, fraction=None if name == "per_gpu" else self.options.fraction)
        began = time.perf_counter()
        try:
            with launch.launch(candidate, survey.workload(self.model, self.example), say=self.say) as actors:
                start = time.perf_counter() - began
                if (seconds := self._measure(candidate, _CAREFUL_SECONDS, actors)) is not None:
                    self.timed.append(Timing(candidate, seconds, start))
        except PlacementError as error:
            self.reasons.append(f"{name} was ruled out: {error}")

    def _measure(self, candidate: Placement, budget: float, actors: Any = None) -> float | None:
        """None if the GPU has no room. Either way its memory is given back, for the job or for workers."""
        try:
            return self._measure_on_copy(candidate, budget, actors)
        except torch.OutOfMemoryError:
            self.reasons.append(f"{candidate.name} was ruled out: a step ran out of GPU memory.")
            return None
        finally:
            if torch.cuda.is_initialized():
                gc.collect()  # a model and its optimiser refer to each other
                torch.cuda.empty_cache()

    def _measure_on_copy(self, candidate: Placement, budget: float, actors: Any) -> float:
        where, placed = self.device, []
        if actors is not None:
            where = where or device_of(self.model)
            if self.device is not None and actors.plan.coordinator.gpu is None:
                where = torch.device("cpu")
            for container in containers(self.model, outermost=True).values():
                placed += [*container.parameters(), *container.buffers()]
        with copy_of(self.model, on_host=placed) as spare, applied(spare, candidate), ExitStack() as stack:
            inputs = trees.map_tensors(lambda t: t.detach().to(self.device and where, copy=True), tuple(self.example))
            stack.enter_context(put_back(spare, trees.map_tensors(lambda t: t.to(device_of(spare)), inputs), {}))
            if actors is not None:
                stack.enter_context(on_workers(spare, actors.workers, actors.plan, candidate.timeout, where))
            else:
                spare.to(where)
            return step_seconds(spare, inputs, budget, self.capture)


def fastest(timed: Sequence[Timing], steps: int | None) -> Timing:
    """`timed` has the simplest first."""

    def total(timing: Timing) -> float:
        return timing.step_seconds if steps is None else timing.step_seconds * steps + timing.start_seconds

    best = timed[0]
    for timing in timed[1:]:
        if total(timing) < _MARGIN * total(best):
            best = timing
    return best
