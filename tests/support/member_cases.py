"""Members that must run in the loop, and edits that must be noticed."""

import torch
from helpers import Own, rand
from torch import nn


def counts_calls(self, x):
    self.n += 1
    return self.a(x) * self.n


def counts_late(self, x):
    if x.shape[0] > 5:
        self.n += 1
    return self.a(x) * self.n


def assigns_buffer(self, x):
    self.total = self.total + self.a(x).sum().detach()
    return self.a(x) + self.total


def logs(self, x):
    self.log.append(1)
    return self.a(x) * len(self.log)


def with_buffer():
    member = Own(assigns_buffer, a=nn.Linear(4, 3))
    member.register_buffer("total", rand(()))
    return member


def own(forward, **parts):
    return lambda: Own(forward, a=nn.Linear(4, 3), **{name: type(v)(v) for name, v in parts.items()})


LOOPED = {
    "branch": (own(lambda s, x: s.a(x) if s.a(x).sum() > 0 else -s.a(x)), "data-dependent control flow"),
    "item": (own(lambda s, x: s.a(x) * s.a(x).max().item()), "data-dependent control flow"),
    "counter": (own(counts_calls, n=0), "changes its own attributes"),
    "late_counter": (own(counts_late, n=1), "changes its own attributes"),
    "list": (own(logs, log=[]), "changes its own attributes"),
    "buffer": (with_buffer, "its own attributes: `total`"),
    "first_layer_in_place": (own(lambda s, x: s.a(x.mul_(0.9).clone())), "edits its input in place"),
    "max_norm": (lambda: Own(lambda s, x: s.e((x > 0).long()), e=nn.Embedding(2, 3, max_norm=0.5)), "edits its own"),
}


def scaled():
    return Own(lambda s, x: s.act(s.norm(s.a(x))) * s.k * s.v * s.options["k"][0], a=nn.Linear(4, 3),
               norm=nn.BatchNorm1d(3), act=nn.Tanh(), k=1.0, v=torch.ones(3), options={"k": [1]})  # fmt: skip


EDITS = {
    "scalar": lambda m: setattr(m, "k", 3.0),
    "tensor": lambda m: m.v.mul_(2),
    "nested": lambda m: m.options["k"].insert(0, 4),
    "layer": lambda m: setattr(m, "act", nn.Sigmoid()),
    "eval": lambda m: m.eval(),
    "freeze": lambda m: m.a.weight.requires_grad_(False),
    "hook": lambda m: m.a.register_forward_hook(lambda module, args, y: y * y),
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda module, args: args[0] * args[0]),
    "backward_hook": lambda m: m.act.register_full_backward_hook(lambda module, into, out: (into[0] * 2,)),
    "grad_hook": lambda m: m.a.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1)),
    "data": lambda m: setattr(m.a.weight, "data", m.a.weight.data.sin()),
    "parameter": lambda m: setattr(m.a, "weight", nn.Parameter(m.a.weight.detach().cos())),
    "buffer": lambda m: setattr(m.norm, "running_mean", m.norm.running_mean + 1),
    "class": lambda m: setattr(m.act, "__class__", nn.Sigmoid),
    "__dict__": lambda m: object.__setattr__(m, "__dict__", vars(m) | {"k": 3.0}),
}
