"""What a run reports as it goes."""

import math
import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float
    samples_per_second: float


@dataclass(frozen=True)
class Metrics:
    """Names are `family/part`: MLflow groups its charts by family, and Ray exports a gauge for each."""

    step: int
    values: dict[str, float]
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Message:
    text: str


Event = Progress | Metrics | Message
_EXPORTED = ("train", "test", "throughput", "step_ms", "busy", "memory_mb", "cpu", "gpu_utilisation", "gpu_memory_mb")


def series(event: Event) -> list[tuple[str, str, float]]:
    """The event as (gauge, part, value)."""
    if isinstance(event, Progress):
        return [
            ("progress", "done", event.step / event.steps),
            ("throughput", "samples_per_second", event.samples_per_second),
        ]
    values = event.values.items() if isinstance(event, Metrics) else ()
    found = [(*name.partition("/")[::2], value) for name, value in values if math.isfinite(value)]
    return [(family, part, value) for family, part, value in found if family in _EXPORTED]
