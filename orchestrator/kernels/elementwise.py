"""The activations and dropout between a chain's Linear layers, with their derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.kernels.dropout import mask_for
from orchestrator.members.chain import Activation, Dropout

aten = torch.ops.aten
_relu_backward = aten.threshold_backward.default


class ActivationFormula(NamedTuple):
    """An activation: out of place, in place if its derivative can be had from the result, and that derivative."""

    apply: Callable[..., Tensor]
    apply_: Callable[..., Tensor] | None
    derivative: Callable[..., Tensor]


FORMULAS = {
    "relu": ActivationFormula(lambda x, _: x.relu(), lambda x, _: x.relu_(), lambda g, y, _: _relu_backward(g, y, 0)),
    "tanh": ActivationFormula(
        lambda x, _: x.tanh(), lambda x, _: x.tanh_(), lambda g, y, _: aten.tanh_backward.default(g, y)
    ),
    "sigmoid": ActivationFormula(
        lambda x, _: x.sigmoid(), lambda x, _: x.sigmoid_(), lambda g, y, _: aten.sigmoid_backward.default(g, y)
    ),
    "silu": ActivationFormula(lambda x, _: F.silu(x), None, lambda g, x, _: aten.silu_backward.default(g, x)),
    "gelu": ActivationFormula(
        lambda x, how: F.gelu(x, approximate=how),
        None,
        lambda g, x, how: aten.gelu_backward.default(g, x, approximate=how),
    ),
    "leaky_relu": ActivationFormula(
        F.leaky_relu, None, lambda g, x, slope: aten.leaky_relu_backward.default(g, x, slope, False)
    ),
    "celu": ActivationFormula(
        F.celu, None, lambda g, x, alpha: aten.elu_backward.default(g, alpha, 1, 1 / alpha, False, x)
    ),
    "elu": ActivationFormula(F.elu, None, lambda g, x, alpha: aten.elu_backward.default(g, alpha, 1, 1, False, x)),
}


def elementwise(step: Dropout | Activation, x: Tensor, saved: list[Tensor]) -> Tensor:
    """Apply `step`, in place if it can, and append to `saved` the one tensor that its derivative needs."""
    if isinstance(step, Dropout):
        saved.append(mask_for(x, step.p, None))
        return x * saved[-1]
    formula = FORMULAS[step.name]
    if formula.apply_ is None:
        saved.append(x)
        return formula.apply(x, step.option)
    saved.append((formula.apply if x is saved[-1] else formula.apply_)(x, step.option))
    return saved[-1]


def elementwise_derivative(step: Dropout | Activation, grad: Tensor, saved: Tensor) -> Tensor:
    return grad * saved if isinstance(step, Dropout) else FORMULAS[step.name].derivative(grad, saved, step.option)
