"""`orc.for_each` and the operations across members, on workers, against the same program in one process."""

import copy
import random
import threading
from contextlib import nullcontext

import own_settings
import pytest
import torch
from helpers import TIGHT, mlp, rand
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from benchmarks.traffic import counted_bytes
from orchestrator.fallbacks import FallbackWarning

SIZE, SCALE = 5, 1.0


def as_local(placed, scenario, model=None):
    """`scenario(model)` must give and leave the same on workers as here."""
    first, found = model or orc.Split([mlp() for _ in range(SIZE)]), []
    for place in (placed, nullcontext):
        own = copy.deepcopy(first)
        with place(own):
            torch.manual_seed(1)
            result = scenario(own)
        found.append((result, own.state_dict()))
    assert_close(*found, **TIGHT)


def update(model, optimizer, x, clip):
    loss = SCALE * (model(x + 0.1 * torch.randn_like(x)) - x[:, :3]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return {"loss": loss.detach(), "more": (norm, None)}


@pytest.mark.parametrize("recorded", [False, True])
def test_whole_steps_give_the_local_result(placed, recorded, monkeypatch):
    def scenario(models):
        each = orc.for_each(update, seeds=range(SIZE))
        step = orc.capture(each) if recorded else each
        optimizer = orc.optimizer(models, optim.Adam, lr=orc.per_member([0.01 * (n + 1) for n in range(SIZE)]))
        schedule, clips = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), orc.per_member([0.1, 1, 2, 3, 4])
        x, seen = rand(SIZE, 6, 4), []
        for n in range(45):
            monkeypatch.setitem(globals(), "SCALE", 1.0 + (n > 10))
            if n % 3 == 0:
                x.data.add_(rand(SIZE, 6, 4))
            seen.append(step(models, optimizer, x if n % 5 else rand(SIZE, 6, 4), clips))
            schedule.step()
            if n == 20:
                with torch.no_grad():
                    models[3][0].weight.mul_(0.5)
        assert each.fused and (not recorded or step.recorded), (each.reason, step.reason)
        assert not (recorded and models.site) or models.site.client.replay_reasons() == [None, None]
        return seen, optimizer.state_dict()["state"], [p.grad for p in models.parameters()]

    as_local(placed, scenario)


@pytest.mark.parametrize(
    "seeds", [lambda: range(SIZE), lambda: [torch.Generator().manual_seed(n) for n in range(SIZE)]]
)
def test_the_streams_go_out_and_come_back(placed, seeds):
    models = orc.Split([mlp() for _ in range(SIZE)])
    ours, theirs = (orc.for_each(lambda model: torch.rand(2), seeds=seeds()) for _ in range(2))
    seen = [ours(models)]
    with placed(models):
        seen += [ours(models), ours(models)]
    assert_close([*seen, ours(models)], [theirs(models) for _ in range(4)], rtol=0, atol=0)


def test_members_that_run_one_by_one_stay_on_the_workers(placed):
    def judged(model, optimizer, memory, name):
        model.eval()
        memory.add_(model(memory)[:1])
        return memory.sum().item(), name * (1 + (memory.sum() > 0).item())

    def scenario(models):
        step, optimizer = orc.for_each(judged, in_dims=(0, 0, 1, 0)), orc.optimizer(models, optim.SGD, lr=0.1)
        memory = rand(4, SIZE)
        with torch.no_grad():
            totals, names = [step(models, optimizer, memory, orc.per_member(list("abcde"))) for _ in range(3)][-1]
        assert not step.fused and "placed" not in step.reason and [name[0] for name in names] == list("abcde")
        return totals, list(map(len, names)), memory, models[4].training, optimizer.param_groups[0]["lr"]

    as_local(placed, scenario)


