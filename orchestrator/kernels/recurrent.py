"""Recurrent layers in elementary operators. Torch's own are single kernels that vmap cannot batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.members.signature import Unfusable

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # from the input's and the hidden state's projections


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_update + h_update).sigmoid() * (state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _sweep(cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], biased: bool, reverse: bool) -> Any:
    """One layer in one direction, over T x B x features."""
    input_bias, hidden_bias = weights[2:4] if biased else (None, None)
    projections = weights[4 if biased else 2 :]
    steps = F.linear(x, weights[0], input_bias).unbind()
    outputs = []
    for from_input in reversed(steps) if reverse else steps:
        state = cell(from_input, F.linear(state[0], weights[1], hidden_bias), state)
        if projections:
            state = (F.linear(state[0], projections[0]), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs), state


def _layers(cell: Cell, x: Tensor, hidden: Any, weights: Sequence[Tensor], biased: Any, *options: Any) -> State:
    if not isinstance(biased, bool):
        raise Unfusable("runs a recurrent layer on a PackedSequence")
    layers, dropout, training, bidirectional, batch_first = options
    initial = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        if layer and dropout:
            x = F.dropout(x, dropout, training)
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            state = tuple(part[n] for part in initial)
            output, state = _sweep(cell, x, state, weights[n * each : (n + 1) * each], biased, bool(n % directions))
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*finals))


def drops(hidden: Any, weights: Any, biased: Any, layers: Any, dropout: Any, training: Any, *_: Any) -> bool:
    """Might this call of one of LAYERS use dropout? A PackedSequence shifts the arguments, and is taken to."""
    return not isinstance(biased, bool) or bool(dropout and training)


def _one_step(
    cell: Cell, x: Tensor, hidden: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hidden, Tensor) else state


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
LAYERS = {getattr(torch, name): partial(_layers, cell) for name, cell in _CELLS.items()}
OPERATORS = LAYERS | {getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()}
