"""Random sequences of what people do in training loops, on a container and on the plain loop.

SEQUENCES=2000 runs the long version.
"""

import copy
import os
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import Headed, Own, grads, ids, looped, mlp, rand, score
from invariants import require_invariants
from torch import nn, optim
from torch.testing import assert_close

import orchestrator as orc

MEMBERS = [
    lambda i: mlp(),
    lambda i: mlp(4, 3 + i, 3, activation=nn.Tanh),
    lambda i: nn.Sequential(*mlp(4, 5), nn.LayerNorm(5), nn.CELU(), *mlp(5, 3)).double(),
    lambda i: nn.Sequential(*mlp(4, 5), Own(lambda s, x: x * s.mask, mask=torch.ones(5).double()), *mlp(5, 3)),
    lambda i: mlp(4, 6 + i % 2, 3),
]
KINDS = [
    (optim.Adam, {"lr": 0.01, "eps": 1e-2}),
    (optim.AdamW, {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.2}),
    (optim.SGD, {"lr": 0.002, "momentum": 0.8}),
    (optim.RMSprop, {"lr": 0.005, "eps": 1e-1}),
]


def start(seed, fused):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    make, size, routed = rng.choice(MEMBERS), rng.randint(4, 6), rng.random() < 0.35
    members = [make(i) for i in range(size)]
    model = Headed(orc.Routed(members) if routed else orc.Ensemble(members, merge="mean"))
    model = model if fused else looped(model)
    (kind, options), recorded, stock = rng.choice(KINDS), rng.random() < 0.5, rng.random() < 0.15
    ours = fused and not stock
    optimizer = orc.optimizer(model, kind, **options) if ours else kind(model.parameters(), **options)
    w = SimpleNamespace(model=model, optimizer=optimizer, routed=routed, size=size, fused=fused, kept=[], seen=[])
    w.average = copy.deepcopy(model)

    def step(*batch):
        optimizer.zero_grad()
        loss = score(model(*batch))
        loss.backward()
        clip(model, fused)
        optimizer.step()
        return loss.detach()

    w.step = orc.capture(step) if recorded and fused else step
    return w


def clip(model, fused):
    return orc.clip_grad_norm_(model, 5.0) if fused else nn.utils.clip_grad_norm_(model.parameters(), 5.0)


def batch(w, rows=7):
    return (rand(rows, 4), ids(rows, high=w.size))[: 1 + w.routed]


def loss_of(w):
    return score(w.model(*batch(w)))


def member(w, rng):
    return w.model.members[rng.randrange(w.size)]


def weight(w, rng):
    return rng.choice(list(member(w, rng).parameters()))


def trainable(w):
    return [p for p in w.model.parameters() if p.requires_grad]


def plain_steps(w, rng):
    return [w.step(*batch(w)) for _ in range(rng.choice([1, 2, 5, 8]))]


def accumulate(w, rng):
    w.optimizer.zero_grad(set_to_none=rng.random() < 0.7)
    for _ in range(2):
        loss_of(w).backward()
    clip(w.model, w.fused)
    w.optimizer.step()


def stock_helpers(w, rng):
    w.model.zero_grad()
    (loss_of(w) + sum(p.square().sum() for p in trainable(w)) * rng.randrange(2)).backward()
    norm = nn.utils.clip_grad_norm_(w.model.parameters(), 1.0)
    w.optimizer.step()
    return norm


def ask_autograd(w, rng):
    loss, second = loss_of(w), rng.random() < 0.4
    wanted = [p for p in trainable(w) if rng.random() < 0.5] + [w.model.head.weight]
    found = torch.autograd.grad(loss, wanted, allow_unused=True, create_graph=second)
    if second:
        w.optimizer.zero_grad()
        (loss + 0.01 * score(found)).backward()
    return found


def backward_to_some(w, rng):
    loss_of(w).backward(inputs=[*(p for p in member(w, rng).parameters() if p.requires_grad), w.model.head.bias])
    return grads(w.model)


def frozen_call(w, rng):
    was, (x, *labels) = trainable(w), batch(w)
    w.model.requires_grad_(False)
    loss = score(w.model(x.requires_grad_(), *labels))
    for parameter in was:
        parameter.requires_grad_(True)
    w.optimizer.zero_grad()
    (loss + loss_of(w)).backward()
    return x.grad, grads(w.model)


def freeze_members(w, rng):
    """Through the container's own method, at any point of a step."""
    members, (x, *labels) = w.model.members, batch(w)
    parts = [w.optimizer.zero_grad, lambda: losses.append(score(w.model(x.requires_grad_(), *labels)))]
    parts += [lambda: losses.pop().backward(), w.optimizer.step]
    losses, (start, end) = [], sorted(rng.choices(range(len(parts) + 1), k=2))
    parts.insert(end, lambda: members.requires_grad_(True))
    parts.insert(start, lambda: members.requires_grad_(False))
    for part in parts:
        part()
    return x.grad


