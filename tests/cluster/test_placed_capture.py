"""Placed members under `orc.capture`: replays on the coordinator and the workers give the eager result, bit for bit."""

import copy
import gc
import os
import random
from contextlib import nullcontext

import pytest
import torch
from helpers import TIGHT, Headed, Own, ids, looped, mlp, rand, same_state, score
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from benchmarks.traffic import counted_bytes
from orchestrator.fallbacks import FallbackWarning
from orchestrator.transport import negotiation
from orchestrator.watch import recording

EXACT = {"rtol": 0, "atol": 0}


def noisy():
    return nn.Sequential(mlp(4, 6), nn.BatchNorm1d(6).double(), nn.Dropout(0.3), mlp(6, 3))


class Trunked(Headed):
    """The members' inputs need a gradient, and the members are called twice."""

    def __init__(self, container):
        super().__init__(container)
        self.trunk = mlp(4, 4)

    def forward(self, x):
        return super().forward(self.trunk(x)) + super().forward(x)


def step_of(model, optimizer, clip=False):
    def step(*args):
        optimizer.zero_grad()
        loss = score(model(*args))
        loss.backward()
        norm = orc.clip_grad_norm_(model, 0.1, per_member=True) if clip else loss
        optimizer.step()
        return loss.detach(), norm.detach()

    return step


def evaluate(model, optimizer):
    with torch.no_grad():
        model.eval()(torch.ones(3, 4).double())
    model.train()


def edit_a_weight(model, optimizer):
    with torch.no_grad():
        next(model.members[1].parameters()).mul_(0.9)


def freeze_or_thaw(model, optimizer):
    model.members[2].requires_grad_(not next(model.members[2].parameters()).requires_grad)


CHANGES = [
    evaluate,
    edit_a_weight,
    freeze_or_thaw,
    lambda model, optimizer: optimizer.param_groups[0].update(lr=0.9 * optimizer.param_groups[0]["lr"]),
    lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    lambda model, optimizer: (model.state_dict(), optimizer.state_dict()),
    lambda model, optimizer: [parameter.grad for parameter in model.parameters()],
    lambda model, optimizer: model.members[0].train(not model.members[0].training),
    lambda model, optimizer: setattr(model.members[3][2], "p", 0.5 - model.members[3][2].p),
]


@pytest.mark.parametrize(("kind", "clip", "transport"), [(Headed, False, None), (Trunked, True, "gloo")])
def test_replays_are_the_eager_steps_whatever_happens_between_them(placed, monkeypatch, kind, clip, transport):
    first = kind(orc.Ensemble([noisy() for _ in range(6)]))
    if transport:
        monkeypatch.setattr(negotiation, "candidates", lambda *_: [transport])

    def run(replay):
        model, seen, replayed = copy.deepcopy(first), [], 0
        torch.manual_seed(1)
        with placed(model) as remote:
            remote.client._may_hold = [transport is None, False]  # as where the workers fill the cores
            optimizer = orc.optimizer(model, optim.Adam, lr=0.01)
            step = orc.capture(step_of(model, optimizer, clip))
            for change in [*random.Random(clip).sample(CHANGES, len(CHANGES)), evaluate]:
                for rows in [5] * 12 + [3]:
                    seen.append((step if replay else step.eager)(rand(rows, 4)))
                    replayed += step.recorded and remote.client.replay_reasons() == [None, None]
                change(model, optimizer)
        return (seen, model.state_dict(), optimizer.state_dict()["state"]), replayed

    (ours, replayed), (eager, _) = run(True), run(False)
    assert_close(ours, eager, **EXACT)
    assert replayed >= 40


def train(model, twin, batch, make_step=step_of, stock=False, steps=12):
    """Under capture, against the loop. Returns the captured step."""
    ours = optim.SGD(model.parameters(), lr=1e-3) if stock else orc.optimizer(model, optim.SGD, lr=1e-3)
    step, loop = orc.capture(make_step(model, ours)), make_step(twin, optim.SGD(twin.parameters(), lr=1e-3))
    for _ in range(steps):
        args = batch()
        assert_close(step(*args), loop(*args), **TIGHT)
    same_state(model, twin)
    return step


def plain():
    return Headed(orc.Ensemble([mlp() for _ in range(4)]))


def batch():
    return (rand(6, 4),)


def test_a_replay_makes_no_request_and_outlives_the_placement(placed, monkeypatch):
    model = plain()
    twin, optimizer = looped(model), orc.optimizer(model, optim.Adam, lr=0.01, eps=1e-3)
    step, loop = orc.capture(step_of(model, optimizer)), step_of(twin, optim.Adam(twin.parameters(), lr=0.01, eps=1e-3))

    def steps(count):
        for _ in range(count):
            assert_close(step(x := rand(6, 4)), loop(x), **TIGHT)
        assert step.recorded, step.reason

    steps(10)
    for _ in range(2):
        with placed(model) as remote:
            steps(10)
            with monkeypatch.context() as patch:
                patch.setattr(remote.client, "_send", None)
                steps(26)  # enough replays to repay the recordings, or five in 50 calls would count as too many
            assert remote.client.replay_reasons() == [None, None]
        steps(10)
    same_state(model, twin)


