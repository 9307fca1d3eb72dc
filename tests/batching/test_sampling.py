"""Members that draw random numbers: in containers, under `orc.for_each`, and with `seeds`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Own, rand, units
from torch import distributions, nn, optim
from torch.testing import assert_close

import orchestrator as orc

# Each turns a B x 6 tensor into a random one.
DRAWS = {
    "randn_like": lambda h: h + torch.randn_like(h),
    "rand": lambda h: h * torch.rand(h.shape, dtype=h.dtype, device=h.device),
    "randint": lambda h: h + torch.randint(1, 9, h.shape, device=h.device),
    "randint_like": lambda h: h + torch.randint_like(h, 9),
    "randperm": lambda h: h[torch.randperm(len(h), device=h.device)],
    "rsample": lambda h: distributions.Normal(h, 1.0, validate_args=False).rsample(),
    "sample": lambda h: h * distributions.Normal(h, h.exp(), validate_args=False).sample(),
    "Categorical": lambda h: h * distributions.Categorical(logits=h, validate_args=False).sample()[:, None],
    "Bernoulli": lambda h: h * distributions.Bernoulli(logits=h, validate_args=False).sample(),
    "bernoulli_": lambda h: h * h.new_empty(len(h), 1).bernoulli_(0.6),
    "uniform_": lambda h: h + torch.empty_like(h.T).uniform_(-1, 1).T,
    "gumbel_softmax": lambda h: F.gumbel_softmax(h, tau=0.5),
    "hard gumbel_softmax": lambda h: F.gumbel_softmax(h, hard=True),
    "dropout": lambda h: F.dropout(h, 0.3),
    "dropout1d": lambda h: F.dropout1d(h.view(-1, 3, 2), 0.3).flatten(1),
}
OTHERS = {
    "Gamma": lambda h: distributions.Gamma(h.exp() + 1, 1.0).rsample(),
    "initialisers": lambda h: h + nn.init.orthogonal_(torch.empty_like(h)) * nn.init.kaiming_uniform_(h.detach() * 1),
    "zeros": lambda h: h + torch.zeros(h.shape, dtype=h.dtype).normal_(),
    "images": lambda h: F.dropout(F.conv2d(h.view(-1, 1, 2, 3), h[:2, :4].view(2, 1, 2, 2)), 0.5).flatten(1),
}
LOOPED = {"rrelu": lambda h: F.rrelu(h, training=True), "alpha_dropout": lambda h: F.alpha_dropout(h, 0.3, True)}


def member(name):
    return Own(lambda self, x: (DRAWS | OTHERS | LOOPED)[self.name](self.layer(x)), layer=nn.Linear(4, 6), name=name)


def all_differ(outputs):
    return len({tuple(output.flatten().tolist()) for output in outputs}) == len(outputs)


@pytest.mark.parametrize("name", DRAWS)
def test_a_container_fuses_them_and_each_member_draws_for_itself(name, device):
    one, x = member(name).to(device), rand(40, 4).to(device)
    model = orc.Ensemble([copy.deepcopy(one) for _ in range(50)])
    ours = torch.cat([model(x) for _ in range(4)])
    assert [unit.execution for unit in units(model)] == ["fused"], units(model)
    theirs = torch.stack([one(x) for _ in range(200)])
    assert all_differ(ours)
    errors = (ours.mean(0) - theirs.mean(0)) / ((ours.var(0) + theirs.var(0)) / 200 + 1e-12).sqrt()
    assert errors.abs().max() < 5 and ours.var(0).mean().item() == pytest.approx(theirs.var(0).mean().item(), rel=0.15)
    ours.square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("name", DRAWS | OTHERS)
def test_without_seeds_each_member_draws_for_itself(name):
    one, function = member(name), orc.for_each(lambda net, x: net(x), in_dims=(0, None))
    assert all_differ(function(orc.Split([copy.deepcopy(one) for _ in range(4)]), rand(40, 4)))
    assert function.fused, function.reason


def update(net, optimizer, x):
    output = net(x + torch.randn(4, dtype=x.dtype, device=x.device))
    optimizer.zero_grad()
    output.sin().mean().backward()
    optimizer.step()
    return output.detach()


def together(nets, x, seeds, calls=6, capture=False, execution="auto"):
    nets = orc.Split(copy.deepcopy(nets), execution=execution)
    optimizer, function = orc.optimizer(nets, optim.SGD, lr=0.1), orc.for_each(update, seeds=seeds)
    function = orc.capture(function) if capture else function
    return torch.stack([function(nets, optimizer, x) for _ in range(calls)], 1), function


def alone(net, x, seed, calls=6):
    net = copy.deepcopy(net)
    optimizer = optim.SGD(net.parameters(), lr=0.1)
    torch.manual_seed(seed)
    return torch.stack([update(net, optimizer, x) for _ in range(calls)])


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("name", DRAWS | OTHERS | LOOPED)
def test_with_seeds_each_member_repeats_its_solo_run(name, capture):
    nets, x, seeds = [member(name) for _ in range(3)], rand(3, 20, 4), [7, 0, 2**40]
    before = torch.get_rng_state()
    ours, function = together(nets, x, seeds, capture=capture)
    assert torch.equal(torch.get_rng_state(), before)
    assert function.fused == (name not in LOOPED) and (function.reason is None) == function.fused, function.reason
    assert_close(ours, torch.stack(list(map(alone, nets, x, seeds))), **TIGHT)


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "captured"])
def test_removing_other_members_changes_nothing(capture, device):
    def make(rate):
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(rate), nn.Linear(8, 4), member("Categorical"))

    nets, x = [make(rate).double().to(device) for rate in (0.5, 0, 0.2, 0.3)], rand(4, 20, 4).to(device)
    everyone, function = together(nets, x, range(4), capture=capture)
    assert function.reason is None, function.reason
    for kept in ([2], [3, 1]):
        assert_close(together([nets[i] for i in kept], x[kept], kept, capture=capture)[0], everyone[kept], **TIGHT)
    if device == "cpu":
        assert_close(together(nets, x, range(4), execution="loop")[0], everyone, **TIGHT)


def test_functions_that_are_given_the_same_generators_share_the_streams():
    generators, nets = (
        [torch.Generator().manual_seed(seed) for seed in (1, 2)],
        orc.Split([member("rand"), member("rand")]),
    )
    first = orc.for_each(lambda net: torch.randn(20), seeds=generators)
    second = orc.for_each(lambda net: torch.rand(3) * torch.rand(()).item(), seeds=generators)
    ours = [function(nets)[1] for function in (first, second, first)]
    torch.manual_seed(2)
    assert_close(ours, [function.__wrapped__(None) for function in (first, second, first)])
    assert first.fused and not second.fused
