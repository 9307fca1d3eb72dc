"""The `data` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of

DATA = ("digits", "rotated_digits", "fashion_mnist", "table")
MAX_REPEATS = 1000


@dataclass
class DataConfig:
    name: str = "digits"
    path: str | None = None
    test_path: str | None = None
    target: str | None = None
    route_by: str | None = None
    ignore: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    task: str = "auto"
    decimal: str = "auto"
    sheet: str | None = None
    test_fraction: float = 0.2
    validation_fraction: float = 0.0
    split_seed: int = 0
    repeats: int = 1

    def __post_init__(self) -> None:
        one_of("data set", self.name, DATA)
        one_of("data.task", self.task, ("auto", "regression", "classification"))
        one_of("data.decimal", self.decimal, ("auto", "point", "comma"))
        for name in ("test_fraction", "validation_fraction"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"data.{name} must be in [0, 1), but is {getattr(self, name)}.")
        if not 1 <= self.repeats <= MAX_REPEATS or not 0 <= self.split_seed < 2**32:
            raise InputError(f"data.repeats must be from 1 to {MAX_REPEATS}, and data.split_seed from 0 to 2**32 - 1.")
