"""The kernel for chains: batched matrix products in one autograd node, with the backward written out.

A call is one or more passes. A pass takes N x B x features and the N rows of the stack that its blocks belong to
(None for all M, in order, with nothing gathered).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.analysis.chain import Chain, Dropout, Linear, elementwise, elementwise_derivative
from orchestrator.kernels import reach as reaching
from orchestrator.kernels.compiled import compiled
from orchestrator.kernels.graphs import Recorded, Recorder
from orchestrator.kernels.products import Layout, backward_through, differentiable
from orchestrator.kernels.reach import Reach
from orchestrator.storage.stack import Stack

# A product written straight into the strided gradient runs member by member, which pays only for large ones.
_IN_PLACE_FLOPS = 1 << 22


class Dense:
    def __init__(self, chain: Chain, stack: Stack, recorder: Recorder | None = None) -> None:
        self.chain, self.stack = chain, stack
        self.layout = Layout(chain, stack.columns)
        self.compiled = None if recorder else compiled(chain, stack)
        self._random = any(isinstance(step, Dropout) for step in chain.steps)
        self._recorder = None if self._random else recorder
        self._recorded: dict[Any, Recorded] = {}

    def __call__(self, reach: Reach, inputs: Sequence[Tensor], indices: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if torch.is_autocast_enabled(inputs[0].device.type):
            return reach.guarded(self.differentiable(self.stack.port(), reach, inputs, indices))
        return _Node.apply(self.stack.port(), self, reach, indices, *inputs)

    def differentiable(
        self, port: Tensor, reach: Reach, inputs: Sequence[Tensor], indices: Sequence[Tensor | None], saved: Any = None
    ) -> list[Tensor]:
        """The same in ordinary operators. `saved` has the dropout masks to reuse."""
        dropouts = [k for k, step in enumerate(self.chain.steps) if saved and isinstance(step, Dropout)]
        return [
            differentiable(self.chain, reaching.weights(port, reach, index), x, [saved[n][k] for k in dropouts])
            for n, (x, index) in enumerate(zip(inputs, indices))
        ]

    def gathered(self, index: Tensor | None) -> Layout:
        if index is None:
            return self.layout
        stack = self.stack
        constants = [column[index] for column in stack.columns[len(stack.shapes) :]]
        return Layout(self.chain, stack.split(stack.flat.index_select(0, index)) + constants)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """The output, and for each step the one tensor that its derivative needs."""
        saved: list[Tensor] = []
        for step in self.chain.steps:
            if isinstance(step, Linear):
                saved.append(x)
                x = layout.product(x, step)
            else:
                x = elementwise(step, x, saved)
        return (x.clone() if x is saved[-1] else x), saved

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], layout: Layout, into: Sequence[Tensor], for_input: bool
    ) -> Tensor | None:
        """Write the gradients of the trainable columns `into` (none if empty); return the input's if asked."""
        grad = grad.contiguous()
        for k in range(len(saved) - 1, -1, -1):
            step, x = self.chain.steps[k], saved[k]
            if not isinstance(step, Linear):
                grad = elementwise_derivative(step, grad, x)
            else:
                if step.weight < len(into):
                    if x.shape[1] * x.shape[2] * grad.shape[2] >= _IN_PLACE_FLOPS:
                        torch.bmm(grad.mT, x, out=into[step.weight])
                    else:
                        into[step.weight].copy_(torch.bmm(grad.mT, x))
                if step.bias is not None and step.bias < len(into):
                    torch.sum(grad, 1, out=into[step.bias])
                if k == 0 and not for_input:
                    return None
                grad = torch.bmm(grad, layout.columns[step.weight])
        return grad

    def recorded(self, x: Tensor, for_input: bool) -> Recorded | None:
        """The CUDA graphs for this shape, if they are asked for and it is one of the first two shapes seen."""
        key = (x.shape, for_input)
        if self._recorder is not None and key not in self._recorded and len(self._recorded) < 2:
            grad = torch.zeros_like(self.stack.flat)
            self._recorded[key] = Recorded(
                self._recorder,
                x,
                grad,
                lambda x: self.forward(x, self.layout),
                lambda g, saved: self.backward(g, saved, self.layout, self.stack.split(grad), for_input),
            )
        return self._recorded.get(key)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, port: Tensor, dense: Dense, reach: Reach, indices: Sequence[Tensor | None], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.port, ctx.dense, ctx.reach, ctx.indices = port, dense, reach, indices
        ctx.recorded = dense.recorded(inputs[0], ctx.needs_input_grad[4]) if reach.rows is None else None
        if ctx.recorded is not None:
            output, ctx.ticket = ctx.recorded.forward(inputs[0])
            ctx.save_for_backward(*inputs)
            return (output,)
        ctx.layouts = [dense.gathered(index) for index in indices]
        outputs, saved = zip(*(dense.forward(x, layout) for x, layout in zip(inputs, ctx.layouts)))
        ctx.save_for_backward(*(tensor for one_pass in saved for tensor in one_pass))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        dense: Dense = ctx.dense
        stack, steps = dense.stack, len(dense.chain.steps)
        everything = ctx.saved_tensors
        saved = [everything[k : k + steps] for k in range(0, len(everything), steps)]
        for_inputs = ctx.needs_input_grad[4:]
        if not reaching.may_write_in_place(grads):
            again = partial(_again, ctx, saved)
            for_port, *input_grads = backward_through(again, ctx.port, ctx.reach, [one[0] for one in saved], grads)
            return for_port, None, None, None, *input_grads
        ctx.reach.record()
        if ctx.recorded is not None:
            total, for_input = ctx.recorded.backward(ctx.ticket, saved[0][0], grads[0])
            return ctx.reach.without_unused(total) if ctx.needs_input_grad[0] else None, None, None, None, for_input
        total = None
        if ctx.needs_input_grad[0]:
            total = stack.blank_grad()
            if ctx.indices[0] is not None:
                total.zero_()
        input_grads = []
        for grad, one_pass, layout, index, for_input in zip(grads, saved, ctx.layouts, ctx.indices, for_inputs):
            part = total if index is None or total is None else stack.flat.new_zeros(len(index), stack.width)
            into = [] if part is None else stack.grad_columns(part)
            input_grads.append(dense.backward(grad, one_pass, layout, into, for_input))
            if index is not None and total is not None and part is not None:
                total.index_add_(0, index, part)
        return ctx.reach.without_unused(total), None, None, None, *input_grads


def _again(ctx: Any, saved: list[Any], port: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    return ctx.dense.differentiable(port, ctx.reach, inputs, ctx.indices, saved)
