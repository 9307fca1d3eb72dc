"""Routed against a loop written out by hand, and against the reference loop over training."""

import copy

import numpy as np
import pytest
import torch
from helpers import TIGHT, ZOO, Own, convnet, ids, looped, mlp, rand, score, train_both, units
from routed_cases import LABELS, M, labels_of, routed_case
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.containers import ragged


@pytest.mark.parametrize(("kind", "overlap"), LABELS)
@pytest.mark.parametrize(("member", "execution"), [("mlp", "fused"), ("conv", "auto"), ("conv", "fused")])
def test_fifty_adam_steps(member, execution, kind, overlap):
    model, batch = routed_case(member, kind, overlap, execution)
    train_both(model, looped(model), batch, steps=50, look=overlap == "mean" or (kind, member) == ("integer", "conv"))


@pytest.mark.parametrize(("kind", "overlap"), LABELS)
def test_fifty_adam_steps_in_blocks(kind, overlap, no_compiler):
    test_fifty_adam_steps("mlp", "fused", kind, overlap)


@pytest.mark.parametrize("execution", ["loop", "auto"])
@pytest.mark.parametrize("overlap", ["sum", "mean", "last"])
def test_overlaps_mean_what_they_say(overlap, execution):
    members, x = [mlp() for _ in range(3)], rand(3, 4)
    labels = torch.tensor([[2.0, 0, 0.5], [0, 0, 0], [0, 1, 0]]).double()
    a, b = 2 * members[0](x[0]), 0.5 * members[2](x[0])
    expected = torch.stack([{"sum": a + b, "mean": (a + b) / 2, "last": b}[overlap], a * 0, members[1](x[2])])
    assert_close(orc.Routed(members, overlap=overlap, execution=execution)(x, labels), expected, **TIGHT)


@pytest.mark.parametrize("name", ["own_mlp", "residual", "across_rows", "layer_norm", "mlp_3d", "mlp_activations"])
def test_other_members_in_a_mixed_list(name, kernel):
    make, arguments = ZOO[name]
    model = orc.Routed([make() for _ in range(12)], execution="fused")
    shape = arguments()[0].shape[1:]
    twin = looped(model)
    train_both(model, twin, lambda: (rand(20, *shape, grad=True), ids(20, high=12)))
    for net in (model, twin):
        net.execution = "auto" if net is model else "loop"
        net[3].tag = net[8].tag = net[5].other = 1
    train_both(model, twin, lambda: (rand(20, *shape, grad=True), ids(20, high=12)))


def test_more_inputs_and_tuple_outputs():
    model = orc.Routed([Own(lambda s, x, k: (s.a(x) * k, k), a=nn.Linear(4, 3)) for _ in range(M)], execution="fused")
    train_both(model, looped(model), lambda: (rand(9, 4), labels_of("weighted", 9), rand(9, 1, grad=True)))


@pytest.mark.parametrize("size", range(1, 11))
def test_every_block_size_gives_the_loops_result(size, monkeypatch, no_compiler):
    monkeypatch.setattr(ragged, "_block_size", lambda *_, **__: size)
    model, batch = routed_case("mlp", "integer", "sum", "fused")
    train_both(model, looped(model), batch)


@pytest.mark.parametrize("skew", [0, 1, 3, 50])
def test_padding_follows_the_rows_whatever_the_skew(skew):
    weights = 1 / np.arange(1, 1001.0) ** skew
    counts = np.random.default_rng(0).multinomial(4000, weights / weights.sum())
    block = ragged._block_size(ragged.RowFacts(5000, 5, False, 1), 5000, 1000, ragged.RowLoad(4000, counts), False)
    assert np.ceil(counts / block).sum() * block <= 6 * 4000


@pytest.mark.parametrize("member", [mlp, convnet])
def test_a_member_with_no_row_is_untouched_and_harmless(member, kernel):
    model = orc.Routed([member() for _ in range(3)], execution="fused")
    next(model[2].parameters()).data.fill_(torch.nan)
    before, optimizer = copy.deepcopy(model[2].state_dict()), orc.optimizer(model, torch.optim.AdamW)
    x = rand(6, *((4,) if member is mlp else (2, 6, 6)), grad=True)
    score(model(x, torch.arange(6) % 2)).backward()
    optimizer.step()
    assert x.grad.isfinite().all()
    assert all(p.grad is None and p not in optimizer.state for p in model[2].parameters())
    assert_close(model[2].state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_a_few_wide_members_run_in_the_loop_under_skew():
    model = orc.Routed([mlp(512, 512, 512) for _ in range(4)])
    model(rand(200, 512), torch.tensor([0] * 150 + [1] * 35 + [2] * 12 + [3] * 3))
    assert "so wide" in units(model)[0].reason


@pytest.mark.parametrize("execution", ["auto", "loop"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, -1, 1], "Label -1 in row 1"),
        ([0, 1, 2], "Label 2 in row 2"),
        ([0.5, 1, 1], "Label 0.5 in row 0"),
        ([0, float("nan"), 1], "Label nan in row 1"),
        ([0, 1], r"shape \(2,\), but there are 3 rows"),
        ([[1], [0], [1]], r"shape \(3, 1\)"),
        ([[1, 0], [0, float("inf")], [1, 0]], "inf in row 1"),
    ],
)
def test_bad_labels_are_refused_before_anything_changes(labels, message, execution):
    model = orc.Routed([convnet(), convnet()], execution=execution)
    with pytest.raises(orc.OrchestratorError, match=message):
        model(rand(3, 2, 6, 6), torch.tensor(labels))
    assert model[0].norm.num_batches_tracked == 0


@pytest.mark.parametrize("execution", ["auto", "loop", "fused"])
def test_batch_norm_on_one_row_names_the_label(execution):
    model = orc.Routed([ZOO["batch_norm"][0]() for _ in range(3)], execution=execution)
    with pytest.raises(orc.OrchestratorError, match="Label 2 has 1 row"):
        model(rand(3, 4), torch.tensor([0, 0, 2]))
