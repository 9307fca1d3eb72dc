"""What a member is made of, and a key that is equal only for members that look alike.

One member's Python stands in for its whole group. So the key holds everything that Python can read from the member:
exact types, attribute values (a Parameter's too), shapes, dtypes, devices, `training`, and
which parameters are trained.
"""

import hashlib
import random
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.compat import modules as compat
from orchestrator.compat.modules import HOOKS, RNN_CACHES, TABLES
from orchestrator.compat.tensors import have_hooks
from orchestrator.watch import values
from orchestrator.watch.guards import MISSING, Entry, Watch, attributes_of, identity, whole
from orchestrator.watch.intercept import Reporting

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_GENERATORS = (random.Random, torch.Generator, np.random.Generator, np.random.RandomState)
_MAX_DEPTH = 12


class Unfusable(Exception):
    """Why members must run in the loop, worded to follow 'it'."""


class KeepsState(Unfusable):
    """The members will not fuse in any later call either."""

    def __init__(self, reason: str = "changes its own attributes in forward") -> None:
        super().__init__(reason)


class LoopRaised(Unfusable):
    """The mistake is the caller's, and the loop will report it. It says nothing about the members."""


class Slower(Unfusable):
    """The members could fuse, but the loop is faster."""


class Aspect(Enum):
    """The things in which members can differ, each with the words for it."""

    TYPE = "the type of {}"
    LAYERS = "the layers of {}"
    ATTRIBUTE = "`{}`"
    MODE = "the mode `{}`"
    DROPOUT_RATE = "the rate `{}`"
    WIDTH = "the width `{}`"
    TIES = "which weights are tied or frozen"
    SHARING = "which frozen weights it shares"
    SHAPE = "the shape of `{}`"
    KIND = "the dtype, device or requires_grad of `{}`"


class Holder:
    """Marks the containers, which this layer cannot import."""

    transient: tuple[str, ...]  # the attributes that are caches and connections, which are never copied or pickled


