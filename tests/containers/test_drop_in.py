"""Ordinary PyTorch from other people's code, on a container and on the plain loop."""

import copy
import gc
import pickle
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Own, grads, ids, looped, mlp, rand, same_state, score, train_both, units
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.compat import tensors

X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def train(model, optimizer, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        score(model(X)).backward()
        optimizer.step()


def as_in_the_loop(scenario):
    """`scenario(container, optimizer)` must give the same with ours as with the loop and a stock optimiser."""

    def stock(model, kind, params=None, **options):
        return kind(params or model.parameters(), **options)

    found = []
    for execution, optimizer in (("auto", orc.optimizer), ("loop", stock)):
        torch.manual_seed(0)
        found.append(
            scenario(lambda members, how=execution, **more: orc.Ensemble(members, execution=how, **more), optimizer)
        )
    assert_close(*found, **TIGHT)


def is_fused(container):
    return all(unit.execution == "fused" for unit in units(container))


def as_rows_of_a_matrix(nets):
    matrix = rand(len(nets), 51)
    for net, row in zip(nets, matrix):
        nn.utils.vector_to_parameters(row, net.parameters())
    return matrix


def from_numpy(nets):
    array = np.ones((6, 4))
    nets[1][0].weight.data = torch.from_numpy(array)
    return torch.from_numpy(array)


def transposed(nets):
    nets[1][0].weight.data = rand(4, 6).t()
    return nets[1][0].weight.detach()


SHARERS = {
    "matrix": as_rows_of_a_matrix,
    "from_numpy": from_numpy,
    "to_numpy": lambda nets: torch.from_numpy(nets[1][0].weight.detach().numpy()),
    "transposed": transposed,
    "state_dict": lambda nets: nets[1].state_dict()["0.weight"],
    "part": lambda nets: nets[1][0].weight.detach()[2:, 1],
}


@pytest.mark.parametrize("can_move", [False, tensors.CAN_MOVE_STORAGE])
@pytest.mark.parametrize("name", SHARERS)
def test_whatever_shares_a_weights_memory_goes_on_following(name, can_move, monkeypatch):
    monkeypatch.setattr(tensors, "CAN_MOVE_STORAGE", can_move)

    def scenario(container, optimizer):
        model = container([mlp() for _ in range(4)])
        sharer, own = SHARERS[name](model), optimizer(model, optim.Adam, lr=0.1)
        for _ in range(2):
            train(model, own)
            sharer.mul_(0.5)
            model.append(mlp())
        return sharer, model(X)

    as_in_the_loop(scenario)


def test_members_fuse_again_once_the_sharer_is_gone():
    model = orc.Ensemble([mlp() for _ in range(4)])
    matrix = as_rows_of_a_matrix(model)
    model(X)
    assert "shares the memory of" in units(model)[0].reason
    assert str(orc.explain(model, X)) == str(orc.explain(model))
    del matrix
    model(X)
    assert is_fused(model)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("edit", [lambda mask: mask.data.zero_(), lambda mask: mask.numpy().fill(3)])
@pytest.mark.parametrize("which", [0, 1])
def test_each_member_computes_with_its_own_plain_tensor(which, edit, recorded):
    def scenario(container, _):
        masked = [Own(lambda s, x: s.a(x) * s.mask, a=nn.Linear(4, 3), mask=torch.ones(3)) for _ in range(3)]
        model = container(masked).requires_grad_(False)
        call = orc.capture(model) if recorded else model
        before = [call(X) for _ in range(5)]
        edit(masked[which].mask)
        return before, call(X)

    as_in_the_loop(scenario)


def replaced_head(model, optimizer):
    model[1][2] = nn.Linear(6, 3).double()
    optimizer.param_groups[0]["params"] = list(model.parameters())


def next_member(model, optimizer):
    optimizer.param_groups.clear()
    optimizer.add_param_group({"params": model[1].parameters()})


def listed_twice(model, optimizer):
    optimizer.param_groups[0]["params"].append(model[1][0].weight)


def extra_state(model, optimizer):
    for parameter in model.parameters():
        optimizer.state[parameter]["slow"] = parameter.detach().clone()


def step_counts_edited(model, optimizer):
    optimizer.state[model[1][0].bias]["step"].fill_(100)


def step_without_gradients(model, optimizer):
    optimizer.zero_grad()
    optimizer.step()


def resized(model, optimizer):
    for net in model[:2]:
        net[0].weight.data, net[0].bias.data, net[2].weight.data = rand(9, 4), rand(9), rand(3, 9)
        for parameter in net.parameters():
            parameter.grad = None
            del optimizer.state[parameter]


def wrapped(model, optimizer):
    model[0][0].weight = nn.Parameter(model[0][0].weight)


CHANGES = [replaced_head, next_member, listed_twice, extra_state, step_counts_edited, step_without_gradients]


@pytest.mark.parametrize("change", [*CHANGES, resized, wrapped])
def test_a_change_after_the_fast_path_has_begun(change):
    def scenario(container, optimizer):
        model = container([mlp() for _ in range(4)])
        own = optimizer(model, optim.Adam, lr=0.1)
        train(model, own)
        change(model, own)
        train(model, own)
        return model.state_dict(), [own.state.get(p, {}) for group in own.param_groups for p in group["params"]]

    as_in_the_loop(scenario)


def test_a_kept_state_is_live_as_a_stock_optimisers_is():
    def scenario(container, optimizer):
        model = container([mlp() for _ in range(2)])
        own = optimizer(model, optim.Adam, lr=0.1)
        state = own.state
        train(model, own)
        kept = own.state_dict()
        state[model[0][0].bias]["exp_avg"] = torch.ones(6).double()
        kept["state"] = copy.deepcopy(kept["state"])
        train(model, own)
        later = own.state_dict()
        train(model, own)
        return kept["state"], later["state"], [state[p] for p in model.parameters()]

    as_in_the_loop(scenario)


def with_create_graph(loss, parameters):
    with warnings.catch_warnings(action="ignore"):
        loss.backward(create_graph=True)
    return torch.autograd.grad(score([p.grad for p in parameters]), parameters)


def with_a_hook(loss, parameters):
    parameters[2].register_hook(lambda grad: grad * 3)
    loss.backward()
    return [parameter.grad for parameter in parameters]


REQUESTS = {
    "grad": torch.autograd.grad,
    "with a penalty": lambda loss, p: torch.autograd.grad(loss + score(p[:3]), p),
    "second order": lambda loss, p: torch.autograd.grad(score(torch.autograd.grad(loss, p, create_graph=True)), p),
    "batched": lambda loss, p: torch.autograd.grad(loss, p, rand(3), is_grads_batched=True),
    "vmap": lambda loss, p: torch.vmap(lambda v: torch.autograd.grad(loss, p, v, retain_graph=True))(rand(3)),
    "create_graph": with_create_graph,
    "hook": with_a_hook,
}


@pytest.mark.parametrize("steps", [0, 6])
@pytest.mark.parametrize("last", [nn.Tanh, nn.Softsign])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_for_edges_works_at_any_step(name, last, steps, kernel):
    def scenario(container, optimizer):
        model = container([nn.Sequential(mlp(), last()) for _ in range(3)])
        parameters, own = list(model.parameters()), optimizer(model, optim.Adam)
        train(model, own, steps)
        own.zero_grad()
        assert not steps or model.execution == "loop" or model.stacks()[0].fast_path.active
        return REQUESTS[name](score(model(X)), parameters)

    as_in_the_loop(scenario)


@pytest.mark.parametrize("last", [nn.Tanh, nn.Softsign])
def test_a_backward_and_a_step_for_each_member(last):
    def scenario(container, optimizer):
        model = container([nn.Sequential(mlp(), last()) for _ in range(3)], merge="list")
        optimizers = [optimizer(model, optim.Adam, params=list(member.parameters())) for member in model]
        for _ in range(2):
            for output, own in zip(model(X), optimizers):
                own.zero_grad()
                score(output).backward(retain_graph=True)
                own.step()
        return model.state_dict()

    as_in_the_loop(scenario)


@pytest.mark.filterwarnings("ignore")
def test_tracing_exporting_and_scripting_after_training():
    model = orc.Ensemble([mlp() for _ in range(3)])
    train(model, orc.optimizer(model, optim.Adam))
    assert_close(torch.jit.trace(model.eval(), X)(X), model(X))
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_close(program.module()(X[:3]), model(X[:3]))
    with pytest.raises(orc.OrchestratorError, match=r"torch\.jit\.trace"):
        torch.jit.script(nn.Sequential(model))


def freeze(model):
    model.requires_grad_(False)
    score(model(X.clone().requires_grad_())).backward()
    model.requires_grad_(True)


def lend(model):
    torch.func.functional_call(model, {name: nn.Parameter(p * 2) for name, p in model.named_parameters()}, X)


@pytest.mark.parametrize("between", [freeze, lambda model: model[:3](X), lend])
def test_what_must_not_regroup(between):
    model = orc.Ensemble([mlp() for _ in range(5)])
    optimizer, held = orc.optimizer(model, optim.Adam), model.state_dict()
    train(model, optimizer)
    stacks = model.stacks()
    for _ in range(12):
        between(model)
        train(model, optimizer, 1)
    assert model.stacks() == stacks and is_fused(model)
    assert_close(held, model.state_dict())


@pytest.mark.parametrize("recorded", [False, True])
def test_freezing_critics_for_a_part_of_each_step_keeps_the_fast_path(recorded):
    def scenario(container, optimizer):
        model, seen = container([mlp() for _ in range(3)]), []
        stepper = optimizer(model, optim.Adam)

        def step(x):
            stepper.zero_grad()
            score(model(x)).backward()
            stepper.step()
            model.requires_grad_(False)
            x = x.clone().requires_grad_()
            score(model(x)).backward()
            model.requires_grad_(True)
            return x.grad

        step = orc.capture(step, require=True) if recorded else step
        seen += [step(X * k) for k in range(10)]
        assert all(stack.fast_path.active for stack in model.stacks())
        assert not recorded or step.recorded
        return seen, model.state_dict(), grads(model), [p.requires_grad for p in model.parameters()]

    as_in_the_loop(scenario)


def test_freezing_on_the_fast_path_between_a_forward_and_its_backward():
    def scenario(container, optimizer):
        model = container([mlp() for _ in range(3)])
        stepper = optimizer(model, optim.Adam)
        train(model, stepper)
        stepper.zero_grad()
        loss = score(model(X))
        model.requires_grad_(False)
        loss.backward()
        stepper.step()
        model.requires_grad_(True)
        score(model(2 * X)).backward()
        model.requires_grad_(False)
        return grads(model), model.state_dict(), [p.requires_grad for p in model.parameters()]

    as_in_the_loop(scenario)


def test_a_captured_step_that_leaves_its_members_frozen_freezes_them_every_time():
    model = orc.Ensemble([mlp() for _ in range(3)])
    optimizer = orc.optimizer(model, optim.Adam)

    @orc.capture
    def step():
        train(model, optimizer, 1)
        model.requires_grad_(False)

    for _ in range(12):
        model.requires_grad_(True)
        step()
        assert not model(X).requires_grad


def test_large_activations_stay_in_the_loop_and_small_ones_fuse():
    model = orc.Ensemble([nn.Sequential(nn.Conv1d(1, 64, 1), nn.BatchNorm1d(64)).double() for _ in range(4)])
    twin = looped(model)
    for points, fused in ((8, True), (4096, False), (8, True)):
        train_both(model, twin, lambda points=points: (rand(2, 1, points),), steps=1)
        assert is_fused(model) == fused


def test_members_that_were_changed_at_every_call_fuse_again_later():
    model = orc.Ensemble([Own(lambda s, x: s.a(x) * s.k, a=nn.Linear(4, 3), k=0) for _ in range(2)])
    for k in range(12):
        model[0].k = model[1].k = k
        model(X)
    assert not is_fused(model) and orc.explain(model, X).containers[0].groups == orc.explain(model).containers[0].groups
    for _ in range(260):
        model(X)
    assert is_fused(model)


def test_restacking_frees_the_old_buffer():
    model = orc.Ensemble([mlp() for _ in range(2)])
    for _ in range(6):
        train(model.append(mlp()), orc.optimizer(model, optim.Adam))
    gc.collect(), gc.collect()
    kind = type(model.stacks()[0].weights)
    own = [value for value in gc.get_objects() if type(value) is kind and value.parameters[0] is model[0][0].weight]
    assert len(own) == 1


def unlike(i, activation=nn.ReLU):
    return mlp(4, 3 + 2 * i, 11 - i, 3, activation=activation)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Split, orc.Routed])
