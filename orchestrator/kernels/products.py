"""A chain as batched matrix products in ordinary operators: for autocast, the check and second derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orchestrator.analysis.chain import FORMULAS, Activation, Chain, Linear, mask_for
from orchestrator.kernels.reach import Reach


class Layout:
    """Views of a chain's weights in the shapes that the products take."""

    def __init__(self, chain: Chain, columns: Sequence[Tensor]) -> None:
        linears = [step for step in chain.steps if isinstance(step, Linear)]
        self.columns = columns
        self.transposed = {step.weight: _transposed(columns[step.weight]) for step in linears}
        self.biases = {step.bias: columns[step.bias].unsqueeze(1) for step in linears if step.bias is not None}

    def product(self, x: Tensor, step: Linear) -> Tensor:
        if step.bias is None:
            return torch.bmm(x, self.transposed[step.weight])
        return torch.baddbmm(self.biases[step.bias], x, self.transposed[step.weight])


def _transposed(weight: Tensor) -> Tensor:
    # With one output, the transpose is also a plain matrix, for which BLAS is several times faster.
    return weight.squeeze(1).unsqueeze(2) if weight.shape[1] == 1 else weight.mT


def differentiable(chain: Chain, columns: Sequence[Tensor], x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
    """`masks` are those of an earlier run's dropout, to use again."""
    layout, earlier = Layout(chain, columns), iter(masks)
    for step in chain.steps:
        if isinstance(step, Linear):
            x = layout.product(x, step)
        elif isinstance(step, Activation):
            x = FORMULAS[step.name].apply(x, step.option)
        else:
            x = x * (next(earlier) if masks else mask_for(x, step))
    return x.clone()


def backward_through(
    forward: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
    port: Tensor,
    reach: Reach,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """Inside a kernel's backward: the gradients of the port and the inputs, by autograd on `forward(port, inputs)`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [tensor.view_as(tensor) for tensor in (port, *inputs)]
        outputs = forward(leaves[0], leaves[1:])
    wanted = [tensor for tensor in leaves if tensor.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=create_graph))
    reach.record()
    return [next(found) if tensor.requires_grad else None for tensor in leaves]
