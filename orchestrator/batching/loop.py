"""What `orc.for_each` means: the function called once for each member. It runs so whenever it cannot be batched."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from orchestrator.batching import results
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.streams import Streams
from orchestrator.compat.modules import note_stepped
from orchestrator.containers.base import MemberList
from orchestrator.errors import InputError
from orchestrator.optim.groups import PerMember, options_of
from orchestrator.optim.optimizer import Optimizer


class _Shares:
    """Lends each member in turn a stock optimiser with its part of the groups and of the state."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        self._optimizer, self._name, self._state = optimizer, name, optimizer.state
        self._group_of = {id(p): n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._options: dict[int, list[dict[str, Any]]] = {}  # by group: as each member has left them

    def lend(self, members: list[nn.Module]) -> Any:
        self._own: dict[int, list[Tensor]] = {}
        for parameter in dict.fromkeys(p for member in members for p in member.parameters()):
            if id(parameter) in self._group_of:
                self._own.setdefault(self._group_of[id(parameter)], []).append(parameter)
        groups = [options_of(self._optimizer.param_groups[n]) | {"params": own} for n, own in sorted(self._own.items())]
        self._stock = self._optimizer.stock(groups or [{"params": []}])
        self._stock.state.update({p: self._state[p] for own in self._own.values() for p in own if p in self._state})
        vars(self._stock)["reset"] = self._reset
        return self._stock

    def _reset(self) -> None:
        self._stock.state = self._optimizer.stock([dict(group) for group in self._stock.param_groups]).state

    def take_back(self) -> None:
        for (n, own), group in zip(sorted(self._own.items()), self._stock.param_groups):
            self._options.setdefault(n, []).append(options_of(group))
            for parameter in own:
                if parameter in self._stock.state:
                    self._state[parameter] = self._stock.state[parameter]
                else:
                    self._state.pop(parameter, None)

    def finish(self) -> None:
        note_stepped(self._optimizer)
        for n, (first, *others) in self._options.items():
            if differing := [key for key, value in first.items() if any(not _same(value, o.get(key)) for o in others)]:
                raise InputError(
                    f"The members gave `{self._name}` different values of {differing[0]}, but they are in one group. "
                    f"Step schedulers outside the function, or make it with {differing[0]}=orc.per_member([...])."
                )
            self._optimizer.param_groups[n].update(first)


def _same(one: Any, other: Any) -> bool:
    return one is other or bool(one == other)


def run(function: Callable[..., Any], arguments: Arguments, streams: Streams | None) -> Any:
    arguments.check_optimizers()
    members = {id(container): container.member_list() for container in arguments.containers}
    shares = {id(one): _Shares(one, arguments.name_of(one)) for one in arguments.optimizers}

    def call(i: int) -> Any:
        modules = [own[i] for own in members.values()]
        optimizers = {key: share.lend(modules) for key, share in shares.items()}

        def own_part(part: Part) -> Any:
            if isinstance(part.value, MemberList):
                return members[id(part.value)][i]
            if isinstance(part.value, PerMember):
                return part.value.values[i]
            return optimizers[id(part.value)] if isinstance(part.value, Optimizer) else part.value.select(part.dim, i)

        args, keywords = arguments.replaced(own_part)
        try:
            with nullcontext() if streams is None else streams.as_default(i):
                return function(*args, **keywords)
        except Exception as error:
            error.add_note(f"This was raised for member {i} under orc.for_each.")
            raise
        finally:
            for share in shares.values():
                share.take_back()

    outputs = [call(i) for i in range(arguments.size)]
    for share in shares.values():
        share.finish()
    return results.joined(outputs, results.stacked)
