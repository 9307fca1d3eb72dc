"""`train model=ensemble` as scikit-learn estimators: the same defaults, encoding and loop, with no file and no Ray."""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from orchestrator.base.randomness import RandomState
from orchestrator.errors import InputError
from orchestrator.jobs import build, table_defaults
from orchestrator.jobs.config import Config
from orchestrator.jobs.search.space import configured
from orchestrator.jobs.serving import load
from orchestrator.jobs.training.loop import run_job
from orchestrator.jobs.training.state import Setup
from orchestrator.placement import launch
from orchestrator.tracking import hardware
from orchestrator.tracking.events import Event, Message

_KEYS = {  # of `train`, for each parameter
    **{name: f"model.{name}" for name in ("members", "hidden", "dropout")},
    **{name: f"train.{name}" for name in ("epochs", "batch_size", "patience")},
    **{name: f"optimizer.{name}" for name in ("lr", "weight_decay")},
    "validation_fraction": "data.validation_fraction",
    "categorical": "data.categorical",
}
_TARGET = "the target of fit"  # a column's name
_log = logging.getLogger("orchestrator")


@dataclass(repr=False, eq=False, kw_only=True)
class _Ensemble(BaseEstimator):
    members: int | None = None
    hidden: Any = None
    dropout: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    patience: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    validation_fraction: float | None = None
    categorical: Any = None
    device: Any = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            X = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=2 if reset else 1)
        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = pd.DataFrame(X).reset_index(drop=True)
        names = frame.columns if reset else self._record["facts"]["table"]["columns"][:-1]
        return frame.set_axis(list(map(str, names)), axis=1)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _fit(self, frame: pd.DataFrame, y: np.ndarray, task: str) -> Self:
        check_consistent_length(frame, y)
        given = {
            key: np.array(value).tolist() for name, key in _KEYS.items() if (value := getattr(self, name)) is not None
        }
        seed = self.random_state
        seed = int(seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31))
        given["data.categorical"] = [*map(str, given.get("data.categorical", ())), *frame.select_dtypes("category")]
        given |= {"data.name": "table", "data.target": _TARGET, "data.task": task, "data.test_fraction": 0.0}
        given |= {"seed": seed, "data.split_seed": seed, "placement.name": "local", "model.name": "ensemble"}
        frame, generators = frame.assign(**{_TARGET: y}), RandomState()
        try:
            config = table_defaults.completed(configured(Config(), given), given, frame, _log.info)
            data = build.data(config, source=frame)
            model, objective = build.model(config, data.facts), build.objective(config, data.facts)
            plan = launch.preview(config.placement)
            setup = Setup(config, data, model, objective, build.optimizer_factory(config), plan, None, seed)
            device = hardware.usable_device() if self.device is None else torch.device(self.device)
            result = run_job(setup, device, _log_messages, lambda: False, ())
        finally:
            generators.restore()
        self.notes_ = data.notes[1:]  # the first says how a file was read
        self.result_ = {name: result[name] for name in ("train_loss", "validation", "noise_variance", "set_aside")}
        self._record: dict[str, Any] = {"config": asdict(config), "facts": asdict(data.facts), "repeat": 0}
        self._weights = {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}
        self._load()
        return self

    def _load(self) -> None:
        weights = {name: torch.tensor(array) for name, array in self._weights.items()}
        self._fitted = load.rebuilt(self._record, self.result_, weights)

    def __getstate__(self) -> dict[str, Any]:
        """What a run folder would hold, so that a pickle names no class of ours but this one."""
        return {name: value for name, value in super().__getstate__().items() if name != "_fitted"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_record" in state:
            self._load()

    def _columns(self, X: Any) -> dict[str, np.ndarray]:
        check_is_fitted(self)
        frame = self._frame(X, reset=False)
        return load.table_columns([self._fitted], frame, None, load.TABLE_BATCH, load.eagerly, _log.warning, "refuse")[
            1
        ]


def _log_messages(event: Event) -> None:
    if isinstance(event, Message):
        _log.info(event.text)


class EnsembleRegressor(RegressorMixin, _Ensemble):
    """A deep ensemble for a table of numbers, text, dates and gaps, as a scikit-learn regressor.

    Each argument is the `train` command's key of that name, and None leaves it to that command's defaults for a table.
    After `fit`, `notes_` says what each column became, and `result_` has the losses and the validation scores.

    Args:
        members: how many networks.
        hidden: the widths of their hidden layers.
        dropout: the rate after each of those.
        epochs: the most passes over the rows.
        batch_size: rows in a step.
        patience: epochs without a better validation loss, after which a member stops.
        lr: the learning rate.
        weight_decay: the optimiser's.
        validation_fraction: the share of the rows that is held out, to stop by and to measure the noise on.
        categorical: columns of numbers that are codes, by name or, for an array, by position. Those of pandas'
            `category` dtype need not be listed.
        device: where to train. By default, a GPU if there is one. Predictions are made on the CPU.
        random_state: for the first weights, the batches and the held-out rows.

    Examples:
        >>> x = torch.randn(200, 3).numpy()
        >>> mean, std = orc.EnsembleRegressor(epochs=3).fit(x, x.sum(1)).predict(x, return_std=True)
        >>> mean.shape, std.shape
        ((200,), (200,))
    """

    def fit(self, X: Any, y: Any) -> Self:
        frame, y = self._frame(X, reset=True), column_or_1d(y, warn=True)
        return self._fit(frame, check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), "regression")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """`std` covers both the noise in the target and the members' disagreement."""
        columns = self._columns(X)
        return (columns["prediction"], columns["std"]) if return_std else columns["prediction"]


class EnsembleClassifier(ClassifierMixin, _Ensemble):
    """`EnsembleRegressor` for classes, with the same arguments. `predict_proba` is the members' mean.

    Examples:
        >>> x = torch.randn(200, 3).numpy()
        >>> orc.EnsembleClassifier(epochs=3).fit(x, x[:, 0] > 0).predict_proba(x).shape
        (200, 2)
    """

    def fit(self, X: Any, y: Any) -> Self:
        frame, y = self._frame(X, reset=True), column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, so there is nothing to learn.")
        return self._fit(frame, codes, "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        columns = self._columns(X)
        found = np.stack([columns[f"probability_{n}"] for n in range(len(self.classes_))], 1, dtype=np.float64)
        return found / found.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
