"""Whole steps under `orc.for_each`, beside the loop, `torch.func` and JAX. Each must give the loop's losses."""

import copy
import importlib.util
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, stack_module_state, vmap

import orchestrator as orc
from benchmarks.memory import peak_mb
from benchmarks.timing import race

Step = Callable[[], Any]
# Recorded: over the loop, over torch.func, and over one thread in one process.
FLOORS = {"seeds": 9.0, "clients": 1.3, "placed-seeds": 1.25}
_LOCAL_STEPS, _RATE, _NORM = 5, 0.05, 0.5


def mlp(activation: type[nn.Module], *widths: int) -> nn.Module:
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (nn.Linear(a, b), activation())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(nn.Tanh, 4, 64, 64, 2), mlp(nn.Tanh, 4, 64, 64, 1)

    def forward(self, state: Tensor, action: Tensor, old: Tensor, advantage: Tensor, target: Tensor) -> Tensor:
        """PPO's loss."""
        policy = torch.distributions.Categorical(logits=self.actor(state), validate_args=False)
        ratio, advantage = (
            (policy.log_prob(action) - old).exp(),
            (advantage - advantage.mean()) / (advantage.std() + 1e-8),
        )
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() - 0.01 * policy.entropy().mean()
        return loss + 0.25 * (self.critic(state).squeeze(1) - target).square().mean()


def update(agent: nn.Module, optimizer: torch.optim.Optimizer, *batch: Tensor) -> Tensor:
    loss = agent(*batch)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), _NORM)
    optimizer.step()
    return loss.detach()


def _agents(size: int, device: str) -> tuple[list[nn.Module], list[Tensor]]:
    torch.manual_seed(0)
    batch = [torch.randn(size, 128, 4), torch.randint(2, (size, 128)), torch.full((size, 128), -0.7)]
    batch += [torch.randn(size, 128), torch.randn(size, 128)]
    return [Agent().to(device) for _ in range(size)], [tensor.to(device) for tensor in batch]


def our_seeds(agents: list[nn.Module], batch: list[Tensor], recorded: bool) -> Step:
    members, step = orc.Split(copy.deepcopy(agents)), orc.for_each(update)
    optimizer, run = orc.optimizer(members, torch.optim.Adam), orc.capture(step, require=True) if recorded else step
    return lambda: run(members, optimizer, *batch)


def _vmap_seeds(agents: list[nn.Module], batch: list[Tensor]) -> Step:
    weights, _ = stack_module_state(agents)
    optimizer = torch.optim.Adam(weights.values(), fused=True)

    def step() -> Tensor:
        losses = vmap(lambda own, *args: functional_call(agents[0], own, args))(weights, *batch)
        optimizer.zero_grad()
        losses.sum().backward()
        grads: list[Any] = [weight.grad.flatten(1) for weight in weights.values()]
        norms = torch.stack([grad.norm(dim=1) for grad in grads]).norm(dim=0)
        factors = (_NORM / (norms + 1e-6)).clamp(max=1)
        for weight in weights.values():
            weight.grad.mul_(factors.view(-1, *[1] * (weight.dim() - 1)))
        optimizer.step()
        return losses.detach()

    return step


def _jax_mlp(weights: dict[str, Any], prefix: str, x: Any, activation: Any) -> Any:
    for n in (0, 2, 4):
        x = x @ weights[f"{prefix}{n}.weight"].T + weights[f"{prefix}{n}.bias"]
        x = activation(x) if n < 4 else x
    return x


def _to_jax(tree: Any) -> Any:
    import jax

    return jax.tree.map(lambda tensor: jax.numpy.array(tensor.detach().cpu().numpy()), tree)


