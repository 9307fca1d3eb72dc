"""Batches from a folder of images or an .npy file, read as they are needed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import InputError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


class Batches:
    """Images become channels x height x width in [0, 1], in the order of their paths. An array's rows are taken as
    they are.
    """

    def __init__(self, path: Path, batch_size: int, shape: Sequence[int]) -> None:
        self._batch_size, self._shape = batch_size, shape
        self.files: list[Path] = []
        if path.is_dir():
            visible = (
                f for f in path.rglob("*") if not any(part.startswith(".") for part in f.relative_to(path).parts)
            )
            self.files = sorted(file for file in visible if file.suffix.lower() in _SUFFIXES and not file.is_dir())
            self.rows = len(self.files)
        else:
            try:
                self._array = np.load(path, mmap_mode="r")
                self.rows = len(self._array)
            except (OSError, ValueError, TypeError, EOFError) as error:
                raise InputError(f"{path} is neither a folder of images nor an .npy array of rows: {error}") from error
            if not isinstance(self._array, np.ndarray) or self._array.dtype.kind not in "fiub":
                raise InputError(f"{path} must hold one array of numbers. Save it with numpy.save.")
        if not self.rows:
            raise InputError(f"{path} has no rows, or no images ({', '.join(_SUFFIXES)}).")

    def __len__(self) -> int:
        return -(-self.rows // self._batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        for start in range(0, self.rows, self._batch_size):
            part = slice(start, start + self._batch_size)
            if self.files:
                yield torch.stack([self._image(file) for file in self.files[part]])
            elif self._array.dtype == np.uint8 and self._array.ndim == 4:  # pixels, perhaps with the channels last
                pixels = torch.from_numpy(np.array(self._array[part])) / 255
                last = pixels.shape[3] in (1, 3) and pixels.shape[1] not in (1, 3)
                yield pixels.permute(0, 3, 1, 2).contiguous() if last else pixels
            else:
                yield torch.from_numpy(
                    np.array(self._array[part], np.float32 if self._array.dtype.kind == "f" else np.int64)
                )

    def _image(self, file: Path) -> Tensor:
        from PIL import Image, ImageOps

        if len(self._shape) != 3:
            raise InputError(f"This model takes rows of shape {tuple(self._shape)}, not images. Give it an .npy file.")
        channels, height, width = self._shape
        try:
            with Image.open(file) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):  # convert() would clip at 255
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                pixels = np.array(
                    image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
                )
        except Exception as error:
            raise InputError(
                f"Could not read the image {file}: {error}. Repair it, or move it out of the folder."
            ) from error
        return torch.from_numpy(pixels).view(height, width, -1).permute(2, 0, 1) / 255
