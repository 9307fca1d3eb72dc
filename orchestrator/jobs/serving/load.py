"""`orc.load`: a run folder as a model that predicts, in Python, for the commands and behind MLflow's interface.

New rows must reach the model as its training rows did, or they are refused.
"""

import base64
import binascii
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base.randomness import RandomState
from orchestrator.data import pixels
from orchestrator.data.class_folders import label_numbers
from orchestrator.data.folders import Batches, Reading
from orchestrator.data.rows import DatasetInfo, moments
from orchestrator.errors import InputError, StorageError, one_of
from orchestrator.jobs import answers, build, features
from orchestrator.jobs.config import Config, from_stored
from orchestrator.jobs.objective import Objective, Prediction
from orchestrator.jobs.runs import folder, tensor_files
from orchestrator.jobs.search.members import Winner
from orchestrator.models.pretrained import Backbone, OnBackbone
from orchestrator.placement.options import Placement
from orchestrator.placement.predict import Predictions

Preprocess = str | Callable[[Any], Any] | None  # a function, its import path, or "none"

_CHECKED_ROWS, _FEWEST_ROWS = 256, 16
_SPREAD_RATIO = 3.0
TABLE_BATCH, OTHER_BATCH = 4096, 64  # rows
Execute = Callable[[nn.Module, Any], Iterable[Tensor]]  # a model's output for each of some batches

_log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Fitted:
    """A model that was trained on one split."""

    config: Config
    model: nn.Module
    objective: Objective
    set_aside: list[int]
    noise: float
    inputs: list[dict[str, Any]] | None  # from rows.input_summary

    @property
    def facts(self) -> DatasetInfo:
        return self.objective.facts

    def prediction(self, output: Tensor, dtype: torch.dtype = torch.float64) -> Prediction:
        output = output.cpu().unsqueeze(1) if output.dim() == 1 else output.cpu()
        if output.dim() == 3:
            output = output[[n for n in range(len(output)) if n not in self.set_aside]]
        made = self.objective.predict(output, self.noise, dtype)
        return made if self.objective.gives_intervals(output) else Prediction(mean=made.mean)


def read(path: Path, backbones: dict[bytes, Backbone] | None = None) -> list[Fitted]:
    """The run's model, or that of each of its folds or repeats, which share equal `backbones`."""
    record = folder.read_record(path)
    config = from_stored(record["config"])
    if "facts" not in record:
        backbones = {}
        return [fitted for own in folder.of_splits(config, path) for fitted in read(own, backbones)]
    try:
        result = json.loads((path / "result.json").read_text(encoding="utf-8"))
        weights = tensor_files.load(path / "model.safetensors")
    except (OSError, ValueError) as error:
        raise StorageError(
            f"The run in {path} has not finished, or its model is damaged ({error}). Finish it with resume={path}"
        ) from error
    try:
        fitted = rebuilt(record, result, weights)
    except RuntimeError as error:
        raise InputError(f"The model's code has changed since {path} was trained: {error}") from error
    if fitted.facts.backbone is None:
        return [fitted]
    with torch.random.fork_rng([]):
        backbone = Backbone(str(path.resolve() / features.FOLDER), config.data.image_size)
    if backbones is not None:
        backbone = backbones.setdefault(backbone.digest(), backbone)
    return [replace(fitted, model=OnBackbone(backbone, fitted.model, **fitted.facts.backbone).eval())]


def rebuilt(record: dict[str, Any], result: dict[str, Any], weights: dict[str, Any]) -> Fitted:
    """From the contents of run.json, result.json and model.safetensors."""
    config, facts, generators = from_stored(record["config"]), DatasetInfo(**record["facts"]), RandomState()
    try:
        if "search" in record:
            folds = [DatasetInfo(**own) for own in record["search"]["folds"]]
            model: nn.Module = Winner(config, folds, result["selected"])
        else:
            model = build.model(config, facts, record["repeat"], training=False)
    finally:
        generators.restore()  # building seeds them, and they are the caller's
    model.load_state_dict(weights)
    objective = Objective(build.loss_name(config, facts), facts)
    return Fitted(config, model.eval(), objective, result["set_aside"], result["noise_variance"], record.get("inputs"))


