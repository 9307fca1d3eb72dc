"""A training run: what happens between its steps. It is the same in the command's process and in the coordinator."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import optim

from orchestrator import fallbacks
from orchestrator.base.files import write_json
from orchestrator.base.randomness import RandomState
from orchestrator.cluster.protocol import request
from orchestrator.containers.base import containers
from orchestrator.containers.routed import Routed, count_rows
from orchestrator.errors import RecordingFailed
from orchestrator.jobs import build
from orchestrator.jobs.runs import tensor_files
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.training.batches import Order, bootstrap_draws
from orchestrator.jobs.training.evaluation import Evaluator
from orchestrator.jobs.training.progress import Meter, Replays, Reporter
from orchestrator.jobs.training.state import Parts, Setup, TrainingState, copy_of_weights
from orchestrator.jobs.training.step import Independent, InProcess, Step, Steps, capture_mode
from orchestrator.placement.settings import applied, on_workers
from orchestrator.tracking.events import Event, Message, Progress

_WARM_UP_STEPS, _WARM_UP_ON_WORKERS = 5, 9  # workers record during the coordinator's first replays


def run_job(
    setup: Setup, device: torch.device, emit: Callable[[Event], None], stop: Callable[[], bool], workers: Any
) -> dict[str, Any]:
    """Train from the folder's last checkpoint, or from the start. `workers` hold the members, if there are any."""
    config, model = setup.config, setup.model

    def attempt(capture: str) -> dict[str, Any]:
        checkpoints = None if setup.folder is None else Checkpoints(setup.folder, config.train.keep_checkpoints)
        saved = None if checkpoints is None else checkpoints.latest(lambda text: emit(Message(text)))
        if saved is not None:
            model.load_state_dict(saved["model"])
            emit(Message(f"Continuing from the checkpoint of step {saved['step']}."))
        build.seed(setup.seed)
        with applied(model, config.placement), ExitStack() as stack:
            site = None
            if workers:
                site = stack.enter_context(on_workers(model, workers, setup.plan, config.placement.timeout, device))
            else:
                model.to(device)
            loop = Loop(replace(setup, site=site), device, capture, checkpoints, emit)
            if saved is not None:
                loop.restore(saved)
            return loop.run(stop)

    if (capture := capture_mode(config)) != "auto":
        return attempt(capture)
    first_weights = copy_of_weights(model)
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    try:
        return attempt(capture)
    except RecordingFailed as error:
        emit(Message(f"The step failed under capture ({fallbacks.first_line(error)}). Going back to try it without."))
    model.load_state_dict(first_weights, strict=False)  # a checkpoint replaces them, if there is one
    for parameter, wanted in zip(model.parameters(), trainable):
        parameter.requires_grad_(wanted)
    return attempt("false")


def _relabelled(groups: list[dict[str, Any]], labels: Any) -> list[dict[str, Any]]:
    return [group | {"params": [labels[key] for key in group["params"]]} for group in groups]


