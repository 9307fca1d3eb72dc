"""Sorting a container's members into groups, and keeping that up to date."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor, nn

from orchestrator.base import collector
from orchestrator.compat.modules import HOOKS, inside_functional_call
from orchestrator.compat.tensors import have_hooks, without_interception
from orchestrator.containers import policy
from orchestrator.containers.group import Group
from orchestrator.members import partition
from orchestrator.members.chain import STOCK
from orchestrator.members.signature import Aspect, ModuleSignature, difference
from orchestrator.members.trial import real_ids
from orchestrator.storage import memory
from orchestrator.storage.stack import Stack, stack_of
from orchestrator.watch import recording
from orchestrator.watch.backoff import Backoff
from orchestrator.watch.guards import Watch, reading, tensor_facts
from orchestrator.watch.values import torchs_functions

_REMEMBERED = 4  # groupings, so that going between train and eval does not repeat the checks
_MAX_CHURN = 8  # calls in a row that needed a new grouping, which costs more than the loop
_FIRST_PAUSE = 255  # calls in the loop after that, before fusing is tried again
_PINNED = (
    "shares the memory of `{}` with a tensor or array that could not follow it into a stack; "
    "to fuse, drop that, or give the weight its own memory with `p.data = p.data.clone()`"
)
_IN_USE = "cannot join its look-alikes, whose weights are in a stack that something else is using"
_DIVIDED = "what orc.for_each was given for it: its rows, its optimiser's switches or another container's member"
_NESTED = "is part of a larger member, which orc.for_each has stacked"


@dataclass(frozen=True)
class Options:
    forced: bool = False  # fuse even where the loop is faster
    lone: bool = False  # may one member be a group?
    guest: bool = False  # a slice, which gives up its members to any other container
    labels: Mapping[int, Hashable] | None = None  # see GroupingCache.divide
    shared: frozenset[int] = frozenset()  # the ids of tensors that the members share with others elsewhere


def _is_trained(tensor: Tensor) -> bool:
    """A parameter that is frozen for a while keeps its place in the buffer, so that freezing regroups nothing."""
    return tensor.requires_grad or ((stack := stack_of(tensor)) is not None and id(tensor) in stack.trainable_ids)


class Survey:
    """The members' signatures, the stacks that they are in, and what keeps some from being moved."""

    def __init__(self, members: Sequence[nn.Module], options: Options) -> None:
        shared, nested = partition.shared_constants(members) | options.shared, options.labels is not None
        self.signatures = signatures = [ModuleSignature(member, _is_trained, shared, nested) for member in members]
        self.reasons = {i: s.reason for i, s in enumerate(signatures) if s.reason} | partition.tied(signatures)
        self.reasons |= dict.fromkeys(_inside_larger_members(signatures), _NESTED)
        usable = {i: s for i, s in enumerate(signatures) if i not in self.reasons}
        homes = {i: _home(s) for i, s in usable.items()}
        whole = {stack for stack in set(homes.values()) if stack is not None and not stack.detached()}
        self.homes = {i: stack for i, stack in homes.items() if stack is not None and stack in whole}
        pinned = memory.pinned([tensor for s in usable.values() for tensor in s.tensors])
        self.pinned = {
            i: _PINNED.format(s.name(tensor)) for i, s in usable.items() for tensor in s.tensors if id(tensor) in pinned
        }


def _inside_larger_members(signatures: Sequence[ModuleSignature]) -> list[int]:
    """If their own container took their weights back at each of its calls, the outer one would have to regroup."""
    homes = {i: stack_of(s.tensors[0]) for i, s in enumerate(signatures) if s.tensors and not s.has_containers}
    outer = {stack for stack in set(homes.values()) if stack and stack.has_containers and not stack.detached()}
    return [i for i, stack in homes.items() if stack in outer]


def _home(signature: ModuleSignature) -> Stack | None:
    """The stack that has exactly this member's tensors as a row."""
    stack = stack_of(signature.tensors[0]) if signature.tensors else None
    row = None if stack is None else stack.row_of.get(id(signature.tensors[0]))
    if stack is None or row is None:
        return None
    tensors = stack.weights.rows[row]
    same = len(tensors) == len(signature.tensors) and all(map(is_, tensors, signature.tensors))
    return stack if same and len(signature.trainable) == len(stack.weights.shapes) else None


