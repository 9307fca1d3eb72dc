"""Functions that cannot be batched. Each gives the loop's result, and says why."""

import collections
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TIGHT, Own, mlp, rand
from populations import Agent, M, Population, batch, trained, update
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc
from orchestrator.kernels import rules


def after_the_step(action):
    """So that there is a step to take back."""

    def function(agent, optimizer, x, y):
        loss = update(agent, optimizer, x, y)
        with torch.no_grad():
            agent.seen += 1
            y += 1
        return loss + action(agent, optimizer, loss)

    return function


def counting(agent, *_):
    agent.gamma *= 0.5
    return agent.gamma


def annealing(agent, optimizer, _):
    optimizer.param_groups[0]["lr"] *= 0.5
    return 0


def swallowing(agent, optimizer, loss):
    try:
        return loss.item()
    except Exception:
        return -1


def replacing_a_buffer(agent, optimizer, loss):
    agent.seen = agent.seen + loss
    return 0


def replacing_data(agent, *_):
    agent.log_alpha.data = agent.log_alpha.data / 2
    return 0


def freezing(agent, *_):
    agent.actor.requires_grad_(False)
    return 0


def optimising_a_latent(agent, *_):
    with torch.enable_grad():
        latent = nn.Parameter(agent.actor[0].weight.detach().clone())
        agent.value(latent).sum().backward()
    return latent.grad.sum()


ACTIONS = {
    "Parameter": (optimising_a_latent, "makes a Parameter"),
    "branch": (lambda agent, optimizer, loss: 1 if loss > 1 else 2, "data-dependent"),
    "mask": (lambda agent, optimizer, loss: loss[loss > 1].sum(), "data-dependent"),
    "swallowing": (swallowing, "data-dependent"),
    "text": (lambda agent, optimizer, loss: len(f"{loss:.3f}"), "into text"),
    "attribute": (counting, "`gamma`"),
    "options": (annealing, "`param_groups` of an optimiser"),
    "state": (lambda agent, optimizer, loss: len(optimizer.state), "`state` of an optimiser"),
    "buffer": (replacing_a_buffer, "assigns to one of its parameters or buffers"),
    "data": (replacing_data, "assigns to `.data`"),
}