class ModuleSignature:
    """One member's modules and tensors, in an order that is the same for look-alikes."""

    def __init__(
        self,
        member: nn.Module,
        is_trained: Callable[[Tensor], bool] = lambda tensor: tensor.requires_grad,
        shared: Collection[int] = (),
        nested: bool = False,
    ) -> None:
        """`shared` are the ids of frozen tensors that other members hold too, and which stay where they are.

        With `nested`, a container inside the member counts as a plain list of layers.
        """
        self.member = member
        self.paths = dict(member.named_modules())
        self.modules = list(self.paths.values())
        self.has_containers = any(isinstance(module, Holder) for module in self.modules)
        self.trainable: list[Tensor] = []
        self.constant: list[Tensor] = []  # frozen parameters and buffers
        self.shared: list[Tensor] = []
        self.dropouts = [module for module in self.modules if type(module) is nn.Dropout]
        self.held: dict[int, tuple[str, Any]] = {}  # by id: the values in its attributes that can change, with names
        self.reason: str | None = None
        self.key: dict[tuple[Aspect, str], Any] = {}  # by aspect, and the layer, attribute or tensor
        self._names: dict[int, str] = {id(module): path for path, module in self.paths.items()}
        self._tensor_names: dict[int, str] = {}

        homes = [
            (table, name, tensor, path)
            for path, module in self.paths.items()
            for table in (compat.own_parameters(module), compat.own_buffers(module))
            for name, tensor in table.items()
            if tensor is not None
        ]
        for _, name, tensor, path in homes:
            if id(tensor) not in self._tensor_names:
                self._tensor_names[id(tensor)] = f"{path}.{name}".lstrip(".")
                if id(tensor) in shared:
                    self.shared.append(tensor)
                else:
                    (self.trainable if is_trained(tensor) else self.constant).append(tensor)
        self.tensors = self.trainable + self.constant
        self.position = {id(tensor): k for k, tensor in enumerate(self.tensors)}
        places = {id(tensor): k for k, tensor in enumerate((*self.tensors, *self.shared))}
        self.homes = [(table, name, places[id(tensor)]) for table, name, tensor, _ in homes]
        self._describe_all(nested)

    def key_without(self, *aspects: Aspect) -> Hashable:
        return tuple(entry for entry in self.key.items() if entry[0][0] not in aspects)

    def name(self, tensor: Tensor) -> str:
        return self._tensor_names[id(tensor)]

    def with_attributes(self) -> list[Tensor]:
        """Its dense tensors, with those in plain attributes."""
        found = (*self.tensors, *(value for _, value in self.held.values() if isinstance(value, Tensor)))
        return [tensor for tensor in found if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)]

    def plain_names(self) -> set[str]:
        """Of the attributes that hold its tensors, torch's own layers and constants."""
        found = {name for _, name, _ in self.homes}
        for module in self.modules:
            found.update(name for name, value in vars(module).items() if values.is_constant(value))
            for name, layer in compat.children(module).items():
                if layer is None or all(map(is_torchs, layer.modules())):
                    found.add(name)
        return found

    def _refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _describe_all(self, nested: bool) -> None:
        for path, module in self.paths.items():
            where = f"layer {path!r}" if path else "itself"
            if isinstance(module, Holder) and not nested:
                self._refuse(f"holds a container ({where}), which fuses its own members")
                return
            if isinstance(module, torch.jit.ScriptModule) or compat.is_compiled(module):
                self._refuse(f"is compiled or scripted ({where})")
                return
            if any(getattr(module, hooks) for hooks in HOOKS):
                self._refuse(f"has a hook on {where}, which must see this member's own values")
            prefix = f"{path}." if path else ""
            self.key[Aspect.TYPE, where] = _type_of(module)
            self.key[Aspect.LAYERS, where] = tuple(
                (name, self._names.get(id(child))) for name, child in compat.children(module).items()
            )
            caches: Collection[str] = RNN_CACHES if isinstance(module, nn.RNNBase) else ()
            caches = module.transient if isinstance(module, Holder) else caches
            for name, value in vars(module).items():
                if name not in _BOOKKEEPING and name not in caches:
                    self.key[_aspect_of(module, name), prefix + name] = self._describe(value, prefix + name, 0)
        self.key[Aspect.TIES, ""] = tuple((name, k) for _, name, k in self.homes)
        self.key[Aspect.SHARING, ""] = tuple((self.name(t), id(t)) for t in self.shared)
        for tensor in self.tensors:
            self._describe_own(tensor)
        if len({(tensor.dtype, tensor.device) for tensor in self.trainable}) > 1:
            self._refuse("has trainable parameters of several dtypes or devices")

    def _describe_own(self, tensor: Tensor) -> None:
        name = self.name(tensor)
        if nn.parameter.is_lazy(tensor):
            self._refuse("has a lazy layer that has not run yet")
            return
        # Out-of-tree devices implement their tensors as subclasses.
        ordinary = type(tensor) in (nn.Parameter, Tensor) or isinstance(tensor, Reporting)
        ordinary = ordinary or tensor.device.type not in ("cpu", "cuda")
        if not ordinary or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            self._refuse(f"holds `{name}`, which is not an ordinary dense tensor")
        elif tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            self._refuse(f"holds `{name}`, which needs a gradient but is not a Parameter")
        elif tensor.device.type == "cpu" and tensor.untyped_storage().is_shared():
            self._refuse(f"keeps `{name}` in memory that other processes share")
        elif have_hooks([tensor]):
            self._refuse(f"has a gradient hook on `{name}`")
        self.key[Aspect.SHAPE, name] = tensor.shape
        trained = self.position[id(tensor)] < len(self.trainable)
        self.key[Aspect.KIND, name] = tensor.dtype, tensor.device, trained
        for attribute, value in vars(tensor).items():
            self.key[Aspect.ATTRIBUTE, f"{name}.{attribute}"] = self._describe(value, f"{name}.{attribute}", 0)

    def _describe(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if values.is_constant(value):
            return kind, value
        if issubclass(kind, _GENERATORS):
            self._refuse(f"draws from its own random generator, `{name}`")
            return None
        # A module outside the member that has no tensor, as transformers keeps for its kernels, is a plain object.
        if issubclass(kind, nn.Module) and (id(value) in self._names or _has_tensors(value)):
            if id(value) not in self._names:
                self._refuse(f"refers, in `{name}`, to a module that is not one of its layers")
            return self._names.get(id(value))
        if issubclass(kind, Tensor):
            return self._describe_tensor(value, name)
        if issubclass(kind, type | types.ModuleType):
            return value
        if (found := values.contents(name, value)) is None and callable(value):
            return value  # a compiled function, which does the same for every member that has it
        if found is None or depth > _MAX_DEPTH:
            self._refuse(f"holds `{name}` ({kind.__name__}), which cannot be compared between members")
            return None
        self.held[id(value)] = name, value
        if issubclass(kind, np.ndarray):
            return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
        parts = [*found.held, attributes_of(value), *(entry.then for entry in values.slot_entries(name, value))]
        described = tuple(self._describe(part, name, depth + 1) for part in parts if self.reason is None)
        return kind, id(value.__globals__) if kind is types.FunctionType else None, described

    def _describe_tensor(self, value: Tensor, name: str) -> Any:
        if id(value) in self.position or value.requires_grad or value.layout != torch.strided or value.is_meta:
            self._refuse(f"keeps a parameter, a buffer or a computed tensor in the plain attribute `{name}`")
            return None
        self.held[id(value)] = name, value
        return value.shape, value.dtype, value.device, hashlib.sha256(values.bytes_of(value)).digest()

    def entries(self) -> list[Entry]:
        """For a Watch: all the Python state of the member, as it is now."""
        found: list[Entry] = [whole("a member's tensor", vars(tensor)) for tensor in self.tensors]
        for module in self.modules:
            attributes = vars(module)
            found += [identity("a member", module), whole("a member", attributes)]
            for name in TABLES:
                if isinstance(table := attributes.get(name), dict):  # a scripted module's are not
                    found.append(whole("a member", table))
        for name, value in self.held.values():
            what = f"`{name}` of a member"
            if isinstance(value, Tensor):
                found.append(values.tensor_values(what, value))
                continue
            found += [*(values.contents(what, value) or values.NOTHING).entries, *values.slot_entries(what, value)]
            if values.is_changeable(type(value)):
                found.append(identity(what, value))
        return found


def is_torchs(layer: nn.Module) -> bool:
    """Does it run only torch's code, and leave its input alone?"""
    attributes = vars(layer)
    changed = "forward" in attributes or attributes.get("inplace") or any(attributes.get(name) for name in HOOKS)
    return type(layer).__module__.startswith("torch.") and not changed


def _has_tensors(module: nn.Module) -> bool:
    """Without `parameters()`, which would end the fast path."""
    inner = (child for child in compat.children(module).values() if child is not None)
    return bool(compat.own_parameters(module) or compat.own_buffers(module)) or any(map(_has_tensors, inner))


def watch_members(signatures: Iterable[ModuleSignature]) -> Watch:
    return Watch(entry for signature in signatures for entry in signature.entries())


def _aspect_of(module: nn.Module, attribute: str) -> Aspect:
    if type(module) is nn.Dropout and attribute == "p":
        return Aspect.DROPOUT_RATE
    if attribute == "training":
        return Aspect.MODE
    return Aspect.WIDTH if attribute in ("in_features", "out_features") else Aspect.ATTRIBUTE


def _type_of(module: nn.Module) -> Any:
    """Torch makes a class of its own for each layer that has a parametrization, such as weight_norm."""
    if "parametrizations" in compat.children(module):
        return "parametrized", nn.utils.parametrize.type_before_parametrizations(module)
    return type(module)


def difference(one: ModuleSignature, other: ModuleSignature) -> str | None:
    """The first thing in which two members differ."""
    for aspect, where in one.key | other.key:
        if one.key.get((aspect, where), MISSING) != other.key.get((aspect, where), MISSING):
            return aspect.value.format(where)
    return None
