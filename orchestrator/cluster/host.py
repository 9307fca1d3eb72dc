"""What a worker does: hold some members and their optimiser state, and carry out the coordinator's requests."""

import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from orchestrator import trees
from orchestrator.call import Call
from orchestrator.containers.base import containers
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import OrchestratorError, PlacementError
from orchestrator.kernels import native
from orchestrator.optim.clip import Gradients
from orchestrator.optim.optimizer import Optimizer
from orchestrator.optim.stepper import Recipe
from orchestrator.randomness import RandomState
from orchestrator.storage.stack import Stack, set_grads
from orchestrator.tracking import hardware
from orchestrator.transport.frames import Channel, Closed

Key = tuple[str, int, str]  # container, member, name within the member
_SIMPLE = (bool, int, float, str, Tensor, type(None))


def named_tensors(member: nn.Module) -> dict[str, Tensor]:
    return dict(member.named_parameters()) | dict(member.named_buffers())


class Share:
    """This worker's members of one container."""

    site = None

    def __init__(self, members: dict[int, nn.Module], mode: str, cuda_graphs: bool) -> None:
        self.numbers, self.members = list(members), list(members.values())
        self.engine = LocalExecution(mode, cuda_graphs=cuda_graphs, numbers=self.numbers)

    def stacks(self) -> list[Stack]:
        return self.engine.groupings.stacks


