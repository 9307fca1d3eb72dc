"""Transports and workers on GPUs. The transports need only torch and cloudpickle."""

import copy
import importlib.util
import multiprocessing
from contextlib import suppress

import pytest
import sweep_cases
import torch
from helpers import Headed, looped, mlp, rand, score, train_both

import orchestrator as orc
from orchestrator.sweeps import sweep
from orchestrator.tracking import hardware

pytestmark = pytest.mark.slow
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is missing")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two GPUs")


def far_end(address, name, gpu, left_out):
    from transports import echo, link_on

    from orchestrator.transport import control, cuda_ipc

    torch.cuda.set_device(gpu)
    link = link_on(control.connect(address, 60), [name], False, torch.device("cuda", gpu), 60)
    if left_out:
        setattr(cuda_ipc._DeviceBuffer, left_out, lambda *_: None)
    with suppress(control.Closed):
        echo(link)
    link.close()


def between_two_processes(name, gpu, monkeypatch, left_out=None):
    pytest.importorskip("cloudpickle")
    from transports import contract, link_on

    from orchestrator.transport import control, cuda_ipc

    listener, device = control.UnixListener(), torch.device("cuda", 0)
    other = multiprocessing.get_context("spawn").Process(
        target=far_end, args=(listener.address, name, gpu, left_out), daemon=True
    )
    other.start()
    link = link_on(listener.accept(120), [name], True, device, 60)
    if left_out:
        monkeypatch.setattr(cuda_ipc._DeviceBuffer, left_out, lambda *_: None)
    try:
        contract(link, device)
        other.join(60)
    finally:
        link.close()
        other.kill()
    assert other.exitcode == 0


@pytest.mark.parametrize(
    ("name", "gpu"), [("cuda_ipc", 0), ("shared_memory", 0), ("gloo", 0), pytest.param("nccl", 1, marks=two_gpus)]
)
def test_the_contract_between_two_processes(name, gpu, monkeypatch):
    between_two_processes(name, gpu, monkeypatch)


@pytest.mark.null_device
@pytest.mark.parametrize("left_out", ["acquire", "publish", "collect", "release"])
def test_the_contract_fails_without_any_one_of_the_ipc_events(left_out, monkeypatch):
    with pytest.raises(AssertionError, match=r"are not (equal|close)"):
        between_two_processes("cuda_ipc", 0, monkeypatch, left_out)


@two_gpus
def test_an_interrupted_request_does_not_leave_nccl_stuck():
    pytest.importorskip("cloudpickle")
    from transports import interrupted_request

    interrupted_request("nccl", [torch.device("cuda", n) for n in range(2)])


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


def routed_on_gpu():
    model = Headed(orc.Routed([mlp() for _ in range(6)])).cuda()
    return model, looped(model), lambda: (rand(5, 4).cuda(), torch.randint(6, (5,)).cuda())


@needs_ray
def test_whole_steps_run_on_the_workers_gpus(ray_session):
    def update(model, optimizer, x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    def losses(models):
        step, optimizer = orc.capture(orc.for_each(update), require=True), orc.optimizer(models, torch.optim.SGD)
        return [step(models, optimizer, x) for x in batches]

    models, batches = orc.Split([mlp() for _ in range(6)]).cuda(), rand(12, 6, 5, 4).cuda()
    twin = copy.deepcopy(models)
    with orc.place(models, "fractional", workers=2):
        found = losses(models)
        assert models.site.client.replay_reasons() == [None, None] and not models.site.client.fallbacks()
    torch.testing.assert_close((found, models.state_dict()), (losses(twin), twin.state_dict()))


@needs_ray
@pytest.mark.parametrize("make", [on_gpu, routed_on_gpu])
def test_workers_replay_cuda_graphs(ray_session, make):
    model, twin, batch = make()

    def step_of(net):
        optimizer = orc.optimizer(net, torch.optim.Adam, lr=0.01, eps=1e-3)

        def step(*inputs):
            optimizer.zero_grad()
            (loss := score(net(*inputs))).backward()
            optimizer.step()
            return loss.detach()

        return step

    with orc.place(model, "fractional", workers=2):
        ours, loops = orc.capture(step_of(model), require=True), step_of(twin)
        for _ in range(30):
            torch.testing.assert_close(ours(*(args := batch())), loops(*args))
        assert model.members.site.client.replay_reasons() == [None, None] and not model.members.site.client.fallbacks()


@needs_ray
def test_the_probe_gives_its_memory_back():
    model = orc.Ensemble([mlp(4, 1024, 1024, 3) for _ in range(8)]).cuda()
    with orc.place(model, example=rand(5, 4).cuda(), steps=1):  # cuBLAS keeps a workspace from its first use on
        before = torch.cuda.memory_reserved()
    with orc.place(model, example=rand(5, 4).cuda(), steps=1):
        assert torch.cuda.memory_reserved() <= before < torch.cuda.max_memory_reserved()


@pytest.mark.slow
def test_a_sweep_shares_each_gpu_and_a_run_that_needs_more_gets_more(ray_session, work, capsys):
    count, megabytes = torch.cuda.device_count(), torch.cuda.get_device_properties(0).total_memory >> 20
    sizes = [*[1] * 4 * count, megabytes // 2]
    results = orc.map(sweep_cases.allocate, sizes, "fractional", fraction=0.5, workers=2 * count, tracking=False)
    assert len({gpu for gpu, _ in results}) == count
    assert all(held.is_cuda and held.tolist() == [7, 7] for _, held in results)
    assert "1 run(s) ran out of memory on 0.5 of a GPU, and get 1." in capsys.readouterr().out


@pytest.mark.slow
def test_auto_shares_a_gpu_by_the_first_runs_memory(ray_session, work, capsys, monkeypatch):
    for name in ("_START_SECONDS", "_IMPORT_SECONDS"):
        monkeypatch.setattr(sweep, name, 0)
    monkeypatch.setattr(hardware, "granted_cpus", lambda: 2 * torch.cuda.device_count())
    results = orc.map(sweep_cases.allocate, [1] * 9, tracking=False)
    assert all(held.tolist() == [7, 7] for _, held in results) and "so 2 share a GPU" in capsys.readouterr().out


def test_track_watches_the_gpu_that_is_in_use():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    torch.cuda.empty_cache()
    held = torch.empty(torch.cuda.memory_reserved(0) + (64 << 20), dtype=torch.uint8, device=last)
    assert hardware.device_in_use() == held.device
