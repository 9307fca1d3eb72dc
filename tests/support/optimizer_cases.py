"""Optimisers, and a run that tries what people do with them."""

from helpers import Headed, ids, mlp, rand, same_state, score
from torch import nn, optim

import orchestrator as orc


class Normalised(optim.SGD):
    """Couples all parameters, so it can be neither stacked nor divided among workers."""

    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


KINDS = [
    (optim.SGD, {"lr": 0.01}),
    (optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"amsgrad": True}),
    (optim.Adam, {"fused": True}),
    (optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.9)}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    *((kind, {"lr": 0.01}) for kind in (optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta, optim.ASGD)),
    *((kind, {"lr": 0.01}) for kind in (optim.Rprop, optim.Adafactor, Normalised)),
]


def ensemble():
    return Headed(orc.Ensemble([mlp() for _ in range(4)], merge="mean")), lambda: (rand(5, 4),)


def routed():
    return Headed(orc.Routed([mlp() for _ in range(4)])), lambda: (rand(3, 4), ids(3, high=4))


def drive(pairs, batch, steps=6, between=lambda net, opt: None):
    for _ in range(steps):
        args = batch()
        for net, opt, *schedulers in pairs:
            opt.zero_grad()
            score(net(*args)).backward()
            between(net, opt)
            opt.step()
            for scheduler in schedulers:
                scheduler.step()
    same_state(pairs[0][0], pairs[1][0])
