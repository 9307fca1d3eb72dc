"""Fused members against the loop, layer by layer and trap by trap."""

import collections
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, ZOO, Own, grads, ids, looped, mlp, rand, same_state, score, train_both, units, zoo_case
from member_cases import (
    EDITS,
    LOOPED,
    scaled,
)
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.kernels import vmap
from orchestrator.kernels.interface import Layout
from orchestrator.members import equivalence
from orchestrator.members.call import Call
from orchestrator.members.signature import ModuleSignature, Unfusable
from orchestrator.members.stand_in import StandIn


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_layer_fuses_and_trains_as_the_loop(name, split):
    model, batch = zoo_case(name, split)
    twin = looped(model)
    train_both(model, twin, batch)
    assert [unit.execution for unit in units(model)] == ["fused"]
    args, kwargs = batch()
    with torch.inference_mode():
        assert_close(model.eval()(*args, **kwargs), twin.eval()(*args, **kwargs), **TIGHT)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [name for name in ZOO if "mlp" in name])
def test_chain_trains_as_the_loop_in_batched_products(name, split, no_compiler):
    test_layer_fuses_and_trains_as_the_loop(name, split)


@pytest.mark.parametrize(
    ("merge", "dim", "plain"),
    [
        ("stack", 0, torch.stack),
        ("stack", -1, lambda ys: torch.stack(ys, -1)),
        ("stack", 1, lambda ys: torch.stack(ys, 1)),
        ("cat", 0, torch.cat),
        ("cat", -1, lambda ys: torch.cat(ys, -1)),
        ("mean", 0, lambda ys: sum(ys) / len(ys)),
        ("sum", 0, sum),
        ("list", 0, list),
    ],
)
@pytest.mark.parametrize("execution", ["auto", "loop"])
@pytest.mark.parametrize("widths", [(6, 6, 6, 6), (6, 7, 6, 7), (6, 7, 6, 8)])
def test_merges_mean_what_they_say_and_keep_the_order(merge, dim, plain, execution, widths):
    members, x = [mlp(4, width, 3) for width in widths], rand(5, 4)
    expected = plain([member(x) for member in members])
    assert_close(orc.Ensemble(members, merge=merge, merge_dim=dim, execution=execution)(x), expected, **TIGHT)


def test_split_takes_lists_whose_entries_differ_in_shape():
    model = orc.Split([mlp() for _ in range(5)], merge="cat", execution="fused")
    train_both(model, looped(model), lambda: ([rand(rows, 4, grad=True) for rows in (2, 3, 2, 1, 3)],))


@pytest.mark.parametrize("name", LOOPED)
def test_unsafe_member_runs_in_the_loop_with_a_reason(name):
    make, reason = LOOPED[name]
    model = orc.Ensemble([make() for _ in range(3)])
    rows = iter([5, 5, 6, 6, 5])
    train_both(model, looped(model), lambda: (rand(next(rows), 4),))
    assert [(unit.members, unit.execution) for unit in units(model)] == [((0, 1, 2), "loop")]
    assert reason in units(model)[0].reason
    with pytest.raises(orc.OrchestratorError, match=f"member 0-2: .*{reason}"):
        orc.Ensemble([make() for _ in range(3)], execution="fused")(rand(6, 4))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_python_randomness_is_drawn_per_member_as_in_the_loop(draw):
    model = orc.Ensemble([Own(lambda s, x: s.a(x) * draw(), a=nn.Linear(4, 3)) for _ in range(3)])
    twin, x, outputs = looped(model), rand(5, 4), []
    for net in (model, twin):
        random.seed(1)
        np.random.seed(1)
        outputs.append([net(x), net(x)])
    assert_close(*outputs, **TIGHT)


@pytest.mark.parametrize("values", [(1.0, 2.0), (torch.ones(3), torch.zeros(3)), (np.ones(3), np.zeros(3))])
def test_attributes_that_differ_divide_the_groups(values):
    members = [Own(lambda s, x: s.a(x) * torch.as_tensor(s.k), a=nn.Linear(4, 3), k=values[i % 2]) for i in range(5)]
    model = orc.Ensemble(members, execution="fused")
    train_both(model, looped(model), lambda: (rand(5, 4),))
    assert [unit.members for unit in units(model)] == [(0, 2, 4), (1, 3)]


