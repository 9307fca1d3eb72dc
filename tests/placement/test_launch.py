"""Joining, growing and GPUs that are not what they seem, on described machines and stand-ins."""

import itertools
import subprocess
import sys
import warnings
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch
from helpers import Headed, mlp, rand
from machines import equal, machine, plan

import orchestrator as orc
from orchestrator.cluster import mirror, runtime
from orchestrator.cluster.plan import CUDA_CONTEXT, GB, Gpu, Node
from orchestrator.placement import launch, probe, survey
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Workload
from orchestrator.tracking import hardware

HEAD = Node("head", 0, 8 * GB)


@pytest.mark.parametrize(
    ("asked", "variable", "joined"),
    [
        (None, "", None),
        (None, "10.0.0.1:6379", "10.0.0.1:6379"),
        (None, "auto", "auto"),
        (None, "http://127.0.0.1:8265", None),
        ("local", "10.0.0.1:6379", None),
        ("10.0.0.2:6379", "10.0.0.1:6379", "10.0.0.2:6379"),
    ],
)
def test_which_cluster_is_joined(monkeypatch, asked, variable, joined):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    assert runtime.cluster_address(asked) == joined


def test_short_work_does_not_depend_on_the_cluster_of_ray_address(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(runtime, "is_running", lambda: False)
    monkeypatch.setattr(runtime, "session", None)
    monkeypatch.setattr(probe, "_QUICK_SECONDS", 0)
    model, x = orc.Ensemble([mlp(), mlp()]), rand(5, 4)
    with orc.place(model, example=x, steps=10) as made:
        assert made.placement == "local" and len(list(orc.predict(model, [x, x]))) == 2


@pytest.mark.parametrize(
    ("nodes", "loads", "options", "bundles"),
    [
        ([HEAD], equal(8), Placement("cpu_workers"), ["CPU"]),
        ([HEAD, Node("a", 2, 8 * GB)], equal(8), Placement("cpu_workers", workers=5), ["CPU"] * 5),
        ([HEAD], equal(8), Placement("per_gpu", workers=3), ["GPU"] * 3),
        ([HEAD], equal(3), Placement("per_gpu", workers=8), ["GPU"] * 3),
        ([HEAD], equal(8), Placement("fractional", workers=5), ["GPU"] * 2),
        (machine(16), equal(40, GB), Placement("per_gpu"), ["GPU"] * 3),
        (machine(16), equal(2, 20 * GB), Placement("per_gpu"), None),
    ],
)
def test_what_a_small_cluster_is_asked_for(nodes, loads, options, bundles):
    needed = launch.needed(nodes, Workload(loads), options, options.name != "cpu_workers")
    assert needed == (bundles and [{kind: 1} for kind in bundles])


def test_a_head_with_no_gpu_or_cpu_hosts_only_the_coordinator():
    made = plan([HEAD, *machine(16, 16)], equal(8), Placement("per_gpu"))
    assert (made.coordinator.node, made.coordinator.gpu, made.coordinator.cpus) == ("head", None, 0)
    assert [(slot.node, slot.gpu) for slot in made.workers] == [("a", 0), ("a", 1)]


def test_the_plan_names_each_transport():
    made = plan([*machine(16, 16), Node("b", 4, 64 * GB, (Gpu(16 * GB),))], equal(8), Placement("per_gpu"))
    assert made.transports == ("cuda_ipc", "nccl", "nccl") and "by cuda_ipc" in str(made)


@pytest.mark.parametrize("name", ["per_gpu", "fractional"])
def test_an_exclusive_gpu_gets_one_process(name):
    free, taken = Gpu(16 * GB, exclusive=True), Gpu(16 * GB, exclusive=True, taken=True)
    made = plan(machine(free, taken, free), equal(8), Placement(name))
    assert made.coordinator.gpu is None and [(slot.gpu, slot.fraction) for slot in made.workers] == [(0, 1), (2, 1)]
    with pytest.raises(orc.OrchestratorError, match="Keep the model on the CPU"):
        plan(machine(taken), equal(8), Placement(name))


def test_exclusive_mode_is_read_from_the_driver_unless_mps_runs(monkeypatch, tmp_path):
    modes = {"GPU-0": pynvml.NVML_COMPUTEMODE_DEFAULT, "GPU-1": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}
    for name in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(pynvml, name, lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", modes.get)
    monkeypatch.setattr(hardware, "gpu_uuid", lambda device: device.index)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert [hardware.admits_one_process(n) for n in (0, 1)] == [False, True]
    (tmp_path / "control").touch()
    assert not hardware.admits_one_process(1)


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [1, 0.5, 0.25, 0.18])
def test_the_processes_on_a_gpu_fit_in_it_with_their_contexts(fraction):
    from orchestrator.cluster.actors import memory_fraction

    gpu = Gpu(16 * GB)
    made = plan(machine(gpu), equal(100), Placement("fractional", fraction=fraction))
    used = sum(memory_fraction(slot, gpu) * gpu.memory + CUDA_CONTEXT for slot in (made.coordinator, *made.workers))
    assert 0.99 * gpu.memory < used <= gpu.memory + 1


@pytest.fixture
def old_driver(monkeypatch):
    def too_old():
        warnings.warn("CUDA initialization", stacklevel=1)
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: too_old())
    monkeypatch.setattr(hardware, "_reported", set())
    hardware._cuda_problem.cache_clear()
    yield
    hardware._cuda_problem.cache_clear()


