"""What a run reports as it goes."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
OF_HARDWARE = ("cpu/", "memory_mb/", "gpu_memory_mb/", "gpu_utilisation/")
_EXPORTED = ("train/", "test/", "throughput/", "step_ms/", "busy/", *OF_HARDWARE)


def series(event: Event) -> list[tuple[str, str, float]]:
    """The event as (gauge, part, value)."""
    if isinstance(event, Progress):
        return [("progress", "done", event.step / event.steps)]
    values = event.values.items() if isinstance(event, Metrics) else ()
    exported = [(name, value) for name, value in values if name.startswith(_EXPORTED) and math.isfinite(value)]
    return [(*name.partition("/")[::2], value) for name, value in exported]


def note_in(path: Path, **entry: Any) -> None:
    """Add a line of JSON. A full disk must not end a run for the sake of its metrics."""
    with suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
