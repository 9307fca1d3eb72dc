"""The `model` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of

MAX_MEMBERS = 10_000
MAX_WIDTH = 65_536


@dataclass
class ModelConfig:
    name: str = "branches"
    members: int | None = None
    hidden: list[int] = field(default_factory=lambda: [32, 32])

    def __post_init__(self) -> None:
        one_of("model", self.name, ("branches", "ensemble", "routed"))
        if self.members is not None and not 1 <= self.members <= MAX_MEMBERS:
            raise InputError(f"model.members must be from 1 to {MAX_MEMBERS}, but is {self.members}.")
        if not self.hidden or not all(1 <= width <= MAX_WIDTH for width in self.hidden):
            raise InputError(f"model.hidden must be one or more widths from 1 to {MAX_WIDTH}, but is {self.hidden}.")
