"""Running the function once for each group of look-alike members, under vmap."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from orchestrator.base import trees
from orchestrator.batching import numbers
from orchestrator.batching.active import masked, with_active_rows
from orchestrator.batching.arguments import Arguments, Part
from orchestrator.batching.member import BatchedMember, found_in
from orchestrator.batching.rules import StepRules
from orchestrator.batching.streams import Draws, Streams
from orchestrator.compat.autograd import enter_vmap, leave_vmap, outside_vmap
from orchestrator.compat.modules import GLOBAL_HOOKS, GLOBAL_STEP_HOOKS, note_stepped, step_hooks
from orchestrator.compat.tensors import version, without_modes
from orchestrator.containers import policy
from orchestrator.containers.base import MemberList
from orchestrator.containers.group import Group
from orchestrator.containers.local import LocalExecution
from orchestrator.optim.flat import FlatState
from orchestrator.optim.groups import PerMember
from orchestrator.optim.optimizer import Optimizer
from orchestrator.storage import memory
from orchestrator.storage.gradients import Presence
from orchestrator.watch.arguments import leaf_by_leaf
from orchestrator.watch.call import Refusal

MakeRules = Callable[[int, Sequence[int], Sequence[BatchedMember]], StepRules]


class _Unlike(Refusal):
    """Smaller groups may help."""


class Plan:
    """Which members run together in this call. Making one raises Refusal if any could not."""

    def __init__(self, arguments: Arguments) -> None:
        if any(GLOBAL_HOOKS) or any(GLOBAL_STEP_HOOKS):
            raise Refusal("is watched by a global hook, which must see each member's own values")
        if any(isinstance(own[0], torch.optim.Optimizer) for own in _own_values(arguments)):
            raise Refusal("is given a stock optimiser for each member; pass one optimiser for all, from orc.optimizer")
        self.arguments = arguments
        self.forced = all(container.execution == "fused" for container in arguments.containers)
        try:
            self._lay_out(arguments)
        except _Unlike:
            _divide(arguments)
            self._lay_out(arguments)

    def _lay_out(self, arguments: Arguments) -> None:
        divisions = [_groups(container, arguments.name_of(container)) for container in arguments.containers]
        # Stacking a later container's weights takes those that it shares out of an earlier one's stacks.
        if any(group.stack.detached() for groups in divisions[:-1] for group in groups):
            raise Refusal("is given two containers that have weights in common")
        if any([g.members for g in groups] != [g.members for g in divisions[0]] for groups in divisions):
            raise _Unlike("is given containers whose members cannot be grouped alike")
        # For each batch, its group in each container.
        self.batches: list[tuple[Group, ...]] = list(zip(*divisions))
        self.groups = [group for batch in self.batches for group in batch]
        for shapes in _own_shapes(arguments):
            if any(len({shapes[i] for i in group.members}) > 1 for group in divisions[0]):
                raise _Unlike("is given per_member tensors that cannot be stacked")
        if len({group.stack for group in self.groups}) < len(self.groups):
            raise Refusal("is given two containers that have members in common")
        self._frozen = [self._frozen_in(group) for group in self.groups]
        self._steppers = [optimizer.flat_stepper() for optimizer in arguments.optimizers]
        self.states = {id(one): self._states_of(one, own) for one, own in zip(arguments.optimizers, self._steppers)}
        self.found = {group: found_in(group.stack) for group in self.groups}

    def _frozen_in(self, group: Group) -> bytes | None:
        if group.stack_rows is not None:
            raise Refusal("is given members whose weights are stacked with others', as in a slice of a container")
        if not self.forced and (reason := policy.against_vmap(group.template, group.stack.weights.width)):
            raise Refusal(f"is given a member that {reason}")
        trainable = group.stack.fast_path.trainable()
        if trainable is not None and (trainable != trainable[0]).any():
            raise _Unlike("is given members that differ in which of their parameters are frozen")
        return None if trainable is None else trainable[0].tobytes()

    def _states_of(self, optimizer: Optimizer, stepper: Any) -> dict[Group, FlatState]:
        states = {group: stepper.flat[group.stack] for group in self.groups if group.stack in stepper.flat}
        if any(step_hooks(optimizer)):
            raise Refusal(f"is given an optimiser with hooks, `{self.arguments.name_of(optimizer)}`")
        if any(state.columns is None for state in states.values()):
            raise Refusal(
                f"is given an optimiser, `{self.arguments.name_of(optimizer)}`, that lacks parameters of some members "
                "and not of others; after adding a member, add its parameters with add_param_group"
            )
        if not stepper.all_flat:
            raise _Unlike(
                f"is given an optimiser, `{self.arguments.name_of(optimizer)}`, that cannot step all members at once; "
                "use an elementwise kind"
            )
        return states

    def signature(self) -> tuple[Hashable, list["weakref.ref[Any]"]]:
        """What the function can see of the plan. The key means nothing once one of the references is dead."""
        objects = [*self.groups, *self._steppers]
        return (*map(id, objects), *self._frozen, *self.found.values()), list(map(weakref.ref, objects))


def _groups(container: MemberList, name: str) -> list[Group]:
    """In order, and with every member in one."""
    engine = container.engine()
    if not isinstance(engine, LocalExecution):
        raise Refusal(f"is given `{name}`, whose members are placed on workers")
    engine.groupings.divide()
    if (grouping := engine.grouping(container.member_list())) is None:
        raise Refusal(f'is given `{name}`, which has execution="loop" or is inside functional_call')
    for i, reason in grouping.reasons.items():
        raise Refusal(f"is given `{name}`, whose member {i} {reason}")
    return sorted(grouping.groups, key=lambda group: group.members[0])


def _own_values(arguments: Arguments) -> list[tuple[Any, ...]]:
    return [part.value.values for part in arguments.parts if isinstance(part.value, PerMember)]


def _own_shapes(arguments: Arguments) -> list[list[Hashable]]:
    """For each `per_member` of tensors, the shape, dtype and device of each."""
    tensors = [own for own in _own_values(arguments) if all(isinstance(value, Tensor) for value in own)]
    return [[(tensor.shape, tensor.dtype, tensor.device) for tensor in own] for own in tensors]


def _divide(arguments: Arguments) -> None:
    """Part the members that cannot be in one batch. Groups only get smaller, so that calls which alternate settle."""
    switches: dict[int, str] = {}
    for optimizer in arguments.optimizers:
        for options, own in zip(optimizer.param_groups, optimizer.flat_stepper().switches):
            switches |= dict.fromkeys(map(id, options["params"]), repr(own))
    shapes = _own_shapes(arguments)
    labels: list[list[Hashable]] = [[own[i] for own in shapes] for i in range(arguments.size)]
    for container in arguments.containers:
        for group in _groups(container, arguments.name_of(container)):
            trainable = group.stack.fast_path.trainable()
            for row, (i, signature) in enumerate(zip(group.members, group.signatures)):
                labels[i] += [group.members[0], None if trainable is None else trainable[row].tobytes()]
                labels[i] += [switches.get(id(parameter)) for parameter in signature.trainable]
    known: dict[Hashable, int] = {}
    kinds = [known.setdefault(tuple(label), len(known)) for label in labels]
    for container in arguments.containers:
        container.engine().groupings.divide(dict(zip(map(id, container.member_list()), kinds)))  # type: ignore[attr-defined]


class BatchedOptimizer(torch.optim.Optimizer):
    """What the function gets for an `orc.optimizer`."""

    def __init__(self, optimizer: Optimizer, states: list[tuple[BatchedMember, FlatState]]) -> None:
        self._optimizer, self._states = optimizer, states

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"uses `{name}` of an optimiser; do that outside the function")

    def zero_grad(self, set_to_none: bool = True) -> None:
        with without_modes(), outside_vmap(), torch.no_grad():
            for member, state in self._states:
                for leaf in (member.gradients.leaves[k] for k in state.columns or ()):
                    if set_to_none:
                        leaf.set(None)
                    elif (grad := leaf.hand_out()) is not None:
                        grad.zero_()

    def reset(self) -> None:
        with without_modes(), outside_vmap():
            for member, state in self._states:
                if member.active is not None:
                    raise Refusal("is given `active`, and resets an optimiser; call reset(members) outside")
                self._optimizer.reset_rows(state, range(member.stack.weights.size))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with without_modes(), outside_vmap(), torch.no_grad():
            for member, state in self._states:
                leaves = member.gradients.leaves
                if own := [k for k in state.columns or () if leaves[k].grad is not None or leaves[k].uneven]:
                    flat, presence = member.gradients.gathered(own)
                    state.step(
                        flat, presence if member.active is None else Presence(presence.cells, member.active.mask)
                    )
                    torch.autograd.graph.increment_version([member.columns[k] for k in own])
        note_stepped(self._optimizer)
        return loss


class BatchedCall:
    """One call of the function for all members. It writes their weights as it goes, and the rest in `commit`."""

    def __init__(self, plan: Plan, streams: Streams | None, tentative: bool) -> None:
        self._plan, self._streams = plan, streams
        self._active = active = plan.arguments.active
        self.members = {group: BatchedMember(group, plan.found[group], tentative, active) for group in plan.groups}

    def run(self, function: Callable[..., Any], make_rules: MakeRules) -> Any:
        batches = self._plan.batches
        with nullcontext() if self._streams is None or self._active is None else self._streams.only_for(self._active):
            outputs = [self._run_batch(function, groups, make_rules) for groups in batches]
        with torch.no_grad():
            for member in self.members.values():
                member.finish()
        order = [i for groups in batches for i in groups[0].members]
        positions = tuple(np.argsort(order).tolist()) if len(batches) > 1 else None
        stepped = bool(self._plan.arguments.optimizers)

        def joined(parts: list[Any]) -> Any:
            whole = _in_order(parts, positions)
            return whole if self._active is None else masked(whole, self._active, stepped)

        return leaf_by_leaf(outputs, joined)

    def commit(self) -> None:
        with torch.no_grad():
            for member in self.members.values():
                member.commit()
        for optimizer in self._plan.arguments.optimizers:
            optimizer.after_steps()

    def _run_batch(self, function: Callable[..., Any], groups: Sequence[Group], make_rules: MakeRules) -> Any:
        plan, indices = self._plan, groups[0].members
        members = {id(one): self.members[group] for one, group in zip(plan.arguments.containers, groups)}
        optimizers = {
            id(one): BatchedOptimizer(
                one, [(self.members[g], s) for g, s in plan.states[id(one)].items() if g in groups]
            )
            for one in plan.arguments.optimizers
        }
        gathered: list[Tensor] = []
        level = enter_vmap(len(indices), "different")
        try:
            rules = make_rules(level, indices, list(members.values()))
            if (rows := self.members[groups[0]].active) is not None:
                rules.layout.active = rows.mask
            rules.draws = None if self._streams is None else Draws(rules.member_by_member, self._streams, indices)

            def batched(part: Part) -> Any:
                if isinstance(part.value, Tensor) and self._active is not None:
                    with outside_vmap():
                        gathered.append(with_active_rows(part.value.movedim(part.dim, 0), indices, self._active))
                    return rules.close(gathered[-1])
                if isinstance(part.value, Tensor):
                    return rules.close(_rows(part.value.movedim(part.dim, 0), indices, gathered))
                if isinstance(part.value, PerMember):
                    values = [part.value.values[i] for i in indices]
                    if all(isinstance(value, Tensor) for value in values):
                        with outside_vmap():
                            gathered.append(torch.stack(values))
                        return rules.close(gathered[-1])
                    own = numbers.for_batch(values, rules.floats)
                    rules.has_numbers |= type(own) is numbers.Numbers
                    return own
                return members[id(part.value)].module if id(part.value) in members else optimizers[id(part.value)]

            args, keywords = plan.arguments.replaced(batched)
            with ExitStack() as stack:
                for member in members.values():
                    rules.add_parameters(member.gradients.leaves, member.columns)
                    stack.enter_context(member.standing_in(rules))
                with rules:
                    output = function(*args, **keywords)
            if any(version(tensor) for tensor in gathered if not tensor.is_inference()):
                raise Refusal("edits an argument in place, of which a batch has only a copy; return the new values")
            return leaf_by_leaf([output], lambda leaves: _opened(leaves[0], rules))
        finally:
            leave_vmap()


def _rows(tensor: Tensor, indices: Sequence[int], gathered: list[Tensor]) -> Tensor:
    """A view if there is one, so that an edit reaches the caller. A copy is noted in `gathered`."""
    span = range(indices[0], indices[-1] + 1, indices[1] - indices[0] if len(indices) > 1 else 1)
    if len(indices) == len(tensor) or list(span) == indices:
        return tensor[span.start : span.stop : span.step]
    gathered.append(memory.taken(tensor, indices))
    return gathered[-1]


class _Values(tuple[Any, ...]):
    """One for each member. Unlike a plain tuple, it is a leaf."""


def _opened(leaf: Any, rules: StepRules) -> Tensor | Sequence[Any]:
    """A leaf of the result, with the members on axis 0 or as a sequence."""
    if isinstance(leaf, Tensor):
        return rules.open(rules.received(leaf))
    if type(leaf) is numbers.Numbers:
        return _Values(leaf.values)
    if leaf is None or isinstance(leaf, int | float | str):
        return _Values([leaf] * rules.size)
    raise Refusal(f"returns a {type(leaf).__name__}; return tensors and numbers, or tuples and dicts of them")


def _in_order(parts: list[Any], positions: tuple[int, ...] | None) -> Any:
    """The leaves of all batches as one. It is a copy, as `torch.stack` makes."""
    if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        whole = torch.cat(parts).contiguous()
        return whole if positions is None else memory.taken(whole, positions)
    values = [value for part in parts for value in part]
    return trees.stacked(values if positions is None else [values[n] for n in positions])
