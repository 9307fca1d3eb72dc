"""Torch's functions that draw random numbers, and a mode that takes the chance out of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orchestrator.base.randomness import RandomState

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# These fill their first argument.
FILLS: tuple[Any, ...] = (Tensor.bernoulli_, Tensor.cauchy_, Tensor.exponential_, Tensor.geometric_)
FILLS += (Tensor.log_normal_, Tensor.normal_, Tensor.random_, Tensor.uniform_)
# These return a new tensor, and take a `generator`.
DRAWS: tuple[Any, ...] = (torch.bernoulli, torch.binomial, torch.multinomial, torch.normal, torch.poisson)
DRAWS += (Tensor.bernoulli, Tensor.multinomial, torch.rand, torch.randint, torch.randn, torch.randperm)
# These take a tensor for its shape alone. Each is given with the fill that does the same.
LIKES = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_, torch.randint_like: Tensor.random_}
_RANDOM = frozenset((*FILLS, *DRAWS, *LIKES))


def gumbel_softmax(logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 0, dim: int = -1) -> Tensor:
    """With torch's draws. A mode sees torch's own function as one call, and not the draw inside it."""
    waits = torch.empty_like(logits, memory_format=torch.contiguous_format).exponential_()
    soft = ((logits - waits.log()) / tau).softmax(dim)
    if not hard:
        return soft
    one_hot = torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return one_hot - soft.detach() + soft


class DeterministicMode(TorchFunctionMode):
    """Turns dropout off and makes every draw a constant, so that two ways of computing can be compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in DROPOUTS:
            kwargs |= {"training": False, "p": 0.0}
        elif func in _RANDOM and kwargs.get("generator") is None:
            return _constant_draw(func, args, kwargs)
        elif func is F.gumbel_softmax:
            with self:
                return gumbel_softmax(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            args, kwargs = (_zeroed(args, 4), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
        elif func is F.multi_head_attention_forward:
            args = _zeroed(args, 10)
        elif func in RECURRENT_LAYERS:
            args = _zeroed(args, 5 if isinstance(args[3], bool) else 6)
        return func(*args, **kwargs)


@contextmanager
def without_chance() -> Iterator[None]:
    """For a trial, which must leave no trace in a generator, or in the activation checkpoint that it may be inside."""
    state, differentiates = RandomState(), torch.is_grad_enabled()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiates),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            DeterministicMode(),
        ):
            yield
    finally:
        state.restore()


def _constant_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The draw is made, so that it raises if it cannot be batched, and is then overwritten."""
    state = RandomState()
    drawn = func(*args, **kwargs)
    state.restore()
    with torch.no_grad():
        if "bernoulli" in func.__name__:  # a mask of zeros would hide what it multiplies
            return drawn.fill_(1)
        return drawn.fill_(0.25 if drawn.is_floating_point() else 0)


def _zeroed(args: Sequence[Any], position: int) -> tuple[Any, ...]:
    return *args[:position], 0.0, *args[position + 1 :]
