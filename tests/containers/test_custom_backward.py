"""Members with a custom autograd.Function or activation checkpointing, against the loop."""

import math

import pytest
import torch
from helpers import TIGHT, Own, as_eager, grads, looped, mlp, rand, score, train_both, units
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import orchestrator as orc
from orchestrator.fallbacks import FallbackWarning


def function(forward, backward, **more):
    return type("Mine", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward), **more})


class Swish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Exp(Function):
    @staticmethod
    def forward(x, scale=0.5):
        return (scale * x).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.scale, None


class Affine(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias=None):
        ctx.save_for_backward(x, weight, bias)
        return x @ weight.T + (0 if bias is None else bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        return grad @ weight if ctx.needs_input_grad[0] else None, grad.T @ x, None if bias is None else grad.sum(0)


class Sign(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.outside = x.abs() > 0.5
        return x.sign()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.outside] = 0
        return grad


class Both(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(order := x.argsort(-1))
        return 2 * x, 3 * x, order

    @staticmethod
    def backward(ctx, first, second, _):
        return 2 * first + (1 if second is None else 3 * second)


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return Swish.apply(x) * 0 + x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.x * grad


class Scaled(Function):
    by = 1.0

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return Scaled.by * grad


class Times(Function):
    """It leaves the sum over rows to autograd."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * tensor for tensor in reversed(ctx.saved_tensors))


swish = Swish.apply
Stop = function(lambda ctx, x: x.clone(), lambda ctx, grad: None)
Clipped = function(lambda ctx, x: x, lambda ctx, grad: grad / grad.norm().clamp(min=math.sqrt(4.0)))


def around(forward):
    return lambda: Own(lambda s, x: s.b(forward(s, s.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 3), c=mlp(4, 5, 4))


def saving(forward):
    return around(lambda s, h: checkpoint(forward, s, h, use_reentrant=False))


FUSED = {
    "saved input": around(lambda s, h: Swish.apply(h).relu_()),
    "saved output": around(lambda s, h: Exp.apply(h) + Exp.apply(h, 0.25)),
    "tensor attribute": around(lambda s, h: Square.apply(h)),
    "weights": lambda: Own(lambda s, x: Affine.apply(x, s.a.weight, s.a.bias).tanh(), a=nn.Linear(4, 3)),
    "on a shared input": lambda: Own(lambda s, x: s.a(Swish.apply(x)), a=nn.Linear(4, 3)),
    "a broadcast gradient": around(lambda s, h: Times.apply(h[:3], s.c[0].bias[:4])),
    "no gradient": around(lambda s, h: Stop.apply(s.c(h)) + h),
    "straight through": around(lambda s, h: Sign.apply(h)),
    "several outputs": around(lambda s, h: (lambda y, _, order: y.gather(-1, order))(*Both.apply(h))),
    "a norm of its own gradient": around(lambda s, h: Clipped.apply(h)),
    "checkpoint": saving(lambda s, h: s.c(h).sin()),
    "checkpoint of a closure": around(lambda s, h: checkpoint(lambda y: s.c(y * h), y=h.cos(), use_reentrant=False)),
    "nested checkpoints": saving(lambda s, h: checkpoint(s.c, Swish.apply(h), use_reentrant=False).sin()),
    "segments": around(lambda s, h: checkpoint_sequential(s.c, 2, h.sin(), use_reentrant=False)),
}
if torch.__version__ < "2.14":
    FUSED["another name"] = around(lambda s, h: swish(h))
NORMS, COUNT = [], 0


def counting(ctx, grad):
    global COUNT
    COUNT += 1
    return grad


def noting(ctx, grad):
    ctx.buffer.add_(grad.mean())
    return grad, None


def keeping(ctx, x, buffer):
    ctx.buffer = buffer
    return x + buffer


def in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(2)


def with_buffer(kind):
    member = around(lambda s, h: kind.apply(h, s.total))()
    member.register_buffer("total", rand(()))
    return member


def using(kind, *more):
    return around(lambda s, h: kind.apply(h, *more))


LOOPED = {
    "logs": (
        using(function(lambda ctx, x: x, lambda ctx, g: NORMS.append(g.norm()) or g)),
        "changes the contents of `NORMS`",
    ),
    "counts": (using(function(lambda ctx, x: x, counting)), "changes `COUNT`"),
    "branches": (using(function(lambda ctx, x: x, lambda ctx, g: g if g.sum() > 0 else -g)), "data-dependent"),
    "numpy": (using(function(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2), lambda ctx, g: g)), "it "),
    "dirty": (using(function(in_place, lambda ctx, g: 2 * g)), "edits its input"),
    "object": (using(function(lambda ctx, x, f: f(x), lambda ctx, g: (g, None)), torch.sin), "other than tensors"),
    "buffer": (lambda kind=function(keeping, noting): with_buffer(kind), "a buffer"),  # noqa: B008
    "reentrant": (around(lambda s, h: checkpoint(s.c, h.sin(), use_reentrant=True)), "use_reentrant=False"),
    "statistics": (
        lambda: Own(lambda s, x: checkpoint(s.a, x, use_reentrant=False), a=nn.Sequential(nn.BatchNorm1d(4), mlp())),
        "a buffer",
    ),
}


def executions(model):
    return [(unit.execution, unit.reason) if unit.execution != "fused" else "fused" for unit in units(model)]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_it_fuses_and_trains_as_the_loop(name, split):
    model = (orc.Split if split else orc.Ensemble)([FUSED[name]() for _ in range(3)])
    twin, shape = looped(model), (3, 5, 4) if split else (5, 4)
    train_both(model, twin, lambda: (rand(*shape, grad=True),))
    assert executions(model) == ["fused"]
    with torch.inference_mode():
        assert_close(model(x := rand(*shape)), twin(x), **TIGHT)


@pytest.mark.parametrize("name", LOOPED)
def test_what_cannot_run_once_for_all_runs_in_the_loop(name):
    make, reason = LOOPED[name]
    model = orc.Ensemble([make() for _ in range(3)])
    NORMS.clear()
    train_both(model, looped(model), lambda: (rand(5, 4),))
    ((execution, why),) = executions(model)
    assert execution == "loop"
    assert reason in why
    assert len(NORMS) == (2 * 5 * 3 if name == "logs" else 0)


@pytest.mark.parametrize("name", ["saved input", "saved output", "tensor attribute", "weights", "nested checkpoints"])
def test_second_derivatives_and_batches_of_gradients(name):
    model, x = orc.Ensemble([FUSED[name]() for _ in range(3)]), rand(5, 4, grad=True)
    seeds, seen = rand(2, 3, 5, 3), []
    for net in (model, looped(model)):
        (slope,) = torch.autograd.grad(score(net(x)), x, create_graph=True)
        score(slope).backward()
        y = net(x)
        many = torch.autograd.grad(y, x, seeds, is_grads_batched=True) if "checkpoint" not in name else ()
        seen.append((slope, grads(net), many))
    assert_close(*seen, **TIGHT)
    assert executions(model) == ["fused"]


def test_a_second_derivative_that_the_function_forbids_raises():
    model, x = orc.Ensemble([FUSED["straight through"]() for _ in range(3)]), rand(5, 4, grad=True)
    (slope,) = torch.autograd.grad(score(model(x)), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()


@pytest.mark.parametrize("apply", [lambda h: Scaled.apply(h), Scaled.apply])
def test_a_backward_that_is_the_identity_at_first_is_not_left_out(apply, monkeypatch):
    model = orc.Ensemble([Own(lambda s, x: s.b(apply(s.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 3)) for _ in range(3)])
    twin = looped(model)
    for by in (1.0, -2.0):
        monkeypatch.setattr(Scaled, "by", by)
        train_both(model, twin, lambda: (rand(5, 4),), steps=2)


def test_an_unused_member_gives_no_gradient_though_its_backward_adds_one():
    model = orc.Ensemble([FUSED["several outputs"]() for _ in range(3)], merge="list")
    train_both(model, looped(model), lambda: (rand(5, 4, grad=True),), loss=lambda ys: score(ys[1:]))
    assert executions(model) == ["fused"]


def test_routed_rows_are_not_padded_for_a_backward_that_may_mix_them():
    model = orc.Routed([FUSED["a norm of its own gradient"]() for _ in range(8)])
    train_both(model, looped(model), lambda: (rand(300, 4), torch.randint(8, (300,)).clamp(min=5)))


def test_a_checkpoint_keeps_no_activations_and_draws_alike_again():
    def run(wrap):
        torch.manual_seed(0)
        bodies = [nn.Sequential(mlp(4, 64, 64), nn.Dropout(), mlp(64, 3)) for _ in range(3)]
        model = orc.Ensemble([Own(lambda s, x: wrap(s.c, x.sin()), c=body) for body in bodies])
        x, saved = rand(200, 4), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            y = model(x)
        rand(3)
        score(y).backward()
        assert executions(model) == ["fused"]
        return (y, grads(model), rand(2)), max(saved)

    (ours, kept), (theirs, all_kept) = run(lambda f, x: checkpoint(f, x, use_reentrant=False)), run(lambda f, x: f(x))
    assert_close(ours, theirs, **TIGHT)
    assert kept < 3 * 200 * 64 <= all_kept


@pytest.mark.parametrize("name", FUSED)
def test_it_is_replayed(name, device):
    def scenario(wrap):
        model = orc.Ensemble([FUSED[name]() for _ in range(3)]).to(device)
        optimizer = orc.optimizer(model, torch.optim.SGD, lr=1e-3)

        def step(x):
            optimizer.zero_grad()
            score(model(x)).backward()
            optimizer.step()

        step = wrap(step)
        for _ in range(6):
            step(rand(5, 4).to(device))
        assert getattr(step, "recorded", True), step.reason
        return model.state_dict()

    as_eager(scenario)


def test_torch_is_left_as_it_was():
    def state():
        apply = vars(Function)["apply"]
        return apply, getattr(apply, "__func__", state).__code__, dict(vars(torch.utils.checkpoint))

    model, before = orc.Ensemble([FUSED["nested checkpoints"]() for _ in range(3)]), state()
    score(model(rand(5, 4))).backward()
    with pytest.raises(RuntimeError, match="shapes"):
        model(rand(5, 9))
    assert state() == before


def test_a_branch_that_a_setting_opens_is_checked_too(monkeypatch):
    late = function(lambda ctx, x: x.tanh(), lambda ctx, g: g / g.norm() if Scaled.by > 1 and g.norm() > 1 else g)
    model = orc.Ensemble([using(late)() for _ in range(3)])
    train_both(model, twin := looped(model), lambda: (rand(5, 4),))
    assert executions(model) == ["fused"]
    monkeypatch.setattr(Scaled, "by", 2.0)
    train_both(model, twin, lambda: (rand(5, 4),))
    assert "data-dependent" in executions(model)[0][1]


def test_a_branch_that_the_check_did_not_see_runs_member_by_member():
    def backward(ctx, g):
        return g / g.norm() if torch.is_anomaly_enabled() and g.norm() > 1 else g

    late = function(lambda ctx, x: x.tanh(), backward)
    model = orc.Ensemble([using(late)() for _ in range(3)])
    x = rand(5, 4, grad=True)
    ours, theirs = model(x).sum(), looped(model)(x).sum()
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        with pytest.warns(FallbackWarning, match="member by member"):
            found = torch.autograd.grad(ours, x)
        assert_close(found, torch.autograd.grad(theirs, x))


def two_heads():
    return Own(lambda s, x, y: (s.a(x).sin(), s.b(y).sin()), a=nn.Linear(4, 3), b=nn.Linear(4, 3))


# Each is a member, and the model's forward. Only some of what goes before the members is reached.
UNREACHED = {
    "chain": (mlp, lambda s, x: Stop.apply(torch.stack(s.members(s.first(x)))) + s.other(x).sum()),
    "widths": (lambda widths=iter(range(20, 999)): mlp(4, next(widths), 3), None),  # noqa: B008
    "vmap": (lambda: mlp(4, 5, 3, activation=nn.Mish), None),
    "one head of two": (two_heads, lambda s, x: [y for y, _ in s.members(s.other(x), s.first(x))]),
}


@pytest.mark.parametrize("name", UNREACHED)
def test_a_gradient_that_is_none_stays_none_through_every_kernel(name):
    make, forward = UNREACHED[name]
    members = orc.Ensemble([make() for _ in range(5)], merge="list")
    model = Own(forward or UNREACHED["chain"][1], members=members, first=nn.Linear(4, 4), other=nn.Linear(4, 4))
    train_both(model, looped(model), lambda: (rand(5, 4),), kind=torch.optim.AdamW)
    assert executions(members) == ["fused"]
    assert model.first.weight.grad is None
