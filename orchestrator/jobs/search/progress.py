"""A search under way in its folder: its rungs one after another, with checkpoints and reports, and then its winner.

Packs are trained in this process, or side by side on workers that exchange nothing while they train.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orchestrator.errors import ActorLost
from orchestrator.jobs.objective import Evaluation
from orchestrator.jobs.runs import tensor_files
from orchestrator.jobs.runs.checkpoints import Checkpoints
from orchestrator.jobs.runs.log import RunLog
from orchestrator.jobs.runs.signals import resume_command
from orchestrator.jobs.runs.supervision import Restarts, start_ray
from orchestrator.jobs.search.halving import Halving, Remainder
from orchestrator.jobs.search.leaderboard import Leaderboard
from orchestrator.jobs.search.members import Winner
from orchestrator.jobs.search.pack import Outcome, Pack, Trainer
from orchestrator.jobs.search.state import State, Status, Trial, ranked
from orchestrator.jobs.training.batches import to_device
from orchestrator.placement import launch
from orchestrator.placement.options import IN_PROCESS, MAX_WORKERS, Placement
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say
from orchestrator.tracking.events import Metrics

_CPU_PACK_BYTES = 32 << 20  # about a processor's cache: in a larger pack each member is slower
_GPU_SHARE = 6  # a pack takes one part in this many; a recording keeps a step's temporary tensors too
_CHECKPOINT_SECONDS = 5.0  # between checkpoints, at least
_CHECKPOINT_SHARE = 0.03  # of the time, at most, however large the state
_KEPT_CHECKPOINTS = 2
_MLFLOW_STATUS: dict[str, str] = {Status.FINISHED: "FINISHED", Status.STOPPED: "KILLED"}


class InProcess:
    """`pack_bytes` is the most that one pack should take."""

    def __init__(self, trainer: Trainer, options: Placement, device: torch.device) -> None:
        self._trainer, self._device, self.plan = trainer, device, launch.preview(options)
        self.pack_bytes = hardware.gpus()[0][0] // _GPU_SHARE if device.type == "cuda" else _CPU_PACK_BYTES

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        """Train until nothing is left of any pack, or `stop` gives true. The caller takes in each outcome at once."""
        for remainder in packs:
            while (pack := remainder()) is not None:
                if (outcome := self._trainer(self._device, pack, stop)) is None:
                    return
                yield pack, outcome


def _on_worker(trainer: Trainer, device: torch.device, _: Any, pack: Pack) -> Outcome | None:
    return trainer(device, pack)


class OnWorkers:
    """Each idle worker gets the next pack. The state stays here, so a lost worker costs only the slice under way."""

    def __init__(self, trainer: Trainer, options: Placement, stack: ExitStack) -> None:
        start_ray(options, trainer.config, stack)
        self._restarts = Restarts(trainer.config)
        self._pool = stack.enter_context(launch.pool(options, partial(_on_worker, trainer), MAX_WORKERS, say))
        self.plan = self._pool.plan
        on_gpus = self.plan.device == "cuda"
        self.pack_bytes = min(slot.memory for slot in self.plan.workers) // _GPU_SHARE if on_gpus else _CPU_PACK_BYTES

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        waiting, busy = deque(packs), dict[Remainder, Pack]()
        while (waiting or busy) and not stop():
            while waiting and len(busy) < len(self.plan.workers):
                remainder = waiting.popleft()
                if (pack := remainder()) is not None:
                    busy[remainder] = pack
                    self._pool.submit(remainder, f"{len(pack.entries)} fits to epoch {pack.until}", pack)
            for remainder, message in self._pool.receive() if busy else ():
                waiting.append(remainder)
                pack = busy.pop(remainder)
                if not isinstance(message, ActorLost):
                    yield pack, message.result
                elif not stop():
                    self._restarts.spend(message, "Starting it again")


Runner = InProcess | OnWorkers


def start_runner(trainer: Trainer, device: torch.device, stack: ExitStack) -> Runner:
    """The runner of the job's placement. Any workers stay up until `stack` closes."""
    options = trainer.config.placement
    if options.name == "auto":
        on_workers = "per_gpu" if device.type == "cuda" else "cpu_workers"
        has_more_devices = options.address is not None or len(hardware.gpus()) > 1
        options = replace(options, name=on_workers if has_more_devices else "local")
    return InProcess(trainer, options, device) if options.name in IN_PROCESS else OnWorkers(trainer, options, stack)


