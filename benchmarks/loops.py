"""The loops that people write, under the decorator alone; and `orc.for_each` with seeds and with a mask."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

import orchestrator as orc
from benchmarks.members import mlp
from benchmarks.steps import Step, raced
from benchmarks.timing import race

FLOORS = dict.fromkeys(("dropout", "input in the loop", "optimiser each", "derivative each"), 6.0)
FLOORS |= {"seeded draw": 3.0, "half active": 0.95}
_MEMBERS, _ROWS, _WIDTHS = 32, 32, (16, 32, 32, 1)
Loss = Callable[[nn.Module, Tensor], Tensor]


def _error(net: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(net(x), x[:, :1])


def _on_joined_input(net: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(net(torch.cat([x[:, :12], x[:, 12:]], 1)), x[:, :1])


def _with_derivative(net: nn.Module, x: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    y = net(x)
    return (torch.autograd.grad(y.sum(), x, create_graph=True)[0][:, :1] + y).square().mean()


def _with_noise(net: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(net(x + 0.1 * torch.randn_like(x)), x[:, :1])


def _update(loss_of: Callable[..., Tensor], model: object, optimizer: Optimizer, x: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = loss_of(model, x)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _together(loss_of: Loss, nets: nn.ModuleList, x: Tensor) -> Step:
    optimizer = Adam(nets.parameters())

    def total(nets: Sequence[nn.Module], x: Tensor) -> Tensor:
        return torch.stack([loss_of(net, rows) for net, rows in zip(nets, x)]).mean()

    return lambda: _update(total, nets, optimizer, x)


def _apart(loss_of: Loss, nets: nn.ModuleList, x: Tensor) -> Step:
    optimizers = [Adam(net.parameters()) for net in nets]
    return lambda: torch.stack([_update(loss_of, *own) for own in zip(nets, optimizers, x)]).mean()


def _members(device: str, between: Callable[[int], list[nn.Module]]) -> tuple[nn.ModuleList, Tensor]:
    torch.manual_seed(0)
    nets = nn.ModuleList(mlp(*_WIDTHS, between=between) for _ in range(_MEMBERS))
    return nets.to(device), torch.randn(_MEMBERS, _ROWS, _WIDTHS[0], device=device)


def _decorated(make: Callable[..., Step], loss_of: Loss, nets: nn.ModuleList, x: Tensor) -> dict[str, float]:
    recorded = orc.capture(make(loss_of, copy.deepcopy(nets), x), require=True)
    return raced({"loop": make(loss_of, copy.deepcopy(nets), x), "recorded": recorded}, "loop")


def _for_each(
    loss_of: Loss, nets: nn.ModuleList, x: Tensor, recorded: bool, seeds: range | None = None
) -> Callable[..., Tensor]:
    members, update = (
        orc.Split(copy.deepcopy(nets)),
        orc.for_each(lambda net, own, x: _update(loss_of, net, own, x), seeds=seeds),
    )
    return partial(orc.capture(update, require=True) if recorded else update, members, orc.optimizer(members, Adam), x)


def _half_active(nets: nn.ModuleList, x: Tensor) -> dict[str, float]:
    """Its speed over that of the step for all members."""
    found, mask = {}, torch.arange(_MEMBERS, device=x.device) % 2 == 0
    for who, recorded in (("eager", False), ("recorded", True)):
        steps = {
            "all": _for_each(_error, nets, x, recorded),
            "half": partial(_for_each(_error, nets, x, recorded), active=mask),
        }
        for step in [*steps.values()] * 8:
            step()
        seconds = race(steps, [1, 2])
        found[who] = seconds["all"] / seconds["half"]
    return found


def run(device: str) -> dict[str, dict[str, float]]:
    plain, smooth = _members(device, lambda _: [nn.ReLU()]), _members(device, lambda _: [nn.Tanh()])
    seeded = _for_each(_with_noise, *plain, recorded=False, seeds=range(_MEMBERS))
    return {
        "dropout": _decorated(_together, _error, *_members(device, lambda _: [nn.ReLU(), nn.Dropout(0.1)])),
        "input in the loop": _decorated(_together, _on_joined_input, *plain),
        "optimiser each": _decorated(_apart, _error, *plain),
        "derivative each": _decorated(_together, _with_derivative, *smooth),
        "seeded draw": raced(
            {"loop": _apart(_with_noise, *copy.deepcopy(plain)), "eager": lambda: seeded().mean()}, "loop"
        ),
        "half active": _half_active(*plain),
    }
