"""Where packs are trained: in this process, or side by side on workers that exchange nothing while they train."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import torch

from orchestrator.cluster.plan import Plan
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.jobs.runs.supervision import Restarts, start_ray
from orchestrator.jobs.search.pack import Outcome, Pack, Trainer
from orchestrator.placement.options import IN_PROCESS, Placement
from orchestrator.placement.pool import pool
from orchestrator.tracking import hardware
from orchestrator.tracking.console import say

Remainder = Callable[[], Pack | None]  # what is left of a pack

_CPU_PACK_BYTES = 32 << 20  # about a processor's cache: in a larger pack each member is slower
_GPU_SHARE = 6  # a pack takes one part in this many; a recording keeps a step's temporary tensors too


class Runner(Protocol):
    plan: Plan
    pack_bytes: int  # the most that one pack should take

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        """Train until nothing is left of any pack, or `stop` gives true. The caller takes in each outcome at once."""
        ...


def start(trainer: Trainer, device: torch.device, stack: ExitStack) -> Runner:
    """The runner of the job's placement. Any workers stay up until `stack` closes."""
    options = trainer.config.placement
    if options.name == "auto":
        several = len(hardware.gpus()) > 1
        if options.address is not None or several:
            options = replace(options, name="per_gpu" if device.type == "cuda" else "cpu_workers")
    if options.name not in (*IN_PROCESS, "auto"):
        return OnWorkers(trainer, options, stack)
    if options.require_gpu and device.type != "cuda":
        raise PlacementError("placement.require_gpu is set, but no GPU can be used here. Leave it out to use the CPU.")
    return InProcess(trainer, device)


class InProcess:
    def __init__(self, trainer: Trainer, device: torch.device) -> None:
        self._trainer, self._device = trainer, device
        self.plan = Plan("baseline" if trainer.config.placement.name == "baseline" else "local", device.type)
        self.pack_bytes = hardware.gpus()[0][0] // _GPU_SHARE if device.type == "cuda" else _CPU_PACK_BYTES

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        for remainder in packs:
            while (pack := remainder()) is not None:
                if (outcome := self._trainer(self._device, pack, stop)) is None:
                    return
                yield pack, outcome


class OnWorkers:
    """Each idle worker gets the next pack. The state stays here, so a lost worker costs only the slices under way."""

    def __init__(self, trainer: Trainer, options: Placement, stack: ExitStack) -> None:
        self._trainer, self._options, self._restarts = trainer, options, Restarts(trainer.config)
        start_ray(options, trainer.config, stack)
        self._started = stack.enter_context(ExitStack())
        self._start_pool()
        self.plan = self._pool.plan
        on_gpus = self.plan.device == "cuda"
        self.pack_bytes = min(slot.memory for slot in self.plan.workers) // _GPU_SHARE if on_gpus else _CPU_PACK_BYTES

    def _start_pool(self) -> None:
        self._started.close()
        self._pool = self._started.enter_context(pool(self._options, self._trainer.config.tracking.dashboard, say))
        self._pool.install(self._trainer)

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        while not stop():
            try:
                yield from self._share_out(packs, stop)
                return
            except ActorLost as error:
                if stop():
                    return
                self._restarts.spend(error, "Starting the workers again")
                self._start_pool()

    def _share_out(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        waiting, idle = deque(packs), list(range(len(self._pool.plan.workers)))
        busy: dict[int, tuple[Remainder, Pack]] = {}
        while (waiting or busy) and not stop():
            while waiting and idle:
                remainder = waiting.popleft()
                if (pack := remainder()) is not None:
                    busy[idle[-1]] = remainder, pack
                    self._pool.submit(idle.pop(), pack)
            for worker, outcome in self._pool.collect(0.2) if busy else ():
                remainder, pack = busy.pop(worker)
                idle.append(worker)
                waiting.append(remainder)
                yield pack, outcome
