"""The arguments of a function under `orc.for_each`, and which of them each member gets its own part of."""

import copy
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from orchestrator.compat.modules import parameters_in
from orchestrator.containers.base import MemberList
from orchestrator.errors import InputError
from orchestrator.optim.groups import PerMember
from orchestrator.optim.optimizer import Optimizer
from orchestrator.watch.arguments import entries_of, flatten, kind_of, with_entries

InDims = int | Sequence[int | None] | None
_DIVISIBLE = (Tensor, MemberList, optim.Optimizer, PerMember)


class Argument(NamedTuple):
    key: int | str  # its position or keyword
    name: str
    value: Any
    dim: int | None


class Part(NamedTuple):
    """A container, optimiser, tensor or `per_member` that is divided among the members."""

    name: str  # of the argument that it is, or is in
    value: Any
    dim: int


class Parameters:
    """The names of a function's parameters, and the axis that `in_dims` gives each."""

    def __init__(self, function: Callable[..., Any], in_dims: InDims) -> None:
        entries = in_dims if isinstance(in_dims, Sequence) else [in_dims]
        if any(dim is not None and type(dim) is not int for dim in entries):
            raise InputError(f"in_dims={in_dims!r} must be an axis, or have an axis or None for each argument.")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # a compiled function
            parameters = []
        self._names = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._in_dims, self._is_method = in_dims, self._names[:1] == ["self"]
        self.has_own_active = "active" in self._names
        self.takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Argument]:
        names, in_dims = self._names, self._in_dims
        places = [*range(len(args)), *(names.index(name) if name in names else len(names) for name in kwargs)]
        if not isinstance(in_dims, Sequence):
            dims = [None if self._is_method and place == 0 else in_dims for place in places]
        else:
            given = [None] * self._is_method + list(in_dims)
            if not max(places, default=-1) < len(given) <= max(len(names), len(places)):
                raise InputError(
                    f"in_dims={in_dims!r} has {len(in_dims)} entries, but the call has "
                    f"{len(places) - self._is_method} arguments. Give one for each, None for the same for all members."
                )
            dims = [given[place] for place in places]
        keys: list[Any] = [*range(len(args)), *kwargs]
        shown = [names[key] if type(key) is int and key < len(names) else str(key) for key in keys]
        return list(map(Argument, keys, shown, (*args, *kwargs.values()), dims))


class Arguments:
    """Those of one call."""

    def __init__(self, arguments: list[Argument], active: Any = None) -> None:
        self._arguments = arguments
        self.parts = self._find_parts()
        if not any(isinstance(part.value, MemberList) for part in self.parts):  # the None was meant for tensors
            self._arguments = [one._replace(dim=0) if isinstance(one.value, MemberList) else one for one in arguments]
            self.parts = self._find_parts()
        self.containers: list[MemberList] = self._each_once(MemberList)
        self.optimizers: list[Optimizer] = self._each_once(Optimizer)
        if not self.containers:
            raise InputError("for_each needs an orc.Split or an orc.Ensemble among the arguments, for its members.")
        self.size = len(self.containers[0])
        for part in self.parts:
            self._check(part)
        self.active = None if active is None else torch.as_tensor(active)
        if self.active is not None and (self.active.dtype, self.active.shape) != (torch.bool, (self.size,)):
            raise InputError(
                f"active must have a bool for each of the {self.size} members, but it is {self.active.dtype} of shape "
                f"{tuple(self.active.shape)}."
            )

    def _find_parts(self) -> list[Part]:
        parts: list[Part] = []
        # The loop may append tensors to a list that had none, and those are not to be divided.
        self._left_whole: set[tuple[int, int | str]] = set()
        self.replaced(parts.append)
        return parts

    def _each_once(self, kind: type) -> list[Any]:
        return list({id(part.value): part.value for part in self.parts if isinstance(part.value, kind)}.values())

    def name_of(self, value: Any) -> str:
        return next(part.name for part in self.parts if part.value is value)

    def _check(self, part: Part) -> None:
        name, value, dim = part
        if isinstance(value, Tensor):
            if -value.dim() <= dim < value.dim() and value.shape[dim] == self.size:
                return
            problem = f"has shape {tuple(value.shape)}"
            remedy = f"It needs {self.size} entries on axis {dim}, or None in in_dims to be the same for all."
            remedy += " Tensors of unlike shapes go in orc.per_member([...])."
        elif isinstance(value, optim.Optimizer):
            if isinstance(value, Optimizer):
                return
            raise InputError(
                f"The argument `{name}` is a stock {type(value).__name__}, which cannot step one member alone. Make "
                "it with orc.optimizer or, if that gives a stock one, pass one for each member in orc.per_member."
            )
        else:
            count = len(value.values if isinstance(value, PerMember) else value)
            if count == self.size > 0:
                return
            problem = f"has {count} {'values' if isinstance(value, PerMember) else 'members'}"
            remedy = "They must be as many, and at least one."
        first = self.name_of(self.containers[0])
        raise InputError(f"`{first}` has {self.size} members, and the argument `{name}` {problem}. {remedy}")

    def check_optimizers(self) -> None:
        """This looks at each parameter, so it is not for every call."""
        known = {id(p) for container in self.containers for p in parameters_in(container)} if self.optimizers else set()
        for optimizer in self.optimizers:
            if any(id(parameter) not in known for group in optimizer.param_groups for parameter in group["params"]):
                raise InputError(
                    f"The argument `{self.name_of(optimizer)}` has parameters that belong to no member of a container "
                    "among the arguments. Pass that container too or, if members have been removed or replaced, make "
                    "a new optimiser. To step only some members, pass the whole container, and `active=`."
                )

    def replaced(self, change: Callable[[Part], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with `change(part)` for each part. A list, dict or dataclass that has one is a copy."""
        values = {one.key: self._replaced(one.value, one, change) for one in self._arguments}
        keywords = {key: values.pop(key) for key in list(values) if isinstance(key, str)}
        return list(values.values()), keywords

    def whole(self) -> tuple[Any, ...]:
        """The arguments with None for each part: what all members get alike."""
        args, keywords = self.replaced(lambda _: None)
        return *args, *keywords.values()

    def signature(self) -> tuple[Hashable, list[Any]]:
        """A key that is equal for calls whose Python does the same, and the leaves of the arguments."""
        leaves, arrangement = flatten([one.value for one in self._arguments])
        flags = [leaf.requires_grad for leaf in leaves if isinstance(leaf, Tensor)]
        keys = [one.key for one in self._arguments]
        return (*map(kind_of, leaves), *flags, *keys, arrangement, self.active is None), leaves

    def _replaced(self, node: Any, argument: Argument, change: Callable[[Part], Any]) -> Any:
        if isinstance(node, _DIVISIBLE):
            if argument.dim is None and isinstance(node, Tensor | MemberList):
                return node
            return change(Part(argument.name, node, argument.dim or 0))
        if (id(node), argument.key) in self._left_whole:
            return node
        entries = (entries_of(node) or {}).items()
        changes = {key: new for key, item in entries if (new := self._replaced(item, argument, change)) is not item}
        if not changes:
            self._left_whole.add((id(node), argument.key))
        return with_entries(copy.copy(node), changes) if changes else node
