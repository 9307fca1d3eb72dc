"""What the containers share: options, the current Execution, and finding containers in a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from threading import RLock
from typing import Any, NoReturn, Self

import torch
from torch import nn

from orchestrator.base.cache import BoundedCache
from orchestrator.compat.autograd import under_transform
from orchestrator.compat.dispatch import caller
from orchestrator.compat.modules import children, own_parameters
from orchestrator.containers.execution import Execution, Site, StaysHere
from orchestrator.containers.group import Group
from orchestrator.containers.grouping import Grouping
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import InputError, PlacementError, one_of
from orchestrator.members.signature import Holder
from orchestrator.storage.stack import Stack
from orchestrator.watch import recording

EXECUTIONS = ("auto", "loop", "fused")
Members = Iterable[nn.Module] | Mapping[str, nn.Module] | nn.ModuleDict
_REMEMBERED_SLICES = 8


class Container(nn.Module, Holder):
    """A module that holds members."""

    execution: str
    has_optimizer = False  # whether orc.optimizer was made for it
    transient: tuple[str, ...] = ("_local", "_slices", "_turn", "remote", "site", "stays", "has_optimizer", "slice_of")
    _local: tuple[str, LocalExecution] | None = None
    remote: Any = None
    site: Site | None = None
    stays: str | None = None  # inside orc.place: why its members are not on the workers

    def member_list(self) -> list[nn.Module]:
        return list(children(self).values())

    def engine(self) -> Execution:
        if self.remote is not None:
            return self.remote
        if self._local is None or self._local[0] != self.execution:
            one_of("execution", self.execution, EXECUTIONS)
            self._local = self.execution, LocalExecution(self.execution)
        return self._local[1]

    def stacks(self) -> list[Stack]:
        return [] if self._local is None else self._local[1].groupings.stacks

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever walks the model is likely to use the Parameters, or their type. A recording does so by stacks.
        for stack in self.stacks() if recording.active() is None else ():
            stack.fast_path.before_use()
        return super().named_modules(*args, **kwargs)

    def _dispatch(self, loop: Callable[..., Any], engine: Callable[..., Any], *args: Any) -> Any:
        """Tracers and function transforms get the plain loop; torch.compile leaves the engine alone."""
        traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
        if not traced and torch.compiler.is_compiling():
            return torch.compiler.disable(self._dispatch)(loop, engine, *args)
        traced = traced or under_transform()
        if traced and self.remote is not None:
            raise PlacementError("A placed container cannot be exported, traced or transformed. Leave orc.place first.")
        for stack in self.stacks() if traced else ():  # a tracer would record the Parameters' first use as ours
            stack.fast_path.release()
        if traced or (self.execution == "loop" and self.remote is None):
            return loop(*args)
        # Threads take turns: an engine keeps notes on the call, and has one stand-in for each group.
        with self.turn():
            with suppress(StaysHere):
                return engine(*args)
            return loop(*args)

    def turn(self) -> RLock:
        return vars(self).setdefault("_turn", RLock()) if self.site is None else self.site.turn

    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError(
            f"torch.jit.script cannot compile a {type(self).__name__}. Use torch.jit.trace or torch.export, which "
            "both see the plain loop; a Routed container must be in eval mode."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self.transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Stored containers may have two options that had no effect."""
        super().__setstate__({name: value for name, value in state.items() if name != "cuda_graphs"})
        self.execution = "auto" if self.execution == "streams" else self.execution


