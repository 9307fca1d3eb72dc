"""The coordinator's record of one placed container: who holds its members, and what the user has changed in them.

`obstacle` says why a model's members cannot move to workers at all.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.cluster.hosted import named_tensors
from orchestrator.compat.modules import HOOKS
from orchestrator.compat.tensors import have_hooks
from orchestrator.containers.base import Container, containers
from orchestrator.containers.sharded import Sharded
from orchestrator.members.partition import overlapping_ids, shared_constants
from orchestrator.members.signature import Aspect, ModuleSignature, watch_members
from orchestrator.members.trial import Verdict, Verdicts
from orchestrator.storage import memory
from orchestrator.storage.fast_path import make_ordinary
from orchestrator.watch.guards import Watch


def obstacle(model: nn.Module) -> str | None:
    """The first reason, with its remedy, or None if they can."""
    found = containers(model, outermost=True)
    if not found:
        return "The model has no container to place. Put its sub-networks in orc.Ensemble, Split, Routed or Sharded."
    uses = Counter(map(id, _outside(model)))
    members = [
        (f"member {i} of {name or 'the model'}", m)
        for name, c in found.items()
        for i, m in enumerate(c.member_list())
        if c.stays is None
    ]
    for container in found.values():  # a frozen tensor that one container's members share goes to each worker once
        shared = shared_constants(container.member_list())
        own = (id(tensor) for member in container.member_list() for tensor in named_tensors(member).values())
        uses.update([*shared, *(key for key in own if key not in shared)])
    remedy = 'Remove that, or use the "local" placement.'
    for where, member in members:
        module_hooks = any(getattr(module, hooks) for module in member.modules() for hooks in HOOKS)
        if module_hooks or have_hooks([*member.parameters()]):
            return f"There is a hook on {where}, which would run on a worker, out of your sight. {remedy}"
        for name, tensor in named_tensors(member).items():
            make_ordinary(tensor)
            if tensor.is_meta:
                return (
                    f"`{name}` of {where} is on the meta device, so it has no values to send. Give the members their "
                    'weights first, as with to_empty(device="cpu") and load_state_dict.'
                )
            if uses[id(tensor)] > 1:
                return (
                    f"`{name}` of {where} is shared with another part of the model, and would become a copy. "
                    f"Only the members of one container may share a tensor, and it must be frozen. {remedy}"
                )
            if type(tensor) not in (nn.Parameter, Tensor):
                return f"`{name}` of {where} is lazy, already placed, or not a plain tensor. {remedy}"
        if overlapping_ids(ModuleSignature(member).with_attributes()).intersection(map(id, member.parameters())):
            return f"A weight of {where} shares its memory with another tensor, which would become a copy. {remedy}"
    return None


def _outside(module: nn.Module) -> Iterator[Tensor]:
    if not isinstance(module, Container):
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
        for child in module.children():
            yield from _outside(child)


_TRAINING = attrgetter("training")


class Change(Enum):
    NONE = auto()
    TRAINING = auto()  # only train and eval flags, which are cheap to send
    OTHER = auto()  # the members have to be sent again


class PlacedContainer:
    def __init__(self, name: str, container: Container, hosts: tuple[tuple[int, ...], ...]) -> None:
        self.name, self.container, self.replica = name, container, isinstance(container, Sharded)
        self.hosts = {worker: held for worker, held in enumerate(hosts) if held}
        self.picks = {worker: _selector(held) for worker, held in self.hosts.items()}  # of axis 0, for its members
        listed = [i for held in self.hosts.values() for i in held]
        self.positions = sorted(range(len(listed)), key=listed.__getitem__)  # of each member among the workers'
        self._in_order = listed == sorted(listed)
        self.members = container.member_list()
        self.must_send = False  # whatever a watch says
        self.look()

    def __str__(self) -> str:
        return self.name or "the model"

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Each worker's tensor, with its own members on axis 0, as one for all the members."""
        whole = torch.cat(parts)
        return whole if self._in_order else memory.taken(whole, self.positions)

    def look(self) -> None:
        """Take the members as they are now to be what the workers have."""
        shared = shared_constants(self.members)
        self.signatures = [ModuleSignature(member, shared=shared) for member in self.members]
        first, *others = (s.key_without(Aspect.DROPOUT_RATE, Aspect.ATTRIBUTE, Aspect.MODE) for s in self.signatures)
        self.uniform = not shared and all(key == first for key in others)
        self._modules = [module for signature in self.signatures for module in signature.modules]
        self._watch_again()
        self.verdicts = weakref.WeakKeyDictionary[Any, Verdicts]()  # by what is called: itself, or a function
        self.verdict = Verdict()  # on the latest call of its forward

    def kinds(self) -> list[Hashable]:
        """For each member, a key that is equal for those whose Python does the same."""
        flags = [tuple(map(_TRAINING, signature.modules)) for signature in self.signatures]
        keys = [
            i if s.reason else s.key_without(Aspect.DROPOUT_RATE, Aspect.MODE) for i, s in enumerate(self.signatures)
        ]
        return list(zip(keys, flags))

    def host_of(self, i: int) -> int:
        return next(worker for worker, held in self.hosts.items() if i in held)

    def _watch_again(self) -> None:
        self.flags, self.watch = list(map(_TRAINING, self._modules)), watch_members(self.signatures)
        self._other_mode: tuple[list[bool], Watch] | None = None

    def change(self) -> Change:
        """Since the last call. A change of flags is taken to be sent; after any other, call `look`."""
        if self.must_send or self.verdict.guards.change():
            return Change.OTHER
        if not self.watch.change():
            return Change.NONE
        if self._other_mode is not None and not self._other_mode[1].change():  # back from eval, or back to it
            (self.flags, self.watch), self._other_mode = self._other_mode, (self.flags, self.watch)
            return Change.TRAINING
        flags = list(map(_TRAINING, self._modules))
        _set_flags(self._modules, self.flags)
        more_than_flags = self.watch.change()
        _set_flags(self._modules, flags)
        if more_than_flags:
            return Change.OTHER
        self._other_mode = self.flags, self.watch
        self.flags, self.watch = flags, watch_members(self.signatures)
        return Change.TRAINING

    def shared_by(self, held: Iterable[int]) -> list[Tensor]:
        """The frozen tensors that these members share with any other."""
        return list({id(tensor): tensor for i in held for tensor in self.signatures[i].shared}.values())

    def replica_parameters(self) -> list[Tensor]:
        return list(self.members[0].parameters()) if self.replica else []

    def flags_of(self, worker: int) -> dict[int, list[bool]]:
        return {i: list(map(_TRAINING, self.signatures[i].modules)) for i in self.hosts[worker]}

    def take_flags(self, flags: dict[int, list[bool]]) -> None:
        """Those that members have been given on their workers."""
        for i, own in flags.items():
            _set_flags(self.signatures[i].modules, own)
        self._watch_again()


def _set_flags(modules: Iterable[nn.Module], flags: list[bool]) -> None:
    for module, flag in zip(modules, flags):
        vars(module)["training"] = flag


def _selector(held: tuple[int, ...]) -> slice | list[int]:
    return slice(held[0], held[-1] + 1) if held[-1] - held[0] + 1 == len(held) else list(held)