class SearchProgress:
    def __init__(self, halving: Halving, path: Path, record: RunLog, device: torch.device) -> None:
        self._halving, self._path, self._record, self._device = halving, path, record, device
        self._checkpoints = Checkpoints(path, _KEPT_CHECKPOINTS)
        if (saved := self._checkpoints.latest(say)) is not None:
            halving.state = State.load(saved)
            say(f"Continuing from the checkpoint, with {len(halving.state.trials)} trials begun.")
        self._state = halving.state
        self.leaderboard = Leaderboard(halving, path)
        self._due = time.monotonic() + _CHECKPOINT_SECONDS
        self._peak_memory_mb = 0.0
        self._steps_before = self._state.steps
        for trial in self._state.trials:  # a kill may have come before MLflow had them
            self._log(trial)

    def train(self, runner: Runner, stop: Callable[[], bool]) -> None:
        """Raises KeyboardInterrupt, after a checkpoint, if `stop` gives true."""
        state = self._state
        state.pack_bytes = min(state.pack_bytes or runner.pack_bytes, runner.pack_bytes)
        state.fewest_packs = state.fewest_packs or max(1, len(runner.plan.workers))
        while state.running() or self._start_wave():
            try:
                self._train_to_rung(runner, stop)
            except ActorLost as error:
                self._save()
                raise ActorLost(f"{error} Continue with:\n  {resume_command(self._path, 'search')}") from None
            if stop():
                self._save()
                raise KeyboardInterrupt
            self._end_rung()
        self._save()

    def _start_wave(self) -> bool:
        known = len(self._state.trials)
        started = self._halving.start_wave()
        for trial in self._state.trials[known:]:
            self._log(trial)
        return started

    def _train_to_rung(self, runner: Runner, stop: Callable[[], bool]) -> None:
        def show_and_stop() -> bool:
            self.leaderboard.show()
            return stop()

        last = time.monotonic()
        for pack, outcome in runner.run(self._halving.packs(), show_and_stop):
            self._halving.take(pack, outcome)
            self._state.seconds += time.monotonic() - last
            last = time.monotonic()
            self._peak_memory_mb = max(self._peak_memory_mb, hardware.usage(self._device)["memory_mb"])
            self._save_if_due()

    def _end_rung(self) -> None:
        state, scorer = self._state, self._halving.scorer
        entered = state.running()
        self._halving.end_rung()
        for trial in entered:
            self._log(trial)
        values: dict[str, float] = {"search/trials_ended": len(state.trials) - len(state.running())}
        if math.isfinite(best := ranked(state.trials)[0].loss):
            values[f"search/best_{scorer.name}"] = scorer.score(best)
        self._record(Metrics(state.steps, values))
        self._save_if_due()

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        self._checkpoints.save(self._state.steps, self._state.dump())
        self.leaderboard.write()
        self._due = time.monotonic() + max(_CHECKPOINT_SECONDS, (time.monotonic() - began) / _CHECKPOINT_SHARE)

    def _log(self, trial: Trial) -> None:
        """Give a trial that has ended its child run in MLflow."""
        if trial.status != Status.RUNNING:
            scorer, status = self._halving.scorer, _MLFLOW_STATUS.get(trial.status, "FAILED")
            curve = [Metrics(epoch, {f"validation/{scorer.name}": scorer.score(loss)}) for epoch, loss in trial.history]
            self._record.child(f"trial {trial.number}", trial.options, curve, status)

    def finish(self) -> dict[str, Any]:
        """Pick the winner, write it with the leaderboard, and return most of result.json."""
        self.leaderboard.close()
        halving, state, scorer = self._halving, self._state, self._halving.scorer
        picked, loss = halving.select()
        counts = Counter(trial.number for trial in picked)
        selected = [{"trial": n, "options": state.trials[n].options, "picks": count} for n, count in counts.items()]
        model = Winner(halving.request.config, [fold.facts for fold in halving.folds], selected)
        model.load_trials([state.trials[n] for n in counts])
        tensor_files.save(self._path / "model.safetensors", model.state_dict())

        validation = Evaluation(scorer.objective, torch.stack(list(map(halving.output, picked))), halving.target)
        test, noise = self._test(model), validation.noise()
        # The best trial is the first pick on each fold, so its test scores need no second pass.
        best_test = test and replace(test, output=test.output[:: len(picked)])
        best = {"trial": picked[0].number, "options": picked[0].options}

        def scores(loss: float, validation: Evaluation, test: Evaluation | None) -> dict[str, Any]:
            noise = validation.noise()
            tested = test.metrics(noise) if test else {}
            return {"score": scorer.score(loss), "validation": validation.metrics(noise), "test": tested}

        result = {
            "trials": dict(Counter(str(trial.status) for trial in state.trials)),
            "score_name": scorer.name,
            **scores(loss, validation, test),
            "best": best | scores(picked[0].loss, validation.of_member(0), best_test),
            "selected": selected,
            "noise_variance": noise,
            "set_aside": [],
            "curves": {},
            "plots": test and test.for_plots(noise),
            "steps": state.steps,
            "samples_per_second": state.rows / state.seconds,
            "step_seconds": state.seconds / state.steps if state.steps > self._steps_before else None,
            "predicted_step_seconds": None,
            "peak_memory_mb": self._peak_memory_mb,
            "recorded": state.recorded,
            "fallbacks": sorted(halving.fallbacks),
        }
        self.leaderboard.finish(picked)
        return result

    @torch.no_grad()
    def _test(self, model: Winner) -> Evaluation | None:
        """The search's one look at the test rows."""
        halving = self._halving
        folds = halving.folds if model.side_by_side else halving.folds[:1]
        size = 4 * halving.request.config.train.batch_size
        outputs, targets = [], []
        model.to(self._device).eval()
        for batches in zip(*(fold.test.batches(size) for fold in folds if fold.test is not None)):
            first, *others, target = batches[0]
            x = torch.cat([batch[0] for batch in batches], 1) if model.side_by_side else first
            outputs.append(model(*to_device([x, *others], self._device)).cpu())
            targets.append(target)
        return Evaluation(halving.scorer.objective, torch.cat(outputs, 1), torch.cat(targets)) if outputs else None
