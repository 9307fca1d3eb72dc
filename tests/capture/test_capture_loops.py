"""Plain lists and stock optimisers under orc.capture, against the same code without it. LOOPS sets how many."""

import copy
import gc
import io
import os
import pickle
import random
import re
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from helpers import TIGHT, Own, grads, mlp, rand, score
from loop_cases import FUSED, MEMBERS, UNFUSED, M, Model
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.capture.trace import NodeKind


class Training:
    def __init__(self, model, kind=optim.Adam, clip=None, zero="optimizer", **options):
        self.model, self.clip, self.zero = model, clip, zero
        self.optimizer = kind(model.parameters(), **options or {"lr": 0.01, "eps": 1e-3})

    def step(self, x):
        getattr(self, self.zero).zero_grad()
        loss = score(self.model(x)) / 100
        loss.backward()
        norm = self.clip and nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()
        return loss.detach(), norm

    def state(self):
        return self.model.state_dict(), grads(self.model), self.optimizer.state_dict()["state"]


class Twins:
    """One training twice over. The first is captured."""

    def __init__(self, model, device="cpu", kind=Training, capture=orc.capture, **options):
        self.both = self.ours, self.theirs = [kind(copy.deepcopy(model).to(device), **options) for _ in range(2)]
        self.step, self.device = capture(self.ours.step), device

    def run(self, calls):
        for _ in range(calls):
            x, seed, results = rand(M, 5, 4).to(self.device), random.random(), []
            for step in (self.step, self.theirs.step):
                torch.manual_seed(hash(seed))
                results.append(step(x))
            assert_close(*results, **TIGHT)
        return self

    def check(self):
        assert_close(self.ours.state(), self.theirs.state(), check_device=False, **TIGHT)
        return self

    @property
    def report(self):
        return str(orc.explain(self.ours.model))

    @property
    def nodes(self):
        return next(reversed(self.step._signatures.values())).replayers[0].nodes


@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("loop", FUSED)
def test_loops_that_fuse(loop, member, device):
    twins = Twins(Model(MEMBERS[member], FUSED[loop]), device).run(9).check()
    assert twins.step.recorded, twins.step.reason
    assert "members 0-2: fused" in twins.report
    assert ": loop" not in twins.report


@pytest.mark.parametrize("member", ["normed", "own"])
@pytest.mark.parametrize("name", UNFUSED)
def test_loops_that_stay(name, member):
    loop, reason = UNFUSED[name]
    twins = Twins(Model(MEMBERS[member], loop)).run(10).check()
    assert twins.step.recorded, twins.step.reason
    if member == "own" or name not in ("attribute in turn", "global in turn"):  # else the members do not read that
        assert re.search(reason, twins.report), twins.report
        assert ": fused" not in twins.report


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (lambda: nn.Sequential(mlp(4, 4), nn.Dropout()), "random numbers"),
        (lambda: Own(lambda s, x: s.a(x.add_(1).sin()), a=mlp()), "edits its input"),
        (lambda: Own(lambda s, x: (s.a(x), x), a=mlp()), "shares memory"),
        (lambda: Own(lambda s, x: setattr(s, "latest", x.mean()) or s.a(x), a=mlp()), "loop .it "),
    ],
)
def test_members_that_stay(member, reason):
    twins = Twins(Model(member, lambda s, x: [net(h) for h in [x[0] * 2] for net in s.nets])).run(9).check()
    assert twins.step.recorded, twins.step.reason
    assert re.search(reason, twins.report), twins.report


def test_dicts_python_lists_several_arguments_and_unlike_members():
    def forward(s, x):
        inputs = {"b": x[1].sin(), "a": x[0].sin(), "other": x}
        named = [net(inputs[name], x[2], gain=2) for name, net in s.named.items()]
        return named, [net(x[0]) for net in s.listed]

    mixed = [mlp(), MEMBERS["normed"](), mlp(), MEMBERS["own"](), MEMBERS["normed"]()]
    named = nn.ModuleDict({name: MEMBERS["own"]() for name in "ab"})
    twins = Twins(Own(forward, named=named, listed=mixed, owner=nn.Sequential(*mixed))).run(9).check()
    assert twins.step.recorded, twins.step.reason
    for line in (
        "named: ModuleDict",
        "members 0-1: fused",
        "members 0, 2: fused",
        "members 1, 4: fused",
        "member 3: loop",
    ):
        assert line in twins.report


