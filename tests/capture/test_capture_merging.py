"""Operators that a replay merges give the bits of the separate ones."""

import copy

import pytest
import torch
from helpers import Own, mlp, rand

import orchestrator as orc


def node_count(step):
    assert step.recorded, step.reason
    return len(next(iter(step._signatures.values())).replayers[0].nodes)


def edited_copy(parts):
    parts = [part.clone() for part in parts]
    parts[2].add_(1)
    return torch.stack(parts)


def edited_source(parts):
    copies = [part.clone() for part in parts]
    parts[2].add_(1)
    return torch.stack(copies)


JOINS = [
    *(lambda parts, d=d, join=join: join(parts, d) for join in (torch.cat, torch.stack) for d in (0, 1, -1)),
    lambda parts: torch.cat([part.clone().T for part in parts], 1),
    lambda parts: torch.stack([part.clone()[1:, 0] for part in parts], 1),
    lambda parts: torch.cat([part.view(1, 3, 2, 2).permute(0, 3, 1, 2) for part in parts], 1),
    lambda parts: torch.stack([part.clone() for part in parts[::-1]]),
    lambda parts: torch.stack([parts[n] for n in (0, 1, 2, 4)]),
    lambda parts: torch.cat([*parts[:-1], parts[-1][:1]]),
    lambda parts: torch.cat([*parts, parts[0][:0]]),
    lambda parts: torch.stack([part.clone().view(torch.int32) for part in parts]),
    edited_copy,
    edited_source,
]


@pytest.mark.parametrize("n", range(len(JOINS)))
def test_joins(n, device):
    def function(x):
        return JOINS[n]((x * 2)[1:].unbind())

    step = orc.capture(function)
    for _ in range(5):
        x = rand(7, 3, 4).to(device)
        ours, theirs = step(x), function(x)
        assert torch.equal(ours, theirs)
        assert ours.stride() == theirs.stride()
    assert node_count(step) <= (4 if n < 9 else 9)


AVERAGES = {
    "in place": lambda old, new, rate: old.data.mul_(0.9).add_(new.data, alpha=0.1),
    "lerp": lambda old, new, rate: old.lerp_(new, 0.3),
    "copy": lambda old, new, rate: old.data.copy_(0.1 * new.data + (1 - 0.1) * old.data),
    "a tensor's rate": lambda old, new, rate: old.add_((new - old) * rate),
    "both ways": lambda old, new, rate: (old.lerp_(new, 0.3), new.sub_(old, alpha=0.2)),
}


def averaging(size, device, dtype, average, pair=lambda olds, news: zip(olds, news, strict=True)):
    torch.manual_seed(0)
    models = [orc.Ensemble([mlp(4, 7, 7, 7, 3) for _ in range(size)]) for _ in range(2)]
    both = Own(lambda s, x: s.old(x) + s.new(x), old=models[0].requires_grad_(False), new=models[1]).to(device, dtype)
    both.register_buffer("rate", torch.tensor(0.25, device=device, dtype=dtype))

    @torch.no_grad()
    def function(model, x):
        output = model(x)
        pairs = pair(list(model.old.parameters()), list(model.new.parameters()))
        kept = [average(old, new, model.rate) for old, new in pairs]
        return output, kept[-1][0].detach() if isinstance(kept[-1], tuple) else kept[-1].detach()

    twin, step = copy.deepcopy(both), orc.capture(function)
    for _ in range(7):
        x = rand(5, 4).to(device, dtype)
        torch.testing.assert_close(step(both, x), function(twin, x), rtol=0, atol=0)
    assert all(map(torch.equal, both.parameters(), twin.parameters()))
    return node_count(step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_by_hand_takes_operators_for_one_member(name, dtype, device):
    assert averaging(4, device, dtype, AVERAGES[name]) >= averaging(9, device, dtype, AVERAGES[name])


def test_averages_that_depend_on_their_order_or_are_kept():
    averaging(5, "cpu", torch.float32, AVERAGES["lerp"], lambda olds, news: zip(news[8:], news, strict=False))
    averaging(5, "cpu", torch.float32, lambda old, new, rate: old * 2 + new)
    averaging(5, "cpu", torch.float32, lambda old, new, rate: (rate.mul_(0.99), old.mul_(rate))[1])
    averaging(5, "cpu", torch.float32, lambda old, new, rate: old[1:].add_(old[:-1] * 0.5))
