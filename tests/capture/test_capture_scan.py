"""`step.scan` against the loop of the function's eager calls. Those that take `device` run on a GPU too."""

import copy
import dataclasses
import random
import signal
import tracemalloc
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TIGHT, Headed, Own, grads, looped, mlp, rand, same_state, score
from racing import on, pair, training_step
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import collector
from orchestrator.capture.recorded_call import Recording
from orchestrator.capture.replay import graphs
from orchestrator.capture.scan import Scan


def loop_of(function, *tensors):
    return torch.stack([function(*own) for own in zip(*tensors)])


@pytest.fixture
def guard_checks(monkeypatch):
    calls, admit = [], Recording.admit
    monkeypatch.setattr(Recording, "admit", lambda *args: calls.append(1) or admit(*args))
    return calls


def random_program(rng, device):
    """A model, and what makes a step for it and its batches. The same seed gives the same program."""
    routed, dropout, stock = rng.random() < 0.4, rng.random() < 0.3, rng.random() < 0.3
    schedule, accumulates = rng.choice([None, None, "inside", "between"]), rng.random() < 0.3 and not routed
    members = [nn.Sequential(mlp(), nn.Dropout(0.2 * dropout)) for _ in range(3)]
    model = Headed(orc.Routed(members) if routed else orc.Ensemble(members, merge="mean")).to(device)
    kind = rng.choice([optim.Adam, optim.SGD, optim.RMSprop])

    def make(model):
        optimizer = kind(model.parameters(), lr=0.01) if stock else orc.optimizer(model, kind, lr=0.01)
        scheduler, seen = optim.lr_scheduler.ExponentialLR(optimizer, 0.97), torch.zeros((), device=device).double()

        def step(*batch):
            if not accumulates:
                optimizer.zero_grad()
            loss = score(model(*batch))
            loss.backward()
            optimizer.step()
            if schedule == "inside":
                scheduler.step()
            return {"loss": loss.detach(), "seen": seen.add_(batch[0].sum()).clone()}

        return step, scheduler.step if schedule == "between" else lambda: None

    def batches(steps, rows):
        return on(device, (rand(steps, rows, 4), *[torch.randint(3, (steps, rows))] * routed))

    return model, make, batches


@pytest.mark.parametrize("seed", range(24))
def test_a_scan_is_the_loop_of_its_calls(seed, device):
    rng = random.Random(seed)
    model, make, batches = random_program(rng, device)
    twin = copy.deepcopy(model)
    (function, between), (other, others_between) = make(model), make(twin)
    step, eager = orc.capture(function), orc.capture(other).eager
    for number, length in enumerate([rng.randint(1, 9), 12, rng.randint(1, 3), rng.randint(4, 20)]):
        given = batches(length, rng.choice([5, 5, 7]))
        torch.manual_seed(number)
        found = step.scan(*given)
        torch.manual_seed(number)
        expected = [eager(*own) for own in zip(*given)]
        assert_close(found, {key: torch.stack([own[key] for own in expected]) for key in found}, **TIGHT)
        assert step.recorded or length < 12, step.reason
        between(), others_between()
    assert_close(grads(model), grads(twin), **TIGHT)
    same_state(model, twin)


def test_the_guards_run_once_and_still_see_a_change_between_scans(device, guard_checks):
    model, scale = Headed(orc.Ensemble([mlp() for _ in range(3)], merge="mean")), [1.0]
    twin, ours, theirs = pair(model, device)
    inner, other = training_step(model, ours), training_step(twin, theirs)
    step, eager = orc.capture(lambda x: inner(x * scale[0])), lambda x: other(x * scale[0])
    for length, scale[0], most_checks in [(10, 1.0, 20), (100, 1.0, 1), (300, 2.0, 20), (200, 2.0, 1)]:
        guard_checks.clear()
        xs = rand(length, 5, 4).to(device)
        assert_close(step.scan(xs), loop_of(eager, xs), rtol=1e-6, atol=1e-8)
        assert step.recorded and len(guard_checks) <= most_checks


