"""orc.capture against the eager function. Those that take `device` run on a GPU too."""

import copy
import gc
import importlib
import io
import random
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, ZOO, Headed, as_eager, convnet, grads, ids, looped, mlp, rand, same_state, score, zoo_case
from racing import on, pair, race, training_step
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc


@pytest.mark.parametrize("name", [name for name in ZOO if name != "embedding_bag_offsets"])
def test_layers(name, device):
    model, batch = zoo_case(name, False)
    twin, ours, theirs = pair(model, device)
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)
    for _ in range(7):
        args, kwargs = on(device, batch())
        assert_close(step(*args, **kwargs), eager(*args, **kwargs), **TIGHT)
    assert step.recorded, step.reason
    assert_close(grads(model), grads(twin), **TIGHT)
    same_state(model, twin)


def calls(count, rows=6, every=1):
    return [(rand(rows, 4), n % every == every - 1) for n in range(count)]


KINDS = [
    (optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.AdamW, {"lr": 0.01}),
    (optim.Adam, {"amsgrad": True}),
    *((kind, {"lr": 0.01}) for kind in (optim.RMSprop, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Rprop)),
]


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_optimisers(kind, options, stock, device):
    model = Headed(orc.Ensemble([*(mlp() for _ in range(3)), mlp(4, 9, 3)], merge="mean"))
    twin, ours, theirs = pair(model, device, kind, stock, **options)
    step = orc.capture(training_step(model, ours))
    race(step, training_step(twin, theirs), lambda: (rand(5, 4),), device)
    assert step.recorded, step.reason
    assert_close(*(optimizer.state_dict()["state"] for optimizer in (ours, theirs)), check_device=False, **TIGHT)


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("where", ["outside", "after", "before"])
def test_a_scheduler_needs_no_new_recording(where, stock, device):
    gc.collect()  # an earlier test's stack, if freed during a recording, would cost two more calls of warm-up
    model = Headed(orc.Ensemble([mlp() for _ in range(3)], merge="mean"))
    twin, ours, theirs = pair(model, device, stock=stock)

    def scheduled(net, optimizer, wrap):
        scheduler, plain = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 30), training_step(net, optimizer)
        optimizer.step()

        @wrap
        def step(x):
            if where == "before":
                scheduler.step()
            loss = plain(x)
            if where == "after":
                scheduler.step()
            return loss

        return step, scheduler

    both, recorded = [scheduled(model, ours, orc.capture), scheduled(twin, theirs, lambda step: step)], []
    for _ in range(16):
        x = rand(5, 4).to(device)
        assert_close(*(step(x) for step, _ in both), **TIGHT)
        for _, scheduler in both if where == "outside" else ():
            scheduler.step()
        recorded.append(both[0][0].recorded)
    assert all(recorded[4:]), both[0][0].reason


def world(device, wrap, fused):
    """Two models, two optimisers, BatchNorm, dropout, clipping, a target network and gradient accumulation."""
    torch.manual_seed(1)
    members = [nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), *mlp(6, 5, 3)) for _ in range(3)]
    critics = orc.Ensemble(members, merge="mean", execution="auto" if fused else "loop")
    model = nn.Sequential(critics, nn.Tanh(), nn.Dropout(0.2), nn.Linear(3, 2)).double().to(device)
    actor = mlp(4, 5, 4).to(device)
    target = copy.deepcopy(model).requires_grad_(False).eval()
    first = (
        orc.optimizer(model, optim.AdamW, lr=0.01, eps=1e-3)
        if fused
        else optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    )
    second = optim.SGD(actor.parameters(), 0.01, momentum=0.5)
    settings, offset, scale = SimpleNamespace(rate=0.1), torch.zeros(2, dtype=torch.float64, device=device), 1.0

    @wrap
    def step(x, update=True):
        loss = score(model(actor(x)) - target(x) + offset) * scale
        loss.backward()
        if update:
            if fused:
                orc.clip_grad_norm_(model, 2.0)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            first.step(), second.step()
            first.zero_grad(), second.zero_grad()
            orc.lerp_(target, model, settings.rate)
        return {"loss": loss.detach(), "noise": torch.randn(2, device=x.device)}

    def rescale(value):
        nonlocal scale
        scale = value

    return SimpleNamespace(**locals())


def through_a_checkpoint(w, _):
    buffer = io.BytesIO()
    torch.save([part.state_dict() for part in (w.model, w.first, w.second)], buffer)
    with torch.no_grad():
        w.model[3].weight.zero_()
    for part, state in zip((w.model, w.first, w.second), torch.load(io.BytesIO(buffer.getvalue()))):
        part.load_state_dict(state)


