"""The members of the workloads, as people write them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def mlp(*widths: int, between: Callable[[int], list[nn.Module]] = lambda width: [nn.ReLU()]) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths[:-1]) for layer in (nn.Linear(a, b), *between(b))]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(3 * x)


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))


class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Swish.apply(x)


def convnet() -> nn.Module:
    def block(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)))
        self.out = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layers(x).mean(1))


class Points(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = itertools.pairwise((3, 64, 128, 256))
        self.layers = nn.Sequential(*(m for a, b in pairs for m in (nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU())))
        self.out = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layers(x).amax(2))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(16, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.lstm(x)[0][:, -1])


def _normed(a: int, b: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b)]


class Residual(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        stride = 1 if a == b else 2
        self.body = nn.Sequential(*_normed(a, b, 3, stride), nn.ReLU(), *_normed(b, b, 3, 1))
        self.shortcut = nn.Sequential(*(_normed(a, b, 1, stride) if a != b else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet(widths: tuple[int, ...], depth: int) -> nn.Module:
    """For 32 x 32 images."""
    pairs = itertools.pairwise([widths[0], *(width for width in widths for _ in range(depth))])
    stem, blocks = [*_normed(3, widths[0], 3, 1), nn.ReLU()], [Residual(a, b) for a, b in pairs]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