def test_a_bad_label_part_of_the_way(device):
    model = orc.Routed([mlp() for _ in range(3)])
    twin, ours, theirs = pair(model, device)
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)
    xs, labels = on(device, (rand(30, 6, 4), torch.arange(180).view(30, 6) % 3))
    labels[20, 2] = 7
    with pytest.raises(orc.OrchestratorError, match="7"):
        step.scan(xs, labels)
    loop_of(eager, xs[:20], labels[:20])
    same_state(model, twin)
    assert_close(step.scan(xs[:20], labels[:20]), loop_of(eager, xs[:20], labels[:20]), **TIGHT)


def test_a_step_with_no_argument_and_results_of_every_kind(device):
    position = torch.zeros(2, device=device)
    step = orc.capture(lambda by: (position.add_(by), {"none": None, "number": 3, "empty": position[:0]}))
    positions, others = step.scan(2.0, length=600)
    assert step.recorded
    assert_close(positions.cpu(), torch.arange(2.0, 1201, 2).unsqueeze(1).expand(-1, 2))
    assert others["none"] is None and others["number"].tolist() == [3] * 600 and others["empty"].shape == (600, 0)

    @orc.capture
    def silent():
        position.add_(1)

    assert silent.scan(length=20) is None and position.tolist() == [1220, 1220]


def test_arguments_that_are_edited_returned_or_nested(device):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        more: dict

    xs, ys = rand(20, 3).to(device), rand(20, 3).to(device)
    expected = xs * 2 + ys
    assert_close(orc.capture(lambda x: x[1:]).scan(ys), ys[:, 1:])
    step = orc.capture(lambda batch, *, by: batch.x.mul_(by).add_(batch.more["y"]).sum())
    assert_close(step.scan(Batch(xs, {"y": ys}), by=2), expected.sum(1))
    assert_close(xs, expected)
    assert step.recorded


def test_what_cannot_be_replayed_runs_as_the_loop():
    history, weight = [], rand(3, grad=True)
    step = orc.capture(lambda x, history: (history.append(x), x @ weight, x.sum().item())[1:])
    products, sums = step.scan(xs := rand(12, 3), history)
    assert not step.recorded
    assert_close((torch.stack(history), sums), (xs, xs.sum(1)))
    assert_close(torch.autograd.grad(products.sum(), weight)[0], xs.sum(0))


def test_a_step_that_edits_a_tensor_attribute_of_one_member():
    def make():
        member = Own(lambda s, x: s.a(x).sin() * s.gain, a=nn.Linear(4, 3))
        member.gain = torch.ones((), dtype=torch.float64)
        return member

    model = orc.Ensemble([make() for _ in range(3)])
    xs, gains = rand(30, 5, 4), torch.tensor([1.0] * 20 + [2.0] * 10).double()

    def stepper(model):
        return torch.no_grad()(lambda x, gain: (model(x), model[1].gain.copy_(gain))[0])

    expected = loop_of(stepper(looped(model)), xs, gains)
    assert_close(orc.capture(stepper(model)).scan(xs, gains), expected, **TIGHT)


def test_for_each(device, guard_checks):
    def update(model, optimizer, x):
        return training_step(model, optimizer)(x)

    models = orc.Split([mlp() for _ in range(3)])
    twin, ours, _ = pair(models, device)
    theirs = [optim.Adam(member.parameters(), lr=1e-2, eps=1e-3) for member in twin]
    step, xs = orc.capture(orc.for_each(update)), rand(40, 3, 5, 4).to(device)
    expected = loop_of(lambda x: torch.stack(list(map(update, twin, theirs, x))), xs)
    assert_close(step.scan(models, ours, xs), expected, **TIGHT)
    assert step.recorded and step.fused and len(guard_checks) < 12