def evaluate(w, _):
    with torch.no_grad():
        w.model.eval()(torch.ones(3, 4, dtype=torch.float64, device=w.device))
    w.model.train()


def edit_state(w, k):
    if state := w.first.state.get(w.critics[1][0].weight):
        state["exp_avg"] = state["exp_avg"] * k


FOLLOWED = {
    "rate": lambda w, k: w.first.param_groups[0].update(lr=0.01 * k),
    "betas": lambda w, k: w.first.param_groups[0].update(betas=(0.9 * k, 0.99)),
    "stock rate": lambda w, k: w.second.param_groups[0].update(lr=0.01 * k),
    "weight": lambda w, k: w.critics[1][2].weight.data.mul_(k),
    "tensor": lambda w, k: w.offset.add_(k),
    "loaded": lambda w, k: w.model.load_state_dict({n: v * k for n, v in w.target.state_dict().items()}),
    "seed": lambda w, k: torch.manual_seed(int(k * 100)),
    "saved": lambda w, k: copy.deepcopy((w.model.state_dict(), w.first.state_dict())),
    "evaluated": evaluate,
}
NOTICED = {
    "maximize": lambda w, k: w.first.param_groups[0].update(maximize=k > 0.8),
    "state": edit_state,
    "state cleared": lambda w, k: w.first.state.clear(),
    "checkpoint": through_a_checkpoint,
    "mode": lambda w, k: w.model.train(not w.model.training),
    "one member's mode": lambda w, k: w.critics[2].train(not w.critics[2].training),
    "frozen member": lambda w, k: w.critics[0][2].weight.requires_grad_(not w.critics[0][2].weight.requires_grad),
    "frozen head": lambda w, k: w.model[3].bias.requires_grad_(not w.model[3].bias.requires_grad),
    "layer": lambda w, k: w.model.__setitem__(1, nn.LeakyReLU(k)),
    "member's layer": lambda w, k: w.critics[1].__setitem__(3, nn.ELU(k)),
    "dropout": lambda w, k: setattr(w.model[2], "p", k / 2),
    "hook": lambda w, k: w.actor[0].register_forward_hook(lambda module, args, y: y * k),
    "member's hook": lambda w, k: w.critics[0][2].register_forward_hook(lambda module, args, y: y * k),
    "gradient hook": lambda w, k: w.critics[1][0].weight.register_hook(lambda grad: grad * k)
    if w.critics[1][0].weight.requires_grad else None,
    "moved": lambda w, k: setattr(w.actor[0].weight, "data", w.actor[0].weight.data * k),
    "member moved": lambda w, k: setattr(w.critics[2][0].weight, "data", w.critics[2][0].weight.data * k),
    "buffer": lambda w, k: setattr(w.critics[0][1], "running_var", w.critics[0][1].running_var * k),
    "closure": lambda w, k: w.rescale(k),
    "attribute": lambda w, k: setattr(w.settings, "rate", k / 2),
}  # fmt: skip


def lived_through(device, events):
    """What a captured, fused world and an eager, looped one give, and which calls were replays."""
    seen, recorded = [], []
    for fused in (True, False):
        w, results = world(device, orc.capture if fused else lambda step: step, fused), []
        for event in events:
            if isinstance(event[0], str):
                (FOLLOWED | NOTICED)[event[0]](w, event[1])
            else:
                results.append(w.step(event[0].to(device), update=event[1]))
                recorded += [w.step.recorded] if fused else []
        parts = w.model, w.actor, w.target
        seen.append((results, [part.state_dict() for part in parts], [grads(part) for part in parts]))
    assert_close(*seen, rtol=1e-7, atol=1e-8)
    return recorded


@pytest.mark.parametrize("change", FOLLOWED)
def test_a_change_that_is_followed(change, device):
    assert all(lived_through(device, [*calls(6), (change, 0.9), *calls(2)])[-3:])


@pytest.mark.parametrize("change", NOTICED)
def test_a_change_that_is_noticed(change, device):
    recorded = lived_through(device, [*calls(6), (change, 0.9), *calls(6)])
    assert recorded[5] and recorded[-1]


def test_accumulation(device):
    assert all(lived_through(device, calls(24, every=3))[-3:])


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_between_replays(seed, device):
    rng, events = random.Random(seed), calls(6)
    for _ in range(8):
        events += [(name, rng.uniform(0.6, 1)) for name in rng.sample([*FOLLOWED, *NOTICED], 2)]
        events += calls(rng.choice([1, 2, 7]), rng.choice([6, 6, 3]), rng.choice([1, 1, 2]))
    assert any(lived_through(device, events))


