"""The operations across members, and `per_member` as a clipping norm and a `lerp_` weight."""

import copy

import pytest
import torch
from helpers import TIGHT, Headed, grads, looped, mlp, rand, same_state, score
from populations import Population
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc


def normed(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), activation(), nn.Linear(5, 3)).double()


def update(net, optimizer, x):
    optimizer.zero_grad()
    score(net(x)).backward()
    optimizer.step()


KINDS = {"one group": [nn.Tanh] * 4, "several": [nn.Tanh, nn.ReLU, nn.Tanh, nn.GELU]}


@pytest.mark.parametrize("execution", ["auto", "loop"])
@pytest.mark.parametrize("kinds", KINDS)
def test_broadcast_and_average(kinds, execution, device):
    members, server = orc.Split(map(normed, KINDS[kinds]), execution=execution).to(device), normed().to(device)
    for count, member in enumerate(members):
        for _ in range(count):
            member(rand(6, 4).to(device))
    states, weights = copy.deepcopy([member.state_dict() for member in members]), [1, 0, 2, 5]
    members[1][0].weight.data.fill_(torch.nan)
    orc.average_(server, members, torch.tensor(weights))
    for name, tensor in server.state_dict().items():
        mean = sum(weight / 8 * state[name].double() for weight, state in zip(weights, states))
        assert_close(tensor, mean if tensor.is_floating_point() else mean.round().long(), **TIGHT)
    orc.broadcast_(members, server)
    for member in members:
        same_state(member, server, rtol=0, atol=0)
    members[2][0].bias.data.add_(4)
    orc.average_(members[0], members)
    assert_close(members[0][0].bias, server[0].bias + 1, **TIGHT)


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {"eps": 1e-3}),
        (optim.NAdam, {"eps": 1e-3}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (optim.Adagrad, {"initial_accumulator_value": 0.1}),
    ],
)
def test_copying_and_resetting_need_no_new_recording(kind, options, kinds, device):
    population, step = Population(device), orc.capture(orc.for_each(update))
    members = population.members(list(map(normed, KINDS[kinds])))
    optimizer = population.optimizer(members, kind=kind, lr=orc.per_member([0.01, 0.02, 0.03, 0.04]), **options)
    twins, own = population.twins[id(members)], population.twins[id(optimizer)]

    def reset(i):
        own[i] = kind(twins[i].parameters(), lr=0.01 * (i + 1), **options)

    for call in range(12):
        population.run(update, step, members, optimizer, rand(4, 6, 4))
        assert step.recorded or call < 6, step.reason
        if call in (6, 8):
            optimizer.reset([2]), reset(2)
            population.check()
        if call in (7, 8):
            targets, sources = ([0, 2], [2, 0]) if call == 8 else ([1, 0], [0, -1])
            orc.copy_members_(members, targets, torch.tensor(sources), optimizer)
            saved = copy.deepcopy([(twins[i].state_dict(), own[i].state_dict()["state"]) for i in sources])
            for i, (weights, state) in zip(targets, saved):
                twins[i].load_state_dict(weights), own[i].load_state_dict(own[i].state_dict() | {"state": state})
        if call == 9:
            optimizer.reset(), list(map(reset, range(4)))
    population.check()


@pytest.mark.parametrize("kind", [optim.Adam, optim.Rprop])
def test_resetting_and_copying_beside_a_head(kind):
    model = Headed(orc.Ensemble([mlp() for _ in range(3)]))
    twin = looped(model)
    ours, theirs = orc.optimizer(model, kind), kind(twin.parameters())
    for call in range(8):
        x = rand(5, 4)
        update(model, ours, x), update(twin, theirs, x)
        if call == 4:
            ours.reset(1), [theirs.state.pop(parameter) for parameter in twin.members[1].parameters()]
        if call == 5:
            orc.copy_members_(model.members, [0], [1], ours), orc.copy_members_(twin.members, [0], [1], theirs)
        if call == 6:
            ours.reset(), theirs.state.clear()
    same_state(model, twin, rtol=1e-6, atol=1e-8)


