"""`orc.place`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from orchestrator.cluster import runtime
from orchestrator.cluster.plan import Plan
from orchestrator.containers.base import containers
from orchestrator.errors import PlacementError
from orchestrator.placement import launch, probe, survey
from orchestrator.placement.options import IN_PROCESS, parse
from orchestrator.placement.settings import applied, on_workers


@contextmanager
def place(
    model: nn.Module,
    placement: str = "auto",
    *,
    example: Tensor | Sequence[Any] | None = None,
    steps: int | None = None,
    capture: bool = False,
    **options: Any,
) -> Iterator[Plan]:
    """Run the members of `model`'s containers under `placement` for the length of the block, which gets the plan.

    Args:
        model: a module with containers in it. After the block it has its trained weights, on its own device.
        placement: "auto", "baseline", "local", "cpu_workers", "fractional" or "per_gpu".
        example: one batch of arguments. "auto" measures with it, and routed members are spread by its labels.
        steps: how many steps will follow, so that "auto" can count start-up.
        capture: whether your step is under `orc.capture`, so that "auto" times recorded steps.
        **options: `workers`, `fraction`, `execution`, `address`, `require_gpu`, `timeout` and `wait`.

    Examples:
        >>> model = orc.Ensemble([nn.Linear(8, 2) for _ in range(3)])
        >>> with orc.place(model, "local") as plan:
        ...     model(torch.randn(5, 8)).sum().backward()
        >>> plan.placement
        'local'
    """
    asked = parse(placement, options)
    if any(container.site is not None for container in containers(model).values()):
        raise PlacementError("This model is already placed. Leave the outer orc.place first.")
    example = (example,) if isinstance(example, Tensor) else example
    with ExitStack() as stack:
        choice = probe.choose(model, asked, example, steps, stack, capture=capture)
        chosen = choice.options
        stack.enter_context(applied(model, chosen))
        if chosen.name in IN_PROCESS:
            yield choice.noted_in(launch.preview(chosen))
            return
        actors = stack.enter_context(launch.launch(chosen, survey.workload(model, example)))
        if runtime.current().dashboard:
            print(runtime.current().link, file=sys.stderr)
        if actors.plan.device == "cpu" and chosen.name != "cpu_workers":
            print(f"orchestrator: no GPU was found, so the workers of {chosen.name} run on the CPU.", file=sys.stderr)
        remote = stack.enter_context(on_workers(model, actors.workers, actors.plan, chosen.timeout))
        yield choice.noted_in(remote.plan)
