"""`data=images`: a folder of images for each class."""

import itertools
import math
import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from orchestrator.data import pixels
from orchestrator.data.config import DataConfig
from orchestrator.data.rows import Data, DatasetInfo, Rows, split
from orchestrator.errors import InputError, choices
from orchestrator.tracking import hardware

MAX_CLASSES = 10_000
_LONGEST_SIDE = 64  # unless data.image_size is given
_NO_DATA = 1e30  # larger values mark a pixel that has none, as NaN does
_MEMORY_SHARE = 0.25  # larger sets are read from their files at every step
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}

Labelled = list[tuple[Path, str]]  # each image, with the name of its class's folder


@dataclass(eq=False)
class ImageFiles(Dataset):
    files: Sequence[Path]
    columns: Sequence[Tensor]  # a number for each file: its label if it has one, and its class
    shape: Sequence[int]
    levels: pixels.Levels

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return pixels.read(self.files[index], self.shape, True, self.levels), *(own[index] for own in self.columns)


def load(
    config: DataConfig,
    repeat: int,
    labelled: bool = False,
    for_backbone: bool = False,
    stored: DatasetInfo | None = None,
) -> Data:
    """If `labelled`, an image's label is the name of the folder that it is in. For a backbone no image is read yet."""
    if config.target or config.route_by or config.task == "regression":
        raise InputError("data=images classifies by folder. Leave out data.target, data.route_by and data.task.")
    notes: list[str] = []
    found = {name: _labelled(folder, notes) for name, folder in _split_folders(config).items()}
    everything = found["train"]
    training_files, folders = zip(*everything)
    classes = _distinct(folders)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"There must be from 2 to {MAX_CLASSES} class folders, but there are {len(classes)}, such as that of "
            f"{training_files[0]}. Set data.path to the folder that holds the classes' folders."
        )
    shape = [] if for_backbone else _shape(training_files, config.image_size)
    levels = stored.levels if stored else _levels(training_files)
    labels = _labels(found) if labelled else None

    parts = split(len(everything), config, repeat, "test" not in found, label_numbers(folders, classes).numpy())
    for name, part in zip(_SPLIT_NAMES, parts):
        if len(part):
            found[name] = [everything[n] for n in part]
    in_memory = 4 * math.prod(shape) * sum(map(len, found.values())) <= _MEMORY_SHARE * hardware.granted_memory()
    rows = {}
    for name, own in found.items():
        paths, folders = zip(*own)
        columns = [label_numbers(folders, classes, "class")]
        if labels is not None:
            columns.insert(0, label_numbers([file.parent.name for file in paths], labels))
        files = Rows(ImageFiles(paths, columns, shape, levels))
        rows[name] = _decoded(files, shape, config.workers) if in_memory and not for_backbone else files

    counts = ", ".join(f"{len(rows[name]):,} {name}" for name in _SPLIT_NAMES if name in rows)
    summary = f"{len(classes)} classes; {f'{len(labels)} labels; ' if labels else ''}images: {counts}"
    if shape:
        summary += f"; {'grey' if shape[0] == 1 else 'colour'}, {shape[1]} x {shape[2]} (data.image_size changes that)"
    facts = DatasetInfo("classification", len(classes), shape, labels, classes, levels=levels)
    if levels:
        notes.append(f"In images of more than 8 bits, {levels[0]:g} is black and {levels[1]:g} is white.")
    return Data(rows["train"], rows.get("validation"), rows.get("test"), facts, [f"{summary}.", *notes])