@pytest.mark.parametrize("capture", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("name", ACTIONS)
def test_what_needs_one_member(name, capture, device):
    batched = trained(after_the_step(ACTIONS[name][0]), capture=capture, device=device)
    assert not batched.fused and ACTIONS[name][1] in batched.reason, batched.reason


def test_freezing_for_good_is_batched_from_the_second_call():
    assert trained(after_the_step(freezing)).fused


def test_a_reason_has_the_users_line():
    reason = trained(after_the_step(swallowing), calls=1).reason
    assert f"{__file__}:{swallowing.__code__.co_firstlineno + 2}" in reason


COUNT = 0


def effects():
    """Each changes something outside the call, and gives a number that depends on how often it has."""
    global COUNT
    COUNT, count, items, table, queue = 0, 0, [], collections.Counter(), collections.deque(maxlen=4)
    space, array, numbers = types.SimpleNamespace(n=0), np.zeros(1), iter(range(999))
    tensor, plain, generator = torch.zeros(()), random.Random(0), torch.Generator().manual_seed(0)
    random.seed(0), np.random.seed(0)

    class Counter:
        shared = 0

        def __init__(self):
            self.n = 0

    def closure():
        nonlocal count
        count += 1
        return count

    def module():
        global COUNT
        COUNT += 1
        return COUNT

    def attribute(owner, name):
        return lambda: setattr(owner, name, getattr(owner, name, 0) + 1) or getattr(owner, name)

    return {
        "closure": closure,
        "global": module,
        "list": lambda: items.append(1) or len(items),
        "dict": lambda: table.update("a") or table["a"],
        "deque": lambda: queue.append(sum(queue) + 1) or sum(queue),
        "namespace": attribute(space, "n"),
        "object": attribute(Counter(), "n"),
        "new attribute": attribute(Counter(), "other"),
        "class": attribute(Counter, "shared"),
        "array": lambda: float(np.add(array, 1, out=array)[0]),
        "iterator": lambda: next(numbers),
        "tensor": lambda: tensor.add_(1).clone(),
        "view of a tensor": lambda: tensor[None].add_(1).sum(),
        "random": random.random,
        "own random": plain.random,
        "numpy": lambda: np.random.rand(),
        "generator": lambda: torch.rand((), generator=generator),
        "seeding": lambda: torch.manual_seed(3) and torch.rand(()),
    }


@pytest.mark.parametrize("name", effects())
@pytest.mark.parametrize("first", [0, 4], ids=["at once", "later"])
def test_side_effects_happen_once_for_each_member(name, first):
    found = []
    for batching in (True, False):
        torch.manual_seed(0)
        population, effect = Population(), effects()[name]
        agents = population.members()
        optimizer, batches = population.optimizer(agents), [batch() for _ in range(8)]

        def function(agent, optimizer, x, y, number, effect=effect):
            loss = update(agent, optimizer, x, y)
            return loss + effect() if number >= first else loss

        batched = orc.for_each(function)
        run = batched if batching else lambda *args, loop=population.loop, own=function: loop(own, *args)
        found.append([run(agents, optimizer, *own, n) for n, own in enumerate(batches)])
        assert not batched.fused and batched.reason
    assert_close(*found, **TIGHT)


def test_the_type_of_a_per_member_value_and_a_reset_in_the_loop():
    def function(agent, optimizer, x, y, number):
        if type(number) is float:
            optimizer.reset() if hasattr(optimizer, "reset") else optimizer.state.clear()
        return update(agent, optimizer, x, y)

    assert "calls `type`" in trained(function, arguments=lambda: (*batch(), orc.per_member([0.1, 1, 0.3]))).reason


def test_printing_and_files(capsys, tmp_path):
    @orc.for_each
    def function(net, name):
        print(name)
        with open(tmp_path / "log", "a") as file:
            file.write(name)

    function(orc.Split([mlp() for _ in range(M)]), "a")
    assert capsys.readouterr().out == "a\n" * M and (tmp_path / "log").read_text() == "aaa"
    assert "print" in function.reason


def test_a_list_among_the_arguments_is_the_callers_own():
    history, function = [], orc.for_each(lambda net, history: history.append(len(history)))
    function(orc.Split([mlp() for _ in range(M)]), history)
    assert history == [0, 1, 2] and "changes the contents of an argument at" in function.reason


@pytest.mark.parametrize("decider", ["setting", "tensor", "gradient"])
def test_a_path_that_is_first_taken_later(decider):
    settings, flag, log = types.SimpleNamespace(verbose=False), torch.zeros(()), []
    decide = {
        "setting": lambda agent: settings.verbose,
        "tensor": lambda agent: flag > 0,
        "gradient": lambda agent: agent.log_alpha.grad is None,
    }[decider]

    @orc.for_each
    def function(agent, optimizer, x, y):
        if decide(agent):
            log.append(1)
        return update(agent, optimizer, x, y)

    agents = orc.Split([Agent() for _ in range(M)])
    optimizer = orc.optimizer(agents, optim.Adam)
    for _ in range(6):
        function(agents, optimizer, *batch())
    assert function.fused
    log.clear(), flag.add_(1), optimizer.zero_grad()
    settings.verbose = True
    function(agents, optimizer, *batch())
    assert len(log) == M


def test_logging_now_and_then_costs_only_those_calls():
    def function(agent, optimizer, x, y, number):
        loss = update(agent, optimizer, x, y)
        return loss * loss.item() if number % 3 == 0 else loss

    population, batched, fused = Population(), orc.for_each(function), []
    agents = population.members()
    optimizer = population.optimizer(agents)
    for number in range(9):
        population.run(function, batched, agents, optimizer, *batch(), number)
        fused.append(batched.fused)
    population.check()
    assert fused == [False, True, True] * 3


def test_a_function_that_needs_a_check_at_every_call_goes_to_the_loop():
    shared = torch.ones(())
    function = orc.for_each(lambda net, x: net(x) * (2 if shared > 0 else 3))
    nets, x = orc.Split([mlp() for _ in range(M)]), rand(M, 5, 4)
    fused = []
    for _ in range(40):
        assert_close(function(nets, x), 2 * nets(x), **TIGHT)
        fused.append(function.fused)
    assert all(fused[:16]) and sum(fused[16:]) < 6
    assert "a check at every call" in function.reason and "test_for_each_loop.py:" in function.reason


REACHING = {
    "a member": lambda agents, optimizer: (
        lambda agent, x: agent.log_alpha.data.lerp_(agents[0].log_alpha.data + 1, 0.5)
    ),
    "a view": lambda agents, _: lambda agent, x, w=agents[0].state_dict()["seen"]: agent.seen.add_(w + 1),  # noqa: B008
    "identity": lambda agents, _: lambda agent, x: x * (agent is agents[1]),
    "the optimiser": lambda agents, optimizer: lambda agent, x: update(agent, optimizer, x, x[:, 0]),
    "clipping": lambda agents, _: lambda agent, x: agent.value(x).sum().backward() or orc.clip_grad_norm_(agents, 1),
}


@pytest.mark.parametrize("name", REACHING)
def test_members_that_are_reached_from_outside(name):
    found = []
    for execution in ("auto", "loop"):
        torch.manual_seed(0)
        agents = orc.Split([Agent() for _ in range(M)], execution=execution)
        agents.whole_groups()
        function = orc.for_each(REACHING[name](agents, orc.optimizer(agents, optim.SGD, lr=0.1)))
        found.append(([function(agents, rand(M, 5, 4)) for _ in range(3)], agents.state_dict()))
        assert not function.fused
    assert_close(*found, **TIGHT)


@pytest.mark.parametrize("stepped", [False, True])
def test_a_shared_head_gets_every_members_gradient_in_turn(stepped):
    found = []
    for execution in ("auto", "loop"):
        torch.manual_seed(0)
        nets, head = orc.Split([mlp() for _ in range(M)], execution=execution), mlp(3, 1)
        optimizer = optim.SGD(head.parameters(), 0.1)

        @orc.for_each
        def function(net, x, head=head, optimizer=optimizer):
            if stepped:
                optimizer.step()
            head(net(x)).sum().backward()

        function(nets, rand(M, 5, 4)), function(nets, rand(M, 5, 4))
        found.append([(p, p.grad) for p in (*head.parameters(), *nets.parameters())])
        assert not function.fused
    assert_close(*found, **TIGHT)


def test_arguments_that_overlap_and_are_edited():
    def function(net, earlier, later):
        later += earlier

    rows = torch.ones(M + 1)
    batched = orc.for_each(function)
    batched(nets := orc.Split([mlp() for _ in range(M)]), torch.ones(M), torch.ones(M))
    batched(nets, rows[:-1], rows[1:])
    assert rows.tolist() == [1, 2, 3, 4]


def test_an_operator_that_is_wrong_when_batched_is_found_out(monkeypatch):
    """Without our rule, vmap gives every member but the first a gradient for its padding row."""

    def function(table, optimizer, indices):
        optimizer.zero_grad()
        F.embedding(indices, table.weight, padding_idx=0, scale_grad_by_freq=False).sin().sum().backward()
        optimizer.step()

    monkeypatch.delitem(rules._RULES, F.embedding)
    monkeypatch.setattr("orchestrator.batching.checked_call._CHECKED", {})
    batched = trained(function, make=lambda: nn.Embedding(3, 2), arguments=lambda: [torch.randint(3, (M, 9))])
    assert "calls embedding, whose batched result differs" in batched.reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda agents: agents[1].critic.register_forward_hook(lambda *args: args[2] * 2), "member 1 has a hook"),
        (lambda agents: setattr(agents, "execution", "loop") if hasattr(agents, "execution") else 0, "execution="),
    ],
)
def test_members_that_stop_being_batched(change, words):
    population, batched = Population(), orc.for_each(update)
    agents = population.members()
    optimizer = population.optimizer(agents)
    for call in range(8):
        if call == 5:
            change(agents), change(population.twins[id(agents)])
        population.run(update, batched, agents, optimizer, *batch())
    population.check()
    assert words in batched.reason


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Rprop])
def test_an_optimiser_that_is_not_elementwise(kind):
    assert "cannot step all members at once" in trained(update, kind=kind, lr=0.01).reason


