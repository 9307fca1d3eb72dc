"""A frozen image model from Hugging Face, with its own preprocessing."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from orchestrator.errors import InputError

_USUAL_SIZE = 224, 224
_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")
_OF_THE_FILE = ("architectures", "dtype", "transformers_version", "_name_or_path")  # settings that saving changes


class Processor:
    """From an RGB image to the model's input, by the checkpoint's own image processor.

    With another `size` than the processor gives, the image is resized to that without cropping, and the processor does
    the rest.
    """

    def __init__(self, processor: Any, size: Sequence[int]) -> None:
        self.hub_processor, self._size = processor, None
        own = {tuple(self(Image.new("RGB", sides)).shape[1:]) for sides in ((48, 32), (32, 48))}
        if any(len(sides) != 2 for sides in own):
            raise ValueError("its processor gives patches or tiles, not one image. Choose one with a fixed resolution")
        if size or len(own) > 1:  # one that keeps an image's proportions would not give a batch
            wanted = (size[0], size[-1]) if size else _USUAL_SIZE
            self._size = None if own == {wanted} else wanted
        self.shape = list(self(Image.new("RGB", (32, 32))).shape)

    def __call__(self, image: Image.Image) -> Tensor:
        if self._size is None:
            return self._processed(image)
        resized = image.resize(self._size[::-1], Image.Resampling.BILINEAR)
        return self.at_its_size(np.array(resized).transpose(2, 0, 1))

    def at_its_size(self, pixels: np.ndarray) -> Tensor:
        """For 3 x height x width, from 0 to 255, which are not resized."""
        if timm := getattr(self.hub_processor, "data_config", None):  # whose processor takes no options
            mean, std = (torch.tensor(timm[name]).view(-1, 1, 1) for name in ("mean", "std"))
            return (torch.from_numpy(pixels) / 255 - mean) / std
        steps = [name for name in ("do_resize", "do_center_crop") if getattr(self.hub_processor, name, False)]
        return self._processed(pixels, **dict.fromkeys(steps, False), input_data_format="channels_first")

    def _processed(self, image: Any, **options: Any) -> Tensor:
        return self.hub_processor(image, return_tensors="pt", **options)["pixel_values"][0].float()


class Backbone(nn.Module):
    """From B x 3 x H x W, as `processor` gives them, to B x features. It computes in float32.

    Transformers fills weights that a checkpoint lacks with random numbers: a classifier's checkpoint often has no
    pooler. So the features are the pooled output only if no such weight reaches it, and else the last hidden state.
    """

    def __init__(self, name: str, size: Sequence[int] = (), size_option: str = "predict.image_size") -> None:
        super().__init__()
        try:
            from transformers import AutoImageProcessor, AutoModel
        except ImportError as error:
            raise InputError(
                'A pretrained model needs transformers. Install this package with its "pretrained" extra.'
            ) from error
        try:
            self.processor = Processor(AutoImageProcessor.from_pretrained(name), size)
            model, loading = AutoModel.from_pretrained(name, output_loading_info=True)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"Could not load the image model {name!r}: {error}") from error
        self.model = model.float().eval().requires_grad_(False)
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder would drop most patches at random
            model.config.mask_ratio = 0.0
        self._shuffled_patches = 0
        self._has_class_token = any(word in key for key in model.state_dict() for word in _CLASS_TOKENS)
        self._pooled = self._choose_output(name, sorted(loading["missing_keys"]), size_option)
        self.description = "the pooled output" if self._pooled else "the last hidden state, as it has no trained pooler"

    def _choose_output(self, name: str, missing: list[str], size_option: str) -> bool:
        """Can the pooled output be used? The missing weights are set to NaN, which shows in all that they reach."""
        weights, shape = self.model.state_dict(), self.processor.shape
        made_up = [key for key in missing if weights[key].is_floating_point()]
        for key in made_up:
            weights[key].fill_(math.nan)
        try:
            output = self._run(torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)))
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(
                f"{name!r} cannot take images of shape {shape}: {error} Set {size_option} to its size."
            ) from error
        if (order := getattr(output, "ids_restore", None)) is not None:
            self._shuffled_patches = order.shape[1]
        if (pooled := getattr(output, "pooler_output", None)) is not None and pooled.isfinite().all():
            return True
        if not output.last_hidden_state.isfinite().all():
            raise InputError(
                f"The checkpoint of {name!r} lacks {len(made_up)} of its model's weights, such as {made_up[:3]}, so "
                "its features would be random. Choose a checkpoint that has them."
            )
        return False

    def _run(self, pixels: Tensor) -> Any:
        if hasattr(self.model, "get_image_features"):  # a model of images and text, such as CLIP
            return self.model.get_image_features(pixel_values=pixels, return_dict=True)
        if self._shuffled_patches:
            in_order = torch.arange(self._shuffled_patches, dtype=torch.float32, device=pixels.device)
            return self.model(pixels, noise=in_order.expand(pixels.shape[0], -1))
        return self.model(pixels)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self._run(pixels)
        if self._pooled:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.dim() == 4:  # a map of features
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def digest(self) -> bytes:
        """Of all that decides the features."""
        config = {key: value for key, value in self.model.config.to_dict().items() if key not in _OF_THE_FILE}
        settings = config, self.processor.hub_processor.to_dict(), self.processor.shape
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.digest()

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.hub_processor.save_pretrained(folder)


class OnBackbone(nn.Module):
    """Heads, which were trained on the backbone's features less `center`, over `scale`."""

    def __init__(self, backbone: Backbone, heads: nn.Module, center: Sequence[float], scale: float) -> None:
        super().__init__()
        self.backbone, self.heads, self.scale = backbone, heads, scale
        self.center = nn.Buffer(torch.tensor(center, dtype=torch.float32))

    def forward(self, pixels: Tensor, *labels: Tensor) -> Tensor:
        return self.on_features(self.backbone(pixels), *labels)

    def on_features(self, features: Tensor, *labels: Tensor) -> Tensor:
        return self.heads((features - self.center) / self.scale, *labels)
