"""The chain kernel for any device and size: batched matrix products, with the backward written out."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator.kernels.blocks import sum_by_owner, sum_of_runs
from orchestrator.kernels.elementwise import elementwise, elementwise_derivative
from orchestrator.kernels.function import ChainKernel
from orchestrator.kernels.interface import KernelContext, Layout
from orchestrator.kernels.products import Operands
from orchestrator.members.call import Call
from orchestrator.members.chain import Chain, Dropout, Linear

# A product written straight into the strided gradient runs member by member, which pays only for large ones.
_IN_PLACE_FLOPS = 1 << 22


class BmmKernel(ChainKernel):
    description = "batched matrix products"

    def __init__(self, members: KernelContext, chain: Chain) -> None:
        super().__init__(members, chain)
        self.operands = Operands(chain, self.weights.columns)

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        return None if chain is None or members.stack.weights.ragged else cls(members, chain)

    def suits(self, call: Call, layout: Layout) -> bool:
        return layout.starts is None and super().suits(call, layout)

    def forward(self, x: Tensor, layout: Layout, for_input: bool) -> tuple[Tensor, list[Tensor], Any]:
        operands = self.operands
        if layout.index is not None:
            operands = Operands(self.chain, [column.index_select(0, layout.index) for column in self.weights.columns])
        saved: list[Tensor] = []  # for each step, the one tensor that its derivative needs
        for step in self.chain.steps:
            if isinstance(step, Linear):
                saved.append(x)
                x = operands.product(x, step)
            else:
                x = elementwise(step, x, saved, layout.index)
        return x, saved, operands

    def backward(
        self, grad: Tensor, saved: list[Tensor], extra: Any, layout: Layout, into: Tensor | None, for_input: bool
    ) -> Tensor | None:
        weights, index = self.weights, layout.index
        by_block = into if into is None or index is None else weights.flat.new_zeros(len(index), weights.width)
        columns = [] if by_block is None else self.members.stack.grads.columns_of(by_block)
        x_grad = self.propagate(grad, saved, extra, columns, for_input)
        if into is not None and by_block is not None and index is not None:
            summed = sum_of_runs if layout.blocks is not None and into.is_cuda else sum_by_owner
            into.copy_(summed(by_block, index, weights.size))
        return x_grad

    def propagate(
        self, grad: Tensor, saved: Sequence[Tensor], operands: Operands, into: Sequence[Tensor], for_input: bool
    ) -> Tensor | None:
        """Write the gradients of the trainable columns `into` (none if empty); return the input's if asked."""
        grad = grad.contiguous()
        for k in range(len(saved) - 1, -1, -1):
            step, x = self.chain.steps[k], saved[k]
            if not isinstance(step, Linear):
                grad = elementwise_derivative(step, grad, x)
                continue
            if step.weight < len(into):
                if x.shape[1] * x.shape[2] * grad.shape[2] >= _IN_PLACE_FLOPS:
                    torch.bmm(grad.mT, x, out=into[step.weight])
                else:
                    into[step.weight].copy_(torch.bmm(grad.mT, x))
            if step.bias is not None and step.bias < len(into):
                torch.sum(grad, 1, out=into[step.bias])
            if k == 0 and not for_input:
                return None
            grad = torch.bmm(grad, operands.columns[step.weight])
        return grad

    def dropout_masks(self, saved: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for tensor, step in zip(saved, self.chain.steps) if isinstance(step, Dropout)]
