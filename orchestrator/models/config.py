"""The `model` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of

MAX_MEMBERS = 10_000
MAX_WIDTH = 65_536
MAX_BINS = 64
ACTIVATIONS = {"relu": "ReLU", "gelu": "GELU", "silu": "SiLU", "tanh": "Tanh"}  # their classes in torch.nn


@dataclass
class ModelConfig:
    name: str = "branches"
    members: int | None = None
    hidden: list[int] = field(default_factory=lambda: [32, 32])
    activation: str = "relu"
    dropout: float = 0.0
    bins: int = 0  # intervals in the embedding of each numeric column of a table
    backbone: str | None = None  # a frozen image model, on whose features the members are heads

    def __post_init__(self) -> None:
        one_of("model", self.name, ("branches", "ensemble", "routed"))
        if self.backbone is not None and (self.name == "branches" or not self.backbone):
            raise InputError("model.backbone takes the name or folder of an image model, and model=ensemble or routed.")
        if self.members is not None and not 1 <= self.members <= MAX_MEMBERS:
            raise InputError(f"model.members must be from 1 to {MAX_MEMBERS}, but is {self.members}.")
        if not self.hidden or not all(1 <= width <= MAX_WIDTH for width in self.hidden):
            raise InputError(f"model.hidden must be one or more widths from 1 to {MAX_WIDTH}, but is {self.hidden}.")
        one_of("model.activation", self.activation, ACTIVATIONS)
        if not 0 <= self.dropout < 1:
            raise InputError(f"model.dropout must be in [0, 1), such as 0.1, but is {self.dropout}.")
        if not 0 <= self.bins <= MAX_BINS:
            raise InputError(f"model.bins must be from 0 to {MAX_BINS}, but is {self.bins}.")
