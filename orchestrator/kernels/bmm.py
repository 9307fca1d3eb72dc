"""The chain kernel for any device and size: a batched matrix product for each layer, with its backward written out."""

from typing import Self

import torch
from torch import Tensor

from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.products import affine
from orchestrator.kernels.segments import Layers
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain
from orchestrator.storage.parameters import FlatParameters

# A product written straight into the strided gradient runs member by member, which pays only for large ones.
_IN_PLACE_FLOPS = 1 << 22


class BmmSegment:
    def __init__(self, layers: Layers, weights: FlatParameters) -> None:
        self._linear, self._weights = layers[0].linear, weights

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        return affine(x, self._linear, self._weights.columns), x.new_empty(0)

    def backward(
        self, grad: Tensor, x: Tensor, hidden: Tensor, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        grad, weights, (weight, bias) = grad.contiguous(), self._weights, self._linear
        if into is not None and weight < len(weights.shapes):
            if x.shape[1] * x.shape[2] * grad.shape[2] >= _IN_PLACE_FLOPS:
                torch.bmm(grad.mT, x, out=weights.column(into, weight))
            else:
                weights.column(into, weight).copy_(torch.bmm(grad.mT, x))
        if into is not None and bias is not None and bias < len(weights.shapes):
            torch.sum(grad, 1, out=weights.column(into, bias))
        return torch.bmm(grad, weights.columns[weight]) if for_input else None


class BmmKernel(ChainKernel):
    description = "batched matrix products"
    segment = BmmSegment

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        return None if chain is None or members.stack.weights.ragged else cls(members, chain)

    def suits(self, call: Call, layout: Layout) -> bool:
        return layout.starts is None and super().suits(call, layout)
