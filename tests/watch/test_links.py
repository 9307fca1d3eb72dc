"""Tensors that are linked to each other, by autograd, by memory or by being the same object, stay so."""

import copy
import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from helpers import TIGHT, Own, looped, mlp, rand
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc
from orchestrator.fallbacks import FallbackWarning

WAYS = ["container", "recorded", "plain"]


def trained(members, step, way, placed=None, container=orc.Ensemble, stock=torch.optim.AdamW):
    """The results of ten steps, the weights, and the report. `step(call, x)` gives a loss and a result."""
    torch.manual_seed(1)
    model = nn.ModuleList(members) if way in ("loop", "plain") else container(members, merge="list")
    optimizer = stock(model.parameters(), lr=0.05, weight_decay=0.1)

    def by_hand(*args):
        return [m(*(a[i] if container is orc.Split else a for a in args)) for i, m in enumerate(model)]

    def whole(x):
        optimizer.zero_grad()
        loss, result = step(by_hand if way in ("loop", "plain") else model, x)
        loss.backward()
        optimizer.step()
        return loss.detach(), result()

    call = orc.capture(whole) if way in ("recorded", "plain") else whole
    with warnings.catch_warnings(), placed(model) if placed else nullcontext():
        warnings.filterwarnings("ignore", ".*(stay in the driver|shares the memory of a placed)", FallbackWarning)
        results = [call(rand(6, 4)) for _ in range(10)]
        report = orc.explain(model)
    return (results, model.state_dict()), report


def same_as_the_loop(make, step, way, **options):
    def members():
        torch.manual_seed(0)
        return [make(i) for i in range(4)]

    expected, _ = trained(members(), step, "loop", **options | {"placed": None})
    found, report = trained(members(), step, way, **options)
    assert_close(found, expected, **TIGHT)
    return [unit for container in report.containers for unit in container.groups]


def with_features(_):
    return Own(lambda s, x: (h := s.a(x).tanh(), s.b(h)), a=nn.Linear(4, 5), b=nn.Linear(5, 4))


def loss_of(outputs):
    return sum(y.square().mean() + h.square().mean() for h, y in outputs)


def hooked(call, x):
    for h, _ in (outputs := call(x)):
        h.register_hook(lambda grad: 0.1 * grad)
    return loss_of(outputs), lambda: None


def retained(call, x):
    (outputs := call(x))[0][0].retain_grad()
    return loss_of(outputs), lambda: outputs[0][0].grad.clone()


def differentiated(call, x):
    loss = loss_of(outputs := call(x))
    grads = torch.autograd.grad(loss, [h for h, _ in outputs], retain_graph=True)
    return loss, lambda: grads


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("step", [hooked, retained, differentiated])
def test_the_gradient_at_an_output_from_which_another_is_computed(step, way):
    same_as_the_loop(with_features, step, way)


def test_such_members_stay_in_the_driver(placed):
    (unit,) = same_as_the_loop(with_features, hooked, "container", placed=placed)
    assert unit.worker is None and "computed from another" in unit.reason


def test_such_members_fuse_in_a_plain_loop_that_asks_for_no_such_gradient():
    (unit,) = same_as_the_loop(with_features, lambda call, x: (loss_of(call(x)), lambda: None), "plain")
    assert unit.execution == "fused"


