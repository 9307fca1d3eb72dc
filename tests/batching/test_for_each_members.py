"""`orc.for_each` on some of the members, and on members that are not all alike."""

import copy

import pytest
import torch
from helpers import TIGHT, mlp, rand
from populations import Agent, Population, batch, update
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.errors import InputError

SIZE = 5


def masks(count):
    return [torch.ones(SIZE, dtype=torch.bool), *(torch.rand(count - 1, SIZE) < 0.6).unbind()]


def loop_over(population, function, mask, *args):
    """The plain loop over the active members, and zeros for the others."""

    def own(argument, i):
        return population.twins[id(argument)][i] if id(argument) in population.twins else argument[i]

    results = {i: function(*(own(argument, i) for argument in args)) for i in range(SIZE) if mask[i]}
    return torch.stack([results.get(i, args[-1].new_zeros(())) for i in range(SIZE)])


def by_hand(agent, optimizer, x, y):
    loss = update(agent, optimizer, x, y)
    with torch.no_grad():
        agent.log_alpha.mul_(0.9)
        agent.seen += y.sum()
    return loss


def clearing_afterwards(agent, optimizer, x, y):
    loss = update(agent, optimizer, x, y)
    optimizer.zero_grad()
    return loss


def validating(agent, optimizer, x, y):
    return update(agent, optimizer, x, y) + torch.distributions.Normal(x.mean(), 1.0).log_prob(y[0])


def reading(agent, optimizer, x, y):
    return y.new_tensor(update(agent, optimizer, x, y).item())


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("function", [update, by_hand, clearing_afterwards, validating, reading])
@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop])
def test_only_the_active_members_change(function, kind, recorded, device):
    population, each = Population(device), orc.for_each(function)
    members = population.members([Agent(width) for width in (6, 5, 6, 6, 5)])
    optimizer, step = population.optimizer(members, kind=kind), orc.capture(each) if recorded else each
    for mask in masks(13)[::-1][:-1]:
        mask[2] = True
        x, y = batch(SIZE, device)
        x[~mask] = torch.nan
        ours = step(members, optimizer, x, y, active=mask.to(device))
        assert_close(ours, loop_over(population, function, mask, members, optimizer, x, y), **TIGHT)
    assert each.fused == (function is not reading), each.reason
    assert not recorded or step.recorded == each.fused, step.reason
    population.check()


def accumulating(agent, optimizer, x, y):
    (loss := agent.loss(x, y)).backward()
    return loss.detach()


def resetting(agent, optimizer, x, y):
    optimizer.reset() if hasattr(optimizer, "reset") else optimizer.state.clear()
    return update(agent, optimizer, x, y)


def switching(agent, optimizer, x, y):
    agent.train(not agent.training)
    return update(agent, optimizer, x, y)


def editing(agent, optimizer, x, y):
    return update(agent, optimizer, x.mul_(2), y)


@pytest.mark.parametrize("function", [accumulating, resetting, switching, editing])
def test_what_a_mask_cannot_hold_back_is_still_the_loops(function):
    population, step = Population(), orc.for_each(function)
    members = population.members(size=SIZE)
    optimizer = population.optimizer(members)
    for mask in masks(6)[::-1]:
        mask[0], (x, y) = True, batch(SIZE)
        expected = loop_over(population, function, mask, members, optimizer, twin := x.clone(), y)
        assert_close((step(members, optimizer, x, y, active=mask), x), (expected, twin), **TIGHT)
        population.check()


def test_padding_of_idle_members_is_not_computed_on():
    members, labels = orc.Split([mlp() for _ in range(3)]), torch.zeros(3, 2, dtype=torch.long)
    loss = orc.for_each(torch.no_grad(lambda net, x, y: nn.functional.cross_entropy(net(x), y)))
    x, mask = rand(3, 2, 4), torch.tensor([False, True, True])
    expected = loss(members, x, labels, active=mask)
    labels[0] = -1
    assert_close(loss(members, x, labels, active=mask), expected)


def test_a_call_in_the_loop_does_not_unbatch_later_ones():
    population, steps = Population(), {function: orc.for_each(function) for function in (update, reading)}
    members = population.members(size=SIZE)
    optimizer = population.optimizer(members)
    for function, mask in zip([update, reading, update, update], masks(4)):
        mask[0], given = True, (members, optimizer, *batch(SIZE))
        assert_close(steps[function](*given, active=mask), loop_over(population, function, mask, *given), **TIGHT)
        assert steps[update].fused, steps[update].reason
    population.check()


def test_a_backward_outside_leaves_the_idle_members_without_gradients():
    members = orc.Split([mlp() for _ in range(3)])
    orc.for_each(lambda net, x: net(x).sum())(members, rand(3, 2, 4), active=[True, False, True]).sum().backward()
    assert [member[0].weight.grad is None for member in members] == [False, True, False]


