"""Models, and the comparison with the plain loop that most tests make. Needs only torch and NumPy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.containers.base import containers

TIGHT = {"rtol": 1e-8, "atol": 1e-9}


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for a, b in zip(widths or (4, 6), (widths or (4, 6, 3))[1:]):
        layers += [nn.Linear(a, b), activation()]
    return nn.Sequential(*layers[:-1]).double()


def rand(*shape, grad=False):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=grad)


class Own(nn.Module):
    """A member with the given layers and `forward(self, ...)`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)
        self.double()

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


class Headed(nn.Module):
    def __init__(self, container, width=3):
        super().__init__()
        self.members, self.head = container, nn.Linear(width, 2).double()

    def forward(self, *args):
        return self.head(self.members(*args))


def looped(model):
    """A copy whose containers run the plain loop."""
    twin = copy.deepcopy(model)
    for container in containers(twin).values():
        container.execution = "loop"
    return twin


def score(output):
    """A loss that tells positions apart."""
    leaves = [leaf for leaf in trees.tensors(output) if leaf.is_floating_point()]
    return sum(
        (leaf.flatten() * torch.arange(leaf.numel()).to(leaf).sin() + leaf.flatten() ** 2).sum() for leaf in leaves
    )


def grads(model):
    return {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def same_state(model, twin, **tolerance):
    assert_close(model.state_dict(), twin.state_dict(), **tolerance or TIGHT)


def train_both(
    model, twin, batch, steps=5, kind=torch.optim.Adam, loss=score, stock=False, look=True, compare=True, **options
):
    """Train `model` with orc.optimizer and `twin` with the stock one, comparing everything at every step."""
    # Adam's default eps turns rounding noise in a gradient that should be zero into a whole step.
    options = options or {"lr": 1e-2, "eps": 1e-3}
    ours = kind(model.parameters(), **options) if stock else orc.optimizer(model, kind, **options)
    theirs = kind(twin.parameters(), **options)
    for _ in range(steps):
        args = batch()
        args, kwargs = args if args and isinstance(args[-1], dict) and isinstance(args[0], tuple) else (args, {})
        seen = []
        for net, optimizer in ((model, ours), (twin, theirs)):
            own, named = trees.map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs))
            optimizer.zero_grad()
            output = net(*own, **named)
            value = loss(output)
            if value.requires_grad:
                value.backward()
            seen.append((output, [t.grad for t in trees.tensors((own, named))], grads(net) if look else None))
            optimizer.step()
        assert_close(*seen, **TIGHT)
    if compare:
        same_state(model, twin)
    return ours, theirs


def units(container):
    return [unit for unit in container.engine().units(container.member_list()) if unit.latest]


def ids(*shape, high=7):
    return torch.randint(high, shape)


def _residual(self, x):
    return x + self.b(F.gelu(self.a(x)))


def _several(self, x, y, scale=1.0, shift=None):
    h = self.a(torch.cat([x, y], -1)) * scale + shift
    return h, {"mean": h.mean(0), "flat": h.view(-1), "none": None}


def _convnet(self, x):
    h = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)
    return self.out(h.view(h.size(0), -1))


def _inner_no_grad(self, x):
    with torch.no_grad():
        gate = self.a(x).sigmoid()
    return self.b(x) * gate


def convnet():
    return Own(_convnet, conv=nn.Conv2d(2, 3, 3, padding=1), norm=nn.BatchNorm2d(3), out=nn.Linear(27, 3))


def _seq(*layers):
    return nn.Sequential(*layers).double()


def _floats(*shape):
    return lambda: (rand(*shape, grad=True),)