def test_closures_that_differ_are_not_look_alikes():
    model = orc.Ensemble([Own(lambda s, x, k=k: s.a(x) * k, a=nn.Linear(4, 3)) for k in range(3)])
    train_both(model, looped(model), lambda: (rand(5, 4),))
    assert "differs from member 1 in `run`" in units(model)[0].reason


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("parked", [False, True])
def test_a_change_to_one_member_is_noticed(edit, parked):
    model = orc.Ensemble([scaled() for _ in range(4)])
    twin = looped(model)
    train_both(model, twin, lambda: (rand(5, 4),), look=not parked, compare=False)
    assert model.stacks()[0].fast_path.active == parked
    for net in (model, twin):
        EDITS[edit](net[2])
    train_both(model, twin, lambda: (rand(5, 4),))
    assert units(model)[0].execution == "fused"


class Slotted:
    __slots__ = ("k",)


class Listed(list):
    pass


def with_k(holder):
    holder.k = 1.0
    return holder


def enclosing(k=1.0):
    return lambda: k


HELD = {
    "slots": (lambda: with_k(Slotted()), lambda h: h.k, lambda h: setattr(h, "k", 3.0)),
    "a list's attribute": (lambda: with_k(Listed()), lambda h: h.k, lambda h: setattr(h, "k", 3.0)),
    "a deque": (lambda: collections.deque([1.0]), sum, lambda h: h.append(3.0)),
    "a closure": (enclosing, lambda h: h(), lambda h: setattr(h.__closure__[0], "cell_contents", 3.0)),
    "a default": (lambda: lambda k=1.0: k, lambda h: h(), lambda h: setattr(h, "__defaults__", (3.0,))),
}


@pytest.mark.parametrize("name", HELD)
def test_a_change_to_what_one_member_holds_is_noticed(name):
    make, read, change = HELD[name]
    model = orc.Ensemble([Own(lambda s, x: s.a(x).sin() * read(s.held), a=nn.Linear(4, 3), held=make()) for _ in "abc"])
    x = rand(5, 4)
    model(x)
    assert [unit.execution for unit in units(model)] == ["fused"]
    change(model[1].held)
    assert_close(model(x), torch.stack([member(x) for member in model]), **TIGHT)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_units_can_be_cut_out_of_a_member(stock, alone):
    model = orc.Ensemble([mlp() for _ in range(3)])
    twin, options = looped(model), {"kind": torch.optim.SGD, "lr": 0.01, "stock": stock}
    train_both(model, twin, lambda: (rand(5, 4),), **options)
    for net in (model, twin):
        net.zero_grad()
        first, _, last = net[1]
        for parameter, kept in ((first.weight, np.s_[:4]), (first.bias, np.s_[:4]), (last.weight, np.s_[:, :4])):
            parameter.data = parameter.data[kept].clone()
        if alone:
            net[1](torch.ones(4).double()).sum().backward()
    train_both(model, twin, lambda: (rand(5, 4),), **options)


def test_explain_covers_earlier_calls_and_members_called_one_by_one():
    model = orc.Ensemble(
        [Own(lambda s, x, greedy: s.a(x) * (s.a(x).sum().item() if greedy else 1), a=mlp()) for _ in "abc"]
    )
    model(rand(5, 4), greedy=True), model(rand(5, 4), greedy=False)
    report = orc.explain(model)
    assert [unit.execution for unit in report.containers[0].groups] == ["fused"]
    assert "members 0-2, in earlier calls: loop (it has data-dependent" in str(report)
    assert "called one by one" not in str(report)
    for _ in range(5):
        [model[i](rand(5, 4), False) for i in range(3)]
    assert "called one by one" in str(orc.explain(model))

    model = orc.Ensemble(members := [mlp(), mlp()])
    members[0](rand(4)).sum().backward()
    assert "called one by one" in str(orc.explain(model))


def test_an_attribute_set_at_every_step_ends_in_the_loop():
    model = orc.Ensemble([scaled() for _ in range(3)])
    twin = looped(model)

    def batch():
        k = random.random()
        for member in (*model, *twin):
            member.k = k
        return (rand(5, 4),)

    train_both(model, twin, batch, steps=12)
    assert "change at every call" in units(model)[0].reason


def test_a_member_that_edits_the_shared_input_keeps_the_loops_order():
    model = orc.Ensemble([mlp(), mlp(), LOOPED["first_layer_in_place"][0](), mlp(), mlp(4, 9, 3)])
    train_both(model, looped(model), lambda: (rand(5, 4),), loss=lambda y: y.detach().sum())