def test_the_outermost_loop_that_can_fuse_does():
    def block():
        return Model(MEMBERS["chain"], lambda s, x: sum(net(x) for net in s.nets))

    twins = Twins(Model(block, FUSED["rows"])).run(8).check()
    assert twins.report.count(": fused") == 1
    twins = Twins(Model(block, UNFUSED["chained"][0])).run(8).check()
    assert twins.report.count(": fused") == M


def test_a_loop_over_labels_is_told_to_use_routed():
    def forward(s, x):
        labels = torch.tensor([0, 0, 1, 2, 2])
        return [net(x[0][labels == i]) for i, net in enumerate(s.nets)]

    twins = Twins(Model(MEMBERS["chain"], forward)).run(6).check()
    assert not twins.step.recorded
    assert "orc.Routed(self.members)" in twins.step.reason


def test_an_error_inside_the_loop_leaves_the_later_members_as_they_were():
    def forward(s, x):
        outputs = []
        for net in s.nets:
            outputs.append(net(x[0]))
            torch.linalg.cholesky(x[1, :1, :1].abs() * s.sign)
        return outputs

    twins = Twins(Model(MEMBERS["normed"], forward))
    for one in twins.both:
        one.model.sign = torch.ones(())
    twins.run(1)
    x = rand(M, 5, 4)
    for one, step in zip(twins.both, (twins.step, twins.theirs.step), strict=True):
        one.model.sign.neg_()
        with pytest.raises(torch.linalg.LinAlgError):
            step(x)
    twins.check()


def test_the_periodic_check_runs_the_loop_fused(monkeypatch):
    monkeypatch.setattr(sys.modules[orc.capture.__module__], "_BETWEEN_CHECKS", 2)
    twins = Twins(Model(MEMBERS["normed"], FUSED["listed"]), clip=0.1, zero="model").run(14).check()
    assert twins.step.recorded, twins.step.reason


@pytest.mark.parametrize("zero", ["model", "optimizer"])
@pytest.mark.parametrize("container", [False, True])
def test_the_operators_do_not_grow_with_the_members(container, zero, device):
    counts = []
    for size in (4, 12):
        nets = [mlp() for _ in range(size)]
        plain = Own(lambda s, x: torch.stack([net(x) for net in s.nets]), nets=nn.ModuleList(nets))
        twins = Twins(orc.Ensemble(nets) if container else plain, device, clip=0.1, zero=zero).run(9).check()
        assert not any(node.kind is NodeKind.HOST for node in twins.nodes)
        counts.append(len(twins.nodes))
    assert counts[0] == counts[1]


def test_a_stock_optimiser_stays_the_users():
    twins = Twins(Model(MEMBERS["chain"], FUSED["rows"]), kind=Training)
    optimizer = twins.ours.optimizer
    groups, state = optimizer.param_groups, optimizer.state
    twins.run(1)
    weight = twins.ours.model.nets[0][0].weight
    kept = state[weight]["exp_avg"]
    twins.run(8).check()
    assert (type(optimizer), optimizer.param_groups is groups, optimizer.state is state) == (optim.Adam, True, True)
    assert torch.equal(kept, state[weight]["exp_avg"])
    assert state[weight]["step"] == 9
    copied = pickle.loads(pickle.dumps(optimizer))
    assert_close(copied.state_dict()["state"], twins.theirs.optimizer.state_dict()["state"], **TIGHT)


def test_a_stock_optimiser_follows_routed_members_first_steps(device):
    class Routing(Training):
        def step(self, x, labels):
            self.optimizer.zero_grad()
            score(self.model(x, labels)).backward()
            self.optimizer.step()

    twins = Twins(orc.Routed([mlp() for _ in range(4)]), device, Routing)
    for call in range(12):
        x, labels = rand(6, 4).to(device), torch.randint(2 if call < 9 else 4, (6,)).to(device)
        twins.step(x, labels), twins.theirs.step(x, labels)
        assert len(twins.ours.optimizer.state) == len(twins.theirs.optimizer.state)
    assert twins.check().step.recorded, twins.step.reason


