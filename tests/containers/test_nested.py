"""An Ensemble or a Split of Routed containers runs as one Routed."""

import pytest
import torch
from helpers import TIGHT, Own, grads, ids, looped, mlp, rand, score, train_both, units
from racing import pair, race, training_step
from torch import nn
from torch.testing import assert_close

import orchestrator as orc

CALLS = {
    "labels": lambda: ((rand(9, 4, grad=True), ids(9, high=2)), {}),
    "gates": lambda: ((rand(3, 2, 4, grad=True), rand(3, 2, 3).relu().requires_grad_()), {}),
    "top k": lambda: ((rand(9, 4), ids(9, 2, high=4) - 1), {"weights": rand(9, 2, grad=True)}),
}


def potentials(kind=orc.Ensemble, widths=(5, 6, 6), overlap="sum", **options):
    routed = [orc.Routed([mlp(4, w, 2) for w in widths], overlap=overlap, ignore_label=-1) for _ in range(4)]
    return kind(routed, **options)


@pytest.mark.parametrize(("merge", "overlap"), [("stack", "sum"), ("mean", "last"), ("cat", "mean")])
@pytest.mark.parametrize("call", CALLS)
def test_an_ensemble_of_routed_is_its_loop(call, merge, overlap, kernel):
    model = potentials(merge=merge, overlap=overlap, execution="fused")
    train_both(model, looped(model), CALLS[call])
    report = orc.explain(model)
    assert {unit.execution for entry in report.containers for unit in entry.groups} == {"fused"}
    assert {unit.members for unit in report.containers[1].groups} <= {(0,), (1, 2)} and "one by one" not in str(report)


def test_a_split_gives_each_its_own_labels():
    model = potentials(orc.Split, execution="fused")
    train_both(model, looped(model), lambda: (rand(4, 6, 4, grad=True), ids(4, 6, high=4) - 1))


@pytest.mark.parametrize("widths", [(5, 5, 5), (3, 4, 5, 6, 7, 8)])
def test_it_is_recorded_and_notices_changes(widths, device):
    model = potentials(widths=widths)
    twin, ours, theirs = pair(model, device)
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)

    def batch():
        return rand(9, 4), torch.rand(9, len(widths)).double().round()

    race(step, eager, batch, device, 12)
    assert step.recorded, step.reason
    for change in (lambda net: setattr(net[1], "overlap", "mean"), lambda net: net.pop(1), lambda net: net.pop(1)):
        change(model), change(twin)
        race(step, eager, batch, device, 5)


def test_one_of_them_can_still_be_called_alone():
    model, (args, _) = potentials(execution="fused"), CALLS["labels"]()
    twin = looped(model)
    for net in (model, twin):
        for _ in range(2):
            (score(net(*args)) + score(net[2](*args))).backward()
    assert_close(grads(model), grads(twin), **TIGHT)
    assert units(model)[0].execution == "fused"


def test_what_must_see_each_container_keeps_them_apart():
    (args, _), seen = CALLS["labels"](), []
    hooked, listed = potentials(), potentials(merge="list")
    hooked[1].register_forward_hook(lambda *_: seen.append(1))
    hooked(*args)
    listed(*args)[0].sum().backward()
    assert seen == [1] and listed[1][0][0].weight.grad is None
    unlike = orc.Ensemble([orc.Routed([mlp(4, width) for _ in range(2)]) for width in (2, 3)], merge="cat", merge_dim=1)
    assert unlike(*args).shape == (9, 5)


def test_members_that_cannot_fuse_keep_the_loops_order():
    shared = nn.BatchNorm1d(4)
    routed = [orc.Routed([nn.Sequential(nn.Linear(4, 4), shared) for _ in range(2)]) for _ in range(3)]
    model = orc.Ensemble(routed).double()
    train_both(model, looped(model), lambda: (rand(6, 4), torch.arange(6) % 2), steps=2)


def test_an_error_names_the_label():
    def members():
        return [mlp(), Own(lambda s, x: s.a(x[:, :2]), a=nn.Linear(4, 3))]

    with pytest.raises(RuntimeError) as caught:
        orc.Ensemble([orc.Routed(members()) for _ in range(3)])(rand(4, 4), torch.tensor([0, 1, 1, 0]))
    assert "label 1," in caught.value.__notes__[0]


@pytest.mark.parametrize("rows", [[40] * 8, [40] * 7 + [36], [40] * 7 + [0]])
def test_wide_members_with_even_rows_take_one_block_each(rows):
    model = orc.Routed([mlp(200, 300, 2, activation=nn.CELU) for _ in rows])
    labels = torch.arange(8).repeat_interleave(torch.tensor(rows))
    train_both(model, looped(model), lambda: (rand(len(labels), 200, grad=True), labels[torch.randperm(len(labels))]))
    assert ("on blocks of rows" in str(orc.explain(model))) == all(rows)
