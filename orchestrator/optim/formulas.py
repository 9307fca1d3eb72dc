"""Torch's elementwise optimisers, written for N rows at once.

Each row has its own options and step count, as N x 1 tensors on the device, so nothing here depends on a Python number
that could change. A formula edits `weights` and `state` (each N x P) in place. Its gradient has been through
`decayed`, and `t` is the count after this step. `options` has the formula's numbers and switches as attributes, with
`decays`: has any group a weight decay?

A formula sees flat rows, not shapes, so only an optimiser that treats each element by itself can be written here.

Muon is not here: it multiplies in bfloat16, where a batched product rounds differently, and would drift from the loop.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

State = dict[str, Tensor]


class Formula(NamedTuple):
    numbers: tuple[str, ...]  # the options that may differ between rows and steps
    switches: tuple[str, ...]  # those that may not, beside `maximize`
    state: Callable[[Any], tuple[str, ...]]  # from the switches, the names of the N x P state
    update: Callable[[Tensor, Tensor, State, Any, Tensor], None]  # weights, gradient, state, options, t
    counts_steps: bool = True  # does the stock optimiser keep `step` in its state?
    products: tuple[str, ...] = ()  # state that is one number for each parameter, and starts at 1


def numbers_of(formula: Formula, group: Mapping[str, Any]) -> list[float]:
    return [float(group["betas"][int(name[4]) - 1] if name[:4] == "beta" else group[name]) for name in formula.numbers]


def switches_of(formula: Formula, group: Mapping[str, Any]) -> dict[str, bool]:
    switches = {name: bool(group[name]) for name in ("maximize", *formula.switches)}
    return switches | {"has_momentum": "momentum" in formula.numbers and bool(group["momentum"])}


def _as_factor(tensor: Tensor, option: Tensor) -> Tensor:
    """The option as torch's operators take a number. In bfloat16 itself, a momentum of 0.99 would be 0.988."""
    return option.to(torch.promote_types(tensor.dtype, torch.float32))