SCALE = 1.0
CAPTURE = importlib.import_module("orchestrator.capture.function")


def test_a_global_number_is_noticed(device, monkeypatch):
    step, x = orc.capture(lambda x: x * SCALE), rand(3).to(device)
    race(step, lambda x: x, lambda: (x,), device)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert step.recorded and torch.equal(step(x), 2 * x)


def reseeded(x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


def unfilled(x):
    y = torch.empty_like(x)
    with torch.utils._python_dispatch._disable_current_modes():  # as a kernel that torch does not know would
        y.copy_(x)
    return y + 1


UNRECORDABLE = {
    "item": (lambda x: x * x.sum().item(), "on the host"),
    "branch": (lambda x: x if x.sum() > 0 else -x, "on the host"),
    "list": (lambda x: x * x.tolist()[0], "tolist"),
    "numpy": (lambda x: x * float(x.cpu().numpy()[0]), "numpy"),
    "tensors": (lambda x: torch.tensor([x[0], x[1]]), "on the host"),
    "mask": (lambda x: x[x > 0].sum(), "boolean mask"),
    "nonzero": (lambda x: (x > 0).nonzero().sum(), "nonzero"),
    "seed": (reseeded, "random generator"),
    "checkpointed": (
        lambda x: torch.autograd.grad(
            checkpoint(F.dropout, x.requires_grad_(), 1 - 1e-9, use_reentrant=False).sum(), x
        ),
        "random generator",
    ),
    "own kernel": (unfilled, "torch.library"),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_what_cannot_be_recorded_runs_eagerly_and_names_the_line(name, device):
    function, cause = UNRECORDABLE[name]
    step = orc.capture(function)
    batches = [rand(5).to(device) for _ in range(8)]
    assert_close([step(x) for x in batches], [function(x.clone()) for x in batches])
    assert not step.recorded and cause in step.reason and "test_capture.py:" in step.reason
    strict = orc.capture(function, require=True)
    with pytest.raises(orc.OrchestratorError, match=cause):
        for x in batches:
            strict(x)


@pytest.mark.parametrize(("kind", "size"), [(list, 10_000), (list, 20_000), (np.array, 100_000), (np.array, 200_000)])
def test_an_edit_of_a_large_table_is_never_missed(kind, size, device):
    table, x = kind([1.0] * size), rand(3).to(device)
    step = orc.capture(lambda x: x * float(table[-1]))
    for k in range(3):
        table[-1] = k
        assert_close([step(x) for _ in range(5)], [x * k] * 5)
    assert step.recorded if size in (10_000, 100_000) else "`table`, which is too large" in step.reason


def test_a_large_array_that_a_module_only_carries_does_not_matter(device):
    model = nn.Linear(3, 2).double().to(device)
    model.training_rows = np.zeros(200_000)
    step = orc.capture(torch.no_grad()(lambda x: model(x)), require=True)
    for _ in range(5):
        step(rand(3).to(device))
    assert step.recorded


def test_python_that_a_replay_would_skip_keeps_the_step_eager(device):
    count, history, state, numbers = 0, [], torch.zeros(()).to(device), iter(range(100))
    ticking = torch.zeros(())

    def counting(x):
        nonlocal count
        count += 1
        return x * (count % 5 == 0)

    def rebinding(x):
        nonlocal state
        state = state + 1
        return x + state

    cases = {
        "`count`": counting,
        "`state`": rebinding,
        "`history`": lambda x: history.append(x + 1),
        "Python or NumPy": lambda x: x * (np.random.rand() < 2),
        "`numbers`, an iterator": lambda x: x + next(numbers),
        "time.perf_counter_ns": lambda x: x + time.perf_counter_ns(),
        "print": lambda x: print(end="") or x,
        "`_version`": lambda x: x + ticking.add_(1)._version,
    }
    for cause, function in cases.items():
        step = orc.capture(function)
        for _ in range(12):
            step(torch.ones((), device=device))
        assert not step.recorded and cause in step.reason
    assert count == len(history) == state == next(numbers) == 12


def test_state_that_no_guard_sees_is_caught_by_the_periodic_check(device, monkeypatch):
    monkeypatch.setattr("orchestrator.watch.state._AROUND_THE_GUARDS", set())
    edits, x = torch.zeros(()), torch.ones(2, device=device)
    step = orc.capture(lambda x: x * (1 + edits._version))
    for _ in range(1150):
        step(x)
    assert step.recorded
    edits.add_(1)
    with pytest.warns(RuntimeWarning, match="may have been wrong"):
        results = [step(x) for _ in range(2001)]
    assert not step.recorded and "no longer" in step.reason and torch.equal(results[-1], 2 * x)


def test_arguments_may_be_slices_of_what_the_step_holds_and_may_be_edited(device):
    def make(data):
        def step(x, out):
            out += x[1:].sum(0) + data[0]
            return x[2], data[1], out

        return step

    data, outs = rand(40, 3).to(device), [torch.zeros(3, dtype=torch.float64, device=device) for _ in range(2)]
    steps = orc.capture(make(data)), make(data)
    for rows in data.split(4):
        assert_close(*(step(rows, out) for step, out in zip(steps, outs)))
    assert steps[0].recorded and torch.equal(*outs)


def test_a_kept_gradient_is_not_overwritten(device):
    model = Headed(orc.Ensemble([mlp() for _ in range(3)], merge="mean"))
    twin, ours, theirs = pair(model, device)
    step, eager, kept = orc.capture(training_step(model, ours)), training_step(twin, theirs), ([], [])
    for n in range(20):
        race(step, eager, lambda: (rand(5, 4),), device, 1)
        for net, own in zip((model, twin), kept):
            own += [net.head.weight.grad, *[net.members[1][0].weight.grad for _ in range(n in (7, 8, 15))]]
    assert_close(*kept, **TIGHT)


@pytest.mark.parametrize("stock", [False, True])
def test_a_step_written_for_the_loop(stock, device):
    """With model.zero_grad, a penalty, stock clipping, freezing and an average by hand."""

    def make(net, optimizer):
        average = copy.deepcopy(net)

        def step(x):
            net.zero_grad()
            loss = score(net(x)) + sum(p.square().sum() for p in net.parameters())
            loss.backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            for p, q in zip(average.parameters(), net.parameters()):
                p.data.mul_(0.9).add_(q.data, alpha=0.1)
            net.requires_grad_(False)
            (slope,) = torch.autograd.grad(score(net(x.requires_grad_())), x)
            net.requires_grad_(True)
            return loss, norm, slope, average(x).detach()

        return step

    model = Headed(orc.Ensemble([mlp() for _ in range(3)], merge="mean"))
    twin, ours, theirs = pair(model, device, stock=stock)
    step = orc.capture(make(model, ours))
    race(step, make(twin, theirs), lambda: (rand(5, 4),), device)
    assert step.recorded, step.reason


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside, device):
    def trained(wrap):
        torch.manual_seed(0)
        model = Headed(orc.Ensemble([mlp() for _ in range(3)], merge="mean")).float().to(device)
        forward = torch.autocast(device, torch.bfloat16, enabled=inside)(model.forward)
        step = wrap(training_step(forward if inside else model, orc.optimizer(model, optim.SGD, lr=0.01)))
        losses = []
        for _ in range(8):
            with torch.autocast(device, torch.bfloat16, enabled=not inside):
                losses.append(step(torch.randn(5, 4, device=device)))
        return losses, step

    (losses, step), (expected, _) = trained(orc.capture), trained(lambda step: orc.capture(step).eager)
    assert step.recorded, step.reason
    assert_close(losses, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, device):
    model = nn.Sequential(orc.Ensemble([convnet() for _ in range(3)]), nn.LSTM(3, 2).double()).to(device).eval()
    step = orc.capture(model)
    with mode():
        race(step, looped(model), lambda: (rand(2, 2, 6, 6),), device)
    assert step.recorded, step.reason


def test_replays_give_the_eager_calls_bits(device):
    def trained(choose):
        torch.manual_seed(0)
        members = [nn.Sequential(*mlp(4, 8, 3), nn.Dropout(0.3)) for _ in range(4)]
        model = Headed(orc.Routed(members, execution="fused")).float().to(device)
        step = orc.capture(training_step(model, orc.optimizer(model, optim.Adam)))
        for n in range(12):
            choose(step, n)(torch.randn(9, 4, device=device), ids(9, high=4).to(device))
        return model.state_dict(), step

    (replayed, step), (mixed, _) = trained(lambda step, n: step), trained(lambda step, n: step.eager if n < 9 else step)
    assert step.recorded, step.reason
    assert_close(replayed, mixed, rtol=0, atol=0)


@pytest.mark.parametrize("rates", [(0.3, 0.3), (0.1, 0.5)])
@pytest.mark.parametrize("layer", [nn.ReLU, nn.Softsign])
def test_dropout_in_members_draws_anew_at_each_replay(layer, rates, device):
    def outputs(wrap):
        torch.manual_seed(0)
        model = orc.Ensemble([nn.Sequential(nn.Linear(4, 64), layer(), nn.Dropout(p)) for p in rates]).to(device)
        step, x = wrap(orc.capture(torch.no_grad()(model.forward))), torch.randn(3, 4, device=device)
        return [step(x) for _ in range(8)], step

    (replayed, step), (eager, _) = outputs(lambda step: step), outputs(lambda step: step.eager)
    assert step.recorded, step.reason
    assert_close(replayed, eager, rtol=0, atol=0)
    assert not torch.equal(*replayed[-2:])


def live_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


@pytest.mark.slow
def test_memory_is_flat_over_replays_and_over_ever_changing_shapes(device):
    model = orc.Ensemble([mlp() for _ in range(2)]).to(device)
    step, seen = orc.capture(training_step(model, orc.optimizer(model, optim.Adam))), []
    for n in range(3):
        for rows in [*range(1 + 20 * n, 21 + 20 * n)] * 2:
            for _ in range(2):
                step(rand(rows, 4).to(device))
        for _ in range(100):
            step(rand(100, 4).to(device))
        seen.append(live_tensors())
    assert step.recorded and seen[2] <= seen[1] * 1.02


def test_a_dropped_step_frees_its_model(device):
    model = orc.Ensemble([mlp() for _ in range(2)]).to(device)
    step = orc.capture(training_step(model, orc.optimizer(model, optim.Adam)))
    for _ in range(6):
        step(rand(3, 4).to(device))
    weights = weakref.ref(model.stacks()[0].weights)
    del model, step
    gc.collect(), gc.collect()
    assert weights() is None


def test_as_a_method_and_after_an_exception(device):
    class Trainer:
        def __init__(self, factor):
            self.factor = factor

        @orc.capture
        def step(self, x, index):
            return x.cpu()[index.cpu()] * self.factor

    one, other, x = Trainer(2), Trainer(3), torch.arange(4.0, device=device)
    for _ in range(6):
        assert (one.step(x, torch.tensor([1])), other.step(x, torch.tensor([1]))) == (2, 3)
    with pytest.raises(IndexError):
        one.step(x, torch.tensor([9]))
    assert one.step(x, torch.tensor([2])) == 4 and one.step.recorded


def test_results_share_memory_as_the_eager_steps_do(device):
    def scenario(capture):
        weight, seen = rand(3).to(device).requires_grad_(), []

        @capture
        def step(x):
            (y := weight * x).sum().backward()
            return x[1:], weight.grad, y.detach(), y.detach()[:2]

        for n in range(12):
            weight.grad = weight.grad if n < 6 else None
            part, grad, y, start = step(x := rand(3).to(device))
            part.zero_(), grad.clamp_(max=0.1), start.add_(1)
            seen.append((x, weight.grad.clone(), y))
        return seen

    assert as_eager(scenario).recorded


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam])
def test_a_layer_that_misses_a_step_after_the_whole_step_was_recorded(kind, device):
    model = orc.Ensemble([mlp() for _ in range(3)])
    twin, ours, theirs = pair(model, device, kind)
    step, eager = orc.capture(training_step(model, ours)), training_step(twin, theirs)
    for frozen in (False, True, False):
        for member in (*model, *twin):
            member[0].requires_grad_(not frozen)
        race(step, eager, lambda: (rand(5, 4),), device, calls=1 if frozen else 8)
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] *= 2
    assert step.recorded, step.reason
    same_state(model, twin, rtol=1e-6, atol=1e-8)


def test_a_module_that_a_step_imports_is_an_ordinary_one(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        import imported_late

        return x * imported_late.SCALE * len(sys.byteorder)

    orc.capture(function)(torch.ones(2))
    assert type(sys.modules.pop("imported_late")) is type(sys)


def test_a_callback_of_the_collector_is_not_taken_for_the_step():
    step, before, calls = orc.capture(lambda x: [[x + n] for n in range(9)]), gc.get_threshold(), []
    gc.callbacks.append(lambda *_: calls.append(time.time()))
    gc.set_threshold(1)
    try:
        for _ in range(4):
            step(torch.ones(2))
    finally:
        gc.set_threshold(*before)
        gc.callbacks.pop()
    assert calls and step.recorded, step.reason
