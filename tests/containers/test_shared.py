"""What members share is stored once and, on the same input, computed once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, ZOO, Own, ids, looped, mlp, rand, same_state, train_both, units
from racing import pair, race, training_step
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.compat.dispatch import DispatchMode


class Largest(DispatchMode):
    """The elements of the largest tensor that an operator makes, and of all that the `counted` ones make."""

    def __init__(self, counted=()):
        super().__init__()
        self.largest, self.total, self._counted = 0, 0, counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {t.untyped_storage().data_ptr() for t in trees.tensors((args, kwargs))}
        sizes = [t.numel() for t in trees.tensors(result) if t.untyped_storage().data_ptr() not in given]
        self.largest = max([self.largest, *sizes])
        self.total += sum(sizes) if not self._counted or func.__name__.startswith(self._counted) else 0
        return result


def scaled(tree, by):
    return trees.map_tensors(lambda t: t * by if t.is_floating_point() else t, tree)


def on_base(base, own_input):
    def forward(self, *args, **kwargs):
        return scaled(self.base(*scaled(args, self.before) if own_input else args, **kwargs), self.after)

    own = {name: nn.Parameter(torch.rand(()) + 0.5) for name in ("before", "after")}
    return Own(forward, base=base, **own)


@pytest.mark.parametrize("own_input", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_every_kind_of_layer_can_be_shared(name, own_input):
    make, arguments = ZOO[name]
    base = make().requires_grad_(False).eval()
    model = orc.Ensemble([on_base(base, own_input) for _ in range(3)], execution="fused")
    train_both(model, looped(model), arguments, steps=2)


@pytest.mark.parametrize("name", ZOO)
def test_a_shared_layer_on_a_shared_input_is_computed_once(name):
    make, arguments = ZOO[name]
    base, args = make().requires_grad_(False).eval(), arguments()
    args, kwargs = args if isinstance(args[0], tuple) else (args, {})
    totals = []
    for size in (2, 9):
        model = orc.Ensemble([on_base(base, False) for _ in range(size)], execution="fused")
        model(*args, **kwargs)
        with Largest(
            ("mm", "addmm", "bmm", "baddbmm", "conv", "native_", "embedding", "_embedding", "_scaled")
        ) as seen:
            model(*args, **kwargs)
        totals.append(seen.total)
    assert totals[0] == totals[1]


LARGE = {
    "embedding": (lambda: nn.Embedding(2000, 16), lambda: ids(4, 2, 3)),
    "bag": (lambda: nn.EmbeddingBag(2000, 16), lambda: ids(4, 2, 3)),
    "linear": (lambda: nn.Linear(200, 200), lambda: rand(4, 2, 3, 200).transpose(1, 2)),
    "conv": (lambda: nn.Conv2d(60, 60, 3), lambda: rand(4, 1, 60, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(100, 100, 3), lambda: rand(4, 1, 100, 2)),
    "gru": (lambda: nn.GRU(100, 100), lambda: rand(4, 2, 1, 100)),
    "encoder": (lambda: nn.TransformerEncoderLayer(100, 2, 300, 0.0), lambda: rand(4, 2, 2, 100)),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_shared_weight_is_copied_for_each_member(name):
    make, arguments = LARGE[name]
    base = make().requires_grad_(False)
    model, x = orc.Split([on_base(base, True) for _ in range(4)], execution="fused"), arguments()
    assert_close(model(x), looped(model)(x), **TIGHT)
    with Largest() as seen:
        trees.tensors(model(x))[0].sum().backward()
    assert seen.largest < 2 * max(p.numel() for p in base.parameters())


def test_a_large_base_is_not_copied_for_the_check_nor_left_in_the_loop():
    base = nn.Linear(600, 600).requires_grad_(False)
    model = orc.Ensemble([nn.Sequential(base, nn.LayerNorm(600), nn.Linear(600, 1)) for _ in range(8)])
    with Largest() as seen:
        model(torch.randn(2, 600))
    assert seen.largest < base.weight.numel()
    model(torch.randn(1000, 600))
    assert [unit.execution for unit in units(model)] == ["fused"]


def clamped(self, x):
    self.base.weight.data.mul_(0.9)
    return self.head(self.base(x))


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("kind", ["statistics", "large weight"])
def test_a_shared_layer_that_changes_is_called_as_in_the_loop(kind, routed):
    base = (nn.BatchNorm1d(400) if kind == "statistics" else nn.Linear(400, 400)).requires_grad_(False)
    forward = clamped if kind == "large weight" else lambda s, x: s.head(s.base(x))
    members = [Own(forward, base=base, head=nn.Linear(400, 2)) for _ in range(4)]
    model = orc.Routed(members) if routed else orc.Ensemble(members)
    twin, args = looped(model), (rand(8, 400), torch.arange(8) % 4)[: 1 + routed]
    assert_close(model(*args), twin(*args), **TIGHT)
    same_state(model, twin)
    assert all("shares" in unit.reason for unit in units(model))


def test_a_chain_that_edits_its_own_weight_does_so_once():
    model, x = orc.Ensemble([Own(clamped, base=nn.Linear(4, 4), head=nn.Linear(4, 2)) for _ in range(3)]), rand(5, 4)
    twin = looped(model)
    assert_close(model(x), twin(x), **TIGHT)


def added_in_place(self, x):
    y = self.base(x)
    y += self.b(self.a(x))
    return y


def test_an_adapter_may_add_to_the_bases_output_in_place():
    base = nn.Linear(4, 3).requires_grad_(False)
    members = [Own(added_in_place, base=base, a=nn.Linear(4, 2), b=nn.Linear(2, 3)) for _ in range(3)]
    model = orc.Ensemble(members, execution="fused")
    train_both(model, looped(model), lambda: (rand(5, 4, grad=True),))


def test_a_shared_weight_with_a_bias_of_ones_own():
    layers = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3).eval(), nn.Linear(4, 2)).double()
    for layer in layers:
        layer.weight.requires_grad_(False)
    model = orc.Ensemble(orc.replicate(layers, 3), execution="fused")
    rates = orc.per_member([0.1, 0.2, 0.3])
    train_both(model, looped(model), lambda: (rand(5, 2, 5),))
    assert [len(group["params"]) for group in orc.optimizer(model, torch.optim.SGD, lr=rates).param_groups] == [3] * 3


@pytest.mark.parametrize(
    "base",
    [
        lambda: Own(lambda s, x: s.a(x, x, x)[0], a=nn.MultiheadAttention(4, 1, dropout=0.5)),
        lambda: Own(lambda s, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
        lambda: nn.Sequential(nn.Conv1d(5, 5, 1), nn.Dropout(inplace=True)).double(),
        lambda: Own(lambda s, x: s.a(x)[0], a=nn.GRU(4, 4, 2, dropout=0.5)),
    ],
)
def test_each_member_draws_its_own_dropout_in_a_shared_layer(base):
    member = on_base(base().requires_grad_(False), False)
    first, second = orc.Ensemble(orc.replicate(member, 2), execution="fused")(rand(6, 5, 4))
    assert not torch.allclose(first, second)


def test_replicas_share_only_what_cannot_differ():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model[:2].requires_grad_(False)
    model.register_buffer("positions", torch.arange(3), persistent=False)
    model.register_buffer("average", torch.zeros(3), persistent=False)
    first, second = orc.replicate(model, 2)
    tensors = [dict(one.named_parameters()) | dict(one.named_buffers()) for one in (first, second)]
    shared = {name for name, tensor in tensors[0].items() if tensor is tensors[1][name]}
    assert shared == {"0.weight", "0.bias", "1.weight", "1.bias", "positions"}
    assert first[0].weight is model[0].weight
    same_state(first, model)
    for bad in ((model, 0), (model, 2.0), ([model], 2)):
        with pytest.raises(orc.OrchestratorError, match=r"count must|takes an nn\.Module"):
            orc.replicate(*bad)


def test_a_step_on_a_shared_base_is_recorded(device):
    base = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4)).requires_grad_(False)
    model = orc.Ensemble([nn.Sequential(base, mlp()).double() for _ in range(3)], execution="fused")
    twin, ours, theirs = pair(model, device)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (ids(5, 2),), device)
    assert step.recorded, step.reason


def test_thawing_a_shared_layer_trains_it_as_the_loop_does():
    model = orc.Ensemble(orc.replicate(nn.Sequential(mlp(4, 4).requires_grad_(False), mlp()), 3))
    train_both(model, copy.deepcopy(looped(model)), lambda: (rand(5, 4),))
    model.requires_grad_(True)
    train_both(model, looped(model), lambda: (rand(5, 4),))
