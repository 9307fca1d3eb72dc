"""A model's members on workers: moving them out, keeping both sides in step, and bringing them back.

At any moment each value has one true copy. The workers' is true once they have computed (`_ahead`); the coordinator's
is true once the user has touched it (`_touched`), until the next request. A gradient is the sum of both sides.
"""

import copy
import hashlib
import weakref
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.analysis.signature import HOOKS, ModuleSignature
from orchestrator.analysis.watch import PythonWatch, hooked
from orchestrator.cluster.host import Key, named_tensors, simple_attributes
from orchestrator.cluster.links import Links
from orchestrator.cluster.remote import RemoteExecution
from orchestrator.containers.base import Container, containers
from orchestrator.containers.sharded import Sharded
from orchestrator.errors import ActorLost, PlacementError
from orchestrator.optim.optimizer import zero_grads
from orchestrator.optim.stepper import options_of
from orchestrator.storage.intercept import quietly, reporting, settle
from orchestrator.transport.frames import pack

_TRAINING = attrgetter("training")


def obstacle(model: nn.Module) -> str | None:
    """Why this model's members cannot move to workers."""
    found = containers(model, outermost=True)
    if not found:
        return "The model has no container to place. Put its sub-networks in orc.Ensemble, Split, Routed or Sharded."
    uses = Counter(map(id, _outside(model)))
    members = [
        (f"member {i} of {name or 'the model'}", m) for name, c in found.items() for i, m in enumerate(c.member_list())
    ]
    uses.update(id(tensor) for _, member in members for tensor in named_tensors(member).values())
    remedy = 'Remove that, or use the "local" placement.'
    for where, member in members:
        if any(getattr(module, hooks) for module in member.modules() for hooks in HOOKS) or hooked(
            [*member.parameters()]
        ):
            return f"There is a hook on {where}, which would run on a worker, out of your sight. {remedy}"
        for name, tensor in named_tensors(member).items():
            settle(tensor)
            if uses[id(tensor)] > 1:
                return (
                    f"`{name}` of {where} is shared with another part of the model, and would become a copy. {remedy}"
                )
            if type(tensor) not in (nn.Parameter, Tensor):
                return f"`{name}` of {where} is lazy, already placed, or not a plain tensor. {remedy}"
    return None


def _outside(module: nn.Module) -> Iterator[Tensor]:
    if not isinstance(module, Container):
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
        for child in module.children():
            yield from _outside(child)


class Placed:
    """One container's members, and how they looked when the workers last heard."""

    def __init__(self, container: Container, hosts: tuple[tuple[int, ...], ...]) -> None:
        self.container, self.replica = container, isinstance(container, Sharded)
        self.hosts = {worker: held for worker, held in enumerate(hosts) if held}
        self.members = container.member_list()
        self.look()

    def look(self) -> None:
        self.former: tuple[list[bool], PythonWatch] | None = None
        self.signatures = [ModuleSignature(member) for member in self.members]
        self.modules = [module for signature in self.signatures for module in signature.modules]
        self.flags, self.watch = list(map(_TRAINING, self.modules)), PythonWatch(self.signatures)

    def change(self) -> str | None:
        """None, "training" or "other"."""
        if not self.watch.changed():
            return None
        if self.former is not None and not self.former[1].changed():  # back from eval, or back to it
            (self.flags, self.watch), self.former = self.former, (self.flags, self.watch)
            return "training"
        flags = list(map(_TRAINING, self.modules))
        self._set_flags(self.flags)
        other = self.watch.changed()
        self._set_flags(flags)
        if other:
            return "other"
        self.former = self.flags, self.watch
        self.flags, self.watch = flags, PythonWatch(self.signatures)
        return "training"

    def _set_flags(self, flags: list[bool]) -> None:
        for module, flag in zip(self.modules, flags):
            vars(module)["training"] = flag


