"""`hydra/launcher=orchestrator`: the jobs of any Hydra application's `-m`, as the runs of a sweep.

Every Hydra application imports this, by way of hydra_plugins/, so torch is imported only when it launches.
"""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job, setup_globals
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf, open_dict

from orchestrator.errors import RemoteError
from orchestrator.placement.options import parse


@dataclass
class LauncherConfig:
    """The options of `orc.map`."""

    _target_: str = "hydra_plugins.orchestrator_launcher.OrchestratorLauncher"
    placement: str = "auto"
    workers: int | None = None
    fraction: float | None = None
    address: str | None = None
    require_gpu: bool = False
    timeout: float = 300.0
    wait: float | None = None
    name: str | None = None
    tracking: dict[str, Any] = field(default_factory=lambda: {"enabled": True, "uri": None, "experiment": None})


class _Job:
    """Hydra keeps its config store and OmegaConf's resolvers in singletons, which a worker needs too."""

    def __init__(self, context: Any, task_function: Any) -> None:
        self.context, self.task_function = context, task_function

    def __getstate__(self) -> Any:
        return vars(self), Singleton.get_state()

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        Singleton.set_state(state[1])
        setup_globals()

    def __call__(self, config: Any) -> JobReturn:
        returned = run_job(self.task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)
        returned.return_value  # noqa: B018  It raises what the job has raised.
        return returned


class SweepLauncher(Launcher, Callback):
    """A sweeper may launch several batches. They share their workers and their MLflow run."""

    def __init__(self, placement: str, name: str | None, tracking: Any, **options: Any) -> None:
        self._options, self._name, self._tracking = parse(placement, options), name, dict(tracking)
        self._stack = ExitStack()
        self._sweep: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._context, self._task_function, self._config = hydra_context, task_function, config

    def _open(self) -> Any:
        from orchestrator.compat.signals import before_exit
        from orchestrator.sweeps.record import Record
        from orchestrator.sweeps.sweep import Sweep

        hydra, stack = self._config.hydra, self._stack
        record = Record(Path(hydra.sweep.dir).resolve(), self._name or hydra.job.name, self._tracking, None, stack)
        stack.callback(record.conclude)
        job = _Job(replace(self._context, callbacks=copy.copy(self._context.callbacks)), self._task_function)
        self._context.callbacks.callbacks = [*self._context.callbacks.callbacks, self]  # the jobs' own lack this one
        before_exit(self._after_an_error)  # if the sweeper raises, Hydra calls no callback
        return Sweep(job, self._options, record, stack, lambda own: own and own.return_value, self._task_function)

    def _after_an_error(self) -> None:
        from orchestrator.cluster import runtime

        self._stack.__exit__(RemoteError, RemoteError(), None)
        runtime.release()

    def on_multirun_end(self, config: Any, **kwargs: Any) -> None:
        self._stack.close()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from orchestrator.sweeps import summary

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        configs = [self._context.config_loader.load_sweep_config(self._config, list(own)) for own in job_overrides]
        params = []
        for number, (config, overrides) in enumerate(zip(configs, job_overrides), initial_job_idx):
            with open_dict(config):
                config.hydra.job.id = config.hydra.job.num = number
            values: Any = OmegaConf.to_container(config)
            del values["hydra"]
            typed = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
            # A group's choice stands for its file, whose keys would otherwise crowd the run's name.
            files = tuple(f"{key.replace('/', '.')}." for key in typed if key in config.hydra.runtime.choices)
            params.append(typed | {k: v for k, v in summary.parameters(values).items() if not k.startswith(files)})
        try:
            self._sweep = self._sweep or self._open()
            runs = self._sweep.run(configs, params)
        except BaseException as error:
            self._stack.__exit__(type(error), error, error.__traceback__)
            raise
        failed = [run.name for run in runs if run.outcome.error is not None]
        return [_returned(run, overrides, failed) for run, overrides in zip(runs, job_overrides)]


def _returned(run: Any, overrides: Sequence[str], all_failed: list[str]) -> JobReturn:
    if run.outcome.error is None and run.outcome.result is not None:
        return run.outcome.result
    failed = run.outcome.error is not None  # or else it has ended with sys.exit(0)
    returned = JobReturn(overrides, status=JobStatus.FAILED if failed else JobStatus.COMPLETED)
    listing = f"All that failed: {', '.join(all_failed)}." * (len(all_failed) > 1)  # Hydra raises only the first
    returned.return_value = RemoteError(f"{run.name} failed:\n{run.outcome.error}{listing}") if failed else None
    return returned
