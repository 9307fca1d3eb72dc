"""Making sure that new rows reach a trained model as its training rows did."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.data import pixels
from orchestrator.data.class_folders import label_numbers
from orchestrator.data.folders import Batches, Reading
from orchestrator.data.rows import moments
from orchestrator.errors import InputError
from orchestrator.jobs import build
from orchestrator.jobs.serving.fitted import Fitted
from orchestrator.models.pretrained import OnBackbone

Preprocess = str | Callable[[Any], Any] | None  # a function, its import path, or "none"

_CHECKED_ROWS, _FEWEST_ROWS = 256, 16
_SPREAD_RATIO = 3.0


class Inputs:
    """Batches with their floats in the type that the model takes."""

    def __init__(self, batches: Batches, dtypes: list[torch.dtype] | None = None) -> None:
        self.batches, self._dtypes = batches, dtypes

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for batch in self.batches:
            if self._dtypes is not None:
                yield tuple(map(_converted, batch, self._dtypes))
            elif self.batches.arrays:
                yield tuple(x.float() if x.is_floating_point() else x for x in batch)
            else:
                yield batch


def _converted(x: Any, dtype: torch.dtype) -> Any:
    """Fractions are never cut to integers."""
    return x.to(dtype) if isinstance(x, Tensor) and (dtype.is_floating_point or not x.is_floating_point()) else x


def function_of(preprocess: Preprocess) -> Callable[[Any], Any] | None:
    if isinstance(preprocess, str):
        return None if preprocess == "none" else build.function({"_target_": preprocess})
    return preprocess


def inputs_for(
    fitted: Fitted, source: Any, size: int, preprocess: Preprocess, say: Callable[[str], None], workers: int = 0
) -> Inputs:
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
    dtypes = None if fitted.inputs is None else [getattr(torch, entry["dtype"]) for entry in fitted.inputs]
    return Inputs(batches, dtypes)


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
