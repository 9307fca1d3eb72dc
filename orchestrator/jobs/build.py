"""From options to the data, model and optimiser."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from orchestrator.base import trees
from orchestrator.base.randomness import RandomState
from orchestrator.base.targets import factory
from orchestrator.containers.ensemble import Ensemble
from orchestrator.data import images
from orchestrator.data.augment import Augment
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import Data, DatasetInfo, from_datasets
from orchestrator.errors import InputError
from orchestrator.jobs import features
from orchestrator.jobs.config import Config, OptimizerConfig
from orchestrator.jobs.objective import Metric, Objective, direction, in_our_order
from orchestrator.models import builtin
from orchestrator.models.embedding import learn_knots
from orchestrator.optim.groups import expand, per_member
from orchestrator.optim.optimizer import optimizer as fused_optimizer
from orchestrator.tracking import hardware

_OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD}
_MEMBERS = {"branches": 32, "ensemble": 5}
_SHARED_WITH_A_TARGET = {"workers", "folds", "flip", "crop"}
_BYTES_IN_TRAINING = 16  # of a parameter: itself, its gradient and Adam's two moments


def seed(value: int) -> None:
    if torch.accelerator.is_available():  # else it spends a millisecond on devices that are not there
        torch.manual_seed(value)
    RandomState.seed(value)


def settled(config: Config) -> Config:
    """A data `_target_` that has an argument called folds, flip or crop keeps it to itself."""
    if "data" not in config.targets:
        return config
    own = {name: getattr(DataConfig, name) for name in ("folds", "flip", "crop") if name in _data_target(config)}
    return replace(config, data=replace(config.data, **own))


def _data_target(config: Config) -> dict[str, Any]:
    """Without those of our options that it has no argument for."""
    target = config.targets["data"]
    if not (shared := _SHARED_WITH_A_TARGET & set(target)):
        return target
    parameters = inspect.signature(factory({"_target_": target["_target_"]}).func).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unwanted = set() if takes_any else shared - set(parameters)
    return {name: value for name, value in target.items() if name not in unwanted}


def own_data(config: Config) -> Any:
    return factory(_data_target(config))()


def data(config: Config, repeat: int = 0, facts: DatasetInfo | None = None, source: Any = None) -> Data:
    """The splits of one repeat or, with data.folds, of one fold. A resumed run gives its stored `facts`.

    `source` is the data, if it is in memory: a DataFrame in place of a table's file, or what a `_target_` gave.
    """
    seed(config.data.split_seed)
    if config.model.backbone and (config.data.name == "table" or "data" in config.targets):
        raise InputError("model.backbone needs a folder of images. Use data=images data.path=DIR.")
    if config.model.backbone and (config.data.flip or config.data.crop):
        raise InputError("A backbone's features are computed once for each image. Leave out data.flip and data.crop.")
    made = _splits(config, repeat, facts, source)
    if config.model.backbone:
        made = features.as_features(config, made, facts)
    if config.model.bins and made.facts.table is not None:
        made = with_knots(made)
    if config.train.class_weights:
        made = _balanced(config, made)
    if config.data.flip or config.data.crop:
        if len(made.facts.shape) != 3 or config.data.crop >= min(made.facts.shape[1:]):
            raise InputError(
                "data.flip and data.crop need images, as channels x height x width, with sides longer than data.crop, "
                f"but the rows have shape {made.facts.shape}. Leave them out, or lower data.crop."
            )
        made = replace(made, augment=Augment(config.data.flip, config.data.crop))
    return made


def folds(config: Config, stored: Sequence[DatasetInfo] = ()) -> list[Data]:
    """A `_target_` is called once. If it shuffles by itself, each call would put other rows among the test rows."""
    seed(config.data.split_seed)
    source = own_data(config) if "data" in config.targets else None
    made = [data(config, fold, stored[fold] if stored else None, source) for fold in range(config.data.folds)]
    # Members of several folds take one step together, so they have one loss.
    return [replace(fold, facts=replace(fold.facts, class_weights=made[-1].facts.class_weights)) for fold in made]


def with_knots(made: Data) -> Data:
    """A resumed run has its own already."""
    if made.facts.table is None or made.train.tensors is None:
        raise InputError("model.bins embeds a table's numeric columns, and this data is no table. Leave it out.")
    knots = made.facts.table.get("knots") or learn_knots(made.train.tensors[0], made.facts.embedded)
    return replace(made, facts=replace(made.facts, table=made.facts.table | {"knots": knots}))


def _balanced(config: Config, made: Data) -> Data:
    """As in scikit-learn, every class weighs the same in all, and the rows' mean weight is 1."""
    if made.facts.task != "classification" or "loss" in config.targets:
        raise InputError("train.class_weights needs classes, and the built-in loss. Leave it out, or set data.task.")
    counts = made.train.targets(config.data.workers).long().flatten().bincount(minlength=made.facts.outputs)
    weights = (counts.sum() / counts.count_nonzero() / counts).nan_to_num(posinf=1.0)
    return replace(made, facts=replace(made.facts, class_weights=weights.tolist()))


def _splits(config: Config, repeat: int, facts: DatasetInfo | None, source: Any) -> Data:
    if "data" in config.targets:
        return _from_own(config, own_data(config) if source is None else source, repeat)
    labelled = None if "model" in config.targets else config.model.name == "routed"
    if config.data.name == "table":
        from orchestrator.data import table

        return table.load(config.data, repeat, labelled, config.loss.name, facts, source)
    if config.data.split_by_time or config.data.split_by_group:
        raise InputError("data.split_by_time and data.split_by_group name a table's column. Use them with data=table.")
    if config.data.name != "images":
        return images.load(config.data, repeat, labelled)
    from orchestrator.data import class_folders

    return class_folders.load(config.data, repeat, bool(labelled), bool(config.model.backbone), facts)


