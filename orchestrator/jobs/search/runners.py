"""Where packs are trained: in this process, or side by side on workers that exchange nothing while they train."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from orchestrator.cluster.plan import Plan
from orchestrator.jobs.search.pack import Outcome, Pack, Trainer

Remainder = Callable[[], Pack | None]  # what is left of a pack


class Runner(Protocol):
    plan: Plan

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        """Train until nothing is left of any pack, or `stop` gives true. The caller takes in each outcome at once."""
        ...


class InProcess:
    def __init__(self, trainer: Trainer, device: torch.device) -> None:
        self._trainer, self._device = trainer, device
        self.plan = Plan("baseline" if trainer.config.placement.name == "baseline" else "local", device.type)

    def run(self, packs: Sequence[Remainder], stop: Callable[[], bool]) -> Iterator[tuple[Pack, Outcome]]:
        for remainder in packs:
            while (pack := remainder()) is not None:
                if (outcome := self._trainer(self._device, pack, stop)) is None:
                    return
                yield pack, outcome
