"""`per_member` values, and their expansion into stock parameter groups."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from orchestrator.compat.modules import children, own_parameters, undecorated
from orchestrator.containers.base import MemberList, containers
from orchestrator.errors import InputError
from orchestrator.watch.arguments import kind_of

_NOT_OPTIONS = ("params", "param_names")
_SEVERAL = -1  # owners, with different values, of a frozen parameter. It is left out of the optimiser.
NEEDS_DEFAULT = (
    "{} is given per member, but the model also has parameters outside those members. "
    "Give their value too: per_member([...], default=...)."
)


class OptimizerSpec(NamedTuple):
    kind: Any
    options: dict[str, Any]

    def stock(self, groups: list[dict[str, Any]]) -> optim.Optimizer:
        """`kind(groups, **options)`, which imports no compiler."""
        made = object.__new__(self.kind)
        made.add_param_group = partial(undecorated(self.kind.add_param_group), made)
        made.__init__(groups, **self.options)
        del made.add_param_group
        return made


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}


@dataclass(frozen=True)
class PerMember:
    values: tuple[Any, ...]
    of: nn.Module | None
    default: Any

    def kind_as_argument(self) -> Hashable:
        return *map(kind_of, (*self.values, self.default)), id(self.of)


def per_member(values: Iterable[Any], *, of: nn.Module | None = None, default: Any = None) -> PerMember:
    """One value for each member: an option of `orc.optimizer`, a clipping norm, a `lerp_` weight, or an argument
    under `orc.for_each`.

    Args:
        values: M values, in the members' order.
        of: the container, if the model has several.
        default: the value for parameters outside that container.

    Examples:
        >>> ensemble = orc.Ensemble([nn.Linear(8, 2) for _ in range(3)])
        >>> optimizer = orc.optimizer(ensemble, torch.optim.Adam, lr=orc.per_member([0.1, 0.01, 0.001]))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.1, 0.01, 0.001]
    """
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise InputError(f"per_member takes a list with one value for each member, not {values!r}.")
    return PerMember(tuple(values.tolist() if hasattr(values, "tolist") else values), of, default)


def indices_of(members: Any, count: int, name: str) -> list[int]:
    """`members`, an index or several, as a list of indices from 0."""
    given = members.tolist() if hasattr(members, "tolist") else members
    given = list(given) if isinstance(given, Iterable) else [given]
    for i in given:
        if isinstance(i, bool) or not hasattr(i, "__index__") or not -count <= i < count:
            raise InputError(f"{name} must be indices of the {count} members, but has {i!r:.40}.")
    return [operator.index(i) % count for i in given]


def divide_model(module: nn.Module) -> tuple[list[Tensor], list[MemberList]]:
    """The parameters outside members, and the outermost containers. `modules()` would end the fast path."""
    outside, holders = [], []
    if isinstance(module, MemberList):
        holders.append(module)
    else:
        for child in children(module).values():
            if child is not None:
                parameters, inner = divide_model(child)
                outside += parameters
                holders += inner
    outside += [parameter for parameter in own_parameters(module).values() if parameter is not None]
    return outside, list(dict.fromkeys(holders))


def choose_container(found: Sequence[MemberList], name: str, value: PerMember) -> MemberList:
    """The one among a model's containers whose members `value` is for."""
    chosen = [container for container in found if value.of is None or container is value.of]
    if len(chosen) != 1:
        raise InputError(
            f"{name} is given per member, so it needs one container of this model, which has {len(found)}. "
            "Name it with per_member([...], of=container)."
        )
    if len(value.values) != len(chosen[0]):
        raise InputError(f"{name} has {len(value.values)} values, but the container has {len(chosen[0])} members.")
    return chosen[0]


def expand(
    model: nn.Module, params: Iterable[Any] | None, options: dict[str, Any]
) -> tuple[list[dict], dict[str, Any]]:
    """Stock groups in which every value is a scalar, and the optimiser's own keyword arguments."""
    if isinstance(params, Tensor | set):
        raise InputError("params must be a list of parameters or of groups, as for a stock optimiser.")
    given: list[Any] = list(model.parameters() if params is None else params)
    if not given:
        raise InputError("There are no parameters to optimise.")
    for name in ("lr", "weight_decay", "momentum"):
        if isinstance(options.get(name), list | tuple):
            raise InputError(f"{name} is a list. For one value per member, write {name}=orc.per_member([...]).")
    varying = {name: value for name, value in options.items() if isinstance(value, PerMember)}
    groups = []
    stock: list[Any] = given if isinstance(given[0], dict) else [{"params": given}]
    for group in stock:
        groups += _divide(model, varying | group)
    first = {name: value.values[0] if value.default is None else value.default for name, value in varying.items()}
    return groups, options | first


def _divide(model: nn.Module, group: dict[str, Any]) -> list[dict]:
    params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    varying = {name: value for name, value in group.items() if isinstance(value, PerMember)}
    if not varying:
        return [group | {"params": params}]
    owners = {name: _owners(model, name, value) for name, value in varying.items()}
    parts: dict[tuple[int | None, ...], list[Any]] = {}
    for entry in params:
        parameter = entry[1] if isinstance(entry, tuple) else entry
        members = tuple(owners[name].get(parameter) for name in varying)
        if _SEVERAL not in members:
            parts.setdefault(members, []).append(entry)
    groups = []
    for members, part in parts.items():
        values = {name: v.default if i is None else v.values[i] for (name, v), i in zip(varying.items(), members)}
        for name in (name for name, i in zip(varying, members) if i is None and varying[name].default is None):
            raise InputError(NEEDS_DEFAULT.format(name))
        groups.append(group | values | {"params": part})
    return groups


def _owners(model: nn.Module, name: str, value: PerMember) -> dict[Tensor, int]:
    found = [c for c in containers(model, outermost=value.of is None).values() if isinstance(c, MemberList)]
    owners: dict[Tensor, int] = {}
    for i, member in enumerate(choose_container(found, name, value)):
        for parameter in member.parameters():
            first = owners.setdefault(parameter, i)
            if first != _SEVERAL and value.values[first] != value.values[i]:
                if parameter.requires_grad:
                    raise InputError(f"Members {first} and {i} share a parameter, so they need the same {name}.")
                owners[parameter] = _SEVERAL
    return owners