@pytest.mark.parametrize("routed", [False, True])
def test_on_workers(placed, routed, guard_checks):
    members = [mlp() for _ in range(4)]
    model = Headed(orc.Routed(members) if routed else orc.Ensemble(members, merge="mean"))
    twin, ours, theirs = pair(model, "cpu")
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)
    with placed(model):
        for length in (14, 40):
            guard_checks.clear()
            given = rand(length, 8, 4), *[torch.arange(length * 8).view(length, 8) % 4] * routed
            assert_close(step.scan(*given), loop_of(eager, *given), **TIGHT)
        assert step.recorded and len(guard_checks) == 1
    same_state(model, twin)


def test_memory_does_not_grow_with_the_length():
    step = orc.capture(lambda x: x.sin().sum())

    def peak(xs):
        tracemalloc.start()  # which sees each tensor's Python object, and not its values
        step.scan(xs)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    # A full collection empties Python's free lists of dicts and tuples, whose filling would look like growth.
    with collector.paused():
        step.scan(rand(25_000, 2))
        assert peak(rand(6000, 2)) < 2 * peak(rand(600, 2))


@pytest.mark.parametrize(
    ("args", "length"),
    [((), None), ((rand(3), rand(4)), None), ((rand(3),), 4), ((), 0), ((), 2.5), ((torch.ones(()),), None)],
)
def test_lengths_that_do_not_agree(args, length):
    with pytest.raises(orc.OrchestratorError, match=r"one length|either tensors"):
        orc.capture(lambda *_: pytest.fail("no step is taken")).scan(*args, length=length)


def test_results_that_cannot_be_stacked():
    with pytest.raises(orc.OrchestratorError, match="Step 1 of the scan"):
        orc.capture(lambda x: x[x > 0]).scan(torch.tensor([[1.0, 1.0], [1.0, -1.0]]))


def test_a_step_that_returns_its_loss_with_the_graph(device):
    model = mlp().to(device)
    twin = copy.deepcopy(model)

    def train(model, optimizer, x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    ours, theirs = (optim.SGD(one.parameters(), 0.1) for one in (model, twin))
    xs = rand(30, 5, 4).to(device)
    losses = orc.capture(lambda x: train(model, ours, x)).scan(xs)
    assert_close(losses, torch.stack([train(twin, theirs, x) for x in xs]).detach(), **TIGHT)
    assert not losses.requires_grad


def test_a_step_that_is_not_replayed_keeps_its_graph():
    weight = rand(3, grad=True)
    orc.capture(lambda x: (x * weight).sum()).scan(torch.ones(12, 3)).sum().backward()
    assert weight.grad.tolist() == [12] * 3


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, lambda y: UserDict(y=y), lambda y: SimpleNamespace(y=y)])
def test_an_argument_that_has_an_entry_for_each_step_and_cannot_be_split(wrap):
    step = orc.capture(lambda x, y: x)
    with pytest.raises(orc.OrchestratorError, match="Pass tensors"):
        step.scan(rand(3), wrap(rand(3)))
    assert step.scan(rand(3), wrap(rand(4))).shape == (3,)


def test_a_dataclass_is_stacked_and_a_length_may_come_from_numpy():
    Scores = dataclasses.make_dataclass("Scores", ["loss", "name"])
    found = orc.capture(lambda: Scores(torch.ones(2), "a")).scan(length=np.int64(3))
    assert found.loss.shape == (3, 2) and found.name == ["a"] * 3


def test_ctrl_c_leaves_all_as_a_whole_step_does(device, monkeypatch):
    count, kept = torch.zeros((), device=device), nn.Module()

    @orc.capture
    def step():
        kept.last = count.add_(1).clone()

    step.scan(length=10)
    assert step.recorded, step.reason
    add = Scan.add
    interrupt = lambda: signal.raise_signal(signal.SIGINT)  # noqa: E731
    if torch.device(device).type == "cuda":
        monkeypatch.setattr(graphs.GraphReplay, "_copy_in", lambda *_: count > 10 and count < 14 and interrupt())
    else:
        monkeypatch.setattr(Scan, "add", lambda scan, result: (add(scan, result), scan.done == 20 and interrupt()))
    with pytest.raises(KeyboardInterrupt):
        step.scan(length=600)
    assert 11 < count < 600 and kept.last == count