class Grouping(recording.Participant):
    """The groups of a list of members, and the reason for each member that is in none."""

    def __init__(self, members: Sequence[nn.Module], barred: dict[int, str], options: Options, owner: object) -> None:
        self.members, self._options = list(members), options
        self.is_divided = options.labels is not None  # as orc.for_each needs, with lone members as groups of one
        survey = Survey(members, options)
        self.signatures, self.reasons = survey.signatures, survey.reasons
        self.reasons |= {i: barred[id(member)] for i, member in enumerate(members) if id(member) in barred}
        # A member that cannot fuse may change itself at every call; only what could let it fuse again is watched.
        fusable = {i: signature for i, signature in enumerate(self.signatures) if i not in self.reasons}
        stuck = {i: reason for i, reason in survey.pinned.items() if i in fusable and i not in survey.homes}
        self.reasons |= stuck
        self.groups: list[Group] = []
        # orc.for_each, which gives labels, needs a whole stack for each group.
        self._divided = set() if options.labels is not None else _divided_by_mode(fusable, survey.homes)
        for indices in partition.look_alikes({i: s for i, s in fusable.items() if i not in stuck}, options.labels):
            if reason := None if options.forced else policy.against_stacking([fusable[i] for i in indices]):
                self.reasons |= dict.fromkeys(indices, reason)
            else:
                self._add_groups(indices, survey, owner)
        self.stacks = list(dict.fromkeys(group.stack for group in self.groups))

        self._stacked = [(g.stack, [p for s in g.signatures for p in s.trainable]) for g in self.groups]
        entries = [entry for signature in fusable.values() for entry in signature.entries()]
        stacked = {id(parameter) for stack in self.stacks for parameter in stack.weights.parameters}
        tensors = [t for signature in self.signatures for t in (*signature.tensors, *signature.shared)]
        entries += [tensor_facts("a member's tensor", t, may_move=True) for t in tensors if id(t) not in stacked]
        refused = [module for signature in self.signatures if signature.reason for module in signature.modules]
        if refused or stuck:
            obstacles = partial(_obstacles, refused, [tensor for i in stuck for tensor in fusable[i].tensors])
            entries.append(reading("what kept a member from fusing", obstacles))
        self.watch = Watch([*entries, *torchs_functions([nn.Module, *STOCK])])

    def _add_groups(self, indices: list[int], survey: Survey, owner: object) -> None:
        """Members stay in a stack that another container is using, or that something pins. The others get a new one."""
        fixed = {survey.homes.get(i) for i in survey.pinned} | self._divided
        by_stack: dict[Stack | None, list[int]] = defaultdict(list)
        for i in indices:
            home = survey.homes.get(i)
            stays = home is not None and (home in fixed or home.owner() not in (None, owner))
            by_stack[home if stays else None].append(i)
        for stack, own in by_stack.items():
            parts = [self.signatures[i] for i in own]
            if len(own) == 1 and not self._options.lone and stack not in self._divided:
                self.reasons[own[0]] = _IN_USE if len(indices) > 1 else self.why_alone(own[0])
                continue
            home = survey.homes.get(own[0])
            if stack is None and home is not None and all(i in survey.homes for i in own) and _is_exactly(home, parts):
                stack = home
            elif stack is None:
                stack = Stack(parts)
            if stack.owner() is None and not self._options.guest:
                stack.claim(owner)
            self.groups.append(Group(own, parts, stack, partial(real_ids, self.signatures)))

    def why_alone(self, i: int) -> str:
        other = next((j for j in range(len(self.members)) if j != i), None)
        if other is None:
            return "has no look-alike to fuse with"
        what = difference(self.signatures[i], self.signatures[other]) or _DIVIDED
        return f"has no look-alike to fuse with: it differs from member {other} in {what}"

    def describes(self, members: Sequence[nn.Module]) -> bool:
        return len(members) == len(self.members) and all(map(is_, members, self.members)) and self._change() is None

    def _change(self) -> str | None:
        if (change := self.watch.change()) is not None:
            return f"{change.what} has changed"
        for stack, own in self._stacked:
            if not stack.fast_path.active:
                with without_interception():
                    if have_hooks(own):
                        return "a member's parameter has a new hook"
        return None

    def check(self) -> str | None:
        """Members that fuse run none of their own Python, so a recording learns of a change only from here."""
        return self._change() or ("a member's weights have been moved or replaced" if self.detached() else None)

    def detached(self) -> list[Stack]:
        return [stack for stack in self.stacks if stack.detached()]


def _obstacles(refused: Sequence[nn.Module], stuck: Sequence[Tensor]) -> tuple[Any, ...]:
    hooks = tuple((type(module), *(len(getattr(module, name)) for name in HOOKS)) for module in refused)
    with without_interception():
        return hooks, tuple(sorted(memory.pinned(stuck)))