def test_members_of_different_widths_fuse_and_padding_never_shows(kind, activation, kernel):
    model = kind([unlike(i, activation) for i in range(6)], execution="fused")
    twin = looped(model)
    rows = {orc.Ensemble: (5,), orc.Split: (6, 5), orc.Routed: (9,)}[kind]
    ours, theirs = train_both(
        model, twin, lambda: (rand(*rows, 4, grad=True), ids(9, high=6))[: 1 + (kind is orc.Routed)], 8, look=False
    )
    assert [unit.members for unit in units(model)] == [tuple(range(6))]
    assert_close(orc.clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1), **TIGHT)
    assert_close((grads(model), ours.state_dict()["state"]), (grads(twin), theirs.state_dict()["state"]), **TIGHT)
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in model.state_dict().values())


def test_an_infinite_input_makes_no_nan_of_the_padding(kernel):
    model = orc.Ensemble([unlike(i, nn.Tanh) for i in range(4)], execution="fused")
    x = X.index_fill(1, torch.tensor(0), torch.inf)
    assert_close(model(x), looped(model)(x), **TIGHT)


@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Routed])
@pytest.mark.parametrize("last", [nn.Identity, nn.Softsign])
def test_each_member_drops_at_its_own_rate(last, kind, kernel):
    rates = [0.0, 0.005, 0.3, 0.8, 1.0][:: 2 if kind is orc.Routed else 1]
    model = kind([nn.Sequential(nn.Linear(1, 300), last(), nn.Dropout(p)) for p in rates], execution="fused")
    args = (torch.ones(200 * len(rates), 1), torch.arange(len(rates)).repeat_interleave(200))[
        : 1 + (kind is orc.Routed)
    ]
    y, whole = model(*args).view(len(rates), -1), model.eval()(*args).view(len(rates), -1)
    assert len(units(model)) == 1 and is_fused(model)
    assert (y == 0).float().mean(1).tolist() == pytest.approx(rates, abs=0.01)
    for own, expected, p in zip(y, whole, rates):
        assert_close(own[own != 0] * (1 - p), expected[own != 0])


