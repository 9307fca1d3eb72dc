"""A pretrained image model from Hugging Face, as a feature extractor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import InputError


class Features(nn.Module):
    """From B x 3 x H x W pixels in [0, 1] to B x features. `shape` is that of one image.

    Transformers fills weights that a checkpoint lacks with random numbers: a classifier's checkpoint often has no
    pooler. So the features are the pooled output only if no such weight reaches it, and else the last hidden state.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, shape: Sequence[int] = (3, 224, 224)) -> None:
        super().__init__()
        try:
            from transformers import AutoModel
            from transformers.image_processing_base import ImageProcessingMixin
        except ImportError as error:
            raise InputError(
                'predict.pretrained needs transformers. Install this package with its "pretrained" extra.'
            ) from error
        try:
            self.model, loading = AutoModel.from_pretrained(name, output_loading_info=True)
            settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Could not load the image model {name!r}: {error}") from error
        self.register_buffer("mean", torch.tensor(settings.get("image_mean", [0.0])).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(settings.get("image_std", [1.0])).view(-1, 1, 1))
        self._pooled = self._choose_output(name, sorted(loading["missing_keys"]), shape)
        self.description = "the pooled output" if self._pooled else "the last hidden state, as it has no trained pooler"

    def _choose_output(self, name: str, missing: list[str], shape: Sequence[int]) -> bool:
        """Can the pooled output be used? The missing weights are set to NaN, which shows in all that they reach."""
        weights = self.model.state_dict()
        made_up = [key for key in missing if weights[key].is_floating_point()]
        for key in made_up:
            weights[key].fill_(math.nan)
        try:
            with torch.no_grad():
                output = self._run(torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)))
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(
                f"{name!r} cannot take images of shape {list(shape)}: {error} Set predict.image_size to its size."
            ) from error
        if (pooled := getattr(output, "pooler_output", None)) is not None and pooled.isfinite().all():
            return True
        if not output.last_hidden_state.isfinite().all():
            raise InputError(
                f"The checkpoint of {name!r} lacks {len(made_up)} of its model's weights, such as {made_up[:3]}, so "
                "its features would be random. Choose a checkpoint that has them."
            )
        return False

    def _run(self, pixels: Tensor) -> Any:
        return self.model((pixels - self.mean) / self.std)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self._run(pixels)
        if self._pooled:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden[:, 0]  # a map of features, or the class token
