"""Choosing each trial's options, with Optuna."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.jobs.search.space import Categorical, Interval, Options, Request, Space, combinations
from orchestrator.jobs.search.state import Trial, ranked

_HISTORY = 256  # trials that TPE learns from. With all of them, its cost would grow with their square.
_REPEATS = 20  # draws in a row that were tried already, after which TPE gives way to random draws


def proposals(request: Request, earlier: Sequence[Trial]) -> Iterator[Options]:
    """Options that no trial has had. They depend on the seed and the earlier trials alone, so a resumed search repeats.

    If there are trials enough for every combination, those come in order.
    """
    space = request.space
    assert request.search.trials is not None
    if combinations(space) <= request.search.trials:
        grid = itertools.product(*map(_listed, space.values()))
        yield from (dict(zip(space, values)) for values in itertools.islice(grid, len(earlier), None))
        return
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = int(np.random.SeedSequence([request.config.seed, len(earlier)]).generate_state(1)[0])
    distributions = {key: _distribution(values) for key, values in space.items()}
    at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    study = _informed(space, distributions, earlier, seed) if request.search.sampler == "tpe" and earlier else at_random
    tried = {repr(list(trial.options.values())) for trial in earlier}
    repeats = 0
    while True:
        drawn = (study if repeats < _REPEATS else at_random).ask(distributions).params
        options = {
            key: own.values[drawn[key]] if isinstance(own, Categorical) else drawn[key] for key, own in space.items()
        }
        name = repr(list(options.values()))
        repeats = repeats + 1 if name in tried else 0
        if not repeats:
            tried.add(name)
            yield options


def _listed(values: Categorical | Interval) -> Sequence[Any]:
    return values.values if isinstance(values, Categorical) else range(values.low, values.high + 1)


def _distribution(values: Categorical | Interval) -> BaseDistribution:
    if isinstance(values, Categorical):  # by position, because Optuna's choices may not be lists
        return CategoricalDistribution(range(len(values.values)))
    return (IntDistribution if values.whole else FloatDistribution)(values.low, values.high, log=values.log)


def _informed(
    space: Space, distributions: dict[str, BaseDistribution], earlier: Sequence[Trial], seed: int
) -> optuna.Study:
    """A study that knows the best earlier trials and the latest ones, by rank, so that a diverged one counts too."""
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for rank, trial in enumerate(ranked(earlier)):
        if rank < _HISTORY // 8 or trial.number >= len(earlier) - _HISTORY:
            params = {
                key: own.values.index(trial.options[key]) if isinstance(own, Categorical) else trial.options[key]
                for key, own in space.items()
            }
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=rank))
    return study
