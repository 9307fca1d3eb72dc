"""Placed members whose code reads variables outside them, against the same program in one process."""

import threading

import own_settings
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Own, looped, mlp, rand, train_both
from member_cases import LOOPED
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.fallbacks import FallbackWarning

SCRIPT = """
import argparse, torch
temperature, options, offset, step = 1.0, argparse.Namespace(gain=1.0), torch.zeros(3).double(), 0

def squash(x):
    return torch.tanh(x / temperature)

def held(self, x):
    return squash(self.layer(x))

class Member(torch.nn.Linear):
    shift, step = 0.0, 1

    def forward(self, x):
        assert self.unset is UNSET
        return self.step * options.gain * squash(super().forward(x)) + offset + self.shift

    def report(self):
        print(step)

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.unset = UNSET

    def value(self, x):
        return super().forward(x) * bonus
bonus, UNSET = 1.0, object()
"""
CHANGES = [
    "temperature = 2.0",
    "options.gain = 3.0",
    "offset.data.add_(1)",
    "Member.shift = 0.5",
    "def squash(x): return torch.sin(x * temperature)",
    "temperature = 0.5",
]


def main_script():
    exec(SCRIPT, script := {"__name__": "__main__"})
    return script


def stepper(model, recorded):
    optimizer = orc.optimizer(model, torch.optim.SGD, lr=0.01)

    def step(x):
        optimizer.zero_grad()
        (y := model(x)).square().mean().backward()
        optimizer.step()
        return y.detach()

    return orc.capture(step) if recorded else step


def follows(placed, make, changes, recorded):
    """Each change is followed by enough steps to record again. The last steps are replays on both sides."""
    model, twin = (orc.Ensemble([make() for _ in range(4)], execution=how) for how in ("auto", "loop"))
    twin.load_state_dict(model.state_dict())
    with placed(model):
        step, plain = stepper(model, recorded), stepper(twin, False)
        for change in [lambda: None, *changes]:
            change()
            for _ in range(16):
                assert_close(step(x := rand(5, 4)), plain(x), **TIGHT)
        assert not recorded or (step.recorded and model.site.client.replay_reasons() == [None, None]), step.reason
    assert_close(model.state_dict(), twin.state_dict(), **TIGHT)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("holder", ["class", "attribute"])
def test_the_main_scripts_variables(placed, holder, recorded):
    script = main_script()

    def make():
        return (
            script["Member"](4, 3).double() if holder == "class" else Own(script["held"], layer=torch.nn.Linear(4, 3))
        )

    follows(placed, make, [lambda line=line: exec(line, script) for line in CHANGES], recorded)


@pytest.mark.parametrize("recorded", [False, True])
def test_an_imported_modules_variables(placed, recorded, monkeypatch):
    monkeypatch.setattr(own_settings, "SCALE", 0.3)  # before the workers import it
    monkeypatch.setattr(own_settings, "OFFSET", rand(3))
    changes = [
        lambda: monkeypatch.setattr(own_settings.Options, "shift", 0.2),
        lambda: monkeypatch.setitem(own_settings.TABLE, "power", 2),
        lambda: own_settings.OFFSET.add_(1),
        lambda: monkeypatch.setattr(own_settings, "ACTIVATION", F.relu),
        lambda: monkeypatch.setattr(own_settings.Member, "gain", 2.0, raising=False),  # it was inherited
        lambda: monkeypatch.setattr(own_settings.Member, "last", staticmethod(torch.sin)),
        lambda: monkeypatch.setattr(own_settings, "LATER", 0.7, raising=False),
        lambda: monkeypatch.setattr(own_settings, "IMPORTED", 0.9),
        lambda: monkeypatch.setattr(own_settings, "AS_FLOAT", 0.8),
        monkeypatch.undo,
    ]
    follows(placed, lambda: own_settings.Member(4, 3).double(), changes, recorded)


def test_a_method_that_only_for_each_calls(placed):
    script = main_script()
    model, x = orc.Split([script["Member"](4, 3).double() for _ in range(4)]), rand(4, 5, 4)
    value = orc.for_each(lambda member, x: member.value(x).detach())
    with placed(model):
        first = value(model, x)
        script["bonus"] = 2.0
        assert_close(value(model, x), 2 * first)


def test_a_global_that_no_call_reads_ends_no_recording(placed):
    script = main_script()
    model = orc.Ensemble([script["Member"](4, 3).double() for _ in range(4)])
    with placed(model):
        step = stepper(model, recorded=True)
        for script["step"] in range(8):
            step(rand(5, 4))
        assert step.recorded, step.reason


def test_members_that_give_a_global_its_gradient_stay_in_the_driver(placed):
    script = main_script()
    script["offset"].requires_grad_()
    model = orc.Ensemble([script["Member"](4, 3).double() for _ in range(4)])
    with placed(model), pytest.warns(FallbackWarning, match="needs a gradient and is no member's"):
        model(rand(5, 4, grad=True)).sum().backward()
    assert script["offset"].grad.tolist() == [20] * 3


@pytest.mark.parametrize("make", [threading.Lock, own_settings.NeverUnpickled])
def test_a_variable_that_cannot_travel_keeps_members_here_only_if_it_matters(placed, monkeypatch, make):
    monkeypatch.setitem(own_settings.TABLE, None, make())  # a text as the key would itself be a setting
    model, x = orc.Ensemble([own_settings.Member(4, 3).double() for _ in range(4)]), rand(5, 4)
    twin = looped(model)
    with placed(model):
        assert_close(model(x), twin(x), **TIGHT)
        monkeypatch.setitem(own_settings.TABLE, "power", 2)
        with pytest.warns(FallbackWarning, match="another result on a worker"):
            assert_close(model(x), twin(x), **TIGHT)


def test_a_container_stays_in_the_driver_in_the_middle_of_a_step(placed):
    """The one before it has a graph on the workers by then, and keeps it."""
    counting = [LOOPED["counter"][0]() for _ in range(4)]
    model = torch.nn.Sequential(orc.Ensemble([mlp(4, 4) for _ in range(4)], merge="mean"), orc.Ensemble(counting))
    twin = looped(model)
    with placed(model), pytest.warns(FallbackWarning, match="members of 1 stay in the driver"):
        train_both(model, twin, lambda: (rand(5, 4),))
        assert [own.groups[0].worker for own in orc.explain(model).containers] == [0, None]
    assert "driver" not in str(orc.explain(model).containers)


def test_sending_at_every_call_is_said_and_a_failure_to_send_is_not_forgotten(placed):
    script = main_script()
    model, x = orc.Ensemble([script["Member"](4, 3).double() for _ in range(4)]), rand(5, 4)
    with placed(model):
        with pytest.warns(FallbackWarning, match="keeps changing"):
            for script["temperature"] in range(2, 20):
                model(x)
        script["options"].lock, script["options"].gain = threading.Lock(), 2.0
        for _ in range(2):
            with pytest.raises(orc.OrchestratorError, match="cannot be sent"):
                model(x)
        del script["options"].lock
        found = model(x)
    assert_close(found, torch.stack([member(x) for member in model]), **TIGHT)
