"""The members of `model=ensemble` for a folder of images."""

from collections.abc import Sequence

from torch import nn

from orchestrator.containers.ensemble import Ensemble
from orchestrator.models.builtin import mlp
from orchestrator.models.config import ModelConfig

_FIRST_CHANNELS, _MOST_CHANNELS = 16, 128
_SMALL_ENOUGH = 7  # pixels on the longer side, at which the dense layers take over


def member(options: ModelConfig, shape: Sequence[int], outputs: int) -> nn.Module:
    """From B x C x H x W to B x outputs. Each block halves the sides and doubles the channels."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    while not layers or max(height, width) > _SMALL_ENOUGH:
        wider = min(2 * channels, _MOST_CHANNELS) if layers else _FIRST_CHANNELS
        convolution = nn.Conv2d(channels, wider, 3, padding=1, bias=False)
        # Pooling before the ReLU gives the same values with a quarter of its work.
        layers += [convolution, nn.BatchNorm2d(wider), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, height, width = wider, -(-height // 2), -(-width // 2)
    return nn.Sequential(*layers, nn.Flatten(), *mlp(options, channels * height * width, outputs))


def ensemble(options: ModelConfig, shape: Sequence[int], outputs: int, members: int) -> nn.Module:
    """M x B x outputs, with no shared layer."""
    return Ensemble([member(options, shape, outputs) for _ in range(members)])
