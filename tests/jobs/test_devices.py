"""Devices, what is reported of them, and `doctor`."""

import re
from types import SimpleNamespace

import pynvml
import pytest
import torch
from commands import ROOT
from helpers import Headed, looped, mlp, same_state
from torch.utils._python_dispatch import TorchDispatchMode

import orchestrator as orc
from orchestrator.base import devices, trees
from orchestrator.cli.main import main
from orchestrator.jobs import doctor
from orchestrator.jobs.training.progress import Meter
from orchestrator.optim import flat
from orchestrator.tracking import hardware


def test_gpu_devices_are_made_in_one_place():
    sources = [path for path in (ROOT / "orchestrator").rglob("*.py") if path.name != "devices.py"]
    assert not [path for path in sources if re.search(r"""torch\.device\(f?["']cuda|\.cuda\(\)""", path.read_text())]


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        from_the_host = func.overloadpacket.__name__ in ("lift_fresh", "detach")
        assert from_the_host or all(tensor.dtype != torch.float64 for tensor in trees.tensors(result)), func
        return result


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.SGD])
def test_a_device_without_float64_can_step_and_clip(kind, monkeypatch):
    monkeypatch.setattr(devices, "widest_float", lambda device: torch.float32)
    monkeypatch.setattr(flat, "is_plain_memory", lambda tensor: False)
    model, x = Headed(orc.Routed([mlp() for _ in range(4)])).float(), torch.randn(8, 4)
    twin, labels = looped(model), torch.arange(8) % 3
    for net, optimizer in ((model, orc.optimizer(model, kind)), (twin, kind(twin.parameters()))):
        for _ in range(5):
            optimizer.zero_grad()
            net(x, labels).square().mean().backward()
            with WithoutFloat64():
                orc.clip_grad_norm_(net, 0.1)
                optimizer.step()
    same_state(model, twin, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_doctor_on_the_cpu(capsys, ray_session):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for check in ("cpu: C kernel", "cpu: recorded step", "Ray", "transport: shared_memory", "transport: gloo"):
        assert re.search(rf"{check} +ok +[\d.]+ s", output), output


def test_doctor_fails_on_a_wrong_result_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_check_workers", lambda *_: None)
    monkeypatch.setattr(flat.Update, "__call__", lambda *_: None)
    assert main(["doctor"]) == 1
    output = capsys.readouterr()
    assert output.out.count("the loop's is") >= 2 and "failed: cpu: C kernel, cpu: recorded step" in output.err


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
