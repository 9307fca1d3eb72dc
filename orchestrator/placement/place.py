"""`orc.place`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from orchestrator.cluster.plan import Plan
from orchestrator.containers.base import containers
from orchestrator.errors import PlacementError, one_of
from orchestrator.placement import probe, survey
from orchestrator.placement.options import IN_PROCESS, Placement
from orchestrator.placement.settings import applied, on_workers


def parse(placement: str, options: dict[str, Any]) -> Placement:
    for name in options:
        one_of("placement option", name, [field.name for field in fields(Placement)][1:])
    return Placement(placement, **options)


@contextmanager
def place(
    model: nn.Module,
    placement: str = "auto",
    *,
    example: Tensor | Sequence[Any] | None = None,
    steps: int | None = None,
    **options: Any,
) -> Iterator[Plan]:
    """Run the members of `model`'s containers under `placement` for the length of the block, which gets the plan.

    The options are `workers`, `fraction`, `execution`, `address`, `require_gpu`, `timeout` and `cuda_graphs`.
    `example` is one batch of arguments: "auto" measures with it, and routed members are spread by its labels.
    `steps` is how many will follow, so that "auto" can count start-up.
    """
    asked = parse(placement, options)
    if any(container.site is not None for container in containers(model).values()):
        raise PlacementError("This model is already placed. Leave the outer orc.place first.")
    example = (example,) if isinstance(example, Tensor) else example
    with ExitStack() as stack:
        choice = probe.choose(model, asked, example, steps, stack)
        chosen = choice.options
        stack.enter_context(applied(model, chosen))
        if chosen.name in IN_PROCESS:
            yield choice.noted_in(survey.plan_for(model, chosen))
            return
        held = survey.loads(model, example)
        if chosen.address is None:
            survey.plan_for(model, chosen, held)  # refuse before Ray starts
        stack.enter_context(survey.ray_session(chosen))
        crew = stack.enter_context(survey.start_actors(survey.plan_for(model, chosen, held), held, coordinator=False))
        if crew.plan.device == "cpu" and chosen.name != "cpu_workers":
            print(f"orchestrator: no GPU was found, so the workers of {chosen.name} run on the CPU.", file=sys.stderr)
        stack.enter_context(on_workers(model, crew.workers, crew.plan, chosen.timeout))
        yield choice.noted_in(crew.plan)
