"""`compile=True`. Inductor takes seconds for each graph, so most tests run the graph that it would be given."""

import copy
import logging
import os
import random
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, ZOO, Own, mlp, rand, score, zoo_case
from loop_cases import FUSED, MEMBERS, Model
from test_capture_loops import Training, Twins, random_training
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.capture import function as capture_function
from orchestrator.capture.passes import compiler, segments
from orchestrator.capture.trace import View
from orchestrator.fallbacks import FallbackWarning
from orchestrator.watch.intercept import owner_of


def compiling(function):
    return orc.capture(function, compile=True)


@pytest.fixture
def graphs(monkeypatch):
    """In Inductor's place: the graph itself, with the last bits of its results changed."""
    seen = []

    def compile_graph(graph, examples):
        seen.append(graph)
        return lambda *inputs: [
            y * (1 + torch.finfo(y.dtype).eps) if y.is_floating_point() else y for y in graph(*inputs)
        ]

    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    monkeypatch.setattr(segments, "_FEWEST", 2)
    return seen


def names(step):
    return [node.name for node in next(reversed(step._signatures.values())).replayers[0].nodes]


@pytest.mark.parametrize("seed", range(60))
def test_any_view_is_spelt_for_reading_and_for_editing(seed):
    chance = random.Random(seed)
    base = torch.arange(120.0).view(2, 3, 4, 5).permute(*chance.sample(range(4), 4))
    ways = [
        lambda t: t.transpose(0, -1),
        lambda t: t.unsqueeze(chance.randrange(t.dim() + 1)),
        lambda t: t[..., chance.randrange(t.shape[-1]) :: chance.choice([1, 2, 3])],
        lambda t: t[-1] if t.dim() > 1 else t,
        lambda t: t.diagonal() if t.dim() > 1 else t,
        lambda t: t.expand(2, *t.shape),
        lambda t: t.unfold(-1, min(2, t.shape[-1]), 1),
        lambda t: base.as_strided((6, 20), (20, 1))[:, 3:15].view(6, 3, 4),
    ]
    view = base
    for way in chance.choices(ways, k=3):
        view = way(view)
    places = [View(0, t.storage_offset(), tuple(t.shape), t.stride(), t.dtype, t.device) for t in (base, view)]
    for edited in (False, True):
        graph = torch.fx.Graph()
        graph.output(compiler._view(places[0], graph.placeholder("x"), places[1], edited))
        found = torch.fx.GraphModule(nn.Module(), graph)(base)
        assert torch.equal(found, view)
        assert found.data_ptr() == view.data_ptr()


@pytest.mark.parametrize("name", ZOO)
def test_every_layer_trains_as_without_the_compiler(name, graphs):
    model, batch = zoo_case(name, split=False)
    batches, found = [trees.map_tensors(torch.Tensor.detach, batch()) for _ in range(6)], []
    for capture in (compiling, orc.capture):
        net = copy.deepcopy(model)
        optimizer = orc.optimizer(net, torch.optim.SGD, lr=1e-3, momentum=0.9)

        @capture
        def step(args, kwargs, net=net, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := score(net(*args, **kwargs))).backward()
            orc.clip_grad_norm_(net, 1.0)
            optimizer.step()
            return loss.detach()

        found.append(([step(*given) for given in batches], net.state_dict(), step.recorded))
    assert_close(*found, **TIGHT)
    assert bool(graphs) == step.recorded == (name != "embedding_bag_offsets"), step.reason  # that reads its offsets


@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("LOOPS", 12))))
def test_a_random_training(seed, graphs):
    random_training(seed, compiling)


def test_an_edit_is_seen_through_every_other_view_of_its_memory(graphs):
    def make():
        kept = torch.arange(24.0).view(4, 6)

        def function(x):
            total = x.sin().cos()
            for edited, read in ((kept[:, :2], kept[:, 2:4]), (kept[:, 1:3], kept[:, :2]), (kept.view(12, 2)[:4], x)):
                edited.add_(read.sin() * 2).mul_(0.5)
                total = (total + kept[:, :2]).tanh() + kept.T[:2].T
            return total

        return function

    step, function = compiling(make()), make()
    for _ in range(6):
        assert_close(step(x := torch.randn(4, 2)), function(x))
    assert step.recorded
    assert names(step).count("compiled code") > 1


class Noisy:
    """A training with dropout, noise, BatchNorm, labels and a last batch of its own size."""

    def __init__(self, capture, device="cpu", saved=None):
        torch.manual_seed(0)
        layers = lambda: (nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Mish(), nn.Dropout(0.2), nn.Linear(16, 3))  # noqa: E731
        members = [
            Own(lambda s, x: s.body(x + torch.randn_like(x) / 9), body=nn.Sequential(*layers())) for _ in range(4)
        ]
        self.model, self.device = orc.Ensemble(members).to(device, torch.float32), device
        self.optimizer = orc.optimizer(self.model, torch.optim.Adam, lr=0.01, eps=1e-4)
        self.step = capture(self._step)
        if saved is not None:
            self.model.load_state_dict(saved[0]), self.optimizer.load_state_dict(saved[1])

    def _step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x).flatten(0, 1), y.repeat(4))
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, steps, sizes=(8,)):
        losses = []
        for n in steps:
            torch.manual_seed(n)
            rows = sizes[n % len(sizes)]
            losses.append(self.step(torch.randn(rows, 6).to(self.device), torch.randint(3, (rows,)).to(self.device)))
        return (
            losses,
            copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict())),
            torch.rand(1, device=self.device),
        )


