"""Finding image files, and turning one into a tensor. Training and prediction both read through here."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from orchestrator.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
Source = Path | bytes | Image.Image  # a file, its content, or an open image
Levels = Sequence[float] | None  # the values of black and white, in an image of more than 8 bits
_BRIGHTEST_FRACTION = 2.0  # resampling leaves a float image in [0, 1] a little over 1


def hidden(name: str) -> bool:
    """Is this a file or folder that an operating system or an archiver left behind?"""
    return name.startswith(".") or name.lower() in ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def visible_files(folder: Path) -> list[Path]:
    """At any depth, in the order of their paths. A folder that several links lead to is read once."""
    found, seen = [], set()
    for place, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not hidden(name))
        found += [Path(place, name) for name in files if not hidden(name)]
    return sorted(found)


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The image. Whatever goes wrong while the block decodes it is reported with the file's name."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                yield image
    except Exception as error:
        if not isinstance(source, Path):
            raise InputError(f"Could not read an image: {error}. Give the content of a PNG or JPEG file.") from error
        raise InputError(
            f"Could not read the image {source}: {error}. Repair it, or move it out of the folder."
        ) from error


def decoded(source: Source) -> Image.Image:
    """The image as `Image.open` gives it, but read whole."""
    with opened(source) as image:
        image.load()
    return image


def is_deep(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _upright(source: Source) -> Any:
    """A photograph can take a gigabyte, so it is copied only if it is the caller's."""
    with opened(source) as image:
        if image is source:
            return ImageOps.exif_transpose(image)
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _shades(image: Image.Image, levels: Sequence[float]) -> np.ndarray:
    """From 0 to 1. A pixel that is not a number is black."""
    black, white = levels
    return np.nan_to_num((np.asarray(image, np.float32).clip(black, white) - black) / (white - black))


def viewable(source: Source, on_white: bool = False, levels: Levels = None) -> Image.Image:
    """Upright, with 8 bits for each channel.

    `on_white` shows a transparent image as a viewer does. Without it, a black drawing on nothing is all black.
    """
    return _in_8_bits(_upright(source), "RGB", on_white, levels)


def _in_8_bits(image: Image.Image, mode: str, on_white: bool, levels: Levels) -> Image.Image:
    if levels and is_deep(image):
        image = Image.fromarray((_shades(image, levels) * 255).round())
    elif image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))  # convert() would clip at 255
    elif image.mode == "F" and (values := np.nan_to_num(np.asarray(image), posinf=0)).max() <= _BRIGHTEST_FRACTION:
        image = Image.fromarray(values * 255)
    if on_white and image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == mode else image.convert(mode)


def from_array(row: Any) -> Image.Image:
    """An RGB image, from uint8 values or floats in [0, 1], with its one or three channels first or last."""
    values = np.asarray(row)
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.transpose(1, 2, 0)
    in_range = values.dtype == np.uint8 or (values.min() >= 0 and values.max() <= 1)
    if values.ndim != 3 or values.shape[2] not in (1, 3) or not in_range:
        raise InputError(
            f"A pretrained model takes images of 1 or 3 channels, as uint8 or in [0, 1], but a row has shape "
            f"{np.shape(row)} and values from {values.min():g} to {values.max():g}."
        )
    values = values if values.dtype == np.uint8 else (values * 255).round().astype(np.uint8)
    return Image.fromarray(values.repeat(3 // values.shape[2], 2))


def read(source: Source, shape: Sequence[int], on_white: bool = False, levels: Levels = None) -> Tensor:
    """Channels x height x width in [0, 1], resized without cropping."""
    channels, height, width = shape
    image = _upright(source)
    if levels and is_deep(image):  # with all its levels, not 256
        resized = Image.fromarray(_shades(image, levels)).resize((width, height), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).repeat(channels, 1, 1)
    image = _in_8_bits(image, "L" if channels == 1 else "RGB", on_white, None)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).view(height, width, -1).permute(2, 0, 1) / 255