class MemberList(Container, nn.ModuleList):
    """A container that is also the `nn.ModuleList` of its members. Members that came in a dict keep their names."""

    _options: tuple[str, ...]
    _named = False
    slice_of: "tuple[MemberList, range] | None" = None

    def __init__(self, members: Members, execution: str) -> None:
        kind = type(self).__name__
        one_of("execution", execution, EXECUTIONS)
        if not isinstance(members, Iterable) or isinstance(members, nn.Sequential):
            raise InputError(f"{kind} takes a list of modules, or a dict of them, not one {type(members).__name__}.")
        named = isinstance(members, Mapping | nn.ModuleDict) or getattr(members, "_named", False)
        entries: list[tuple[Any, Any]] = list(members.items() if named else enumerate(members))  # type: ignore[union-attr]
        for key, member in entries:
            if not isinstance(member, nn.Module):
                raise InputError(f"Member {key} of this {kind} is a {type(member).__name__}; it must be an nn.Module.")
        nn.ModuleList.__init__(self)
        self.execution = execution
        if named:
            self._named = True
        for key, member in entries:
            self._put(key if named else str(key), member)

    def _put(self, name: Any, member: nn.Module) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise InputError(f"A member's name must be text, not empty and without a dot, but one is {name!r}.")
        children(self)[name] = member  # not add_module, which refuses names such as "train" and "type"

    def keys(self) -> list[str]:
        return list(children(self))

    def values(self) -> list[nn.Module]:
        return self.member_list()

    def items(self) -> list[tuple[str, nn.Module]]:
        return list(children(self).items())

    def __contains__(self, item: object) -> bool:
        return item in children(self) if isinstance(item, str) else any(item is member for member in self)

    def _name(self, index: Any) -> str:
        if isinstance(index, str):
            return index
        return self.keys()[index] if self._named else str(range(len(self))[index])

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            self._note_taken_out(1)
            return children(self)[self._name(index)]
        part = self._with(self.items()[index])
        # Slices are made anew for each call, so the engine, with its checks, is kept for them here.
        key = tuple(map(id, part)), self.execution
        known = vars(self).setdefault("_slices", BoundedCache(_REMEMBERED_SLICES))
        if key not in known:
            known[key] = LocalExecution(self.execution, guest=True)
        part._local = self.execution, known[key]
        whole, rows = self.slice_of or (self, range(len(self)))
        part.slice_of = whole, rows[index]
        vars(part)["_turn"] = vars(self).setdefault("_turn", RLock())
        return part

    def __iter__(self) -> Iterator[nn.Module]:
        self._note_taken_out(len(self))
        return super().__iter__()

    def _note_taken_out(self, count: int) -> None:
        """If the user's own code has asked, it may be about to call the members one by one, or to prune them."""
        if torch.compiler.is_compiling() or self.remote is not None:
            return
        if not str(caller(2).f_globals.get("__name__")).startswith(("orchestrator.", "torch.")):
            engine: Any = self.engine()
            engine.taken_out += count
            for stack in self.stacks():
                stack.forget_edges()

    def __setitem__(self, index: Any, member: nn.Module) -> None:
        if not self._named:
            return super().__setitem__(index, member)
        return self._put(self._name(index), member)

    def __delitem__(self, index: Any) -> None:
        if not self._named:
            return super().__delitem__(index)
        for name in self.keys()[index] if isinstance(index, slice) else [self._name(index)]:
            del children(self)[name]
        return None

    def _require_numbered(self) -> None:
        if self._named:
            raise InputError("The members of this container have names. Add one as container[name] = member.")

    def append(self, module: nn.Module) -> Self:
        self._require_numbered()
        return super().append(module)

    def extend(self, modules: Iterable[nn.Module]) -> Self:
        self._require_numbered()
        return super().extend(modules)

    def insert(self, index: int, module: nn.Module) -> None:
        self._require_numbered()
        super().insert(index, module)

    def __add__(self, other: Iterable[nn.Module]) -> Self:
        self._require_numbered()
        return self._with([("", member) for member in (*self, *other)])

    def __repr__(self) -> str:
        return nn.Module.__repr__(self) if self._named else super().__repr__()

    def _with(self, entries: list[tuple[str, nn.Module]]) -> Self:
        other = type(self).__new__(type(self))
        members = dict(entries) if self._named else [member for _, member in entries]
        MemberList.__init__(other, members, self.execution)
        vars(other).update({name: getattr(self, name) for name in (*self._options, "training")})
        return other

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Critics are frozen for a part of every step. Torch's walk over their Parameters would end the fast path."""
        switchable = isinstance(requires_grad, bool) and all(stack.fast_path.can_switch for stack in self.stacks())
        grouping = self.latest_grouping() if switchable and not own_parameters(self) else None
        if grouping is None or not all(group.owns_all_parameters for group in grouping.groups):
            return super().requires_grad_(requires_grad)
        for stack in grouping.stacks:
            stack.enter_recording()
            stack.fast_path.switch(requires_grad)
        return self

    def latest_grouping(self) -> Grouping | None:
        """That of the latest call in this process, if it still holds and has every member in a group."""
        return None if self._local is None else self._local[1].groupings.latest(self.member_list())

    def whole_groups(self) -> list[Group]:
        """The groups that are a stack each, as the next call would have them. Empty if the members are not here."""
        engine = self.engine()
        with self.turn():
            grouping = engine.grouping(self.member_list()) if isinstance(engine, LocalExecution) else None
        return [group for group in grouping.groups if group.stack_rows is None] if grouping else []

    def _require_members(self) -> int:
        if not len(self):
            raise InputError(f"This {type(self).__name__} has no members. Append some before calling it.")
        return len(self)


def containers(model: nn.Module, outermost: bool = False) -> dict[str, Container]:
    """The containers in `model`, by their names in it."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected the model, an nn.Module, but got a {type(model).__name__}.")
    found = {name: module for name, module in model.named_modules() if isinstance(module, Container)}
    inside = {id(inner) for outer in found.values() for inner in outer.modules() if inner is not outer}
    return {name: container for name, container in found.items() if not (outermost and id(container) in inside)}
