"""The planner on described machines, and `auto`, `explain` and `verify`."""

import random
from collections import Counter

import pytest
import torch
from helpers import Headed, Own, convnet, looped, mlp, rand, same_state
from machines import equal, machine, plan
from member_cases import LOOPED
from torch import nn

import orchestrator as orc
from orchestrator.cluster.plan import GB, Gpu
from orchestrator.placement import probe
from orchestrator.placement.options import Placement
from orchestrator.placement.planner import Load, MemberCost
from orchestrator.tracking import hardware


@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize(
    ("fraction", "per_gpu", "on_first"), [(1, 1, 1), (0.5, 2, 1), (1 / 3, 3, 2), (0.25, 4, 3), (0.18, 5, 5)]
)
def test_every_gpu_is_used_and_none_overfilled(gpus, fraction, per_gpu, on_first):
    made = plan(machine(*[16] * gpus), equal(1000), Placement("fractional", fraction=fraction))
    assert Counter(slot.gpu for slot in made.workers) == {0: on_first} | dict.fromkeys(range(1, gpus), per_gpu)
    assert made.coordinator.fraction + sum(slot.fraction for slot in made.workers if slot.gpu == 0) <= 1 + 1e-9
    assert [i for held in made.members["c"] for i in held] == list(range(1000))


def test_few_workers_are_spread_and_none_is_empty():
    made = plan(machine(16, 16, 16, 16), equal(3), Placement("fractional", workers=8))
    assert [slot.gpu for slot in made.workers] == [0, 1, 2]
    assert "only 3 members" in str(made)


def test_unequal_members_on_unequal_gpus():
    rng = random.Random(0)
    members = tuple(MemberCost(rng.uniform(1e8, 9e8), 1) for _ in range(100))
    made = plan(machine(Gpu(16 * GB, 1.0), Gpu(16 * GB, 2.2)), {"c": Load(members)}, Placement("per_gpu"))
    times = [sum(members[i].cost for i in held) / slot.speed for held, slot in zip(made.members["c"], made.workers)]
    assert max(times) < 1.02 * min(times)


def test_memory_outranks_speed():
    made = plan(machine(Gpu(40 * GB), Gpu(4 * GB, 10.0)), equal(20, GB), Placement("per_gpu"))
    assert list(map(len, made.members["c"])) == [17, 3]


@pytest.mark.parametrize(("cost", "together"), [(1e4, True), (1e9, False)])
def test_groups_stay_together_when_that_is_faster(cost, together):
    members = tuple(MemberCost(cost, 1, group) for group in [0] * 6 + [1] * 2)
    made = plan(machine(cpus=2), {"c": Load(members)}, Placement("cpu_workers"))
    assert sorted(map(len, made.members["c"])) == ([2, 6] if together else [4, 4])


@pytest.mark.parametrize(
    ("nodes", "loads", "options", "message"),
    [
        (machine(16), equal(1000, GB), Placement("fractional"), r"1000\.00 GB.*10\.50 GB free"),
        (machine(16), equal(50), Placement("fractional", workers=9), "room for 3"),
        (machine(16), equal(50), Placement("fractional", fraction=0.01), "CUDA context alone"),
        (machine(), equal(4), Placement("per_gpu", require_gpu=True), "none was found"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_the_numbers(nodes, loads, options, message):
    with pytest.raises(orc.OrchestratorError, match=message):
        plan(nodes, loads, options)


def test_granted_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert hardware.granted_cpus(tmp_path) == 16
    (tmp_path / "cpu.max").write_text("550000 100000")
    assert hardware.granted_cpus(tmp_path) == 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert hardware.granted_cpus(tmp_path) == 3
    assert len(plan(machine(16, 16, cpus=3), equal(99), Placement("fractional")).workers) == 3


def test_auto_counts_start_up():
    timed = [probe.Timing(Placement("local"), 0.010, 0.0), probe.Timing(Placement("cpu_workers"), 0.005, 10.0)]
    assert [probe.fastest(timed, steps)[0].name for steps in (1000, 10_000)] == ["local", "cpu_workers"]


def test_auto_explain_and_verify_change_nothing(ray_session):
    model, x = Headed(orc.Ensemble([nn.Sequential(convnet(), nn.Dropout()) for _ in range(2)])), rand(4, 2, 6, 6)
    twin, state = looped(model), torch.get_rng_state()
    with orc.place(model, example=x, steps=10**7) as made:
        assert "cpu_workers" in made.reasons[0] and made.predicted_step_seconds > 0
    orc.explain(model, x)
    orc.verify(model, x)
    same_state(model, twin)
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())


@pytest.mark.slow  # without a compiler there is advice about that
def test_explain_names_members_and_reasons():
    model = orc.Ensemble([mlp(), LOOPED["branch"][0](), mlp(), LOOPED["branch"][0]()])
    text = str(orc.explain(model, rand(5, 4)))
    assert "members 0, 2: fused" in text and "members 1, 3: loop (it has data-dependent control flow" in text
    assert "stock optimiser" in text
    orc.optimizer(model, torch.optim.Adam)
    assert not orc.explain(model, rand(5, 4)).advice


def test_verify_catches_a_wrong_kernel(monkeypatch, kernel):
    from orchestrator.kernels import elementwise

    model = orc.Ensemble(
        [mlp(activation=nn.Tanh), mlp(activation=nn.Tanh), Own(lambda s, x: s.a(x), a=nn.Linear(4, 3))]
    )
    monkeypatch.setitem(
        elementwise.FORMULAS, "tanh", elementwise.FORMULAS["tanh"]._replace(derivative=lambda grad, *_: grad)
    )
    with pytest.raises(orc.OrchestratorError, match=r"gradient of 0\.0\.weight differs"):
        orc.verify(model, rand(5, 4))
