"""What the C and Triton kernels share: each runs *segments* of Linear layers and ReLUs on exactly a member's rows.

Nothing is padded or gathered. Other activations and dropout are torch's own, between the segments.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

from torch import Tensor

from orchestrator.analysis.chain import Activation, Chain, Dropout, Linear
from orchestrator.analysis.substitution import Rates
from orchestrator.call import Call
from orchestrator.kernels.elementwise import elementwise, elementwise_derivative
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import GroupContext, Layout
from orchestrator.storage.parameters import FlatParameters

Layers = list[tuple[Linear, bool]]  # each with whether a ReLU follows it, which the last never has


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
    def __init__(self, members: GroupContext, chain: Chain) -> None:
        super().__init__(members, chain)
        self._stages: list[Segment | Activation | Dropout] = []
        steps = list(chain.steps)
        while steps:
            length = _segment_length(steps)
            pairs = zip(steps[:length], [*steps[1:length], None])
            layers = [(step, isinstance(after, Activation)) for step, after in pairs if isinstance(step, Linear)]
            self._stages.append(self.segment(layers) if layers else steps[0])  # type: ignore[arg-type]
            del steps[: length or 1]
        self._rates_differ = any(isinstance(step, Dropout) and isinstance(step.p, Rates) for step in chain.steps)
        self._input_kind = self.weights.columns[self.linears[0].weight].shape[2], self.weights.flat.dtype

    @abstractmethod
    def segment(self, layers: Layers) -> Segment: ...

    def suits(self, call: Call, layout: Layout) -> bool:
        """An input of the wrong kind is left for torch to refuse."""
        x = call.args[0]
        fits = (x.shape[-1], x.dtype) == self._input_kind and x.device == self.weights.flat.device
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
                grad = stage.backward(grad.contiguous(), x, last.contiguous(), layout, into, for_input or bool(saved))
        return grad

    def dropout_masks(self, saved: Sequence[Tensor]) -> list[Tensor]:
        owners = [stage for stage in self._stages for _ in range(1 if isinstance(stage, Activation | Dropout) else 2)]
        return [tensor for tensor, stage in zip(saved, owners) if isinstance(stage, Dropout)]


def _segment_length(steps: Sequence[Any]) -> int:
    length = 0
    for n, step in enumerate(steps):
        if isinstance(step, Linear):
            length = n + 1
        elif not (0 < n == length and isinstance(step, Activation) and step.name == "relu"):
            break
    return length


def new_rows(like: Tensor, width: int, zeroed: bool) -> Tensor:
    """`zeroed` if the kernel will leave some of it unwritten."""
    return (like.new_zeros if zeroed else like.new_empty)(*like.shape[:-1], width)
