"""The other ways to train many networks, each with its best settings. One that does not apply returns None."""

import copy
import importlib.util
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import members as nets
from benchmarks.workloads import Plain, Scans, Step, Workload, fed, stacked, step_function

_MOST_COMPILED = 32  # members; compiling takes over a second for each
_GRAPH_WARM_UP = 3
_BATCH_FUSIONS = ("batch_linear", "batch_layernorm", "batch_relu", "batch_tanh", "batch_sigmoid")


def _stepping(workload: Workload, model: Any, weights: Any, device: str, graph: bool = False, **adam: Any) -> Step:
    step = step_function(workload, model, torch.optim.Adam(weights, capturable=graph, **adam))
    return fed(_in_a_graph(step) if graph else step, workload.batches(device))


def _in_a_graph(step: Callable[..., Any]) -> Callable[..., Any]:
    """A whole-step CUDA graph as one writes it by hand, with no guards. Every call is one real step."""
    stream, graph, state = torch.cuda.Stream(), torch.cuda.CUDAGraph(), {"calls": 0}

    def run(*batch: torch.Tensor) -> torch.Tensor:
        state["calls"] += 1
        if state["calls"] <= _GRAPH_WARM_UP:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                loss = step(*batch)
            torch.cuda.synchronize()
            return loss
        if "loss" not in state:
            state["batch"] = [tensor.clone() for tensor in batch]
            with torch.cuda.graph(graph, stream=stream):
                state["loss"] = step(*state["batch"])
        for fixed, new in zip(state["batch"], batch):
            fixed.copy_(new)
        graph.replay()
        return state["loss"]

    return run


def loop(workload: Workload, device: str, stack: ExitStack, **options: Any) -> Step:
    model = Plain(workload).to(device)
    return _stepping(workload, model, model.parameters(), device, **options)


