"""The chain kernels that have their backward written out, segment by segment, and their nodes in autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from orchestrator.compat.autograd import any_transformed
from orchestrator.errors import FusionError
from orchestrator.kernels import blocks, products
from orchestrator.kernels.columns import columns, plain_columns
from orchestrator.kernels.dropout import mask_from
from orchestrator.kernels.elementwise import elementwise, elementwise_derivative
from orchestrator.kernels.interface import Kernel, KernelContext, Layout
from orchestrator.kernels.mask import GradMask, may_write_in_place
from orchestrator.kernels.segments import Layers, Segment, activations, divided
from orchestrator.members.call import Call
from orchestrator.members.chain import Activation, Chain, Dropout, Linear
from orchestrator.members.stand_in import Rates
from orchestrator.storage.parameters import FlatParameters

_BLOCK = 16  # rows, when routed rows are computed again for a second derivative


class ChainKernel(Kernel):
    """A subclass gives a first derivative on plain tensors. Any other backward is left to autograd."""

    segment: Callable[[Layers, FlatParameters], Segment]
    activations: tuple[str, ...] = ()  # that a segment can have between two layers. With none, it is one layer.
    draws_dropout = False  # can it have dropout there, after a ReLU?

    def __init__(self, members: KernelContext, chain: Chain) -> None:
        self.members, self.chain, self.weights = members, chain, members.stack.weights
        matrices = [self.weights.columns[step.weight] for step in chain.steps if isinstance(step, Linear)]
        self.weight_count = sum(matrix.shape[1:].numel() for matrix in matrices)
        self._input_kind = matrices[0].shape[2], matrices[0].dtype, matrices[0].device
        self._parts = divided(chain, self.activations, self.draws_dropout)
        self._stages = [self.segment(part, self.weights) if isinstance(part, list) else part for part in self._parts]
        # One that draws dropout in a way of its own keeps its calls, so that a checkpoint's second run draws alike.
        self._own_draws = any(layer.drops for part in self._parts if isinstance(part, list) for layer in part)
        self._rates_differ = any(isinstance(step, Dropout) and isinstance(step.p, Rates) for step in chain.steps)

    def suits(self, call: Call, layout: Layout) -> bool:
        """An input of the wrong kind is left for torch to refuse."""
        x = call.args[0]
        if (x.shape[-1], x.dtype, x.device) != self._input_kind or layout.index is not None:
            return False
        if layout.starts is not None and self._rates_differ:  # a row does not say whose it is
            return False
        twice = self.members.second_order_calls and x.requires_grad and not self._own_draws
        return not twice and not torch.is_autocast_enabled(x.device.type)

    def can_read(self, tensors: Sequence[Tensor]) -> bool:
        return True

    def __call__(self, call: Call, layout: Layout, mask: GradMask) -> Tensor:
        return _Node.apply(mask.handle, call.args[0], (self, layout, mask))

    def on_columns(
        self, x: Tensor, layout: Layout, columns: Sequence[Tensor], room: Callable[[list[int]], Tensor]
    ) -> Tensor:
        """For a chain that is only part of a member. `columns` are the stack's at `chain.positions`, for autograd.

        `room(positions)` gives a backward an M x P tensor in which it may overwrite those columns.
        """
        return _PartNode.apply((self, layout, room), x, *columns)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, list[Tensor]]:
        """The output, and the tensors that the backward needs, with `x` first."""
        saved: list[Tensor] = []
        for stage in self._stages:
            if isinstance(stage, Activation | Dropout):
                x = elementwise(stage, x, saved)
            else:
                y, hidden = stage.forward(x, layout)
                saved += x, hidden
                x = y
        return x.clone() if x is saved[-1] else x, saved

    def backward(self, grad: Tensor, saved: list[Tensor], layout: Layout, into: Tensor | None, for_input: bool) -> Any:
        """Write the weights' gradient `into` that M x P tensor, if there is one. Return the input's if asked."""
        for stage in reversed(self._stages):
            last = saved.pop()
            if isinstance(stage, Activation | Dropout):
                grad = elementwise_derivative(stage, grad, last)
            else:
                x = saved.pop()
                grad = stage.backward(grad, x, last, layout, into, for_input or bool(saved))
        return grad

    def again(
        self, x: Tensor, saved: list[Tensor], layout: Layout, columns_at: Callable[[Tensor | None], Any]
    ) -> Tensor:
        """The forward in ordinary operators, with the same dropout. `columns_at(index)` has those rows' weights."""
        masks = self._dropout_masks(saved)
        if layout.starts is None:
            return products.evaluate(self.chain, columns_at(None), x, None, masks, self.weights)
        cut = blocks.cut(layout.starts, len(x), _BLOCK)
        x, *masks = map(cut.gather, (x, *masks))
        y = cut.scatter(products.evaluate(self.chain, columns_at(cut.owner), x, cut.owner, masks, self.weights))
        return blocks.without_spare(y, layout.starts) if layout.spare else y

    def _dropout_masks(self, saved: Sequence[Tensor]) -> list[Tensor]:
        masks, remaining = [], iter(saved)
        for part in self._parts:
            tensor = next(remaining)
            if isinstance(part, Dropout):
                masks.append(tensor)
            elif isinstance(part, list):
                hidden = next(remaining)
                values = zip(part, activations(hidden, part, self.weights) if self._own_draws else ())
                masks += [mask_from(value > 0, layer.dropout, value.dtype) for layer, value in values if layer.drops]
        return masks


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, x: Tensor, call: tuple[ChainKernel, Layout, GradMask]) -> Tensor:
        kernel, layout, _ = ctx.call = call
        y, saved = kernel.forward(x, layout)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.input_kind = x.shape, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        kernel, layout, mask = ctx.call
        saved = list(ctx.saved_tensors)
        if ctx.input_kind != (saved[0].shape, saved[0].dtype):
            raise FusionError("The members' input was given another shape or dtype between forward and backward.")
        if not (may_write_in_place([grad]) and kernel.can_read([grad, *saved])):
            return *_through_autograd(kernel, layout, mask, saved, grad), None
        mask.record()
        for_weights, for_input, _ = ctx.needs_input_grad
        total = mask.stack.grads.blank() if for_weights else None
        x_grad = kernel.backward(grad, saved, layout, total, for_input)
        return mask.restricted(total), x_grad, None


