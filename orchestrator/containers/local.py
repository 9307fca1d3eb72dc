"""The Execution that runs members in this process: fused where that is safe, in the loop where it is not."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.base import trees
from orchestrator.compat.modules import GLOBAL_HOOKS, caching_parametrizations
from orchestrator.compat.tensors import version
from orchestrator.containers import policy, ragged, reference
from orchestrator.containers.execution import Piece, Unit
from orchestrator.containers.group import Group, as_refusal
from orchestrator.containers.grouping import Grouping, GroupingCache, Options
from orchestrator.containers.host_routing import in_sorted_order, rows_of
from orchestrator.errors import FusionError, spans
from orchestrator.members.call import Call
from orchestrator.members.signature import KeepsState, LoopRaised, Slower, Unfusable
from orchestrator.storage import memory
from orchestrator.watch import recording
from orchestrator.watch.guards import Watch, renewed

_FEWEST_ALIKE = 4  # routed members with the same number of rows, below which vmap costs more than it saves
_MOST_WAYS = 32  # of running, that are kept for `explain`
_LENT = "is lent other weights by functional_call"
Task = tuple[
    Group, np.ndarray, Callable[[], Any]
]  # the members that it serves, and what gives their output or Unfusable


class FusedCall:
    """Members of one group that can run in one fused call."""

    def __init__(self, group: Group, rows: np.ndarray | None, call: Call, mode: str) -> None:
        self.group, self.rows, self.call = group, rows, call
        self.members = group.members if rows is None else [group.members[row] for row in rows]
        self.effect = group.effect(call, forced=mode == "fused")
        self.chain = None if self.effect else group.chain_for(call)


class LocalExecution:
    most_device_groups = ragged.MOST_DEVICE_GROUPS

    def __init__(
        self,
        mode: str,
        *,
        numbers: Sequence[int] | None = None,
        guest: bool = False,
        shared: frozenset[int] = frozenset(),
    ) -> None:
        """`numbers`, on a worker, are the members' indices in the whole container. The others are as in Options."""
        self.mode, self._numbers = mode, numbers
        options = Options(forced=mode == "fused", lone=numbers is not None, guest=guest, shared=shared)
        self.groupings = GroupingCache(options, trusted=numbers is not None)
        self.strict = mode == "fused"  # is a member that cannot fuse an error?
        self.taken_out = 0  # members that the user has got from the container, one by one
        self._disturbance: str | None = None  # how a member in the loop changes what the others use
        self._fused: list[tuple[Sequence[int], str]] = []
        self._looped: dict[int, str] = {}
        self._earlier: dict[tuple[str, str], set[int]] = {}  # by execution and reason: the members that ever ran so
        self._remembered: Any = None

    def units(self, members: Sequence[nn.Module]) -> list[Unit]:
        fused, looped = self._fused, self._looped
        if not fused and not looped:
            grouping = self._begin(members, strict=False)
            fused = [(group.members, "not called yet") for group in (grouping.groups if grouping else ())]
            looped, self._looped = self._looped, {}
        if (grouping := self.groupings.recent) and grouping.is_divided and self._numbers is None and len(members) > 1:
            looped = looped | {i: grouping.why_alone(i) for indices, _ in fused if len(indices) == 1 for i in indices}
            fused = [(indices, how) for indices, how in fused if len(indices) > 1]
        found = [Unit(tuple(map(self._number, indices)), "fused", how) for indices, how in fused]
        by_reason = defaultdict(list)
        for i, reason in looped.items():
            by_reason[reason].append(i)
        found += [Unit(tuple(map(self._number, sorted(i))), "loop", f"it {why}") for why, i in by_reason.items()]
        for way, indices in self._earlier.items():
            now = {i for unit in found if (unit.execution, unit.reason) == way for i in unit.members}
            if others := sorted(set(map(self._number, indices)) - now):
                found.append(Unit(tuple(others), *way, latest=False))
        return sorted(found, key=lambda unit: unit.members)

    @property
    def was_called(self) -> bool:
        return bool(self._fused or self._looped or self._earlier)

    def _remember_latest(self) -> None:
        if (outcome := (self._fused, self._looped)) != self._remembered:
            self._remembered = outcome
            ways = [(("fused", how), indices) for indices, how in self._fused]
            for way, indices in (*ways, *((("loop", f"it {why}"), [i]) for i, why in self._looped.items())):
                if way in self._earlier or len(self._earlier) < _MOST_WAYS:
                    self._earlier.setdefault(way, set()).update(indices)

    def note_whole_step(self, count: int, fused: bool) -> str | None:
        """For `units`: the `count` members have run under orc.for_each, which does not call the container.

        If each was a batch by itself, this returns the reason.
        """
        self._remember_latest()
        grouping = self.groupings.recent if fused else None
        groups = grouping.groups if grouping else []
        self._fused = [(group.members, "a whole step under orc.for_each") for group in groups]
        self._looped = {} if fused else dict.fromkeys(range(count), "ran under orc.for_each, whose `reason` says why")
        if grouping is not None and len(groups) == count > 1:
            return f"each member runs alone: member 0 {grouping.why_alone(0)}"
        return None

    def note_together(self, count: int, inner: "LocalExecution") -> None:
        """For `units`: the `count` members are Routed containers, whose own members `inner` has just run."""
        self._remember_latest()
        self._fused = [(range(count), "their own members run as those of one Routed")] if inner._fused else []
        self._looped = {} if inner._fused else dict.fromkeys(range(count), "holds members of which none fuses")

    def _number(self, i: int) -> int:
        return i if self._numbers is None else self._numbers[i]

    def _in_loops_order(self, indices: list[int]) -> list[int]:
        """It matters to members that share state, or draw random numbers."""
        return indices

    def grouping(self, members: Sequence[nn.Module]) -> Grouping | None:
        grouping = None if self.mode == "loop" else self.groupings.current(members)
        if grouping is not None:
            recording.join(grouping, lambda: grouping)
        return grouping

    def _begin(self, members: Sequence[nn.Module], strict: bool = True) -> Grouping | None:
        self._remember_latest()
        self._fused, self._looped = [], {}
        everyone = range(len(members))
        if self.mode == "loop":
            self._looped = dict.fromkeys(everyone, 'was asked to, by execution="loop"')
        elif any(GLOBAL_HOOKS):
            self._refuse(everyone, "is watched by a global module hook", strict)
        elif caching_parametrizations():
            self._refuse(everyone, "is called inside parametrize.cached()", strict)
        elif self._disturbance is not None:
            self._refuse(everyone, self._disturbance, strict)
        elif (grouping := self.grouping(members)) is None:
            self._looped = dict.fromkeys(everyone, _LENT)
        else:
            for i, reason in grouping.reasons.items():
                self._refuse([i], reason, strict)
            return grouping
        return None

    def _refuse(self, indices: Sequence[int], reason: str | Unfusable, strict: bool = True) -> None:
        if strict and self.strict and not isinstance(reason, LoopRaised):
            raise FusionError(
                f'execution="fused" cannot fuse member {spans(map(self._number, indices))}: it {reason}. '
                'execution="auto" runs such members in the loop and fuses the rest.'
            )
        self._looped |= dict.fromkeys(indices, str(reason))

    def _accepts(self, job: FusedCall, reason: Unfusable | None) -> bool:
        if isinstance(reason, KeepsState):
            self.groupings.keep_in_loop([signature.member for signature in job.group.signatures], str(reason))
        if reason is not None:
            self._refuse(job.members, reason)
        return reason is None

    def _why_not_fused(self, job: FusedCall, sized: bool = True) -> Unfusable | None:
        """`sized` is False for a sample of the rows, whose size says nothing."""
        group, reason = job.group, None
        if job.effect is not None:
            return job.effect
        if self.mode != "fused" and job.chain is None:
            reason = policy.against_vmap(group.template, group.stack.weights.width)
            if reason is None and sized and group.stack.weights.flat.is_cpu:
                reason = policy.against_size(group.template, len(job.members), group.largest_activation(job.call))
        return Slower(reason) if reason else group.why_not_fused(job.call, job.rows, job.chain)

    def each(self, members: Sequence[nn.Module], call: Call, separately: bool) -> list[Piece]:
        jobs = self._accepted_jobs(members, call)
        for job in [job for job in jobs if separately and job.group.verdict.linked]:
            self._refuse(job.members, str(job.group.verdict.linked))
            jobs.remove(job)

        def alone(i: int, call: Call) -> Piece:
            return Piece([i], reference.call_member(members[i], i, call, self._number(i)), False)

        def fused(job: FusedCall) -> list[Piece]:
            output = self._run_job(job, separately)
            if isinstance(output, Unfusable):
                pieces = [alone(i, call) for i in job.members]  # a mistake of the caller's raises here, as in the loop
                self._accepts(job, output)
                return pieces
            if separately:
                return [Piece([i], one, False) for i, one in zip(job.members, output)]
            return [Piece(job.members, output, True)]

        shared = (() if call.split else call.args, call.kwargs)

        def on_inputs(i: int, given: Any) -> Piece:
            return alone(i, Call(call.args if call.split else given[0], given[1], call.split))

        groups = {job.group: [i for own in jobs if own.group is job.group for i in own.members] for job in jobs}
        done = self._run_looped(sorted(self._looped), groups, on_inputs, shared)
        return [*done.values(), *(piece for job in jobs if job.members[0] not in done for piece in fused(job))]

    def _run_looped(
        self, looped: list[int], waiting: dict[Group, list[int]], run: Callable[[int, Any], Any], shared: Any = ()
    ) -> dict[int, Any]:
        """`run(i, shared)` for the members in the loop, before those `waiting` to run fused.

        One of them may change an input or a variable that the others use, and then the loop's order matters. So the
        waiting members run by themselves too: those before it on things as they were, and the rest in their turn.
        """
        if not (looped and waiting):
            return {i: run(i, shared) for i in looped}
        inputs = [tensor for tensor in trees.tensors(shared) if not tensor.is_inference()]
        before, versions = trees.map_tensors(Tensor.clone, shared), list(map(version, inputs))
        done = {}
        for i in looped:
            done[i] = run(i, shared)
            change = next(filter(None, (group.verdict.guards.change() for group in waiting)), None)
            if change is not None:
                self._disturbance = f"uses {change.what}, which member {self._number(i)} changes"
            elif list(map(version, inputs)) != versions:
                self._disturbance = f"shares an input that member {self._number(i)} edits in place"
            else:
                continue
            left = sorted({*looped, *(j for members in waiting.values() for j in members)} - done.keys())
            now = Watch(renewed(entry) for group in waiting for entry in group.verdict.guards.entries)
            for group in waiting:
                group.verdict.guards.restore()
            done |= {j: run(j, before) for j in left if j < i}
            now.restore()
            return done | {j: run(j, shared) for j in left if j > i}
        return done

    def fused_only(self, members: Sequence[nn.Module], call: Call) -> dict[int, Any]:
        """The outputs of the members that fuse, by index. The caller runs the others."""
        outputs: dict[int, Any] = {}
        for job in self._accepted_jobs(members, call):
            if isinstance(output := self._run_job(job, separately=True), Unfusable):
                self._accepts(job, output)
            else:
                outputs.update(zip(job.members, output))
        return outputs

    def _accepted_jobs(self, members: Sequence[nn.Module], call: Call) -> list[FusedCall]:
        grouping = self._begin(members)
        jobs = [job for group in (grouping.groups if grouping else ()) for job in self._jobs(group, call)]
        return [job for job in jobs if self._accepts(job, self._why_not_fused(job))]

    def _run_job(self, job: FusedCall, separately: bool = False, note: str = "") -> Any:
        """Its output, or else the Unfusable that its kernel has raised."""
        try:
            output, how = job.group.run(job.call, job.rows, job.chain, separately)
        except Unfusable as error:
            return as_refusal(error)  # without the frames, which hold the attempt's tensors
        self._fused.append((job.members, how + note))
        return output

    def _jobs(self, group: Group, call: Call) -> list[FusedCall]:
        if not call.split or all(isinstance(a, Tensor) and a.shape[0] == len(group.members) for a in call.args):
            return [FusedCall(group, None, call, self.mode)]
        by_shape = defaultdict(list)
        lists = [argument for argument in call.args if not isinstance(argument, Tensor)]
        for row, i in enumerate(group.members):
            if all(isinstance(argument[i], Tensor) for argument in lists):
                own = [argument[i] for argument in lists]
                by_shape[trees.repeats(own), *((one.shape, one.dtype, one.device) for one in own)].append(row)
            else:
                self._refuse([i], "is given a list entry that is not a tensor")
        jobs = []
        for rows in by_shape.values():
            chosen = [group.members[row] for row in rows]
            # Lists that give these members the same tensors become one tensor.
            keys = [n if isinstance(a, Tensor) else (id(a[chosen[0]]),) for n, a in enumerate(call.args)]
            stacked = {key: _entries(argument, chosen) for key, argument in zip(keys, call.args)}
            args = tuple(stacked[key] for key in keys)
            whole = len(rows) == len(group.members)
            jobs.append(FusedCall(group, None if whole else np.array(rows), call._replace(args=args), self.mode))
        return jobs

    def _ragged_plan(
        self, group: Group, rows: Sequence[Tensor], load: ragged.RowLoad
    ) -> ragged.RoutingPlan | Unfusable:
        """How the group can take uneven rows in one go, or why it cannot."""
        sample = FusedCall(group, None, Call(tuple(x[:8] for x in rows), {}, False), self.mode)
        if not self._accepts(sample, sample.effect):
            return Slower(str(sample.effect))  # which tries no other way
        plan = ragged.plan(group, sample.chain, rows, load, self.mode == "fused")
        if isinstance(plan, Unfusable):
            return plan
        if plan.kernel is group.grouped_products:
            return group.why_not_fused(sample.call, None, None, by_products=True) or plan
        return self._why_not_fused(sample, sized=False) or plan

    def device_plans(
        self, members: Sequence[nn.Module], inputs: Sequence[Tensor], slots: int, used: float
    ) -> list[ragged.RoutingPlan]:
        """For routing `slots` rows with no read of the labels: a plan for each group, or none if a member has none."""
        grouping = self._begin(members)
        if grouping is None or grouping.reasons or len(grouping.groups) > self.most_device_groups:
            recording.refuse("has Routed members that do not all fuse, so it reads their labels on the host")
            return []
        plans = []
        for group in grouping.groups:
            with recording.paused(python=False):
                plan = self._ragged_plan(group, inputs, ragged.RowLoad(slots, None, used))
            if isinstance(plan, Unfusable):
                recording.refuse(f"reads the labels of a Routed container on the host, because a member {plan}")
                return []
            plans.append(plan)
        self._fused = [(plan.group.members, plan.description) for plan in plans]
        return plans

    def routed(self, members: Sequence[nn.Module], rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        grouping = self._begin(members)
        tasks: list[Task] = []
        for group in grouping.groups if grouping else ():
            indices = np.array(group.members)
            if (own := counts[indices]).any():
                tasks += self._routed_tasks(group, indices, own, partial(rows_of, rows, counts))

        def alone(i: int, _: Any) -> Any:
            own = [x.clone() for x in parts()[i]]
            return reference.call_on_rows(members[i], self._number(i), own)

        parts = cache(lambda: list(zip(*(x.split(counts.tolist()) for x in rows))))  # one autograd node for all
        looped = self._in_loops_order([i for i in sorted(self._looped) if counts[i]])
        waiting = defaultdict[Group, list[int]](list)
        for group, indices, _ in tasks if looped else ():
            waiting[group] += indices[counts[indices] > 0].tolist()
        done = self._run_looped(looped, waiting, alone)
        tasks = [task for task in tasks if len(done) == len(looped)]
        outputs = []
        for _, indices, run in tasks:
            if isinstance(output := run(), Unfusable):
                reason, output = output, trees.combine(torch.cat, [alone(i, ()) for i in indices.tolist() if counts[i]])
                self._refuse(indices.tolist(), reason)
            outputs.append(output)
        outputs += done.values()
        served = [*(indices for _, indices, _ in tasks), np.fromiter(done, int)]
        output = outputs[0] if len(outputs) == 1 else trees.combine(torch.cat, outputs)
        order = np.concatenate(served)
        return output if (np.diff(order) > 0).all() else in_sorted_order(output, order, counts)

    def _routed_tasks(
        self, group: Group, indices: np.ndarray, counts: np.ndarray, pick: Callable[[np.ndarray], Sequence[Tensor]]
    ) -> list[Task]:
        rows, forced = pick(indices), self.mode == "fused"
        plan = self._ragged_plan(group, rows, ragged.RowLoad(len(rows[0]), counts))
        if not isinstance(plan, Unfusable):
            return [(group, indices, partial(self._run_ragged, plan, rows, counts))]
        if isinstance(plan, Slower):
            self._refuse(group.members, plan)
            return []
        # No row may be padded, so only members with equal counts go together.
        tasks: list[Task] = []
        for count in np.unique(counts[counts > 0]).tolist():
            alike = np.flatnonzero(counts == count)
            if not forced and len(alike) < _FEWEST_ALIKE:
                self._refuse(indices[alike].tolist(), f"{plan}, and has too few look-alikes with as many rows")
                continue
            args = tuple(x.unflatten(0, (len(alike), count)) for x in pick(indices[alike]))
            job = FusedCall(group, alike, Call(args, {}, True), self.mode)
            job.chain = None
            if self._accepts(job, self._why_not_fused(job)):
                tasks.append((group, indices[alike], partial(self._run_alike, job, count)))
        return tasks

    def _run_ragged(self, plan: ragged.RoutingPlan, rows: Sequence[Tensor], counts: np.ndarray) -> Any:
        try:
            output = plan.run_counted(rows, counts)
        except Unfusable as error:
            return as_refusal(error)
        self._fused.append((plan.group.members, plan.description))
        return output

    def _run_alike(self, job: FusedCall, count: int) -> Any:
        if isinstance(output := self._run_job(job, note=f", for members with {count} rows"), Unfusable):
            return output
        for leaf in trees.tensors(output):
            reference.require_rows(leaf[0], self._number(job.members[0]), count)
        return trees.map_tensors(lambda leaf: leaf.flatten(0, 1), output)


def _entries(argument: Any, chosen: list[int]) -> Tensor:
    """Some members' entries of an argument of Split."""
    return (
        memory.taken(argument, chosen) if isinstance(argument, Tensor) else torch.stack([argument[i] for i in chosen])
    )