def test_a_whole_federated_round_is_recorded(device):
    found = []
    for execution in ("auto", "loop"):
        torch.manual_seed(0)
        server, clients = normed().to(device), orc.Split([normed() for _ in range(3)], execution=execution).to(device)
        optimizer, train = orc.optimizer(clients, optim.SGD, lr=0.01, momentum=0.5), orc.for_each(update)

        @orc.capture
        def one_round(x, server=server, clients=clients, optimizer=optimizer, train=train):
            orc.broadcast_(clients, server)
            optimizer.reset()
            train(clients, optimizer, x), train(clients, optimizer, -x)
            orc.average_(server, clients, [1, 2, 3])

        for _ in range(9):
            one_round(rand(3, 6, 4).to(device))
        found.append(server.state_dict())
        assert one_round.recorded == (execution == "auto"), one_round.reason
    assert_close(*found, **TIGHT)


def test_a_backward_after_a_broadcast_raises():
    members = orc.Ensemble([mlp() for _ in range(3)])
    loss = members(rand(5, 4)).sum()
    orc.broadcast_(members, mlp())
    with pytest.raises(orc.OrchestratorError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("widths", [[6, 6, 6], [5, 6, 5]])
def test_a_clipping_norm_and_a_lerp_weight_for_each_member(widths, device):
    model = Headed(orc.Ensemble([mlp(4, width, 3) for width in widths])).to(device)
    twin, values, x = looped(model), [0.1, 0.5, 0.9], rand(5, 4).to(device)
    score(model(x)).backward(), score(twin(x)).backward()
    pairs = list(zip([*twin.members, twin.head], [*values, 0.2]))
    norms = orc.clip_grad_norm_(model, orc.per_member(values, default=0.2))
    expected = torch.stack([nn.utils.clip_grad_norm_(part.parameters(), value) for part, value in pairs])
    assert_close((norms, grads(model)), (expected, grads(twin)), **TIGHT)

    source = Headed(orc.Ensemble([mlp(4, width, 3) for width in widths])).to(device)
    orc.lerp_(model, source, orc.per_member(values, default=0.2))
    for (part, value), other in zip(pairs, [*source.members, source.head]):
        orc.lerp_(part, other, value)
    same_state(model, twin)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: orc.broadcast_(c, mlp(4, 5, 3)), r"`0.weight` is of shape \(5, 4\) in the module and of shape \(6"),
        (lambda c: orc.broadcast_(mlp(), c), "takes an orc container"),
        (lambda c: orc.average_(nn.Linear(4, 3), c), "`weight` is of shape .* and missing in member 0"),
        (lambda c: orc.average_(c[0].state_dict(), c), "the model itself"),
        (lambda c: orc.average_(c[0], c, [1, 2]), "weights must be 3 finite numbers"),
        (lambda c: orc.average_(c[0], c, [0, 0, 0]), "not all zero"),
        (lambda c: orc.copy_members_(c, [0, 0], [1, 2]), "no target twice"),
        (lambda c: orc.copy_members_(c, [0], [3]), "sources must be indices of the 3 members, but has 3"),
        (lambda c: orc.copy_members_(c, torch.tensor([True]), [1]), "targets must be indices"),
        (lambda c: orc.copy_members_(orc.Split([*c, mlp(4, 5, 3)]), [0, 1], [2, 3]), "in member 1 and .* in member 3"),
        (lambda c: orc.optimizer(c, optim.Adam).reset([0.5]), "members must be indices"),
        (lambda c: orc.clip_grad_norm_(Headed(c), orc.per_member([1, 2, 3])), "default="),
        (lambda c: orc.clip_grad_norm_(c, orc.per_member([1, -2, 3])), "zero or more, not -2"),
        (lambda c: orc.lerp_(Headed(c), Headed(looped(c)), orc.per_member([1, 1, 1])), "default="),
        (lambda c: orc.lerp_(c, looped(c), orc.per_member([1])), "weight has 1 values"),
    ],
)
def test_bad_input_changes_nothing(call, words):
    container = orc.Split([mlp() for _ in range(3)])
    before = copy.deepcopy(container)
    with pytest.raises(orc.OrchestratorError, match=words):
        call(container)
    same_state(container, before, rtol=0, atol=0)
