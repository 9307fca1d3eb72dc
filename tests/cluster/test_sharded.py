"""Sharded and predict, against the unsplit module."""

import copy
import gc
import importlib.util
import itertools
import os
import weakref

import psutil
import pytest
import torch
from helpers import TIGHT, Headed, Own, convnet, ids, mlp, rand, same_state, train_both
from optimizer_cases import drive
from torch import nn
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.cluster.server import WorkerServer
from orchestrator.cluster.shares import Shares
from orchestrator.placement import backends
from orchestrator.transport.packing import pack


class Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        ctx.save_for_backward(x, k)
        return torch.stack([row.exp() ** own for row, own in zip(x, k)])

    @staticmethod
    def backward(ctx, grad):
        x, k = ctx.saved_tensors
        y = (x * k[:, None]).exp()
        return grad * y * k[:, None], (grad * y * x).sum(1)


CASES = {
    "mlp": (mlp, {}, lambda: (rand(7, 4, grad=True),)),
    "one_row": (mlp, {}, lambda: (rand(1, 4),)),
    "time_major": (
        lambda: Own(lambda s, x: s.a(x)[0], a=nn.GRU(4, 3)),
        {"in_dims": 1, "out_dim": 1},
        lambda: (rand(5, 7, 4),),
    ),
    "whole": (
        lambda: Own(lambda s, x, w: s.a(x @ w), a=nn.Linear(4, 3)),
        {"in_dims": (0, None)},
        lambda: (rand(7, 4), rand(4, 4, grad=True)),
    ),
    "eval_batch_norm": (lambda: convnet().eval(), {}, lambda: (rand(5, 2, 6, 6),)),
    "container_inside": (lambda: orc.Ensemble([mlp(), mlp()], merge="mean"), {}, lambda: (rand(7, 4),)),
}


def weights_of(host):
    return [p.detach() for p in host.hosted[""][0].parameters()]


@pytest.mark.parametrize("name", CASES)
def test_training_matches_the_unsplit_module_and_replicas_stay_equal(placed, name):
    make, options, batch = CASES[name]
    module = make()
    model, twin = orc.Sharded(module, **options), copy.deepcopy(module)
    train_both(model, twin, batch, steps=2)
    with placed(model) as site:
        train_both(model, twin, batch)
        assert_close(*site.client.run(weights_of), rtol=0, atol=0)
        pairs = [(model, orc.optimizer(model, torch.optim.SGD)), (twin, torch.optim.SGD(twin.parameters()))]
        drive(pairs, batch, between=lambda net, _: orc.clip_grad_norm_(net, 0.1))
        assert "worker 1: share" in str(orc.explain(model))
    same_state(copy.deepcopy(model).float().double(), twin.float().double())


def test_a_parameter_for_each_row_of_a_custom_function(placed):
    operator = Own(lambda s, x, k: Power.apply(x, k))
    model = Own(lambda s, x: s.op(x, s.k), op=orc.Sharded(operator), k=nn.Parameter(rand(7) / 4))
    twin = Own(model.run, op=operator, k=copy.deepcopy(model.k))
    with placed(model):
        train_both(model, twin, lambda: (rand(7, 3, grad=True),))


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (convnet, (rand(4, 2, 6, 6),), "BatchNorm2d 'norm' in training mode"),
        (lambda: nn.Bilinear(2, 2, 1), (rand(4, 2), rand(5, 2)), "argument 0 has 4, argument 1 has 5"),
        (lambda: Own(lambda s, x: x.sum(0)), (rand(8, 3),), "out_dim"),
    ],
)
def test_refusals(placed, module, args, message):
    model = orc.Sharded(module())
    with placed(model), pytest.raises(orc.OrchestratorError, match=message):
        model(*args)


