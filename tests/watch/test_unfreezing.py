"""A layer outside the members is frozen for a warm-up, and is then trained by an optimiser of its own."""

from contextlib import nullcontext

import pytest
import torch
from helpers import TIGHT, mlp, rand
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc

USES = ["in a member", "in the function", "as an argument"]


def trained(use, execution, captured=False, place=nullcontext):
    torch.manual_seed(0)
    backbone = nn.Linear(4, 4).double().requires_grad_(False)

    class OnBackbone(nn.Sequential):
        def forward(self, x):
            return super().forward(backbone(x))

    def update(member, optimizer, x, given=None):
        loss = member((given or backbone)(x)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    model = orc.Ensemble([OnBackbone(mlp()) if use == USES[0] else mlp() for _ in range(4)], execution=execution)
    optimizer, outer = orc.optimizer(model, optim.SGD, lr=0.1), optim.SGD(backbone.parameters(), lr=0.1)
    step, batches = update if use == USES[0] else orc.for_each(update, in_dims=(0, 0, None, None)), rand(12, 5, 4)
    step, losses = orc.capture(step) if captured else step, []
    with place(model):
        for n, x in enumerate(batches):
            backbone.requires_grad_(n >= 8)
            outer.zero_grad()
            losses.append(step(model, optimizer, x, backbone if use == USES[2] else None))
            outer.step()
    return losses, backbone.state_dict(), model.state_dict()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("use", USES)
def test_it_gets_the_loops_gradients(use, captured):
    assert_close(trained(use, "auto", captured), trained(use, "loop"), **TIGHT)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("use", USES)
def test_placed_members_come_back_to_give_them(use, captured, placed):
    with pytest.warns(orc.FallbackWarning, match="needs a gradient and is no member's"):
        found = trained(use, "auto", captured, placed)
    assert_close(found, trained(use, "loop"), **TIGHT)
