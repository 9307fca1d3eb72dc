"""The `data` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of

DATA = ("digits", "rotated_digits", "fashion_mnist", "table", "images")
_RANGES = {"crop": (0, 256), "repeats": (1, 1000), "split_seed": (0, 2**32 - 1), "folds": (1, 100), "workers": (0, 256)}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}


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
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | int | None = None  # whether there is one, or its row
    date_order: str = "auto"
    scaling: str = "standard"
    image_size: list[int] = field(default_factory=list)
    flip: bool = False
    crop: int = 0  # pixels
    split_by_time: str | None = None
    split_by_group: str | None = None
    max_categories: int | None = None  # of a text column; rarer values count as missing

    def __post_init__(self) -> None:
        one_of("data set", self.name, DATA)
        one_of("data.task", self.task, ("auto", "regression", "classification"))
        one_of("data.decimal", self.decimal, ("auto", "point", "comma"))
        one_of("data.date_order", self.date_order, ("auto", "day_first", "month_first"))
        one_of("data.scaling", self.scaling, ("standard", "robust"))
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"Unknown data.encoding {self.encoding!r}. Give one such as utf-8, cp1251, latin-1 or shift_jis."
            ) from None
        delimiter = DELIMITERS.get(self.delimiter or "comma", self.delimiter or "")
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise InputError(
                f"data.delimiter must be one character, or comma, semicolon, tab, pipe or space, but is {delimiter!r}."
            )
        if type(self.header) is int and self.header < 1:
            raise InputError(f"data.header must be true, false or a row's number from 1, but is {self.header}.")
        if len(self.image_size) > 2 or not all(4 <= side <= 1024 for side in self.image_size):
            raise InputError(f"data.image_size must be [height,width], each from 4 to 1024, but is {self.image_size}.")
        for name, (low, high) in _RANGES.items():
            if not low <= getattr(self, name) <= high:
                raise InputError(f"data.{name} must be from {low} to {high}, but is {getattr(self, name)}.")
        if self.max_categories is not None and self.max_categories < 1:
            raise InputError(f"data.max_categories must be 1 or more, but is {self.max_categories}.")
        if self.split_by_time and self.split_by_group:
            raise InputError("Rows are split by time or by group. Leave out data.split_by_time or data.split_by_group.")
        if self.split_by_time and self.repeats > 1:
            raise InputError("There is only one split by time, so it takes no data.repeats. Use data.folds.")
        for name in ("test_fraction", "validation_fraction"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"data.{name} must be in [0, 1), but is {getattr(self, name)}.")
        if self.folds > 1 and (self.repeats > 1 or self.validation_fraction):
            raise InputError(
                "data.folds makes its own splits and validation rows. Leave out data.repeats and "
                "data.validation_fraction."
            )
