"""Every habit of a member's Python, crossed with every way to run members, against the loop written by hand."""

import os
import random
import warnings
from contextlib import nullcontext

import habits
import pytest
import torch
from habits import HABITS
from helpers import TIGHT
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.containers.group import Group
from orchestrator.fallbacks import FallbackWarning

MEMBERS, ROWS, STEPS = 4, 8, 16
LABELS = torch.arange(ROWS) % MEMBERS
CONTAINERS = {"ensemble": orc.Ensemble, "split": orc.Split, "routed": orc.Routed, "plain": nn.ModuleList}
CONTAINERS["for_each"] = orc.Split
LOCAL = [f"{kind} {how}" for kind in CONTAINERS for how in ("eager", "recorded") if (kind, how) != ("plain", "eager")]
PLACED = [f"{kind} {how}" for kind in ("ensemble", "routed", "for_each") for how in ("eager", "recorded")]


@pytest.fixture(autouse=True)
def _new_state():
    yield
    habits.reset()


def forward(kind, model, x, phase, by_hand):
    if kind == "routed" and by_hand:
        y = x.new_zeros(ROWS, 3)
        for i, member in enumerate(model):
            y[i == LABELS] = member(x[0][i == LABELS])
        return y
    if kind == "routed":
        return model(x[0], LABELS)
    if by_hand or kind == "plain":
        return torch.stack([member(x[i if kind == "split" else 0], step=phase) for i, member in enumerate(model)])
    return model(x if kind == "split" else x[0], step=phase)


def one_models_step(member, optimizer, x, phase):
    optimizer.zero_grad()
    loss = member(x, phase).square().mean()
    if habits.PENALTIES or torch.is_tensor(member.kl):
        loss = loss + habits.penalty([member])
    loss.backward()
    optimizer.step()
    return loss.detach()


def stepper(kind, model, members, by_hand):
    if kind == "for_each" and by_hand:
        optimizers = [torch.optim.SGD(member.parameters(), lr=0.05, momentum=0.9) for member in members]
        return lambda x, phase: torch.stack([one_models_step(*own, phase) for own in zip(members, optimizers, x)])
    make = torch.optim.SGD if by_hand or kind == "plain" else lambda _, **o: orc.optimizer(model, torch.optim.SGD, **o)
    optimizer, each = make(model.parameters(), lr=0.05, momentum=0.9), orc.for_each(one_models_step)

    def step(x, phase):
        if kind == "for_each":
            return each(model, optimizer, x, phase)
        optimizer.zero_grad()
        loss = forward(kind, model, x, phase, by_hand).square().mean() + habits.penalty(members)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def program(names, way, by_hand=False, placed=None, odd=()):
    """Its losses, all its state afterwards, and the model's report. Member 1 also has the habits `odd`."""
    (kind, how), losses = way.split(), []
    habits.reset()
    torch.manual_seed(0)
    members = [habits.Member([*names, *odd] if i == 1 else names) for i in range(MEMBERS)]
    model = nn.ModuleList(members) if by_hand else CONTAINERS[kind](members)
    step = stepper(kind, model, members, by_hand)
    step = orc.capture(step) if how == "recorded" and not by_hand else step
    with warnings.catch_warnings(), placed(model) if placed else nullcontext():
        warnings.filterwarnings("ignore", ".*stay in the driver", FallbackWarning)
        for number, x in enumerate(torch.randn(STEPS, MEMBERS, ROWS, 4, dtype=torch.float64)):
            for name in (*names, *odd):
                HABITS[name].between(number, members)
            losses.append(step(x, 9 * (number >= 9)))
        report = None if by_hand else (orc.explain(model), getattr(step, "reason", None))
    return losses, habits.state(members), report


def same(ours, theirs):
    if isinstance(theirs, list | tuple | dict):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            same(ours[key], theirs[key])
    elif isinstance(theirs, torch.Tensor):
        assert_close(ours.detach(), theirs.detach(), **TIGHT)
    else:
        assert ours == theirs


def compared(capsys, names, way, **options):
    *expected, _ = program(names, way, by_hand=True, odd=options.get("odd", ()))
    printed = capsys.readouterr().out
    *found, report = program(names, way, **options)
    same(found, expected)
    assert capsys.readouterr().out == printed
    return report


@pytest.mark.parametrize("way", LOCAL)
@pytest.mark.parametrize("name", HABITS)
def test_in_one_process(capsys, name, way):
    report, why_not_recorded = compared(capsys, [name], way)
    if way in ("ensemble eager", "split eager"):
        unit = report.containers[0].groups[0]
        assert (unit.execution == "fused") == HABITS[name].fuses, unit
        assert HABITS[name].fuses or HABITS[name].says in unit.reason
        assert HABITS[name].fuses or "habits.py:" in unit.reason or "no look-alike" in unit.reason
    if (
        way == "ensemble recorded"
        and HABITS[name].travels
        and name not in ("reads_a_global", "catches_a_failed_factorisation")
    ):
        assert why_not_recorded is None


