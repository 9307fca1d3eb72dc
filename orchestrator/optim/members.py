"""Editing members in place: loading one model into all, averaging them, copying some over others, and `lerp_`.

Each works on a whole group's columns at once, so that a recorded step stays valid. Placed members stay on their
workers, each of which does its share.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from orchestrator.base import devices, interrupts, trees
from orchestrator.compat.modules import children, has_plain_state, own_parameters
from orchestrator.compat.tensors import foreach_lerp_
from orchestrator.containers.base import MemberList
from orchestrator.containers.execution import Site
from orchestrator.containers.group import Group
from orchestrator.errors import InputError
from orchestrator.optim.groups import NEEDS_DEFAULT, PerMember, choose_container, divide_model, indices_of, per_member
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage import memory
from orchestrator.watch import recording

_REMEDY = "lerp_ needs two models with the same parameters, such as a model and its copy.deepcopy."


class _Rows(NamedTuple):
    """The state of some members: for each name in a member's `state_dict`, a tensor with them on axis 0."""

    members: Sequence[int]
    tensors: dict[str, Tensor]
    group: Group | None


def _state(module: nn.Module) -> dict[str, Tensor]:
    if not all(map(has_plain_state, module.modules())):
        raise InputError(
            f"A layer of this {type(module).__name__} has extra state or state_dict hooks, which cannot be averaged or "
            "copied in place. Use load_state_dict on each member."
        )
    return module.state_dict(keep_vars=True)


def _require_container(container: MemberList, caller: str) -> None:
    if not isinstance(container, MemberList) or not len(container):
        raise InputError(f"{caller} takes an orc container with members, not this {type(container).__name__}.")


def _rows_of(container: MemberList, caller: str) -> list[_Rows]:
    _require_container(container, caller)
    found = []
    for group in container.whole_groups():
        template, weights = group.template, group.stack.weights
        if not weights.ragged and not template.shared:
            state = _state(template.member).items()
            found.append(_Rows(group.members, {n: weights.columns[template.position[id(t)]] for n, t in state}, group))
    stacked = {i for rows in found for i in rows.members}
    for i, member in enumerate(container.member_list()):
        if i not in stacked:
            found.append(_Rows([i], {name: tensor.unsqueeze(0) for name, tensor in _state(member).items()}, None))
    return found


def _require_alike(ours: dict[str, Any], theirs: dict[str, Any], names: tuple[str, str]) -> None:
    """Both have the shapes by name."""
    for name in ours | theirs:
        if (shapes := (ours.get(name), theirs.get(name)))[0] != shapes[1]:
            first, second = ("missing" if shape is None else f"of shape {tuple(shape)}" for shape in shapes)
            raise InputError(f"`{name}` is {first} in {names[0]} and {second} in {names[1]}. They must be built alike.")


def _shapes(rows: _Rows) -> dict[str, torch.Size]:
    return {name: tensor.shape[1:] for name, tensor in rows.tensors.items()}


def _state_of_model(module: nn.Module, caller: str) -> dict[str, Tensor]:
    if not isinstance(module, nn.Module):
        raise InputError(f"{caller} takes the model itself, not a {type(module).__name__}.")
    return _state(module)


def _rows_like(container: MemberList, shapes: dict[str, torch.Size], caller: str) -> list[_Rows]:
    parts = _rows_of(container, caller)
    for rows in parts:
        _require_alike(shapes, _shapes(rows), ("the module", f"member {rows.members[0]}"))
    return parts


def _site_of(container: Any, *optimizers: Any) -> Site | None:
    """Where the members are, if their workers can do an operation by themselves."""
    site = container.site if isinstance(container, MemberList) else None
    ours = all(isinstance(one, Optimizer) for one in optimizers)
    return site if site is not None and ours and site.shares([container, *optimizers], uniform=True) else None


def _edited(groups: Iterable[Group | None]) -> None:
    for group in groups:
        if group is not None:
            group.stack.edited()
            recording.repeat(group.stack.edited)


@torch.no_grad()
def broadcast_(container: MemberList, module: nn.Module) -> None:
    """Load `module`'s parameters and buffers into every member, as `load_state_dict` would.

    Args:
        container: an Ensemble, a Split or a Routed.
        module: built like the members. It may be one of them.

    Examples:
        >>> clients, server = orc.Split([nn.Linear(8, 2) for _ in range(3)]), nn.Linear(8, 2)
        >>> orc.broadcast_(clients, server)
        >>> torch.equal(clients[2].weight, server.weight)
        True
    """
    state = {name: tensor.clone() for name, tensor in _state_of_model(module, "broadcast_").items()}
    if (site := _site_of(container)) is not None:
        site.on_shares([container], _load, lambda _: (state,))
    else:
        _load(container, state)


