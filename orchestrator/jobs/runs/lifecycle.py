"""The beginning and the end of a run, which are the same for `train` and `search`.

However a run ends, its folder is unlocked, MLflow has its true status, and an interruption names the way to go on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.jobs.config import Config
from orchestrator.jobs.features import keep_backbone
from orchestrator.jobs.runs import folder
from orchestrator.jobs.runs.log import RunLog
from orchestrator.jobs.runs.signals import Interrupted, Signals, resume_command
from orchestrator.tracking.console import say


@contextmanager
def command_run(config: Config, command: str) -> Iterator[tuple[Path, Signals]]:
    """The run's folder, which is not made yet, and the signals that it has to answer."""
    new = folder.new_path("" if command == "train" else f"{command}-")
    path = Path(config.resume or config.output_dir or new).expanduser().resolve()
    if not config.resume:
        folder.require_unused(path)
    with Signals() as signals:
        try:
            yield path, signals
        except KeyboardInterrupt:
            remedy = f" Continue with:\n  {resume_command(path, command)}" if (path / "run.json").exists() else ""
            raise Interrupted(f"Interrupted.{remedy}", signals.number or 2) from None


@contextmanager
def logged(path: Path, config: Config, stored: dict[str, Any], signals: Signals) -> Iterator[RunLog]:
    """Claim the folder, and log to it and to MLflow. `stored` is the content of run.json."""
    with folder.claimed(path, bool(config.resume)):
        say(f"Run folder: {path}")
        keep_backbone(config, path)
        log, status = RunLog(path, config, stored), "FAILED"
        try:
            yield log
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            signals.deferring = status == "KILLED"  # otherwise a signal ends a long wait for MLflow
            log.close(status)
            signals.deferring = True