@pytest.mark.parametrize("way", PLACED)
@pytest.mark.parametrize("name", HABITS)
def test_placed(placed, capsys, name, way):
    report, _ = compared(capsys, [name], way, placed=placed)
    if way == "ensemble eager":
        units = report.containers[0].groups
        assert all((unit.worker is not None) == HABITS[name].travels for unit in units), units
        assert HABITS[name].travels or all(HABITS[name].says in unit.reason.partition("driver")[2] for unit in units)
        assert HABITS[name].travels or all("habits.py:" in unit.reason.partition("driver")[2] for unit in units), units


@pytest.mark.parametrize("name", ["appends_a_penalty", "counts_its_calls", "adds_to_a_global_tensor", "prints"])
def test_explain_names_the_users_line(capsys, name):
    report, _ = compared(capsys, [name], "ensemble eager")
    first = HABITS[name].forward.__code__.co_firstlineno
    assert f"habits.py:{first + 2}" in report.containers[0].groups[0].reason


def random_habits(seed):
    generator = random.Random(seed)
    harmless = [name for name, habit in HABITS.items() if habit.fuses]
    names = generator.sample(harmless if seed % 2 else list(HABITS), generator.randint(1, 3))
    return generator, names, generator.sample([name for name in HABITS if name not in names], generator.randint(0, 2))


@pytest.mark.parametrize("seed", range(int(os.environ.get("HABITS", 40))))
def test_habits_together_and_one_odd_member(capsys, seed):
    generator, names, odd = random_habits(seed)
    compared(capsys, names, generator.choice(LOCAL), odd=odd)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HABITS", 40)) // 4))
def test_habits_together_on_workers(placed, capsys, seed):
    generator, names, odd = random_habits(seed)
    compared(capsys, names, generator.choice(PLACED), odd=odd, placed=placed)


@pytest.mark.parametrize("name", [name for name, habit in HABITS.items() if not habit.fuses and habit.says])
def test_verify_passes_and_leaves_no_trace(name):
    model, x = orc.Ensemble([habits.Member([name]) for _ in range(MEMBERS)]), torch.randn(ROWS, 4).double()
    HABITS[name].between(0, model)
    with pytest.raises(orc.OrchestratorError, match="from call to call") if "iterator" in name else nullcontext():
        orc.verify(model, x)
    orc.explain(model, x)
    assert not (habits.PENALTIES or habits.CALLS or habits.TOTAL or habits.RECENT or habits.Counted.calls)
    assert not any(member.calls or member.history or member.average.any() for member in model)


@pytest.mark.parametrize(
    "name", ["appends_a_penalty", "counts_in_a_global", "keeps_a_penalty", "looks_its_layer_up", "keeps_the_latest"]
)
def test_verify_fails_without_the_watched_call(name, monkeypatch):
    monkeypatch.setattr(Group, "effect", lambda *_, **__: None)
    monkeypatch.setattr(Group, "why_not_fused", lambda *_: None)
    model = orc.Ensemble([habits.Member([name]) for _ in range(MEMBERS)])
    HABITS[name].between(0, model)
    with pytest.raises(orc.OrchestratorError, match="differs from the loop"):
        orc.verify(model, torch.randn(ROWS, 4).double())


class Plain(nn.Module):
    """Its forward is a chain of layers, which a trace stands for."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.last(nn.functional.leaky_relu(self.first(x), habits.GAIN / 10))


class Centred(Plain):
    def forward(self, x):
        h = self.first(x).sin()
        return self.last(h - h.mean(0) if habits.GAIN > 1 else h)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("kind", [Plain, Centred])
def test_routed_members_follow_a_setting(kind, recorded):
    model = orc.Routed([kind() for _ in range(MEMBERS)]).double()
    labels = torch.tensor([0, 0, 0, 1, 1, 2, 3, 3])
    call = orc.capture(lambda x, labels: model(x, labels).detach()) if recorded else model
    for number, x in enumerate(torch.randn(STEPS, ROWS, 4).double()):
        habits.GAIN = 6.0 if number >= 8 else 1.0
        expected = torch.cat([member(x[labels == i]) for i, member in enumerate(model)])
        assert_close(call(x, labels), expected, **TIGHT)


@pytest.mark.parametrize("lazy", [lambda: nn.LazyLinear(3), nn.LazyBatchNorm1d])
def test_lazy_members_can_be_explained_verified_and_captured(lazy):
    model, x = orc.Ensemble([nn.Sequential(nn.Linear(4, 4), lazy()) for _ in range(MEMBERS)]), torch.randn(ROWS, 4)
    orc.explain(model, x)
    orc.verify(model, x)
    assert model[0][1].has_uninitialized_params()
    call = orc.capture(lambda x: model(x).detach())
    for _ in range(6):
        assert_close(call(x), torch.stack([member(x) for member in model]))


def test_a_view_of_a_weight_is_not_placed(placed):
    members = [nn.Linear(4, 4) for _ in range(MEMBERS)]
    members[1].register_buffer("row", members[1].weight.detach()[2])
    with pytest.raises(orc.OrchestratorError, match=r"member 1 .* shares its memory"), placed(orc.Ensemble(members)):
        pass
