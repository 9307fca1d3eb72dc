"""Members on real Ray workers, against the loop."""

import copy
import os
import signal
import time
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
from helpers import (
    TIGHT,
    ZOO,
    Headed,
    Own,
    convnet,
    grads,
    ids,
    looped,
    mlp,
    rand,
    same_state,
    score,
    train_both,
    zoo_case,
)
from loop_cases import Reversal
from member_cases import EDITS, LOOPED, scaled
from optimizer_cases import KINDS, drive, ensemble, routed
from routed_cases import LABELS, routed_case
from step_cases import STEPS, ZEROS, run_steps
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import orchestrator as orc
from benchmarks.traffic import counted_bytes
from orchestrator.compat import settings
from orchestrator.fallbacks import FallbackWarning
from orchestrator.transport import negotiation


def batch():
    return (rand(5, 4),)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_layers(placed, name, split):
    model, batches = zoo_case(name, split, size=5)
    twin = looped(model)
    with placed(model):
        train_both(model, twin, batches, steps=3, look=split)
        assert {(unit.execution, unit.worker) for unit in orc.explain(model).containers[0].groups} == {
            ("fused", 0),
            ("fused", 1),
        }
    same_state(model, twin)
    assert all(type(p) is nn.Parameter for p in model.parameters())


@pytest.mark.parametrize(("kind", "overlap"), LABELS)
@pytest.mark.parametrize("member", ["mlp", "conv"])
def test_routed_for_fifty_steps(placed, member, kind, overlap):
    model, batches = routed_case(member, kind, overlap)
    twin = looped(model)
    with placed(model):
        train_both(model, twin, batches, steps=50, look=overlap == "mean")


def held_and_seen(host):
    return {i: member.seen for hosted in host.hosted.values() for i, member in zip(hosted.numbers, hosted)}


def count_rows(self, x):
    self.seen.add_(len(x))
    return self.a(x)


def test_a_worker_holds_its_members_by_load_and_hears_only_their_rows(placed):
    model = orc.Routed([Own(count_rows, a=nn.Linear(4, 3)) for _ in range(4)], execution="loop")
    for member in model:
        member.register_buffer("seen", torch.tensor(0))
    x, labels = rand(100, 4), torch.tensor([0] * 91 + [1, 2, 3] * 3)
    with placed(model, (x, labels)) as site:
        model(x, labels)
        assert site.client.run(held_and_seen) == [{0: 91}, {1: 3, 2: 3, 3: 3}]
        idle = site.client.busy[1]
        model(x[:5], labels[:5])
        assert site.client.busy[1] == idle
    assert [member.seen for member in model] == [96, 3, 3, 3]


