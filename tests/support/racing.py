"""Racing a captured step against the eager one."""

from helpers import TIGHT, looped, score
from torch import optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees


def training_step(model, optimizer):
    def step(*args, **kwargs):
        optimizer.zero_grad()
        loss = score(model(*args, **kwargs))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def on(device, tree):
    return trees.map_tensors(lambda tensor: tensor.detach().to(device), tree)


def race(step, eager, batch, device, calls=8):
    """Call both on the same batches. The results are compared at the end, so each must have been kept as it was."""
    batches = [on(device, batch()) for _ in range(calls)]
    assert_close([step(*args) for args in batches], [eager(*args) for args in batches], **TIGHT)


def pair(model, device, kind=optim.Adam, stock=False, **options):
    options = options or {"lr": 1e-2, "eps": 1e-3}
    twin = looped(model.to(device))
    ours = kind(model.parameters(), **options) if stock else orc.optimizer(model, kind, **options)
    return twin, ours, kind(twin.parameters(), **options)
