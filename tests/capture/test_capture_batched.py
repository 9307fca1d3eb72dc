"""Any loop that was recorded is batched, and gives what its operators give one by one."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, mlp, rand
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.capture.function import Captured
from orchestrator.capture.passes import batch
from orchestrator.capture.replay import batch_check
from orchestrator.errors import CaptureError
from orchestrator.fallbacks import FallbackWarning


def saved_operators(step):
    """The share of the recorded operators that a replay does not run."""
    assert step.recorded and step.reason is None, step.reason
    replayer = step.replayers()[0]
    return 1 - len(replayer.nodes) / len(replayer.recording.trace.nodes)


class Lion(optim.Optimizer):
    def __init__(self, params, lr, counts=False):
        super().__init__(params, {"lr": lr, "counts": counts})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["mean"], state["step"] = torch.zeros_like(p), 0
                if group["counts"]:
                    state["step"] += 1
                p.add_(state["mean"].lerp(p.grad, 0.1).tanh(), alpha=-group["lr"] / (1 + state["step"]))
                state["mean"].lerp_(p.grad, 0.01)


class UnitRows(optim.Adam):
    def __init__(self, params, lr, eps=1e-3, odd=lambda self: True):
        super().__init__(params, lr=lr, eps=eps)
        self.first, self.odd = self.param_groups[0]["params"][0], odd

    def step(self, closure=None):
        with torch.no_grad():
            self.first.grad -= (self.first.grad * self.first).sum(1, keepdim=True) * self.first
        if self.odd(self) is not False:
            super().step(closure=closure)
        with torch.no_grad():
            self.first /= self.first.norm(dim=1, keepdim=True)


def summed(loss_of):
    def step(nets, optimizers, x):
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = sum(loss_of(net, x) for net in nets)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return step


def one_each(nets, optimizers, x):
    losses = []
    for net, optimizer in zip(nets, optimizers):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def residual(net, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().mean() + net(x).mean()


def together(nets):
    return [optim.Adam(nets.parameters(), lr=0.01, eps=1e-3)]


def apart(kind, **options):
    return lambda nets: [kind(net.parameters(), lr=0.01 * (n + 1), **options) for n, net in enumerate(nets)]


def smooth():
    return mlp(4, 6, 6, 3, activation=nn.Tanh)


LOOPS = {
    "dropout": (summed(lambda net, x: F.dropout(net(x), 0.3).square().mean()), together),
    "an input made in the loop": (summed(lambda net, x: net(torch.cat([x[:, :3], x[:, :1]], 1)).mean()), together),
    "a derivative each": (summed(residual), together),
    "Adam each": (one_each, apart(optim.Adam, eps=1e-3)),
    "SGD each": (one_each, apart(optim.SGD, momentum=0.9)),
    "an optimiser of one's own each": (one_each, apart(Lion)),
    "a subclass of Adam each": (one_each, apart(UnitRows)),
}


def against_the_loop(function, make_optimizers, device, make=smooth, size=12, between=lambda *_: None):
    first, found = nn.ModuleList(make() for _ in range(size)).to(device), []
    for step in (function, captured := orc.capture(function)):
        nets = copy.deepcopy(first)
        optimizers, losses = make_optimizers(nets), []
        torch.manual_seed(1)
        for n in range(14):
            losses.append(step(nets, optimizers, rand(5, 4).to(device)))
            between(n, optimizers)
        found.append((losses, nets.state_dict(), [p.grad for p in nets.parameters()], torch.rand(3, device=device)))
    assert_close(*found, **TIGHT)
    return captured, nets


@pytest.mark.parametrize("name", LOOPS)
def test_the_loops_that_people_write(name, device):
    step, nets = against_the_loop(*LOOPS[name], device)
    assert saved_operators(step) > 0.5
    for report in map(orc.explain, (step, nets, list(nets))):
        assert {unit.execution for entry in report.containers for unit in entry.groups} == {"fused"}, report
    assert f"at {__file__}:" in str(orc.explain(step)) and "are batched" in str(orc.explain(step))


def scheduled(make_scheduler, times=1, kind=optim.Adam, **options):
    def make(nets):
        return [(one, make_scheduler(one)) for one in apart(kind, eps=1e-3, **options)(nets)]

    def step(nets, pairs, x):
        for net, (optimizer, scheduler) in zip(nets, pairs):
            for _ in range(times):
                loss = one_each([net], [optimizer], x)
                scheduler.step()
        return loss

    return step, make


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize(
    "make_scheduler",
    [lambda one: lr_scheduler.StepLR(one, 2, 0.5), lambda one: lr_scheduler.LambdaLR(one, lambda n: 1 / (1 + n))],
)
@pytest.mark.parametrize("kind", [optim.Adam, UnitRows])
def test_members_with_a_scheduler_each(kind, make_scheduler, times, device):
    step, _ = against_the_loop(*scheduled(make_scheduler, times, kind), device, size=8)
    assert step.recorded and (times > 1 or saved_operators(step) > 0.4)


def count_calls(self):
    self.calls = getattr(self, "calls", 0) + 1
    return self.calls % 5 != 0


def halve_the_rate(self):
    self.param_groups[0]["lr"] *= 0.5


AROUND_SUPER = {
    "counts and skips": count_calls,
    "sets the rate": halve_the_rate,
    "reads the rate": lambda self: self.first.data.mul_(1 - self.param_groups[0]["lr"]),
    "keeps a number in the state": lambda self: self.state.setdefault("version", 1),
    "edits the state": lambda self: self.state and self.state[self.first]["exp_avg"].mul_(0.5),
    "reads the count": lambda self: self.state and self.first.data.div_(self.state[self.first]["step"].double()),
    "reads the count on the host": lambda self: not self.state or int(self.state[self.first]["step"]) < 9,
    "steps twice": lambda self: optim.Adam.step(self),
}


@pytest.mark.parametrize("has_scheduler", [False, True])
@pytest.mark.parametrize("name", AROUND_SUPER)
def test_what_a_subclass_does_around_the_stock_step(name, has_scheduler, device):
    options = {"kind": UnitRows, "odd": AROUND_SUPER[name]}
    with_scheduler = scheduled(lambda one: lr_scheduler.StepLR(one, 8, 0.5), **options)
    against_the_loop(*with_scheduler if has_scheduler else (one_each, apart(**options)), device, size=5)


def test_a_subclass_with_a_step_hook_follows_its_scheduler():
    class Hooked(optim.SGD):
        def __init__(self, params, lr, eps):
            super().__init__(params, lr)
            self.register_step_post_hook(lambda *_: None)

    against_the_loop(*scheduled(lambda one: lr_scheduler.StepLR(one, 10, 0.5), kind=Hooked), "cpu", size=5)


def test_explain_has_each_loop_once_and_none_over_a_networks_layers():
    class Net(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = F.dropout(layer(x), 0.3)
            return x

    twice = summed(lambda net, x: net(x).sum())
    step, _ = against_the_loop(
        lambda *given: twice(*given) + twice(*given), together, "cpu", lambda: Net(mlp(4, 4) for _ in range(3))
    )
    assert [[len(unit.members) for unit in entry.groups] for entry in orc.explain(step).containers] == [[12]]


def test_a_subclass_that_replaces_a_part_of_the_stock_step_keeps_it():
    class Doubling(UnitRows):
        def _init_group(self, group, *lists):
            self.first.grad.mul_(2)
            return super()._init_group(group, *lists)

    against_the_loop(one_each, apart(Doubling), "cpu", size=5)


def by_gradient(first):
    def make(optimizer):
        weight = optimizer.param_groups[0]["params"][0]
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 if n < first else 1 / (1 + float(weight.grad.norm())))

    return make


def test_a_scheduler_that_reads_a_gradient_is_shown_it_or_raises():
    against_the_loop(*scheduled(by_gradient(1)), "cpu", size=4)
    with pytest.raises(CaptureError, match="its use of tensors"):
        against_the_loop(*scheduled(by_gradient(12)), "cpu", size=4)


def test_members_of_several_kinds_are_batched_kind_by_kind():
    widths = iter([5, 7] * 8)
    step, _ = against_the_loop(one_each, apart(optim.SGD), "cpu", lambda: mlp(4, next(widths), 3), size=16)
    assert saved_operators(step) > 0.5


def test_an_optimiser_that_counts_in_python_is_still_called_by_the_replay():
    step, nets = against_the_loop(one_each, apart(Lion, counts=True), "cpu")
    assert step.recorded and "such as an optimiser's" in orc.explain(nets).containers[0].groups[0].reason


@pytest.mark.parametrize("every", [1, 9])
@pytest.mark.parametrize("optimizers", [apart(Lion), apart(UnitRows, odd=AROUND_SUPER["reads the rate"])])
def test_an_optimiser_of_ones_own_follows_a_rate_that_is_set_by_hand(optimizers, every):
    def lower(n, optimizers):
        optimizers[3].param_groups[0]["lr"] *= 0.5 if n % every == every - 1 else 1

    against_the_loop(one_each, optimizers, "cpu", between=lower)


@pytest.mark.parametrize("when", [0, 2, 7])
@pytest.mark.parametrize(("loser", "winner"), [(0, 3), (3, 0)])
@pytest.mark.parametrize("passed", [copy.copy, copy.deepcopy], ids=["shared", "copied"])
def test_an_optimiser_loads_the_state_of_another(passed, loser, winner, when, device):
    def exploit(n, optimizers):
        if n == when:
            optimizers[loser].load_state_dict(passed(optimizers[winner].state_dict()))

    step, _ = against_the_loop(one_each, apart(optim.Adam, eps=1e-3), device, size=6, between=exploit)
    assert step.recorded or when == 7, step.reason


def test_an_optimiser_that_takes_over_from_another_is_batched_and_a_kept_moment_stays_current():
    kept = []

    def renew(n, optimizers):
        if n == 0:
            kept[:] = next(iter(optimizers[1].state.values()))["exp_avg"], optimizers[1], optimizers[0]
        if n == 6:
            optimizers[0] = optim.Adam(optimizers[0].param_groups[0]["params"])
            optimizers[0].load_state_dict(kept[2].state_dict())
            optimizers[1].add_param_group({"params": [nn.Parameter(rand(2))]})

    step, _ = against_the_loop(one_each, apart(optim.Adam, eps=1e-3), "cpu", between=renew)
    assert saved_operators(step) > 0.5
    assert_close(kept[0], next(iter(kept[1].state.values()))["exp_avg"], rtol=0, atol=0)


@pytest.mark.parametrize("when", [1, 7])
def test_a_hidden_layer_grows_in_place(when):
    def grow(n, optimizers):
        if n == when:
            parameters = optimizers[0].param_groups[0]["params"]
            for p in parameters:
                p.data, p.grad = rand(*(7 if size == 6 else size for size in p.shape)), None
            optimizers[0] = optim.Adam(parameters, eps=1e-3)

    against_the_loop(summed(lambda net, x: net(x).square().mean()), together, "cpu", between=grow)


INDEXED = {
    "embedding": lambda x, j: F.embedding(j, x),
    "index_fill": lambda x, j: x.index_fill(1, j, 9.0),
    "index_fill_": lambda x, j: x.clone().index_fill_(0, j, x[0, 0]),
    "one_hot": lambda x, j: F.one_hot(j, 4) * x[0],
    "index": lambda x, j: x[j],
    "index_put": lambda x, j: x.index_put((j[:1],), x[0]),
    "index_select": lambda x, j: x.index_select(1, j),
    "index_add": lambda x, j: x.index_add(0, j, x[:2]),
    "index_copy": lambda x, j: x.index_copy(0, j[:1], x[:1]),
    "take": lambda x, j: x.take(j * 4),
    "gather": lambda x, j: x.gather(0, j[None]),
    "scatter": lambda x, j: x.scatter(0, j[None], 1.0),
    "nll_loss": lambda x, j: F.nll_loss(x[:2], j),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", ["capture", "for_each"])
@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_that_comes_later_never_reaches_another_member(name, index, way):
    def one(x, j):
        return INDEXED[name](x.tanh().exp().sin().neg(), j)

    def loop(x, j):
        return torch.stack(list(map(one, x, j)))

    members, each = orc.Split([mlp() for _ in range(6)]), orc.for_each(lambda _, x, j: one(x, j))
    step = orc.capture(loop) if way == "capture" else lambda x, j: each(members, x, j)
    x, j = rand(6, 4, 4), torch.tensor([[0, 2]] * 6)
    for _ in range(6):
        step(x, j)
    j[1, 0] = index
    try:
        expected = loop(x, j)
    except (IndexError, RuntimeError):
        with pytest.raises((IndexError, RuntimeError)):
            step(x, j)
    else:
        assert_close(step(x, j), expected, **TIGHT)


def test_operators_on_lists(device):
    def function(nets, optimizers, x):
        for net, optimizer in zip(nets, optimizers):
            optimizer.zero_grad()
            F.dropout(net(x), 0.1).square().mean().backward()
            nn.utils.clip_grad_value_(net.parameters(), 0.01)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(own := list(net.parameters()), [p.grad for p in own], 0.1)
                torch._foreach_mul_(own, 0.9)
                torch._foreach_sin_(own)

    assert saved_operators(against_the_loop(function, apart(optim.SGD), device)[0]) > 0.3


def test_large_operators_are_left_alone():
    nets, x = [nn.Linear(300, 300) for _ in range(5)], torch.randn(40, 300)
    step = orc.capture(torch.no_grad(lambda x: torch.stack([net(x * 2) for net in nets])))
    for _ in range(6):
        step(x)
    (unit,) = orc.explain(nets).containers[0].groups
    assert unit.execution == "loop" and "are large" in unit.reason


def test_a_batch_that_gives_another_result_is_not_used(monkeypatch):
    right = batch.widened
    monkeypatch.setattr(batch, "widened", lambda node, columns, *rest: right(node, _swapped(node, columns), *rest))
    with pytest.warns(FallbackWarning, match="another result"):
        step, _ = against_the_loop(summed(lambda net, x: (net(x + 1) - net(x * 2)).mean()), together, "cpu")
    assert step.recorded


def _swapped(node, columns):
    return columns[::-1] if node.name == "sub" else columns


def test_one_helper_fuses_each_list_that_it_is_given():
    online, target = ([mlp() for _ in range(5)] for _ in range(2))

    def values(nets, x):
        return torch.stack([net(x) for net in nets])

    step = orc.capture(torch.no_grad(lambda x: values(online, x) - values(target, x)))
    for _ in range(6):
        assert_close(step(x := rand(3, 4)), step.eager(x), **TIGHT)
    units = [unit for entry in orc.explain(step).containers for unit in entry.groups]
    assert [(unit.execution, "replayed as one" in unit.reason) for unit in units] == [("fused", False)] * 2


def test_a_step_is_not_explained_with_arguments():
    with pytest.raises(orc.OrchestratorError, match="Call it a few times"):
        orc.explain(orc.capture(torch.neg), torch.ones(1))


# Each takes and gives a 4 x 4 tensor. `own` is the member's state, `shared` everyone's, and `n` the member's number.
LINES = [
    lambda h, own, shared, n: h @ own.weight + own.bias,
    lambda h, own, shared, n: F.linear(h, own.weight, own.bias).tanh(),
    lambda h, own, shared, n: h.T * (0.5 + 0.1 * n),
    lambda h, own, shared, n: h.flip(0).reshape(2, 8).softmax(1).view(4, 4),
    lambda h, own, shared, n: torch.cat([h[:, 1:], h[:, :1]], 1),
    lambda h, own, shared, n: h + shared.table[n],
    lambda h, own, shared, n: h * shared.gain,
    lambda h, own, shared, n: h + shared.table[0].sin(),
    lambda h, own, shared, n: F.dropout(h, 0.3),
    lambda h, own, shared, n: h + torch.randn_like(h),
    lambda h, own, shared, n: h.clone().add_(own.bias, alpha=n),
    lambda h, own, shared, n: (g := h * 1, g[1:3].mul_(0.5), g)[-1],
    lambda h, own, shared, n: (g := h.detach() * 1, view := g[:, 2], g.add_(1), h + view)[-1],
    lambda h, own, shared, n: (g := shared.table[1] * 2, g.add_(h.detach()), h + g)[-1],
    lambda h, own, shared, n: h + own.seen.lerp_(h.detach(), 0.25).clone(),
    lambda h, own, shared, n: h + shared.table[n].mul_(0.9).clone(),
    lambda h, own, shared, n: h + shared.table[n - 1].add_(h.detach(), alpha=0.01).clone(),
    lambda h, own, shared, n: h + shared.total.add_(h.detach().mean()).clone().tanh(),
    lambda h, own, shared, n: F.layer_norm(h, (4,), own.bias),
    lambda h, own, shared, n: F.batch_norm(h, own.mean, own.variance, training=True),
    lambda h, own, shared, n: h - h.amax(0, keepdim=True) + h.sort(1).values,
    lambda h, own, shared, n: h.index_select(0, shared.order) + h.diagonal(),
    lambda h, own, shared, n: torch.where(h > 0, h, own.bias.expand(4, 4)),
    lambda h, own, shared, n: h + 1 if n % 2 else h.cos(),
]


def holder(parameters, buffers):
    module = nn.Module()
    for name, shape in parameters.items():
        module.register_parameter(name, nn.Parameter(rand(*shape)))
    for name, shape in buffers.items():
        module.register_buffer(name, rand(*shape).abs())
    return module


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed, device, monkeypatch):
    monkeypatch.setattr(batch_check, "agrees", lambda *_: True)  # it would hide a fault of the pass
    monkeypatch.setattr(batch, "_against", lambda *_: None)
    choice = random.Random(seed)
    size, lines, backward_each = choice.randint(4, 9), choice.choices(LINES, k=choice.randint(3, 8)), seed % 2
    buffers = {"seen": (4, 4), "mean": (4,), "variance": (4,)}
    members = nn.ModuleList(holder({"weight": (4, 4), "bias": (4,)}, buffers) for _ in range(size))
    shared = holder({"gain": (4,)}, {"table": (size, 4, 4), "total": (1,)})
    shared.register_buffer("order", torch.tensor([2, 0, 0, 3]))
    first = nn.ModuleList([members, shared]).to(device)

    def function(model, x):
        model.zero_grad()
        outputs = []
        for n, own in enumerate(model[0]):
            h = (x[n] if seed % 3 else x[0]) @ own.weight + own.bias
            for line in lines:
                h = line(h, own, model[1], n)
            outputs.append(h)
            if backward_each:
                h.sin().sum().backward()
        if not backward_each:
            torch.stack(outputs).sin().sum().backward()
        with torch.no_grad():
            for n, own in enumerate(model[0]):
                own.weight.sub_(own.weight.grad.tanh(), alpha=0.01 * (n + 1))
        return [h.detach() for h in outputs]

    found, counts = [], []
    for batches in (True, False):
        model, step = copy.deepcopy(first), Captured(function, require=True, batches=batches)
        torch.manual_seed(seed)
        outputs = [step(model, rand(size, 4, 4).to(device)) for _ in range(7)]
        found.append((outputs, model.state_dict(), [p.grad for p in model.parameters()], torch.rand(2, device=device)))
        assert step.recorded
        counts.append(sum(node.name in ("mm", "addmm") for node in step.replayers()[0].nodes))
    assert_close(*found, **TIGHT)
    assert counts[0] < counts[1]
