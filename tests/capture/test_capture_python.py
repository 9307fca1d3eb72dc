"""The Python around a captured step: its arguments, its results, and the many places where settings live."""

import argparse
import collections
import copy
import dataclasses
import enum
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import as_eager, grads, mlp, rand, score
from omegaconf import OmegaConf
from torch import nn, optim

import orchestrator as orc


@dataclasses.dataclass(slots=True)
class Slots:
    beta: float = 1.0


class Defaults:
    beta = 1.0


class Items:
    def __init__(self):
        self.values = {"beta": 1.0}

    def __getitem__(self, name):
        return self.values[name]


def scheduler():
    optimizer = optim.SGD([torch.zeros(1)])
    optimizer.step()
    return optim.lr_scheduler.StepLR(optimizer, 1)


def set_beta(holder):
    holder.beta = 0.1


SETTINGS = {
    "slots": (Slots, lambda c: c.beta, set_beta),
    "a class's default": (Defaults, lambda c: c.beta, set_beta),
    "getattr": (lambda: argparse.Namespace(beta=1.0), lambda c: getattr(c, "beta", 2.0), set_beta),
    "getattr of a new name": (argparse.Namespace, lambda c: getattr(c, "beta", 2.0), set_beta),
    "OmegaConf": (lambda: OmegaConf.create({"loss": {"beta": 1.0}}), lambda c: c.loss.beta, lambda c: set_beta(c.loss)),
    "an interpolation": (lambda: OmegaConf.create({"beta": 1.0, "w": "${beta}"}), lambda c: c.w, set_beta),
    "UserDict": (lambda: collections.UserDict(beta=1.0), lambda c: c["beta"], lambda c: c.update(beta=0.1)),
    "__getitem__": (Items, lambda c: c["beta"], lambda c: c.values.update(beta=0.1)),
    "deque": (lambda: collections.deque([1.0]), sum, lambda c: c.append(0.1)),
    "scheduler": (scheduler, lambda c: c.last_epoch + 1, lambda c: c.step()),
    "transform": (
        lambda: torch.distributions.AffineTransform(0.0, 1.0),
        lambda c: c(torch.ones(())),
        lambda c: setattr(c, "scale", 3.0),
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_followed_wherever_it_lives(name):
    make, read, change = SETTINGS[name]

    def scenario(capture):
        holder = make()
        step = capture(lambda x, *, settings=holder: x * read(settings))
        before = [step(rand(2)) for _ in range(6)]
        assert getattr(step, "recorded", True)
        change(holder)
        return before, [step(rand(2)) for _ in range(6)]

    assert as_eager(scenario).recorded


def test_an_enum_does_not_make_unread_attributes_matter():
    kind, state = enum.Enum("Kind", "ONE TWO").ONE, Defaults()
    step = orc.capture(lambda x: x * kind.value * state.beta)
    for state.calls in range(6):
        step(rand(2))
    assert step.recorded


class Counting:
    calls = 0

    def __enter__(self):
        self.calls += 1

    def __exit__(self, *_):
        pass


def counted(counter):
    with counter:
        return 1 + (counter.calls % 9 == 0)


MOVING = {
    "NumPy's generator": (lambda: np.random.default_rng(1), lambda rng: 1 + (rng.random() < 0.1)),
    "Python's generator": (lambda: random.Random(0), lambda rng: 1 + (rng.random() < 0.1)),
    "an iterator": (lambda: itertools.count(1), lambda numbers: 1 + (next(numbers) % 9 == 0)),
    "a deque": (collections.deque, lambda log: log.append(1) or 1 + (len(log) % 9 == 0)),
    "a context manager": (Counting, counted),
    "a reseeded generator": (torch.Generator, lambda own: torch.rand((), generator=own.manual_seed(3))),
    "a new generator": (tuple, lambda _: torch.rand((), generator=torch.Generator().manual_seed(3))),
    "a rewound generator": (
        torch.Generator,
        lambda own: (
            [state := own.get_state(), torch.rand((), generator=own)][1]
            - torch.rand((), generator=own.set_state(state))
        ),
    ),
    "new_tensor": (lambda: torch.ones(()), lambda t: t.new_tensor([t.add_(1), t]).sum()),
    "the Tensor constructor": (lambda: torch.ones(()), lambda t: torch.Tensor([t.add_(1), t]).sum()),
}


@pytest.mark.parametrize("name", MOVING)
def test_state_that_the_step_moves_is_never_frozen(name):
    make, use = MOVING[name]

    def scenario(capture):
        state = make()
        step = capture(lambda x: x * use(state))
        return [step(rand(2)) for _ in range(40)]

    assert not as_eager(scenario).recorded


def test_a_generator_of_ones_own_is_replayed():
    def scenario(capture):
        generator = torch.Generator()
        step = capture(lambda: torch.rand(2, generator=generator) - torch.rand(2, generator=generator))
        return [step() for _ in range(8)], generator.manual_seed(4) and step()

    assert as_eager(scenario).recorded


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float = 2.0


Pair = collections.namedtuple("Pair", "first second")


def test_batches_of_every_kind_are_replayed():
    def scenario(capture):
        step = capture(lambda batch, more: batch.x * batch.scale + more["pair"].second[0] - more["pair"].first)
        batches = [(Batch(rand(2), 1 + n // 8), {"pair": Pair(rand(2), [rand(2)])}) for n in range(16)]
        return [step(*batch) for batch in batches], [more for _, more in batches]

    assert as_eager(scenario).recorded


def test_one_list_given_twice_is_not_taken_for_two():
    def scenario(capture):
        step, own = capture(lambda a, b: a[0] - 2 * b[0]), [rand(2)]
        return [step(own, own) for _ in range(6)], [step([rand(2)], [rand(2)]) for _ in range(6)]

    assert as_eager(scenario).recorded


EDITS = {
    "dict": (lambda: {"h": rand(2)}, lambda x, state: state.update(h=state["h"] + x)),
    "list": (list, lambda x, log: log.append(2 * x)),
    "nested": (lambda: ({"log": [rand(2)]},), lambda x, state: state[0]["log"].insert(0, x)),
    "dataclass": (lambda: Batch(rand(2)), lambda x, batch: setattr(batch, "x", batch.x + x)),
    "shape": (lambda: rand(2), lambda x, y: (x.unsqueeze_(0), None)[1]),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_an_argument_reaches_the_caller(name):
    make, edit = EDITS[name]

    def scenario(capture):
        step, state, inputs = capture(edit), make(), [rand(2) for _ in range(10)]
        for x in inputs:
            step(x, state)
        return inputs, vars(state) if name == "dataclass" else state

    assert not as_eager(scenario).recorded


def test_an_argument_that_is_new_at_every_call_is_named():
    step = orc.capture(lambda batch: batch.x * 2, require=True)
    with pytest.raises(orc.OrchestratorError, match="a new Namespace at every call"):
        for _ in range(40):
            step(argparse.Namespace(x=rand(2)))


@pytest.mark.parametrize("fused", [False, True])
def test_a_returned_graph_can_be_used_after_another_backward(fused):
    def scenario(capture):
        generator, critic = orc.Ensemble([mlp(4, 4) for _ in range(2)]) if fused else mlp(4, 4), mlp()
        optimizers = [orc.optimizer(net, optim.SGD, lr=0.01) for net in (generator, critic)]

        @capture
        def train_critic(z):
            optimizers[1].zero_grad()
            fake = generator(z)
            score(critic(fake.detach())).backward()
            optimizers[1].step()
            return fake

        for _ in range(12):
            optimizers[0].zero_grad()
            score(critic(train_critic(rand(5, 4)))).backward()
            optimizers[0].step()
        return generator.state_dict()

    assert "autograd graph" in as_eager(scenario).reason


@pytest.mark.parametrize("retain", [False, True])
def test_a_loss_and_its_outputs_may_be_returned_once_their_graph_is_used_up(retain):
    model = orc.Ensemble([mlp() for _ in range(2)])
    optimizer = orc.optimizer(model, optim.SGD)

    @orc.capture
    def step(x):
        optimizer.zero_grad()
        loss = (output := model(x)).mean()
        loss.backward(retain_graph=retain)
        optimizer.step()
        return loss, output

    for _ in range(8):
        step(rand(5, 4))
    assert step.recorded != retain


def test_a_returned_tensor_from_outside_is_that_tensor():
    def scenario(capture):
        total = rand(2)
        step = capture(lambda x: total.add_(x))
        return [step(rand(2)).mul_(0.5).clone() for _ in range(8)], total

    assert as_eager(scenario).recorded


def test_a_gradient_that_is_given_other_data():
    def scenario(capture):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.1)

        @capture
        def clipped_backward(x):
            score(model(x)).backward()
            for p in model.parameters():
                p.grad.data = p.grad.data.clamp(-0.01, 0.01)

        for _ in range(10):
            clipped_backward(rand(5, 4))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return model.state_dict()

    assert as_eager(scenario).recorded


class Shrinking(optim.SGD):
    calls = 0

    def step(self):
        super().step()
        self.calls += 1
        for p in self.param_groups[0]["params"] if self.calls % 7 == 0 else ():
            p.data = p.data * 0.9


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("habit", ["clears", "reads", "hook", "rebinds"])
def test_what_people_do_with_an_optimiser_inside_a_step(habit, stock):
    def scenario(capture):
        model, seen, total, settings = mlp(), [], torch.zeros((), dtype=torch.float64), {"weight": 1.0}
        kind, weight = Shrinking if habit == "rebinds" else optim.Adam, model[0].weight
        optimizer = kind(model.parameters(), lr=0.01) if stock else orc.optimizer(model, kind, lr=0.01)
        if habit == "hook":
            optimizer.register_step_post_hook(lambda *_: total.add_(settings["weight"]))

        @capture
        def step(x):
            if habit == "clears":
                optimizer.state.clear()
            optimizer.zero_grad()
            score(model(x)).backward()
            optimizer.step()
            return optimizer.state[weight]["exp_avg"].norm() if habit == "reads" else model(x).detach()

        for n in range(20):
            seen.append(step(rand(5, 4)))
            if n == 10:
                seen.append(held := optimizer.state_dict()["state"])
                optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(held)})
                settings["weight"] = 0.5
        return seen, total

    assert as_eager(scenario).recorded == (habit in ("reads", "hook"))


class Trainer:
    def __init__(self, scale):
        self.scale = torch.tensor(scale)

    @orc.capture
    def step(self, x):
        return x * self.scale


def test_captured_methods():
    class Child(Trainer):
        def step(self, x):
            return super().step(x) + 1

    class Small:
        __slots__ = ("scale",)
        step = orc.capture(lambda self, x: x * self.scale)
        double = orc.capture(staticmethod(lambda x: 2 * x))

    x, child, small, trainer = torch.ones(()), Child(2.0), Small(), Trainer(2.0)
    small.scale = 5
    for _ in range(6):
        assert [child.step(x), small.step(x), small.double(x), trainer.step(x)] == [3, 5, 2, 2]
    assert trainer.step.recorded and small.step.recorded
    for twin in (copy.copy(trainer), copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
        twin.scale = torch.tensor(7.0)
        assert [twin.step(x), trainer.step(x)] == [7, 2]


@pytest.mark.parametrize("rows", [2, 32])
def test_gated_experts_with_accumulation_are_replayed(rows):
    def scenario(capture):
        execution = "loop" if capture(abs) is abs else "fused"
        model = nn.ModuleList([mlp(4, 8), orc.Routed([mlp() for _ in range(8)], execution=execution)])
        optimizer, seen = orc.optimizer(model, optim.Adam, eps=1e-3), []

        @capture
        def step(x, update):
            values, chosen = (logits := model[0](x)).topk(2, 1)
            score(model[1](x, torch.zeros_like(logits).scatter(1, chosen, values.softmax(1)))).backward()
            if update:
                optimizer.step()
                optimizer.zero_grad()

        for n in range(44):
            step(rand(rows, 4), n % 3 == 2)
            seen.append(getattr(step, "recorded", True))
        return model.state_dict(), grads(model), seen[-6:]

    as_eager(scenario)
