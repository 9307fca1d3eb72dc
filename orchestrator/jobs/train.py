"""The `train` and `plan` commands: prepare a job, place it, and see it through faults."""

import shlex
import statistics
import sys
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
from orchestrator.errors import ActorLost, InputError
from orchestrator.files import write_json
from orchestrator.jobs import build, folder
from orchestrator.jobs.checkpoints import Checkpoints
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.record import Record, stored_config
from orchestrator.jobs.signals import Interrupted, Signals
from orchestrator.jobs.training.batches import steps_per_epoch
from orchestrator.jobs.training.job import Job
from orchestrator.jobs.training.strategies import own_losses
from orchestrator.optim.optimizer import Optimizer
from orchestrator.placement import probe, survey
from orchestrator.placement.explain import explain
from orchestrator.placement.options import IN_PROCESS
from orchestrator.placement.settings import applied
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
            program = f"python {sys.argv[0]}" if sys.argv[0].endswith("train.py") else "orchestrator train"
            command = f"{program} {shlex.quote(f'resume={path}')}"
            remedy = f" Continue with:\n  {command}" if (path / "run.json").exists() else ""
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


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
    """The placement to use and, for workers, the members' loads. Ray is then running, in `stack`."""
    steps = config.train.epochs * steps_per_epoch(len(data.train), config.train.batch_size)
    choice = probe.choose(
        model, config.placement, _example(data, config.train.batch_size), steps, stack, _device(), say
    )
    if choice.options.name in IN_PROCESS:
        return choice, None
    held = survey.loads(model, _example(data, _LABEL_SAMPLE if data.facts.labels else config.train.batch_size))
    if choice.options.address is None:
        survey.plan_for(model, choice.options, held)  # refuse before Ray starts
    return choice, held


def plan(config: Config) -> Plan:
    data, model = _prepare(config, 0)
    with ExitStack() as stack:
        choice, held = _resolve(config, data, model, stack)
        if held is not None and choice.options.address is not None:
            stack.enter_context(survey.ray_session(choice.options))
        made = choice.noted_in(survey.plan_for(model, choice.options, held))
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
        first = survey.plan_for(model, choice.options) if held is None else None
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
            if first is not None:
                job.plan = choice.noted_in(first)
                record.begin(job.plan)
                signals.deferring, startup = True, time.monotonic() - began
                result = job(_device(), record, signals, ())
            else:
                result, startup = _on_actors(job, choice, held, record, signals, stack, began)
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
            until = time.monotonic() + config.tracking.keep_ray
            while time.monotonic() < until and not signals():
                time.sleep(0.1)
    return result


def _on_actors(
    job: Job, choice: probe.Choice, held: Any, record: Record, signals: Signals, stack: ExitStack, began: float
) -> tuple[dict[str, Any], float]:
    """The result, and the seconds until the actors were ready. A lost actor means going back to a checkpoint."""
    options, allowed = choice.options, job.config.train.restarts
    session = stack.enter_context(survey.ray_session(options, job.config.tracking.dashboard))
    if session.dashboard:
        say(
            f"Ray dashboard: {session.dashboard}/#/actors  (it asks for the token that this prints: "
            f"{session.token_hint})"
        )
    actors = stack.enter_context(ExitStack())
    lost_nodes: list[str] = []
    crew, startup, restarts = None, None, 0
    while True:
        try:
            if crew is not None and (gone := crew.repair()):
                say(f"Node {gone[0][:8]} is lost. Planning without it.")
                lost_nodes, crew = lost_nodes + gone, None
            if crew is None:
                actors.close()
                crew = actors.enter_context(
                    survey.start_actors(survey.plan_for(job.model, options, held, lost_nodes), held, True, say)
                )
                job.plan = choice.noted_in(crew.plan)
                record.begin(job.plan)
            signals.deferring, startup = True, startup or time.monotonic() - began
            return crew.run(job, job.folder.name, record, signals, options.timeout) | {"restarts": restarts}, startup
        except ActorLost as error:
            if signals():
                raise KeyboardInterrupt from None
            what = str(error).partition(" The placed members")[0]
            restarts += 1
            if restarts > allowed:
                raise ActorLost(
                    f"{what} That is more than train.restarts={allowed} allows. Continue with resume={job.folder}"
                ) from None
            say(f"{what} Restarting from the last checkpoint ({restarts} of {allowed}).")
