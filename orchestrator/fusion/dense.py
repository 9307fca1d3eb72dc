"""The kernel for chains: batched matrix products in one autograd node, with the backward written out.

A call is one or more passes. A pass takes N x B x features and the N rows of the stack that its blocks belong to
(None for all M, in order, with nothing gathered).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.fusion import reach as reaching
from orchestrator.fusion.chain import FORMULAS, Activation, Chain, Dropout, Linear
from orchestrator.fusion.graphs import Recorded, Recorder
from orchestrator.fusion.reach import Reach
from orchestrator.fusion.stack import Stack

# A product written straight into the strided gradient runs member by member, which pays only for large ones.
_IN_PLACE_FLOPS = 1 << 22


class Layout:
    """Views of a chain's weights in the shapes that the products take."""

    def __init__(self, chain: Chain, columns: Sequence[Tensor]) -> None:
        linears = [step for step in chain.steps if isinstance(step, Linear)]
        self.columns = columns
        self.transposed = {step.weight: _transposed(columns[step.weight]) for step in linears}
        self.biases = {step.bias: columns[step.bias].unsqueeze(1) for step in linears if step.bias is not None}


def _transposed(weight: Tensor) -> Tensor:
    # With one output, the transpose is also a plain matrix, for which BLAS is several times faster.
    return weight.squeeze(1).unsqueeze(2) if weight.shape[1] == 1 else weight.mT


class Dense:
    def __init__(self, chain: Chain, stack: Stack, recorder: Recorder | None = None) -> None:
        self.chain, self.stack = chain, stack
        self.layout = Layout(chain, stack.columns)
        self._random = any(isinstance(step, Dropout) for step in chain.steps)
        self._recorder = None if self._random else recorder
        self._recorded: dict[Any, Recorded] = {}

    def __call__(self, reach: Reach, inputs: Sequence[Tensor], indices: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if torch.is_autocast_enabled(inputs[0].device.type):
            return self.differentiable(self.stack.port(), reach, inputs, indices)
        return _Node.apply(self.stack.port(), self, reach, indices, *inputs)

    def differentiable(
        self, port: Tensor, reach: Reach, inputs: Sequence[Tensor], indices: Sequence[Tensor | None], saved: Any = None
    ) -> list[Tensor]:
        """The same in ordinary operators, for autocast and second derivatives. `saved` has the dropout masks to
        reuse.
        """
        return [
            differentiable(self.chain, reaching.weights(port, reach, index), x, saved and saved[n])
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
                x = _product(x, step, layout)
            elif isinstance(step, Dropout):
                saved.append(_mask(x, step))
                x = x * saved[-1]
            elif (formula := FORMULAS[step.name]).apply_ is None:
                saved.append(x)
                x = formula.apply(x, step.option)
            else:
                x = (formula.apply if x is saved[-1] else formula.apply_)(x, step.option)
                saved.append(x)
        return (x.clone() if x is saved[-1] else x), saved

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], layout: Layout, into: Sequence[Tensor], for_input: bool
    ) -> Tensor | None:
        """Write the gradients of the trainable columns `into` (none if empty); return the input's if asked."""
        grad = grad.contiguous()
        for k in range(len(saved) - 1, -1, -1):
            step, x = self.chain.steps[k], saved[k]
            if isinstance(step, Activation):
                grad = FORMULAS[step.name].derivative(grad, x, step.option)
            elif isinstance(step, Dropout):
                grad = grad * x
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


def differentiable(chain: Chain, columns: Sequence[Tensor], x: Tensor, saved: Sequence[Tensor] | None = None) -> Tensor:
    layout = Layout(chain, columns)
    for k, step in enumerate(chain.steps):
        if isinstance(step, Linear):
            x = _product(x, step, layout)
        elif isinstance(step, Activation):
            x = FORMULAS[step.name].apply(x, step.option)
        else:
            x = x * (_mask(x, step) if saved is None else saved[k])
    return x.clone()


def _product(x: Tensor, step: Linear, layout: Layout) -> Tensor:
    if step.bias is None:
        return torch.bmm(x, layout.transposed[step.weight])
    return torch.baddbmm(layout.biases[step.bias], x, layout.transposed[step.weight])


def _mask(x: Tensor, step: Dropout) -> Tensor:
    return torch.empty_like(x).bernoulli_(1 - step.p).div_(1 - step.p)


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
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grads, saved)
        ctx.reach.record()
        if ctx.recorded is not None:
            total, for_input = ctx.recorded.backward(ctx.ticket, saved[0][0], grads[0])
            return total if ctx.needs_input_grad[0] else None, None, None, None, for_input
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
        return total, None, None, None, *input_grads


def _differentiable_backward(ctx: Any, grads: Sequence[Tensor], saved: list[Any]) -> Any:
    dense: Dense = ctx.dense
    inputs = [one_pass[0].view_as(one_pass[0]) for one_pass in saved]
    reach = ctx.reach
    flat = ctx.port.view_as(ctx.port)
    outputs = dense.differentiable(flat, reach, inputs, ctx.indices, saved)
    wanted = [tensor for tensor in (flat, *inputs) if tensor.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=True))
    for_port, *for_inputs = (next(found) if tensor.requires_grad else None for tensor in (flat, *inputs))
    reach.record()
    return for_port, None, None, None, *for_inputs