def function_of(preprocess: Preprocess) -> Callable[[Any], Any] | None:
    if isinstance(preprocess, str):
        return None if preprocess == "none" else build.function({"_target_": preprocess})
    return preprocess


def inputs_for(
    fitted: Fitted, source: Any, size: int, preprocess: Preprocess, say: Callable[[str], None], workers: int = 0
) -> Batches:
    """`source` is anything that `Batches` takes. It is refused if the model would not get what it trained on."""
    config, facts = fitted.config, fitted.facts
    own_data = config.targets.get("data", {}).get("_target_", "")
    preprocess = preprocess or config.predict.preprocess
    on_white = config.data.name == "images" and not own_data
    processor = fitted.model.backbone.processor if isinstance(fitted.model, OnBackbone) else None
    reading = Reading(
        facts.shape, on_white, function_of(preprocess), processor, resizes_arrays=True, levels=facts.levels
    )
    if on_white and facts.labels is not None:
        batches = _labelled_images(source, size, reading, workers, facts.labels)
    else:
        batches = Batches(source, size, reading, workers)
    if facts.levels is None and reading.preprocess is None:
        _say_if_deep(batches, say)
    unconfirmed = own_data and preprocess is None and batches.dataset is None
    if unconfirmed and (batches.images or batches.pixel_array):
        raise InputError(f"This run's images were prepared by {own_data}, and these would not be. {_remedy(own_data)}")
    first = batches.first(_CHECKED_ROWS if unconfirmed else 1)
    if facts.labels is not None and len(first) < 2:
        raise InputError(
            "This run's model needs a label beside each image. Call orc.load(run).predict((images, labels))."
        )
    if fitted.inputs is not None and len(first) != len(fitted.inputs):
        raise InputError(
            f"The model takes {len(fitted.inputs)} inputs, but the data gives {len(first)}. Give a data set whose "
            "items are (*inputs, target), with any target."
        )
    if processor is None and isinstance(first[0], Tensor) and list(first[0].shape[1:]) != facts.shape:
        raise InputError(
            f"The new rows have shape {list(first[0].shape[1:])}, but the model was trained on {facts.shape}. "
            "Reshape them."
        )
    if unconfirmed:
        _require_similar(first[0], fitted, own_data)
        say(f"The rows are taken as they are, so they must be prepared as {own_data} prepares its own.")
    if fitted.inputs is not None:
        batches.dtypes = [getattr(torch, entry["dtype"]) for entry in fitted.inputs]
    return batches


def _say_if_deep(batches: Batches, say: Callable[[str], None]) -> None:
    """A 12-bit camera's image is nearly black on a 16-bit scale."""
    for name, source in zip(batches.names[:_CHECKED_ROWS], batches.images):
        with pixels.opened(source) as image:
            is_deep = pixels.is_deep(image)
        if is_deep:
            say(
                f"Image {name} has more than 8 bits, and this run has no levels for such images. White is taken to be "
                "65535, or 1 for floats. If yours use another range, convert them as the training images were."
            )
            return


def _labelled_images(source: Any, size: int, reading: Reading, workers: int, labels: list[str]) -> Batches:
    """The labels' names come beside the images, or are those of the folders that the files are in."""
    names = None
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], list):
        source, names = source[0], list(map(str, source[1]))
    batches = Batches(source, size, reading, workers)
    if names is None and all(isinstance(image, Path) for image in batches.images):
        names = [Path(str(image)).absolute().parent.name for image in batches.images]
    if names and batches.images:
        if len(names) != batches.rows:
            raise InputError(f"There are {batches.rows} images and {len(names)} labels. Give one label for each.")
        batches.labels = label_numbers(names, labels)
    return batches


def _remedy(own_data: str) -> str:
    return (
        f"Predict through the data set, with data._target_={own_data} and its arguments for the new rows; or set "
        "predict.preprocess=module.function, from a PIL image or an array's row to a tensor; or set "
        "predict.preprocess=none if nothing is needed but pixels in [0, 1]. In Python, give predict() the Dataset, "
        "or preprocess=."
    )


