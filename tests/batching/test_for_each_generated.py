"""Random steps, with random things done between their calls, against the plain loop. STEPS sets how many."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Own, mlp, rand
from populations import Population
from torch import nn, optim

import orchestrator as orc

BODIES = [
    lambda width: mlp(4, width, 3),
    lambda width: mlp(4, width, width, 3, activation=nn.Tanh),
    lambda width: nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, 3)),
    lambda width: nn.Sequential(nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Linear(width, 3)),
    lambda width: Own(lambda s, x: s.b(s.a(x).sin()) + x[:, :3], a=nn.Linear(4, width), b=nn.Linear(width, 3)),
]
OPTIMIZERS = [
    (optim.Adam, {"eps": 1e-3}),
    (optim.AdamW, {"eps": 1e-3, "amsgrad": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.RMSprop, {"eps": 1e-3}),
    (optim.Adagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}),
]


def existing_grads(net):
    return [p.grad for p in net.parameters() if p.grad is not None]


def by_autograd_grad(net, target, optimizers, x, number):
    parameters = list(net.second.parameters())
    for parameter, grad in zip(parameters, torch.autograd.grad(net.second(x).tanh().mean(), parameters)):
        parameter.grad = grad.clone()


@torch.no_grad()
def follow(net, target, optimizers, x, number):
    for old, new in zip(target.parameters(), net.parameters()):
        old.lerp_(new, number)


def while_frozen(net, target, optimizers, x, number):
    net.first.requires_grad_(False)
    (net.first(x) * net.second(x)).tanh().mean().backward()
    net.first.requires_grad_(True)


def branch(net, target, optimizers, x, number):
    if x.sum() > 0:
        optimizers[0].step()


# Each takes the function's arguments, and returns a tensor or None.
STATEMENTS = [
    *[lambda net, target, opts, x, a: (a * (net.first(x) + net.second(x)).tanh()).mean().backward()] * 3,
    *[lambda net, target, opts, x, a: F.mse_loss(net.first(x), target.second(x).detach().tanh()).backward()] * 2,
    *[lambda net, target, opts, x, a: opts[0].step()] * 3,
    *[lambda net, target, opts, x, a: opts[-1].step()] * 2,
    lambda net, target, opts, x, a: opts[0].zero_grad(),
    lambda net, target, opts, x, a: opts[-1].zero_grad(set_to_none=False),
    lambda net, target, opts, x, a: net.zero_grad(),
    lambda net, target, opts, x, a: net.second.zero_grad(),
    lambda net, target, opts, x, a: nn.utils.clip_grad_norm_(net.parameters(), a).double(),
    lambda net, target, opts, x, a: sum((grad.mul_(1 - a).sum() for grad in existing_grads(net)), x.sum()),
    lambda net, target, opts, x, a: sum((grad.sum() for grad in existing_grads(net)), x.sum()),
    lambda net, target, opts, x, a: net.first(x).detach(),
    lambda net, target, opts, x, a: x.mul_(1 - a).sum(),
    lambda net, target, opts, x, a: net.eval() and None,
    lambda net, target, opts, x, a: net.train() and None,
    lambda net, target, opts, x, a: target.load_state_dict(net.state_dict()) and None,
    by_autograd_grad,
    follow,
    while_frozen,
]


def between_calls(chance, population, nets, optimizers):
    twins, size = population.twins[id(nets)], len(nets)
    i, optimizer = chance.randrange(size), chance.choice(optimizers)
    own = population.twins[id(optimizer)]
    match chance.randrange(14):
        case 0:
            optimizer.zero_grad()
            for one in own:
                one.zero_grad()
        case 1:
            optimizer.step()
            for one in own:
                one.step()
        case 2:
            x = rand(size, 5, 4)
            nets(x).tanh().sum().backward()
            for twin, rows in zip(twins, x):
                twin(rows).tanh().sum().backward()
        case 3:
            x = rand(5, 4)
            nets[i](x).tanh().sum().backward(), twins[i](x).tanh().sum().backward()
        case 4:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        case 5:
            optimizer.reset([i])
            own[i].state.clear()
            if type(own[i]) is optim.Adagrad:  # it makes its state when it is built
                own[i].state.update(optim.Adagrad(own[i].param_groups[0]["params"], **own[i].defaults).state)
        case 6:
            for group in (group for one in (optimizer, *own) for group in one.param_groups):
                group["lr"] *= 0.5
        case 7:
            population.check()


@pytest.mark.parametrize("seed", range(int(os.environ.get("STEPS", 30))))
def test_a_random_step(seed):
    chance, population = random.Random(seed), Population()
    torch.manual_seed(seed)
    size, bodies = chance.randint(1, 5), chance.choices(BODIES, k=2)
    widths = chance.choices([5, 6][: chance.randint(1, 2)], k=size)

    def make(width):
        return Own(lambda s, x: s.first(x) - s.second(x), first=bodies[0](width), second=bodies[1](width))

    nets, targets = (population.members(list(map(make, widths))) for _ in range(2))
    picks = chance.choice([[nn.Module.parameters], [lambda n: n.first.parameters(), lambda n: n.second.parameters()]])
    optimizers = []
    for pick in picks:
        kind, options = chance.choice(OPTIMIZERS)
        rate = chance.choice([0.01, orc.per_member([0.01 * (i + 1) for i in range(size)])])
        optimizers.append(population.optimizer(nets, kind=kind, pick=pick, lr=rate, **options))
    population.twins[id(optimizers)] = list(zip(*(population.twins[id(one)] for one in optimizers)))
    statements = chance.choices(STATEMENTS, k=chance.randint(2, 8)) + [branch] * (branches := chance.random() < 0.1)

    def function(*args):
        return [statement(*args[:-1]) for statement in (statements if args[-1] else statements[::2])]

    batched = orc.capture(orc.for_each(function)) if chance.random() < 0.4 else orc.for_each(function)
    number = chance.choice([0.3, orc.per_member([0.1 * (i + 1) for i in range(size)])])
    quiet, period = chance.random() < 0.4, chance.choice([2, 8, 99])
    for call in range(12):
        population.run(
            function, batched, nets, targets, optimizers, rand(size, 5, 4), number, call % period != period - 1
        )
        if call == 0 and len(set(widths)) == 1:
            assert batched.fused != branches, batched.reason
        if not quiet:
            between_calls(chance, population, nets, optimizers)
    population.check()