class Sandwich(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.middle, self.head = mlp(4, 4), nn.BatchNorm1d(12).double(), mlp(3, 2)
        self.first = orc.Ensemble(
            [nn.Sequential(mlp(4, 4), nn.BatchNorm1d(4).double()) for _ in range(3)], merge="cat", merge_dim=1
        )
        self.second = orc.Split([mlp() for _ in range(3)], merge="mean")

    def forward(self, x):
        h = self.middle(self.first(self.trunk(x)))
        return self.head(self.second(h.view(-1, 3, 4).transpose(0, 1)))


def test_a_users_loop_under_place(ray_session, capsys):
    model = Sandwich()
    twin, data = looped(model), rand(6, 2, 8, 4)

    def train(net, optimizer):
        scheduler, seen = optim.lr_scheduler.CosineAnnealingLR(optimizer, 6), []
        torch.manual_seed(1)
        for halves in data:
            optimizer.zero_grad()
            for half in halves:
                score(net.train()(half + rand(8, 4))).backward()
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                seen.append(net.eval()(data[0, 0]))
        return seen

    before = {
        child.pid for child in psutil.Process().children(recursive=True) if "ray::Worker" in " ".join(child.cmdline())
    }
    with orc.place(model, "fractional", fraction=0.25, workers=2) as plan:
        ours = train(model, orc.optimizer(model, optim.Adam, lr=0.01, eps=1e-3))
        workers = [
            c
            for c in psutil.Process().children(recursive=True)
            if "ray::serve" in " ".join(c.cmdline()) and c.pid not in before
        ]
    assert_close(ours, train(twin, optim.Adam(twin.parameters(), lr=0.01, eps=1e-3)), **TIGHT)
    same_state(model, twin)
    assert len(plan.workers) == len(workers) == 2
    assert not psutil.wait_procs(workers, timeout=20)[1]
    assert ("no GPU" in capsys.readouterr().err) == (not torch.cuda.is_available())


@pytest.mark.parametrize("zero", ZEROS)
@pytest.mark.parametrize("step", STEPS)
def test_ways_of_writing_a_step(placed, step, zero):
    model, _ = ensemble()
    twin = looped(model)
    with placed(model):
        run_steps(model, twin, step, zero)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_optimisers_and_their_state(placed, kind, options):
    model, batches = routed()
    twin = looped(model)
    pairs = list(zip((model, twin), train_both(model, twin, batches, kind=kind, **options)))
    with placed(model):
        drive(pairs, batches)
        assert_close(pairs[0][1].state_dict()["state"], pairs[1][1].state_dict()["state"], **TIGHT)
        drive(pairs, batches)
    drive(pairs, batches)


def test_weights_that_grow_while_their_gradients_are_on_workers(placed):
    model, x = orc.Ensemble([nn.Linear(4, 2).double() for _ in range(4)]), rand(5, 4)
    twin = looped(model)
    with placed(model):
        for net in (model, twin):
            score(net(x)).backward()
            for parameter in net.parameters():
                parameter.data = torch.cat([parameter.data, parameter.data[:1]])
            net.zero_grad()
            score(net(x)).backward()
        assert_close(grads(model), grads(twin), **TIGHT)


def test_sparse_gradients_come_back_sparse(placed):
    model, x = orc.Ensemble([nn.Embedding(5, 3, sparse=True).double() for _ in range(4)]), torch.tensor([1, 2, 2])
    twin = looped(model)
    with placed(model):
        for net in (model, twin):
            score(net(x)).backward()
        assert_close([p.grad.coalesce() for p in model.parameters()], [p.grad.coalesce() for p in twin.parameters()])


class Convolution(nn.Module):
    def __init__(self, graph, as_buffer):
        super().__init__()
        self.linear = nn.Linear(4, 3).double()
        (self.register_buffer if as_buffer else self.__setattr__)("graph", graph)

    def forward(self, x):
        if self.fades:
            self.graph.mul_(0.9)
        return self.graph @ self.linear(x)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_members_with_a_sparse_graph_that_is_edited(placed, layout, as_buffer, shared):
    def made(graph):
        torch.manual_seed(0)
        return orc.Ensemble([Convolution(graph if shared else graph * n, as_buffer) for n in range(1, 5)])

    dense, x = rand(5, 5).relu(), rand(5, 4)
    model, twin = made(dense.to_sparse(layout=layout)), made(dense)
    for member in (*model.values(), *twin.values()):
        member.fades = as_buffer and not shared
    with placed(model):
        for _ in range(3):
            assert_close(model(x), torch.stack([member(x) for member in twin.values()]), **TIGHT)
            for net in (model, twin):
                net[1].graph.mul_(0.5)
        assert model.remote is not None


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm", "orthogonal"])
def test_members_with_parametrizations(placed, norm):
    model = orc.Ensemble([getattr(nn.utils.parametrizations, norm)(nn.Linear(4, 3).double()) for _ in range(4)])
    twin = looped(model)
    with placed(model):
        train_both(model, twin, batch)
        assert model.remote is not None
    same_state(model, twin)


class WithPositions(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("positions", torch.arange(3).expand(5, -1))

    def forward(self, x):
        return super().forward(x) + self.positions


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_members_with_an_expanded_buffer(placed, execution):
    model = orc.Ensemble([WithPositions() for _ in range(4)], execution=execution)
    twin = looped(model)
    with placed(model):
        for _ in range(2):
            train_both(model, twin, batch)
            for net in (model, twin):
                net[1].positions.data = net[1].positions * 2
    same_state(model, twin)


def test_a_buffer_follows_a_kept_tensor_that_it_is_a_view_of(placed):
    model, x, table = orc.Ensemble([WithPositions() for _ in range(4)]), rand(5, 4), torch.arange(3)
    model[1].positions = table.view(1, 3)
    with pytest.warns(FallbackWarning, match="shares the memory"), placed(model):
        before = model(x)
        table.add_(1)
        assert_close(model(x)[1], before[1] + 1, **TIGHT)


def test_a_stock_optimiser_and_grad_scaler_reach_the_members(placed):
    model, _ = ensemble()
    model.float()
    twin, x = looped(model), torch.randn(5, 4)
    with placed(model):
        for net in (model, twin):
            optimizer, scaler = optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
            for _ in range(3):
                optimizer.zero_grad()
                scaler.scale(score(net(x))).backward()
                scaler.step(optimizer)
                scaler.update()
        assert "orc.optimizer" in str(orc.explain(model))
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("per_member", [False, True])
def test_clipping_and_per_member_rates(placed, per_member):
    model, batches = routed()
    twin = looped(model)
    with placed(model):
        pairs = [
            (n, orc.optimizer(n, optim.SGD, lr=orc.per_member([0.1, 0.2, 0.3, 0.4], default=0.5)))
            for n in (model, twin)
        ]
        drive(pairs, batches, between=lambda net, _: orc.clip_grad_norm_(net, 0.2, per_member=per_member))


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_a_member_travels_or_is_refused(placed, edit):
    model = orc.Ensemble([scaled() for _ in range(4)])
    twin = looped(model)
    with placed(model):
        train_both(model, twin, batch, steps=2)
        if "hook" in edit:
            with pytest.raises(orc.OrchestratorError, match="hook"):
                EDITS[edit](model[2])
                model(*batch())
            return
        for net in (model, twin):
            EDITS[edit](net[2])
        train_both(model, twin, batch, steps=2)


def test_members_with_a_backward_of_their_own(placed):
    model = orc.Ensemble([Own(lambda s, x: Reversal.apply(s.a(x)), a=torch.nn.Linear(4, 3)) for _ in range(4)])
    twin = looped(model)
    with placed(model):
        train_both(model, twin, batch)


@pytest.mark.parametrize("name", ["branch", "counter", "buffer"])
def test_members_that_cannot_fuse(placed, name):
    stays = pytest.warns(FallbackWarning, match="its own attributes|its input")
    model = orc.Ensemble([LOOPED[name][0]() for _ in range(3)])
    twin = looped(model)
    with placed(model), nullcontext() if name in ("branch", "item", "max_norm", "late_counter") else stays:
        train_both(model, twin, batch)
    train_both(model, twin, batch)


def test_state_dict_and_copies_are_current_and_loading_reaches_the_workers(placed):
    model, other = (Headed(orc.Ensemble([convnet() for _ in range(3)])) for _ in range(2))
    twin, x = looped(model), rand(4, 2, 6, 6)
    with placed(model):
        train_both(model, twin, lambda: (x,), look=False)
        model(x), twin(x)
        same_state(copy.deepcopy(model), twin)
        model.load_state_dict(other.state_dict())
        assert_close(model(x), other(x), **TIGHT)


def test_unused_list_outputs_and_autocast(placed):
    model = orc.Ensemble([mlp().float() for _ in range(4)], merge="list")
    twin, x = looped(model), torch.randn(5, 4)
    with placed(model):
        with torch.autocast("cpu", torch.bfloat16):
            ours, loops = model(x)[1], twin(x)[1]
        assert_close(ours, loops, rtol=0.03, atol=0.03)
        ours.sum().backward()
        loops.sum().backward()
        assert_close(grads(model), grads(twin), rtol=0.1, atol=0.1)


def test_graphs_that_are_dropped_are_freed(placed):
    model, _ = ensemble()
    with placed(model) as site:
        for _ in range(20):
            latest = model(*batch())
        assert site.client.run(lambda host: len(host.calls)) == [1, 1]
        del latest
        assert site.client.run(lambda host: len(host.calls)) == [0, 0]


def torch_settings(_=None):
    backends = torch.backends
    flags = backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.conv.fp32_precision
    return torch.are_deterministic_algorithms_enabled(), backends.cuda.matmul.fp32_precision, *flags


def test_torchs_settings_reach_the_workers_whenever_they_change(placed):
    model, usual, saved = orc.Ensemble([mlp(), mlp()]), torch_settings(), settings.current()
    try:
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        with placed(model) as remote:
            assert remote.client.run(torch_settings) == [torch_settings()] * 2
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.deterministic, torch.backends.cudnn.conv.fp32_precision = True, "ieee"
            model(*batch())
            assert remote.client.run(torch_settings) == [(True, "tf32", True, True, "ieee")] * 2
    finally:
        settings.apply(saved)
    with placed(model) as remote:
        assert remote.client.run(torch_settings) == [usual] * 2 == [torch_settings()] * 2


def test_a_step_has_one_wait(placed, monkeypatch):
    model = Headed(orc.Ensemble([mlp() for _ in range(4)]))
    with placed(model) as remote:
        optimizer, waits, finish = orc.optimizer(model, optim.Adam), [], remote.client.finish
        optimizer.zero_grad()
        monkeypatch.setattr(remote.client, "finish", lambda ticket, *_: waits.append(ticket.worker) or finish(ticket))
        for _ in range(5):
            optimizer.zero_grad()
            score(model(*batch())).backward()
            optimizer.step()
        assert waits == [0, 1] * 5


def test_one_tensor_given_as_two_arguments_gets_its_gradient_once(placed):
    model = orc.Ensemble([nn.Bilinear(4, 4, 3).double() for _ in range(4)])
    twin, x = looped(model), rand(5, 4, grad=True)
    with placed(model):
        assert_close(*(torch.autograd.grad(score(net(x, x)), x) for net in (model, twin)), **TIGHT)


def test_a_transport_that_fails_falls_back_and_says_so(placed, monkeypatch, capsys):
    monkeypatch.setattr(negotiation, "candidates", lambda *_: ["cuda_ipc", "gloo"])
    model = orc.Ensemble([mlp(), mlp()])
    twin = looped(model)
    with placed(model) as remote:
        train_both(model, twin, batch)
    assert remote.plan.transports == ("gloo", "gloo") and "by gloo" in str(remote.plan)
    assert "Worker 1 uses gloo, since cuda_ipc failed its check" in capsys.readouterr().err


def explode(self, x):
    raise KeyError("lost my keys")


def second_derivative(model):
    x = rand(5, 4, grad=True)
    torch.autograd.grad(model(x).sum(), x, create_graph=True)


def checkpointed(model):
    checkpoint(lambda x: model(x).tanh(), rand(5, 4, grad=True), use_reentrant=False).sum().backward()


def scaled_by_a_running_mean(self, x):
    self.norm(x)
    return self.a(x) * self.norm.running_mean.sum()


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -Reversed.strength * grad


def with_a_late_setting(model):
    loss = model(*batch()).sum()
    with mock.patch.object(Reversed, "strength", 2.0):
        loss.backward()


@pytest.mark.parametrize(
    ("member", "use", "message"),
    [
        (
            lambda: Own(explode, a=nn.Linear(1, 1)),
            lambda m: m(*batch()),
            r"(?s)Worker 0.*in explode.*lost my keys.*member 0",
        ),
        (mlp, second_derivative, "Second derivatives"),
        (mlp, lambda m: torch.autograd.grad(m(*batch()).sum(), list(m.parameters())), "autograd.grad"),
        (mlp, lambda m: m(*batch()).sum().backward(inputs=list(m.parameters())), "inputs="),
        (mlp, lambda m: m.append(mlp())(*batch()), "added or removed"),
        (lambda: nn.Sequential(mlp(), nn.Dropout()), checkpointed, "checkpointing.*random"),
        (
            lambda: Own(scaled_by_a_running_mean, a=nn.Linear(4, 3), norm=nn.BatchNorm1d(4)),
            checkpointed,
            "checkpointing.*buffer",
        ),
        (lambda: Own(lambda s, x: Reversed.apply(s.a(x)), a=nn.Linear(4, 3)), with_a_late_setting, "strength"),
    ],
)
def test_what_cannot_work_is_refused(placed, member, use, message):
    model = orc.Ensemble([member(), member()])
    with placed(model), pytest.raises(orc.OrchestratorError, match=message):
        use(model)


def test_members_with_batch_norm_can_be_checkpointed(placed):
    model = orc.Ensemble([Own(lambda s, x: s.a(s.norm(x)), a=nn.Linear(4, 3), norm=nn.BatchNorm1d(4)) for _ in "ab"])
    twin = looped(model)
    with placed(model):
        for one in (model, twin):
            torch.manual_seed(0)
            checkpointed(one)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_tied_members_and_bad_options_are_refused_before_ray():
    model = orc.Ensemble([mlp(), mlp()])
    for options, message in [({"fraction": 1.5}, r"\(0, 1\]"), ({"wrokers": 2}, "Did you mean 'workers'")]:
        with pytest.raises(orc.OrchestratorError, match=message), orc.place(model, "fractional", **options):
            pass
    model[1][0].weight = model[0][0].weight
    with pytest.raises(orc.OrchestratorError, match="is shared"), orc.place(model, "cpu_workers"):
        pass


def test_members_on_the_meta_device_are_refused():
    model = orc.Ensemble([mlp(), mlp()]).to("meta")
    with pytest.raises(orc.OrchestratorError, match="meta device"), orc.place(model, "cpu_workers"):
        pass


def fork_a_sleeper(host):
    if (child := os.fork()) == 0:
        time.sleep(20)
        os._exit(0)
    return os.getpid(), child


@pytest.mark.parametrize(
    ("how", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, r"did not answer within.*\(3 s\)")]
)
def test_a_lost_worker_is_named_with_the_state_of_the_model(ray_session, how, message):
    model = orc.Routed([mlp(), mlp()])
    before = copy.deepcopy(model)
    lost = pytest.raises(orc.OrchestratorError, match=f"Worker 1.*{message}.*weights of step 0")
    with lost, orc.place(model, "cpu_workers", workers=2, timeout=3):
        optimizer = orc.optimizer(model, optim.SGD)
        worker, child = model.site.client.run(fork_a_sleeper)[1]
        for step in range(3):
            if step == 2:
                os.kill(worker, how)
            score(model(rand(8, 4), ids(1, high=1) + torch.arange(8) % 2)).backward()
            optimizer.step()
    same_state(model, before)
    for pid in (worker, child):
        if psutil.pid_exists(pid):
            os.kill(pid, signal.SIGKILL)


def test_a_frozen_base_goes_to_each_worker_once(placed, monkeypatch):
    base = nn.Sequential(nn.Embedding(20_000, 4), nn.BatchNorm1d(4)).double().requires_grad_(False).eval()
    model = orc.Ensemble([nn.Sequential(base, mlp()) for _ in range(5)])
    twin, size = looped(model), base[0].weight.nbytes
    with counted_bytes() as traffic, placed(model):
        train_both(model, twin, lambda: (torch.randint(20_000, (6,)),))
        assert 2 * size < sum(traffic) < 2.5 * size
        for net in (model, twin):
            net[0][0][0].weight.data.mul_(2)
        train_both(model, twin, lambda: (torch.randint(20_000, (6,)),))
        assert 4 * size < sum(traffic) < 5 * size
        for net in (model, twin):
            net[0][0].train()
        with pytest.warns(FallbackWarning, match="updates a layer that it shares"):
            train_both(model, twin, lambda: (torch.randint(20_000, (6,)),))
    same_state(model, twin)
    with placed(model.eval()), pytest.raises(orc.OrchestratorError, match="unfrozen"):
        model.requires_grad_(True)(torch.arange(4))


def test_members_that_come_to_share_weights_or_state_are_refused_and_go_on_once_parted(placed):
    model = orc.Ensemble([mlp() for _ in range(3)])
    optimizer, (first, *_, last) = orc.optimizer(model, torch.optim.Adam), (member[0].weight for member in model)
    with placed(model):
        model(rand(5, 4)).sum().backward()
        optimizer.step()
        optimizer.state[first] = optimizer.state[last]
        with pytest.raises(orc.OrchestratorError, match="state share a tensor"):
            optimizer.step()
        optimizer.state[first] = copy.deepcopy(optimizer.state[last])
        optimizer.step()
        first.data = last.data
        with pytest.raises(orc.OrchestratorError, match=r"`0\.weight` of member 0 shares its memory"):
            model(rand(5, 4))
        first.data = last.data.clone()
        output = model(x := rand(5, 4))
    assert_close(output, looped(model)(x), **TIGHT)