@pytest.mark.parametrize("tie", ["members", "twice", "head", "containers"])
def test_tied_weights_stay_tied(tie):
    members = [mlp(4, 4, 4) for _ in range(4)]
    head, second = nn.Linear(4, 4).double(), [mlp(4, 4, 4), mlp(4, 4, 4)]
    if tie == "members":
        members[1][0].weight = members[0][0].weight
    elif tie == "twice":
        members[3] = members[0]
    elif tie == "head":
        head.weight = members[1][0].weight
    else:
        second = members[:2]
    model = nn.Sequential(orc.Ensemble(members, merge="mean"), head, orc.Ensemble(second))
    train_both(model, looped(model), lambda: (rand(5, 4),), steps=12)


@pytest.mark.parametrize("name", ["mlp", "heads"])
def test_unused_outputs_of_a_list_leave_their_members_without_gradients(name, kernel):
    model, batch = zoo_case(name, False)
    model.merge = "list"
    train_both(model, looped(model), batch, loss=lambda ys: score(ys[1]), kind=torch.optim.AdamW, lr=0.1)
    assert [next(member.parameters()).grad is None for member in model] == [True, False, True]


def test_a_head_that_only_one_member_uses():
    members = [Own(lambda s, x: (s.a(x), s.b(x)), a=nn.Linear(4, 3), b=nn.Linear(4, 2)) for _ in range(3)]
    model = orc.Ensemble(members, merge="list", execution="fused")
    train_both(model, looped(model), lambda: (rand(5, 4),), loss=lambda ys: score([ys[0], ys[1][0], ys[2][0]]))


@pytest.mark.parametrize("first", [nn.Identity, nn.Dropout])
def test_dropout_masks_are_independent_and_the_gradient_uses_them(first, kernel):
    members = [nn.Sequential(first(), nn.Linear(1, 400, bias=False), nn.Dropout(0.25)) for _ in range(3)]
    model = orc.Ensemble(members, execution="fused")
    y = model(torch.ones(50, 1))
    y.sum().backward()
    assert not torch.equal(y[0] == 0, y[1] == 0)
    alive = y.any(2)
    assert 0.22 < (y[alive] == 0).float().mean() < 0.28
    assert torch.equal(alive[0], alive[1]) == (first is nn.Identity)
    for member, own_y in zip(members, y):
        assert_close(member[1].weight.grad * member[1].weight, own_y.sum(0).unsqueeze(1))


def test_the_check_leaves_the_random_generator_alone():
    model = orc.Ensemble([nn.TransformerEncoderLayer(4, 2, 8, 0.3) for _ in range(2)], execution="fused")
    x, outputs = torch.randn(5, 3, 4), []
    for _ in range(2):
        torch.manual_seed(3)
        outputs.append(model(x))
    assert torch.equal(*outputs)


def test_an_index_out_of_range_does_not_read_another_members_table():
    model = orc.Ensemble([nn.Embedding(7, 3) for _ in range(3)])
    model(ids(4))
    with pytest.raises(IndexError):
        model(torch.tensor([1, 7]))


@pytest.mark.parametrize("name", ["mlp", "residual"])
def test_a_wrong_input_raises_the_loops_error_and_changes_nothing(name, kernel):
    model, _ = zoo_case(name, False)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(rand(5, 9))
    model(rand(5, 4))
    assert units(model)[0].execution == "fused"


@pytest.mark.parametrize("name", ["mlp", "residual", "convnet"])
def test_autocast_gives_the_loops_dtype_and_values(name):
    model, batch = zoo_case(name, False)
    twin, x = looped(model.float()), batch()[0][0].detach().float()
    with torch.autocast("cpu", torch.bfloat16):
        ours, loops = model(x), twin(x)
    assert_close(ours, loops, rtol=0.03, atol=0.03)
    ours.float().sum().backward()
    loops.float().sum().backward()
    assert_close(grads(model), grads(twin), rtol=0.1, atol=0.15)


