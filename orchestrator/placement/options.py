"""What the user asks for. Imports nothing heavy, so that a bad option is refused at once."""

from dataclasses import dataclass, fields
from typing import Any

from orchestrator.errors import InputError, one_of

IN_PROCESS = ("baseline", "local")
ON_WORKERS = ("cpu_workers", "fractional", "per_gpu")
PLACEMENTS = (*IN_PROCESS, *ON_WORKERS, "auto")
MAX_WORKERS = 256


@dataclass
class Placement:
    name: str = "auto"
    workers: int | None = None
    fraction: float | None = None  # of a GPU, for each worker of "fractional"; 0.25 if not given
    execution: str | None = None  # for every container, in place of its own
    address: str | None = None
    require_gpu: bool = False
    timeout: float = 300.0
    wait: float | None = None  # seconds, for a cluster to grow or for others to leave it

    def __post_init__(self) -> None:
        one_of("placement", self.name, PLACEMENTS)
        if self.execution is not None:
            one_of("execution", self.execution, ("auto", "loop", "fused"))
        if self.fraction is not None and not (isinstance(self.fraction, int | float) and 0 < self.fraction <= 1):
            raise InputError(f"placement.fraction must be in (0, 1], such as 0.25, but is {self.fraction!r}.")
        if self.workers is not None and not (isinstance(self.workers, int) and 1 <= self.workers <= MAX_WORKERS):
            raise InputError(
                f"placement.workers must be a whole number from 1 to {MAX_WORKERS}, but is {self.workers!r}."
            )
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < float("inf")):
            raise InputError(f"placement.timeout must be a positive number of seconds, but is {self.timeout!r}.")
        if self.wait is not None and not (isinstance(self.wait, int | float) and 0 <= self.wait < float("inf")):
            raise InputError(f"placement.wait must be zero or more seconds, but is {self.wait!r}.")
        if self.name == "per_gpu" and self.fraction not in (None, 1):
            raise InputError(f"per_gpu gives each worker a whole GPU. For fraction={self.fraction}, use fractional.")


def parse(placement: str, options: dict[str, Any]) -> Placement:
    for name in options:
        one_of("placement option", name, [field.name for field in fields(Placement)][1:])
    return Placement(placement, **options)
