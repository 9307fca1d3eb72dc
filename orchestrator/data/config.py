"""The `data` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of

DATA = ("digits", "rotated_digits", "fashion_mnist", "table", "images")
MAX_REPEATS = 1000
MAX_FOLDS = 100
MAX_WORKERS = 256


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
    folds: int = 1  # 1 is no cross-validation
    workers: int = 0  # loader processes; 0 loads in the training process

    def __post_init__(self) -> None:
        one_of("data set", self.name, DATA)
        one_of("data.task", self.task, ("auto", "regression", "classification"))
        one_of("data.decimal", self.decimal, ("auto", "point", "comma"))
        for name in ("test_fraction", "validation_fraction"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"data.{name} must be in [0, 1), but is {getattr(self, name)}.")
        if not 1 <= self.repeats <= MAX_REPEATS or not 0 <= self.split_seed < 2**32:
            raise InputError(f"data.repeats must be from 1 to {MAX_REPEATS}, and data.split_seed from 0 to 2**32 - 1.")
        if not 1 <= self.folds <= MAX_FOLDS:
            raise InputError(f"data.folds must be from 1 (no cross-validation) to {MAX_FOLDS}, but is {self.folds}.")
        if not 0 <= self.workers <= MAX_WORKERS:
            raise InputError(f"data.workers must be from 0 to {MAX_WORKERS}, but is {self.workers}.")