def _key(name: str) -> str:
    """Folders whose names differ only in letter case or Unicode form are one class."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_dir() and not pixels.hidden(path.name))
    except OSError as error:
        raise InputError(
            f"Cannot read {folder} ({error.strerror}). Give a folder with a folder for each class."
        ) from error


def _split_folders(config: DataConfig) -> dict[str, Path]:
    """The folder of class folders for each split that has one."""
    if not config.path:
        raise InputError("data=images needs data.path=DIR, a folder with a folder of images for each class.")
    root = Path(config.path).expanduser()
    named = {name: path for path in _subfolders(root) for name, own in _SPLIT_NAMES.items() if _key(path.name) in own}
    # A folder called "train" that has no folders inside is a class: pictures of trains.
    folders = named if "train" in named and _subfolders(named["train"]) else {"train": root}
    if config.test_path:
        folders["test"] = Path(config.test_path).expanduser()
    if "validation" in folders and (config.validation_fraction or config.folds > 1):
        raise InputError(
            f"{folders['validation']} holds the validation images. Leave out data.validation_fraction and data.folds."
        )
    return folders


def _labelled(folder: Path, notes: list[str]) -> Labelled:
    found: Labelled = []
    left_out = [path for path in folder.glob("*") if path.is_file() and not pixels.hidden(path.name)]
    for own in _subfolders(folder):
        files = pixels.visible_files(own)
        found += [(file, own.name) for file in files if pixels.is_image(file)]
        left_out += itertools.filterfalse(pixels.is_image, files)
        if not any(map(pixels.is_image, files)):
            notes.append(f"{own} has no images, so it is no class.")
    if not found:
        raise InputError(
            f"{folder} has no folder with images ({', '.join(pixels.SUFFIXES)}). Put each class's images in a folder "
            f"with its name, such as {folder / 'cat'}."
        )
    if left_out:
        notes.append(f"Left out, as no image or in no class's folder: {len(left_out)} files, such as {left_out[0]}.")
    return found


def _distinct(names: Sequence[str]) -> list[str]:
    """In order, each as it is first written."""
    by_key = {_key(name): unicodedata.normalize("NFC", name) for name in reversed(names)}
    return [by_key[key] for key in sorted(by_key)]


def _labels(found: dict[str, Labelled]) -> list[str]:
    for file, name in (entry for own in found.values() for entry in own):
        if _key(name) not in (_key(folder.name) for folder in file.parents[1:]):
            raise InputError(
                f"model=routed needs a label for each image, which is the name of a folder inside its class's, such as "
                f"{file.parent / 'indoor' / file.name}. {file} has none. Use model=ensemble, or add such folders."
            )
    return _distinct([file.parent.name for file, _ in found["train"]])


def label_numbers(names: Sequence[str], known: Sequence[str], what: str = "label") -> Tensor:
    numbers = {_key(name): n for n, name in enumerate(known)}
    for name in dict.fromkeys(names):
        if _key(name) not in numbers:
            raise InputError(
                f"An image has the {what} {name!r}, which no training image has. Put each image in a folder that is "
                f"named after its {what}. {choices(name, known)}"
            )
    return torch.tensor([numbers[_key(name)] for name in names])


def _shape(files: Sequence[Path], given: Sequence[int]) -> list[int]:
    """Grey if every image is. The commonest size, made small enough to train many members on."""
    sizes, channels = [], 1
    for file in files:
        with pixels.opened(file) as image:
            sizes.append((image.height, image.width))
            channels = channels if Image.getmodebase(image.mode) == "L" else 3
    if given:
        return [channels, given[0], given[-1]]
    size = statistics.mode(sizes)
    factor = min(1.0, _LONGEST_SIDE / max(size))
    return [channels, *(max(4, round(side * factor)) for side in size)]


def _levels(files: Sequence[Path]) -> list[float] | None:
    """The range that the deep images use, which for a 12-bit camera or a scan is a small part of their format's."""
    ends: list[float] = []
    for file in files:
        with pixels.opened(file) as image:
            if pixels.is_deep(image) and len(values := np.asarray(image)[np.abs(np.asarray(image)) < _NO_DATA]):
                ends += [float(values.min()), float(values.max())]
    return [min(ends), max(ends)] if ends and min(ends) < max(ends) else None


def _decoded(files: Rows, shape: Sequence[int], workers: int) -> Rows:
    images, at = torch.empty(len(files), *shape), 0
    for batch, *_ in files.batches(64, workers):
        images[at : at + len(batch)] = batch
        at += len(batch)
    return Rows(TensorDataset(images, *files.source.columns))
