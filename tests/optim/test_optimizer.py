"""orc.optimizer and orc.clip_grad_norm_ against the stock ones."""

import copy

import pytest
import torch
from helpers import TIGHT, grads, looped, mlp, rand, same_state, score, train_both
from optimizer_cases import KINDS, drive, ensemble, routed
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc


@pytest.mark.parametrize("case", [ensemble, routed])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_steps_and_state_are_the_stock_optimisers(case, kind, options):
    model, batch = case()
    ours, theirs = train_both(model, looped(model), batch, steps=8, kind=kind, look=False, **options)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], **TIGHT)


def test_a_loaded_state_does_not_follow_the_optimiser_that_it_came_from():
    model, batch = ensemble()
    source, _ = train_both(model, looped(model), batch, steps=2, kind=optim.Adam, look=False)
    (loader := orc.optimizer(copy.deepcopy(model), optim.Adam)).load_state_dict(source.state_dict())
    expected = copy.deepcopy(source.state_dict()["state"])
    score(model(*batch())).backward()
    source.step()
    assert_close(loader.state_dict()["state"], expected, rtol=0, atol=0)


def on_one_vector(model, optimizer):
    vector = nn.utils.parameters_to_vector(model[0].parameters()).detach()
    for member in model:
        nn.utils.vector_to_parameters(vector, member.parameters())


def with_one_state(model, optimizer):
    for loser, winner in zip(model[0].parameters(), model[2].parameters()):
        optimizer.state[loser] = dict(optimizer.state[winner])


@pytest.mark.parametrize("join", [on_one_vector, with_one_state])
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("holder", [nn.ModuleList, orc.Ensemble])
def test_members_that_come_to_share_memory_are_stepped_in_turn(holder, captured, join):
    first, found = [mlp() for _ in range(4)], []
    for ours in (False, True):
        model = (holder if ours else nn.ModuleList)(copy.deepcopy(first))
        fused = isinstance(model, orc.Ensemble)
        optimizer = orc.optimizer(model, optim.Adam, eps=1e-3) if fused else optim.Adam(model.parameters(), eps=1e-3)

        def step(x, model=model, optimizer=optimizer, fused=fused):
            optimizer.zero_grad()
            (model(x) if fused else torch.stack([member(x) for member in model])).square().mean().backward()
            optimizer.step()

        step = orc.capture(step) if ours and captured else step
        torch.manual_seed(0)
        for n in range(16):
            step(rand(5, 4))
            if n == 7:
                join(model, optimizer)
        found.append(dict(model.state_dict()))
    assert_close(*found, **TIGHT)


def test_muon_steps_each_matrix_by_itself():
    model = orc.Ensemble([nn.Linear(4, 3, bias=False).double() for _ in range(3)])
    train_both(model, looped(model), lambda: (rand(5, 4),), kind=optim.Muon, lr=0.01)


def test_lbfgs_with_a_closure():
    model, batch = ensemble()
    twin, (x,) = looped(model), batch()
    for net, opt in (
        (model, orc.optimizer(model, optim.LBFGS, max_iter=4)),
        (twin, optim.LBFGS(twin.parameters(), max_iter=4)),
    ):

        def closure(net=net, opt=opt):
            opt.zero_grad()
            loss = score(net(x))
            loss.backward()
            return loss

        opt.step(closure)
    same_state(model, twin)


def decay_groups(net):
    return [
        {"params": [p for p in net.parameters() if p.dim() > 1], "weight_decay": 0.5},
        {"params": [p for p in net.parameters() if p.dim() == 1], "lr": 0.05},
    ]


@pytest.mark.parametrize("case", [ensemble, routed])
def test_stock_groups_and_scheduler(case):
    model, batch = case()
    twin = looped(model)
    both = orc.optimizer(model, optim.AdamW, params=decay_groups(model)), optim.AdamW(decay_groups(twin))
    drive([(n, o, optim.lr_scheduler.OneCycleLR(o, [0.1, 0.2], 10)) for n, o in zip((model, twin), both)], batch)


def test_per_member_values_under_a_scheduler():
    (model, batch), rates = ensemble(), [0.1, 0.01, 0.0, 0.03]
    twin = looped(model)
    ours = orc.optimizer(model, optim.Adam, lr=orc.per_member(rates, default=0.02))
    groups = [{"params": m.parameters(), "lr": lr} for m, lr in zip([*twin.members, twin.head], [*rates, 0.02])]
    theirs = optim.Adam(groups)
    drive([(n, o, optim.lr_scheduler.StepLR(o, 2)) for n, o in ((model, ours), (twin, theirs))], batch)


def test_a_subset_of_the_parameters_and_a_group_added_later():
    model, batch = ensemble()
    twin = looped(model)
    pairs = [
        (model, orc.optimizer(model, optim.Adam, params=model.members[1].parameters())),
        (twin, optim.Adam(twin.members[1].parameters())),
    ]
    drive(pairs, batch)
    for net, opt in pairs:
        opt.add_param_group({"params": net.members[2].parameters(), "lr": 0.1})
    drive(pairs, batch)


@pytest.mark.parametrize("case", [ensemble, routed])
def test_state_moves_to_and_from_the_stock_optimiser(case):
    model, batch = case()
    twin = looped(model)
    ours, theirs = train_both(model, twin, batch)
    states = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
    ours, theirs = orc.optimizer(model, optim.Adam), optim.Adam(twin.parameters())
    ours.load_state_dict(states[1])
    theirs.load_state_dict(states[0])
    drive([(model, ours), (twin, theirs)], batch)
    drive([copy.deepcopy((model, ours)), (twin, theirs)], batch)