def test_a_forward_that_reads_its_dropout_rate_gets_its_own():
    model = orc.Ensemble([Own(lambda s, x: s.a(x) * s.d.p, a=nn.Linear(4, 3), d=nn.Dropout(p)) for p in (0.1, 0.2)])
    train_both(model, looped(model), lambda: (X,))


def test_adapters_on_one_frozen_layer_fuse_until_it_is_thawed():
    base = nn.Linear(4, 4).double().requires_grad_(False)
    model = orc.Ensemble([Own(lambda s, x: s.base(x) + s.own(x), base=base, own=mlp(4, 2, 4)) for _ in range(3)])
    twin = looped(model)
    for fused in (True, False):
        train_both(model, twin, lambda: (rand(5, 4, grad=True),))
        assert is_fused(model) == fused
        model.requires_grad_(True), twin.requires_grad_(True)


def test_a_shared_layer_that_updates_its_statistics_runs_in_the_loop():
    norm = nn.BatchNorm1d(4).double().requires_grad_(False)
    model = orc.Ensemble([nn.Sequential(norm, mlp()) for _ in range(3)])
    train_both(model, looped(model), lambda: (rand(5, 4),))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "dim"), [("weight", 0), ("weight", 1), ("weight", None), ("bias", 0)])
def test_weight_norm_fuses(name, dim):
    model = orc.Ensemble([mlp() for _ in range(3)], execution="fused")
    for member in model:
        nn.utils.parametrizations.weight_norm(member[0], name, dim)
    train_both(model, looped(model), lambda: (rand(5, 4),))


