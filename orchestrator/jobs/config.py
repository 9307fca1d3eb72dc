"""A job's options as typed objects. Imports nothing heavy, so that a bad option is refused at once."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.data.config import DataConfig
from orchestrator.errors import InputError, one_of
from orchestrator.jobs.schedules import SCHEDULES
from orchestrator.models.config import ModelConfig
from orchestrator.placement.options import Placement

MAX_BATCH = 1 << 40


def _at_least(section: str, config: Any, **lowest: float) -> None:
    for name, low in lowest.items():
        value = getattr(config, name)
        if value is not None and not low <= value < math.inf:
            raise InputError(f"{section}{name} must be {low:g} or more, but is {value}.")


@dataclass
class LossConfig:
    name: str = "auto"

    def __post_init__(self) -> None:
        one_of("loss", self.name, ("auto", "cross_entropy", "mse", "gaussian_nll"))


@dataclass
class MetricConfig:
    name: str = "none"
    mode: str = "auto"  # which way is better

    def __post_init__(self) -> None:
        if self.name != "none":
            raise InputError("A metric is a function of your own: metric._target_=module.function.")
        one_of("metric.mode", self.mode, ("auto", "min", "max"))


@dataclass
class OptimizerConfig:
    name: str = "adam"
    lr: list[float] = field(default_factory=lambda: [1e-3])  # one value, or one for each member
    weight_decay: list[float] = field(default_factory=lambda: [0.0])
    momentum: float = 0.0

    def __post_init__(self) -> None:
        one_of("optimizer", self.name, ("adam", "adamw", "sgd"))
        _at_least("optimizer.", self, momentum=0)
        if self.momentum and self.name != "sgd":
            raise InputError("optimizer.momentum is an option of optimizer=sgd only.")
        for name, values in (("lr", self.lr), ("weight_decay", self.weight_decay)):
            if not values or not all(0 <= value < math.inf for value in values):
                raise InputError(f"optimizer.{name} must be a number of 0 or more, or a list of them, but is {values}.")


@dataclass
class TrainConfig:
    epochs: int = 20
    batch_size: int = 64
    schedule: str = "constant"
    precision: str = "float32"
    clip: float | None = None
    bootstrap: bool = False
    patience: int | None = None
    independent: bool = False
    checkpoint_every: int = 1000
    keep_checkpoints: int = 3
    restarts: int = 3
    capture: str = "auto"
    compile: bool = False
    class_weights: str | None = None

    def __post_init__(self) -> None:
        if self.class_weights is not None:
            one_of("train.class_weights", self.class_weights, ("balanced",))
        self.capture = str(self.capture).lower()  # on the command line, true and false are booleans
        one_of("train.capture", self.capture, ("auto", "true", "false"))
        if self.compile and self.capture == "false":
            raise InputError("train.compile=true compiles the recorded step. Leave out train.capture=false.")
        one_of("train.schedule", self.schedule, SCHEDULES)
        one_of("train.precision", self.precision, ("float32", "bf16"))
        _at_least(
            "train.",
            self,
            epochs=1,
            batch_size=1,
            clip=0,
            patience=1,
            checkpoint_every=1,
            keep_checkpoints=2,
            restarts=0,
        )
        self.batch_size = min(self.batch_size, MAX_BATCH)  # which is one batch too, and fits torch's integers

    def with_capture(self, capture: str) -> "TrainConfig":
        """Only a recorded step can be compiled."""
        return replace(self, capture=capture, compile=self.compile and capture != "false")

    def rate_factor(self, epoch: int) -> float:
        """On the learning rate, during this epoch."""
        return SCHEDULES[self.schedule](epoch, self.epochs)


@dataclass
class TrackingConfig:
    enabled: bool = True
    uri: str | None = None
    experiment: str | None = None  # else MLFLOW_EXPERIMENT_NAME, else "orchestrator"
    name: str | None = None  # of the MLflow run; else one is made from the placement, the model and the data
    model: bool = True
    comparison: str | None = None
    dashboard: bool = True
    keep_ray: float = 0.0
    timeline: int = 0

    def __post_init__(self) -> None:
        _at_least("tracking.", self, keep_ray=0, timeline=0)


@dataclass
class PredictConfig:
    backend: str = "auto"
    batch_size: int | None = None
    pretrained: str | None = None
    preprocess: str | None = None
    image_size: list[int] = field(default_factory=list)  # else a pretrained model's own, or 224
    benchmark: bool = False
    iterations: int = 1000
    unseen_labels: str = "refuse"

    def __post_init__(self) -> None:
        one_of("predict.unseen_labels", self.unseen_labels, ("refuse", "missing"))
        one_of("predict.backend", self.backend, ("auto", "eager", "compile", "onnx"))
        _at_least("predict.", self, batch_size=1, iterations=1)
        self.batch_size = self.batch_size and min(self.batch_size, MAX_BATCH)
        if len(self.image_size) > 2 or not all(1 <= side <= 8192 for side in self.image_size):
            raise InputError(
                f"predict.image_size must be [height,width], each from 1 to 8192, but is {self.image_size}."
            )


@dataclass
class CompareConfig:
    placements: list[str] = field(default_factory=lambda: ["baseline", "local", "fractional"])
    executions: list[str] = field(default_factory=lambda: ["auto"])
    eager: bool = True  # train each recorded run once more, without recording

    def __post_init__(self) -> None:
        for placement in self.placements:
            for execution in self.executions:
                Placement(placement, execution=execution)


@dataclass
class Config:
    placement: Placement = field(default_factory=Placement)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    metric: MetricConfig = field(default_factory=MetricConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    predict: PredictConfig = field(default_factory=PredictConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
    seed: int = 0
    output_dir: str | None = None
    resume: str | None = None
    run: str | None = None
    output: str | None = None
    # The user's own model, data, loss, metric or optimizer: by section, a `_target_` and its arguments.
    targets: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be from 0 to 2**32 - 1, but is {self.seed}.")

    @property
    def built_in(self) -> str | None:
        """The name of the model, unless it is the user's own."""
        return None if "model" in self.targets else self.model.name

    def tree(self) -> dict[str, Any]:
        """As a config file would have it."""
        tree = asdict(self)
        for section, target in tree.pop("targets").items():
            tree[section] |= target
        return tree

    def flat(self) -> dict[str, Any]:
        """By dotted key, as on the command line."""
        return {
            f"{section}.{key}".rstrip("."): value
            for section, values in self.tree().items()
            for key, value in (values.items() if isinstance(values, dict) else [("", values)])
        }


SECTIONS = {name: type(value) for name, value in vars(Config()).items() if hasattr(value, "__dataclass_fields__")}


def from_stored(tree: dict[str, Any]) -> Config:
    """The reverse of `asdict`. An option that a stored run lacks takes its default."""
    return Config(**{name: SECTIONS[name](**value) if name in SECTIONS else value for name, value in tree.items()})
