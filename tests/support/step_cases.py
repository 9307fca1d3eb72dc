"""Ways of writing a training step."""

import torch
from helpers import TIGHT, grads, rand, same_state, score
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc


def penalty(net, x):
    (score(net(x)) + sum(p.square().sum() for p in net.parameters())).backward()


def accumulate(net, x):
    score(net(x)).backward()
    score(net(x * 2)).backward()


def twice_then_backward(net, x):
    first = net(x)
    with torch.no_grad():
        net(x * 3)
    score(first * net(x * 2)).backward()


def retained(net, x):
    y = net(x)
    y.sum().backward(retain_graph=True)
    score(y).backward()


def input_gradient_first(net, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(score(net(x)), x)
    score(net(x + slope)).backward()


def edit_gradients(net, x):
    score(net(x)).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    for p in list(net.parameters())[::3]:
        p.grad.data = p.grad.data * 2


def checkpointed(net, x):
    score(checkpoint(net, x, use_reentrant=False)).backward()
    score(checkpoint(net, x.clone().requires_grad_(), use_reentrant=True)).backward()


STEPS = [penalty, accumulate, twice_then_backward, retained, input_gradient_first, edit_gradients, checkpointed]


def run_steps(model, twin, step, zero, always=False):
    optimizers = orc.optimizer(model, torch.optim.Adam, lr=0.01), torch.optim.Adam(twin.parameters(), lr=0.01)
    for n in range(14):  # plain steps in between, so that `step` also finds the stack parked
        x, unusual = rand(5, 4), always or n in (0, 5, 6, 13)
        for net, optimizer in zip((model, twin), optimizers):
            zero(net, optimizer) if unusual else optimizer.zero_grad()
            step(net, x) if unusual else score(net(x)).backward()
            optimizer.step()
    assert_close(grads(model), grads(twin), **TIGHT)
    same_state(model, twin)


ZEROS = [lambda net, opt: opt.zero_grad(), lambda net, opt: net.zero_grad(), lambda net, opt: opt.zero_grad(False)]