def _from_own(config: Config, own: Any, repeat: int) -> Data:
    """NumPy makes float64 and torch's layers take float32, so such rows are converted unless the model takes them."""
    made = from_datasets(own, config.data, repeat)
    inputs = made.train.run_of(2)[:-1]
    if all(x.dtype != torch.float64 for x in trees.tensors(inputs)):
        return made
    if "model" in config.targets:
        with suppress(RuntimeError, ValueError), torch.no_grad():
            model(config, made.facts).eval()(*inputs)
            return made
    converted: dict[str, Any] = {name: rows.in_float32() for name, rows in made.splits.items()}
    return replace(made, **converted)


def digests(made: Data, workers: int) -> dict[str, Any]:
    """By which a resumed run knows that it has the same rows."""
    found: dict[str, Any] = {}
    for name, rows in made.splits.items():
        found[f"{name} data"] = rows.digest()
        if rows.tensors is None:
            found[f"{name} data, every row"] = rows.whole_digest(workers)
    return found


def loss_name(config: Config, facts: DatasetInfo) -> str:
    name = config.loss.name
    if name == "auto":
        uncertain = config.built_in == "ensemble" and "loss" not in config.targets
        name = "cross_entropy" if facts.task == "classification" else "gaussian_nll" if uncertain else "mse"
    if (name == "cross_entropy") != (facts.task == "classification"):
        raise InputError(
            f"loss={name} does not suit this data, whose task is {facts.task}. Use loss=auto, or set data.task."
        )
    return name


def function(target: dict[str, Any]) -> Any:
    """A `_target_` that is a function, or a class that makes one."""
    own = factory(target)
    return own() if isinstance(own.func, type) else _CheckedOnce(own)


class _CheckedOnce:
    """Hydra checks each call of a `_target_` against its policy, which a replay could not repeat. A loss gets the same
    kinds of arguments at every step, so only its first call goes through Hydra.
    """

    def __init__(self, checked: "partial[Any]") -> None:
        self.__wrapped__ = checked

    def __call__(self, *args: Any) -> Any:
        own = self.__wrapped__
        result = own(*args)
        if type(own) is not partial:
            self.__wrapped__ = partial(own.func, *own.args, **own.keywords)
        return result


def objective(config: Config, facts: DatasetInfo) -> Objective:
    own = function(config.targets["loss"]) if "loss" in config.targets else None
    weights = None if facts.class_weights is None else torch.tensor(facts.class_weights)
    return Objective(loss_name(config, facts), facts, own, _metric(config, facts), weights)


def _metric(config: Config, facts: DatasetInfo) -> Metric | None:
    if "metric" not in config.targets:
        return None
    target = config.targets["metric"]
    name = str(target["_target_"]).replace(":", ".").rpartition(".")[2]
    name = f"own_{name}" if name in ("loss", "accuracy", "nll", "calibration_error", "rmse") else name
    metric = Metric(name, in_our_order(function(target), name), config.metric.mode)
    return replace(metric, mode=direction(metric, facts)) if metric.mode == "auto" else metric


def model(config: Config, facts: DatasetInfo, repeat: int = 0, training: bool = True) -> nn.Module:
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
    if training:
        _require_room(config, facts, members)
    return _built_in(config, facts, members)


def _built_in(config: Config, facts: DatasetInfo, members: int) -> nn.Module:
    width = Objective(loss_name(config, facts), facts).width
    if (config.data.name, config.model.name) == ("images", "ensemble") and not (config.model.bins or facts.backbone):
        return Ensemble([builtin.convolutional(config.model, facts.shape, width) for _ in range(members)])
    return builtin.make(config.model, facts.shape, width, members, (facts.table or {}).get("knots"), facts.embedded)


def _require_room(config: Config, facts: DatasetInfo, members: int) -> None:
    """Count one member's parameters on the meta device, which allocates nothing."""
    with torch.device("meta"), torch.random.fork_rng([]):
        parameters = sum(parameter.numel() for parameter in _built_in(config, facts, 1).parameters())
    size = _BYTES_IN_TRAINING * members * parameters
    if size > hardware.granted_memory():
        raise InputError(
            f"Training this model needs over {size / 2**30:.0f} GB, more than there is. Lower model.members or "
            "model.hidden."
        )


def optimizer_factory(config: Config) -> "partial[optim.Optimizer]":
    """Takes the model, and whether to use the stock optimiser."""
    given, options = config.optimizer, {}
    for name, shared in vars(OptimizerConfig()).items():
        if isinstance(shared, list):
            values = getattr(given, name)
            options[name] = values[0] if len(values) == 1 else per_member(values, default=shared[0])
    if "optimizer" not in config.targets:
        momentum = {"momentum": given.momentum} if given.name == "sgd" else {}
        return partial(_optimizer, _OPTIMIZERS[given.name], options | momentum)
    # A weight decay that nobody set leaves the class its own. One that was set to 0 is among the target's arguments.
    if given.weight_decay == OptimizerConfig().weight_decay:
        del options["weight_decay"]
    own = factory(config.targets["optimizer"])
    return partial(_optimizer, own.func, options | own.keywords)


def _optimizer(kind: Any, options: dict[str, Any], model: nn.Module, stock: bool) -> optim.Optimizer:
    if not stock:
        return fused_optimizer(model, kind, **options)
    groups, options = expand(model, None, options)
    return kind(groups, **options)
