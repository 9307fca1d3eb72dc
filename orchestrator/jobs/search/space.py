"""What a search is asked: the ranges that it varies, its options, and a trial's Config. Imports nothing heavy."""

import copy
import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.errors import InputError, one_of
from orchestrator.jobs.config import Config

Options = dict[str, Any]  # one trial's values, by dotted key
MAX_TRIALS = 100_000
_LIMITS = {
    "trials": (1, MAX_TRIALS),
    "halving": (1, 100),
    "min_epochs": (1, 1_000_000),
    "wave": (1, 10_000),
    "ensemble": (1, 200),
}


@dataclass(frozen=True)
class Categorical:
    values: list[Any]

    def count(self) -> float:
        return len(self.values)

    def __str__(self) -> str:
        shown = ",".join(map(text, self.values[:8]))
        return shown if len(self.values) <= 8 else f"{shown},... ({len(self.values)} values)"


@dataclass(frozen=True)
class Interval:
    """Both ends are included."""

    low: Any
    high: Any
    log: bool = False
    whole: bool = False

    def count(self) -> float:
        return self.high - self.low + 1 if self.whole else math.inf

    def __str__(self) -> str:
        plain = f"range({self.low},{self.high + 1})" if self.whole else f"interval({self.low:g},{self.high:g})"
        return f"tag(log,{plain})" if self.log else plain


Space = dict[str, Categorical | Interval]


def combinations(space: Space) -> float:
    return math.prod(values.count() for values in space.values())


def dump(space: Space) -> dict[str, Any]:
    return {key: asdict(values) for key, values in space.items()}


def parse(stored: dict[str, Any]) -> Space:
    return {key: (Categorical if "values" in fields else Interval)(**fields) for key, fields in stored.items()}


def text(value: Any) -> str:
    """The value as it would be typed, with every digit."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else text(value)


def describe(options: Options) -> str:
    return " ".join(f"{key}={brief(value)}" for key, value in options.items())


def is_own(config: Config, key: str) -> bool:
    """Is the key an argument of the user's own `_target_`?"""
    section, _, path = key.partition(".")
    return path.partition(".")[0] in config.targets.get(section, {})


def configured(config: Config, options: Options) -> Config:
    """`config` with these values. It raises InputError for a value that `train` would refuse."""
    changes: dict[str, Any] = {"targets": copy.deepcopy(config.targets)}
    sections: dict[str, Options] = {}
    for key, value in options.items():
        section, *path = key.split(".")
        if not path:
            changes[key] = value
        elif is_own(config, key):
            arguments = changes["targets"][section]
            for name in path[:-1]:
                arguments = arguments[name]
            arguments[path[-1]] = value
        else:
            listed = isinstance(getattr(getattr(config, section), path[0]), list)
            sections.setdefault(section, {})[path[0]] = [value] if listed and not isinstance(value, list) else value
    for section, values in sections.items():
        changes[section] = replace(getattr(config, section), **values)
    return replace(config, **changes)


def at_first_values(config: Config, space: Space) -> Config:
    """A config that is a real point of the space, so that what is stored and logged for a varying key is one."""
    return configured(
        config, {key: own.values[0] if isinstance(own, Categorical) else own.low for key, own in space.items()}
    )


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
