"""An optimiser's or a scheduler's own Python, which a replay calls, finds and leaves all as in the eager step."""

from argparse import Namespace

import pytest
import torch
from helpers import as_eager, mlp, rand, score
from torch import nn, optim

import orchestrator as orc

CALLS = 20


def train(model, optimizer, x):
    optimizer.zero_grad()
    score(model(x)).backward()
    optimizer.step()


class NoamScheduler:
    """It wraps the optimiser, and steps it."""

    def __init__(self, optimizer):
        self.optimizer, self.count, self.zero_grad = optimizer, 0, optimizer.zero_grad

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 / self.count
        self.optimizer.step()


class OnMasterWeights(optim.SGD):
    """It reads gradients that are not those of its own parameters."""

    def __init__(self, model):
        self.weights = list(model.parameters())
        super().__init__([p.detach().clone() for p in self.weights], 0.01)

    @torch.no_grad()
    def step(self):
        for master, weight in zip(self.param_groups[0]["params"], self.weights):
            weight.copy_(master.add_(weight.grad, alpha=-0.01))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["wrapper", "master weights", "autocast"])
def test_it_sees_this_calls_gradients_and_modes(kind, fused):
    def scenario(capture):
        model = orc.Ensemble([mlp(), mlp()]) if fused else mlp()
        model = model.float() if kind == "autocast" else model
        optimizer = {
            "wrapper": lambda: NoamScheduler(orc.optimizer(model, optim.SGD)),
            "master weights": lambda: OnMasterWeights(model),
            "autocast": lambda: optim.Adafactor(model.parameters()),
        }[kind]()

        @capture
        def step(x):
            with torch.autocast("cpu", enabled=kind == "autocast"):
                model.zero_grad()
                score(model(x)).backward()
                optimizer.step()

        for _ in range(CALLS):
            step(rand(5, 4).to(next(model.parameters())))
        return model.state_dict()

    assert as_eager(scenario).recorded


class Skipping(optim.SGD):
    skip = False

    def step(self):
        if not self.skip:
            super().step()


def test_it_sees_the_attributes_that_the_step_has_assigned_by_then():
    def scenario(capture):
        model, latest, log = mlp(), Namespace(), []
        optimizer = Skipping(model.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: log.append(latest.mean))

        @capture
        def step(x):
            for optimizer.skip in (True, False):
                latest.mean = x.mean() + optimizer.skip
                train(model, optimizer, x)

        for _ in range(CALLS):
            step(rand(5, 4))
        return model.state_dict(), log, optimizer.skip

    assert as_eager(scenario).recorded


@pytest.mark.parametrize("stock", [False, True])
def test_a_rate_that_is_changed_only_for_the_step_is_never_missed(stock):
    def scenario(capture):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.01) if stock else orc.optimizer(model, optim.SGD, lr=0.01)
        group = optimizer.param_groups[0]

        @capture
        def step(x):
            group["lr"] = 0.001
            train(model, optimizer, x)
            group["lr"] = 0.01

        for _ in range(CALLS):
            step(rand(5, 4))
        return model.state_dict()

    assert not as_eager(scenario).recorded


class Accumulating(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 8 == 0:
            super().step()
            self.zero_grad()


def test_gradients_that_it_clears_now_and_then_stay_cleared():
    def scenario(capture):
        model = mlp()
        optimizer = Accumulating(model.parameters(), 0.001)
        step = capture(lambda x: (score(model(x)).backward(), optimizer.step()))
        for _ in range(31):
            step(rand(5, 4))
        return model.state_dict(), [p.grad for p in model.parameters()]

    assert as_eager(scenario).recorded


@pytest.mark.parametrize("change", ["setattr", ".data"])
def test_what_it_may_assign_is_not_used_afterwards(change):
    def scenario(capture):
        model, calls = nn.Sequential(mlp(), nn.LeakyReLU()), []
        optimizer, weight = optim.SGD(model.parameters(), 0.01), model[0][0].weight

        def by_name(*_):
            if calls.append(1) or len(calls) % 10 == 0:
                setattr(model[1], "negative_slope", 0.05 * len(calls))  # noqa: B010

        def by_data(*_):
            if calls.append(1) or len(calls) % 10 == 0:
                weight.data = weight.data / 2

        optimizer.register_step_post_hook(by_name if change == "setattr" else by_data)
        step = capture(lambda x: (train(model, optimizer, x), model(x).detach()))
        return [step(rand(5, 4)) for _ in range(CALLS)]

    assert not as_eager(scenario).recorded


def test_a_setting_that_a_hook_changes_now_and_then_is_not_replayed():
    model, calls, settings = mlp(), [], {"scale": 1.0}
    optimizer = optim.SGD(model.parameters(), 0.01)
    optimizer.register_step_post_hook(lambda *_: calls.append(1) or settings.update(scale=1.0 + len(calls) // 10))
    step = orc.capture(lambda x: train(model, optimizer, x) or x * settings["scale"])
    assert [step(torch.ones(5, 4).double()).mean() for _ in range(12)] == [1] * 9 + [2] * 3
    assert "reads `settings` after" in step.reason


def test_a_change_that_could_not_be_foreseen_raises():
    model, calls, settings = mlp(), [], {"scale": 1.0}
    optimizer, other_name = optim.SGD(model.parameters(), 0.01), settings
    optimizer.register_step_post_hook(lambda *_: calls.append(1) or other_name.update(scale=1.0 + len(calls) // 10))
    step = orc.capture(lambda x: train(model, optimizer, x) or x * settings["scale"])
    for _ in range(9):
        step(rand(5, 4))
    with pytest.raises(orc.OrchestratorError, match=r"`scale` in `settings`.*middle of a replay"):
        step(rand(5, 4))
    assert step(torch.ones(5, 4).double()).mean() == 2 and not step.recorded


def test_a_scheduler_may_be_made_inside_the_step():
    def scenario(capture):
        model, held = mlp(), Namespace(scheduler=None)
        optimizer = optim.SGD(model.parameters(), 0.01)

        @capture
        def step(x):
            held.scheduler = held.scheduler or optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            train(model, optimizer, x)
            held.scheduler.step()

        for _ in range(CALLS):
            step(rand(5, 4))
        return model.state_dict()

    assert as_eager(scenario).recorded


def test_a_rate_that_is_read_through_a_kept_group_follows_the_scheduler():
    def scenario(capture):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.01)
        scheduler, group = optim.lr_scheduler.StepLR(optimizer, 8), optimizer.param_groups[0]
        step = capture(lambda x: train(model, optimizer, x) or scheduler.step() or x * group["lr"])
        return [step(rand(5, 4)) for _ in range(CALLS)]

    assert not as_eager(scenario).recorded


class Flagging(optim.SGD):
    def step(self):
        self.clipped |= bool(nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 50.0) > 50)
        super().step()


@pytest.mark.parametrize("wrapped_at", [None, 8])
def test_what_it_writes_after_the_step_has_is_kept_and_a_new_step_method_is_noticed(wrapped_at):
    def scenario(capture):
        model, seen = mlp(), []
        optimizer = (optim.SGD if wrapped_at else Flagging)(model[0].parameters(), 0.001)

        @capture
        def step(x):
            optimizer.clipped = False
            model.zero_grad()
            score(model(x)).backward()
            optimizer.step()

        for n in range(CALLS):
            if n == wrapped_at:
                optimizer.step = lambda: seen.append(model[2].weight.grad.clone())
            step(rand(5, 4) * (30 if n % 3 else 0.01))
            seen.append(optimizer.clipped)
        return seen

    assert as_eager(scenario).recorded
