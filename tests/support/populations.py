"""Members with their optimisers twice over: for `orc.for_each`, and for the plain loop that it stands for."""

import copy

import torch
import torch.nn.functional as F
from helpers import TIGHT, grads, mlp, rand
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.base import trees
from orchestrator.optim.groups import PerMember

M = 3


class Agent(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.actor, self.critic = mlp(4, width, 3, activation=nn.Tanh), mlp(4, width, width, 1)
        self.log_alpha = nn.Parameter(rand(()))
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))
        self.gamma = 0.9

    def value(self, x):
        return self.critic(x).squeeze(-1)

    def loss(self, x, y):
        return F.mse_loss(self.value(x), y) + self.actor(x).log_softmax(-1)[:, 0].mean() * self.log_alpha


def update(agent, optimizer, x, y):
    loss = agent.loss(x, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def batch(size=M, device="cpu"):
    return rand(size, 5, 4).to(device), rand(size, 5).to(device)


class Population:
    """`run` calls a function both ways. Its own containers and optimisers among the arguments are exchanged."""

    def __init__(self, device="cpu"):
        self.device, self.twins, self.containers, self.optimizers = device, {}, [], []

    def members(self, make=Agent, size=M):
        made = [make() for _ in range(size)] if callable(make) else make
        container = orc.Split(made).double().to(self.device)
        self.twins[id(container)] = copy.deepcopy(list(container))
        self.containers.append(container)
        return container

    def optimizer(self, *containers, kind=optim.Adam, pick=nn.Module.parameters, **options):
        options = options or {"lr": 1e-2, "eps": 1e-3}
        model = containers[0] if len(containers) == 1 else nn.ModuleList(containers)
        ours = orc.optimizer(model, kind, params=[p for c in containers for m in c for p in pick(m)], **options)
        self.twins[id(ours)] = [
            kind(
                [p for member in members for p in pick(member)],
                **{name: v.values[i] if isinstance(v, PerMember) else v for name, v in options.items()},
            )
            for i, members in enumerate(zip(*(self.twins[id(container)] for container in containers)))
        ]
        self.optimizers.append(ours)
        return ours

    def loop(self, function, *args):
        def own(argument, i):
            if id(argument) in self.twins:
                return self.twins[id(argument)][i]
            if isinstance(argument, PerMember):
                return argument.values[i]
            return trees.map_tensors(lambda tensor: tensor[i], argument)

        results = [function(*(own(argument, i) for argument in args)) for i in range(len(self.containers[0]))]
        return trees.combine(torch.stack, results)

    def run(self, function, batched, *args):
        args = [a if id(a) in self.twins else trees.map_tensors(lambda t: t.to(self.device), a) for a in args]
        copies = [a if id(a) in self.twins else trees.map_tensors(torch.clone, a) for a in args]
        ours, theirs = batched(*args), self.loop(function, *copies)
        assert_close((ours, trees.tensors(args)), (theirs, trees.tensors(copies)), **TIGHT)
        return ours

    def check(self):
        """Weights, buffers, modes, gradients and the optimisers' state."""
        counterpart = {}
        for container in self.containers:
            for member, twin in zip(container, self.twins[id(container)]):
                assert_close((member.state_dict(), grads(member)), (twin.state_dict(), grads(twin)), **TIGHT)
                assert [one.training for one in member.modules()] == [one.training for one in twin.modules()]
                counterpart |= zip(twin.parameters(), member.parameters())
        for ours in self.optimizers:
            theirs = {counterpart[p]: s for one in self.twins[id(ours)] for p, s in one.state.items() if s}
            assert {id(p) for p, state in ours.state.items() if state} == set(map(id, theirs))
            for parameter, state in theirs.items():
                assert_close(ours.state[parameter], state, check_device=False, check_dtype=False, rtol=1e-6, atol=1e-9)


def trained(function, *, make=Agent, arguments=batch, calls=6, capture=False, device="cpu", size=M, **options):
    """`function(member, optimizer, *arguments())`, compared with the loop. Returns what `orc.for_each` made."""
    population, batched = Population(device), orc.for_each(function)
    members = population.members(make, size)
    optimizer = population.optimizer(members, **options)
    batched = orc.capture(batched) if capture else batched
    for _ in range(calls):
        population.run(function, batched, members, optimizer, *arguments())
    population.check()
    return batched