# name: (make a member, make its arguments)
ZOO = {
    "mlp": (mlp, _floats(5, 4)),
    "mlp_3d": (lambda: mlp(4, 5, 1, activation=nn.Tanh), _floats(2, 5, 4)),
    "mlp_one_row": (lambda: mlp(activation=nn.GELU), _floats(4)),
    "mlp_activations": (
        lambda: _seq(nn.Flatten(), nn.Linear(8, 5, bias=False), nn.SiLU(), nn.ELU(0.5), nn.Linear(5, 5),
                     nn.Sigmoid(), nn.Tanh(), nn.LeakyReLU(0.2), nn.Linear(5, 2), nn.ReLU(inplace=True)),
        _floats(5, 2, 4),
    ),
    "own_mlp": (
        lambda: Own(lambda s, x: s.b(F.relu(s.a(x)).tanh()), a=nn.Linear(4, 5), b=nn.Linear(5, 3)),
        _floats(5, 4),
    ),
    "residual": (lambda: Own(_residual, a=nn.Linear(4, 6), b=nn.Linear(6, 4)), _floats(5, 4)),
    "several": (
        lambda: Own(_several, a=nn.Linear(6, 3)),
        lambda: ((rand(5, 4, grad=True), rand(5, 2)), {"scale": 2.0, "shift": rand(3, grad=True)}),
    ),
    "heads": (
        lambda: Own(
            lambda s, x, shift: ((h := s.a(x) + shift).sin(), {"mean": h.mean(0), "none": None}), a=nn.Linear(4, 3)
        ),
        lambda: ((rand(5, 4, grad=True),), {"shift": rand(3, grad=True)}),
    ),
    "unused_layer": (lambda: Own(lambda s, x: s.a(x), a=nn.Linear(4, 3), b=nn.Linear(4, 3)), _floats(5, 4)),
    "layer_twice": (lambda: Own(lambda s, x: s.a(s.a(x).tanh()), a=nn.Linear(4, 4)), _floats(5, 4)),
    "inner_no_grad": (lambda: Own(_inner_no_grad, a=nn.Linear(4, 3), b=nn.Linear(4, 3)), _floats(5, 4)),
    "across_rows": (lambda: Own(lambda s, x: s.a(x - x.mean(0)), a=nn.Linear(4, 3)), _floats(5, 4)),
    "convnet": (convnet, _floats(4, 2, 6, 6)),
    "conv1d": (lambda: _seq(nn.Conv1d(2, 4, 3, stride=2), nn.BatchNorm1d(4), nn.MaxPool1d(2)), _floats(3, 2, 11)),
    "conv2d_options": (
        lambda: _seq(nn.Conv2d(4, 6, 3, groups=2, padding="same", dilation=2, padding_mode="reflect"),
                     nn.AvgPool2d(2), nn.Conv2d(6, 2, 1, bias=False), nn.AdaptiveAvgPool2d(2)),
        _floats(2, 4, 8, 8),
    ),
    "conv2d_no_batch": (lambda: _seq(nn.Conv2d(2, 3, 3)), _floats(2, 5, 5)),
    "conv3d": (lambda: _seq(nn.Conv3d(1, 2, 2), nn.BatchNorm3d(2), nn.MaxPool3d(2)), _floats(2, 1, 5, 5, 5)),
    "transposed1d": (lambda: _seq(nn.ConvTranspose1d(2, 3, 3, stride=2, output_padding=1)), _floats(3, 2, 5)),
    "transposed2d": (lambda: _seq(nn.ConvTranspose2d(4, 2, 3, groups=2, dilation=2)), _floats(2, 4, 4, 4)),
    "transposed3d": (lambda: _seq(nn.ConvTranspose3d(1, 2, 2)), _floats(2, 1, 3, 3, 3)),
    "batch_norm": (lambda: _seq(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False)), _floats(6, 4)),
    "layer_norm": (lambda: _seq(nn.LayerNorm(4), nn.Linear(4, 3), nn.LayerNorm(3)), _floats(5, 4)),
    "group_norm": (lambda: _seq(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)), _floats(3, 2, 5, 5)),
    "instance_norm": (
        lambda: _seq(nn.Conv2d(2, 3, 3), nn.InstanceNorm2d(3, affine=True, track_running_stats=True)),
        _floats(3, 2, 5, 5),
    ),
    "dropout_eval": (lambda: _seq(nn.Dropout(), nn.Linear(4, 3), nn.Dropout()).eval(), _floats(5, 4)),
    "embedding": (lambda: _seq(nn.Embedding(7, 3, padding_idx=2), nn.Linear(3, 2)), lambda: (ids(6, 4),)),
    "embedding_bag": (lambda: _seq(nn.EmbeddingBag(7, 3, padding_idx=1)), lambda: (ids(6, 4),)),
    "embedding_bag_offsets": (
        lambda: Own(lambda s, x, o, w: s.bag(x, o, w), bag=nn.EmbeddingBag(7, 3, mode="sum")),
        lambda: (ids(8), torch.tensor([0, 3, 3, 5]), rand(8, grad=True)),
    ),
    "attention": (lambda: Own(lambda s, x: s.a(x, x, x), a=nn.MultiheadAttention(4, 2)), _floats(5, 3, 4)),
    "sdpa": (
        lambda: Own(lambda s, x: F.scaled_dot_product_attention(s.a(x), x, x, is_causal=True), a=nn.Linear(4, 4)),
        _floats(2, 2, 5, 4),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double(), _floats(3, 5, 4)),
    "transformer_eval": (
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double().eval(),
        _floats(3, 5, 4),
    ),
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True).double(), _floats(2, 5, 4)),
    "lstm_projected": (lambda: nn.LSTM(4, 3, proj_size=2, bias=False).double(), _floats(5, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3, 2).double(), lambda: (rand(5, 2, 4, grad=True), rand(2, 2, 3, grad=True))),
    "cells": (lambda: Own(lambda s, x: s.b(s.a(x)[0]), a=nn.LSTMCell(4, 3), b=nn.GRUCell(3, 2)), _floats(5, 4)),
}  # fmt: skip


def zoo_case(name, split, size=3):
    """A fused container of this kind of member, and a maker of its batches."""
    make, arguments = ZOO[name]
    container = (orc.Split if split else orc.Ensemble)([make() for _ in range(size)], execution="fused")

    def batch():
        drawn = [arguments() for _ in range(size)]
        drawn = [one if isinstance(one[0], tuple) else (one, {}) for one in drawn]
        args = tuple(torch.stack(column) for column in zip(*(args for args, _ in drawn))) if split else drawn[0][0]
        return args, drawn[0][1]

    return container, batch


def as_eager(scenario):
    """`scenario(capture)` must give the same with orc.capture as without. Returns what it has captured."""
    steps, found = [], []
    for capture in (lambda function: steps.append(orc.capture(function)) or steps[-1], lambda function: function):
        torch.manual_seed(0)
        found.append(scenario(capture))
    assert_close(*found, **TIGHT)
    return steps[0]
