"""Functions that are written for one model, and that run batched with the loop's results."""

import copy
import dataclasses
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, ZOO, Own, mlp, rand, score
from populations import Agent, M, Population, batch, trained, update
from torch import nn, optim
from torch.distributions import Categorical
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.batching import checked_call
from orchestrator.kernels.function import ChainKernel
from orchestrator.optim.formulas import FORMULAS

STEPS, HALF = {"update": update}, np.array(0.5)


def step(function):
    STEPS[function.__name__] = function
    return function


@step
def clipped(agent, optimizer, x, y):
    agent.zero_grad()
    agent.loss(x, y).backward()
    norm = nn.utils.clip_grad_norm_(agent.parameters(), 0.1)
    nn.utils.clip_grad_value_(agent.actor.parameters(), 0.001)
    optimizer.step()
    return {"norm": norm, "own": orc.clip_grad_norm_(agent, 0.01), "none": None}


@step
def by_hand(agent, optimizer, x, y):
    parameters = list(agent.parameters())
    assert all(isinstance(p, nn.Parameter) and p.requires_grad and p.is_leaf for p in parameters)
    for parameter, grad in zip(parameters, torch.autograd.grad(agent.loss(x, y), parameters)):
        parameter.data.add_(grad, alpha=-0.01)
        parameter.grad = grad * agent.gamma
    optimizer.step()
    with torch.no_grad():
        agent.seen += y.sum()


@step
def accumulated(agent, optimizer, x, y):
    optimizer.zero_grad(set_to_none=False)
    total = torch.zeros((), dtype=x.dtype, device=x.device)
    for part in range(2):
        loss = agent.loss(x[part::2], y[part::2])
        loss.backward()
        total += loss.detach()
    optimizer.step()
    return total


@step
def stepping_first(agent, optimizer, x, y):
    optimizer.step()
    optimizer.zero_grad()
    agent.value(x).square().sum().backward()  # the actor gets none
    assert agent.log_alpha.grad is None


@step
def keeping_gradients(agent, optimizer, x, y):
    optimizer.zero_grad()
    agent.loss(x, y).backward()
    first = [p.grad for p in agent.parameters()]
    optimizer.step()
    first[0].mul_(2)
    optimizer.step()
    optimizer.zero_grad()
    agent.loss(-x, y).backward()
    for parameter, grad in zip(agent.parameters(), first):
        parameter.grad -= grad
    optimizer.step()


