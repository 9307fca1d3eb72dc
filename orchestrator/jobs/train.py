"""The `train` and `plan` commands: prepare a job, place it, and see it through faults."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from orchestrator.cluster.plan import Plan
from orchestrator.data.rows import Data
from orchestrator.errors import InputError
from orchestrator.files import write_json
from orchestrator.jobs import build, folder
from orchestrator.jobs.checkpoints import Checkpoints
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.record import Record, stored_config
from orchestrator.jobs.signals import Interrupted, Signals, resume_command
from orchestrator.jobs.supervision import supervise
from orchestrator.jobs.training.batches import steps_per_epoch
from orchestrator.jobs.training.job import Job
from orchestrator.jobs.training.strategies import own_losses
from orchestrator.optim.optimizer import Optimizer
from orchestrator.placement import launch, probe, survey
from orchestrator.placement.explain import explain
from orchestrator.placement.options import IN_PROCESS
from orchestrator.placement.settings import applied
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say

_LABEL_SAMPLE = 1024  # rows, for the expected load of routed members


def train(config: Config) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    path = Path(config.resume or config.output_dir or folder.new_path()).expanduser().resolve()
    if config.resume:
        folder.require_same(path, folder.job_of(from_stored(folder.read_record(path)["config"])), folder.job_of(config))
    else:
        folder.require_unused(path)
    with Signals() as signals:
        try:
            if config.data.repeats == 1:
                return _train_once(config, path, 0, signals)
            return _train_repeats(config, path, signals)
        except KeyboardInterrupt:
            remedy = f" Continue with:\n  {resume_command(path)}" if (path / "run.json").exists() else ""
            raise Interrupted(f"Interrupted.{remedy}", signals.number or 2) from None


def _train_repeats(config: Config, path: Path, signals: Signals) -> dict[str, Any]:
    build.data(config)  # bad input must not leave a folder behind
    with folder.claimed(path, bool(config.resume)):
        write_json(path / "run.json", {"format": folder.FORMAT, "config": stored_config(config)})
        config = replace(config, tracking=replace(config.tracking, comparison=config.tracking.comparison or path.name))
        results = []
        for repeat in range(config.data.repeats):
            say(f"Repeat {repeat + 1} of {config.data.repeats}")
            own = path / f"repeat-{repeat}"
            results.append(
                _train_once(
                    replace(config, resume=str(own) if (own / "run.json").exists() else None), own, repeat, signals
                )
            )
        columns = {name: [result["test"][name] for result in results] for name in results[0]["test"]}
        summary: dict[str, Any] = {
            key: results[-1][key] for key in ("format", "placement", "device", "workers", "mlflow_run_id")
        } | {
            "steps": sum(result["steps"] for result in results),
            "samples_per_second": statistics.fmean(result["samples_per_second"] for result in results),
            "train_loss": [statistics.fmean(epoch) for epoch in zip(*(result["train_loss"] for result in results))],
            "test": {name: float(np.mean(values)) for name, values in columns.items()},
            "test_standard_error": {name: float(np.std(v, ddof=1) / len(v) ** 0.5) for name, v in columns.items()},
            "repeats": [result["test"] for result in results],
        }
        write_json(path / "result.json", summary)
    errors = summary["test_standard_error"]
    say(
        f"Over {len(results)} repeats: "
        + ", ".join(f"{k} {v:.4f} +- {errors[k]:.4f}" for k, v in summary["test"].items())
    )
    return summary


def _example(data: Data, rows: int) -> Sequence[Any]:
    order = np.random.default_rng(0).choice(len(data.train), min(rows, len(data.train)), replace=False)
    return data.train.take(torch.from_numpy(order))[:-1]


def _prepare(config: Config, repeat: int) -> tuple[Data, nn.Module]:
    data = build.data(config, repeat)
    for note in data.notes:
        say(note)
    model = build.model(config, data.facts, repeat)
    for name in ("bootstrap", "independent"):
        if getattr(config.train, name) and not own_losses(model):
            raise InputError(
                f"train.{name} needs members with their own losses and no shared layer: model=ensemble, or a bare "
                "orc.Ensemble."
            )
    if config.train.bootstrap and "loss" in config.targets:
        raise InputError("train.bootstrap weights each row's loss, which it cannot do with a loss of your own.")
    made = build.optimizer_factory(config)(model, False)  # its mistakes show now, and not after Ray has started
    if config.train.independent and not isinstance(made, Optimizer):
        raise InputError("train.independent needs one of torch's own optimisers, which step each member by itself.")
    return data, model


def _resolve(config: Config, data: Data, model: nn.Module, stack: ExitStack) -> tuple[probe.Choice, Any]:
    """The placement to use and, for workers, what there is to place. Ray may then be running, in `stack`."""
    steps = config.train.epochs * steps_per_epoch(len(data.train), config.train.batch_size)
    choice = probe.choose(
        model,
        config.placement,
        _example(data, config.train.batch_size),
        steps,
        stack,
        hardware.usable_device(say),
        say,
        config.train.capture != "false",
    )
    if choice.options.name in IN_PROCESS:
        return choice, None
    held = survey.workload(model, _example(data, _LABEL_SAMPLE if data.facts.labels else config.train.batch_size))
    launch.check(choice.options, held)
    return choice, held


def plan(config: Config) -> Plan:
    data, model = _prepare(config, 0)
    with ExitStack() as stack:
        choice, held = _resolve(config, data, model, stack)
        made = choice.noted_in(launch.preview(choice.options, held))
    say(str(made))
    with applied(model, choice.options):
        say(str(explain(model, *_example(data, config.train.batch_size))))
    return made


def _train_once(config: Config, path: Path, repeat: int, signals: Signals) -> dict[str, Any]:
    signals.deferring = False
    data, model = _prepare(config, repeat)
    objective, began = build.objective(config, data.facts), time.monotonic()
    identity = {
        f"{name} data": rows and rows.digest()
        for name, rows in vars(data).items()
        if name in ("train", "validation", "test")
    }
    identity |= {
        f"weight {name}": f"{list(t.shape)} {t.dtype}"
        for name, t in model.state_dict().items()
        if not nn.parameter.is_lazy(t)
    }
    stored: dict[str, Any] = (
        folder.read_record(path)
        if config.resume
        else {"identity": identity, "facts": asdict(data.facts), "repeat": repeat}
    )
    folder.require_same(path, stored["identity"], identity)
    begun = -(-Checkpoints(path, 0).last_step() // steps_per_epoch(len(data.train), config.train.batch_size))
    if begun > config.train.epochs:
        raise InputError(f"{path} has already reached epoch {begun}. Set train.epochs to at least that.")
    with ExitStack() as stack:
        choice, held = _resolve(config, data, model, stack)
        first = launch.preview(choice.options) if held is None else None
        stack.enter_context(folder.claimed(path, bool(config.resume)))
        say(f"Run folder: {path}")
        record, status = Record(path, config, stored), "FAILED"
        try:
            placed = replace(config, placement=choice.options)
            job = Job(
                placed,
                data,
                model,
                objective,
                build.optimizer_factory(config),
                Plan("", ""),
                path,
                config.seed + repeat,
            )

            def begin(plan: Plan) -> None:
                job.plan = choice.noted_in(plan)
                record.begin(job.plan)

            if first is not None:
                begin(first)
                signals.deferring, startup = True, time.monotonic() - began
                result = job(hardware.usable_device(say), record, signals, ())
            else:
                outcome = supervise(
                    job,
                    choice.options,
                    held,
                    folder=path,
                    restarts=config.train.restarts,
                    dashboard=config.tracking.dashboard,
                    on_plan=begin,
                    emit=record,
                    signals=signals,
                    stack=stack,
                )
                result, startup = outcome.result | {"restarts": outcome.restarts}, outcome.ready_at - began
            if result.get("interrupted"):
                say(f"Wrote the checkpoint of step {result['steps']}.")
                raise KeyboardInterrupt
            where = {"placement": job.plan.placement, "device": job.plan.device, "workers": len(job.plan.workers)}
            result = record.finish(
                where | result | {"startup_seconds": startup, "predicted_step_seconds": choice.step_seconds}, data.facts
            )
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            record.close(status)
        scores = "".join(f", test {name} {value:.4f}" for name, value in result["test"].items())
        say(
            f"Done: {result['steps']} steps, {result['samples_per_second']:,.0f} rows/s{scores}. Results: "
            f"{path / 'result.json'}"
        )
        if held is not None and config.tracking.keep_ray:
            say(f"Ray stays up for {config.tracking.keep_ray:g} s. Ctrl-C ends it.")
            signals.wait(config.tracking.keep_ray)
    return result
