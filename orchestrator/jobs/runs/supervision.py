"""Running on actors, and seeing a run through their faults. `train` and `search` follow the same `Restarts`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.cluster.plan import Plan
from orchestrator.errors import ActorLost, NodeLost, PlacementError
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs.signals import Signals, resume_command
from orchestrator.placement import launch
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Workload
from orchestrator.tracking.console import say


class SupervisedRun(NamedTuple):
    result: Any  # what the job returned
    restarts: int
    ready_at: float  # the `time.monotonic()` at which the actors were first ready


class Restarts:
    """Counts lost actors against train.restarts."""

    def __init__(self, config: Config) -> None:
        self._allowed, self.used = config.train.restarts, 0

    def spend(self, error: ActorLost, how: str) -> None:
        """Say that the run goes on, and `how`, or raise if it may not. The caller adds the command to resume with."""
        if isinstance(error, NodeLost):
            raise ActorLost(error.what) from None
        self.used += 1
        if self.used > self._allowed:
            raise ActorLost(f"{error.what} That is more than train.restarts={self._allowed} allows.") from None
        say(f"{error.what} {how} ({self.used} of {self._allowed}).")


def start_ray(options: Placement, config: Config, stack: ExitStack) -> None:
    """It stays up until `stack` closes."""
    session = stack.enter_context(launch.ray_session(options, config.tracking.dashboard))
    if session.dashboard:
        token = f"  (it asks for the token that this prints: {session.token_hint})" if session.token_hint else ""
        say(f"Ray dashboard: {session.dashboard}/#/actors{token}")


def supervise(
    job: Callable[..., Any],
    config: Config,
    work: Workload,
    *,
    folder: Path,
    on_plan: Callable[[Plan], None],
    emit: Callable[[Any], None],
    signals: Signals,
    stack: ExitStack,
) -> SupervisedRun:
    """Run `job(device, emit, stop, workers)` in the coordinator, and again after each lost actor that may be replaced.

    The job must continue from its own last checkpoint. `on_plan` gets each new plan before the job does.
    Ray and the actors stay up until `stack` closes. A signal that the job cannot answer raises KeyboardInterrupt.
    """
    options, restarts, remedy = config.placement, Restarts(config), f"Continue with:\n  {resume_command(folder)}"
    try:
        start_ray(options, config, stack)
    except PlacementError as error:
        raise PlacementError(f"{error} {remedy}") from error
    from orchestrator.cluster.actors import Fallback

    def pass_on(event: Any) -> None:
        (on_plan(actors.plan) if isinstance(event, Fallback) else emit(event))

    launched = stack.enter_context(ExitStack())
    lost_nodes: list[str] = []
    actors: Any = None
    ready_at = None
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
            return SupervisedRun(
                actors.run(job, folder.name, pass_on, signals, options.timeout), restarts.used, ready_at
            )
        except ActorLost as error:
            if signals():
                say(f"{error.what} The last checkpoint stands.")
                raise KeyboardInterrupt from None
            try:
                restarts.spend(error, "Restarting from the last checkpoint")
            except ActorLost as final:
                raise ActorLost(final.what, remedy) from None
        except PlacementError as error:
            if ready_at is None:
                raise
            raise PlacementError(f"{error} {remedy}") from error