def test_a_member_frozen_mid_run_stops_and_the_others_keep_their_state():
    model, batch = ensemble()
    twin = looped(model)
    pairs = list(zip((model, twin), train_both(model, twin, batch)))
    for frozen in (True, False):
        for net, _ in pairs:
            net.members[1].requires_grad_(not frozen)
        drive(pairs, batch)


def test_transposed_parameters_and_gradients():
    model, batch = ensemble()
    model.head.weight = nn.Parameter(model.head.weight.detach().t().contiguous().t())
    train_both(model, looped(model), batch)


@pytest.mark.parametrize("case", [ensemble, routed])
@pytest.mark.parametrize("per_member", [False, True])
def test_clipping(case, per_member):
    model, batch = case()
    twin, norms = looped(model), []

    def clip(net, opt):
        if net is model:
            norms.append(orc.clip_grad_norm_(net, 0.2, per_member=per_member))
            return
        parts = [*net.members, net.head] if per_member else [net]
        expected = torch.stack([nn.utils.clip_grad_norm_(part.parameters(), 0.2).double() for part in parts])
        assert_close(norms[-1], expected.squeeze(), **TIGHT)
        if len(norms) > 5:  # not before, so that it is also clipped while parked
            assert_close(grads(model), grads(twin), **TIGHT)

    drive([(model, orc.optimizer(model, optim.SGD)), (twin, optim.SGD(twin.parameters()))], batch, between=clip)


def test_clipping_per_member_keeps_a_nan_to_itself():
    model = orc.Ensemble([mlp() for _ in range(3)])
    model[1][2].bias.data.fill_(torch.nan)
    score(model(rand(5, 4))).backward()
    assert orc.clip_grad_norm_(model, 1.0, per_member=True).isnan().tolist() == [False, True, False, False]
    assert all(p.grad.isfinite().all() for i in (0, 2) for p in model[i].parameters())


@pytest.mark.parametrize(
    ("lr", "message"),
    [(orc.per_member([0.1] * 3, default=1), "3 values.*4 members"), (orc.per_member([0.1] * 4), "default=")],
)
def test_bad_per_member_values(lr, message):
    with pytest.raises(orc.OrchestratorError, match=message):
        orc.optimizer(ensemble()[0], optim.SGD, lr=lr)


def test_step_hooks_are_called():
    model, batch = ensemble()
    optimizer, calls = orc.optimizer(model, optim.SGD), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    score(model(*batch())).backward()
    optimizer.step()
    assert calls == [1]


def test_a_list_of_rates_points_to_per_member():
    with pytest.raises(orc.OrchestratorError, match="per_member"):
        orc.optimizer(orc.Ensemble([mlp(), mlp()]), optim.Adam, lr=[0.1, 0.01])


def movement(make, dtype, event, steps):
    torch.manual_seed(0)
    model = orc.Ensemble([nn.Linear(8, 8) for _ in range(4)]).to(dtype)
    optimizer, x = make(model), torch.ones(1, 8, dtype=dtype)
    start = [p.detach().clone() for p in model.parameters()]
    event(model, optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    return torch.cat([(p.detach() - s).double().flatten() for p, s in zip(model.parameters(), start)])


def gap_to_stock(kind, options, dtype=torch.float64, event=lambda *_: None, steps=5):
    ours = movement(lambda model: orc.optimizer(model, kind, **options), dtype, event, steps)
    stock = movement(lambda model: kind(model.parameters(), **options), dtype, event, steps)
    return (ours - stock).norm() / stock.norm()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there the stock Adagrad cannot make its state again")
def test_state_that_is_made_again_starts_where_the_stock_optimisers_does():
    options = {"initial_accumulator_value": 10.0}
    assert gap_to_stock(torch.optim.Adagrad, options, event=lambda _, optimizer: optimizer.state.clear()) < 1e-9


@pytest.mark.parametrize("writer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("reader", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam])
def test_another_optimisers_checkpoint_means_what_it_does_to_the_stock_one(writer, reader):
    def load(model, optimizer):
        optimizer.load_state_dict(writer(model.parameters(), lr=0.01, weight_decay=5.0).state_dict())

    assert gap_to_stock(reader, {}, event=load) < 1e-9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.99}),
        (torch.optim.SGD, {"momentum": 0.95, "nesterov": True, "weight_decay": 0.01}),
        (torch.optim.RMSprop, {"momentum": 0.95, "alpha": 0.99}),
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.95, 0.99)}),
        (torch.optim.NAdam, {}),
        (torch.optim.Adamax, {}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_options_keep_their_precision_beside_weights_of_16_bits(kind, options, dtype):
    assert gap_to_stock(kind, {"lr": 0.01} | options, dtype, steps=60) < 0.02


def test_loading_does_not_search_every_group_for_every_tensor():
    searches = []

    class Numbers(list):
        def __contains__(self, number):
            searches.append(number)
            return super().__contains__(number)

    model = orc.Ensemble([nn.Linear(2, 2) for _ in range(20)])
    optimizer = orc.optimizer(model, torch.optim.Adam, lr=orc.per_member([0.1] * 20))
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    groups = [group | {"params": Numbers(group["params"])} for group in saved["param_groups"]]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    assert not searches
    assert_close(optimizer.state_dict()["state"], saved["state"])
