"""What routers give: indices with weights, a padding label, and gates with several leading axes."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Own, grads, ids, looped, mlp, rand, score, units
from racing import pair, race, training_step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc
from orchestrator.kernels import grouped
from orchestrator.watch import recording


def gated(width=8, bias=True):
    layers = {name: nn.Linear(width, width, bias=bias) for name in ("gate", "up", "down")}
    return Own(lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)), **layers)


MEMBERS = {
    "gated": gated,
    "chain": lambda: mlp(8, 5, 8),
    "normed": lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).double(),
    "twice": lambda: Own(lambda s, x: x + s.a(F.normalize(s.a(x), dim=-1)), a=nn.Linear(8, 8), unused=nn.Linear(2, 2)),
    "tokens": lambda: Own(lambda s, x: s.a(x.view(-1, 2, 4)).softmax(1).flatten(1), a=nn.Linear(4, 4)),
    "checkpointed": lambda: Own(lambda s, x: x * checkpoint(s.a, x, use_reentrant=False), a=nn.Linear(8, 8)),
}


def by_definition(members, x, labels, weights, overlap):
    rows = []
    for row, own, factors in zip(x, labels.tolist(), weights):
        slots = [(i, w) for i, w in zip(own, factors) if i != -1]
        slots = [(i, w * (overlap != "last" or i == max(own))) for i, w in slots]  # all are called
        total = sum((w * members[i](row[None])[0] for i, w in slots), torch.zeros_like(row))
        rows.append(total / max(1, len(slots)) if overlap == "mean" else total)
    return torch.stack(rows)


@pytest.mark.parametrize("execution", ["fused", "loop"])
@pytest.mark.parametrize("seed", range(18))
def test_top_k_is_the_weighted_sum(seed, execution, kernel):
    rng, name = random.Random(seed), list(MEMBERS)[seed % len(MEMBERS)]
    size, rows, top, overlap = (
        rng.randint(2, 9),
        rng.randint(2, 12),
        rng.randint(1, 3),
        ("sum", "mean", "last")[seed // 6],
    )
    members = [MEMBERS[name]() for _ in range(size)]
    model = orc.Routed(copy.deepcopy(members), overlap=overlap, ignore_label=-1, execution=execution)
    labels, x, weights = torch.randint(-1, size, (rows, top)), rand(rows, 8), rand(rows, top)
    labels[0, 0], labels[1], weights[0, 0] = 0, -1, 0  # a weight of zero still gets its gradient
    weights[labels == -1], x[1] = torch.nan, torch.nan
    found = []
    for net, call in ((model, lambda x, w: model(x, labels, weights=w)), (nn.ModuleList(members), None)):
        given = x.clone().requires_grad_(), weights.clone().requires_grad_()
        y = call(*given) if call else by_definition(members, given[0], labels, given[1], overlap)
        score(y).backward()
        found.append((y, [tensor.grad for tensor in given], grads(net)))
    assert_close(*found, **TIGHT)


def block(member, form, size=6, **options):
    def forward(self, x, real):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        if form == "gates":
            return self.experts(x, torch.zeros_like(self.router(x)).scatter(-1, chosen, weights))
        chosen = chosen.masked_fill(~real[..., None], size) if form == "padded" else chosen
        return self.experts(x, chosen, weights=weights)

    ignored = size if form == "padded" else None
    experts = orc.Routed([member() for _ in range(size)], ignore_label=ignored, execution="fused", **options)
    return Own(forward, router=nn.Linear(8, size), experts=experts)


def tokens():
    return rand(3, 5, 8), torch.rand(3, 5) < 0.7


@pytest.mark.parametrize("form", ["indices", "padded", "gates"])
@pytest.mark.parametrize("name", ["gated", "chain", "normed", "twice"])
def test_a_block_on_batch_and_time_is_recorded(name, form, device):
    model = block(MEMBERS[name], form)
    twin, ours, theirs = pair(model, device)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), tokens, device)
    assert step.recorded, step.reason


@pytest.mark.parametrize("form", ["indices", "padded"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_gated_experts_are_not_padded(precision, form, kernel, device, monkeypatch):
    if form == "padded":  # as large layers run, on a processor that has products in bfloat16
        monkeypatch.setattr(grouped, "_EMULATES_HALVES", False)
        monkeypatch.setattr(grouped, "_SMALL_LAYER", 0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = block(gated, form).to(device, dtype)
    twin, (x, real), found = looped(model), tokens(), []
    for net in (model, twin):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            y = net(own := x.to(device, dtype).requires_grad_(), real.to(device))
        y.sum().backward()
        found.append((y, own.grad, grads(net)))
    assert_close(*found, **{"rtol": 1e-4, "atol": 1e-5} if precision == "float32" else {"rtol": 0.05, "atol": 0.05})
    assert all(unit.reason.endswith("own rows") for unit in units(model.experts))


@pytest.mark.parametrize("form", ["indices", "padded"])
def test_second_derivatives_pass_through_grouped_products(form, kernel):
    model, (x, real), found = block(gated, form).float(), tokens(), []
    for net in (model, looped(model)):
        step = lambda x, net=net: torch.autograd.grad(net(x, real).sum(), x, create_graph=True)[0]  # noqa: E731
        with recording.as_captured():
            step(x.float().requires_grad_()).square().sum().backward()
        found.append(grads(net))
    assert_close(*found, rtol=1e-4, atol=1e-6)
    assert "own rows" in units(model.experts)[0].reason


def test_two_calls_and_two_backwards_add_up(kernel):
    model, batches, found = block(gated, "indices").float(), [tokens() for _ in range(3)], []
    for net in (model, looped(model)):
        losses = [score(net(x.float(), real)) for x, real in batches]
        (losses[0] + losses[1]).backward(retain_graph=True)
        (losses[1] + losses[2]).backward()
        found.append(grads(net))
    assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_padding_label_leaves_rows_and_members_out():
    model = orc.Routed([gated() for _ in range(3)], ignore_label=-100)
    y = model(x := rand(4, 8), [2, -100, 2, -100])
    assert_close(y, model[2](x) * torch.tensor([[1], [0], [1], [0]]), **TIGHT)
    y.sum().backward()
    assert model[0].up.weight.grad is None and model[:2].ignore_label == -100
    assert not model(x, [-100] * 4).any()


@pytest.mark.parametrize("overlap", ["sum", "mean", "last"])
def test_export_takes_them_too(overlap):
    model, (x, real) = block(gated, "padded", overlap=overlap).eval(), tokens()
    assert_close(torch.export.export(model, tokens()).module()(x, real), model(x, real), **TIGHT)


@pytest.mark.parametrize(
    ("shape", "labels", "weights", "message"),
    [
        ((2, 4, 8), torch.tensor([[0, 3, 2, 1]] * 2), None, "one for each token, or weights"),
        ((2, 5, 8), ids(2, 5, high=4), None, "flatten the batch and time"),
        ((2, 5, 8), ids(2, 5, high=4), rand(2, 5), "one for each token or the top 5"),
        ((2, 5, 3, 8), ids(2, 5, high=4), rand(2, 5), "one for each token or the top 5"),
        ((2, 5, 8), ids(2, 5, 4, high=4), None, "indices or their gates"),
        ((2, 5, 8), rand(2, 3, 4), None, r"must begin with \(2, 3\)"),
        ((6, 8), ids(6, 2, high=4), None, "weights="),
        ((6, 8), ids(6, 2, high=4), rand(6, 3), "of the weights' shape"),
        ((6, 8), rand(6, 2), ids(6, 2), "must be integers"),
        ((6, 8), torch.full((6, 2), -1), rand(6, 2), "ignore_label"),
    ],
)
def test_unclear_labels_are_refused(shape, labels, weights, message):
    with pytest.raises(orc.OrchestratorError, match=message):
        orc.Routed([gated() for _ in range(4)])(rand(*shape), labels, weights=weights)


def test_padding_that_no_member_could_take_is_still_recorded():
    model = orc.Routed(
        [nn.Sequential(nn.Embedding(7, 3), nn.LayerNorm(3)).double() for _ in range(4)],
        ignore_label=-1,
        execution="fused",
    )
    twin, ours, theirs = pair(model, "cpu")
    step = orc.capture(training_step(model, ours))
    padding = torch.arange(12) < 9
    race(
        step,
        training_step(twin, theirs),
        lambda: (ids(12, 2).masked_fill(padding[:, None], -100), ids(12, high=4).masked_fill(padding, -1)),
        "cpu",
        12,
    )
    assert step.recorded, step.reason


def test_integer_one_hot_labels_stay_gates_for_sequences_of_any_length():
    model, x, labels = orc.Routed([gated() for _ in range(4)]), rand(6, 4, 8), ids(6, high=4)
    assert_close(model(x, F.one_hot(labels, 4)), model(x, labels), **TIGHT)