def _load(container: MemberList, state: dict[str, Tensor]) -> None:
    parts = _rows_like(container, {name: tensor.shape for name, tensor in state.items()}, "broadcast_")
    for rows in parts:
        for name, column in rows.tensors.items():
            column.copy_(state[name])
    _edited(rows.group for rows in parts)


@interrupts.deferred
@torch.no_grad()
def average_(module: nn.Module, container: MemberList, weights: Sequence[float] | Tensor | None = None) -> None:
    """Give `module` the weighted mean of the members' parameters and buffers. Integer buffers are rounded.

    Args:
        module: built like the members.
        container: an Ensemble, a Split or a Routed.
        weights: M numbers, such as each member's count of rows; they are divided by their sum. A member with weight 0
            is left out, even if it has diverged.

    Examples:
        >>> clients, server = orc.Split([nn.Linear(8, 2) for _ in range(3)]), nn.Linear(8, 2)
        >>> orc.average_(server, clients, weights=[0, 5, 0])
        >>> torch.equal(server.weight, clients[1].weight)
        True
    """
    state, site = _state_of_model(module, "average_"), _site_of(container)
    shapes = {name: tensor.shape for name, tensor in state.items()}
    exact = {name: tensor.is_floating_point() or tensor.is_complex() for name, tensor in state.items()}
    dtypes = {
        name: torch.promote_types(t.dtype, torch.float32 if exact[name] else torch.float64) for name, t in state.items()
    }
    _require_container(container, "average_")
    shares = _shares(weights, len(container))
    if site is None:
        sums = [_sums(container, shapes, dtypes, shares)]
    else:
        sums = site.on_shares([container], _sums, lambda held: (shapes, dtypes, memory.taken(shares, held)))
    healthy = recording.healthy()
    for name, tensor in state.items():
        total = reduce(torch.add, [own[name].to(tensor.device) for own in sums])
        total = total if exact[name] else total.round()
        tensor.copy_(total if healthy is None else torch.where(healthy, total, tensor))


def _sums(container: MemberList, shapes: Any, dtypes: Any, shares: Tensor) -> dict[str, Tensor]:
    """The weighted sum of the members that are in this process."""
    sums: dict[str, Tensor] = {}
    for rows in _rows_like(container, shapes, "average_"):
        for name, dtype in dtypes.items():
            own = _weighted_sum(rows, name, shares, dtype)
            sums[name] = sums[name] + own.to(sums[name].device) if name in sums else own
    return sums


