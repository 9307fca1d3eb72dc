"""What a worker can be asked: it holds some members and their optimiser state, and each method is one request."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, optim

from orchestrator.base import trees
from orchestrator.base.devices import in_modes
from orchestrator.base.randomness import RandomState
from orchestrator.cluster import variables
from orchestrator.cluster.hosted import HostedMembers, Key, named_tensors
from orchestrator.compat import settings as torch_settings
from orchestrator.compat.tensors import set_grads
from orchestrator.containers.base import containers
from orchestrator.containers.execution import Unit
from orchestrator.errors import PlacementError
from orchestrator.kernels import native
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage import memory
from orchestrator.tracking import hardware
from orchestrator.transport.packing import unpack

CallKind = Literal["each", "routed", "slots", "sharded"]
TraceSpan = tuple[str, float, float]  # what was done, when it began, and for how many seconds


class WorkerServer:
    """A step's tensors arrive on `device`. Weights, gradients and optimiser state arrive on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.hosted: dict[str, HostedMembers] = {}  # by the container's name
        self.optimizers: dict[int, Optimizer] = {}
        self.scratch: dict[str | int, Any] = {}  # for requests that are defined elsewhere
        self.spans: list[TraceSpan] | None = None
        self.calls: dict[int, tuple[str, list[Tensor], list[Tensor]]] = {}  # a container's inputs and outputs
        self.programs: dict[int, Callable[..., None]] = {}  # see programs.py
        self.capturing = False  # is the coordinator in a captured function?
        self.replay_reason: str | None = "The coordinator has not replayed a step."
        self._parameters: dict[Key, Tensor] = {}
        self._replicas: dict[str, list[Tensor]] = {}  # the parameters of each Sharded container

    def load(self, name: str, packed: bytes, execution: str, replica: bool) -> None:
        members, shared = unpack(packed, self.device)
        for tensor in shared:  # `Module.to` would give each member its own copy of a buffer
            tensor.data = tensor.data.to(self.device)
        members = {i: member.to(self.device) for i, member in members.items()}
        self.unload(name)
        self.hosted[name] = HostedMembers(members, execution, shared)
        self._parameters |= {(name, i, n): p for i, member in members.items() for n, p in member.named_parameters()}
        if replica:
            self._replicas[name] = list(members[0].parameters())
        elif self.device.type == "cpu":
            for dtype in {parameter.dtype for parameter in self._parameters.values()}:
                native.kernel(dtype)  # compiling must not count against a step's deadline

    def unload(self, name: str) -> None:
        self.hosted.pop(name, None)
        self._replicas.pop(name, None)
        self.calls = {call: kept for call, kept in self.calls.items() if kept[0] != name}
        self._parameters = {key: p for key, p in self._parameters.items() if key[0] != name}

    def seed(self, value: int) -> None:
        torch.manual_seed(value)
        RandomState.seed(value)

    def set_torch_settings(self, settings: torch_settings.Values) -> None:
        torch_settings.apply(settings)

    def set_training(self, name: str, flags: dict[int, list[bool]]) -> None:
        self.hosted[name].set_training(flags)

    def set_variables(self, packed: variables.Packed) -> None:
        variables.assign(packed, self.device)
        self._look_again()

    def _look_again(self) -> None:
        for hosted in self.hosted.values():
            hosted.look_again()

    def forward(
        self,
        name: str,
        call: int | None,
        kind: CallKind,
        payload: tuple,
        autocast: torch.dtype | None,
        recomputing: bool,
    ) -> Any:
        """`payload` has the arguments of `HostedMembers.run_<kind>`. The graph is kept as `call`, if that is given."""
        hosted, inputs = self.hosted[name], trees.tensors(payload)
        state = RandomState() if recomputing else None
        with in_modes(self.device, call is not None, autocast):
            output = getattr(hosted, f"run_{kind}")(*payload)
        if state is not None and state.torch_moved():
            raise PlacementError(
                "Activation checkpointing cannot repeat the random numbers (dropout) of placed members. "
                "Call the container outside the checkpointed function."
            )
        if call is not None:
            inputs += hosted[0].parameters() if kind == "sharded" else ()
            self.calls[call] = name, [tensor for tensor in inputs if tensor.requires_grad], trees.tensors(output)
        self._finish_if_timed()
        return output

    def backward(self, call: int, grads: Sequence[Tensor | None], accumulate: bool, keep: bool) -> list[Tensor | None]:
        """Returns the inputs' gradients. If `accumulate`, the members' gradients stay here."""
        if call not in self.calls:
            raise PlacementError(
                "This output's graph is gone. For a second backward, pass retain_graph=True to the first. "
                "Change an attribute or a variable that placed members read only after the backward."
            )
        _, inputs, outputs = self.calls[call] if keep else self.calls.pop(call)
        pairs = [(output, grad) for output, grad in zip(outputs, grads) if grad is not None and output.requires_grad]
        roots, seeds = [output for output, _ in pairs], [grad for _, grad in pairs]
        found: list[Tensor | None] = []
        if accumulate:
            torch.autograd.backward(roots, seeds, retain_graph=keep)
            found = [tensor.grad for tensor in inputs]
            set_grads(inputs)
        elif inputs:
            found = list(torch.autograd.grad(roots, inputs, seeds, retain_graph=keep, allow_unused=True))
        self._finish_if_timed()
        # A tensor that was given as two arguments has one gradient, which the coordinator must add only once.
        first = {id(tensor): n for n, tensor in reversed(list(enumerate(inputs)))}
        return [grad if first[id(tensor)] == n else None for n, (tensor, grad) in enumerate(zip(inputs, found))]

    def _finish_if_timed(self) -> None:
        """Replicas' shares of the rows follow their times, so only they wait for the device."""
        if self._replicas and not self.capturing and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def drop(self, key: int) -> None:
        for kept in (self.calls, self.programs, self.scratch):
            kept.pop(key, None)

    def start_optimizer(
        self, key: int, spec: Any, groups: list[list[Key]], options: list[dict], states: dict[Key, dict]
    ) -> None:
        if spec.kind not in (optim.Adam, optim.AdamW):  # torch's own step may be needed, and that imports a great deal
            spec.kind([torch.zeros(1, 1)])
        own = [option | {"params": [self._parameters[k] for k in keys]} for keys, option in zip(groups, options)]
        names = dict.fromkeys(name for keys in groups for name, _, _ in keys)
        holders = [holder for name in names for holder in containers(self.hosted[name]).values()]
        self.optimizers[key] = optimizer = Optimizer(holders, spec, own)
        for k, state in states.items():
            optimizer.state[self._parameters[k]] = {
                name: value if name == "step" else self._here(value) for name, value in state.items()
            }

    def _here(self, tree: Any) -> Any:
        return trees.map_tensors(lambda tensor: tensor.to(self.device), tree)

    def optimizer_state(self, key: int) -> dict[Key, dict]:
        states = self.optimizers[key].state
        return {k: states[parameter] for k, parameter in self._parameters.items() if states.get(parameter)}

    def stop_optimizer(self, key: int) -> None:
        del self.optimizers[key]

    def set_options(self, key: int, options: list[dict]) -> None:
        for group, new in zip(self.optimizers[key].param_groups, options):
            group.update(new)

    def step(self, key: int) -> None:
        self.optimizers[key].step()
        for parameters in self._replicas.values():
            set_grads(parameters)  # their gradients are kept by the coordinator

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        self.optimizers[key].zero_grad(set_to_none)

    def squared_norms(self, name: str) -> Tensor:
        return self.hosted[name].gradients().squared_norms(self.device)

    def scale_grads(self, name: str, factors: Tensor) -> None:
        self.hosted[name].gradients().scale(factors)

    def take_grads(self) -> dict[Key, Tensor]:
        grads = {key: parameter.grad for key, parameter in self._parameters.items() if parameter.grad is not None}
        set_grads(self._parameters.values())
        return grads

    def add_grads(self, grads: dict[Key, Tensor]) -> None:
        for key, grad in self._here(grads).items():
            parameter = self._parameters[key]
            parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)

    def _tensors(self) -> Iterator[tuple[Key, Tensor]]:
        for name, hosted in self.hosted.items():
            for i, member in zip(hosted.numbers, hosted.member_list()):
                for own, tensor in named_tensors(member).items():
                    yield (name, i, own), tensor

    def values(self) -> dict[Key, Tensor]:
        return {key: tensor.detach() for key, tensor in self._tensors() if id(tensor) not in self.hosted[key[0]].shared}

    @torch.no_grad()
    def set_values(self, values: dict[Key, Tensor]) -> None:
        self._look_again()
        for key, tensor in self._tensors():
            if key not in values:  # a shared tensor comes once, and only if it has changed
                continue
            new = values[key].to(self.device)
            if new.dtype != tensor.dtype or not memory.can_copy(new, tensor):
                tensor.data = new.detach()
            elif tensor.layout != torch.strided or not torch.equal(tensor, new):
                tensor.copy_(new)
            tensor.requires_grad_(values[key].requires_grad)

    def units(self, name: str) -> list[Unit]:
        return self.hosted[name].engine().units(self.hosted[name].member_list())

    def usage(self) -> dict[str, Any]:
        return hardware.usage(self.device)

    def trace(self, on: bool) -> list[TraceSpan]:
        """Start or stop noting what is done, and return the notes so far."""
        spans, self.spans = self.spans, [] if on else None
        return spans or []

    def set_capturing(self, capturing: bool) -> None:
        self.capturing = capturing