def _jax_seeds(agents: list[nn.Module], batch: list[Tensor]) -> Step:
    import jax
    import jax.numpy as jnp
    import optax

    def loss_of(weights: Any, state: Any, action: Any, old: Any, advantage: Any, target: Any) -> Any:
        logits = jax.nn.log_softmax(_jax_mlp(weights, "actor.", state, jnp.tanh))
        ratio = jnp.exp(jnp.take_along_axis(logits, action[:, None], 1)[:, 0] - old)
        advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
        loss = -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        loss += 0.01 * (jnp.exp(logits) * logits).sum(1).mean()
        return loss + 0.25 * ((_jax_mlp(weights, "critic.", state, jnp.tanh)[:, 0] - target) ** 2).mean()

    def one(weights: Any, moments: Any, *own: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(weights, *own)
        moves, moments = optimizer.update(grads, moments)
        return optax.apply_updates(weights, moves), moments, loss

    optimizer = optax.chain(optax.clip_by_global_norm(_NORM), optax.adam(1e-3))
    weights, given = _to_jax((stack_module_state(agents)[0], batch))
    state, compiled = [weights, jax.vmap(optimizer.init)(weights)], jax.jit(jax.vmap(one), donate_argnums=(0, 1))

    def step() -> Any:
        *state[:], losses = compiled(*state, *given)
        return losses

    return step


def raced(contenders: dict[str, Step], to: str) -> dict[str, float]:
    """Each one's speed-up over `to`."""
    last = {who: torch.tensor([step() for _ in range(6)][-1].tolist()) for who, step in contenders.items()}
    for who, losses in last.items():
        torch.testing.assert_close(losses, last["loop"], rtol=2e-2, atol=2e-3, msg=f"{who} is not the loop")
    seconds = race(contenders, [1, 2])
    return {f"{to} ms": 1000 * seconds[to]} | {who: seconds[to] / own for who, own in seconds.items() if who != to}


def seeds(device: str) -> dict[str, float]:
    agents, batch = _agents(32, device)
    contenders = {"eager": our_seeds(agents, batch, False), "recorded": our_seeds(agents, batch, True)}
    contenders["vmap"] = _vmap_seeds(agents, batch)
    if importlib.util.find_spec("optax"):
        contenders["JAX"] = _jax_seeds(agents, batch)
    optimizers = [torch.optim.Adam(agent.parameters()) for agent in agents]
    contenders["loop"] = lambda: torch.stack([update(*args) for args in zip(agents, optimizers, *batch)])
    return raced(contenders, "loop")


def many_seeds(placement: ExitStack | None, changing: bool = True) -> Step:
    """256 agents, recorded, on two workers if there is a stack to hold them. Two batches alternate, or one stays."""
    agents, batch = _agents(256, "cpu")
    members, step = orc.Split(agents), orc.capture(orc.for_each(update), require=True)
    batches = itertools.cycle([batch, [tensor.flip(0) for tensor in batch]] if changing else [batch])
    if placement is not None:
        placement.enter_context(orc.place(members, "cpu_workers", workers=2))
    optimizer = orc.optimizer(members, torch.optim.Adam)
    return lambda: step(members, optimizer, *next(batches))


def placed_seeds() -> dict[str, dict[str, float]]:
    with ExitStack() as stack:
        contenders = {"local": many_seeds(None), "recorded": many_seeds(stack)}
        torch.testing.assert_close(*([step() for _ in range(6)] for step in contenders.values()), rtol=1e-3, atol=1e-4)
        seconds = race(contenders, [1], budget=0.5)
    return {"placed-seeds": {"local ms": 1000 * seconds["local"], "recorded": seconds["local"] / seconds["recorded"]}}


def train_locally(client: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    for rows, targets in zip(x, y):
        loss = F.cross_entropy(client(rows), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


def our_round(server: nn.Module, x: Tensor, y: Tensor, recorded: bool) -> Step:
    clients, train = orc.Split([copy.deepcopy(server) for _ in x]), orc.for_each(train_locally)
    optimizer = orc.optimizer(clients, torch.optim.SGD, lr=_RATE)

    def one_round() -> Tensor:
        orc.broadcast_(clients, server)
        losses = train(clients, optimizer, x, y)
        orc.average_(server, clients)
        return losses

    return orc.capture(one_round, require=True) if recorded else one_round


def _looped_round(server: nn.Module, x: Tensor, y: Tensor) -> Step:
    clients = [copy.deepcopy(server) for _ in x]
    optimizers = [torch.optim.SGD(client.parameters(), lr=_RATE) for client in clients]

    def one_round() -> Tensor:
        for client in clients:
            client.load_state_dict(server.state_dict())
        losses = torch.stack([train_locally(*args) for args in zip(clients, optimizers, x, y)])
        server.load_state_dict({name: own.mean(0) for name, own in stack_module_state(clients)[0].items()})
        return losses

    return one_round


def _functional_round(server: nn.Module, x: Tensor, y: Tensor) -> Step:
    differentiated = vmap(grad_and_value(lambda own, x, y: F.cross_entropy(functional_call(server, own, (x,)), y)))

    def one_round() -> Tensor:
        weights = {name: own.expand(len(x), *own.shape).clone() for name, own in server.state_dict().items()}
        for rows, targets in zip(x.unbind(1), y.unbind(1)):
            grads, losses = differentiated(weights, rows, targets)
            for name, own in weights.items():
                own.sub_(grads[name], alpha=_RATE)
        server.load_state_dict({name: own.mean(0) for name, own in weights.items()})
        return losses

    return one_round


def _jax_round(server: nn.Module, x: Tensor, y: Tensor) -> Step:
    import jax
    import optax

    def loss_of(weights: Any, rows: Any, targets: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(_jax_mlp(weights, "", rows, jax.nn.relu), targets).mean()

    def client(weights: Any, x: Any, y: Any) -> Any:
        for rows, targets in zip(x, y):
            loss, grads = jax.value_and_grad(loss_of)(weights, rows, targets)
            weights = jax.tree.map(lambda own, grad: own - _RATE * grad, weights, grads)
        return weights, loss

    @jax.jit
    def compiled(weights: Any, x: Any, y: Any) -> Any:
        trained, losses = jax.vmap(client, (None, 0, 0))(weights, x, y)
        return jax.tree.map(lambda own: own.mean(0), trained), losses

    state = _to_jax([dict(server.state_dict()), x, y])

    def one_round() -> Any:
        state[0], losses = compiled(*state)
        return losses

    return one_round


def _clients(size: int, device: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    x, y = torch.randn(size, _LOCAL_STEPS, 32, 64), torch.randint(10, (size, _LOCAL_STEPS, 32))
    return mlp(nn.ReLU, 64, 64, 64, 10).to(device), x.to(device), y.to(device)


def clients(device: str) -> dict[str, float]:
    makers: dict[str, Callable[..., Step]] = {
        "eager": lambda *given: our_round(*given, recorded=False),
        "recorded": lambda *given: our_round(*given, recorded=True),
        "torch.func": _functional_round,
        "loop": _looped_round,
    }
    if importlib.util.find_spec("optax"):
        makers["JAX"] = _jax_round
    return raced({who: make(*_clients(100, device)) for who, make in makers.items()}, "torch.func")


def scaling(device: str) -> dict[str, float]:
    """Ten times the members: their time and peak memory, over those of 32."""
    found = {}
    for who, recorded in (("eager", False), ("recorded", True)):
        steps = {str(size): our_seeds(*_agents(size, device), recorded) for size in (32, 320)}
        for step in [*steps.values()] * 6:
            step()
        seconds = race(steps, [1, 2])
        found[f"{who} time"] = seconds["320"] / seconds["32"]
    small, large = (peak_mb(lambda *_, size=size: our_seeds(*_agents(size, device), False), None) for size in (32, 320))
    return found | {"memory": large / small}


def run(device: str) -> dict[str, dict[str, float]]:
    return {"seeds": seeds(device), "clients": clients(device), "ten times the members": scaling(device)}
