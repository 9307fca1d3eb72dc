"""Eager steps on a GPU. Needs only torch, NumPy and pytest."""

import pytest
import torch
from helpers import ZOO, Headed, ids, looped, mlp, rand, score, train_both, zoo_case

import orchestrator as orc
from orchestrator.base import trees


def on_gpu(model, batch, **options):
    train_both(model.cuda(), looped(model), lambda: trees.map_tensors(torch.Tensor.cuda, batch()), **options)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_layers(name, split):
    on_gpu(*zoo_case(name, split))


@pytest.mark.parametrize("look", [False, True])
def test_mixed_groups(look):
    model = orc.Ensemble([mlp(4, width, 3) for width in (6, 7, 6, 7, 8)])
    on_gpu(model, lambda: (rand(5, 4, grad=True),), steps=10, look=look)


@pytest.mark.parametrize("labels", [lambda: ids(20, high=7), lambda: rand(20, 8).relu()])
def test_routed(labels):
    on_gpu(
        orc.Routed([mlp() for _ in range(8)], execution="fused"), lambda: (rand(20, 4), labels()), steps=20, look=False
    )


@pytest.mark.parametrize("make", [mlp, ZOO["layer_norm"][0]])
@pytest.mark.parametrize("kind", ["ensemble", "routed", "weighted", "sharded"])
def test_clipping_under_a_head_on_the_last_gpu(kind, make):
    members, device = [make() for _ in range(4)], torch.device("cuda", torch.cuda.device_count() - 1)
    containers = {"ensemble": orc.Ensemble(members), "sharded": orc.Sharded(members[0])}
    model = Headed(containers.get(kind) or orc.Routed(members, overlap="last", execution="fused"))
    twin = looped(model)
    optimizers = [orc.optimizer(net, torch.optim.Adam, lr=0.01, eps=1e-3) for net in (model.to(device), twin)]
    for _ in range(5):
        args = [rand(9, 4), *{"routed": [ids(9, high=3)], "weighted": [rand(9, 4).relu()]}.get(kind, [])]
        for net, optimizer, own in zip((model, twin), optimizers, ([t.to(device) for t in args], args)):
            optimizer.zero_grad()
            score(net(*own)).backward()
            orc.clip_grad_norm_(net, 1.0, per_member=True)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)


def test_bf16_autocast():
    model, x = orc.Ensemble([mlp() for _ in range(3)], execution="fused").float().cuda(), torch.randn(5, 4).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(model(x), looped(model)(x), rtol=0.03, atol=0.03)