def test_auto_leaves_a_few_lstms_to_torchs_kernel():
    model = orc.Ensemble([nn.LSTM(4, 64) for _ in range(5)])
    model(torch.randn(3, 2, 4))
    assert "LSTM" in units(model)[0].reason and not model.stacks()


def test_many_members_load_and_report_as_a_module_list_does():
    model, plain = (kind([nn.BatchNorm1d(2) for _ in range(70)]) for kind in (orc.Ensemble, nn.ModuleList))
    state = {f"0.{name}": value + len(name) for name, value in plain.state_dict().items()} | {
        "0.70.bias": X,
        "0.3.x": X,
    }
    del state["0.11.weight"]
    assert len({str(nn.Sequential(net).load_state_dict(state, strict=False)) for net in (model, plain)}) == 1
    same_state(model, plain)
    assert type(model._modules) is dict


def test_a_hook_on_one_of_many_members_is_noticed():
    model = orc.Ensemble([mlp() for _ in range(40)])
    before = model(X)
    model[17][2].register_forward_hook(lambda module, args, y: -y)
    assert_close(model(X)[17], -before[17])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "member", [lambda i: mlp(), unlike, lambda i: nn.Sequential(mlp(), nn.BatchNorm1d(3).double())]
)
def test_lerp(member, frozen):
    source, target = (nn.Sequential(orc.Ensemble([*map(member, range(4)), mlp(4, 3)]), mlp(3, 2)) for _ in range(2))
    twin = looped(target.requires_grad_(not frozen))
    for weight in (0.25, torch.tensor(0.5).double()):
        orc.lerp_(target, source, weight)
        for p, q in zip(twin.parameters(), source.parameters()):
            p.data.lerp_(q.data, weight)
    same_state(target, twin)