@pytest.mark.parametrize("name", ["mlp_3d", "mlp_activations", "residual", "convnet"])
def test_second_derivatives(name, kernel):
    model, batch = zoo_case(name, False)
    x, found = batch()[0][0], []
    for net in (model, looped(model)):
        y = net(x)
        slopes = torch.autograd.grad(score(y), [x, *net.parameters()], create_graph=True)
        (score(slopes) + score(y)).backward()
        found.append((slopes, grads(net)))
    assert_close(*found, **TIGHT)


def random_member(seed):
    rng, width, layers = random.Random(seed), 4, []
    for _ in range(rng.randint(1, 4)):
        out = rng.randint(1, 6)
        layers.append(nn.Linear(width, out, bias=rng.random() < 0.7).requires_grad_(rng.random() < 0.85))
        width = out
        extras = [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.ELU(), nn.Softplus(), nn.PReLU(), nn.BatchNorm1d(out)]
        extras.append(Own(lambda s, x: x + F.silu(s.a(x)), a=nn.Linear(out, out)))
        layers += rng.sample(extras, rng.randint(0, 2))
    return nn.Sequential(*layers, nn.Linear(width, 3)).double().train(rng.random() < 0.8)


@pytest.mark.parametrize("seed", range(30))
def test_random_members_train_as_the_loop(seed, kernel):
    rng = random.Random(seed)
    members = [random_member(seed * 3 + rng.randrange(3)) for _ in range(rng.randint(1, 7))]
    rows, size = rng.randint(3, 9), len(members)
    model, batch = rng.choice(
        [
            (orc.Ensemble(members, merge=rng.choice(["stack", "mean", "list"])), lambda: (rand(rows, 4, grad=True),)),
            (orc.Split(members, merge="cat", merge_dim=1), lambda: (rand(size, rows, 4, grad=True),)),
            (orc.Routed(members), lambda: (rand(3 * rows, 4, grad=True), ids(rows, high=size).repeat(3))),
        ]
    )
    kind = rng.choice([torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
    train_both(model, looped(model), batch, 9, kind, stock=rng.random() < 0.3, look=seed % 3 == 0, lr=1e-2, eps=1e-2)


@pytest.mark.parametrize("name", ["mlp", "heads"])
def test_an_unused_member_with_nan_does_not_reach_the_inputs_gradient(name, kernel):
    model, batch = zoo_case(name, False)
    model.merge = "list"
    for parameter in model[2].parameters():
        parameter.data.fill_(torch.nan)

    def drop_the_last(outputs):
        outputs.pop()
        return score(outputs)

    train_both(model, looped(model), batch, loss=drop_the_last, compare=False)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("wrong", [None, *range(4)])
def test_the_check_in_float64_forgives_rounding_and_covers_the_first_four_members(wrong, split):
    members = [nn.Linear(3, 2) for _ in range(9)]
    signatures, sizes = list(map(ModuleSignature, members)), []
    marked = torch.inf if wrong is None else members[wrong].bias[0].item()

    def fused(columns, call, size):
        sizes.append(size)
        y = vmap.run(StandIn(signatures[0]), columns, call, Layout(size))
        return y + 1 if y.dtype == torch.float32 else y + (columns[1][:, 0] == marked).view(-1, *[1] * (y.dim() - 1))

    with nullcontext() if wrong is None else pytest.raises(Unfusable):
        equivalence.check(signatures, Call((torch.randn(9, 3, 3),), {}, split), fused)
    assert sizes == [4, 4]


@pytest.mark.parametrize("resting", [[1], [0, 3]])
@pytest.mark.parametrize("name", ["mlp", "convnet"])
def test_members_left_in_eval_mode_stay_in_their_stack_and_in_the_recording(name, resting):
    model, batch = zoo_case(name, split=False, size=4)
    twin, ((x,), _) = looped(model), batch()
    x = x.detach()

    def run(net, optimizer, capture):
        @capture
        def step():
            optimizer.zero_grad()
            score(net(x)).backward()
            orc.clip_grad_norm_(net, 1.0, per_member=True)
            optimizer.step()

        seen = []
        for _ in range(4):
            with torch.no_grad():
                seen.append(net.eval()(x))
            net.train()
            for i in resting:
                net[i].eval()
            step(), step()
        return step, seen

    step, ours = run(model, orc.optimizer(model, torch.optim.SGD, lr=0.1), orc.capture)
    assert_close(ours, run(twin, torch.optim.SGD(twin.parameters(), lr=0.1), lambda f: f)[1], **TIGHT)
    same_state(model, twin)
    assert step.recorded, step.reason