def resumes_bit_for_bit(monkeypatch, device, sizes):
    first, saved, _ = (whole := Noisy(compiling, device)).run(range(7), sizes)
    expected = whole.run(range(7, 14), sizes)
    assert whole.step.recorded, whole.step.reason
    assert "compiled code" in names(whole.step)
    plain = Noisy(lambda function: function, device).run(range(14), sizes)
    assert_close((first + expected[0], expected[1][0]), (plain[0], plain[1][0]), rtol=1e-3, atol=1e-4)
    assert torch.equal(expected[2], plain[2])
    assert not all(map(torch.equal, expected[1][0].values(), plain[1][0].values()))
    monkeypatch.setattr(capture_function, "_BETWEEN_CHECKS", 2)
    found = Noisy(compiling, device, saved).run(range(7, 14), sizes)
    assert_close((found[0], found[1][0]), (expected[0], expected[1][0]), rtol=0, atol=0)


def test_recorded_and_checked_calls_give_the_numbers_of_replays(graphs, monkeypatch, device):
    resumes_bit_for_bit(monkeypatch, device, sizes=(8, 8, 5))


def stepped_on_the_host(model):
    return Training(model, torch.optim.ASGD, lr=0.01)


def test_a_call_that_cannot_be_done_again_stands(graphs):
    twins = Twins(Model(MEMBERS["own"], FUSED["rows"]), capture=compiling, kind=stepped_on_the_host)
    assert twins.run(9).check().step.recorded
    assert "compiled code" in names(twins.step)


def test_a_bad_label_raises_torchs_error_and_moves_no_weight(graphs):
    training = Noisy(compiling)
    before = training.run(range(6))[1][0]
    for label in (-1, 3):
        with pytest.raises(IndexError, match="out of bounds"):
            training.step(torch.randn(8, 6), torch.full((8,), label))
    assert all(torch.equal(p, before[name]) for name, p in training.model.named_parameters())
    assert not any("nll_loss" in graph.code for graph in graphs)


def broken(graph, examples):
    raise OSError("no room\nfor the cache")


@pytest.mark.parametrize(
    ("compile_graph", "reason"),
    [(broken, "no room$"), (lambda graph, _: lambda *inputs: [1.01 * y for y in graph(*inputs)], "another result$")],
)
def test_a_compiler_that_fails_or_is_wrong_is_reported_and_changes_nothing(compile_graph, reason, monkeypatch):
    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    training = Noisy(compiling)
    with pytest.warns(FallbackWarning, match="not compiled"):
        found = training.run(range(7))
    assert_close(found[0], Noisy(orc.capture).run(range(7))[0], rtol=0, atol=0)
    assert training.step.recorded
    assert re.search(reason, training.step.reason)


@pytest.mark.filterwarnings("ignore::orchestrator.fallbacks.FallbackWarning")
def test_shapes_that_never_settle_are_not_compiled_for_ever(graphs, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_SEGMENTS", 3)
    step = compiling(lambda x: x.sin().cos().exp())
    for rows in (*range(1, 9), 8, 8, 8, 8):
        assert_close(step(x := rand(rows)), x.sin().cos().exp())
    assert len(graphs) == 3
    assert "keep its shapes" in step.reason


def test_a_long_run_is_told_once_and_compiling_is_shown(graphs, monkeypatch, caplog):
    monkeypatch.setattr(capture_function, "_BETWEEN_CHECKS", 2)
    monkeypatch.setattr(capture_function, "_LONG_RUN", 1e-9)
    with caplog.at_level(logging.WARNING):
        Noisy(orc.capture).run(range(12))
        assert ["compile=True" in message for message in caplog.messages] == [True]
        Noisy(compiling).run(range(12))
    assert "compiling" in caplog.messages[1]
    assert caplog.text.count("compile=True") == 1


@pytest.mark.slow
def test_inductor_keeps_the_draws_and_resumes_bit_for_bit(monkeypatch, device):
    resumes_bit_for_bit(monkeypatch, device, sizes=(8,))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPILED_LOOPS", 2))))
def test_a_random_training_with_inductor(seed):
    random_training(seed, compiling, changes=1)


@pytest.mark.slow
def test_with_no_compiler_it_still_runs(tmp_path):
    program = "import torch, orchestrator as orc\n"
    program += "step = orc.capture(lambda x: x.sin().cos().exp().sin().cos().exp(), compile=True)\n"
    program += "ys = [step(torch.ones(3)) for _ in range(5)]\nassert step.recorded and ys[0].equal(ys[-1])"
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "not compiled" in done.stderr
    assert "C++ compiler" in done.stderr


@pytest.mark.slow
def test_inductor_keeps_nans_bins_and_half_precision():
    layer = mlp(4, 32, 4).float()

    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            rounded = layer(x.nan_to_num()).float().square().mean()
        return (x // 0.1 + 1, (x * 0).sum() + 1, F.softshrink(x).sin(), x.sin().cos().exp()), rounded

    step = compiling(function)
    for x in (*torch.randn(5, 8, 4), torch.tensor([1.0, 2.0, 0.5, torch.nan]).repeat(8, 1)):
        (exact, rounded), expected = step(x), function(x)
        assert_close(exact, expected[0], equal_nan=True)
        assert_close(rounded, expected[1], rtol=0.02, atol=0)
    assert "compiled code" in names(step)


def test_compiling_keeps_the_fast_path(graphs):
    model = orc.Ensemble([nn.Sequential(mlp(), nn.LayerNorm(3)).double() for _ in range(4)])
    optimizer = orc.optimizer(model, torch.optim.Adam)

    @compiling
    def step(x):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()

    for _ in range(6):
        step(rand(5, 4))
    assert graphs and step.recorded
    assert owner_of(model[0][1].weight).active