def test_the_model_is_an_ordinary_one_afterwards():
    from safetensors.torch import load, save

    twins = Twins(Model(MEMBERS["chain"], FUSED["rows"])).run(8)
    model, x = twins.ours.model, rand(M, 5, 4)
    expected = twins.theirs.model(x)
    for use in (
        lambda: torch.export.export(model, (x,)).module(),
        lambda: torch.jit.trace(model, (x,)),
        lambda: torch.compile(model, backend="aot_eager"),
        lambda: copy.deepcopy(model),
    ):
        assert_close(use()(x), expected, **TIGHT)
        expected = twins.run(2).theirs.model(x)
    assert_close(load(save(model.state_dict())), dict(twins.theirs.model.state_dict()), **TIGHT)
    sizes = [torch.save(one.model.nets[0], file := io.BytesIO()) or file.tell() for one in twins.both]
    assert sizes[0] < sizes[1] + 400  # the other members would add 900 bytes
    assert twins.run(5).step.recorded, twins.step.reason


def test_nothing_outlives_the_step():
    twins = Twins(Model(MEMBERS["chain"], FUSED["rows"])).run(8)
    alive = [weakref.ref(one) for one in (twins.ours.model.nets[0], twins.ours.model.nets[0][0].weight)]
    del twins
    gc.collect(), gc.collect()
    assert [one() for one in alive] == [None, None]


OPTIMIZERS = [
    (optim.Adam, {"lr": 0.01, "eps": 1e-3}),
    (optim.Adam, {"lr": 0.01, "eps": 1e-3, "amsgrad": True, "foreach": True}),
    (optim.AdamW, {"lr": 0.01, "eps": 1e-3, "maximize": True}),
    (optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.1}),
    (optim.SGD, {"lr": 0.01, "weight_decay": 0.1}),
    (optim.RMSprop, {"lr": 0.001, "eps": 1e-3, "centered": True}),
    (optim.Adagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}),
    (optim.RAdam, {"lr": 0.01, "eps": 1e-3}),
    (optim.Adadelta, {"lr": 0.1}),
    (optim.ASGD, {"lr": 0.01}),
]


class Drawn(Training):
    def __init__(self, model, inside, stock, **options):
        super().__init__(model, stock, **options)
        self.scheduler, self.inside = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99), inside
        self.average = copy.deepcopy(model)

    def step(self, x):
        result = super().step(x)
        if "scheduler" in self.inside:
            self.scheduler.step()
        if "average" in self.inside:
            for old, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
                old.data.mul_(0.9).add_(new.data, alpha=0.1)
        return result

    def state(self):
        return *super().state(), self.average.state_dict()


def state_of(training, i):
    return training.optimizer.state.get(next(training.model.nets[i].parameters()), {})


def replace_moments(training, i, x):
    for name, value in state_of(training, i).items():
        state_of(training, i)[name] = value * (1 if name == "step" else 1.5)


def set_option(training, name, value):
    training.optimizer.param_groups[0][name] = value