def _divided_by_mode(signatures: Mapping[int, ModuleSignature], homes: Mapping[int, Stack]) -> set[Stack]:
    """The stacks whose members differ only in being in training or in eval mode.

    They stay whole. Else each `model.eval()` would join their members again, and moving them ends every recording.
    """
    by_stack = defaultdict(list)
    for i in signatures.keys() & homes.keys():
        by_stack[homes[i]].append(signatures[i])
    return {
        stack
        for stack, own in by_stack.items()
        if len(own) == stack.weights.size
        and len({signature.key_without(Aspect.DROPOUT_RATE) for signature in own}) > 1
        and len({signature.key_without(Aspect.DROPOUT_RATE, Aspect.MODE) for signature in own}) == 1
    }


def _is_exactly(stack: Stack, signatures: Sequence[ModuleSignature]) -> bool:
    return [stack.row_of.get(id(signature.tensors[0])) for signature in signatures] == list(range(stack.weights.size))


class GroupingCache:
    """The current grouping of one container."""

    def __init__(self, options: Options, trusted: bool) -> None:
        self._options, self._trusted = options, trusted
        self._recent: list[Grouping] = []
        self._paused: dict[int, str] = {}  # by the ids of members that are kept out of groups while `_pause` waits
        self._was_paused: dict[int, str] = {}  # the first reason, which says more than that a member now differs
        self._churn, self._pause = 0, Backoff(0)
        self.suspect = True  # on a worker, members are looked at only after a message changed them

    @property
    def recent(self) -> Grouping | None:
        """That of the latest call, whether it still holds or not."""
        return self._recent[0] if self._recent else None

    @property
    def stacks(self) -> list[Stack]:
        return self._recent[0].stacks if self._recent else []

    def latest(self, members: Sequence[nn.Module]) -> Grouping | None:
        """The grouping of the latest call, if it still holds and every member is in a group."""
        latest = self.recent
        return latest if latest and not latest.reasons and latest.describes(members) else None

    def keep_in_loop(self, members: Sequence[nn.Module], reason: str, at_least: int = 0) -> None:
        """Keep `members` out of groups for a while. At first only for this call, as they may be setting up."""
        self._paused.update({id(member): self._was_paused.setdefault(id(member), reason) for member in members})
        self._pause.fail()
        while self._pause.length < at_least:
            self._pause.fail()
        self._forget()

    def divide(self, labels: Mapping[int, Hashable] | None = None) -> None:
        """Group as orc.for_each needs: no padding, lone members as groups of one, and unlike `labels` apart.

        The labels are by the members' ids. With none, the earlier ones stay.
        """
        labels = labels or self._options.labels or {}
        if labels != self._options.labels:
            self._options = replace(self._options, lone=True, labels=labels)
            self._forget()

    def _forget(self) -> None:
        for stack in self.stacks:
            stack.fast_path.before_use()
        self._recent, self.suspect = [], True

    def current(self, members: Sequence[nn.Module]) -> Grouping | None:
        """None inside `functional_call`, whose tensors are lent for one call and must not be stacked."""
        if self._trusted and not self.suspect and self._recent:
            return self._recent[0]
        # A recording needs each call to be like the last.
        if self._paused and not (self._pause.length if recording.active() else self._pause.waits()):
            self._paused, self._recent, self._churn = {}, [], 0
        with recording.paused():
            found = next((grouping for grouping in self._recent if grouping.describes(members)), None)
        if found is None and inside_functional_call():
            return None
        if found is None or found.detached():
            with recording.paused(), collector.paused():
                found = self._regroup(members, found)
        else:
            self._churn = 0
        if not self._recent or found is not self._recent[0]:
            self._recent = [found, *(other for other in self._recent if other is not found)][:_REMEMBERED]
        self.suspect = False
        return found

    def _regroup(self, members: Sequence[nn.Module], outdated: Grouping | None) -> Grouping:
        self._churn += 1
        if self._churn >= _MAX_CHURN and outdated is not None:
            moved = outdated.detached()
            losers = [s.member for group in outdated.groups if group.stack in moved for s in group.signatures]
            self.keep_in_loop(losers, "has weights that are replaced at every step", _FIRST_PAUSE)
        elif self._churn >= _MAX_CHURN and self._recent and list(members) == self._recent[0].members:
            pairs = zip(self._recent[0].signatures, Survey(members, self._options).signatures)
            edited = [
                now.member for then, now in pairs if now.key != then.key or not all(map(is_, now.tensors, then.tensors))
            ]
            self.keep_in_loop(
                edited, "has attributes that change at every call; keep such a value in a buffer", _FIRST_PAUSE
            )
        lone = self._options.lone or len(members) == 1
        options = replace(self._options, lone=lone)
        found = Grouping(members, self._paused, options, self)
        self._was_paused = {id(members[i]): own for i in found.reasons if (own := self._was_paused.get(id(members[i])))}
        found.reasons = {i: self._was_paused.get(id(members[i]), reason) for i, reason in found.reasons.items()}
        self._recent = [grouping for grouping in self._recent if not grouping.detached()]
        return found
