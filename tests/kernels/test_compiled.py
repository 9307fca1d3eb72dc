"""The compiled kernel at the edges of its tiles, with unusual tensors, and where it cannot be built."""

import pathlib
import random
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from helpers import TIGHT, grads, ids, looped, mlp, rand, score, train_both, units
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import orchestrator as orc
from orchestrator.kernels import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("cc") and native.supported()), reason="needs a C compiler and AVX2"),
]
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 57, 64, 71]
ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 10, 17, 128, 129, 259]


def whole(*shape, dtype):
    """Of -1, 0 and 1, with which every sum is exact in any order."""
    return torch.randint(-1, 2, shape).to(dtype)


def everything(net, x, *rest, seed=None):
    x = x.detach().requires_grad_()
    y = net(x, *rest)
    y.backward(torch.ones_like(y) if seed is None else seed)
    return y, x.grad, grads(net)


def random_case(seed, dtype):
    rng = random.Random(seed)
    widths, size, rows = rng.choices(WIDTHS, k=rng.randint(2, 4)), rng.randint(2, 6), rng.choice(ROWS)

    def member():
        same, layers = random.Random(seed), []
        for a, b in pairwise(widths):
            layers += [nn.Linear(a, b, same.random() < 0.7, dtype=dtype), *[nn.ReLU()] * same.choice([0, 1, 1, 1, 2])]
        net = nn.Sequential(*layers)
        for n, parameter in enumerate(net.parameters()):
            parameter.requires_grad_(not n or same.random() < 0.8).data.copy_(whole(*parameter.shape, dtype=dtype))
        return net

    members, kind = [member() for _ in range(size)], [orc.Ensemble, orc.Split, orc.Routed][seed % 3]
    leading = {orc.Ensemble: (rows,), orc.Split: (size, rows), orc.Routed: (2 * rows,)}[kind]
    x = whole(*leading, 2 * widths[0], dtype=dtype)
    x = rng.choice([x[..., ::2], x[..., widths[0] :], x[..., ::2].contiguous(), x[..., :1, ::2].expand(*leading, -1)])
    return kind(members), (x, ids(2 * rows, high=size).square() // size) if kind is orc.Routed else (x,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_random_shapes_and_strides_give_exactly_the_loops_numbers(dtype):
    for seed in range(300):
        model, args = random_case(seed, dtype)
        twin = looped(model)
        upstream = whole(*twin(*args).shape, dtype=dtype)
        found = [everything(net, *args, seed=upstream) for net in (model, twin)]
        assert_close(*found, rtol=0, atol=0, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        assert "compiled" in units(model)[0].reason


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
def test_the_number_of_threads_changes_no_bit(kind):
    assert native.thread_pool().parallel
    model, found = kind([mlp(20, 40, 40, 3).float() for _ in range(7)]), []
    args = (torch.randn(300, 20), ids(300).square() // 7)[: 1 + (kind is orc.Routed)]
    try:
        for threads in (1, 2, 3, 11):
            torch.set_num_threads(threads)
            model.zero_grad()
            found.append(everything(model, *args)[::2])
    finally:
        torch.set_num_threads(1)
    assert_close(found[1:], found[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_spread_as_in_the_loop(value, rows):
    model, x = orc.Split([mlp(5, 11, 9, 3) for _ in range(3)]), rand(3, rows, 5)
    x[0, 1, 4] = model[1][2].weight.data[0, 0] = value
    assert_close(everything(model, x), everything(looped(model), x), equal_nan=True, **TIGHT)


def negated(net, x):
    return everything(net, torch._neg_view(x)), torch.autograd.grad(net(x), x, torch._neg_view(net(x).detach()))


def symbolic_zero(net, x):
    net(x).sgn().sum().backward()
    return x.grad, grads(net)


def saved_in_another_layout(net, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1), lambda t: t[..., 0]):
        return everything(net, x)


def counted(net, x):
    with FlopCounterMode(display=False) as counter:
        net(x)
    return counter.get_total_flops()


@pytest.mark.parametrize("use", [negated, symbolic_zero, saved_in_another_layout, counted])
def test_tensors_that_are_not_plain_memory(use):
    model, x = orc.Ensemble([mlp(4, 6, 6, 3) for _ in range(3)]), rand(5, 4)
    assert_close(*(use(net, x.clone().requires_grad_()) for net in (model, looped(model))), **TIGHT)


def test_an_input_resized_before_the_backward_is_not_read():
    model, x = orc.Split([mlp(), mlp()]), rand(2, 500, 4)
    y = model(x)
    x.data = rand(2, 1, 4)
    with pytest.raises(orc.OrchestratorError, match="another shape"):
        y.sum().backward()


def test_layers_that_do_not_fit_raise_the_loops_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        orc.Ensemble([nn.Sequential(nn.Linear(4, 6), nn.Linear(600, 3)) for _ in range(2)])(torch.randn(5, 4))


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
def test_a_second_derivative_uses_the_forwards_dropout_masks(kind, kernel):
    model = kind([nn.Sequential(*mlp(4, 6), nn.Dropout(), nn.Tanh(), *mlp(6, 6, 3), nn.Dropout()) for _ in range(3)])
    x = rand(9, 4, grad=True)
    loss = score(model(*(x, ids(9, high=2))[: 1 + (kind is orc.Routed)]))
    wanted = [x, *model[:2].parameters()]
    assert_close(*(torch.autograd.grad(loss, wanted, None, True, graph) for graph in (False, True)), **TIGHT)


@pytest.mark.parametrize("merge", [{}, {"merge": "cat", "merge_dim": 1}, {"merge": "mean"}, {"merge": "list"}])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_members_cut_from_one_row_of_features(merge, activation):
    model = orc.Split([mlp(activation=activation) for _ in range(3)], **merge)
    x = rand(140, 3, 4).transpose(0, 1)
    assert merge or model(x).is_contiguous()
    train_both(model, looped(model), lambda: (rand(140, 3, 4, grad=True).transpose(0, 1),))


def dropping(rates, widths):
    between = [[nn.ReLU(), nn.Dropout(rate)] for rate in rates]
    return [
        nn.Sequential(nn.Linear(4, width), *own, nn.Linear(width, 19), *own, nn.Linear(19, 3)).double()
        for own, width in zip(between, widths)
    ]


@pytest.mark.parametrize("rates", [(0.3,) * 4, (0.0, 0.2, 0.6, 0.1)])
@pytest.mark.parametrize(
    ("kind", "widths"), [(orc.Ensemble, (6,) * 4), (orc.Ensemble, (17, 20, 23, 18)), (orc.Routed, (6,) * 4)]
)
def test_dropout_inside_the_kernel_has_the_derivatives_of_its_own_draw(kind, widths, rates):
    model, x, labels = kind(dropping(rates, widths)), rand(140, 4, grad=True), ids(140, high=4)

    def loss():
        torch.manual_seed(1)
        return score(model(*(x, labels)[: 1 + (kind is orc.Routed)]))

    wanted = [x, *model.parameters()]
    found = torch.autograd.grad(loss(), wanted)
    assert kind is orc.Routed or [unit.reason for unit in units(model)] == ["a compiled kernel"]
    assert_close(torch.autograd.grad(loss(), wanted, create_graph=True), found, **TIGHT)
    for tensor, grad in zip(wanted, found):
        direction, ends = 1e-7 * torch.randn_like(tensor), []
        for stride in (1, -2):
            tensor.data += stride * direction
            ends.append(loss().item())
        tensor.data += direction
        assert (ends[0] - ends[1]) / 2 == pytest.approx((grad * direction).sum().item(), rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernels_draws_have_the_rate_and_are_independent(dtype):
    rates, width = (0.001, 0.5, 0.5, 0.9), 70
    members = [nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Dropout(p), nn.Linear(width, width)) for p in rates]
    for member in members:
        member.load_state_dict(
            {"0.weight": torch.ones(width, 1), "3.weight": torch.eye(width)}
            | dict.fromkeys(["0.bias", "3.bias"], torch.zeros(width))
        )
    model, x = orc.Ensemble(members).to(dtype), torch.ones(800, 1, dtype=dtype)
    y = torch.cat([model(x) for _ in range(10)], 1).detach()
    assert units(model)[0].reason == "a compiled kernel"
    for own, rate in zip(y, rates):
        assert_close(own.unique(), torch.tensor([0, 1 / (1 - rate)], dtype=dtype))
        assert abs((own == 0).double().mean() - rate) < 4 * (rate * (1 - rate) / own.numel()) ** 0.5
    one, other = y[1], y[2]
    columns = torch.cat([one, other, one.roll(1, 0), one.roll(800, 0)], 1)  # units, members, rows and calls
    assert (columns.T.corrcoef() - torch.eye(4 * width)).abs().max() < 5.5 / len(one) ** 0.5


def test_routed_second_derivatives(kernel):
    def penalised(net, x, labels):
        y = net(x, labels)
        (score(torch.autograd.grad(score(y), x, create_graph=True)) + score(y)).backward()
        return grads(net)

    model, args = orc.Routed([mlp(activation=nn.Tanh) for _ in range(4)]), (rand(9, 4, grad=True), ids(9, high=3))
    assert_close(penalised(model, *args), penalised(looped(model), *args), **TIGHT)


@pytest.mark.parametrize("rows", [30_000, 1_000_000])
@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
def test_many_small_terms_do_not_drift(kind, rows):
    model = kind([nn.Linear(2, 1) for _ in range(2 if kind is orc.Ensemble else 64)])
    y = model(*(torch.ones(rows, 2), torch.arange(rows) * (torch.arange(rows) < 64))[: 1 + (kind is orc.Routed)])
    y.backward(torch.full_like(y, 0.1))
    expected = 0.1 * (rows if kind is orc.Ensemble else rows - 63)
    assert model[0].bias.grad.item() == pytest.approx(expected, rel=1e-5)
    assert "compiled" in units(model)[0].reason


@pytest.mark.parametrize("rows", [16_384, 16_385, 32_768, 40_000])
def test_a_member_with_very_many_rows(rows):
    model = orc.Routed([mlp(activation=nn.Tanh) for _ in range(3)])
    labels = torch.cat([torch.zeros(rows).long(), torch.tensor([1, 1, 2])])
    train_both(model, looped(model), lambda: (rand(rows + 3, 4, grad=True), labels), steps=2)
    assert "compiled" in units(model)[0].reason


def test_large_members_are_left_to_blas():
    model = orc.Ensemble([mlp(200, 200, 3) for _ in range(2)])
    train_both(model, looped(model), lambda: (rand(5, 200),), steps=2)
    assert units(model)[0].reason == "batched matrix products"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CC": "false"}, "batched matrix products.*\n.*C compiler"),
        ({"CC": "no-such-compiler"}, "batched matrix products.*\n.*C compiler"),
        ({"XDG_CACHE_HOME": "/dev/null/cache"}, "a compiled kernel"),
    ],
)
def test_without_a_compiler_or_a_cache(variables, expected, child_env):
    script = """
import re, sys, torch, orchestrator as orc
model, x = orc.Ensemble([torch.nn.Linear(2, 2) for _ in range(2)]), torch.randn(3, 2)
orc.verify(model, x)
assert re.search(sys.argv[1], str(orc.explain(model, x)))
"""
    subprocess.run([sys.executable, "-c", script, expected], env=child_env | variables, check=True, timeout=120)


@pytest.mark.parametrize("damage", ["cut short", "edited", "writable by all"])
def test_a_cached_kernel_that_cannot_be_trusted_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(native.ctypes, "CDLL", lambda path: pathlib.Path(path).read_bytes())
    command = ["cc", "-O0", "-mavx2", "-mfma", "-shared", "-fPIC", "-DBITS=32"]
    whole = native._library(command)
    (path,) = tmp_path.rglob("*.so")
    assert native._library(command) == whole and (built := path.stat().st_ino)
    if damage == "writable by all":
        path.chmod(0o777)
    else:
        path.write_bytes(whole[: len(whole) // 2] + (whole[len(whole) // 2 :][::-1] if damage == "edited" else b""))
    assert native._library(command) == whole and path.stat().st_ino != built


def test_a_forked_process_can_call_what_its_parent_has(child_env):
    script = """
import multiprocessing, torch, orchestrator as orc
from helpers import mlp
torch.set_num_threads(2)
model, x = orc.Ensemble([mlp(16, 32, 1).float() for _ in range(32)]).requires_grad_(False), torch.randn(16, 16)
model(x)
child = multiprocessing.get_context("fork").Process(target=model, args=(x,), daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", script], env=child_env | {"OMP_NUM_THREADS": "2"}, check=True, timeout=120)
