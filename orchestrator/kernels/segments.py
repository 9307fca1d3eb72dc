"""What the C and Triton kernels share: each runs *segments* of layers on exactly a member's rows.

Nothing is gathered. Activations that it lacks are torch's own, between the segments. So is dropout, unless it follows
a ReLU and the kernel can draw it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from orchestrator.kernels.dropout import mask_from
from orchestrator.kernels.elementwise import elementwise, elementwise_derivative
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.members.call import Call
from orchestrator.members.chain import Activation, Chain, Dropout, Linear
from orchestrator.members.stand_in import Rates
from orchestrator.storage.parameters import FlatParameters


class Layer(NamedTuple):
    """A Linear and what follows it. Nothing follows a segment's last."""

    linear: Linear
    activation: str = ""
    dropout: float | Rates = 0.0


Layers = list[Layer]


class Segment(Protocol):
    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The output, and the activations inside the segment."""

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Any:
        """Write this segment's part of the M x P gradient `into`; return the input's if asked."""


def layers_fit(chain: Chain, weights: FlatParameters) -> bool:
    """These kernels check no shape or dtype as they run."""
    shapes = [weights.columns[step.weight].shape[1:] for step in chain.steps if isinstance(step, Linear)]
    joined = all(a[0] == b[1] for a, b in pairwise(shapes)) and all(shape.numel() for shape in shapes)
    return joined and all(column.dtype == weights.flat.dtype for column in weights.columns)


class SegmentKernel(ChainKernel):
    draws_dropout = False
    activations: tuple[str, ...] = ("relu",)

    def __init__(self, members: KernelContext, chain: Chain) -> None:
        super().__init__(members, chain)
        self._parts = _divided(chain, self.activations, self.draws_dropout)
        self.own_draws = any(_drops(layer) for part in self._parts if isinstance(part, list) for layer in part)
        self._stages = [self.segment(part) if isinstance(part, list) else part for part in self._parts]
        self._rates_differ = any(isinstance(step, Dropout) and isinstance(step.p, Rates) for step in chain.steps)
        first = self.weights.columns[self.linears[0].weight]
        self._input_kind = first.shape[2], first.dtype, first.device

    @abstractmethod
    def segment(self, layers: Layers) -> Segment: ...

    def suits(self, call: Call, layout: Layout) -> bool:
        """An input of the wrong kind is left for torch to refuse."""
        x = call.args[0]
        fits = (x.shape[-1], x.dtype, x.device) == self._input_kind
        if layout.starts is not None and self._rates_differ:  # a row does not say whose it is
            return False
        return fits and layout.index is None and super().suits(call, layout)

    def forward(self, x: Tensor, layout: Layout, for_input: bool) -> tuple[Tensor, list[Tensor], Any]:
        saved: list[Tensor] = []
        for stage in self._stages:
            if isinstance(stage, Activation | Dropout):
                x = elementwise(stage, x, saved, None)
            else:
                y, hidden = stage.forward(x, layout)
                saved += x, hidden
                x = y
        return x, saved, None

    def backward(
        self, grad: Tensor, saved: list[Tensor], extra: Any, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        for stage in reversed(self._stages):
            last = saved.pop()
            if isinstance(stage, Activation | Dropout):
                grad = elementwise_derivative(stage, grad, last)
            else:
                x = saved.pop()
                grad = stage.backward(grad, x, last.contiguous(), layout, into, for_input or bool(saved))
        return grad

    def dropout_masks(self, saved: Sequence[Tensor]) -> list[Tensor]:
        masks, remaining = [], iter(saved)
        for part in self._parts:
            tensor = next(remaining)
            if isinstance(part, Dropout):
                masks.append(tensor)
            elif isinstance(part, list):
                hidden = next(remaining)
                values = zip(part, activations(hidden, part, self.weights) if self.own_draws else ())
                masks += [mask_from(value > 0, layer.dropout, value.dtype) for layer, value in values if _drops(layer)]
        return masks


def _drops(layer: Layer) -> bool:
    return layer.dropout != 0


def _divided(chain: Chain, known: Sequence[str], draws_dropout: bool) -> list[Layers | Activation | Dropout]:
    """The chain as segments, and the steps between them."""
    parts: list[Any] = []
    waiting: list[Any] = []  # the steps since the last Linear
    for step in chain.steps:
        if not isinstance(step, Linear):
            waiting.append(step)
            continue
        name = waiting[0].name if waiting and isinstance(waiting[0], Activation) else ""
        drops = name == "relu" and draws_dropout and isinstance(waiting[-1], Dropout)
        if parts and len(waiting) == (name in known) + drops:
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
