"""Edits of an optimiser's state through what the user has kept of it, against the stock optimiser."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import TIGHT, looped, mlp, rand
from torch import optim
from torch.testing import assert_close

import orchestrator as orc

# Each is a generator that runs to its next `yield` every few steps.


def assigned_data(optimizer, weight):
    optimizer.state[weight]["exp_avg"].data = torch.zeros_like(weight)
    yield


def offloaded_and_back(optimizer, weight):
    for entry in optimizer.state.values():
        for tensor in entry.values():
            tensor.data = tensor.data.clone()
    yield


def kept_entry(optimizer, weight):
    entry = optimizer.state[weight]
    yield
    entry["exp_avg"] = torch.ones_like(entry["exp_avg"])
    yield
    entry.clear()
    yield


def kept_entry_given_zeros(optimizer, weight):
    entry, zeros = optimizer.state[weight], torch.zeros_like(weight)
    yield
    entry["exp_avg"] = zeros
    yield
    yield zeros.clone()


def kept_moment(optimizer, weight):
    moment = optimizer.state[weight]["exp_avg"]
    yield
    yield moment.mul_(-3).clone()
    moment.data = torch.zeros_like(moment)
    yield
    yield moment.clone()


def kept_count(optimizer, weight):
    count = optimizer.state[weight]["step"]
    yield
    count.zero_()
    yield


def kept_moment_and_a_new_entry(optimizer, weight):
    moment = optimizer.state[weight]["exp_avg"]
    optimizer.state[weight] = dict(optimizer.state[weight])
    yield
    yield moment.mul_(-3).clone()


HABITS = [
    assigned_data,
    offloaded_and_back,
    kept_entry,
    kept_entry_given_zeros,
    kept_moment,
    kept_count,
    kept_moment_and_a_new_entry,
]


def train(model, optimizer, habit, xs, wrap):
    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    events, seen = habit(optimizer, model[1][0].weight), []
    for n, x in enumerate(xs, 1):
        seen.append(step(x).clone())
        if n % 8 == 0:
            seen.append(next(events, None))
    assert wrap is eager or step.recorded, step.reason
    state = copy.deepcopy(optimizer.state_dict()["state"])
    return seen, [{name: value.cpu().double() for name, value in state[n].items()} for n in sorted(state)]


def compare(habit, device, make, wrap, place=nullcontext):
    model, xs = orc.Ensemble([mlp() for _ in range(4)]).to(device), rand(48, 5, 4).to(device)
    twin = looped(model)
    expected = train(twin, optim.Adam(twin.parameters(), lr=0.01), habit, xs, eager)
    with place(model):
        assert_close(train(model, make(model), habit, xs, wrap), expected, **TIGHT)


def ours(model):
    return orc.optimizer(model, optim.Adam, lr=0.01)


def stock(model):
    return optim.Adam(model.parameters(), lr=0.01)


def eager(step):
    return step


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(("make", "wrap"), [(ours, eager), (ours, orc.capture), (stock, orc.capture)])
def test_in_one_process(habit, make, wrap, device):
    compare(habit, device, make, wrap)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("wrap", [eager, orc.capture])
def test_on_workers(habit, wrap, placed):
    compare(habit, "cpu", ours, wrap, placed)


def test_an_entry_that_was_taken_from_a_kept_state():
    def habit(optimizer, weight):
        state = optimizer.state
        yield
        entry, state = state[weight], None
        yield
        entry["exp_avg"] = torch.ones_like(weight)
        yield

    compare(habit, "cpu", ours, eager)


@pytest.mark.parametrize("wrap", [eager, orc.capture])
def test_an_entry_that_is_kept_before_the_first_step(wrap):
    def habit(optimizer, weight):
        entry = optimizer.state[weight]
        return (entry.clear() for _ in range(2))

    compare(habit, "cpu", ours, wrap)


def test_a_kept_state_outlives_its_optimiser_on_workers(placed):
    def steps(model, optimizer):
        for _ in range(3):
            model(rand(5, 4)).sum().backward()
            optimizer.step()

    model = orc.Ensemble([mlp() for _ in range(4)])
    steps(model, optimizer := ours(model))
    state = optimizer.state_dict()["state"]
    with placed(model):
        steps(model, optimizer)
        del optimizer
    assert state[0]["step"] == 6
