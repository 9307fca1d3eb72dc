"""A pretrained image model from Hugging Face, as a feature extractor."""

from torch import Tensor, nn, tensor

from orchestrator.errors import InputError


class Features(nn.Module):
    """From B x 3 x H x W pixels in [0, 1] to B x features."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            from transformers import AutoModel
            from transformers.image_processing_base import ImageProcessingMixin
        except ImportError as error:
            raise InputError(
                'predict.pretrained needs transformers. Install this package with its "pretrained" extra.'
            ) from error
        try:
            self.model = AutoModel.from_pretrained(name)
            settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
        except (OSError, ValueError) as error:
            raise InputError(f"Could not load the image model {name!r}: {error}") from error
        self.register_buffer("mean", tensor(settings.get("image_mean", [0.0])).view(-1, 1, 1))
        self.register_buffer("std", tensor(settings.get("image_std", [1.0])).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model((pixels - self.mean) / self.std)
        pooled = getattr(output, "pooler_output", None)
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1)