def _require_similar(rows: Tensor, fitted: Fitted, own_data: str) -> None:
    """A missing normalisation usually shows in the mean or the spread."""
    if fitted.inputs is None or len(rows) < _FEWEST_ROWS:
        return
    then, now = fitted.inputs[0], moments(rows)
    if not then["std"] or not now["std"]:
        return
    if (
        abs(now["mean"] - then["mean"]) > then["std"]
        or not 1 / _SPREAD_RATIO < now["std"] / then["std"] < _SPREAD_RATIO
    ):
        raise InputError(
            f"These rows have mean {now['mean']:.3g} and deviation {now['std']:.3g}, but those from {own_data} had "
            f"{then['mean']:.3g} and {then['std']:.3g}, so they seem to lack its preprocessing. {_remedy(own_data)}"
        )


def load(run: str | os.PathLike[str]) -> "TrainedRun":
    """The trained model of a run folder, with the preprocessing that it was trained with.

    Args:
        run: a folder that `train` or `search` finished, in this release or an earlier one. A model of your own is
            built by importing its `_target_` again, so load only folders that you trust.

    Examples:
        >>> run = orc.load("runs/prices")
        >>> predictions = run.predict("new.csv")["prediction"]  # one for each row
        >>> isinstance(run.model, nn.Module)
        True
    """
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"orc.load takes the path of a run folder, not a {type(run).__name__}.")
    return TrainedRun(read(Path(run).expanduser()))


class TrainedRun:
    """What `orc.load` returns.

    `model` is the trained `nn.Module`, on the CPU and in eval mode; `predict` follows it to any device. For a run with
    folds or repeats it is an `nn.ModuleList` of their models, and `predict` gives their mixture.
    """

    def __init__(self, splits: list[Fitted]) -> None:
        self._splits = splits
        self.model: nn.Module = splits[0].model if len(splits) == 1 else nn.ModuleList(own.model for own in splits)

    def predict(
        self, data: Any, *, preprocess: Preprocess = None, batch_size: int | None = None, unseen_labels: str = "refuse"
    ) -> Any:
        """What the `predict` command writes.

        | run | `data` | result |
        |---|---|---|
        | a table's | a DataFrame, or a table's path | its columns, `prediction`, and probabilities or spreads |
        | any other | a folder, or a list of paths, PIL images or bytes | a DataFrame of `file` and the same |
        | | an array or tensor B x ..., a tuple of them, an .npy file, a Dataset | an array B x outputs |

        `preprocess` turns a PIL image or an array's row into the model's input. A run on a data set of your own needs
        it for images, or "none" to say that they only have to be scaled to [0, 1].

        With `unseen_labels="missing"`, a table's row whose label has no member is predicted as missing, not refused.
        """
        import pandas as pd

        if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
            raise InputError(f"batch_size must be a whole number of 1 or more, but is {batch_size!r}.")
        one_of("unseen_labels", unseen_labels, ("refuse", "missing"))
        splits, facts = self._splits, self._splits[0].facts
        if facts.table is not None:
            if preprocess is not None:
                raise InputError("A table's run has its own preprocessing. Leave out preprocess.")
            sheet, added = table_columns(
                splits, data, None, batch_size or TABLE_BATCH, eagerly, _log.warning, unseen_labels
            )
            frame = data if isinstance(data, pd.DataFrame) else sheet.frame.reset_index(drop=True)
            return pd.concat([frame, pd.DataFrame(added, index=frame.index)], axis=1)
        inputs = inputs_for(splits[0], data, batch_size or OTHER_BATCH, preprocess, _log.warning)
        made = list(predictions(splits, [inputs] * len(splits), eagerly))
        if inputs.images:
            return pd.DataFrame({"file": inputs.names} | answers.columns(made, facts))
        return torch.cat([answers.values(prediction) for prediction in made]).numpy()


