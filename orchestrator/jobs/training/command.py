"""The `train` and `plan` commands: prepare a job, place it, and see it through faults."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base.files import write_json
from orchestrator.cluster.plan import Plan
from orchestrator.data.rows import Data, DatasetInfo, input_summary
from orchestrator.errors import ActorLost, InputError, PlacementError
from orchestrator.jobs import baselines, build
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.runs import folder, tensor_files
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.runs.log import RunLog, logged, stored_config
from orchestrator.jobs.runs.signals import Signals, resume_command
from orchestrator.jobs.runs.supervision import Restarts, command_run, start_ray
from orchestrator.jobs.training.batches import steps_per_epoch
from orchestrator.jobs.training.evaluation import describe_splits, say_ranking, splits_summary
from orchestrator.jobs.training.loop import run_job
from orchestrator.jobs.training.state import Setup, own_losses
from orchestrator.optim.optimizer import Optimizer
from orchestrator.placement import launch, probe, survey
from orchestrator.placement.explain import explain
from orchestrator.placement.options import IN_PROCESS
from orchestrator.placement.planner import Workload
from orchestrator.placement.settings import applied
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say

_LABEL_SAMPLE = 1024  # rows, for the expected load of routed members


def train(config: Config) -> dict[str, Any]:
    """Returns what it writes to result.json."""
    config = build.settled(config)
    with command_run(config, "train") as (path, signals):
        if config.resume:
            then = from_stored(folder.read_record(path)["config"])
            folder.require_same(path, folder.job_of(then), folder.job_of(config))
        if config.data.repeats == config.data.folds == 1:
            result = _train_once(config, path, 0, signals)
        else:
            result = _train_repeats(config, path, signals)
        say_ranking(result)
    return result


def _train_repeats(config: Config, path: Path, signals: Signals) -> dict[str, Any]:
    """A run in a folder of its own for each repeat, or each fold."""
    if not config.resume:
        _prepare(config, 0)  # bad input must not leave a folder behind
    kind, folders = folder.split_kind(config), folder.of_splits(config, path)
    with folder.claimed(path, bool(config.resume)):
        write_json(path / "run.json", {"format": folder.FORMAT, "config": stored_config(config)})
        config = replace(config, tracking=replace(config.tracking, comparison=config.tracking.comparison or path.name))
        results = []
        for n, own in enumerate(folders):
            say(f"{kind.title()} {n + 1} of {len(folders)}")
            resume = str(own) if (own / "run.json").exists() else None
            results.append(_train_once(replace(config, resume=resume), own, n, signals))
        summary = splits_summary(kind, results)
        write_json(path / "result.json", summary)
    say(describe_splits(kind, summary))
    facts = DatasetInfo(**folder.read_record(folders[0])["facts"])
    for line in baselines.verdict(summary, build.objective(config, facts)):
        say(line)
    return summary


def _example(data: Data, rows: int) -> Sequence[Any]:
    order = np.random.default_rng(0).choice(len(data.train), min(rows, len(data.train)), replace=False)
    return data.train.take(torch.from_numpy(order))[:-1]


def _prepare(config: Config, repeat: int, facts: DatasetInfo | None = None) -> tuple[Data, nn.Module]:
    data = build.data(config, repeat, facts)
    if config.train.patience is not None and data.validation is None:
        raise InputError("train.patience needs validation rows to judge by. Add data.validation_fraction=0.1.")
    model = build.model(config, data.facts, repeat)
    tensor_files.require_storable(model.state_dict())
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
    config = build.settled(config)
    data, model = _prepare(config, 0)
    for note in data.notes:
        say(note)
    with ExitStack() as stack:
        choice, held = _resolve(config, data, model, stack)
        made = choice.noted_in(launch.preview(choice.options, held))
    say(str(made))
    with applied(model, choice.options):
        say(str(explain(model, *_example(data, config.train.batch_size))))
    return made


def _stored(config: Config, path: Path, repeat: int, data: Data, model: nn.Module) -> dict[str, Any]:
    """The content of run.json. A run that is resumed must be the same job, and not yet past its last epoch."""
    identity = build.digests(data, config.data.workers)
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            identity[f"weight {name}"] = f"{list(value.shape)} {value.dtype}"
    stored = folder.record_for(path, config, identity, asdict(data.facts), repeat)
    begun = -(-Checkpoints(path, 0).last_step() // steps_per_epoch(len(data.train), config.train.batch_size))
    if begun > config.train.epochs:
        raise InputError(f"{path} has already reached epoch {begun}. Set train.epochs to at least that.")
    return stored | {"inputs": input_summary(data.train)}


def _train_once(config: Config, path: Path, repeat: int, signals: Signals) -> dict[str, Any]:
    signals.deferring = False
    facts = DatasetInfo(**folder.read_record(path)["facts"]) if config.resume else None
    data, model = _prepare(config, repeat, facts)
    for note in data.notes:
        say(note)
    objective, began = build.objective(config, data.facts), time.monotonic()
    if objective.metric is not None:
        say(f"Metric {objective.metric.name}: {'higher' if objective.metric.mode == 'max' else 'lower'} is better.")
    stored = _stored(config, path, repeat, data, model)
    with ExitStack() as stack:
        choice, held = _resolve(config, data, model, stack)
        # With workers, the plan is known only once they have started.
        plan = launch.preview(choice.options) if held is None else Plan("", "")
        placed, make_optimizer = replace(config, placement=choice.options), build.optimizer_factory(config)
        setup = Setup(placed, data, model, objective, make_optimizer, plan, path, config.seed + repeat)
        with logged(path, config, stored, signals) as log:

            def begin(plan: Plan) -> None:
                setup.plan = choice.noted_in(plan)
                log.begin(setup.plan)

            if held is None:
                begin(plan)
                signals.deferring, ready_at = True, time.monotonic()
                result = run_job(setup, hardware.usable_device(say), log, signals, ())
            else:
                result, ready_at = _supervise(setup, held, begin, log, signals, stack)
            if result.get("interrupted"):
                say(f"Wrote the checkpoint of step {result['steps']}.")
                raise KeyboardInterrupt
            times = {"startup_seconds": ready_at - began, "predicted_step_seconds": choice.step_seconds}
            result["baselines"], notes = baselines.scores(data, objective, config.data.workers)
            result = log.finish(result | times, data.facts)
        scores = "".join(f", test {name} {value:.4f}" for name, value in result["test"].items())
        speed = f"{result['samples_per_second']:,.0f} rows/s{' recorded' * result['recorded']}"
        say(f"Done: {result['steps']} steps, {speed}{scores}. Results: {path / 'result.json'}")
        for line in (*baselines.verdict(result, objective), *notes):
            say(line)
        if held is not None and config.tracking.keep_ray:
            say(f"Ray stays up for {config.tracking.keep_ray:g} s. Ctrl-C ends it.")
            signals.wait(config.tracking.keep_ray)
    return result


def _supervise(
    setup: Setup, held: Workload, begin: Callable[[Plan], None], log: RunLog, signals: Signals, stack: ExitStack
) -> tuple[dict[str, Any], float]:
    """Run the job in the coordinator, and again from its checkpoint after each lost actor that may be replaced.

    Returns its result, and the time at which the actors were first ready. `begin` gets each new plan before the job
    does. Ray and the actors stay up until `stack` closes. A signal that the job cannot answer raises KeyboardInterrupt.
    """
    assert setup.folder is not None
    config, remedy = setup.config, f"Continue with:\n  {resume_command(setup.folder)}"
    options, restarts = config.placement, Restarts(config)
    try:
        start_ray(options, config, stack)
    except PlacementError as error:
        raise PlacementError(f"{error} {remedy}") from error
    from orchestrator.cluster.actors import Fallback

    def pass_on(event: Any) -> None:
        (begin(actors.plan) if isinstance(event, Fallback) else log(event))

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
                    launch.launch(options, held, coordinator=True, say=say, without=lost_nodes)
                )
                begin(actors.plan)
            signals.deferring, ready_at = True, ready_at or time.monotonic()
            result = actors.run(partial(run_job, setup), setup.folder.name, pass_on, signals, options.timeout)
            return result | {"restarts": restarts.used}, ready_at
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
