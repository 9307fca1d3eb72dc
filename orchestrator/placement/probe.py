"""`auto`: time the candidates on copies of the model, and take the one that would finish first."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from orchestrator import trees
from orchestrator.cluster.plan import Plan
from orchestrator.cluster.site import obstacle
from orchestrator.errors import PlacementError
from orchestrator.optim.optimizer import optimizer
from orchestrator.placement import survey
from orchestrator.placement.copies import copy_of
from orchestrator.placement.options import Placement
from orchestrator.placement.settings import applied, on_workers

START_SECONDS = 20.0  # Ray and its actors
_WORTH_PROBING = 3  # a job must last this many start-ups before one is spent on a probe
_MARGIN = 0.95  # a candidate must beat a simpler one by more than the noise
_WARM_UP, _FEWEST, _MOST = 4, 3, 60  # steps
_QUICK_SECONDS, _CAREFUL_SECONDS = 0.25, 2.0  # for each candidate: careful once the job is long enough for workers


@dataclass(frozen=True)
class Choice:
    options: Placement
    reasons: tuple[str, ...]
    step_seconds: float | None = None

    def noted_in(self, plan: Plan) -> Plan:
        return replace(plan, reasons=self.reasons + plan.reasons, predicted_step_seconds=self.step_seconds)


def step_seconds(model: nn.Module, example: Sequence[Any], budget: float) -> float:
    """The median time of a training step, with a stand-in loss."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    stepper = trainable and optimizer(model, torch.optim.Adam, lr=1e-6)
    times: list[float] = []
    while len(times) < _WARM_UP + _FEWEST or (len(times) < _MOST and sum(times[_WARM_UP:]) < budget):
        began = time.perf_counter()
        if stepper:
            stepper.zero_grad()
        outputs = [output for output in trees.tensors(model(*example)) if output.requires_grad]
        if outputs:
            torch.stack([output.square().mean() for output in outputs]).sum().backward()
        if stepper:
            stepper.step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[_WARM_UP:])


def choose(
    model: nn.Module,
    options: Placement,
    example: Sequence[Any] | None,
    steps: int | None,
    keep: ExitStack,
    device: torch.device | None = None,
    say: Callable[[str], None] | None = None,
) -> Choice:
    """Resolve `auto`. If workers win, Ray stays up in `keep`. `device` is where one process would put the model."""
    if options.name != "auto":
        return Choice(options, ())
    local = replace(options, name="local")
    if example is None:
        return Choice(local, ("auto had no example to measure with, so it stays in this process.",))

    def measure(candidate: Placement, budget: float, crew: Any = None) -> float:
        with copy_of(model) as spare, applied(spare, candidate), ExitStack() as stack:
            where = device if device is not None and candidate.name != "cpu_workers" else None
            inputs = trees.map_tensors(lambda t: t.detach().to(where, copy=True), tuple(example))
            if crew is not None:
                stack.enter_context(on_workers(spare, crew.workers, crew.plan, candidate.timeout, where))
            else:
                spare.to(where)
            return step_seconds(spare, inputs, budget)

    # Fusing is a rule of thumb, and auto may overrule it.
    here = [local, replace(local, execution="loop")] if options.execution is None else [local]
    timed = [(candidate, measure(candidate, _QUICK_SECONDS), 0.0) for candidate in here]
    reasons = []
    alone = min(seconds for _, seconds, _ in timed) * (steps or 0)
    if steps is not None and alone < _WORTH_PROBING * START_SECONDS:
        reasons.append(
            f"{steps} steps take about {alone:.1f} s here, too short to repay starting Ray ({START_SECONDS:g} s)."
        )
    elif (reason := obstacle(model)) is not None:
        reasons.append(f"Workers were not tried. {reason}")
    else:
        quickest = min(seconds for _, seconds, _ in timed)
        timed = [(c, measure(c, _CAREFUL_SECONDS) if s < 2 * quickest else s, 0.0) for c, s, _ in timed]
        with ExitStack() as ray:
            ray.enter_context(survey.ray_session(options))
            held = survey.loads(model, example)
            gpus = sum(len(node.gpus) for node in survey.machine())
            for name in ["cpu_workers"] if not gpus else ["per_gpu", "fractional"][gpus == 1 :]:
                candidate, began = (
                    replace(options, name=name, fraction=None if name == "per_gpu" else options.fraction),
                    time.perf_counter(),
                )
                try:
                    with survey.start_actors(survey.plan_for(model, candidate, held), held, False, say) as crew:
                        start = time.perf_counter() - began
                        timed.append((candidate, measure(candidate, _CAREFUL_SECONDS, crew), start))
                except PlacementError as error:
                    reasons.append(f"{name} was ruled out: {error}")
            if fastest(timed, steps)[0].name != "local":
                keep.enter_context(ray.pop_all())
    chosen, seconds, _ = fastest(timed, steps)
    if chosen.execution != options.execution:
        reasons.insert(0, 'The loop was faster than fusing, so auto asks for execution="loop".')
    listing = ", ".join(
        f"{c.name}{' unfused' * (c.execution == 'loop')} {s * 1000:.2f} ms"
        + (f" after {start:.0f} s of start-up" if start else "")
        for c, s, start in timed
    )
    return Choice(chosen, (f"auto measured a step: {listing}.", *reasons), seconds)


def fastest(timed: Sequence[tuple[Placement, float, float]], steps: int | None) -> tuple[Placement, float, float]:
    """Of (candidate, step seconds, start-up seconds), simplest first."""

    def total(entry: tuple[Placement, float, float]) -> float:
        return entry[1] if steps is None else entry[1] * steps + entry[2]

    best = timed[0]
    for entry in timed[1:]:
        best = entry if total(entry) < _MARGIN * total(best) else best
    return best