@pytest.mark.parametrize("way", WAYS)
def test_a_weight_that_is_returned(way):
    def step(call, x):
        outputs = call(x)
        return loss_of(outputs), lambda: [bias.data.clamp_(-0.1, 0.1).clone() for bias, _ in outputs]

    same_as_the_loop(lambda _: Own(lambda s, x: (s.a.bias, s.a(x).sin()), a=nn.Linear(4, 4)), step, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("widths", [[5] * 4, [5, 6, 7, 8]])
def test_a_bias_that_a_second_derivative_does_not_reach(widths, way):
    def step(call, x):
        x = x.clone().requires_grad_()
        (force,) = torch.autograd.grad(sum(call(x)).sum(), x, create_graph=True)
        return force.square().mean(), lambda: None

    same_as_the_loop(lambda i: mlp(4, widths[i], 1, activation=nn.Tanh), step, way)


def attending(_):
    def forward(self, query, key):
        return self.q(query).sin() if query is key else self.q(query) + self.k(key)

    return Own(forward, q=nn.Linear(4, 4), k=nn.Linear(4, 4))


ARGUMENTS = {
    "one tensor": (orc.Ensemble, lambda x: (x, x)),
    "two, and then one": (orc.Ensemble, lambda x: (x, x if x[0, 0] > 0 else x * 2)),
    "one list": (orc.Split, lambda x: [[x, x * 2, x * 3, x * 4]] * 2),
    "two lists, equal in part": (orc.Split, lambda x: ([x] * 4, [x, x, x * 1, x * 1])),
    "one stack": (orc.Split, lambda x: [torch.stack([x] * 4)] * 2),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_tensor_that_is_given_twice(name, gradient, way):
    container, arguments = ARGUMENTS[name]

    def step(call, x):
        return sum(y.square().mean() for y in call(*arguments(x.clone().requires_grad_(gradient)))), lambda: None

    units = same_as_the_loop(attending, step, way, container=container)
    assert way == "plain" or all(unit.execution == "fused" for unit in units)


def with_a_view(registered):
    def forward(self, x):
        self.statistics.mul_(0.9).add_(x.mean(0))
        return self.a(x - self.mean), x * 2

    member = Own(forward, a=nn.Linear(4, 4))
    member.register_buffer("statistics", torch.zeros(2, 4).double())
    (member.register_buffer if registered else member.__setattr__)("mean", member.statistics[0])
    return member


@pytest.mark.parametrize("way", WAYS)
def test_a_view_of_a_buffer_that_the_forward_edits(way):
    same_as_the_loop(lambda _: with_a_view(False), lambda call, x: (loss_of(call(x)), lambda: None), way)


@pytest.mark.parametrize("registered", [False, True])
def test_such_a_view_stays_in_the_driver(placed, registered):
    step = lambda call, x: (loss_of(call(x)), lambda: None)  # noqa: E731
    units = same_as_the_loop(lambda _: with_a_view(registered), step, "container", placed=placed)
    assert all("keeps a view" in unit.reason for unit in units), units


def test_an_attribute_that_is_a_view_of_a_weight_is_not_placed(placed):
    members = [nn.Linear(4, 4) for _ in range(4)]
    members[1].row = members[1].weight.detach()[2]
    with pytest.raises(orc.OrchestratorError, match=r"member 1 .* shares its memory"), placed(orc.Ensemble(members)):
        pass


@pytest.mark.parametrize("edit", [torch.Tensor.t_, lambda x: x.unsqueeze_(0)])
def test_a_recorded_for_each_that_changes_the_shape_of_an_argument(edit):
    def apply(member, x):
        return member(edit(x)).detach()

    models = orc.Split([mlp() for _ in range(4)])
    step = orc.capture(orc.for_each(apply))
    for x in rand(8, 4, 4, 4):
        expected = torch.stack([apply(member, own) for member, own in zip(copy.deepcopy(models), x.clone())])
        assert_close(step(models, x), expected, **TIGHT)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_checkpoint_around_a_container_moves_its_statistics_twice(recorded):
    model = orc.Ensemble(
        [nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)) for _ in range(3)]
    ).double()
    twin = looped(model)

    def step(model, x):
        model.zero_grad()
        checkpoint(model, x, use_reentrant=False).square().mean().backward()

    ours = orc.capture(step) if recorded else step
    for x in rand(7, 5, 4):
        ours(model, x), step(twin, x)
    assert_close(model.state_dict(), twin.state_dict(), **TIGHT)
    assert orc.explain(model).containers[0].groups[0].execution == "fused"


def test_a_checkpoint_around_a_router_in_a_step_that_is_not_recorded():
    model, router = orc.Routed([mlp() for _ in range(4)]), nn.Linear(4, 4).double()

    def mixture(model, x):
        scores = router(x).softmax(1)
        return model(x, torch.zeros_like(scores).scatter(1, *reversed(scores.topk(2))))

    def step(model, x):
        router.zero_grad()
        (loss := checkpoint(mixture, model, x, use_reentrant=False).square().mean()).item()
        loss.backward()
        return router.weight.grad.clone()

    ours, twin = orc.capture(step), looped(model)
    for x in rand(4, 9, 4):
        assert_close(ours(model, x), step(twin, x), **TIGHT)


def test_a_thread_that_leaves_the_fast_path_finishes_before_another_enters():
    model = orc.Ensemble([mlp() for _ in range(3)])
    optimizer = orc.optimizer(model, torch.optim.Adam)
    for x in rand(8, 5, 4):
        optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()
    (stack,), half_way, entered = model.stacks(), threading.Event(), threading.Event()
    parameters, path = stack.weights.parameters, stack.fast_path

    class Slow(list):
        def __iter__(self):
            if threading.current_thread() is reader and not path.active:
                half_way.set()
                entered.wait(0.3)
            return super().__iter__()

    reader = threading.Thread(target=lambda: parameters[0].sum())
    stack.weights.parameters = Slow(parameters)
    assert path.active
    reader.start()
    assert half_way.wait(10) and path.enter()
    entered.set()
    reader.join()
    assert path.active and stack.grads.holding and nn.Parameter not in map(type, parameters)
