"""New rows to predict from, other than a table's: images, arrays or a data set, read batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from orchestrator.data import pixels
from orchestrator.data.rows import read_ahead
from orchestrator.errors import InputError


@dataclass(frozen=True)
class Reading:
    """How an image or an array's row becomes a model's input."""

    shape: Sequence[int]  # that images are resized to
    on_white: bool = False
    preprocess: Callable[[Any], Any] | None = None  # the user's own, in place of ours
    processor: Any = None  # a pretrained model's, which comes after the user's own
    resizes_arrays: bool = False  # does the processor take an array's floats as an image, and not as its own size?
    levels: pixels.Levels = None


class Batches:
    """Each batch is a tuple of the model's arguments.

    `source` is a folder of images, an image, a list of images, an .npy file, an array, a tuple of arrays with one for
    each argument, or a data set whose items are `(*inputs, target)` or one input. Images become channels x height x
    width in [0, 1]. An array's rows are taken as they are, except that uint8 images are scaled too.
    """

    def __init__(self, source: Any, batch_size: int, reading: Reading, workers: int = 0) -> None:
        self._reading, self._workers = reading, workers
        self.images: list[pixels.Source] = []
        self.names: list[str] = []  # of the images
        self.labels: Tensor | None = None  # of the images, for a routed model
        self.arrays: list[np.ndarray] = []
        self.dataset: Any = None
        self.dtypes: list[torch.dtype] = []  # that the model takes, where they are known
        if isinstance(source, str | PathLike):
            self._open(Path(source).expanduser())
        else:
            self._hold(source)
        self.rows = len(self.arrays[0] if self.arrays else self.images or self.dataset or ())
        if not self.rows:
            what = source if isinstance(source, str | PathLike) else "The data"
            raise InputError(f"{what} has no rows, or no images ({', '.join(pixels.SUFFIXES)}).")
        self.size = min(batch_size, self.rows)

    def _open(self, path: Path) -> None:
        if path.is_dir():
            files = list(filter(pixels.is_image, pixels.visible_files(path)))
            self.images, self.names = list(files), [str(file.relative_to(path)) for file in files]
        elif pixels.is_image(path):
            self.images, self.names = [path], [path.name]
        else:
            try:
                array = np.load(path, mmap_mode="r")
            except (OSError, ValueError, TypeError, EOFError) as error:
                raise InputError(f"{path} is neither a folder of images nor an .npy array of rows: {error}") from error
            self.arrays = [_numbers(array, f"{path} must hold one array of numbers. Save it with numpy.save.")]

    def _hold(self, source: Any) -> None:
        source = [source] if isinstance(source, bytes | Image.Image) else source
        listed = isinstance(source, list | tuple)
        if listed and all(isinstance(item, str | PathLike | bytes | Image.Image) for item in source):
            self.images = [Path(item).expanduser() if isinstance(item, str | PathLike) else item for item in source]
            self.names = [str(item if isinstance(item, Path) else n) for n, item in enumerate(self.images)]
        elif listed or hasattr(source, "__array__"):
            problem = "Give an array of numbers with a row on each entry of its first axis, or a tuple of such arrays."
            parts = source if isinstance(source, tuple) else [source]
            try:
                arrays = [part.numpy(force=True) if isinstance(part, Tensor) else np.asarray(part) for part in parts]
            except (ValueError, TypeError) as error:
                raise InputError(f"{problem} ({error})") from error
            self.arrays = [_numbers(array, problem) for array in arrays]
            if len({len(array) for array in self.arrays}) > 1:
                raise InputError(f"The arrays have {[len(array) for array in self.arrays]} rows. Give each the same.")
        elif hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, dict):
            self.dataset = source
        else:
            raise InputError(f"Cannot predict from a {type(source).__name__}. Give images, an array or a Dataset.")

    @property
    def pixel_array(self) -> bool:
        """Is the first input an array of uint8 images?"""
        return bool(self.arrays) and self.arrays[0].dtype == np.uint8 and self.arrays[0].ndim == 4

    def __len__(self) -> int:
        return -(-self.rows // self.size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for batch in read_ahead(partial(self.first, self.size), range(0, self.rows, self.size), self._workers):
            if self.dtypes:
                yield tuple(map(_converted, batch, self.dtypes))
            else:
                yield tuple(x.float() if self.arrays and x.is_floating_point() else x for x in batch)

    def first(self, count: int, start: int = 0) -> tuple[Any, ...]:
        """Up to `count` rows, from `start` on."""
        end, reading = min(start + count, self.rows), self._reading
        if self.images:
            x = _stacked([self._image(image) for image in self.images[start:end]])
            return (x,) if self.labels is None else (x, self.labels[start:end])
        if self.dataset is not None:
            batch = default_collate([self.dataset[n] for n in range(start, end)])
            x, *others = (batch[:-1] or batch) if isinstance(batch, list | tuple) else [batch]
            return x if reading.processor is None else _stacked(list(map(self._processed, x))), *others
        first, *others = (np.array(array[start:end]) for array in self.arrays)
        if reading.preprocess is not None:
            x = _stacked([self._processed(reading.preprocess(row)) for row in first])
        elif reading.processor is not None:
            x = _stacked([self._processed(row) for row in first])
        elif self.pixel_array:
            x = torch.from_numpy(first) / 255
            channels_last = x.shape[3] in (1, 3) and x.shape[1] not in (1, 3)
            x = x.permute(0, 3, 1, 2).contiguous() if channels_last else x
        else:
            x = _tensor(first)
        return x, *map(_tensor, others)

    def _processed(self, row: Any) -> Any:
        if (processor := self._reading.processor) is None:
            return row
        values = np.asarray(row)
        if values.dtype == np.uint8 or self._reading.resizes_arrays or values.ndim != 3 or len(values) not in (1, 3):
            return processor(pixels.from_array(values))
        return processor.at_its_size(255 * values.repeat(3 // len(values), 0).astype(np.float32))

    def _image(self, source: pixels.Source) -> Any:
        reading = self._reading
        if reading.preprocess is not None:
            return self._processed(reading.preprocess(pixels.decoded(source)))
        if reading.processor is not None:
            return reading.processor(pixels.viewable(source, on_white=reading.on_white, levels=reading.levels))
        if len(reading.shape) != 3:
            raise InputError(
                f"This model takes rows of shape {tuple(reading.shape)}, not images. Give it an .npy file."
            )
        return pixels.read(source, reading.shape, reading.on_white, reading.levels)


def _converted(x: Any, dtype: torch.dtype) -> Any:
    """Fractions are never cut to integers."""
    return x.to(dtype) if isinstance(x, Tensor) and (dtype.is_floating_point or not x.is_floating_point()) else x


def _numbers(array: Any, problem: str) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or not array.ndim:
        raise InputError(problem)
    return array


def _tensor(array: np.ndarray) -> Tensor:
    """In the machine's byte order, and in a type that torch computes with."""
    kind = np.int64 if array.dtype.kind != "f" else np.float64 if array.itemsize > 4 else np.float32
    return torch.from_numpy(array.astype(kind, copy=False))


def _stacked(rows: list[Any]) -> Tensor:
    try:
        return torch.stack([torch.as_tensor(row) for row in rows])
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"predict.preprocess must return tensors or arrays of one shape: {error}") from error
