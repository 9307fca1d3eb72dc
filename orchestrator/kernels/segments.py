"""A chain as *segments*: the runs of layers that a kernel computes in one go, on exactly a member's rows.

Nothing is gathered. Activations that the kernel lacks are torch's own, between the segments. So is dropout, unless it
follows a ReLU and the kernel can draw it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from orchestrator.kernels.interface import Layout
from orchestrator.members.chain import Activation, Chain, Dropout, Linear
from orchestrator.members.stand_in import Rates
from orchestrator.storage.parameters import FlatParameters


class Layer(NamedTuple):
    """A Linear and what follows it. Nothing follows a segment's last."""

    linear: Linear
    activation: str = ""
    dropout: float | Rates = 0.0

    @property
    def drops(self) -> bool:
        return self.dropout != 0


Layers = list[Layer]


class Segment(Protocol):
    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The output, and what the backward needs beside `x`, such as the activations inside the segment."""

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Any:
        """Write this segment's part of the M x P gradient `into`; return the input's if asked."""


def layers_fit(chain: Chain, weights: FlatParameters) -> bool:
    """The C and Triton kernels check no shape or dtype as they run."""
    shapes = [weights.columns[step.weight].shape[1:] for step in chain.steps if isinstance(step, Linear)]
    joined = all(a[0] == b[1] for a, b in pairwise(shapes)) and all(shape.numel() for shape in shapes)
    return joined and all(column.dtype == weights.flat.dtype for column in weights.columns)


def divided(chain: Chain, known: Sequence[str], draws_dropout: bool) -> list[Layers | Activation | Dropout]:
    """The chain as segments, and the steps between them."""
    parts: list[Any] = []
    waiting: list[Any] = []  # the steps since the last Linear
    for step in chain.steps:
        if not isinstance(step, Linear):
            waiting.append(step)
            continue
        name = waiting[0].name if waiting and isinstance(waiting[0], Activation) else ""
        drops = name == "relu" and draws_dropout and isinstance(waiting[-1], Dropout)
        if parts and known and len(waiting) == (name in known) + drops:
            parts[-1][-1:] = Layer(parts[-1][-1].linear, name, waiting[-1].p if drops else 0.0), Layer(step)
        else:
            parts += *waiting, [Layer(step)]
        waiting = []
    return parts + waiting


def activations(hidden: Tensor, layers: Layers, weights: FlatParameters) -> list[Tensor]:
    """The output of each layer but the last. They lie in `hidden` one after another."""
    rows, widths = hidden.shape[:-1], [weights.columns[layer.linear.weight].shape[1] for layer in layers[:-1]]
    parts = hidden.reshape(-1).split([rows.numel() * width for width in widths]) if widths else []
    return [part.view(*rows, width) for part, width in zip(parts, widths)]


def new_output(x: Tensor, width: int, zeroed: bool) -> Tensor:
    """Members that were cut from one row of features are usually joined into one again, which then needs no copy."""
    if x.dim() == 3 and 0 < x.stride(0) < x.stride(1) and not zeroed:
        return x.new_empty_strided((*x.shape[:2], width), (width, len(x) * width, 1))
    return new_rows(x, width, zeroed)


def new_rows(like: Tensor, width: int, zeroed: bool) -> Tensor:
    """`zeroed` if the kernel will leave some of it unwritten."""
    *leading, _ = like.shape
    return (like.new_zeros if zeroed else like.new_empty)((*leading, width))