class Host:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.shares: dict[str, Share] = {}
        self.optimizers: dict[int, Optimizer] = {}
        self.scratch: dict[str, Any] = {}  # for functions sent to `run`
        self.spans: list[tuple[str, float, float]] | None = None
        self._parameters: dict[Key, Tensor] = {}
        self._replicas: list[Tensor] = []
        self._calls: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def serve(self, channel: Channel) -> None:
        """Answer until the coordinator goes. A request that wants no answer reports its failure with the next."""
        busy, failure = 0.0, None
        while True:
            try:
                ticket, requests = channel.receive(None)
            except Closed:
                return
            result, spent = None, 0.0
            for name, args in requests if failure is None else ():
                began = time.perf_counter()
                try:
                    result = getattr(self, name)(*(args if self.device.type == "cpu" else self._here(args)))
                    if ticket is not None and self.device.type == "cuda":
                        torch.cuda.synchronize()
                except Exception as error:
                    result, failure = None, _describe(name, error)
                    break
                spent = time.perf_counter() - began
                busy += spent
                if self.spans is not None:
                    self.spans.append((name, time.time() - spent, spent))
            if ticket is not None:
                try:
                    channel.send((ticket, failure, result, spent, busy))
                except Closed:
                    return
                except Exception as error:
                    channel.send((ticket, _describe("sending its result", error), None, spent, busy))
                failure = None

    def _here(self, tree: Any) -> Any:
        return trees.map_tensors(
            lambda t: t.detach().to(self.device, non_blocking=True).requires_grad_(t.requires_grad), tree
        )

    def load(self, name: str, packed: bytes, mode: str, cuda_graphs: bool, replica: bool) -> None:
        members = {i: member.to(self.device) for i, member in cloudpickle.loads(packed).items()}
        self.shares[name], self._calls = Share(members, mode, cuda_graphs), {}
        self._parameters = {key: p for key, p in self._parameters.items() if key[0] != name}
        self._parameters |= {(name, i, n): p for i, member in members.items() for n, p in member.named_parameters()}
        self._replicas += list(members[0].parameters()) if replica else []
        if self.device.type == "cpu" and not replica:
            for dtype in {parameter.dtype for parameter in self._parameters.values()}:
                native.kernel(dtype)  # compiling must not count against a step's deadline

    def seed(self, value: int) -> None:
        torch.manual_seed(value)
        RandomState.seed(value)

    def random_state(self, saved: Any = None) -> Any:
        if saved is not None:
            RandomState.load(trees.map_tensors(Tensor.cpu, saved))
        return RandomState().dump()

    def set_training(self, name: str, flags: dict[int, list[bool]]) -> None:
        share = self.shares[name]
        for i, member in zip(share.numbers, share.members):
            for module, flag in zip(member.modules(), flags[i]):
                module.training = flag
        share.engine.groupings.suspect = True

    def forward(self, name: str, call: int | None, kind: str, payload: Any, autocast: Any, recomputing: bool) -> Any:
        share, inputs = self.shares[name], trees.tensors(payload)
        state, versions = RandomState() if recomputing else None, [tensor._version for tensor in inputs]
        with (
            torch.set_grad_enabled(call is not None),
            torch.autocast(self.device.type, autocast) if autocast else nullcontext(),
        ):
            if kind == "each":
                output: Any = [
                    (_compact(piece.members), *piece[1:])
                    for piece in share.engine.each(share.members, Call(*payload[:3]), payload[3])
                ]
            elif kind == "routed":
                output = share.engine.routed(share.members, payload[0], np.array(payload[1]))
            else:
                output = share.members[0](*payload[0], **payload[1])
                inputs += share.members[0].parameters()
        if any(tensor._version != version for tensor, version in zip(inputs, versions)):
            raise PlacementError(
                "A member edits its input in place, and on a worker nothing else would see the edit. "
                "Use the out-of-place form, such as nn.ReLU(inplace=False), for its first operation."
            )
        if state is not None and state.torch_moved():
            raise PlacementError(
                "Activation checkpointing cannot repeat the random numbers (dropout) of placed members. "
                "Call the container outside the checkpointed function."
            )
        if call is not None:
            self._calls[call] = [tensor for tensor in inputs if tensor.requires_grad], trees.tensors(output)
        return output

    def backward(self, call: int, grads: Sequence[Tensor | None], accumulate: bool, keep: bool) -> list[Tensor | None]:
        """Returns the inputs' gradients. If `accumulate`, the members' gradients stay here."""
        if call not in self._calls:
            raise PlacementError(
                "This output's graph is gone. For a second backward, pass retain_graph=True to the first."
            )
        inputs, outputs = self._calls[call] if keep else self._calls.pop(call)
        pairs = [(output, grad) for output, grad in zip(outputs, grads) if grad is not None]
        roots, seeds = [output for output, _ in pairs], [grad for _, grad in pairs]
        if not accumulate:
            return (
                list(torch.autograd.grad(roots, inputs, seeds, retain_graph=keep, allow_unused=True)) if inputs else []
            )
        torch.autograd.backward(roots, seeds, retain_graph=keep)
        found = [tensor.grad for tensor in inputs]
        set_grads(inputs)
        return found

    def drop(self, calls: Sequence[int]) -> None:
        for call in calls:
            self._calls.pop(call, None)

    def start_optimizer(
        self, key: int, recipe: Any, groups: list[list[Key] | None], options: list[dict], states: dict
    ) -> None:
        own = [option | {"params": [self._parameters[k] for k in keys or ()]} for keys, option in zip(groups, options)]
        nested = [c for share in self.shares.values() for member in share.members for c in containers(member).values()]
        self.optimizers[key] = optimizer = Optimizer([*self.shares.values(), *nested], Recipe(*recipe), own)
        for k, state in states.items():
            optimizer.state[self._parameters[k]] = {n: v.cpu() if n == "step" else v for n, v in state.items()}

    def stop_optimizer(self, key: int) -> dict[Key, dict]:
        states = self.optimizers.pop(key).state
        return {k: states[parameter] for k, parameter in self._parameters.items() if states.get(parameter)}

    def step(self, key: int, options: list[dict] | None) -> None:
        optimizer = self.optimizers[key]
        for group, new in zip(optimizer.param_groups, options or ()):
            group.update(new)
        optimizer._step()
        set_grads(self._replicas)  # their gradients are kept by the coordinator

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        self.optimizers[key].zero_grad(set_to_none)

    def _gradients(self, name: str) -> Gradients:
        lists: dict[int, list[Tensor]] = defaultdict(list)
        for (container, i, _), parameter in self._parameters.items():
            if container == name:
                lists[i].append(parameter)
        return Gradients([lists[i] for i in self.shares[name].numbers], self.shares[name].stacks())

    def squared_norms(self, name: str) -> Tensor:
        return self._gradients(name).squared_norms()

    def scale_grads(self, name: str, factors: Tensor) -> None:
        self._gradients(name).scale(factors.cpu())

    def take_grads(self) -> dict[Key, Tensor]:
        grads = {key: parameter.grad for key, parameter in self._parameters.items() if parameter.grad is not None}
        set_grads(self._parameters.values())
        return grads

    def add_grads(self, grads: dict[Key, Tensor]) -> None:
        for key, grad in grads.items():
            parameter = self._parameters[key]
            parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    def values(self) -> dict[tuple[str, int], tuple[dict[str, Tensor], list[dict[str, Any]]]]:
        """Each member's tensors, and the simple attributes of its modules, which its forward may have changed."""
        return {
            (name, i): (
                {n: tensor.detach() for n, tensor in named_tensors(member).items()},
                [simple_attributes(module) for module in member.modules()],
            )
            for name, share in self.shares.items()
            for i, member in zip(share.numbers, share.members)
        }

    @torch.no_grad()
    def set_values(self, values: dict[tuple[str, int], dict[str, Tensor]]) -> None:
        for name, share in self.shares.items():
            share.engine.groupings.suspect = True
            for i, member in zip(share.numbers, share.members):
                for n, tensor in named_tensors(member).items():
                    new = values[name, i][n]
                    if (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
                        tensor.data = new.detach()
                    elif not torch.equal(tensor, new):
                        tensor.copy_(new)
                    tensor.requires_grad_(new.requires_grad)

    def units(self, name: str) -> Any:
        return self.shares[name].engine.units(self.shares[name].members)

    def usage(self) -> dict[str, Any]:
        return hardware.usage(self.device)

    def trace(self, on: bool) -> Any:
        spans, self.spans = self.spans, [] if on else None
        return spans

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)


def _compact(members: Sequence[int]) -> Sequence[int]:
    """Of rising indices. A range is one leaf for everything that walks a message."""
    return range(members[0], members[-1] + 1) if members[-1] - members[0] + 1 == len(members) else members


def simple_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in vars(module).items()
        if isinstance(value, _SIMPLE) and name != "training"
    }


def _describe(during: str, error: Exception) -> tuple[str, str, str]:
    """What was being done, the kind of failure, and its text."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return during, "memory", str(error).partition("\n")[0]
    if isinstance(error, OrchestratorError):
        return during, type(error).__name__, str(error)
    return during, "exception", "".join(traceback.format_exception(error))
