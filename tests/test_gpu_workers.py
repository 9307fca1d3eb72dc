"""Transports and workers on real GPUs. The transports need only torch and cloudpickle."""

import importlib.util
import multiprocessing

import pytest
import torch
from helpers import Headed, looped, mlp, rand, score, train_both

import orchestrator as orc

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU was found")]
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is missing")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two GPUs")


def far_end(address, name, gpu):
    from transports import echo, link_on

    from orchestrator.transport import control

    torch.cuda.set_device(gpu)
    link = link_on(control.connect(address, 60), [name], False, torch.device("cuda", gpu), 60)
    echo(link)
    link.close()


@pytest.mark.parametrize(
    ("name", "gpu"), [("cuda_ipc", 0), ("shared_memory", 0), ("gloo", 0), pytest.param("nccl", 1, marks=two_gpus)]
)
def test_the_contract_between_two_processes(name, gpu):
    pytest.importorskip("cloudpickle")
    from transports import contract, link_on

    from orchestrator.transport import control

    listener, device = control.UnixListener(), torch.device("cuda", 0)
    other = multiprocessing.get_context("spawn").Process(
        target=far_end, args=(listener.address, name, gpu), daemon=True
    )
    other.start()
    link = link_on(listener.accept(120), [name], True, device, 60)
    contract(link, device)
    other.join(60)
    link.close()
    assert other.exitcode == 0


def on_gpu():
    model = Headed(orc.Ensemble([mlp() for _ in range(6)])).cuda()
    return model, looped(model), lambda: (rand(5, 4).cuda(),)


@needs_ray
@pytest.mark.parametrize(
    ("placement", "transports"),
    [
        ("fractional", {"cuda_ipc", "nccl"}),
        ("cpu_workers", {"shared_memory"}),
        pytest.param("per_gpu", {"cuda_ipc", "nccl"}, marks=two_gpus),
    ],
)
def test_a_model_on_the_gpu_trains_on_workers(ray_session, placement, transports):
    model, twin, batch = on_gpu()
    with orc.place(model, placement, workers=2) as plan:
        assert set(plan.transports) <= transports, plan
        train_both(model, twin, batch)
    assert all(parameter.is_cuda for parameter in model.parameters())


@needs_ray
def test_workers_replay_cuda_graphs(ray_session):
    model, twin, batch = on_gpu()

    def step_of(net):
        optimizer = orc.optimizer(net, torch.optim.Adam, lr=0.01, eps=1e-3)

        def step(x):
            optimizer.zero_grad()
            (loss := score(net(x))).backward()
            optimizer.step()
            return loss.detach()

        return step

    with orc.place(model, "fractional", workers=2):
        ours, loops = orc.capture(step_of(model), require=True), step_of(twin)
        for _ in range(30):
            torch.testing.assert_close(ours(*(args := batch())), loops(*args))
        assert model.members.site.client.replay_reasons() == [None, None]


@needs_ray
def test_the_probe_gives_its_memory_back():
    model = orc.Ensemble([mlp(4, 1024, 1024, 3) for _ in range(8)]).cuda()
    with orc.place(model, example=rand(5, 4).cuda(), steps=1):  # cuBLAS keeps a workspace from its first use on
        before = torch.cuda.memory_reserved()
    with orc.place(model, example=rand(5, 4).cuda(), steps=1):
        assert torch.cuda.memory_reserved() <= before < torch.cuda.max_memory_reserved()
