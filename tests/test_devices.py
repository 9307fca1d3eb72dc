"""What can be shown of the GPU paths without a GPU."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pynvml
import pytest
import torch
from commands import ROOT
from helpers import looped, mlp, rand, train_both
from test_containers import ZEROS, run_steps, twice_then_backward

import orchestrator as orc
from orchestrator import trees
from orchestrator.containers.streams import StreamPool, Streams
from orchestrator.jobs.meter import Meter
from orchestrator.kernels import graphs
from orchestrator.tracking import hardware


def test_no_container_or_optimiser_mixes_devices(child_env):
    command = [sys.executable, ROOT / "tests" / "simulated_device.py"]
    done = subprocess.run(command, env=child_env, timeout=120, capture_output=True, text=True, check=False)
    assert done.stdout.count("matches") == 8, done.stderr


def test_each_task_has_a_stream_that_waits_for_the_input_and_is_waited_for():
    log, names = [], iter("abcd")

    class Logged(Streams):
        def current(self):
            return "main"

        def new(self):
            return next(names)

        def wait(self, waiting, ahead):
            log.append(f"{waiting} waits for {ahead}")

        @contextmanager
        def use(self, stream):
            log.append(f"on {stream}")
            yield

    lanes = StreamPool(Logged(torch.device("cpu")))
    for _ in range(2):
        assert lanes.run([lambda: 1, lambda: 2], ()) == [1, 2]
    assert log == ["a waits for main", "on a", "b waits for main", "on b", "main waits for a", "main waits for b"] * 2


def test_recorded_steps_with_a_stand_in_for_cuda_graphs(monkeypatch):
    replays = []

    def recorder(function):
        result = function()

        def replay():
            replays.append(1)
            for fixed, new in zip(trees.tensors(result), trees.tensors(function())):
                fixed.copy_(new)

        return result, replay

    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    model = orc.Ensemble([mlp() for _ in range(3)], cuda_graphs=True)
    twin, rows = looped(model), iter([5, 5, 3, 7, 5])
    run_steps(model, twin, twice_then_backward, ZEROS[0])
    train_both(model, twin, lambda: (rand(next(rows), 4, grad=True),))
    assert len(replays) > 28


def test_out_of_memory_names_the_worker_its_members_and_a_remedy(placed):
    def greedy(host):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    refused = pytest.raises(orc.OrchestratorError, match=r"(?s)Worker 0.*model\[0\].*2.00 GiB.*placement.fraction")
    with placed(orc.Ensemble([mlp(), mlp()])) as site, refused:
        site.client.run(greedy)


@pytest.fixture
def nvml(monkeypatch):
    """Two GPUs, which NVML lists in another order than CUDA, and a MIG slice."""
    devices = {"GPU-b": (20, 2 << 20), "GPU-a": (70, 5 << 20), "MIG-m": (None, 1 << 20)}

    def fail(code):
        raise pynvml.NVMLError(code)

    for name, stand_in in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: devices.get(uuid) or fail(pynvml.NVML_ERROR_NOT_FOUND),
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=device[1]),
        "nvmlDeviceGetUtilizationRates": lambda d: SimpleNamespace(gpu=d[0] or fail(pynvml.NVML_ERROR_NOT_SUPPORTED)),
    }.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    return lambda: monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))


def gpu_metrics(*uuids):
    class Workers(list):
        busy = ()

        def usage(self):
            return [{"memory_mb": 1, "cpu_seconds": 0, "gpu": hardware.gpu_usage(uuid)} for uuid in self]

    report = Meter(mlp(), torch.device("cpu"), Workers(uuids)).report()
    return {name: value for name, value in report.items() if name.startswith("gpu")}


def test_nvml(nvml):
    assert gpu_metrics("a", "a", "b") == {
        "gpu_utilisation/gpu_0": 70,
        "gpu_memory_mb/gpu_0": 5,
        "gpu_utilisation/gpu_1": 20,
        "gpu_memory_mb/gpu_1": 2,
    }
    assert gpu_metrics("m", "unknown") == {"gpu_memory_mb/gpu_0": 1}
    nvml()
    assert gpu_metrics("a") == {}
