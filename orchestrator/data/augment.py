"""Random flips and crops of a batch of images, computed on its device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Augment:
    """`flip` mirrors half the images left to right. `crop` cuts each from a copy padded by that many edge pixels.

    The draws are apart from the arithmetic. They depend on the batch's seed alone, so they are the same under every
    placement, and the arithmetic can be recorded.
    """

    flip: bool
    crop: int

    def draw(self, rows: int, seed: int) -> Tensor:
        """B x 3: each image's shift down, its shift right, and 1 if it is mirrored."""
        lowest, highest = [-self.crop, -self.crop, 0], [self.crop, self.crop, int(self.flip)]
        return torch.from_numpy(np.random.default_rng(seed).integers(lowest, highest, (rows, 3), endpoint=True))

    def apply(self, images: Tensor, moves: Tensor) -> Tensor:
        """`images` are B x C x H x W, and `moves` are from `draw`."""
        height, width = images.shape[2:]
        down, right, mirrored = moves.unsqueeze(2).unbind(1)
        ys = (torch.arange(height, device=images.device) - down).clamp(0, height - 1)
        xs = (torch.arange(width, device=images.device) - right).clamp(0, width - 1)
        xs = torch.where(mirrored == 1, width - 1 - xs, xs)
        shifted = images.gather(2, ys[:, None, :, None].expand_as(images))
        return shifted.gather(3, xs[:, None, None, :].expand_as(images))
