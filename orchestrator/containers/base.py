"""What the containers share: options, the current Execution, and finding containers in a model."""

from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any, Self

import torch
from torch import Tensor, nn

from orchestrator.analysis.signature import Holder
from orchestrator.containers.execution import Execution, Site
from orchestrator.containers.local import LocalExecution
from orchestrator.errors import InputError, PlacementError, one_of
from orchestrator.storage.stack import Stack

EXECUTIONS = ("auto", "loop", "fused", "streams")


class Container(nn.Module, Holder):
    """A module that holds members."""

    execution: str
    cuda_graphs = False
    has_optimizer = False  # whether orc.optimizer was made for it
    # Caches and connections: never copied or pickled.
    _local: tuple[tuple[str, bool], LocalExecution] | None = None
    remote: Any = None
    site: Site | None = None

    def member_list(self) -> list[nn.Module]:
        return list(self._modules.values())  # type: ignore[arg-type]

    def engine(self) -> Execution:
        if self.remote is not None:
            return self.remote
        options = self.execution, self.cuda_graphs
        if self._local is None or self._local[0] != options:
            one_of("execution", self.execution, EXECUTIONS)
            self._local = options, LocalExecution(self.execution, cuda_graphs=self.cuda_graphs)
        return self._local[1]

    def stacks(self) -> list[Stack]:
        return [] if self._local is None else self._local[1].groupings.stacks

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        for stack in self.stacks():  # whoever walks the model is likely to use the Parameters, or their type
            stack.wake()
        return super().named_modules(*args, **kwargs)

    def _dispatch(self, loop: Callable[..., Any], engine: Callable[..., Any], *args: Any) -> Any:
        """Tracers and function transforms get the plain loop; torch.compile leaves the engine alone."""
        traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
        if not traced and torch.compiler.is_compiling():
            return torch.compiler.disable(self._dispatch)(loop, engine, *args)
        traced = traced or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        if traced and self.remote is not None:
            raise PlacementError("A placed container cannot be exported, traced or transformed. Leave orc.place first.")
        if traced or (self.execution == "loop" and self.remote is None):
            return loop(*args)
        # Threads take turns: an engine keeps notes on the call, and vmap lends a member the whole group's weights.
        with vars(self).setdefault("_turn", RLock()) if self.site is None else self.site.turn:
            return engine(*args)

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_local", "_turn", "remote", "site", "has_optimizer")
        return {name: value for name, value in super().__getstate__().items() if name not in transient}


class MemberList(Container, nn.ModuleList):
    """A container that is also the `nn.ModuleList` of its members."""

    _options: tuple[str, ...]

    def __init__(self, members: Iterable[nn.Module], execution: str, cuda_graphs: bool) -> None:
        name = type(self).__name__
        one_of("execution", execution, EXECUTIONS)
        if not isinstance(members, Iterable) or isinstance(members, nn.Sequential | dict | nn.ModuleDict):
            raise InputError(f"{name} takes a list of modules, not one {type(members).__name__}.")
        members = list(members)
        for i, member in enumerate(members):
            if not isinstance(member, nn.Module):
                raise InputError(f"Member {i} of this {name} is a {type(member).__name__}; it must be an nn.Module.")
        nn.ModuleList.__init__(self, members)
        self.execution, self.cuda_graphs = execution, cuda_graphs

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return self._with(self.member_list()[index])

    def __add__(self, other: Iterable[nn.Module]) -> Self:
        return self._with([*self, *other])

    def _with(self, members: list[nn.Module]) -> Self:
        other = type(self).__new__(type(self))
        MemberList.__init__(other, members, self.execution, self.cuda_graphs)
        vars(other).update({name: getattr(self, name) for name in (*self._options, "training")})
        return other

    def member_parameters(self) -> list[list[Tensor]]:
        members = self.member_list()
        if self._local is not None and (known := self._local[1].groupings.signatures(members)) is not None:
            return [a.trainable + [t for t in a.constant if isinstance(t, nn.Parameter)] for a in known]
        return [list(member.parameters()) for member in members]

    def _require_members(self) -> int:
        if not self._modules:
            raise InputError(f"This {type(self).__name__} has no members. Append some before calling it.")
        return len(self._modules)


def containers(model: nn.Module, outermost: bool = False) -> dict[str, Container]:
    """The containers in `model`, by their names in it."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected the model, an nn.Module, but got a {type(model).__name__}.")
    found = {name: module for name, module in model.named_modules() if isinstance(module, Container)}
    inside = {id(inner) for outer in found.values() for inner in outer.modules() if inner is not outer}
    return {name: container for name, container in found.items() if not (outermost and id(container) in inside)}
