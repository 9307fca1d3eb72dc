"""The Triton kernels against the loop. test_triton.py runs this in Triton's interpreter, and the GPU tests on a GPU."""

import random
from itertools import pairwise

import torch
from helpers import Headed, grads, ids, looped, score, units
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.kernels import triton_kernel

ACTIVATIONS = [nn.ReLU, nn.ReLU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.Identity]
BAD_VALUES = [(7, False), (33, True), (70, True)]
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
            layers += [nn.Linear(a, b, same.random() < 0.7), same.choice(ACTIVATIONS)()]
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
    on_cublas = max(widths) > 64 and kind is not orc.Routed
    assert ("Triton" in units(model.members)[0].reason) != on_cublas
    assert triton_kernel.adam_works(next(model.parameters()).device)
    assert_close((grads(model), model.state_dict()), (grads(twin), twin.state_dict()), **CLOSE)


def check_bad_values(width, routed, device):
    """Member 0 has a NaN, member 1 an infinite input, and if they are routed member 2 has no row."""
    torch.manual_seed(0)
    members = [
        nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 2)) for _ in range(4)
    ]
    members[0][2].weight.data[1, 1] = torch.nan
    model = (orc.Routed if routed else orc.Split)(members).to(device)
    x, labels = torch.randn(4, 35, 3, device=device), torch.tensor([0, 1, 3, 3], device=device).repeat_interleave(35)
    x[1, 0, 0], x[3, :5] = torch.inf, 1e-4 * x[3, :5]
    found = []
    for net in (model, looped(model)):
        own = (x.flatten(0, 1) if routed else x).clone().requires_grad_()
        y = net(own, *[labels] * routed)
        y.sum().backward()
        found.append((y, own.grad, grads(net)))
    assert "Triton" in units(model)[0].reason
    assert_close(*found, equal_nan=True, **CLOSE)


def check_sort(device):
    for count, members in ((1, 1), (1024, 3), (2500, 40)):
        labels = torch.randint(members + 1, (count,), device=device)
        assert_close(triton_kernel._counted(labels, members), triton_kernel._sorted(labels, members))


if __name__ == "__main__":
    for seed in range(8):
        check(seed, "cpu")
    for case in BAD_VALUES:
        check_bad_values(*case, "cpu")
    check_sort("cpu")
    print("all match")