def test_a_slice_of_a_container_steps_only_its_members():
    agents = orc.Split([Agent() for _ in range(4)])
    agents.whole_groups()
    before, function = [a.log_alpha.item() for a in agents], orc.for_each(lambda agent: agent.log_alpha.data.add_(1))
    function(agents[:2])
    assert [a.log_alpha.item() for a in agents] == pytest.approx([before[0] + 1, before[1] + 1, *before[2:]])


def test_an_error_is_the_loops_and_names_the_member():
    nets = orc.Split([Own(lambda s, x: s.a(x), a=nn.Embedding(3, 2)) for _ in range(M)])
    with pytest.raises(IndexError) as raised:
        orc.for_each(lambda net, x: net(x))(nets, torch.tensor([[0], [7], [1]]))
    assert raised.value.__notes__ == ["This was raised for member 1 under orc.for_each."]


def test_an_error_that_is_caught_is_caught_for_one_member():
    @orc.for_each
    def function(net, matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return matrix

    nets, matrices = orc.Split([mlp() for _ in range(M)]), torch.full((M, 1, 1), 4.0)
    function(nets, matrices), function(nets, matrices)
    matrices[1] = -4
    assert function(nets, matrices).flatten().tolist() == [2, -4, 2]


def test_options_that_differ_within_a_group_are_refused():
    nets = orc.Split([mlp() for _ in range(M)])
    function = orc.for_each(lambda net, optimizer, lr: optimizer.param_groups[0].update(lr=lr))
    with pytest.raises(orc.OrchestratorError, match=r"lr=orc.per_member"):
        function(nets, orc.optimizer(nets, optim.SGD), orc.per_member([1, 2, 3]))
    optimizer = orc.optimizer(nets, optim.SGD, lr=orc.per_member([0, 0, 0]))
    function(nets, optimizer, orc.per_member([1, 2, 3]))
    assert [group["lr"] for group in optimizer.param_groups] == [1, 2, 3]
