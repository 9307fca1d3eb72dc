"""The watched call itself, and the cases that the contract's one kind of member cannot show."""

import json
import pickle
import threading
import types

import pytest
import torch
from helpers import TIGHT, Own, looped, mlp, rand
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.fallbacks import FallbackWarning
from orchestrator.jobs.config import from_stored
from orchestrator.jobs.runs.folder import read_record
from orchestrator.members.trial import Trial
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.call import watched

SETTINGS, LOG = types.SimpleNamespace(t=1.0), []


def test_a_watched_call_names_its_effect_and_leaves_no_trace():
    log, settings, total, weight = [0], types.SimpleNamespace(n=1), torch.zeros(2), torch.ones(2, requires_grad=True)

    def function():
        log.append(settings.n)
        settings.n += 1
        total.add_(torch.rand(2))
        weight.register_hook(torch.neg)
        weight.sum().backward()
        weight.data = weight.data * 2

    random = torch.get_rng_state()
    with watched(function, {"self": function}) as run:
        assert f"test_watch.py:{function.__code__.co_firstlineno + 1}" in run.effect and log == [0, 1]
    assert (log, settings.n, total.tolist(), weight.tolist(), weight.grad) == ([0], 1, [0, 0], [1, 1], None)
    assert torch.equal(random, torch.get_rng_state()) and torch.autograd.grad(weight.sum(), weight)[0].sum() == 2


def test_the_waits_after_failures():
    backoff, waits = Backoff(0, 20), []
    for _ in range(4):
        backoff.fail()
        waits.append(sum(iter(backoff.waits, False)))
    assert waits == [0, 3, 15, 20]


def test_a_list_argument_gets_each_members_penalty():
    def forward(self, x, penalties):
        penalties.append((y := self.a(x)).abs().mean())
        return y

    model, x, ours, theirs = orc.Ensemble([Own(forward, a=nn.Linear(4, 3)) for _ in range(4)]), rand(5, 4), [], []
    assert_close((model(x, ours), ours), (looped(model)(x, theirs), theirs), **TIGHT)
    assert f"an argument at {__file__}" in orc.explain(model).containers[0].groups[0].reason


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
def test_a_member_in_the_loop_changes_what_the_fused_ones_read(kind):
    settings = {"gain": 1.0}
    members = [Own(lambda s, x: s.a(x).sin() * settings["gain"], a=nn.Linear(4, 3)) for _ in range(6)]
    members[3] = Own(lambda s, x: settings.update(gain=settings["gain"] + 1) or s.a(x), a=nn.Linear(4, 3))
    model, args, found = kind(members), (rand(60, 4), torch.arange(60) % 6)[: 1 + (kind is orc.Routed)], []
    for net in (model, looped(model)):
        settings["gain"] = 1.0
        found.append([net(*args) for _ in range(3)])
    assert_close(*found, **TIGHT)


@pytest.mark.parametrize("branches", [False, True])
def test_a_number_that_changes_at_every_call_is_not_watched_at_every_call(branches, monkeypatch):
    trials, of_member = [], Trial.of_member
    LOG.clear()
    monkeypatch.setattr(Trial, "of_member", lambda *args: trials.append(1) or of_member(*args))

    def plain(self, x):
        return self.a(x).sin() / SETTINGS.t

    def branching(self, x):
        if SETTINGS.t > 150:
            LOG.append(1)
        return plain(self, x)

    model, x = orc.Ensemble([Own(branching if branches else plain, a=nn.Linear(4, 3)) for _ in range(3)]), rand(5, 4)
    for SETTINGS.t in map(float, range(1, 201)):
        assert_close(model(x), torch.stack([plain(member, x) for member in model.values()]), **TIGHT)
    assert len(LOG) == 150 * branches and len(trials) <= (30 if branches else 1)


def test_another_thread_may_use_a_member_during_a_fused_call():
    x, seen, main = rand(5, 4), [], threading.current_thread()

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.sin and threading.current_thread() is main and len(seen) < 2:
                (thread := threading.Thread(target=lambda: seen.append(model[0](x)))).start()
                thread.join(60)
            return func(*args, **kwargs or {})

    model = orc.Ensemble([Own(lambda s, x: torch.sin(s.a(x)), a=nn.Linear(4, 3)) for _ in range(3)], execution="fused")
    model(x)
    with Interrupting():
        assert_close(seen.append(model(x)[0]) or seen[0], seen[-1], **TIGHT)
    assert len(seen) > 1


