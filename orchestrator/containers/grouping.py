"""Sorting a container's members into groups, and keeping that up to date."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import is_

from torch import Tensor, nn

from orchestrator.analysis.signature import ModuleSignature, difference
from orchestrator.analysis.watch import PythonWatch, TensorWatch
from orchestrator.containers.group import Group
from orchestrator.storage.stack import Stack

_REMEMBERED = 4  # groupings, so that going between train and eval does not repeat the checks
_MAX_CHURN = 8  # calls in a row that needed a new grouping, which costs more than the loop


class Grouping:
    """The groups of a list of members, and the reason for each member that is in none."""

    def __init__(
        self,
        members: Sequence[nn.Module],
        stacks: Sequence[Stack],
        barred: dict[int, str],
        cuda_graphs: bool,
        lone: bool,
    ) -> None:
        self.members = list(members)
        self.signatures = signatures = [ModuleSignature(member) for member in members]
        self.reasons = {i: a.reason for i, a in enumerate(signatures) if a.reason} | _tied(signatures)
        self.reasons |= {i: barred[id(member)] for i, member in enumerate(members) if id(member) in barred}
        alike = defaultdict(list)
        for i, signature in enumerate(signatures):
            if i not in self.reasons:
                alike[tuple(signature.key.items())].append(i)
        self.groups: list[Group] = []
        for indices in alike.values():
            if len(indices) == 1 and not lone:
                other = next((j for j in range(len(members)) if j != indices[0]), None)
                how = "" if other is None else f": it differs from member {other} in "
                how += "" if other is None else difference(signatures[indices[0]], signatures[other])
                self.reasons[indices[0]] = f"has no look-alike to fuse with{how}"
                continue
            parts = [signatures[i] for i in indices]
            stack = next((stack for stack in stacks if stack.holds(parts)), None) or Stack(parts)
            self.groups.append(Group(indices, parts, stack, cuda_graphs))
        # A member that cannot fuse may change itself at every call; only what could let it fuse again is watched.
        fusable = [signatures[i] for indices in alike.values() for i in indices]
        self._python = PythonWatch(fusable)
        stacked = {id(parameter) for group in self.groups for parameter in group.stack.parameters}
        self._tensors = TensorWatch([t for signature in signatures for t in signature.tensors if id(t) not in stacked])
        self._stacked = [(group.stack, TensorWatch(group.stack.parameters)) for group in self.groups]
        self._others = [signature for signature in signatures if signature.reason]
        self._others_then = self._obstacles()

    def _obstacles(self) -> list[object]:
        return [
            (
                type(m),
                len(m._forward_hooks),
                len(m._forward_pre_hooks),
                len(m._backward_hooks),
                len(m._backward_pre_hooks),
            )
            for signature in self._others
            for m in signature.modules
        ]

    def describes(self, members: Sequence[nn.Module]) -> bool:
        return (
            len(members) == len(self.members)
            and all(map(is_, members, self.members))
            and not self._python.changed()
            and not self._tensors.changed()
            and all(stack.parked or not watch.changed() for stack, watch in self._stacked)
            and self._obstacles() == self._others_then
        )

    def detached(self) -> list[Group]:
        return [group for group in self.groups if group.stack.detached()]


def _tied(signatures: Sequence[ModuleSignature]) -> dict[int, str]:
    """Members that share a tensor, or its memory. A stack would turn it into separate copies."""

    def identity(tensor: Tensor, signature: ModuleSignature) -> int:
        return id(tensor) if signature.reason or not tensor.numel() else tensor.data_ptr()

    listed = Counter(id(signature.member) for signature in signatures)
    by_object = Counter(id(tensor) for signature in signatures for tensor in signature.tensors)
    by_memory = Counter(identity(tensor, signature) for signature in signatures for tensor in signature.tensors)
    reasons = {}
    for i, signature in enumerate(signatures):
        shared = [t for t in signature.tensors if by_object[id(t)] > 1 or by_memory[identity(t, signature)] > 1]
        if listed[id(signature.member)] > 1:
            reasons[i] = "is listed more than once"
        elif shared:
            reasons[i] = f"shares `{signature.name(shared[0])}` with another member or layer"
    return reasons


class Groupings:
    """The current grouping of one container."""

    def __init__(self, cuda_graphs: bool, lone: bool, trusted: bool) -> None:
        self._cuda_graphs, self._lone, self._trusted = cuda_graphs, lone, trusted
        self._recent: list[Grouping] = []
        self._barred: dict[int, str] = {}
        self._churn = 0
        self.suspect = True  # on a worker, members are looked at only after a message changed them

    @property
    def stacks(self) -> list[Stack]:
        return [group.stack for group in self._recent[0].groups] if self._recent else []

    def signatures(self, members: Sequence[nn.Module]) -> list[ModuleSignature] | None:
        """Those of the current grouping, if they are all known to be up to date."""
        latest = self._recent[0] if self._recent else None
        return latest.signatures if latest and not latest.reasons and latest.describes(members) else None

    def bar(self, members: Sequence[nn.Module], reason: str) -> None:
        """Keep `members` out of groups from now on."""
        self._barred |= {id(member): reason for member in members}
        for stack in self.stacks:
            stack.wake()
        self._recent, self.suspect = [], True

    def current(self, members: Sequence[nn.Module]) -> Grouping:
        if self._trusted and not self.suspect and self._recent:
            return self._recent[0]
        found = next((grouping for grouping in self._recent if grouping.describes(members)), None)
        moved = found.detached() if found else []
        self._churn = self._churn + 1 if moved or found is None else 0
        if self._churn >= _MAX_CHURN and moved:
            losers = [signature.member for group in moved for signature in group.signatures]
            self.bar(losers, "has weights that another container also holds, or that are replaced at every step")
        elif self._churn >= _MAX_CHURN and self._recent and list(members) == self._recent[0].members:
            edited = [a.member for a in self._recent[0].signatures if ModuleSignature(a.member).key != a.key]
            self.bar(edited, "has attributes that change at every call; keep such a value in a buffer")
        if found is None or moved:
            stacks = [group.stack for grouping in self._recent for group in grouping.groups]
            lone = self._lone or len(members) == 1
            found = Grouping(members, stacks, self._barred, self._cuda_graphs, lone)
            self._recent = [grouping for grouping in self._recent if not grouping.detached()]
        if not self._recent or found is not self._recent[0]:
            self._recent = [found, *(other for other in self._recent if other is not found)][:_REMEMBERED]
        self.suspect = False
        return found