class Loop:
    """Takes the steps, and decides when to measure, evaluate, save and stop."""

    def __init__(
        self,
        setup: Setup,
        device: torch.device,
        capture: str,
        checkpoints: Checkpoints | None,
        emit: Callable[[Event], None],
    ) -> None:
        self.setup, self._device, self._checkpoints, self._emit = setup, device, checkpoints, emit
        model, data, options, site = setup.model, setup.data, setup.config.train, setup.site
        self._options = options
        self._optimizer = setup.make_optimizer(model, setup.plan.placement == "baseline")
        self._order = Order({0: data.train}, [(0, setup.seed)], options.batch_size)
        self._steps = self._order.per_epoch * options.epochs
        self._parts = parts = Parts(model, data.facts.labels, options.patience)
        tallies = {  # on the device, so that a replay counts too
            name: torch.zeros(len(container), dtype=torch.long, device=device)
            for name, container in containers(model, outermost=True).items()
            if isinstance(container, Routed)
        }
        self.state = TrainingState(parts, tallies)
        draws = bootstrap_draws(len(data.train), len(parts.states), setup.seed) if options.bootstrap else None
        step = Step(self._order, data.augment, setup.objective, options.with_capture(capture), parts.separate, draws)
        if site is not None and options.independent:
            self._runner: Steps = Independent(step, site, self._optimizer, device)
        else:
            self._runner = InProcess(step, model, [self._optimizer], device, setup.config.data.workers)
        self._warm_up = _WARM_UP_STEPS if site is None else _WARM_UP_ON_WORKERS
        self._replays, self._odd_batches = Replays(emit), 0
        self._scheduler = optim.lr_scheduler.LambdaLR(self._optimizer, lambda epoch: options.rate_factor(epoch))
        self._meter = Meter(model, device, site.client if site else None)
        self._reporter = Reporter(self.state, self._steps, self._meter, emit)
        self._evaluator = Evaluator(setup, self.state, device, emit, self._reporter.show)

    def _parameter_names(self) -> list[str]:
        """In the optimiser's order. Its state is stored by name, so as not to depend on fusion or placement."""
        names = {id(parameter): name for name, parameter in self.setup.model.named_parameters()}
        return [names[id(parameter)] for group in self._optimizer.param_groups for parameter in group["params"]]

    def save(self) -> None:
        setup, site = self.setup, self.setup.site
        self._settle()
        self.state.samples_per_second = self._meter.samples_per_second or self.state.samples_per_second
        if self._checkpoints is None:
            return
        saved = self.state.dump(setup.plan.placement)
        numbered, names = self._optimizer.state_dict(), self._parameter_names()
        saved["optimizer"] = {names[n]: own for n, own in sorted(numbered["state"].items())}
        saved["groups"] = _relabelled(numbered["param_groups"], names)
        saved["model"], saved["scheduler"] = setup.model.state_dict(), self._scheduler.state_dict()
        saved["random"] = [RandomState().dump(), *(site.client.run(lambda _: RandomState().dump()) if site else ())]
        self._checkpoints.save(self.state.step, saved)

    def restore(self, saved: dict[str, Any]) -> None:
        """The rest of a checkpoint whose weights were loaded before the model was placed."""
        setup, site, scheduler = self.setup, self.setup.site, self._scheduler
        self.state.load(saved)
        if any(part.status != "training" for part in self._parts.states):
            # Members that are frozen at their first call are stacked apart, which rounds differently. So they are
            # called before that, as in the run that wrote the checkpoint. The call may have changed a buffer.
            self._evaluator.some_training_rows()
            setup.model.load_state_dict(saved["model"])
        numbers = {name: n for n, name in enumerate(self._parameter_names())}
        states = {numbers[name]: own for name, own in saved["optimizer"].items()}
        self._optimizer.load_state_dict({"state": states, "param_groups": _relabelled(saved["groups"], numbers)})
        scheduler.load_state_dict(saved["scheduler"])
        for group, base in zip(self._optimizer.param_groups, scheduler.base_lrs):  # train.epochs may have grown
            group["lr"] = base * self._options.rate_factor(scheduler.last_epoch)
        RandomState.load(saved["random"][0])
        if site is not None and len(saved["random"]) == len(site.client) + 1:
            for worker, own in enumerate(saved["random"][1:]):
                site.client.ask({worker: request(lambda _, state: RandomState.load(state), own)})

    def run(self, stop: Callable[[], bool]) -> dict[str, Any]:
        """The results, or `interrupted` and the step of the checkpoint if `stop()` became true."""
        if not self.state.step:
            self._parts.start_from(self._evaluator.some_training_rows())
        self._train_mode()
        self._meter.report()
        with closing(self._runner), ExitStack() as hooks:
            for name, tally in self.state.tallies.items():
                routed = self.setup.model.get_submodule(name)
                hooks.enter_context(routed.register_forward_hook(partial(count_rows, tally), with_kwargs=True))
            finished = self._take_steps(stop)
        self.save()
        if finished:
            speed = self.state.samples_per_second
            self._emit(Progress(self.state.step, self.state.step, self.state.curves["train"][-1], speed))
        return self._finish() if finished else {"interrupted": True, "steps": self.state.step}

    def _take_steps(self, stop: Callable[[], bool]) -> bool:
        """False if it was told to stop."""
        state, meter, reporter, runner = self.state, self._meter, self._reporter, self._runner
        per_epoch, every = self._order.per_epoch, self._options.checkpoint_every
        timeline = self.setup.config.tracking.timeline
        measured_from = state.step + min(self._warm_up, (self._steps - state.step) // 2)
        training, sample = self._parts.having("training"), False
        while training and state.step < self._steps:
            began, first, waited = time.perf_counter(), state.step, runner.waited
            if timeline and first == measured_from:
                meter.start_timeline()
            # A sampled step is eager, so among compiled ones it would make the numbers depend on the clock.
            sampled = (sample or first == measured_from) and not self._options.compile
            last = measured_from if first < measured_from else self._steps
            size = self._advance(min(last, first + every - first % every), sampled or meter.spans is not None)
            pauses = state.step % per_epoch == 0 or state.step % every == 0
            if pauses:
                self._settle()  # waits for a GPU, whose work would otherwise not count as the steps' time
            meter.rows += size * (state.step - first)
            if first >= measured_from and not self._is_new_shape(size):
                meter.count(state.step - first, time.perf_counter() - began, runner.waited - waited)
                reporter.say_if_loading_limits(self.setup.config.data.workers)
            if pauses or runner.caught_up:
                reporter.show()
            sample = (pauses or runner.caught_up) and reporter.report_if_due()
            if (
                self.setup.folder
                and meter.spans is not None
                and state.step >= min(measured_from + timeline, self._steps)
            ):
                write_json(self.setup.folder / "timeline.json", meter.end_timeline())
            if state.step % per_epoch == 0:
                self._end_epoch()
                training = self._parts.having("training")
            if stop():
                return False
            if state.step % every == 0 and state.step < self._steps:
                self.save()
            meter.skip()
        return True

    def _is_new_shape(self, size: int) -> bool:
        """An epoch's last batch may have its own size, and then has its own warm-up."""
        if size == self._options.batch_size or self._order.per_epoch < 3:
            return False
        self._odd_batches += 1
        return self._odd_batches <= self._warm_up

    def _advance(self, last: int, sampled: bool) -> int:
        """Take one or more steps, at most up to `last`. Returns the size of their batches."""
        state, runner = self.state, self._runner
        if sampled and isinstance(runner, InProcess):
            with self._meter.sample() as mark:
                losses = runner.take(state.step, last, mark)
        else:
            losses = runner.take(state.step, last)
            self._replays.count(len(losses), runner.recorded, runner.reason)
        _, size = self._order.alike_from(state.step)
        self._reporter.add(losses, size)
        state.step += len(losses)
        return size

    def _settle(self) -> None:
        """Take in the losses and any error of the steps so far."""
        self._runner.wait()
        self._reporter.add_up()

    def _train_mode(self) -> None:
        self.setup.model.train()
        self._parts.freeze_ended()

    def _end_epoch(self) -> None:
        state = self.state
        assert state.totals is not None
        losses, state.totals = state.totals / len(self.setup.data.train), None
        self._evaluator.after_epoch(state.step // self._order.per_epoch, losses)
        self._scheduler.step()
        self._train_mode()

    def _finish(self) -> dict[str, Any]:
        self._reporter.report()
        if not self._replays.most:
            self._replays.say_why_not()
        self._parts.restore_best()
        result = self._evaluator.results()
        if self.setup.folder is not None:
            tensor_files.save(self.setup.folder / "model.safetensors", self.setup.model.state_dict())
        result["fallbacks"] = fallbacks.taken() + (self.setup.site.client.fallbacks() if self.setup.site else [])
        speed = {"samples_per_second": self.state.samples_per_second, "recorded": self._replays.most}
        return result | self._meter.summary() | speed