@pytest.mark.parametrize("change", ["namespace", "text", "class", "function"])
def test_a_recording_follows_what_names_no_attribute(change, monkeypatch):
    nets, x = nn.ModuleList(mlp(activation=nn.Tanh) for _ in range(4)), rand(5, 4)
    compared, default, printed = (types.SimpleNamespace(value=1) for _ in range(3))

    @torch.no_grad()
    def step(x):
        gain = (2 if compared != default else 1) + len(f"{printed}")
        return torch.stack([net(x) for net in nets]) * gain

    captured = orc.capture(step)
    for _ in range(8):
        captured(x)
    assert captured.recorded, captured.reason
    owner, name, value = {
        "namespace": (compared, "value", 2),
        "text": (printed, "value", 1000),
        "class": (nn.Tanh, "forward", lambda self, x: x.sin()),
        "function": (torch, "tanh", lambda x: x.sin()),
    }[change]
    monkeypatch.setattr(owner, name, value)
    assert_close([captured(x) for _ in range(6)], [step(x)] * 6, **TIGHT)


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("rates", [0.1, orc.per_member([0.1, 0.2, 0.3])])
def test_a_scheduler_inside_for_each_steps_once_for_each_call(rates, given):
    models, x = orc.Split([mlp() for _ in range(3)]), rand(3, 5, 4)
    twins, optimizer = looped(models), orc.optimizer(models, optim.SGD, lr=rates)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def update(model, optimizer, x, own=None):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        (own or scheduler).step()

    each = orc.for_each(update)
    for _ in range(7):
        each(models, optimizer, x, scheduler if given else None)
    for i, twin in enumerate(twins):
        alone = optim.SGD(twin.parameters(), lr=rates if rates == 0.1 else rates.values[i])
        schedule = optim.lr_scheduler.StepLR(alone, 2, 0.5)
        for _ in range(7):
            update(twin, alone, x[i], schedule)
    assert_close(models.state_dict(), twins.state_dict(), **TIGHT)
    assert scheduler.last_epoch == 7 and optimizer.param_groups[0]["lr"] == 0.1 / 8


def test_a_list_that_the_loop_fills_with_tensors_is_not_divided():
    history, x = [], rand(3, 5, 4)
    orc.for_each(lambda model, x, history: history.append(x.sum()))(orc.Split([mlp() for _ in range(3)]), x, history)
    assert_close(torch.stack(history), x.sum((1, 2)))


def test_a_replayed_batch_with_no_label_raises_before_any_weight_moves():
    trunk, routed = mlp(4, 4), orc.Routed([mlp() for _ in range(3)], ignore_label=-1)
    optimizer = optim.Adam(trunk.parameters())

    @orc.capture
    def step(x, labels):
        optimizer.zero_grad()
        routed(trunk(x), labels).sum().backward()
        optimizer.step()

    routed.requires_grad_(False)
    for _ in range(8):
        step(rand(6, 4), torch.tensor([0, 1, 2, -1, 0, 1]))
    before = trunk[0].weight.clone()
    assert step.recorded, step.reason
    with pytest.raises(orc.OrchestratorError, match="No row of this batch has a label"):
        step(rand(6, 4), torch.full((6,), -1))
    assert torch.equal(trunk[0].weight, before)


@pytest.mark.parametrize("label", [-1, 3])
def test_an_exported_routed_container_raises_on_a_bad_label(label):
    model, x = orc.Routed([mlp() for _ in range(3)]).eval(), rand(4, 4)
    exported = torch.export.export(model, (x, labels := torch.tensor([0, 1, 2, 0]))).module()
    assert_close(exported(x, labels), model(x, labels), **TIGHT)
    with pytest.raises(IndexError):
        exported(x, torch.tensor([0, 1, 2, label]))


@pytest.mark.parametrize("taken", ["before", "inside"])
def test_a_kept_state_dict_follows_placed_members_both_ways(placed, taken):
    model, x = orc.Ensemble([mlp() for _ in range(4)]), rand(5, 4)
    twin = looped(model)

    def train(net, live):
        optimizer, seen = orc.optimizer(net, optim.SGD, lr=0.1), []
        live = live or net.state_dict()
        for _ in range(4):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
            seen.append(live["1.0.bias"].mul_(0.5).clone())
        return seen

    early = model.state_dict() if taken == "before" else None
    with pytest.warns(FallbackWarning, match="shares the memory"), placed(model):
        assert_close(train(model, early), train(twin, None), **TIGHT)


def test_what_was_stored_with_the_options_for_streams_and_graphs_opens(tmp_path):
    model = orc.Ensemble([mlp(), mlp()])
    vars(model).update(execution="streams", cuda_graphs=True)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.execution == "auto" and not hasattr(loaded, "cuda_graphs")
    assert_close(loaded(x := rand(5, 4)), torch.stack([member(x) for member in model.values()]), **TIGHT)
    stored = {"placement": {"execution": "streams", "cuda_graphs": True}, "compare": {"executions": ["streams"]}}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "config": stored}))
    config = from_stored(read_record(tmp_path)["config"])
    assert (config.placement.execution, config.compare.executions) == ("auto", ["auto"])