def test_a_driver_that_is_too_old_is_reported_once_and_the_cpu_is_used(old_driver, capsys):
    model = orc.Ensemble([mlp(), mlp()])
    with orc.place(model, "local") as made:
        assert made.device == hardware.usable_device().type == "cpu"
    assert capsys.readouterr().err.count("runs on the CPU: The NVIDIA driver on your system is too old") == 1
    with pytest.raises(orc.OrchestratorError, match="require_gpu"), orc.place(model, "local", require_gpu=True):
        pass


def test_windows_refuses_workers_and_runs_in_one_process(monkeypatch):
    model = orc.Ensemble([mlp(), mlp()])
    monkeypatch.setattr(runtime, "sys", SimpleNamespace(platform="win32", modules={}))
    monkeypatch.setattr(probe, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(probe, "_QUICK_SECONDS", 0)
    with pytest.raises(orc.OrchestratorError, match="cannot run on Windows"), orc.place(model, "cpu_workers"):
        pass
    with orc.place(model, example=rand(5, 4), steps=10**9) as made:
        assert made.placement == "local" and "cannot run on Windows" in str(made)


@pytest.fixture
def no_launch(monkeypatch):
    """Workers are "measured" at a second a step, and nothing starts."""
    monkeypatch.setattr(probe.launch, "ray_session", lambda options: ExitStack())
    monkeypatch.setattr(runtime, "is_running", lambda: False)
    monkeypatch.setattr(
        probe._Probe, "_time_launch", lambda self, name: self.timed.append(probe.Timing(Placement(name), 1.0))
    )


def test_auto_never_moves_a_model_to_a_gpu_that_cannot_hold_it(monkeypatch, no_launch):
    model = Headed(orc.Ensemble([mlp(), mlp()]))
    small = Gpu(CUDA_CONTEXT + survey.training_memory(model) - 1)
    monkeypatch.setattr(survey, "this_node", lambda: Node("this", 4, 64 * GB, (small, small)))
    choice = probe.choose(model, Placement(), (rand(5, 4),), 10, ExitStack(), torch.device("cuda", 0))
    assert choice.options.name == "per_gpu" and "local was ruled out: the model needs" in choice.reasons[1]


def test_auto_survives_running_out_of_gpu_memory_and_frees_it(monkeypatch, no_launch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    freed = []
    monkeypatch.setattr(probe._Probe, "_measure_on_copy", too_large)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    choice = probe.choose(orc.Ensemble([mlp(), mlp()]), Placement(), (rand(5, 4),), 10, ExitStack())
    assert choice.options.name != "local" and "ran out of GPU memory" in choice.reasons[1] and len(freed) == 2


@pytest.mark.parametrize("kept", [False, True])
def test_auto_ends_only_a_ray_that_it_has_started(monkeypatch, no_launch, kept):
    released = []
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "is_running", lambda: kept)
        patch.setattr(runtime, "release", lambda: released.append(True))
        patch.setattr(launch, "nodes", machine)
        patch.setattr(probe._Probe, "_measure", lambda *_: 0.1)
        choice = probe.choose(orc.Ensemble([mlp(), mlp()]), Placement(), (rand(5, 4),), 10**6, ExitStack())
    assert choice.options.name == "local" and bool(released) != kept


class OneWorker:
    """A client whose worker has one weight."""

    lost, KEY = None, ("", 0, "weight")

    def __init__(self, value):
        self.value, self.grad = value, 0.0

    def __len__(self):
        return 1

    def ask(self, requests):
        return {0: {self.KEY: torch.full((1, 1), self.value)}}

    def run(self, function):
        grad, self.grad = self.grad, 0.0
        return [{self.KEY: torch.full((1, 1), grad)}]

    def tell(self, requests):
        name, (tensors,) = requests[0].call
        if name == "set_values":
            self.value = tensors[self.KEY].item()
        else:
            self.grad += tensors[self.KEY].item()


EVENTS = ("compute", "backward", "use value", "use grad", "need grads")


@pytest.mark.parametrize("events", list(itertools.product(EVENTS, repeat=2)))
def test_the_mirror_never_leaves_a_reader_with_stale_data(events):
    """Against a plain count of all writes, for every sequence of five events that begins so."""
    for rest in itertools.product(EVENTS, repeat=3):
        member, worker, value, grad = torch.nn.Linear(1, 1, bias=False), OneWorker(0.0), 0, 0
        torch.nn.init.zeros_(member.weight)
        placed = SimpleNamespace(members=[member], replica=False, hosts={0: (0,)}, shared_by=lambda _: [])
        copies = mirror.Mirror({"": placed}, worker)
        copies.attach(sent=True)
        for event in (*events, *rest):
            if event == "compute":
                copies.before_computing()
                assert worker.value == value
                worker.value = value = value + 1
            elif event == "backward":
                copies.grads_there, worker.grad, grad = True, worker.grad + 1, grad + 1
            elif event == "use value":  # which is an edit, and leaves a gradient
                assert member.weight.item() == value
                member.weight.sum().backward()
                member.weight.data.add_(1)
                value, grad = value + 1, grad + 1
            elif event == "use grad":
                assert (0 if member.weight.grad is None else member.weight.grad.item()) == grad
            else:
                copies.send_grads()
                assert worker.grad == grad


@pytest.mark.slow
def test_a_second_block_uses_the_ray_of_the_first_which_ends_with_the_process(child_env):
    program = """
import psutil, torch, orchestrator as orc
from orchestrator.cluster import runtime
model, raylets = orc.Ensemble([torch.nn.Linear(2, 2) for _ in range(2)]), []
for _ in range(2):
    with orc.place(model, "cpu_workers", workers=1) as plan:
        model(torch.ones(1, 2))
        raylets.append(runtime._current.raylet.pid)
assert raylets[0] == raylets[1] and repr(plan).startswith("Plan: cpu_workers")
print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""
    done = subprocess.run([sys.executable, "-c", program], env=child_env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Ray dashboard: http" in done.stderr, done.stderr
    started = list(map(int, done.stdout.splitlines()[-1].split()))
    assert len(started) > 2
    for pid in filter(psutil.pid_exists, started):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