def fused_adam(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    return None if workload.stock else loop(workload, device, stack, fused=True)


def loop_graph(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    applies = device == "cuda" and not workload.stock and workload.kind != "routed"
    return loop(workload, device, stack, fused=True, graph=True) if applies else None


def compiled(workload: Workload, device: str, stack: ExitStack, batch_fusion: bool = False) -> Step | None:
    if workload.stock or workload.kind != "split" or workload.members > _MOST_COMPILED:
        return None
    if not batch_fusion:  # which comes second, and must leave this one's code alone
        torch.compiler.reset()
    model, options = Plain(workload).to(device), {"triton.cudagraphs": device == "cuda"}
    if batch_fusion:
        options["pre_grad_fusion_options"] = {name: {} for name in _BATCH_FUSIONS}
    return _stepping(workload, torch.compile(model, options=options), model.parameters(), device, fused=True)


def _can_be_batched(workload: Workload) -> bool:
    raises = any(isinstance(layer, nn.RNNBase | nets.Swish) for layer in workload.member(0).modules())
    return workload.alike and not (workload.stock or workload.random or raises or workload.kind == "routed")


def _batched(workload: Workload, model: Plain, members: Any, weights: list, device: str, graph: bool = False) -> Step:
    def forward(x: torch.Tensor) -> torch.Tensor:
        y = members(x)
        return model.head(y.transpose(0, 1).flatten(1)) if workload.kind == "headed" else y

    return _stepping(workload, forward, [*weights, *model.head.parameters()], device, graph, fused=True)


def vmap(workload: Workload, device: str, stack: ExitStack, graph: bool = False) -> Step | None:
    if not _can_be_batched(workload):
        return None
    model = Plain(workload).to(device)
    weights, buffers = torch.func.stack_module_state(list(model.members))
    template = copy.deepcopy(model.members[0]).to("meta")
    axes = 0, 0, None if workload.kind == "ensemble" else 0
    members = torch.vmap(lambda w, b, x: torch.func.functional_call(template, (w, b), x), axes)
    return _batched(workload, model, lambda x: members(weights, buffers, x), list(weights.values()), device, graph)


def vmap_graph(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    return vmap(workload, device, stack, graph=True) if device == "cuda" else None


def modelbatch(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    if not _can_be_batched(workload) or workload.kind == "ensemble" or not importlib.util.find_spec("modelbatch"):
        return None
    from modelbatch import ModelBatch

    model = Plain(workload).to(device)
    members = ModelBatch(list(model.members), shared_input=False)
    return _batched(workload, model, members, list(members.stacked_params.values()), device)


def jax_vmap(workload: Workload, device: str, stack: ExitStack, scan: bool = False) -> Step | None:
    if workload.stock or workload.kind != "split" or len(workload.shape) > 1 or not importlib.util.find_spec("optax"):
        return None
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_PLATFORMS", "cuda" if device == "cuda" else "cpu")
    import jax
    import optax

    jax.config.update("jax_default_matmul_precision", "float32")  # as torch's; on a GPU JAX would use TF32
    layers = list(zip(*Plain(workload).members))
    stacks = [[torch.stack([p.t() for p in same]) for same in zip(*map(nn.Module.parameters, one))] for one in layers]
    functions = {
        nn.Linear: lambda h, weight, bias: h @ weight + bias,
        nn.LayerNorm: lambda h, weight, bias: jax.nn.standardize(h) * weight + bias,
        nn.ReLU: jax.nn.relu,
        nn.Tanh: jax.numpy.tanh,
        nn.Mish: jax.nn.mish,
        nets.Sine: lambda h: jax.numpy.sin(3 * h),
        nets.Swish: jax.nn.silu,
    }
    given = stacks, stacked(workload.batches("cpu")) if scan else workload.batches("cpu")
    weights, batches = jax.tree.map(lambda tensor: jax.numpy.array(tensor.detach().numpy()), given)
    adam = optax.adam(1e-3)

    def member(weights: Any, h: Any) -> Any:
        for (layer, *_), own in zip(layers, weights):
            h = functions[type(layer)](h, *own)
        return h

    def update(weights: Any, moments: Any, x: Any, target: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda w: ((jax.vmap(member)(w, x) - target) ** 2).mean())(weights)
        changes, moments = adam.update(grads, moments)
        return optax.apply_updates(weights, changes), moments, loss

    def updates(weights: Any, moments: Any, *batches: Any) -> Any:
        def one(state: Any, batch: Any) -> Any:
            *state, loss = update(*state, *batch)
            return state, loss

        state, losses = jax.lax.scan(one, [weights, moments], batches)
        return *state, losses

    state, jitted = [weights, adam.init(weights)], jax.jit(updates if scan else update, donate_argnums=(0, 1))

    def step(x: Any, target: Any) -> Any:
        *state[:], loss = jitted(*state, x, target)
        return loss

    return Scans(partial(step, *batches)) if scan else fed(step, batches)


def jax_scan(workload: Workload, device: str, stack: ExitStack) -> Step | None:
    return jax_vmap(workload, device, stack, scan=True) if workload.scans else None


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

    model, half = Plain(workload), workload.members // 2
    actors = [Half.remote(model.members[:half]), Half.remote(model.members[half:])]
    for actor in actors:
        stack.callback(ray.kill, actor)
    optimizer = torch.optim.Adam(model.head.parameters(), fused=True)

    def step(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        outputs = ray.get([actor.forward.remote(own.numpy()) for actor, own in zip(actors, x.chunk(2))], timeout=120)
        ys = [torch.tensor(y, requires_grad=True) for y in outputs]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model.head(torch.cat(ys, 1)), target)
        loss.backward()
        for actor, y in zip(actors, ys):
            actor.backward.remote(y.grad.numpy())
        optimizer.step()
        return loss.detach()

    return fed(step, workload.batches("cpu"))


PEERS = {
    "fused Adam": fused_adam,
    "loop, graph": loop_graph,
    "vmap, graph": vmap_graph,
    "compile": compiled,
    "compile, batched": partial(compiled, batch_fusion=True),
    "vmap": vmap,
    "ModelBatch": modelbatch,
    "JAX": jax_vmap,
    "JAX, scan": jax_scan,
    "Ray actors": ray_actors,
}