def test_shares_follow_speed_and_adapt_when_it_changes():
    shares = Shares({0: 1.0, 1: 1.0})
    for per_row, expected in [((1.0, 2.2), [44, 20]), ((3.0, 1.0), [16, 48]), ((1000.0, 1.0), [1, 63])]:
        for _ in range(12):
            rows = shares.divide(64)
            shares.measured({w: (rows[w] * per_row[w], 0.0) for w in rows})
        assert list(rows.values()) == expected


def test_predict_is_lazy_ordered_and_in_eval_mode():
    model, drawn = convnet(), []
    batches = (drawn.append(rand(3, 2, 6, 6)) or drawn[-1] for _ in itertools.count())
    outputs = list(itertools.islice(orc.predict(model, batches), 4))
    assert model.training and len(drawn) == 4 and not outputs[0].requires_grad
    assert_close(outputs, [model.eval()(x) for x in drawn])


@pytest.mark.parametrize(("count", "division"), [(1, "each batch is cut"), (9, "whole batches")])
def test_predict_on_replicas_and_leaving_early(ray_session, count, division):
    model, batches = convnet(), [rand(5, 2, 6, 6) for _ in range(count)]
    predictions = orc.predict(model, batches, placement="cpu_workers", workers=2)
    outputs = list(itertools.islice(predictions, min(count, 7)))
    workers = [c for c in psutil.Process().children(recursive=True) if "ray::serve" in " ".join(c.cmdline())]
    assert (predictions.notes["division"], len(workers)) == (division, 2)
    del predictions
    assert not psutil.wait_procs(workers, timeout=20)[1]
    assert_close(outputs, [model.eval()(x) for x in batches[:7]], **TIGHT)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = orc.Ensemble([mlp(4, 4), mlp(4, 4)]), orc.Split([mlp(4, 4), mlp(4, 4)], merge="sum")
        self.c, self.d = Headed(orc.Routed([mlp(), mlp(), mlp()])), orc.Sharded(mlp(2, 2))

    def forward(self, x, labels):
        return self.d(self.c(self.b(self.a(x)), labels))


def test_a_trained_model_with_every_container_runs_in_onnx():
    if not importlib.util.find_spec("onnxruntime"):
        pytest.skip("ONNX Runtime is missing")
    model = Everything().float()
    batches = [(torch.randn(rows, 4), ids(rows, high=3)) for rows in (6, 9, 2)]
    optimizer = orc.optimizer(model, torch.optim.Adam, lr=0.1)
    model(*batches[0]).sum().backward()
    optimizer.step()
    expected = [model.eval()(*batch) for batch in batches]
    predictions = orc.predict(model, batches, backend="onnx")
    assert_close(list(predictions), expected)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    with pytest.raises(orc.OrchestratorError, match="Label 3 in row 0"):
        model(batches[0][0], torch.full((6,), 3))


def test_auto_rejects_a_backend_with_other_outputs_and_takes_a_faster_one(monkeypatch):
    model, batches = mlp(), [rand(3, 4) for _ in range(5)]
    monkeypatch.setattr(backends, "_SETUP_SECONDS", {"onnx": 0.0, "compile": 0.0})
    monkeypatch.setattr(backends, "_onnx", lambda model, example: lambda x: model(x) + 1)
    monkeypatch.setattr(torch, "compile", lambda model: lambda x: model(x))
    monkeypatch.setattr(backends, "batch_seconds", lambda runner, example: 2.0 if runner is model else 1.0)
    predictions = orc.predict(model, batches)
    assert_close(list(predictions), [model(x) for x in batches])
    assert predictions.notes["backend"] == "compile"
    assert "other outputs" in predictions.notes["backends"][0]


def test_a_worker_frees_a_replica_that_is_sent_again():
    server, packed = WorkerServer(torch.device("cpu")), pack(({0: torch.nn.Linear(2, 2)}, []))
    server.load("", packed, "auto", replica=True)
    first = weakref.ref(server.hosted[""][0].weight)
    server.load("", packed, "auto", replica=True)
    gc.collect()
    assert first() is None
