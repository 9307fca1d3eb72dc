"""What happens around and between a container's forward and backward: threads, edits and recomputation."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import TIGHT, grads, ids, looped, mlp, rand, score, train_both
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc


@pytest.fixture(params=["compiled", "products", "vmap"])
def member(request):
    if request.param == "products":
        request.getfixturevalue("no_compiler")
    return lambda: nn.Sequential(*mlp(4, 4, 3), nn.Softsign() if request.param == "vmap" else nn.Tanh())


def in_threads(function, times):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: function(), range(times), timeout=120))
    finally:
        sys.setswitchinterval(before)


def shared_between_threads(model, twin, args, times=200):
    def call():
        y = model(*args)
        score(y).backward()
        return y

    expected = twin(*args)
    (times * score(expected)).backward()
    assert_close(in_threads(call, times), [expected] * times, **TIGHT)
    assert_close(grads(model), grads(twin), **TIGHT)


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
def test_threads_share_a_container(member, kind):
    model = kind([*(member() for _ in range(5)), mlp(4, 9, 3)])
    shared_between_threads(model, looped(model), (rand(12, 4), torch.arange(12) % 6)[: 1 + (kind is orc.Routed)])


def test_threads_share_placed_containers(placed):
    model = nn.Sequential(*(orc.Ensemble([mlp(4, 6, 4) for _ in range(4)], merge="mean") for _ in range(2)))
    twin = looped(model)
    with placed(model):
        shared_between_threads(model, twin, (rand(5, 4),), times=40)


@pytest.mark.parametrize("how", ["step", "edit"])
def test_frozen_weights_edited_before_the_backward_are_refused(member, how):
    model, x = orc.Ensemble([member() for _ in range(3)]), rand(5, 4, grad=True)
    optimizer = orc.optimizer(model, torch.optim.Adam)
    score(model(x)).backward()
    loss = score(model.requires_grad_(False)(x))
    if how == "step":
        model.requires_grad_(True)
        optimizer.step()
    else:
        model[1][2].weight.mul_(2)
    with pytest.raises(orc.OrchestratorError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("autocast", [False, True])
def test_an_input_gradient_after_the_step_is_refused(member, autocast):
    model, x = orc.Ensemble([member() for _ in range(3)]), rand(5, 4, grad=True)
    with torch.autocast("cpu", enabled=autocast):
        loss = score(model(x))
    loss.backward(retain_graph=True)
    orc.optimizer(model, torch.optim.Adam).step()
    with pytest.raises(orc.OrchestratorError, match="modified in place"):
        torch.autograd.grad(loss, x)


def test_an_edit_through_a_kept_state_dict_counts_while_parked(member):
    model, x = orc.Ensemble([member() for _ in range(3)]), rand(5, 4)
    twin = looped(model)
    model(x)
    kept = [net.state_dict()["1.2.weight"] for net in (model, twin)]

    def batch():
        for weight in kept:
            weight.mul_(0.9)
        return (x,)

    train_both(model, twin, batch, steps=8, look=False, compare=False)
    assert model.stacks()[0].fast_path.active
    loss = score(model(x))
    assert_close(loss, score(twin(x)), **TIGHT)
    batch()
    with pytest.raises(orc.OrchestratorError, match="modified in place"):
        loss.backward()


def pruned(net):
    net[0].weight.data, net[0].bias.data = net[0].weight.data[:2], net[0].bias.data[:2]
    net[2].weight.data = net[2].weight.data[:, :2]


def transposed(net):
    net[0].weight.data = net[0].weight.data.t()


@pytest.mark.parametrize("edit", [pruned, transposed])
@pytest.mark.parametrize("frozen", [False, True])
def test_another_view_of_the_same_memory_is_noticed(member, edit, frozen):
    model = orc.Ensemble([member() for _ in range(3)])
    for net in model:
        net[:3].requires_grad_(not frozen)
        net.append(nn.Linear(3, 3).double())
    twin = looped(model)
    train_both(model, twin, lambda: (rand(5, 4),), look=False, compare=False)
    for net in (*model[1:], *twin[1:]):
        edit(net)
    train_both(model, twin, lambda: (rand(5, 4),))


@pytest.mark.parametrize("kind", ["stack", "list", "routed"])
def test_a_container_last_in_a_checkpoint(member, kind):
    members, x = [member() for _ in range(4)], rand(8, 4)
    model = orc.Routed(members, execution="fused") if kind == "routed" else orc.Ensemble(members, merge=kind)
    twin, args = looped(model), (x, ids(4, high=4).repeat(2))[: 1 + (kind == "routed")]
    for net in (model, twin):
        score(checkpoint(net, *args, use_reentrant=False)).backward()
    assert_close(grads(model), grads(twin), **TIGHT)


def test_an_unused_nan_stays_out_of_another_calls_gradient(member):
    model, x = orc.Split([member(), member()], merge="list"), rand(2, 3, 4)
    twin, bad = looped(model), x.clone()
    bad[0] = torch.nan
    for net in (model, twin):
        (score(net(bad)[1]) + score(net(x)[0])).backward()
    assert_close(grads(model), grads(twin), **TIGHT)