@pytest.mark.parametrize("recorded", [False, True])
def test_the_streams_of_idle_members_wait(recorded, device):
    members = orc.Split([mlp() for _ in range(SIZE)]).to(device)
    draw = orc.for_each(lambda net: torch.rand(2, device=device), seeds=range(SIZE))
    step, own = orc.capture(draw) if recorded else draw, [torch.Generator(device).manual_seed(i) for i in range(SIZE)]
    for mask in masks(10):
        idle = torch.zeros(2, device=device)
        expected = [torch.rand(2, generator=one, device=device) if on else idle for one, on in zip(own, mask)]
        assert_close(step(members, active=mask.to(device)), torch.stack(expected), rtol=0, atol=0)
    assert draw.fused and (not recorded or step.recorded), step.reason


@pytest.mark.gpu
@pytest.mark.null_device
def test_seeded_draws_are_made_inside_one_graph():
    import nullcuda

    members, x = orc.Split([mlp() for _ in range(SIZE)]).cuda(), rand(SIZE, 3, 4).cuda()
    noisy = torch.no_grad(lambda net, x: net(x + torch.randn_like(x)))
    step, eager = orc.capture(orc.for_each(noisy, seeds=range(SIZE))), orc.for_each(noisy, seeds=range(SIZE))
    for _ in range(8):
        assert_close(step(members, x), eager(members, x), **TIGHT)
    with nullcuda.counting() as counts:
        step(members, x)
    assert step.reason is None and (counts["graph_launches"], counts["waits"]) == (1, 0)


@pytest.mark.parametrize("active", [[True, False], torch.ones(3), torch.ones(3, 1, dtype=torch.bool)])
def test_a_bad_mask_is_refused(active):
    with pytest.raises(InputError, match="a bool for each of the 3 members"):
        orc.for_each(lambda net: 0)(orc.Split([mlp() for _ in range(3)]), active=active)


def test_a_function_keeps_its_own_argument_of_that_name():
    members = orc.Split([mlp() for _ in range(3)])
    assert orc.for_each(lambda net, active: active + 1)(members, active=torch.arange(3)).tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="could be for it or for"):
        orc.for_each(lambda net, **more: 0)(members, active=[True] * 3)


@pytest.mark.parametrize("function", [update, editing])
def test_a_slice_is_stepped_with_the_optimiser_of_the_whole(function):
    population, step = Population(), orc.for_each(function)
    members = population.members(size=SIZE)
    optimizer = population.optimizer(members)
    for rows in (slice(0, 3), slice(1, None, 2), slice(0, 3), slice(2, None)):
        mask, (x, y) = torch.zeros(SIZE, dtype=torch.bool), batch(SIZE)
        mask[rows] = True
        expected = loop_over(population, function, mask, members, optimizer, twin := x.clone(), y)
        assert_close((step(members[rows], optimizer, x[rows], y[rows]), x), (expected[rows], twin), **TIGHT)
        assert step.fused == (function is update)
    population.check()


@pytest.mark.parametrize("recorded", [False, True])
def test_members_with_unequal_rows_are_batched_by_size(recorded, device):
    population, each = Population(device), orc.for_each(update)
    members = population.members(size=SIZE)
    optimizer, step = population.optimizer(members), orc.capture(each) if recorded else each
    for _ in range(8):
        x, y = (orc.per_member([rand(rows, *rest).to(device) for rows in (4, 7, 4, 7, 2)]) for rest in ((4,), ()))
        population.run(update, step, members, optimizer, x, y)
    assert each.fused and (not recorded or step.recorded), (each.reason, step.reason)
    assert [unit.members for unit in orc.explain(step).containers[0].groups] == [(0, 2), (1, 3), (4,)]
    population.check()


def unless_frozen(agent, optimizer, x, y):
    return update(agent, optimizer, x, y) if agent.log_alpha.requires_grad else agent.loss(x, y)


def test_one_odd_member_does_not_unbatch_the_others():
    population, step = Population(), orc.for_each(unless_frozen)
    members = population.members(size=SIZE)
    optimizer = population.optimizer(members, kind=optim.SGD, lr=0.1, momentum=orc.per_member([0, 0.5, 0.9, 0.9, 0.7]))
    for n in range(9):
        for member in (members[3], population.twins[id(members)][3]):
            member.requires_grad_(n not in (3, 4, 5))
        population.run(unless_frozen, step, members, optimizer, *batch(SIZE))
        assert step.fused, step.reason
    assert [unit.members for unit in orc.explain(members).containers[0].groups if len(unit.members) > 1] == [(1, 2, 4)]
    population.check()


