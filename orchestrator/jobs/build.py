"""From options to the data, model and optimiser."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from orchestrator.cli.targets import factory
from orchestrator.data import images
from orchestrator.data.rows import Data, DatasetInfo, from_datasets
from orchestrator.errors import InputError
from orchestrator.jobs.config import Config, OptimizerConfig
from orchestrator.jobs.objective import Objective
from orchestrator.models import builtin
from orchestrator.optim.groups import expand, per_member
from orchestrator.optim.optimizer import optimizer as fused_optimizer
from orchestrator.randomness import RandomState
from orchestrator.tracking import hardware

_OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD}
_MEMBERS = {"branches": 32, "ensemble": 5}


def seed(value: int) -> None:
    torch.manual_seed(value)
    RandomState.seed(value)


def data(config: Config, repeat: int = 0) -> Data:
    seed(config.data.split_seed)
    if "data" in config.targets:
        return from_datasets(factory(config.targets["data"])(), config.data, repeat)
    labelled = None if "model" in config.targets else config.model.name == "routed"
    if config.data.name != "table":
        return images.load(config.data, repeat, labelled)
    from orchestrator.data import table

    return table.load(config.data, repeat, labelled)


def objective(config: Config, facts: DatasetInfo) -> Objective:
    name = config.loss.name
    if name == "auto":
        uncertain = config.model.name == "ensemble" and not {"model", "loss"} & set(config.targets)
        name = "cross_entropy" if facts.task == "classification" else "gaussian_nll" if uncertain else "mse"
    if (name == "cross_entropy") != (facts.task == "classification"):
        raise InputError(
            f"loss={name} does not suit this data, whose task is {facts.task}. Use loss=auto, or set data.task."
        )
    if "loss" not in config.targets:
        return Objective(name, facts)
    own = factory(config.targets["loss"])
    return Objective(name, facts, own() if isinstance(own.func, type) else own)


def model(config: Config, facts: DatasetInfo, repeat: int = 0) -> nn.Module:
    seed(config.seed + repeat)
    if "model" in config.targets:
        made = factory(config.targets["model"])()
        if not isinstance(made, nn.Module):
            raise InputError(f"The model's _target_ must give an nn.Module, but gave a {type(made).__name__}.")
        return made
    name, members = config.model.name, config.model.members
    if name == "routed":
        if facts.labels is None and members is None:
            raise InputError("model=routed needs model.members, the number of labels in your data set.")
        if facts.labels is not None and members not in (None, len(facts.labels)):
            raise InputError(f"model.members is {members}, but the data has {len(facts.labels)} labels. Leave it out.")
    swept = max(len(config.optimizer.lr), len(config.optimizer.weight_decay))
    members = members or (len(facts.labels or ()) if name == "routed" else swept if swept > 1 else _MEMBERS[name])
    size = (
        16
        * members
        * sum(a * b for a, b in itertools.pairwise([min(math.prod(facts.shape), 16), *config.model.hidden]))
    )
    if size > hardware.granted_memory():
        raise InputError(
            f"Training this model needs over {size / 2**30:.0f} GB, more than there is. Lower model.members or "
            "model.hidden."
        )
    knots = (facts.table or {}).get("knots")
    return builtin.make(config.model, facts.shape, objective(config, facts).width, members, knots)


def optimizer_factory(config: Config) -> "partial[optim.Optimizer]":
    """Takes the model, and whether to use the stock optimiser."""
    given, options = config.optimizer, {}
    for name, shared in vars(OptimizerConfig()).items():
        if isinstance(shared, list):
            values = getattr(given, name)
            options[name] = values[0] if len(values) == 1 else per_member(values, default=shared[0])
    if "optimizer" not in config.targets:
        return partial(
            _optimizer, _OPTIMIZERS[given.name], options | ({"momentum": given.momentum} if given.name == "sgd" else {})
        )
    own = factory(config.targets["optimizer"])
    options |= {"momentum": given.momentum}
    return partial(
        _optimizer, own.func, {name: value for name, value in options.items() if value or name == "lr"} | own.keywords
    )


def _optimizer(kind: Any, options: dict[str, Any], model: nn.Module, stock: bool) -> optim.Optimizer:
    if not stock:
        return fused_optimizer(model, kind, **options)
    groups, options = expand(model, None, options)
    return kind(groups, **options)
