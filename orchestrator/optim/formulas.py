"""Torch's elementwise optimisers, written for N rows at once.

Each row has its own options and step count, as N x 1 tensors on the device, so nothing here depends on a Python number
that could change. A formula edits `weights` and `state` (each N x P) in place. `t` is the count after this step.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

State = dict[str, Tensor]


class Formula(NamedTuple):
    numbers: tuple[str, ...]  # the options that may differ between rows and steps
    switches: Callable[[Mapping[str, Any]], dict[str, Any]]  # from a group, those that may not
    state: Callable[[Any], tuple[str, ...]]  # from the switches, the names of the N x P state
    update: Callable[[Tensor, Tensor, State, Any, Tensor], None]  # weights, gradient, state, options, t


def numbers_of(formula: Formula, group: Mapping[str, Any]) -> list[float]:
    return [float(group["betas"][int(name[4]) - 1] if name[:4] == "beta" else group[name]) for name in formula.numbers]


def _switches(*flags: str, **more: Callable[[Mapping[str, Any]], Any]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    return lambda group: (
        {name: bool(group[name]) for name in ("maximize", *flags)} | {name: read(group) for name, read in more.items()}
    )


def _decayed(weights: Tensor, grad: Tensor, o: Any) -> Tensor:
    """The gradient to use, after `maximize` and weight decay of either kind."""
    grad = -grad if o.maximize else grad
    if not o.decays:
        return grad
    if getattr(o, "decoupled_weight_decay", False):
        weights.mul_((1 - o.lr * o.weight_decay).to(weights.dtype))
        return grad
    return torch.addcmul(grad, weights, o.weight_decay.to(weights.dtype))


def _average(average: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    return average.lerp_(new, (1 - keep).to(average.dtype))


def _descend(weights: Tensor, direction: Tensor, size: Tensor) -> None:
    weights.addcmul_(direction, size.to(weights.dtype), value=-1)


def _plus(values: Tensor, eps: Tensor) -> Tensor:
    return values.add_(eps.to(values.dtype))


def _sgd(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad = _decayed(weights, grad, o)
    if o.has_momentum:  # the first step's buffer is the gradient itself, undamped
        buffer, momentum = state["momentum_buffer"], o.momentum.to(grad.dtype)
        buffer.mul_(momentum).addcmul_(grad, torch.where(t > 1, 1 - o.dampening, 1).to(grad.dtype))
        grad = torch.addcmul(grad, buffer, momentum) if o.nesterov else buffer
    _descend(weights, grad, o.lr)


def _moments(weights: Tensor, grad: Tensor, state: State, o: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad = _decayed(weights, grad, o)
    second = state["exp_avg_sq"].mul_(o.beta2.to(grad.dtype)).addcmul_(grad * (1 - o.beta2).to(grad.dtype), grad)
    return grad, _average(state["exp_avg"], grad, o.beta1), second


def _adam(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    _, first, second = _moments(weights, grad, state, o)
    if o.amsgrad:
        second = torch.maximum(state["max_exp_avg_sq"], second, out=state["max_exp_avg_sq"])
    denominator = _plus(second.sqrt().div_((1 - o.beta2**t).sqrt().to(second.dtype)), o.eps)
    _descend(weights, first / denominator, o.lr / (1 - o.beta1**t))


def _nadam(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad, first, second = _moments(weights, grad, state, o)
    mu, next_mu = (o.beta1 * (1 - 0.5 * 0.96 ** (n * o.momentum_decay)) for n in (t, t + 1))
    product = state["mu_product"].mul_(mu.to(state["mu_product"].dtype))[:, :1].to(t.dtype)
    denominator = _plus((second / (1 - o.beta2**t).to(second.dtype)).sqrt_(), o.eps)
    _descend(weights, grad / denominator, o.lr * (1 - mu) / (1 - product))
    _descend(weights, first / denominator, o.lr * next_mu / (1 - product * next_mu))


def _radam(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    _, first, second = _moments(weights, grad, state, o)
    limit, correction = 2 / (1 - o.beta2) - 1, 1 - o.beta2**t
    rho = limit - 2 * t * o.beta2**t / correction
    rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * correction).sqrt()
    adapted = first * rectifier.to(first.dtype) / _plus(second.sqrt(), o.eps)
    _descend(weights, torch.where(rho > 5, adapted, first), o.lr / (1 - o.beta1**t))


def _adamax(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad = _decayed(weights, grad, o)
    first, largest = _average(state["exp_avg"], grad, o.beta1), state["exp_inf"]
    torch.maximum(largest.mul_(o.beta2.to(grad.dtype)), _plus(grad.abs(), o.eps), out=largest)
    _descend(weights, first / largest, o.lr / (1 - o.beta1**t))


def _rmsprop(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad = _decayed(weights, grad, o)
    variance = _average(state["square_avg"], grad * grad, o.alpha)
    if o.centered:
        mean = _average(state["grad_avg"], grad, o.alpha)
        variance = torch.addcmul(variance, mean, mean, value=-1)
    direction = grad / _plus(variance.sqrt(), o.eps)
    if o.has_momentum:
        direction = state["momentum_buffer"].mul_(o.momentum.to(grad.dtype)).add_(direction)
    _descend(weights, direction, o.lr)


def _adagrad(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad = _decayed(weights, grad, o)
    total = state["sum"].addcmul_(grad, grad)
    _descend(weights, grad / _plus(total.sqrt(), o.eps), o.lr / (1 + (t - 1) * o.lr_decay))


def _adadelta(weights: Tensor, grad: Tensor, state: State, o: Any, t: Tensor) -> None:
    grad, eps = _decayed(weights, grad, o), o.eps.to(weights.dtype)
    spread = (_average(state["square_avg"], grad * grad, o.rho) + eps).sqrt_()
    delta = (state["acc_delta"] + eps).sqrt_().div_(spread).mul_(grad)
    _average(state["acc_delta"], delta * delta, o.rho)
    _descend(weights, delta, o.lr)


def _has_momentum(group: Mapping[str, Any]) -> bool:
    return bool(group["momentum"] != 0)


_BETAS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM = Formula(
    _BETAS,
    _switches("amsgrad", "decoupled_weight_decay"),
    lambda o: _MOMENTS + ("max_exp_avg_sq",) * o.amsgrad,
    _adam,
)
SGD = Formula(
    ("lr", "momentum", "dampening", "weight_decay"),
    _switches("nesterov", has_momentum=_has_momentum),
    lambda o: ("momentum_buffer",) * o.has_momentum,
    _sgd,
)
NADAM = Formula((*_BETAS, "momentum_decay"), _switches("decoupled_weight_decay"), lambda _: _MOMENTS, _nadam)
# By exact type: a subclass may look at a whole parameter.
FORMULAS: dict[Any, Formula] = {
    optim.SGD: SGD,
    optim.Adam: ADAM,
    optim.AdamW: ADAM,
    optim.NAdam: NADAM,
    optim.RAdam: Formula(_BETAS, _switches("decoupled_weight_decay"), lambda _: _MOMENTS, _radam),
    optim.Adamax: Formula(_BETAS, _switches(), lambda _: ("exp_avg", "exp_inf"), _adamax),
    optim.RMSprop: Formula(
        ("lr", "alpha", "eps", "momentum", "weight_decay"),
        _switches("centered", has_momentum=_has_momentum),
        lambda o: ("square_avg",) + ("momentum_buffer",) * o.has_momentum + ("grad_avg",) * o.centered,
        _rmsprop,
    ),
    optim.Adagrad: Formula(("lr", "lr_decay", "eps", "weight_decay"), _switches(), lambda _: ("sum",), _adagrad),
    optim.Adadelta: Formula(
        ("lr", "rho", "eps", "weight_decay"), _switches(), lambda _: ("square_avg", "acc_delta"), _adadelta
    ),
}


def as_options(formula: Formula, table: Tensor, switches: Mapping[str, Any]) -> SimpleNamespace:
    """`table` is N x numbers."""
    return SimpleNamespace(**dict(zip(formula.numbers, table.split(1, 1))), **switches)