def test_members_that_each_run_alone_are_not_called_fused():
    nets = [mlp() for _ in range(3)]
    for n, net in enumerate(nets):
        net.penalty = n
    step = orc.for_each(lambda net, x: net(x).sum() * net.penalty)
    step(members := orc.Split(nets), rand(3, 2, 4))
    assert not step.fused and "`penalty`" in step.reason and step.reason in str(orc.explain(step))
    assert {unit.execution for unit in orc.explain(members).containers[0].groups} == {"loop"}


class Committee(nn.Module):
    def __init__(self):
        super().__init__()
        self.critics = orc.Ensemble([mlp(4, 6, 1) for _ in range(3)], merge="mean")

    def loss(self, x, y):
        return (self.critics(x).squeeze(-1) - y).square().mean()


@pytest.mark.parametrize("recorded", [False, True])
def test_members_that_hold_containers(recorded, device):
    population, each = Population(device), orc.for_each(update)
    members = population.members(Committee, SIZE)
    optimizer, step = population.optimizer(members), orc.capture(each) if recorded else each
    for n in range(20):
        x, y = batch(SIZE, device)
        if n % 7 == 0 and n < 10:  # an evaluation of one member by itself
            with torch.no_grad():
                assert_close(members[1].loss(x[0], y[0]), population.twins[id(members)][1].loss(x[0], y[0]), **TIGHT)
        population.run(update, step, members, optimizer, x, y)
        assert each.fused, each.reason
    assert not recorded or step.recorded, step.reason
    population.check()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda net, x: nn.init.trunc_normal_(net[0].weight).sum(), "torch.nn.init.trunc_normal_"),
        (lambda net, x: copy.deepcopy(net.state_dict())["0.bias"], "copy.deepcopy"),
        (lambda net, x: torch.distributions.Gamma(net(x).exp(), 1.0).mean.tolist()[0][0], None),
    ],
)
def test_a_reason_names_the_function_that_the_line_has_called(function, name):
    step = orc.for_each(function)
    step(orc.Split([mlp() for _ in range(3)]), rand(3, 2, 4))
    assert not step.fused and (f"it calls {name}" in step.reason if name else "calls torch" not in step.reason)


def test_a_stock_optimiser_for_each_member_is_named():
    step, members = orc.for_each(update), orc.Split([Agent() for _ in range(3)]).double()
    step(members, orc.per_member([optim.Adam(member.parameters()) for member in members]), *batch())
    assert "from orc.optimizer" in step.reason


def test_averages_and_copies_are_recorded_with_tensors(device):
    def round_(server, clients, optimizer, x, y, sizes):
        ranking = each(clients, optimizer, x, y).argsort()
        orc.copy_members_(clients, ranking[-2:], ranking[:2], optimizer)
        orc.average_(server, clients, sizes)

    each, first, found = orc.for_each(update), orc.Split([Agent() for _ in range(SIZE)]).double().to(device), []
    for step in (round_, captured := orc.capture(round_)):
        clients, server = copy.deepcopy(first), copy.deepcopy(first[0])
        optimizer = orc.optimizer(clients, optim.Adam, eps=1e-3)
        torch.manual_seed(1)
        for _ in range(9):
            step(
                server,
                clients,
                optimizer,
                *batch(SIZE, device),
                torch.randint(3, (SIZE,)).add_(torch.eye(SIZE)[0].long()).to(device),
            )
        found.append(
            trees.map_tensors(torch.clone, (server.state_dict(), clients.state_dict(), optimizer.state_dict()))
        )
    assert captured.recorded and captured.reason is None, captured.reason
    assert_close(*((*own[:2], own[2]["state"]) for own in found), **TIGHT)
    with pytest.raises(InputError, match="none negative"):
        captured(server, clients, optimizer, *batch(SIZE, device), torch.full((SIZE,), -1, device=device))
        captured.flush()
    assert_close(server.state_dict(), found[1][0], rtol=0, atol=0)


def test_containers_that_come_to_share_a_layer_lose_no_step():
    @orc.for_each
    def towards(member, target, optimizer, x):
        optimizer.zero_grad()
        (member(x) - target(x).detach() - 1).square().mean().backward()
        optimizer.step()

    members, targets = (orc.Split([mlp() for _ in range(SIZE)]) for _ in range(2))
    twins, twin_targets = (copy.deepcopy(list(one)) for one in (members, targets))
    optimizer = orc.optimizer(members, optim.SGD, lr=0.1)
    for n, x in enumerate(rand(8, SIZE, 3, 4)):
        if n == 4:
            assert towards.fused
            for member, target in zip([*members, *twins], [*targets, *twin_targets]):
                target[0] = member[0]
        towards(members, targets, optimizer, x)
        for twin, target, own in zip(twins, twin_targets, x):
            towards.__wrapped__(twin, target, optim.SGD(twin.parameters(), lr=0.1), own)
    assert_close(members.state_dict(), nn.ModuleList(twins).state_dict(), **TIGHT)
    assert "weights in common" in towards.reason
