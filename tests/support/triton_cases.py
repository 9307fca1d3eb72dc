"""The Triton kernels against the loop. test_triton.py runs this in Triton's interpreter, and the GPU tests on a GPU."""

import random
from itertools import pairwise

import torch
from helpers import Headed, grads, ids, looped, score, units
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.kernels import triton_kernel

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def check(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths, size, rows = (
        [*rng.choices([1, 5, 16, 19, 70], k=rng.randint(1, 3)), 3],
        rng.randint(2, 3),
        rng.choice([3, 37]),
    )

    def member():
        same, layers = random.Random(seed), []
        for a, b in pairwise(widths):
            layers += [nn.Linear(a, b, same.random() < 0.7), same.choice([nn.ReLU, nn.ReLU, nn.SiLU, nn.Identity])()]
        for parameter in nn.Sequential(*layers[2:]).parameters():
            parameter.requires_grad_(same.random() < 0.8)
        return nn.Sequential(*layers)

    kind = [orc.Routed, orc.Ensemble, orc.Routed, orc.Split][seed % 4]
    model = Headed(kind([member() for _ in range(size)])).float().to(device)
    twin, rates = looped(model), [0.01 * (i + 1) for i in range(size)]
    optimizer, options = rng.choice([torch.optim.Adam, torch.optim.AdamW]), {"eps": 1e-2, "weight_decay": 0.1}
    ours = orc.optimizer(model, optimizer, lr=orc.per_member(rates, default=0.01), **options)
    groups = [{"params": m.parameters(), "lr": lr} for m, lr in zip([*twin.members, twin.head], [*rates, 0.01])]

    def stepping(net, own):
        def step(x, *labels):
            own.zero_grad()
            y = net(x.requires_grad_(), *labels)
            (score(y) / y.numel()).backward()
            own.step()
            return y.detach(), x.grad

        return step

    step, eager = orc.capture(stepping(model, ours)), stepping(twin, optimizer(groups, **options))
    replays = 0
    for n in range(8):
        args = [torch.randn(*[size] * (kind is orc.Split), rows, widths[0])]
        if kind is orc.Routed:
            args.append(
                ids(rows, high=size - n % 2) if seed % 4 else torch.eye(size)[ids(rows, high=size)] * (ids(rows, 1) > 1)
            )
            args[1][0] = args[1][0] if seed % 4 else torch.ones(size)
        assert_close(step(*(t.to(device) for t in args)), eager(*(t.to(device, copy=True) for t in args)), **CLOSE)
        replays += step.recorded
    assert replays, step.reason
    assert "Triton" in units(model.members)[0].reason and triton_kernel.adam_works(next(model.parameters()).device)
    assert_close((grads(model), model.state_dict()), (grads(twin), twin.state_dict()), **CLOSE)


if __name__ == "__main__":
    for seed in range(8):
        check(seed, "cpu")
    print("all match")
