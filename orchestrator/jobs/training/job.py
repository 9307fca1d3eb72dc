"""A training job as one object, which runs in the command's own process or is sent to the coordinator."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

from orchestrator import fallbacks
from orchestrator.cluster.plan import Plan
from orchestrator.data.rows import Data
from orchestrator.errors import RecordingFailed
from orchestrator.jobs import build
from orchestrator.jobs.config import Config
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.training.loop import Loop
from orchestrator.jobs.training.state import Setup
from orchestrator.jobs.training.step import capture_mode
from orchestrator.jobs.training.stopping import copy_of_weights
from orchestrator.placement.settings import applied, on_workers
from orchestrator.tracking.events import Event, Message


@dataclass
class Job:
    """All that training needs. Calling it trains from the folder's last checkpoint, or from the start."""

    config: Config
    data: Data
    model: nn.Module
    objective: Objective
    make_optimizer: Callable[[nn.Module, bool], optim.Optimizer]
    plan: Plan
    folder: Path
    seed: int

    def __call__(
        self, device: torch.device, emit: Callable[[Event], None], stop: Callable[[], bool], workers: Sequence[Any]
    ) -> dict[str, Any]:
        capture = capture_mode(self.config)
        if capture != "auto":
            return self._attempt(capture, device, emit, stop, workers)
        first_weights = copy_of_weights(self.model)
        trainable = [parameter.requires_grad for parameter in self.model.parameters()]
        try:
            return self._attempt(capture, device, emit, stop, workers)
        except RecordingFailed as error:
            cause = fallbacks.first_line(error)
            emit(Message(f"The step failed under capture ({cause}). Going back to try it without."))
        self.model.load_state_dict(first_weights, strict=False)  # a checkpoint replaces them, if there is one
        for parameter, wanted in zip(self.model.parameters(), trainable):
            parameter.requires_grad_(wanted)
        return self._attempt("false", device, emit, stop, workers)

    def _attempt(
        self,
        capture: str,
        device: torch.device,
        emit: Callable[[Event], None],
        stop: Callable[[], bool],
        workers: Sequence[Any],
    ) -> dict[str, Any]:
        checkpoints = Checkpoints(self.folder, self.config.train.keep_checkpoints)
        saved = checkpoints.latest(lambda text: emit(Message(text)))
        if saved is not None:
            self.model.load_state_dict(saved["model"])
            emit(Message(f"Continuing from the checkpoint of step {saved['step']}."))
        build.seed(self.seed)
        with ExitStack() as stack:
            stack.enter_context(applied(self.model, self.config.placement))
            site = None
            if workers:
                timeout = self.config.placement.timeout
                site = stack.enter_context(on_workers(self.model, workers, self.plan, timeout, device))
            else:
                self.model.to(device)
            setup = Setup(
                config=self.config,
                data=self.data,
                model=self.model,
                objective=self.objective,
                optimizer=self.make_optimizer(self.model, self.plan.placement == "baseline"),
                placement=self.plan.placement,
                folder=self.folder,
                seed=self.seed,
                device=device,
                site=site,
                capture=capture,
            )
            loop = Loop(setup, checkpoints, emit)
            if saved is not None:
                loop.restore(saved)
            return loop.run(stop)
