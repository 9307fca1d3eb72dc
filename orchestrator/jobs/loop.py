"""The training loop. There is one, whether it runs in the command's own process or in the coordinator."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from orchestrator.cluster.plan import Plan
from orchestrator.cluster.site import WorkerSite
from orchestrator.containers.base import containers
from orchestrator.containers.ensemble import Ensemble
from orchestrator.containers.routed import Routed
from orchestrator.data.rows import Data, Rows
from orchestrator.errors import InputError
from orchestrator.files import write_json
from orchestrator.jobs import build
from orchestrator.jobs.checkpoints import Checkpoints, save_weights
from orchestrator.jobs.config import Config
from orchestrator.jobs.evaluation import Evaluation, evaluate
from orchestrator.jobs.meter import Meter
from orchestrator.jobs.objective import Objective
from orchestrator.jobs.step import Batch, Independent, Step
from orchestrator.jobs.stopping import Stopping
from orchestrator.placement.settings import applied, on_workers
from orchestrator.randomness import RandomState
from orchestrator.tracking.events import Event, Message, Metrics, Progress

_WARM_UP_STEPS = 5
_SAMPLE_EVERY = 50  # steps, for the division of a step's time
_PROGRESS_SECONDS, _REPORT_SECONDS = 0.25, 2.0
_INDEPENDENT_SECONDS = 0.5  # between exchanges, so that a stop is not kept waiting


def own_losses(model: nn.Module) -> bool:
    """Is the model an ensemble with no shared layer?"""
    return isinstance(model, Ensemble) and (model.merge, model.merge_dim) == ("stack", 0)


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """A last batch of one row would make BatchNorm raise, so that row joins the batch before it."""
    return max(1, -(-rows // batch_size) - (rows % batch_size == 1))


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
                site = stack.enter_context(
                    on_workers(self.model, workers, self.plan, self.config.placement.timeout, device)
                )
            else:
                self.model.to(device)
            loop = Loop(self, device, site, checkpoints, emit)
            if saved is not None:
                loop.restore(saved)
            return loop.run(stop)


class Loop:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        site: WorkerSite | None,
        checkpoints: Checkpoints,
        emit: Callable[[Event], None],
    ) -> None:
        self.job, self.device, self.site, self.checkpoints, self.emit = job, device, site, checkpoints, emit
        model, options, rows = job.model, job.config.train, len(job.data.train)
        self.model, self.options = model, options
        self.per_epoch = steps_per_epoch(rows, options.batch_size)
        self.steps = self.per_epoch * options.epochs
        self.separate = own_losses(model) or isinstance(model, Routed)
        self.routed = {name: c for name, c in containers(model, outermost=True).items() if isinstance(c, Routed)}
        self.stopping = Stopping(list(model.children()) if self.separate else [model], options.patience, self.separate)
        self.step_once = Step(
            job.data.train, job.objective, self._draws(), options.clip, self.separate, options.precision == "bf16"
        )
        self.independent = Independent(site, self.step_once) if site and options.independent else None
        self.optimizer = job.make_optimizer(model, job.plan.placement == "baseline")
        self.scheduler = optim.lr_scheduler.LambdaLR(self.optimizer, self._rate)
        self.meter = Meter(model, device, site.links if site else None)
        self.step = 0
        self.totals: Tensor | None = None  # this epoch's losses, each times its rows
        self.curves: dict[str, list[float]] = {"train": []}
        self.noise = 1.0
        self._earlier_speed = 0.0  # for a resumed run that has no step left to measure
        self.tallies = {name: np.zeros(len(container), np.int64) for name, container in self.routed.items()}
        for name, container in self.routed.items():
            container.tally = self.tallies[name]
        self._order: tuple[int, Sequence[Tensor]] = (-1, ())
        self._pending: list[Tensor] = []
        self._pending_rows: list[int] = []
        self._loss, self._shown = math.nan, time.monotonic()

    def _rate(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.options.epochs)) / 2 if self.options.schedule == "cosine" else 1.0

    def _draws(self) -> Tensor | None:
        if not self.options.bootstrap:
            return None
        rows, generator = len(self.job.data.train), torch.Generator().manual_seed(self.job.seed)
        draws = [
            torch.randint(rows, (rows,), generator=generator).bincount(minlength=rows) for _ in self.model.children()
        ]
        return torch.stack([own.to(torch.uint8) for own in draws], 1)

    def _batch(self, step: int) -> Batch:
        """A function of the seed and the step alone, so the data position needs no more state than the step."""
        epoch, position = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            order = torch.from_numpy(
                np.random.default_rng([self.job.seed, epoch]).permutation(len(self.job.data.train))
            )
            self._order = epoch, order.tensor_split([n * self.options.batch_size for n in range(1, self.per_epoch)])
        return self._order[1][position], self.job.seed * 1_000_003 + step

    def _names(self) -> list[str]:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [names[id(parameter)] for group in self.optimizer.param_groups for parameter in group["params"]]

    def save(self) -> None:
        self._add_up()
        optimizer, names = self.optimizer.state_dict(), self._names()
        state = {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": {names[n]: own for n, own in sorted(optimizer["state"].items())},
            "groups": [group | {"params": [names[n] for n in group["params"]]} for group in optimizer["param_groups"]],
            "scheduler": self.scheduler.state_dict(),
            "random": [RandomState().dump(), *(self.site.links.ask_all("random_state") if self.site else ())],
            "stopping": self.stopping.records,
            "tallies": {name: tally.tolist() for name, tally in self.tallies.items()},
            "throughput": [self.job.plan.placement, self._speed()],
        }
        self.checkpoints.save(self.step, state | {"totals": self.totals, "curves": self.curves, "noise": self.noise})

    def restore(self, saved: dict[str, Any]) -> None:
        numbers = {name: n for n, name in enumerate(self._names())}
        groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in saved["groups"]]
        self.optimizer.load_state_dict(
            {"state": {numbers[n]: own for n, own in saved["optimizer"].items()}, "param_groups": groups}
        )
        self.scheduler.load_state_dict(saved["scheduler"])
        for group, base in zip(self.optimizer.param_groups, self.scheduler.base_lrs):  # train.epochs may have grown
            group["lr"] = base * self._rate(self.scheduler.last_epoch)
        self.step, self.totals, self.curves, self.noise = (
            saved[name] for name in ("step", "totals", "curves", "noise")
        )
        self.stopping.records = saved["stopping"]
        self._earlier_speed = saved["throughput"][1]
        for name, tally in saved["tallies"].items():
            self.tallies[name][:] = tally
        RandomState.load(saved["random"][0])
        if self.site is not None and len(saved["random"]) == len(self.site.links) + 1:
            self.site.links.ask({n: ("random_state", (state,)) for n, state in enumerate(saved["random"][1:])})

    def run(self, stop: Callable[[], bool]) -> dict[str, Any]:
        if not self.step:
            self._measure_first_losses()
        self._train_mode()
        first, chunk, timeline = self.step, 1, self.job.config.tracking.timeline
        warm_up = min(_WARM_UP_STEPS, (self.steps - first) // 2)
        self.meter.report()
        reported = time.monotonic()
        while self.step < self.steps and self.stopping.having("training"):
            began, done = time.perf_counter(), self.step - first
            if timeline and done == warm_up:
                self.meter.start_timeline()
            batches = self._advance(chunk, detailed=self.meter.spans is not None or done % _SAMPLE_EVERY == warm_up)
            now = self._alive()
            if done >= warm_up and now - reported >= _REPORT_SECONDS:
                reported = now
                self.emit(Metrics(self.step, self.meter.report() | {"train/step_loss": self._loss}))
            spent = time.perf_counter() - began
            if done >= warm_up:
                self.meter.count(sum(len(rows) for rows, _ in batches), len(batches), spent)
                chunk = max(1, min(2 * chunk, int(_INDEPENDENT_SECONDS * len(batches) / spent)))
            if self.meter.spans is not None and (done + len(batches) >= warm_up + timeline or self.step == self.steps):
                write_json(self.job.folder / "timeline.json", self.meter.end_timeline())
            if self.step % self.per_epoch == 0:
                self._end_epoch()
            stopping = stop()
            if stopping or (self.step % self.options.checkpoint_every == 0 and self.step < self.steps):
                self.save()
            if stopping:
                return {"interrupted": True, "steps": self.step}
            self.meter.skip()
        self.emit(Progress(self.step, self.step, self.curves["train"][-1], self._speed()))
        self.save()
        return self._finish()

    def _advance(self, chunk: int, detailed: bool) -> list[Batch]:
        if self.independent is not None:
            every = self.options.checkpoint_every
            count = min(chunk, self.per_epoch - self.step % self.per_epoch, every - self.step % every)
            batches = [self._batch(step) for step in range(self.step, self.step + count)]
            self._pending += self.independent(self.optimizer, batches).unbind()
        elif detailed:
            batches = [self._batch(self.step)]
            with self.meter.sample() as marks:
                self._pending.append(
                    self.step_once(
                        self.model, self.optimizer, batches[0], self.device, lambda: marks.append(self.meter.now())
                    )
                )
        else:
            batches = [self._batch(self.step)]
            self._pending.append(self.step_once(self.model, self.optimizer, batches[0], self.device))
        self._pending_rows += [len(rows) for rows, _ in batches]
        self.step += len(batches)
        return batches

    def _add_up(self) -> None:
        """Losses are read in bulk: reading each as it comes would make a GPU wait at every step."""
        if self._pending:
            losses = torch.stack(self._pending).cpu().double().view(len(self._pending), -1)
            weighted = losses * torch.tensor(self._pending_rows).unsqueeze(1)
            start = torch.zeros_like(weighted[0]) if self.totals is None else self.totals
            self.totals = torch.cat([start.unsqueeze(0), weighted]).cumsum(0)[-1]  # in order, however it is grouped
            self._loss, self._pending, self._pending_rows = self._summed(losses.mean(0)), [], []

    def _summed(self, losses: Tensor) -> float:
        aside = self._aside()
        return sum(loss for n, loss in enumerate(losses.tolist()) if n not in aside)

    def _aside(self) -> list[int]:
        return self.stopping.having("diverged") if own_losses(self.model) else []

    def _alive(self) -> float:
        now = time.monotonic()
        if now - self._shown >= _PROGRESS_SECONDS and self.step:
            self._add_up()
            self._shown = now
            self.emit(Progress(self.step, self.steps, self._loss, self.meter.samples_per_second))
        return now

    def _train_mode(self) -> None:
        self.model.train()
        self.stopping.hold_still()

    def _evaluate(self, rows: Rows | None) -> Evaluation | None:
        if rows is None:
            return None
        labelled = self.job.data.facts.labels is not None or isinstance(self.model, Routed)
        size = max(self.options.batch_size, min(1024, 8 * self.options.batch_size))
        return evaluate(self.model.eval(), rows, self.step_once, size, self.device, labelled, self._alive)

    def _by_part(self, judged: Evaluation | None) -> list[float | None]:
        count = len(self.stopping.records)
        if judged is None:
            return [None] * count
        if isinstance(self.model, Routed) and judged.labels is not None:
            return [own.losses()[0] if (own := judged.of_label(n)) else None for n in range(count)]
        return list(judged.losses()) if own_losses(self.model) else [sum(judged.losses())] * count

    def _some_training_rows(self) -> Rows | None:
        return self.job.data.train.subset(
            np.arange(min(len(self.job.data.train), max(512, 32 * len(self.stopping.records))))
        )

    def _measure_first_losses(self) -> None:
        self.stopping.start_from([loss or 0.0 for loss in self._by_part(self._evaluate(self._some_training_rows()))])

    def _end_epoch(self) -> None:
        self._add_up()
        assert self.totals is not None
        epoch, losses, self.totals = self.step // self.per_epoch, self.totals / len(self.job.data.train), None
        validation = self._by_part(self._evaluate(self.job.data.validation))
        if isinstance(self.model, Routed):
            training = self._by_part(self._evaluate(self._some_training_rows()))
        else:
            training = losses.tolist() if self.separate else [losses.sum().item()]
        ended = self.stopping.judge(epoch, training, validation)
        if len(self.stopping.having("diverged")) == len(self.stopping.records):
            raise InputError(
                f"Training diverged in epoch {epoch}: the loss is {losses.sum():g}. Lower optimizer.lr, or set "
                "train.clip."
            )
        for n in ended:
            record = self.stopping.records[n]
            how = (
                "diverged and is set aside"
                if record["status"] == "diverged"
                else f"stops, with its weights of epoch {record['best_epoch']}"
            )
            self.emit(Message(f"Epoch {epoch}: {self._part_name(n)} {how}."))
        values = {"train/loss": self._summed(losses)}
        if self.job.objective.name == "mse" and math.isfinite(values["train/loss"]):
            self.noise = values["train/loss"] / (len(losses) - len(self._aside()))
        for n, loss in enumerate(validation):
            if loss is not None and self.stopping.records[n]["status"] != "diverged":
                values["validation/loss" if not self.separate else f"validation_loss/{self._part_name(n)}"] = loss
        if (test := self._evaluate(self.job.data.test)) is not None:
            values |= {f"test/{name}": value for name, value in test.metrics(self.noise, self._aside()).items()}
            values["test/loss"] = self._summed(torch.tensor(test.losses(), dtype=torch.float64))
        for name, value in values.items():
            if name.endswith("/loss") or name.startswith("validation_loss/"):
                self.curves.setdefault(name.removesuffix("/loss").replace("_loss/", ", ", 1), []).append(value)
        self.emit(Metrics(self.step, values))
        self.scheduler.step()
        self._train_mode()

    def _speed(self) -> float:
        return self.meter.samples_per_second or self._earlier_speed

    def _part_name(self, n: int) -> str:
        labels = self.job.data.facts.labels
        return "the model" if not self.separate else f"label {labels[n]}" if labels and self.routed else f"member {n}"

    def _finish(self) -> dict[str, Any]:
        last = {} if math.isnan(self._loss) else {"train/step_loss": self._loss}
        self.emit(Metrics(self.step, self.meter.report() | last))
        self.stopping.restore_best()
        test, aside, meter = self._evaluate(self.job.data.test), self._aside(), self.meter
        save_weights(self.job.folder / "model.safetensors", self.model.state_dict())
        result: dict[str, Any] = {
            "steps": self.step,
            "samples_per_second": self._speed(),
            "step_seconds": meter.seconds / meter.steps if meter.steps else None,
            "peak_memory_mb": meter.peak_memory_mb,
            "gpu_utilisation": sum(meter.utilisation) / len(meter.utilisation) if meter.utilisation else None,
            "train_loss": self.curves["train"],
            "test": test.metrics(self.noise, aside) if test else {},
            "noise_variance": self.noise,
            "set_aside": self.stopping.having("diverged"),
            "rows_per_label": {name or "model": tally.tolist() for name, tally in self.tallies.items()},
        }
        states = [
            {
                "status": r["status"].replace("training", "trained"),
                "ended_epoch": r["epoch"],
                "best_epoch": r["best_epoch"],
            }
            for r in self.stopping.records
        ]
        if own_losses(self.model):
            result["members"] = [
                {"member": n, **state, "test": test.of_member(n).metrics(self.noise) if test and n not in aside else {}}
                for n, state in enumerate(states)
            ]
        if len(self.tallies) == 1:
            (tally,) = self.tallies.values()
            labels = self.job.data.facts.labels or []
            result["labels"] = [
                {"label": labels[n] if len(labels) == len(tally) else str(n), "rows": int(rows)}
                | (states[n] if self.separate else {})
                | {
                    "test": own.metrics(self.noise)
                    if test and test.labels is not None and (own := test.of_label(n))
                    else {}
                }
                for n, rows in enumerate(tally)
            ]
        return result | {"curves": self.curves, "plots": test.for_plots(self.noise, aside) if test else None}
