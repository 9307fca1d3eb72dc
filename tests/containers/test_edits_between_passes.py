"""Weights and statistics that change, with no new version, between a forward and its backward."""

import copy

import pytest
import torch
from helpers import TIGHT, grads, mlp, rand
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.errors import FusionError


def around(layer):
    return lambda: nn.Sequential(nn.Linear(4, 8), layer(), nn.Linear(8, 2))


MEMBERS = {
    "chain": lambda: mlp(4, 8, 2),
    "layer norm": around(lambda: nn.LayerNorm(8)),
    "batch norm": around(lambda: nn.BatchNorm1d(8)),
    "group norm": around(lambda: nn.GroupNorm(2, 8)),
    "conv": around(lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.Flatten())),
}
LABELS = torch.tensor([0, 0, 1, 1, 1, 1, 3, 3, 3, 3])
CALLS = {
    "all": (orc.Ensemble, lambda model, x: model(x)),
    "slice": (orc.Ensemble, lambda model, x: model[1:4](x)),
    "routed": (orc.Routed, lambda model, x: model(x, LABELS)),
}


def pair(member, call, steps):
    """After a few steps, the Parameters are on the fast path."""
    members = [MEMBERS[member]().double() for _ in range(6)]
    models, x = [CALLS[call][0](copy.deepcopy(members), execution=how) for how in ("fused", "loop")], rand(10, 4)
    for model in models:
        optimizer = orc.optimizer(model, torch.optim.SGD, lr=0.01)
        for _ in range(steps):
            CALLS["routed" if call == "routed" else "all"][1](model, x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return models, x


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("member", MEMBERS)
def test_an_edit_through_data_gives_the_loops_gradients_or_raises(member, call, steps):
    def gradients(model):
        weights = [parameter for one in model.member_list() for parameter in one.parameters()]
        y = CALLS[call][1](model, x)
        for parameter in weights:
            parameter.data.mul_(1.5)
        y.sin().sum().backward()
        return grads(model)

    (fused, loop), x = pair(member, call, steps)
    try:
        assert_close(gradients(fused), gradients(loop), **TIGHT)
    except FusionError as error:
        assert "edited through `.data`" in str(error)
        assert call != "all" or member not in ("chain", "layer norm")


def test_members_that_were_not_called_may_be_edited():
    models, x = pair("conv", "slice", 1)
    for model in models:
        y = model[1:4](x)
        model[0][0].weight.data.zero_()
        y.sin().sum().backward()
    assert_close(*map(grads, models), **TIGHT)


@pytest.mark.parametrize("call", CALLS)
def test_a_backward_in_eval_mode_reads_the_statistics_that_a_later_forward_has_moved(call):
    models, x = pair("batch norm", call, 1)
    for model in models:
        y = CALLS[call][1](model.eval(), x)
        CALLS[call][1](model.train(), 3 * x)
        y.sin().sum().backward()
    assert_close(*map(grads, models), **TIGHT)


@pytest.mark.parametrize("member", MEMBERS)
def test_such_an_edit_under_for_each(member):
    @orc.for_each(in_dims=None)
    def backward(model, x):
        loss = model(x).sin().sum()
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
        loss.backward()

    (fused, loop), x = pair(member, "all", 0)
    backward(fused, x), backward(loop, x)
    assert_close(grads(fused), grads(loop), **TIGHT)