def test_actors_critics_and_targets(placed):
    def learn(actor, critic, target, optimizer, x):
        loss = (critic(actor(x)) - target(actor(x)).detach() - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def scenario(model):
        (actors, critics, targets), step = model, orc.for_each(learn)
        optimizer, seen = orc.optimizer(model[:2], optim.Adam, lr=0.01), []
        for n in range(9):
            seen.append(step(actors, critics, targets, optimizer, rand(SIZE, 6, 4)))
            orc.lerp_(targets, critics, 0.1 if n % 2 else orc.per_member([0.1, 0.2, 0.3, 0.4, 0.5]))
            if n == 2:
                optimizer.reset([0, 4])
            if n == 4:
                for container in (actors, critics):
                    orc.copy_members_(container, [0, 1, 4], [4, 0, 0], optimizer)
            if n == 6:
                optimizer.reset()
        assert step.fused, step.reason
        return seen

    actors, critics = (orc.Split([mlp(*widths) for _ in range(SIZE)]) for widths in ((4, 5, 3), (3, 7, 1)))
    as_local(placed, scenario, nn.ModuleList([actors, critics, copy.deepcopy(critics).requires_grad_(False)]))


def test_a_round_of_federated_averaging_is_recorded(placed):
    def scenario(clients):
        server, optimizer, train = (
            mlp(),
            orc.optimizer(clients, optim.SGD, lr=0.1),
            orc.for_each(update, seeds=range(SIZE)),
        )

        @orc.capture(require=True)
        def one_round(x):
            orc.broadcast_(clients, server)
            losses = train(clients, optimizer, x, 1.0)
            orc.average_(server, clients, [0, 0, 1, 2, 3])
            return losses

        seen = [one_round(rand(SIZE, 6, 4)) for _ in range(10)]
        assert one_round.recorded
        return seen, server.state_dict()

    as_local(placed, scenario)


def test_traffic_does_not_grow_with_the_members_and_an_argument_goes_once(placed, monkeypatch):
    totals = []
    for width in (8, 800):
        models, x = orc.Split([mlp(4, width, 3) for _ in range(SIZE)]), rand(SIZE, 1000, 4)
        with placed(models):
            step, optimizer = orc.for_each(update, seeds=range(SIZE)), orc.optimizer(models, optim.Adam)
            step(models, optimizer, x, 1.0)
            with counted_bytes() as traffic:
                for _ in range(3):
                    step(models, optimizer, x, 1.0)
                    optimizer.reset([1])
        totals.append(sum(traffic))
    assert abs(totals[0] - totals[1]) < 100 and totals[0] < x.nbytes / 10


@pytest.mark.parametrize("cause", ["`log`", "edits a tensor", "`LOG`", "generator of Python", "no member's", "`lr`"])
def test_what_would_be_lost_on_a_worker_runs_in_the_driver(placed, cause, monkeypatch):
    def scenario(models):
        monkeypatch.setattr(own_settings, "LOG", [])
        random.seed(0)
        log, total, teacher, optimizer = [], torch.zeros(()), mlp(), orc.optimizer(models, optim.SGD, lr=0.1)
        function = {
            "`log`": lambda model, x, _: log.append(1),
            "edits a tensor": lambda model, x, _: total.add_(1).clone(),
            "`LOG`": lambda model, x, _: own_settings.LOG.append(1),
            "generator of Python": lambda model, x, _: x * random.random(),
            "no member's": lambda model, x, _: teacher(x).sum().backward(),
            "`lr`": lambda model, x, optimizer: optimizer.param_groups[0].update(lr=0.25),
        }[cause]
        with pytest.warns(FallbackWarning, match=cause) if models.site else nullcontext():
            result = orc.for_each(function)(models, rand(SIZE, 4), optimizer)
        return result, log, total, own_settings.LOG, teacher[0].bias.grad, optimizer.param_groups[0]["lr"]

    as_local(placed, scenario)


def test_what_cannot_work_on_workers_is_refused(placed):
    models = orc.Split([mlp() for _ in range(SIZE)])
    with placed(models):
        with pytest.raises(orc.OrchestratorError, match="shares memory"):
            orc.for_each(lambda model, a, b: a.add_(1).sum() + b.sum())(models, x := rand(SIZE, 4), x[:, 1:])
        with pytest.raises(orc.OrchestratorError, match="Call backward inside"):
            orc.for_each(lambda model, x: model(x).sum())(models, rand(SIZE, 4)).sum().backward()


@pytest.mark.parametrize("recorded", [False, True])
def test_the_variables_of_an_imported_module_are_followed(placed, recorded, monkeypatch):
    def scenario(models):
        each = orc.for_each(lambda model, x: own_settings.scaled(model(x)).detach())
        step, x, seen = orc.capture(each) if recorded else each, rand(SIZE, 4), []
        for n in range(18):
            monkeypatch.setattr(own_settings, "SCALE", 2.0 + n // 6)
            monkeypatch.setattr(own_settings.Options, "shift", float(n // 9))
            seen.append(step(models, x))
        return seen

    as_local(placed, scenario)


def set_rate(model, optimizer, value):
    for group in optimizer.param_groups:
        group["lr"] = value


def set_count(model, optimizer, value):
    for module in model.modules():
        module.count = value


SETTINGS = {
    "mode": (lambda model, optimizer, value: model.train(value), False, True),
    "frozen": (lambda model, optimizer, value: model.requires_grad_(value), False, True),
    "rate": (set_rate, 0.001, 0.1),
    "attribute": (set_count, 7, 0),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.filterwarnings("ignore:.*stay in the driver:orchestrator.fallbacks.FallbackWarning")
def test_what_the_function_sets_is_seen_outside_and_can_be_set_back(placed, name):
    change, inside, outside = SETTINGS[name]

    def train(model, optimizer, x):
        optimizer.zero_grad()
        if (loss := model(x).square().mean() + model.count).requires_grad:
            loss.backward()
            optimizer.step()
        return loss.detach()

    def set_inside(model, optimizer):
        change(model, optimizer, inside)

    def scenario(models):
        optimizer, x, seen = orc.optimizer(models, optim.SGD, lr=0.1), rand(SIZE, 6, 4), []
        step = orc.for_each(train)
        for _ in range(2):
            orc.for_each(set_inside)(models, optimizer)
            seen.append((models[0].count, models[0].training, next(models.parameters()).requires_grad))
            seen.append(step(models, optimizer, x))
            models.state_dict()
            seen.append(step(models, optimizer, x))
            change(models, optimizer, outside)
            seen.append(step(models, optimizer, x))
        return seen

    model = orc.Split([nn.Sequential(nn.BatchNorm1d(4), mlp()).double() for _ in range(SIZE)])
    set_count(model, None, 0)
    as_local(placed, scenario, model)


@pytest.mark.filterwarnings("ignore::orchestrator.fallbacks.FallbackWarning")
def test_what_cannot_be_sent_runs_here_and_says_why(placed):
    def scenario(models):
        lock, others, x, seen = threading.Lock(), orc.Split([mlp() for _ in range(SIZE)]), rand(SIZE, 4), []
        cases = {
            "cannot be sent": (lambda model, x: model(x) * lock.locked(), [x]),
            "place them together": (lambda model, other, x: model(x) + other(x), [others, x]),
            "reaches a member": (lambda model, x: model(x) + models[0](x), [x]),
        }
        for reason, (function, args) in cases.items():
            seen.append((each := orc.for_each(function))(models, *args))
            assert models.site is None or reason in each.reason
        return seen

    as_local(placed, scenario)


def test_track_reports_the_workers(placed, work):
    from mlflow import MlflowClient

    models = orc.Split([mlp() for _ in range(SIZE)])
    with placed(models), orc.track("placed", members=models) as run:
        run.log(0, rows=1, loss=orc.for_each(lambda model, x: model(x).sum().detach())(models, rand(SIZE, 4)))
    metrics = MlflowClient(f"sqlite:///{work}/mlflow.db").get_run(run.run_id).data.metrics
    assert {"loss_mean", "memory_mb/worker_1", "cpu/worker_0"} <= metrics.keys()


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_only_the_active_members_take_a_step(placed, execution):
    def scenario(models):
        step, optimizer = orc.for_each(update, seeds=range(SIZE)), orc.optimizer(models, optim.Adam)
        masks = [[True, False, False, False, False], [False, True, False, True, True], [True] * SIZE]
        return [step(models, optimizer, rand(SIZE, 6, 4), 1.0, active=torch.tensor(mask)) for mask in masks]

    as_local(placed, scenario, orc.Split([mlp() for _ in range(SIZE)], execution=execution))


def test_a_method_of_a_trainer_that_holds_the_optimiser_runs_in_the_driver(placed):
    class Trainer:
        def __init__(self, model):
            self.optimizer = orc.optimizer(model, optim.Adam)

        def update(self, model, optimizer, x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    def scenario(model):
        step = orc.for_each((trainer := Trainer(model)).update)
        for _ in range(3):
            step(model, trainer.optimizer, rand(SIZE, 6, 4))
        return trainer.optimizer.state_dict()["state"]

    with pytest.warns(FallbackWarning, match="other than as its arguments"):
        as_local(placed, scenario)


@pytest.mark.parametrize("first", [0, 2])
def test_a_function_that_is_given_a_view_of_a_weight_runs_in_the_driver(first, placed):
    def pull(model, optimizer, anchor):
        optimizer.zero_grad()
        (model[0].bias - anchor - 1).square().sum().backward()
        optimizer.step()

    def scenario(model):
        step, optimizer = orc.for_each(pull, in_dims=(0, 0, None)), orc.optimizer(model, optim.SGD, lr=0.1)
        anchor = model[0][0].bias.detach().clone()
        for n in range(4):
            anchor = model[0][0].bias.detach() if n == first else anchor
            step(model, optimizer, anchor)

    with pytest.warns(FallbackWarning, match="other than as its arguments|shares the memory"):
        as_local(placed, scenario)
