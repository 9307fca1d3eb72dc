"""Loops over plain lists, as people write them. Each takes the model and a 3 x 5 x 4 tensor, and returns the output."""

import torch
from helpers import Own, mlp, score
from torch import nn
from torch.utils.checkpoint import checkpoint

M = 3
SCALE = 1.0
MEMBERS = {
    "chain": lambda: mlp(4, 6, 4),
    "normed": lambda: nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 4)),
    "own": lambda: Own(
        lambda s, x, more=None, gain=1: s.b(s.a(x if more is None else x + more).sin()) * gain * s.k * SCALE,
        a=nn.Linear(4, 6),
        b=nn.Linear(6, 4),
        k=1.0,
    ),
}


class Model(nn.Module):
    def __init__(self, member, forward):
        super().__init__()
        self.nets, self.trunk = nn.ModuleList(member() for _ in range(M)), nn.Linear(4, 4)
        self.run = forward
        self.double()

    def forward(self, x):
        return self.run(self, x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Noise(Reversal):
    @staticmethod
    def backward(ctx, grad):
        return grad + torch.randn_like(grad)


def running_sum(s, x):
    total, h = 0, s.trunk(x[0])
    for net in s.nets:
        total = total + net(h).tanh() + net[0].weight.norm() if isinstance(net, nn.Sequential) else total + net(h)
    return total


def into_a_tensor(s, x):
    y = x.new_zeros(M, 5, 4)
    for i in range(len(s.nets)):
        y[i] = s.nets[i](x[i]).mul_(2)
    return y


def columns(s, x):
    h = s.trunk(x).transpose(0, 1)
    return torch.cat([net(h[:, i]) for i, net in enumerate(s.nets)], 1)


def column_slices(s, x):
    h = torch.cat(list(s.trunk(x)), 1)
    return torch.stack([net(h[:, 4 * i : 4 * i + 4]) for i, net in enumerate(s.nets)], -1)


def listed(s, x):
    return torch.stack([net(h) for net, h in zip(s.nets, [s.trunk(one).sin() for one in x], strict=True)])


def in_a_dict(s, x):
    inputs = {i: x[i].cos() for i in range(M)}
    return [net(inputs[i]) for i, net in enumerate(s.nets)]


def twice(s, x):
    for _ in range(2):
        x = torch.stack([net(x[i]) for i, net in enumerate(s.nets)])
    return x


def forces(s, x):
    x = x[0].clone().requires_grad_()
    energy = sum(net(x) for net in s.nets)
    return energy + torch.autograd.grad(energy.square().sum(), x, create_graph=True)[0]


def targets_first(s, x):
    with torch.no_grad():
        goal = torch.stack([net(x[1]) for net in s.nets]).min(0).values
    return torch.stack([net(x[0]) for net in s.nets]) - goal


def frozen_for_a_while(s, x):
    s.nets.requires_grad_(False)
    y = torch.stack([net(h) for net, h in zip(s.nets, s.trunk(x), strict=True)])
    s.nets.requires_grad_(True)
    return y + sum(net(x[0]) for net in s.nets)


FUSED = {
    "one input": lambda s, x: torch.stack([net(x[0]) for net in s.nets]),
    "rows": lambda s, x: torch.cat([net(x[i]) for i, net in enumerate(s.nets)]),
    "zipped": lambda s, x: sum(net(h) for net, h in zip(s.nets, s.trunk(x), strict=True)),
    "backwards": lambda s, x: torch.stack([net(x[0]) for net in reversed(s.nets)], 1),
    **{
        f.__name__: f
        for f in (running_sum, into_a_tensor, columns, column_slices, listed, in_a_dict, twice, forces)
        + (targets_first, frozen_for_a_while)
    },
}


def chained(s, x):
    for net in s.nets:
        x = net(x.reshape(-1, 4))
    return x


def edited_between(s, x):
    h, outputs = x[0].clone(), []
    for net in s.nets:
        outputs.append(net(h).detach())
        h.data.add_(1)
    return torch.stack(outputs) + s.trunk(x)


def backward_each(s, x):
    for net in s.nets:
        score(net(x[0])).backward()
    return s.trunk(x)


def backward_each_later(s, x):
    for y in [net(x[0]) for net in s.nets]:
        score(y).backward()
    return s.trunk(x)


def hooked_slices(s, x):
    h, outputs = s.trunk(x), []
    for i, net in enumerate(s.nets):
        rows = h[i]
        rows.register_hook(torch.neg)
        outputs.append(net(rows))
    return outputs


def reversed_slices(s, x):
    h = s.trunk(x)
    return [net(Reversal.apply(h[i])) for i, net in enumerate(s.nets)]


def detached_slices(s, x):
    h = s.trunk(x)
    return [net(h[i].detach() if i else h[i]) for i, net in enumerate(s.nets)]


def slice_gradients(s, x):
    h, rows, outputs = s.trunk(x), [], []
    for i, net in enumerate(s.nets):
        rows.append(h[i])
        outputs.append(net(rows[-1]))
    return outputs, torch.autograd.grad(score(outputs), rows, create_graph=True)


def modes_in_turn(s, x):
    outputs = []
    for i, net in enumerate(s.nets):
        with torch.set_grad_enabled(i != 1):
            outputs.append(net(x[0]))
    return outputs


def evaluated_in_turn(s, x):
    outputs = []
    for net in s.nets:
        outputs.append(net.eval()(x[0]))
        net.train()
    return outputs


def attribute_in_turn(s, x):
    outputs = []
    for i, net in enumerate(s.nets):
        net.k = float(i + 1)
        outputs.append(net(x[0]))
        net.k = 1.0
    return outputs


def global_in_turn(s, x):
    global SCALE
    outputs = []
    for i, net in enumerate(s.nets):
        SCALE = float(i + 1)
        outputs.append(net(x[0]))
    SCALE = 1.0
    return outputs


def frozen_in_turn(s, x):
    outputs, h = [], s.trunk(x[0])
    for i, net in enumerate(s.nets):
        outputs.append(net.requires_grad_(i != 1)(h))
    s.nets.requires_grad_(True)
    return outputs


# Each with words from its reason.
UNFUSED = {
    "early exit": (lambda s, x: [net(x[0]) for net in s.nets[:2]], "only 2 of 3"),
    "skip": (lambda s, x: [net(x[0]) for i, net in enumerate(s.nets) if i != 1], "only 2 of 3"),
    "chained": (chained, "an earlier member"),
    "computed inside": (lambda s, x: [net(x[0] * i) for i, net in enumerate(s.nets)], "made or edited inside the loop"),
    "unevenly spaced": (lambda s, x: [net(x[i]) for i, net in zip((0, 2, 1), s.nets, strict=True)], "no list"),
    "edited between": (edited_between, "edited inside the loop"),
    "noisy backward": (lambda s, x: [Noise.apply(net(x[0])) for net in s.nets], "backward draws"),
    "backward each": (backward_each, "same backward"),
    "backward each later": (backward_each_later, "same backward"),
    "one used": (lambda s, x: [net(h) for net, h in zip(s.nets, list(s.trunk(x)), strict=True)][1], "same backward"),
    "hooked slices": (hooked_slices, "no list"),
    "reversed slices": (reversed_slices, "no list"),
    "detached slices": (detached_slices, "no list"),
    "slice gradients": (slice_gradients, "no list"),
    "modes in turn": (modes_in_turn, "grad mode"),
    "evaluated in turn": (evaluated_in_turn, "in a loop that changes|changed inside"),
    "attribute in turn": (attribute_in_turn, "in a loop that changes|changed inside"),
    "global in turn": (global_in_turn, "in a loop that changes|changed inside"),
    "frozen in turn": (frozen_in_turn, "in a loop that changes|changed inside"),
    "checkpointed": (
        lambda s, x: checkpoint(lambda: [net(x[0]) for net in s.nets], use_reentrant=False),
        "no container",
    ),
}