class _PartNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[ChainKernel, Layout, Any], x: Tensor, *columns: Tensor) -> Tensor:
        ctx.kernel, ctx.layout, ctx.room = call
        y, saved = ctx.kernel.forward(x, ctx.layout)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*columns, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        kernel: ChainKernel = ctx.kernel
        positions, wanted, tensors = kernel.chain.positions, ctx.needs_input_grad[1:], ctx.saved_tensors
        columns, saved = tensors[: len(positions)], list(tensors[len(positions) :])
        if may_write_in_place([grad]) and kernel.can_read([grad, *saved]):
            into: Any = ctx.room(positions) if any(wanted[1:]) else None
            x_grad = kernel.backward(grad, saved, ctx.layout, into, wanted[0])
            pairs = zip(positions, wanted[1:])
            return None, x_grad, *(kernel.weights.column(into, k) if needed else None for k, needed in pairs)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x, *own = inputs = [tensor.view_as(tensor) for tensor in (saved[0], *columns)]
            y = kernel.again(x, saved, ctx.layout, partial(_picked, dict(zip(positions, own))))
        found = iter(torch.autograd.grad(y, list(compress(inputs, wanted)), grad, create_graph=create_graph))
        return None, *(next(found) if needed else None for needed in wanted)


def _picked(columns: dict[int, Tensor], index: Tensor | None) -> Any:
    return columns if index is None else {k: blocks.pick(column, index) for k, column in columns.items()}


def _through_autograd(
    kernel: ChainKernel, layout: Layout, mask: GradMask, saved: list[Tensor], grad: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The forward again in ordinary operators, for second derivatives and for gradients that are not plain memory."""
    create_graph = torch.is_grad_enabled()
    if create_graph and saved[0].requires_grad:
        kernel.members.second_order_calls = products.SECOND_ORDER_CALLS
    with torch.enable_grad():
        flat, x = mask.handle.view_as(mask.handle), saved[0].view_as(saved[0])
        # A second derivative may not reach every column, and has to say which it does.
        reports = create_graph and not any_transformed([grad])
        columns_at = partial(columns, mask, flat=flat) if reports else partial(plain_columns, kernel.weights, flat)
        y = kernel.again(x, saved, layout, columns_at)
    wanted = [tensor for tensor in (flat, x) if tensor.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph))
    mask.record()
    return mask.restricted(next(found)) if flat.requires_grad else None, next(found) if x.requires_grad else None
