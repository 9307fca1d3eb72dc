"""The other ways to train many networks, each with its best settings. One that does not apply returns None."""

import copy
import importlib.util
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import Plain, Workload, training_step

Step = Callable[[], Any]
_MOST_COMPILED = 32  # members; compiling takes over a second for each


def loop(workload: Workload, device: str, stack: ExitStack, fused: bool | None = None) -> Step:
    model = Plain(workload).to(device)
    return training_step(model, torch.optim.Adam(model.parameters(), fused=fused), workload.batch(device))


def fused_adam(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    return None if workload.stock else loop(workload, device, stack, fused=True)


def compiled(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if workload.stock or workload.kind != "split" or workload.members > _MOST_COMPILED:
        return None
    torch.compiler.reset()
    model = Plain(workload).to(device)
    return training_step(torch.compile(model), torch.optim.Adam(model.parameters(), fused=True), workload.batch(device))


def _batched(workload: Workload, model: Plain, members: Any, weights: list, device: str) -> Step:
    def forward(x: torch.Tensor) -> torch.Tensor:
        y = members(x)
        return y if workload.kind == "split" else model.head(y.transpose(0, 1).flatten(1))

    optimizer = torch.optim.Adam([*weights, *model.head.parameters()], fused=True)
    return training_step(forward, optimizer, workload.batch(device))


def vmap(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if workload.stock or workload.kind == "routed":
        return None
    model = Plain(workload).to(device)
    weights, buffers = torch.func.stack_module_state(list(model.members))
    template = copy.deepcopy(model.members[0]).to("meta")
    members = torch.vmap(lambda w, b, x: torch.func.functional_call(template, (w, b), x))
    return _batched(workload, model, lambda x: members(weights, buffers, x), list(weights.values()), device)


def modelbatch(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if workload.stock or workload.kind == "routed" or not importlib.util.find_spec("modelbatch"):
        return None
    from modelbatch import ModelBatch

    model = Plain(workload).to(device)
    members = ModelBatch(list(model.members), shared_input=False)
    return _batched(workload, model, members, list(members.stacked_params.values()), device)


def jax_vmap(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if workload.stock or workload.kind != "split" or not workload.widths or not importlib.util.find_spec("optax"):
        return None
    os.environ.setdefault("JAX_PLATFORMS", "cuda" if device == "cuda" else "cpu")
    import jax
    import optax

    layers = zip(*([layer for layer in member if isinstance(layer, nn.Linear)] for member in Plain(workload).members))
    stacked = [(torch.stack([x.weight.t() for x in same]), torch.stack([x.bias for x in same])) for same in layers]
    (x,), target = workload.batch("cpu")
    weights, x, target = jax.tree.map(lambda tensor: jax.numpy.array(tensor.detach().numpy()), (stacked, x, target))
    adam = optax.adam(1e-3)

    def member(weights: Any, h: Any) -> Any:
        for weight, bias in weights[:-1]:
            h = jax.nn.relu(h @ weight + bias)
        return h @ weights[-1][0] + weights[-1][1]

    def update(weights: Any, moments: Any, x: Any, target: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda w: ((jax.vmap(member)(w, x) - target) ** 2).mean())(weights)
        updates, moments = adam.update(grads, moments)
        return optax.apply_updates(weights, updates), moments, loss

    state, jitted = [weights, adam.init(weights)], jax.jit(update, donate_argnums=(0, 1))

    def step() -> Any:
        *state[:], loss = jitted(*state, x, target)
        return loss.block_until_ready()

    return step


def ray_actors(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    """The loop in two plain Ray actors, with a Ray call for each forward and backward."""
    if workload.kind != "headed":
        return None
    from orchestrator.cluster import runtime

    if not runtime.is_running():
        return None
    import ray

    @ray.remote(num_cpus=0)
    class Half:
        def __init__(self, members: nn.ModuleList) -> None:
            torch.set_num_threads(1)
            torch.set_flush_denormal(True)
            self.members, self.optimizer = members, torch.optim.Adam(members.parameters(), fused=True)

        def forward(self, x: Any) -> Any:
            self.y = torch.cat([member(own) for member, own in zip(self.members, torch.tensor(x))], 1)
            return self.y.detach().numpy()

        def backward(self, grad: Any) -> None:
            self.optimizer.zero_grad()
            self.y.backward(torch.tensor(grad))
            self.optimizer.step()

    model, ((x,), target), half = Plain(workload), workload.batch("cpu"), workload.members // 2
    actors = [Half.remote(model.members[:half]), Half.remote(model.members[half:])]
    for actor in actors:
        stack.callback(ray.kill, actor)
    optimizer = torch.optim.Adam(model.head.parameters(), fused=True)

    def step() -> torch.Tensor:
        outputs = ray.get([actor.forward.remote(own.numpy()) for actor, own in zip(actors, x.chunk(2))], timeout=120)
        ys = [torch.tensor(y, requires_grad=True) for y in outputs]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model.head(torch.cat(ys, 1)), target)
        loss.backward()
        for actor, y in zip(actors, ys):
            actor.backward.remote(y.grad.numpy())
        optimizer.step()
        return loss.detach()

    return step


PEERS = {
    "fused Adam": fused_adam,
    "compile": compiled,
    "vmap": vmap,
    "ModelBatch": modelbatch,
    "JAX": jax_vmap,
    "Ray actors": ray_actors,
}
