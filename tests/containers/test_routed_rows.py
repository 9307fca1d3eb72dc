"""Routed members of any shape, with the labels on the device."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Headed, Own, convnet, grads, ids, looped, mlp, rand, same_state, score, units
from racing import pair, race, training_step
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc


def layer(forward, **parts):
    return lambda: Own(forward, a=nn.Linear(6, 6), **{name: make() for name, make in parts.items()})


def counted(self, x):
    self.calls += 1
    return self.a(x) * self.calls


def with_counter():
    member = Own(counted, a=nn.Linear(6, 6))
    member.register_buffer("calls", torch.zeros((), dtype=torch.float64))
    return member


# Each takes B x 6 to B x 6.
ROW_WISE = {
    "celu": lambda: nn.Sequential(nn.Linear(6, 6), nn.CELU(0.5)),
    "layer_norm": lambda: nn.LayerNorm(6),
    "gated": layer(lambda s, x: F.silu(s.a(x)) * s.b(x), b=lambda: nn.Linear(6, 6)),
    "softmax": layer(lambda s, x: s.a(x).softmax(-1) + x / x.norm(dim=1, keepdim=True)),
    "pieces": layer(lambda s, x: torch.cat([x[:, 3:], s.a(x).chunk(2, 1)[0].sin()], dim=1)),
    "reshaped": layer(lambda s, x: s.a(x).view(x.size(0), 2, 3).transpose(1, 2).reshape(x.shape[0], -1)),
    "product": layer(lambda s, x: torch.einsum("bi,ij->bj", x, s.a.weight) + x @ s.a.weight.t() + s.a.bias),
    "attention": layer(
        lambda s, x: s.b(*[s.a(x).view(-1, 3, 2)] * 3)[0].flatten(1),
        b=lambda: nn.MultiheadAttention(2, 1, batch_first=True)
    ),
    "conv_norm": layer(
        lambda s, x: s.c(s.b(s.a(x).unflatten(1, (2, 3)))).flatten(1),
        b=lambda: nn.Conv1d(2, 2, 1), c=lambda: nn.BatchNorm1d(2)
    ),
    "counter": with_counter,
}  # fmt: skip
MIXING = {
    "centred": layer(lambda s, x: s.a(x - x.mean(0))),
    "total": layer(lambda s, x: s.a(x) + x.sum()),
    "length": layer(lambda s, x: s.a(x) / len(x)),
    "size": layer(lambda s, x: s.a(x) * x.shape[0] ** 0.5),
    "branch on size": layer(lambda s, x: s.a(x) if x.size(0) < 3 else -s.a(x)),
    "position": layer(lambda s, x: s.a(x) + torch.arange(x.size(0), device=x.device).unsqueeze(1)),
    "first": layer(lambda s, x: s.a(x) - x[0]),
    "flipped": layer(lambda s, x: s.a(x)[:, :].flip(0)),
    "running": layer(lambda s, x: s.a(x).cumsum(-2)),
    "softmax over rows": layer(lambda s, x: s.a(x).t().softmax(-1).t()),
    "gram": layer(lambda s, x: (x @ x.t()).tanh() @ s.a(x)),
    "scrambled": layer(lambda s, x: s.a(x).t().reshape(-1, 6)),
    "sequence": layer(lambda s, x: s.b(x, x, x)[0], b=lambda: nn.MultiheadAttention(6, 1)),
    "channels": layer(lambda s, x: s.b(s.a(x).t()[None])[0].t(), b=lambda: nn.AvgPool1d(3, 1, 1)),
    "whole norm": layer(lambda s, x: F.layer_norm(s.a(x), x.shape)),
}


@pytest.mark.parametrize("name", [*ROW_WISE, *MIXING])
def test_only_members_that_keep_rows_apart_are_padded(name):
    model = orc.Routed([(ROW_WISE | MIXING)[name]().double() for _ in range(4)], execution="fused")
    twin, x, labels = looped(model), rand(14, 6), torch.tensor([0] * 9 + [1, 3, 3, 3, 1])
    assert_close(model(x, labels), twin(x, labels), **TIGHT)
    assert all(("with" not in unit.reason) == (name in ROW_WISE) for unit in units(model))


def labels_for(rng, kind, rows, size):
    weights = torch.arange(1.0, size + 1)[torch.randperm(size)] ** -rng.choice([0, 1, 4])
    if kind == "integer":
        return torch.multinomial(weights, rows, True)
    hot = torch.rand(rows, size) < weights * 0.6
    hot[0, 0] = True
    return hot if kind == "multi_hot" else hot * rand(rows, size)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("seed", range(14))
def test_random_members_over_changing_labels(seed, recorded, device):
    rng = random.Random(seed)
    names = rng.sample(list(ROW_WISE), 2) + rng.sample(list(MIXING), seed % 3 == 0)
    rng.shuffle(names)
    size, rows, kind = (
        rng.randint(2, 9),
        rng.randint(1, 24),
        rng.choice(["integer", "integer", "multi_hot", "weighted"]),
    )
    members = [nn.Sequential(*((ROW_WISE | MIXING)[name]() for name in names)).double() for _ in range(size)]
    model = Headed(orc.Routed(members, overlap=rng.choice(["sum", "mean", "last"]), execution="fused"), 6)
    twin, ours, theirs = pair(model, device, optim.AdamW)
    step, replays = training_step(model, ours), 0
    step = orc.capture(step) if recorded else step
    for _ in range(12):
        race(step, training_step(twin, theirs), lambda: (rand(rows, 6), labels_for(rng, kind, rows, size)), device, 1)
        replays += recorded and step.recorded
    assert bool(replays) == (recorded and seed % 3 > 0), getattr(step, "reason", "")
    assert_close(grads(model), grads(twin), **TIGHT)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False, **TIGHT)
    same_state(model, twin)


MEMBERS = {"chain": mlp, "normed": lambda: nn.Sequential(mlp(), nn.LayerNorm(3).double()), "conv": convnet}


def routed_case(name, device, size=5):
    model = Headed(orc.Routed([MEMBERS[name]() for _ in range(size)], execution="fused"))
    shape = (2, 6, 6) if name == "conv" else (4,)
    return model, *pair(model, device), lambda high=size: (rand(9, *shape), ids(9, high=high))


@pytest.mark.parametrize("name", MEMBERS)
def test_replays_with_new_labels_leave_idle_members_and_their_nans_alone(name, kernel, device):
    model, twin, ours, theirs, batch = routed_case(name, device)
    for net in (model, twin):
        next(net.members[4].parameters()).data.fill_(torch.nan)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: batch(4), device, 12)
    assert step.recorded, step.reason
    assert all(p.grad is None and p not in ours.state for p in model.members[4].parameters())
    same_state(model, twin, equal_nan=True, **TIGHT)


@pytest.mark.parametrize("name", MEMBERS)
def test_one_members_nan_reaches_no_other(name, kernel, device):
    model, twin, _, _, batch = routed_case(name, device)
    x, labels = batch()[0].to(device), torch.tensor([0, 1, 1, 4, 4, 4, 4, 2, 4], device=device)
    x[3] = torch.nan
    for net, wrap in ((model, lambda f: orc.capture(f).eager), (twin, lambda f: f)):
        wrap(lambda net=net: score(net.members(x, labels)).backward())()
    assert all(p.grad.isfinite().all() for i in range(3) for p in model.members[i].parameters())
    assert_close(*(grads(net.members[:4]) for net in (model, twin)), **TIGHT)


@pytest.mark.parametrize("label", [5, -1])
@pytest.mark.parametrize("name", MEMBERS)
def test_a_bad_label_in_a_replay_changes_nothing_and_is_reported_with_its_value(name, label, device):
    model, twin, ours, theirs, batch = routed_case(name, device)
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)
    race(step, eager, batch, device)
    x, labels = (tensor.to(device) for tensor in batch())
    bad = labels.clone()
    bad[2] = label
    with pytest.raises(orc.OrchestratorError, match=f"Label {label} in row 2"):
        for own in (bad, *[labels] * 16):
            step(x, own)
    same_state(model, twin)
    race(step, eager, batch, device, 3)
    assert step.recorded


def test_batch_norm_on_one_row_in_a_replay_names_the_label(device):
    model = orc.Routed([nn.Sequential(*mlp(), nn.BatchNorm1d(3).double()) for _ in range(3)], execution="fused")
    step, x = orc.capture(training_step(model.to(device), orc.optimizer(model, optim.SGD))), rand(4, 4).to(device)
    for _ in range(5):
        step(x, torch.tensor([0, 0, 2, 2], device=device))
    before = copy.deepcopy(model)
    with pytest.raises(orc.OrchestratorError, match="Label 1 has 1 row"):
        step(x, torch.tensor([0, 0, 0, 1], device=device))
        step.flush()
    same_state(model, before)


def scattered(logits):
    top, chosen = logits.softmax(1).topk(2, 1)
    weights = torch.zeros_like(logits).scatter(1, chosen, top)
    return weights / weights.sum(1, keepdim=True)


def masked(logits):
    top, chosen = logits.topk(2, 1)
    return torch.full_like(logits, -torch.inf).scatter_(1, chosen, top).softmax(-1)


@pytest.mark.parametrize(("gate", "slots"), [(scattered, 2), (masked, 2), (torch.relu, 12)])
def test_a_top_k_gate_gets_k_slots_a_row(gate, slots, device, monkeypatch):
    from orchestrator.containers import device_routing

    def spy(*args, seen=(seen := set()), combined=device_routing.combined):
        seen.add(args[1].labels.shape[1])
        return combined(*args)

    monkeypatch.setattr(device_routing, "combined", spy)
    experts = orc.Routed([MEMBERS["normed"]() for _ in range(12)], execution="fused")
    model = Own(lambda s, x: s.experts(x, gate(s.gate(x))), experts=experts, gate=nn.Linear(4, 12))
    twin, ours, theirs = pair(model, device)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (rand(7, 4),), device)
    assert step.recorded and seen == {slots}, step.reason


def test_groups_of_several_kinds_are_routed_on_the_device(kernel, device):
    model = orc.Routed([mlp(4, 6 + i % 2, 3) for i in range(6)], execution="fused")
    twin, ours, theirs = pair(model, device)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (rand(7, 4), ids(7, high=6)), device)
    assert step.recorded and len(units(model)) == 2


@pytest.mark.parametrize("name", ["chain", "normed"])
def test_forces_stay_fused_and_explain_names_the_kernel(name, device):
    def on_forces(net, optimizer):
        def step(x, labels):
            optimizer.zero_grad()
            energy = net(x.requires_grad_(), labels).tanh()
            loss = score(energy) + score(torch.autograd.grad(energy.sum(), x, create_graph=True))
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model, twin, ours, theirs, batch = routed_case(name, device)
    step = orc.capture(on_forces(model, ours))
    race(step, on_forces(twin, theirs), batch, device)
    assert step.recorded, step.reason
    assert orc.explain(model).containers[0].groups[0].reason.startswith("vmap" if name == "normed" else "batched")


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_under_autocast_weights_keep_their_precision(execution):
    model = orc.Routed([nn.Linear(8, 8) for _ in range(4)], execution=execution)
    x, weights = torch.randn(6, 8), torch.rand(6, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x, weights), sum(m(x) * weights[:, i, None] for i, m in enumerate(model)))


@pytest.mark.parametrize(("density", "recorded"), [(0.0, False), (0.75, True)])
def test_a_step_whose_slots_would_be_mostly_unused_is_not_replayed_on_a_cpu(density, recorded):
    model = orc.Routed([nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()) for _ in range(8)])
    step, labels = (
        orc.capture(torch.no_grad()(lambda x, labels: model(x, labels))),
        torch.zeros(64, 8, dtype=torch.bool),
    )
    labels[:, 0], labels[0, :6], labels[:, : int(8 * density)] = True, True, True
    for _ in range(6):
        x = torch.randn(64, 3, 8, 8)
        assert_close(step(x, labels), looped(model)(x, labels))
    assert step.recorded == recorded, step.reason


def test_a_member_with_no_row_gets_zeros_from_a_card_that_leaves_them_unwritten(monkeypatch):
    def leaving_garbage(left, right, offs, real=F.grouped_mm):
        y = real(left, right, offs=offs)
        for member in (offs.diff(prepend=offs[:1] * 0) == 0).nonzero() if right.dim() == 2 else ():
            y[member] = 100
        return y

    monkeypatch.setattr(F, "grouped_mm", leaving_garbage)
    members = [Own(lambda s, x: s.a(x) * s.b(x), a=nn.Linear(8, 8), b=nn.Linear(8, 8)) for _ in range(3)]
    model, x, found = orc.Routed(members, execution="fused").bfloat16(), torch.randn(4, 8).bfloat16(), []
    for net in (model, looped(model)):
        sum(net(x, torch.tensor(labels)).sum() for labels in ([0, 1, 0, 1], [0, 2, 2, 1])).backward()
        found.append(grads(net))
    assert "grouped product" in units(model)[0].reason
    assert_close(*found, rtol=0.05, atol=0.05)