@step
def penalised(agent, optimizer, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(agent.actor(x).sum() + agent.value(x).sum(), x, create_graph=True)
    optimizer.zero_grad()
    (slope.square().sum() + sum(p.square().sum() for p in agent.parameters())).backward()
    optimizer.step()
    return x.grad


@step
def inner_step(agent, optimizer, x, y):
    named = dict(agent.critic.named_parameters())
    grads = torch.autograd.grad(F.mse_loss(agent.value(x), y), list(named.values()), create_graph=True)
    moved = {name: p - 0.1 * grad for (name, p), grad in zip(named.items(), grads)}
    optimizer.zero_grad()
    torch.func.functional_call(agent.critic, moved, (x,)).square().sum().backward()
    optimizer.step()


@step
def frozen_for_a_while(agent, optimizer, x, y):
    optimizer.zero_grad()
    agent.critic.requires_grad_(False)
    agent.value(F.pad(agent.actor(x), (0, 1))).sum().backward()
    agent.critic.requires_grad_(True)
    optimizer.step()


@step
def with_closure(agent, optimizer, x, y):
    def closure():
        optimizer.zero_grad()
        loss = agent.loss(x, y)
        loss.backward(torch.full_like(loss, 2), inputs=list(agent.critic.parameters()))
        return loss.detach()

    return optimizer.step(closure)


@step
def own_optimizer(agent, _, x, y):
    optimizer = optim.SGD(agent.to(x.device).parameters(), lr=0.01, momentum=0.5, weight_decay=0.1)
    return [update(agent, optimizer, x, y) for _ in range(2)]


@step
def everyday_idioms(agent, optimizer, x, y):
    penalty, shift = torch.tensor(0.0, dtype=x.dtype, device=x.device), torch.zeros(4).to(x).clone().requires_grad_()
    for parameter in agent.parameters():
        penalty += parameter.norm()
    agent.zero_grad()
    (agent.loss(x + shift, y) + penalty * torch.from_numpy(HALF).to(x)).backward()
    for parameter in agent.parameters():
        parameter.data -= 0.01 * parameter.grad
    agent.log_alpha.grad = linked = torch.zeros((), dtype=x.dtype, device=x.device)
    linked += 1
    optimizer.step()
    return shift.grad, agent.actor(x).detach().max(1)


@step
def one_chain_twice(agent, optimizer, x, y):
    optimizer.zero_grad()
    (agent.loss(x, y) + agent.loss(-x, y) + agent.critic[0].weight.sum()).backward()
    optimizer.step()


@step
def starting_afresh(agent, optimizer, x, y):
    optimizer.reset() if hasattr(type(optimizer), "reset") else optimizer.state.clear()
    return update(agent, optimizer, x, y) + update(agent, optimizer, -x, y)


@step
def editing_arguments(agent, optimizer, x, y):
    y -= y.mean()
    x[0] = 1
    return update(agent, optimizer, x, y)


@step
def validated(agent, optimizer, x, y):
    policy = Categorical(logits=agent.actor(x))
    optimizer.zero_grad()
    (policy.log_prob((y > 0).long()).sum() + policy.entropy().sum()).backward()
    optimizer.step()


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "recorded"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step(name, capture, device):
    batched = trained(STEPS[name], capture=capture, device=device, calls=9 if capture else 6)
    assert batched.fused and batched.reason is None, batched.reason
    assert not capture or batched.recorded


@pytest.mark.parametrize("name", ["clipped", "penalised", "inner_step"])
def test_a_step_without_the_compiled_kernel(name, no_compiler):
    assert trained(STEPS[name]).fused


@pytest.mark.parametrize("kind", FORMULAS)
def test_each_elementwise_optimiser_with_its_own_rate(kind):
    assert trained(update, kind=kind, lr=orc.per_member([0.01, 0.002, 0]), weight_decay=0.1).fused


@pytest.mark.parametrize("name", ZOO)
def test_layers(name):
    make, inputs = ZOO[name]

    def function(member, optimizer, given):
        args, keywords = given if isinstance(given[0], tuple) else (given, {})
        optimizer.zero_grad()
        score(member(*args, **keywords)).backward()
        optimizer.step()

    def arguments():
        return [
            trees.map_tensors(
                lambda t: torch.stack([t.detach() * (1 + i * t.is_floating_point()) for i in range(M)]), inputs()
            )
        ]

    batched = trained(function, make=make, arguments=arguments, calls=3)
    assert batched.fused, batched.reason


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "recorded"])
def test_several_optimisers_and_a_target_network(capture, device):
    def function(agent, target, optimizers, x, y, tau):
        with torch.no_grad():
            goal = y + agent.gamma * target.value(x)
        losses = F.mse_loss(agent.value(x), goal), agent.actor(x).exp().mean(), agent.log_alpha**2
        for optimizer, loss in zip(optimizers, losses):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for old, new in zip(target.critic.parameters(), agent.critic.parameters()):
            old.data.copy_(tau * new.data + (1 - tau) * old.data)
        orc.lerp_(target.actor, agent.actor, tau)

    population = Population(device)
    agents, targets = population.members(), population.members(lambda: Agent().requires_grad_(False))
    picks = lambda a: a.critic.parameters(), lambda a: a.actor.parameters(), lambda a: [a.log_alpha]
    optimizers = [population.optimizer(agents, pick=pick) for pick in picks]
    population.twins[id(optimizers)] = list(zip(*(population.twins[id(one)] for one in optimizers)))
    batched = orc.capture(orc.for_each(function)) if capture else orc.for_each(function)
    for _ in range(9):
        population.run(function, batched, agents, targets, optimizers, *batch(), orc.per_member([0.1, 0.5, 1]))
    population.check()
    assert batched.fused and batched.reason is None, batched.reason


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "recorded"])
def test_containers_that_are_grouped_differently_are_clipped_together(capture, device):
    def function(actor, critic, optimizer, x, clip):
        optimizer.zero_grad()
        critic(actor(x)).square().sum().backward()
        norm = nn.utils.clip_grad_norm_([*actor.parameters(), *critic.parameters()], clip)
        optimizer.step()
        return norm

    population = Population(device)
    actors = population.members([mlp(4, width, 3) for width in (5, 6, 5, 5, 7, 8, 5, 6)])
    critics = population.members([mlp(3, 4, 1, activation=nn.Tanh if i % 4 == 3 else nn.ReLU) for i in range(8)])
    actors(rand(8, 5, 4).to(device))  # by itself, the container pads these into one group
    optimizer, batched = population.optimizer(actors, critics), orc.for_each(function)
    batched = orc.capture(batched) if capture else batched
    for _ in range(9):
        clips = orc.per_member([0.01 * (i + 1) for i in range(8)])
        population.run(function, batched, actors, critics, optimizer, rand(8, 5, 4), clips)
    population.check()
    assert batched.fused and batched.reason is None, batched.reason


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "recorded"])
def test_batch_norm_between_training_and_evaluation(capture, device):
    def train(net, optimizer, x):
        net.train()
        optimizer.zero_grad()
        score(net(x)).backward()
        optimizer.step()

    @torch.no_grad()
    def evaluate(net, x):
        net.eval()
        return net(x).argmax(1), net(x)

    population = Population(device)
    nets = population.members(lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))
    optimizer, both = population.optimizer(nets), [orc.for_each(train), orc.for_each(evaluate)]
    both = list(map(orc.capture, both)) if capture else both
    for _ in range(9):
        population.run(train, both[0], nets, optimizer, rand(M, 6, 4))
        population.run(evaluate, both[1], nets, rand(M, 6, 4))
    population.check()
    assert [one.reason for one in both] == [None, None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_choosing_actions(mode):
    def act(agent, x):
        return agent.actor(x).argmax(-1), agent.value(x).detach()

    population, batched = Population(), orc.for_each(act)
    agents = population.members()
    optimizer = population.optimizer(agents)
    for _ in range(3):
        with mode():
            population.run(act, batched, agents, rand(M, 4))
        population.run(update, orc.for_each(update), agents, optimizer, *batch())
    population.check()
    assert batched.fused, batched.reason


def test_a_shared_teacher_that_is_not_frozen():
    teacher = Agent()

    def function(agent, optimizer, x, y):
        with torch.no_grad():
            y = y + teacher.value(x)
        return update(agent, optimizer, x, y + teacher.log_alpha.detach())

    assert trained(function, capture=True, calls=8).recorded


def test_a_result_can_be_differentiated_outside():
    def function(agent, optimizer, x, y):
        update(agent, optimizer, x, y)
        return agent.loss(x, y)

    population, batched = Population(), orc.for_each(function)
    agents = population.members()
    optimizer = population.optimizer(agents)
    for _ in range(6):
        x, y = batch()
        batched(agents, optimizer, x, y).sum().backward()
        optimizer.step()
        population.loop(function, agents, optimizer, x, y).sum().backward()
        for one in population.twins[id(optimizer)]:
            one.step()
    population.check()
    assert batched.fused


def test_a_backward_through_weights_that_were_stepped_raises_as_in_the_loop():
    @orc.for_each
    def function(agent, optimizer, x, y):
        stale = agent.loss(x, y)
        update(agent, optimizer, x, y)
        stale.backward()

    agents = orc.Split([Agent() for _ in range(M)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        function(agents, orc.optimizer(agents, optim.Adam), *batch())


def test_numbers_for_each_member_act_as_python_numbers():
    @orc.for_each
    def function(net, x, a, n):
        assert isinstance(a, float) and isinstance(n, int) and a > 0
        y = net(x)
        scalar = a * y.sum() + (1 - a) ** n / 2
        return (
            scalar,
            y.clamp(-a, 0.3),
            y.add(y, alpha=-a),
            torch.tensor(a),
            (y.lerp(-y, a), F.leaky_relu(y, a), F.huber_loss(y, -y, delta=a), torch.tensor([a, n])),
            a * 2,
            n,
            "text",
            1.5,
        )

    nets, x = orc.Split([nn.Linear(4, 3) for _ in range(M)]), torch.randn(M, 5, 4)
    arguments = nets, x, orc.per_member([0.1, 0.2, 0.4]), orc.per_member([1, 2, 3])
    ours = function(*arguments)
    assert function.fused, function.reason
    nets.execution = "loop"
    theirs = function(*arguments)
    assert ours[7] == theirs[7] == ["text"] * M and ours[0].dtype == torch.float32
    assert_close(ours[:7] + ours[8:], theirs[:7] + theirs[8:])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


@pytest.mark.parametrize("execution", ["auto", "loop"])
def test_axes_keywords_dataclasses_and_methods(execution):
    class Trainer:
        shift = 2

        @orc.for_each(in_dims=(0, 1, None, 0))
        def run(self, net, columns, shared, batch=None):
            return Batch(net(columns + shared + batch.x) * batch.scale + self.shift, 1)

    nets = orc.Split({name: mlp() for name in "abc"}, execution=execution)
    columns, shared, own = rand(5, M, 4), rand(4), rand(M, 5, 4)
    result = Trainer().run(nets, columns, batch=Batch(own, 3), shared=shared)
    expected = [net(columns[:, i] + shared + own[i]) * 3 + 2 for i, net in enumerate(nets)]
    assert_close((result.x, result.scale), (torch.stack(expected), torch.ones(M, dtype=torch.int64)), **TIGHT)
    assert Trainer.run.fused == (execution == "auto")


def test_a_scheduler_outside_is_followed_by_a_recorded_step(recwarn):
    population, batched = Population(), orc.capture(orc.for_each(update))
    agents = population.members()
    optimizer = population.optimizer(agents, lr=orc.per_member([0.01, 0.02, 0.03]), eps=1e-3)
    schedulers = [optim.lr_scheduler.StepLR(one, 2) for one in (optimizer, *population.twins[id(optimizer)])]
    for _ in range(8):
        population.run(update, batched, agents, optimizer, *batch())
        for scheduler in schedulers:
            scheduler.step()
    population.check()
    assert batched.recorded and not recwarn.list


def test_a_member_that_diverges_harms_no_other():
    population, batched = Population(), orc.for_each(clipped)
    agents = population.members()
    optimizer = population.optimizer(agents)
    for _ in range(5):
        x, y = batch()
        y[0, 0] = torch.nan
        batched(agents, optimizer, x, y), population.loop(clipped, agents, optimizer, x, y)
    assert batched.fused and agents[0].log_alpha.isnan()
    for i in (1, 2):
        assert_close(agents[i].state_dict(), population.twins[id(agents)][i].state_dict(), **TIGHT)


def test_the_chains_inside_a_member_go_to_kernels(monkeypatch, device):
    def forward(self, x):
        return self.b(F.relu(self.a(x)))

    def make():
        return Own(lambda s, x: s.actor(x) * s.critic(x), actor=mlp(), critic=Own(forward, a=mlp(4, 5), b=mlp(5, 1)))

    def spy(kernel, x, layout, columns, room, *, seen=(seen := set()), real=ChainKernel.on_columns):
        seen.add((kernel.description, len(columns)))
        return real(kernel, x, layout, columns, room)

    monkeypatch.setattr(ChainKernel, "on_columns", spy)
    nets, x = orc.Split([make() for _ in range(M)]).float().to(device), torch.randn(M, 5, 4, device=device)
    function = orc.for_each(lambda net, x: net(x))
    assert_close(function(nets, x), torch.stack([net(own) for net, own in zip(nets, x)]))
    assert function.fused, function.reason
    alone = orc.explain(orc.Split([mlp() for _ in range(M)]).float().to(device), x).containers[0].groups[0].reason
    assert seen == {(alone, 4)}


def test_only_a_call_that_differs_is_watched(monkeypatch):
    attempts, real = [], checked_call.attempt
    monkeypatch.setattr(checked_call, "attempt", lambda *args, **kwargs: attempts.append(1) or real(*args, **kwargs))
    assert trained(clipped, calls=20).fused and len(attempts) <= 3


def test_explain_knows_how_they_ran():
    agents = orc.Split([Agent() for _ in range(M)])
    orc.for_each(update)(agents, orc.optimizer(agents, optim.Adam), *batch())
    orc.for_each(lambda agent: agent.log_alpha.item())(agents)
    assert str(orc.explain(agents)).splitlines()[1:] == [
        "  members 0-2: loop (it ran under orc.for_each, whose `reason` says why)",
        "  members 0-2, in earlier calls: fused (a whole step under orc.for_each)",
    ]


def test_threads_take_turns():
    agents, act = orc.Split([Agent() for _ in range(M)]), orc.for_each(lambda agent, x: agent.value(x).detach())
    inputs = [rand(M, 1 + n % 3, 4) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: act(agents, x), inputs))
    assert_close(found, [torch.stack([a.value(own) for a, own in zip(agents, x)]) for x in inputs], **TIGHT)


def test_members_can_be_copied_pickled_and_freed_afterwards():
    agents, batched = orc.Split([Agent() for _ in range(M)]), orc.for_each(update)
    optimizer = orc.optimizer(agents, optim.Adam)
    for _ in range(5):
        batched(agents, optimizer, *batch())
    for twin in (copy.deepcopy(agents), pickle.loads(pickle.dumps(agents))):
        assert_close(twin.state_dict(), agents.state_dict())
    stack = weakref.ref(agents.stacks()[0])
    del agents, optimizer, batched
    gc.collect(), gc.collect()
    assert stack() is None


def split(size=M):
    return orc.Split([nn.Linear(4, 3) for _ in range(size)])


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (lambda a: (a, split(2)), {}, "`first` has 3 members, and the argument `second` has 2 members"),
        (lambda a: (a, rand(5, 4)), {}, r"`second` has shape \(5, 4\). It needs 3 entries on axis 0, or None"),
        (lambda a: (a, {"x": rand(())}), {}, r"`second` has shape \(\)"),
        (lambda a: (a, orc.per_member([1, 2])), {}, "`second` has 2 values"),
        (lambda a: (a, orc.optimizer(split(), optim.Adam)), {}, "`second` has parameters that belong to no member"),
        (lambda a: (a, optim.Adam(a.parameters())), {}, "`second` is a stock Adam"),
        (lambda a: (list(a), rand(3)), {}, "needs an orc.Split or an orc.Ensemble"),
        (lambda a: (split(0), None), {}, "has 0 members"),
        (lambda a: (a, None), {"in_dims": (0,)}, "has 1 entries, but the call has 2 arguments"),
        (lambda a: (a, None), {"in_dims": "x"}, "must be an axis"),
        (lambda a: (a, None), {"seeds": [1, 2]}, "seeds has 2 entries, but there are 3 members"),
        (lambda a: (a, None), {"seeds": 7}, "an integer or a torch.Generator for each member"),
    ],
)
def test_bad_input_names_the_argument(arguments, options, words):
    with pytest.raises(orc.OrchestratorError, match=words):
        orc.for_each(lambda first, second: pytest.fail("it was called"), **options)(*arguments(split()))


def test_a_module_that_is_first_imported_in_the_function_runs_once_and_whole(tmp_path, monkeypatch, capsys):
    (tmp_path / "imported_late.py").write_text("print('imported')\nexec('SCALE = 2')")
    monkeypatch.syspath_prepend(tmp_path)

    def scaled(net, x, talk):
        import imported_late

        if talk:
            print("called")
        return net(x) * imported_late.SCALE

    nets, x = orc.Split([mlp() for _ in range(M)]), rand(M, 5, 4)
    for talk in (False, True):
        function = orc.for_each(scaled)
        assert_close(function(nets, x, talk), 2 * nets(x))
        assert function.fused is not talk, function.reason
        assert capsys.readouterr().out.split() == ["imported"] + ["called"] * M * talk
        del sys.modules["imported_late"]
