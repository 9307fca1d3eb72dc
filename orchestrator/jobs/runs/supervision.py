"""Seeing a run through signals and lost actors, in the same way for `train` and `search`.

An interruption names the way to go on.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.base import collector
from orchestrator.base.files import new_run_folder
from orchestrator.cluster import runtime
from orchestrator.errors import ActorLost, Interrupted, NodeLost
from orchestrator.jobs.config import Config
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.signals import Signals, resume_command
from orchestrator.placement import launch
from orchestrator.placement.options import Placement
from orchestrator.tracking.console import say


@contextmanager
def command_run(config: Config, command: str) -> Iterator[tuple[Path, Signals]]:
    """The run's folder, which is not made yet, and the signals that it has to answer."""
    new = new_run_folder("" if command == "train" else f"{command}-")
    path = Path(config.resume or config.output_dir or new).expanduser().resolve()
    if not config.resume:
        folder.require_unused(path)
    with Signals() as signals, collector.leaving_alone():
        try:
            yield path, signals
        except KeyboardInterrupt:
            remedy = f" Continue with:\n  {resume_command(path, command)}" if (path / "run.json").exists() else ""
            raise Interrupted(f"Interrupted.{remedy}", signals.number or 2) from None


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
        say(session.link)
        if not (config.tracking.keep_ray or runtime.cluster_address(options.address)):
            say("  It ends with this run. tracking.keep_ray=600 keeps it for ten minutes more.")