def toggle(w, rng):
    parameter = weight(w, rng)
    parameter.requires_grad_(not parameter.requires_grad)


def evaluate(w, rng):
    with rng.choice([torch.no_grad, torch.inference_mode])():
        y = w.model.eval()(*batch(w, 3))
    w.model.train()
    return y


def call_a_slice(w, rng):
    x, *labels = batch(w)
    part = w.model.members[rng.choice([slice(3), slice(1, 4), slice(None, None, -1)])]
    y = part(x, *(own % 3 for own in labels))
    if y.requires_grad and rng.random() < 0.5:
        score(y).backward()
    return y


def functional(w, rng):
    lent = {name: nn.Parameter(p.detach() * 0.5) for name, p in w.model.named_parameters()}
    return torch.autograd.grad(
        score(torch.func.functional_call(w.model, lent, batch(w))), [*lent.values()], None, allow_unused=True
    )


def edit(w, rng):
    parameter, how = weight(w, rng), rng.randrange(4)
    if how == 0:
        parameter.data = parameter.data * 0.9
    elif how == 1:
        parameter.detach().numpy()[...] *= 0.9
    elif how == 2:
        own = list(member(w, rng).parameters())
        w.kept.append(nn.utils.parameters_to_vector(own).detach())
        nn.utils.vector_to_parameters(w.kept[-1], own)
    else:
        for layer in member(w, rng).modules():
            getattr(layer, "mask", torch.ones(1)).data[0] *= 0.5


def keep(w, rng):
    parameter = weight(w, rng)
    w.kept += [rng.choice([parameter.detach(), parameter.detach()[:1], torch.from_numpy(parameter.detach().numpy())])]


def keep_a_gradient(w, rng):
    w.optimizer.zero_grad()
    loss_of(w).backward()
    w.seen.append(weight(w, rng).grad)
    w.optimizer.zero_grad()


def use_what_was_kept(w, rng):
    for tensor in w.kept:
        tensor.mul_(0.95)
    found = [tensor.clone() for tensor in w.kept]
    del w.kept[: rng.randrange(3)]
    return found


def reload(w, rng):
    states = pickle.loads(pickle.dumps((w.model.state_dict(), w.optimizer.state_dict())))
    plain_steps(w, rng)
    w.model.load_state_dict(states[0])
    w.optimizer.load_state_dict(states[1])


def touch_the_optimiser(w, rng):
    parameter, how, group = weight(w, rng), rng.randrange(5), w.optimizer.param_groups[0]
    if how == 0:
        group["lr"] *= 0.8
    elif how == 1:
        w.optimizer.state.pop(parameter, None)
    elif how == 2:
        group["params"] = group["params"][::-1]
    elif how == 3:
        w.optimizer.step()
    elif len(w.optimizer.param_groups) == 1:
        group["params"] = [p for p in group["params"] if p is not parameter]
        w.optimizer.add_param_group({"params": [parameter], "lr": 0.001})


def hook_for_a_while(w, rng):
    loss, parameter = loss_of(w), weight(w, rng)
    handle = parameter.register_hook(lambda grad: grad * 0.5) if parameter.requires_grad else None
    loss.backward()
    found = grads(w.model), plain_steps(w, rng)
    handle and handle.remove()
    return found


def average(w, rng):
    if w.fused:
        orc.lerp_(w.average, w.model, 0.3)
    else:
        for p, q in zip(w.average.parameters(), w.model.parameters()):
            p.data.lerp_(q.data, 0.3)
    return w.average(*batch(w))


ACTIONS = [
    *(accumulate, stock_helpers, ask_autograd, backward_to_some, frozen_call, toggle, evaluate, call_a_slice),
    *(functional, edit, keep, keep_a_gradient, use_what_was_kept, reload, touch_the_optimiser, hook_for_a_while),
    *(average, lambda w, rng: grads(w.model), lambda w, rng: member(w, rng).eval() and None),
]


def live(seed, fused):
    w, rng = start(seed, fused), random.Random(seed)
    actions = ACTIONS if seed in HARD_SEEDS else [*ACTIONS, freeze_members]  # those seeds keep their sequences
    for _ in range(5):
        for action in (plain_steps, *rng.sample(actions, rng.randint(1, 2))):
            w.seen.append({action.__name__: action(w, rng)})
            require_invariants(w.model)
    state = [w.optimizer.state.get(p) or None for p in w.model.parameters()]
    return w.seen, w.model.state_dict(), grads(w.model), state


HARD_SEEDS = {168, 87, 101, 130}  # hooks that come and go around the fast path


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("SEQUENCES", "40"))), *HARD_SEEDS}))
def test_a_sequence_gives_the_loops_results(seed):
    assert_close(live(seed, True), live(seed, False), rtol=1e-6, atol=1e-8)