def _shares(weights: Any, count: int) -> Tensor:
    message = f"weights must be {count} finite numbers, one for each member: none negative, and not all zero."

    def is_bad(weights: Tensor) -> Tensor:
        return ~((weights >= 0).all() & weights.isfinite().all() & weights.any())

    def report(weights: Tensor) -> None:
        if weights.shape != (count,) or is_bad(weights):
            raise InputError(message)

    if not isinstance(weights, Tensor):
        try:
            numbers = (1.0,) * count if weights is None else tuple(map(float, weights))
        except (TypeError, ValueError):
            raise InputError(message) from None
        with recording.paused():
            report(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
        return memory.constant(tuple(number / sum(numbers) for number in numbers), torch.float64, torch.device("cpu"))
    recording.validate(weights, is_bad, report)
    weights = weights.to(devices.widest_float(weights.device))
    return weights / weights.sum()


def _weighted_sum(rows: _Rows, name: str, shares: Tensor, dtype: torch.dtype) -> Tensor:
    column = rows.tensors[name]
    factors = memory.taken(shares, rows.members).to(column.device, dtype)
    values = column.to(dtype).reshape(len(column), column.shape[1:].numel())
    with torch.autocast(column.device.type, enabled=False):  # zero times NaN is NaN, so those rows become zeros
        return (factors @ values.masked_fill((factors == 0).unsqueeze(1), 0)).view(column.shape[1:])


@interrupts.deferred
@torch.no_grad()
def copy_members_(
    container: MemberList,
    targets: Sequence[int] | Tensor,
    sources: Sequence[int] | Tensor,
    optimizer: optim.Optimizer | Sequence[optim.Optimizer] | None = None,
) -> None:
    """Give each member in `targets` the parameters, buffers and optimiser state of the one beside it in `sources`.

    All sources are read before any target is written. Options such as the learning rate stay as they are.

    Args:
        container: an Ensemble, a Split or a Routed.
        targets: indices of members, each at most once.
        sources: as many indices.
        optimizer: one or several, whose state is copied too.

    Examples:
        >>> population = orc.Split([nn.Linear(8, 2) for _ in range(4)])
        >>> orc.copy_members_(population, targets=[0, 1], sources=[3, 3])
        >>> torch.equal(population[1].weight, population[3].weight)
        True
    """
    _require_container(container, "copy_members_")
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    if not all(isinstance(one, optim.Optimizer) for one in optimizers):
        raise InputError(f"optimizer must be an optimiser or a list of them, not a {type(optimizer).__name__}.")
    if recording.capturing() and _copy_on_device(container, targets, sources, optimizers):
        return
    targets, sources = _pairs(targets, sources, len(container))
    if (site := _site_of(container, *optimizers)) is not None:
        _copy_placed(site, [container, *optimizers], list(zip(targets, sources)))
        return
    parts = _rows_of(container, "copy_members_")
    places = {i: (n, row) for n, rows in enumerate(parts) for row, i in enumerate(rows.members)}
    moves: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by the target's part and the source's: their rows
    for target, source in zip(targets, sources):
        moves.setdefault((places[target][0], places[source][0]), []).append((places[target][1], places[source][1]))
    writes = []
    for (to, origin), pairs in moves.items():
        target_rows, source_rows = zip(*pairs)
        names = f"member {parts[to].members[target_rows[0]]}", f"member {parts[origin].members[source_rows[0]]}"
        _require_alike(_shapes(parts[to]), _shapes(parts[origin]), names)
        for name, column in parts[origin].tensors.items():
            values = memory.taken(column, source_rows)
            writes.append((parts[to].tensors[name], target_rows, values))
    for column, rows, values in writes:
        column.index_copy_(0, memory.index(rows, column.device), values.to(column))
    _edited(parts[to].group for to, _ in moves)

    groups = [parts[to].group if to == origin else None for to, origin in moves]
    by_stack = {
        group.stack: [memory.index(rows, group.stack.weights.flat.device) for rows in zip(*pairs)]
        for group, pairs in zip(groups, moves.values())
        if group is not None
    }
    for one in optimizers:
        if not (isinstance(one, Optimizer) and None not in groups and one.copy_rows(by_stack)):
            _copy_state(one, container.member_list(), targets, sources)


def _pairs(targets: Any, sources: Any, count: int) -> tuple[list[int], list[int]]:
    targets, sources = indices_of(targets, count, "targets"), indices_of(sources, count, "sources")
    if len(targets) != len(sources) or len(set(targets)) < len(targets):
        raise InputError(f"targets={targets} and sources={sources} must be equally long, with no target twice.")
    return targets, sources


def _copy_on_device(container: MemberList, targets: Any, sources: Any, optimizers: list[Any]) -> bool:
    """With indices in tensors, which are never read. False, with nothing done, unless the members are one stack."""
    given, count = (targets, sources), len(container)
    if not any(isinstance(one, Tensor) for one in given):
        return False
    parts = _rows_of(container, "copy_members_") if container.site is None else []
    alike = all(isinstance(one, Tensor) and one.dtype == torch.int64 and one.dim() < 2 for one in given)
    by_rows = all(isinstance(one, Optimizer) and one.copy_rows({}) for one in optimizers)
    if len(parts) != 1 or parts[0].group is None or not (alike and by_rows) or targets.numel() != sources.numel():
        recording.refuse("gives copy_members_ tensors for members that are not one stack; do that outside the step")
        return False

    def is_bad(pairs: Tensor) -> Tensor:
        repeats = (pairs[0, :, None] % count == pairs[0] % count).sum() > pairs.shape[1]
        return ((pairs < -count) | (pairs >= count)).any() | repeats

    stack = parts[0].group.stack
    pairs = torch.stack([one.view(-1).to(stack.weights.flat.device) for one in given])
    recording.validate(pairs, is_bad, lambda pairs: _pairs(pairs[0], pairs[1], count) and None)
    to, origin = pairs % count
    if (healthy := recording.healthy()) is not None:
        origin = torch.where(healthy, origin, to)
    for column, values in [(column, column.index_select(0, origin)) for column in parts[0].tensors.values()]:
        column.index_copy_(0, to, values)
    _edited([parts[0].group])
    for one in optimizers:
        one.copy_rows({stack: [to, origin]})
    return True


def _copy_state(optimizer: optim.Optimizer, members: list[nn.Module], targets: list[int], sources: list[int]) -> None:
    recording.refuse("copies the optimiser state of members that are not in one stack; do that outside the step")
    for target, entries in zip(targets, [_state_entries(optimizer, members[source]) for source in sources]):
        _set_state_entries(optimizer, members[target], entries)


def _state_entries(optimizer: optim.Optimizer, member: nn.Module) -> dict[str, dict[str, Any]]:
    """A copy of the member's optimiser state, by the names of its parameters."""
    state = optimizer.state
    return {name: trees.map_tensors(Tensor.clone, dict(state.get(p, {}))) for name, p in member.named_parameters()}


def _set_state_entries(optimizer: optim.Optimizer, member: nn.Module, entries: dict[str, dict[str, Any]]) -> None:
    """A tensor that is there already is edited in place."""
    state, listed = optimizer.state, {id(p) for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in member.named_parameters():
        if id(parameter) not in listed:
            continue
        if not entries[name] or state.get(parameter, {}).keys() != entries[name].keys():
            state.pop(parameter, None)
        for key, value in entries[name].items():
            if isinstance(own := state[parameter].get(key), Tensor):
                own.copy_(value)
            else:
                state[parameter][key] = trees.map_tensors(Tensor.clone, value)


def _copy_placed(site: Site, owners: list[Any], pairs: list[tuple[int, int]]) -> None:
    """Only a source whose target is on another worker travels. Each pair is a target and its source."""
    recording.refuse("copies placed members; do that outside the step")
    shares = site.shares(owners) or []
    home = {i: (worker, n) for worker, held in enumerate(shares) for n, i in enumerate(held)}
    travelling = {source for target, source in pairs if home[target][0] != home[source][0]}
    read = site.on_shares(owners, _read_share, lambda held: ({i: home[i][1] for i in travelling.intersection(held)},))
    copies = {i: copy for own in read for i, copy in own.items()}

    def moves(held: tuple[int, ...]) -> tuple[Any, ...]:
        own = [(home[target][1], source) for target, source in pairs if target in held]
        inside = [(target, home[source][1]) for target, source in own if source in held]
        return inside, [(target, copies[source]) for target, source in own if source not in held]

    site.on_shares(owners, _write_share, moves)


def _read_share(container: MemberList, *given: Any) -> dict[int, Any]:
    *optimizers, places = given
    members = container.member_list()
    return {
        i: (members[n].state_dict(), [_state_entries(one, members[n]) for one in optimizers]) for i, n in places.items()
    }


def _write_share(container: MemberList, *given: Any) -> None:
    *optimizers, inside, arrived = given
    copy_members_(container, [target for target, _ in inside], [source for _, source in inside], optimizers)
    members = container.member_list()
    for target, (weights, states) in arrived:
        members[target].load_state_dict(weights)
        for optimizer, entries in zip(optimizers, states):
            _set_state_entries(optimizer, members[target], entries)


class _Whole(NamedTuple):
    groups: list[Group]
    placed: list[tuple[Any, MemberList, Any]]  # a target, its source and the weight, for the workers to move


@interrupts.deferred
@torch.no_grad()
def lerp_(target: nn.Module, source: nn.Module, weight: float | Tensor | PerMember) -> None:
    """`p.lerp_(q, weight)` for each parameter `p` of `target` and its counterpart `q` in `source`. Buffers stay.

    Args:
        target: the model to move, such as a target network or a moving average.
        source: a model with parameters of the same names and shapes.
        weight: how far to move, from 0 (not at all) to 1 (a copy): a number, a tensor with no axes, or
            an `orc.per_member` value for a container of `target`.

    Examples:
        >>> critics = orc.Ensemble([nn.Linear(8, 1) for _ in range(3)])
        >>> targets = copy.deepcopy(critics).requires_grad_(False)
        >>> orc.lerp_(targets, critics, 0.005)
    """
    for name, model in (("target", target), ("source", source)):
        if not isinstance(model, nn.Module):
            raise InputError(f"lerp_ takes the {name} model itself, not a {type(model).__name__}.")
    if isinstance(weight, Tensor) and weight.dim():
        raise InputError(f"weight must be one number, not a tensor of shape {tuple(weight.shape)}.")
    whole = _Whole([], [])
    varying = None
    if isinstance(weight, PerMember):
        _, holders = divide_model(target)
        varying = choose_container(holders, "weight", weight), weight.values
        weight = weight.default
    # Everything is checked before anything is moved, and a tied parameter moves once.
    moves = list({id(move[0]): move for move in _moves(target, source, "", whole, weight, varying)}.values())
    if any(own is None for _, _, own in (*moves, *whole.placed)):
        raise InputError(NEEDS_DEFAULT.format("weight"))
    healthy = recording.healthy()
    if varying or healthy is not None or isinstance(weight, Tensor):
        for ours, theirs, own in moves:
            own = own if healthy is None else healthy * own
            ours.lerp_(theirs, own.to(ours) if isinstance(own, Tensor) else own)
    elif moves:
        foreach_lerp_(*list(zip(*moves))[:2], weight)
    _edited(whole.groups)
    for container, other, own in whole.placed:
        container.site.on_shares([container, other], lerp_, partial(_weight_of_share, own))


def _weight_of_share(weight: Any, held: Sequence[int]) -> tuple[Any]:
    return (per_member([weight[i] for i in held]) if isinstance(weight, list) else weight,)


def _moves(
    target: nn.Module,
    source: nn.Module,
    path: str,
    whole: _Whole,
    weight: Any,
    varying: tuple[MemberList, Sequence[float]] | None,
) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Each tensor, its counterpart and its weight. What is edited as a whole is noted in `whole`."""
    by_member = dict(zip(children(target), varying[1])) if varying is not None and target is varying[0] else {}
    tables = [
        {n: v for n, v in read(m).items() if v is not None}
        for read in (own_parameters, children)
        for m in (target, source)
    ]
    for ours, theirs in (tables[:2], tables[2:]):
        for name in ours.keys() ^ theirs.keys():
            only = (ours | theirs)[name]
            if isinstance(only, Tensor) or next(only.parameters(), None) is not None:
                raise InputError(f"Only the {'target' if name in ours else 'source'} has `{path}{name}`. {_REMEDY}")
    for name, ours in tables[0].items():
        theirs = tables[1][name]
        if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
            kinds = [f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (ours, theirs)]
            raise InputError(f"`{path}{name}` is {kinds[0]} in the target and {kinds[1]} in the source. {_REMEDY}")
        yield ours, theirs, weight
    done: set[str] = set()
    if isinstance(target, MemberList) and isinstance(source, MemberList) and target.keys() == source.keys():
        if target.site is not None and target.site.shares([target, source], uniform=True):
            whole.placed.append((target, source, list(by_member.values()) or weight))
            return
        names, others = target.keys(), {tuple(group.members): group for group in source.whole_groups()}
        for group in target.whole_groups():
            if (other := others.get(tuple(group.members))) is not None and (columns := _columns(group, other)):
                own = tuple(by_member[names[i]] for i in group.members if by_member)
                for column, goal in columns:
                    yield column, goal, _by_row(own, column) if own else weight
                whole.groups.append(group)
                done.update(names[i] for i in group.members)
    for name, child in tables[2].items():
        if name not in done and name in tables[3]:
            yield from _moves(child, tables[3][name], f"{path}{name}.", whole, by_member.get(name, weight), varying)


def _by_row(weights: tuple[float, ...], like: Tensor) -> Tensor:
    return trees.by_row(memory.constant(weights, like.dtype, like.device), like)


def _columns(ours: Group, theirs: Group) -> list[tuple[Tensor, Tensor]]:
    """The two stacks' parameters in pairs, if they match. One may be frozen, and so lie in another order."""
    found = ours.parameter_columns, theirs.parameter_columns
    kinds = [{name: (c.shape, c.dtype, c.device) for name, c in columns.items()} for columns in found]
    one, other = ours.stack.weights, theirs.stack.weights
    if kinds[0] != kinds[1] or ours.template.shared or theirs.template.shared:
        return []
    if list(found[0]) == list(found[1]) and one.cell_shapes == other.cell_shapes and not (one.frozen or other.frozen):
        return [(one.flat, other.flat)]
    return [] if one.ragged or other.ragged else [(column, found[1][name]) for name, column in found[0].items()]
