"""Running a job on actors, and seeing it through their faults."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.cluster.plan import Plan
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.jobs.signals import Signals, resume_command
from orchestrator.placement import launch
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Workload
from orchestrator.tracking.console import say


class SupervisedRun(NamedTuple):
    result: Any  # what the job returned
    restarts: int
    ready_at: float  # the `time.monotonic()` at which the actors were first ready


def supervise(
    job: Callable[..., Any],
    options: Placement,
    work: Workload,
    *,
    folder: Path,
    restarts: int,
    dashboard: bool,
    on_plan: Callable[[Plan], None],
    emit: Callable[[Any], None],
    signals: Signals,
    stack: ExitStack,
) -> SupervisedRun:
    """Run `job(device, emit, stop, workers)` in the coordinator, and again after each of up to `restarts` lost actors.

    The job must continue from its own last checkpoint. `on_plan` gets each new plan before the job does.
    Ray and the actors stay up until `stack` closes. A signal that the job cannot answer raises KeyboardInterrupt.
    """
    remedy = f"Continue with:\n  {resume_command(folder)}"
    try:
        session = stack.enter_context(launch.ray_session(options, dashboard))
    except PlacementError as error:
        raise PlacementError(f"{error} {remedy}") from error
    from orchestrator.cluster.actors import Fallback
    from orchestrator.cluster.answers import NodeLost

    if session.dashboard:
        token = f"  (it asks for the token that this prints: {session.token_hint})" if session.token_hint else ""
        say(f"Ray dashboard: {session.dashboard}/#/actors{token}")

    def pass_on(event: Any) -> None:
        (on_plan(actors.plan) if isinstance(event, Fallback) else emit(event))

    launched = stack.enter_context(ExitStack())
    lost_nodes: list[str] = []
    actors: Any = None
    ready_at, used = None, 0
    while True:
        try:
            signals.deferring = False  # until the job runs there is nothing to save
            if actors is not None and (gone := actors.repair()):
                say(f"Node {gone[0][:8]} is lost. Planning without it.")
                lost_nodes, actors = lost_nodes + gone, None
            if actors is None:
                launched.close()
                actors = launched.enter_context(
                    launch.launch(options, work, coordinator=True, say=say, without=lost_nodes)
                )
                on_plan(actors.plan)
            signals.deferring, ready_at = True, ready_at or time.monotonic()
            return SupervisedRun(actors.run(job, folder.name, pass_on, signals, options.timeout), used, ready_at)
        except ActorLost as error:
            what = str(error).partition(" The placed members")[0]
            if signals():
                say(f"{what} The last checkpoint stands.")
                raise KeyboardInterrupt from None
            if isinstance(error, NodeLost):
                raise ActorLost(f"{what} {remedy}") from None
            if (used := used + 1) > restarts:
                raise ActorLost(f"{what} That is more than train.restarts={restarts} allows. {remedy}") from None
            say(f"{what} Restarting from the last checkpoint ({used} of {restarts}).")
        except PlacementError as error:
            if ready_at is None:
                raise
            raise PlacementError(f"{error} {remedy}") from error