def eagerly(model: nn.Module, batches: Any) -> Predictions:
    return Predictions(model, batches, Placement("local"), "eager")


def predictions(splits: list[Fitted], inputs: list[Any], execute: Execute) -> Iterator[Prediction]:
    """For each batch, the mixture of the splits' models, each on its own `inputs`."""
    streams: list[Iterable[Prediction]] = []
    for own, batches in zip(splits, inputs):
        stream = map(own.prediction, execute(own.model, batches))
        streams.append(stream if len(splits) == 1 else list(stream))  # one model at a time has the device
    return map(answers.mixed, zip(*streams))


def table_columns(
    splits: list[Fitted],
    source: Any,
    options: Any,
    size: int,
    execute: Execute,
    say: Callable[[str], None],
    unseen_labels: str,
) -> tuple[Any, dict[str, np.ndarray]]:
    """The table as it was read, and the columns to add to it. `options` say how to read a file."""
    import pandas as pd

    from orchestrator.data import table

    encoded = [table.encode(source, own.facts, options, unseen_labels == "missing") for own in splits]
    sheet = encoded[0].sheet
    for note in encoded[0].notes:
        say(note)
    unseen = np.zeros(len(sheet.frame), bool)
    for own, rows in zip(splits, encoded):
        for labels in rows.inputs[1:]:
            diverged = np.isin(labels, own.set_aside)
            if diverged.any() and unseen_labels == "refuse":
                at, names = int(diverged.argmax()), own.facts.labels or []
                raise InputError(
                    f"Row {sheet.frame.index[at]} has the label {names[labels[at]]!r}, whose member diverged. Train "
                    "again with a lower optimizer.lr."
                )
            unseen |= diverged | (labels < 0).numpy()
            labels.clamp_(min=0)
    batches = [list(zip(*(x.split(size) for x in rows.inputs))) for rows in encoded]
    added = answers.columns(list(predictions(splits, batches, execute)), splits[0].facts)
    if unseen.any():
        for name, column in added.items():
            if column.dtype.kind in "ib":  # NumPy has no missing value for whole numbers and booleans
                column = added[name] = pd.array(column)
            column[unseen] = None
        say(
            f"{unseen.sum()} of {len(unseen)} rows have no label that was trained on, and get no prediction. The first "
            f"is row {sheet.frame.index[unseen.argmax()]}."
        )
    if taken := [name for name in added if name in sheet.frame.columns]:
        raise InputError(f"{sheet.path} already has the columns {taken}, which the output would replace. Rename them.")
    return sheet, added


class Served:
    """What `mlflow.pyfunc.load_model` wraps. For a table or images it gives the columns that `predict` adds."""

    def __init__(self, path: str) -> None:
        splits = read(Path(path))
        self._run, self._facts = TrainedRun(splits), splits[0].facts

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        is_table = self._facts.table is not None
        if is_table and not hasattr(data, "columns"):  # MLflow passes on JSON records or columns as they came
            import pandas as pd

            data = pd.DataFrame(
                {name: np.atleast_1d(own) for name, own in data.items()} if isinstance(data, dict) else list(data)
            )
        if isinstance(data, dict):
            return self._run.predict(tuple(data[f"input_{n}"] for n in range(len(data))))
        if not hasattr(data, "columns"):
            return self._run.predict(data)
        if is_table:
            return self._run.predict(data).iloc[:, len(data.columns) :]
        if "image" not in data.columns:
            return self._run.predict(data.to_numpy())
        images = [_content(cell) for cell in data["image"]]
        given = (images, list(data["label"])) if self._facts.labels is not None and "label" in data.columns else images
        return self._run.predict(given).drop(columns="file").set_axis(data.index)


def _content(cell: str | bytes) -> bytes:
    """Text is base64, and never a path: a request must not make the server read its own files."""
    try:
        return base64.b64decode(cell) if isinstance(cell, str) else bytes(cell)
    except (binascii.Error, TypeError, ValueError) as error:
        raise InputError(f"The column 'image' must hold each file's content, as bytes or base64: {error}") from error