class WorkerSite:
    def __init__(self, model: nn.Module, links: Links) -> None:
        self.links, self._model, self.turn = links, model, RLock()
        found = containers(model, outermost=True)
        self.placed = {name: Placed(found[name], hosts) for name, hosts in links.plan.members.items()}
        self._types = {plain: reporting(plain, self._use) for plain in (nn.Parameter, Tensor)}
        self._keys: dict[Tensor, Key] = {}
        self._tensors: dict[Key, Tensor] = {}
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepping: dict[int, tuple[list[int], list[Tensor]]] = {}  # by optimiser: its workers and parameters
        self._ahead = self._touched = self._grads_away = self._grads_here = False
        self._steps = 0
        self._note_home()

    def open(self) -> None:
        # Drawing the workers' seeds would shift the random numbers that the user's loop sees.
        base = hashlib.sha256(torch.get_rng_state().numpy().tobytes()).digest()
        self._load()
        self.links.ask({n: ("seed", (int.from_bytes(base[:7]) + n,)) for n in range(len(self.links))}, setup=True)
        for name, placed in self.placed.items():
            placed.container.remote, placed.container.site = RemoteExecution(self, name), self

    def _load(self) -> None:
        for name, placed in self.placed.items():
            options = placed.container.execution, placed.container.cuda_graphs, placed.replica
            requests = {}
            for worker, held in placed.hosts.items():
                try:
                    packed = pack({i: placed.members[i] for i in held})
                except Exception as error:
                    raise PlacementError(
                        f"The members of {name or 'the model'} cannot be sent to a worker: {error}"
                    ) from error
                requests[worker] = "load", (name, packed, *options)
            self.links.ask(requests, setup=True)
        self._tensors = {
            (name, i, own): tensor
            for name, placed in self.placed.items()
            for i, member in enumerate(placed.members)
            for own, tensor in named_tensors(member).items()
        }
        self._keys = {tensor: key for key, tensor in self._tensors.items()}
        self._grads_here = any(tensor.grad is not None for tensor in self._keys)
        for tensor in self._keys:
            tensor.__class__ = self._types[type(tensor)]

    def _take_back(self) -> None:
        """Make the coordinator's tensors ordinary again, with all that the workers know if they can still be asked."""
        try:
            with quietly():
                for optimizer in list(self._optimizers.values()):
                    optimizer.gather_state()
                self._use_grads()
                self._use_values()
        finally:
            for tensor in self._keys:
                tensor.__class__ = type(tensor).__base__  # type: ignore[assignment]
            self._keys, self._tensors, self._touched = {}, {}, False

    def close(self) -> None:
        lost = self.links.lost
        try:
            self._take_back()
        except ActorLost:
            if lost is None:
                raise
        finally:
            for placed in self.placed.values():
                placed.container.remote = placed.container.site = None
            self.links.close()

    def _note_home(self) -> None:
        self.links.state_of_model = (
            f"The placed members in this process have their weights of step {self._steps} of this placement; the rest "
            "of the model has gone on, and the members' optimiser state is lost. Reload your last checkpoint."
        )

    def _use(self, use: str) -> None:
        if use in ("graph", "hook"):
            raise PlacementError(
                "Gradient hooks, autograd.grad and backward(inputs=...) cannot reach the parameters of placed members. "
                'Call backward() and read .grad, or use the "local" placement.'
            )
        (self._use_grads if use == "grad" else self._use_values)()

    def _use_values(self) -> None:
        if self._ahead and self.links.lost is None:
            unchanged = [placed for placed in self.placed.values() if not placed.watch.changed()]
            for values in reversed(self.links.ask_all("values")):  # of replicas, worker 0's are kept
                for (name, i), (tensors, attributes) in values.items():
                    self._receive(name, i, tensors, attributes if self.placed[name] in unchanged else None)
            for placed in unchanged:
                if placed.watch.changed():
                    placed.watch, placed.former = PythonWatch(placed.signatures), None
            self._ahead = False
            self._note_home()
        self._touched = self._grads_here = True  # a differentiable use would leave a gradient here

    def _receive(self, name: str, i: int, tensors: dict[str, Tensor], attributes: list[dict] | None) -> None:
        for own, value in tensors.items():
            tensor = self._tensors.get((name, i, own))
            if tensor is not None and tensor.shape == value.shape:
                tensor.data.copy_(value)
            elif tensor is not None:
                tensor.data = value.to(tensor.device)
        for module, theirs in zip(self.placed[name].signatures[i].modules, attributes or ()):
            ours = simple_attributes(module)
            for attribute, value in theirs.items():
                old = ours.get(attribute)
                if isinstance(value, Tensor) and isinstance(old, Tensor):
                    if not torch.equal(value := value.to(old.device), old):
                        vars(module)[attribute] = value
                elif isinstance(value, Tensor) or isinstance(old, Tensor) or value != old:
                    vars(module)[attribute] = value

    def _use_grads(self) -> None:
        if self._grads_away and self.links.lost is None:
            self._grads_away = False
            for grads in self.links.ask_all("take_grads"):
                for key, grad in grads.items():
                    parameter = self._tensors[key]
                    grad = grad.to(parameter.device)
                    parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
        self._grads_here = True

    def before_computing(self, name: str | None = None) -> None:
        """Tell the workers what the user has changed since they last computed."""
        placed = None if name is None else self.placed[name]
        if placed is not None and placed.container.member_list() != placed.members:
            raise PlacementError("Members cannot be added or removed while they are placed. Do it outside orc.place.")
        change = None if placed is None else placed.change()
        if change == "other":
            self._take_back()
            if (reason := obstacle(self._model)) is not None:
                raise PlacementError(reason)
            for each in self.placed.values():
                each.look()
            self._load()
        elif change == "training" and placed is not None:
            for worker, held in placed.hosts.items():
                flags = {i: list(map(_TRAINING, placed.signatures[i].modules)) for i in held}
                self.links.queue(worker, "set_training", name, flags)
        if self._touched:
            values: list[dict] = [{} for _ in range(len(self.links))]
            with quietly():
                for key, tensor in self._tensors.items():
                    for worker in self._hosts(key):
                        values[worker].setdefault(key[:2], {})[key[2]] = tensor.detach().requires_grad_(
                            tensor.requires_grad
                        )
            self.links.tell({worker: ("set_values", (own,)) for worker, own in enumerate(values)})
        self._touched, self._ahead = False, True

    def after_backward(self) -> None:
        self._grads_away = True

    def _hosts(self, key: Key) -> list[int]:
        return [worker for worker, held in self.placed[key[0]].hosts.items() if key[1] in held]

    def _send_grads(self, replicas: bool) -> None:
        """Move members' gradients that are here to their workers. Replicas get a copy, for one step."""
        if not self._grads_here and not (replicas and any(placed.replica for placed in self.placed.values())):
            return
        grads: dict[int, dict[Key, Tensor]] = {}
        with quietly():
            for key, parameter in self._tensors.items():
                replica = self.placed[key[0]].replica
                if parameter.grad is not None and (replicas or not replica):
                    for worker in self._hosts(key):
                        grads.setdefault(worker, {})[key] = parameter.grad
                    if not replica:
                        parameter.grad, self._grads_away = None, True
        self.links.tell({worker: ("add_grads", (own,)) for worker, own in grads.items()})

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._keys

    def start_optimizer(self, key: int, optimizer: Any, recipe: Any, groups: list[dict], states: dict) -> None:
        options = [options_of(group) for group in groups]
        held = [[self._keys[p] for p in group["params"] if p in self._keys] for group in groups]
        requests = {}
        for worker in range(len(self.links)):
            own = [[k for k in keys if worker in self._hosts(k)] for keys in held]
            saved = {k: states[self._tensors[k]] for keys in own for k in keys if self._tensors[k] in states}
            if any(own):
                requests[worker] = "start_optimizer", (key, tuple(recipe), own, options, saved)
        self.links.ask(requests, setup=True)
        self._optimizers[key] = optimizer
        self._stepping[key] = list(requests), [self._tensors[k] for keys in held for k in keys]
        for parameter in self._stepping[key][1]:
            states.pop(parameter, None)

    def stop_optimizer(self, key: int) -> dict[Tensor, dict]:
        workers, _ = self._stepping.pop(key)
        self._optimizers.pop(key, None)
        states = {}
        for own in self.links.ask(dict.fromkeys(workers, ("stop_optimizer", (key,)))).values():
            for k, state in own.items():
                device = self._tensors[k].device
                states[self._tensors[k]] = {
                    n: v.to(device) if isinstance(v, Tensor) and v.dim() else v for n, v in state.items()
                }
        return states

    def step(self, key: int, options: list[dict] | None) -> None:
        self.before_computing()
        self._send_grads(replicas=True)
        self.links.tell_soon(dict.fromkeys(self._stepping[key][0], ("step", (key, options and copy.deepcopy(options)))))
        self._steps += 1

    def zero_grad(self, key: int, set_to_none: bool) -> None:
        workers, parameters = self._stepping[key]
        for worker in workers:
            self.links.queue(worker, "zero_grad", key, set_to_none)
        if self._grads_here or any(placed.replica for placed in self.placed.values()):
            with quietly():
                zero_grads(parameters, set_to_none)

    def _find(self, container: nn.Module) -> tuple[str, Placed]:
        return next((name, placed) for name, placed in self.placed.items() if placed.container is container)

    def squared_norms(self, container: nn.Module) -> Tensor:
        name, placed = self._find(container)
        self._send_grads(replicas=False)
        squares = torch.zeros(len(placed.members), dtype=torch.float64)
        for worker, own in self.links.ask(dict.fromkeys(placed.hosts, ("squared_norms", (name,)))).items():
            squares[list(placed.hosts[worker])] = own
        return squares

    def scale_grads(self, container: nn.Module, factors: Tensor) -> None:
        name, placed = self._find(container)
        for worker, held in placed.hosts.items():
            self.links.queue(worker, "scale_grads", name, factors[list(held)])
