"""A chain as batched matrix products in ordinary operators: for autocast, second derivatives and any padding."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from orchestrator.kernels.columns import columns
from orchestrator.kernels.dropout import mask_for
from orchestrator.kernels.elementwise import FORMULAS
from orchestrator.kernels.interface import Kernel, KernelContext, Layout
from orchestrator.kernels.mask import GradMask
from orchestrator.members.call import Call
from orchestrator.members.chain import Activation, Chain, Linear
from orchestrator.storage.parameters import FlatParameters

SECOND_ORDER_CALLS = 8  # after a backward that built a graph, so many forwards are expected to get one too


def affine(x: Tensor, layer: Linear, weights: Sequence[Tensor]) -> Tensor:
    weight = weights[layer.weight]
    # With one output, the transpose is also a plain matrix, for which BLAS is several times faster.
    matrix = weight.squeeze(1).unsqueeze(2) if weight.shape[1] == 1 else weight.mT
    return torch.bmm(x, matrix) if layer.bias is None else torch.baddbmm(weights[layer.bias].unsqueeze(1), x, matrix)


def evaluate(
    chain: Chain,
    weights: Sequence[Tensor],
    x: Tensor,
    index: Tensor | None = None,
    masks: Sequence[Tensor] = (),
    stored: FlatParameters | None = None,
) -> Tensor:
    """`masks` are those of an earlier run's dropout, to use again. `stored` says which units are only padding."""
    earlier = iter(masks)
    real = stored.split(stored.padding[1]) if stored is not None and stored.ragged else None
    for step in chain.steps:
        if isinstance(step, Linear):
            x = affine(x, step, weights)
            if real is not None:  # a padded unit is zero times the input, which is NaN for an infinite one
                units = real[step.weight][:, None, :, 0]
                x = torch.where(units if index is None else units[index], x, 0)
        elif isinstance(step, Activation):
            x = FORMULAS[step.name].apply(x, step.option)
        else:
            x = x * (next(earlier) if masks else mask_for(x, step.p, index))
    return x if isinstance(chain.steps[-1], Linear) else x.clone()  # an activation may have saved its result


class AutogradKernel(Kernel):
    description = "batched matrix products under autograd"

    def __init__(self, members: KernelContext, chain: Chain) -> None:
        self._members, self._chain = members, chain

    @classmethod
    def build(cls, members: KernelContext, chain: Chain | None) -> Self | None:
        return None if chain is None else cls(members, chain)

    def suits(self, call: Call, layout: Layout) -> bool:
        return layout.starts is None

    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Tensor:
        members, x = self._members, call.args[0]
        y = evaluate(self._chain, columns(mask, layout.index), x, layout.index, stored=members.stack.weights)
        if members.second_order_calls and x.requires_grad and y.grad_fn is not None:
            members.second_order_calls -= 1
            y.grad_fn.register_prehook(self._note_order)
        return mask.guarded(y)

    def _note_order(self, _: Any) -> None:
        if torch.is_grad_enabled():
            self._members.second_order_calls = SECOND_ORDER_CALLS