def _add_scaled(tensor: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.addcmul(tensor, other, _as_factor(tensor, factor)).to(tensor.dtype)


def decayed(weights: Tensor, grad: Tensor, options: Any) -> Tensor:
    """The gradient to use, after `maximize` and weight decay of either kind."""
    grad = -grad if options.maximize else grad
    if not options.decays:
        return grad
    if getattr(options, "decoupled_weight_decay", False):
        weights.mul_(_as_factor(weights, 1 - options.lr * options.weight_decay))
        return grad
    return _add_scaled(grad, weights, options.weight_decay)


def _average(average: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    weight = _as_factor(average, 1 - keep)
    if weight.dtype == average.dtype:
        return average.lerp_(new, weight)
    return average.copy_(average.to(weight.dtype).lerp_(new.to(weight.dtype), weight))


def _average_square(average: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    return average.mul_(_as_factor(average, keep)).addcmul_(new * _as_factor(new, 1 - keep), new)


def _descend(weights: Tensor, direction: Tensor, size: Tensor) -> None:
    weights.addcmul_(direction, _as_factor(weights, size), value=-1)


def _plus(values: Tensor, eps: Tensor) -> Tensor:
    return values.add_(_as_factor(values, eps))


def _sgd(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    if options.has_momentum:  # the first step's buffer is the gradient itself, undamped
        buffer = state["momentum_buffer"].mul_(_as_factor(grad, options.momentum))
        buffer.addcmul_(grad, _as_factor(grad, torch.where(t > 1, 1 - options.dampening, 1)))
        grad = _add_scaled(grad, buffer, options.momentum) if options.nesterov else buffer
    _descend(weights, grad, options.lr)


def _moments(grad: Tensor, state: State, options: Any) -> tuple[Tensor, Tensor]:
    return _average(state["exp_avg"], grad, options.beta1), _average_square(state["exp_avg_sq"], grad, options.beta2)


def _adam(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    first, second = _moments(grad, state, options)
    if options.amsgrad:
        second = torch.maximum(state["max_exp_avg_sq"], second, out=state["max_exp_avg_sq"])
    denominator = _plus(second.sqrt().div_(_as_factor(second, (1 - options.beta2**t).sqrt())), options.eps)
    _descend(weights, first / denominator, options.lr / (1 - options.beta1**t))


def _nadam(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    first, second = _moments(grad, state, options)
    mu, next_mu = (options.beta1 * (1 - 0.5 * 0.96 ** (n * options.momentum_decay)) for n in (t, t + 1))
    product = state["mu_product"].mul_(mu.to(state["mu_product"].dtype))[:, :1].to(t.dtype)
    denominator = _plus((second / _as_factor(second, 1 - options.beta2**t)).sqrt_(), options.eps)
    _descend(weights, grad / denominator, options.lr * (1 - mu) / (1 - product))
    _descend(weights, first / denominator, options.lr * next_mu / (1 - product * next_mu))


def _radam(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    first, second = _moments(grad, state, options)
    limit, correction = 2 / (1 - options.beta2) - 1, 1 - options.beta2**t
    rho = limit - 2 * t * options.beta2**t / correction
    rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * correction).sqrt()
    adapted = first * _as_factor(first, rectifier) / _plus(second.sqrt(), options.eps)
    _descend(weights, torch.where(rho > 5, adapted, first), options.lr / (1 - options.beta1**t))


def _adamax(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    first, largest = _average(state["exp_avg"], grad, options.beta1), state["exp_inf"]
    torch.maximum(largest.mul_(_as_factor(grad, options.beta2)), _plus(grad.abs(), options.eps), out=largest)
    _descend(weights, first / largest, options.lr / (1 - options.beta1**t))


def _rmsprop(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    variance = _average_square(state["square_avg"], grad, options.alpha)
    if options.centered:
        mean = _average(state["grad_avg"], grad, options.alpha)
        variance = torch.addcmul(variance, mean, mean, value=-1)
    direction = grad / _plus(variance.sqrt(), options.eps)
    if options.has_momentum:
        direction = state["momentum_buffer"].mul_(_as_factor(grad, options.momentum)).add_(direction)
    _descend(weights, direction, options.lr)


def _adagrad(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    total = state["sum"].addcmul_(grad, grad)
    _descend(weights, grad / _plus(total.sqrt(), options.eps), options.lr / (1 + (t - 1) * options.lr_decay))


def _adadelta(weights: Tensor, grad: Tensor, state: State, options: Any, t: Tensor) -> None:
    eps = _as_factor(weights, options.eps)
    spread = (_average_square(state["square_avg"], grad, options.rho) + eps).to(grad.dtype).sqrt_()
    delta = (state["acc_delta"] + eps).to(grad.dtype).sqrt_().div_(spread).mul_(grad)
    _average_square(state["acc_delta"], delta, options.rho)
    _descend(weights, delta, options.lr)


_BETAS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM = Formula(
    _BETAS,
    ("amsgrad", "decoupled_weight_decay"),
    lambda options: _MOMENTS + ("max_exp_avg_sq",) * options.amsgrad,
    _adam,
)
SGD = Formula(
    ("lr", "momentum", "dampening", "weight_decay"),
    ("nesterov",),
    lambda options: ("momentum_buffer",) * options.has_momentum,
    _sgd,
    counts_steps=False,
)
NADAM = Formula(
    (*_BETAS, "momentum_decay"),
    ("decoupled_weight_decay",),
    lambda _: _MOMENTS,
    _nadam,
    products=("mu_product",),
)
# By exact type: a subclass may look at a whole parameter.
FORMULAS: dict[Any, Formula] = {
    optim.SGD: SGD,
    optim.Adam: ADAM,
    optim.AdamW: ADAM,
    optim.NAdam: NADAM,
    optim.RAdam: Formula(_BETAS, ("decoupled_weight_decay",), lambda _: _MOMENTS, _radam),
    optim.Adamax: Formula(_BETAS, (), lambda _: ("exp_avg", "exp_inf"), _adamax),
    optim.RMSprop: Formula(
        ("lr", "alpha", "eps", "momentum", "weight_decay"),
        ("centered",),
        lambda options: (
            ("square_avg",) + ("momentum_buffer",) * options.has_momentum + ("grad_avg",) * options.centered
        ),
        _rmsprop,
    ),
    optim.Adagrad: Formula(("lr", "lr_decay", "eps", "weight_decay"), (), lambda _: ("sum",), _adagrad),
    optim.Adadelta: Formula(("lr", "rho", "eps", "weight_decay"), (), lambda _: ("square_avg", "acc_delta"), _adadelta),
}
