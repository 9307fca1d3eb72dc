"""Dividing the running trials, on each of their folds, into packs: those that are trained in one container."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from orchestrator.data.rows import Data
from orchestrator.jobs.config import Config
from orchestrator.jobs.search.optimizers import PER_MEMBER
from orchestrator.jobs.search.state import State, Trial
from orchestrator.models.embedding import embedded_width

Place = tuple[Trial, int]  # a trial and one of its folds

_MOST_JOINED = 1 << 26  # input values of all folds together, up to which they may share a pack


def packs(config: Config, folds: Sequence[Data], state: State) -> list[list[Place]]:
    """Look-alikes are put side by side, so that a pack has few groups and large ones."""
    sharing: dict[Hashable, list[Place]] = defaultdict(list)
    kinds: dict[int, list[Hashable]] = {}
    for trial in sorted(state.running(), key=_looks):
        bins = trial.options.get("model.bins", config.model.bins) if "model" not in config.targets else 0
        if bins not in kinds:
            kinds[bins] = _kinds_of_folds(folds, bins)
        apart = [
            value for key, value in trial.options.items() if key.startswith("optimizer.") and key not in PER_MEMBER
        ]
        for fold, kind in enumerate(kinds[bins]):
            sharing[bins, repr(apart), kind].append((trial, fold))
    fewest = math.ceil(state.fewest_packs / max(1, len(sharing)))
    order_bytes = 16 * len(folds[0].train)  # each member may have its own order of the rows
    found: list[list[Place]] = []
    for places in sharing.values():
        sizes = [trial.training_bytes + order_bytes for trial, _ in places]
        found += _divided(places, sizes, max(fewest, math.ceil(sum(sizes) / state.pack_bytes)))
    return found


def _looks(trial: Trial) -> tuple[object, ...]:
    """Members that differ only in their dropout rates fuse, if both have one."""
    named = {key: value for key, value in trial.options.items() if key.startswith("model.")}
    return trial.parameters, repr(named | {"model.dropout": bool(named.get("model.dropout"))})


def _kinds_of_folds(folds: Sequence[Data], bins: int) -> list[Hashable]:
    """Folds of one kind give batches of the same shapes."""
    kinds: list[Hashable] = []
    for number, fold in enumerate(folds):
        knots = (fold.facts.table or {}).get("knots")
        width = embedded_width(knots, bins) if knots else math.prod(fold.facts.shape)
        may_share = fold.train.tensors is not None and len(folds) * len(fold.train) * width <= _MOST_JOINED
        kinds.append((len(fold.train), len(fold.validation or ()), width) if may_share else number)
    return kinds


def _divided(places: list[Place], sizes: list[int], count: int) -> list[list[Place]]:
    """In up to `count` runs of about the same size."""
    parts: dict[int, list[Place]] = defaultdict(list)
    total, filled = sum(sizes), 0
    for place, size in zip(places, sizes):
        parts[filled * count // total].append(place)
        filled += size
    return list(parts.values())