def penalised(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        (loss := score(model(x)) + sum(p.square().sum() for p in model.parameters()) / 100).backward()
        optimizer.step()
        return loss.detach()

    return step


def positive_rows(self, x):
    return self.a(x[x[:, 0] > 0])


def selecting():
    return orc.Ensemble([Own(positive_rows, a=nn.Linear(4, 3)) for _ in range(2)])


@pytest.mark.parametrize(
    ("make", "batches", "options", "reason"),
    [
        (plain, batch, {"make_step": penalised}, "parameters of placed members"),
        (plain, batch, {"stock": True}, "parameters of placed members"),
        (selecting, lambda: (rand(20, 4),), {}, "placed member that indexes with a boolean mask"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_and_says_why(placed, make, batches, options, reason):
    model = make()
    twin = looped(model)
    with placed(model):
        step = train(model, twin, batches, **options)
    assert not step.recorded and step.reason and reason in step.reason


def mixing():
    return Own(lambda s, x: s.a(x - x.mean(0)), a=nn.Linear(4, 3))


def top_two(self, x, _):
    weights, chosen = self.trunk(x).softmax(1).topk(2)
    return self.members(self.trunk(x), chosen, weights=weights)


ROUTED = {
    "labels": lambda: Headed(orc.Routed([mlp() for _ in range(4)])),
    "top k": lambda: Own(top_two, trunk=mlp(4, 4), members=orc.Routed([mlp() for _ in range(4)])),
    "normed": lambda: Headed(
        orc.Routed([nn.Sequential(mlp(), nn.LayerNorm(3)).double() for _ in range(4)], execution="fused")
    ),
    "mixing": lambda: Own(
        lambda s, x, y: s.members(s.trunk(x), y), trunk=mlp(4, 4), members=orc.Routed([mixing() for _ in range(4)])
    ),
}


@pytest.mark.parametrize("transport", [None, "gloo"])
@pytest.mark.parametrize("name", ROUTED)
def test_a_routed_step_is_replayed_with_new_labels(placed, monkeypatch, name, transport):
    if transport:
        monkeypatch.setattr(negotiation, "candidates", lambda *_: [transport])
    model, options = ROUTED[name](), {"lr": 0.01, "eps": 1e-3}
    twin = looped(model)
    with placed(model) as remote:
        step = orc.capture(step_of(model, orc.optimizer(model, optim.AdamW, **options), clip=name == "labels"))
        loop = step_of(twin, optim.AdamW(twin.parameters(), **options), clip=name == "labels")
        for n in range(30):  # while it is being recorded, one worker has no rows
            args = rand(9, 4), ids(9, high=1 if n < 12 else n % 4 + 1)
            assert_close(step(*args), loop(*args), **TIGHT)
        assert step.recorded, step.reason
        assert (remote.client.replay_reasons() == [None, None]) == (name != "mixing")
    same_state(model, twin)


class AfterALayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.routed = mlp(4, 4), orc.Routed([mlp() for _ in range(4)])

    def forward(self, x, labels):
        return self.routed(self.first(x), labels)


def test_a_worker_may_have_no_row_where_the_rows_need_a_gradient(placed):
    model, options = AfterALayer(), {"lr": 0.01, "eps": 1e-3}
    twin = looped(model)
    with placed(model) as remote:
        step = orc.capture(step_of(model, orc.optimizer(model, optim.AdamW, **options)))
        loop = step_of(twin, optim.AdamW(twin.parameters(), **options))
        for n in range(30):
            args = rand(9, 4), torch.full((9,), n % 4) if n % 3 else torch.arange(9) % 4
            assert_close(step(*args), loop(*args), **TIGHT)
        assert step.recorded and remote.client.replay_reasons() == [None, None], step.reason
    same_state(model, twin)


def test_a_routed_row_goes_only_to_its_own_worker(placed, monkeypatch):
    model = orc.Routed([mlp(1000, 3) for _ in range(4)])
    with placed(model):
        step = orc.capture(step_of(model, orc.optimizer(model, optim.SGD, lr=1e-6)))
        for _ in range(6):  # uncounted, since a recording would take the counter for a part of the step
            step(rand(64, 1000), ids(64, high=4))
        for call in (step.eager, step, step, step):
            with counted_bytes() as traffic:
                call(x := rand(64, 1000), ids(64, high=4))
            assert x.nbytes < sum(traffic) < 1.05 * x.nbytes
        assert step.recorded, step.reason


@pytest.mark.parametrize("with_parameters", [False, True])
def test_a_sharded_step_is_replayed_on_fixed_shares(placed, with_parameters):
    sharded = orc.Sharded(mlp(4, 5, 4) if with_parameters else nn.Tanh())
    model = nn.Sequential(mlp(4, 4), sharded, mlp())
    twin = looped(model)
    with placed(model) as remote:
        step = train(model, twin, lambda: (rand(7, 4),), steps=20)
        assert step.recorded and remote.client.replay_reasons() == [None, None], step.reason
        assert_close(*([p.grad for p in net.parameters()] for net in (model, twin)), **TIGHT)


def counting(self, x):
    self.calls += 1
    return self.a(x) * (1 + self.calls // 9)


def test_a_member_with_python_state_stays_in_the_driver(placed):
    model = orc.Ensemble([Own(counting, a=nn.Linear(4, 3), calls=0) for _ in range(4)])
    twin = looped(model)
    with placed(model), pytest.warns(FallbackWarning, match="`calls`"):
        step = orc.capture(step_of(model, orc.optimizer(model, optim.SGD, lr=1e-3)))
        loop = step_of(twin, optim.SGD(twin.parameters(), lr=1e-3))
        for _ in range(20):
            assert_close(step(*(args := batch())), loop(*args), **TIGHT)
    assert [member.calls for member in model] == [20] * 4


def accumulating(model, optimizer):
    return lambda x: score(model(x)).backward()


def test_gradients_add_up_over_replays(placed):
    model = plain()
    twin = looped(model)
    with placed(model):
        assert train(model, twin, batch, accumulating).recorded
        assert_close(*([p.grad for p in net.parameters()] for net in (model, twin)), **TIGHT)


def test_a_scheduler_inside_the_step_reaches_the_workers(placed):
    def scheduled(model, optimizer):
        scheduler, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), step_of(model, optimizer)
        return lambda x: (step(x), scheduler.step(), step(x))

    model = plain()
    twin = looped(model)
    with placed(model):
        train(model, twin, batch, scheduled)


def test_an_error_in_a_replay_is_reported_and_the_next_step_works(placed):
    model = Headed(orc.Ensemble([nn.Embedding(5, 3).double() for _ in range(2)]))
    twin = looped(model)
    with placed(model) as remote:
        step = orc.capture(step_of(model, orc.optimizer(model, optim.SGD, lr=1e-3)))
        loop = step_of(twin, optim.SGD(twin.parameters(), lr=1e-3))
        for n in range(24):
            if n == 13:
                assert step.recorded
                with pytest.raises(orc.OrchestratorError, match=r"(?s)Worker 0.*index"):
                    step(torch.full((6,), 9))
            assert_close(step(x := ids(6, high=5)), loop(x), **TIGHT)
        assert step.recorded and remote.client.replay_reasons() == [None, None]
    same_state(model, twin)


def test_a_replay_that_the_coordinator_leaves_half_way_steps_nothing(placed, monkeypatch):
    model = plain()
    twin = looped(model)

    def interrupt():
        if os.environ["CALL"] == "12":  # which no guard sees
            raise KeyboardInterrupt

    with placed(model) as remote:
        optimizer, loop = orc.optimizer(model, optim.SGD, lr=1e-3), step_of(twin, optim.SGD(twin.parameters(), lr=1e-3))

        @orc.capture
        def step(x):
            optimizer.zero_grad()
            loss = score(model(x))
            recording.host_call(interrupt)
            loss.backward()
            optimizer.step()

        for n in range(20):
            monkeypatch.setenv("CALL", str(n))
            with pytest.raises(KeyboardInterrupt) if n == 12 else nullcontext():
                step(x := rand(6, 4))
                loop(x)
        assert step.recorded and remote.client.replay_reasons() == [None, None]
    same_state(model, twin)


def test_workers_forget_the_recordings_that_the_coordinator_drops(placed):
    model = plain()
    with placed(model) as remote:
        optimizer = orc.optimizer(model, optim.SGD)
        for _ in range(5):
            step = orc.capture(step_of(model, optimizer))
            for _ in range(8):
                step(*batch())
            assert step.recorded
            gc.collect()
        assert max(remote.client.run(lambda server: len(server.programs))) <= 2


@pytest.mark.parametrize("stock", [False, True])
def test_a_sharded_step_with_clipping_is_replayed(placed, stock):
    def clipping(net, optimizer):
        def step(x):
            optimizer.zero_grad()
            score(net(x)).backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1) if stock else orc.clip_grad_norm_(net, 0.1)
            optimizer.step()
            return norm

        return step

    model = nn.Sequential(mlp(4, 4), orc.Sharded(mlp(4, 5, 4)), mlp())
    twin = looped(model)
    with placed(model):
        step = orc.capture(clipping(model, orc.optimizer(model, optim.SGD, lr=0.5)))
        plain = clipping(twin, optim.SGD(twin.parameters(), lr=0.5))
        for _ in range(12):
            assert_close(step(x := rand(7, 4)), plain(x), **TIGHT)
        assert step.recorded, step.reason
    assert_close(model.state_dict(), twin.state_dict(), **TIGHT)