CHANGES = [
    lambda t, i, x: t.step(x),
    lambda t, i, x: t.optimizer.step(),
    lambda t, i, x: t.optimizer.zero_grad(set_to_none=bool(i)),
    lambda t, i, x: (t.optimizer.zero_grad(), score(t.model.nets[i](x[0])).div(100).backward(), t.optimizer.step()),
    lambda t, i, x: t.optimizer.load_state_dict(copy.deepcopy(t.optimizer.state_dict())),
    lambda t, i, x: type(t.optimizer) is optim.Adagrad or t.optimizer.state.clear(),
    lambda t, i, x: type(t.optimizer) is optim.Adagrad or state_of(t, i).clear(),
    lambda t, i, x: state_of(t, i).get("step", x.clone()).data.fill_(1),
    replace_moments,
    lambda t, i, x: set_option(t, "lr", 0.005 * i),
    lambda t, i, x: set_option(t, "weight_decay", 0.1 * i),
    lambda t, i, x: set_option(t, "maximize", bool(i)),
    lambda t, i, x: t.optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0]["params"][0].data.mul_(0.9)),
    lambda t, i, x: t.model.train(bool(i)),
    lambda t, i, x: t.model.nets[i].eval(),
    lambda t, i, x: t.model.nets[i].register_forward_hook(lambda module, args, y: y * 0.5),
    lambda t, i, x: t.model.nets[i].load_state_dict(t.model.nets[0].state_dict()),
    lambda t, i, x: setattr(next(t.model.nets[i].parameters()), "data", next(t.model.nets[i].parameters()).data * 0.5),
    lambda t, i, x: next(t.model.nets[i].parameters()).requires_grad_(False),
    lambda t, i, x: setattr(t.model.nets[i], "k", 2.0),
    lambda t, i, x: t.model.nets.insert(i, t.model.nets.pop(2)),
    lambda t, i, x: setattr(t, "clip", [None, 0.1, 5.0][i]),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPS", 24))))
def test_a_random_training(seed):
    random_training(seed)


def random_training(seed, capture=orc.capture, changes=4):
    chance, loops = random.Random(seed), [*FUSED.values(), *FUSED.values(), *(loop for loop, _ in UNFUSED.values())]
    torch.manual_seed(seed), random.seed(seed)
    stock, options = chance.choice(OPTIMIZERS)
    options = options | {"clip": chance.choice([None, 0.5]), "zero": chance.choice(["model", "optimizer"])}
    model = Model(chance.choice(list(MEMBERS.values())), chance.choice(loops))
    inside = [name for name in ("scheduler", "average") if chance.random() < 0.3]
    twins = Twins(model, kind=Drawn, capture=capture, inside=inside, stock=stock, **options).run(
        chance.choice([1, 2, 8, 8])
    )
    for _ in range(changes):
        change, i, x, loop = (
            chance.choice([*CHANGES, None, None]),
            chance.randrange(M),
            rand(M, 5, 4),
            chance.choice(loops),
        )
        for training in twins.both:
            torch.manual_seed(seed)  # a change may draw
            change(training, i, x) if change else setattr(training.model, "run", loop)
        twins.run(chance.choice([1, 2, 7]))
    twins.check()


def test_a_frozen_member_does_not_keep_the_others_from_fusing():
    model = Model(MEMBERS["own"], FUSED["one input"])
    model.nets[1].requires_grad_(False)
    twins = Twins(model).run(9).check()
    assert twins.step.recorded
    assert ": fused" in twins.report


@pytest.mark.slow
def test_a_loop_is_fused_on_a_machine_where_the_kernel_has_yet_to_be_built(tmp_path):
    program = """
import torch
from torch import nn
import orchestrator as orc

nets = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(8))
optimizer = torch.optim.Adam(nets.parameters())

@orc.capture(require=True)
def step(x):
    optimizer.zero_grad()
    torch.stack([net(x) for net in nets]).square().mean().backward()
    optimizer.step()

for _ in range(7):
    step(torch.randn(4, 16))
print(step.recorded, orc.explain(nets))
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True, timeout=200)
    assert printed.startswith("True")
    assert "members 0-7: fused" in printed


def test_another_thread_may_evaluate_a_member_while_the_step_trains():
    """Replays must not make a stack's first weight look edited, or a backward raises after that thread's read."""
    nets = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)) for _ in range(4))
    optimizer, x, done = optim.Adam(nets.parameters()), torch.randn(5, 4), threading.Event()

    @orc.capture
    def step(x):
        optimizer.zero_grad()
        torch.stack([net(x) for net in nets]).square().mean().backward()
        optimizer.step()

    @torch.no_grad()
    def evaluate():
        while not done.wait(0.001):
            nets[0](x)

    (thread := threading.Thread(target=evaluate)).start()
    try:
        for _ in range(200):
            step(x)
    finally:
        done.set()
        thread.join()
    assert len({net[0].weight._version for net in nets}) == 1
