"""The `search` options. Imports nothing heavy."""

from dataclasses import dataclass, field

from orchestrator.errors import InputError, one_of
from orchestrator.jobs.config import Config
from orchestrator.jobs.search.space import Space

MAX_TRIALS = 100_000
_LIMITS = {
    "trials": (1, MAX_TRIALS),
    "halving": (1, 100),
    "min_epochs": (1, 1_000_000),
    "wave": (1, 10_000),
    "ensemble": (1, 200),
}


@dataclass
class SearchConfig:
    trials: int | None = None
    halving: int = 3  # one in this many trials passes each rung
    min_epochs: int | None = None  # the first rung
    wave: int = 256  # the most trials that are halved together
    sampler: str = "random"
    ensemble: int = 20  # the most picks of the greedy ensemble

    def __post_init__(self) -> None:
        one_of("search.sampler", self.sampler, ("random", "tpe"))
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if value is None and name in ("trials", "min_epochs"):
                continue
            if type(value) is not int or not low <= value <= high:
                raise InputError(f"search.{name} must be a whole number from {low} to {high}, but is {value!r}.")

    def rungs(self, epochs: int) -> list[int]:
        """The epochs after which trials are compared. The last is the end of training."""
        found = []
        rung = self.min_epochs or max(1, round(epochs / self.halving**2))
        while self.halving > 1 and 2 * rung <= epochs:  # a later rung would save too little to be worth its mistakes
            found.append(rung)
            rung *= self.halving
        return [*found, epochs]


@dataclass
class Request:
    """A search as it was asked for. `given` has the keys and groups that the user set, which no default replaces."""

    config: Config
    search: SearchConfig = field(default_factory=SearchConfig)
    space: Space = field(default_factory=dict)
    given: frozenset[str] = frozenset()