@pytest.mark.parametrize(("other", "message"), [(mlp(4, 7, 3), r"`1.0.weight` is \(6, 4\)"), (mlp(4, 3), "Only the")])
def test_lerp_refuses_unlike_models_before_it_moves_anything(other, message):
    target = orc.Ensemble([mlp(), mlp()])
    before = copy.deepcopy(target)
    with pytest.raises(orc.OrchestratorError, match=message):
        orc.lerp_(target, orc.Ensemble([mlp(), other]), 0.5)
    same_state(target, before)


@pytest.mark.parametrize("given", [dict, nn.ModuleDict])
@pytest.mark.parametrize("kind", [orc.Ensemble, orc.Split, orc.Routed])
def test_named_members_keep_their_keys_and_their_order(kind, given):
    named = given({name: mlp() for name in ("O", "H", "C", "10")})
    model, args = kind(named), {orc.Split: (rand(4, 6, 4),), orc.Routed: (X, ids(6, high=4))}.get(kind, (X,))
    assert list(model.state_dict()) == list(nn.ModuleDict(named).state_dict())
    assert model["H"] is model[1] is named["H"] and "C" in model and model[1:3].keys() == ["H", "C"]
    assert_close(model(*args), kind(copy.deepcopy(list(named.values())), execution="loop")(*args), **TIGHT)
    del model["H"]
    model["N"] = mlp()
    assert copy.deepcopy(model).keys() == ["O", "C", "10", "N"]
    train_both(model, looped(model), lambda: args)
    with pytest.raises(orc.OrchestratorError, match=r"container\[name\]"):
        model.append(mlp())


def test_a_script_that_uses_the_package_can_be_sent_to_another_process():
    assert pickle.loads(cloudpickle.dumps(lambda: orc))() is orc


def test_what_the_first_release_pickled_trains_on():
    """The fixture has containers with their optimiser after five steps, and their weights after five more."""
    stored = torch.load(Path(__file__).parents[1] / "fixtures" / "pickles-format-1.pt", weights_only=False)
    for model, optimizer, state, args, expected in stored:
        fresh = copy.deepcopy(model)
        other = orc.optimizer(fresh, optim.Adam, lr=orc.per_member([1.0] * 3))
        other.load_state_dict(state)
        for net, own in ((model, optimizer), (fresh, other)):
            for _ in range(5):
                own.zero_grad()
                F.mse_loss(y := net(*args), torch.ones_like(y)).backward()
                own.step()
            assert_close(net.state_dict(), expected, **TIGHT)
